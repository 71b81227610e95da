"""`torchrun -m detalign run`, with a real agent for each of two nodes."""

import os
import signal
import socket
import subprocess
import sys
import time

import pytest

import detalign
from detalign.api.nodes.attempt import Attempt, shared_records
from detalign.common.errors import InputError
from detalign.experiment.file import load_experiment
from detalign.runtime.storage.claim import claim
from detalign.runtime.storage.run_folder import RunFolder
from tests.support.gated import ZERO3, Project
from tests.support.plain import assert_same_update, open_plainly, train_plainly
from tests.support.runs import write_experiment
from tests.support.scripted_trial import HYPERPARAMETERS, run_scripted
from tests.support.slurm import wait_until
from tests.support.trained import ckpt


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture
def start_nodes():
    started = []

    def start(second_node=(), second_output="run", restarts=0):
        """`second_node` has variables that only that node gets."""
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        for node, (variables, output) in enumerate([({}, "run"), (dict(second_node), second_output)]):
            torchrun = ["--nnodes=2", f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            run = [f"--max-restarts={restarts}", "-m", "detalign", "run", "run.yaml", "--output", output]
            command = [sys.executable, "-m", "torch.distributed.run", *torchrun, *run]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            started.append(subprocess.Popen(command, env=os.environ | variables, **pipes))
        return started[-2:]

    yield start
    for agent in started:
        agent.terminate()


def outputs_of(agents, failing=False):
    outputs = [agent.communicate(timeout=300)[0] for agent in agents]
    assert [bool(agent.returncode) for agent in agents] == [failing] * 2, outputs
    return outputs


@pytest.mark.slow
@pytest.mark.long
def test_two_nodes_save_at_a_signal_and_resume_to_one_process_s_update_in_an_ordinary_run(project, start_nodes):
    write_experiment("run.yaml", project.hyperparameters(ZERO3, wandb={}), slots=2)
    run = RunFolder(project.folder / "run")
    project.hold()
    agents = start_nodes()
    project.wait_until_held()
    with pytest.raises(InputError, match="Another command is writing"):
        detalign.run("run.yaml", "run")
    agents[1].send_signal(signal.SIGTERM)
    time.sleep(2)  # for the agent to pass it on
    project.release(for_good=True)
    assert "The same command resumes" in outputs_of(agents, failing=True)[0]
    assert run.trial(1).checkpoint_steps() == [2] and detalign.open_run(run.path).trials[0].state == "interrupted"

    first, second = outputs_of(start_nodes())
    assert "Resuming after step 2." in first and "Report: run/report.html" in first and "Report" not in second
    ckpt("export", run.path, "--output", "exported")
    expected, _ = train_plainly("dpo", project.model, project.rows, 4)
    assert_same_update(open_plainly(project.folder / "exported"), expected, open_plainly(project.model))
    assert len(list(run.trial(1).path.glob("wandb/offline-run-*"))) == 2
    assert run.report.exists() and not run.trial(1).scratch.exists()
    assert detalign.run("run.yaml", "run").best.steps == 3


@pytest.mark.slow
@pytest.mark.long
def test_the_rank_that_fails_first_is_the_one_on_record(project, start_nodes):
    write_experiment("run.yaml", project.hyperparameters(), slots=2)
    outputs_of(start_nodes({"CRASHING_RANK": "1"}), failing=True)
    [trial] = detalign.open_run("run").trials
    assert trial.state == "failed" and "on purpose" in trial.error


@pytest.mark.slow
@pytest.mark.long
def test_torchrun_s_own_restart_resumes_the_trial(project, start_nodes):
    write_experiment("run.yaml", project.hyperparameters({"save_strategy": "steps", "save_steps": 1}), slots=2)
    project.hold()
    agents = start_nodes(restarts=1)
    first = project.wait_until_held()
    wait_until(RunFolder(project.folder / "run").trial(1).checkpoint_steps)
    os.kill(first, signal.SIGKILL)
    project.release(for_good=True)
    assert "Resuming after step 1." in outputs_of(agents)[0]
    assert detalign.open_run("run").best.steps == 3


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("unshared", ["run's folder", "cache"])
def test_a_folder_that_the_second_node_has_to_itself_is_refused(project, start_nodes, unshared):
    write_experiment("run.yaml", project.hyperparameters(), slots=2)
    agents = start_nodes({"DETALIGN_CACHE": "own"}) if unshared == "cache" else start_nodes(second_output="own")
    for output in outputs_of(agents, failing=True):
        assert f"Error: The {unshared} {project.folder}/own on" in output and "all nodes share" in output
    assert not (project.folder / "own").exists() and not list(project.folder.rglob(".probe-*"))


@pytest.mark.parametrize(
    ("sections", "options", "message"),
    [
        ({"slots": 4}, {}, r"slots_per_trial` is 4, and torchrun has started 2 rank"),
        ({"slots": 2, "searcher": {"name": "random", "metric": "eval_loss", "max_trials": 3}}, {}, "has 3 trials"),
        ({"slots": 2}, {"slurm": True}, "cannot apply"),
    ],
)
def test_what_cannot_be_one_trial_on_these_ranks_is_refused_at_once(tmp_path, monkeypatch, sections, options, message):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    file = write_experiment(tmp_path / "run.yaml", {"model_name": "none", "datasets": ["none.jsonl"]}, **sections)
    with pytest.raises(InputError, match=message):
        detalign.run(file, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_crash_before_an_extension_has_saved_leaves_the_run_its_winner(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    run, longer = RunFolder(tmp_path / "run"), HYPERPARAMETERS | {"training_args": {"max_steps": 12}}
    run_scripted(write_experiment(tmp_path / "run.yaml", HYPERPARAMETERS), run.path)
    wanted = load_experiment(write_experiment(tmp_path / "run.yaml", longer))
    with (
        pytest.raises(Exception, match="out of memory"),
        claim(run, wanted, extend=True) as planned,
        Attempt().recording_failure(shared_records(planned, run), 1),
    ):
        raise RuntimeError("CUDA out of memory")
    assert detalign.open_run(run.path).best.steps == 8
