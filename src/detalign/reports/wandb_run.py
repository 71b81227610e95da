"""One trial's run in Weights & Biases. Nothing that goes wrong there stops the training."""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from detalign.common.files import hash_value
from detalign.common.secrets import redact
from detalign.common.terminal import printable, warn
from detalign.config.hyperparameters import Hyperparameters
from detalign.config.sections import Wandb
from detalign.data.images.image import Image
from detalign.evaluation.comparison import AnswerPair, Comparison
from detalign.evaluation.verdict import decide
from detalign.reports.artifacts import read_artifacts
from detalign.reports.judged import outcome
from detalign.reports.results import Results
from detalign.reports.rollouts import groups_in, table_rows
from detalign.runtime.protocol import Group, TrialInfo

STEP = "batches"
"""Curves are drawn against this, not W&B's own step, which would drop the steps that a restart replays."""

_MODEL = "model_metrics"
"""In the summary, which outlasts a restart: the validation of the step that is the trial's model so far."""

_PATIENCE = {"init_timeout": 30.0, "finish_timeout": 60.0}
# The console, the command line and a git remote can all hold credentials.
_PRIVATE = {"console": "off", "disable_git": True, "x_disable_meta": True, "save_code": False}


def wandb_settings(hp: Hyperparameters) -> Wandb | None:
    """None when W&B is off. Otherwise `project` is set."""
    asked = hp.training_args.get("report_to") or []
    if hp.wandb is None and "wandb" not in ([asked] if isinstance(asked, str) else asked):
        return None
    given = hp.wandb or Wandb()
    return given.model_copy(update={"project": given.project or os.environ.get("WANDB_PROJECT") or "detalign"})


def experiment_key(label: str) -> str:
    """What a Report selects the runs by. Its filters are parsed as code, which a quote in the name would break."""
    return f"x{hash_value(label)[:15]}"


class WandbRun:
    def __init__(self, run: Any) -> None:
        self._run = run
        self._warned = False

    @classmethod
    def start(cls, hp: Hyperparameters, info: TrialInfo, settings: dict[str, Any], scratch: Path) -> Self | None:
        if not (chosen := wandb_settings(hp)):
            return None
        import wandb

        about = {"method": hp.method, "experiment": info.experiment, "trial": info.id, "determined_url": info.url}
        about["experiment_key"] = experiment_key(info.experiment)
        options: dict[str, Any] = {
            "id": hash_value(info.key)[:16],
            "name": hp.training_args.get("run_name") or f"{info.experiment}-trial-{info.id}",
            "project": chosen.project,
            "entity": chosen.entity,
            "group": chosen.group or os.environ.get("WANDB_RUN_GROUP") or info.experiment,
            "job_type": hp.method,
            "tags": chosen.tags or None,
            "notes": info.url,
            "config": redact(settings | about),
            "allow_val_change": True,
            "dir": os.environ.get("WANDB_DIR") or scratch,
            "reinit": "create_new",
            "settings": _PRIVATE | _environment_first(_PATIENCE),
        }
        modes: list[dict[str, Any]] = [{}] if _is_offline() else [{"resume": "allow"}, {"mode": "offline"}]
        for mode in modes:
            try:
                run = wandb.init(**options, **mode)
                run.define_metric(STEP)
                run.define_metric("*", step_metric=STEP)
            except Exception as error:
                warn(f"W&B could not start a run, and training goes on: {str(error) or repr(error)}")
                with suppress(Exception):
                    wandb.teardown()  # until then the failed attempt holds the run's id
                continue
            if run.offline and not os.environ.get("WANDB_DIR"):
                warn("W&B is offline, and its files end with this trial. Set WANDB_DIR to a folder that lasts.")
            return cls(run)
        return None

    @property
    def url(self) -> str | None:
        return None if self._run.offline or self._run.disabled else self._run.url

    @property
    def place(self) -> dict[str, str]:
        """Where a Report finds it. The trial's environment may have chosen the entity and the project."""
        return {"entity": self._run.entity, "project": self._run.project, "key": self._run.config["experiment_key"]}

    def log(self, group: Group, step: int, metrics: Mapping[str, float]) -> None:
        """Under the same names as everywhere else, so that the searcher's metric is found by its own."""
        with self._tolerating():
            self._run.log({**metrics, STEP: step})

    def log_artifacts(self, folder: Path) -> None:
        with self._tolerating():
            artifacts = read_artifacts(folder)
            tables = {
                "samples": (["prompt", "before", "after"], artifacts.samples),
                "worst_pairs": (["origin", "margin", "prompt", "chosen", "rejected"], artifacts.worst),
            }
            if validation := artifacts.trial.get("validation"):
                self._run.summary[_MODEL] = validation["metrics"]
            if artifacts.comparison:
                rows = [_judged_row(pair) for pair in artifacts.comparison.pairs]
                tables["answers"] = (list(rows[0]), rows)
                self._run.summary.update(_verdict(artifacts.comparison))
            for name, (columns, rows) in tables.items():
                if rows:
                    self._run.log({name: _table(columns, rows)})

    def log_rollouts(self, stored: str, step: int) -> None:
        """All that the trial has kept so far. The table replaces the last one, so replayed steps stand in it once."""
        with self._tolerating():
            rows = table_rows(groups_in(json.loads(stored)))
            self._run.log({"rollouts": _table(list(rows[0]), rows), STEP: step})

    def finish(self, failed: bool) -> None:
        with self._tolerating():
            # Tables and plots of runs show the summary, which else holds the last step's values and not the kept one's.
            self._run.summary.update(self._run.summary.get(_MODEL, {}))
        with self._tolerating():
            self._run.finish(exit_code=int(failed))

    @contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                warn(f"W&B failed, and training goes on: {str(error) or repr(error)}")
            self._warned = True


