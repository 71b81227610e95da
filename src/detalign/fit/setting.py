"""All in an experiment that bears on memory, with the defaults that a trial would fill in."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detalign.config.deepspeed import merged_training_args
from detalign.config.hyperparameters import DpoHyperparameters, Hyperparameters
from detalign.config.parallelism import Sharding, deepspeed_settings, fsdp_settings, parallelism
from detalign.config.sections import BAdam, Lora
from detalign.models.scoring import CHUNK

_BATCHES_DRAWN = 2000


@dataclass(frozen=True)
class Load:
    """Token counts, before any `max_tokens_per_batch`."""

    batch: int
    """Of the largest micro-batch that a run is likely to meet."""
    example: int
    """Of the longest example, below which no budget can go."""
    scoring: int
    """Of the largest batch without gradients."""
    answer_share: float


@dataclass(frozen=True)
class Setting:
    gpu: bool
    half: bool
    """Whether it computes in 16 bits."""
    slots: int
    load: Load
    accumulation: int = 1
    max_tokens: int | None = None
    regroups: bool = True
    """False for a loss that mixes examples, whose micro-batches no budget changes."""
    checkpointing: bool = False
    sharding: Sharding = "none"
    offload_optimizer: bool = False
    offload_weights: bool = False
    tp: int = 1
    sp: int = 1
    lora: Lora | None = None
    trains_embeddings: bool = False
    """Beside an adapter."""
    quantization: str | None = None
    badam: BAdam | None = None
    optimizer: str = "adamw_torch_fused"
    live_reference: bool = False
    own_reference: bool = False
    """Whether a live reference differs from the policy with its adapter switched off."""

    @property
    def tokens(self) -> int:
        """In the largest micro-batch."""
        if not (self.max_tokens and self.regroups):
            return self.load.batch
        return max(min(self.max_tokens, self.load.batch * self.accumulation), self.load.example)

    @property
    def accumulates(self) -> bool:
        return self.load.batch * self.accumulation > self.tokens

    @property
    def deepspeed(self) -> bool:
        return self.sharding.startswith("zero")


def setting_of(
    hp: Hyperparameters,
    slots: int,
    gpu: bool,
    max_length: int,
    lengths: NDArray[np.int64] | None,
    from_adapter: bool = False,
    trains_embeddings: bool = False,
) -> Setting:
    """`lengths` are `Examples.lengths`. Without them every example counts as long as it can be."""
    split = parallelism(hp)
    args = merged_training_args(hp, max(1, slots // split.ranks_per_row))
    deepspeed, fsdp = deepspeed_settings(hp) or {}, fsdp_settings(hp) or {}
    zero = deepspeed.get("zero_optimization", {})
    checkpointing = args.get("gradient_checkpointing", fsdp.get("activation_checkpointing"))
    dpo = hp if isinstance(hp, DpoHyperparameters) else None
    if args.get("bf16") or args.get("fp16"):
        half = True
    elif hp.model_kwargs.dtype not in (None, "auto"):
        half = hp.model_kwargs.dtype != "float32"
    else:
        half = gpu and args.get("bf16") is not False

    def offloads(key: str) -> bool:
        return fsdp.get("cpu_offload") or (zero.get(key) or {}).get("device", "none") != "none"

    size = args["per_device_train_batch_size"]
    scoring_budget = args.get("per_device_eval_batch_size", size) * max_length
    return Setting(
        gpu=gpu,
        half=half,
        slots=slots,
        load=_load(hp, max_length, lengths, size, scoring_budget),
        accumulation=args["gradient_accumulation_steps"],
        max_tokens=hp.max_tokens_per_batch,
        regroups=not (dpo and any(loss.mixes_examples for loss, _ in dpo.losses)),
        checkpointing=gpu if checkpointing is None else checkpointing,
        sharding=split.sharding,
        offload_optimizer=offloads("offload_optimizer"),
        offload_weights=offloads("offload_param"),
        tp=split.tp,
        sp=split.sp,
        lora=hp.lora,
        trains_embeddings=trains_embeddings,
        quantization=hp.quantization,
        badam=hp.badam,
        optimizer=args.get("optim", Setting.optimizer),
        live_reference=bool(dpo and dpo.reference == "live"),
        own_reference=bool(dpo and (from_adapter or dpo.ref_model_name or dpo.sync_ref_model)),
    )


def _load(hp: Hyperparameters, max_length: int, lengths: NDArray[np.int64] | None, size: int, budget: int) -> Load:
    answers = 1 if hp.row_kind == "supervised" else 2  # an unpaired row gets a second answer for KTO's KL term
    if lengths is None:
        lengths = np.tile([1, max_length - 1, (max_length - 1) * (answers - 1)], (size, 1))
    elif hp.row_kind == "unpaired":
        lengths = lengths[:, [0, 1, 1]]
    padded = hp.packing is False
    costs = answers * (lengths[:, 0] + lengths[:, 1:].max(1)) if padded else lengths.sum(1)
    longest = np.sort(costs)[-size:]
    if padded:
        batch = len(longest) * longest[-1]
    else:
        drawn = np.random.default_rng(0).choice(costs, (max(_BATCHES_DRAWN, len(costs) // size), size)).sum(1)
        in_order = np.add.reduceat(costs, np.arange(0, len(costs), size))
        batch = min(longest.sum(), max(drawn.max(), in_order.max()))
    scoring = max(longest[-1], min(budget, costs.mean() * min(CHUNK, len(costs))))
    return Load(int(batch), int(longest[-1]), int(scoring), float(lengths[:, 1:].sum() / lengths.sum()))
