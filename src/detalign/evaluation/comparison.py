"""A model's answers beside a baseline's, and the metrics and flags that follow from them. It imports no torch."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from detalign.config.answer_metrics import AGREEMENT, FLAG_METRICS, PART_SCORE
from detalign.data.images.linking import linked_by_images
from detalign.evaluation import intervals
from detalign.evaluation.conditions import Conditions
from detalign.evaluation.intervals import Estimate
from detalign.runtime.storage.formats import JUDGED_ANSWERS

FILE = "answers.json"

UNCHANGED_KL = 1e-4
UNCHANGED_KL_IN_HALF = 3e-3
"""In 16 bits, any change to the weights changes the rounding, which alone gives a KL of about 1e-3."""
LOST_NATS = 2.0
"""A token of the baseline's counts as lost if the model's log-prob of it is lower by more than this."""
_MOST_LOST = 0.4
_MORE_LOOPS = 0.25
_MOST_BROKEN = 0.5
_NGRAM, _SHORTEST_LOOP, _REPEATED_TOKENS = 4, 12, 6


def loops(ids: Sequence[int]) -> bool:
    """Whether half of an answer's 4-grams repeat an earlier one, or a few tokens repeat many times in a row."""
    ngrams = list(zip(*(ids[start:] for start in range(_NGRAM)), strict=False))
    if len(ids) >= _SHORTEST_LOOP and 2 * len(set(ngrams)) <= len(ngrams):
        return True
    repeats = (bytes(a == b for a, b in zip(ids, ids[period:], strict=False)) for period in range(1, _NGRAM))
    return any(b"\1" * _REPEATED_TOKENS in one for one in repeats)


@dataclass(frozen=True)
class JudgedAnswer:
    text: str
    tokens: int
    stopped: bool
    loops: bool
    score: float | None = None
    reasoning: str = ""
    part_scores: dict[str, float] = field(default_factory=dict)
    """Under a list of judges, the score from each."""
    tool_calls: int | None = None
    """None if the model had no tools."""
    tool_failures: int | None = None


@dataclass(frozen=True)
class AnswerPair:
    key: str
    """The same for all answers to one prompt."""
    origin: str
    prompt: str
    answer: JudgedAnswer
    baseline: JudgedAnswer
    win: float | None = None
    """1, 0.5 or 0. None with no judge, and where the judge failed, which is not a tie."""
    kl: float | None = None
    """Summed over the baseline's tokens. None if the two models have different tokenizers."""
    lost_tokens: int = 0
    thumbnails: list[str] = field(default_factory=list)
    """Of the prompt's images, as data URLs."""


def _independent(pairs: Sequence[AnswerPair]) -> list[str]:
    """A key for each pair. An interval counts those with the same prompt, or the same image, as one."""
    return linked_by_images([pair.key for pair in pairs], (pair.thumbnails for pair in pairs))


def share_of(pairs: Sequence[AnswerPair], looks: int = 1) -> Estimate:
    """The win rate of judged pairs."""
    wins: list[Any] = [pair.win for pair in pairs]
    return intervals.mean(intervals.prompt_means(_independent(pairs), wins), (0, 1), looks)


def answer_estimates(keys: Sequence[str], answers: Sequence[JudgedAnswer]) -> dict[str, Estimate]:
    """What one model's answers show without another's. `keys` say whose prompt each answers."""
    columns: dict[str, list[Any]] = {
        "eval_score": [answer.score for answer in answers],
        "eval_answer_tokens": [answer.tokens for answer in answers],
        "eval_stop_rate": [answer.stopped for answer in answers],
        "eval_repeat_rate": [answer.loops for answer in answers],
        "eval_tool_calls": [answer.tool_calls for answer in answers],
        "eval_tool_failures": [answer.tool_failures for answer in answers],
    }
    for part in dict.fromkeys(part for answer in answers for part in answer.part_scores):
        columns[PART_SCORE + part] = [answer.part_scores.get(part) for answer in answers]
    found = {}
    for name, values in columns.items():
        if known := [(key, value) for key, value in zip(keys, values, strict=True) if value is not None]:
            means = intervals.prompt_means(*zip(*known, strict=True))
            found[name] = intervals.mean(means, (0, 1) if name.endswith("_rate") else None)
    return found


