"""Starting the ranks of one job, and ending all of them when one fails or the launcher dies."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import psutil

from detalign.common.environment import environment_for_python
from detalign.common.errors import DetalignError

Ask = Callable[..., Any]
"""Sends its arguments from a rank to the launcher, and returns the answer."""

_GRACE_SECONDS = 5.0
_context = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Allocation:
    """Where one job's ranks run."""

    ranks: int
    gpus: tuple[str, ...] = ()
    sharers: int = 1
    """How many ranks, of this job and others, share the machine's cores."""


class _Crash(DetalignError):
    """An exception that detalign has no message for, with its traceback."""


class _Inherited:
    """A file descriptor that reaches the child as it is now, not as the fork server had it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (DupFd(self.descriptor),)


def _detach(duplicate: Any) -> int:
    return duplicate.detach()


class Job:
    """Runs `work` on each rank, with the environment that torchrun would give it."""

    def __init__(
        self,
        work: Callable[[Ask], None],
        allocation: Allocation,
        answer: Ask = lambda *_: None,
        environment: Mapping[str, str] = {},
        log: Path | None = None,
    ) -> None:
        start_fork_server()
        self.error: DetalignError | None = None
        self._answer = answer
        self._processes: list[Any] = []
        self._lines: list[Connection] = []
        self._errors: dict[int, DetalignError] = {}
        self._finished: set[int] = set()
        self._port = _reserve_port()
        shared = os.environ | environment | _rendezvous(allocation, self._port.getsockname()[1])
        if sys.platform != "linux":  # BSD's sockets would hand it the connections that are meant for rank 0
            self._port.close()
        with log.open("ab") if log else contextlib.nullcontext() as file:
            outputs = [_Inherited(file.fileno() if file else standard) for standard in (1, 2)]
            for rank in range(allocation.ranks):
                mine, theirs = _context.Pipe()
                variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                process = _context.Process(
                    target=_rank_main, args=(work, theirs, variables, outputs, allocation.sharers)
                )
                with _without_main_module():
                    process.start()
                theirs.close()
                self._processes.append(process)
                self._lines.append(mine)

    def waitables(self) -> list[Any]:
        """What becomes ready, for `multiprocessing.connection.wait`, when `poll` has something to do."""
        living = [process.sentinel for process in self._processes if process.exitcode is None]
        return living + [line for line in self._lines if not line.closed]

    def poll(self) -> bool:
        """Answers the ranks' questions. True once all have ended, with `error` set if one failed."""
        statuses = [process.exitcode for process in self._processes]  # read once, since a rank may die at any moment
        self._read()
        if self._errors or any(statuses):
            self._end_after_failure()
            return True
        if self._finished and not self._working():
            for rank in self._finished:
                with contextlib.suppress(OSError):  # the next look finds how it died
                    self._lines[rank].send(None)
            self._finished.clear()
        return None not in statuses

    def wait(self) -> None:
        try:
            while not self.poll():
                wait(self.waitables(), timeout=1)
        finally:
            self.kill()
        if self.error:
            raise self.error

    def interrupt(self) -> None:
        for process in self._processes:
            process.terminate()

    def kill(self) -> None:
        for process in self._processes:
            if process.exitcode is None:
                _kill_tree(process.pid)
        for process, line in zip(self._processes, self._lines, strict=True):
            process.join()
            line.close()
        self._port.close()

    def _working(self) -> set[int]:
        living = {rank for rank, process in enumerate(self._processes) if process.exitcode is None}
        return living - self._finished - self._errors.keys()

    def _read(self) -> None:
        for rank, line in enumerate(self._lines):
            try:
                while not line.closed and line.poll():
                    message = line.recv()
                    if message is None:
                        self._finished.add(rank)
                    elif isinstance(message, DetalignError):
                        self._errors[rank] = message
                    else:
                        line.send(self._answer(*message))
            except (EOFError, ConnectionError):
                line.close()

    def _end_after_failure(self) -> None:
        # The others soon fail too, on the broken connection. Wait for their errors: the cause need not be the first.
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and self._working():
            wait(self.waitables(), timeout=0.1)
            self._read()
        deaths = [_death(rank, p.exitcode) for rank, p in enumerate(self._processes) if p.exitcode]
        errors = sorted(self._errors.values(), key=lambda error: (isinstance(error, _Crash), "gloo" in str(error)))
        self.error = (deaths + errors)[0]
        self.kill()


@contextlib.contextmanager
def _without_main_module() -> Iterator[None]:
    """multiprocessing has each child import the caller's script, which would run again if it has no guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def start_fork_server() -> None:
    """Starts the process from which ranks are forked, unless it runs already."""
    with environment_for_python(os.environ):
        forkserver.set_forkserver_preload(["detalign.api.local.warm"])
        forkserver.ensure_running()


def _death(rank: int, status: int) -> DetalignError:
    if status > 0:
        return DetalignError(f"Rank {rank} exited with status {status}.")
    hint = " As a rule that means that the machine ran out of memory." if -status == signal.SIGKILL else ""
    return DetalignError(f"Rank {rank} was ended by a signal ({signal.strsignal(-status)}).{hint}")


def _reserve_port() -> socket.socket:
    """While it is open, the system gives its port to nobody who asks for a free one. Rank 0 can still listen on it."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    return reserved


def _rendezvous(allocation: Allocation, port: int) -> dict[str, str]:
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), str(allocation.ranks))
    devices = {"CUDA_VISIBLE_DEVICES": ",".join(allocation.gpus)} if allocation.gpus else {}
    return sizes | devices | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0"}


def _kill_tree(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [*root.children(recursive=True), root]:
            with contextlib.suppress(psutil.Error):
                process.kill()


def _die_with_the_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher
    launcher.join()
    _kill_tree(os.getpid())


def restore_sigterm() -> None:
    """For a rank's forked workers. Their pool ends them with SIGTERM, which a rank holds back or handles."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def _rank_main(
    work: Callable[[Ask], None], line: Connection, environment: dict[str, str], outputs: list[int], sharers: int
) -> None:
    threading.Thread(target=_die_with_the_launcher, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    for standard, descriptor in enumerate(outputs, start=1):
        os.dup2(descriptor, standard)
        os.close(descriptor)

    def ask(*question: Any) -> Any:
        line.send(question)
        return line.recv()

    failure: DetalignError | None = None
    try:
        import torch

        multiprocessing.set_start_method(None, force=True)  # workers of this rank start as in any other program
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and is the launcher's to act on
        os.register_at_fork(after_in_child=restore_sigterm)
        threads = os.environ.setdefault("OMP_NUM_THREADS", str(max(_cores() // sharers, 1)))
        torch.set_num_threads(int(threads.partition(",")[0]))
        work(ask)
    except DetalignError as error:
        failure = error
    except BaseException:
        failure = _Crash(f"Rank {environment['RANK']} failed.\n{traceback.format_exc().rstrip()}")
    # No rank leaves before the launcher says so, or kills it. Rank 0 hosts the store through which the ranks find each
    # other, and after a failure the others must not blame a broken connection.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):  # its reader may have gone, as `head` does
            stream.flush()
    with contextlib.suppress(EOFError, ConnectionError):  # the launcher has died
        line.send(failure)
        line.recv()
