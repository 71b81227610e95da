"""Signs in the results that a model is worse than its score, or that the search was too narrow."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from detalign.config.answer_metrics import JUDGE_METRICS, flags_of
from detalign.config.search_space import show_value
from detalign.experiment.check import search_warnings
from detalign.methods import METHODS
from detalign.reports.learning import learning_warnings
from detalign.reports.results import Results, TrialResult
from detalign.reports.words import is_share, show_metric, trials_named

COLLAPSE = 0.25
"""The share by which the chosen answers' negative log-likelihood must grow to be called a collapse."""
FEW_EXAMPLES = 100


def warnings_of(results: Results) -> list[str]:
    found = [
        f"The trials do not compare: {name} changed between them. "
        f"{'; '.join(f'{trials_named(ids)} read one version' for ids in groups)}."
        for name, groups in results.differing_inputs.items()
    ]
    found += [f"Trial {trial.id}: {trial.warning}" for trial in results.trials if trial.warning]
    found += search_warnings(results.experiment)
    if results.unfinished > 0:
        found.append(f"The experiment is not over: {results.unfinished} trial(s) have yet to finish.")
    failures: dict[str, list[int]] = defaultdict(list)
    for trial in results.trials:
        if trial.state == "failed":
            failures[(trial.error or "The trial's log says why.").splitlines()[-1]].append(trial.id)
    found += [f"{trials_named(ids)} failed. {error}" for error, ids in failures.items()]
    falls = {trial.id: fall for trial in results.trials if (fall := _collapse(trial, results))}
    if falls:
        start, end = falls.get(results.best.id if results.best else 0) or min(falls.values(), key=lambda f: f[1])
        found.append(
            f"{trials_named(list(falls))}: the chosen answers' log-probs collapsed, for example from {start:.1f} to "
            f"{end:.1f}. Such a model can rank well and write badly, so read its samples. To prevent it, lower the "
            "learning rate, raise `dpo_beta`, or use `sft_loss_ratio` or the `dpop` loss."
        )
    found += _early_first_rung(results)
    if results.best:
        found += _about_the_best(results, results.best)
    if results.leading:
        found += learning_warnings(results, results.leading)
    return found


def _early_first_rung(results: Results) -> Iterator[str]:
    """ASHA stops trials at its first rung whether or not anything but noise tells them apart there."""
    searcher = results.experiment.searcher
    if len(searcher.rungs) < 2:
        return
    (rung, next_rung), metric = searcher.rungs[:2], searcher.metric

    def report_at(time: int, trial: TrialResult) -> dict[str, Any] | None:
        scored = (row for row in trial.history if row.get(metric) is not None)
        return next((row for row in scored if row.get(searcher.time_metric or "", 0) >= time), None)

    sound = {t: row for t in results.trials if (row := report_at(rung, t)) and "degenerate" not in flags_of(row)}
    if len(rows := sound.values()) < 3:
        return
    values = sorted((row[metric] for row in rows), reverse=not searcher.smaller_is_better)
    first_step = min(row["step"] for row in rows)
    margins = [margin for t in results.trials if t.steps == first_step and (margin := _margin(t, metric))]
    unchanged = all("unchanged" in flags_of(row) for row in rows)
    if unchanged or abs(values[0] - statistics.median(values)) <= statistics.median(margins or [0]):
        stopped_any = any(trial.state == "stopped" and not report_at(next_rung, trial) for trial in sound)
        effect = "so it stopped trials by chance" if stopped_any else "and that rung stopped no sound trial"
        yield (
            f"At ASHA's first rung ({searcher.time_metric} {rung}) the trials did not differ yet: the best `{metric}` "
            f"was {show_metric(metric, values[0])} and the median {show_metric(metric, statistics.median(values))}, "
            f"{effect}. Lower `max_rungs`, raise `max_time`, or evaluate on more prompts."
        )


def _margin(trial: TrialResult, metric: str) -> float | None:
    """Half the width of the 95% interval of a trial's score."""
    comparison, value = trial.artifacts.comparison, trial.value(metric)
    if comparison and (found := comparison.estimates.get(metric)):
        return (found.high - found.low) / 2
    if is_share(metric) and value is not None and trial.artifacts.predictions:
        return 1.96 * math.sqrt(value * (1 - value) / len(trial.artifacts.predictions))
    return None


def _collapse(trial: TrialResult, results: Results) -> tuple[float, float] | None:
    """The held-out chosen answers' mean log-prob before and after, if it fell far."""
    validation = {name: trial.value(name) for name in ("eval_logps/chosen", "eval_rewards/chosen")}
    if (end := validation["eval_logps/chosen"]) is None:
        return None
    start = next(iter(trial.curve("eval_logps/chosen").values()), end)
    # The first validation already follows some training. A fixed reference, where there is one, does not.
    if (hp := results.settings_of(trial)) and (before := hp.starting_logp(validation)) is not None:
        start = max(start, before)
    return (start, end) if end < start * (1 + COLLAPSE) else None


def _about_the_best(results: Results, best: TrialResult) -> Iterator[str]:
    yield from best.artifacts.trial.get("warnings", [])
    held_out = len(best.artifacts.predictions)
    few = 0 < held_out < FEW_EXAMPLES and results.experiment.searcher.metric not in JUDGE_METRICS
    if few and METHODS[results.experiment.method].accuracy_counts_tokens:
        yield f"Only {held_out} examples are held out, so the validation metrics are noisy."
    elif few:
        yield f"Only {held_out} examples are held out, so each one moves the accuracy by {100 / held_out:.1f} points."
    losses, final = best.curve("eval_loss"), best.value("eval_loss")
    if losses and final is not None:
        step, lowest = min(losses.items(), key=lambda item: item[1])
        if final > lowest + 0.1 * abs(lowest) and step < best.steps:
            yield (
                f"Trial {best.id}'s held-out loss rose from {lowest:.4g} at step {step} to {final:.4g}, a sign of "
                "overfitting. Train for fewer steps, or set `load_best_model_at_end`."
            )
    win_rates, final = best.curve("eval_win_rate"), best.value("eval_win_rate")
    if win_rates and final is not None:
        step, highest = max(win_rates.items(), key=lambda item: item[1])
        if highest - final > (_margin(best, "eval_win_rate") or math.inf):
            yield (
                f"Trial {best.id}'s win rate fell from {highest:.1%} at step {step} to {final:.1%}. "
                "`load_best_model_at_end` on the win rate keeps the best step."
            )
    for name, value in best.point.items():
        tried = {t.point[name] for t in results.trials if type(t.point[name]) in (int, float)}
        if len(tried) >= 3 and not name.endswith("seed") and value in (min(tried), max(tried)):
            edge = "lowest" if value == min(tried) else "highest"
            yield f"The best `{name}`, {show_value(value)}, is the {edge} tried. A better one may lie beyond it."
