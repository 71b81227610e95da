"""Attention in both directions within an image, as Gemma has it. The kernels are causal, so those rows are replaced."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from detalign.data.packing.batch import PackedRow
from detalign.models.attention.kernel import AttentionOptions
from detalign.models.attention.shared_keys import gather_tokens


def sees_whole_images(module: Any, options: AttentionOptions) -> bool:
    """transformers puts this into the mask alone. The probe finds a rule that is missing here."""
    config = getattr(module, "config", None)
    if getattr(config, "use_bidirectional_attention", None) == "vision":  # the larger Gemma 4s
        return options.window is not None
    return getattr(config, "model_type", None) == "gemma3_text"


def with_whole_images(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, row: PackedRow, options: AttentionOptions
) -> Tensor:
    """All are [tokens, heads, head size]. A window limits only how far a token looks back."""
    if (name := ("images", options.window)) not in row.masks:
        row.masks[name] = _Blocks(row, options.window, query.device)
    blocks = row.masks[name]
    queries = query.index_select(0, blocks.queries).transpose(0, 1)[None].split(blocks.query_counts, 2)
    keys, values = (
        gather_tokens(states, blocks.keys).transpose(0, 1)[None].split(blocks.key_counts, 2) for states in (key, value)
    )
    found = [
        scaled_dot_product_attention(*block, options.dropout, scale=options.scale, enable_gqa=True)[0]
        for block in zip(queries, keys, values, blocks.masks, strict=True)
    ]
    return output.index_copy(0, blocks.queries, torch.cat(found, 1).transpose(0, 1).to(output.dtype))


class _Blocks:
    def __init__(self, row: PackedRow, window: int | None, device: torch.device) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        def mask(queries: int, keys: int) -> Tensor | None:
            distance = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
            return tensor(distance < window) if window and keys > window else None

        self.query_counts = [count for count, _ in row.image_blocks]
        seen = [path[-(count + window - 1) :] if window else path for count, path in row.image_blocks]
        self.key_counts = list(map(len, seen))
        self.queries = tensor(np.concatenate([path[-count:] for count, path in row.image_blocks]))
        self.keys = tensor(np.concatenate(seen))
        self.masks = list(map(mask, self.query_counts, self.key_counts))
