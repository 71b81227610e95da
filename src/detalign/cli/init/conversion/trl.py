"""A file for TRL's command line, or a recipe of the alignment handbook, which runs TRL's trainers."""

from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from detalign.cli.init.conversion import common, trl_data, trl_on_policy
from detalign.cli.init.conversion.draft import Draft, names, typed
from detalign.cli.init.conversion.sources import first_row
from detalign.common.errors import InputError
from detalign.common.files import read_json

_LEARNING_RATES = {"sft": 2e-5, "rm": 1e-4, "online_dpo": 5e-7, "gkd": 2e-5}
_ONLINE_DEFAULTS = {"max_new_tokens": 64, "temperature": 0.9, "top_p": None, "missing_eos_penalty": None}
_PAIRED = ("dpo", "kto", "orpo", "cpo", "online_dpo")
_WITH_A_REFERENCE = (*_PAIRED, "grpo", "rloo")
_METHODS = dict.fromkeys(_PAIRED, "dpo") | {"rloo": "grpo", "gkd": "distill"}
_SAMPLING = ("grpo", "rloo", "distill")
"""These read prompts alone, and have no limit on a whole example."""
_POLICY_LOSSES = ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "vespo", "luspo")
_OF_PPO = {"num_ppo_epochs", "total_episodes", "kl_coef", "vf_coef", "rloo_k"}
# Keys that only these trainers have. The first match decides.
_SIGNS = (
    (("online_dpo",), {"reward_model_path", "missing_eos_penalty"}),
    (("gkd",), {"lmbda", "seq_kd"}),
    (("distill", "gkd"), {"teacher_model_name_or_path"}),
    (("rloo",), {"normalize_advantages", "reward_clip_range"}),
    (("grpo",), {"scale_rewards", "importance_sampling_level"}),
    (("grpo", "rloo"), {"reward_funcs", "reward_model_name_or_path", "reward_weights", "num_generations", "epsilon"}),
    (("kto",), {"desirable_weight", "undesirable_weight"}),
    (("cpo",), {"cpo_alpha", "simpo_gamma"}),
    (_PAIRED, {"precompute_ref_log_probs", "label_smoothing", "rpo_alpha", "loss_weights"}),
    (_WITH_A_REFERENCE, {"beta", "sync_ref_model"}),
    (("rm",), {"center_rewards_coefficient"}),
    (("sft",), {"packing", "dataset_text_field", "assistant_only_loss", "completion_only_loss", "max_seq_length"}),
)
_SAME_NAMES = (
    "loss_weights", "label_smoothing", "ld_alpha", "use_weighting", "f_divergence_type", "f_alpha_divergence_coef",
    "discopop_tau", "precompute_ref_log_probs", "reference_free", "sync_ref_model", "ref_model_mixup_alpha",
    "ref_model_sync_steps", "desirable_weight", "undesirable_weight", "simpo_gamma",
)  # fmt: skip


def convert(draft: Draft, trainer: str | None) -> None:
    if draft.unread.keys() & _OF_PPO:
        raise InputError(
            "it is for PPO, or for the RLOO that TRL built on it, and neither converts. Start from grpo.yaml, which "
            "`detalign init` writes, with your reward model as `judge`."
        )
    nested = draft.take("model_init_kwargs", dict[str, Any], {})
    draft.unread |= {"model_revision" if key == "revision" else key: value for key, value in nested.items()}
    common.carry_model(draft)
    trl_data.carry(draft)
    trainer = trainer or _guess_trainer(draft)
    draft.method = _METHODS.get(trainer, trainer)
    if trainer not in _SAMPLING:
        _carry_lengths(draft, trainer)
    _carry_template(draft)
    _carry_launch(draft)
    if trainer == "sft":
        _carry_sft(draft)
    elif trainer == "rm":
        draft.carry("center_rewards_coefficient")
    elif trainer in _PAIRED:
        _carry_paired(draft, trainer)
    else:
        trl_on_policy.carry(draft, trainer)
    draft.carry("router_aux_loss_coef")
    _carry_lora(draft, trainer)
    _carry_precision(draft)
    common.carry_training_args(draft, _LEARNING_RATES.get(trainer, 1e-6))


