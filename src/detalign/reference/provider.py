"""Gives a DPO trial its reference, in whichever way its hyperparameters ask."""

import functools
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from detalign.config.hyperparameters import DpoHyperparameters
from detalign.distributed import ranks
from detalign.files import hash_value
from detalign.models.factory import ModelFactory
from detalign.models.probe import choose_layout
from detalign.models.scorer import Scorer
from detalign.records import Examples
from detalign.reference import stored
from detalign.reference.agreement import ReferenceScores
from detalign.reference.live import LiveScores
from detalign.sources import ModelSource
from detalign.storage.cache import Entry
from detalign.terminal import notice

_VERSION = 2
"""Raise it when the stored values would change."""


@dataclass(frozen=True)
class Reference:
    kind: Literal["computed", "cached", "live", "none"]
    train: ReferenceScores | None = None
    eval: ReferenceScores | None = None


def _probed(model: Any, start: ModelFactory, max_length: int) -> Scorer:
    scorer = Scorer(model, start.placement)
    choose_layout(scorer, start.hp.packing, max_length, training=False)
    return scorer


def precomputed(
    start: ModelFactory,
    source: ModelSource,
    splits: Sequence[Examples],
    max_length: int,
    budget: int,
    should_stop: Callable[[], object],
) -> Reference:
    """Loads the model only if the cache lacks a split, and frees it before the policy is loaded."""
    hp, placement = start.hp, start.placement
    model_key = ranks.on_rank_zero(source.fingerprint)  # by its files: in memory, ranks hold different bytes
    precision = [str(placement.weights_dtype), str(placement.compute_dtype), hp.quantization]
    scorer = functools.cache(lambda: _probed(start.reference(source), start, max_length))
    computed = False
    scores: list[ReferenceScores | None] = []
    for examples in splits:
        if not len(examples):
            scores.append(None)
            continue
        key = hash_value([_VERSION, model_key, len(start.tokenizer), precision, examples.fingerprint])
        entry = Entry(hp.cache, "reference", ranks.on_rank_zero(lambda: key))  # noqa: B023
        description: dict[str, object] = {"model": source.base_name, "examples": len(examples)}
        computed |= stored.fill(entry, examples, scorer, budget, should_stop, description)
        scores.append(stored.open_scores(entry))
    if computed:
        getattr(scorer().model, "destroy", lambda: None)()  # a DeepSpeed engine holds on to its model
        scorer.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
    else:
        notice("Reference scores come from the cache.")
    return Reference("computed" if computed else "cached", *scores)


def live(start: ModelFactory, source: ModelSource, policy: Any, scorer: Scorer, max_length: int) -> Reference:
    hp = start.hp
    assert isinstance(hp, DpoHyperparameters)
    if hp.sync_ref_model:
        scores = LiveScores(_probed(start.frozen(start.policy()), start, max_length))
    elif hp.lora and source is start.source and not source.adapter:
        scores = LiveScores(scorer, policy.disable_adapter)
    else:
        scores = LiveScores(_probed(start.reference(source), start, max_length))
    return Reference("live", scores, scores)
