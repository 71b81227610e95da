"""A frozen model whose whole next-token distribution the policy is compared with."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detalign.data.images.ids import has_images, images_in
from detalign.data.packing.batch import Batch
from detalign.methods.base import Divergence, FrozenModel
from detalign.methods.records import Example
from detalign.models.divergence import Lesson
from detalign.models.head import Head, logits_from
from detalign.models.image_probe import probe_images
from detalign.models.loading.frozen import check_sees_alike, is_published_quantized, teacher_quantization
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.opening import Opened
from detalign.models.scorer import Scorer
from detalign.runtime.distributed.shards import gathered


def as_teacher(model: InferenceModel, wanted: FrozenModel) -> InferenceModel:
    """A reference must round as the policy does. A teacher need not, so its weights take 16 bits where they can."""
    placement = replace(model.placement, weights_dtype=model.placement.compute_dtype)
    quantization = teacher_quantization(wanted, model.opened)
    if quantization or is_published_quantized(model.opened):  # such weights cannot be sharded
        split = replace(placement.split, sharding="none", offload=False, tp=1)
        placement = replace(placement, split=split, deepspeed=None)
    return replace(model, placement=placement, quantization=quantization, keeps_dropout=False)


class Teacher:
    """It keeps a hidden state for each target. The policy's head turns those into logits, a chunk at a time."""

    def __init__(self, scorer: Scorer, opened: Opened, divergence: Divergence, student_rows: int) -> None:
        self._scorer, self._opened, self._divergence = scorer, opened, divergence
        self._has_seen_images = False
        config = scorer.transformer.config.get_text_config()
        self._rules = Head().with_rules_of(config)
        self._last_id = config.vocab_size - 1 if config.vocab_size < student_rows else None
        has_head = not (scorer.layout.own_head or (scorer.stage and not scorer.stage.group.is_last))
        self._projection = self._whole_projection() if has_head else None

    def _whole_projection(self) -> tuple[Tensor, Tensor | None]:
        """It is needed during the policy's passes, and never changes. So a sharded one is gathered once."""
        placement, layer = self._scorer.placement, self._scorer.transformer.get_output_embeddings()
        if hasattr(layer, "modules_to_save"):  # an adapter's trained copy
            layer = layer.modules_to_save[layer.active_adapters[0]]
        is_sharded = placement.split.sharding == "zero3" or placement.split.uses_dtensors
        with gathered([one for one in (layer.weight, layer.bias) if one is not None]) as wholes:
            weight, *bias = (one.to(placement.device, placement.compute_dtype, copy=is_sharded) for one in wholes)
        return weight, next(iter(bias), None)

    def expect_images(self, examples: Sequence[Example]) -> None:
        """Checks, at the first image, that it can see them. All ranks must call it with the same examples."""
        sequences = (ids for one in examples for ids in (one.prompt, *(answer.ids for answer in one.answers)))
        if not self._has_seen_images and (ids := next(filter(has_images, sequences), None)) is not None:
            check_sees_alike("teacher", self._opened, processor := images_in(ids)[0].image.processor)
            probe_images(self._scorer, processor)
            self._has_seen_images = True

    def lesson(self, examples: Sequence[Example], batch: Batch) -> Lesson:
        """For the policy's `batch` of these examples. All ranks must call it."""
        scorer = self._scorer
        own = batch if scorer.layout.packed == (batch.row is not None) else scorer.batch(examples)
        if self._last_id is not None:  # the policy may sample a row that pads its table, which is no token
            own = copy.copy(own)
            own.input_ids = own.input_ids.clamp(max=self._last_id)
        with scorer.evaluating():
            states = scorer.on_this_stage(own, Head(states_only=True)).values
        if (own.row is None) != (batch.row is None) and (not scorer.stage or scorer.stage.group.is_last):
            states = states[_places_in(own, batch)]
        projection = None if scorer.layout.own_head else self._projection
        return Lesson(logits_from(states, projection, self._rules), *self._divergence)


def _places_in(other: Batch, batch: Batch) -> Tensor:
    """Of each distinct target of `batch`, in another layout of the same examples."""
    is_token = batch.weights != 0
    places = torch.empty(len(batch.target_ids), dtype=torch.long, device=is_token.device)
    return places.scatter_reduce_(0, batch.targets[is_token], other.targets[is_token], "amin", include_self=False)
