"""What the ranks tell the launcher about a trial. It imports no torch."""

from dataclasses import dataclass
from typing import Literal

Part = Literal[
    "start", "data", "reference", "baseline", "judge", "sampling", "training", "validation", "judging", "saving", "end"
]
"""`judge` is what the judge does before the first step, and `end` is the last checkpoint and the model."""


@dataclass(frozen=True)
class Workload:
    """All that a trial does if nothing stops it."""

    steps: range
    steps_per_epoch: int
    step_tokens: float
    """The mean. Answers that are yet to be sampled count at their limit."""
    validate_at: frozenset[int]
    judge_at: frozenset[int]
    save_at: frozenset[int]
    shared: dict[str, tuple[Part, float]]
    """By cache key, what the cache lacks and the first trial computes for all: a part, and how much of it."""
    own_baseline: bool
    set_up_seconds: float
    """With the preparation of any data that the cache lacked."""

    def units(self, last: int) -> dict[Part, float]:
        """How much it does of each part that is not shared, if it ends at that step."""
        first, tokens = self.steps.start, (last + 1 - self.steps.start) * self.step_tokens

        def count(steps: frozenset[int]) -> int:
            return sum(first <= step <= last or (step, first) == (0, 1) for step in steps)

        return {
            "start": 1,
            "baseline": self.own_baseline,
            "judge": self.own_baseline,
            "sampling": tokens,
            "training": tokens,
            "validation": count(self.validate_at),
            "judging": count(self.judge_at),
            "saving": count(self.save_at - {0, last}),
            "end": 1,
        }


@dataclass(frozen=True)
class UnitCosts:
    """Of one unit of each part, as `Workload` counts them."""

    seconds: dict[Part, float]
    requests: dict[Part, float]
    """To a judge's endpoint."""
    set_up_seconds: float
    """With the data in the cache."""
    device: str
    answer_tokens: tuple[float, int] | None = None
    """Of the answers that the timed steps sampled: the mean, and the limit."""
