"""Tokenizing a part into the cache."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from detalign.common.files import hash_file, hash_value, write_json
from detalign.common.terminal import notice
from detalign.data.account.counts import RowCounts
from detalign.data.account.facts import Account
from detalign.data.examples import digest_of
from detalign.data.images.ids import images_of
from detalign.data.images.image import Image
from detalign.data.images.processor import processor_of
from detalign.data.question_keys import QUESTION, questions_in
from detalign.data.read.part import Part
from detalign.data.read.rows import Row
from detalign.data.reader import Reader
from detalign.data.store.images import IMAGE, RECORDS, SOURCES, ImageWriter
from detalign.data.store.parallel import ordered_map
from detalign.data.store.stored import ANSWER, PROMPT, StoredExamples
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.tokenizer import tokenizer_fingerprint
from detalign.runtime.storage.cache import Entry

FILTERED = "left out by `where`"

_CHUNK_ROWS, _CHUNK_SIZE = 256, 1_000_000
_SECONDS_BETWEEN_NOTICES = 15


class Store:
    """Tokenizes parts for one tokenizer and recipe, each at most once."""

    def __init__(self, root: Path, tokenizer: Any, recipe: Recipe) -> None:
        self._root, self._tokenizer, self._recipe = root, tokenizer, recipe
        self._key = hash_value([tokenizer_fingerprint(tokenizer), asdict(recipe)])

    @functools.cached_property
    def encoder(self) -> Encoder:
        return Encoder(self._tokenizer, self._recipe)

    def get(self, part: Part, streamed: bool = False) -> StoredExamples:
        """The rows of a `streamed` part are read each alone, as its stream will read them."""
        key = hash_value([self._key, _code_key(), part.content_key(), part.source.cache_key(), streamed])
        processor, built = processor_of(self._tokenizer), []

        def images_read_by() -> str:
            finders = [(finder.start, finder.top, finder.may_fetch) for finder in part.image_finders]
            return hash_value([finders, processor.fingerprint, processor.offers_template])

        def build(folder: Path) -> dict[str, Any]:
            built.append(folder)
            return _build(Reader(part, self.encoder), folder, streamed, images_read_by)

        # Only an entry knows whether the rows have images, and which. If those differ now, it leads to another entry.
        while True:
            entry = Entry(self._root, "data", key[:32], checked_as_read=f"{SOURCES}.bin")
            stored = StoredExamples(part, entry.get_or_build(build), processor)
            if built or not stored.images_read_by:
                return stored
            if stored.images_read_by != images_read_by():
                key = hash_value([key, images_read_by()])
            elif changed := stored.images.changed():
                key = hash_value([key, changed])
            else:
                return stored


@functools.cache
def _code_key() -> str:
    """An entry outlives neither a change to this package nor one to the library that renders templates."""
    return hash_value([version("transformers"), *map(hash_file, sorted(Path(__file__).parents[1].rglob("*.py")))])


def _encode_chunk(reader: Reader, groups: list[tuple[int, list[Row]]]) -> tuple[dict[str, Any], Account]:
    """The arrays to append to each file. Their offsets count from the chunk's start."""
    prompts, found = [], Account()
    answers: list[tuple[Any, ...]] = []
    ids, weights = [np.empty(0, np.int32)], [np.empty(0, np.float32)]
    ids_at, weights_at, questions = 0, 0, []
    images: list[tuple[Image, int, int]] = []
    for ordinal, rows in groups:
        outcome, mark, group = reader.read(*rows, account=found)
        questions += questions_in(outcome)
        of_row, first_image = outcome.conversation.images if outcome.conversation else [], len(images)
        for encoded in outcome.stored:
            example, count = encoded.example, len(encoded.example.answers)
            own = [(one.image, one.placeholder, one.count) for one in images_of(example)] if of_row else []
            prompts.append(
                (
                    ids_at,
                    len(example.prompt),
                    encoded.untruncated[0],
                    len(answers),
                    count,
                    -1 if example.label is None else example.label,
                    example.margin,
                    mark,
                    ordinal if group is None else -1 - abs(group) % 2**62,
                    rows[0].place,
                    outcome.prompt_key,
                    digest_of(example) if count <= 2 else b"",
                    len(images),
                    len(own),
                )
            )
            images += own
            ids.append(example.prompt)
            ids_at += len(example.prompt)
            ranks = [(0, 0, True)] * count if encoded.ranks is None else encoded.ranks.tolist()
            for side, answer in enumerate(example.answers):
                length, uneven = len(answer.ids), bool((answer.weights != 1).any())
                trained = np.count_nonzero(answer.weights) if uneven else length
                whole, key = encoded.untruncated[side + 1], encoded.answer_keys[side]
                answers.append((ids_at, weights_at if uneven else -1, length, whole, trained, key, ranks[side]))
                ids.append(answer.ids)
                ids_at += length
                if uneven:
                    weights.append(answer.weights)
                    weights_at += length
        if of_row:  # with other images, a row that is dropped or cut might not be
            stored = {image.path for image, _, _ in images[first_image:]}
            images += [(image, 0, 0) for image in of_row if image.path not in stored]
    arrays: dict[str, Any] = {"prompts": np.array(prompts, PROMPT), "answers": np.array(answers, ANSWER)}
    arrays |= {"questions": np.array(questions, QUESTION), RECORDS: images}
    return arrays | {"ids": np.concatenate(ids), "weights": np.concatenate(weights)}, found


