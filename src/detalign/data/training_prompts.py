"""The prompts of a trial's own data, each with the row that a judge reads. The rows stay on disk, in the cache."""

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from detalign.common.files import hash_file, hash_value, read_json
from detalign.data.examples import IndexedExamples
from detalign.data.images.finding import unwrapped
from detalign.data.images.image import data_url
from detalign.data.layouts.images import with_images_as
from detalign.data.layouts.source import FOR_LAYOUT
from detalign.data.prompts import Prompt, PromptReader, SkippedRow
from detalign.data.read.part import Part
from detalign.data.read.rows import Row
from detalign.data.splits.held_out import MOST_HELD_OUT, SourceSplit, examples_of
from detalign.data.store.stored import StoredExamples
from detalign.runtime.storage.cache import Entry


@dataclass(frozen=True, eq=False)
class TrainingPrompts(IndexedExamples):
    """Examples with no answers. The fingerprint covers their rows too, since those decide the judge's scores."""

    prompt: Callable[[int], Prompt]


def training_prompts(splits: Sequence[SourceSplit], role: str, tokenizer: Any, cache: Path) -> TrainingPrompts:
    """Those of on-policy training. `role` is `train` or `eval`."""
    examples = examples_of(list(splits), role)
    used = [(split.stored, indices) for split in splits if len(indices := getattr(split, role))]
    prompts = [_StoredPrompts(stored, indices, tokenizer, cache) for stored, indices in used]
    starts = np.cumsum([0, *(len(indices) for _, indices in used)])

    def prompt(index: int) -> Prompt:
        which = int(np.searchsorted(starts, index, side="right")) - 1
        found = prompts[which][used[which][1][index - starts[which]]]
        assert isinstance(found, Prompt), found
        return found

    fingerprint = hash_value([examples.fingerprint, *(one.fingerprint for one in prompts)])
    return TrainingPrompts(examples.get, examples.lengths, examples.groups, fingerprint, prompt)


def held_out_prompts(
    splits: Sequence[SourceSplit], most: int, tokenizer: Any, cache: Path, keep: Callable[[Prompt], bool] | None = None
) -> list[Prompt]:
    """The prompts of held-out rows, chosen as `choose` does from those that `keep` takes. Plain text has none."""
    keys = [split.stored.field("prompt_key", split.eval) for split in splits]
    wanted = set(np.unique(np.concatenate(keys))[: most + MOST_HELD_OUT * bool(keep)].tolist())
    found: dict[int, Prompt] = {}
    for split, own in zip(splits, keys, strict=True):
        firsts: dict[int, int] = {}
        for key, index in zip(own.tolist(), split.eval.tolist(), strict=True):
            if key in wanted:
                firsts.setdefault(key, index)
        if firsts:
            wanted -= firsts.keys()
            prompts = _StoredPrompts(split.stored, list(firsts.values()), tokenizer, cache)
            in_order = sorted(firsts, key=lambda key: split.stored.origin(firsts[key]))
            found |= {key: one for key in in_order if isinstance(one := prompts[firsts[key]], Prompt)}
    lowest = set(itertools.islice((key for key in sorted(found) if not keep or keep(found[key])), most))
    return list({prompt.key: prompt for key, prompt in found.items() if key in lowest}.values())


@dataclass(frozen=True)
class _PartWithStoredHead(Part):
    """A Reader judges a layout by the first rows. With those in the cache, no file is opened or downloaded again."""

    stored_head: list[dict[str, Any]] = field(default_factory=list)

    def head(self, count: int) -> list[dict[str, Any]]:
        return self.stored_head[:count]


class _StoredPrompts:
    """The prompts of some stored examples, each from another row. Finding the rows may mean reading all the source."""

    def __init__(self, stored: StoredExamples, examples: ArrayLike, tokenizer: Any, cache: Path) -> None:
        # On-policy training and its validation need nearly every row between them, so they share one entry.
        self._examples = np.unique(examples) if stored.example(0).answers else np.arange(len(stored))
        self._stored, self._places = stored, stored.field("location", self._examples)
        self._lines = np.lexsort(self._places.T[::-1]).argsort()  # the entry has them in the files' order
        key = hash_value([stored.key, hashlib.sha256(self._examples.tobytes()).hexdigest()])
        folder = Entry(cache, "prompts", key[:32]).get_or_build(self._build)
        self._text, self._offsets = np.memmap(folder / "rows.jsonl", np.uint8, "r"), np.load(folder / "offsets.npy")
        self.fingerprint, head = read_json(folder / "facts.json")
        part = _PartWithStoredHead(
            **{one.name: getattr(stored.part, one.name) for one in fields(Part)}, stored_head=head
        )
        self._reader = PromptReader(part, tokenizer)

    def _build(self, folder: Path) -> dict[str, Any]:
        part, wanted, offsets = self._stored.part, set(map(tuple, self._places.tolist())), [0]
        found = (row for row in part.rows() if tuple(row.place) in wanted)

        def storable(row: dict[str, Any]) -> dict[str, Any]:
            return with_images_as(row, part.source.columns, _without_bytes) if self._stored.images_read_by else row

        head = list(map(storable, part.head(FOR_LAYOUT)))
        with (folder / "rows.jsonl").open("wb") as file:
            for row in itertools.islice(found, len(wanted)):
                offsets.append(offsets[-1] + file.write(_as_json(storable(row.values)).encode() + b"\n"))
        np.save(folder / "offsets.npy", offsets)
        (folder / "facts.json").write_text(_as_json([hash_file(folder / "rows.jsonl"), head]))
        return {"source": part.name, "rows": len(wanted)}

    def __getitem__(self, example: int) -> Prompt | SkippedRow:
        at = self._lines[self._examples.searchsorted(example)]
        values = json.loads(self._text[self._offsets[at] : self._offsets[at + 1]].tobytes())
        file, line, number = self._stored.origin(example)
        return self._reader.prompt(Row(values=values, file=file, line=line, number=number))


def _without_bytes(image: Any) -> Any:
    return data_url(given) if isinstance(given := unwrapped(image), bytes) else image


def _as_json(value: Any) -> str:
    return json.dumps(value, default=str)  # dates and decimals become text
