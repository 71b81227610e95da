"""What a command reads, so that its output cannot replace it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from detalign.common.errors import InputError
from detalign.config.judge import JudgeSettings
from detalign.config.sections import Source
from detalign.config.tools import ToolSettings
from detalign.config.user_code import file_of
from detalign.methods import Method


def inputs_of(*given: Source | JudgeSettings | ToolSettings | str | Path | None) -> Iterator[str | Path]:
    """For the `reads` of an output. A folder of data is looked into only if the output exists."""
    for one in given:
        if isinstance(one, Source):
            yield from _files_of(one)
        elif isinstance(one, JudgeSettings):
            for part in one.parts:
                yield from filter(None, (part.reward_model, part.rubric, part.function and file_of(part.function)))
        elif isinstance(one, ToolSettings):
            yield from filter(None, map(file_of, one.tool_code))
        elif one:
            yield one


def inputs_of_trial(file: Path, hp: Method) -> Iterator[str | Path]:
    models = (*hp.model_names, hp.tokenizer_name, hp.chat_template)
    return inputs_of(file, *hp.datasets, *hp.eval_datasets, *hp.generation.datasets, *models, hp.judge)


def _files_of(source: Source) -> Iterator[str]:
    yield source.path
    if (folder := Path(source.path).expanduser()).is_dir():
        from detalign.data.read.repository import folder_splits

        with contextlib.suppress(InputError):  # reading it will say why
            yield from (file for files in folder_splits(source, folder).values() for file in files)
