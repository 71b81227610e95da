"""The one event loop on which a user's async tools and reward functions run, as in TRL.

A client or a lock belongs to the loop on which it was first used, and one file's functions may all share it.
"""

import asyncio
import functools
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_starting = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """`work` must not raise SystemExit, which would end the loop."""
    with _starting:  # else two threads could each make a loop
        return asyncio.run_coroutine_threadsafe(work, _loop())


def result_of(work: Coroutine[Any, Any, T]) -> T:
    async def outcome() -> T | SystemExit:
        try:
            return await work
        except SystemExit as error:
            return error

    running = start(outcome())
    try:
        found = running.result()
    finally:
        running.cancel()  # after Ctrl-C
    if isinstance(found, SystemExit):
        raise found
    return found


def replace_if_blocked() -> None:
    """A function that blocks the loop would block all later ones."""
    _loop().call_soon_threadsafe((responds := threading.Event()).set)
    if not responds.wait(1):
        _loop.cache_clear()
