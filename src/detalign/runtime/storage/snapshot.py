"""A run's records before an extension. One that fails before it saves leaves the run as it was, with its winner.

Some refusals come only from a trial that has read its data, and that trial needs the new plan on record.
"""

import base64
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from detalign.common.files import write_atomically
from detalign.runtime.storage import formats
from detalign.runtime.storage.output import signature
from detalign.runtime.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Snapshot:
    trials: list[int]
    checkpoints: dict[str, list[int]]
    files: dict[str, tuple[str, int]]
    """By their paths in the folder: the content in base64, and the time of the last change."""

    @classmethod
    def take(cls, folder: RunFolder) -> Self:
        trials = list(folder.trials())
        files = {
            name: (base64.b64encode(file.read_bytes()).decode(), file.stat().st_mtime_ns)
            for name, file in _records(folder, trials).items()
            if file.exists()
        }
        return cls(trials, _checkpoints(folder), files)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**formats.SNAPSHOT.read(path))

    def write(self, path: Path) -> None:
        formats.SNAPSHOT.write(path, asdict(self))

    def restore(self, folder: RunFolder) -> bool:
        """False, and nothing changes, if a trial has saved since."""
        if not self.checkpoints or _checkpoints(folder) != self.checkpoints:
            return False
        for number in folder.trials().keys() - self.trials:
            folder.trial(number).discard()
        for name, file in _records(folder, self.trials).items():
            if name not in self.files:
                file.unlink(missing_ok=True)
                continue
            content, changed = base64.b64decode(self.files[name][0]), self.files[name][1]
            if signature(file) != [len(content), changed]:
                write_atomically(file, content)
                os.utime(file, ns=(changed, changed))
        return True


def _checkpoints(folder: RunFolder) -> dict[str, list[int]]:
    return {str(number): trial.checkpoint_steps() for number, trial in folder.trials().items() if trial.has_saved()}


def _records(folder: RunFolder, trials: list[int]) -> dict[str, Path]:
    files = [folder.experiment_file, folder.identity_file, folder.plan_file, folder.summary_file, folder.study]
    files += [file for trial in map(folder.trial, trials) for file in (trial.status_file, trial.metrics)]
    return {file.relative_to(folder.path).as_posix(): file for file in files}
