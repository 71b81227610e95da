"""Encoding a source's rows, with an account of what was not read, and messages that name their file and line."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from detalign.common.errors import InputError
from detalign.common.terminal import notice, warn
from detalign.config.hyperparameters import RowKind
from detalign.data.account.facts import Account
from detalign.data.account.unread import TURN
from detalign.data.account.warnings import unread_warnings
from detalign.data.conversation import BrokenRow, Unusable
from detalign.data.labels.evidence import Evidence
from detalign.data.labels.grouping import Grouping
from detalign.data.labels.marks import Marks
from detalign.data.labels.scores import LowScores
from detalign.data.layouts import groups
from detalign.data.layouts.columns import Layout, check_renamed, find_layout, listing
from detalign.data.layouts.fields import Fields
from detalign.data.layouts.names import HELD_OUT_NAMES
from detalign.data.layouts.source import FOR_LAYOUT, SourceLayout, SourceRow, UnknownLayout
from detalign.data.layouts.suggestion import suggestion
from detalign.data.layouts.text import WrongKind
from detalign.data.layouts.values import is_empty, word
from detalign.data.layouts.winners import Winner
from detalign.data.read.part import Part
from detalign.data.read.rows import Row
from detalign.data.tokenize.encoding import Recipe
from detalign.data.tokenize.outcome import RowOutcome
from detalign.data.tokenize.selection import Selection
from detalign.data.tokenize.token_rows import LAYOUTS

UNMARKED, TRAIN, HELD_OUT = 0, 1, 2
_LABELS = ("scores", "ranks", "winner", "overall_preference", "first_score", "second_score", "label")


def source_layout(part: Part, kind: RowKind) -> SourceLayout:
    head = functools.cache(part.head)
    if not (rows := head(FOR_LAYOUT)):
        raise InputError(f"{part.name} has no rows. Fill it, or remove it from the experiment.")
    check_renamed(part.name, part.source.columns, rows)
    try:
        return SourceLayout(part.source, head, kind)
    except BrokenRow as error:
        raise InputError(f"{part.name}: {error}") from None
    except UnknownLayout:
        pass
    inner = [key for key, value in rows[0].items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    wrapped = rows[0][inner[0]] if len(rows) == 1 and inner else []
    if wrapped and (nested := find_layout(wrapped[0], part.source.columns)) and nested.name != "plain text":
        raise InputError(f"{part.name}: its rows are inside `{inner[0]}`. Save that list as the whole file.")
    found = listing(dict.fromkeys(key for row in rows for key in row))
    advice, sampled = suggestion(rows, part.source, kind)[1], ""
    with contextlib.suppress(BrokenRow, UnknownLayout, InputError):
        SourceLayout(part.source, head, "prompts")
        sampled = "\nIf it has only prompts, DPO, GRPO and distillation can sample the answers: set `on_policy: {}`."
    raise InputError(f"{part.name}: its layout is not known. The columns found are: {found}.\n{advice}{sampled}")


class RowEncoder(Protocol):
    """What a Reader needs of an Encoder."""

    @property
    def recipe(self) -> Recipe: ...

    def encode(self, layout: str, row: Fields, selection: Selection) -> RowOutcome: ...


class Reader:
    """Reads the rows of one part."""

    def __init__(self, part: Part, encoder: RowEncoder) -> None:
        self.part, self._encoder, recipe = part, encoder, encoder.recipe
        self.layout = source_layout(part, recipe.kind)
        self._selection = Selection(part.source.pairs == "best_worst", part.source.min_score)
        # Scoring trains nothing, and neither does a prompt's row, whose answers are sampled.
        self._trains_labels = recipe.kind != "prompts" and not recipe.scoring
        self._marks, self._low = Marks(self.layout), LowScores(self.layout)
        self._evidence = Evidence(self._marks, reads_margin=recipe.reward)
        self._grouping = Grouping(part, self._marks, self._trains_labels)
        if recipe.kind != "prompts":
            self._check_settings()

    def _check_settings(self) -> None:
        """A setting that was meant to keep bad answers out must not be passed over."""
        source, name, columns = self.part.source, self.layout.usual.name, self.layout.usual.columns
        has_winner = isinstance(self.layout.winner, Winner) and columns.keys() & {"winner", "overall_preference"}
        if source.winner_values and not has_winner:
            raise InputError(
                f"{self.part.name}: `winner_values` needs two answers and a winner. "
                "Add `columns: {first: YOURS, second: YOURS, winner: YOURS}`, or remove it."
            )
        if not self._trains_labels:
            return
        for ours, theirs in self.layout.named_and_unread():
            if ours in _LABELS:
                raise InputError(
                    f"{self.part.name}: `columns` names `{theirs}` as `{ours}`, which this layout ({name}) "
                    "does not read. Name two answers as `first` and `second`, or a list as `completion`; or remove it."
                )
        if source.min_score is not None and "scores" not in columns and not columns.keys() & {"rejected", "first"}:
            raise InputError(
                f"{self.part.name}: `min_score` would leave out nothing, since the rows have no `scores`. Name the "
                "scores of a list or of a single answer with `columns: {scores: YOURS}`, or remove `min_score`."
            )

    def location(self, row: Row) -> str:
        return self.part.location(row.place)

    def grouped(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        """The part's `rows`, those that belong together as one item. To find them it reads the part once before."""
        self.layout.first.every_row = lambda: (row.values for row in self.part.rows())
        return self._grouping.grouped(rows)

    def check_streamable(self) -> None:
        self._grouping.check_streamable(self._low)

    def read(self, row: Row, *others: Row, account: Account | None = None) -> tuple[RowOutcome, int, int | None]:
        """A row's examples, the split that it is marked for, and the ranked list that a dump says it is from.

        `others` are the rest of its group.
        """
        account, saved = account or Account(), (row, *others)
        with self.part.naming(row):
            first, *rest = group = [self.layout.read(one.values, self.part.image_finders[one.file]) for one in saved]
            for other in rest:
                groups.look_through(other.fields)
            try:
                outcome = self._outcome(group, account)
            except WrongKind as error:
                usable, advice = suggestion(self.part.head(FOR_LAYOUT), self.part.source, self.layout.kind)
                hint = f"\nIts other columns may hold what is missing. {advice}" if usable else ""
                raise InputError(f"{self.location(row)} (columns: {listing(row.values)}): {error}{hint}") from None
            mark = _mark(first.layout, first.fields)
            if first.fields.get("margin") and not self._encoder.recipe.reward:
                first.fields.skip("margin")
            account.add(saved, group, self.layout, outcome)
        ranked_list = first.fields.get("group")
        return outcome, mark, ranked_list if type(ranked_list) is int else None

    def _outcome(self, group: list[SourceRow], account: Account) -> RowOutcome:
        kept, left_out = [], []
        for row in group:
            groups.count_annotations(row, account.tally)
            if self._trains_labels and (reason := self._marks.reason_to_leave_out(row)):
                left_out.append(reason)
            else:
                kept.append(row)
        try:
            outcome = self._encode(self._grouping.merge(group, kept, account.tally), account) if kept else RowOutcome()
        except Unusable as unusable:
            outcome = RowOutcome(dropped=[str(unusable)])
        outcome.dropped += left_out
        return outcome

    def _encode(self, rows: list[SourceRow], account: Account) -> RowOutcome:
        """The first of the `rows` has the fields of all."""
        fields, is_supervised = rows[0].fields, self.layout.kind == "supervised"
        if "finished" in fields and not is_empty(fields.get("skipped")):
            raise Unusable(f"`detalign generate` skipped it ({str(fields['skipped'])[:200]})")
        is_rated = is_supervised and self.layout.is_rated_answer(rows[0])
        if is_rated:
            self._selection.check_score(groups.rating_of(fields))
        if self._trains_labels:
            self._evidence.weigh(rows)
        outcome = self._encoder.encode(rows[0].layout.name, fields, self._selection)
        score = groups.rating_of(fields) if is_rated else outcome.score
        if is_supervised and outcome.stored and score is not None:
            if self.part.source.min_score is None:
                self._low.check(score, self._grouping.has_rivals)
            account.trained.add(score)
        return outcome

    def warn(self, account: Account, columns: bool = True) -> None:
        """For commands that have no data report."""
        unread = [seen for seen in account.unread.seen.values() if columns or seen.place == TURN]
        located = [replace(seen, first=self.part.location(seen.first)) for seen in unread]
        facts = account.facts(self.layout)
        for remark in facts["remarks"]:
            notice(f"{self.part.name}: {remark}.")
        for warning in [*facts["warnings"], *unread_warnings(located)]:
            warn(f"{self.part.name}: {warning}")


def _mark(layout: Layout, fields: Fields) -> int:
    split = word(fields["split"]) if "split" in fields else ""
    if split in HELD_OUT_NAMES:
        return HELD_OUT
    if layout.name not in LAYOUTS or not split:
        if split not in ("", "train"):
            fields.skip("split")
        return UNMARKED  # in text, `train` on every row is only a note of where the rows came from
    if split != "train":
        raise BrokenRow(f"`split` must be `train` or `eval`, not {split[:40]!r}.")
    return TRAIN
