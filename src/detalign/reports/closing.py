"""What a run prints when it ends."""

from pathlib import Path

from detalign.common.terminal import warn
from detalign.config.search_space import show_value
from detalign.reports.results import Results
from detalign.reports.terminal import say, show_table
from detalign.reports.verdict import verdict_of
from detalign.reports.words import show_metric

_MOST_ROWS = 20


def _show_trials(results: Results) -> None:
    metric, trials = results.experiment.searcher.metric, results.best_first
    axes = (name.removeprefix("training_args.") for name in results.experiment.space.axes)
    rows = [["trial", "state", "steps", *axes, metric, "flags"]]
    for trial in trials[:_MOST_ROWS]:
        cells = [trial.id, trial.state, trial.steps, *trial.point.values(), show_metric(metric, trial.value(metric))]
        rows.append([*map(show_value, cells), ", ".join(trial.flags)])
    show_table(rows, caption=f"and {len(trials) - _MOST_ROWS} more in the report" if trials[_MOST_ROWS:] else None)


def show_results(results: Results, page: Path) -> None:
    verdict, best = verdict_of(results), results.best
    told = best.artifacts.trial.get("warnings", []) if best else []
    for warning in verdict.warnings:
        if warning not in told:  # the trial printed those itself
            warn(warning)
    if len(results.trials) > 1:
        _show_trials(results)
    figures = ", ".join(f"{label} {shown}" for label, shown in verdict.figures.items())
    figures = figures and f"{figures[0].upper()}{figures[1:]}."
    say(verdict.headline, bold=True)
    say(verdict.progress)
    if decision := verdict.decision:
        say(decision.sentence, bold=True)
        say(decision.evidence or figures, decision.advice)
    else:
        say(figures)
    if best:
        say(f"Model:  {verdict.command if results.url and verdict.command else best.source}")
    say(f"Report: {page}")