def _guess_trainer(draft: Draft) -> str:
    keys, losses = draft.unread.keys(), names(typed("loss_type", draft.unread.get("loss_type", []), str | list[str]))
    possible = next((trainers for trainers, signs in _SIGNS if keys & signs), None)
    if losses and losses[0] in _POLICY_LOSSES:
        possible = ("grpo",)
    elif losses and not possible:
        possible = ("sft",) if "nll" in losses[0] or losses[0] == "dft" else _PAIRED
    if possible in (_PAIRED, _WITH_A_REFERENCE) and losses in (["kto"], ["simpo"]):
        possible = ("kto",) if losses == ["kto"] else ("cpo",)
    if draft.unread.get("lora_task_type") == "SEQ_CLS":
        possible = ("rm",)
    if (named := common.method_in_names(draft)) and (not possible or named in possible):
        trainer = named
    elif possible:
        trainer = possible[0]
    else:
        row = first_row(draft, draft.hp["datasets"][0]) if draft.hp["datasets"] else {}
        trainer = "dpo" if "rejected" in row else "kto" if "label" in row and "text" not in row else "sft"
    if possible != (trainer,):
        draft.to_do.append(
            f"A TRL file does not name its trainer. If `{trainer}` is wrong, convert it with `--method`."
        )
    return trainer


def _carry_lengths(draft: Draft, trainer: str) -> None:
    key = "max_seq_length" if "max_seq_length" in draft.unread else "max_length"
    if draft.unread.get(key, 0) is None:
        draft.leave_out(key, "Nothing is truncated unless you set `max_length`.")
    else:
        draft.carry(key, 512 if trainer == "online_dpo" else 1024, to="max_length")
    draft.carry("max_prompt_length")
    if trainer != "gkd":  # there it limits what is sampled
        draft.carry("max_completion_length")
    theirs = "drops it" if trainer == "rm" else "cuts its end"
    draft.differences.append(
        f"An example that is too long loses its prompt's oldest turns and its answer's end. TRL {theirs}."
    )


def _carry_template(draft: Draft) -> None:
    if template := draft.take("chat_template", str):
        draft.files[name := f"{draft.file.stem}.jinja"] = template
        draft.set("chat_template", name)
    elif str(draft.unread.get("chat_template_path")).endswith((".jinja", ".j2")):
        draft.carry_path("chat_template_path")
    elif draft.take("chat_template_path"):
        draft.to_do.append("`chat_template_path` names a model. Save its template as a file, and set `chat_template`.")
    draft.leave_out("eos_token", "The template's end of turn is trained, and saved as a stop token.")


def _carry_sft(draft: Draft) -> None:
    if draft.take("packing", bool):
        draft.left_out["packing"] = common.PACKING
    if "nll" in str(draft.unread.get("loss_type")):
        draft.take("loss_type")
    draft.leave_out("loss_type", "SFT has the plain negative log-likelihood only.")
    if (column := draft.take("dataset_text_field", str, "text")) != "text":
        for entry in [*draft.hp["datasets"], *draft.hp.get("eval_datasets", [])]:
            entry["columns"] = {"text": column}
    assistant, completion = draft.take("assistant_only_loss", bool), draft.take("completion_only_loss", bool)
    if assistant or completion is False:
        draft.set("train_on", "assistant" if assistant else "all")
        return
    # TRL trains on the completion where there is such a column, and else on the user's turns too.
    rows = [first_row(draft, entry) for entry in draft.hp["datasets"]]
    if completion or (rows and all({"prompt", "completion"} <= row.keys() for row in rows)):
        draft.set("train_on", "assistant")
        return
    draft.set_default("train_on", "all")
    if not all(rows) or any("completion" in row for row in rows):
        draft.to_do.append(
            "`train_on: all` is what TRL does with `messages` or `text`. For data with `prompt` and `completion` it "
            "trains on the completion alone: there, set `train_on: assistant`."
        )


def _carry_paired(draft: Draft, trainer: str) -> None:
    if betas := draft.take("beta", float | list[float]):
        first, *later = betas if isinstance(betas, list) else [betas]
        draft.set("dpo_beta", first)
        if later:
            draft.differences.append("`beta` changed with the epoch. Here its first value holds throughout.")
    losses = names(draft.take("loss_type", str | list[str]))
    if trainer == "cpo":
        _carry_cpo(draft, losses[0] if losses else "sigmoid")
    elif trainer in ("kto", "orpo"):
        draft.set("dpo_loss", trainer)
        if losses not in ([], [trainer]):
            draft.left_out["loss_type"] = f"For this trainer there is only `{trainer}`."
    elif losses:
        draft.set("dpo_loss", losses[0] if len(losses) == 1 else losses)
    draft.carry_all(*_SAME_NAMES)
    draft.carry("rpo_alpha", to="sft_loss_ratio")
    draft.carry_path("ref_model")
    if trainer == "online_dpo":
        draft.set_default("on_policy.answers", 2)
        for key, default in _ONLINE_DEFAULTS.items():
            draft.carry(key, default, to=f"on_policy.{key}")
        draft.carry_path("reward_model_path", to="judge")


