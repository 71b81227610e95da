"""A reward model's scores for a file of pairs, single answers or lists."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from detalign.common.errors import DetalignError, InputError
from detalign.common.files import json_line
from detalign.common.terminal import notice, warn
from detalign.config.sections import Source
from detalign.data.scoring import RowToScore, rows_to_score
from detalign.methods.records import Example
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.opening import Opened
from detalign.models.scoring import ExampleScores, score_in_chunks

_ROWS_A_NOTICE = 1000


def write_scores(opened: Opened, data: Source, max_length: int | None, output: BinaryIO, folder: Path) -> None:
    """A line for each row, in order. An answer that cannot be scored gets a null, and its line the reason.

    `folder` is that of the output.
    """
    opened.require_reward_model()
    positions = opened.limit
    if max_length and max_length > positions:
        raise InputError(
            f"`--max-length` is {max_length}, but {opened.name} has only {positions} positions. Give that or less."
        )
    rows, ahead = itertools.tee(rows_to_score(data, opened.tokenizer, max_length, positions, folder))
    examples = (example for row in ahead for example in row.examples)
    first = next(examples, None)  # a wrong path or layout shows before the weights are read
    if first is None:
        reasons = "; ".join(f"{count}: {reason}" for reason, count in Counter(row.skipped for row in rows).items())
        raise InputError(f"{data.path} has no row that can be scored ({reasons or 'it is empty'}).")
    scores = score_in_chunks(InferenceModel.whole(opened).scorer(), itertools.chain([first], examples))
    skipped, truncated = Counter[str](), 0
    for index, row in enumerate(rows):
        line = {"index": index} | _line(row, scores)
        if row.sampled:  # it stays a dataset, in which `skipped` would drop a row's other answers too
            line = row.sampled | {"scores": line["scores"]}
        output.write(json_line(line))
        skipped.update([row.skipped] if row.skipped else [])
        truncated += row.truncated
        if (index + 1) % _ROWS_A_NOTICE == 0:
            notice(f"{index + 1:,} rows")
    for reason, count in skipped.items():
        warn(f"{count:,} rows have null scores: {reason}.")
    if truncated:
        warn(f"{truncated:,} rows were truncated to {max_length:,} tokens.")


def _line(row: RowToScore, scores: Iterator[ExampleScores]) -> dict[str, Any]:
    def scored(example: Example | str) -> list[Any]:
        if isinstance(example, str):
            return [None, None]
        values = [float(reward) for (reward,) in next(scores)]
        if not all(map(math.isfinite, values)):
            raise DetalignError(f"The model's score is not finite on {example.origin}. Its weights may have diverged.")
        return values

    line: dict[str, Any] = dict(zip(("chosen", "rejected"), scored(row.pair), strict=True)) if row.pair else {}
    answers = [scored(answer)[0] for answer in row.answers]
    line |= {"scores": answers} if row.is_list else {"score": answers[0]} if answers else {}
    return line | ({"skipped": row.skipped} if row.skipped else {})
