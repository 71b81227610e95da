"""An experiment's results in one form, whether they come from a run's folder or from a master."""

import dataclasses
import math
import shlex
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from detalign.common.errors import DetalignError, InputError
from detalign.common.terminal import warn
from detalign.config.answer_metrics import flags_of
from detalign.config.search_space import Point
from detalign.evaluation.comparison import Comparison
from detalign.experiment.file import Experiment, experiment_from
from detalign.methods import Method, parse_hyperparameters
from detalign.reports.artifacts import StoredArtifacts, read_artifacts
from detalign.runtime.storage.checkpoint.contents import is_artifact
from detalign.runtime.storage.run_folder import RunFolder, upgrade_experiment


@dataclass(frozen=True, eq=False)
class TrialResult:
    id: int
    state: str
    hparams: dict[str, Any]
    point: Point
    steps: int
    metrics: dict[str, Any]
    """Those of the trial's model."""
    history: list[dict[str, Any]]
    artifacts: StoredArtifacts
    source: str
    """What names its model in a command."""
    error: str | None = None
    links: dict[str, str] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    warning: str | None = None

    @property
    def flags(self) -> list[str]:
        return flags_of(self.metrics)

    def value(self, metric: str) -> float | None:
        return _finite(self.metrics.get(metric))

    def curve(self, metric: str) -> dict[int, float]:
        values = {row["step"]: _finite(row[metric]) for row in self.history if metric in row}
        return {step: value for step, value in values.items() if value is not None}

    @cached_property
    def training_metrics(self) -> list[str]:
        """Their names, a user's own among them."""
        names = (name for row in self.history if row.get("group") == "training" for name in row)
        return [name for name in dict.fromkeys(names) if name not in ("step", "group")]

    @property
    def trains_on_a_judge(self) -> bool:
        return "equal_rewards_rate" in self.training_metrics


def _finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


@dataclass(frozen=True)
class Results:
    experiment: Experiment
    label: str
    """`TrialInfo.experiment`, by which the W&B runs are found."""
    trials: list[TrialResult]
    unfinished: int
    """How many trials are still to start or to end."""
    url: str | None = None

    @cached_property
    def ranked(self) -> list[TrialResult]:
        by_id = {trial.id: trial for trial in self.trials}
        return [by_id[best["id"]] for best in self.experiment.searcher.ranked([vars(t) for t in self.trials])]

    @property
    def best(self) -> TrialResult | None:
        return self.ranked[0] if self.ranked else None

    @property
    def leading(self) -> TrialResult | None:
        """The best one, or while none has finished, the one that has come furthest."""
        return self.best or max(self.trials, key=lambda trial: trial.steps, default=None)

    @property
    def best_first(self) -> list[TrialResult]:
        """All trials: the ranked ones, then those that have not finished."""
        return self.ranked + [trial for trial in self.trials if trial not in self.ranked]

    def settings_of(self, trial: TrialResult) -> Method | None:
        """None if this version cannot read them. The trial may have failed on these very settings."""
        try:
            return parse_hyperparameters(self.experiment.method, trial.hparams)
        except InputError:
            return None

    @cached_property
    def comparison(self) -> Comparison | None:
        """The best trial's judged answers, with intervals that allow for all the trials that it was picked from."""
        found = self.best.artifacts.comparison if self.best else None
        return found and found.among(self.planned_trials)

    @property
    def planned_trials(self) -> int:
        return max(len(self.trials), len(self.experiment.points))

    @cached_property
    def differing_inputs(self) -> dict[str, list[list[int]]]:
        """Each input of which the ranked trials read several versions, with the trials that read each."""
        readers: dict[str, dict[str, list[int]]] = {}
        for trial in sorted(self.ranked, key=lambda trial: trial.id):
            for name, version in trial.inputs.items():
                readers.setdefault(name, {}).setdefault(version, []).append(trial.id)
        return {name: list(versions.values()) for name, versions in readers.items() if len(versions) > 1}


def results_of_folder(path: Path) -> Results:
    folder = RunFolder(path)
    summary = folder.read_summary()
    experiment = folder.read_experiment()
    trials = [
        TrialResult(
            id=trial["id"],
            state=trial["state"],
            hparams=trial["hparams"],
            point=experiment.space.point_of(trial["hparams"]),
            steps=trial["steps"],
            metrics=trial["metrics"],
            history=folder.trial(trial["id"]).read_metrics(),
            artifacts=read_artifacts(folder.trial(trial["id"]).artifacts()),
            source=shlex.quote(str(folder.trial(trial["id"]).model)),
            error=trial.get("error"),
            links=trial.get("links", {}),
            inputs=trial.get("inputs", {}),
            warning=trial.get("warning"),
        )
        for trial in summary["trials"]
    ]
    ended = sum(trial.state != "interrupted" for trial in trials)
    return Results(
        dataclasses.replace(experiment, name=folder.name), folder.label, trials, len(experiment.points) - ended
    )


def results_of_cluster(id: int) -> Results:
    from detalign.runtime.determined import cluster

    def artifacts_of(trial: cluster.ClusterTrial) -> StoredArtifacts:
        if not trial.model_checkpoint:
            return StoredArtifacts()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                cluster.download_checkpoint(trial.model_checkpoint, Path(scratch), is_artifact)
            except DetalignError as error:
                warn(f"Trial {trial.id} is reported without its samples and predictions. {error}")
            return read_artifacts(Path(scratch, "artifacts"))

    found = cluster.read_experiment(id)
    experiment = upgrade_experiment(experiment_from(found.config, Path(f"experiment:{id}")))
    trials = [
        TrialResult(
            id=trial.id,
            state=trial.state,
            hparams=trial.hparams,
            point=experiment.space.point_of(trial.hparams),
            steps=trial.steps,
            metrics=trial.metrics,
            history=trial.history,
            artifacts=artifacts_of(trial),
            source=f"trial:{trial.id}",
            links={"Determined": trial.url} | trial.links,
            inputs=trial.inputs,
        )
        for trial in found.trials
    ]
    unfinished = sum(trial.state in ("running", "interrupted") for trial in trials)
    return Results(experiment, f"{experiment.name}-{id}", trials, unfinished, found.url)
