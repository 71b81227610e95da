"""From the other trainer's file to a checked experiment file, with the notes on it."""

import contextlib
import os
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detalign.cli.init.conversion import common, llama_factory, trl
from detalign.cli.init.conversion.draft import Draft
from detalign.cli.init.write import Written, write_folder
from detalign.common.errors import InputError
from detalign.common.files import write_atomically
from detalign.common.secrets import redact, redact_text
from detalign.common.terminal import visible
from detalign.config.migration import TRL, trainer_of
from detalign.config.yaml_file import dump_yaml, read_yaml
from detalign.experiment.check import check_experiment
from detalign.experiment.file import LAUNCH, experiment_from, naming
from detalign.methods import METHODS

# Without one of these it would be another experiment, so a fault in them is the user's to fix.
_ESSENTIAL = {
    "model_name", "datasets", "eval_datasets", "eval_fraction", "dpo_loss", "dpo_beta", "lora", "quantization", "badam",
    "on_policy", "judge", "max_length", "training_args", "deepspeed", "fsdp", "max_steps", "lr_scheduler_type",
    "grpo_loss", "kl_beta", "scale_rewards", "num_iterations", "teacher", "distill_beta",
}  # fmt: skip


@dataclass(frozen=True)
class Converted:
    file: Path
    written: Written
    notes: str


def convert(file: Path, folder: Path, method: str | None = None) -> Converted:
    """Writes the experiment into `folder`, with what a cluster needs. Nothing is overwritten."""
    raw = read_yaml(file)
    redact(raw)  # so that no message can quote a credential in it
    if not (trainer := trainer_of(raw)):
        raise InputError(
            f"{file} is not a TRL or LLaMA-Factory file: those have `model_name_or_path` at the top level."
        )
    # A null is the default, except that TRL then has no limit.
    limits = ("max_length", "max_completion_length")
    draft = Draft(file, folder, {key: value for key, value in raw.items() if value is not None or key in limits})
    with naming(file):
        (trl if trainer == TRL else llama_factory).convert(draft, method)
    common.list_unread(draft)
    written = write_folder(
        folder, with_examples=False, others={name: text.encode() for name, text in draft.files.items()}
    )
    draft.to_do += [
        f"{name} was there already, and differs from what your file holds."
        for name in draft.files
        if name in written.kept
    ]
    experiment = _checked(draft)
    notes = _notes(draft, trainer)
    comment = textwrap.indent(
        visible(f"Written from {file.name}, a file for {trainer}.\n\n{notes}"), "# ", bool
    ).replace("# \n", "#\n")
    try:
        return Converted(_write(draft, f"{comment}\n\n{dump_yaml(experiment)}"), written, notes)
    except InputError:
        written.undo(folder)  # the experiment's text was not known before these were written
        raise


def _experiment(draft: Draft) -> dict[str, Any]:
    return {
        "name": draft.file.stem,
        "entrypoint": f"{LAUNCH}.{draft.method}",
        "resources": {"slots_per_trial": draft.slots or (2 if draft.hp["training_args"].get("fsdp") else 1)},
        "searcher": {"name": "single"} | _goal(draft),
        "log_policies": [{"name": "no retry", "pattern": "A restart cannot mend this", "action": "cancel_retries"}],
        "hyperparameters": draft.hp,
    }


def _goal(draft: Draft) -> dict[str, Any]:
    if draft.method != "grpo":
        return {"metric": "eval_loss"}
    holds_out = draft.hp.get("eval_datasets") or draft.hp.get("eval_fraction") != 0
    draft.differences += ["Once prompts are held out, make `searcher.metric` `eval_win_rate`."] * (not holds_out)
    return {"metric": "eval_win_rate" if holds_out else "score", "smaller_is_better": False}


def _checked(draft: Draft) -> dict[str, Any]:
    """Leaves out each lesser setting that `detalign check` refuses, with its reason."""
    while True:
        try:
            with contextlib.chdir(draft.folder):
                draft.differences += check_experiment(experiment_from(_experiment(draft), Path("-")))
            return _experiment(draft)
        except InputError as error:
            fault = re.sub(r"^-: (hyperparameters: )?", "", str(error))
        key = named[1] if (named := re.match(r"`(?:training_args\.)?(\w+)", fault)) else ""
        place = draft.hp if key in METHODS[draft.method].model_fields else draft.hp["training_args"]
        if key in _ESSENTIAL or key not in place:
            draft.to_do.append(f"`detalign check` refuses it: {fault}")
            return _experiment(draft)
        del place[key]
        draft.left_out[key] = re.sub(r" Remove it(\.|, or)", lambda end: " Or" * (end[1] != "."), fault)


def _notes(draft: Draft, trainer: str) -> str:
    by_reason: dict[str, list[str]] = {}
    for key, reason in draft.left_out.items():
        by_reason.setdefault(reason, []).append(key)
    slots = "Set `resources.slots_per_trial` to your number of GPUs: it multiplies the batch size, as it did there."
    sections = {
        "Before you run it": draft.to_do + [slots] * (not draft.slots),
        "Not carried over": [f"{', '.join(keys)}: {reason}" for reason, keys in by_reason.items()],
        "Different here": draft.differences,
        f"{trainer}'s defaults, written out since ours differ": ["; ".join(draft.defaults)] * bool(draft.defaults),
    }
    wrap = textwrap.TextWrapper(116, "- ", "  ", break_long_words=False, break_on_hyphens=False).fill
    parts = (
        "\n".join([f"{title}:", *(wrap(" ".join(line.split())) for line in dict.fromkeys(lines))])
        for title, lines in sections.items()
        if lines
    )
    return redact_text("\n\n".join(parts))


def _write(draft: Draft, text: str) -> Path:
    for ending in (".yaml", ".detalign.yaml"):
        path = draft.folder / f"{draft.file.stem}{ending}"
        if not os.path.lexists(path):
            write_atomically(path, text)
        if path.is_file() and path.read_bytes() == text.encode():
            return path
    raise InputError(f"{path} exists, and is not overwritten. Remove it, or name another folder.")
