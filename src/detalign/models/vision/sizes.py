"""What a vision encoder adds to a step's memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from torch import nn

from detalign.methods.records import Example
from detalign.models.vision.encoder import CACHE_BYTES, TOKENS_A_CALL
from detalign.models.vision.parts import TrainVision, trained_vision_modules

_FP32 = 4


class ImageLoad(NamedTuple):
    share: float = 0.0
    """Of the tokens, those that are placeholders."""
    most: int = 0
    """Placeholders in one example."""
    total: int = 0
    """In all examples, as if none shared an image."""

    @classmethod
    def of(cls, sample: Sequence[Example], examples: int) -> Self:
        sequences = [np.concatenate([one.prompt, *(answer.ids for answer in one.answers)]) for one in sample]
        counts = [int(np.count_nonzero(ids < 0)) for ids in sequences]
        share = sum(counts) / max(sum(map(len, sequences)), 1)
        return cls(share, max(counts, default=0), sum(counts) * examples // max(len(counts), 1))


class _Weights(NamedTuple):
    parameters: int
    widths: int
    """The inputs and outputs of the linear layers, summed."""

    @classmethod
    def of(cls, model: Any, train_vision: TrainVision) -> Self:
        parts = nn.ModuleList(map(model.get_submodule, trained_vision_modules(model, train_vision)))
        widths = (part.in_features + part.out_features for part in parts.modules() if isinstance(part, nn.Linear))
        return cls(sum(weight.numel() for weight in parts.parameters()), sum(widths))


@dataclass(frozen=True)
class VisionShape:
    whole: _Weights
    projector: _Weights
    layers: int
    hidden: int
    inner: int
    patches: float
    """That the encoder reads for each placeholder."""
    features: int
    """The vectors that it makes for each placeholder."""

    @classmethod
    def of(cls, model: Any) -> Self | None:
        if not (vision := getattr(model.config, "vision_config", None)):
            return None

        def first(*names: str, of: Sequence[Any] = (vision,)) -> Any:
            return next(filter(None, (getattr(config, name, None) for name in names for config in of)), None)

        merged = first("spatial_merge_size", "pooling_kernel_size", "scale_factor", of=(vision, model.config)) or 1
        if tokens := getattr(model.config, "mm_tokens_per_image", None):
            merged = vision.image_size / vision.patch_size / tokens**0.5
        hidden = first("embed_dim", "hidden_size") or 0
        sizes = first("num_hidden_layers", "depth") or 0, hidden, first("intermediate_size") or 4 * hidden
        features = 1 + len(first("deepstack_visual_indexes") or ())
        return cls(_Weights.of(model, "all"), _Weights.of(model, "projector"), *sizes, merged**2, features)

    def trained(self, train_vision: TrainVision, lora_rank: int | None = None) -> int:
        """Parameters."""
        weights = {False: _Weights(0, 0), "projector": self.projector, "all": self.whole}[train_vision]
        return lora_rank * weights.widths if lora_rank else weights.parameters

    def working(self, tokens: float, load: ImageLoad, number_bytes: int, at_once: bool = False) -> float:
        """The bytes that exist only while one of its layers runs, for a batch of so many tokens."""
        placeholders = max(tokens * load.share, load.most)
        if not at_once:
            placeholders = min(placeholders, max(TOKENS_A_CALL, load.most))
        return placeholders * self.patches * (3 * self.inner * number_bytes + 4 * self.hidden * _FP32)

    def cached(self, load: ImageLoad, width: int, number_bytes: int) -> int:
        """The bytes of its `FeatureCache` once that is full. `width` is the language model's."""
        return min(load.total * self.features * width * number_bytes, CACHE_BYTES)

    def kept(self, tokens: float, load: ImageLoad, number_bytes: int, checkpointing: bool) -> float:
        """The bytes that wait for the backward pass, if all of it is trained."""
        layer = 2 * self.hidden * _FP32 + (6 * self.hidden + 2 * self.inner) * number_bytes
        a_patch = self.layers * self.hidden * _FP32 + layer if checkpointing else self.layers * layer
        return max(tokens * load.share, load.most) * self.patches * a_patch
