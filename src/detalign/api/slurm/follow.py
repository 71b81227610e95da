"""Showing how a run's jobs are doing. They need nothing from this process, so it may end at any time."""

import signal
import time
from collections.abc import Mapping
from pathlib import Path

from detalign.api.search.records import Records
from detalign.api.slurm.failure import record_failure, undoing_failure
from detalign.api.slurm.request import UNSEEN
from detalign.common.errors import DetalignError, InputError, Interrupted, UnavailableError
from detalign.common.terminal import notice, warn
from detalign.data.report.summary import counted
from detalign.runtime.slurm import SlurmJob
from detalign.runtime.storage.submission import Submission

_MOST_SECONDS_BETWEEN_LOOKS = 30
_SECONDS_FOR_A_DISK = 90
"""A network file system may show another node's writes only after a minute."""
_LINES_OF_A_LOG = 8


class Follower:
    def __init__(self, records: Records, submission: Submission) -> None:
        self.errors: dict[int, DetalignError] = {}
        """Of the trials that stand as failed. After a node's failure, Slurm starts such a trial again."""
        self._records = records
        self._folder = records.folder
        self._submission = submission
        self._told: dict[int, str] = {}
        self._waiting_told = ""
        # The output of a lone trial is shown as it comes, as on this machine.
        self._log = self._folder.trial(submission.trials[0]).log if len(submission.trials) == 1 else None
        self._log_shown = self._log.stat().st_size if self._log and self._log.exists() else 0

    def show_state(self) -> None:
        self._look(self._submission.jobs())
        self._raise_if_undone()
        notice(f"The same command shows their state again. To cancel them: {self._submission.how_to_cancel}")

    def follow(self) -> None:
        """Until no job is left in the queue."""
        going_on = f"The same command follows them again. To cancel them: {self._submission.how_to_cancel}"
        notice(f"The jobs go on if you stop this command. {going_on}")
        started = last_in_queue = time.monotonic()
        try:
            while True:
                try:
                    self._look(jobs := self._submission.jobs())
                except UnavailableError as error:
                    warn(f"{error} The jobs go on.")
                    time.sleep(_MOST_SECONDS_BETWEEN_LOOKS)
                    continue
                is_lagging = any(job.state == "COMPLETED" and self._is_open(n) for n, job in jobs.items())
                if not all(job.has_ended for job in jobs.values()):
                    last_in_queue = time.monotonic()
                elif not is_lagging or time.monotonic() - last_in_queue > _SECONDS_FOR_A_DISK:
                    self._raise_if_undone()
                    self._note_unrecorded_ends()
                    return
                time.sleep(min(1 + (time.monotonic() - started) / 30, _MOST_SECONDS_BETWEEN_LOOKS))
        except KeyboardInterrupt:
            raise Interrupted(f"The jobs go on. {going_on}", signal.SIGINT) from None

    def tell_failures(self) -> None:
        """Before the trials are submitted again, which clears their errors. Perhaps nobody has followed their jobs."""
        if error := undoing_failure(self._submission):
            notice(f"The last attempt failed: {error}", style="red")
            return
        self._note_lost_jobs(self._submission.jobs())
        self._read_errors()
        for number in self.errors:
            self._records.tell_ending(number, self.errors)

    def raise_if_unfinished(self) -> None:
        if left := sum(map(self._is_open, self._submission.trials)):
            raise DetalignError(
                f"Slurm has no more jobs of {self._folder.path}, which has {counted(left, 'unfinished trial')}. "
                "The same command resumes the run."
            )

    def _raise_if_undone(self) -> None:
        if error := undoing_failure(self._submission):
            raise type(error)(f"The extension failed before it saved anything, so the run is as it was. {error}")

    def _is_open(self, number: int) -> bool:
        return self._folder.trial(number).is_open()

    def _read_errors(self) -> None:
        for number in self._submission.trials:
            if error := self._folder.trial(number).read_error():
                self.errors[number] = error
            else:
                self.errors.pop(number, None)

    def _look(self, jobs: Mapping[int, SlurmJob]) -> None:
        self._show_log()
        self._note_lost_jobs(jobs)
        if undoing_failure(self._submission):
            return
        self._read_errors()
        for number in self._submission.trials:
            job = jobs.get(number)
            state = job.state if job and self._is_open(number) else "ended"
            if state != self._told.get(number):
                self._told[number] = state
                self._tell(number, job, state)
        pending = [job for job in jobs.values() if job.state in ("PENDING", "REQUEUE_HOLD", "SPECIAL_EXIT")]
        reasons = ", ".join(sorted({job.reason for job in pending} - {"None"}))
        if (
            waiting := reasons and f"In the queue: {counted(len(pending), 'trial')} ({reasons})."
        ) != self._waiting_told:
            self._waiting_told = waiting
            if waiting:
                notice(waiting)

    def _tell(self, number: int, job: SlurmJob | None, state: str) -> None:
        trial = self._folder.trial(number)
        if state == "ended" and not trial.status_file.exists():
            notice(f"Trial {number} has left the queue without starting.")
        elif state == "ended" and self._records.total > 1:
            self._records.tell_ending(number, self.errors)
        elif job and state == "RUNNING":
            what = self._records.headline(number) + " It" if self._records.total > 1 else "The trial"
            step = f", at step {steps}" if (steps := trial.summary({})["steps"]) else ""
            notice(f"{what} runs on {job.nodes}{step}. Its output goes to {trial.log}.", style="bold")
        elif job and job.has_ended and state != "ended":
            notice(f"The job of trial {number} has ended as {job.state}.")

    def _show_log(self) -> None:
        if self._log and self._log.exists():
            with self._log.open("rb") as file:
                file.seek(self._log_shown)
                lines, newline, _ = file.read().rpartition(b"\n")
            self._log_shown += len(lines + newline)
            if newline:
                notice(lines.decode(errors="replace"))

    def _note_lost_jobs(self, jobs: Mapping[int, SlurmJob]) -> None:
        """Records the failure of each job that could not record its own, as when it was killed."""
        for number, job in jobs.items():
            is_lost = job.state in ("FAILED", "OUT_OF_MEMORY") and self._is_open(number)
            if is_lost and Submission.read(self._folder) == self._submission:  # else it has been submitted again
                record_failure(self._submission, self._records, number, self._cause(number, job))

    def _note_unrecorded_ends(self) -> None:
        """A job that is killed just after its trial has finished has not said so in the summary, or named a winner."""
        with self._records.lock:
            recorded = {trial["id"]: trial["state"] for trial in self._folder.read_summary()["trials"]}
            left_out = [n for n in self._submission.trials if recorded.get(n) == "interrupted" and not self._is_open(n)]
            if left_out and Submission.read(self._folder) == self._submission:
                for number in left_out:
                    self._records.end(number)
                self._records.write_report(self._submission.extends)

    def _cause(self, number: int, job: SlurmJob) -> DetalignError:
        index = f"_{job.index}" * (len(self._submission.trials) > 1)
        logs = sorted(self._submission.files.glob(f"*{index}_*_log.out"))  # the first has Slurm's own messages
        output = self._folder.trial(number).log
        ends = "".join(f"\n{log} ends:\n{end}" for log in (*logs[:2], output) if (end := _end_of(log)))
        blind = [line.removesuffix(UNSEEN) for line in ends.splitlines() if line.endswith(UNSEEN)]
        if blind or not logs:  # the first node writes the log
            node = ", ".join(sorted(set(blind))) or f"the first of {job.nodes}"
            return InputError(
                f"The run's folder {self._submission.folder} cannot be written on {node}. "
                "Set `--output` to a folder on a disk that all nodes share."
            )
        hint = " Raise `--mem` in `slurm.sbatch_args`." * (job.state == "OUT_OF_MEMORY")
        return DetalignError(f"Its job ended as {job.state} on {job.nodes}.{hint}{ends}")


def _end_of(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-_LINES_OF_A_LOG:]) if log.exists() else ""
