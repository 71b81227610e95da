"""Takes micro-batches through the policy, the frozen models and the objective, for training and for validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detalign.common.errors import DivergedError
from detalign.config import metrics
from detalign.config.hyperparameters import Hyperparameters
from detalign.config.metrics import PerExampleStats
from detalign.data.packing import planning
from detalign.data.packing.batch import Batch
from detalign.methods.base import Objective, to_device
from detalign.methods.records import Example, Examples
from detalign.models.head import Head
from detalign.models.image_probe import expect_images
from detalign.models.scorer import Scorer, Scores
from detalign.models.scoring import CHUNK, ExampleScores, my_micro_batches
from detalign.training.reference.live import LiveScores
from detalign.training.reference.provider import FrozenScores
from detalign.training.reference.teacher import Teacher

_ROWS_NAMED = 8

Part = tuple[list[int], list[Example]]
"""A micro-batch's examples, after their indices."""


def router_coefficient(hp: Hyperparameters, config: Any) -> float:
    config = config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        return 0.0
    return getattr(config, "router_aux_loss_coef", 0.0) if hp.router_aux_loss_coef is None else hp.router_aux_loss_coef


@dataclass(frozen=True)
class MicroBatchResult:
    indices: list[int]
    examples: list[Example]
    batch: Batch
    stats: dict[str, Tensor]
    """They stay on the device until the step is over, so that nothing waits for them."""
    logps: Tensor | None
    """The policy's, as [answers, trained tokens] and without gradients. None from a reward model."""

    def detached(self) -> "MicroBatchResult":
        return replace(self, stats={name: values.detach() for name, values in self.stats.items()})


