"""`detalign run --slurm`, as a user types it, against a real Slurm with two nodes."""

import json
import os
import signal
import subprocess
import sys
import time

import optuna
import pytest

from detalign.runtime.storage.run_folder import RunFolder
from detalign.runtime.storage.submission import Submission
from tests.support.gated import ZERO3, Project
from tests.support.plain import assert_same_run, assert_same_update, open_plainly, train_plainly
from tests.support.runs import run_experiment, write_experiment
from tests.support.slurm import running_slurm, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.long]

TWO_NODES = {"slots_per_node": 1}
ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3}
RUN = [sys.executable, "-m", "detalign", "run", "run.yaml"]


@pytest.fixture(scope="module")
def cluster():
    with running_slurm() as running:
        yield running


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.clear()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, pairs=19)


def submit(slurm, *options, output="run", status=0):
    command = slurm.command(*RUN, "--slurm", "--output", output, *options)
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600)
    assert done.returncode == status, done.stdout
    return done.stdout


def states(run):
    return [trial["state"] for trial in run.read_summary()["trials"]]


def wait_until_requeued(slurm):
    """Slurm then lets it wait for `cred_expire`. A node may refuse a job that is made to start sooner."""
    wait_until(lambda: slurm.queue() == ["PENDING"])


def preempt(slurm):
    """The job in the partition `spare`, which Slurm will cancel after a minute's grace."""
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_until(lambda: "N/A" not in slurm("squeue", "--noheader", "--partition=spare", "--Format=PreemptTime"))
    time.sleep(3)  # for its signal


