"""Which trials of a search do the same work, and which of them to time."""

import math
from typing import Any

from detalign.config.roles import RECIPE
from detalign.config.search_space import flatten
from detalign.methods import Method

MOST_TIMED = 6
_FREE = {"seed", "data_seed", "lr_scheduler_type", "warmup_steps", "alpha", "early_stopping_patience"}
_COUNTED = {"max_steps", "num_train_epochs", "eval_steps", "save_steps", "logging_steps", "eval_delay", "steps"}
"""These change how often a trial does something, and not how long that takes."""
_UNLIKE = 10.0


def work_of(hp: Method) -> dict[str, Any]:
    """Its settings, less those that cost nothing, such as the constants of the loss and the optimizer."""
    roles, work = hp.roles(), {"frozen": [(role, one.precomputed) for role, one in hp.frozen_models.items()]}
    for name, value in flatten(hp.model_dump(mode="json")).items():
        path = name.split(".")
        is_constant = isinstance(value, float) and RECIPE in roles[path[0]].role and path[-1] not in _COUNTED
        if not (is_constant or path[-1] in _FREE):
            work[name] = value
    return work


def distance(one: dict[str, Any], other: dict[str, Any]) -> float:
    """0 if they have the same speed. Numbers count by their ratio, and any other difference by far more."""

    def apart(a: Any, b: Any) -> float:
        are_sizes = all(type(value) in (int, float) and value > 0 for value in (a, b))
        return abs(math.log(a / b)) if are_sizes else _UNLIKE * (a != b)

    return sum(apart(one.get(name), other.get(name)) for name in one | other if name.split(".")[-1] not in _COUNTED)


def timed_in_place_of(works: dict[int, dict[str, Any]]) -> dict[int, int]:
    """For each trial, the nearest of a few that are as unlike each other as can be."""
    nearest = {number: (math.inf, number) for number in works}
    for _ in range(min(MOST_TIMED, len(works))):
        timed = max(works, key=lambda number: nearest[number][0])
        if nearest[timed][0]:
            nearest = {n: min(nearest[n], (distance(work, works[timed]), timed)) for n, work in works.items()}
    return {number: timed for number, (_, timed) in nearest.items()}
