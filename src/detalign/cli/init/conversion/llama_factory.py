"""A file for `llamafactory-cli train`, in the usual form or in that of its v1."""

from detalign.cli.init.conversion import common, llama_factory_data
from detalign.cli.init.conversion.draft import Draft, names, typed
from detalign.common.errors import InputError
from detalign.config.search_space import flatten

_STAGES = {"sft": "sft", "pt": "sft", "rm": "rm", "dpo": "dpo", "kto": "dpo"}
_PREFERENCES = (
    "pref_beta", "pref_ftx", "dpo_label_smoothing", "simpo_gamma", "ld_alpha", "kto_chosen_weight",
    "kto_rejected_weight",
)  # fmt: skip
_VISION_PARTS = ("vision_tower", "multi_modal_projector")
_V1_NAMES = {
    "model": "model_name_or_path", "micro_batch_size": "per_device_train_batch_size",
    "enable_activation_checkpointing": "gradient_checkpointing", "peft_config.name": "finetuning_type",
    "peft_config.r": "lora_rank", "peft_config.lora_alpha": "lora_alpha", "peft_config.lora_dropout": "lora_dropout",
    "peft_config.target_modules": "lora_target", "peft_config.use_rslora": "use_rslora",
    "peft_config.use_dora": "use_dora", "peft_config.adapter_name_or_path": "adapter_name_or_path",
    "quant_config.quantization_bit": "quantization_bit", "quant_config.name": "quantization_method",
    "dist_config.config_file": "deepspeed",
}  # fmt: skip
_V1_DEFAULTS = {
    "finetuning_type": "full", "per_device_train_batch_size": 1, "learning_rate": 1e-4, "lr_scheduler_type": "constant",
    "bf16": True,
}  # fmt: skip


def convert(draft: Draft, method: str | None) -> None:
    if not draft.unread.keys() & {"dataset", "train_dataset", "tokenized_path"} and (not draft.unread.get("do_train")):
        raise InputError(
            "it names no data to train on. To run or merge a model, see `detalign generate` and `detalign-ckpt export`."
        )
    if "train_dataset" in draft.unread:
        _from_v1(draft, method)
    elif method and draft.unread.setdefault("stage", method) != method:
        raise InputError("it names its `stage`. Leave `--method` out.")
    stage = draft.take("stage", str, "sft")
    if stage not in _STAGES:
        raise InputError(f"detalign has no stage `{stage}`. In place of PPO it has GRPO: see docs/methods.md.")
    draft.method = _STAGES[stage]
    common.carry_model(draft)
    llama_factory_data.carry(draft, stage)
    draft.carry("cutoff_len")
    _carry_text(draft, stage)
    if draft.method == "dpo":
        _carry_preferences(draft, stage)
    draft.carry("moe_aux_loss_coef", 0, to="router_aux_loss_coef")
    _carry_trained_weights(draft)
    _carry_vision(draft)
    draft.carry("early_stopping_steps", to="early_stopping_patience")
    draft.leave_out("flash_attn", common.ATTENTION)
    draft.leave_out("cache_dir", "Downloads go to $HF_HOME.")
    if draft.take("disable_gradient_checkpointing", bool):
        draft.unread["gradient_checkpointing"] = False
    if draft.take("pure_bf16", bool):
        draft.unread["bf16"] = True
        draft.differences.append(
            "Unlike under `pure_bf16`, the trained weights have a copy in fp32, which takes memory."
        )
    if not draft.unread.keys() & {"bf16", "fp16", "deepspeed"}:
        draft.set_default("training_args.bf16", False)
    common.carry_training_args(draft, 5e-5)


def _from_v1(draft: Draft, method: str | None) -> None:
    given = {_V1_NAMES.get(key, key): value for key, value in flatten(draft.unread).items() if value is not None}
    defaults = _V1_DEFAULTS | (
        {"lora_alpha": 16, "lora_dropout": 0.05} if given.get("finetuning_type") == "lora" else {}
    )
    draft.defaults += [f"{key}: {value}" for key, value in defaults.items() if key not in given]
    stage = method or common.method_in_names(draft) or "sft"
    if not method:
        draft.to_do.append(f"A v1 file does not name its stage. If `{stage}` is wrong, convert it with `--method`.")
    if given.pop("model_class", "llm") != "llm" and not method:
        stage = "rm"
    if (sharding := given.get("dist_config.name")) in ("fsdp2", "deepspeed"):
        del given["dist_config.name"]
        given |= {"fsdp": True} if sharding == "fsdp2" else {}
    draft.unread = defaults | given | {"stage": stage}
    draft.leave_out("global_batch_size", "Set `gradient_accumulation_steps` to reach it with your number of GPUs.")


