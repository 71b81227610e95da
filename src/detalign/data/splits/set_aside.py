"""Dividing a source's rows between two files, so that no prompt is in both."""

import collections
import contextlib
import datetime
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from detalign.common.errors import InputError
from detalign.common.files import json_line
from detalign.common.terminal import notice, warn
from detalign.config.cache_folder import cache_folder
from detalign.config.sections import Source
from detalign.data.conversation import Turn, Unusable
from detalign.data.identity import prefix_identity
from detalign.data.images.finding import ImageFinder, is_url, unwrapped
from detalign.data.images.image import Image
from detalign.data.images.linking import linked_by_images
from detalign.data.layouts.columns import check_renamed, listing, prompt_layout
from detalign.data.layouts.fields import Fields, FindImage, unread_image
from detalign.data.layouts.images import with_images_as
from detalign.data.layouts.source import FOR_LAYOUT
from detalign.data.layouts.text import read_prompt
from detalign.data.layouts.values import as_text, check_no_media
from detalign.data.limits import check_shape
from detalign.data.read.locate import locate
from detalign.data.read.part import Part
from detalign.data.read.rows import Row
from detalign.data.read.sheets import ExcelError
from detalign.data.splits.held_out import lowest_prompts
from detalign.data.tokenize.token_rows import IGNORED
from detalign.runtime.storage.output import file_output, real_path
from detalign.runtime.storage.scored_by import judges_of, record_judges


def set_aside(source: Source, train: Path, test: Path, fraction: float, overwrite: bool = False) -> str:
    """Writes every row, with all its columns, to one of two JSON Lines files. Returns a sentence on where they went."""
    if not 0 < fraction < 1:
        raise InputError(f"`--fraction` is the share of rows to set aside, between 0 and 1, and not {fraction:g}.")
    if real_path(train) == real_path(test):
        raise InputError(f"`--train` and `--test` are both {train}. Name two files.")
    if other := next((path for path in (train, test) if path.suffix.lower() != ".jsonl"), None):
        raise InputError(f"{other} would hold JSON Lines, whatever the data's format. End its name in .jsonl.")
    part, own = locate(source, "paired", cache_folder())
    reads = [source.path, *part.files]
    with (
        file_output(train, "split", reads, overwrite, "`--train`") as kept,
        file_output(test, "split", reads, overwrite, "`--test`") as aside,
    ):
        for warning in part.warnings:
            warn(warning)
        if own:
            notice(f"{own.name} is held out already, and goes to neither file.")
        keys = _keys(part)
        prompts = np.array(list(filter(None, keys)), object)
        chosen = set(lowest_prompts(prompts, round(fraction * len(prompts))))
        with kept.draft.open("wb") as rest, aside.draft.open("wb") as fresh:
            for row, key in zip(_rows(part), keys, strict=True):
                file, path = (fresh, test) if key in chosen else (rest, train)
                with part.naming(row):
                    named = functools.partial(part.image_finders[row.file].named_in, real_path(path).parent)
                    file.write(_line(with_images_as(row.values, source.columns, named)))
    for output in (train, test):
        record_judges(output, {judge for file in part.files for judge in judges_of(file)})
    if without_prompt := keys.count(None):
        warn(f"{without_prompt:,} row(s) have no prompt to read, and stay in {train}.")
    count = sum(key in chosen for key in keys)
    return (
        f"Wrote {len(keys) - count:,} row(s) to {train}, "
        f"and {count:,} row(s) with {len(chosen):,} prompt(s) of their own to {test}."
    )


def _rows(part: Part) -> Iterator[Row]:
    return (row for index in range(len(part.files)) for row in part.saved_rows(index))


def _noted_image(finder: ImageFinder, hashes: list[str], value: Any) -> Image:
    """Adds its hash to `hashes`. One on the web is known by its address."""
    image = unread_image(given) if is_url(given := unwrapped(value)) else finder(value)
    hashes.append(image.sha256)
    return image


def _line(row: dict[str, Any]) -> bytes:
    """A workbook's error cell must not pass for an answer's text."""
    return json_line({key: {"error": cell.code} if isinstance(cell, ExcelError) else cell for key, cell in row.items()})


def _keys(part: Part) -> list[bytes | None]:
    """A hash for each row. Conversations that open alike stay together, since one may hold the other's answer."""
    if not (head := part.head(FOR_LAYOUT)):
        raise InputError(f"{part.name} has no rows.")
    check_renamed(part.name, part.source.columns, head)
    openings: list[bytes | None] = []
    wholes: list[bytes | None] = []
    images: list[list[str]] = []
    for row in _rows(part):
        images.append([])
        with part.naming(row):
            find_image = functools.partial(_noted_image, part.image_finders[row.file], images[-1])
            asked = _asked(part.flattened(row).values, part.source.columns, find_image)
        for keys, turns in ((openings, asked[:1]), (wholes, asked)):
            keys.append(hashlib.blake2b(ascii(turns).encode(), digest_size=12).digest() if asked else None)
    if not (counts := collections.Counter(filter(None, openings))):
        raise InputError(
            f"{part.name} has no column of prompts. The columns found are: {listing(head[0])}. "
            "Name it with `--column prompt=YOURS`."
        )
    # An opening that most rows share is an instruction or a worked example, and the question comes later.
    keys = wholes if 2 * max(counts.values()) > counts.total() else openings
    if len(set(filter(None, keys))) < 2:
        raise InputError(f"All rows of {part.name} have the same prompt, so none can be set aside.")
    return linked_by_images(keys, (own if key else () for key, own in zip(keys, images, strict=True)))


def _asked(row: dict[str, Any], renamed: dict[str, str], find_image: FindImage) -> list[str]:
    """The user's turns, whatever their case and spacing. Empty if the row has no prompt."""
    check_shape(row)
    check_no_media(row.items())
    if not (layout := prompt_layout(row, renamed)):
        return []
    fields = Fields(layout.pick(row), find_image)
    for ours, value in fields.items():
        if isinstance(value, datetime.date | datetime.time):  # what a spreadsheet made of a text, such as 1/2
            as_text(value, f"`{layout.columns.get(ours, ours)}`")
    if "token" in layout.name:
        ids, labels = fields.get("prompt_ids") or fields.get("input_ids"), fields.get("labels")
        start = next((at for at, label in enumerate(labels) if label != IGNORED), 0) if isinstance(labels, list) else 0
        return [str(ids[:start] if isinstance(ids, list) and start > 1 else ids)]
    turns = [] if layout.name == "plain text" else _prompt(layout.name, fields)
    if turns is None:
        return []
    identity = prefix_identity(turns)
    said = [content for role, content, _ in identity if role == "user"] or [content for _, content, _ in identity]
    return [" ".join(text.casefold().split()) for text in said or [str(fields["text"])]]


def _prompt(layout: str, fields: Fields) -> list[Turn] | None:
    """A pair that lacks an answer still has its prompt, in a column or in the other answer."""
    sides = [side for side in ("chosen", "rejected", "first", "second") if side in fields and "pairs" in layout]
    alone = (Fields(fields | dict.fromkeys(sides, fields[side]), fields.find_image) for side in sides)
    tries = [(layout, row) for row in (fields, *alone)]
    for name, row in [*tries, ("prompt and answer", fields)]:
        with contextlib.suppress(Unusable):
            return read_prompt(name, row).prompt
    return None
