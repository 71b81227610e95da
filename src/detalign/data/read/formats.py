"""The rows of one file, read as they are needed, each with its file and line."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from detalign.data import limits
from detalign.data.conversation import BrokenRow
from detalign.data.layouts.columns import KNOWN, normal
from detalign.data.layouts.turns import decoded
from detalign.errors import DetalignError, InputError

_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    ".json": "json",
    ".parquet": "parquet",
}
_BLOCK = 1 << 18
_SPACE = re.compile(r"[\s\ufeff]*")
_MESSAGES_IN_A_CELL = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|from|value|messages)["']\s*:""")
_RANKED_IN_A_CELL = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)


class Row(NamedTuple):
    values: dict[str, Any]
    line: int
    """0 in a format without lines."""
    number: int
    """Which row of its file, from 1; 0 where the line says it better."""
    file: int = 0


def location(file: str, line: int, number: int) -> str:
    if line > 1 and number:
        return f"{file} line {line} (row {number})"
    return f"{file} row {number}" if number else f"{file} line {line}"


def format_of(name: str) -> str | None:
    path = Path(name.lower())
    return _FORMATS.get((path.with_suffix("") if path.suffix in _COMPRESSIONS else path).suffix)


def read_rows(file: str, wanted: Collection[str] = ()) -> Iterator[Row]:
    """`wanted` are column names beyond the usual ones, which help to find a CSV's header."""
    kind = format_of(file)
    if kind is None:
        raise InputError(
            f"{file}: cannot read this kind of file. Save it as .jsonl, .json, .csv, .tsv, .parquet or .arrow; "
            f"each may be compressed ({', '.join(_COMPRESSIONS)})."
        )
    with _opened(file) as stream:
        if kind in ("parquet", "arrow"):
            yield from _table_rows(stream, kind)
            return
        # Bytes that are not UTF-8 come through escaped, so that the message can name their line.
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
        if kind == "csv":
            yield from _csv_rows(file, text, {*KNOWN, *map(normal, wanted)})
        else:
            yield from (_json_rows if kind == "json" else _jsonl_rows)(file, text)


def count_rows(file: str, wanted: Collection[str] = ()) -> int:
    if format_of(file) == "parquet":
        import pyarrow.parquet

        with _opened(file) as stream:
            return pyarrow.parquet.read_metadata(stream).num_rows
    return sum(1 for _ in read_rows(file, wanted))


@contextmanager
def _opened(file: str) -> Iterator[Any]:
    import fsspec
    import pyarrow

    unpackers: dict[str, Callable[[Any], Any]] = {
        ".gz": gzip.open,
        ".bz2": bz2.open,
        ".xz": lzma.open,
        ".zst": lambda packed: pyarrow.CompressedInputStream(packed, "zstd"),
    }
    try:
        with ExitStack() as stack:
            if "://" in file:
                stream = stack.enter_context(fsspec.open(file, expand=False))
            else:
                stream = stack.enter_context(Path(file).open("rb"))
            if unpack := unpackers.get(Path(file.lower()).suffix):
                stream = stack.enter_context(unpack(stream))
                if format_of(file) in ("parquet", "arrow"):  # these are read from the end
                    stream = io.BytesIO(stream.read())
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        if "://" in file:  # a restart may well fix it
            raise DetalignError(f"Could not read {file}: {error}") from None
        raise InputError(f"Cannot read {file}: {error}. Check that it is whole, and what its name says.") from None


def _check_text(file: str, line: int, text: str) -> None:
    try:
        text.encode()
        end = text.index("\0") if "\0" in text else None
    except UnicodeEncodeError as error:
        end = error.start
    if end is not None:
        line += text.count("\n", 0, end)
        raise InputError(f"{file} line {line} is not UTF-8 text. Save the file as UTF-8.")


def _lines(file: str, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limits.ROW_SIZE + 1), ""), 1):
        if len(line) > limits.ROW_SIZE:
            raise InputError(f"{file} line {number}: {limits.TOO_LARGE}")
        _check_text(file, number, line)
        yield line


def _json_row(file: str, value: Any, line: int, number: int) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{location(file, line, number)}: a row must be a JSON object, such as {{"prompt": ...}}.')
    return Row(value, line, number)