def _carry_text(draft: Draft, stage: str) -> None:
    if draft.unread.get("template") == "chatml":
        draft.carry("template", to="chat_template")
    draft.leave_out(
        "template",
        "The tokenizer's own is used, whose system prompt or empty thinking block may differ. See `detalign data`.",
    )
    if draft.take("packing", bool, stage == "pt"):
        draft.left_out["packing"] = common.PACKING + " A long text is truncated, and not split." * (stage == "pt")
    if tokens := names(draft.take("add_special_tokens", str | list[str])):
        draft.set("chat_tokens.special_tokens", tokens)
        draft.take("resize_vocab")
    if draft.take("disable_shuffling", bool):
        draft.set("shuffle", False)
    for key, value in (("train_on_prompt", "all"), ("mask_history", "last_assistant")):
        if stage == "sft" and draft.take(key, bool):
            draft.set("train_on", value)
    draft.differences.append("An example that is too long loses its prompt's start and its answer's end.")


def _carry_preferences(draft: Draft, stage: str) -> None:
    draft.set("dpo_loss", "kto" if stage == "kto" else draft.take("pref_loss", str, "sigmoid"))
    draft.carry_all(*_PREFERENCES)
    draft.carry_path("ref_model")


def _carry_trained_weights(draft: Draft) -> None:
    kind, adapters = draft.take("finetuning_type", str), names(draft.take("adapter_name_or_path", str | list[str]))
    if kind in ("freeze", "oft"):
        instead = "All weights train; `lora` or `badam` train fewer." if kind == "freeze" else "LoRA takes its place."
        draft.to_do.append(f"detalign has no `finetuning_type: {kind}`. {instead} Check the learning rate.")
    if len(adapters) > 1 or (adapters and (draft.take("create_new_adapter", bool) or kind in ("full", "freeze"))):
        draft.to_do.append(
            f"Merge {', '.join(adapters)} with `detalign-ckpt merge`, and name the result as `model_name`."
        )
        adapters = []
    if kind in ("full", "freeze"):
        _carry_badam(draft)
        return
    draft.hp["lora"] = {}
    if adapters:  # its own rank and modules apply
        draft.set("lora.adapter", draft.path(adapters[0]))
        if draft.hp.get("dpo_loss") not in (None, "orpo", "simpo") and "ref_model_name" not in draft.hp:
            draft.set_default("ref_model_name", draft.hp.get("model_name"))  # it switches the whole adapter off
    else:
        _carry_lora(draft)
    draft.carry("loraplus_lr_ratio")
    bits = draft.take("quantization_bit", int)
    if bits and (
        bits not in (4, 8) or draft.take("quantization_method", str, "bnb") not in ("bnb", "bitsandbytes", "auto")
    ):
        draft.differences.append("The base is quantized with bitsandbytes, to 4 or 8 bits, and not as your file says.")
    if bits:
        draft.set("quantization", "int8" if bits > 4 else "nf4")
        common.require_nf4(draft, "quantization_type", "double_quantization")


def _carry_vision(draft: Draft) -> None:
    encoder, projector = (not draft.take(f"freeze_{part}", bool, True) for part in _VISION_PARTS)
    if encoder or projector:
        draft.set("train_vision", "all" if encoder else "projector")
    if encoder and not projector:
        draft.differences.append("The projector trains along with the vision encoder.")
    if draft.take("freeze_language_model", bool):
        draft.to_do.append("`freeze_language_model` is left out, which changes the result: that model always trains.")
    for key in ("image_max_pixels", "image_min_pixels"):
        draft.leave_out(key, "`processor_kwargs` sets the size of an image, under the names of the model's processor.")


def _carry_lora(draft: Draft) -> None:
    draft.carry("lora_rank", 8)
    draft.carry("lora_alpha", 2 * typed("lora_rank", draft.hp["lora"]["r"], int))
    common.carry_dropout(draft, 0, is_disabled=draft.method == "dpo")
    if (targets := names(draft.take("lora_target", str | list[str], "all"))) != ["all"]:
        draft.set("lora.target_modules", targets)
    draft.carry_all("use_rslora", "use_dora")


def _carry_badam(draft: Draft) -> None:
    if not draft.take("use_badam", bool):
        return
    draft.carry("badam_switch_mode", "ascending")
    draft.carry_all("badam_switch_interval", "badam_start_block")
    if draft.take("badam_mode", str, "layer") != "layer":
        draft.left_out["badam_mode"] = "BAdam always trains one layer at a time."
