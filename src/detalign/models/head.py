"""Log-probs of chosen tokens through the vocabulary projection, without ever holding all the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from detalign.models.projection import fp32_projection, in_compute_dtype

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
KEPT_CHUNKS = 4
"""A trained head keeps this many chunks for the backward pass, and computes the others again."""


@dataclass(frozen=True)
class Head:
    """What a model does to its logits after the projection, and which values are wanted beside the log-prob."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    """Divides the model's final logits, as in sampling."""
    top1: bool = False
    log_sum_squares: bool = False


LOG_PROBS_ONLY = Head()


def read_log_softmax(log_probs: Tensor, targets: Tensor, head: Head) -> Tensor:
    """Rows: the target's log-prob, whether it is the likeliest token, and log(sum of squared probabilities)."""
    chosen = log_probs.gather(1, targets[:, None])[:, 0]
    zeros = torch.zeros_like(chosen)
    with torch.no_grad():
        top1 = (chosen >= log_probs.amax(1)).float() if head.top1 else zeros
        squares = (2 * log_probs).logsumexp(1) if head.log_sum_squares else zeros
    return torch.stack([chosen, top1, squares])


def _log_softmax(logits: Tensor, head: Head) -> tuple[Tensor, Tensor | float]:
    """With the derivative of the final logits by the projection's. Overwrites `logits`."""
    scale = head.scale / head.temperature
    if not head.softcap:
        return (logits if scale == 1 else logits.mul_(scale)).log_softmax(1), scale
    capped = logits.mul_(head.scale).div_(head.softcap).tanh_()
    return (capped * (head.softcap / head.temperature)).log_softmax(1), capped.square_().neg_().add_(1).mul_(scale)


def _logit_gradient(log_probs: Tensor, slope: Tensor | float, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """Of minus each target's log-prob, by the projection's output. It may overwrite `log_probs`."""
    at_target = log_probs.gather(1, targets[:, None]).expm1().to(dtype)  # p - 1, before p is rounded
    gradient = log_probs if dtype == log_probs.dtype else torch.empty_like(log_probs, dtype=dtype)
    torch.exp(log_probs, out=gradient).scatter_(1, targets[:, None], at_target)
    return gradient.mul_(slope) if isinstance(slope, Tensor) or slope != 1 else gradient


def _chunks(tokens: int, weight: Tensor) -> list[slice]:
    size = max(1, LOGITS_PER_CHUNK[weight.device.type] // len(weight))
    return [slice(start, start + size) for start in range(0, tokens, size)]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, backward: bool
    ) -> Tensor:
        matrix = weight.to(hidden.dtype)
        project = fp32_projection(matrix, bias)
        values = hidden.new_empty(3, len(targets), dtype=torch.float32)
        ctx.head, ctx.kept, ctx.trained = head, {}, any(ctx.needs_input_grad[1:3])
        # A token's gradient has a direction that the loss only scales, so a frozen head never needs its logits again.
        direction = torch.empty_like(hidden) if backward and not ctx.trained else None
        for number, rows in enumerate(_chunks(len(targets), matrix)):
            log_probs, slope = _log_softmax(project(hidden[rows]), head)
            values[:, rows] = read_log_softmax(log_probs, targets[rows], head)
            if direction is not None:
                direction[rows] = _logit_gradient(log_probs, slope, targets[rows], hidden.dtype) @ matrix
            elif backward and number < KEPT_CHUNKS:
                ctx.kept[number] = _logit_gradient(log_probs, slope, targets[rows], hidden.dtype)
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.trained else (direction,)))
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        scale = -gradient[0, :, None]
        if not ctx.trained:
            (direction,) = ctx.saved_tensors
            return (scale * direction).to(direction.dtype), None, None, None, None, None
        hidden, weight, bias, targets = ctx.saved_tensors
        matrix = weight.to(hidden.dtype)
        project = fp32_projection(matrix, bias)
        to_hidden, to_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        to_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for number, rows in enumerate(_chunks(len(targets), matrix)):
            to_logits = ctx.kept.pop(number, None)
            if to_logits is None:
                to_logits = _logit_gradient(*_log_softmax(project(hidden[rows]), ctx.head), targets[rows], hidden.dtype)
            to_hidden[rows] = scale[rows] * (to_logits @ matrix)
            scaled = (scale[rows] * hidden[rows]).to(hidden.dtype)
            if hidden.dtype == torch.float32:
                to_weight.addmm_(to_logits.T, scaled)
            else:
                to_weight += to_logits.T @ scaled
            if to_bias is not None:
                to_bias += scale[rows, 0] @ to_logits.float()
        return to_hidden, to_weight, to_bias, None, None, None


def chunked_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head) -> Tensor:
    """Equals `read_log_softmax` of the whole logits, in fp32."""
    hidden = in_compute_dtype(hidden)
    backward = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _ChunkedHead.apply(hidden, weight, bias, targets, head, backward)
