"""What the command that follows a run makes of its jobs' states, with made-up answers from `squeue`."""

import subprocess

import pytest

import detalign
from detalign.api.nodes.attempt import shared_records
from detalign.api.slurm.follow import Follower
from detalign.common.errors import DetalignError, UnavailableError
from detalign.runtime import slurm
from detalign.runtime.storage.run_folder import RunFolder
from detalign.runtime.storage.submission import Submission
from tests.support.runs import write_experiment
from tests.support.scripted_trial import HYPERPARAMETERS, run_scripted


@pytest.fixture
def records(tmp_path):
    """Of a finished run of one trial."""
    run_scripted(write_experiment(tmp_path / "run.yaml", HYPERPARAMETERS, slots=1), tmp_path / "run")
    folder = RunFolder(tmp_path / "run")
    return shared_records(folder.read_experiment(), folder)


@pytest.fixture
def follow(records, monkeypatch):
    def follow(states):
        """Each look at the queue takes the next state."""
        lines = (f"N/A|{state}|node1|N/A|N/A|1:00|9:00|None" for state in states)
        monkeypatch.setattr(slurm, "call", lambda *_: [next(lines)])
        monkeypatch.setattr("time.sleep", lambda _: None)
        (submission := Submission("job", str(records.folder.path), "", [1], extends=False)).write()
        (follower := Follower(records, submission)).follow()
        return follower

    return follow


def test_a_failure_is_forgotten_once_slurm_has_restarted_the_job_and_it_has_finished(records, follow):
    def states():
        records.folder.trial(1).mark_failed(DetalignError("Connection closed by peer"))
        yield "RUNNING"
        records.folder.trial(1).update_status(state="completed", error=None)
        yield "COMPLETED"

    assert follow(states()).errors == {}


def test_a_trial_whose_job_was_killed_just_after_it_finished_can_win(records, follow):
    records.folder.trial(1).mark_waiting()
    records.summarize(1)
    records.folder.trial(1).update_status(state="completed")
    follow(["FAILED"])
    assert detalign.open_run(records.folder.path).best.id == 1 and records.folder.report.exists()


def test_a_lost_job_s_error_quotes_slurm_and_rank_zero(records, follow):
    records.folder.trial(1).mark_waiting()
    records.folder.trial(1).log.write_text("Fatal Python error: Segmentation fault\n")
    (logs := records.folder.path / "slurm" / "job").mkdir(parents=True)
    (logs / "7_0_log.out").write_text("srun: error: Unable to create step\n")
    error = str(follow(["FAILED"]).errors[1])
    assert "Unable to create step" in error and "Segmentation fault" in error


def test_a_command_is_given_again_only_while_the_controller_is_busy(monkeypatch):
    answers = [(1, "", "Socket timed out on send/recv operation"), (0, "done", ""), (1, "", "Invalid job id specified")]
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, *answers.pop(0)))
    monkeypatch.setattr("time.sleep", lambda _: None)
    assert slurm.call("scontrol", "requeue", "7") == ["done"]
    with pytest.raises(UnavailableError, match="Invalid job id"):
        slurm.call("scontrol", "requeue", "8")
