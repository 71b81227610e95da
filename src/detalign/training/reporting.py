"""Sends a trial's metrics and progress to the runtime, the terminal, and whatever else is listening."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from transformers import TrainerControl, TrainerState, TrainingArguments

from detalign.reports import rollouts
from detalign.reports.wandb_run import WandbRun
from detalign.runtime.distributed import ranks
from detalign.runtime.protocol import Group, Runtime
from detalign.training.checkpoints.artifacts import Artifacts
from detalign.training.engine.engine import Engine
from detalign.training.schedule import Schedule

_IN_THE_PROGRESS_BAR = ("loss", "score", "eval_loss", "eval_accuracy", "eval_win_rate")


class MetricLogger(Protocol):
    def log(self, group: Group, step: int, metrics: Mapping[str, float]) -> None: ...


class Reporter:
    def __init__(
        self, runtime: Runtime, schedule: Schedule, loggers: Sequence[MetricLogger], advance: Callable[[int, str], None]
    ) -> None:
        """`advance` moves the progress bar."""
        self._runtime, self._schedule, self._loggers, self._advance = runtime, schedule, loggers, advance
        self._shown: dict[str, float] = {}

    def log(self, group: Group, step: int, metrics: dict[str, float]) -> None:
        clock = {"batches": step} if group == "validation" else {}
        metrics = metrics | clock | {"epoch": step / self._schedule.steps_per_epoch}
        self._runtime.report(group, step, metrics)
        for logger in self._loggers:
            logger.log(group, step, metrics)
        self._shown |= {name: metrics[name] for name in _IN_THE_PROGRESS_BAR if name in metrics}

    def progress(self, step: int) -> None:
        self._runtime.report_progress(step / self._schedule.steps)
        self._advance(step, "  ".join(f"{name} {value:.4g}" for name, value in self._shown.items()))


class RolloutsToWandb:
    """Sends the kept roll-outs along with the first metrics that follow a change in them."""

    def __init__(self, run: WandbRun, artifacts: Artifacts) -> None:
        self._run, self._artifacts, self._sent = run, artifacts, ""

    def log(self, group: Group, step: int, metrics: Mapping[str, float]) -> None:
        if (stored := self._artifacts.files.get(rollouts.FILE, "")) != self._sent:
            self._run.log_rollouts(stored, step)
            self._sent = stored


class Integrations:
    """Drives the callbacks of `report_to` as a transformers Trainer would. Enter it before the first log."""

    def __init__(self, arguments: TrainingArguments, engine: Engine, tokenizer: Any, step: int) -> None:
        from transformers.integrations import get_reporting_integration_callbacks

        self._callbacks = [kind() for kind in get_reporting_integration_callbacks(arguments.report_to)]
        self._arguments = arguments
        self._state = TrainerState(
            global_step=step,
            max_steps=arguments.max_steps,
            is_world_process_zero=ranks.is_rank_zero(),
            is_local_process_zero=ranks.is_local_rank_zero(),
        )
        self._objects = {"model": engine.policy, "optimizer": engine.optimizer, "lr_scheduler": engine.scheduler}
        self._objects["processing_class"] = tokenizer

    def _call(self, event: str, **values: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(self._arguments, self._state, TrainerControl(), **self._objects, **values)

    def __enter__(self) -> "Integrations":
        self._call("on_init_end")
        self._call("on_train_begin")
        return self

    def __exit__(self, *_: object) -> None:
        self._call("on_train_end")

    def log(self, group: Group, step: int, metrics: Mapping[str, float]) -> None:
        self._state.global_step, self._state.epoch = step, metrics["epoch"]
        self._state.log_history.append({**metrics, "step": step})
        self._call("on_log", logs=dict(metrics))
        if group == "validation":
            self._call("on_evaluate", metrics=dict(metrics))