def update_verdicts(results: Results) -> None:
    """For a search that has grown. The verdicts of its earlier trials must now allow for all the trials."""
    stale = {}
    for trial in results.trials:
        before, place, url = trial.artifacts.comparison, trial.artifacts.trial.get("wandb"), trial.links.get("W&B")
        if before and place and url and (now := before.among(results.planned_trials)) is not before:
            stale[f"{place['entity']}/{place['project']}/{url.rpartition('/')[2]}"] = _verdict(now)
    if not stale:
        return
    outdated = "The verdicts of the earlier trials in W&B do not allow for the new trials, so trust the report's."
    if _is_offline():
        warn(f"{outdated} W&B is offline.")
        return
    import wandb

    try:
        api = wandb.Api(timeout=int(_PATIENCE["init_timeout"]))
        for path, verdict in stale.items():
            api.run(path).summary.update(verdict)
    except Exception as error:
        warn(f"{outdated} W&B failed: {str(error) or repr(error)}")


def _is_offline() -> bool:
    return os.environ.get("WANDB_MODE") in ("offline", "disabled")


def _verdict(comparison: Comparison) -> dict[str, Any]:
    decision = decide(comparison)
    return {"ship": decision.ship is True, "verdict": " ".join(decision.lines)}


def _judged_row(pair: AnswerPair) -> dict[str, Any]:
    texts = {"prompt": pair.prompt, "before": pair.baseline.text, "after": pair.answer.text}
    texts |= {"reasoning_before": pair.baseline.reasoning, "reasoning_after": pair.answer.reasoning}
    scores = {"score_before": pair.baseline.score, "score_after": pair.answer.score}
    return {"outcome": outcome(pair), **texts, **scores, "thumbnails": pair.thumbnails}


def _environment_first(defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if f"WANDB_{name.upper()}" not in os.environ}


def _table(columns: list[str], rows: list[dict[str, Any]]) -> Any:
    import wandb

    columns = [column for column in columns if column != "thumbnails"]
    data = [[_cell(row[column]) for column in columns] for row in rows]
    if any(row.get("thumbnails") for row in rows):
        columns.append("images")
        for cells, row in zip(data, rows, strict=True):
            cells.append([wandb.Image(_picture(url), file_type="jpg") for url in row.get("thumbnails") or ()] or None)
    return wandb.Table(columns=list(map(_cell, columns)), data=data)


def _picture(thumbnail: str) -> Any:
    return Image.of_bytes(base64.b64decode(thumbnail.partition(",")[2])).decode()


def _cell(value: Any) -> Any:
    return printable(value) if isinstance(value, str) else value
