"""The user's `training_args`, checked against the installed transformers."""

import functools
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, Json, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from detalign.common.errors import suggest
from detalign.config.base import UNKNOWN, UnknownKeys, typed
from detalign.config.installed import accepted
from detalign.config.migration import advice
from detalign.config.roles import MAY_CHANGE, PUBLIC, Role

_Fraction = Annotated[float, Field(ge=0, lt=1)]
_Strategy = Literal["no", "steps", "epoch"]
_LogLevel = Literal["detail", "debug", "info", "warning", "error", "critical", "passive"]
_Map = dict[str, Any] | Json[dict[str, Any]]

_PLAIN_TYPES: dict[str | None, Any] = {"int": int, "float": float, "bool": bool, "str": str}
_NARROWER_TYPES: dict[str, Any] = {
    "learning_rate": NonNegativeFloat,
    "num_train_epochs": PositiveFloat,
    "per_device_train_batch_size": PositiveInt,
    "per_device_eval_batch_size": PositiveInt,
    "gradient_accumulation_steps": PositiveInt,
    "warmup_steps": NonNegativeFloat,
    "weight_decay": NonNegativeFloat,
    "adam_beta1": _Fraction,
    "adam_beta2": _Fraction,
    "eval_steps": PositiveFloat,
    "save_steps": PositiveFloat,
    "logging_steps": PositiveFloat,
    "eval_strategy": _Strategy,
    "save_strategy": _Strategy,
    "logging_strategy": _Strategy,
    "save_total_limit": PositiveInt,
    "fsdp": bool | str | list[str],
    "deepspeed": Any,
    "seed": NonNegativeInt,
    "data_seed": NonNegativeInt,
    "eval_delay": NonNegativeFloat,
    "torch_empty_cache_steps": PositiveInt,
    "report_to": str | list[str],
    "log_level": _LogLevel,
    "log_level_replica": _LogLevel,
    "debug": Literal["", "underflow_overflow"] | list[Literal["underflow_overflow"]],
    "lr_scheduler_kwargs": _Map,
    "gradient_checkpointing_kwargs": _Map,
    "activation_checkpointing_kwargs": _Map,
}


class Argument(NamedTuple):
    role: Role
    default: Any = None
    """What a trial that does not record it ran with."""
    differs: str = ""
    """How it differs from transformers' own, for the reference."""


_FIXED, _SHOWN = Role(0), MAY_CHANGE | PUBLIC

