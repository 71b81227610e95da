"""Scoring examples without gradients: for the reference, validation, judges, `detalign eval` and `detalign score`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from detalign.config.generation import SCORING_TOKENS
from detalign.data.packing import planning
from detalign.methods.records import Example
from detalign.models.image_probe import expect_images
from detalign.models.scorer import Scorer, Scores
from detalign.runtime.distributed.shards import reshard

CHUNK = 64
"""Examples that each rank plans together. A chunk is also what a killed reference pass has to repeat."""

ExampleScores = list[NDArray[np.float32]]
"""For each answer of an example, its tokens' log-probs, or its one reward."""


def my_micro_batches(scorer: Scorer, examples: Sequence[Example], budget: int) -> list[planning.MicroBatch]:
    expect_images(scorer, examples)
    placement = scorer.placement
    at_once = placement.data_ranks * placement.split.pp  # each stage needs one to work on
    groups = planning.by_tokens(examples, budget, scorer.layout.packed, at_once)
    return planning.share_of(groups, examples, placement.data_rank, placement.data_ranks)


def my_scores(scorer: Scorer, examples: Sequence[Example], budget: int) -> Iterator[tuple[planning.MicroBatch, Scores]]:
    plan = my_micro_batches(scorer, examples, budget)
    batches = (scorer.batch([examples[index] for index in indices]) for indices, _ in plan)
    return zip(plan, scorer.each(batches), strict=True)


def score_examples(scorer: Scorer, examples: Sequence[Example], budget: int = SCORING_TOKENS) -> list[ExampleScores]:
    """All ranks must call it. They share the work, and all get all the scores."""
    mine: dict[int, ExampleScores] = {}
    with scorer.evaluating():
        for (indices, counts), scores in my_scores(scorer, examples, budget):
            if scorer.is_reward_model:
                values = iter(scores.rewards.cpu().numpy()[:, None])
            else:
                rows = zip(scores.logps.cpu().numpy(), scores.batch.is_token, strict=True)
                values = (row[real] for row, real in rows)
            if counts:
                mine |= {index: [next(values) for _ in examples[index].answers] for index in indices}
    reshard(scorer.model)
    found = {index: values for part in scorer.placement.gather(mine) for index, values in part.items()}
    return [found[index] for index in range(len(examples))]


def score_in_chunks(scorer: Scorer, examples: Iterable[Example]) -> Iterator[ExampleScores]:
    """For more examples than memory holds, or to show progress."""
    remaining = iter(examples)
    while chunk := list(itertools.islice(remaining, CHUNK)):
        yield from score_examples(scorer, chunk)
