"""Prompts that start alike, such as the histories of one prompt's answers, whose common tokens are computed once.

A batch is computed in two passes: its distinct starts, and then the last tokens of each row on top of those.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer

from detalign.data.conversation import common_length
from detalign.methods.records import Ids
from detalign.models.classes import is_multimodal

_MOST_WORK = 0.7
"""As a share of one pass. Above it, the second pass and the copying are not worth it."""
_TRIES = 16


class SharedStarts(NamedTuple):
    tail: int
    """How many of each row's last tokens are its own."""
    starts: list[Ids]
    sources: list[int]
    """For each row, the start that begins with all its other tokens."""

    def cache(self, computed: Any, prompts: Sequence[Ids]) -> DynamicCache:
        """The rows' keys and values before their tails, from those of the starts. Both are padded on the left."""
        width, cache = max(map(len, self.starts)), DynamicCache()
        shifts = [len(one) - self.tail - len(self.starts[at]) for one, at in zip(prompts, self.sources, strict=True)]
        columns = (torch.arange(width) + torch.tensor(shifts)[:, None]).clamp(min=0)
        rows = torch.tensor(self.sources)[:, None]
        for index, layer in enumerate(computed.layers):
            keys, values = (states[rows, :, columns].transpose(1, 2) for states in (layer.keys, layer.values))
            cache.update(keys, values, index)
        return cache


def can_share_starts(model: Any) -> bool:
    """Whether a token's state is its keys and values, and those depend on nothing but the tokens before it."""
    config = model.config
    if not model.is_backend_compatible() or is_multimodal(config):
        return False
    follows_length = any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope"))
    return not follows_length and {type(layer) for layer in DynamicCache(config=config).layers} == {DynamicLayer}


def shared_starts(prompts: Sequence[Ids]) -> SharedStarts | None:
    """The split with the fewest padded tokens. None if they share too little."""
    width, in_order = max(map(len, prompts)), sorted(prompt.tolist() for prompt in prompts)
    own = sorted(max(len(a), len(b)) - common_length(a, b) or 1 for a, b in itertools.pairwise(in_order))
    tails = {tail for tail in own[:: -max(len(own) // _TRIES, 1)] if tail < width}

    def work(split: SharedStarts) -> int:
        return len(split.starts) * (width - split.tail) + len(prompts) * split.tail

    best = min((_split(prompts, tail) for tail in sorted(tails)), key=work, default=None)
    return best if best and work(best) <= _MOST_WORK * len(prompts) * width else None


def _split(prompts: Sequence[Ids], tail: int) -> SharedStarts:
    heads = [prompt[:-tail] for prompt in prompts]
    starts, sources, last = list[Ids](), [0] * len(prompts), None
    # In this order a head follows those that begin with it.
    for head, row in sorted(((head.tobytes(), row) for row, head in enumerate(heads)), reverse=True):
        if last is None or not last.startswith(head):
            starts.append(heads[row])
            last = head
        sources[row] = len(starts) - 1
    return SharedStarts(tail, starts, sources)
