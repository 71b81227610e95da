"""Any file of answers, tokenized for a model to score."""

import copy
import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from detalign.config.cache_folder import cache_folder
from detalign.config.sections import Source
from detalign.data.account.facts import Account
from detalign.data.conversation import BLANK_ANSWER, BrokenRow
from detalign.data.layouts.columns import find_layout
from detalign.data.layouts.fields import Fields
from detalign.data.layouts.images import with_images_as
from detalign.data.layouts.notation import structure
from detalign.data.layouts.source import FOR_LAYOUT
from detalign.data.layouts.values import normal
from detalign.data.read.locate import locate
from detalign.data.read.part import Part
from detalign.data.reader import Reader
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.outcome import RowOutcome
from detalign.data.tokenize.selection import ALL, Selection
from detalign.data.tokenize.thought import without_reasoning
from detalign.data.tokenize.truncation import Limits
from detalign.methods.records import Example


@dataclass
class RowToScore(RowOutcome):
    """A text stands where there is no example, and says why."""

    pair: Example | str | None = None
    """The chosen and the rejected answer, or a ranked list's best and worst. They may be equal."""
    answers: list[Example | str] = field(default_factory=list)
    """The row's one answer, or each of its list, in the file's order."""
    is_list: bool = False
    sampled: dict[str, Any] | None = None
    """The whole row, if `detalign generate` wrote it."""

    @property
    def examples(self) -> list[Example]:
        return [one for one in (self.pair, *self.answers) if isinstance(one, Example)]

    @property
    def skipped(self) -> str | None:
        return next((one for one in (self.pair, *self.answers, *self.dropped) if isinstance(one, str)), None)


class _EveryAnswer(Encoder):
    """Reads a single answer as a labelled one, which is the last answer of a conversation."""

    def __init__(self, tokenizer: Any, limits: Limits) -> None:
        super().__init__(tokenizer, Recipe("paired", limits, reward=True, scoring=True))
        self._single = Encoder(tokenizer, Recipe("unpaired", limits, reward=True, scoring=True))

    def encode(self, layout: str, row: Any, selection: Selection = ALL) -> RowToScore:
        given = row.get("completion")
        if "pairs" in layout or "rejected" in row:
            pair = super().encode(layout, row)
            return RowToScore(pair=_only(pair), conversation=pair.conversation, truncated=pair.truncated)
        if "finished" in row and isinstance(given, list):  # what `detalign generate` wrote
            given = list(map(_as_judged, given))
        is_scored = isinstance(structure(row.get("scores", row.get("ranks"))), list)
        given = structure(given) if is_scored else given
        if not isinstance(given, list) or (not is_scored and any(isinstance(item, dict) for item in given)):
            alone = self._alone(layout, row)
            return RowToScore(answers=[_only(alone)], conversation=alone.conversation, truncated=alone.truncated)
        each = [self._alone(layout, row, completion=[one]) for one in given]
        found = RowToScore(answers=list(map(_only, each)), is_list=True, truncated=any(one.truncated for one in each))
        found.dropped += [] if given else [BLANK_ANSWER]
        if len(given) > 1 and "finished" not in row:  # what `detalign generate` wrote has no chosen answer
            pair = super().encode(layout, row)
            found.pair, found.conversation = _only(pair), pair.conversation
        return found

    def _alone(self, layout: str, row: Any, **changes: Any) -> RowOutcome:
        row = copy.copy(row)
        for ranking in ("scores", "ranks", "winner", "finished"):
            row.pop(ranking, None)
        row.update(changes, label=True)
        return self._single.encode(layout, row)


def _as_judged(answer: Any) -> Any:
    """A sampled answer's text alone, so that its score is the one that `generate --judge` gives."""
    text = answer.get("content") if isinstance(answer, dict) else answer
    return without_reasoning(text) if isinstance(text, str) else text


def _only(outcome: RowOutcome) -> Example | str:
    return outcome.encoded[0].example if outcome.encoded else outcome.dropped[0]


def rows_to_score(
    source: Source, tokenizer: Any, max_length: int | None, positions: int | None = None, folder: Path | None = None
) -> Iterator[RowToScore]:
    """One for each row, in order. Only `max_length` truncates: what has more tokens than `positions` is skipped.

    `folder` is where the sampled rows will be written, from which their images must be found.
    """
    part, _ = locate(source, "paired", cache_folder(), held_out=True)
    reader, account = Reader(part, _EveryAnswer(tokenizer, Limits(positions, total=max_length))), Account()

    def located(one: Any, origin: str) -> Any:
        return replace(one, origin=origin) if isinstance(one, Example) else one

    for row in part.rows():
        found, origin = reader.read(row, account=account)[0], reader.location(row)
        if not isinstance(found, RowToScore):
            found = RowToScore(pair=found.dropped[0])
        if "finished" in row.values and isinstance(row.values.get("responses"), list):
            named = functools.partial(part.image_finders[row.file].named_in, folder)
            sampled = with_images_as(row.values, source.columns, named)
            found = replace(found if row.values["responses"] else RowToScore(is_list=True), sampled=sampled)
        yield replace(found, pair=located(found.pair, origin), answers=[located(a, origin) for a in found.answers])
    reader.warn(account)


def pairs_at(part: Part, encoder: Encoder, origins: Container[str], quiet: bool = False) -> list[Example]:
    """The pairs that training would make of those rows. Empty if the source is not one of pairs or ranked lists."""
    source = part.source
    if not any(_has_pairs(row.values, source.columns) for row in part.first(FOR_LAYOUT).rows()):
        return []
    reader, account, pairs = Reader(part, encoder), Account(), []
    for rows in reader.grouped(part.rows()):
        if (origin := reader.location(rows[0])) in origins and _has_pairs(rows[0].values, source.columns):
            pairs += [replace(one.example, origin=origin) for one in reader.read(*rows, account=account)[0].encoded]
    if not quiet:
        reader.warn(account, columns=False)  # a judge function may read them
    return pairs


def _has_pairs(row: dict[str, Any], renamed: dict[str, str]) -> bool:
    if not (layout := find_layout(row, renamed)):
        return False
    try:
        fields = Fields(layout.pick(row))
    except BrokenRow:
        return True  # the reader names the row
    answers, is_scored = fields.get("completion"), not fields.keys().isdisjoint(("scores", "ranks", "winner"))
    if "finished" in fields and not is_scored:
        return False
    # A list under another name, such as `answer`, is as a rule the right answers for a judge to accept.
    is_list = normal(layout.columns.get("completion")) in ("responses", "response") or is_scored
    return (
        "pairs" in layout.name
        or "rejected" in fields
        or (is_list and isinstance(answers, list) and len(answers) > 1)
        or (is_scored and "scores" in renamed)
    )
