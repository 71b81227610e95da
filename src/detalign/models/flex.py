"""The CUDA back end of packed attention. FlexAttention is the one fused kernel with fp32, windows and soft caps."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from detalign.packing.batch import PackedRow

BLOCK = 128
"""Rows on CUDA are filled up to a multiple of this."""


@functools.cache
def _compiled() -> Callable[..., Any]:
    # Each of these is a graph of its own: gradients on or off, a soft cap or none, and a row of one block.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return torch.compile(flex_attention)


def block_mask(row: PackedRow, window: int | None, device: torch.device) -> BlockMask:
    """Finds the blocks to visit from each block's extremes, so that the square of the row is never built."""
    reach = window or row.length
    positions, ends = row.positions.reshape(-1, BLOCK), row.ends.reshape(-1, BLOCK)
    starts = np.arange(0, row.length, BLOCK)[:, None]  # queries go down, and keys across
    some = (starts >= starts.T) & (ends.max(1) > starts) & (positions.min(1)[:, None] - positions.max(1) < reach)
    every = (
        (starts > starts.T) & (ends.min(1) >= starts + BLOCK) & (positions.max(1)[:, None] - positions.min(1) < reach)
    )

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.int32)).to(device, non_blocking=True)

    def listed(blocks: np.ndarray) -> tuple[Tensor, Tensor]:
        return tensor(blocks.sum(1)[None, None]), tensor(np.argsort(~blocks, axis=1, kind="stable")[None, None])

    # The window is folded into a tensor, so that layers with and without one run the same kernel.
    end, position, earliest = tensor(row.ends), tensor(row.positions), tensor(row.positions - reach)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end[key]) & (position[key] > earliest[query])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees)


@functools.cache
def _capped(softcap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: (score / softcap).tanh() * softcap


def flex_attend(
    query: Tensor, key: Tensor, value: Tensor, row: PackedRow, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    if ("flex", window) not in row.memo:
        row.memo["flex", window] = block_mask(row, window, query.device)
    score_mod = _capped(softcap) if softcap else None
    return _compiled()(query, key, value, score_mod, row.memo["flex", window], scale=scale, enable_gqa=True)
