"""Reference log-probs computed for each micro-batch."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from detalign.data.packing.batch import Batch
from detalign.methods.base import ReferenceSync
from detalign.methods.records import Example
from detalign.models.head import Head
from detalign.models.low_bits import rounded_stochastically
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.distributed.shards import gathered, local_part, reshard
from detalign.runtime.storage.checkpoint.manifest import read_manifest


class LiveScores:
    def __init__(
        self, scorer: Scorer, as_reference: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
    ) -> None:
        """`as_reference` turns the scorer's model into the reference for a while, as switching an adapter off does."""
        self.scorer, self._as_reference = scorer, as_reference

    def __call__(self, indices: Sequence[int], examples: Sequence[Example], batch: Batch) -> Tensor:
        return self.each([examples], [batch])[0]

    def each(
        self, examples: Sequence[Sequence[Example]], batches: Sequence[Batch], temperature: float = 1.0
    ) -> list[Tensor]:
        if self.scorer.layout.packed != (batches[0].row is not None):
            batches = list(map(self.scorer.batch, examples))
        heads = [Head(temperature=temperature)] * len(batches)
        with self.scorer.evaluating(), self._as_reference():
            return [scores.logps for scores in self.scorer.each(batches, heads)]


@dataclass(frozen=True)
class MovingReference:
    """TR-DPO's reference (arXiv 2404.09656), which follows the policy. It was built the same way as the policy."""

    role: str
    policy: nn.Module
    reference: nn.Module
    sync: ReferenceSync
    placement: Placement

    def _parameter_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each trained weight of the policy, with the same weight of the reference."""
        for model in (self.policy, self.reference):
            reshard(model)
        pairs = zip(self.policy.parameters(), self.reference.parameters(), strict=True)
        return [(trained, frozen) for trained, frozen in pairs if trained.requires_grad]

    def after_step(self, step: int) -> None:
        dtype = self.placement.stochastic_dtype
        if step % self.sync.every == 0:
            for number, (trained, frozen) in enumerate(self._parameter_pairs()):
                with gathered([trained]) as (source,), gathered([frozen], modify=True) as (target,), torch.no_grad():
                    if dtype:  # rounded to nearest, it would follow the policy all the way or not at all
                        mixed = target.float().lerp(source.to(dtype).float(), self.sync.alpha)
                        target.copy_(rounded_stochastically(mixed, dtype, f"{step}/{number}"))
                    else:
                        target.lerp_(source.to(target.dtype), self.sync.alpha)

    def save(self, folder: Path, is_result: bool) -> None:
        """Each rank writes its own shards."""
        shards = [local_part(frozen).clone() for _, frozen in self._parameter_pairs()]
        torch.save(shards, folder / f"{self.role}_{ranks.rank()}.pt")

    def load(self, folder: Path) -> None:
        weights, then = [frozen for _, frozen in self._parameter_pairs()], read_manifest(folder).ranks

        def read(rank: int) -> list[Tensor]:
            return torch.load(folder / f"{self.role}_{rank}.pt", map_location="cpu", mmap=True)

        if then == ranks.count():
            for frozen, shard in zip(weights, read(ranks.rank()), strict=True):
                local_part(frozen).copy_(shard)
                if hasattr(frozen, "partition"):  # ZeRO-3 keeps small weights whole as well, and that copy is now stale
                    frozen.partition(has_been_updated=False)
            return
        placement = self.placement
        is_sharded = placement.split.sharding in ("zero3", "fsdp2")
        files = map(read, range(then) if is_sharded else [placement.stage * then // placement.split.pp])
        for frozen, *shards in zip(weights, *files, strict=True):
            with gathered([frozen], modify=True) as (whole,):  # ZeRO-3 pads its shards, and FSDP2 splits the rows
                whole.copy_(torch.cat([shard.flatten() for shard in shards])[: whole.numel()].view_as(whole))
