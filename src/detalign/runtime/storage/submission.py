"""A run's note of the jobs that it has given to Slurm. Jobs that wait hold no lock, so this keeps the folder theirs."""

import shlex
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from detalign.runtime import slurm
from detalign.runtime.storage import formats
from detalign.runtime.storage.output import OutputTakenError
from detalign.runtime.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Submission:
    name: str
    """Of all its jobs, and of no others. It is written before they are submitted, so that a kill cannot lose them."""
    folder: str
    """The run's."""
    request: str
    """A hash of what the command asked for."""
    trials: list[int]
    """The trial of each job in the array."""
    extends: bool

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        """A copy of a run's folder has the note, and not the jobs."""
        if not (stored := formats.SUBMISSION.read_if_any(folder.submission_file)):
            return None
        return cls(**stored) if (own := Path(stored["folder"])).exists() and own.samefile(folder.path) else None

    def write(self) -> None:
        formats.SUBMISSION.write(RunFolder(Path(self.folder)).submission_file, asdict(self))

    @property
    def files(self) -> Path:
        """The folder of its job script and logs."""
        return RunFolder(Path(self.folder)).submission_file.with_name(self.name)

    @property
    def snapshot(self) -> Path:
        return self.files / "before.json"

    @property
    def how_to_cancel(self) -> str:
        return f"scancel --name={shlex.quote(self.name)}"

    def jobs(self) -> dict[int, slurm.SlurmJob]:
        """By trial. Those that Slurm has forgotten are missing."""
        found = slurm.jobs(f"--name={self.name}")
        return {self.trials[job.index or 0]: job for job in found if job.index is not None or len(self.trials) == 1}

    def is_in_queue(self) -> bool:
        return not all(job.has_ended for job in self.jobs().values())


def check_not_submitted(folder: RunFolder) -> None:
    if not (submission := Submission.read(folder)):
        return
    if slurm.is_installed() and submission.is_in_queue():
        raise OutputTakenError(
            f"{folder.path} has jobs on Slurm. The command that submitted them shows their state. "
            f"Wait for them, or cancel them with `{submission.how_to_cancel}`."
        )
    if not slurm.is_installed() and any(folder.trial(number).is_open() for number in submission.trials):
        raise OutputTakenError(
            f"{folder.path} was submitted to Slurm, and this machine has no `squeue` to ask about its jobs. "
            f"If they have ended, remove {folder.submission_file}."
        )
