"""Whether a checkpoint can be resumed under the present settings. A resume is exact, or it says what differs."""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from detalign.common.errors import InputError
from detalign.common.secrets import redact
from detalign.common.terminal import notice, warn
from detalign.config.base import NO_ROLE, FieldRole
from detalign.config.roles import JUDGING, MAY_CHANGE, Role
from detalign.config.settings import Settings
from detalign.config.training_args import ARGUMENTS
from detalign.experiment.extension import LENGTH
from detalign.methods import Method, method_named
from detalign.runtime.storage.checkpoint.manifest import Manifest, read_manifest

_BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
_PRECISION = ("bf16", "fp16")
_RESHARDED_BY_DEEPSPEED = ("adam", "adamw", "adamw_torch", "adamw_torch_fused")


def with_step_size_of(folder: Path, settings: Settings) -> Settings:
    """On another number of ranks a step keeps its examples, and a rank takes more or fewer micro-batches."""
    then = read_manifest(folder)
    size, a_rank = then.settings["step_size"], math.prod(then.settings["training_args"][key] for key in _BATCH)
    if size == settings.step_size or a_rank * settings.data_ranks != settings.step_size:
        return settings
    notice(f"A step keeps the {size} examples that it had when the trial began, on another number of ranks.")
    return dataclasses.replace(settings, resumed_step_size=size)


def with_length_limit_of(folder: Path, hp: Method) -> Method:
    """A trial keeps the `max_length` that it began with. Earlier releases set one by default."""
    recorded = read_manifest(folder).settings.get("max_length")
    if hp.max_length or not recorded:
        return hp
    notice(f"The trial keeps the `max_length` of {recorded:,} that it began with.")
    return hp.model_copy(update={"max_length": recorded})


def _why_other_inputs(then: Manifest, now: Manifest) -> str | None:
    if then.data_fingerprint != now.data_fingerprint:
        if then.truncated_through_template and now.settings.get("truncated"):
            return (
                "it was trained by a release that truncated long rows through the chat template. This one keeps the "
                "template whole, so those rows now have other tokens. Finish it with that release"
            )
        return "the data, the tokenizer or the chat template has changed since, or a length limit. Put back what it was"
    if then.settings.get("model_fingerprint") != now.settings["model_fingerprint"]:
        start = then.settings.get("start_fingerprint")
        if start and start == now.settings.get("start_fingerprint"):
            return "the teacher or the reference is another model now, or its files have changed. Put back what it was"
        return f"the files of {now.base_model} have changed since. Put them back, or pin `model_kwargs.revision`"
    return None


def _why_other_settings(then: Manifest, now: Manifest, mixes_examples: bool) -> str | None:
    changed = [(one.name, one.before, one.after) for one in _changes(then, now) if not one.is_judging]
    before, after = (_fixed_arguments(one, mixes_examples) for one in (then, now))
    if then.settings["step_size"] == now.settings["step_size"]:
        del before[" * ".join(_BATCH)]
    changed += [(key, value, after[key]) for key, value in before.items() if after.get(key, value) != value]
    described = "; ".join(f"`{name}` was {old} and is {new}" for name, old, new in changed)
    return f"{described}. Undo that" if changed else None


def _why_not_resharded(then: Manifest, now: Manifest) -> str | None:
    same_ranks = f"Give the trial `slots_per_trial: {then.ranks}` again"
    if then.sharding != now.sharding and {then.sharding, now.sharding} != {"none", "ddp"}:
        return f"it was saved under another split over ranks ({then.sharding}, and now {now.sharding}). Undo that"
    if then.ranks == now.ranks:
        return None
    optimizer = then.settings.get("deepspeed.optimizer") or then.settings["training_args"].get("optim", Settings.optim)
    if re.match("zero[123]", then.sharding) and optimizer.lower() not in _RESHARDED_BY_DEEPSPEED:
        return f"DeepSpeed can move only Adam's state to another number of ranks, and not {optimizer}'s. {same_ranks}"
    if "tp" in then.sharding and then.settings.get("sync_ref_model"):
        return f"under `tp_size`, the reference of `sync_ref_model` cannot move to other ranks. {same_ranks}"
    return None


