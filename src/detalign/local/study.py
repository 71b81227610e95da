"""A local search as an Optuna study in SQLite, which remembers across kills how each trial stood at each rung."""

import json
import math
import sqlite3
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from detalign.config.search_space import Axis, Categorical, Int, Log
from detalign.experiment.file import Experiment
from detalign.secrets import redact

_STATES = {"completed": TrialState.COMPLETE, "stopped": TrialState.PRUNED}


class Halving(optuna.pruners.BasePruner):
    """Successive halving by the master's rule: promote a trial that is among the best 1/divisor of its rung so far.

    Optuna's own pruner takes neither Determined's brackets nor a fractional divisor.
    """

    def __init__(self, divisor: float, smaller_is_better: bool) -> None:
        self.divisor = divisor
        self.sign = 1 if smaller_is_better else -1

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        rung = trial.last_step
        assert rung is not None
        scores = {
            other.user_attrs["trial"]: self.sign * other.intermediate_values[rung]
            for other in study.get_trials(deepcopy=False)
            if other.user_attrs.get("bracket") == trial.user_attrs["bracket"] and rung in other.intermediate_values
        }
        mine = self.sign * trial.intermediate_values[rung]
        better = sum(score < mine for score in scores.values())
        return math.isnan(mine) or better >= max(int(len(scores) / self.divisor), 1)


class Study:
    """Each attempt at one of our trials is a trial of Optuna's, with our number as its attribute `trial`."""

    def __init__(self, path: Path, experiment: Experiment) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._experiment = experiment
        searcher = experiment.searcher
        self._brackets = searcher.brackets
        self._bracket_of = [index for index, bracket in enumerate(self._brackets) for _ in range(bracket.trials)]
        self._running: dict[int, optuna.Trial] = {}
        self._study = optuna.create_study(
            # The path goes beside the URL, in which a `?` or a `%` would mean something else.
            storage=optuna.storages.RDBStorage(
                "sqlite:///search.db", engine_kwargs={"creator": lambda: sqlite3.connect(path)}
            ),
            study_name=experiment.name,
            direction="minimize" if searcher.smaller_is_better else "maximize",
            sampler=optuna.samplers.RandomSampler(),
            pruner=Halving(searcher.divisor, searcher.smaller_is_better),
            load_if_exists=True,
        )
        for killed in self._study.get_trials(states=[TrialState.RUNNING]):
            self._study.tell(killed.number, state=TrialState.FAIL)
        while self._study.get_trials(states=[TrialState.WAITING]):
            self._study.tell(self._study.ask(), state=TrialState.FAIL)

    def start(self, number: int) -> None:
        axes, point = self._experiment.space.axes, self._experiment.points[number - 1]
        bracket = self._bracket_of[number - 1] if self._brackets else None
        params = {name: _scalar(value) for name, value in point.items()}
        self._study.enqueue_trial(params, user_attrs={"trial": number, "bracket": bracket})
        self._running[number] = self._study.ask({name: _distribution(axis) for name, axis in axes.items()})

    def judge(self, number: int, time: int, value: float | None) -> bool:
        """Whether to stop a trial that has validated. A rung is judged once, however often a restart replays it."""
        trial = self._running[number]
        verdicts: dict[str, bool] = {}
        for attempt in self._study.get_trials(deepcopy=False):
            if attempt.user_attrs.get("trial") == number:
                verdicts |= attempt.user_attrs.get("stopped_at_rung", {})
        for rung in self._brackets[self._bracket_of[number - 1]].rungs[:-1]:
            if time < rung:
                break
            if str(rung) not in verdicts:
                trial.report(math.nan if value is None else value, rung)
                verdicts[str(rung)] = trial.should_prune()
                trial.set_user_attr("stopped_at_rung", verdicts)
            if verdicts[str(rung)]:
                return True
        return False

    def end(self, number: int, state: str, value: float | None) -> None:
        ending = _STATES.get(state, TrialState.FAIL)
        if ending == TrialState.COMPLETE and value is None:
            ending = TrialState.FAIL
        self._study.tell(self._running.pop(number), value if ending == TrialState.COMPLETE else None, ending)


def _scalar(value: Any) -> Any:
    return json.dumps(redact(value)) if isinstance(value, dict | list) else redact(value)


def _distribution(axis: Axis) -> BaseDistribution:
    if isinstance(axis, Categorical):
        return CategoricalDistribution([_scalar(value) for value in axis.vals])
    low, high = sorted(axis.extremes())
    if isinstance(axis, Int):
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=isinstance(axis, Log) and low > 0)
