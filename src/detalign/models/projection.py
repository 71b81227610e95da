"""The last projection of a model, with its result in fp32.

bf16 has steps of 0.125 between 16 and 32, where logits lie, and of 0.5 at GPT-2's. Rounding them would add more
noise to a log-prob than all the layers do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def in_compute_dtype(hidden: Tensor) -> Tensor:
    device = hidden.device.type
    return hidden.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else hidden


def _multiplies_into_fp32(matrix: Tensor) -> bool:
    """Whether the device has a product of such 16-bit operands with a result in fp32."""
    if not (matrix.is_cuda and torch.version.cuda) or matrix.dtype == torch.float32:
        return False
    return matrix.dtype == torch.float16 or torch.cuda.get_device_capability(matrix.device) >= (8, 0)


def fp32_projection(matrix: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A function of [tokens, hidden size] in `matrix`'s dtype. It has no backward pass."""
    native = _multiplies_into_fp32(matrix)  # if not, converting the operands first gives the same products
    columns = (matrix if native else matrix.float()).T

    def project(hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            logits = torch.mm(hidden, columns, out_dtype=torch.float32) if native else hidden.float() @ columns
        return logits if bias is None else logits.add_(bias)

    return project


class _Fp32Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return fp32_projection(weight.to(hidden.dtype), bias)(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        narrow = gradient.to(hidden.dtype)
        return (
            narrow @ weight.to(hidden.dtype) if needed[0] else None,
            narrow.T @ hidden if needed[1] else None,
            gradient.sum(0) if needed[2] else None,
        )


def fp32_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` in the precision of training, without its last rounding."""
    return _Fp32Linear.apply(in_compute_dtype(hidden).flatten(0, -2), weight, bias).unflatten(0, hidden.shape[:-1])
