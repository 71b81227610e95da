"""Reference log-probs computed for each micro-batch."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from detalign.distributed import ranks
from detalign.distributed.shards import gathered, local_part, reshard
from detalign.models.scorer import Scorer
from detalign.packing.batch import Batch
from detalign.records import Example


class LiveScores:
    def __init__(
        self, scorer: Scorer, as_reference: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    ) -> None:
        """`as_reference` turns the scorer's model into the reference for a while, as switching an adapter off does."""
        self.scorer, self._as_reference = scorer, as_reference

    def __call__(self, indices: Sequence[int], examples: Sequence[Example], batch: Batch) -> Tensor:
        if self.scorer.layout.packed != (batch.row is not None):
            batch = self.scorer.batch(examples)
        with self.scorer.evaluating(), self._as_reference():
            return self.scorer(batch).logps


def trained_twins(policy: nn.Module, reference: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Each trained weight of the policy, beside the same weight of a reference that was built the same way."""
    for model in (policy, reference):
        reshard(model)
    twins = zip(policy.parameters(), reference.parameters(), strict=True)
    return [(trained, twin) for trained, twin in twins if trained.requires_grad]


def mix_in(twins: list[tuple[Tensor, Tensor]], alpha: float) -> None:
    """TR-DPO's update of the reference (arXiv 2404.09656)."""
    for trained, twin in twins:
        with gathered([trained]) as (source,), gathered([twin], modify=True) as (target,), torch.no_grad():
            target.lerp_(source.to(target.dtype), alpha)


def save_twins(twins: list[tuple[Tensor, Tensor]], checkpoint: Path) -> None:
    """A reference that moves is part of the trial's state. Each rank writes its own part."""
    checkpoint.mkdir(parents=True, exist_ok=True)
    torch.save([local_part(twin).clone() for _, twin in twins], checkpoint / f"reference_{ranks.rank()}.pt")


def load_twins(twins: list[tuple[Tensor, Tensor]], checkpoint: Path) -> None:
    saved = torch.load(checkpoint / f"reference_{ranks.rank()}.pt", map_location="cpu")
    for (_, twin), part in zip(twins, saved, strict=True):
        local_part(twin).copy_(part)
        if hasattr(twin, "partition"):  # ZeRO-3 keeps small weights whole as well, and that copy is now stale
            twin.partition(has_been_updated=False)
