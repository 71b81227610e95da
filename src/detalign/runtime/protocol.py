"""What a trial needs from the place where it runs. Every rank makes every call, in the same order."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

Group = Literal["training", "validation"]
Stop = Literal["interrupted", "stopped"]
"""`interrupted`: preempted, and to be resumed. `stopped`: ended for good by the searcher."""


@dataclass(frozen=True)
class Goal:
    """What the searcher looks for."""

    metric: str
    smaller_is_better: bool
    time_metric: str | None = None
    rungs: tuple[int, ...] = ()
    """Under ASHA, the values of `time_metric` at which it needs a validation. The last is `max_time`."""
    trials: int = 1
    """How many it chooses between."""


@dataclass(frozen=True)
class TrialInfo:
    id: int
    experiment: str
    """A name for people, and for the W&B group, that tells this experiment from others."""
    key: str
    """The same on every restart of this trial, and on no other trial anywhere."""
    hparams: dict[str, Any]
    goal: Goal
    url: str | None = None


@dataclass(frozen=True)
class Outcome:
    state: Literal["completed", "stopped", "interrupted"]
    steps: int
    model_step: int
    """The step of the checkpoint that is the trial's model: the last, or the best if that was asked for."""


class Runtime(Protocol):
    @property
    def info(self) -> TrialInfo: ...

    @property
    def scratch(self) -> Path:
        """An empty folder for this attempt, shared by at least a node's ranks. Checkpoints are written here first."""

    def report(self, group: Group, step: int, metrics: Mapping[str, float]) -> None:
        """Records rank 0's metrics. A step that is replayed after a restart stays recorded once."""

    def report_progress(self, fraction: float) -> None: ...

    def link(self, name: str, url: str) -> None:
        """Notes where else this trial can be seen. Only rank 0 calls it."""

    def pinned_inputs(self) -> dict[str, str]:
        """The versions of the inputs that this trial, or another of its experiment, began with. Only rank 0 asks."""

    def record_inputs(self, versions: Mapping[str, str]) -> None:
        """Only rank 0 calls it."""

    def should_stop(self, step: int) -> Stop | None:
        """Asked after every step and its validation, and with step 0 between chunks of the reference pass."""

    def is_preempted(self) -> bool:
        """Whether this rank has heard of a preemption. Any one rank may ask alone, as while it waits for the cache."""

    def restore(self) -> AbstractContextManager[Path | None]:
        """The checkpoint to resume from, if there is one: whole, verified, and readable on every rank."""

    def store(self, folder: Path, step: int, keep: int | None = 1) -> None:
        """Takes over a finished checkpoint in `scratch`. Where the runtime prunes, the best and `keep` latest stay.

        It may run in a thread of its own while later steps report and ask whether to stop.
        """

    def finish(self, outcome: Outcome) -> None:
        """Called last, after the checkpoint of `outcome.steps` is stored. An interrupted trial's steps are not read."""

    def diverged(self, step: int) -> bool:
        """Told of a loss that is not finite. True if the trial must still exit 0 for the search to continue."""
