"""What the installed transformers accepts. Asking it imports torch, so its answer is kept for each version."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import inspect
from typing import NamedTuple

import platformdirs

from detalign.common.files import read_json, write_json
from detalign.common.library_logs import import_quietly
from detalign.common.versions import VERSION
from detalign.config.cache_folder import cache_folder


class Accepted(NamedTuple):
    arguments: dict[str, str | None]
    """The fields of `TrainingArguments`, each with the name of its type if that is a plain one."""
    optimizers: list[str]
    schedulers: dict[str, list[str]]
    """Each with the keys that its `lr_scheduler_kwargs` may have."""


@functools.cache
def accepted() -> Accepted:
    name = f"transformers-{importlib.metadata.version('transformers')}-for-{VERSION}.json"
    for folder in (cache_folder(), platformdirs.user_cache_path("detalign")):  # the answer is the same for any cache
        with contextlib.suppress(OSError, ValueError, TypeError):  # not there yet, or damaged
            return Accepted(**read_json(folder / name))
    found = _ask_transformers()
    with contextlib.suppress(OSError):  # a cache may be mounted read-only
        write_json(cache_folder() / name, found._asdict())
    return found


def _ask_transformers() -> Accepted:
    training_args, optimization = map(import_quietly, ("transformers.training_args", "transformers.optimization"))
    plain: dict[object, str] = {form: kind.__name__ for kind in (int, float, bool, str) for form in (kind, kind | None)}
    always_given = {"optimizer", "num_warmup_steps", "num_training_steps"}
    return Accepted(
        {field.name: plain.get(field.type) for field in dataclasses.fields(training_args.TrainingArguments)},
        [name.value for name in training_args.OptimizerNames],
        {
            name.value: sorted(inspect.signature(build).parameters.keys() - always_given)
            for name, build in optimization.TYPE_TO_SCHEDULER_FUNCTION.items()
        },
    )
