"""Running an experiment, and reading a run's folder."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detalign.api.arguments import PathLike, as_plain, at_least
from detalign.common.errors import InputError
from detalign.common.terminal import warn
from detalign.config.answer_metrics import flags_of
from detalign.config.yaml_file import apply_overrides
from detalign.experiment.check import check_experiment
from detalign.experiment.file import Experiment, experiment_from, load_experiment
from detalign.runtime.storage.run_folder import RunFolder, TrialFolder


@dataclass(frozen=True)
class Trial:
    id: int
    state: str
    """`completed`, `stopped` by the searcher, `failed` or `interrupted`."""
    hparams: dict[str, Any] = field(repr=False)
    metrics: dict[str, float] = field(repr=False)
    """Those of its model."""
    flags: list[str]
    model: Path | None
    """None while it has none."""
    steps: int
    error: str | None
    path: Path = field(repr=False)

    @property
    def history(self) -> list[dict[str, Any]]:
        """All that it logged, in order. Each row has `step`, and `group`: `training` or `validation`."""
        return TrialFolder(self.path).read_metrics()


@dataclass(frozen=True)
class Run:
    path: Path
    trials: list[Trial]
    best: Trial | None
    """By the searcher's metric, passing over flagged trials. None if no trial has finished."""

    def __fspath__(self) -> str:
        """So that a run names its best model wherever its folder would."""
        return str(self.path)

    @property
    def ship(self) -> bool | None:
        """The verdict on the best trial: True for "Yes", False for "No", and None where the evidence does not say."""
        from detalign.evaluation.verdict import decide
        from detalign.reports.results import results_of_folder

        comparison = results_of_folder(self.path).comparison
        return decide(comparison).ship if comparison else None

    def show(self) -> None:
        """Prints the trials and the verdict, as `detalign run` does at its end."""
        from detalign.reports.closing import show_results
        from detalign.reports.results import results_of_folder

        show_results(results_of_folder(self.path), RunFolder(self.path).report)


def open_run(path: PathLike) -> Run:
    """The run in that folder, finished or not."""
    folder = RunFolder(Path(path).expanduser())
    summary, trials = folder.read_summary(), []
    for found in summary["trials"]:
        own = folder.trial(found["id"])
        stored = {key: found.get(key) for key in ("id", "state", "hparams", "metrics", "steps", "error")}
        model = own.model if own.model.is_dir() else None
        trials.append(Trial(**stored, flags=flags_of(found["metrics"]), model=model, path=own.path))
    return Run(folder.path, trials, next((trial for trial in trials if trial.id == summary["best_trial"]), None))


def run(
    experiment: PathLike | Mapping[str, Any],
    output: PathLike | None = None,
    config: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    concurrent: int | None = None,
    extend: bool = False,
    trials: Sequence[int] = (),
    slurm: bool = False,
    wait: bool = True,
) -> Run:
    """Runs an experiment file, or a dict of the same shape, as `detalign run` does. The same call again resumes it.

    `config` changes dotted keys: `{"hyperparameters.dpo_beta": 0.05}`, or `["hyperparameters.dpo_beta=0.05"]`.
    `extend` builds on the run in `output`, with more trials or more steps. `trials` are those that get more steps.
    `slurm` submits the trials to Slurm, and then `wait=False` returns at once. Under torchrun, every rank calls this.
    """
    from detalign.api.local.paths import check_local_paths
    from detalign.api.local.runner import run_here
    from detalign.api.nodes.torchrun import is_under_torchrun, run_as_rank
    from detalign.api.slurm.submit import run_on_slurm

    at_least(1, concurrent=concurrent)
    if not (wait or slurm):
        raise InputError("Only a run on Slurm can go on by itself. Add `--slurm`, or remove `--no-wait`.")
    if is_under_torchrun() and (slurm or concurrent):
        raise InputError("torchrun has started the ranks of one trial, so `--slurm` and `--concurrent` cannot apply.")
    loaded = load_checked(experiment, config, trains_longer=bool(trials))
    folder = RunFolder(Path(output or Path("runs", re.sub(r"[^\w.-]+|^\.+", "-", loaded.name)[:100])).expanduser())
    if is_under_torchrun():
        run_as_rank(loaded, folder, extend, trials)
        return open_run(folder.path)
    if not folder.experiment_file.exists():  # a run that has finished no longer needs its inputs
        check_local_paths(loaded)
    if slurm:
        run_on_slurm(loaded, folder, concurrent, extend, trials, wait)
    else:
        run_here(loaded, folder, concurrent, extend, trials)
    return open_run(folder.path)


def load_checked(
    experiment: PathLike | Mapping[str, Any],
    config: Mapping[str, Any] | Sequence[str] | None = None,
    trains_longer: bool = False,
) -> Experiment:
    if isinstance(experiment, str | os.PathLike):
        loaded = load_experiment(Path(experiment).expanduser(), _overrides(config))
    else:
        loaded = experiment_from(apply_overrides(as_plain(experiment), _overrides(config)), Path("experiment"))
    for warning in check_experiment(loaded, for_cluster=False, trains_longer=trains_longer):
        warn(warning)
    return loaded


def _overrides(config: Mapping[str, Any] | Sequence[str] | None) -> list[str]:
    if not isinstance(config, Mapping):
        return [config] if isinstance(config, str) else list(config or ())

    def written(value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return text.replace(",", r"\u002c") if isinstance(value, str) else text  # a bare comma would make a list

    return [f"{key}={written(value)}" for key, value in as_plain(config).items()]