def _carry_cpo(draft: Draft, loss: str) -> None:
    weight = draft.take("cpo_alpha", float, 1.0)
    draft.set("dpo_loss", "simpo" if loss == "simpo" else "cpo")
    if loss not in ("sigmoid", "simpo"):
        draft.left_out["loss_type"] = "With no reference there are only `cpo`, `simpo` and `orpo`."
    # Our `cpo` holds the likelihood term once, and `simpo` does not hold it.
    if (extra := weight - (loss != "simpo")) > 0:
        draft.set("sft_loss_ratio", extra)
    elif extra < 0:
        draft.left_out["cpo_alpha"] = "`cpo` has the likelihood term at weight 1."


def _carry_lora(draft: Draft, trainer: str) -> None:
    if not draft.take("use_peft", bool):
        return
    draft.hp["lora"] = {}
    draft.carry_all("lora_r", "lora_alpha", "use_rslora", "use_dora")
    common.carry_dropout(
        draft, 0.05, trainer != "sft" and draft.unread.get("disable_dropout", trainer not in _SAMPLING)
    )
    draft.take("lora_task_type")
    if not (targets := draft.take("lora_target_modules", str | list[str])):
        draft.set_default("lora.target_modules", _pefts_targets(draft))
    else:
        targets = [targets] if isinstance(targets, str) else targets
        is_pattern = len(targets) == 1 and not targets[0].replace(".", "_").isidentifier()
        draft.set("lora.target_modules", targets[0] if is_pattern else targets)
    if draft.take("load_in_8bit", bool):
        draft.set("quantization", "int8")
    if draft.take("load_in_4bit", bool):
        draft.set("quantization", "nf4")
        common.require_nf4(draft, "bnb_4bit_quant_type", "use_bnb_nested_quant")


def _pefts_targets(draft: Draft) -> list[str]:
    """With no modules named, PEFT chooses by the model's type. Nothing is downloaded to learn that."""
    from huggingface_hub import errors, try_to_load_from_cache

    model = draft.hp.get("model_name", "")
    try:
        local = draft.folder / model / "config.json"
        file = local if local.is_file() else try_to_load_from_cache(model, "config.json")
        family = read_json(Path(file)).get("model_type") if isinstance(file, str | Path) else None
    except (errors.HFValidationError, ValueError):
        family = None
    if family:
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as by_family

        if family in by_family:
            return list(by_family[family])
    draft.differences.append(
        "`lora.target_modules` has PEFT's choice for Llama, Qwen, Mistral and Gemma. Check it for other models."
    )
    return ["q_proj", "v_proj"]


def _carry_precision(draft: Draft) -> None:
    for key in ("dtype", "torch_dtype"):
        if draft.unread.get(key) in ("bfloat16", "float16"):
            draft.set("model_kwargs.dtype", draft.take(key))
        draft.leave_out(key, "Trained weights always have a copy in fp32. `bf16` and `fp16` choose the arithmetic.")
    if draft.unread.get("attn_implementation") in ("eager", "sdpa"):
        draft.carry("attn_implementation", to="model_kwargs.attn_implementation")
    draft.leave_out("attn_implementation", common.ATTENTION)


def _carry_launch(draft: Draft) -> None:
    """TRL's command hands these to Accelerate. It has configs of its own under these names."""
    draft.slots = draft.take("num_processes", PositiveInt)
    name = draft.take("accelerate_config", str, "multi_gpu")
    if name == "single_gpu":
        draft.slots = draft.slots or 1
    elif name in ("zero1", "zero2", "zero3"):
        draft.unread.setdefault("deepspeed", f"deepspeed_configs/{name}.json")
    elif name in ("fsdp1", "fsdp2"):
        draft.unread.setdefault("fsdp", True)
    elif name != "multi_gpu":
        draft.to_do.append(f"{name} is not read. If it shards the model, set `training_args.deepspeed` or `fsdp`.")
