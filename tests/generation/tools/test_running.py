"""Calls that run at once, hang, print or exit."""

import asyncio
import sys
import threading
import time

import pytest

from detalign.generation.tools.running import CallRunner, ToolCall


def run(sequences, timeout=30, concurrency=8, in_main_thread=False):
    calls = [list(map(ToolCall, functions)) for functions in sequences]
    CallRunner(timeout, concurrency, in_main_thread).run(calls)
    return [call for own in calls for call in own]


def test_sequences_run_beside_each_other_and_each_in_its_order():
    barrier, log = threading.Barrier(3, timeout=20), []

    async def meet():
        await asyncio.to_thread(barrier.wait)

    first = [lambda: time.sleep(0.05) or log.append(1), lambda: log.append(2), barrier.wait]
    assert not any(call.error for call in run([first, [barrier.wait], [meet], []]))
    assert log == [1, 2]


def test_no_more_run_at_once_than_is_allowed():
    running, most = [], []

    def work():
        running.append(1)
        time.sleep(0.02)
        most.append(len(running))
        running.pop()

    run([[work]] * 9, concurrency=2)
    assert len(most) == 9 and max(most) <= 2


@pytest.mark.parametrize("in_main_thread", [False, True])
def test_a_call_that_hangs_is_given_up_and_one_that_spins_is_ended(in_main_thread):
    ended, release = threading.Event(), threading.Event()

    def spin():
        try:
            while True:
                pass
        finally:
            ended.set()

    async def wait():
        await asyncio.sleep(999)

    *hung, last = run([[release.wait], [wait], [spin, threading.current_thread]], 0.2, in_main_thread=in_main_thread)
    release.set()
    assert all(call.timed_out and "0.2 seconds" in str(call.error) for call in hung)
    assert ended.wait(20)
    assert (last.value is threading.main_thread()) == in_main_thread


def test_async_calls_share_one_loop_until_one_blocks_it():
    release = threading.Event()

    async def loop():
        return asyncio.get_running_loop()

    async def block():
        release.wait()

    # Each has a runner of its own, as training and validation do.
    first, second, blocked, after = (run([[one]], 0.3)[0] for one in (loop, loop, block, loop))
    release.set()
    assert first.value is second.value and blocked.timed_out and after.value not in (None, first.value)


def test_an_exit_is_an_error_and_printing_floods_nothing(capfd):
    exits, prints = run([[sys.exit], [lambda: print("x" * 3_000_000)]])
    assert isinstance(exits.error, SystemExit) and prints.printed and not exits.printed
    out, err = capfd.readouterr()
    assert not out and 1000 < len(err) < 6000 and "not shown" in err
