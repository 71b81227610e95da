"""Starts the ranks that count each setting's work, and those that time it."""

import contextlib
import functools
import json
import signal
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detalign.api.local.launch import Allocation, Ask, Job
from detalign.api.search.records import goal_of
from detalign.common.errors import DetalignError
from detalign.config.server import ServerSettings
from detalign.experiment.file import Experiment
from detalign.methods.on_policy import SamplingMethod
from detalign.runtime.protocol import TrialInfo
from detalign.training.timing.costs import UnitCosts, Workload


def _count(method: str, slots: int, folder: Path, trials: list[TrialInfo], ask: Ask) -> None:
    from detalign.api.local.warm import IMPORT_SECONDS
    from detalign.runtime.local import LocalRuntime
    from detalign.training.timing.counting import begin_attempt, count_work

    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    ask("imports", IMPORT_SECONDS)
    for trial in trials:
        try:
            with begin_attempt(method, LocalRuntime(folder / str(trial.id), trial), slots) as attempt:
                ask(trial.id, count_work(attempt))
        except DetalignError as error:
            ask(trial.id, error)


def _clear(server: ServerSettings, cache: Path, trial_key: str, ask: Ask) -> None:
    from detalign.training.trial.server import clear_server

    clear_server(server, cache, trial_key)


def _time(method: str, slots: int, folder: Path, trial: TrialInfo, began: float, ask: Ask) -> None:
    from detalign.config.user_code import running_files_once
    from detalign.runtime.local import LocalRuntime
    from detalign.runtime.outages import explaining_a_full_disk
    from detalign.training.timing.counting import begin_attempt
    from detalign.training.timing.trial import time_work

    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    runtime = LocalRuntime(folder / str(trial.id), trial)
    with explaining_a_full_disk(), running_files_once(), begin_attempt(method, runtime, slots) as attempt:
        ask("costs", (time_work(attempt, runtime, began), time.monotonic()))


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Else a checkpoint would be left behind."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield


@dataclass
class Bench:
    """Trials are named by their numbers. One that would fail gives its error."""

    experiment: Experiment
    allocation: Allocation
    parent: Path | None
    """In which a temporary folder takes the checkpoints."""
    import_seconds: float = field(default=0, init=False)

    def count(self, numbers: Sequence[int]) -> dict[int, Workload | DetalignError]:
        told = self._run(_count, list(map(self._info, numbers)), is_shown=len(numbers) == 1)
        self.import_seconds = told.pop("imports")
        return told

    def time(self, number: int) -> UnitCosts | DetalignError:
        trial = self._info(number)
        try:
            costs, ended = self._run(_time, trial, time.monotonic())["costs"]
        except (DetalignError, KeyboardInterrupt) as error:
            self._clear_server(trial)
            if isinstance(error, KeyboardInterrupt):
                raise
            return error
        return replace(costs, seconds=costs.seconds | {"end": costs.seconds["end"] + time.monotonic() - ended})

    def _clear_server(self, trial: TrialInfo) -> None:
        """The ranks were killed, so they may have left an adapter on a vLLM server, and weights in its folder."""
        hp = self.experiment.trial(self.experiment.trials[trial.id - 1].point)
        if isinstance(hp, SamplingMethod) and hp.on_policy and (server := hp.on_policy.server):
            clear = functools.partial(_clear, server, hp.cache, trial.key)
            with contextlib.suppress(DetalignError):  # it must not hide why they were
                Job(clear, Allocation(ranks=1), environment=self.experiment.secrets).wait()

    def _info(self, number: int) -> TrialInfo:
        experiment, trial = self.experiment, self.experiment.trials[number - 1]
        hparams = json.loads(json.dumps(experiment.hparams(trial.point)))
        return TrialInfo(number, experiment.name, uuid.uuid4().hex, hparams, goal_of(experiment, trial))

    def _run(self, work: Callable[..., None], *arguments: Any, is_shown: bool = True) -> dict[Any, Any]:
        experiment, told = self.experiment, dict[Any, Any]()
        with _sigterm_as_interrupt(), tempfile.TemporaryDirectory(prefix=".estimate-", dir=self.parent) as name:
            folder = Path(name).absolute()
            own = functools.partial(work, experiment.method, experiment.slots, folder, *arguments)
            Job(own, self.allocation, told.__setitem__, experiment.secrets, None if is_shown else folder / "log").wait()
        return told
