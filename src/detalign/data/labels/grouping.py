"""Finding the rows of a source that belong together, and making one row of them.

Votes on one pair become their majority, and so do votes on one answer. The rated answers to one prompt become a ranked
list, except for SFT, which takes the best of them.
"""

import collections
import math
import statistics
from collections.abc import Iterable, Iterator

from detalign.common.errors import InputError
from detalign.data.conversation import BrokenRow, Unusable
from detalign.data.labels.marks import Marks
from detalign.data.labels.scores import LowScores
from detalign.data.layouts import groups
from detalign.data.layouts.annotations import as_votes
from detalign.data.layouts.fields import Fields, rating_field
from detalign.data.layouts.source import SourceRow
from detalign.data.layouts.winners import Winner
from detalign.data.read.part import Part
from detalign.data.read.rows import Row

OUTRANKED = "another answer to its prompt is rated higher, so not for SFT"


class Grouping:
    def __init__(self, part: Part, marks: Marks, trains_labels: bool) -> None:
        self._part, self._marks, self._layout, layout = part, marks, marks.layout, marks.layout
        self._trains_labels = trains_labels
        self._votes_on_pairs = isinstance(layout.winner, Winner)
        is_judged = layout.kind == "supervised" if layout.is_rated_answers else layout.has_a_row_a_vote
        self._votes_on_answers = trains_labels and is_judged
        """Whether the rows with one prompt and one answer are votes on that answer."""
        self._best: dict[bytes, float] = {}
        self.has_rivals = False
        """Whether most prompts have several answers. It is known once `grouped` has begun."""

    def grouped(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        has_groups = self._votes_on_pairs or self._votes_on_answers or self._layout.is_rated_answers
        if not (sizes := self._survey() if has_groups else {}):
            yield from ([row] for row in rows)
            return
        waiting: dict[bytes | None, list[Row]] = {}
        for row in rows:
            with self._part.naming(row):
                key = self._key(self._read(row))
            waiting.setdefault(key, []).append(row)
            if len(waiting[key]) >= sizes.get(key, 1):
                yield waiting.pop(key)
        yield from waiting.values()

    def _read(self, row: Row) -> SourceRow:
        return self._layout.read(row.values, self._part.image_finders[row.file])

    def _key(self, row: SourceRow) -> bytes | None:
        """The key of the row's group, or None if it can be in no group."""
        is_vote = self._votes_on_pairs and row.layout.name == "rated pairs"
        has_group = is_vote or self._layout.is_rated_answer(row)
        if self._votes_on_answers and (has_group or not self._layout.is_rated_answers):
            return groups.answer_key(row.fields)
        return groups.group_key(row.fields) if has_group else None

    def _survey(self) -> dict[bytes | None, int]:
        """How many rows each group has, where that is more than one."""
        sizes, votes, disputed = collections.Counter[bytes](), dict[bytes, int | None](), False
        takes_the_best = self._votes_on_answers and self._layout.is_rated_answers
        judged: dict[bytes, list[tuple[float | None, bool | None]]] = {}
        for saved in self._part.rows():
            with self._part.naming(saved):
                if (key := self._key(row := self._read(saved))) is None:
                    continue
                sizes[key] += 1
                if self._votes_on_pairs:
                    disputed |= votes.setdefault(key, vote := groups.vote_of(row.fields)) != vote
                elif takes_the_best and not self._marks.reason_to_leave_out(row):
                    judged.setdefault(key, []).append((groups.rating_of(row.fields), self._marks.is_good(row)))
        for key, said in judged.items():
            ratings, marks = ([value for value in values if value is not None] for values in zip(*said, strict=True))
            if ratings and (not marks or 2 * sum(marks) > len(marks)):  # an answer that is dropped outranks none
                prompt = key[: groups.KEY_SIZE]
                self._best[prompt] = max(statistics.fmean(ratings), self._best.get(prompt, -math.inf))
        answers = collections.Counter(key[: groups.KEY_SIZE] for key in sizes)
        self.has_rivals = 2 * sum(count > 1 for count in answers.values()) >= len(answers)
        # `overall_preference` already sums its voters up, so rows that never disagree are repeats, which are kept.
        if "overall_preference" in self._layout.usual.columns and not disputed:
            return {}
        return {key: size for key, size in sizes.items() if size > 1}

    def merge(self, group: list[SourceRow], rows: list[SourceRow], tally: groups.Tally) -> list[SourceRow]:
        """Gives the first of the `rows` that a `group` keeps the fields of all. Returns those that are still apart."""
        if self._votes_on_answers and len(rows) > 1:
            weighed = set[str]().union(*(row.fields.weighed for row in group))
            self._join_votes(rows, tally)
            for row in group:  # what is weighed for one voter is weighed for all
                row.fields.weighed = weighed
            rows = rows[:1]
        first, kind = rows[0], self._layout.kind
        if first.layout.name == "rated pairs" and kind != "prompts":
            groups.take_majority([row.fields for row in rows], tally)
        elif self._trains_labels and self._layout.is_rated_answer(first):
            if kind != "supervised":
                groups.as_ranked_list([row.fields for row in rows])
            elif self._is_outranked(first.fields):
                raise Unusable(OUTRANKED)
        return rows

    def _is_outranked(self, fields: Fields) -> bool:
        rating, best = groups.rating_of(fields), self._best.get(groups.group_key(fields))
        return best is not None and (rating is None or rating < best)

    def _join_votes(self, rows: list[SourceRow], tally: groups.Tally) -> None:
        voters = [row.values for row in rows]
        joined = self._layout.read(as_votes(voters, self._marks.questions(voters)), rows[0].fields.find_image)
        groups.count_annotations(joined, tally)
        ratings = [rating for row in rows if (rating := groups.rating_of(row.fields)) is not None]
        if ratings and self._layout.is_rated_answers:
            name, sign = rating_field(joined.fields)
            joined.values[joined.layout.columns[name]] = joined.fields[name] = sign * statistics.fmean(ratings)
        rows[0].values, rows[0].layout, rows[0].fields = joined.values, joined.layout, joined.fields

    def check_streamable(self, low: LowScores) -> None:
        """A stream reads each row alone, so it would train on votes that lost, and on answers that are outranked."""
        is_rated = self._layout.is_rated_answers
        if is_rated and self._layout.kind != "supervised":
            raise InputError(
                f"{self._part.name} has a row for each rated answer, and a stream cannot bring those of one "
                "prompt together. Remove `streaming`, or put each prompt's answers and `scores` into lists."
            )
        if self._votes_on_answers and not is_rated:
            raise InputError(
                f"{self._part.name} has a row for each annotation, and a stream cannot count their majority. "
                "Remove `streaming`."
            )
        if not self._votes_on_pairs and not (is_rated and self._part.source.min_score is None):
            return
        seen: dict[bytes, float] = {}
        for saved in self._part.rows():
            with self._part.naming(saved):
                if (key := self._key(row := self._read(saved))) is None:
                    continue
                said = (groups.vote_of if self._votes_on_pairs else groups.rating_of)(row.fields)
                if said is None or low.is_failure(said) or seen.setdefault(key[: groups.KEY_SIZE], said) == said:
                    continue
                if self._votes_on_pairs:
                    raise BrokenRow(
                        "an earlier row votes otherwise on the same pair, and a stream cannot count their majority. "
                        "Remove `streaming`, or put each pair's votes into one list."
                    )
                limit = f", or give the lowest score to train on, such as\n    min_score: {low.scale.highest:g}"
                raise BrokenRow(
                    "an earlier row has another answer to its prompt with another rating, and a stream would train on "
                    f"both. Remove `streaming`{limit if low.column else '.'}"
                )
