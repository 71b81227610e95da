"""Any file of pairs, tokenized for a model to score."""

from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from detalign.config.hyperparameters import cache_folder
from detalign.config.sections import Source
from detalign.data.layouts.columns import find_layout, normal
from detalign.data.read.locate import locate
from detalign.data.reading import Reader
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.truncation import Limits
from detalign.records import Example

_HEAD = 50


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
        yield (
            replace(outcome.encoded[0].example, origin=reader.location(row)) if outcome.encoded else outcome.dropped[0]
        )


def pairs_at(source: Source, encoder: Encoder, origins: Container[str], cache: Path) -> list[Example]:
    """The pairs that training would make of those rows. Empty if the source is not one of pairs or ranked lists."""
    part, _ = locate(source, "paired", cache, held_out=True)
    if not any(_has_pairs(row.values, source.columns) for row in part.first(_HEAD).rows()):
        return []
    reader = Reader(part, encoder)
    rows = (row for row in part.rows() if reader.location(row) in origins and _has_pairs(row.values, source.columns))
    return [
        replace(encoded.example, origin=reader.location(row)) for row in rows for encoded in reader.read(row)[0].encoded
    ]


def _has_pairs(row: dict[str, Any], renamed: dict[str, str]) -> bool:
    if not (layout := find_layout(row, renamed)):
        return False
    answers = layout.pick(row).get("completion")
    # A list under another name, such as `answer`, is as a rule the right answers for a judge to accept.
    is_ranked = normal(layout.columns.get("completion")) in ("responses", "response") or "scores" in layout.columns
    return "pairs" in layout.name or (is_ranked and isinstance(answers, list) and len(answers) > 1)
