"""Gives each second of a trial to one of its parts, and extrapolates from samples. All ranks must make each call."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from detalign.runtime.distributed import ranks
from detalign.training.timing.costs import Part

T = TypeVar("T")
Cost = NDArray[np.float64]
"""Seconds, and requests to a judge's endpoint."""


class Stopwatch:
    def __init__(self, began: float) -> None:
        """`began` is the `time.monotonic` at which the ranks were started. What no part claims is start-up."""
        self.costs: dict[Part, Cost] = defaultdict(lambda: np.zeros(2))
        self._open, self._since = [self.costs["start"]], began

    def charge(self, cost: Any) -> None:
        """For work that the real trial would do here."""
        self._open[-1] += cost

    def _lap(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = max(ranks.gather(time.monotonic()))  # so that all ranks decide alike
        self.charge([now - self._since, 0])
        self._since = now

    @contextlib.contextmanager
    def apart(self, part: Part | None = None) -> Iterator[Cost]:
        """What happens inside counts only for that part, or with none only for the array that it yields."""
        self._lap()
        self._open.append(self.costs[part] if part else np.zeros(2))
        yield self._open[-1]
        self._lap()
        self._open.pop()

    @contextlib.contextmanager
    def scaled(self, times: float) -> Iterator[None]:
        with self.apart() as cost:
            yield
        self.charge(cost * times)

    def extrapolated(self, work: Callable[[int], object], sizes: Sequence[int], total: int) -> Cost:
        """Of `work(total)`, from its cost at one or two smaller sizes."""
        timed = {}
        for size in [total] if total <= sum(sizes) else sizes:
            with self.apart() as timed[size]:
                work(size)
        return along_line(timed, total)


def along_line(timed: dict[int, Cost], total: int) -> Cost:
    """Noise must give neither a fixed cost nor a cost for each item that is below zero."""
    small, large = min(timed), max(timed)
    mean = timed[large] / large
    slope = np.clip((timed[large] - timed[small]) / (large - small), 0, mean) if small < large else mean
    return timed[large] + slope * (total - large)


def spread(items: Sequence[T], count: int) -> list[T]:
    """The middle item of each of `count` equal stretches."""
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]
