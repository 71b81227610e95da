"""What the training curves of a trial that samples its own answers say: in a sentence, and as warnings."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from detalign.evaluation.comparison import Comparison
from detalign.evaluation.verdict import with_interval
from detalign.reports.results import Results, TrialResult
from detalign.reports.words import listed

_WINDOWS = 5
"""A curve's start and end are the means of its first and last fifth."""
_FEWEST_POINTS = 10
"""With fewer, a curve's noise is not known well enough to call a change real."""
_STANDARD_ERRORS = 4
_LOW_ENTROPY, _ENTROPY_LEFT = 0.1, 0.2
_NEARLY_ALL, _MOST = 0.9, 0.5


@dataclass(frozen=True)
class Trend:
    values: list[float]

    @classmethod
    def of(cls, trial: TrialResult, metric: str) -> Self | None:
        """Up to the step of the trial's model, which need not be its last."""
        last = (trial.artifacts.trial.get("validation") or {}).get("step") or math.inf
        values = [value for step, value in trial.curve(metric).items() if step <= last]
        return cls(values) if values else None

    @property
    def _window(self) -> int:
        return math.ceil(len(self.values) / _WINDOWS)

    @property
    def start(self) -> float:
        return statistics.fmean(self.values[: self._window])

    @property
    def end(self) -> float:
        return statistics.fmean(self.values[-self._window :])

    @property
    def peak(self) -> float:
        starts = range(len(self.values) - self._window + 1)
        return max(statistics.fmean(self.values[at : at + self._window]) for at in starts)

    @property
    def noise(self) -> float:
        """The most by which chance makes two of those means differ. Steps between neighbours leave the trend out."""
        if len(self.values) < _FEWEST_POINTS:
            return math.inf
        steps = (after - before for before, after in zip(self.values, self.values[1:], strict=False))
        return _STANDARD_ERRORS * math.sqrt(statistics.fmean(step**2 for step in steps) / self._window)

    def change(self) -> str:
        return f"from {_rounded(self.start)} to {_rounded(self.end)}"


