"""What a checkpoint holds for the reports: the settings, the data report, and the files of the latest validations."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detalign.common.files import write_atomically
from detalign.common.versions import versions
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.storage import formats

FOLDER = "artifacts"


@dataclass
class Artifacts:
    trial: dict[str, Any]
    data: dict[str, Any]
    placement: Placement
    files: dict[str, str] = field(default_factory=dict)
    """What evaluators wrote, by file name. Every checkpoint gets the latest of each."""

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Adds to the seconds spent on `training`, `validation` or `judging`."""
        seconds = self.trial.setdefault("seconds", dict.fromkeys(("training", "validation", "judging"), 0.0))
        started = time.perf_counter()
        yield
        seconds[activity] += time.perf_counter() - started

    def save(self, folder: Path, is_result: bool) -> None:
        self.trial["peak_memory"] = self.placement.peak_memory()
        if ranks.is_rank_zero():
            for name, text in self.files.items():
                write_atomically(folder / FOLDER / name, text)
            formats.TRIAL_FACTS.write(folder / FOLDER / "trial.json", {"versions": versions()} | self.trial)
            formats.ARTIFACT.write(folder / FOLDER / "data.json", self.data)

    def load(self, folder: Path) -> None:
        saved = formats.TRIAL_FACTS.read(folder / FOLDER / "trial.json")
        if "seconds" in saved:
            self.trial["seconds"] = saved["seconds"]
        self.trial["warnings"] = list(dict.fromkeys(saved["warnings"] + self.trial["warnings"]))
        # By role. What the trial computed before it was stopped is in the cache by now.
        self.trial |= {role: kind for role, kind in saved.items() if kind == "computed"}
        self.files = {file.name: file.read_bytes().decode() for file in (folder / FOLDER).iterdir()}
