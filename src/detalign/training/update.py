"""One optimizer step: its micro-batches forward and backward, the update, and the step's metrics."""

import contextlib
import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from detalign.common.errors import DivergedError
from detalign.config import metrics
from detalign.config.settings import Settings
from detalign.models.gradient_check import expecting_gradients
from detalign.models.scorer import explained_out_of_memory
from detalign.training.engine.engine import Engine
from detalign.training.micro_batches import MicroBatchResult, MicroBatchRunner, require_finite
from detalign.training.steps import Step

_OF_THE_LAST_STEP = ("grad_norm", "learning_rate", "skipped_prompts")


@dataclass(frozen=True)
class Updater:
    engine: Engine
    runner: MicroBatchRunner
    settings: Settings
    first_runner: MicroBatchRunner
    """For step 1, which may take its reference log-probs from elsewhere."""

    def update(self, step: Step, number: int) -> dict[str, float]:
        """Trains on the step with that number, counted from 1. The host waits for the device once, at the end."""
        started, learning_rate = time.perf_counter(), self.engine.learning_rate
        if step.examples:
            found = self._train(step, number)
        else:
            found = {"useful": 0, "computed": 0}
            self.engine.skip_step()
        for frozen in self.runner.frozen.values():
            if frozen.moving:
                frozen.moving.after_step(number)
        seconds = time.perf_counter() - started + step.metrics.get("seconds", 0)
        return found | step.metrics | {"learning_rate": learning_rate, "seconds": seconds}

    def _train(self, step: Step, number: int) -> dict[str, float]:
        placement = self.runner.scorer.placement
        # Dropout then depends on the step alone: a resume repeats it, and ranks that split one model agree on it.
        own = placement.data_rank + placement.stage * placement.data_ranks
        torch.manual_seed(hash((self.settings.seed, number - 1, own)))
        with expecting_gradients(self.engine.policy) if number == 1 else contextlib.nullcontext():
            results = self._accumulate_gradients(step, self.first_runner if number == 1 else self.runner)
        if step.on_logps:
            logps = self.runner.logps_by_index(results)
            step.on_logps([logps[index] for index in step.indices])
        grad_norm = self.engine.step()
        if (every := self.settings.torch_empty_cache_steps) and number % every == 0:
            torch.cuda.empty_cache()

        mine, norm = self.runner.to_host(results, 0.0 if grad_norm is None else grad_norm)
        parts = placement.gather((mine, [(r.batch.useful_tokens, r.batch.computed_tokens) for r in results]))
        stats = metrics.concatenate(part for part, _ in parts)
        require_finite(stats, dict(zip(step.indices, step.examples, strict=True)), "loss", number)
        found = metrics.training_metrics(self.runner.objective.metrics, stats)
        if not math.isfinite(norm) and self.settings.dtype != "float16":  # there the loss scaler skips the step
            raise DivergedError(f"The gradient is not finite at step {number}.")
        if math.isfinite(norm) and grad_norm is not None:
            found["grad_norm"] = norm
        useful, computed = np.sum([pair for _, pairs in parts for pair in pairs], axis=0).tolist()
        return found | {"useful": useful, "computed": computed}

    def _accumulate_gradients(self, step: Step, runner: MicroBatchRunner) -> list[MicroBatchResult]:
        self.engine.model.train()
        # Gradients are averaged over the ranks, and the step's loss is a mean over all of its units.
        scale = runner.scorer.placement.data_ranks / sum(map(runner.objective.units, step.examples))
        plan = runner.plan(step.examples, runner.batch_size, runner.max_tokens)
        results = []
        for number, (members, counts) in enumerate(plan, 1):
            with self.engine.accumulating(last=number == len(plan)):
                result = runner.run([step.indices[at] for at in members], [step.examples[at] for at in members])
                with explained_out_of_memory(result.batch):
                    self.engine.backward(result.stats["loss"].sum() * (scale * counts))
            if counts:  # else it only keeps this rank in step with the others
                results.append(result.detached())
        return results


def average(steps: list[dict[str, float]]) -> dict[str, float]:
    """What is logged for these results of `update`. Each metric is a mean over the steps that have it."""
    names = dict.fromkeys(name for step in steps for name in step if name not in _OF_THE_LAST_STEP)
    values = {name: [step[name] for step in steps if name in step] for name in names}
    useful, computed, seconds = (sum(values.pop(name)) for name in ("useful", "computed", "seconds"))
    return (
        {name: sum(found) / len(found) for name, found in values.items()}
        | {name: steps[-1][name] for name in _OF_THE_LAST_STEP if name in steps[-1]}
        | ({"tokens_per_second": useful / seconds, "effective_token_ratio": useful / computed} if computed else {})
    )
