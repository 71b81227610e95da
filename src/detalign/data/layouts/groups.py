"""Rows that belong together: several votes on one pair, or one row for each rated answer to a prompt."""

import collections
import contextlib
import hashlib
import math
from collections.abc import Sequence
from typing import Any

from detalign.data.conversation import BrokenRow, Unusable
from detalign.data.layouts.annotations import AnnotatedRow
from detalign.data.layouts.fields import Fields, rating_field
from detalign.data.layouts.messages.turns import as_turns, is_messages, speaker
from detalign.data.layouts.source import CONTEXT, SourceRow
from detalign.data.layouts.values import as_score, is_empty, word
from detalign.data.layouts.verdicts import verdict_of
from detalign.data.layouts.winners import FIRST, SECOND, TIE, majority

KEY_SIZE = 12
_SIDES = {FIRST: "first", TIE: "tie", SECOND: "second"}

Tally = collections.Counter[str]


def _said(value: Any, fields: Fields) -> str:
    """Messages may say the same though their ids or times differ. Their turns are compared whole, with all parts."""
    if isinstance(value, list | dict) and is_messages(value):
        with contextlib.suppress(BrokenRow):  # reading the row will say what is wrong
            return repr(fields.with_own_images(as_turns(value, "assistant", "", [])))
    return "" if is_empty(value) else value.strip() if isinstance(value, str) else repr(value)


def _asked_and_answer(fields: Fields) -> tuple[dict[str, Any], Any]:
    messages = fields.get("messages")
    if isinstance(messages, list) and messages and speaker(messages[-1]) == "assistant":
        return fields | {"messages": messages[:-1]}, [messages[-1]]
    return fields, fields.get("completion")


def group_key(fields: Fields) -> bytes:
    """Equal for rows with the same prompt and, if they are votes, the same two answers in either order."""
    is_vote = "first" in fields
    asked = fields if is_vote else _asked_and_answer(fields)[0]
    sides = sorted(_said(fields[side], fields) for side in ("first", "second")) if is_vote else []
    said = ascii([sides, fields.images(), *(_said(asked.get(name), fields) for name in CONTEXT if name != "images")])
    return hashlib.blake2b(said.encode(), digest_size=KEY_SIZE).digest()


def answer_key(fields: Fields) -> bytes:
    """Equal for rows with the same prompt and the same answer. It starts with their `group_key`."""
    said = ascii(_said(_asked_and_answer(fields)[1], fields))
    return group_key(fields) + hashlib.blake2b(said.encode(), digest_size=KEY_SIZE).digest()


def _way(fields: Fields) -> int:
    return 1 if _said(fields["first"], fields) <= _said(fields["second"], fields) else -1


def vote_of(fields: Fields) -> int | None:
    """The row's vote, which is the same whichever answer the row shows first."""
    return fields["overall_preference"] and fields["overall_preference"] * _way(fields)


def take_majority(rows: Sequence[Fields], tally: Tally) -> None:
    """Gives the first row the verdict of all their votes."""
    tally.update(_SIDES[side] for fields in rows for side in fields["votes"])
    counts = collections.Counter(vote * _way(fields) for fields in rows for vote in fields["votes"])
    if (verdict := majority(counts)) is None:
        raise Unusable("no preference")
    if (total := counts.total()) > 1:
        compared, agreeing = _agreement(counts)
        tally.update(pairs=1, votes=total, with_majority=max(counts.values()), compared=compared, agreeing=agreeing)
    rows[0]["overall_preference"] = verdict * _way(rows[0])


def _agreement(counts: collections.Counter[Any]) -> tuple[int, int]:
    """How many pairs of voters there are, and how many of them agree."""
    return math.comb(counts.total(), 2), sum(math.comb(count, 2) for count in counts.values())


def count_annotations(row: SourceRow, tally: Tally) -> None:
    """The votes on a pair are counted with its majority. These are the others: ratings, labels and rankings."""
    if not isinstance(row.values, AnnotatedRow):
        return
    tally["cancelled"] += row.values.cancelled
    read = {row.layout.columns.get(ours) for ours in ("scores", "ranks", "label")}
    for question, votes in row.values.votes.items() if "pairs" not in row.layout.name else ():
        if question in read or any(verdict_of(question, vote) for vote in votes):
            compared, agreeing = _agreement(collections.Counter(word(vote) for vote in votes if vote is not None))
            tally.update({f"compared on {question}": compared, f"agreeing on {question}": agreeing})


def annotation_remarks(tally: Tally) -> list[str]:
    questions = [key.removeprefix("compared on ") for key in +tally if key.startswith("compared on ")]
    shares = {name: tally[f"agreeing on {name}"] / tally[f"compared on {name}"] for name in questions}
    remarks = [f"two annotators give the same `{name}` in {share:.0%} of cases" for name, share in shares.items()]
    if tally["cancelled"]:
        remarks.append(f"{tally['cancelled']:,} annotation(s) are left out as cancelled, unfinished or overruled")
    return remarks


def look_through(fields: Fields) -> None:
    """Finds the unread keys on turns of a row whose text is taken from the first of its group."""
    for name in ("prompt", "messages", "first", "second"):
        if isinstance(value := fields.get(name), list | dict) and is_messages(value):
            fields.turns(value, "user", f"`{name}`")


def rating_of(fields: Fields) -> float | None:
    """Higher is better."""
    name, sign = rating_field(fields)
    score = as_score(fields.get(name), f"`{name}`")
    return None if score is None else sign * score


def as_ranked_list(rows: Sequence[Fields]) -> Fields:
    """The first row, changed to hold all the answers. An answer that was rated more than once gets its mean."""
    answers: dict[str, tuple[Any, list[float]]] = {}
    for fields in rows:
        answer = _asked_and_answer(fields)[1]
        ratings = answers.setdefault(_said(answer, fields), ([answer] if isinstance(answer, dict) else answer, []))[1]
        ratings += [rating] if (rating := rating_of(fields)) is not None else []
    merged = rows[0]
    merged.update(_asked_and_answer(merged)[0])
    merged.pop("ranks", None)
    merged["completion"] = [answer for answer, _ in answers.values()]
    merged["scores"] = [sum(ratings) / len(ratings) if ratings else None for _, ratings in answers.values()]
    return merged
