"""What makes two prompts the same.

Everything that asks goes by `prefix_identity`: the held-out split, repeats, the prompts that a verdict leaves out, the
sampler's noise, the packed row and the keys of caches. Token ids hold their images' hashes (see
images/ids.py).

Stored runs depend on the values: they decide what is held out and what is sampled.
"""

import hashlib
from typing import Any, overload

import numpy as np

from detalign.data.conversation import Turn
from detalign.data.images.image import Image
from detalign.methods.records import Ids

TurnIdentity = tuple[str, str, Any]
"""The role, the content with the hash of each image, and the tool calls."""


@overload
def prefix_identity(prefix: list[Turn]) -> list[TurnIdentity]: ...
@overload
def prefix_identity(prefix: Ids) -> Ids: ...
def prefix_identity(prefix: list[Turn] | Ids) -> list[TurnIdentity] | Ids:
    """One item for each turn or token. Two prefixes are the same for as long as their items are equal."""
    if isinstance(prefix, np.ndarray):
        return prefix.astype(np.int32, copy=False)
    return [(turn.role, _content(turn).strip(), turn.extra.get("tool_calls")) for turn in prefix]


def _content(turn: Turn) -> str:
    return (
        turn.text
        if turn.is_text
        else "".join(f"<image {part.sha256}>" if isinstance(part, Image) else str(part) for part in turn.parts)
    )


def prompt_key(prompt: list[Turn] | Ids) -> int:
    """A hash of its identity. That of turns is the same under every tokenizer and limit."""
    if isinstance(prompt, np.ndarray):
        return key_of(prefix_identity(prompt).tolist(), None)
    return key_of(prefix_identity(prompt))


def key_of(*identities: Any) -> int:
    """A hash of 64 bits."""
    return int.from_bytes(hashlib.blake2b(repr(identities).encode(errors="replace"), digest_size=8).digest())
