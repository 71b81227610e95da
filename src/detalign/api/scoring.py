"""A reward model's scores for the answers in a file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from detalign.api.arguments import Data, PathLike, as_source, at_least
from detalign.api.inputs import inputs_of
from detalign.api.rows import Row, written_rows
from detalign.config.cache_folder import cache_folder
from detalign.runtime.storage.output import file_output, real_path
from detalign.runtime.storage.scored_by import record_judges


def score(
    model: PathLike,
    data: Data,
    output: PathLike | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    image_root: PathLike | None = None,
    fetch_images: bool = False,
    max_length: int | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Sequence[Row]:
    """As `detalign score`: a row for each row of `data`, with `chosen` and `rejected`, `score` or `scores`."""
    from detalign.runtime import sources

    at_least(2, max_length=max_length)
    name = os.fspath(model)
    with as_source(data, columns, image_root, fetch_images) as source:

        def write(path: Path) -> None:
            with file_output(path, "score", inputs_of(source, name), overwrite) as held:
                files = sources.resolve(name, cache_folder())

                from detalign.evaluation.score import write_scores
                from detalign.generation.judges.reward_model import identity_of
                from detalign.models.loading.opening import open_model

                opened = open_model(files, trust_remote_code, to_score=True)
                with held.draft.open("wb") as file:
                    write_scores(opened, source, max_length, file, real_path(path).parent)
                identity = identity_of(opened)
            record_judges(path, [identity])

        return written_rows(output, write)
