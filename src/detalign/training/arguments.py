"""From the user's `training_args` to this rank's placement and the Trainer's arguments."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from detalign.config.combinations import check_trial
from detalign.config.deepspeed import engine_settings, merged_training_args
from detalign.config.hyperparameters import Hyperparameters
from detalign.config.parallelism import fsdp_settings, parallelism
from detalign.distributed import ranks
from detalign.distributed.placement import Placement, join_ranks, local_device
from detalign.distributed.sequence_parallel import SequenceGroup
from detalign.errors import InputError
from detalign.terminal import warn

# The schedule, the planner, the placement and the runtime act on these in the Trainer's stead.
_HANDLED_ELSEWHERE = {
    "eval_strategy", "eval_steps", "eval_delay", "save_strategy", "save_steps", "save_total_limit", "logging_strategy",
    "logging_steps", "logging_first_step", "load_best_model_at_end", "num_train_epochs", "fsdp", "fsdp_config",
    "parallelism_config", "gradient_checkpointing", "hub_token", "torch_compile", "torch_compile_backend",
    "torch_compile_mode", "bf16_full_eval", "fp16_full_eval", "include_num_input_tokens_seen",
}  # fmt: skip


def resolve(hp: Hyperparameters) -> tuple[dict[str, Any], Placement]:
    """Joins the other ranks, and returns `training_args` with the defaults filled in."""
    device = local_device(hp.training_args.get("use_cpu", False))
    deepspeed = engine_settings(hp, on_cpu=device.type == "cpu")
    split = parallelism(hp)
    join_ranks(device, deepspeed is not None or split.sp > 1, hp.training_args.get("ddp_timeout", 1800))
    check_trial(hp, ranks.count())
    args = merged_training_args(hp, ranks.count() // split.ranks_per_row)

    compute = _compute_dtype(hp, args, device)
    if compute == torch.float16 and deepspeed and device.type == "cpu":
        warn("DeepSpeed has no fp16 on the CPU, so this run computes in fp32.")
        compute = torch.float32
    # Where nothing else holds a master copy in fp32, the trained weights are that copy.
    weights = compute if hp.lora or hp.badam or deepspeed else torch.float32
    checkpointing = args.get("gradient_checkpointing", (fsdp_settings(hp) or {}).get("activation_checkpointing"))
    defaults = {
        "learning_rate": hp.learning_rate,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.1,
        "per_device_eval_batch_size": args["per_device_train_batch_size"],
        "activation_checkpointing": device.type == "cuda" if checkpointing is None else checkpointing,
        "seed": 42,
    }
    precision = {"bf16": compute == torch.bfloat16, "fp16": compute == torch.float16}
    group = SequenceGroup(split.sp) if split.sp > 1 else None
    return defaults | args | precision, Placement(device, compute, weights, split, deepspeed, group)


def _compute_dtype(hp: Hyperparameters, args: dict[str, Any], device: torch.device) -> torch.dtype:
    if args.get("fp16") or args.get("bf16"):
        return torch.float16 if args.get("fp16") else torch.bfloat16
    if hp.model_kwargs.dtype not in (None, "auto"):
        return getattr(torch, hp.model_kwargs.dtype or "")
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native and args.get("bf16") is not False else torch.float32


def trainer_arguments(args: dict[str, Any], placement: Placement, steps: int, scratch: Path) -> TrainingArguments:
    """Under ZeRO-3, models are sharded as they load only while the result of this is alive."""
    reporters = args.get("report_to") or []
    reporters = [reporters] if isinstance(reporters, str) else reporters
    fixed = {
        "output_dir": str(scratch),
        "max_steps": steps,
        "gradient_accumulation_steps": 1,  # one item of the loader is a whole step
        "eval_strategy": "no",
        "save_strategy": "no",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,
        "disable_tqdm": True,
        "use_cpu": placement.device.type == "cpu",
        "dataloader_pin_memory": False,
        "deepspeed": placement.deepspeed,
        "save_only_model": placement.split.uses_dtensors,  # checkpoints.py saves their optimizer
        "report_to": [name for name in reporters if name not in ("wandb", "tensorboard", "all", "none")],
    }
    defaults = {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    if not placement.deepspeed:
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)  # an earlier trial in this process leaves it set
    try:
        arguments = TrainingArguments(
            **defaults | {k: v for k, v in args.items() if k not in _HANDLED_ELSEWHERE} | fixed
        )
    except (ValueError, TypeError) as error:
        raise InputError(f"`training_args`: {error}") from None
    arguments._n_gpu = min(arguments.n_gpu, 1)  # else a lone rank that sees several GPUs is wrapped in DataParallel
    return arguments
