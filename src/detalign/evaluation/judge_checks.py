"""Whether a judge can be trusted on some prompts: what it learnt from, and how it ranks labelled pairs."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.files import hash_value
from detalign.config.judge import JudgeSettings
from detalign.data.identity import prompt_key
from detalign.data.prompts import Asked, NoPrompts, Prompt, SkippedRow, choose, encode_prompts, independent_keys
from detalign.data.read.part import Part
from detalign.data.scoring import pairs_at
from detalign.data.tokenize.encoding import Encoder
from detalign.data.tokenize.tokenizer import stop_token_ids, tokenizer_fingerprint
from detalign.evaluation.conditions import Accuracy, Conditions
from detalign.evaluation.lineage import Lineage, lineage_of
from detalign.generation.completion import CompletionReader
from detalign.generation.judges.base import Judge, Response
from detalign.generation.judges.identity import fallible_parts
from detalign.methods.records import Example, Ids
from detalign.runtime.distributed import ranks
from detalign.runtime.sources import resolve
from detalign.runtime.storage.cache import Entry
from detalign.runtime.storage.scored_by import named_judge
from detalign.runtime.storage.shared import computed_once

FEWEST_PAIRS = 8
"""Fewer could not show that even a perfect judge is better than chance."""


@dataclass
class UnseenPrompts:
    """Passes the prompts that none of these models was trained on, and counts the others."""

    lineages: Sequence[Lineage]
    left_out: set[int] = field(default_factory=set)

    def __call__(self, prompt: Prompt, ids: Ids | None = None) -> bool:
        """With `ids`, it also finds a prompt that was trained on as a row of token ids."""
        keys = prompt.training_keys | (set() if ids is None else {prompt_key(ids)})
        if seen := any(lineage.trained_on.has_any(keys) for lineage in self.lineages):
            self.left_out.add(prompt.key)
        return not seen

    def choose(self, rows: Iterable[Prompt | SkippedRow], most: int, name: str) -> list[Prompt]:
        """Empty if all the rows' prompts were trained on."""
        try:
            return choose((row for row in rows if isinstance(row, SkippedRow) or self(row)), most, name)
        except NoPrompts:
            if self.left_out:
                return []
            raise

    def encoded(self, prompts: Sequence[Prompt], encoders: Sequence[Encoder], answer_tokens: int) -> list[Asked]:
        """Those that every encoder takes, and that are unseen as token ids too."""
        usable = (one for one in encode_prompts(prompts, encoders, answer_tokens) if isinstance(one, Asked))
        return [one for one in usable if all(self(one.prompt, ids) for ids in one.ids)]

    def none_left(self, name: str, fix: str) -> InputError:
        return InputError(
            f"All {len(self.left_out):,} prompts of {name} were trained on, or show images that were, by a model of "
            f"the comparison or by the reward model that judges. A win on them would mean nothing. {fix}"
        )


@dataclass(frozen=True)
class JudgeHistory:
    lineages: list[Lineage]
    """Of its reward models."""
    fallible: set[str]
    """The names of its reward models and endpoints."""

    @classmethod
    def of(cls, judge: JudgeSettings | None, cache: Path) -> "JudgeHistory":
        """All ranks must call it. It does not open the judge."""
        parts = fallible_parts(judge)
        models = (resolve(part.name, cache, pins=part.pins) for part in parts if part.reward_model)
        lineages = ranks.on_rank_zero(lambda: [lineage_of(model, cache) for model in models])
        return cls(lineages, {part.name for part in parts})

    def conditions(self, judge: Judge | None, model: Lineage) -> Conditions:
        """Those that follow from how the judge and the model were trained."""
        parts = [part for part in judge.parts if part.name in self.fallible] if judge else []
        identities = {known for part in parts for known in (part.identity, named_judge(part.name))}
        return Conditions(
            reward_models=[lineage.accuracy for lineage in self.lineages if lineage.is_ours],
            trained_against=bool(identities & model.trained_against),
        )


def agreement(
    judge: Judge,
    history: JudgeHistory,
    prompts: Sequence[Prompt],
    parts: Sequence[Part],
    encoder: Encoder,
    tokenizer: Any,
    cache: Path,
) -> Accuracy | None:
    """On one pair from each of those prompts' rows. None if they have too few. All ranks must call it."""
    if len(prompts) < FEWEST_PAIRS:
        return None

    def key() -> str:
        data = [(part.content_key(), part.source.cache_key()) for part in parts]
        asked = [one.key for one in prompts]
        reading = [how for part in judge.parts for how in part.how_it_reads(prompts)]
        return hash_value([judge.identity, tokenizer_fingerprint(tokenizer), data, asked, *reading])

    def compute() -> list[tuple[int, float]]:
        chosen, rejected = ranks.on_rank_zero(lambda: _labelled(prompts, parts, encoder, tokenizer))
        judgements = judge.compare(chosen, rejected) if len(chosen) >= FEWEST_PAIRS else []
        return [(chosen[at].prompt.key, one.win) for at, one in enumerate(judgements) if one.win is not None]

    entry = Entry(cache, "judge-scores", ranks.on_rank_zero(key)[:32])
    wins = computed_once(entry, compute, {"model": judge.name, "examples": len(prompts)})
    if len(wins) < FEWEST_PAIRS:
        return None
    keys = [key for prompt in prompts for key in prompt.training_keys]
    looks = math.prod(lineage.looks_on(keys) for lineage in history.lineages)
    independent = independent_keys(prompts)
    return Accuracy.of([independent[key] for key, _ in wins], [win for _, win in wins], looks)


def _labelled(
    prompts: Sequence[Prompt], parts: Sequence[Part], encoder: Encoder, tokenizer: Any
) -> tuple[list[Response], list[Response]]:
    """The chosen and the rejected answers, as if the model had written them."""
    by_origin, pairs = {prompt.origin: prompt for prompt in prompts}, defaultdict[str, list[Example]](list)
    for part in parts:
        with contextlib.suppress(InputError):  # the data of SFT, or prompts alone, need not read as pairs
            for pair in pairs_at(part, encoder, by_origin, quiet=True):
                pairs[pair.origin].append(pair)
    stops = set(stop_token_ids(tokenizer))
    reader, sides = CompletionReader(tokenizer, stops), (list[Response](), list[Response]())
    for origin, own in pairs.items():
        prompt = by_origin[origin]
        pair = own[prompt.key % len(own)]
        for side, answer in zip(sides, pair.answers, strict=True):
            ids = answer.ids.tolist()
            end = next((at + 1 for at, token in enumerate(ids) if token in stops), len(ids))
            side.append(Response(prompt, reader.read(pair.prompt, ids[:end])))
    return sides
