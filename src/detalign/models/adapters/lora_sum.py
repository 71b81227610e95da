"""Adds a LoRA layer's product to its base layer's before either sum is rounded to 16 bits.

PEFT rounds the base layer's output first. An adapter's output below half a step of that, 0.2% to 0.4% in bf16, then
changes nothing, so the loss and validation miss much of what early training does. Where the two products cannot
share a kernel, as with QLoRA and DoRA, the sum is rounded stochastically, which keeps the adapter on average.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from detalign.models.classes import body_of
from detalign.models.forward import transformer_of
from detalign.models.low_bits import LOW_BITS
from detalign.runtime.distributed.placement import Placement


class _AddProduct(torch.autograd.Function):
    """`addmm` with a frozen weight. It saves the parameter and no view of it, which ZeRO-3 could not free."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor, inputs: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.transposed = transposed
        return torch.addmm(addend, inputs, weight.T if transposed else weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        to_inputs = gradient @ (weight if ctx.transposed else weight.T) if ctx.needs_input_grad[1] else None
        return gradient, to_inputs, None, None


def _taking_addend(base: Any, plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Inside the base layer's own forward, where ZeRO-3 has gathered its weight."""

    def forward(inputs: Tensor, addend: Tensor | None = None) -> Tensor:
        if addend is None:
            return plain(inputs)
        addend = addend if base.bias is None else addend + base.bias
        flat = addend.flatten(0, -2), inputs.flatten(0, -2).to(addend.dtype)
        return _AddProduct.apply(*flat, base.weight, isinstance(base, nn.Linear)).unflatten(0, inputs.shape[:-1])

    return forward


def _rounding_once(layer: Any, plain: Callable[..., Tensor], dtype: torch.dtype) -> Callable[..., Tensor]:
    (name,) = layer.active_adapters

    def forward(inputs: Tensor) -> Tensor:
        if inputs.ndim < 2:
            return plain(inputs)
        if not torch.is_autocast_enabled(inputs.device.type):  # as when another library calls the model
            with torch.autocast(inputs.device.type, dtype):
                return forward(inputs)
        if layer.disable_adapters:  # the same kernel, so that the reference rounds as a new adapter does
            return layer.base_layer(inputs, inputs.new_zeros(*inputs.shape[:-1], layer.out_features, dtype=dtype))
        low_rank = layer.lora_A[name](layer.lora_dropout[name](inputs))
        return layer.base_layer(inputs, layer.lora_B[name](low_rank * layer.scaling[name]))

    return forward


def _scaling_early(layer: Any, plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For fp32. PEFT scales the adapter's output, which is as wide as the layer's, and here its narrow middle is."""
    (name,) = layer.active_adapters

    def forward(inputs: Tensor) -> Tensor:
        if layer.disable_adapters or layer.merged:
            return plain(inputs)
        output = layer.base_layer(inputs)
        return output + layer.lora_B[name](layer.lora_A[name](layer.lora_dropout[name](inputs)) * layer.scaling[name])

    return forward


class _WithLowBits(torch.autograd.Function):
    """16-bit values in fp32, each somewhere in its rounding interval, by a hash of the value and its column."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, columns: Tensor) -> Tensor:
        offsets = torch.add(columns, values.view(torch.int16), alpha=0x62B9) >> (16 - LOW_BITS[values.dtype])
        wide = values.float()
        wide.view(torch.int32).add_(offsets.bitwise_or_(1).mul_(values != 0))
        return wide

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


@functools.cache
def _column_keys(columns: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**15), 2**15, (columns,), generator=generator, dtype=torch.int16).to(device)


def _round_sum_stochastically(layer: Any, dtype: torch.dtype) -> None:
    """For a base layer that rounds its own output. PEFT adds in the type of that output, which is fp32 here."""

    def widen(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return _WithLowBits.apply(output.to(dtype), _column_keys(output.shape[-1], output.device))

    layer.base_layer.register_forward_hook(widen)
    layer.register_forward_hook(lambda module, inputs, output: output.to(dtype))


def is_plain_lora(layer: Any) -> bool:
    """Whether all that it adds to its base layer's output is a scaled product of two matrices."""
    return type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values())


def round_lora_sums_once(model: nn.Module, placement: Placement) -> None:
    """The head needs none of this, since its logits are in fp32."""
    layers: list[Any] = list(body_of(transformer_of(model)).modules())
    for layer in layers:
        if not (isinstance(layer, lora.LoraLayer) and issubclass(type(layer.base_layer), nn.Linear | Conv1D)):
            continue
        # Tensor parallelism splits a layer's two products in different ways.
        is_plain = is_plain_lora(layer) and type(layer.base_layer) in (nn.Linear, Conv1D) and placement.split.tp == 1
        if placement.weights_dtype != placement.autocast:
            if is_plain and not placement.autocast:
                layer.forward = _scaling_early(layer, layer.forward)
        elif is_plain:
            layer.base_layer.forward = _taking_addend(layer.base_layer, layer.base_layer.forward)
            layer.forward = _rounding_once(layer, layer.forward, placement.weights_dtype)
        elif placement.stochastic_dtype:
            _round_sum_stochastically(layer, placement.stochastic_dtype)
