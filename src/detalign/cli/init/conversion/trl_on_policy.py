"""What is particular to TRL's trainers that sample: GRPO, RLOO, distillation and GKD."""

from fractions import Fraction
from typing import Any

from pydantic import PositiveInt

from detalign.cli.init.conversion import trl_rewards
from detalign.cli.init.conversion.draft import Draft, typed
from detalign.cli.init.conversion.sources import first_row
from detalign.common.errors import InputError

_BATCH_SIZE = 8
_SAMPLING = "Sampling has only `temperature` and `top_p`."
# Each has the value at which it does nothing, and what to know if it has another.
_LACKING: dict[str, tuple[Any, str]] = {
    "top_k": (0, _SAMPLING),
    "min_p": (0, _SAMPLING),
    "repetition_penalty": (1, _SAMPLING),
    "generation_kwargs": ({}, _SAMPLING),
    "vllm_structured_outputs_regex": ("", "Reward the format instead."),
    "chat_template_kwargs": ({}, "Give the rows a `chat_template_kwargs` column."),
    "system_prompt": ("", "Give the rows a `system` column."),
    "cast_lm_head_to_fp32": (False, "The head computes in the model's precision."),
    "sync_ref_model": (False, "The reference stays the starting model."),
    "multi_objective_aggregation": ("sum_then_normalize", "Rewards are summed, and then normalized."),
    "reward_clip_range": (None, "Clip the reward in your function."),
    "delta": (None, "A loss of your own, in `grpo_loss`, can clip on both sides."),
    "top_entropy_quantile": (1, "All sampled tokens are trained."),
    "entropy_coef": (0, "There is no entropy bonus."),
    "use_adaptive_entropy": (False, "There is no entropy bonus."),
    "off_policy_mask_threshold": (None, "No answer is masked for being far from the policy."),
    "use_bias_correction_kl": (True, "The KL term always has that correction."),
    "vllm_importance_sampling_clip_min": (None, "The weights have only an upper limit."),
    "teacher_model_revision": ("main", "Download that revision, and name its folder in `teacher`."),
    "teacher_model_init_kwargs": ({}, "`teacher_quantization` holds the teacher in 4 or 8 bits."),
    "num_generations": (1, "`on_policy.answers` sets it, and the batch size then counts prompts."),
    "seq_kd": (False, "Write the teacher's answers with `detalign generate --data`, and train on those."),
    "use_privileged_context": (False, "The teacher reads the same prompt as the student."),
}
# By the start of a key.
_REASONS = {
    ("sapo_", "vespo_", "entropy_", "ref_model_", "uld_", "xtoken_"): "It tunes something that detalign does not have.",
    ("vllm_", "use_vllm"): "Our own sampler runs on the training GPUs. A server has its options where you start it.",
    ("use_transformers_", "transformers_continuous", "cache_implementation"): "Our own sampler makes the batches.",
    ("ds3_gather_for_generation", "pad_to_multiple_of"): "It changes only speed and memory.",
    ("log_completions", "log_unique", "log_multimodal", "num_completions_to_print", "wandb_log_unique"): (
        "The report and W&B always show some roll-outs."
    ),
    ("num_generations_eval",): "`generation.answers` sets the answers to a held-out prompt.",
    ("max_tool_calling_iterations",): "Name your tools in `on_policy.tools`, and set `max_turns` there to one more.",
}


def carry(draft: Draft, trainer: str) -> None:
    if draft.unread.get("max_completion_length", 0) is None:
        draft.take("max_completion_length")
        draft.to_do.append("Answers need a limit here, which is 512 tokens by default. Set `on_policy.max_new_tokens`.")
    if trainer == "gkd":
        _carry_gkd(draft)
    else:
        draft.hp["on_policy"] = {}
        draft.carry_all("max_prompt_length", "max_completion_length", "temperature", "top_p")
        draft.carry("shuffle_dataset", to="shuffle")
        _carry_prompts(draft)
    if draft.method == "grpo":
        _carry_grpo(draft, trainer)
    else:
        _carry_teacher(draft, trainer)
    if "on_policy" in draft.hp:
        _carry_server(draft, trainer)
    _name_what_is_lacking(draft)


def _carry_prompts(draft: Draft) -> None:
    if column := draft.take("dataset_prompt_column", str):  # open-r1's, whose script makes a chat of it
        for entry in [*draft.hp["datasets"], *draft.hp.get("eval_datasets", [])]:
            entry["columns"] = {"prompt": column}
    elif not all(isinstance(first_row(draft, entry).get("prompt"), list) for entry in draft.hp["datasets"]):
        draft.differences.append("A prompt that is a plain string goes through the chat template. In TRL it does not.")


def _carry_grpo(draft: Draft, trainer: str) -> None:
    is_rloo = trainer == "rloo"
    draft.carry("num_generations", 2 if is_rloo else None)
    _count_prompts(draft, typed("num_generations", draft.hp["on_policy"].get("answers", 8), PositiveInt))
    trl_rewards.carry(draft)
    draft.carry("beta", 0.05 if is_rloo else None)
    if is_rloo:
        draft.set("grpo_loss", "rloo")
        if draft.take("normalize_advantages", bool):
            draft.set("scale_rewards", "batch")
    else:
        draft.set("grpo_loss", _loss(draft))
        draft.carry("scale_rewards")
    draft.carry_all("epsilon", "epsilon_high", "num_iterations", "mask_truncated_completions")


