"""Running on this machine every trial of an experiment that its folder does not yet hold finished."""

import functools
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from detalign.api.local.devices import allocations_for, find_gpus
from detalign.api.local.launch import Allocation, Ask, Job
from detalign.api.search.records import Records
from detalign.common.errors import DetalignError, Interrupted
from detalign.common.terminal import notice
from detalign.experiment.file import Experiment
from detalign.runtime.protocol import Runtime, TrialInfo
from detalign.runtime.storage.claim import claim
from detalign.runtime.storage.run_folder import RunFolder, TrialFolder

TrialFunction = Callable[[str, Runtime], None]


def run_here(
    experiment: Experiment, folder: RunFolder, concurrent: int | None, extend: bool, longer: Sequence[int]
) -> None:
    with claim(folder, experiment, extend, longer) as planned:
        runner = Runner(planned, folder)
        runner.run(concurrent)
        if runner.signal:
            raise interrupted(folder, runner.signal)
        runner.raise_if_nothing_trained(extend, longer)
        runner.records.write_report(extend)


def interrupted(folder: RunFolder, signal: int) -> Interrupted:
    return Interrupted(f"Interrupted. The same command resumes from what {folder.path} holds.", signal)


def trial_environment(experiment: Experiment, trial: TrialFolder) -> dict[str, str]:
    return {"WANDB_DIR": os.environ.get("WANDB_DIR") or str(trial.path.absolute())} | experiment.secrets


def _run_trial(method: str, runtime: Runtime) -> None:
    from detalign.training.trial import run_trial

    run_trial(method, runtime)


def _on_each_rank(trial: TrialFunction, method: str, folder: Path, info: TrialInfo, ask_searcher: Ask) -> None:
    from detalign.runtime.local import open_runtime

    trial(method, open_runtime(folder, info, ask_searcher))


class Runner:
    """The caller holds the folder. Afterwards `errors` has the failed trials, and `signal` what interrupted the run."""

    def __init__(self, experiment: Experiment, folder: RunFolder, trial: TrialFunction = _run_trial) -> None:
        self.records = Records(experiment, folder)
        self.errors: dict[int, DetalignError] = {}
        self.signal: int | None = None
        self._experiment = experiment
        self._folder = folder
        self._trial = trial
        self._jobs: dict[int, tuple[Job, Allocation]] = {}
        self._is_search = experiment.searcher.name != "single"
        self._to_logs = False
        self._started = 0

    def run(self, concurrent: int | None = None) -> None:
        if not (waiting := deque(self.records.prepare())):
            return
        free = deque(allocations_for(self._experiment, find_gpus(self._experiment), concurrent))
        self._to_logs = len(free) > 1
        with self._supervising():
            while self._jobs or (waiting and not self.signal):
                while free and waiting and not self.signal:
                    self._start(waiting.popleft(), free.popleft())
                wait([ready for job, _ in self._jobs.values() for ready in job.waitables()], timeout=0.5)
                for number, (job, allocation) in list(self._jobs.items()):
                    if job.poll():
                        self._end(number)
                        free.append(allocation)
                        if self.records.ends_search(self.errors.get(number)):
                            waiting.clear()

    def raise_if_nothing_trained(self, extend: bool = False, named: Collection[int] = ()) -> None:
        self.records.raise_if_nothing_trained(self.errors, self._started, extend, named)

    @contextmanager
    def _supervising(self) -> Iterator[None]:
        def on_signal(number: int, _: Any) -> None:
            # `timeout` sends its SIGTERM twice, so only a second Ctrl-C quits at once.
            if self.signal and number == signal.SIGINT:
                raise KeyboardInterrupt
            if not self.signal:
                os.write(2, b"\nSaving after this step. Ctrl-C again quits at once, and keeps the last checkpoint.\n")
            self._interrupt(number)

        handled = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, on_signal) for number in handled}
        try:
            yield
        except KeyboardInterrupt:
            pass
        finally:
            for job, _ in self._jobs.values():
                job.kill()
            for number, handler in before.items():
                signal.signal(number, handler)
            self.records.summarize(*self._jobs)

    def _interrupt(self, number: int) -> None:
        self.signal = number
        for job, _ in self._jobs.values():
            job.interrupt()

    def _start(self, number: int, allocation: Allocation) -> None:
        info, folder = self.records.start(number), self._folder.trial(number)
        if self._is_search:
            output = f" Its output goes to {folder.log}." if self._to_logs else ""
            notice(self.records.headline(number) + output, style="bold")
        job = Job(
            functools.partial(_on_each_rank, self._trial, self._experiment.method, folder.path.absolute(), info),
            allocation,
            answer=functools.partial(self.records.should_stop, number),
            environment=trial_environment(self._experiment, folder),
            log=folder.log if self._to_logs else None,
        )
        self._jobs[number] = job, allocation
        self._started += 1
        if self.signal:  # it came while the ranks were starting
            job.interrupt()

    def _end(self, number: int) -> None:
        job, _ = self._jobs.pop(number)
        job.kill()
        is_cut_short = not self._folder.trial(number).is_finished() and not self.signal
        if job.error and is_cut_short:
            self.errors[number] = job.error
        elif job.error:
            notice(f"Trial {number}: {job.error}", style="red")
        elif is_cut_short:  # a rank was signalled, and this process was not
            self._interrupt(signal.SIGTERM)
        self.records.end(number, self.errors.get(number))
        if self._is_search:
            self.records.tell_ending(number, self.errors)
