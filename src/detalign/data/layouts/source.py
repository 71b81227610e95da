"""How the rows of one source are read: their layout, and what their labels mean, judged by the first rows."""

import collections
import copy
import functools
import re
from dataclasses import dataclass
from typing import Any

from detalign.config.hyperparameters import RowKind
from detalign.config.sections import Source
from detalign.data.conversation import BrokenRow
from detalign.data.layouts.annotations import AnnotatedRow, Values
from detalign.data.layouts.columns import ASKING, KNOWN, Layout, find_layout, listing, prompt_layout
from detalign.data.layouts.fields import Fields, FindImage, rating_field, unread_image
from detalign.data.layouts.first_rows import FirstRows, Head
from detalign.data.layouts.messages.transcripts import is_transcript
from detalign.data.layouts.messages.turns import ROLES, holds_turns, is_messages
from detalign.data.layouts.notation import structure
from detalign.data.layouts.shapes import look_up
from detalign.data.layouts.values import (
    IMAGES,
    REFUSED_MEDIA,
    check_no_media,
    image_values,
    is_empty,
    normal,
    number,
    refuse_media,
    word,
)
from detalign.data.layouts.winners import BestOfList, Winner, majority
from detalign.data.limits import check_shape

FOR_LAYOUT = 50
_MEDIA = (*REFUSED_MEDIA, *IMAGES, "rejected_images")
CONTEXT = (*ASKING, "answer_prefix", "split")


class UnknownLayout(Exception):
    pass


@dataclass(frozen=True)
class RowLayout(Layout):
    """The layout of all rows with the same columns."""

    used: frozenset[str]
    """The normal names of the columns that it reads; `a.b` for a key inside one."""
    others: tuple[str, ...]
    """The columns that it reads in part, or not at all."""
    filters: frozenset[str]
    """The columns that `where` reads."""
    media: tuple[str, ...]
    """The columns for video and audio, which must be empty, and those for images that it does not read."""


@dataclass
class SourceRow:
    """A row that is being read: its values under the source's names, and its fields under ours."""

    values: Values
    layout: RowLayout
    fields: Fields


