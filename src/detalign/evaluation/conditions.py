"""All that a verdict needs to know about a comparison, beside its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from detalign.evaluation import intervals
from detalign.evaluation.intervals import Estimate


@dataclass(frozen=True)
class Accuracy:
    """How often a judge ranks labelled pairs as their labels do. A tie counts half."""

    share: Estimate
    prompts: int

    @classmethod
    def of(cls, prompts: Sequence[object], right: Sequence[float], looks: int = 1) -> Self:
        """`looks` counts the judges that this one was chosen from on these pairs."""
        means = intervals.prompt_means(list(map(str, prompts)), right)
        return cls(intervals.mean(means, (0, 1), looks), len(means))

    @property
    def beats_chance(self) -> bool:
        return self.share.low > 0.5


@dataclass(frozen=True)
class Conditions:
    trials: int = 1
    """How many models these prompts chose between: a search's trials, or the models of `detalign eval`."""
    steps: int = 1
    """For each of those, how many steps could have become its result."""
    left_out: int = 0
    """Prompts that were not judged, because a model of the comparison or the judge was trained on them."""
    agreement: Accuracy | None = None
    """On the data's held-out pairs."""
    reward_models: list[Accuracy | None] = field(default_factory=list)
    """The held-out accuracy of each reward model of the judge that detalign trained. None if it held out nothing."""
    trained_against: bool = False
    """Whether the model learnt from the verdicts of this reward model or endpoint."""
    prompts_unknown: bool = False
    """Whether its training prompts are no longer known, and the user has not vouched for these."""
    chose_length: bool = True
    """Whether the user set `max_new_tokens`, and so said that an answer must be good within it."""

    @property
    def looks(self) -> int:
        return self.trials * self.steps


def left_out_sentence(count: int) -> str:
    return (
        f"{count:,} other prompts are left out, since a model of the comparison or the judge was trained on them or "
        "on their images."
    )
