"""A local run's folder: where each thing lies in it, and how it is read and written."""

import contextlib
import json
import math
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from detalign.common.errors import BrokenJudgeError, DetalignError, InputError
from detalign.common.files import json_line, write_atomically
from detalign.common.secrets import redact, redact_text
from detalign.config.answer_metrics import flags_of
from detalign.experiment.file import Experiment, PlannedTrial, experiment_from, load_experiment
from detalign.runtime.storage import formats

_ERROR_KINDS = {"judge": BrokenJudgeError, "input": InputError}


@dataclass
class TrialFolder:
    path: Path

    def __post_init__(self) -> None:
        self.model = self.path / "model"
        self.scratch = self.path / "scratch"
        self.log = self.path / "output.log"
        self.metrics = self.path / "metrics.jsonl"
        self.status_file = self.path / "status.json"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"checkpoint-{step}"

    def checkpoint_steps(self) -> list[int]:
        endings = (path.name.removeprefix("checkpoint-") for path in self.path.glob("checkpoints/checkpoint-*"))
        return sorted(int(ending) for ending in endings if ending.isdecimal())

    def artifacts(self) -> Path:
        """Those of the trial's model, or of its latest checkpoint while it has none. The folder may not exist."""
        steps = self.checkpoint_steps()
        return (self.checkpoint(steps[-1]) if steps and not self.model.is_dir() else self.model) / "artifacts"

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = self.metrics.read_bytes().split(b"\n") if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines[:-1] if line.strip()]  # a kill may have cut the last one short
        except json.JSONDecodeError as error:
            raise InputError(f"{self.metrics} is damaged: remove its line that starts {error.doc[:40]!r}.") from None

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        write_atomically(self.metrics, b"".join(map(json_line, rows)))

    def append_metrics(self, row: dict[str, Any]) -> None:
        with self.metrics.open("ab") as file:
            file.write(json_line(row))

    def read_status(self) -> dict[str, Any]:
        """`state`, and once known what `summary` takes from here. A running trial reads as interrupted."""
        return {"state": "interrupted"} | formats.RUN.read_if_any(self.status_file)

    def update_status(self, **changes: Any) -> None:
        status = self.read_status() | changes
        formats.RUN.write(self.status_file, {key: value for key, value in status.items() if value is not None})

    def mark_waiting(self) -> None:
        self.update_status(state="interrupted", error=None, error_kind=None)

    def mark_failed(self, error: DetalignError) -> None:
        kind = next((name for name, kind in _ERROR_KINDS.items() if isinstance(error, kind)), None)
        self.update_status(state="failed", error=redact_text(str(error)), error_kind=kind)

    def read_error(self) -> DetalignError | None:
        status = self.read_status()
        kind = _ERROR_KINDS.get(status.get("error_kind", ""), DetalignError)
        return kind(status["error"]) if status["state"] == "failed" else None

    def has_saved(self) -> bool:
        return bool(self.checkpoint_steps()) or self.model.exists() or self.is_finished()

    def discard(self) -> None:
        """Of a trial that saved nothing. Files that the user has put there stay."""
        for folder in (self.scratch, self.path / "wandb"):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.log, self.metrics, self.status_file):
            file.unlink(missing_ok=True)
        for folder in (self.path / "checkpoints", self.path):
            with contextlib.suppress(OSError):
                folder.rmdir()

    def read_facts(self) -> dict[str, Any]:
        """Its artifacts/trial.json."""
        return formats.TRIAL_FACTS.read_if_any(self.artifacts() / "trial.json")

    def is_finished(self) -> bool:
        return self.read_status()["state"] in ("completed", "stopped")

    def is_open(self) -> bool:
        """Whether it has neither finished nor failed."""
        return self.read_status()["state"] == "interrupted"

    def summary(self, hparams: dict[str, Any]) -> dict[str, Any]:
        status, rows, facts = self.read_status(), self.read_metrics(), self.read_facts()
        metrics = metrics_at(rows, status.get("model_step", math.inf))
        return {
            "id": int(self.path.name),
            "state": status["state"],
            "hparams": redact(hparams),
            "steps": status.get("steps", max((row["step"] for row in rows), default=0)),
            "metrics": metrics,
            "flags": flags_of(metrics),
            "layout": facts.get("layout"),
            "reference": facts.get("reference"),
        } | {key: status[key] for key in ("model_step", "error", "warning", "links", "inputs") if key in status}