def _rounded(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


def reward_parts(trial: TrialResult) -> list[str]:
    return [name for name in trial.training_metrics if name.startswith("score/")]


def progress_of(trial: TrialResult) -> str:
    """Empty unless the trial sampled answers, and logged them more than once."""
    length = Trend.of(trial, "answer_tokens")
    if not length or len(length.values) < 2:
        return ""
    changes = []
    if score := Trend.of(trial, "score"):
        parts = [(name.removeprefix("score/"), Trend.of(trial, name)) for name in reward_parts(trial)]
        each = "; ".join(f"{name} {trend.change()}" for name, trend in parts if trend)
        changes.append(f"the mean reward {score.change()}" + f" ({each})" * (len(parts) > 1))
    elif (loss := Trend.of(trial, "loss")) and not trial.trains_on_a_judge:
        changes.append(f"the loss {loss.change()}")
    if entropy := Trend.of(trial, "entropy"):
        changes.append(f"the entropy {entropy.change()}")
    changes.append(f"the answers' length {length.change()} tokens")
    if calls := Trend.of(trial, "tools/call_frequency"):
        changes.append(f"the tool calls in an answer {calls.change()}")
    sentence = f"In training, {listed(changes).replace(' from ', ' went from ', 1)}."
    if equal := Trend.of(trial, "equal_rewards_rate"):
        sentence += f" In the end {equal.end:.0%} of the groups had equal rewards."
    return sentence


def learning_warnings(results: Results, trial: TrialResult) -> Iterator[str]:
    found = (*_about_rewards(results, trial), *_about_variety(results, trial), *_about_answers(trial))
    return (f"Trial {trial.id}: {warning}" for warning in found)


def _about_rewards(results: Results, trial: TrialResult) -> Iterator[str]:
    if not (score := Trend.of(trial, "score")):
        return
    hp = results.settings_of(trial)
    if score.peak - score.end > score.noise:
        yield (
            f"its reward in training fell from {_rounded(score.peak)} to {_rounded(score.end)}. Lower the learning "
            "rate, or keep the best step with `load_best_model_at_end`."
        )
    comparison = trial.artifacts.comparison
    if comparison and comparison.judged and score.end - score.start > score.noise:
        wins = comparison.estimates["eval_win_rate"]
        # Few prompts may fail to show a real gain. Only the same judge's scores can show that there is little.
        far_less = hp and hp.judge == hp.training_judge and _most_gained(comparison) < (score.end - score.start) / 2
        if wins.value <= 0.5 or (far_less and wins.low <= 0.5):
            yield (
                f"its reward in training rose {score.change()}, but on held-out prompts its win rate is only "
                f"{with_interval(wins)}. It may have learnt its prompts by heart, or found a fault in the reward. Read "
                "the last roll-outs, then mend the reward or train on more prompts."
            )
    weights = hp.training_judge.weights if hp and hp.training_judge else {}
    for name in (name for name, weight in weights.items() if weight):
        if not (part := Trend.of(trial, f"score/{name}")):
            yield f"the reward `{name}` scored no answer. Check that the data has the columns that it reads."
        elif len(part.values) >= _FEWEST_POINTS and not any(part.values):
            yield (
                f"the reward `{name}` was always 0, so it taught nothing. Unless it is a penalty, try it on a good "
                "answer, give partial credit, or teach the behaviour with SFT first."
            )


def _most_gained(comparison: Comparison) -> float:
    """In the mean held-out score, by the top of its interval."""
    after, before = comparison.estimates.get("eval_score"), comparison.baseline_metrics.get("eval_score")
    return after.high - before if after and before is not None else math.inf


def _is_solved(trial: TrialResult) -> bool:
    """Whether nearly all answers now get the highest score that a kept roll-out has."""
    scores = {answer.score for group in trial.artifacts.rollouts for answer in group.answers}
    known, score = [one for one in scores if one is not None], Trend.of(trial, "score")
    return bool(score and len(known) > 1 and score.end >= min(known) + _NEARLY_ALL * (max(known) - min(known)))


def _about_variety(results: Results, trial: TrialResult) -> Iterator[str]:
    """A model that has solved its task rightly gives one answer."""
    entropy, equal = Trend.of(trial, "entropy"), Trend.of(trial, "equal_rewards_rate")
    if not equal:
        return
    solved = _is_solved(trial)
    if entropy and not solved and entropy.end < min(_LOW_ENTROPY, _ENTROPY_LEFT * entropy.peak):
        has_kl = hasattr(results.settings_of(trial), "kl_beta")
        fixes = "Lower the learning rate, " + "raise `kl_beta`, " * has_kl + "or raise `on_policy.temperature`."
        yield (
            f"its entropy collapsed from {_rounded(entropy.peak)} to {_rounded(entropy.end)} nats a token, so it has "
            f"stopped trying other answers. {fixes}"
        )
    if equal.end >= _NEARLY_ALL:
        fix = (
            "Nearly all answers get the highest score, so train for fewer steps, or add harder prompts."
            if solved
            else "Give partial credit, raise `on_policy.answers`, or use prompts that it gets right some of the time."
        )
        yield f"in the end {equal.end:.0%} of its groups had equal rewards, and such groups teach nothing. {fix}"


def _about_answers(trial: TrialResult) -> Iterator[str]:
    # A teacher needs no whole answer.
    if trial.trains_on_a_judge and (stops := Trend.of(trial, "stop_rate")) and stops.end < _MOST:
        yield (
            f"in the end {1 - stops.end:.0%} of its sampled answers were cut off, so the judge saw only their "
            "beginnings. Raise `on_policy.max_new_tokens`, or teach it to finish with `on_policy.missing_eos_penalty`."
        )
    if (failures := Trend.of(trial, "tools/failure_frequency")) and failures.end > _MOST:
        yield (
            f"in the end {failures.end:.0%} of its tool calls failed. The roll-outs "
            "have the errors. Mend the tool or its docstring, or teach the calls with SFT first."
        )
