"""Connects a Trainer to a runtime: metrics and progress go out, stops come in, and checkpoints are handed over."""

from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from detalign.runtime.protocol import Group, Runtime, Stop


def group_of(logs: dict[str, Any]) -> Group:
    return "validation" if any(name.startswith("eval_") for name in logs) else "training"


class RuntimeCallback(TrainerCallback):
    def __init__(self, runtime: Runtime, store: Callable[[Path, int], None]) -> None:
        """`store` is given each checkpoint's folder and step, once the Trainer has written it."""
        self.runtime, self._store = runtime, store
        self.stop: Stop | None = None
        self._stored_step: int | None = None

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "train_runtime" in logs:  # the Trainer's closing summary
            return
        numbers = {name: value for name, value in logs.items() if isinstance(value, Real)}
        group = group_of(numbers)
        step = {"batches": state.global_step} if group == "validation" else {}
        self.runtime.report(group, state.global_step, numbers | step)  # type: ignore[arg-type]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.runtime.report_progress(state.global_step / state.max_steps)
        if not control.should_evaluate:
            self._heed_stop(state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step:
            self._heed_stop(state, control)

    def _heed_stop(self, state: Any, control: Any) -> None:
        self.stop = self.stop or self.runtime.should_stop(state.global_step)
        if self.stop == "interrupted" and state.global_step >= state.max_steps:
            self.stop = None  # nothing is left to resume
        if self.stop:
            control.should_save = control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self._stored_step:  # an epoch's end can ask for a step's checkpoint a second time
            return
        self._store(Path(args.output_dir) / f"checkpoint-{state.global_step}", state.global_step)
        self._stored_step = state.global_step
