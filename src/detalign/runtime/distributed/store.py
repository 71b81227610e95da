"""The key-value store through which the ranks find each other."""

import datetime
import os
import time
import uuid
from typing import Any

import torch.distributed as dist

from detalign.common.errors import DetalignError


def store_arguments(timeout: datetime.timedelta) -> dict[str, Any]:
    """For `init_process_group`. torchrun's store outlives a restart, and ranks would dial the dead ones' addresses."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return {}
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    attempt = _answer_all(store, size, timeout) if rank == 0 else _ask(store, rank)
    return {"store": dist.PrefixStore(attempt, store), "rank": rank, "world_size": size}


def _ask(store: dist.Store, rank: int) -> str:
    """Rank 0 names the attempt. torchrun's count of restarts would not do, since each node counts its own."""
    store.set(f"question/{rank}", question := uuid.uuid4().hex)
    attempt = store.get(f"answer/{question}").decode()
    store.add(f"answered/{attempt}", 1)
    return attempt


def _answer_all(store: dist.Store, size: int, timeout: datetime.timedelta) -> str:
    attempt, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    while store.add(f"answered/{attempt}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise DetalignError(f"Not all {size} ranks have started within `training_args.ddp_timeout`.")
        for rank in range(1, size):  # a question may still be that of the attempt before
            store.set(f"answer/{store.get(f'question/{rank}').decode()}", attempt)
        time.sleep(0.05)
    return attempt
