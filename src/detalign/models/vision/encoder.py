"""Turns images into the features that stand in for their placeholders."""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from detalign.common.errors import InputError
from detalign.data.images.ids import TokenizedImage
from detalign.models.classes import around_embeddings
from detalign.models.vision.parts import TrainVision, vision_modules
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement

CACHE_BYTES = 2**29
"""Of a frozen encoder's features, in the host's memory."""
TOKENS_A_CALL = 2048
"""Bounds the memory of a call that keeps nothing for a backward pass."""


class Encoded(NamedTuple):
    features: Tensor
    """[placeholders, layers, width]. The first layer replaces the embeddings, and any others are added later."""
    grid: Tensor | None
    """Its frames, rows and columns, for a model whose positions have three dimensions."""


class FeatureCache:
    """Forgets the image that was used longest ago."""

    def __init__(self) -> None:
        self._entries: OrderedDict[TokenizedImage, Encoded] = OrderedDict()
        self._bytes = 0

    def get(self, image: TokenizedImage, device: torch.device) -> Encoded | None:
        if image not in self._entries:
            return None
        self._entries.move_to_end(image)
        features, grid = self._entries[image]
        return Encoded(features.to(device, non_blocking=True), grid)

    def add(self, image: TokenizedImage, encoded: Encoded) -> None:
        self._entries[image] = Encoded(encoded.features.to("cpu", non_blocking=True), encoded.grid)
        self._bytes += encoded.features.nbytes
        while self._bytes > CACHE_BYTES:
            self._bytes -= self._entries.popitem(last=False)[1].features.nbytes


class ImageEncoder:
    """Must be called inside the model's forward, where FSDP has gathered the encoder's weights."""

    def __init__(self, model: Any, placement: Placement) -> None:
        self._model, self._placement = model, placement
        self._in_step = placement.split.sharding in ("zero3", "fsdp2")
        self._trained: TrainVision = vars(model).get("train_vision", False)
        self.cache = FeatureCache()
        self.filler: TokenizedImage | None = None
        """Encoded for nothing by a rank that has to keep up with others. Set once the model has passed the probe."""

    def __call__(self, images: Sequence[TokenizedImage]) -> list[Encoded]:
        """A filler's features may follow. If they have gradients, the caller must lead a backward pass to them."""
        if not (self._trained or self._in_step):
            return [self._remembered(image) for image in images]
        learns = bool(self._trained) and torch.is_grad_enabled()
        groups = ([list(images)] if images else []) if learns else _in_groups(images)
        if self.filler:
            # Sharded ranks call each module equally often, and any ranks reduce the same gradients.
            calls = 1 if learns else max(ranks.gather(len(groups))) if self._in_step else 0
            groups += [[self.filler]] * (calls - len(groups))
        with torch.set_grad_enabled(learns), self._without_needless_gradients():
            found = [encoded for group in groups for encoded in self._encode(group)]
        if (
            learns and found and self._placement.name == "ddp"
        ):  # it waits for layers that the model skips, as LLaVA does
            untouched = sum(0 * weight.flatten()[0] for weight in self._weights() if weight.requires_grad)
            found[0] = found[0]._replace(features=found[0].features + untouched)
        return found

    @contextlib.contextmanager
    def _without_needless_gradients(self) -> Iterator[None]:
        """Gradient checkpointing asks for those of the patches, which would take the backward pass through it all."""
        with contextlib.ExitStack() as hooks:
            for module in self._modules() if self._trained == "projector" else ():
                with contextlib.suppress(AttributeError, NotImplementedError):  # then it does not ask
                    patches = module.get_input_embeddings()
                    hooks.enter_context(patches.register_forward_hook(lambda _, __, output: output.detach()))
            yield

    def _modules(self) -> list[Any]:
        return [self._model.get_submodule(name) for name in vision_modules(self._model)]

    def _weights(self) -> list[Tensor]:
        return [weight for module in self._modules() for weight in module.parameters()]

    def _remembered(self, image: TokenizedImage) -> Encoded:
        """One image a call, and never compiled, so that its features are the same whoever asks for them first."""
        if not (encoded := self.cache.get(image, self._placement.device)):
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                [encoded] = self._encode([image])
            self.cache.add(image, encoded)
        return encoded

    def _encode(self, images: list[TokenizedImage]) -> list[Encoded]:
        if not self._trained:
            for module in self._modules():
                module.eval()
        encode, each = feature_function(self._model), [image.inputs() for image in images]
        inputs = {
            name: _joined([one[name] for one in each]).to(self._placement.device)
            for name in each[0].keys() & inspect.signature(encode).parameters
        }
        output = encode(**inputs, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([torch.cat([part.flatten(0, -2) for part in _parts(layer)]) for layer in layers], 1)
        counts = [image.count for image in images]
        if len(features) != sum(counts):
            raise InputError(
                f"The processor writes {sum(counts)} placeholders where {self._model.name_or_path} makes "
                f"{len(features)} features. Check that the two belong together, and check `processor_kwargs`."
            )
        return [Encoded(own, one.get("image_grid_thw")) for own, one in zip(features.split(counts), each, strict=True)]


def feature_function(model: Any) -> Any:
    """The innermost `get_image_features`, whose signature names what it takes. None if the model cannot see."""
    owners = [part for part in around_embeddings(model) if hasattr(part, "get_image_features")]
    return owners[-1].get_image_features if owners and vision_modules(model) else None


def encoder_of(model: Any) -> ImageEncoder | None:
    """Of a transformers model."""
    return vars(model).get("image_encoder")


def _parts(layer: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return [layer] if isinstance(layer, Tensor) else layer


def _in_groups(images: Sequence[TokenizedImage]) -> list[list[TokenizedImage]]:
    groups: list[list[TokenizedImage]] = []
    room = 0
    for image in images:
        if image.count > room:
            groups.append([])
            room = TOKENS_A_CALL
        groups[-1].append(image)
        room -= image.count
    return groups


def _joined(tensors: list[Tensor]) -> Tensor:
    """As a processor joins images: one after another, with zeros where one has fewer tiles or pixels."""
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        lacking = [size - own for size, own in zip(shape, tensor.shape[1:], strict=True)]
        return pad(tensor, [side for count in reversed(lacking) for side in (0, count)]) if any(lacking) else tensor

    return torch.cat(list(map(padded, tensors)))
