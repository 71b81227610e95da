"""What a judge is. All ranks call each method with the same arguments, and all get the same result."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from detalign.common.errors import InputError
from detalign.data.prompts import Prompt
from detalign.generation.completion import Completion
from detalign.runtime.sources import ModelSource

T = TypeVar("T")


@dataclass(frozen=True)
class Response:
    prompt: Prompt
    completion: Completion


@dataclass(frozen=True)
class Judgement:
    win: float | None
    """1 if the answer is better than the baseline's, 0.5 for a tie, 0 if it is worse, None if the judge failed."""
    score: float | None = None
    baseline_score: float | None = None
    parts: dict[str, float] = field(default_factory=dict)
    """Under a list of judges, the answer's score from each that gave one, before its weight."""

    @classmethod
    def of_scores(cls, mine: float | None, theirs: float | None, parts: dict[str, float] | None = None) -> "Judgement":
        win = None if mine is None or theirs is None else 0.5 if mine == theirs else float(mine > theirs)
        return cls(win, mine, theirs, parts or {})


class TrainingProgress(NamedTuple):
    """For a reward function's `trainer_state`."""

    step: int
    """The steps done."""
    steps: int
    epoch: float


@dataclass(frozen=True)
class Scored:
    """The scores of answers that are trained on, and what else the judge said about them."""

    scores: list[float | None]
    parts: dict[str, list[float | None]] = field(default_factory=dict)
    """Under a list of judges, each one's scores before its weight."""
    notes: dict[str, list[Any]] = field(default_factory=dict)
    """What functions gave to `log_extra`: a JSON value for each answer."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What they gave to `log_metric`."""


class Judge(ABC):
    name: str
    kind: str
    """`function`, `reward_model` or `endpoint`, or `sum` for a list."""
    identity: str
    """A hash of its content, as `judge_identity` gives it."""
    source: ModelSource | None = None
    """A reward model's files."""

    @property
    def parts(self) -> list["Judge"]:
        """Itself alone, unless it is a list."""
        return [self]

    @abstractmethod
    def prepare(self, baseline: Sequence[Response]) -> None:
        """Does what needs the baseline's answers alone, and so finds a judge that does not work before any training."""

    @abstractmethod
    def compare(self, answers: Sequence[Response], baseline: Sequence[Response]) -> list[Judgement]:
        """Each answer against the baseline's at the same index. Equal answers tie."""

    def how_it_reads(self, prompts: Sequence[Prompt]) -> list[str]:
        """For a cache key: what else than `identity` decides its scores on these prompts. Ask each of `parts`."""
        return []

    def keep_loaded(self) -> None:  # noqa: B027
        """For a caller that judges at every step: a judge that is a model then stays in memory between calls."""


class ScoringJudge(Judge):
    """A judge that scores each answer on its own."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._baseline_scores: dict[Hashable, float | None] = {}

    @abstractmethod
    def score(self, responses: Sequence[Response]) -> list[float | None]:
        """Higher is better. None where the judge has no opinion."""

    def score_in_training(self, responses: Sequence[Response], progress: TrainingProgress | None) -> Scored:
        """`progress` is None for answers that are not trained on."""
        return Scored(self.score(responses))

    def _key(self, response: Response) -> Hashable:
        """Equal for answers that the judge cannot tell apart."""
        return response.prompt.key, response.completion.identity

    def _score_baseline(self, baseline: Sequence[Response]) -> list[float | None]:
        return self.score(baseline)

    def prepare(self, baseline: Sequence[Response]) -> None:
        scores = self._score_baseline(baseline)
        if all(score is None for score in scores):
            raise InputError(
                f"The judge {self.name} gave no score to any of {len(scores):,} answers, so it can compare none. "
                f"The first prompt is at {baseline[0].prompt.origin}."
            )
        self._baseline_scores = {self._key(response): score for response, score in zip(baseline, scores, strict=True)}

    def compare(self, answers: Sequence[Response], baseline: Sequence[Response]) -> list[Judgement]:
        # Each distinct answer is scored once, so that rounding in another batch cannot break a tie.
        new = {self._key(r): r for r in (*answers, *baseline) if self._key(r) not in self._baseline_scores}
        scores = self._baseline_scores | dict(zip(new, self.score(list(new.values())) if new else [], strict=True))
        pairs = zip(answers, baseline, strict=True)
        return [Judgement.of_scores(scores[self._key(answer)], scores[self._key(other)]) for answer, other in pairs]


def run_coroutine(work: Coroutine[Any, Any, T]) -> T:
    """In another thread if this one is running a loop already, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
