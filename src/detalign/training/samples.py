"""A few answers from before and after training, so that a person can see what it changed."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from detalign.config.generation import Sampling
from detalign.config.hyperparameters import Hyperparameters
from detalign.data.identity import prompt_key
from detalign.data.images.ids import has_images
from detalign.data.prepare import PreparedData
from detalign.generation.generator import complete
from detalign.generation.judges.base import Response
from detalign.generation.sampler import Sampler
from detalign.methods.records import Ids
from detalign.models.scorer import Scorer
from detalign.runtime.storage.formats import ARTIFACT
from detalign.training.checkpoints.artifacts import Artifacts

FILE = "samples.json"

Sample = dict[str, Any]
"""Its `prompt`, the answers `before` and `after`, and the `thumbnails` of any images."""


def samples_in(artifacts: Artifacts) -> list[Sample]:
    return json.loads(artifacts.files[FILE])["samples"] if FILE in artifacts.files else []


def as_file(samples: list[Sample]) -> str:
    return json.dumps(ARTIFACT.stamped({"samples": samples}), indent=2) + "\n"


def compared_samples(compared: Iterable[tuple[Response, Response]], count: int) -> list[Sample]:
    """Of a validation's answers, before and after, the first to each of its first prompts.

    So what a person reads is what the metrics and the flags have counted.
    """
    samples: dict[int, Sample] = {}
    for before, after in compared:
        prompt = before.prompt
        asked = [turn.text for turn in prompt.conversation.prompt if turn.role == "user"] or [prompt.text]
        shown: Sample = {
            "prompt": asked[-1].strip(),
            "before": before.completion.whole,
            "after": after.completion.whole,
        }
        if len(samples) < count:
            samples.setdefault(prompt.key, shown | ({"thumbnails": prompt.thumbnails} if prompt.images else {}))
    return list(samples.values())


class TextSamples:
    """For data that has no prompts, so that validation compares no answers: the model goes on from half of a text.

    It is a part of each checkpoint. Only one that may be the result gets the trained model's samples.
    """

    def __init__(
        self, hp: Hyperparameters, data: PreparedData, scorer: Scorer, tokenizer: Any, artifacts: Artifacts
    ) -> None:
        self._scorer, self._tokenizer, self._artifacts = scorer, tokenizer, artifacts
        self._starts = list(itertools.islice(_distinct_starts(data), hp.samples))
        self._texts = [tokenizer.decode(ids.tolist(), skip_special_tokens=True).strip() for ids in self._starts]
        budget = hp.generation.max_tokens_per_batch
        self._greedy = Sampling(max_new_tokens=hp.sample_max_new_tokens, temperature=0, max_tokens_per_batch=budget)

    def answer_before_training(self) -> None:
        self._record(self._answer(), [None] * len(self._texts))

    def save(self, folder: Path, is_result: bool) -> None:
        before = {sample["prompt"]: sample["before"] for sample in samples_in(self._artifacts)}
        after = self._answer() if is_result else [None] * len(self._texts)
        self._record([before.get(text) for text in self._texts], after)  # `samples` may have changed in a resume

    def _answer(self) -> list[Any]:
        with self._artifacts.timing("judging"):
            answers = complete(Sampler(self._scorer, self._tokenizer), self._starts, self._greedy)
        return [answer.whole for (answer,) in answers]

    def _record(self, before: list[Any], after: list[Any]) -> None:
        rows = zip(self._texts, before, after, strict=True)
        self._artifacts.files[FILE] = as_file([{"prompt": a, "before": b, "after": c} for a, b, c in rows])


def _distinct_starts(data: PreparedData) -> Iterator[Ids]:
    """The first half of each held-out text. A text that is trained whole has only its first token as its prompt."""
    seen = set()
    for example in (split.stored.example(index) for split in data.source_splits for index in split.eval):
        ids = np.concatenate([example.prompt, *(answer.ids for answer in example.answers[:1])])
        start = ids[: (len(ids) + 1) // 2] if len(example.prompt) == 1 else example.prompt
        if not has_images(ids) and (key := prompt_key(start)) not in seen:
            seen.add(key)
            yield start