def metrics_at(rows: list[dict[str, Any]], step: float) -> dict[str, Any]:
    """The latest training and validation figures up to a step."""
    latest = {row["group"]: row for row in rows if row["step"] <= step}
    merged = latest.get("training", {}) | latest.get("validation", {})
    return {name: value for name, value in merged.items() if name not in ("step", "group")}


@dataclass
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.experiment_file = self.path / "experiment.yaml"
        self.identity_file = self.path / "run.json"
        self.plan_file = self.path / "plan.json"
        self.summary_file = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.study = self.path / "search.db"
        self.submission_file = self.path / "slurm" / "submission.json"

    @property
    def id(self) -> str:
        """Tells this run from every other, wherever its folder is moved."""
        return formats.RUN.read(self.identity_file)["id"]

    @property
    def name(self) -> str:
        """The experiment's. A file that gives none is called by its own name, which its copy here has lost."""
        return formats.RUN.read(self.identity_file)["name"]

    @property
    def label(self) -> str:
        return f"{self.name}-{self.id[:6]}"

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.path / "trials" / str(number))

    def trials(self) -> dict[int, TrialFolder]:
        numbers = sorted(int(path.name) for path in self.path.glob("trials/*") if path.name.isdecimal())
        found = {number: self.trial(number) for number in numbers}
        return {
            n: one for n, one in found.items() if one.status_file.exists() or one.metrics.exists() or one.has_saved()
        }

    def read_summary(self) -> dict[str, Any]:
        if not self.summary_file.is_file():
            raise InputError(f"{self.path} has no summary.json. Name the folder that `detalign run --output` wrote.")
        return formats.RUN.read(self.summary_file)

    def write_summary(self, experiment: Experiment, trials: list[dict[str, Any]]) -> None:
        ranked = experiment.searcher.ranked(trials)
        best = ranked[0]["id"] if ranked else None
        formats.RUN.write(self.summary_file, {"method": experiment.method, "best_trial": best, "trials": trials})

    def read_experiment(self) -> Experiment:
        return self.with_plan(upgrade_experiment(load_experiment(self.experiment_file)))

    def with_plan(self, experiment: Experiment) -> Experiment:
        if not self.plan_file.exists():
            return experiment
        trials = formats.RUN.read(self.plan_file)["trials"]
        return replace(experiment, plan=tuple(PlannedTrial(**one | {"rungs": tuple(one["rungs"])}) for one in trials))

    def write_plan(self, experiment: Experiment) -> None:
        formats.RUN.write(self.plan_file, {"trials": redact([asdict(one) for one in experiment.trials])})

    def pinned_inputs(self) -> dict[str, str]:
        """The versions that the earliest trials read. A trial that failed before it saved anything binds no other."""
        pinned: dict[str, str] = {}
        for trial in self.trials().values():
            status = trial.read_status()
            if status["state"] != "failed" or trial.has_saved():
                pinned = status.get("inputs", {}) | pinned
        return pinned


def upgrade_experiment(stored: Experiment) -> Experiment:
    """In today's names. It keeps its trials, since random values are drawn in the order of the names."""
    raw = stored.raw | {"hyperparameters": formats.upgrade_hyperparameters(stored.raw["hyperparameters"])}
    if raw == stored.raw:
        return stored
    plan = tuple(replace(trial, point=formats.upgrade_hyperparameters(trial.point)) for trial in stored.trials)
    return replace(experiment_from(raw, stored.path), plan=plan)


def trials_beside(model: Path) -> int:
    """How many trials the run has now, of which this folder is a trial's model or checkpoint. 1 for any other."""
    runs = [RunFolder(above.parent) for above in model.resolve().parents[1:3] if above.name == "trials"]
    return len(runs[0].trials()) if runs and runs[0].identity_file.is_file() else 1


def best_model(folder: Path) -> Path:
    run = RunFolder(folder)
    best = run.read_summary().get("best_trial")
    if best is None or not run.trial(best).model.is_dir():
        raise InputError(
            f"The run in {folder} has no finished model. Give its `detalign run` command again to finish it, "
            f"or name a checkpoint under {folder / 'trials'}."
        )
    return run.trial(best).model