# These fields are not ours, so their roles stand here. Any other may change in a resume, and is never published.
ARGUMENTS = {
    "learning_rate": Argument(PUBLIC),
    "lr_scheduler_type": Argument(
        PUBLIC, differs="Default: `cosine`. Those that follow a metric use `metric_for_best_model`, else `eval_loss`."
    ),
    "lr_scheduler_kwargs": Argument(_FIXED, {}),
    "warmup_steps": Argument(PUBLIC, differs="Default: a tenth of the steps, ending before ASHA's first rung."),
    "weight_decay": Argument(PUBLIC, 0.0),
    "optim": Argument(PUBLIC, "adamw_torch_fused"),
    "optim_args": Argument(_FIXED),
    "optim_target_modules": Argument(_FIXED),
    "adam_beta1": Argument(PUBLIC, 0.9),
    "adam_beta2": Argument(PUBLIC, 0.999),
    "adam_epsilon": Argument(PUBLIC, 1e-8),
    "max_grad_norm": Argument(PUBLIC, 1.0),
    "seed": Argument(PUBLIC, 42),
    "dataloader_drop_last": Argument(_FIXED, False),
    "load_best_model_at_end": Argument(_FIXED, False, "Makes the best step the trial's model."),
    "metric_for_best_model": Argument(_FIXED, differs="Default: the searcher's metric, in its own direction."),
    "greater_is_better": Argument(_FIXED),
    # `check_resumable` has rules of its own for these six.
    "num_train_epochs": Argument(_SHOWN, differs="Default: 1. Under ASHA a trial lasts `max_time`."),
    "max_steps": Argument(_SHOWN),
    "per_device_train_batch_size": Argument(
        _SHOWN, differs="Default: 4. It counts examples, packed or not. An epoch's last step may be short."
    ),
    "gradient_accumulation_steps": Argument(_SHOWN),
    "bf16": Argument(_SHOWN, differs="The default on a GPU. Trained weights keep a copy in fp32."),
    "fp16": Argument(_SHOWN),
    "gradient_checkpointing": Argument(MAY_CHANGE, differs="The default on a GPU."),
    "save_steps": Argument(MAY_CHANGE, differs="Default: about ten saves. The latest and the best are kept."),
    "eval_steps": Argument(
        MAY_CHANGE,
        differs="By default validation aims at a sixth of the training time, and runs at least four times with "
        "`load_best_model_at_end`. The last step and each ASHA rung are always validated and saved.",
    ),
    "output_dir": Argument(MAY_CHANGE, differs="Only scratch space."),
    "resume_from_checkpoint": Argument(MAY_CHANGE, differs="Another trial to continue. Resuming does not need it."),
    "deepspeed": Argument(MAY_CHANGE, differs="Its values fill in unset arguments. A conflict is an error."),
    "parallelism_config": Argument(MAY_CHANGE, differs="Only `tp_size`, `sp_size` and `pp_size` are read."),
    "torch_compile": Argument(MAY_CHANGE, differs="Compiles each layer once, for any length."),
    "report_to": Argument(
        MAY_CHANGE, differs="`wandb` is detalign's own. `tensorboard` needs `$TENSORBOARD_LOGGING_DIR`."
    ),
}

# Refused, since ignoring them would mislead. Each has the one value that is accepted.
REFUSED: dict[str, tuple[Any, str]] = {
    "auto_find_batch_size": (False, "Set the hyperparameter `max_tokens_per_batch` to bound memory."),
    "do_train": (True, "A trial always trains. `detalign score` and `detalign generate` run a model as it is."),
    "enable_jit_checkpoint": (False, "A trial always saves when it is preempted."),
    "ignore_data_skip": (False, "A resumed trial always continues with the next examples."),
    "label_smoothing_factor": (0, "For preference labels use the hyperparameter `label_smoothing`."),
    "neftune_noise_alpha": (None, "Its noise scales with the row's length, which packing changes."),
    "push_to_hub": (False, "After training, run `detalign-ckpt export RUN --merge --upload OWNER/NAME`."),
    "save_only_model": (False, "A trial needs its optimizer to resume. `detalign-ckpt export` leaves it out."),
    "train_sampling_strategy": ("random", "Packed rows have no padding to save. `shuffle: false` keeps the order."),
    "use_liger_kernel": (False, "The vocabulary projection already runs in chunks."),
}


_NO_HUB = "A trial uploads nothing to the Hub."
_NO_LOADER = "Examples are tokenized in advance and read without a DataLoader."
_ONE_VALIDATION = "Validation always computes the same metrics, in the precision of training."

# Accepted with a warning. Each has the explanation that the warning gives.
NO_EFFECT: dict[str, str] = {
    "hub_token": "For a private or gated model, put `HF_TOKEN` under `data.secrets`.",
    **dict.fromkeys(("hub_private_repo", "hub_model_id", "hub_strategy", "hub_always_push", "hub_revision"), _NO_HUB),
    **dict.fromkeys((
        "dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent_workers", "dataloader_in_order",
        "dataloader_prefetch_factor", "dataloader_multiprocessing_context", "accelerator_config",
        "remove_unused_columns", "label_names", "length_column_name",
    ), _NO_LOADER),
    **dict.fromkeys((
        "bf16_full_eval", "fp16_full_eval", "prediction_loss_only", "eval_do_concat_batches", "eval_use_gather_object",
        "eval_accumulation_steps", "include_for_metrics", "batch_eval_metrics", "do_predict",
    ), _ONE_VALIDATION),
    **dict.fromkeys((
        "disable_tqdm", "liger_kernel_config", "local_rank", "restore_callback_states_from_checkpoint", "use_cache",
    ), ""),
    "average_tokens_across_devices": "A step's loss is always a mean over all ranks.",
    "ddp_backend": "GPUs use NCCL, and CPUs gloo.",
    "do_eval": "A trial validates whenever data is held out, which `eval_fraction: 0` turns off.",
    "include_num_input_tokens_seen": "`tokens_per_second` is always reported.",
    "logging_nan_inf_filter": "A loss that is not finite stops the trial.",
    "save_on_each_node": "The files of all nodes are always stored.",
    "skip_memory_metrics": "Peak memory is always reported.",
}  # fmt: skip

