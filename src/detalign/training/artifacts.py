"""What a checkpoint holds for the reports: the settings, the data report, and the files of the latest validations."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detalign.distributed import ranks
from detalign.distributed.placement import Placement
from detalign.files import read_json, write_atomically, write_json

FOLDER = "artifacts"
FORMAT = 1


@dataclass
class Artifacts:
    trial: dict[str, Any]
    data: dict[str, Any]
    placement: Placement
    files: dict[str, str] = field(default_factory=dict)
    """What evaluators wrote, by file name. Every checkpoint gets the latest of each."""

    def save(self, folder: Path, is_result: bool) -> None:
        self.trial["peak_memory"] = self.placement.peak_memory()
        if ranks.is_rank_zero():
            for name, text in self.files.items():
                write_atomically(folder / FOLDER / name, text)
            write_json(folder / FOLDER / "trial.json", {"format": FORMAT} | self.trial)
            write_json(folder / FOLDER / "data.json", self.data)

    def load(self, folder: Path) -> None:
        if read_json(folder / FOLDER / "trial.json")["reference"] == "computed":
            self.trial["reference"] = "computed"
        self.files = {file.name: file.read_bytes().decode() for file in (folder / FOLDER).iterdir()}