@dataclass(frozen=True)
class MicroBatchRunner:
    scorer: Scorer
    objective: Objective
    frozen: Mapping[str, FrozenScores]
    router_coefficient: float
    batch_size: int
    eval_batch_size: int
    max_tokens: int | None
    scoring_budget: int

    @property
    def teacher(self) -> Teacher | None:
        return next((one.teacher for one in self.frozen.values() if one.teacher), None)

    def plan(self, examples: Sequence[Example], size: int, budget: int | None) -> list[planning.MicroBatch]:
        """This rank's micro-batches. A loss that mixes examples is defined by `size`, so no budget regroups them."""
        live = (one.train for one in self.frozen.values() if isinstance(one.train, LiveScores))
        for scorer in (self.scorer, *(one.scorer for one in live)):
            expect_images(scorer, examples)
        if self.teacher:
            self.teacher.expect_images(examples)
        if budget and not self.objective.mixes_examples:
            return my_micro_batches(self.scorer, examples, budget)
        placement = self.scorer.placement
        if self.objective.mixes_examples or (self.scorer.layout.packed and not self.objective.keeps_prompts_together):
            groups = planning.by_count(len(examples), size)
        else:
            groups = (planning.by_prompts if self.scorer.layout.packed else planning.by_length)(examples, size)
        return planning.share_of(groups, examples, placement.data_rank, placement.data_ranks)

    def head(self, examples: Sequence[Example], batch: Batch, training: bool) -> Head:
        """What the policy computes for this micro-batch. A teacher reads it now, so all ranks must call it."""
        objective = self.objective
        return Head(
            temperature=objective.temperature,
            top1=objective.needs_top1 and not training,
            log_sum_squares=objective.needs_log_sum_squares,
            lesson=self.teacher.lesson(examples, batch) if self.teacher else None,
        )

    def frozen_logps(self, parts: Sequence[Part], batches: Sequence[Batch], training: bool) -> list[dict[str, Tensor]]:
        """For each micro-batch, the log-probs of each frozen model but a teacher."""
        by_role = {}
        for role, frozen in self.frozen.items() if self.objective.needs_frozen else ():
            scores = frozen.train if training else frozen.eval
            if frozen.teacher:
                continue
            assert scores
            if isinstance(scores, LiveScores):
                by_role[role] = scores.each([examples for _, examples in parts], batches, self.objective.temperature)
            else:
                by_role[role] = [scores(*part, batch) for part, batch in zip(parts, batches, strict=True)]
        return [{role: logps[at] for role, logps in by_role.items()} for at in range(len(batches))]

    def run(self, indices: list[int], examples: list[Example]) -> MicroBatchResult:
        """For training."""
        batch = self.scorer.batch(examples)
        (frozen,) = self.frozen_logps([(indices, examples)], [batch], training=True)
        outputs = self.scorer(batch, self.head(examples, batch, training=True), router_loss=self.router_coefficient > 0)
        return self.result(indices, examples, outputs, frozen)

    def result(
        self, indices: list[int], examples: list[Example], outputs: Scores, frozen: Mapping[str, Tensor]
    ) -> MicroBatchResult:
        stats = self.objective(examples, outputs, frozen)
        if outputs.router_loss is not None:
            units = to_device([self.objective.units(example) for example in examples], stats["loss"])
            stats["loss"] = stats["loss"] + self.router_coefficient * outputs.router_loss * units
        logps = None if self.scorer.is_reward_model else outputs.logps.detach()
        return MicroBatchResult(indices, examples, outputs.batch, stats, logps)

    def logps_by_index(self, results: Sequence[MicroBatchResult]) -> dict[int, ExampleScores]:
        """The policy's log-probs of the trained tokens, for all ranks' results. All ranks must call it."""
        mine = {}
        for result in results:
            assert result.logps is not None
            rows = map(np.extract, result.batch.is_token, result.logps.cpu().numpy())
            for index, example in zip(result.indices, result.examples, strict=True):
                mine[index] = [next(rows) for _ in example.answers]
        return {index: logps for part in self.scorer.placement.gather(mine) for index, logps in part.items()}

    def to_host(self, results: Sequence[MicroBatchResult], scalar: Any = 0.0) -> tuple[PerExampleStats, float]:
        """These results' statistics, and one more number that may lie on the device, in a single transfer."""
        if not results:
            return {}, float(scalar)
        names = list(results[0].stats)
        table = torch.cat([torch.stack([r.stats[name].detach().float() for name in names]) for r in results], 1)
        if isinstance(scalar, Tensor) and scalar.device == table.device:
            values = torch.cat([table.flatten(), scalar.float().view(1)]).cpu().numpy()
            columns, scalar = values[:-1].reshape(table.shape), values[-1]
        else:
            columns = table.cpu().numpy()
        stats: dict[str, NDArray[Any]] = dict(zip(names, columns, strict=True))
        rows = [
            {"index": index, "units": self.objective.units(example), **self.objective.example_stats(example)}
            for result in results
            for index, example in zip(result.indices, result.examples, strict=True)
        ]
        return stats | {name: np.array([row[name] for row in rows]) for name in rows[0]}, float(scalar)

    def validate(self, held_out: Examples) -> PerExampleStats:
        """Every example's statistics, once and in order, on every rank.

        The micro-batches are those of the reference pass, so a policy that has not moved ties exactly.
        """
        placement = self.scorer.placement
        size = len(held_out) if self.objective.mixes_examples else CHUNK * placement.data_ranks
        parts = []
        with self.scorer.evaluating():
            for start in range(0, len(held_out), size):
                chunk = [held_out[index] for index in range(start, min(start + size, len(held_out)))]
                plan = self.plan(chunk, self.eval_batch_size, self.scoring_budget)
                mine = [([start + at for at in members], [chunk[at] for at in members]) for members, _ in plan]
                batches = [self.scorer.batch(examples) for _, examples in mine]
                frozen = self.frozen_logps(mine, batches, training=False)
                heads = (self.head(own, batch, training=False) for (_, own), batch in zip(mine, batches, strict=True))
                found = zip(mine, self.scorer.each(batches, heads), frozen, plan, strict=True)
                results = [self.result(*part, out, logps) for part, out, logps, one in found if one.counts]
                parts.append(self.to_host(results)[0])
        stats = metrics.concatenate(placement.gather(metrics.concatenate(parts)))
        order = np.argsort(stats["index"])
        return {name: values[order] for name, values in stats.items()}


def require_finite(stats: PerExampleStats, examples: Examples | Mapping[int, Example], what: str, step: int) -> None:
    if broken := [examples[int(index)].origin for index in stats["index"][~np.isfinite(stats["loss"])]]:
        more = f" and {len(broken) - _ROWS_NAMED} more" if len(broken) > _ROWS_NAMED else ""
        raise DivergedError(f"The {what} is not finite at step {step}, on {', '.join(broken[:_ROWS_NAMED])}{more}.")
