"""An ordered map over forked workers that keeps few items in memory."""

import collections
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_MOST_WORKERS = 16
_ALONE = 4  # so few items are done before workers would have started

_work: Any = None


def _start_worker(work: Callable[[Any], Any], parent: int) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if torch := sys.modules.get("torch"):  # which resizes images; its threads do not survive a fork
        torch.set_num_threads(1)

    def end_with_parent() -> None:
        # An orphan would wait for work for ever, and could keep the cache's lock that it inherited.
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(item: Any) -> Any:
    return _work(item)


def ordered_map(work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`work` reaches the workers by forking, so it need not be picklable."""
    items = iter(items)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    workers = min(cores, _MOST_WORKERS)
    alone = workers == 1 or multiprocessing.current_process().daemon
    yield from map(work, itertools.islice(items, None if alone else _ALONE))
    if not (ahead := list(itertools.islice(items, 1))):
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work, os.getpid()))
    pending: collections.deque[Future[U]] = collections.deque()
    try:
        for item in itertools.chain(ahead, items):
            pending.append(pool.submit(_run, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
