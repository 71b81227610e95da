"""The lines of a text file, and the rows of JSON and JSON Lines."""

import json
import os
import re
from collections.abc import Iterator
from typing import IO, Any

from detalign.common.errors import InputError
from detalign.data import limits
from detalign.data.conversation import BrokenRow
from detalign.data.read.rows import Row, location

_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def _check_text(file: str, line: int, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise InputError(f"{file} line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        raise InputError(
            f"{file} line {line} holds a NUL byte, as a file does that is damaged or was saved as UTF-16. "
            "Remove the byte, or save the file as UTF-8."
        )


def text_lines(file: str, text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(limits.ROW_SIZE + 1), ""), 1):
        most = limits.ROW_SIZE
        if len(line) > most and limits.IMAGE_URL in line:
            most = limits.ROW_WITH_IMAGES
            line += "" if line.endswith("\n") else text.readline(most)
        if len(line) > most:
            raise InputError(f"{file} line {number}: {limits.TOO_LARGE}")
        _check_text(file, number, line)
        yield line


def _json_row(file: str, value: Any, line: int, number: int, size: int) -> Row:
    if not isinstance(value, dict):
        raise InputError(f'{location(file, line, number)}: a row must be a JSON object, such as {{"prompt": ...}}.')
    return Row(value, line, number, size=size)


def _bad_json(where: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{where}: {limits.TOO_DEEP}")
    return InputError(f"{where} is not valid JSON: {getattr(error, 'msg', error)}. Fix it, or remove it.")


def jsonl_rows(file: str, text: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(text_lines(file, text), 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        if number == 1 and (line.startswith("[") or line == "{"):
            raise InputError(
                f"{file} line 1: a .jsonl file has one JSON object on each line. If this is one list, name it .json."
            )
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _bad_json(f"{file} line {number}", error) from None
        yield _json_row(file, value, number, 0, len(line))


def holds_lines(text: IO[str]) -> bool:
    """Whether a .json file is JSON Lines, as `datasets` writes it under any name."""
    try:
        first = json.loads(text.readline(limits.ROW_SIZE))
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and not _is_wrapper(first)


def json_rows(file: str, text: IO[str]) -> Iterator[Row]:
    """One list of objects, or objects one after another as jq writes them. The file is read whole."""
    if text.seek(0, os.SEEK_END) > limits.JSON_SIZE:
        raise InputError(f"{file} {limits.JSON_TOO_LARGE}")
    text.seek(0)
    for number, value in enumerate(_json_values(file, text.read()), 1):
        try:
            size = limits.check_shape(value)
        except BrokenRow as error:
            raise InputError(f"{location(file, 0, number)}: {error}") from None
        yield _json_row(file, value, 0, number, size)


def _json_values(file: str, text: str) -> list[Any]:
    _check_text(file, 1, text)
    values: list[Any] = []
    at, decoder = 0, json.JSONDecoder()
    while start := _NOT_SPACE.search(text, at):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            where = f"{file} line {error.lineno}" if isinstance(error, json.JSONDecodeError) else f"A row of {file}"
            raise _bad_json(where, error) from None
        values += value["instances"] if _is_wrapper(value) else value if isinstance(value, list) else [value]
    return values


def _is_wrapper(value: Any) -> bool:
    """LMFlow and RLHFlow write their rows as {"type": "text_only", "instances": [...]}."""
    return isinstance(value, dict) and value.keys() == {"type", "instances"} and isinstance(value["instances"], list)
