"""The trials of a search that has grown since it began, and of trials that train for longer."""

import copy
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from detalign.common.errors import InputError
from detalign.common.secrets import redact
from detalign.config.search_space import Point, flatten
from detalign.experiment.file import Experiment, PlannedTrial, experiment_from

LENGTH = ("max_steps", "num_train_epochs")
_ACCUMULATION = "gradient_accumulation_steps"
_SEARCHER = ("name", "max_trials", "max_concurrent_trials")
_WITHOUT_EFFECT = ("name", "description", "labels")
_WHERE_IT_RUNS = re.compile(r"slurm(\..*)?|resources\.resource_pool")
"""A run may resume in another partition, or with more time."""


def at_recorded_length(wanted: Experiment, recorded: Experiment) -> tuple[Experiment, Point]:
    """`wanted` with the length that is on record, and the changes to the length that it asks for."""
    raw, before = copy.deepcopy(wanted.raw), recorded.raw["hyperparameters"].get("training_args") or {}
    arguments, changes = raw["hyperparameters"].get("training_args") or {}, {}
    for key in LENGTH:
        if arguments.get(key) != before.get(key) and f"training_args.{key}" not in wanted.space.axes:
            changes[f"training_args.{key}"] = arguments.pop(key, None)
            arguments |= {key: before[key]} if key in before else {}
    if not arguments and "training_args" not in recorded.raw["hyperparameters"]:
        raw["hyperparameters"].pop("training_args", None)
    return experiment_from(raw, wanted.path), changes


def on_slots_of(wanted: Experiment, recorded: Experiment, starts_trials: bool) -> Experiment:
    """`recorded` with the slots of `wanted`. Trials that resume keep their step size, and new ones must have it too."""
    raw = copy.deepcopy(recorded.raw)
    before, now = (one.raw["hyperparameters"].get("training_args") or {} for one in (recorded, wanted))
    steps = [arguments.get(_ACCUMULATION, 1) for arguments in (before, now)]
    are_fixed = all(isinstance(count, int) for count in steps)
    if are_fixed and steps[0] * recorded.slots == steps[1] * wanted.slots:
        rest = {key: value for key, value in before.items() if key != _ACCUMULATION}
        raw["hyperparameters"]["training_args"] = rest | {key: now[key] for key in now.keys() & {_ACCUMULATION}}
    elif starts_trials:
        count, left = divmod(steps[0] * recorded.slots, wanted.slots) if are_fixed else (0, 1)
        fix = f"Add `--config hyperparameters.training_args.{_ACCUMULATION}={count}`, or go" if not left else "Go"
        raise InputError(
            f"The search began on {recorded.slots} slot(s) a trial. On {wanted.slots}, its new trials would have "
            f"another batch size than the others. {fix} back to {recorded.slots}."
        )
    raw["resources"] = (raw.get("resources") or {}) | {"slots_per_trial": wanted.slots}
    return replace(experiment_from(raw, recorded.path), plan=recorded.plan)


def changed_keys(recorded: Experiment, wanted: Experiment) -> list[str]:
    before, now = (flatten(redact(one.raw)) for one in (recorded, wanted))
    changed = (key for key in before.keys() | now.keys() if before.get(key, ...) != now.get(key, ...))
    return sorted(key for key in changed if not _WHERE_IT_RUNS.fullmatch(key))


def refused_keys(recorded: Experiment, wanted: Experiment) -> list[str]:
    """The changes that `--extend` cannot take, since old and new trials would differ in more than searched values."""
    searched = [f"hyperparameters.{name}" for name in wanted.space.axes]
    free = [*searched, *_WITHOUT_EFFECT, *(f"searcher.{key}" for key in _SEARCHER)]
    if bool(recorded.searcher.rungs) != bool(wanted.searcher.rungs):
        free.remove("searcher.name")
    changed = changed_keys(recorded, wanted)
    return [key for key in changed if not any(key == name or key.startswith(f"{name}.") for name in free)]


def extended(recorded: Experiment, started: int, wanted: Experiment, defaults: Mapping[str, Any]) -> Experiment:
    """The first `started` trials stay. `defaults` has the values that they had of keys which the file left out."""
    kept = []
    for trial in recorded.trials[:started]:
        values = {**defaults, **flatten(recorded.space.hparams(trial.point), leaves=wanted.space.axes)}
        if missing := [name for name in wanted.space.axes if name not in values]:
            raise InputError(f"The trials so far had no `{missing[0]}`, so a search over it needs another `--output`.")
        kept.append(replace(trial, point=trial.point | {name: values[name] for name in wanted.space.axes}))

    is_grid = wanted.searcher.name == "grid"
    count = len(wanted.trials)
    candidates = list(wanted.points) if is_grid else wanted.space.samples(count + len(kept), wanted.seed)
    for trial in kept:
        if (twin := next((point for point in candidates if _same(point, trial.point)), None)) is not None:
            candidates.remove(twin)
    # ASHA's brackets are filled up to the sizes that the larger search gives them.
    rungs = list((Counter(one.rungs for one in wanted.trials) - Counter(one.rungs for one in kept)).elements())
    rungs = [()] * len(candidates) if is_grid else rungs[: max(count - len(kept), 0)]
    return replace(wanted, plan=(*kept, *map(PlannedTrial, candidates, rungs)))


def continued(experiment: Experiment, numbers: Sequence[int], length: Point) -> Experiment:
    """Neither ASHA nor early stopping ends these trials any more."""
    trials = list(experiment.trials)
    for number in numbers:
        trial = trials[number - 1]
        patience = {"early_stopping_patience": None} if experiment.trial(trial.point).early_stopping_patience else {}
        trials[number - 1] = replace(trial, point=trial.point | length | patience, continued=True)
    return replace(experiment, plan=tuple(trials))


def _same(point: Point, other: Point) -> bool:
    """A grid with more points computes the old ones again, to within rounding."""
    pairs = ((value, other[name]) for name, value in point.items())
    return all(math.isclose(a, b) if isinstance(a, float) and isinstance(b, float) else a == b for a, b in pairs)