def check_resumable(folder: Path, now: Manifest, mixes_examples: bool = False) -> None:
    """`now` describes this attempt. With a loss that mixes examples, the micro-batches must stay the same too."""
    then = read_manifest(folder)
    cause = _why_not_resharded(then, now) or _why_other_inputs(then, now)
    if cause := cause or _why_other_settings(then, now, mixes_examples):
        raise InputError(
            f"Cannot resume from the checkpoint of step {then.step}: {cause}, or start a new experiment with that "
            "checkpoint as `model_ckpt`."
        )
    old, new = then.settings["training_args"], now.settings["training_args"]
    if any(old.get(key) != new.get(key) for key in LENGTH):
        warn(
            f"The trial's length has changed since step {then.step}. The learning rate is now that of a trial of the "
            "new length at this step, so a rate that had decayed rises again at once."
        )
    for change in _changes(then, now):  # only those of the judging are left
        warn(f"`{change.name}` has changed since step {then.step}, so earlier scores and win rates may not compare.")
    if any(old.get(key) != new.get(key) for key in _PRECISION):
        warn(f"The precision has changed since step {then.step}, so the result will differ from an unbroken run's.")


def check_same_judging(folder: Path, now: Manifest) -> None:
    """For a trial whose best step so far was chosen by its answers. Later steps must be measured alike."""
    then = read_manifest(folder)
    # A judge inside a section ranks the answers that are trained on, and measures nothing.
    if changed := [f"`{one.name}`" for one in _changes(then, now) if one.is_judging and "." not in one.name]:
        raise InputError(
            f"Cannot resume from the checkpoint of step {then.step}: {' and '.join(changed)} changed since, so later "
            "steps would not compare with the best one so far. Undo that, or start a new experiment with that "
            "checkpoint as `training_args.resume_from_checkpoint`."
        )


class _Change(NamedTuple):
    name: str
    before: Any
    after: Any
    is_judging: bool


def _changes(then: Manifest, now: Manifest) -> Iterator[_Change]:
    """The settings that differ, other than those that may. They are compared as they would be read back."""
    roles = FieldRole(Role(0), method_named(now.method).roles())
    return _differences("", redact(then.settings), redact(now.settings), roles)


def _differences(name: str, before: Any, after: Any, field: FieldRole) -> Iterator[_Change]:
    if field.role & MAY_CHANGE:
        return
    if field.role & JUDGING:
        if any(_differences(name, before, after, FieldRole(Role(0), field.inner))):
            yield _Change(name, before, after, is_judging=True)
    elif field.inner and isinstance(before, dict) and isinstance(after, dict):
        for key in filter(after.__contains__, before):  # a setting that only one release has is no change
            yield from _differences(f"{name}.{key}".lstrip("."), before[key], after[key], field.inner.get(key, NO_ROLE))
    elif field.inner and isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        for one, other in zip(before, after, strict=True):
            yield from _differences(name, one, other, field)
    elif before != after:
        yield _Change(name, before, after, is_judging=False)


def _fixed_arguments(manifest: Manifest, mixes_examples: bool) -> dict[str, Any]:
    """The training arguments that a resume must not change."""
    args = redact(manifest.settings["training_args"])
    fixed = {key: args.get(key, one.default) for key, one in ARGUMENTS.items() if not one.role & MAY_CHANGE}
    fixed["data_seed"] = args.get("data_seed", args["seed"])
    fixed[" * ".join(_BATCH)] = math.prod(args[key] for key in _BATCH)
    is_deepspeed = manifest.sharding.startswith("zero")
    return fixed | {key: args[key] for key in _BATCH[:1] * mixes_examples + _PRECISION * is_deepspeed}
