"""What `detalign eval` finds. It imports no torch."""

from dataclasses import dataclass, field

from detalign.evaluation.comparison import Comparison, JudgedAnswer
from detalign.evaluation.intervals import Estimate
from detalign.evaluation.task_scores import TaskScore


@dataclass(frozen=True)
class ModelResult:
    name: str
    comparison: Comparison | None
    """None for a reward model, and where there is no baseline."""
    own: dict[str, Estimate]
    """What takes no comparison of answers, such as how it ranks the file's pairs."""
    answers: list[tuple[str, JudgedAnswer]] = field(default_factory=list)
    """Each prompt with an answer, where there is no baseline."""
    tasks: list[TaskScore] = field(default_factory=list)
    thumbnails: list[list[str]] = field(default_factory=list)
    """Of the images of each prompt in `answers`."""

    @property
    def estimates(self) -> dict[str, Estimate]:
        return (self.comparison.quoted if self.comparison else {}) | self.own

    @property
    def metrics(self) -> dict[str, float]:
        return (self.comparison.metrics if self.comparison else {}) | {k: e.value for k, e in self.own.items()}


@dataclass(frozen=True)
class EvalResults:
    data: str | None
    """None for tasks alone."""
    baseline: str | None
    models: list[ModelResult]
    no_worse_than: float | None = None
    """The points of win rate that a model may be below 50% and still get a yes."""
