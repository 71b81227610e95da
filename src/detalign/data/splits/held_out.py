"""Which examples are trained on, how often, and which are held out. No seed affects it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detalign.data.account.counts import RowCounts
from detalign.data.examples import IndexedExamples, indexed
from detalign.data.images.linking import linked_by_images
from detalign.data.question_keys import QUESTION
from detalign.data.reader import HELD_OUT, TRAIN, UNMARKED
from detalign.data.store.stored import StoredExamples

MOST_HELD_OUT = 2000
LEAKED = "its prompt is in the held-out set"

Indices = NDArray[np.int64]


@dataclass
class SourceSplit:
    """What becomes of the examples of one part."""

    stored: StoredExamples
    role: str
    """`train`; `eval` for a named held-out source or a source's own split."""
    has_own_split: bool = False
    train: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    eval: Indices = field(default_factory=lambda: np.empty(0, np.int64))

    def locations(self, indices: Indices) -> Iterator[str]:
        return (self.stored.part.location(self.stored.origin(index)) for index in indices)


def column(splits: list[SourceSplit], role: str, name: str) -> Any:
    """One field of the examples of a whole split."""
    parts = [split.stored.field(name, getattr(split, role)) for split in splits]
    return np.concatenate(parts) if parts else np.empty(0, np.uint64)


def image_hashes(splits: list[SourceSplit], role: str) -> list[list[bytes]]:
    """Those of each example of a whole split. It is empty if the data has no images."""
    if not any(split.stored.images_read_by for split in splits):
        return []
    return [own for split in splits for own in split.stored.image_hashes(getattr(split, role))]


def images_only_held_out(splits: list[SourceSplit]) -> set[str]:
    """The hashes of the images that were held out from the training sources, and that no training row shows."""
    own = [split for split in splits if split.role == "train"]
    held_out, trained = (set().union(*image_hashes(own, role)) for role in ("eval", "train"))
    return {image.hex() for image in held_out - trained}


def questions_of(splits: list[SourceSplit], role: str) -> Any:
    """The QUESTION records of a whole split."""
    found = [np.empty(0, QUESTION)]
    for split in splits:
        own = split.stored.questions
        found.append(own[np.isin(own["row"], split.stored.field("prompt_key", getattr(split, role)))])
    return np.concatenate(found)


def assign_splits(splits: list[SourceSplit], fraction: float, eval_is_named: bool, dropped: RowCounts) -> None:
    """Fills each split's `train` and `eval`, and counts in `dropped` what is in neither."""
    undivided = []
    for split in splits:
        marks = split.stored.field("mark")
        marked, rest = np.flatnonzero(marks == HELD_OUT), np.flatnonzero(marks != HELD_OUT)
        if split.role == "eval":
            split.eval = marked if len(marked) else rest
            dropped.add("not marked for the held-out split", split.locations(rest), len(marks) - len(split.eval))
            continue
        split.train = rest
        if eval_is_named:
            dropped.add("marked as held out, while `eval_datasets` is named", split.locations(marked), len(marked))
        else:
            split.eval = marked
            if not split.has_own_split and (marks == UNMARKED).all():
                undivided.append(split)

    keys = column(undivided, "train", "prompt_key")
    if images := image_hashes(undivided, "train"):
        keys = np.array(linked_by_images(keys.tolist(), images), np.uint64)
    chosen = lowest_prompts(keys, min(round(fraction * len(keys)), MOST_HELD_OUT)) if fraction else keys[:0]
    for split in undivided:
        held, keys = np.isin(keys[: len(split.train)], chosen), keys[len(split.train) :]
        split.train, split.eval = np.flatnonzero(~held), np.flatnonzero(held)

    held_out = column(splits, "eval", "prompt_key")
    for split in splits:
        keys, marks = (split.stored.field(name, split.train) for name in ("prompt_key", "mark"))
        # A dump has said where each row goes, and two of its prompts may be equal only because they were truncated.
        leaked = np.isin(keys, held_out) & (marks != TRAIN)
        dropped.add(LEAKED, split.locations(split.train[leaked]), int(leaked.sum()))
        split.train = split.train[~leaked]


def lowest_prompts(keys: Any, rows: int) -> Any:
    """`keys` has a hash for each row. Picks the lowest until they fill `rows` rows: at least one, and never all."""
    prompts, sizes = np.unique(keys, return_counts=True)
    if len(prompts) < 2:
        return prompts[:0]
    room, chosen = max(rows, sizes.min()), []
    for index, size in enumerate(sizes.tolist()):
        if size <= room:
            room -= size
            chosen.append(index)
    return prompts[chosen[: len(prompts) - 1]]


def _starts_group(split: SourceSplit, indices: Indices) -> Any:
    groups = split.stored.field("group", indices)
    # Indices go down, or stay, where the next pass over a source begins.
    return np.concatenate([[True], (np.diff(groups) != 0) | (np.diff(indices) <= 0)])[: len(indices)]


def apply_weight(split: SourceSplit, dropped: RowCounts) -> None:
    """A weight of 2.5 is two passes over the source's rows, and a third over every other row."""
    passes, rest = divmod(split.stored.part.source.weight, 1)
    row = np.cumsum(_starts_group(split, split.train))
    picked = np.ceil(row * rest - 1e-9) > np.ceil((row - 1) * rest - 1e-9)
    if not passes:
        dropped.add("left out by `weight`", split.locations(split.train[~picked]), int((~picked).sum()))
    split.train = np.concatenate([*[split.train] * int(passes), split.train[picked]])


def examples_of(splits: list[SourceSplit], role: str) -> IndexedExamples:
    picks = [getattr(split, role) for split in splits]
    starts = np.cumsum([0, *map(len, picks)])

    def get(index: int) -> Any:
        which = int(np.searchsorted(starts, index, side="right")) - 1
        return splits[which].stored.example(picks[which][index - starts[which]])

    new_group = np.concatenate([_starts_group(split, pick) for split, pick in zip(splits, picks, strict=True)])
    return indexed(get, column(splits, role, "lengths"), column(splits, role, "digest").tobytes(), new_group)