class SourceLayout:
    def __init__(self, source: Source, head: Head, kind: RowKind) -> None:
        """Raises UnknownLayout, or BrokenRow if the source cannot be read for another reason."""
        self.source, self.kind, self.first = source, kind, FirstRows(head)
        self.ignored = frozenset(map(normal, source.ignore))
        self._layouts: dict[tuple[Any, ...], RowLayout] = {}
        self._winners: dict[str, Winner | BestOfList] = {}
        self._left_out: set[str] = set()
        self.warnings: list[str] = []
        first = self._typical = _typical_rows(head(FOR_LAYOUT)) or _typical_rows(self.first.rows) or head(FOR_LAYOUT)
        found = [(self._find(row), row) for row in first]
        layout, fullest = max(found, key=lambda pair: (pair[0] is not None, len(pair[1]), _detail(pair[0])))
        if not layout or self._lacks_prompt(layout, fullest):
            if media := [key for key in fullest if normal(key) in REFUSED_MEDIA]:
                raise refuse_media(f"the column `{media[0]}`")
            raise UnknownLayout
        self._check_not_messages(layout, first)
        self._judge_columns(layout, first)
        self.usual = self._without_left_out(layout)
        self.winner = self._winner_of(self.usual)

    def _find(self, row: Values) -> Layout | None:
        kept = copy.copy(row)  # with its votes, if it has any
        for key in [key for key in row if normal(key) in self.ignored]:
            del kept[key]
        layout = (prompt_layout if self.kind == "prompts" else find_layout)(kept, self.source.columns)
        return layout and self._without_left_out(layout)

    def _without_left_out(self, layout: Layout) -> Layout:
        columns = {
            ours: theirs
            for ours, theirs in layout.columns.items()
            if ours not in self._left_out and normal(theirs) not in self.ignored
        }
        if self.kind == "prompts" and layout.name in ("prompt and answer", "conversations", "rated pairs"):
            columns = {ours: theirs for ours, theirs in columns.items() if ours in (*CONTEXT, "first", "second")}
        return Layout(layout.name, columns)

    def _lacks_prompt(self, layout: Layout, row: Values) -> bool:
        """The prompt is a map of other things, or two bare texts lie beside a text that may well be their prompt."""
        asked = look_up(row, layout.columns["prompt"]) if "prompt" in layout.columns else None
        if isinstance(asked, dict) and "messages" not in layout.columns and not holds_turns(asked):
            return True
        if layout.name not in ("pairs", "rated pairs") or layout.columns.keys() & {"prompt", "messages"}:
            return False
        answer = look_up(row, layout.columns.get("chosen") or layout.columns["first"])
        others = (key for key in self._row_layout(layout, row).others if normal(key) not in self.ignored)
        other_text = any(
            isinstance(row[key], str | list) and not re.search(r"id$|^unnamed", normal(key)) for key in others
        )
        return (
            isinstance(answer, str) and not is_transcript(answer) and not is_messages(structure(answer)) and other_text
        )

    def _check_not_messages(self, layout: Layout, rows: list[Values]) -> None:
        if layout.name != "plain text" or self.source.columns:
            return
        for key in self._row_layout(layout, rows[0]).others:
            roles = {ROLES.get(word(row.get(key))) for row in rows}
            if None not in roles and normal(key) not in self.ignored and (len(roles) > 1 or normal(key) == "role"):
                raise BrokenRow(
                    f"each row is one message, with its speaker in `{key}`, and not a whole conversation. Join the "
                    "messages of each conversation into a `messages` list. To train on each text alone, with no "
                    "prompt, set `columns: {text: text}`."
                )

    def _judge_columns(self, layout: Layout, rows: list[Values]) -> None:
        """Leaves out columns that have one of our names and something else in them."""
        named, columns = {KNOWN[ours] for ours in self.source.columns}, layout.columns

        def values(ours: str) -> list[Any]:
            return [structure(look_up(row, columns[ours])) for row in rows]

        is_single = "completion" not in columns or not any(isinstance(given, list) for given in values("completion"))
        for ours in {"scores", "ranks"} & columns.keys() - named:
            given = [value for value in values(ours) if not is_empty(value)]
            is_alone = is_single and self.kind == "supervised"
            is_words = all(number(value) is None for value in given)
            if not given or (is_alone and (is_words or (ours == "ranks" and not self.first.has_rivals(layout)))):
                self._left_out.add(ours)
        if self.kind != "supervised" or "token" in layout.name:
            return
        if "label" in columns and "label" not in named and self.first.is_class_label(layout):
            self._left_out.add("label")
        answers = [layout.pick(row).get("completion") for row in rows]
        if not columns.keys() & {"scores", "ranks"} and all(map(_spells_texts, answers)):
            self.warnings.append(
                f"each `{columns['completion']}` is a list written as text, and is trained as that text. "
                "If it ranks several answers, call the column `responses`."
            )

    @property
    def has_a_row_a_vote(self) -> bool:
        """Whether a labelling tool wrote a row for each annotation of a single answer."""
        is_votes = any(isinstance(row, AnnotatedRow) and row.is_one_vote for row in self._typical)
        is_single = self.usual.name in ("prompt and answer", "conversations") and "rejected" not in self.usual.columns
        return is_votes and is_single

    def _winner_of(self, layout: Layout) -> Winner | BestOfList | None:
        if self.kind == "prompts" or not (layout.name == "rated pairs" or "winner" in layout.columns):
            return None
        if (key := repr(layout.columns)) not in self._winners:
            head, rated = self.first.rows, layout.name == "rated pairs"
            self._winners[key] = Winner(layout, self.source.winner_values, head) if rated else BestOfList(layout, head)
        return self._winners[key]

    def _row_layout(self, layout: Layout, row: Values) -> RowLayout:
        whole = set(layout.columns.values()) | (row.lists if isinstance(row, AnnotatedRow) else set())
        used = frozenset(map(normal, [*whole, *self.source.where]))
        filters = frozenset(key for key in row if normal(key) in map(normal, self.source.where))
        # Of two columns whose names differ only in case, one is read.
        respelt = {normal(theirs) for theirs in whole if theirs not in row}
        others = tuple(key for key in row if key not in whole and key not in filters and normal(key) not in respelt)
        media = tuple(key for key in others if normal(key) in _MEDIA and normal(key) not in self.ignored)
        return RowLayout(layout.name, layout.columns, used, others, filters, media)

    def _layout_of(self, row: Values) -> RowLayout:
        """Rows of one file may differ. One that only lacks some of the usual columns has nulls there."""
        key = (*row, *map(type, row.values()))
        if key not in self._layouts:
            own, usual = self._find(row), self.usual
            if own is None and row and set(map(normal, row)).isdisjoint(_outer(usual)):
                raise BrokenRow(f"its columns ({listing(row)}) are not those of the other rows. Fix it, or remove it.")
            lacking = own is None or _outer(own) <= _outer(usual)
            if own and lacking and {"chosen", "rejected"} <= own.columns.keys():
                lacking = all(isinstance(row.get(own.columns[side]), str) for side in ("chosen", "rejected"))
            if own and (self.kind == "prompts" or _detail(own) > _detail(usual) or self._is_best_first(own, row)):
                lacking = False
            if len(self._layouts) > 1000:
                self._layouts.clear()
            self._layouts[key] = self._row_layout(own if own and not lacking else usual, row)
        return self._layouts[key]

    def _is_best_first(self, own: Layout, row: Values) -> bool:
        """A list in a row that has no `scores` at all, among rows that have. A null is a judge that failed."""
        lacks = self.usual.columns.keys() - own.columns.keys()
        is_list = isinstance(row.get(own.columns.get("completion", "")), list)
        return is_list and "scores" in lacks and "finished" not in own.columns and self._are_lists_sorted

    @functools.cached_property
    def _are_lists_sorted(self) -> bool:
        """If the scored lists are not best first, there is no reason to think that the others are."""
        lists = map(structure, self.first.values(self.usual.columns["scores"]))
        given = ([one for one in map(number, cell) if one is not None] for cell in lists if isinstance(cell, list))
        return all(scores == sorted(scores, reverse=True) for scores in given)

    def read(self, row: Values, find_image: FindImage = unread_image) -> SourceRow:
        """Whichever way a row says which answer won, its fields say it in `overall_preference` or `scores`."""
        check_shape(row)
        own = self._layout_of(row)
        picked = own.pick(row)
        if own.media:
            _check_media(row, own, picked)
        winner = self._winner_of(own)
        if isinstance(winner, Winner):
            picked["votes"] = winner(row, picked)
            picked["overall_preference"] = majority(collections.Counter(picked["votes"]))
        elif winner and isinstance(structure(picked["completion"]), list):
            picked["scores"] = winner(picked)
        return SourceRow(row, own, Fields(picked, find_image))

    @functools.cached_property
    def is_rated_answers(self) -> bool:
        """Whether each row is one answer with a number, so that rows with one prompt rank their answers."""
        columns = self.usual.columns
        column = columns.get(rating_field(columns)[0])
        if not column or "label" in columns or "rejected" in columns:
            return False
        return not any(isinstance(structure(look_up(row, column)), list) for row in self._typical)

    def is_rated_answer(self, row: SourceRow) -> bool:
        rating = row.fields.get(rating_field(row.fields)[0])
        return self.is_rated_answers and row.layout.name == self.usual.name and not isinstance(rating, list)

    def named_and_unread(self) -> list[tuple[str, str]]:
        """Our name and theirs for each of the source's `columns` that its layout does not read."""
        read = [f"{normal(own)}." for own in self.usual.columns.values()]
        named = self.source.columns.items() if self.kind != "prompts" else ()
        return [
            (KNOWN[ours], theirs)
            for ours, theirs in named
            if not any(own.startswith(f"{normal(theirs)}.") for own in read)
        ]


