"""Takes micro-batches through the policy, the reference and the objective, for training and for validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detalign import metrics
from detalign.config.hyperparameters import DpoHyperparameters, Hyperparameters, RmHyperparameters
from detalign.losses.objectives import BradleyTerry, Figures, Objective, Paired, Supervised, Unpaired
from detalign.models.head import Head
from detalign.models.scorer import Scorer
from detalign.models.scoring import CHUNK, my_micro_batches
from detalign.packing import planning
from detalign.packing.batch import Batch
from detalign.records import Example, Examples
from detalign.reference.agreement import ReferenceScores
from detalign.reference.provider import Reference


def objective_for(hp: Hyperparameters) -> Objective:
    if isinstance(hp, DpoHyperparameters):
        return Unpaired(hp) if hp.row_kind == "unpaired" else Paired(hp)
    if isinstance(hp, RmHyperparameters):
        return BradleyTerry(hp.center_rewards_coefficient or 0.0)
    return Supervised()


def router_coefficient(hp: Hyperparameters, config: Any) -> float:
    config = config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        return 0.0
    return getattr(config, "router_aux_loss_coef", 0.0) if hp.router_aux_loss_coef is None else hp.router_aux_loss_coef


@dataclass(frozen=True)
class Result:
    """One micro-batch. The figures stay on the device until the step is over, so that nothing waits for them."""

    indices: list[int]
    examples: list[Example]
    batch: Batch
    figures: Figures


@dataclass(frozen=True)
class Passes:
    scorer: Scorer
    objective: Objective
    reference: Reference
    router_coefficient: float
    batch_size: int
    eval_batch_size: int
    max_tokens: int | None
    scoring_budget: int

    def plan(self, examples: Sequence[Example], size: int, budget: int | None) -> list[planning.MicroBatch]:
        """This rank's micro-batches. A loss that mixes examples is defined by `size`, so no budget regroups them."""
        if budget and not self.objective.mixes_examples:
            return my_micro_batches(self.scorer, examples, budget)
        placement = self.scorer.placement
        return planning.share_of(
            planning.by_count(len(examples), size), examples, placement.data_rank, placement.data_ranks
        )

    def run(self, indices: list[int], examples: list[Example], training: bool) -> Result:
        batch = self.scorer.batch(examples)
        scores: ReferenceScores | None = self.reference.train if training else self.reference.eval
        reference = scores(indices, examples, batch) if scores else None
        top1 = not training and isinstance(self.objective, Supervised)
        head = Head(top1=top1, log_sum_squares=self.objective.needs_log_sum_squares)
        outputs = self.scorer(batch, head, router_loss=training and self.router_coefficient > 0)
        figures = self.objective(examples, outputs, reference)
        if outputs.router_loss is not None:
            units = torch.tensor([self.objective.units(example) for example in examples]).to(figures["loss"])
            figures["loss"] = figures["loss"] + self.router_coefficient * outputs.router_loss * units
        return Result(indices, examples, batch, figures)

    def collect(self, results: Sequence[Result]) -> dict[str, NDArray[Any]]:
        """These results' figures on the host, in one transfer."""
        if not results:
            return {}
        names = list(results[0].figures)
        parts: list[Tensor] = [torch.stack([r.figures[name].detach().float() for name in names]) for r in results]
        figures = dict(zip(names, torch.cat(parts, 1).cpu().numpy(), strict=True))
        examples = [example for result in results for example in result.examples]
        figures["index"] = np.array([index for result in results for index in result.indices])
        figures["units"] = np.array([self.objective.units(example) for example in examples])
        if "chosen" in figures:
            figures["chosen_length"], figures["rejected_length"] = np.array(
                [[len(answer.ids) for answer in example.answers] for example in examples]
            ).T
        return figures

    def validate(self, held_out: Examples) -> dict[str, NDArray[Any]]:
        """Every example's figures, once and in order, on every rank.

        The micro-batches are those of the reference pass, so a policy that has not moved ties exactly.
        """
        placement = self.scorer.placement
        size = CHUNK * placement.data_ranks
        size = len(held_out) if self.objective.mixes_examples else size
        parts = []
        with self.scorer.evaluating():
            for start in range(0, len(held_out), size):
                chunk = [held_out[index] for index in range(start, min(start + size, len(held_out)))]
                results = []
                for members, counts in self.plan(chunk, self.eval_batch_size, self.scoring_budget):
                    result = self.run([start + at for at in members], [chunk[at] for at in members], training=False)
                    results += [result] * counts
                parts.append(self.collect(results))
        figures = metrics.join(placement.gather(metrics.join(parts)))
        order = np.argsort(figures["index"])
        return {name: values[order] for name, values in figures.items()}
