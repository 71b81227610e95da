"""Sampling on the CPU through oneDNN, from copies of the weights that are laid out for it once.

PyTorch's default, MKL, rearranges each weight at every token, and leaves AVX-512 unused on AMD's processors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from detalign.common import private_api
from detalign.models.adapters.lora_sum import is_plain_lora
from detalign.models.vision.parts import vision_modules
from detalign.runtime.distributed.shards import is_sharded

_SMALLEST_MODEL = 10_000_000
"""Parameters. Below that, making the copies costs more than they save."""
_SMALLEST_WEIGHT = 2**16
"""MKL starts faster, which counts for an adapter's matrices."""
_COPIED_BYTES = 2**30


@contextlib.contextmanager
def faster_linear(model: nn.Module, device: torch.device, autocast: torch.dtype | None) -> Iterator[None]:
    """For inference in fp32, while no weight changes. It changes only the rounding."""
    applies = device.type == "cpu" and not autocast and torch.backends.mkldnn.is_available()
    applies = applies and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    large = applies and sum(weight.numel() for weight in model.parameters()) >= _SMALLEST_MODEL
    room = _COPIED_BYTES
    with contextlib.ExitStack() as restoring:
        for layer in _linear_layers(model) if large else ():
            fits = (room := room - layer.weight.nbytes) >= 0
            layer = layer if fits else getattr(layer, "base_layer", layer)  # a merged weight is a copy too
            restoring.callback(_restore, layer, vars(layer).get("forward"))
            layer.forward = _through_onednn(layer, fits)
        yield


def _restore(layer: nn.Module, own_forward: Any) -> None:
    del layer.forward
    if own_forward:
        layer.forward = own_forward


def _linear_layers(model: Any) -> Iterator[Any]:
    """Not the image encoder's, whose features must be those that training computes, and may keep."""
    left_out = {part for name in vision_modules(model) for part in model.get_submodule(name).modules()}
    for layer in model.modules():
        is_adapter = is_plain_lora(layer) and not (layer.merged or layer.disable_adapters)
        base: Any = layer.base_layer if is_adapter else layer
        if layer in left_out or type(base) is not nn.Linear or base.weight.numel() < _SMALLEST_WEIGHT:
            continue
        # Sharded and quantized weights have arithmetic of their own.
        weights = list(layer.parameters())
        if all(type(w) is nn.Parameter and w.dtype == torch.float32 and not is_sharded(w) for w in weights):
            left_out.update(layer.modules())
            yield layer


def _through_onednn(layer: Any, copied: bool) -> Callable[[Tensor], Tensor]:
    @functools.cache
    def weight() -> Tensor:
        """With an adapter's product added, which in fp32 loses nothing that a sum of their outputs would keep."""
        adapters = [name for name in getattr(layer, "active_adapters", ()) if name in layer.lora_A]
        merged = sum(map(layer.get_delta_weight, adapters), layer.weight) if adapters else layer.weight
        return private_api.onednn_packed(merged) if copied else merged

    return lambda states: private_api.onednn_linear(states, weight(), layer.bias)
