"""Which of a source's columns holds what, and the layout that they add up to."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from detalign.common.errors import InputError, suggest
from detalign.data.layouts.messages.turns import is_messages
from detalign.data.layouts.notation import decoded, is_cut_off, structure
from detalign.data.layouts.shapes import LISTS, Columns, add_by_values, look_up, twins
from detalign.data.layouts.values import IMAGES, as_yaml, normal

_SPELLINGS = {
    "system": ("system_prompt", "system_instruction", "systeminstruction"),
    "prompt": ("instruction", "question", "src"),
    "input": ("context",),
    "history": ("tgt",),
    "messages": ("conversations", "conversation"),
    "images": IMAGES[1:],
    "completion": ("response", "output", "answer", "responses"),
    "text": (),
    "chosen": ("chosen_messages", "preferred_output", "chosen_response"),
    "rejected": ("rejected_messages", "non_preferred_output", "rejected_response"),
    "answer_prefix": ("initial_reason_steps",),
    "first": ("response1",),
    "second": ("response2",),
    **dict.fromkeys(["overall_preference", "winner", "first_score", "second_score", "tie", "ranks"], ()),
    "scores": ("sort",),
    "label": ("kto_tag",),
    "margin": (),
    "tools": ("functions",),
    "chat_template_kwargs": (),
    "split": (),
    "group": (),
    **dict.fromkeys(["prompt_ids", "chosen_ids", "rejected_ids", "completion_ids", "input_ids", "labels"], ()),
    **dict.fromkeys(["chosen_weights", "rejected_weights", "completion_weights", "weights"], ()),
}
KNOWN = {spelling: ours for ours, others in _SPELLINGS.items() for spelling in (ours, *others)}

ASKING = ("system", "prompt", "input", "history", "messages", "images", "tools", "chat_template_kwargs")
"""The columns that make up a prompt."""
_PAIR = (*ASKING, "answer_prefix", "margin")
_ANSWERS = (*ASKING, "answer_prefix", "scores", "ranks", "winner", "finished", "skipped", "label", "rejected")
# The first layout whose columns are all there is taken: its name, those columns, and the others that it reads.
_LAYOUTS = (
    ("token pairs", ("prompt_ids", "chosen_ids", "rejected_ids"), ("chosen_weights", "rejected_weights", "margin")),
    ("labelled tokens", ("prompt_ids", "completion_ids", "label"), ("completion_weights",)),
    ("pairs", ("chosen", "rejected"), _PAIR),
    ("rated pairs", ("first", "second", "overall_preference"), _PAIR),
    ("rated pairs", ("first", "second", "winner"), _PAIR),
    ("rated pairs", ("first", "second", "first_score", "second_score"), (*_PAIR, "tie")),
    ("tokens", ("input_ids",), ("labels", "weights")),
    ("prompt and answer", ("prompt", "completion"), _ANSWERS),
    ("prompt and answer", ("messages", "completion"), _ANSWERS),
    (
        "conversations",
        ("messages",),
        ("system", "images", "tools", "chat_template_kwargs", "label", "rejected", "scores", "ranks"),
    ),
    ("plain text", ("text",), ()),
)
_TEXTS = re.compile(r"""\s*(array\()?\[\s*["'\[\]]""")


@dataclass(frozen=True)
class Layout:
    name: str
    columns: Columns

    def pick(self, row: dict[str, Any]) -> dict[str, Any]:
        """The row under our names, with None for what it lacks."""
        picked = {ours: row[theirs] if theirs in row else look_up(row, theirs) for ours, theirs in self.columns.items()}
        for ours in self._lists:
            if isinstance(text := picked[ours], str) and _TEXTS.match(text):
                picked[ours] = decoded(text, f"`{self.columns[ours]}`") if is_cut_off(text) else structure(text)
        return picked

    @functools.cached_property
    def _lists(self) -> list[str]:
        """The columns whose names promise a list, which a spreadsheet can hold only as text."""
        return [ours for ours, theirs in self.columns.items() if normal(theirs) in (*LISTS, "src")]


def find_layout(row: dict[str, Any], renamed: dict[str, str]) -> Layout | None:
    """`renamed` is the source's `columns`."""
    names = {normal(key): key for key in row}
    columns = {KNOWN[ours]: names.get(normal(theirs), theirs) for ours, theirs in renamed.items()}
    named = set(columns)
    taken = {normal(theirs) for theirs in columns.values()}
    for spelling, ours in KNOWN.items():
        if spelling in names and spelling not in taken:
            columns.setdefault(ours, names[spelling])

    if "input" in columns and "prompt" not in columns and "messages" not in columns:
        columns["prompt"] = columns.pop("input")
    if "messages" in named and "prompt" not in named:
        columns.pop("prompt", None)
    elif "prompt" in named and "messages" not in named:
        columns.pop("messages", None)
    elif "prompt" not in named and {"instruction", "output"} <= names.keys() - taken:
        columns["prompt"] = names["instruction"]  # beside Alpaca's columns, `prompt` is a rendering of all of them
    if "text" in named and "prompt" not in named:
        columns = {"text": columns["text"]}
    elif (
        "prompt" in columns
        and "text" in columns
        and ("text" in named or not columns.keys() & {"completion", "messages"})
    ):
        columns["completion"] = columns.pop("text")
    elif "messages" in named and "completion" not in named:
        columns.pop("completion", None)
    if columns.keys() != {"text"} or "text" not in named:
        add_by_values(columns, row, named)

    # A layout that the user's own `columns` complete comes before one that the file happens to have too.
    for name, needed, optional in sorted(_LAYOUTS, key=lambda layout: not named <= {*layout[1], *layout[2], "split"}):
        if all(ours in columns for ours in needed):
            read = {*needed, *optional, "split", *(["group"] if "token" in name else [])}
            return Layout(name, {ours: theirs for ours, theirs in columns.items() if ours in read})
    return None


def prompt_layout(row: dict[str, Any], renamed: dict[str, str]) -> Layout | None:
    """The layout for reading prompts. A row without an answer is read as if its answer were null."""
    if (layout := find_layout(row, renamed)) and layout.name != "plain text":
        return layout
    sides = [pair[1:3] for pair in twins(map(str, row)) if all(is_messages(structure(row[side])) for side in pair[1:3])]
    whole = Layout("pairs", dict(zip(("chosen", "rejected"), sides[0], strict=True))) if sides else None
    return find_layout(row | {"completion": None}, renamed) or whole


def check_renamed(source: str, renamed: dict[str, str], rows: Sequence[dict[str, Any]]) -> None:
    found = dict.fromkeys(key for row in rows for key in row)
    for ours, theirs in renamed.items():
        if ours not in KNOWN:
            raise InputError(
                f"{source}: `columns` has the unknown key `{ours}`. Our name goes on the left and yours on the right. "
                + suggest(ours, _SPELLINGS)
            )
        if normal(theirs) not in map(normal, found) and not any(_holds(look_up(row, theirs)) for row in rows):
            raise InputError(
                f"{source}: `columns` names `{theirs}`, but there is no such column. It has: {listing(found)}."
            )


def _holds(found: Any) -> bool:
    return any(item is not None for item in found) if isinstance(found, list) else found is not None


def columns_line(columns: Columns) -> str:
    return "columns: {" + ", ".join(f"{ours}: {as_yaml(theirs)}" for ours, theirs in columns.items()) + "}"


def listing(names: Iterable[str], most: int = 30) -> str:
    shown = [str(name)[:60] for name in names]
    return ", ".join(shown[:most]) + f" and {len(shown) - most:,} more" * (len(shown) > most) or "no columns"
