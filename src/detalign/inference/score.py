"""A reward model's scores for a file of pairs."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from detalign.config.hyperparameters import DEFAULT_MAX_LENGTH
from detalign.data.prepare import model_limit
from detalign.data.scoring import examples_to_score
from detalign.errors import DetalignError, InputError
from detalign.inference.opening import Opened
from detalign.models.scoring import reward_scores
from detalign.records import Example
from detalign.terminal import notice

_ROWS_A_NOTICE = 1000


@dataclass
class ScoreSummary:
    max_length: int
    scored: int = 0
    at_limit: int = 0
    right: float = 0.0
    """A tie counts half."""
    skipped: Counter[str] = field(default_factory=Counter)


def write_scores(
    opened: Opened, name: str, data: str, columns: dict[str, str], max_length: int | None, output: TextIO
) -> ScoreSummary:
    """A line for each row, in order. A row that cannot be scored gets nulls and the reason."""
    opened.require_reward_model(name)
    summary = ScoreSummary(_length(opened, name, max_length))
    rows, ahead = itertools.tee(examples_to_score(data, opened.tokenizer, summary.max_length, columns))
    examples = (row for row in ahead if isinstance(row, Example))
    first = next(examples, None)  # a wrong path or layout shows before the weights are read
    if first is None:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in Counter(rows).items())
        raise InputError(f"{data} has no row that can be scored ({reasons or 'it is empty'}). Give a file of pairs.")
    scores = reward_scores(opened.load(), itertools.chain([first], examples))
    for index, row in enumerate(rows):
        output.write(json.dumps({"index": index} | _line(row, scores, summary)) + "\n")
        if (index + 1) % _ROWS_A_NOTICE == 0:
            notice(f"{index + 1:,} rows")
    return summary


def _line(row: Example | str, scores: Iterator[list[float]], summary: ScoreSummary) -> dict[str, Any]:
    if isinstance(row, str):
        summary.skipped[row] += 1
        return {"chosen": None, "rejected": None, "skipped": row}
    chosen, rejected = next(scores)
    if not math.isfinite(chosen - rejected):
        raise DetalignError(f"The model's score is not finite on {row.origin}. Its weights may have diverged.")
    summary.scored += 1
    summary.at_limit += len(row.prompt) + max(len(answer.ids) for answer in row.answers) >= summary.max_length
    summary.right += 0.5 if chosen == rejected else chosen > rejected
    return {"chosen": chosen, "rejected": rejected}


def _length(opened: Opened, name: str, asked: int | None) -> int:
    limit = model_limit(opened.config)
    if asked and limit and asked > limit:
        raise InputError(f"`--max-length` is {asked}, but {name} has only {limit} positions. Give {limit} or less.")
    return asked or limit or DEFAULT_MAX_LENGTH
