"""A real Slurm on this machine: a controller and two nodes, in a network of their own that has only loopback.

Each node has its own host name, its own disk at `private`, and two GPUs that exist only in Slurm's books.
Commands reach the cluster through `Slurm.command`.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip")
_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=15
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.11 Port=6821 CPUs=2 Gres=gpu:a100:2
NodeName=node2 NodeAddr=127.0.0.12 Port=6822 CPUs=2 Gres=gpu:a100:2
PartitionName=main Nodes=node[1-2] Default=YES
PartitionName=spare Nodes=node[1-2] PreemptMode=CANCEL GraceTime=60
PartitionName=urgent Nodes=node[1-2] PriorityTier=2
"""


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.2)
    return result


@dataclass
class Slurm:
    root: Path
    network: int
    """The id of a process in it."""

    @property
    def private(self):
        return self.root / "private"

    def command(self, *arguments):
        config = f"SLURM_CONF={self.root}/slurm.conf"
        return ["nsenter", f"--net=/proc/{self.network}/ns/net", "env", config, *map(str, arguments)]

    def __call__(self, *arguments):
        return subprocess.run(self.command(*arguments), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    def queue(self, field="%T"):
        return self("squeue", "--noheader", "--array", f"--format={field}").splitlines()

    def clear(self):
        self("scancel", "--user=root")
        wait_until(lambda: not self.queue())


@contextlib.contextmanager
def running_slurm(config=_CONFIG):
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is missing: `apt-get install slurmctld slurmd slurm-client iproute2`")
    if subprocess.run(["unshare", "--net", "--uts", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("starting Slurm's nodes takes the right to make namespaces, which root has")

    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # a socket's path must be short
        log = stack.enter_context((root / "daemons.log").open("w"))

        def start(command):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        (root / "slurm.conf").write_text(config.format(root=root))
        (root / "gres.conf").write_text("".join(f"Name=gpu Type=a100 File=/dev/{one}\n" for one in ("null", "zero")))
        (key := root / "munge.key").write_bytes(os.urandom(64))
        key.chmod(0o600)
        files = [f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed")]
        munge = ["munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files]
        slurm = Slurm(root, start(["unshare", "--net", *munge]).pid)
        slurm.private.mkdir()
        wait_until((root / "munge.socket").exists)
        slurm("ip", "link", "set", "lo", "up")
        # Without an address other than 127.0.0.1, the C library resolves no name for Slurm.
        slurm("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        start(slurm.command("slurmctld", "-D"))
        for node in NODES:
            script = 'hostname "$1" && mount -t tmpfs disk "$2" && exec slurmd -D -N "$1"'
            start(slurm.command("unshare", "--uts", "--mount", "sh", "-c", script, "-", node, slurm.private))
        wait_until(lambda: slurm("sinfo", "--noheader", "--partition=main", "--format=%T %D") == "idle 2", 60)
        stack.callback(slurm.clear)
        yield slurm
