"""Keeping a run's folder up to date as its trials start and end."""

import contextlib
import json
import shutil
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from detalign.common.errors import BrokenJudgeError, DetalignError, InputError
from detalign.common.secrets import redact
from detalign.common.terminal import notice, warn
from detalign.config.answer_metrics import searched_value
from detalign.config.search_space import Point, show_point, show_value
from detalign.config.settings import DEFAULT_WARM_UP
from detalign.experiment.extension import LENGTH
from detalign.experiment.file import Experiment, PlannedTrial
from detalign.runtime.protocol import Goal, TrialInfo
from detalign.runtime.storage.output import OutputTakenError
from detalign.runtime.storage.run_folder import RunFolder
from detalign.runtime.storage.trial_model import restore_model
from detalign.training.provenance import check_inputs

if TYPE_CHECKING:
    from detalign.api.search.study import Study


def goal_of(experiment: Experiment, trial: PlannedTrial) -> Goal:
    searcher = experiment.searcher
    rungs = tuple(sorted({*searcher.rungs, *trial.rungs}))
    if trial.continued:  # `max_time` still ends it, unless it has a length of its own
        rungs = () if any(f"training_args.{key}" in trial.point for key in LENGTH) else rungs[-1:]
    return Goal(searcher.metric, searcher.smaller_is_better, searcher.time_metric, rungs, len(experiment.points))


