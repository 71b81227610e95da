"""The training loop of every method."""

from collections.abc import Iterator
from dataclasses import dataclass

from detalign.common.errors import DetalignError, DivergedError, Preempted
from detalign.runtime.protocol import Runtime, Stop
from detalign.training.checkpoints.checkpointer import Checkpointer
from detalign.training.reporting import Reporter
from detalign.training.schedule import Schedule
from detalign.training.state import TrainingState
from detalign.training.steps import Step, StepFailed, StepSource
from detalign.training.update import Updater, average
from detalign.training.validation import Validator


@dataclass(frozen=True)
class TrainingLoop:
    state: TrainingState
    schedule: Schedule
    source: StepSource
    updater: Updater
    validator: Validator
    checkpointer: Checkpointer
    reporter: Reporter
    runtime: Runtime
    keeps_best: bool
    """Whether the best step, and not the last, becomes the trial's model."""

    def run(self) -> Stop | None:
        """Trains on every rank until the last step, or until the runtime asks for a stop, which it returns."""
        state, schedule, first, stop = self.state, self.schedule, self.state.step, None
        try:
            if state.validation_pending:
                stop = self._validate_and_save()
            elif state.step == 0 and 0 in schedule.validate_at:
                self.reporter.log("validation", 0, self.validator.validate(state))
            steps = self._steps()
            while not (stop or schedule.is_over(state)):
                step = next(steps)
                with self.validator.artifacts.timing("training"):
                    state.unlogged.append(self.updater.update(step, state.step + 1))
                state.step, state.stream_positions = state.step + 1, step.position
                if state.step in schedule.log_at:
                    self._log()
                self.checkpointer.raise_if_failed()
                stop = self._validate_and_save()
        except Preempted:  # while a server was away
            if state.step == first:
                raise
            stop = "interrupted"
        finally:
            self.checkpointer.wait()  # a step that fails must not lose the checkpoint before it
        return stop

    def _steps(self) -> Iterator[Step]:
        state, first = self.state, self.state.step
        try:
            yield from self.source.steps_after(first, state.stream_positions)
        except (StepFailed, Preempted):
            if state.step > first and state.step not in self.schedule.save_at:
                self.checkpointer.save(state, is_result=False)
            raise

    def _log(self) -> None:
        self.reporter.log("training", self.state.step, average(self.state.unlogged))
        self.state.unlogged = []

    def _validate_and_save(self) -> Stop | None:
        state, schedule = self.state, self.schedule
        saved_before = state.validation_pending
        if state.step in schedule.validate_at or saved_before:
            self._validate()
        if (is_last := schedule.is_over(state)) and state.unlogged:
            self._log()
        self.reporter.progress(state.step)
        stop = self.runtime.should_stop(state.step)
        is_result = is_last or stop == "stopped" or (self.keeps_best and state.step == state.best_step)
        if state.step in schedule.save_at or is_result or stop or saved_before:
            self.checkpointer.save(state, is_result)
        return None if is_last else stop

    def _validate(self) -> None:
        state = self.state
        try:
            metrics = self.validator.validate(state)
        except DivergedError:
            raise
        except (DetalignError, Preempted):  # the step itself is good, so a restart need only validate it
            state.validation_pending = True
            self.checkpointer.save(state, is_result=True)
            raise
        state.validation_pending = False
        self.reporter.log("validation", state.step, metrics)
        self.updater.engine.after_validation(metrics)
