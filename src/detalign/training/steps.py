"""The examples of each optimizer step. They depend on the seed and the step alone, so a resume sees the same."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from detalign.distributed.placement import Placement
from detalign.losses.mismatch import with_answer_of
from detalign.packing import planning
from detalign.records import Example, Examples, ExampleStream


@dataclass(frozen=True)
class Step:
    """All ranks' examples."""

    indices: list[int]
    examples: list[Example]
    stream_positions: list[Any] | None = None


def steps_per_epoch(examples: int, step_size: int, drop_last: bool) -> int:
    return max(1, examples // step_size) if drop_last else math.ceil(examples / step_size)


def shuffled_steps(examples: Examples, size: int, per_epoch: int, seed: int | None, start: int) -> Iterator[Step]:
    """Without a seed the order is the source's. An epoch's last step may be short: nothing is repeated to fill it."""
    for epoch in itertools.count(start // per_epoch):
        order = np.arange(len(examples)) if seed is None else planning.epoch_order(examples.groups, seed, epoch)
        for step in range(max(0, start - epoch * per_epoch), per_epoch):
            indices = order[step * size : (step + 1) * size].tolist()
            yield Step(indices, [examples[index] for index in indices])


def streamed_steps(
    stream: ExampleStream, size: int, placement: Placement, seed: int, positions: list[Any] | None, max_length: int
) -> Iterator[Step]:
    """Each rank reads and tokenizes its own part, and then all learn the whole step, to balance it."""
    rank, ranks = placement.data_rank, placement.data_ranks
    for mine in stream.steps(size // ranks, rank, ranks, seed, positions[rank] if positions else None):
        parts = placement.gather(mine)
        examples = [example for part, _ in parts for example in part]
        if examples[0].label is not None:
            examples = [with_answer_of(example, examples[at - 1], max_length) for at, example in enumerate(examples)]
        yield Step(list(range(len(examples))), examples, [position for _, position in parts])


class StepLoader:
    """What the Trainer takes for a data loader: the whole run as one epoch, an item a step."""

    def __init__(self, steps: Iterator[Step], total: int) -> None:
        self._steps, self._total = steps, total

    def __len__(self) -> int:
        return self._total

    def __iter__(self) -> Iterator[dict[str, Step]]:
        return ({"step": step} for step in self._steps)
