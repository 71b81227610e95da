"""Runs examples through a model that may be wrapped or sharded."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from detalign.common import private_api
from detalign.common.errors import DetalignError
from detalign.data.packing.batch import Batch
from detalign.methods.records import Answer, Example
from detalign.models.attention.interface import PACKED, AttentionTrace
from detalign.models.classes import decoder_of, is_multimodal
from detalign.models.forward import BatchLayout, Request, is_reward_model, transformer_of
from detalign.models.head import DIVERGENCE, FORWARD_KL, LOG_PROBS_ONLY, LOG_SUM_SQUARES, LOGP, REVERSE_KL, TOP1, Head
from detalign.models.stages.stage import stage_of
from detalign.runtime.distributed.placement import Placement

# The tokens of padding that cost about as much as one more call of a layer. The figure for a GPU is a guess.
_SPARE_PADDING = {"cpu": 64, "cuda": 1024}


@dataclass(frozen=True)
class Scores:
    batch: Batch
    values: Tensor
    """[the head's rows, distinct targets], or [1, answers] from a reward model."""
    router_loss: Tensor | None = None

    @property
    def rewards(self) -> Tensor:
        """From a reward model, one an answer."""
        return self.values[0]

    @property
    def weights(self) -> Tensor:
        return self.batch.weights

    @property
    def arrays(self) -> dict[str, Tensor]:
        return self.batch.arrays

    def _per_token(self, row: int) -> Tensor:
        return self.values[row][self.batch.targets].masked_fill(self.batch.weights == 0, 0)

    @functools.cached_property
    def logps(self) -> Tensor:
        """[answers, trained tokens], and 0 after an answer's last token, as are those below."""
        return self._per_token(LOGP)

    @property
    def top1(self) -> Tensor:
        return self._per_token(TOP1).detach()

    @property
    def log_sum_squares(self) -> Tensor:
        return self._per_token(LOG_SUM_SQUARES).detach()

    @property
    def divergence(self) -> Tensor:
        return self._per_token(DIVERGENCE)

    @property
    def teacher_kls(self) -> Tensor:
        return torch.stack([self._per_token(FORWARD_KL), self._per_token(REVERSE_KL)]).detach()


class Scorer:
    def __init__(self, model: nn.Module, placement: Placement) -> None:
        self.model, self.placement = model, placement
        self.transformer = transformer_of(model)
        self.stage = stage_of(self.transformer)
        self.is_reward_model = is_reward_model(model)
        self.layout = BatchLayout(own_head=True)
        self._decoder = decoder_of(self.transformer) if is_multimodal(self.transformer.config) else self.transformer
        self._own_attention = private_api.attention_of(self._decoder)
        self._pad_id = getattr(self.transformer.config.get_text_config(), "pad_token_id", None) or 0
        # Ranks that gather each other's weights must call each layer equally often.
        in_step = placement.split.sharding in ("zero3", "fsdp2")
        self._spare_padding = None if in_step else _SPARE_PADDING.get(placement.device.type)

    def use(self, layout: BatchLayout) -> bool:
        """False if the model cannot be switched to that layout's attention."""
        wanted = PACKED if layout.packed else self._own_attention
        self._decoder.set_attn_implementation(wanted)
        self.layout = layout
        return private_api.attention_of(self._decoder) == wanted

    @contextlib.contextmanager
    def own_attention(self) -> Iterator[None]:
        """For calling the model as transformers does, to generate."""
        layout = self.layout
        self.use(BatchLayout())
        try:
            yield
        finally:
            self.use(layout)

    def batch(self, examples: Sequence[Example]) -> Batch:
        if (unread := getattr(self.transformer, "unread_token", None)) is not None:
            examples = [_without_unread(example, unread) for example in examples]
        return Batch(
            examples,
            self.layout.packed,
            self.placement.device,
            self._pad_id,
            self.placement.split.sp,
            self._spare_padding,
        )

    def __call__(
        self, batch: Batch, head: Head = LOG_PROBS_ONLY, router_loss: bool = False, trace: AttentionTrace | None = None
    ) -> Scores:
        return self._from_last_stage(self.on_this_stage(batch, head, router_loss, trace))

    def each(self, batches: Iterable[Batch], heads: Iterable[Head] | None = None) -> Iterator[Scores]:
        """Without gradients. A pipeline stage goes on to the next batch while later stages finish this one."""
        found = map(self.on_this_stage, batches, heads or itertools.repeat(LOG_PROBS_ONLY))
        return map(self._from_last_stage, list(found)) if self.stage else found

    def _from_last_stage(self, scores: Scores) -> Scores:
        return Scores(scores.batch, self.stage.group.from_last(scores.values)) if self.stage else scores

    def on_this_stage(
        self, batch: Batch, head: Head = LOG_PROBS_ONLY, router_loss: bool = False, trace: AttentionTrace | None = None
    ) -> Scores:
        """Zeros on all pipeline stages but the last."""
        group = self.placement.sequence_group if self.layout.packed else None
        request = Request(batch, self.layout, self.placement.autocast, head, router_loss, group, trace)
        with explained_out_of_memory(batch):
            return Scores(batch, **self.model(request=request))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.transformer.training
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)


def _without_unread(example: Example, token: int) -> Example:
    """Each answer ends at the token that a reward head reads. In a causal model what follows changes nothing."""
    kept = (answer.ids[: np.flatnonzero(answer.ids != token).max(initial=-1) + 1] for answer in example.answers)
    return replace(example, answers=tuple(map(Answer.trained, kept)))


@contextlib.contextmanager
def explained_out_of_memory(batch: Batch) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise DetalignError(
            f"Out of memory on a micro-batch of {batch.computed_tokens} tokens. Set `max_tokens_per_batch` below that, "
            "which leaves the update as it is. If one example is that long, set `training_args.gradient_checkpointing` "
            "or lower `max_length`. If the model itself is too large, use `lora` or deepspeed_configs/zero3.json: "
            "`detalign data FILE --device-memory GB` names the cheapest setting that fits."
        ) from None
