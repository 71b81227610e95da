"""Which prompts and judges a model and its ancestors learnt from, so that no verdict rests on them.

Every checkpoint holds this record. It has hashes of prompts and images, and no text, and uploads leave it out.
"""

import base64
import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import TypeAdapter, ValidationError

from detalign.common.errors import DetalignError
from detalign.config.judge import JudgeSettings
from detalign.config.sections import Source
from detalign.data.images.linking import linked_by_images
from detalign.data.prompts import Prompt, read_prompts
from detalign.data.question_keys import Question, before_each_answer, distinctive_keys, keys_of
from detalign.evaluation.conditions import Accuracy
from detalign.methods import method_named
from detalign.runtime.sources import ModelSource
from detalign.runtime.storage import formats
from detalign.runtime.storage.checkpoint.contents import LINEAGE
from detalign.runtime.storage.checkpoint.manifest import has_manifest, read_manifest
from detalign.runtime.storage.run_folder import trials_beside
from detalign.runtime.storage.scored_by import judges_of, named_judge


@dataclass(frozen=True, eq=False)
class PromptKeys:
    """A set of prompts' hashes, in eight bytes each."""

    keys: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))

    def plus(self, *others: "PromptKeys | ArrayLike") -> "PromptKeys":
        arrays = (one.keys if isinstance(one, PromptKeys) else np.asarray(one, np.uint64) for one in others)
        return PromptKeys(np.unique(np.concatenate([self.keys, *arrays])))

    def has_any(self, keys: Iterable[int]) -> bool:
        wanted = np.fromiter(keys, np.uint64)
        return bool((self.keys.searchsorted(wanted, "right") > self.keys.searchsorted(wanted)).any())

    def as_text(self) -> str:
        return base64.b64encode(self.keys.astype("<u8").tobytes()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(np.frombuffer(base64.b64decode(text, validate=True), "<u8"))


@dataclass(frozen=True)
class Lineage:
    trained_on: PromptKeys = field(default_factory=PromptKeys)
    trained_against: frozenset[str] = frozenset()
    """The identities of the reward models and endpoints whose verdicts it learnt from."""
    chosen_on: PromptKeys = field(default_factory=PromptKeys)
    """The prompts that were held out to choose it, or an ancestor, from several trials or steps."""
    trials: int = 1
    steps: frozenset[int] = frozenset()
    """Those of its own trial that could have become the result."""
    earlier_looks: int = 1
    """How many models its ancestors were chosen from."""
    accuracy: Accuracy | None = None
    """A reward model's, on its held-out pairs."""
    is_ours: bool = False
    is_complete: bool = True
    """False if detalign trained it on prompts that are no longer known."""

    @property
    def own_looks(self) -> int:
        return self.trials * max(len(self.steps), 1)

    @property
    def looks(self) -> int:
        return self.own_looks * self.earlier_looks

    def may_know_more_than(self, baseline: "Lineage") -> bool:
        """Whether it learnt from prompts that are no longer known, other than through an ancestor that both share."""
        return not self.is_complete and (baseline.is_complete or not self.steps)

    def looks_on(self, keys: Iterable[int]) -> int:
        return self.looks if self.chosen_on.has_any(keys) else 1

    def write(self, folder: Path) -> None:
        accuracy = self.accuracy and dataclasses.asdict(self.accuracy)
        stored = vars(self) | {"accuracy": accuracy}
        stored |= {name: getattr(self, name).as_text() for name in ("trained_on", "chosen_on")}
        stored |= {name: sorted(getattr(self, name)) for name in ("trained_against", "steps")}
        formats.LINEAGE.write(folder / LINEAGE, stored)


def read_lineage(folder: Path) -> Lineage | None:
    """None if the folder has no such record."""
    if not (path := folder / LINEAGE).is_file():
        return None
    stored = formats.LINEAGE.read(path)
    try:
        stored |= {name: PromptKeys.from_text(stored[name]) for name in ("trained_on", "chosen_on")}
        stored |= {name: frozenset(stored[name]) for name in ("trained_against", "steps")}
        stored["accuracy"] = TypeAdapter(Accuracy | None).validate_python(stored["accuracy"])
        stored["trials"] = max(stored["trials"], trials_beside(folder))
        return Lineage(**stored)
    except (KeyError, TypeError, ValueError):
        raise formats.LINEAGE.damaged(path) from None


def lineage_in(folder: Path, cache: Path) -> Lineage | None:
    """None for a model that was made elsewhere."""
    return read_lineage(folder) or _reconstructed(folder, cache)


def lineage_of(source: ModelSource, cache: Path) -> Lineage:
    """It is empty for a model that was made elsewhere."""
    folders = [source.adapter] * bool(source.adapter) + [Path(source.weights)] * (not source.revision)
    found = [one for folder in folders if folder and (one := lineage_in(folder, cache))]
    if len(found) < 2:
        return found[0] if found else Lineage()
    adapter, base = found
    return dataclasses.replace(
        adapter,
        trained_on=adapter.trained_on.plus(base.trained_on),
        trained_against=adapter.trained_against | base.trained_against,
    )


def accuracy_of(predictions: str, looks: int) -> Accuracy | None:
    """From the text of a trial's predictions.jsonl. The pairs of one row, or about one image, count once."""
    rows = formats.parse_predictions(predictions)
    keys = linked_by_images([row["origin"] for row in rows], (row.get("images", ()) for row in rows))
    return Accuracy.of(keys, [row["correct"] for row in rows], looks) if rows else None


def _reconstructed(folder: Path, cache: Path) -> Lineage | None:
    """For a checkpoint from before this record, from the data that it names. An upload names none."""
    if not has_manifest(folder) or (manifest := read_manifest(folder)).settings.get("public"):
        return None
    settings, base, predictions = manifest.settings, Path(manifest.base_model), folder / "artifacts/predictions.jsonl"
    predicted = predictions.read_text() if predictions.is_file() else ""
    held_out = {row["origin"] for row in formats.parse_predictions(predicted)}
    # Only the predictions say which rows were held out, and a model from a cluster comes without them.
    can_divide = bool(held_out or settings.get("eval_datasets") or not settings.get("eval_fraction"))
    own = [_questions_in(given, cache) if can_divide else None for given in settings.get("datasets", [])]
    rows = [row for found in own for row in found or []]
    kept = {question[0] for origin, question in rows if origin in held_out}
    named = [*settings.get("eval_datasets", []), *settings.get("generation", {}).get("datasets", [])]
    chosen = [question for given in named for _, question in _questions_in(given, cache) or []]

    written = (settings.get("on_policy") or {}).get("judge")
    judge = JudgeSettings.model_construct(**written if isinstance(written, dict) else {})
    judges = {named_judge(judge.name)} if judge.reward_model or judge.endpoint else set()
    judges.update(*(judges_of(given["path"]) for given in settings.get("datasets", [])))

    start = lineage_in(base, cache) if base.is_absolute() and base != folder else None
    lost_its_start = not start and bool(settings.get("model_ckpt") or (settings.get("lora") or {}).get("adapter"))
    start, trials = start or Lineage(), trials_beside(folder)
    return Lineage(
        trained_on=start.trained_on.plus(distinctive_keys(one for _, one in rows if one[0] not in kept)),
        trained_against=start.trained_against | judges,
        chosen_on=start.chosen_on.plus(distinctive_keys([*chosen, *(one for _, one in rows if one[0] in kept)])),
        trials=trials,
        earlier_looks=start.looks,
        accuracy=accuracy_of(predicted, trials) if method_named(manifest.method).is_reward_model else None,
        is_ours=True,
        is_complete=start.is_complete and not (lost_its_start or None in own or not own),
    )


def _questions_in(given: Any, cache: Path) -> list[tuple[str, Question]] | None:
    """Each QUESTION of a local source, with its row's origin. None if they cannot be read any more."""
    with contextlib.suppress(DetalignError, ValidationError, OSError):
        source = Source.model_validate(given)
        if Path(source.path).expanduser().exists():
            found = []
            for prompt in read_prompts(source, None, cache, quiet=True, held_out=False):
                if isinstance(prompt, Prompt):
                    turns = prompt.conversation.prompt
                    asked = (*before_each_answer(turns), turns)
                    found += [(prompt.origin, (prompt.key, *keys_of(one), 0)) for one in asked]
            return found
    return None
