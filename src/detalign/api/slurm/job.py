"""What each task of a trial's job runs. A task is a rank."""

import functools
import json
import os
import socket
import uuid
from pathlib import Path

from detalign.api.nodes.attempt import Attempt, check_rank_count, shared_records
from detalign.api.nodes.sharing import SharedFolder
from detalign.api.search.records import Records
from detalign.api.slurm.failure import record_failure, undoing_failure
from detalign.api.slurm.requeue import Requeuer
from detalign.common.errors import InputError
from detalign.common.files import write_atomically
from detalign.common.terminal import exit_on_error
from detalign.experiment.file import experiment_from
from detalign.runtime import slurm
from detalign.runtime.storage.run_folder import RunFolder
from detalign.runtime.storage.submission import Submission

EXPERIMENT_VARIABLE = "DETALIGN_EXPERIMENT"
_PORTS = range(20_000, 30_000)
"""Below those that Linux hands out by itself. Jobs that share a node have different ids, and so different ports."""


def cache_mark(cache: Path, create: bool = False) -> str | None:
    """A random word that tells a cache from one at the same path on another disk."""
    file = cache / ".id"
    if create and not file.exists():
        write_atomically(file, uuid.uuid4().hex)
    return file.read_text() if file.exists() else None


def run_job(submission: Submission, number: int, working_folder: Path, mark_of_cache: str | None) -> None:
    attempt, folder = Attempt(functools.partial(record_failure, submission)), RunFolder(Path(submission.folder))
    with exit_on_error(), attempt.handling_signals():
        if error := undoing_failure(submission):  # Slurm has restarted a job whose trial is no longer planned
            raise error
        raw, path = json.loads(os.environ.pop(EXPERIMENT_VARIABLE))
        records = shared_records(folder.with_plan(experiment_from(raw, Path(path))), folder)
        trial, hp = folder.trial(number), records.experiment.trial(records.experiment.points[number - 1])
        os.environ.update(_rank_variables())
        requeuer = Requeuer(attempt, trial, submission) if os.environ["RANK"] == "0" else None
        try:
            with attempt.recording_failure(records, number):
                if requeuer:
                    _write_output_to(trial.log)
                    requeuer.start()
                _check_node(records, hp.cache, working_folder, mark_of_cache)
                attempt.join(records.experiment, hp)
                attempt.train(records, number)
        except Exception:
            if requeuer and attempt.signal and trial.is_open():
                requeuer.requeue_if_due()
            raise
        if requeuer and trial.is_open():
            requeuer.requeue_if_due()
        elif requeuer:  # each trial renews the report, since none can know that it is the last
            records.write_report(submission.extends)
            requeuer.withdraw()


def _rank_variables() -> dict[str, str]:
    """Those that torchrun would set."""
    ranks, nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ["SLURM_JOB_NUM_NODES"])
    variables = {
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_RANK": os.environ["SLURM_LOCALID"],
        "GROUP_RANK": os.environ["SLURM_NODEID"],
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks // nodes,
        "MASTER_ADDR": slurm.address_of_first(os.environ["SLURM_JOB_NODELIST"]) if nodes > 1 else "127.0.0.1",
        "MASTER_PORT": _PORTS[int(os.environ["SLURM_JOB_ID"]) % len(_PORTS)],
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or os.environ.get("SLURM_CPUS_PER_TASK", "1"),
    }
    return {name: str(value) for name, value in variables.items()}


def _write_output_to(log: Path) -> None:
    """Of rank 0 alone, since a network file system mixes up what several nodes append."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        for standard in (1, 2):
            os.dup2(file.fileno(), standard)


def _check_node(records: Records, cache: Path, working_folder: Path, mark_of_cache: str | None) -> None:
    """A search's trials run on different nodes, so each compares what it sees with what the submitter saw."""
    node = socket.gethostname()
    check_rank_count(records.experiment, "Slurm")
    if not working_folder.is_dir():  # Slurm then starts the job in /tmp
        raise InputError(f"{node} has no folder {working_folder}. Submit from a folder that all nodes share.")
    if cache_mark(cache) != mark_of_cache:
        raise SharedFolder.cache(cache).not_shared(node, "the machine that submitted the run")
    for shared in (SharedFolder.run(records.folder.path), SharedFolder.cache(cache)):
        shared.check_locks()