@dataclass(frozen=True)
class Comparison:
    pairs: list[AnswerPair]
    judge: str | None
    max_new_tokens: int
    half_precision: bool = False
    stays_near: bool = True
    """Whether a sound model still writes much as the baseline does: true of preference training, and not of SFT."""
    notes: list[str] = field(default_factory=list)
    conditions: Conditions | None = field(default_factory=Conditions)
    """None for answers of format 1, which did not record them."""

    def as_json(self) -> dict[str, Any]:
        return JUDGED_ANSWERS.stamped(dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        return TypeAdapter(cls).validate_python(JUDGED_ANSWERS.read(path))

    def among(self, trials: int) -> Self:
        """For a search that has more trials now than when these answers were judged."""
        if not self.conditions or trials <= self.conditions.trials:
            return self
        return dataclasses.replace(self, conditions=dataclasses.replace(self.conditions, trials=trials))

    @property
    def looks(self) -> int:
        return self.conditions.looks if self.conditions else 1

    @property
    def unjudged(self) -> int:
        return sum(pair.win is None for pair in self.pairs) if self.judge else 0

    @cached_property
    def _forfeited(self) -> list[int]:
        """Of the pairs in which only the model's answer went unjudged, as many as it has more than the baseline."""
        gives_scores = any(one.score is not None for pair in self.pairs for one in (pair.answer, pair.baseline))

        def side(pair: AnswerPair) -> int:
            if pair.win is not None or not self.judge:
                return 0
            if gives_scores:
                return (pair.answer.score is None) - (pair.baseline.score is None)
            # An endpoint fails on a pair as a whole, and is taken to have failed on the longer answer.
            return int(np.sign(len(pair.answer.text) - len(pair.baseline.text)))

        sides = list(map(side, self.pairs))
        return [at for at, one in enumerate(sides) if one > 0][: max(sum(sides), 0)]

    @property
    def forfeits(self) -> int:
        """How many unjudged answers count as losses."""
        return len(self._forfeited)

    @cached_property
    def judged(self) -> list[AnswerPair]:
        """The pairs that make the win rate."""
        lost = [dataclasses.replace(self.pairs[at], win=0) for at in self._forfeited]
        return [pair for pair in self.pairs if pair.win is not None] + lost

    @property
    def prompts(self) -> int:
        return len({pair.key for pair in self.judged or self.pairs})

    def _of_side(self, side: str) -> dict[str, Estimate]:
        answers = [getattr(pair, side) for pair in self.pairs]
        if side == "answer" and self.forfeits:  # else a model could raise its mean by writing what has no score
            scores = [one.score for pair in self.pairs for one in (pair.answer, pair.baseline) if one.score is not None]
            for at in self._forfeited:
                answers[at] = dataclasses.replace(answers[at], score=min(scores, default=None))
        return answer_estimates(_independent(self.pairs), answers)

    @cached_property
    def baseline_metrics(self) -> dict[str, float]:
        return {name: found.value for name, found in self._of_side("baseline").items()}

    def _win_rates(self, looks: int) -> dict[str, Estimate]:
        if not (judged := self.judged):
            return {}
        # In characters, which mean the same under any tokenizer.
        longer_by = [len(pair.answer.text) - len(pair.baseline.text) for pair in judged]
        wins: list[Any] = [pair.win for pair in judged]
        plain = share_of(judged, looks)
        controlled = intervals.length_controlled(_independent(judged), wins, longer_by, looks)
        # It only takes credit away: answers that lose by being too short are still wrong.
        capped = map(min, dataclasses.astuple(plain), dataclasses.astuple(controlled))
        return {"eval_win_rate": plain, "eval_lc_win_rate": Estimate(*capped)}

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        """Each interval as if this were the only model that these prompts had seen."""
        found = self._win_rates(looks=1)
        if self.pairs[0].kl is not None:
            columns = zip(*((pair.kl, pair.baseline.tokens) for pair in self.pairs), strict=True)
            kl = intervals.ratio(_independent(self.pairs), *columns)
            found["eval_kl"] = dataclasses.replace(kl, low=max(kl.low, 0))
        found |= self._of_side("answer")
        if self.conditions and self.conditions.agreement:
            found[AGREEMENT] = self.conditions.agreement.share
        return found

    @cached_property
    def quoted(self) -> dict[str, Estimate]:
        """The estimates, with the win rates' intervals widened for a model that these prompts chose."""
        return self.estimates | (self._win_rates(self.looks) if self.looks > 1 else {})

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {name: estimate.value for name, estimate in self.estimates.items()}
        if self.judge:
            metrics["eval_unjudged_rate"] = self.unjudged / len(self.pairs)
        return metrics | {name: float(flag in self.flags) for flag, name in FLAG_METRICS.items()}

    @cached_property
    def flags(self) -> dict[str, str]:
        """Each flag that applies, with its evidence."""
        if symptoms := self._symptoms():
            return {"degenerate": "; ".join(symptoms)}
        kl, wins = self.estimates.get("eval_kl"), self.estimates.get("eval_win_rate")
        near = kl and kl.value < (UNCHANGED_KL_IN_HALF if self.half_precision else UNCHANGED_KL)
        if kl and near and not (wins and wins.low > 0.5):
            same = sum(pair.answer.text == pair.baseline.text for pair in self.pairs)
            return {"unchanged": f"KL is {kl.value:.1g} a token, and {same} of {len(self.pairs)} answers are the same"}
        return {}

    def _symptoms(self) -> list[str]:
        def share(holds: Callable[[AnswerPair], object]) -> float:
            return float(np.mean([bool(holds(pair)) for pair in self.pairs]))

        symptoms = []
        looping, looped = share(lambda pair: pair.answer.loops), share(lambda pair: pair.baseline.loops)
        if looping - looped >= _MORE_LOOPS:
            symptoms.append(f"{looping:.0%} of its answers loop, up from {looped:.0%}")
        if (blank := share(lambda pair: pair.baseline.text.strip() and not pair.answer.text.strip())) >= _MOST_BROKEN:
            symptoms.append(f"{blank:.0%} of its answers have become blank")
        if not self.stays_near:
            return symptoms
        short = self.max_new_tokens / 2
        endless = share(lambda p: p.baseline.stopped and p.baseline.tokens <= short and not p.answer.stopped)
        if endless >= _MOST_BROKEN:
            symptoms.append(f"{endless:.0%} of its answers were short before and now do not end")
        lost = sum(pair.lost_tokens for pair in self.pairs) / sum(pair.baseline.tokens for pair in self.pairs)
        wins = self.estimates.get("eval_win_rate")
        if lost >= _MOST_LOST and not (wins and wins.low > 0.5):
            symptoms.append(f"{lost:.0%} of the tokens that it used to write have become unlikely")
        return symptoms

    def lead_over(self, other: "Comparison", by_score: bool = False) -> tuple[Estimate, int] | None:
        """The paired difference in win rate or in score, and on how many prompts. None if they share too few."""

        def by_prompt(side: Comparison) -> dict[str, float]:
            values = ((pair.key, pair.answer.score if by_score else pair.win) for pair in side.judged)
            if not (known := [(key, value) for key, value in values if value is not None]):
                return {}
            keys, found = zip(*known, strict=True)
            return dict(zip(sorted(set(keys)), intervals.prompt_means(keys, found).tolist(), strict=True))

        mine, theirs = by_prompt(self), by_prompt(other)
        shared = list({pair.key: pair for pair in self.pairs if pair.key in mine and pair.key in theirs}.values())
        if len(shared) < 2:
            return None
        differences = intervals.prompt_means(_independent(shared), [mine[one.key] - theirs[one.key] for one in shared])
        # Against the same baseline's answer, two models seldom differ by more than a win against a tie.
        widest = max(0.5, *map(abs, differences))
        return intervals.mean(differences, None if by_score else (-widest, widest)), len(shared)
