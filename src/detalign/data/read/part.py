"""One split of one source: its files, and those of their rows that the source asks for."""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.files import hash_file, hash_value
from detalign.config.sections import Source
from detalign.data.conversation import BrokenRow
from detalign.data.images.finding import ImageFinder, downloads_of
from detalign.data.images.image import BadImage
from detalign.data.layouts.annotations import flattened
from detalign.data.layouts.columns import KNOWN, listing
from detalign.data.layouts.notation import structure
from detalign.data.layouts.shapes import look_up
from detalign.data.layouts.values import truth, word
from detalign.data.read.formats import format_of, read_rows, stated_rows
from detalign.data.read.rows import Row, location

_HEAD_SIZE = 32_000_000


@dataclass(frozen=True)
class Part:
    name: str
    files: tuple[str, ...]
    source: Source
    limit: int | None = None
    """How many of its first rows are taken."""
    sheet: str | None = None
    remarks: tuple[str, ...] = ()
    """For the report: which of the source's files are read for what."""
    warnings: tuple[str, ...] = ()
    cache: Path | None = None
    """Where images are kept that have to be fetched."""

    @functools.cached_property
    def image_finders(self) -> list[ImageFinder]:
        """One for each file."""
        source = self.source
        downloads = downloads_of(source.path, self.cache) if self.cache else None
        return [ImageFinder(*_image_folders(source, file), source.fetch_images, downloads) for file in self.files]

    def location(self, place: Sequence[int]) -> str:
        """The file and line of a row, as messages show them, from its `place`."""
        return location(self.files[place[0]], *place[1:])

    @contextmanager
    def naming(self, row: Row) -> Iterator[None]:
        """Turns a BrokenRow or a BadImage into an error that names this row."""
        try:
            yield
        except (BrokenRow, BadImage) as error:
            raise InputError(f"{self.location(row.place)}: {error}") from None

    def saved_rows(self, index: int) -> Iterator[Row]:
        """All rows of one file, as it has them."""
        for row in read_rows(self.files[index], self._named, self.sheet):
            yield row._replace(file=index) if index else row

    def flattened(self, row: Row) -> Row:
        """A labelling tool's record becomes an ordinary row."""
        answers = next((theirs for ours, theirs in self.source.columns.items() if KNOWN.get(ours) == "completion"), "")
        values = flattened(row.values, self._named, answers)
        return row if values is row.values else row._replace(values=values)

    @property
    def _named(self) -> list[str]:
        return [*self.source.columns.values(), *self.source.where]

    def file_rows(self, index: int, on_skip: Callable[[Row], None] | None = None) -> Iterator[Row]:
        """`on_skip` is called with each row that `where` leaves out."""
        for row in map(self.flattened, self.saved_rows(index)):
            if all(_matches(look_up(row.values, name), wanted) for name, wanted in self.source.where.items()):
                yield row
            elif on_skip:
                on_skip(row)

    def rows(self, on_skip: Callable[[Row], None] | None = None) -> Iterator[Row]:
        each = (self.file_rows(index, on_skip) for index in range(len(self.files)))
        return itertools.islice(itertools.chain.from_iterable(each), self.limit)

    def head(self, count: int) -> list[dict[str, Any]]:
        """The first rows; fewer if they are very large."""
        head, size = [], 0
        for row in itertools.islice(self.rows(), count):
            head.append(row.values)
            if (size := size + row.size) > _HEAD_SIZE:
                break
        if not head and self.source.where:
            self._explain_where()
        return head

    def _explain_where(self) -> None:
        if not (rows := [self.flattened(row).values for row in itertools.islice(self.saved_rows(0), 200)]):
            return
        for name in self.source.where:
            if all(look_up(row, name) is None for row in rows):
                raise InputError(
                    f"{self.name}: `where` names `{name}`, but there is no such column. It has: {listing(rows[0])}."
                )
        held = [
            f"`{name}` holds {listing(dict.fromkeys(word(look_up(row, name)) for row in rows), 10)}"
            for name in self.source.where
        ]
        raise InputError(f"{self.name}: no row matches `where`. In its first rows, {'; '.join(held)}.")

    def count(self) -> int:
        stated = (None if self.source.where else stated_rows(file) for file in self.files)
        return sum(sum(1 for _ in self.file_rows(at)) if rows is None else rows for at, rows in enumerate(stated))

    def first(self, rows: int) -> "Part":
        return replace(self, limit=min(rows, self.limit or rows))

    def content_key(self) -> str:
        """Changes with the rows, and not with their path."""
        if "://" in self.files[0]:
            return hash_value([self.files, self.limit])  # the address of a Hub file holds its commit
        if self.limit is None:
            return hash_value([(format_of(file), hash_file(Path(file))) for file in self.files])
        digest = hashlib.sha256()
        for row in self.rows():  # the files may be far larger than the sample
            digest.update(ascii([row, getattr(row.values, "__dict__", None)]).encode())  # with its votes
        return digest.hexdigest()


def _image_folders(source: Source, file: str) -> tuple[str, str]:
    """Where the file's relative paths start, and the folder that they may not leave."""
    if source.image_root:
        return (os.path.abspath(Path(source.image_root).expanduser()),) * 2  # noqa: PTH100 (it resolves no link)
    if "://" in file:
        repository = re.match(r"[^@]*@[^/]*", file)
        return file.rpartition("/")[0], repository[0] if repository else file.rpartition("/")[0]
    start, dataset = Path(os.path.abspath(file)).parent, Path(source.path).expanduser().resolve()  # noqa: PTH100
    return str(start), str(dataset if start.is_relative_to(dataset) else start)


def _matches(cell: Any, wanted: list[Any]) -> bool:
    """A cell that is a list matches if one of its items does."""
    cell = structure(cell)
    return any(
        truth(item) is value if isinstance(value, bool) else word(item) == word(value)
        for item in (cell if isinstance(cell, list) else [cell])
        for value in wanted
    )
