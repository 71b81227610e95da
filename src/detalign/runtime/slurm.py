"""What Slurm's commands say about its nodes and jobs."""

import os
import re
import shutil
import subprocess
import time
from dataclasses import dataclass

from detalign.common.errors import UnavailableError

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_FIELDS = ("ArrayTaskID", "State", "NodeList", "PreemptTime", "EndTime", "TimeLeft", "TimeLimit", "Reason")
_OWN_DEFAULTS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
_SECONDS_BETWEEN_TRIES = (2, 5, 15)


def is_installed() -> bool:
    return shutil.which("squeue") is not None


def is_outage(said: str) -> bool:
    """Whether a command failed only because the controller was busy or restarting, as a large cluster's often is."""
    return bool(re.search("timed out|Unable to contact|temporarily", said))


def call(*command: str) -> list[str]:
    """The lines that it prints. The user's own defaults for these commands could hide jobs, so they are left out."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OWN_DEFAULTS)}
    for seconds in (0, *_SECONDS_BETWEEN_TRIES):
        time.sleep(seconds)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
        if not (done.returncode and is_outage(done.stderr)):
            break
    if done.returncode:
        raise UnavailableError(f"Slurm's `{command[0]}` failed: {done.stderr.strip()}")
    return done.stdout.splitlines()


@dataclass(frozen=True)
class SlurmNode:
    partition: str
    is_default: bool
    """Whether that partition is the default one."""
    cpus: int
    gpus: dict[str, int]
    """By type, which is empty where the cluster names none."""


def gpus_in(resources: str) -> dict[str, int]:
    """By type, from a list such as `gpu:a100:4(S:0-1),scratch:400`."""
    gpus = re.findall(r"(?:^|,)gpu(?::(?!\d+(?:[,(]|$))([^:,(]+))?(?::(\d+))?(?=[,(]|$)", resources)
    return {kind: int(count or 1) for kind, count in gpus}


def nodes() -> list[SlurmNode]:
    """One for each kind of node in each partition."""
    found = []
    for line in call("sinfo", "--all", "--noheader", "--exact", "--format=%P|%c|%G"):
        partition, cpus, resources = line.split("|")
        found.append(SlurmNode(partition.removesuffix("*"), partition.endswith("*"), int(cpus), gpus_in(resources)))
    return found


def address_of_first(node_list: str) -> str:
    """Of a list such as `gpu[01-04]`. A node's name in Slurm need not be one that the other nodes can resolve."""
    first = call("scontrol", "show", "hostnames", node_list)[0]
    return call("sinfo", "--all", "--noheader", f"--nodes={first}", "--format=%o")[0]


@dataclass(frozen=True)
class SlurmJob:
    index: int | None
    """In its array. None for a job on its own, and for what is left of an array whose waiting jobs were cancelled."""
    state: str
    nodes: str
    was_preempted: bool
    end_time: str
    """In ISO's format. While it runs, when it must end."""
    seconds_left: int | None
    seconds_allowed: int | None
    reason: str
    """Why it waits, or why it has ended."""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def jobs(selection: str) -> list[SlurmJob]:
    """`selection` is an option of `squeue`. Slurm forgets a job some minutes after it has ended."""
    columns = "--Format=" + ":|,".join(_FIELDS) + ":"
    found = []
    for line in call("squeue", "--all", "--noheader", "--array", "--states=all", selection, columns):
        index, state, where, preempted, end, left, allowed, reason = line.split("|", len(_FIELDS) - 1)
        number, times = int(index) if index.isdecimal() else None, (_seconds(left), _seconds(allowed))
        found.append(SlurmJob(number, state, where, preempted != "N/A", end, *times, reason))
    return found


def _seconds(duration: str) -> int | None:
    """None for a word such as UNLIMITED."""
    if not (parts := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
