"""Reading what a trial leaves in its checkpoint's `artifacts/` folder."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.evaluation.comparison import FILE, Comparison
from detalign.reports import rollouts
from detalign.reports.rollouts import KeptGroup
from detalign.runtime.storage import formats


@dataclass(frozen=True)
class StoredArtifacts:
    trial: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    worst: list[dict[str, Any]] = field(default_factory=list)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    comparison: Comparison | None = None
    rollouts: list[KeptGroup] = field(default_factory=list)


def read_artifacts(folder: Path) -> StoredArtifacts:
    """Any of the files may be absent: a trial can fail before it saves, or hold no data out."""

    def read(name: str) -> dict[str, Any]:
        return formats.ARTIFACT.read_if_any(folder / name)

    lines = folder / "predictions.jsonl"
    try:
        predictions = formats.parse_predictions(lines.read_text("utf-8")) if lines.is_file() else []
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{lines} is damaged. Restore it, or remove it to go without its figures.") from None
    return StoredArtifacts(
        trial=formats.TRIAL_FACTS.read_if_any(folder / "trial.json"),
        data=read("data.json"),
        samples=read("samples.json").get("samples", []),
        worst=read("worst.json").get("pairs", []),
        predictions=predictions,
        comparison=Comparison.read(folder / FILE) if (folder / FILE).is_file() else None,
        rollouts=rollouts.groups_in(read(rollouts.FILE)),
    )