class Records:
    """Processes that keep the same run's records at once must give a `lock` that they share."""

    def __init__(
        self, experiment: Experiment, folder: RunFolder, lock: AbstractContextManager[Any] | None = None
    ) -> None:
        self.experiment = experiment
        self.folder = folder
        self.lock = lock or contextlib.nullcontext()
        self.total = len(experiment.points)

    @cached_property
    def _study(self) -> "Study | None":
        if self.experiment.searcher.name == "single":
            return None
        from detalign.api.search.study import Study

        return Study(self.folder, self.experiment)

    def prepare(self) -> list[int]:
        """Returns the trials that have not finished. The caller holds the folder, so no trial is running."""
        self._check_earlier_trials()
        self._write_summary({}, self.folder.trials())
        if self._study:
            self._study.repair()
        waiting = [number for number in range(1, self.total + 1) if not self.folder.trial(number).is_finished()]
        if not waiting:
            notice(f"Every trial in {self.folder.path} has finished, so there is nothing to train.")
        return waiting

    def _check_earlier_trials(self) -> None:
        """Their inputs must be unchanged, and their models whole."""
        checked = []
        for number, trial in self.folder.trials().items():
            if trial.has_saved() and (inputs := trial.read_status().get("inputs")) and inputs not in checked:
                checked.append(inputs)
                check_inputs(self.experiment.trial(self._point(number)), inputs, local_only=True)
        for trial in self.folder.trials().values():
            if trial.is_finished():
                restore_model(trial)
            elif not trial.has_saved():
                trial.update_status(inputs=None)

    def start(self, number: int) -> TrialInfo:
        trial = self.folder.trial(number)
        shutil.rmtree(trial.scratch, ignore_errors=True)
        with self.lock:
            trial.mark_waiting()
            self.summarize(number)
            if self._study:
                self._study.start(number)
            hparams = self._like_earlier_trials(self._point(number))
        return TrialInfo(
            id=number,
            experiment=self.folder.label,
            key=f"{self.folder.id}-{number}",
            hparams=json.loads(json.dumps(hparams)),  # as a master passes them
            goal=goal_of(self.experiment, self.experiment.trials[number - 1]),
        )

    def _like_earlier_trials(self, point: Point) -> dict[str, Any]:
        """Defaults that the run's earlier trials had hold for the later ones too, so that all compare."""
        hparams, hp = self.experiment.hparams(point), self.experiment.trial(point)
        facts = (trial.read_facts() for trial in self.folder.trials().values())
        earlier = next((one["settings"] for one in facts if "settings" in one), None)
        if not earlier or {"max_length", "training_args.warmup_steps"} & point.keys():
            return hparams
        if earlier.get("max_length") and not hp.max_length:
            hparams = hparams | {"max_length": earlier["max_length"]}
        had_whole_warm_up = earlier.get("training_args", {}).get("warmup_steps") == DEFAULT_WARM_UP
        if self.experiment.searcher.rungs and had_whole_warm_up and "warmup_steps" not in hp.training_args:
            hparams = hparams | {"training_args": hparams.get("training_args", {}) | {"warmup_steps": DEFAULT_WARM_UP}}
        return hparams

    def should_stop(self, number: int, time: int, value: float | None) -> bool:
        """ASHA's answer to a validation of a trial that this process has started."""
        with self.lock:
            return bool(self._study and self._study.judge(number, time, value))

    def end(self, number: int, error: DetalignError | None = None) -> None:
        """Without an error, a trial that has not finished stays interrupted."""
        trial = self.folder.trial(number)
        with self.lock:
            if error and not trial.is_finished():
                trial.mark_failed(error)
            summary = self.summarize(number)[number]
            if self._study:
                value = searched_value(summary["metrics"], self.experiment.searcher.metric)
                self._study.end(number, summary["state"], value)
        shutil.rmtree(trial.scratch, ignore_errors=True)

    def fail_once(self, number: int, error: DetalignError) -> bool:
        """False if the trial's end is on record already."""
        with self.lock:
            if is_open := self.folder.trial(number).is_open():
                self.end(number, error)
            return is_open

    def summarize(self, *numbers: int) -> dict[int, dict[str, Any]]:
        """Renews these trials in the summary, and returns all of its trials."""
        with self.lock:
            if not self.folder.summary_file.exists():
                return self._write_summary({}, self.folder.trials())
            return self._write_summary({one["id"]: one for one in self.folder.read_summary()["trials"]}, numbers)

    def _write_summary(self, known: dict[int, dict[str, Any]], renewed: Collection[int]) -> dict[int, dict[str, Any]]:
        known = known | {n: self.folder.trial(n).summary(self.experiment.hparams(self._point(n))) for n in renewed}
        self.folder.write_summary(self.experiment, [known[number] for number in sorted(known)])
        return known

    def write_report(self, extended: bool = False) -> None:
        """More trials weaken the verdicts of the earlier ones, so after an extension W&B gets those anew."""
        from detalign.reports.page import write_page
        from detalign.reports.results import results_of_folder
        from detalign.reports.wandb_run import update_verdicts

        with self.lock:
            results = results_of_folder(self.folder.path)
            if extended:
                update_verdicts(results)
            try:
                write_page(results, self.folder.report)
            except OutputTakenError:
                page = self.folder.report
                warn(f"{page} is left as it is, since something else wrote it. See `detalign report --output`.")

    def headline(self, number: int) -> str:
        return f"Trial {number} of {self.total}: {show_point(redact(self._point(number)))}."

    def tell_ending(self, number: int, errors: Mapping[int, DetalignError]) -> None:
        """`errors` are those of the trials that have failed so far, in that order."""
        if error := errors.get(number):
            first = next(n for n, other in errors.items() if str(other) == str(error))
            cause = f": {error}" if first == number else f", as trial {first} did."
            notice(f"Trial {number} failed{cause}", style="red")
            return
        summary, metric = self.folder.trial(number).summary({}), self.experiment.searcher.metric
        score = f", {metric} {show_value(summary['metrics'][metric])}" if metric in summary["metrics"] else ""
        notice(f"Trial {number} {summary['state']} at step {summary['steps']}{score}.")

    def ends_search(self, error: DetalignError | None) -> bool:
        """A judge that cannot be loaded would fail every trial, unless the judge itself is searched over."""
        if not isinstance(error, BrokenJudgeError):
            return False
        first, *others = ([hp.judge, hp.training_judge] for hp in map(self.experiment.trial, self.experiment.points))
        return all(judges == first for judges in others)

    def raise_if_nothing_trained(
        self, errors: Mapping[int, DetalignError], started: int, extend: bool, named: Collection[int]
    ) -> None:
        """A search continues past a failed trial. The run fails with its last trial, or with one that was asked for."""
        if ending := next(filter(self.ends_search, errors.values()), None):
            raise ending
        if failed := sorted(errors.keys() & named):
            lead = f"Trial {failed[0]} was to train for longer, and failed"
        elif (failed := sorted(errors)) and len(failed) == (started if extend else self.total):
            lead = "No new trial finished. The first" if extend else f"All {len(failed)} trials failed. The first"
        else:
            return
        error = errors[failed[0]]
        kind = InputError if isinstance(error, InputError) else DetalignError
        raise error if self.total == 1 else kind(f"{lead}: {error}")

    def _point(self, number: int) -> Point:
        return self.experiment.points[number - 1]
