"""Communication between the ranks of one trial. With one rank each call is a plain function."""

import atexit
import contextlib
import datetime
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from detalign.common.errors import DetalignError, Preempted

T = TypeVar("T")

# One rank may tokenize, download or wait for a cache entry for hours. A dead rank still ends the wait at once.
_TIMEOUT = datetime.timedelta(days=7)
# One for each thread, since the order of their calls differs from rank to rank. The key of the background's is True.
_groups: dict[bool, Any] = {}


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_rank_zero() -> bool:
    return rank() == 0


def is_local_rank_zero() -> bool:
    return count() == 1 or os.environ.get("LOCAL_RANK", "0") == "0"


def _control_group(background: bool) -> Any:
    if background not in _groups:
        _groups[background] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return _groups[background]


class _Background(threading.Thread):
    pass


@atexit.register
def _end_threads() -> None:
    """A thread of gloo's frees a gather's tensors after the gather has returned, and needs the GIL for that. If Python
    is shutting down by then, the process aborts. Freeing a group waits for its threads, and for no other rank.

    Every program's last exchange is over these groups. The others stay, as destroying NCCL's can wait for a dead rank.
    """
    for thread in threading.enumerate():
        if isinstance(thread, _Background):
            thread.join(1)  # it has only to return, unless this rank is failing
    while _groups:
        group = _groups.popitem()[1]
        with contextlib.suppress(ValueError):  # a user's script has destroyed all groups
            dist.destroy_process_group(group)


def control_group() -> Any:
    """All ranks over gloo, for the calling thread."""
    return _control_group(isinstance(threading.current_thread(), _Background))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank. All ranks must call it."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=control_group())
    return values


def to_rank_zero(value: T) -> list[T]:
    """Every rank's value on rank 0, and none on the others. All ranks must call it."""
    values: list[Any] = [None] * count() * is_rank_zero()
    dist.gather_object(value, values or None, dst=0, group=control_group())
    return values


def first_rank_of_node() -> int:
    """Names a folder that one rank fills for its node, whether or not nodes share a disk. All ranks must call it."""
    return max(first for first in gather(rank() * is_local_rank_zero()) if first <= rank())


def barrier() -> None:
    gather(None)


def together(work: Callable[[], T]) -> list[T]:
    """Runs `work` on every rank and gathers the results. A known error or a preemption is raised on all."""
    try:
        outcome: T | DetalignError | Preempted = work()
    except (DetalignError, Preempted) as error:
        outcome = error
    results: list[T] = []
    for result in gather(outcome):
        if isinstance(result, DetalignError | Preempted):
            raise result
        results.append(result)
    return results


def on_rank_zero(work: Callable[[], T]) -> T:
    """Runs `work` on rank 0 alone, and gives its result or its error to every rank."""
    results: list[Any] = together(lambda: work() if is_rank_zero() else None)
    return results[0]


def local_rank_zero_first(work: Callable[[], T]) -> T:
    """For work that fills a cache: one rank of each node runs it, then the others, which find it done."""
    mine: list[T] = []
    together(lambda: mine.append(work()) if is_local_rank_zero() else None)
    together(lambda: None if mine else mine.append(work()))
    return mine[0]


def in_background(work: Callable[[], T]) -> Future[T]:
    """Starts `work`, which may use this module too, on every rank. The work before it must have ended."""
    if count() > 1:
        _control_group(True)  # all ranks have to make their groups in the same order
    future: Future[T] = Future()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run() -> None:
        try:
            if gpu is not None:  # a new thread starts on GPU 0, and would open a context there
                torch.cuda.set_device(gpu)
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    _Background(target=run, daemon=True).start()
    return future