def _bad_json(file: str, line: int, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{file} line {line}: {limits.TOO_DEEP}")
    return InputError(f"{file} line {line} is not valid JSON: {getattr(error, 'msg', error)}. Fix it, or remove it.")


def _jsonl_rows(file: str, text: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(_lines(file, text), 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if number == 1 and (line.startswith("[") or line == "{"):
            raise InputError(
                f"{file} line 1: a .jsonl file has one JSON object on each line. If this is one list, name it .json."
            )
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _bad_json(file, number, error) from None
        yield _json_row(file, value, number, 0)


def _json_rows(file: str, text: IO[str]) -> Iterator[Row]:
    """One list of objects, or objects one after another. Only a window of the file is in memory."""
    decode = json.JSONDecoder().raw_decode
    window, at, line = "", 0, 1

    def widen() -> bool:
        nonlocal window, at
        more = text.read(max(_BLOCK, len(window) - at))
        window, at = window[at:] + more, 0
        _check_text(file, line, window)
        return bool(more)

    def advance(to: int) -> str:
        """Goes on to the first character from `to` that is not space, and returns it."""
        nonlocal at, line
        while True:
            end = _SPACE.match(window, to).end()  # type: ignore[union-attr]
            line, at = line + window.count("\n", at, end), end
            if at < len(window) or not widen():
                return window[at : at + 1]
            to = 0

    ahead = advance(0)
    in_list = ahead == "["
    if in_list:
        ahead = advance(at + 1)
    for number in itertools.count(1):
        if ahead == ("]" if in_list else ""):
            break
        while True:
            try:
                value, end = decode(window, at)
                break
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(window) - 12 or error.msg.startswith("Unterminated")
                if cut_short and len(window) - at > limits.ROW_SIZE:
                    raise InputError(f"{location(file, line, number)}: {limits.TOO_LARGE}") from None
                wrong_line = line + window.count("\n", at, error.pos)
                if not (cut_short and widen()):
                    raise _bad_json(file, wrong_line, error) from None
            except (ValueError, RecursionError) as error:
                raise _bad_json(file, line, error) from None
        yield _json_row(file, value, line, number if in_list else 0)
        ahead = advance(end)
        if in_list and ahead not in (",", "]"):
            raise _bad_json(file, line, ValueError("Expecting ',' or ']'"))
        if in_list and ahead == ",":
            ahead = advance(at + 1)
    if in_list and advance(at + 1):
        raise _bad_json(file, line, ValueError("There is more after the list of rows"))


def _find_header(lines: list[str], known: set[str]) -> tuple[int, str]:
    """The line with the most known column names, and its delimiter; failing that, the first with the most cells."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        try:
            cells = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        except csv.Error:
            return 0, 0
        names = {normal(cell) for cell in cells if 0 < len(cell.strip()) < 60}
        hits = len(names & known) if len(names) > 1 or candidate[0] == first else 0
        return min(hits, 2), min(len(names), 2)

    first = next((index for index, line in enumerate(lines) if line.strip(",;\t| \n")), 0)
    if normal(lines[first].strip('"\n')) in ("text", "messages"):
        return first, ","
    return max(itertools.product(range(len(lines)), ",;\t|"), key=merit)


def _csv_rows(file: str, text: IO[str], known: set[str]) -> Iterator[Row]:
    lines = _lines(file, text)
    if not (top := list(itertools.islice(lines, 20))):
        return
    above, delimiter = _find_header(top, known)
    csv.field_size_limit(limits.ROW_SIZE)
    padded = f"{delimiter} " in top[above]
    rest = itertools.chain(top[above:], lines)
    reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=padded)
    header: list[str] = []
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            fix = limits.TOO_LARGE if "limit" in str(error) else 'Put the cell in quotes, and write a " in it as "".'
            raise InputError(f"{file} line {line} is not valid CSV ({error}). {fix}") from None
        if cells is None:
            return
        names = [cell.strip() for cell in cells]
        if not header:
            header = names
            if len(set(map(normal, filter(None, header)))) < len(list(filter(None, header))):
                raise InputError(f"{file} line {line}: two columns have the same name. Rename one of them.")
        elif any(names) and names != header:
            nameless = any(cell for cell in names[len(header) :])
            if nameless or any(header[len(cells) :]):
                raise InputError(
                    f"{file} line {line} has {len(cells)} cells, but the header has {len(header)}. "
                    f"Put a cell in quotes if it holds {delimiter!r} or a line break."
                )
            yield Row({name: _cell(name, cell) for name, cell in zip(header, cells, strict=False) if name}, line, 0)


def _cell(name: str, cell: str) -> Any:
    """A cell can hold only text, so messages and lists come as JSON."""
    listed = normal(name) in ("src", "responses") and _RANKED_IN_A_CELL.fullmatch(cell)
    if listed or _MESSAGES_IN_A_CELL.match(cell):
        with suppress(BrokenRow):
            value = decoded(cell, name)
            first = value[0] if isinstance(value, list) else value
            if listed or first.keys() & {"role", "from", "messages"}:
                return value
    return cell


def _table_rows(stream: Any, kind: str) -> Iterator[Row]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 22, pre_buffer=False)
        batches = table.iter_batches(batch_size=256, use_threads=False)
    else:
        is_file = stream.read(6) == b"ARROW1"
        stream.seek(0)
        reader = pyarrow.ipc.open_file(stream) if is_file else pyarrow.ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
    numbers = itertools.count(1)
    for batch in batches:
        readers = {field.name: _restorer(field.type) for field in batch.schema}
        for start in range(0, len(batch), 256):
            for values in batch.slice(start, 256).to_pylist():
                yield Row({name: readers[name](value) for name, value in values.items()}, 0, next(numbers))


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """Undoes what a table does to nested values: it gives each map the keys of all the others, as nulls."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return lambda value: None if value is None else json.loads(value)
    if pyarrow.types.is_struct(kind):
        inner = {field.name: _restorer(field.type) for field in kind}
        return lambda value: value and {key: inner[key](item) for key, item in value.items() if item is not None}
    if pyarrow.types.is_map(kind):
        return lambda value: value and dict(value)
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        each = _restorer(kind.value_type)
        return lambda value: value and [each(item) for item in value]
    return lambda value: value
