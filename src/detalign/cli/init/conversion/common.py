"""What both trainers take from transformers, and the keys that are left when all else is read."""

import json
import re
from pathlib import Path
from typing import Any

from detalign.cli.init.conversion.draft import Draft
from detalign.common.errors import InputError
from detalign.config.migration import advice
from detalign.config.spellings import SPELLINGS, translate
from detalign.config.training_args import NO_EFFECT, REFUSED, check_training_args, known_types
from detalign.methods import METHODS

ATTENTION = "The packed layout brings its own attention kernel."
PACKING = (
    "Your batch size counted rows filled with several examples, and here it counts examples. To keep as many tokens "
    "in a step, raise `gradient_accumulation_steps`. No padding is computed either way."
)
_REASONS = {
    "output_dir": "Name the run's folder with `detalign run --output`.",
    "overwrite_output_dir": "A run is never overwritten: the same command resumes it.",
    "logging_dir": "Metrics go to the run's folder.",
    "group_by_length": "No padding is computed.",
    "neat_packing": "Examples never attend to each other.",
    "plot_loss": "The report has the curves.",
    "dataset_mixture.seed": "`training_args.data_seed` sets the order of the examples.",
    "env": "Set these in your shell, or for a cluster under `environment.environment_variables` or `data.secrets`.",
    **dict.fromkeys(("hf_hub_token", "token"), NO_EFFECT["hub_token"]),
    **dict.fromkeys(("enable_liger_kernel", "use_liger"), REFUSED["use_liger_kernel"][1]),
    **dict.fromkeys(
        ("additional_target", "lora_modules_to_save"),
        "Only new tokens' embeddings and a reward head are trained whole.",
    ),
    **dict.fromkeys(
        ("use_galore", "use_apollo"), "`training_args.optim` and `optim_target_modules` choose that optimizer."
    ),
    **dict.fromkeys(
        ("default_system", "enable_thinking"), "Give the rows a `system` or `chat_template_kwargs` column."
    ),
}
_METHOD_WORDS = {
    "online_dpo": "online_dpo", "orpo": "orpo", "cpo": "cpo", "simpo": "cpo", "kto": "kto", "dpo": "dpo",
    "reward": "rm", "rm": "rm", "sft": "sft", "grpo": "grpo", "rloo": "rloo", "gkd": "gkd",
}  # fmt: skip


def method_in_names(draft: Draft) -> str | None:
    """By the name of the file, of its output or of its folder."""
    for name in (
        draft.file.stem,
        Path(str(draft.unread.get("output_dir", ""))).name,
        draft.file.absolute().parent.name,
    ):
        words = "_{}_".format(re.sub(r"[\W_]+", "_", name.lower()))
        # The last, since a name such as llama-sft-dpo lists the stages in order.
        if found := [word for word in _METHOD_WORDS if f"_{word}_" in words]:
            return _METHOD_WORDS[max(found, key=lambda word: words.rindex(f"_{word}_") + len(word))]
    return None


def carry_model(draft: Draft) -> None:
    if not draft.carry_path("model_name_or_path"):
        draft.to_do.append("The file names no model. Set `model_name`.")
    draft.carry_all("model_revision", "trust_remote_code")


def carry_training_args(draft: Draft, learning_rate: float) -> None:
    """`learning_rate` is their default."""
    if draft.unread.get("do_train") is False and (draft.unread.get("do_predict") or draft.unread.get("do_eval")):
        raise InputError("it evaluates a model, and trains nothing. `detalign eval` and `detalign generate` do that.")
    if draft.unread.get("train_sampling_strategy") == "sequential":
        draft.set("shuffle", not draft.take("train_sampling_strategy"))
    for key in ("deepspeed", "fsdp_config"):
        if isinstance(file := draft.unread.get(key), str):
            draft.unread[key] = draft.path(file) if draft.find(file) else _shipped(draft, file)
    if isinstance(inline := draft.unread.get("deepspeed"), dict):  # Determined would read its `type` as a search space
        draft.unread["deepspeed"] = f"{draft.file.stem}.deepspeed.json"
        draft.files[draft.unread["deepspeed"]] = json.dumps(inline, indent=2) + "\n"
    args = draft.hp.setdefault("training_args", {})
    if draft.unread.get("warmup_steps"):
        draft.leave_out("warmup_ratio", "`warmup_steps` overrides it.")
    for key, value in list(draft.unread.items()):
        if key in _REASONS or not (key in known_types() or f"training_args.{key}" in SPELLINGS):
            continue
        try:
            checked = check_training_args(translate({"training_args": {key: value}})["training_args"])
        except ValueError as error:
            draft.leave_out(key, REFUSED[key][1] if key in REFUSED else str(error))
            continue
        if key in NO_EFFECT:
            draft.leave_out(key, NO_EFFECT[key] or "It has no effect here.")
        else:
            draft.take(key)
            args |= {name: _plain(value) for name, value in checked.items() if value or name not in args}
    defaults = {"learning_rate": learning_rate, "lr_scheduler_type": "linear", "warmup_steps": 0}
    defaults |= {"per_device_train_batch_size": 8} | ({} if args.get("max_steps", 0) > 0 else {"num_train_epochs": 3})
    for key in [key for key in defaults if key not in args]:
        draft.set_default(f"training_args.{key}", defaults[key])
    if "save_total_limit" not in args:
        draft.differences.append("Only the latest and the best checkpoint are kept. Raise `save_total_limit` for more.")


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _shipped(draft: Draft, file: str) -> str:
    if not (stage := re.search(r"(?:z|zero_?|stage_?)([123])", Path(file).name.lower())):
        return file
    ours = f"deepspeed_configs/zero{stage[1]}{'_offload' * ('offload' in file and stage[1] != '1')}.json"
    if ours != file:
        draft.differences.append(f"{file} is not on this machine, so {ours} takes its place.")
    return ours


def carry_dropout(draft: Draft, default: float, is_disabled: bool) -> None:
    if is_disabled:
        draft.leave_out(
            "lora_dropout", "That trainer switches it off for this method. Here `lora.dropout` would apply."
        )
    else:
        draft.carry("lora_dropout", default or None)


def require_nf4(draft: Draft, type_key: str, nested_key: str) -> None:
    for key, ours in ((type_key, "nf4"), (nested_key, True)):
        if draft.take(key, default=ours) != ours:
            draft.left_out[key] = "4 bits are always nf4, with double quantization."


def list_unread(draft: Draft) -> None:
    for key in list(draft.unread):
        said = advice(key, draft.method) or ""
        if said.startswith("Remove it: "):
            reason = said.removeprefix("Remove it: ")
            reason = reason[0].upper() + reason[1:]
        elif said or any(key in method.model_fields for method in METHODS.values()):
            reason = "It has no effect with the file's other settings."
        else:
            reason = "detalign has no such setting."
        draft.leave_out(key, _REASONS.get(key, reason))
