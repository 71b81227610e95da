"""What is known of a model's training, in the form that may be published."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.evaluation import comparison
from detalign.evaluation.intervals import Estimate
from detalign.evaluation.verdict import Decision, decide
from detalign.export.public import public_manifest
from detalign.runtime.fetching import Stored
from detalign.runtime.storage import formats
from detalign.runtime.storage.checkpoint.manifest import Manifest, has_manifest, read_manifest
from detalign.runtime.storage.run_folder import TrialFolder, trials_beside

FILES = ("artifacts/trial.json", "artifacts/data.json", f"artifacts/{comparison.FILE}")


@dataclass(frozen=True)
class Record:
    manifest: Manifest
    earlier: list[Manifest] = field(default_factory=list)
    """The trials that made its base, the latest first."""
    examples: dict[str, int | None] = field(default_factory=dict)
    """How many there were in `train` and in `eval`."""
    metrics: dict[str, float] = field(default_factory=dict)
    estimates: dict[str, Estimate] = field(default_factory=dict)
    decision: Decision | None = None
    """None unless its answers were compared with the starting model's at this very step."""
    has_images: bool = False
    """Whether its data had any."""


def read_record(stored: Stored) -> Record | None:
    """None for a model that detalign did not train."""
    if not has_manifest(stored.folder):
        return None
    manifest = read_manifest(stored.folder)
    trial = formats.TRIAL_FACTS.read_if_any(stored.folder / FILES[0])
    data = formats.ARTIFACT.read_if_any(stored.folder / FILES[1])
    validation = trial.get("validation") or {}
    metrics = validation["metrics"] if validation.get("step") == manifest.step else _reported(stored, manifest.step)
    answers = None
    if "eval_degenerate" in metrics and (path := stored.folder / FILES[2]).is_file():  # else they are an earlier step's
        answers = comparison.Comparison.read(path).among(trials_beside(stored.folder))
    return Record(
        public_manifest(manifest, trial.get("hub_datasets", [])),
        [public_manifest(one, []) for one in _earlier(manifest)],
        {split: data.get(split) for split in ("train", "eval")},
        {name: value for name, value in metrics.items() if value is not None},
        {
            name: found
            for name, found in (answers.quoted if answers else {}).items()
            if found.value == metrics.get(name)
        },
        decide(answers) if answers else None,
        bool(data.get("images")),
    )


def _reported(stored: Stored, step: int) -> dict[str, Any]:
    """For a checkpoint that does not hold its step's validation: the one that its trial reported."""
    if stored.uuid:
        from detalign.runtime.determined import cluster

        return cluster.list_checkpoints(stored.uuid)[0]["metrics"]
    above = stored.folder.parent
    rows = TrialFolder(above.parent if above.name == "checkpoints" else above).read_metrics()
    return next((row for row in rows if (row.get("group"), row.get("step")) == ("validation", step)), {})


def _earlier(manifest: Manifest) -> list[Manifest]:
    found: list[Manifest] = []
    with contextlib.suppress(InputError):  # at a base that has no manifest, or is gone
        while (base := Path(manifest.base_model)).is_absolute() and (manifest := read_manifest(base)) not in found:
            found.append(manifest)
    return found
