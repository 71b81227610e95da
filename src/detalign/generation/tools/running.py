"""Runs many calls of a user's functions at once, each under a time limit. It is no sandbox."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, TextIO

from detalign.common.terminal import notice
from detalign.generation import user_loop

_SHOWN_CHARACTERS = 5000
_INTERRUPT = signal.SIGVTALRM
"""Not SIGALRM, which tools use for time limits of their own."""


class _TimeIsUp(BaseException):
    """Raised inside a call. A tool's own `except Exception` must not catch it."""


@dataclass(eq=False)
class ToolCall:
    """A function with its arguments and, once it has run, what came of it."""

    function: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)
    convert: Callable[[Any], Any] = lambda value: value
    """Makes `value` of the function's result, within the time limit."""
    value: Any = None
    error: BaseException | None = None
    timed_out: bool = False
    printed: bool = False

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)


_running: contextvars.ContextVar[ToolCall] = contextvars.ContextVar("running")
_Outcome = Future[tuple[Any, BaseException | None]]


@dataclass
class _Started:
    call: ToolCall
    later: Iterator[ToolCall]
    deadline: float
    outcome: _Outcome
    thread: threading.Thread | None = None


class CallRunner:
    def __init__(self, timeout: float, concurrency: int, in_main_thread: bool) -> None:
        """With `in_main_thread`, the functions that are not async run there, one after another."""
        self._timeout, self._concurrency, self._in_main_thread = timeout, concurrency, in_main_thread
        self._may_show = _SHOWN_CHARACTERS

    def run(self, sequences: Sequence[Sequence[ToolCall]]) -> None:
        """The calls of one sequence run in their order, and the sequences beside each other."""
        waiting, started = deque(map(iter, sequences)), list[_Started]()
        with self._catching_prints():
            while waiting or started:
                while waiting and len(started) < self._concurrency:
                    if call := next(later := waiting.popleft(), None):
                        started.append(self._start(call, later))
                if started:
                    left = min(one.deadline for one in started) - time.monotonic()
                    wait([one.outcome for one in started], max(left, 0), FIRST_COMPLETED)
                for one in [one for one in started if one.outcome.done() or one.deadline <= time.monotonic()]:
                    self._end(one)
                    started.remove(one)
                    waiting.appendleft(one.later)

    def _start(self, call: ToolCall, later: Iterator[ToolCall]) -> _Started:
        deadline = time.monotonic() + self._timeout
        if call.is_async:
            return _Started(call, later, deadline, user_loop.start(_awaited(call)))
        started = _Started(call, later, deadline, Future())
        if self._in_main_thread and threading.current_thread() is threading.main_thread():
            started.outcome.set_result(self._call_here(call))
            return started

        def work() -> None:
            with contextlib.suppress(_TimeIsUp):
                started.outcome.set_result(_called(call))

        started.thread = threading.Thread(target=work, daemon=True)  # one that hangs must not keep the process alive
        started.thread.start()
        return started

    def _call_here(self, call: ToolCall) -> tuple[Any, BaseException | None]:
        def interrupt(*_: Any) -> None:
            if _running.get(None) is call:
                raise _TimeIsUp

        def keep_interrupting() -> None:  # more than once, since a bare `except` swallows it
            while not ended.wait(self._timeout):
                signal.pthread_kill(main, _INTERRUPT)

        main, ended = threading.get_ident(), threading.Event()
        signal.signal(_INTERRUPT, interrupt)  # it stays, since a signal that came late would end the process
        threading.Thread(target=keep_interrupting, daemon=True).start()
        try:
            return contextvars.copy_context().run(_called, call)
        except _TimeIsUp as error:
            return None, error
        finally:
            ended.set()

    def _end(self, started: _Started) -> None:
        call = started.call
        if started.outcome.done():
            call.value, call.error = started.outcome.result()
        else:
            call.error = _TimeIsUp()
            self._abandon(started)
        if isinstance(call.error, _TimeIsUp):
            call.timed_out, call.error = True, TimeoutError(f"It gave no result within {self._timeout:g} seconds.")

    def _abandon(self, started: _Started) -> None:
        if started.thread:  # Python cannot kill a thread, but this ends a loop that would else slow all training
            ident, error = ctypes.c_ulong(started.thread.ident or 0), ctypes.py_object(_TimeIsUp)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, error)
            return
        started.outcome.cancel()
        user_loop.replace_if_blocked()

    @contextlib.contextmanager
    def _catching_prints(self) -> Iterator[None]:
        """What calls print would flood a log, and spoil a command's results. Only its start is shown."""
        printed: list[str] = []

        def keep(text: str) -> None:
            if self._may_show > 0:
                printed.append(text[: self._may_show])
                self._may_show -= len(text)

        out: Any = _ToolStream(sys.stdout, keep)
        err: Any = _ToolStream(sys.stderr, keep)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            yield
        if text := "".join(printed).strip():
            notice(f"Tools printed: {text}" + "\nWhat they print from now on is not shown." * (self._may_show <= 0))


class _ToolStream:
    """Gives what a call writes to `keep`, and what other threads write to the stream."""

    def __init__(self, stream: TextIO, keep: Callable[[str], None]) -> None:
        self._stream, self._keep = stream, keep

    def write(self, text: str) -> int:
        if not (call := _running.get(None)):
            return self._stream.write(text)
        call.printed = True
        self._keep(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _called(call: ToolCall) -> tuple[Any, BaseException | None]:
    _running.set(call)
    try:
        return call.convert(call.function(**call.arguments)), None
    except (Exception, SystemExit) as error:  # code that a model wrote may well call `exit()`
        return None, error


async def _awaited(call: ToolCall) -> tuple[Any, BaseException | None]:
    _running.set(call)
    try:
        return call.convert(await call.function(**call.arguments)), None
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        return None, error
