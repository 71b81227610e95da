"""A search as an Optuna study in SQLite, which remembers across kills how each trial stood at each rung."""

import contextlib
import json
import math
import sqlite3
from functools import cached_property
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from detalign.common.secrets import redact
from detalign.config.answer_metrics import searched_value
from detalign.config.search_space import Axis, Categorical, Int, Log
from detalign.experiment.file import Experiment
from detalign.runtime.storage.output import beside
from detalign.runtime.storage.run_folder import RunFolder, TrialFolder

_STATES = {"completed": TrialState.COMPLETE, "stopped": TrialState.PRUNED}


class Halving(optuna.pruners.BasePruner):
    """Successive halving by the master's rule: promote a trial that is among the best 1/divisor of its rung so far.

    Tied trials are promoted. Optuna's own pruner takes neither Determined's brackets nor a fractional divisor.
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
    """Each attempt at one of our trials is a trial of Optuna's, with our number as its attribute `trial`.

    The trials' folders hold all that it knows. It is built again from them if it is damaged, or no longer fits them.
    """

    def __init__(self, folder: RunFolder, experiment: Experiment) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._folder, self._experiment = folder, experiment
        self._brackets = list(dict.fromkeys(trial.rungs for trial in experiment.trials))
        self._distributions = {
            name: _distribution(axis, [point[name] for point in experiment.points])
            for name, axis in experiment.space.axes.items()
        }
        self._running: dict[int, optuna.Trial] = {}

    def repair(self) -> None:
        """Only while no trial is running."""
        if not (_is_whole(self._folder.study) and self._resume()):
            self._rebuild()

    @cached_property
    def _study(self) -> optuna.Study:
        return self._open(self._folder.study)

    def _open(self, path: Path) -> optuna.Study:
        searcher = self._experiment.searcher
        # The path goes beside the URL, in which a `?` or a `%` would mean something else. Each use opens the file
        # anew, since a network file system shows other nodes' writes only to those who open the file afterwards.
        engine = {"creator": lambda: sqlite3.connect(path), "pool_recycle": 0}
        return optuna.create_study(
            storage=optuna.storages.RDBStorage("sqlite:///search.db", engine_kwargs=engine),
            study_name=self._folder.name,
            direction="minimize" if searcher.smaller_is_better else "maximize",
            sampler=optuna.samplers.RandomSampler(),
            pruner=Halving(searcher.divisor, searcher.smaller_is_better),
            load_if_exists=True,
        )

    def _resume(self) -> bool:
        for killed in self._study.get_trials(states=[TrialState.RUNNING]):
            self._study.tell(killed.number, state=TrialState.FAIL)
        while self._study.get_trials(states=[TrialState.WAITING]):
            self._study.tell(self._study.ask(), state=TrialState.FAIL)
        attempts = [attempt for attempt in self._study.get_trials(deepcopy=False) if attempt.distributions]
        known = {attempt.user_attrs.get("trial") for attempt in attempts}
        saved = {number for number, trial in self._folder.trials().items() if trial.has_saved()}
        fits = all(attempt.distributions == self._distributions for attempt in attempts)
        return not self._distributions or (fits and saved <= known <= self._folder.trials().keys())

    def _rebuild(self) -> None:
        path = self._folder.study
        aside = beside(path, "partial") if self._folder.trials() else path
        for stale in (aside, *path.parent.glob(f"*{path.name}*-journal")):
            stale.unlink(missing_ok=True)
        self._study = self._open(aside)
        for number, trial in self._folder.trials().items():
            self._replay(number, trial)
        if aside != path:
            aside.replace(path)
            self._study = self._open(path)

    def _replay(self, number: int, trial: TrialFolder) -> None:
        """A rung's verdict shows in whether the trial went on. Where it does not, the resumed trial asks again."""
        searcher, planned = self._experiment.searcher, self._experiment.trials[number - 1]
        summary, rows = trial.summary({}), trial.read_metrics()
        validations = [row for row in rows if row["group"] == "validation" and searcher.time_metric in row]
        self.start(number)
        attempt, verdicts = self._running[number], {}
        for rung in planned.rungs[:-1]:
            reached = [row for row in validations if row[searcher.time_metric or ""] >= rung]
            if reached or (summary["state"] == "completed" and validations):
                row = reached[0] if reached else validations[-1]
                attempt.report(math.nan if (value := searched_value(row, searcher.metric)) is None else value, rung)
                if (went_on := rows[-1]["step"] > row["step"]) or trial.is_finished():
                    verdicts[str(rung)] = summary["state"] == "stopped" and not went_on
        attempt.set_user_attr("stopped_at_rung", verdicts)
        self.end(number, summary["state"], searched_value(summary["metrics"], searcher.metric))

    def start(self, number: int) -> None:
        self.end(number, "interrupted", None)  # an attempt that was killed with its node
        trial = self._experiment.trials[number - 1]
        bracket = self._brackets.index(trial.rungs) if trial.rungs else None
        params = {name: _scalar(trial.point[name]) for name in self._distributions}
        self._study.enqueue_trial(params, user_attrs={"trial": number, "bracket": bracket})
        self._running[number] = self._study.ask(self._distributions)

    def judge(self, number: int, time: int, value: float | None) -> bool:
        """Whether to stop a trial that has validated. A rung is judged once, however often a restart replays it."""
        trial, planned = self._running[number], self._experiment.trials[number - 1]
        if planned.continued:
            return False
        verdicts: dict[str, bool] = {}
        for attempt in self._study.get_trials(deepcopy=False):
            if attempt.user_attrs.get("trial") == number:
                verdicts |= attempt.user_attrs.get("stopped_at_rung", {})
        for rung in planned.rungs[:-1]:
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
        for attempt in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            if attempt.user_attrs.get("trial") == number:
                self._study.tell(attempt.number, value if ending == TrialState.COMPLETE else None, ending)


def _scalar(value: Any) -> Any:
    return json.dumps(redact(value)) if isinstance(value, dict | list) else redact(value)


def _is_whole(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    except sqlite3.DatabaseError:
        return False


def _distribution(axis: Axis, tried: list[Any]) -> BaseDistribution:
    """The earlier trials of an extended search may lie outside its present space."""
    if isinstance(axis, Categorical) or any(type(value) not in (int, float) for value in tried):
        listed = axis.vals if isinstance(axis, Categorical) else []
        return CategoricalDistribution(list(dict.fromkeys(map(_scalar, (*listed, *tried)))))
    low, high = min(*axis.extremes(), *tried), max(*axis.extremes(), *tried)
    if isinstance(axis, Int) and all(isinstance(value, int) for value in tried):
        return IntDistribution(low, high)
    return FloatDistribution(low, high, log=isinstance(axis, Log) and low > 0)
