"""The part of a trial's settings that memory depends on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detalign.config.generation import MOST_ROWS
from detalign.config.parallelism import Sharding
from detalign.config.sections import BAdam, Lora
from detalign.config.settings import Settings
from detalign.methods import Method
from detalign.models.memory.shape import FP32, Shape
from detalign.models.scoring import CHUNK
from detalign.models.vision.parts import TrainVision
from detalign.models.vision.sizes import ImageLoad

_BATCHES_DRAWN = 2000


@dataclass(frozen=True)
class TokenCounts:
    """Token counts, before any `max_tokens_per_batch`."""

    batch: int
    """Of the largest micro-batch that a run is likely to meet."""
    example: int
    """Of the longest example, below which no budget can go."""
    scoring: int
    """Of the largest batch without gradients."""
    answer_share: float


@dataclass(frozen=True)
class Generating:
    prompts: int = 0
    most_in_a_batch: int = 0
    answers: int = 0
    prompt_tokens: int = 0
    new_tokens: int = 0


@dataclass(frozen=True)
class FrozenShape:
    """A reference or a teacher."""

    shape: Shape | None = None
    """None for the policy's."""
    stays: bool = True
    """False if it scores the data before the policy is loaded, and then leaves."""
    is_base: bool = False
    """Whether it is the policy with its adapter switched off, if the policy has one."""
    teaches: bool = False
    quantization: str | None = None
    """A teacher's. A reference has the policy's."""


@dataclass(frozen=True)
class MemorySettings:
    gpu: bool
    half: bool
    """Whether it computes in 16 bits."""
    slots: int
    load: TokenCounts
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
    pp: int = 1
    lora: Lora | None = None
    trains_embeddings: bool = False
    """Beside an adapter."""
    quantization: str | None = None
    badam: BAdam | None = None
    optimizer: str = "adamw_torch_fused"
    frozen: tuple[FrozenShape, ...] = ()
    images: ImageLoad = ImageLoad()  # noqa: RUF009
    train_vision: TrainVision = False
    generating: Generating = Generating()
    judge: Shape | None = None
    """Of a reward model that judges."""
    judge_stays: bool = False
    """Whether it is in memory during the steps too."""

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
    def micro_batches(self) -> int:
        return math.ceil(self.load.batch * self.accumulation / self.tokens)

    @property
    def judge_weights(self) -> int:
        return self.judge.parameters * (2 if self.gpu else FP32) if self.judge else 0

    @property
    def deepspeed(self) -> bool:
        return self.sharding.startswith("zero")


def setting_of(
    hp: Method,
    settings: Settings,
    max_length: int,
    lengths: NDArray[np.int64] | None,
    frozen: Sequence[FrozenShape] = (),
    trains_embeddings: bool = False,
    judge: Shape | None = None,
) -> MemorySettings:
    """`lengths` are `Examples.lengths`. Without them every example counts as long as it can be."""
    split, size = settings.parallelism, settings.per_device_train_batch_size
    return MemorySettings(
        gpu=settings.gpu,
        half=settings.dtype != "float32",
        slots=settings.slots,
        load=_load(hp, max_length, lengths, size, hp.scoring_budget(settings.per_device_eval_batch_size)),
        accumulation=settings.gradient_accumulation_steps,
        max_tokens=hp.max_tokens_per_batch,
        regroups=not hp.objective.mixes_examples,
        checkpointing=settings.activation_checkpointing,
        sharding=split.sharding,
        offload_optimizer=settings.offload_optimizer,
        offload_weights=settings.offload_weights,
        tp=split.tp,
        sp=split.sp,
        pp=split.pp,
        lora=hp.lora,
        trains_embeddings=trains_embeddings,
        quantization=hp.quantization,
        badam=hp.badam,
        train_vision=hp.train_vision,
        optimizer=settings.optim,
        frozen=tuple(frozen),
        generating=_generating(
            hp,
            size * settings.gradient_accumulation_steps * settings.slots // split.pp,
            max_length if lengths is None else int(lengths[:, 0].max()),
        ),
        judge=judge,
        judge_stays=bool(hp.training_judge and hp.training_judge.reward_models),
    )


def _generating(hp: Method, step_size: int, longest_prompt: int) -> Generating:
    """The larger of validation's batches and those of an on-policy step."""

    def batches(prompts: int, answers: int, tokens: int) -> Generating:
        in_a_batch = max(min(hp.generation.max_tokens_per_batch // (longest_prompt + tokens), MOST_ROWS) // answers, 1)
        return Generating(prompts, in_a_batch, answers, longest_prompt, tokens)

    found = [Generating()]
    if hp.answers_prompts and (hp.holds_out or hp.generation.datasets):
        found.append(batches(hp.prompts_to_answer, hp.generation.answers, hp.max_new_tokens))
    if hp.sampled_answers:
        found.append(batches(step_size, hp.sampled_answers, hp.answer_limit or 0))
    return max(found, key=lambda g: min(g.prompts, g.most_in_a_batch) * g.answers * (longest_prompt + g.new_tokens))


def _load(hp: Method, max_length: int, lengths: NDArray[np.int64] | None, size: int, budget: int) -> TokenCounts:
    # An unpaired row gets a second answer for KTO's KL term.
    answers = 1 if hp.row_kind == "supervised" or hp.sampled_answers == 1 else 2
    if lengths is None:
        lengths = np.tile([1, max_length - 1, (max_length - 1) * (answers - 1)], (size, 1))
    elif hp.row_kind == "unpaired":
        lengths = lengths[:, [0, 1, 1]]
    elif hp.sampled_answers:
        room = np.minimum(max_length - lengths[:, 0], hp.answer_limit or max_length)
        lengths = np.stack([lengths[:, 0], room, room * (answers - 1)], 1)
    padded = hp.packing is False
    costs = answers * (lengths[:, 0] + lengths[:, 1:].max(1)) if padded else lengths.sum(1)
    longest = np.sort(costs)[-size:]
    if padded:
        batch = len(longest) * longest[-1]
    else:
        drawn = np.random.default_rng(0).choice(costs, (max(_BATCHES_DRAWN, len(costs) // size), size)).sum(1)
        in_order = np.add.reduceat(costs, np.arange(0, len(costs), size))
        batch = min(longest.sum(), max(drawn.max(), in_order.max()))
        if hp.objective.keeps_prompts_together:
            batch = max(batch, (lengths[:, 0] + hp.sampled_answers * lengths[:, 1]).max())
    scoring = max(longest[-1], min(budget, costs.mean() * min(CHUNK, len(costs))))
    return TokenCounts(int(batch), int(longest[-1]), int(scoring), float(lengths[:, 1:].sum() / lengths.sum()))
