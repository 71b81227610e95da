"""Hashes of what a row teaches a model to answer, by which a verdict knows the prompts that were trained on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detalign.data.conversation import Conversation, Turn
from detalign.data.identity import key_of, prompt_key
from detalign.data.images.linking import most_linked
from detalign.data.tokenize.outcome import RowOutcome

QUESTION = np.dtype([("row", "u8"), ("whole", "u8"), ("bare", "u8"), ("image", "u8")])
"""The key by which a row is held out, that of all before one of its answers, the same without system turns, and that
of one of the row's images, or 0."""

Question = tuple[int, int, int, int]

_MOST_SYSTEM_PROMPTS = 3


def keys_of(asked: list[Turn]) -> tuple[int, int]:
    whole, bare = prompt_key(asked), [turn for turn in asked if turn.role != "system"]
    return whole, prompt_key(bare) if 0 < len(bare) < len(asked) else whole


def image_keys(conversation: Conversation) -> set[int]:
    return {key_of(image.sha256) for image in conversation.images}


def before_each_answer(turns: list[Turn], first: int = 1) -> list[list[Turn]]:
    return [turns[:end] for end in range(first, len(turns)) if turns[end].role == "assistant"]


def questions_in(outcome: RowOutcome) -> list[Question]:
    """One for each assistant turn of a row's answers, one for its prompt as token ids, and one for each image."""
    if not outcome.stored:
        return []
    as_ids = prompt_key(outcome.stored[0].example.prompt)
    found = {(outcome.prompt_key, outcome.prompt_key)}
    if (conversation := outcome.conversation) and (prompt := conversation.prompt):
        later = (asked for one in conversation.answers for asked in before_each_answer(prompt + one, len(prompt) + 1))
        found = set(map(keys_of, [prompt, *later]))
    questions = [(outcome.prompt_key, *keys, 0) for keys in sorted(found | {(as_ids, as_ids)})]
    images = sorted(image_keys(conversation)) if conversation else []
    return questions + [(outcome.prompt_key, as_ids, as_ids, image) for image in images]


def distinctive_keys(questions: NDArray[Any] | Iterable[Question]) -> NDArray[np.uint64]:
    """Where many system prompts share one user's turn, the system prompt is the question, and the turn says nothing."""
    table = np.array(questions if isinstance(questions, np.ndarray) else list(questions), QUESTION)
    whole, first = np.unique(table["whole"], return_index=True)
    bare, counts = np.unique(table["bare"][first], return_counts=True)
    return np.unique(np.concatenate([whole, bare[counts <= _MOST_SYSTEM_PROMPTS], _distinctive_images(table)]))


def _distinctive_images(table: NDArray[Any]) -> NDArray[np.uint64]:
    """What a model has learnt about a picture may answer a new question about it."""
    shown = table[table["image"] != 0]
    once_a_prompt = np.unique(np.stack([shown["row"], shown["image"]], 1), axis=0)
    images, counts = np.unique(once_a_prompt[:, 1], return_counts=True)
    return images[counts <= most_linked(len(np.unique(table["row"])))]
