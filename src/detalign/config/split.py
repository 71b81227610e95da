"""How a trial is split over its ranks. It needs no pydantic, since `detalign doctor` runs models without it."""

from dataclasses import dataclass
from typing import Literal

Sharding = Literal["none", "zero0", "zero1", "zero2", "zero3", "fsdp2"]


@dataclass(frozen=True)
class Parallelism:
    sharding: Sharding
    offload: bool
    tp: int
    """Ranks that split each weight matrix."""
    sp: int
    """Ranks that split each packed row."""

    @property
    def ranks_per_row(self) -> int:
        """Ranks that work on the same examples."""
        return self.tp * self.sp

    @property
    def uses_dtensors(self) -> bool:
        return self.sharding == "fsdp2" or self.tp > 1
