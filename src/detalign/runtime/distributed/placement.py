"""Where and in what precision this rank computes, and how models are split over the ranks."""

import datetime
import os
import resource
import sys
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from detalign.common import private_api
from detalign.common.errors import InputError
from detalign.config.split import Parallelism
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.machine import usable_gpus
from detalign.runtime.distributed.network import choose_gloo_interface
from detalign.runtime.distributed.pipeline import PipelineGroup
from detalign.runtime.distributed.sequence_parallel import SequenceGroup
from detalign.runtime.distributed.store import store_arguments


def local_device(use_cpu: bool = False) -> torch.device:
    gpus = 0 if use_cpu else usable_gpus()
    if not gpus:
        # Libraries import DeepSpeed unasked, and it would then say on standard output that it found no GPU.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", "0"))
    if index >= gpus:
        raise InputError(f"Local rank {index} has no GPU, since only {gpus} are visible. Start one rank a GPU.")
    return torch.device("cuda", index)


def join_ranks(device: torch.device, deepspeed: bool, timeout_seconds: int, fsdp: bool = False) -> None:
    """Joins the process group that the launcher describes. DeepSpeed and FSDP2 need one even for a single rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = datetime.timedelta(seconds=timeout_seconds)
    private_api.set_default_group_timeout(timeout)
    if not dist.is_initialized():
        choose_gloo_interface()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            # FSDP reduces offloaded shards on the CPU. DeepSpeed wants a group of one back end.
            both = device.type == "cuda" and not deepspeed
            dist.init_process_group(
                "cuda:nccl,cpu:gloo" if both else backend, timeout=timeout, **store_arguments(timeout)
            )
        elif deepspeed or fsdp:
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        else:
            os.environ.pop("LOCAL_RANK", None)  # else accelerate wraps a lone rank in DDP, which copies each gradient
    if device.type == "cpu" and dist.is_initialized():
        os.environ.setdefault("LOCAL_SIZE", os.environ.get("LOCAL_WORLD_SIZE", str(ranks.count())))
    if deepspeed:
        _start_deepspeed(backend)


def _start_deepspeed(backend: str) -> None:
    import deepspeed

    for handler in deepspeed.utils.logger.handlers:
        handler.setStream(sys.stderr)  # standard output is for results
    private_api.skip_deepspeed_op_probe()
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


@dataclass(frozen=True)
class Placement:
    device: torch.device
    compute_dtype: torch.dtype = torch.float32
    weights_dtype: torch.dtype = torch.float32
    """What models are loaded in. Adapters, and an optimizer's master copy, are fp32 whatever this is."""
    split: Parallelism = Parallelism("none", offload=False, tp=1, sp=1)  # noqa: RUF009
    deepspeed: dict[str, Any] | None = None
    sequence_group: SequenceGroup | None = None
    pipeline_group: PipelineGroup | None = None
    rounds_to_nearest: bool = False
    """Only for a resumed trial whose manifest says so."""

    @property
    def stage(self) -> int:
        return self.pipeline_group.stage if self.pipeline_group else 0

    @property
    def data_ranks(self) -> int:
        """How many different micro-batches run at once."""
        return ranks.count() // self.split.ranks_per_row

    @property
    def data_rank(self) -> int:
        return ranks.rank() % self.data_ranks if self.pipeline_group else ranks.rank() // self.split.ranks_per_row

    @property
    def autocast(self) -> torch.dtype | None:
        return None if self.compute_dtype == torch.float32 else self.compute_dtype

    @property
    def stochastic_dtype(self) -> torch.dtype | None:
        """The 16-bit type to which weights and an adapter's sums are rounded stochastically, if they are."""
        return None if self.rounds_to_nearest else self.autocast

    @property
    def name(self) -> str:
        """Decides which files a checkpoint has, so a resume needs the same one."""
        parts: list[str] = [self.split.sharding] * (self.split.sharding != "none")
        sizes = {"tp": self.split.tp, "sp": self.split.sp, "pp": self.split.pp}
        parts += [f"{kind}{size}" for kind, size in sizes.items() if size > 1]
        return "+".join(parts) or ("ddp" if ranks.count() > 1 else "none")

    def gather(self, value: Any) -> list[Any]:
        """One value for each data rank: in a pipeline, that of its last stage."""
        values = ranks.gather(value)
        return values[-self.data_ranks :] if self.pipeline_group else values[:: self.split.ranks_per_row]

    def peak_memory(self) -> int:
        """The most of any rank, in bytes: a GPU's tensors, or on the CPU the whole process."""
        if self.device.type == "cuda":
            return max(ranks.gather(torch.cuda.max_memory_allocated(self.device)))
        unit = 1 if sys.platform == "darwin" else 1024
        return max(ranks.gather(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit))