def test_zero3_on_two_nodes_gives_one_process_s_update_with_names_as_text_and_no_secret_stored(slurm, project):
    name, secret = "a $(touch pwned) `touch pwned`\n#SBATCH --nodes=9 '\"", "s3cret-of-the-judge"
    output, comment = project.folder / 'it\'s "a" $(touch pwned) #1 é', "$(touch pwned); it's #1"
    section = TWO_NODES | {"gpu_type": "a100", "sbatch_args": [f'--comment="{comment}"', "-t 30"]}
    values = project.hyperparameters(ZERO3)
    write_experiment("run.yaml", values, slots=2, name=name, slurm=section)
    secrets = ["--config", f"data.secrets.JUDGE_KEY={secret}"]
    project.hold()
    assert "each on 2 nodes with 1 GPU each" in submit(slurm, *secrets, "--no-wait", output=output)
    project.wait_until_held()
    assert slurm.queue("%N|%k|%l|%b") == [f"node[1-2]|{comment}|30:00|gres:gpu:a100:1"]
    project.release()
    shown = submit(slurm, *secrets, output=output)
    assert "Submitted" not in shown and f"Report: {output}" in shown

    expected, _ = train_plainly("dpo", project.model, project.rows, 4)
    assert_same_update(open_plainly(RunFolder(output).trial(1).model), expected, open_plainly(project.model))
    assert (project.folder / "key").read_text() == secret
    assert "on 2 x cpu (zero3)" in RunFolder(output).trial(1).log.read_text()
    assert not list(project.folder.rglob("pwned"))
    assert any(output.glob("slurm/*/*_submission.sh"))
    assert not [file for file in output.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


def test_a_trial_that_is_requeued_on_two_nodes_ends_with_the_unbroken_one_s_weights(slurm, project):
    values = project.hyperparameters(ZERO3 | ADAM)
    unbroken = run_experiment(project.folder / "unbroken", values, slots=2).trial(1)
    write_experiment("run.yaml", values, slots=2, slurm=TWO_NODES)
    project.hold()
    submit(slurm, "--no-wait")
    project.wait_until_held()
    slurm("scontrol", "requeue", *slurm.queue("%i"))
    time.sleep(1)  # for its signal
    project.release(for_good=True)
    wait_until_requeued(slurm)
    assert "Resuming after step 2." in submit(slurm)
    assert_same_run(RunFolder(project.folder / "run").trial(1), unbroken)


def test_a_time_limit_and_a_preemption_requeue_a_trial_and_cancelling_does_not(slurm, project):
    values = project.hyperparameters(ADAM)
    unbroken = run_experiment(project.folder / "unbroken", values).trial(1)
    write_experiment("run.yaml", values, slurm={"sbatch_args": ["--time=3", "--partition=spare"]})
    trial = RunFolder(project.folder / "run").trial(1)
    project.hold()
    submit(slurm, "--no-wait")

    project.wait_until_held()
    slurm("scontrol", "update", f"JobId={slurm.queue('%i')[0]}", "TimeLimit=1")
    wait_until(lambda: "time is nearly up" in trial.log.read_text())
    project.release()
    wait_until_requeued(slurm)
    slurm("scontrol", "update", f"JobId={slurm.queue('%i')[0]}", "TimeLimit=10")
    assert trial.checkpoint_steps() == [2]

    project.wait_until_held()
    preempt(slurm)
    project.release()
    wait_until_requeued(slurm)
    assert trial.checkpoint_steps() == [4]

    project.wait_until_held()
    shown = submit(slurm, "--no-wait")
    assert "The trial runs on node" in shown
    refused = subprocess.run(slurm.command(*RUN, "--output", "run"), capture_output=True, text=True)
    assert refused.returncode == 2 and "has jobs on Slurm" in refused.stderr
    slurm(*shown.partition("To cancel them: ")[2].split())
    time.sleep(1)
    project.release(for_good=True)
    wait_until(lambda: not slurm.queue())
    assert trial.checkpoint_steps() == [6] and not trial.is_finished()

    assert "Resuming after step 6." in submit(slurm, "--config", "slurm.sbatch_args=[--time=20]")
    assert_same_run(trial, unbroken)


def kill_once_submitted(slurm, *options):
    command = slurm.command(*RUN, "--slurm", "--output", "run", *options)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as submitter:
        assert any(line.startswith("Submitted") for line in submitter.stderr)
        os.killpg(submitter.pid, signal.SIGKILL)
    assert slurm.queue()
    wait_until(lambda: not slurm.queue(), 600)


def test_a_grid_outlives_its_submitter_and_a_failed_trial_and_scores_the_reference_once(slurm, project):
    rates = {"learning_rate": {"type": "categorical", "vals": [0.01, 0.05, 1e30]}}
    write_experiment("run.yaml", project.hyperparameters(rates), searcher={"name": "grid", "metric": "eval_loss"})
    kill_once_submitted(slurm)
    run = RunFolder(project.folder / "run")
    trials = run.read_summary()["trials"]
    assert states(run) == ["completed", "completed", "failed"] and "learning_rate" in trials[2]["error"]
    assert [trial["reference"] for trial in trials].count("computed") <= 1
    assert len(list((project.folder / "detalign-cache").glob("reference/*/entry.json"))) == 2  # and the held-out rows
    assert run.read_summary()["best_trial"] == min(trials[:2], key=lambda trial: trial["metrics"]["eval_loss"])["id"]
    page = run.report.read_text()
    assert "1e+30" in page and page.count(">completed<") >= 2 and ">interrupted<" not in page


def test_asha_outlives_its_submitter_and_stops_trials_by_what_other_jobs_reported(slurm, project):
    searched = {"learning_rate": {"type": "double", "minval": 0.001, "maxval": 0.05}}
    searcher = {"name": "adaptive_asha", "metric": "eval_loss", "max_trials": 4, "time_metric": "batches"}
    searcher |= {"max_time": 4, "divisor": 2, "bracket_rungs": [2]}
    write_experiment("run.yaml", project.hyperparameters(searched), searcher=searcher)
    kill_once_submitted(slurm, "--concurrent", "2")
    run = RunFolder(project.folder / "run")
    assert sorted(set(states(run))) == ["completed", "stopped"]
    at_rung = {
        number: next(row["eval_loss"] for row in trial.read_metrics() if row["step"] == 2 and "eval_loss" in row)
        for number, trial in run.trials().items()
    }
    assert states(run)[min(at_rung, key=at_rung.get) - 1] == "completed"
    study = optuna.load_study(study_name="run", storage=f"sqlite:///{run.study}")
    assert {one.user_attrs["trial"]: one.intermediate_values[2] for one in study.trials} == at_rung
    assert run.report.exists()
    shown = submit(slurm)
    assert "nothing to train" in shown and "stopped" in shown and not slurm.queue()


def test_a_job_that_is_cancelled_after_it_was_preempted_stays_cancelled(slurm, project):
    write_experiment("run.yaml", project.hyperparameters(), slurm={"sbatch_args": ["--partition=spare"]})
    project.hold()
    submit(slurm, "--no-wait")
    project.wait_until_held()
    preempt(slurm)
    slurm("scancel", "--partition=spare")
    project.release()
    wait_until(lambda: not slurm.queue(), 60)
    assert "back into the queue" not in RunFolder(project.folder / "run").trial(1).log.read_text()


def test_a_trial_that_finishes_just_after_it_was_requeued_leaves_the_queue(slurm, project):
    write_experiment("run.yaml", project.hyperparameters({"max_steps": 2}))
    project.hold()
    submit(slurm, "--no-wait")
    project.wait_until_held()
    slurm("scontrol", "requeuehold", *slurm.queue("%i"))
    time.sleep(1)
    project.release()
    wait_until(lambda: not slurm.queue(), 60)
    assert states(RunFolder(project.folder / "run")) == ["completed"]


def test_an_extension_that_fails_before_it_saves_is_undone_and_the_next_one_trains(slurm, project, monkeypatch):
    run = run_experiment(project.folder / "run", project.hyperparameters({"max_steps": 2}))
    before = {file: file.read_bytes() for file in (run.summary_file, run.experiment_file, run.trial(1).metrics)}
    longer = ["--extend", "--config", "hyperparameters.training_args.max_steps=4"]
    monkeypatch.setenv("CRASHING_RANK", "0")
    shown = submit(slurm, *longer, status=1)
    assert "so the run is as it was" in shown and "on purpose" in shown
    assert {file: file.read_bytes() for file in before} == before and run.trial(1).is_finished()
    monkeypatch.delenv("CRASHING_RANK")
    assert "Resuming after step 2." in submit(slurm, *longer)
    assert run.read_summary()["trials"][0]["steps"] == 4


def test_a_job_that_slurm_rejects_is_refused_with_slurm_s_words(slurm, project):
    write_experiment("run.yaml", project.hyperparameters(), slurm={"sbatch_args": ["--partition=nowhere"]})
    assert "invalid partition specified: nowhere" in submit(slurm, status=2)
    shown = submit(slurm, "--config", "slurm={gpu_type: h100}", "--config", "slurm.sbatch_args=[]", status=2)
    assert "rejected a job of 1 node with 1 GPU: " in shown and "node configuration is not available" in shown
    assert not slurm.queue() and not list(project.folder.glob("run/slurm/*"))


def test_a_folder_or_a_cache_that_the_nodes_do_not_share_is_refused(slurm, project, monkeypatch):
    write_experiment("run.yaml", project.hyperparameters())
    shown = submit(slurm, output=slurm.private / "run", status=2)
    assert "run cannot be written on the first of node" in shown and "all nodes share" in shown

    (on_one_node := project.folder / "half").mkdir()
    slurm("srun", "--nodelist=node2", "mount", "-t", "tmpfs", "disk", on_one_node)
    both = ["--config", "resources.slots_per_trial=2", "--config", "slurm.slots_per_node=1"]
    assert "run cannot be written on node2. " in submit(slurm, *both, output=on_one_node / "run", status=2)

    monkeypatch.setenv("DETALIGN_CACHE", str(slurm.private / "cache"))
    assert f"Error: The cache {slurm.private}/cache on node" in submit(slurm, status=2)
    assert states(RunFolder(project.folder / "run")) == ["failed"]


def test_a_job_that_is_killed_outright_is_recorded_as_failed(slurm, project):
    write_experiment("run.yaml", project.hyperparameters())
    project.hold()
    command = slurm.command(*RUN, "--slurm", "--output", "run")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as follower:
        os.kill(project.wait_until_held(), signal.SIGKILL)
        shown = follower.communicate(timeout=120)[1]
    assert follower.returncode == 1 and "Error: Its job ended as FAILED" in shown and "Killed" in shown
    assert json.loads((project.folder / "run/summary.json").read_text())["trials"][0]["state"] == "failed"


def test_a_job_whose_second_rank_is_killed_fails_and_is_not_requeued(slurm, project):
    write_experiment("run.yaml", project.hyperparameters(), slots=2, slurm=TWO_NODES)
    project.hold()
    submit(slurm, "--no-wait")
    project.wait_until_held()
    os.kill(int(wait_until((project.folder / "rank1.pid").read_text)), signal.SIGKILL)
    time.sleep(3)  # for the SIGTERM that rank 0 then gets
    project.release(for_good=True)
    wait_until(lambda: slurm.queue() in ([], ["PENDING"]))
    assert not slurm.queue()
    shown = submit(slurm, "--no-wait")
    assert "Trial 1 failed: Its job ended as FAILED" in shown and "Killed" in shown and "Submitted" in shown


def test_cancelling_the_waiting_jobs_of_an_array_does_not_hide_the_first_one(slurm, tmp_path, monkeypatch):
    monkeypatch.setattr("detalign.runtime.slurm.call", lambda *command: slurm(*command).splitlines())
    options = ["--job-name=array", "--array=0-2", "--hold", "--partition=spare", "--output=/dev/null"]
    array = slurm("sbatch", "--parsable", *options, "--wrap=true")
    slurm("scontrol", "update", f"JobId={array}_0", "Partition=main")  # which squeue lists first
    for index in (1, 2):
        slurm("scancel", f"{array}_{index}")
    assert Submission("array", str(tmp_path), "", [1, 2, 3], extends=False).is_in_queue()
