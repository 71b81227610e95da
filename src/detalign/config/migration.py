"""What to write instead of a setting from TRL, LLaMA-Factory or Determined's llm-finetuning examples."""

from typing import Any

_IN_EVERY_METHOD = {
    "model_name_or_path": "model_name",
    "model_init_kwargs": "model_kwargs",
    "model_revision": "model_kwargs.revision",
    "trust_remote_code": "model_kwargs.trust_remote_code",
    "chat_template_path": "chat_template",
    "dataset_name": "datasets",
    "eval_dataset": "eval_datasets",
    "val_size": "eval_fraction",
    "cutoff_len": "max_length",
    "train_dataset": "datasets",
    "lora_r": "lora.r",
    "lora_rank": "lora.r",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "lora_target": "lora.target_modules",
    "lora_target_modules": "lora.target_modules",
    "use_rslora": "lora.use_rslora",
    "use_dora": "lora.use_dora",
    "loraplus_lr_ratio": "lora.plus_ratio",
    "adapter_name_or_path": "lora.adapter",
    "badam_switch_interval": "badam.switch_block_every",
    "badam_switch_mode": "badam.switch_mode",
    "badam_start_block": "badam.start_block",
    "max_completion_length": "max_target_length",
}
_SAMPLING = {
    "num_generations": "on_policy.answers",
    "max_new_tokens": "on_policy.max_new_tokens",
    "temperature": "on_policy.temperature",
    "top_p": "on_policy.top_p",
    "tools": "on_policy.tools",
    "environment_factory": "on_policy.environment",
}
_REWARDS = dict.fromkeys(("reward_funcs", "reward_model_name_or_path"), "judge")
_DPO = {
    "beta": "dpo_beta",
    "pref_beta": "dpo_beta",
    "loss_type": "dpo_loss",
    "pref_loss": "dpo_loss",
    "pref_ftx": "sft_loss_ratio",
    "dpo_label_smoothing": "label_smoothing",
    "ref_model": "ref_model_name",
    "kto_chosen_weight": "desirable_weight",
    "kto_rejected_weight": "undesirable_weight",
}
_GRPO = {
    "max_completion_length": "on_policy.max_new_tokens",
    "beta": "kl_beta",
    "loss_type": "grpo_loss",
    "vllm_importance_sampling_mode": "sampling_correction",
    "vllm_importance_sampling_clip_max": "sampling_correction_max",
}
_DISTILL = {
    "max_completion_length": "on_policy.max_new_tokens",
    "beta": "distill_beta",
    "teacher_model": "teacher",
    "teacher_model_name_or_path": "teacher",
}
_BY_METHOD = {
    "dpo": _SAMPLING | _REWARDS | _DPO,
    "grpo": _SAMPLING | _REWARDS | _GRPO,
    "distill": _SAMPLING | _DISTILL,
}

