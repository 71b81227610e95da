"""Log-probs of chosen tokens, or the divergence from a teacher, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from detalign.models.divergence import Lesson
from detalign.models.projection import fp32_projection, in_compute_dtype

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
KEPT_CHUNKS = 4
"""A trained head keeps this many chunks for the backward pass, and computes the others again."""
LOGP, TOP1, LOG_SUM_SQUARES, DIVERGENCE, FORWARD_KL, REVERSE_KL = range(6)
"""The rows of a head's values. The last three exist only with a lesson."""


@dataclass(frozen=True)
class Head:
    """What a model does to its logits after the projection, and which values are wanted beside the log-prob."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    """Divides the model's final logits, as in sampling."""
    top1: bool = False
    log_sum_squares: bool = False
    lesson: Lesson | None = None
    """With it the gradient is that of the divergence alone, and `top1` is of the teacher's likeliest token."""
    states_only: bool = False
    """For a teacher: no values, but each target's hidden state, or its logits where the model's own head runs."""

    @property
    def rows(self) -> int:
        return REVERSE_KL + 1 if self.lesson else LOG_SUM_SQUARES + 1

    def with_rules_of(self, config: Any) -> "Head":
        """The probe compares the result with the model's own logits, so a rule that is missing here is found."""
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return replace(self, scale=scale, softcap=getattr(config, "final_logit_softcapping", None))


LOG_PROBS_ONLY = Head()


def read_log_softmax(log_probs: Tensor, targets: Tensor, head: Head) -> Tensor:
    """The head's values from all of a batch's log-probs, with autograd's gradient."""
    if not head.lesson:
        return _read_targets(log_probs, targets, head)
    values, gradient = _read_lesson(log_probs.detach().clone(), targets, slice(None), head)
    tangent = (log_probs * gradient).sum(1)
    values[DIVERGENCE] += tangent - tangent.detach()
    return values


def _read_lesson(log_probs: Tensor, targets: Tensor, rows: slice, head: Head) -> tuple[Tensor, Tensor]:
    """With the divergence's gradient by the logits of `log_probs`, which it may overwrite."""
    assert head.lesson
    logps, _, squares = _read_targets(log_probs, targets, replace(head, top1=False))
    (divergence, same, forward, reverse), gradient = head.lesson.compare(log_probs, head.temperature, rows, head.top1)
    return torch.stack([logps, same, squares, divergence, forward, reverse]), gradient


def _read_targets(log_probs: Tensor, targets: Tensor, head: Head) -> Tensor:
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


def _read_chunk(
    logits: Tensor, targets: Tensor, rows: slice, head: Head, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """With a `dtype`, also the gradient by `logits` of the divergence, or else of minus the log-prob."""
    log_probs, slope = _log_softmax(logits, head)
    del logits
    if not head.lesson:
        values = _read_targets(log_probs, targets[rows], head)
        return values, _logit_gradient(log_probs, slope, targets[rows], dtype) if dtype else None
    values, gradient = _read_lesson(log_probs, targets[rows], rows, head)
    if dtype and (isinstance(slope, Tensor) or slope != 1):
        gradient *= slope
    return values, gradient.to(dtype) if dtype else None


def _chunks(tokens: int, weight: Tensor, head: Head) -> list[slice]:
    """A comparison with a teacher holds about twice as many tensors at once."""
    size = max(1, LOGITS_PER_CHUNK[weight.device.type] // len(weight) // (2 if head.lesson else 1))
    return [slice(start, start + size) for start in range(0, tokens, size)]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, backward: bool
    ) -> Tensor:
        matrix = weight.to(hidden.dtype)
        project = fp32_projection(matrix, bias)
        values = hidden.new_empty(head.rows, len(targets), dtype=torch.float32)
        ctx.head, ctx.kept, ctx.trained = head, {}, any(ctx.needs_input_grad[1:3])
        # A token's gradient has a direction that the loss only scales, so a frozen head never needs its logits again.
        direction = torch.empty_like(hidden) if backward and not ctx.trained else None
        kept = KEPT_CHUNKS * (2 if head.lesson else 1) * backward
        for number, rows in enumerate(_chunks(len(targets), matrix, head)):
            dtype = hidden.dtype if direction is not None or number < kept else None
            values[:, rows], to_logits = _read_chunk(project(hidden[rows]), targets, rows, head, dtype)
            if direction is not None and to_logits is not None:
                direction[rows] = to_logits @ matrix
            else:
                ctx.kept[number] = to_logits
            del to_logits
        ctx.save_for_backward(*((hidden, weight, bias, targets) if ctx.trained else (direction,)))
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        head = ctx.head
        scale = (gradient[DIVERGENCE] if head.lesson else -gradient[LOGP])[:, None]
        if not ctx.trained:
            (direction,) = ctx.saved_tensors
            return (scale * direction).to(direction.dtype), None, None, None, None, None
        hidden, weight, bias, targets = ctx.saved_tensors
        matrix = weight.to(hidden.dtype)
        project = fp32_projection(matrix, bias)
        to_hidden, to_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        to_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for number, rows in enumerate(_chunks(len(targets), matrix, head)):
            to_logits = ctx.kept.pop(number, None)
            if to_logits is None:
                _, to_logits = _read_chunk(project(hidden[rows]), targets, rows, head, hidden.dtype)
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


def logits_from(states: Tensor, layer: tuple[Tensor, Tensor | None] | None, head: Head) -> Callable[[slice], Tensor]:
    """Computes some rows of a model's final logits from its weight and bias. With no `layer`, `states` are those."""
    if not layer:
        return lambda rows: states[rows].to(torch.float32, copy=True)
    project = fp32_projection(*layer)

    def logits(rows: slice) -> Tensor:
        found = project(states[rows].to(layer[0].dtype))
        found = found if head.scale == 1 else found.mul_(head.scale)
        return found.div_(head.softcap).tanh_().mul_(head.softcap) if head.softcap else found

    return logits
