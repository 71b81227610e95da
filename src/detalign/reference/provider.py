"""Gives a DPO trial its reference, in whichever way its hyperparameters ask."""

import functools
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from detalign.config.hyperparameters import DpoHyperparameters
from detalign.distributed import ranks
from detalign.errors import DetalignError
from detalign.files import hash_value
from detalign.models.factory import ModelFactory
from detalign.models.probe import choose_layout, tolerance
from detalign.models.scorer import Scorer
from detalign.packing.batch import Batch
from detalign.records import Example, Examples
from detalign.reference import stored
from detalign.reference.live import LiveScores
from detalign.sources import ModelSource
from detalign.storage.cache import Entry
from detalign.terminal import notice

ReferenceScores = Callable[[Sequence[int], Sequence[Example], Batch], Tensor]

_VERSION = 1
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


def check_agreement(policy: Scorer, reference: ReferenceScores, index: int, example: Example) -> None:
    """Before the first update the policy is the reference, so any difference would be trained on as a preference."""
    batch = policy.batch([example])
    with policy.evaluating():
        gap = float((policy(batch).logps - reference([index], [example], batch)).abs().sum()) / batch.is_token.sum()
    gap = max(ranks.gather(gap))
    if not gap <= tolerance(policy):
        raise DetalignError(
            f"Before any training, the policy's and the reference's log-probs differ by {gap:.3g} a token on "
            f"{example.origin}, so the first loss would not be that of equal models. Either the cached scores are "
            "stale, because the model's code or a library changed (`detalign cache prune` removes them), or the model "
            "is random even in evaluation mode, or its scores depend on the other rows of a batch (`packing: false` "
            "with `precompute_ref_log_probs: false` gives both the same batches)."
        )
