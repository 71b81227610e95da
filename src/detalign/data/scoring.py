"""Any file of pairs, tokenized for a reward model to score."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from detalign.config.hyperparameters import cache_folder
from detalign.config.sections import Source
from detalign.data.read.locate import locate
from detalign.data.reading import Reader
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.truncation import Limits
from detalign.records import Example


def examples_to_score(
    path: str | Path,
    tokenizer: Any,
    max_length: int,
    columns: dict[str, str] | None = None,
    max_prompt_length: int | None = None,
    max_target_length: int | None = None,
) -> Iterator[Example | str]:
    """One item for each row, in order: its example, or why it has none.

    A ranked list gives its best and its worst answer. Equal answers are scored too, though training would drop them.
    """
    recipe = Recipe("paired", Limits(max_length, max_prompt_length, max_target_length), reward=True, scoring=True)
    part, _ = locate(
        Source.model_validate({"path": str(path), "columns": columns or {}}), "paired", cache_folder(), held_out=True
    )
    reader = Reader(part, Encoder(tokenizer, recipe))
    for row in part.rows():
        outcome, _, _ = reader.read(row)
        yield replace(outcome.made[0].example, origin=reader.place(row)) if outcome.made else outcome.dropped[0]