def _chunks(groups: Iterable[list[Row]]) -> Iterator[list[tuple[int, list[Row]]]]:
    chunk, size = [], 0
    for ordinal, rows in enumerate(groups):
        chunk.append((ordinal, rows))
        size += sum(row.size for row in rows)
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_SIZE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _build(reader: Reader, folder: Path, streamed: bool, images_read_by: Callable[[], str]) -> dict[str, Any]:
    found, filtered, last_notice = Account(), RowCounts(), time.monotonic()
    if streamed:
        reader.check_streamable()
    rows = reader.part.rows(lambda row: filtered.add(FILTERED, [row.place]))
    chunks = _chunks(([row] for row in rows) if streamed else reader.grouped(rows))
    with ExitStack() as stack:
        names = ("prompts", "answers", "ids", "weights", "questions")
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in (*names, RECORDS, SOURCES)}
        images = ImageWriter(files[RECORDS], files[SOURCES])
        for arrays, more in ordered_map(functools.partial(_encode_chunk, reader), chunks):
            prompts, answers = arrays["prompts"], arrays["answers"]
            prompts["answers_at"] += files["answers"].tell() // ANSWER.itemsize
            for records in (prompts, answers):
                records["ids_at"] += files["ids"].tell() // 4
            answers["weights_at"][answers["weights_at"] >= 0] += files["weights"].tell() // 4
            prompts["images_at"] += files[RECORDS].tell() // IMAGE.itemsize
            for name in names:
                files[name].write(arrays[name].tobytes())
            for image in arrays[RECORDS]:
                images.add(*image)
            found.merge(more)
            if time.monotonic() - last_notice > _SECONDS_BETWEEN_NOTICES:
                notice(f"Tokenizing {reader.part.name}: {found.rows:,} rows so far.")
                last_notice = time.monotonic()
    found.merge(Account(filtered.counts.get(FILTERED, 0), filtered))
    facts = {"rows_read": found.rows, "layout": found.facts(reader.layout), "tally": found.tally}
    facts["images_read_by"] = images_read_by() if (folder / f"{RECORDS}.bin").stat().st_size else None
    facts |= {"unread": [asdict(seen) for seen in found.unread.seen.values()]}
    write_json(folder / "facts.json", facts | {"dropped": asdict(found.dropped), "notes": asdict(found.notes)})
    return {"source": reader.part.name, "rows": found.rows}
