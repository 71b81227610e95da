"""How far one model is ahead of another on the same examples or prompts, with a 95% confidence interval."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from detalign.data.images.linking import linked_by_images
from detalign.evaluation.comparison import Comparison
from detalign.evaluation.intervals import t_quantile

Predictions = Sequence[dict[str, Any]]

FEWEST_ROWS = 10
LOSSES = ("eval_loss", "eval_forward_kl", "eval_reverse_kl")
"""Means over the examples, of which less is better."""


@dataclass(frozen=True)
class Lead:
    metric: str
    difference: float
    low: float
    high: float
    examples: int
    counted: str = "examples"
    """What those are."""


def judged_lead(first: Comparison, second: Comparison, by_score: bool = False) -> Lead | None:
    """`first` minus `second`, in win rate or in score. None if they share too few prompts."""
    if not (found := first.lead_over(second, by_score)):
        return None
    lead, prompts = found
    return Lead("eval_score" if by_score else "eval_win_rate", lead.value, lead.low, lead.high, prompts, "prompts")


def paired_lead(first: Predictions, second: Predictions, metric: str, per_token: bool = False) -> Lead | None:
    """`first` minus `second`, in `metric` where that is a mean over examples, else in `eval_accuracy`.

    None unless both hold the same examples, and enough of them. Pairs from one row of the data (a ranked list) rise
    and fall together, so they count as one draw. So do examples about one image.
    """
    origins = [row["origin"] or row["index"] for row in first]
    if origins != [row["origin"] or row["index"] for row in second]:
        return None
    origins = linked_by_images(origins, (row.get("images", ()) for row in first))
    if len(set(origins)) < FEWEST_ROWS:
        return None
    key, weights = "correct", [float(row["tokens"]) if per_token else 1.0 for row in first]
    if metric in LOSSES and metric.removeprefix("eval_") in first[0]:
        key = metric.removeprefix("eval_")
    elif metric == "eval_balanced_accuracy" and "chosen_length" in first[0] and any(_balancing_weights(first)):
        weights = _balancing_weights(first)
    else:
        metric = "eval_accuracy"
    scale = sum(weight > 0 for weight in weights) / sum(weights)
    sums: dict[Any, float] = defaultdict(float)
    sizes: dict[Any, float] = defaultdict(float)
    for origin, weight, mine, theirs in zip(origins, weights, first, second, strict=True):
        sums[origin] += weight * scale * (mine[key] - theirs[key])
        sizes[origin] += weight * scale

    # Right-or-wrong outcomes get Agresti and Min's half an example in each cell of their 2x2 table. Without it, two
    # trials that differ on few examples would get an interval that is far too narrow.
    binary = key == "correct" and not per_token
    total = sum(sizes.values()) + 2 * binary
    centre = sum(sums.values()) / total
    squares = sum((sums[origin] - centre * sizes[origin]) ** 2 for origin in sums) + binary * (1 + 2 * centre**2)
    draws = len(sums)
    margin = t_quantile(draws - 1) * math.sqrt(squares * draws / (draws - 1)) / total
    return Lead(metric, sum(sums.values()) / sum(sizes.values()), centre - margin, centre + margin, len(first))


def _balancing_weights(pairs: Predictions) -> list[float]:
    """Pairs whose chosen answer is the longer weigh as much in all as those where it is the shorter."""
    sides = [(p["chosen_length"] > p["rejected_length"]) - (p["chosen_length"] < p["rejected_length"]) for p in pairs]
    counts = Counter(sides)
    return [1 / counts[side] if side else 0.0 for side in sides]
