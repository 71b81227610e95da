"""How large one row may be. All are far above real data, and are checked before any slow work."""

from typing import Any

from detalign.config.limits import prompt_too_long
from detalign.data.conversation import BrokenRow, Turn

ROW_SIZE = 8_000_000
ROW_WITH_IMAGES = 64_000_000
"""Images in a row, as bytes or as data URLs, count only towards this."""
IMAGE_URL = "data:image"
JSON_SIZE = 1_000_000_000
NESTING = 64
TURNS = 1000
EXPANSION = 200
_UNPACKED = 250_000_000

TOO_LARGE = f"it is larger than {ROW_SIZE // 1_000_000} MB, the limit for one row. Split it, or remove it."
JSON_TOO_LARGE = (
    f"is larger than {JSON_SIZE // 10**9} GB, the limit for a .json file, which is read whole. Save it as JSON Lines, "
    "which may have any size: `jq -c '.[]' data.json > data.jsonl`."
)
TOO_DEEP = f"it is nested deeper than {NESTING} levels, the limit for one row. Flatten it, or remove it."


def check_shape(value: Any) -> int:
    """Returns its size, in characters and items."""
    size, level = 0, [value]
    for _ in range(NESTING + 1):
        below: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item) if len(item) < 1000 or not item.startswith(IMAGE_URL) else 0
            elif isinstance(item, dict):
                below.extend(item.values())
            elif isinstance(item, list | tuple):
                below.extend(item)
        size += len(below)
        if size > ROW_SIZE:
            raise BrokenRow(TOO_LARGE)
        if not below:
            return size
        level = below
    raise BrokenRow(TOO_DEEP)


def check_prompt(turns: list[Turn]) -> None:
    if complaint := prompt_too_long(sum(len(turn.text) for turn in turns)):
        raise BrokenRow(f"its {complaint}")


def unpacks_too_far(packed: int, unpacked: int) -> bool:
    """Text packs to about a fifth of its size."""
    return unpacked > max(_UNPACKED, EXPANSION * packed)