def _loss(draft: Draft) -> str:
    loss = draft.take("loss_type", str, "dapo")
    if draft.take("importance_sampling_level", str, "token") != "token":
        if loss == "grpo":
            return "gspo"
        draft.to_do.append(
            f"`importance_sampling_level` is left out. Only `gspo` has one ratio for a whole answer, and it averages "
            f"as `grpo` does, not as `{loss}`. The ratios differ once `num_iterations` is above 1."
        )
    if loss == "bnpo":
        draft.differences.append("`bnpo` averages over a micro-batch's tokens. It is now `dapo`, which takes a step's.")
    elif loss not in ("dapo", "grpo", "dr_grpo", "cispo"):
        draft.to_do.append(
            f"There is no `loss_type: {loss}`, so `dapo` takes its place. `grpo_loss` can name your own."
        )
    else:
        return loss
    return "dapo"


def _count_prompts(draft: Draft, answers: int) -> None:
    """TRL's batch size counts answers. A step keeps its number of prompts, and a micro-batch its size if it can."""
    size = draft.take("per_device_train_batch_size", PositiveInt, _BATCH_SIZE)
    steps = draft.take("gradient_accumulation_steps", PositiveInt, 1)
    exact = Fraction(size * steps, answers)
    prompts = max(1, round(exact))
    together = max(count for count in range(1, max(1, min(size // answers, prompts)) + 1) if prompts % count == 0)
    draft.unread |= {"per_device_train_batch_size": together, "gradient_accumulation_steps": prompts // together}
    said = f"The batch size counts prompts, and in TRL answers. There a device had {size * steps} answers in a step"
    if prompts == exact:
        draft.differences.append(f"{said}, which are {prompts} prompt(s) of {answers} here.")
    else:
        draft.to_do.append(f"{said}, which is no whole number of groups. Here it has {prompts * answers}.")
    if size < answers:
        draft.differences.append(
            f"A micro-batch holds all {answers} answers to a prompt, and not {size}. `max_tokens_per_batch` splits it."
        )
    if draft.take("steps_per_generation", PositiveInt, steps) != steps:
        _lacks(draft, "steps_per_generation", "Each step samples its own answers.")
    if (total := draft.take("generation_batch_size", PositiveInt)) and total != size * steps * (draft.slots or 0):
        _lacks(
            draft, "generation_batch_size", "Each step samples its own answers. That is the same if it is one step's."
        )


def _carry_teacher(draft: Draft, trainer: str) -> None:
    if isinstance(draft.unread.get("teacher_model_name_or_path"), dict):
        raise InputError("it names several teachers, and detalign learns from one. Keep one of them.")
    if draft.take("use_uld_loss", bool) or draft.take("xtoken_loss_type", str, "none") != "none":
        raise InputError(
            "it distils between two vocabularies, which detalign cannot do. Write the teacher's answers with "
            "`detalign generate --data`, and run SFT on them."
        )
    if not draft.carry_path("teacher_model_name_or_path"):
        draft.to_do.append("The file names no teacher. Set `teacher`.")
    draft.carry("beta", 0.5 if trainer == "gkd" else None)


def _carry_gkd(draft: Draft) -> None:
    """Its `lmbda` is the share of the steps that train on the student's own answers."""
    share = draft.take("lmbda", float, 0.5)
    if 0 < share < 1:
        chosen = "the student's" if share >= 0.5 else "the data's"
        draft.to_do.append(
            f"`lmbda: {share:g}` mixes the student's answers with the data's. A trial takes one kind, and this one "
            f"takes {chosen}. `on_policy` chooses."
        )
    if share < 0.5:
        draft.set_default("train_on", "last_assistant")
        return
    draft.carry("max_completion_length" if "max_completion_length" in draft.unread else "max_new_tokens", 128)
    draft.carry("temperature", 0.9)
    draft.carry("top_p")
    draft.set_default("distill_temperature", 1.0)


def _carry_server(draft: Draft, trainer: str) -> None:
    if not draft.unread.get("use_vllm") or draft.unread.get("vllm_mode") != "server":
        return
    for key in ("use_vllm", "vllm_mode"):
        draft.take(key)
    host, port = draft.take("vllm_server_host", str, "0.0.0.0"), draft.take("vllm_server_port", int, 8000)
    url = draft.take("vllm_server_base_url", str) or f"http://{'localhost' if host == '0.0.0.0' else host}:{port}"
    if "@" in url or "?" in url:
        draft.to_do.append("The server's address may hold a credential. Set `on_policy.server` to it without that.")
    else:
        draft.set("on_policy.server", url)
    draft.to_do.append("Start the server as docs/vllm.md shows. `trl vllm-serve` takes weights in another way.")
    if trainer == "rloo" or (trainer == "grpo" and not draft.take("vllm_importance_sampling_correction", bool, True)):
        draft.set_default("sampling_correction", "none")
    elif trainer == "grpo":
        draft.carry("vllm_importance_sampling_mode", "sequence_mask")
        draft.carry("vllm_importance_sampling_clip_max")
        draft.carry("vllm_importance_sampling_cap", to="sampling_correction_max")


def _name_what_is_lacking(draft: Draft) -> None:
    for key, (neutral, instead) in _LACKING.items():
        if draft.take(key, default=neutral) != neutral:
            _lacks(draft, key, instead)
    for key in list(draft.unread):
        if reason := next((reason for starts, reason in _REASONS.items() if str(key).startswith(starts)), None):
            draft.leave_out(key, reason)


def _lacks(draft: Draft, key: str, instead: str) -> None:
    draft.to_do.append(f"`{key}` is left out, which changes the result. {instead}")
