"""Saving before a job's time is up, and putting the job back in the queue after that or after a preemption."""

import contextlib
import os
import signal
import threading
import time

from detalign.api.nodes.attempt import Attempt
from detalign.common.errors import InputError, UnavailableError
from detalign.common.terminal import notice
from detalign.runtime import slurm
from detalign.runtime.storage.run_folder import TrialFolder
from detalign.runtime.storage.submission import Submission

_FRUITLESS_ATTEMPTS = 3
_SECONDS_BETWEEN_LOOKS = 300
_SECONDS_ONCE_STOPPING = 5


def seconds_to_save(limit: float) -> float:
    """How long before its time limit a trial stops. It has to end its step, and perhaps a validation, and save."""
    return min(max(limit / 10, 20), 600)


class Requeuer:
    """For rank 0. Slurm's own `--signal` comes up to a minute early, and would kill the ranks' helper processes too."""

    def __init__(self, attempt: Attempt, trial: TrialFolder, submission: Submission) -> None:
        self._attempt = attempt
        self._job_id = os.environ["SLURM_JOB_ID"]
        if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # one job's own id is also that of its whole array
            self._job_id = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        self._first_step = str(max(trial.checkpoint_steps(), default=0))
        self._timeouts = submission.files / f"trial-{trial.path.name}.timeouts"
        """The step from which each attempt began that ran out of time."""
        self._is_time_up = False
        self._end_of_grace = ""
        self._is_settled = False
        self._settling = threading.Lock()  # so that the process does not end while the other thread requeues it

    def start(self) -> None:
        timeouts = self._timeouts.read_text().split() if self._timeouts.exists() else []
        if timeouts.count(self._first_step) >= _FRUITLESS_ATTEMPTS:
            raise InputError(
                f"The job reached its time limit {_FRUITLESS_ATTEMPTS} times without getting past step "
                f"{self._first_step}. Raise `--time` in `slurm.sbatch_args`, and give the same command again."
            )
        threading.Thread(target=self._watch, daemon=True).start()

    def requeue_if_due(self) -> None:
        """Only at the time limit or a preemption. SIGTERM also comes from `scancel`, and when another rank has died."""
        with self._settling:
            job = self._job()
            ran_out_of_time = (self._is_time_up and job.state == "RUNNING") or job.reason == "TimeLimit"
            was_preempted = job.was_preempted and job.end_time >= self._end_of_grace  # else it was then cancelled
            if self._is_settled or not (ran_out_of_time or was_preempted):
                return
            self._is_settled = True
            notice("The job goes back into the queue, and the trial will resume from its last checkpoint.")
            try:
                slurm.call("scontrol", "requeue", self._job_id)
            except UnavailableError:
                if job.state == "RUNNING":  # else Slurm has requeued it itself
                    raise

    def withdraw(self) -> None:
        """For a trial that has finished in its last seconds, whose job would wait its turn again for nothing."""
        with self._settling:
            self._is_settled = True
        if self._attempt.signal and self._job().state == "COMPLETING":
            slurm.call("scancel", self._job_id)

    def _job(self) -> slurm.SlurmJob:
        job = slurm.jobs(f"--jobs={self._job_id}")[0]
        if job.was_preempted and job.state == "RUNNING":
            self._end_of_grace = job.end_time
        return job

    def _watch(self) -> None:
        next_look = 0.0
        while not self._attempt.signal:
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + self._stop_if_time_is_up()
            time.sleep(0.5)
        # If the step or the save takes too long, Slurm kills the job. The next attempt starts from the last checkpoint.
        while not self._is_settled:
            with contextlib.suppress(UnavailableError):
                if self._job().state == "COMPLETING":
                    self.requeue_if_due()
            time.sleep(_SECONDS_ONCE_STOPPING)

    def _stop_if_time_is_up(self) -> float:
        """Returns the seconds until the next look, by which an administrator may have changed the limit."""
        try:
            job = self._job()
        except UnavailableError:
            return _SECONDS_ONCE_STOPPING
        if job.seconds_left is None or job.seconds_allowed is None:
            return _SECONDS_BETWEEN_LOOKS
        margin = seconds_to_save(job.seconds_allowed)
        if job.seconds_left <= margin:
            notice("The job's time is nearly up, so the trial saves after this step.")
            with self._timeouts.open("a") as file:
                print(self._first_step, file=file)
            self._is_time_up = True
            self._attempt.interrupt(signal.SIGTERM)
        return min(job.seconds_left - margin, margin / 2)