def _check_media(row: Values, layout: RowLayout, picked: Values) -> None:
    """Beside the images that are read, `image_url` and the like only say where those came from."""
    check_no_media((key, row[key]) for key in layout.media)
    for key in layout.media:
        if image_values(row[key]) and not (normal(key) in IMAGES and image_values(picked.get("images"))):
            raise BrokenRow(
                f"it has images in `{key}`, which this layout ({layout.name}) does not read. An image belongs to a "
                f"prompt or to `messages`, in one column that all answers share. To go without, add `ignore: [{key}]`."
            )


def _typical_rows(rows: list[Values]) -> list[Values]:
    """A row that `detalign generate` skipped, or that nobody has labelled yet, shows nothing of the others."""

    def is_typical(row: Values) -> bool:
        return bool(row.votes) if isinstance(row, AnnotatedRow) else not (row.get("skipped") and not row.get("prompt"))

    return list(filter(is_typical, rows))[:FOR_LAYOUT]


def _outer(layout: Layout) -> set[str]:
    return {normal(theirs).partition(".")[0] for theirs in layout.columns.values()}


def _detail(layout: Layout | None) -> int:
    """An empty list shows less of a layout than a full one."""
    return sum(1 + theirs.count(".") for theirs in layout.columns.values()) if layout else 0


def _spells_texts(value: Any) -> bool:
    texts = structure(value) if isinstance(value, str) else None
    return isinstance(texts, list) and len(texts) > 1 and all(isinstance(item, str) for item in texts)
