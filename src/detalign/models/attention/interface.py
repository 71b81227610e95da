"""The attention function that transformers' models are switched to for a packed row."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from detalign.data.packing.batch import PackedRow
from detalign.models.attention.image_blocks import sees_whole_images, with_whole_images
from detalign.models.attention.kernel import AttentionLayer, AttentionOptions, Kernel
from detalign.runtime.distributed.sequence_parallel import SequenceGroup

PACKED = "detalign_packed"

# What models pass down to every layer, and has no bearing on attention.
_HARMLESS = {"position_ids", "use_cache", "output_router_logits", "output_attentions", "output_hidden_states"}


@dataclass
class AttentionTrace:
    """What the layers asked for during one forward pass."""

    layers: list[AttentionLayer] = field(default_factory=list)
    """Those that a kernel ran."""
    options: list[AttentionOptions] = field(default_factory=list)
    """Of all, with those that attend to whole sequences."""
    unsupported: set[str] = field(default_factory=set)


class Packing:
    """What a forward pass hands down to its layers. Not a dataclass, for the reason that Batch is not."""

    def __init__(
        self,
        row: PackedRow,
        kernel: Kernel | None,
        sequence_group: SequenceGroup | None,
        trace: AttentionTrace | None,
        spare_padding: int | None = None,
    ) -> None:
        self.row, self.kernel, self.sequence_group, self.trace = row, kernel, sequence_group, trace
        self.spare_padding = spare_padding

    def for_whole_sequences(self, traced: bool) -> "Packing":
        """For an attention layer that is given a padded batch in place of the row."""
        return Packing(self.row, None, None, self.trace if traced else None)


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
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head size], and returns [1, tokens, heads, head size]."""
    options = AttentionOptions(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout, _chunk_of(module))
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave them in fp32
    group, trace, kernel = packing.sequence_group, packing.trace, packing.kernel
    if group:
        query, key, value = group.split_heads(query, key, value)
        s_aux = None if s_aux is None else s_aux.chunk(group.size)[group.rank]
    if trace:
        # Nothing is raised here: an error in the middle of a sharded forward pass would leave its hooks half run.
        trace.options.append(options)
        if not others.pop("is_causal", getattr(module, "is_causal", True)):
            trace.unsupported.add("its attention is not causal")
        if kernel:
            sizes = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
            trace.layers.append(AttentionLayer(*sizes, value.dtype, options, s_aux is not None))
            unread = others | {"attention_mask": attention_mask}
        else:  # the mask holds what `indices` does
            unread = others | {"indices": None, "s_aux": s_aux, "softcap": softcap}
            unread |= {"sliding_window": sliding_window, "attention_chunk_size": options.chunk}
        names = (name for name, given in unread.items() if given is not None and name not in _HARMLESS)
        trace.unsupported |= {f"its attention takes `{name}`" for name in names}
    if kernel is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout=dropout, scaling=scaling)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = kernel(query, key, value, packing.row, options, s_aux)
    if packing.row.image_blocks and sees_whole_images(module, options):
        output = with_whole_images(output, query, key, value, packing.row, options)
    return (group.split_tokens(output[None]) if group else output[None]), None


def _chunk_of(module: Any) -> int | None:
    """transformers puts the chunks into the mask, and tells attention nothing of them."""
    size = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    return size if size and module.config.layer_types[module.layer_idx] == "chunked_attention" else None


AttentionInterface.register(PACKED, _packed_attention)