_REPLACED = {
    "dataset_subset": (
        "The example's script chose these rows by their length. Write `datasets: [{path: Clinton/Text-to-sql-v1, "
        "number_of_samples: 10000}]` instead, and bound the length with `max_length`."
    ),
    "stage": "The method is the end of `entrypoint`: detalign.entrypoints.sft, .rm, .dpo, .grpo or .distill.",
    "finetuning_type": "Write `lora: {}` for LoRA, and nothing for full weights.",
    "use_peft": "Write `lora: {}`.",
    "use_badam": "Write `badam: {}`.",
    "quantization_bit": "Write `quantization: nf4` for 4 bits, or `int8`.",
    "load_in_4bit": "Write `quantization: nf4`.",
    "load_in_8bit": "Write `quantization: int8`.",
    "template": "The tokenizer's own template is used. `chat_template` names another: a Jinja file, or `chatml`.",
    "dataset_dir": "Name the files themselves in `datasets`.",
    "dataset_text_field": "Write `columns: {text: NAME}` in the entry of `datasets`.",
    "max_samples": "Write `number_of_samples` in each entry of `datasets`.",
    "interleave_probs": "Write `weight` in each entry of `datasets`.",
    "streaming": "Write `streaming: true` in the entry of `datasets`.",
    "train_on_prompt": "Write `train_on: all`.",
    "mask_history": "Write `train_on: last_assistant`.",
    "assistant_only_loss": "Write `train_on: assistant`, which is the default, or `all`.",
    "completion_only_loss": "Write `train_on: last_assistant`, or `all`.",
    "shuffle_dataset": "Remove it: examples are shuffled unless you write `shuffle: false`.",
    "padding_free": "Remove it: `packing: auto`, the default, computes no padding.",
    "disable_dropout": "Remove it: the model's own dropout is on only in SFT and distillation.",
    "reward_weights": "Write them in the list of judges: `judge: [{function: rewards.py:name, weight: 2}, ...]`.",
    "importance_sampling_level": "For `sequence`, write `grpo_loss: gspo`. The other losses but `rloo` go by token.",
    "normalize_advantages": "Write `scale_rewards: batch`.",
    "vllm_importance_sampling_correction": "It is on. To switch it off, write `sampling_correction: none`.",
    **dict.fromkeys(
        ("use_vllm", "vllm_mode", "vllm_server_base_url", "vllm_server_host", "vllm_server_port"),
        "Our own sampler needs no vLLM. To sample on a vLLM server, write `on_policy: {server: URL}`.",
    ),
    **dict.fromkeys(
        ("generation_batch_size", "steps_per_generation"),
        "Remove it: each step samples its own answers, and `per_device_train_batch_size` counts its prompts.",
    ),
    "max_tool_calling_iterations": "Write `on_policy.max_turns`, which is one more.",
    "log_completions": "Remove it: the report and W&B always show some roll-outs.",
    "lmbda": "Write `on_policy: {}` for the student's own answers, or leave that out for the data's.",
    "truncation_mode": "Remove it: a prompt is truncated at its start, and an answer at its end.",
    "overwrite_cache": "Remove it: the cache goes by content, so it is never stale.",
    "dataset_num_proc": "Remove it: tokenizing is parallel already.",
    "preprocessing_num_workers": "Remove it: tokenizing is parallel already.",
}


def renamed(method: str) -> dict[str, str]:
    """Our name for each of theirs. One of theirs, such as `beta`, can mean another thing in each method."""
    return _IN_EVERY_METHOD | _BY_METHOD.get(method, {})


def advice(key: str, method: str | None = None) -> str | None:
    """For an unknown key among the hyperparameters or the training arguments."""
    if method and (ours := renamed(method).get(key)):
        return f"Here it is `hyperparameters.{ours}`."
    methods: dict[str, list[str]] = {}
    for name in _BY_METHOD:
        if ours := renamed(name).get(key):
            methods.setdefault(ours, []).append(name)
    if len(methods) == 1 and key in _IN_EVERY_METHOD:
        return f"Here it is `hyperparameters.{_IN_EVERY_METHOD[key]}`."
    meanings = ", and ".join(f"`hyperparameters.{ours}` for {' or '.join(names)}" for ours, names in methods.items())
    return f"Here it is {meanings}." if meanings else _REPLACED.get(key)


TRL, LLAMA_FACTORY = "TRL", "LLaMA-Factory"
_ONLY_LLAMA_FACTORY = {
    "stage", "finetuning_type", "template", "cutoff_len", "dataset", "dataset_dir", "lora_rank", "lora_target",
    "train_dataset", "pref_beta", "pref_loss",
}  # fmt: skip


def trainer_of(raw: dict[str, Any]) -> str | None:
    """The trainer whose flat file this is. None for an experiment, and for what is neither."""
    if raw.keys() & {"entrypoint", "hyperparameters", "searcher"}:
        return None
    if raw.keys() & _ONLY_LLAMA_FACTORY and raw.keys() & {"model_name_or_path", "stage", "train_dataset"}:
        return LLAMA_FACTORY
    return TRL if raw.keys() & {"model_name_or_path", "dataset_name", "dataset_mixture", "use_peft"} else None
