"""The sampled answers that an on-policy trial keeps for people to read, as the page and W&B show them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

FILE = "rollouts.json"


@dataclass(frozen=True)
class KeptAnswer:
    text: str
    finished: bool
    score: float | None = None
    parts: dict[str, float | None] = field(default_factory=dict)
    """Under a list of judges, the score from each."""
    notes: dict[str, Any] = field(default_factory=dict)
    """What reward functions gave to `log_extra`."""


@dataclass(frozen=True)
class KeptGroup:
    step: int
    origin: str
    prompt: str
    answers: list[KeptAnswer]
    thumbnails: list[str] = field(default_factory=list)

    @property
    def best_first(self) -> list[KeptAnswer]:
        return sorted(self.answers, key=lambda answer: (answer.score is None, -(answer.score or 0)))

    @property
    def counted(self) -> list[tuple[KeptAnswer, int]]:
        """Each different answer once, best first, and how often it came."""
        answers = self.best_first
        return [(one, answers.count(one)) for at, one in enumerate(answers) if one not in answers[:at]]


def groups_in(stored: dict[str, Any]) -> list[KeptGroup]:
    return TypeAdapter(list[KeptGroup]).validate_python(stored.get("groups", []))


def by_step(groups: Sequence[KeptGroup]) -> list[tuple[int, list[KeptGroup]]]:
    return [(step, list(own)) for step, own in itertools.groupby(groups, key=lambda group: group.step)]


def table_rows(groups: Sequence[KeptGroup]) -> list[dict[str, Any]]:
    """One for each answer, all with the same columns. A column of W&B holds one type, so notes become text."""
    rows = [
        {"step": group.step, "origin": group.origin, "prompt": group.prompt, "thumbnails": group.thumbnails or None}
        | {"answer": answer.text, "finished": answer.finished, "score": answer.score}
        | {f"score/{name}": score for name, score in answer.parts.items()}
        | {f"note/{name}": None if note is None else str(note) for name, note in answer.notes.items()}
        for group in groups
        for answer in group.best_first
    ]
    columns = dict.fromkeys(name for row in rows for name, value in row.items() if value is not None)
    return [{name: row.get(name) for name in columns} for row in rows]