# The values that say what happens anyway, and so need no warning.
_ALWAYS_SO: dict[str, Any] = {
    "average_tokens_across_devices": True, "do_eval": True, "do_predict": False, "bf16_full_eval": False,
    "fp16_full_eval": False, "prediction_loss_only": False, "logging_nan_inf_filter": False, "use_cache": False,
    "disable_tqdm": False, "dataloader_num_workers": 0, "local_rank": -1,
}  # fmt: skip

# Each key has an effect only together with the other.
_NEEDS = {"fsdp_config": "fsdp", "greater_is_better": "metric_for_best_model"}


@functools.cache
def known_types() -> dict[str, Any]:
    return {key: _PLAIN_TYPES.get(kind, Any) for key, kind in accepted().arguments.items()} | _NARROWER_TYPES


def check_training_args(given: dict[str, Any], method: str | None = None) -> dict[str, Any]:
    """The arguments that are set, with their proper types."""
    # YAML reads a bare `no` as false.
    args = {key: "no" if key.endswith("_strategy") and value is False else value for key, value in given.items()}
    args = {key: value for key, value in args.items() if (value if key == "report_to" else value is not None)}
    if unknown := [key for key in args if key not in known_types()]:
        fixes = {key: advice(key, method) or suggest(key, known_types()) for key in unknown}
        raise UnknownKeys([((), f"{UNKNOWN}{key}`. {fix}") for key, fix in fixes.items()])
    for key, value in args.items():
        args[key] = typed(key, value, known_types()[key])
        if key in REFUSED and args[key] != REFUSED[key][0]:
            raise ValueError(f"`{key}` is not supported. {REFUSED[key][1]}")
        choices = {"optim": accepted().optimizers, "lr_scheduler_type": list(accepted().schedulers)}.get(key)
        if choices and value not in choices:
            raise ValueError(f"unknown `{key}` {value!r}. {suggest(str(value), choices)}")
    if not isinstance(args.get("resume_from_checkpoint", ""), str):
        raise ValueError("`resume_from_checkpoint` names a checkpoint. A trial resumes from its own without it.")
    if args.get("bf16") and args.get("fp16"):
        raise ValueError("`bf16` and `fp16` are both true. Keep one of them.")
    if args.get("max_steps") == 0:
        raise ValueError("`max_steps` is 0. Give a number of steps, or leave it out to train by epochs.")
    return args


def no_effect_warnings(args: dict[str, Any]) -> list[str]:
    reasons = {key: NO_EFFECT[key] for key in args if key in NO_EFFECT and args[key] != _ALWAYS_SO.get(key)}
    reasons |= {key: f"It needs `{other}`." for key, other in _NEEDS.items() if key in args and not args.get(other)}
    optim, scheduler = args.get("optim", "adamw_torch_fused"), args.get("lr_scheduler_type", "")
    unread = {
        "optim_args": optim in ("adamw_torch", "adamw_torch_fused", "adafactor") and optim,
        "optim_target_modules": not optim.startswith(("galore", "apollo")) and optim,
        "lr_scheduler_kwargs": scheduler.startswith("constant") and scheduler,
    }
    reasons |= {key: f"{reader} does not read it." for key, reader in unread.items() if reader and args.get(key)}
    return [f"`training_args.{key}` has no effect. {reason}".rstrip() for key, reason in reasons.items()]
