"""Which trial won, whether to ship it, whether it is really better than the next, and how to get its model."""

from dataclasses import dataclass, field

from detalign.config.search_space import show_point
from detalign.evaluation.verdict import Decision, decide
from detalign.methods import METHODS
from detalign.reports.interval import FEWEST_ROWS, judged_lead, paired_lead
from detalign.reports.judged import findings_of
from detalign.reports.learning import progress_of
from detalign.reports.results import Results, TrialResult
from detalign.reports.warnings import warnings_of
from detalign.reports.words import METRIC_NAMES, lead_sentence, show_metric, trials_named


@dataclass(frozen=True)
class Verdict:
    """All that is said of one model. The terminal, the pages, JSON and W&B only lay it out."""

    headline: str
    decision: Decision | None = None
    """Whether to ship the model. None if it wrote no answers."""
    findings: list[str] = field(default_factory=list)
    figures: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    command: str | None = None
    """Exports the model."""
    progress: str = ""
    """How the answers that it sampled changed in training."""


def verdict_of(results: Results) -> Verdict:
    best, comparison = results.best, results.comparison
    if not best:
        return Verdict("No trial has finished.", warnings=warnings_of(results))
    findings = [*(findings_of(comparison) if comparison else []), _against_the_next(results), *_flagged(results)]
    findings += [_against_length(best), _selection_bias(results), _time_spent(results)]
    return Verdict(
        _headline(results, best),
        decide(comparison) if comparison else None,
        [finding for finding in findings if finding],
        _key_figures(best, results.experiment.searcher.metric),
        warnings_of(results),
        None if "degenerate" in best.flags else f"detalign-ckpt export {best.source} --merge --output model",
        progress_of(best),
    )


def _headline(results: Results, best: TrialResult) -> str:
    if len(results.trials) == 1:
        return f"Trial {best.id} {best.state} at step {best.steps}."
    caution = "The trials read different inputs, so their ranking may be wrong. " if results.differing_inputs else ""
    point = f": {show_point(best.point)}" if best.point else ""
    return f"{caution}Trial {best.id} is the best of {len(results.trials)}{point}."


def _key_figures(best: TrialResult, searched: str) -> dict[str, str]:
    usual = [name for name in METRIC_NAMES if name != "eval_score"]  # a judge's scale means nothing by itself
    shown = {name: show_metric(name, best.value(name)) for name in (usual if searched in usual else [searched, *usual])}
    labels = METRIC_NAMES | {"score": "last reward in training"}
    if best.value("eval_reverse_kl") is not None:
        labels["eval_accuracy"] = "agreement with the teacher"
    return {labels.get(name, name): value for name, value in shown.items() if value}


def _flagged(results: Results) -> list[str]:
    others = results.ranked[1:]
    flagged = {flag: sorted(one.id for one in others if flag in one.flags) for flag in ("unchanged", "degenerate")}
    return [f"Flagged as {flag}: {trials_named(ids).lower()}." for flag, ids in flagged.items() if ids]


def _selection_bias(results: Results) -> str | None:
    if len(results.ranked) < 3:
        return None
    return (
        "The winner was picked on these same examples, so expect it to score a little lower on new ones. "
        "`detalign eval` on fresh prompts confirms it."
    )


def _time_spent(results: Results) -> str | None:
    spent = [seconds for trial in results.trials if (seconds := trial.artifacts.trial.get("seconds"))]
    return show_shares({name: sum(one[name] for one in spent) for name in spent[0]}) if spent else None


def show_shares(seconds: dict[str, float]) -> str:
    total = sum(seconds.values())
    return (
        f"Of the time spent training and evaluating, validation took {seconds['validation'] / total:.0%}, and "
        f"generating and judging {seconds['judging'] / total:.0%}."
    )


def _against_the_next(results: Results) -> str | None:
    if len(results.ranked) < 2:
        return None
    best, second = results.ranked[:2]
    metric = results.experiment.searcher.metric
    rival = f"trial {second.id}" + (f" (stopped at step {second.steps})" if second.state == "stopped" else "")
    mine, theirs = best.artifacts.comparison, second.artifacts.comparison
    if mine and theirs and (lead := judged_lead(mine, theirs, by_score=metric == "eval_score")):
        return lead_sentence(lead, rival)
    if second.flags and not best.flags:
        return None  # its score says nothing
    per_token = METHODS[results.experiment.method].accuracy_counts_tokens
    if lead := paired_lead(best.artifacts.predictions, second.artifacts.predictions, metric, per_token):
        return lead_sentence(lead, rival)
    if second.value(metric) is None:
        return None
    needs = f": that takes both trials' predictions on the same {FEWEST_ROWS} or more held-out examples"
    return (
        f"Next is {rival}, with {metric} {show_metric(metric, second.value(metric))}. The lead has no interval"
        f"{needs if best.artifacts.predictions else ''}."
    )


def _against_length(best: TrialResult) -> str | None:
    accuracy, length = best.value("eval_accuracy"), best.value("eval_length_accuracy")
    if accuracy is None or length is None:
        return None
    relation = f"{100 * (accuracy - length):.1f} points above that" if accuracy > length else "no better than that"
    return (
        f"Ranking the pairs by length alone gets {length:.1%} right, and 50% in balanced accuracy. "
        f"The model's plain accuracy is {relation}."
    )
