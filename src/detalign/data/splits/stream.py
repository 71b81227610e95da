"""Training data that is tokenized as it is used, in constant memory.

Rank r takes every `ranks`-th row of each file, a block at a time, and shuffles within the block. A position names the
block and how far into it the rank has come, so resuming from it reads past earlier rows without tokenizing them.
"""

import array
import collections
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detalign.common.errors import DetalignError, InputError
from detalign.common.files import hash_value
from detalign.common.terminal import progress, visible
from detalign.data.account.facts import Account
from detalign.data.question_keys import QUESTION, questions_in
from detalign.data.read.part import Part
from detalign.data.read.rows import Row
from detalign.data.reader import HELD_OUT, TRAIN, Reader
from detalign.data.splits.held_out import LEAKED
from detalign.data.tokenize.encoding import Encoder
from detalign.methods.records import Example
from detalign.runtime.storage.formats import STREAM_POSITION

BLOCK = 1000
_MOST_REPORTED = 1000


class _Cursor(NamedTuple):
    """Where the next example of one source is."""

    epoch: int = 0
    file: int = 0
    """In this epoch's order."""
    block: int = 0
    row: int = 0
    example: int = 0


@dataclass(frozen=True)
class _Shard:
    """Its repr seeds the shuffle, so renaming it or its fields would change the order in which a stored run resumes."""

    rank: int
    ranks: int
    seed: int


class Stream:
    def __init__(
        self,
        parts: list[Part],
        encoder: Encoder,
        held_out: set[int],
        held_out_images: set[str],
        shuffle: bool,
        head: str,
        reported: set[tuple[str, str]],
    ) -> None:
        """`head` is the fingerprint of the first rows: hashing all of a stream would take as long as reading it.

        `reported` are the unread columns and keys of those rows. Any that come later are logged.
        """
        self._reported, self._held_out_images = reported, held_out_images
        self._parts, self._encoder, self._held_out, self._shuffle = parts, encoder, held_out, shuffle
        sizes = [[file if "://" in file else Path(file).stat().st_size for file in part.files] for part in parts]
        mix = [(part.limit, part.source.weight) for part in parts]
        self.fingerprint = hash_value([head, sizes, mix, shuffle, sorted(held_out)])
        self.dropped: collections.Counter[str] = collections.Counter()
        """What this rank has dropped so far, by reason."""
        self._questions = array.array("Q")

    def take_questions(self) -> Any:
        read, self._questions = self._questions, array.array("Q")
        return np.frombuffer(read.tobytes(), QUESTION)

    def steps(
        self, per_rank: int, rank: int, ranks: int, seed: int, position: Any = None
    ) -> Iterator[tuple[list[Example], Any]]:
        """Each rank has a position of its own."""
        cursors, drawn = [_Cursor()] * len(self._parts), [0] * len(self._parts)
        self.dropped.clear()
        if position is not None:
            position = STREAM_POSITION.parse(position, "The stream's position")
            if position["ranks"] != ranks:
                raise InputError(
                    f"The stream was read by {position['ranks']} ranks, and cannot resume exactly on {ranks}. "
                    f"Set `slots_per_trial` back to {position['ranks']}."
                )
            if position["rank"] != rank:
                raise DetalignError(f"Rank {rank} was given the stream position of rank {position['rank']}.")
            cursors, drawn = [_Cursor(*cursor) for cursor in position["cursors"]], list(position["drawn"])
            self.dropped.update(position["dropped"])
        shard = _Shard(rank, ranks, seed)
        sources = [self._examples(part, shard, cursor) for part, cursor in zip(self._parts, cursors, strict=True)]
        while True:
            examples = []
            for _ in range(per_rank):
                # The source that is furthest behind its share.
                which = min(range(len(sources)), key=lambda i: (drawn[i] + 0.5) / self._parts[i].source.weight)
                example, cursors[which] = next(sources[which])
                drawn[which] += 1
                examples.append(example)
            state = {"cursors": list(map(list, cursors)), "drawn": list(drawn), "dropped": dict(self.dropped)}
            yield examples, STREAM_POSITION.stamped({"rank": rank, "ranks": ranks} | state)

    def _examples(self, part: Part, shard: _Shard, start: _Cursor) -> Iterator[tuple[Example, _Cursor]]:
        reader, fruitful = Reader(part, self._encoder), start.epoch
        for epoch in itertools.count(start.epoch):
            if epoch > fruitful + shard.ranks:  # by now this rank has read every row
                raise InputError(f"{part.name} has no row to train on. Dropped: {dict(self.dropped)}.")
            for at, row in self._rows(part, shard, start if epoch == start.epoch else _Cursor(epoch)):
                done = start.example if at == start._replace(example=0) else 0
                for number, example in enumerate(self._usable(reader, row, count=not done)[done:], done + 1):
                    fruitful = epoch
                    yield example, at._replace(example=number)

    def _rows(self, part: Part, shard: _Shard, start: _Cursor) -> Iterator[tuple[_Cursor, Row]]:
        """This rank's rows from `start` to the end of its epoch."""
        files = list(range(len(part.files)))
        if self._shuffle and part.limit is None:
            random.Random(f"{shard.seed} {start.epoch}").shuffle(files)
        # The first rows of a source may span files, so a sample is read as if it were one.
        readings = [part.rows()] if part.limit else map(part.file_rows, files)
        for file, rows in itertools.islice(enumerate(readings), start.file, None):
            block = start.block if file == start.file else 0
            first = (shard.rank + start.epoch + file) % shard.ranks + block * BLOCK * shard.ranks
            mine = itertools.islice(rows, first, None, shard.ranks)
            while window := list(itertools.islice(mine, BLOCK)):
                if self._shuffle:
                    random.Random(f"{shard} {start.epoch} {file} {block}").shuffle(window)
                skipped = start.row if (file, block) == (start.file, start.block) else 0
                for index in range(skipped, len(window)):
                    yield _Cursor(start.epoch, file, block, index), window[index]
                block += 1

    def _usable(self, reader: Reader, row: Row, count: bool) -> list[Example]:
        account = Account()
        outcome, mark, _ = reader.read(row, account=account)
        for seen in account.unread.seen.values():
            if (seen.place, seen.name) not in self._reported and len(self._reported) < _MOST_REPORTED:
                self._reported.add((seen.place, seen.name))
                message = f"Warning: `{seen.name}` is not read, and the first rows had none ({reader.location(row)})."
                progress.print(visible(message), style="yellow")
        held_out = mark == HELD_OUT or (mark != TRAIN and outcome.prompt_key in self._held_out)
        if self._held_out_images and outcome.conversation:
            held_out |= any(image.sha256 in self._held_out_images for image in outcome.conversation.images)
        if outcome.encoded and not held_out:
            self._questions.extend(itertools.chain.from_iterable(questions_in(outcome)))
        for reason in (outcome.dropped + [LEAKED] * held_out * len(outcome.encoded)) * count:
            self.dropped[reason] += 1
            if reason != LEAKED and str(self.dropped[reason]).rstrip("0") == "1":  # the 1st, 10th, 100th...
                progress.print(visible(f"Dropped {reader.location(row)}: {reason} ({self.dropped[reason]:,} so far)."))
        return [] if held_out else [replace(one.example, origin=reader.location(row)) for one in outcome.encoded]
