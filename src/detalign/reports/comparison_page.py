"""`detalign report RUN RUN...`: the page that compares runs, and its summary in the terminal."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from plotly.colors import qualitative

from detalign.config.answer_metrics import JUDGE_METRICS
from detalign.reports import figures, page
from detalign.reports.comparable import JudgedRun, comparable_groups, differences
from detalign.reports.compared_runs import ComparedRun, differing_inputs, differing_settings, held_out_differs
from detalign.reports.interval import judged_lead
from detalign.reports.terminal import say, show_table
from detalign.reports.verdict import verdict_of
from detalign.reports.words import METRIC_NAMES, lead_sentence, listed, show_estimate, show_metric
from detalign.runtime.storage.output import OutputFile

_JUDGED = ("eval_win_rate", "eval_lc_win_rate", "eval_score")
_MOST_SETTINGS = 20
"""In the terminal."""


def _names(group: list[JudgedRun]) -> str:
    return listed([judged.run.name for judged in group])


def _ranking(runs: Sequence[ComparedRun], groups: list[list[JudgedRun]]) -> list[str]:
    """Which run is ahead where that can be said, and otherwise why not."""
    sentences = []
    for group in groups:
        sound = [judged for judged in group if "degenerate" not in judged.comparison.flags]
        if len(sound) > 1:
            first, second = sound[:2]
            sentences.append(f"Of {_names(sound)}, {first.run.name} has the highest win rate.")
            if lead := judged_lead(first.comparison, second.comparison):
                sentences[-1] += f" {lead_sentence(lead, second.run.name)}"
            if len(sound) > 2 or first.comparison.looks > 1:
                sentences.append("It was picked on these prompts, which inflates that lead. Confirm it on fresh ones.")
        sentences += [f"{judged.run.name} is degenerate, so it is not ranked." for judged in group[len(sound) :]]
    for one, other in itertools.combinations(groups, 2):
        found = dict.fromkeys(what for a, b in itertools.product(one, other) for what in differences(a, b))
        sentences.append(
            f"The win rate of {_names(one)} does not compare with that of {_names(other)}: "
            f"they differ in {listed([f'the {what}' for what in found])}."
        )
    judged = {member.run for group in groups for member in group}
    if unjudged := [run.name for run in runs if run not in judged]:
        sentences.append(f"There is no win rate for {listed(unjudged)}.")
    if len(groups) > 1 or unjudged:
        sentences.append("To rank models under one judge and one baseline, give them all to `detalign eval`.")
    return sentences


def _judged_rows(group: list[JudgedRun]) -> list[list[str]]:
    """A heading, then a row for each run."""
    metrics = [metric for metric in _JUDGED if any(metric in judged.comparison.estimates for judged in group)]
    rows = [["run", *(METRIC_NAMES[metric] for metric in metrics), "flags"]]
    for judged in group:
        figures = (show_estimate(metric, judged.comparison.quoted.get(metric)) for metric in metrics)
        rows.append([judged.run.name, *figures, ", ".join(judged.comparison.flags)])
    return rows


def _is_from_a_judge(metric: str) -> bool:
    return metric in JUDGE_METRICS or metric.removeprefix("eval_").partition("/")[0] == "score"


def _has_one_judge(run: ComparedRun) -> bool:
    """For training and for validation."""
    hp = run.results.settings_of(run.trial) if run.trial else None
    return hp is not None and hp.judge == hp.training_judge


def _other_figures(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """Those that no judge gave."""
    rows = {"steps": [f"{run.trial.steps:,}" if run.trial else "" for run in runs]}
    for metric in dict.fromkeys(name for run in runs for name in page.metric_columns(run.results)):
        values = [run.results.best.value(metric) if run.results.best else None for run in runs]
        if not _is_from_a_judge(metric) and any(value is not None for value in values):
            rows[metric] = [show_metric(metric, value) for value in values]
    return rows


def _curves(colours: dict[ComparedRun, str], groups: list[list[JudgedRun]]) -> Iterator[figures.Figure]:
    """A judge's figures share a plot only where they compare."""
    lines = {run: figures.Line(run.name, run.trial, colour) for run, colour in colours.items() if run.trial}
    searched = [run.results.experiment.searcher.metric for run in lines]
    for metric in dict.fromkeys((*searched, *(name for run in lines for name in figures.curve_names(run.results)))):
        if not _is_from_a_judge(metric):
            yield from figures.curve(metric, lines.values())
            continue
        together = [[judged.run for judged in group] for group in groups]
        if not metric.startswith("eval_"):
            together = [[run for run in runs if _has_one_judge(run)] for runs in together]
        together += [[run] for run in lines if not any(run in runs for runs in together)]
        together = list(filter(None, together))
        for runs in together:
            title = metric if len(together) == 1 else f"{metric} of {listed([run.name for run in runs])}"
            for figure in figures.curve(metric, (lines[run] for run in runs)):
                yield dataclasses.replace(figure, title=title)


def write_comparison(runs: Sequence[ComparedRun], output: OutputFile) -> None:
    groups, colours = comparable_groups(runs), dict(zip(runs, itertools.cycle(qualitative.D3)))
    page.write(
        output,
        "comparison.html",
        runs=runs,
        colours=colours,
        ranking=_ranking(runs, groups),
        groups=[(group[0].comparison, _judged_rows(group)) for group in groups],
        verdicts={run: verdict_of(run.results) for run in runs},
        settings=differing_settings(runs),
        inputs=differing_inputs(runs),
        figures=_other_figures(runs),
        held_out_differs=held_out_differs(runs),
        curves=list(_curves(colours, groups)),
    )


def show_comparison(runs: Sequence[ComparedRun], path: Path) -> None:
    settings = differing_settings(runs)
    shown = [*itertools.islice(settings.items(), _MOST_SETTINGS), *_other_figures(runs).items()]
    rows = [[name.removeprefix("training_args."), *cells] for name, cells in shown]
    show_table([["", *(run.name for run in runs)], *rows])
    lines = [f"{len(settings) - _MOST_SETTINGS} more settings differ."] if len(settings) > _MOST_SETTINGS else []
    if inputs := differing_inputs(runs):
        lines.append(f"Inputs that differ: {'; '.join(inputs)}.")
    if held_out_differs(runs):
        lines.append("The runs held out different examples, so their held-out figures do not compare.")
    for run in runs:
        verdict = verdict_of(run.results)
        said = f"{verdict.decision.sentence} {verdict.decision.evidence}" if verdict.decision else verdict.headline
        lines.append(f"{run.name}: {said}")
    say(*lines, *_ranking(runs, comparable_groups(runs)), f"Report: {path}")
