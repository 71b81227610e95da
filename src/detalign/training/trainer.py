"""The one Trainer of all three methods."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PrinterCallback, Trainer

from detalign import metrics
from detalign.config.hyperparameters import Hyperparameters
from detalign.errors import DivergedError
from detalign.models.gradient_check import expecting_gradients
from detalign.models.scorer import explained_out_of_memory
from detalign.records import Examples
from detalign.training import optimizers
from detalign.training.passes import Passes, Result
from detalign.training.saving import save_model
from detalign.training.schedule import Schedule
from detalign.training.steps import Step, StepLoader


@dataclass
class Tally:
    """What a checkpoint has to remember beside the Trainer's own state."""

    unlogged: list[dict[str, float]] = field(default_factory=list)
    """The metrics of each step since the last log."""
    stream_positions: list[Any] | None = None
    best_step: int | None = None
    best_value: float | None = None


class AlignmentTrainer(Trainer):
    """A step's micro-batches run inside `training_step`, so that their number can change from step to step."""

    def __init__(
        self,
        hp: Hyperparameters,
        passes: Passes,
        schedule: Schedule,
        steps: Iterator[Step],
        held_out: Examples,
        tally: Tally,
        **trainer_arguments: Any,
    ) -> None:
        super().__init__(**trainer_arguments)
        self.remove_callback(PrinterCallback)
        self.hp, self.passes, self.schedule, self.held_out, self.tally = hp, passes, schedule, held_out, tally
        self.placement = passes.scorer.placement
        self.predictions: dict[str, NDArray[Any]] = {}
        """The figures of the latest validation."""
        self.wants_full_weights: Callable[[], bool] = lambda: True
        """Whether a save gathers a ZeRO-3 model's weights, which its shards hold anyway."""
        self.before_save: Callable[[], None] = lambda: None
        self._loader = StepLoader(steps, schedule.steps)
        self._clock = time.perf_counter()

    def get_train_dataloader(self) -> StepLoader:
        return self._loader

    def get_resumed_dataloader(self, dataloader: StepLoader, num_batches: int) -> StepLoader:
        return dataloader  # its steps already start after the checkpoint's

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:  # type: ignore[has-type]
            self.optimizer = optimizers.adjust(super().create_optimizer(model), self.model, self.hp, self.args)
        return self.optimizer

    def training_step(self, model: Any, inputs: dict[str, Step], num_items_in_batch: Any = None) -> Tensor:
        with contextlib.nullcontext() if self.state.global_step else expecting_gradients(self.model):
            return self._train_on(model, inputs["step"])

    def _train_on(self, model: Any, step: Step) -> Tensor:
        passes, placement = self.passes, self.placement
        self._clock = time.perf_counter()
        # Dropout then depends on the step alone: a resume repeats it, and ranks that split one model agree on it.
        torch.manual_seed(hash((self.args.seed, self.state.global_step, placement.data_rank)))
        model.train()
        # Gradients are averaged over the ranks, and the step's loss is a mean over all of its units.
        share = placement.data_ranks / sum(map(passes.objective.units, step.examples))
        plan = passes.plan(step.examples, passes.batch_size, passes.max_tokens)
        results = []
        for number, (members, counts) in enumerate(plan, 1):
            with self._gradient_sync(model, last=number == len(plan)):
                result = passes.run([step.indices[at] for at in members], [step.examples[at] for at in members], True)
                with explained_out_of_memory(result.batch):
                    options = {"scale_wrt_gas": False} if self.is_deepspeed_enabled else {}
                    self.accelerator.backward(result.figures["loss"].sum() * (share * counts), **options)
            if counts:
                results.append(dataclasses.replace(result, figures={k: v.detach() for k, v in result.figures.items()}))
        return torch.tensor(self._record(step, results), device=self.args.device)

    @contextlib.contextmanager
    def _gradient_sync(self, model: Any, last: bool) -> Iterator[None]:
        """DeepSpeed steps when told to sync. Sharded gradients are reduced at once, which is what keeps them small."""
        self.accelerator.sync_gradients = last
        waits = not last and isinstance(model, torch.nn.parallel.DistributedDataParallel)
        with model.no_sync() if waits else contextlib.nullcontext():
            yield

    def _record(self, step: Step, results: list[Result]) -> float:
        tokens = [(result.batch.useful_tokens, result.batch.computed_tokens) for result in results]
        parts = self.placement.gather((self.passes.collect(results), tokens))
        figures = metrics.join(part for part, _ in parts)
        self._require_finite(figures, dict(zip(step.indices, step.examples, strict=True)), self.state.global_step + 1)
        useful, computed = np.sum([pair for _, pairs in parts for pair in pairs], axis=0).tolist()
        entry = metrics.training_metrics(figures) | {"useful": useful, "computed": computed}
        self.tally.unlogged.append(entry | {"seconds": time.perf_counter() - self._clock})
        self.tally.stream_positions = step.stream_positions
        return entry["loss"]

    def finish_timing(self) -> None:
        """Extends the step's time over the optimizer's part of it."""
        self.tally.unlogged[-1]["seconds"] = time.perf_counter() - self._clock

    def _require_finite(self, figures: metrics.Figures, examples: Any, step: int, what: str = "loss") -> None:
        if broken := [examples[int(index)].origin for index in figures["index"][~np.isfinite(figures["loss"])]]:
            rows = ", ".join(broken[:8]) + (f" and {len(broken) - 8} more" if len(broken) > 8 else "")
            raise DivergedError(f"The {what} is not finite at step {step}, on {rows}.")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "train_runtime" in logs:
            return
        step = self.state.global_step
        if "loss" in logs:
            window, self.tally.unlogged = self.tally.unlogged, []
            sums = {name: sum(entry[name] for entry in window) for name in window[0]}
            useful, computed, seconds = sums.pop("useful"), sums.pop("computed"), sums.pop("seconds")
            logs = logs | {name: total / len(window) for name, total in sums.items()}
            logs |= {"tokens_per_second": useful / seconds, "effective_token_ratio": useful / computed}
            if not math.isfinite(logs.get("grad_norm", 0)):
                if not self.args.fp16:
                    raise DivergedError(f"The gradient is not finite at step {step}.")
                del logs["grad_norm"]  # the loss scaler skipped this step
        self.state.epoch = step / self.schedule.steps_per_epoch
        super().log(logs, start_time)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        if not len(self.held_out):
            return {}
        self.predictions = self.passes.validate(self.held_out)
        self._require_finite(self.predictions, self.held_out, self.state.global_step, "held-out loss")
        found = metrics.held_out_metrics(self.predictions) | {"batches": self.state.global_step}
        self.log(found)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, found)  # type: ignore[has-type]
        return found

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self.before_save()
        folder = Path(output_dir or self.args.output_dir)
        save_model(self.model, self.processing_class, self.placement, folder, self.wants_full_weights())
