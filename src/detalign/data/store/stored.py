"""One part's examples in the cache: flat arrays that are mapped into memory, not read.

A prompt and each of its answers are stored once. The pairs of a ranked list are not stored at all.
"""

import collections
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from detalign.common.files import read_json
from detalign.data.account.counts import RowCounts
from detalign.data.account.unread import Seen
from detalign.data.examples import DIGEST_SIZE, digest_of
from detalign.data.images.ids import TokenizedImage, with_images
from detalign.data.images.processor import Processor
from detalign.data.question_keys import QUESTION
from detalign.data.read.part import Part
from detalign.data.store.images import IMAGE, RECORDS, StoredImages
from detalign.data.tokenize.ranking import RANK, pairs_of
from detalign.methods.records import Answer, Example

PROMPT = np.dtype(
    [
        ("ids_at", "i8"),
        ("length", "i4"),
        ("untruncated", "i4"),
        ("answers_at", "i8"),
        ("answers", "i2"),
        ("label", "i1"),  # -1 for none
        ("margin", "f8"),
        ("mark", "i1"),
        ("group", "i8"),
        ("location", "i8", 3),  # file, line, row
        ("prompt_key", "u8"),
        ("digest", f"V{DIGEST_SIZE}"),  # of its example, where it has only one
        ("images_at", "i8"),
        ("images", "i4"),
    ]
)
ANSWER = np.dtype(
    [
        ("ids_at", "i8"),
        ("weights_at", "i8"),  # -1 where every weight is 1
        ("length", "i4"),
        ("untruncated", "i4"),
        ("trained", "i4"),
        ("key", "u8"),
        ("rank", RANK),
    ]
)


class StoredExamples:
    def __init__(self, part: Part, folder: Path, processor: Processor) -> None:
        self.part, self.key = part, folder.name
        self._prompts, self._answers = _mapped(folder / "prompts.bin", PROMPT), _mapped(folder / "answers.bin", ANSWER)
        self.questions = _mapped(folder / "questions.bin", QUESTION)
        self._ids = _mapped(folder / "ids.bin", np.int32)
        self._weights = _mapped(folder / "weights.bin", np.float32)
        self.images = StoredImages(_mapped(folder / f"{RECORDS}.bin", IMAGE), folder, processor)
        self._prompt_of, self._sides = self._examples()
        facts = read_json(folder / "facts.json")
        self.rows_read: int = facts["rows_read"]
        self.images_read_by: str | None = facts["images_read_by"]
        self.layout: dict[str, Any] = facts["layout"]
        self.tally = collections.Counter[str](facts["tally"])
        self.unread = [Seen(**seen | {"first": self.part.location(seen["first"])}) for seen in facts["unread"]]
        self.dropped, self.notes = (self._with_locations(RowCounts(**facts[name])) for name in ("dropped", "notes"))

    def _examples(self) -> tuple[Any, Any]:
        """Each example's prompt, and which of that prompt's answers it has; -1 for none."""
        counts = self._prompts["answers"]
        owners, sides = [np.empty(0, np.int32)], [np.empty((0, 2), np.int8)]
        for count in np.unique(counts).tolist():
            own = np.flatnonzero(counts == count).astype(np.int32)
            both = np.tile(np.array([0 if count else -1, 1 if count > 1 else -1], np.int8), (len(own), 1))
            if count > 2:
                at = self._prompts["answers_at"][own, None] + np.arange(count)
                rows, *pairs = pairs_of(self._answers["rank"][at])
                own, both = own[rows], np.stack([side.astype(np.int8) for side in pairs], axis=1)
            owners.append(own)
            sides.append(both)
        order = np.argsort(np.concatenate(owners), kind="stable")
        return np.concatenate(owners)[order], np.concatenate(sides)[order]

    def __len__(self) -> int:
        return len(self._prompt_of)

    def field(self, name: str, indices: Any = slice(None)) -> Any:
        """Of these examples: a field of PROMPT, or `lengths`, `untruncated`, `trained` or `answer_keys`."""
        owners, sides = self._prompt_of[indices], self._sides[indices]
        if name == "digest":
            return self._digests(owners, sides)
        if name not in ("lengths", "untruncated", "trained", "answer_keys"):
            return self._prompts[name][owners]
        own = {"lengths": "length", "answer_keys": "key"}.get(name, name)
        answers = np.zeros(sides.shape, ANSWER[own])
        answers[sides >= 0] = self._answers[own][(self._prompts["answers_at"][owners, None] + sides)[sides >= 0]]
        if name == "answer_keys":
            return answers
        return answers.sum(axis=1) if name == "trained" else np.column_stack([self._prompts[own][owners], answers])

    def image_hashes(self, indices: Any) -> list[list[bytes]]:
        """Those of each of these examples."""
        hashes = self.images.records["sha256"]
        spans = zip(self.field("images_at", indices).tolist(), self.field("images", indices).tolist(), strict=True)
        return [hashes[at : at + count].tolist() for at, count in spans]

    def _digests(self, owners: Any, sides: Any) -> Any:
        digests = self._prompts["digest"][owners]
        whole = functools.lru_cache(maxsize=1)(self._whole)
        for at in np.flatnonzero(self._prompts["answers"][owners] > 2):
            listed, (better, worse) = whole(int(owners[at])), sides[at].tolist()
            pair = (listed.answers[better], listed.answers[worse])
            digests[at] = digest_of(Example(listed.prompt, pair, margin=listed.margin))
        return digests

    def _with_locations(self, counted: RowCounts) -> RowCounts:
        return RowCounts(
            counted.counts, {what: list(map(self.part.location, rows)) for what, rows in counted.rows.items()}
        )

    def origin(self, index: int) -> list[int]:
        """The file, line and row of an example."""
        return self._prompts["location"][self._prompt_of[index]].tolist()

    def example(self, index: int) -> Example:
        return self._whole(self._prompt_of[index], [side for side in self._sides[index].tolist() if side >= 0])

    def _whole(self, owner: int, sides: Iterable[int] | None = None) -> Example:
        """A prompt with some of its answers, or all."""
        record = self._prompts[owner]
        at, first = int(record["ids_at"]), int(record["answers_at"])
        images = self.images.get(int(record["images_at"]), int(record["images"])) if record["images"] else []
        sides = range(record["answers"]) if sides is None else sides
        answers = tuple(self._answer(first + side, images) for side in sides)
        label = None if record["label"] < 0 else bool(record["label"])
        prompt = with_images(self._ids[at : at + int(record["length"])].copy(), images)
        return Example(prompt, answers, self.part.location(record["location"].tolist()), label, float(record["margin"]))

    def _answer(self, index: int, images: list[TokenizedImage]) -> Answer:
        at, weights_at, length, *_ = self._answers[index].tolist()
        weights = np.ones(length, np.float32) if weights_at < 0 else self._weights[weights_at : weights_at + length]
        return Answer(with_images(self._ids[at : at + length].copy(), images), weights.copy())


def _mapped(path: Path, dtype: Any) -> Any:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)
