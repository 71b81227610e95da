"""What the first rows of a source show about its columns. Every process sees the same rows, and so judges alike."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from detalign.data.layouts.annotations import Values, votes_in
from detalign.data.layouts.columns import Layout
from detalign.data.layouts.notation import structure
from detalign.data.layouts.shapes import look_up
from detalign.data.layouts.values import truth, word

Head = Callable[[int], list[Values]]
"""Gives at most so many of a source's first rows."""

FOR_LABELS = 10_000


class FirstRows:
    def __init__(self, head: Head) -> None:
        self._head = head
        self.every_row: Callable[[], Iterable[Values]] = lambda: self.rows
        """The rows that show a column's scale. A reader that does not stream gives all of them."""
        self.values = functools.cache(lambda column: [look_up(row, column) for row in self.rows])

    @functools.cached_property
    def rows(self) -> list[Values]:
        return self._head(FOR_LABELS)

    def cells(self, *columns: str) -> Iterator[Any]:
        """These columns' values in `every_row`. An annotated row gives its votes, since their mean hides the scale."""
        return (votes_in(row, name) or look_up(row, name) for row in self.every_row() for name in columns)

    def _exchanges(self, layout: Layout) -> list[tuple[str, str]]:
        """What each of the first rows asks and answers, near enough to tell which are the same."""
        found = []
        for row in map(layout.pick, self.rows):
            turns = structure(row.get("messages"))
            last = turns[-1] if "completion" not in row and isinstance(turns, list) and turns else {}
            said = str(row.get("completion", row.get("text", look_up(last, "content") or look_up(last, "value"))))
            found.append(
                (repr([row.get("prompt"), row.get("input"), row.get("images"), turns[:-1] if last else turns]), said)
            )
        return found

    def has_rivals(self, layout: Layout) -> bool:
        """Whether some prompt has several answers."""
        exchanges = set(self._exchanges(layout))
        return len(dict(exchanges)) < len(exchanges)

    def is_class_label(self, layout: Layout) -> bool:
        """Whether `label` is a class or a rating, and not a verdict on the answer."""
        column = layout.columns["label"]
        labels = set(map(word, self.values(column))) - {""}
        if labels & {"true", "false"}:
            return False
        return any(truth(label) is None for label in labels) or self.is_class(layout, column)

    def is_class(self, layout: Layout, column: str) -> bool:
        """Whether the rows are a classification task: each value has one answer, and no prompt has two values."""
        rows = list(zip(self._exchanges(layout), map(word, self.values(column)), strict=True))
        if len(rows) < 16 and any(
            len(said.split()) > 3 or said.rstrip().endswith((".", "!", "?")) for (_, said), _ in rows
        ):
            return False  # in few rows that may be chance
        prompts, answers = ({(exchange[side], label) for exchange, label in rows} for side in (0, 1))
        labels = {label for _, label in rows} - {""}
        return len(answers) == len(labels) == len(dict(answers)) > 1 and len(prompts) == len(dict(prompts))

    def wording_tells(self, layout: Layout, marks: list[bool | None]) -> bool:
        """Whether some word is in nearly all of the first answers with one mark, and in hardly any with the other."""
        rows, words = collections.Counter(marks), {True: collections.Counter[str](), False: collections.Counter[str]()}
        if min(rows[True], rows[False]) < 4:
            return False
        for (_, said), mark in zip(self._exchanges(layout), marks, strict=True):
            if mark is not None:
                words[mark].update(set(re.findall(r"\w+", said.lower())))
        shares = (words[True][one] / rows[True] - words[False][one] / rows[False] for one in words[True] | words[False])
        return any(abs(share) > 0.8 for share in shares)
