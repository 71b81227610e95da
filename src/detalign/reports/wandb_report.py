"""Publishing the verdict as a W&B Report, with panels over the experiment's runs."""

from typing import Any

import wandb_workspaces.reports.v2 as wr
from wandb_workspaces import expr

from detalign.common.errors import DetalignError, InputError
from detalign.common.terminal import printable
from detalign.reports.figures import curves
from detalign.reports.results import Results
from detalign.reports.verdict import verdict_of
from detalign.reports.wandb_run import STEP, experiment_key, wandb_settings

Places = dict[tuple[str, str], set[str]]
"""For each entity and project, the values of `experiment_key` that select the experiment's runs."""
_TABLES = {"answers": "comparison", "rollouts": "rollouts", "samples": "samples", "worst_pairs": "worst"}
"""Those of a run, each with the artifact that it is made from."""


def publish(results: Results) -> str:
    """Returns the report's address."""
    if not (places := _places(results)):
        raise InputError(
            f"{results.experiment.path} did not log to W&B, so a Report would have no runs. "
            "Set the hyperparameter `wandb: {project: NAME}` before training, or leave out `--wandb`."
        )
    try:
        return _save(results, places)
    except Exception as error:
        cause = str(error).rstrip(".")
        raise DetalignError(
            f"Could not publish the W&B Report: {cause}. It needs W&B online and a login (`wandb login`)."
        ) from None


def _places(results: Results) -> Places:
    """As the trials recorded them. If none did, the experiment's file is the best guess."""
    places: Places = {}
    for trial in results.best_first:
        if place := trial.artifacts.trial.get("wandb"):
            places.setdefault((place["entity"], place["project"]), set()).add(place["key"])
    if not places and (chosen := wandb_settings(results.experiment.first_trial())):
        places[chosen.entity or "", chosen.project or ""] = {experiment_key(results.label)}
    return places


def _save(results: Results, places: Places) -> str:
    title, (entity, project) = printable(f"{results.experiment.name}: results")[:128], next(iter(places))
    report = wr.Report(project=project, title=title, **({"entity": entity} if entity else {}))
    runs = [
        wr.Runset(owner or report.entity, name, filters=[expr.Config("experiment_key").isin(sorted(keys))])
        for (owner, name), keys in places.items()
    ]
    report.blocks = [*_verdict(results), wr.H1("Trials"), wr.PanelGrid(runsets=runs, panels=_panels(results))]
    return report.save().url


def _verdict(results: Results) -> list[Any]:
    """Paragraphs and lists are shown as they are. A Markdown block would obey the user's text."""
    verdict = verdict_of(results)
    blocks = [wr.H1("Verdict"), wr.P(printable(verdict.headline))]
    if verdict.decision:
        blocks += [wr.P(printable(line)) for line in verdict.decision.lines]
    if verdict.figures:
        blocks.append(wr.UnorderedList([printable(f"{label}: {shown}") for label, shown in verdict.figures.items()]))
    blocks += [wr.P(printable(finding)) for finding in (verdict.progress, *verdict.findings) if finding]
    if verdict.command:
        blocks.append(wr.CodeBlock(printable(verdict.command), language=None))
    if results.url:
        blocks.append(wr.P([wr.Link("This experiment in Determined", url=results.url)]))
    if verdict.warnings:
        blocks += [wr.H2("Warnings"), wr.UnorderedList([printable(warning) for warning in verdict.warnings])]
    return blocks


def _panels(results: Results) -> list[Any]:
    metric = wr.SummaryMetric(results.experiment.searcher.metric)
    axes = [wr.Config(name) for name in results.experiment.space.axes]
    panels = [wr.LinePlot(title=printable(curve.title), x=STEP, y=[curve.title]) for curve in curves(results)]
    if axes:
        panels.append(wr.ParallelCoordinatesPlot([wr.ParallelCoordinatesPlotColumn(one) for one in (*axes, metric)]))
    panels += [wr.ScatterPlot(x=axis, y=metric) for axis in axes]
    if any(trial.value("eval_win_rate") is not None for trial in results.trials):
        kl, win_rate = wr.SummaryMetric("eval_kl"), wr.SummaryMetric("eval_win_rate")
        panels.insert(0, wr.ScatterPlot(title="Win rate against KL", x=kl, y=win_rate, log_x=True))
    for table, source in _TABLES.items():
        if any(getattr(trial.artifacts, source) for trial in results.trials):
            panels.append(wr.WeavePanelSummaryTable(table_name=table))
    return panels
