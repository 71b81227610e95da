"""Ranks that another launcher started end as any Python program does, by shutting the interpreter down."""

import json
import subprocess
import sys

import pytest

# It forks the ranks of each round, so that torch is imported once.
PROGRAM = """
import atexit, contextlib, ctypes, gc, json, os, socket, sys, time

atexit.register(ctypes.PyDLL(None).usleep, 50_000)  # the last to run: it keeps the GIL while other threads ask for it

import torch
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import join_ranks

def succeed():
    ranks.barrier()
    ranks.in_background(ranks.barrier).result()
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        with contextlib.suppress(ProcessLookupError):  # on one core, these now run only when nothing else wants to
            os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    ranks.in_background(ranks.barrier).result()

def destroy_the_groups():
    succeed()
    torch.distributed.destroy_process_group()

def fail_alone():
    ranks.barrier()
    ranks.in_background(ranks.barrier if ranks.rank() == 1 else lambda: None)
    if ranks.rank() == 1:
        sys.exit(3)
    with contextlib.suppress(RuntimeError):
        torch.distributed.recv(torch.zeros(1), src=1)  # which ends only once rank 1 has gone

gc.freeze()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
statuses = []
for work in [succeed] * 6 + [destroy_the_groups, fail_alone]:
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    os.environ.update(WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(reserved.getsockname()[1]))
    children = []
    for rank in "012":
        if not (child := os.fork()):
            os.environ.update(RANK=rank, LOCAL_RANK=rank)
            join_ranks(torch.device("cpu"), False, 600)
            sys.exit(work())
        children.append(child)
    statuses.append([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children])
print(json.dumps(statuses))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forces the timing through Linux's scheduler")
def test_no_rank_aborts_after_its_last_gather_and_one_that_fails_waits_for_nobody():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=300, check=True)
    assert json.loads(done.stdout) == [[0, 0, 0]] * 7 + [[0, 3, 0]], done.stderr
    assert "Traceback" not in done.stderr
