"""The attention function that transformers' models are switched to for a packed row."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from detalign.distributed.sequence_parallel import SequenceGroup
from detalign.models.attention.kernel import AttentionLayer, AttentionOptions, Kernel
from detalign.packing.batch import PackedRow

PACKED = "detalign_packed"

# What models pass down to every layer, and has no bearing on attention.
_HARMLESS = {"position_ids", "use_cache", "output_router_logits", "output_attentions", "output_hidden_states"}


@dataclass
class AttentionTrace:
    """What the layers asked for during one forward pass."""

    layers: list[AttentionLayer] = field(default_factory=list)
    unsupported: set[str] = field(default_factory=set)


class Packing:
    """What a forward pass hands down to its attention layers. Not a dataclass, for the reason that Batch is not."""

    def __init__(
        self, row: PackedRow, kernel: Kernel, sequence_group: SequenceGroup | None, trace: AttentionTrace | None
    ) -> None:
        self.row, self.kernel, self.sequence_group, self.trace = row, kernel, sequence_group, trace


@torch.compiler.disable
def _packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]."""
    options = AttentionOptions(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave them in fp32
    group, trace = packing.sequence_group, packing.trace
    if group:
        query, key, value = group.split_heads(query, key, value)
    if trace:
        # Nothing is raised here: an error in the middle of a sharded forward pass would leave its hooks half run.
        sizes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        trace.layers.append(AttentionLayer(*sizes, value.dtype, options))
        if not others.pop("is_causal", getattr(module, "is_causal", True)):
            trace.unsupported.add("its attention is not causal")
        for name, given in (others | {"attention_mask": attention_mask}).items():
            if given is not None and name not in _HARMLESS:
                trace.unsupported.add(f"its attention takes `{name}`")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = packing.kernel(query, key, value, packing.row, options).unsqueeze(0)
    return (group.split_tokens(output) if group else output), None


AttentionInterface.register(PACKED, _packed_attention)
