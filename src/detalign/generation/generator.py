"""What samples answers, and the one function through which every prompt is answered."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from detalign.config.generation import Sampling
from detalign.data.identity import prefix_identity
from detalign.data.tokenize.tokenizer import stop_token_ids
from detalign.generation.completion import Completion, CompletionReader, Schemas
from detalign.methods.records import Ids
from detalign.models.scorer import Scorer

Progress = Callable[[int], None]
"""It is told how many prompts are done."""


class SampledTokens(NamedTuple):
    ids: list[int]
    """With the token that ended the turn, if one did."""
    logps: list[float] | None = None
    """Of each token at the sampling temperature, and before `top_p` cuts. For greedy answers, at temperature 1."""


class Generator(Protocol):
    """Tokens in, tokens out. All ranks make each call with the same arguments, and all get the whole result."""

    @property
    def reader(self) -> CompletionReader:
        """Knows the model's tokenizer, and the tokens at which its answers stop."""

    def sample(
        self, prompts: Sequence[Ids], sampling: Sampling, keys: Sequence[int], logps: bool, progress: Progress
    ) -> list[list[SampledTokens]]:
        """The answers to each prompt. Their randomness comes from the seed and the prompt's key alone."""

    def take_weights(self, policy: Scorer) -> None:
        """Later answers come from the weights that `policy` has now. Call it after each update."""


def complete(
    generator: Generator,
    prompts: Sequence[Ids],
    sampling: Sampling,
    keys: Sequence[int] | None = None,
    logps: bool = False,
    progress: Progress = lambda done: None,
    tools: Sequence[Schemas] | None = None,
) -> list[list[Completion]]:
    """The answers to each prompt. Prompts with equal `keys`, by default a hash of their ids, get equal noise.

    `tools` has each prompt's, where the calls are going to be run.
    """
    if not prompts:
        return []
    sampled = generator.sample(prompts, sampling, keys or list(map(_hash, prompts)), logps, progress)
    return [
        [generator.reader.read(prompt, one.ids, one.logps, schemas) for one in answers]
        for prompt, answers, schemas in zip(prompts, sampled, tools or [None] * len(prompts), strict=True)
    ]


def stop_tokens(generation_config: Any, tokenizer: Any) -> set[int]:
    """The model's own, and the template's end of turn, which a base model's generation config knows nothing of."""
    known = generation_config.eos_token_id
    return {*stop_token_ids(tokenizer), *(known if isinstance(known, list) else [known])} - {None}


def _hash(ids: Ids) -> int:
    return int.from_bytes(hashlib.blake2b(prefix_identity(np.asarray(ids)).tobytes(), digest_size=8).digest())
