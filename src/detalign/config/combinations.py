"""Refuses settings that are each valid and cannot work together, and names the nearest that can."""

from typing import Any

from detalign.common.errors import InputError
from detalign.config.hyperparameters import Hyperparameters
from detalign.config.libraries import check_libraries
from detalign.config.settings import Settings


def _names_two_optimizers(args: dict[str, Any], deepspeed: dict[str, Any]) -> bool:
    if "optim" not in args or "optimizer" not in deepspeed:
        return False
    return (
        args["optim"].removesuffix("_fused").removesuffix("_torch") != str(deepspeed["optimizer"].get("type")).lower()
    )


def check_trial(hp: Hyperparameters, settings: Settings) -> None:
    split, slots, deepspeed, args = settings.parallelism, settings.slots, settings.deepspeed or {}, hp.training_args
    dtensors, fp16 = split.uses_dtensors, settings.dtype == "float16"
    refusals = [
        (
            slots % split.ranks_per_row,
            f"`parallelism_config` needs ranks in groups of {split.ranks_per_row}, and there are {slots}. "
            "Set `resources.slots_per_trial` to a multiple of that.",
        ),
        (
            split.pp > 1 and (split.sharding != "none" or split.tp * split.sp > 1),
            "`pp_size` does not combine with DeepSpeed, FSDP2, `tp_size` or `sp_size`. Remove those: the ranks beyond "
            "`pp_size` then split the examples.",
        ),
        (
            split.tp > 1 and deepspeed,
            "`tp_size` does not work with DeepSpeed. Replace `deepspeed` with `fsdp: true`, or remove it.",
        ),
        (
            split.tp > 1 and split.sharding == "none" and slots > split.tp,
            f"`tp_size` is {split.tp} of {slots} ranks. Set it to {slots}, or add `fsdp: true` for the other ranks.",
        ),
        (split.tp > 1 and split.sp > 1, "`tp_size` and `sp_size` do not combine. Use `sp_size` with ZeRO-3 or FSDP2."),
        (
            dtensors and hp.lora and hp.lora.use_dora,
            "DoRA needs whole weight matrices, which FSDP2 and `tp_size` split. Use plain LoRA, or ZeRO-3.",
        ),
        (
            split.sp > 1 and hp.packing is False,
            "`sp_size` splits the packed row. Remove `packing: false`.",
        ),
        (
            hp.attention_kernel != "auto" and hp.packing is False,
            "`attention_kernel` is for the packed layout. Padded, use `model_kwargs.attn_implementation`.",
        ),
        (
            "pipeline" in deepspeed,
            "DeepSpeed's `pipeline` block is not read. Replace `deepspeed` with `parallelism_config: {pp_size: N}`.",
        ),
        (
            deepspeed.get("tensor_parallel") or deepspeed.get("sequence_parallel_size", 1) != 1,
            "The DeepSpeed file splits tensors or sequences. Set `tp_size` or `sp_size` in "
            "`training_args.parallelism_config` instead.",
        ),
        (
            hp.quantization and (dtensors or split.sharding == "zero3"),
            "Quantized weights cannot be sharded. Use deepspeed_configs/zero2.json with `quantization`, "
            "or remove `quantization` and keep `lora`.",
        ),
        (
            hp.badam and hp.train_vision,
            "`badam` trains only the language model's layers. Remove it, or remove `train_vision`.",
        ),
        (
            hp.badam and hp.lora,
            "`badam` and `lora` are two ways to train fewer weights at a time. Keep one of them.",
        ),
        (
            hp.badam and (slots > 1 or deepspeed),
            "`badam` runs on one rank, without DeepSpeed. On several, use deepspeed_configs/zero3_offload.json.",
        ),
        (
            hp.badam and fp16,
            "`badam` cannot unscale fp16 gradients. Use `bf16`.",
        ),
        (
            hp.lora and hp.lora.plus_ratio and deepspeed.keys() & {"optimizer", "scheduler"},
            "The DeepSpeed file's `optimizer` and `scheduler` blocks know one learning rate, and `lora.plus_ratio` "
            "needs two. Remove those blocks, as in deepspeed_configs/.",
        ),
        (
            _names_two_optimizers(args, deepspeed),
            "`training_args.optim` and the DeepSpeed file's `optimizer` block name two optimizers. Keep one.",
        ),
        (
            "bit" in args.get("optim", "") and dtensors,
            "8-bit optimizers cannot update the split tensors of FSDP2 or `tp_size`. Use a ZeRO file, or AdamW.",
        ),
        (
            fp16 and (dtensors or split.pp > 1),
            "fp16's loss scaling does not work with FSDP2, `tp_size` or `pp_size`. Use `bf16`, or a ZeRO file.",
        ),
        (
            settings.scheduler_follows_metric and not hp.holds_out,
            f"`lr_scheduler_type: {settings.lr_scheduler_type}` follows a validation metric. Raise `eval_fraction`.",
        ),
        (
            settings.scheduler_follows_metric and (hp.badam or deepspeed.keys() & {"optimizer", "scheduler"}),
            f"`lr_scheduler_type: {settings.lr_scheduler_type}` does not work with `badam`, or with `optimizer` and "
            "`scheduler` blocks in the DeepSpeed file. Remove those, or use `cosine`.",
        ),
        (
            hp.streaming and settings.max_steps < 1,
            "A streamed dataset has no known length. Set `training_args.max_steps`.",
        ),
        (
            hp.streaming and "epoch" in (settings.eval_strategy, settings.save_strategy, settings.logging_strategy),
            "A streamed dataset has no epochs. Use the strategy `steps`.",
        ),
    ]
    for refused, message in refusals:
        if refused:
            raise InputError(message)
    check_libraries(settings)
