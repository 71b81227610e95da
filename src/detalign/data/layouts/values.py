"""Single values as text, numbers and flags, however a file spells them."""

import functools
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from detalign.data.conversation import BrokenRow
from detalign.data.layouts.notation import structure

IMAGES = ("images", "image", "image_url")
"""The names of a column of images. The first that a row has is read."""
REFUSED_MEDIA = ("video", "videos", "audio", "audios")

NO_VALUE = ("", "n/a", "na", "nan", "none", "null", "-")

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_GOOD = (
    "y accept correct good pass passed accepted approved helpful desirable success like liked up thumbs_up "
    "\N{THUMBS UP SIGN}"
)
_BAD = (
    "n reject incorrect wrong bad fail failed rejected unhelpful undesirable failure dislike disliked down thumbs_down "
    "\N{THUMBS DOWN SIGN}"
)
_VERDICTS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys(_BAD.split(), False) | _TRUTH
# 1,234 is left out: it may be a thousand.
_DECIMAL_COMMA = re.compile(r"\s*[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))\s*")
_WHOLE = re.compile(r"\+?(-?\d+)([.,]0{1,2})?")


@functools.lru_cache(maxsize=4096)
def _normal(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def normal(name: Any) -> str:
    """A column's name, whatever a spreadsheet did to it."""
    return _normal(str(name)[:1000])


def as_yaml(name: str) -> str:
    """A column's name as it must be written in a line of settings."""
    bare = re.fullmatch(r"[^\W\d][\w.-]*", name) and not re.fullmatch("(?i)true|false|yes|no|on|off|null|y|n", name)
    return name if bare else json.dumps(name, ensure_ascii=False)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_null(value) or value == []


def word(value: Any) -> str:
    """One spelling for a value that is compared: 1, 1.0 and "1" agree, and so do true and "TRUE"."""
    text = "" if is_null(value) else str(value).strip().lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def truth(value: Any) -> bool | None:
    return value if isinstance(value, bool) else _TRUTH.get(word(value))


def verdict(value: Any) -> bool | None:
    """A flag, or a word such as `correct` or `thumbs down`."""
    return value if isinstance(value, bool) else _VERDICTS.get(word(value).rstrip(".!").replace(" ", "_"))


def number(value: Any) -> float | None:
    if isinstance(value, str) and "," in value and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    try:
        found = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return found if abs(found) < 1e38 else None


def as_number(value: Any, what: str) -> float:
    if (found := number(value)) is None:
        raise BrokenRow(f"{what} must be a number such as 1.5, not {str(value)[:40]!r}.")
    return found


def as_score(value: Any, what: str) -> float | None:
    """None where nobody gave one. True, or a word such as `correct`, counts as 1."""
    if is_empty(value) or word(value) in NO_VALUE:
        return None
    return as_number(value if (flag := verdict(value)) is None else flag, what)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise BrokenRow(f"{what} must be text, not {kind_of(value)}.")


def kind_of(value: Any) -> str:
    kinds = {dict: "a map", list: "a list", bool: "true or false", str: "text"}
    return kinds.get(type(value)) or f"{type(value).__name__} ({str(value)[:40]})"


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def image_values(cell: Any) -> list[Any]:
    """What names each image in a cell of a column of images."""
    cell = structure(cell)
    return [] if is_empty(cell) or cell == {} else cell if isinstance(cell, list) else [cell]


def check_no_media(columns: Iterable[tuple[str, Any]]) -> None:
    """A column for video or audio that is empty in this row does no harm."""
    for name, value in columns:
        if normal(name) in REFUSED_MEDIA and not is_null(value) and value not in ("", [], "[]"):
            raise refuse_media(f"the column `{name}`")


def refuse_media(what: str) -> BrokenRow:
    return BrokenRow(f"it has {what}. detalign trains on text and images only: remove video and audio from the data.")
