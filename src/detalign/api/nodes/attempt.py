"""One rank's part in an attempt at a trial. No process of ours supervises the ranks, so they keep the records."""

import contextlib
import functools
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import filelock

from detalign.api.local.launch import restore_sigterm
from detalign.api.local.runner import trial_environment
from detalign.api.nodes.sharing import SharedFolder
from detalign.api.search.records import Records
from detalign.common.errors import DetalignError, InputError
from detalign.experiment.file import Experiment
from detalign.methods import Method
from detalign.runtime.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from detalign.runtime.local import LocalRuntime


def shared_records(experiment: Experiment, folder: RunFolder) -> Records:
    return Records(experiment, folder, filelock.FileLock(folder.path / ".records.lock"))


def check_rank_count(experiment: Experiment, launcher: str) -> None:
    """A trial's batch size follows from its ranks, so another number would train something else than the file says."""
    if (ranks := int(os.environ["WORLD_SIZE"])) != experiment.slots:
        raise InputError(
            f"{experiment.path}: `resources.slots_per_trial` is {experiment.slots}, and {launcher} has started {ranks} "
            f"rank(s). Start {experiment.slots} in all, or add `--config resources.slots_per_trial={ranks}`."
        )


class Attempt:
    """Every rank makes one, with the variables that torchrun sets, and makes the same calls."""

    def __init__(self, record_failure: Callable[[Records, int, DetalignError], object] = Records.fail_once) -> None:
        self.signal: int | None = None
        """What told this rank to save and stop."""
        self._record_failure = record_failure
        self._runtime: LocalRuntime | None = None

    def interrupt(self, number: int) -> None:
        """Any thread may call it. One rank is enough, since they ask each other after every step."""
        self.signal = number
        if self._runtime:
            self._runtime.interrupt()

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        os.register_at_fork(after_in_child=restore_sigterm)
        handled = (signal.SIGINT, signal.SIGTERM)
        before = {number: signal.signal(number, lambda number, _: self.interrupt(number)) for number in handled}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def join(self, experiment: Experiment, hp: Method) -> None:
        os.environ.update(experiment.secrets)  # some libraries read their variables as they are imported
        from detalign.training.trial.setup import join_group

        join_group(hp)

    def train(self, records: Records, number: int) -> bool:
        """True if the trial has finished, and False if it was interrupted. A failure is recorded, and raised."""
        from detalign.runtime.distributed import ranks
        from detalign.runtime.local import LocalRuntime
        from detalign.training.trial import run_trial

        experiment, trial = records.experiment, records.folder.trial(number)
        if ranks.on_rank_zero(trial.is_finished):  # it finished in the seconds after Slurm had requeued it
            ranks.on_rank_zero(lambda: records.end(number))
            return True
        _check_shared(SharedFolder.run(records.folder.path))  # until then, a rank cannot record a failure there
        with self.recording_failure(records, number):
            _check_shared(SharedFolder.cache(experiment.trial(experiment.points[number - 1]).cache))
            info = ranks.on_rank_zero(lambda: records.start(number))
            os.environ.update(trial_environment(experiment, trial))
            ask_searcher = functools.partial(records.should_stop, number)
            self._runtime = LocalRuntime(trial.path.absolute(), info, ask_searcher)
            if self.signal:
                self._runtime.interrupt()
            run_trial(experiment.method, self._runtime)
            ranks.barrier()  # the scratch folder goes next
            ranks.on_rank_zero(lambda: records.end(number))
            return ranks.on_rank_zero(trial.is_finished)

    @contextlib.contextmanager
    def recording_failure(self, records: Records, number: int) -> Iterator[None]:
        """A rank may fail alone, and the others then fail on its broken connection. So the first to fail records it."""
        try:
            yield
        except Exception as error:
            crash = DetalignError(f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc().rstrip()}")
            failure = error if isinstance(error, DetalignError) else crash
            if not self.signal:  # after one, ranks and their helpers are being killed, which is no fault of the trial
                self._record_failure(records, number, failure)
            raise failure from None  # as on one machine, where it undoes an extension that has saved nothing


def _check_shared(folder: SharedFolder) -> None:
    from detalign.runtime.distributed import ranks

    if int(os.environ["LOCAL_WORLD_SIZE"]) == ranks.count():
        return
    node = f"{socket.gethostname()} (rank {ranks.rank()})"
    with contextlib.ExitStack() as stack:
        probe, first = ranks.on_rank_zero(lambda: (stack.enter_context(folder.locked_probe()), node))
        ranks.together(lambda: None if ranks.is_rank_zero() else folder.check_probe(probe, node, first))
