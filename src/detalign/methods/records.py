"""Tokenized examples: what the data layer hands to training, for every method."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Answer:
    ids: Ids
    weights: NDArray[np.float32]
    """One for each id: 0 where the token is context only, else its weight in the loss (as a rule 1)."""
    arrays: Mapping[str, NDArray[np.float32]] = field(default_factory=dict)
    """More values for each id, such as advantages. All answers of a step have the same names."""

    @classmethod
    def trained(cls, ids: Ids | list[int]) -> "Answer":
        """All its tokens but an image's placeholders, whose ids are negative."""
        array = np.asanyarray(ids, dtype=np.int32)
        return cls(array, (array >= 0).astype(np.float32))

    def with_arrays(self, **arrays: NDArray[np.float32]) -> "Answer":
        return replace(self, arrays={**self.arrays, **arrays})


@dataclass(frozen=True, eq=False)
class Example:
    prompt: Ids
    """Never empty, since its last token predicts the answer's first. For SFT, all before the first trained token."""
    answers: tuple[Answer, ...]
    """Chosen and rejected, a roll-out's branches, none for a prompt alone, or else one. Each has a trained token."""
    origin: str = ""
    """File and row, for messages."""
    label: bool | None = None
    """Whether an unpaired answer is desirable."""
    margin: float = 0.0


@dataclass(frozen=True)
class Rollout:
    """An answer that the policy sampled, with what the judge made of it."""

    prompt: Ids
    """The tokens that all its branches start with."""
    answers: tuple[Answer, ...]
    """One for each branch, of which only a roll-out with tools may have several.

    They hold the sampled tokens as they are, so an answer that was cut off has no end of turn.
    """
    stopped: bool
    """False if it was cut off."""
    score: float | None
    """None if the judge gave none, which is not the same as 0."""
    stats: Mapping[str, float] = field(default_factory=dict)
    """What the method's `rollout_objective` made of it."""

    @property
    def tokens(self) -> int:
        """Those that were sampled."""
        return sum(int(np.count_nonzero(answer.weights)) for answer in self.answers)


@dataclass(frozen=True)
class RolloutGroup:
    """The roll-outs of one prompt."""

    prompt: Example
    rollouts: Sequence[Rollout]

    def example(self, rollout: Rollout, **values: float) -> Example:
        """That roll-out as an example, with each of `values` as an array of its tokens."""
        answers = tuple(
            answer.with_arrays(**{name: np.full(len(answer.ids), value, np.float32) for name, value in values.items()})
            for answer in rollout.answers
        )
        return replace(self.prompt, prompt=rollout.prompt, answers=answers)


class Examples(Protocol):
    """A split with random access, the same on every rank."""

    @property
    def fingerprint(self) -> str:
        """A hash of all that training reads from the examples, in their order."""

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Shape [examples, 3]: the tokens of the prompt and of each answer, 0 for an answer that is absent."""

    @property
    def groups(self) -> NDArray[np.int64]:
        """Neighbours with one number are pairs from one ranked list. Shuffling keeps them together."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


@runtime_checkable
class ExampleStream(Protocol):
    """A training split that is read as it is used."""

    @property
    def fingerprint(self) -> str: ...

    def steps(
        self, per_rank: int, rank: int, ranks: int, seed: int, position: Any = None
    ) -> Iterator[tuple[list[Example], Any]]:
        """Yields this rank's examples for each step, without end, each with a JSON value.

        Passing that value as `position` resumes with the step after.
        """

    def take_questions(self) -> Any:
        """The QUESTION records of the rows that this rank has read for training since the last call."""
