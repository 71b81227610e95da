"""The quickstart's judge. Write your own beside it: see docs/judging.md."""

import re
from collections import Counter


def word_overlap(completions: list[str], chosen: list[str], **other_columns: list) -> list[float]:
    """The F1 score of each answer's words against those of its row's `chosen` answer. It knows nothing of meaning."""
    scores = []
    for answer, expected in zip(completions, chosen, strict=True):
        said, wanted = (Counter(re.findall(r"\w+", text.lower())) for text in (answer, expected))
        scores.append(2 * (said & wanted).total() / max(said.total() + wanted.total(), 1))
    return scores
