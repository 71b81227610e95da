"""The examples of each optimizer step."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from detalign.common.errors import DetalignError
from detalign.data.examples import in_memory
from detalign.data.packing import planning
from detalign.methods.records import Example, Examples, ExampleStream
from detalign.models.scoring import ExampleScores
from detalign.runtime.distributed.placement import Placement


@dataclass(frozen=True)
class Step:
    """The examples of all ranks."""

    indices: list[int]
    examples: list[Example]
    """If there are none, the step leaves the weights as they are."""
    position: Any = None
    """A JSON value with which the source continues after this step."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Logged with the update's own. `seconds` is the time that making the step took."""
    on_logps: Callable[[list[ExampleScores]], None] | None = None
    """Gets the policy's log-probs of each example before the weights change, on every rank."""


class StepFailed(DetalignError):
    """Raised on every rank by a source that could not make a step. The steps before it are good."""


class StepSource(Protocol):
    """Gives every rank the same steps. The loop asks for each after the update before it, so it may use the model."""

    def steps_after(self, step: int, position: Any) -> Iterator[Step]:
        """Without end. After a resume they must be the steps that the unbroken run would have had."""


@dataclass(frozen=True)
class EpochSteps:
    """An epoch's last step may be short: nothing is repeated to fill it."""

    examples: Examples
    size: int
    seed: int | None
    """None keeps the order of the source."""
    drop_last: bool

    @property
    def steps_per_epoch(self) -> int:
        count = len(self.examples)
        return max(1, count // self.size) if self.drop_last else math.ceil(count / self.size)

    def steps_after(self, step: int, position: Any) -> Iterator[Step]:
        return (Step(indices, [self.examples[index] for index in indices]) for indices in self.indices_after(step))

    def indices_after(self, step: int) -> Iterator[list[int]]:
        examples, seed, per_epoch = self.examples, self.seed, self.steps_per_epoch
        for epoch in itertools.count(step // per_epoch):
            order = np.arange(len(examples)) if seed is None else planning.epoch_order(examples.groups, seed, epoch)
            for number in range(max(0, step - epoch * per_epoch), per_epoch):
                yield order[number * self.size : (number + 1) * self.size].tolist()


@dataclass(frozen=True)
class StreamedSteps:
    """Each rank reads and tokenizes its own part of a step, and all ranks then get the whole step, to balance it."""

    stream: ExampleStream
    size: int
    seed: int
    steps_per_epoch: int
    placement: Placement
    rows: Callable[[Examples], Examples]
    """The method's, which here sees one step at a time."""

    def steps_after(self, step: int, position: Any) -> Iterator[Step]:
        # On another number of ranks, the stream is still read in as many parts as it began with.
        count = len(position) if position else self.placement.data_ranks
        readers = {
            part: self.stream.steps(self.size // count, part, count, self.seed, position[part] if position else None)
            for part in range(self.placement.data_rank, count, self.placement.data_ranks)
        }
        while True:
            read = self.placement.gather({part: next(reader) for part, reader in readers.items()})
            parts = [read[part % len(read)][part] for part in range(count)]
            examples = self.rows(in_memory([example for part, _ in parts for example in part]))
            indices = list(range(len(examples)))
            yield Step(indices, [examples[index] for index in indices], [position for _, position in parts])
