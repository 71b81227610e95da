"""Linear layers on the CPU through oneDNN. PyTorch's default, MKL, leaves AVX-512 unused on AMD's processors."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from detalign.common import private_api
from detalign.models.vision.parts import vision_modules

_SMALLEST_MODEL = 10_000_000
"""Parameters. Below that, intercepting each call costs more than it saves."""
_SMALLEST_WEIGHT = 2**16
"""MKL starts faster, which counts for an adapter's matrices."""
_PACKED_BYTES = 2**30


class OneDnnLinear(TorchFunctionMode):
    """For inference in fp32, while no weight changes. It changes only the rounding."""

    def __init__(self, left_alone: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self._left_alone = set(left_alone)
        self._packed: dict[Tensor, Tensor] = {}
        self._room = _PACKED_BYTES

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Sharded and quantized weights are subclasses, with arithmetic of their own.
        if function is linear and not kwargs and all(map(_is_plain, args)) and args[1].numel() >= _SMALLEST_WEIGHT:
            states, weight, *bias = args
            if weight not in self._left_alone:
                return private_api.onednn_linear(states, self._in_own_layout(weight), *bias)
        return function(*args, **(kwargs or {}))

    def _in_own_layout(self, weight: Tensor) -> Tensor:
        """Else oneDNN rearranges the weight at every token, which takes a third of the time."""
        if weight not in self._packed and isinstance(weight, nn.Parameter) and weight.nbytes <= self._room:
            self._packed[weight] = private_api.onednn_packed(weight)
            self._room -= weight.nbytes
        return self._packed.get(weight, weight)


def _is_plain(tensor: Any) -> bool:
    return tensor is None or (
        type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == torch.float32 and tensor.numel() > 0
    )


def faster_linear(model: nn.Module, device: torch.device, autocast: torch.dtype | None) -> Any:
    """A context that does nothing where oneDNN would not help."""
    applies = device.type == "cpu" and not autocast and torch.backends.mkldnn.is_available()
    large = applies and sum(weight.numel() for weight in model.parameters()) >= _SMALLEST_MODEL
    if not (large and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return contextlib.nullcontext()
    # An image's features are kept for training too, so they must not depend on who computed them first.
    return OneDnnLinear(weight for name in vision_modules(model) for weight in model.get_submodule(name).parameters())
