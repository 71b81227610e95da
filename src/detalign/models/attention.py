"""Attention over a packed row, as a function that transformers' models can be switched to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from detalign.distributed.sequence_parallel import SequenceGroup
from detalign.models.flex import flex_attend
from detalign.packing.batch import PackedRow

PACKED = "detalign_packed"

# The least size of a block of queries on the CPU. Below that many lines PyTorch's kernel takes smaller, slower tiles.
_BLOCK_TOKENS, _BLOCK_LINES = 64, 192

# What models pass down to every layer, and has no bearing on attention.
_HARMLESS = {"position_ids", "use_cache", "output_router_logits", "output_attentions", "output_hidden_states"}


@dataclass(frozen=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


@dataclass
class Witness:
    """What the layers asked for during a probe."""

    layers: list[Rule] = field(default_factory=list)
    shapes: set[tuple[Rule, int, int, int, int, torch.dtype]] = field(default_factory=set)
    objections: set[str] = field(default_factory=set)


class Packing:
    """What a forward pass hands down to its attention layers."""

    def __init__(self, row: PackedRow, sequence_group: SequenceGroup | None, witness: Witness | None) -> None:
        self.row, self.sequence_group, self.witness = row, sequence_group, witness


def attend(query: Tensor, key: Tensor, value: Tensor, row: PackedRow, rule: Rule) -> Tensor:
    """Takes [1, heads, tokens, width], and returns [1, tokens, heads, width]."""
    if query.is_cuda:
        if rule.dropout:
            raise NotImplementedError("FlexAttention has no dropout")
        return flex_attend(query, key, value, row, rule.scale, rule.window, rule.softcap).transpose(1, 2)
    # One gather and one split for all spans: slicing each would give each a gradient as long as the row.
    if len(row.keys) > row.length:
        keys = torch.from_numpy(row.keys)
        key, value = (states.transpose(1, 2).index_select(1, keys).transpose(1, 2) for states in (key, value))
    seen = [span.shared + span.new for span in row.spans]
    # Heads that share their keys become neighbouring lines of one query, which makes the products larger.
    group = query.shape[1] // key.shape[1]
    lines = query.unflatten(1, (-1, group)).transpose(2, 3).flatten(2, 3)
    mask = _mask(row, rule.window, group, query.dtype)
    spans = lines.split([span.new * group for span in row.spans], 2), key.split(seen, 2), value.split(seen, 2)
    blocks = [block for q, k, v in zip(*spans, strict=True) for block in _attend_span(q, k, v, mask, group, rule)]
    return torch.cat([block.unflatten(2, (-1, group)).transpose(1, 2) for block in blocks], 1).flatten(2, 3)


def _mask(row: PackedRow, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
    """For a block of queries at the end of the longest path. Any other block's mask is its lower right corner."""
    if (window, group, dtype) not in row.memo:
        keys, queries = int(row.positions.max()) + 1, max(_BLOCK_TOKENS, math.ceil(_BLOCK_LINES / group))
        distance = torch.arange(keys - queries, keys).repeat_interleave(group)[:, None] - torch.arange(keys)
        hidden = (distance < 0) | (distance >= (window or keys))
        row.memo[window, group, dtype] = torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf)
    return row.memo[window, group, dtype]


def _attend_span(lines: Tensor, key: Tensor, value: Tensor, mask: Tensor, group: int, rule: Rule) -> Iterator[Tensor]:
    """Block by block, each with the keys that it can see, since the CPU's kernel computes what a mask hides."""
    end = key.shape[2] - lines.shape[2] // group
    for block in lines.split(len(mask), 2):
        start = max(0, end + 1 - rule.window) if rule.window else 0
        end += block.shape[2] // group
        keys, values, corner = key[:, :, start:end], value[:, :, start:end], mask[-block.shape[2] :, start - end :]
        if rule.softcap:
            scores = (block @ keys.mT * (rule.scale / rule.softcap)).tanh() * rule.softcap + corner
            yield drop(scores.softmax(-1, torch.float32).to(value.dtype), rule.dropout) @ values
        else:
            yield scaled_dot_product_attention(block, keys, values, corner, rule.dropout, scale=rule.scale)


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
    rule = Rule(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave them in fp32
    group, witness = packing.sequence_group, packing.witness
    if group:
        query, key, value = group.split_heads(query, key, value)
    if witness is None:
        output = attend(query, key, value, packing.row, rule)
    else:
        # Nothing is raised here: an error in the middle of a sharded forward pass would leave its hooks half run.
        witness.layers.append(rule)
        witness.shapes.add((rule, query.shape[1], key.shape[1], query.shape[3], value.shape[3], query.dtype))
        if not others.pop("is_causal", getattr(module, "is_causal", True)):
            witness.objections.add("its attention is not causal")
        for name, given in (others | {"attention_mask": attention_mask}).items():
            if given is not None and name not in _HARMLESS:
                witness.objections.add(f"its attention takes `{name}`")
        try:
            output = attend(query, key, value, packing.row, rule)
        except Exception as error:
            witness.objections.add(f"the attention kernel failed ({error})")
            output = value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])
    return (group.split_tokens(output) if group else output), None


AttentionInterface.register(PACKED, _packed_attention)
