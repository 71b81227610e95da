"""Real trials, submitted with the `det` CLI."""

import csv
import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from detalign.runtime.determined.trial import NO_RETRY
from detalign.runtime.storage.checkpoint.manifest import read_manifest
from tests.support.judging import ON_POLICY, OWN_LOSS_AND_JUDGE
from tests.support.models import save_tiny_model
from tests.support.standin_agent import det_cli

STEPS = 12
ZERO3 = {
    "training_args": {
        "deepspeed": "deepspeed_configs/zero3.json",
        "max_steps": STEPS,
        "eval_steps": 4,
        "save_steps": 4,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "bf16": False,
    }
}
POLITE = """
def polite(completions, **_):
    return [sum(letter in "Gladly, it" for letter in answer) for answer in completions]
"""
BY_WIN_RATE = {"name": "single", "metric": "eval_win_rate", "smaller_is_better": False}
TOKEN = "a-token-that-must-stay-out-of-sight"


def command(name, *arguments):
    result = subprocess.run(
        [Path(sys.executable).with_name(name), *map(str, arguments)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def fetched(ref, folder):
    command("detalign-ckpt", "fetch", ref, "--output", folder)
    return folder


def weights(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return torch.nn.utils.parameters_to_vector(AutoModelForCausalLM.from_pretrained(folder).parameters()).detach()


def restarts(trial):
    return json.loads(det_cli("trial", "describe", trial.id, "--json"))["trial"]["restarts"]


def curve(trial, group, name):
    return [(row["step"], row[name]) for row in trial.history if row["group"] == group]


def setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


def assert_same_result(cluster, trial, other, folder, after=0, validated="eval_loss"):
    for group, name in [("training", "loss"), ("validation", validated)]:
        expected = [(step, pytest.approx(value, abs=1e-5)) for step, value in curve(other, group, name) if step > after]
        assert expected and [row for row in curve(trial, group, name) if row[0] > after] == expected
    start = weights(cluster.folder / "tiny")
    result, expected = (weights(fetched(f"trial:{one.id}", folder / str(one.id))) for one in (trial, other))
    assert (result - expected).norm() < 1e-3 * (expected - start).norm()


@pytest.fixture(scope="module")
def unbroken(cluster):
    return cluster.wait(cluster.submit("unbroken", ZERO3, slots=2))


def test_dpo_trains_on_two_slots_under_zero_and_its_model_can_be_fetched(cluster, unbroken, tmp_path):
    [trial] = unbroken.trials
    assert (trial.state, trial.steps) == ("completed", STEPS)
    assert curve(trial, "training", "loss")[0] == (1, pytest.approx(math.log(2), abs=1e-4))
    assert trial.metrics["eval_loss"] < 0.6
    model = fetched(f"experiment:{unbroken.id}", tmp_path / "model")
    manifest = read_manifest(model)
    assert (manifest.step, manifest.ranks, manifest.sharding) == (STEPS, 2, "zero3")
    assert not list(model.glob("global_step*"))
    assert (weights(model) - weights(cluster.folder / "tiny")).norm() > 0.1


def test_on_policy_trains_with_the_uploaded_loss_and_judge(cluster):
    (cluster.folder / "mine.py").write_text(OWN_LOSS_AND_JUDGE)
    [trial] = cluster.wait(cluster.submit("on-policy", ZERO3 | ON_POLICY, slots=2)).trials
    assert (trial.state, trial.steps) == ("completed", STEPS)
    assert len(curve(trial, "training", "gap")) == len(curve(trial, "training", "score")) == STEPS
    assert trial.metrics["eval_kl"] > 0 and "eval_win_rate" in trial.metrics


def test_a_trial_paused_and_then_killed_ends_with_the_unbroken_result(cluster, unbroken, tmp_path):
    entrypoint = "python3 -m determined.launch.deepspeed python3 eventful_trial.py dpo"
    id = cluster.submit("broken", ZERO3, slots=2, entrypoint=entrypoint, max_restarts=1)
    cluster.wait(id, lambda experiment: experiment.trials and experiment.trials[0].steps >= 2)
    det_cli("experiment", "pause", id)
    [paused] = cluster.wait(id, lambda experiment: experiment.trials[0].checkpoints).trials
    assert (paused.state, len(paused.checkpoints)) == ("interrupted", 1)
    assert paused.checkpoints[0]["step"] in (2, 3)

    det_cli("experiment", "activate", id)
    [trial] = cluster.wait(id).trials
    assert restarts(trial) == 1
    assert_same_result(cluster, trial, unbroken.trials[0], tmp_path)


def test_grpo_that_is_paused_between_two_updates_on_a_batch_ends_with_the_unbroken_result(cluster, tmp_path):
    (cluster.folder / "polite.py").write_text(POLITE)
    grpo = ZERO3 | {"judge": "polite.py:polite", "on_policy": {"answers": 4, "max_new_tokens": 6}, "num_iterations": 6}
    options = {"method": "grpo", "slots": 2, "searcher": BY_WIN_RATE}
    unbroken = cluster.wait(cluster.submit("grpo", grpo, **options))
    entrypoint = "python3 -m determined.launch.torch_distributed -- python3 eventful_trial.py grpo"
    id = cluster.submit("grpo-broken", grpo, entrypoint=entrypoint, max_restarts=1, **options)
    cluster.wait(id, lambda experiment: experiment.trials and experiment.trials[0].steps >= 2)
    det_cli("experiment", "pause", id)
    cluster.wait(id, lambda experiment: experiment.trials[0].checkpoints)
    det_cli("experiment", "activate", id)
    [trial] = cluster.wait(id).trials
    assert restarts(trial) == 1 and len(curve(trial, "training", "clip_rate")) == STEPS
    assert_same_result(cluster, trial, unbroken.trials[0], tmp_path, validated="eval_score")
    command("detalign", "report", "--experiment", unbroken.id, "--output", tmp_path / "report.html")
    assert "Roll-outs" in (tmp_path / "report.html").read_text()


def test_a_student_learns_from_an_uploaded_teacher(cluster):
    save_tiny_model(cluster.folder / "teacher", tokenizer_name=None, seed=1)
    distill = ZERO3 | {"teacher": "teacher", "on_policy": {"max_new_tokens": 6}}
    [trial] = cluster.wait(cluster.submit("distill", distill, "distill", slots=2)).trials
    losses = [loss for _, loss in curve(trial, "validation", "eval_loss")]
    assert trial.state == "completed" and losses[-1] < losses[0]


def test_a_trial_outlasts_a_restart_of_the_master(cluster, unbroken, tmp_path):
    restart = setting("DETALIGN_TEST_RESTART_MASTER")
    entrypoint = "python3 -m determined.launch.torch_distributed -- python3 outlasting_dpo.py"
    id = cluster.submit("outlasting", ZERO3, slots=2, entrypoint=entrypoint)
    cluster.wait(id, lambda experiment: experiment.trials and experiment.trials[0].steps >= 2)
    subprocess.run(restart, shell=True, check=True)
    [trial] = cluster.wait(id).trials
    assert restarts(trial) == 0
    assert_same_result(cluster, trial, unbroken.trials[0], tmp_path)


def test_a_trial_on_two_agents_that_share_no_disk_resumes_to_the_same_result(cluster, unbroken, tmp_path):
    overrides = shlex.split(setting("DETALIGN_TEST_TWO_AGENTS"))
    entrypoint = "python3 -m determined.launch.torch_distributed -- python3 eventful_trial.py dpo"
    id = cluster.submit("apart", ZERO3, slots=2, entrypoint=entrypoint, overrides=overrides, max_restarts=1)
    cluster.wait(id, lambda experiment: experiment.trials and experiment.trials[0].steps >= 2)
    det_cli("experiment", "pause", id)
    cluster.wait(id, lambda experiment: experiment.trials[0].checkpoints)
    det_cli("experiment", "activate", id)
    experiment = cluster.wait(id)
    agents = det_cli("trial", "logs", experiment.trials[0].id, "--json")
    assert len(set(re.findall(r'"agentId": "([^"]+)"', agents))) == 2
    assert_same_result(cluster, experiment.trials[0], unbroken.trials[0], tmp_path)


def test_a_finished_trial_goes_on_in_its_experiment_or_in_a_new_one(cluster, tmp_path):
    def hparams(steps, **more):
        args = {"max_steps": steps, "eval_steps": 4, "logging_steps": 1, "learning_rate": 1e-3, "bf16": False}
        return {"training_args": args | {"lr_scheduler_type": "constant"} | more}

    short, whole = (cluster.submit(f"{steps}-steps", hparams(steps)) for steps in (4, 8))
    [first], [whole] = cluster.wait(short).trials, cluster.wait(whole).trials
    [second] = cluster.wait(cluster.submit("resumed", hparams(8, resume_from_checkpoint=f"trial:{first.id}"))).trials
    assert_same_result(cluster, second, whole, tmp_path / "new", after=4)

    det_cli("experiment", "continue", short, "--config", "hyperparameters.training_args.max_steps=8")
    [continued] = cluster.wait(short).trials
    assert (continued.id, continued.state, continued.steps) == (first.id, "completed", 8)
    assert_same_result(cluster, continued, whole, tmp_path / "same")


def test_two_stages_and_a_move_from_two_slots_to_one_give_the_same_result(cluster, tmp_path):
    def train(name, steps, slots, **more):
        args = {"max_steps": steps, "logging_steps": 1, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
        args |= {"per_device_train_batch_size": 2, "bf16": False, "warmup_steps": 0}
        return cluster.wait(cluster.submit(name, {"training_args": args | more}, slots=slots)).trials[0]

    zero3 = {"deepspeed": "deepspeed_configs/zero3.json"}
    first = train("on-two", 4, 2, **zero3)
    moved = train("on-one", 8, 1, resume_from_checkpoint=f"trial:{first.id}", **zero3)
    staged = train("stages", 8, 2, parallelism_config={"pp_size": 2}, gradient_accumulation_steps=2)
    assert_same_result(cluster, moved, staged, tmp_path, after=4)


def test_a_search_on_win_rate_names_the_trial_whose_answers_improved(cluster, tmp_path):
    (cluster.folder / "rewards.py").write_text(POLITE)
    rates = {"type": "categorical", "vals": [1e-9, 1e-2]}
    hparams = {"datasets": ["chats.jsonl"], "training_args": {"max_steps": 64, "learning_rate": rates}}
    hparams |= {"judge": "rewards.py:polite", "generation": {"max_new_tokens": 6}, "eval_fraction": 0.3}
    searcher = {"name": "adaptive_asha", "metric": "eval_win_rate", "smaller_is_better": False, "mode": "aggressive"}
    searcher |= {"time_metric": "batches", "max_time": 64, "max_trials": 4, "max_concurrent_trials": 1}
    id = cluster.submit("judged", hparams, method="sft", searcher=searcher, reproducibility={"experiment_seed": 3})
    experiment = cluster.wait(id)
    unmoved = [trial for trial in experiment.trials if trial.hparams["training_args"]["learning_rate"] == 1e-9]
    assert {trial.metrics["eval_win_rate"] for trial in unmoved} == {0.5}
    assert "stopped" in {trial.state for trial in unmoved}
    assert experiment.best_trial.metrics["eval_win_rate"] > 0.8
    said = command("detalign", "report", "--experiment", id, "--output", tmp_path / "report.html")
    assert "Ship it? Yes" in said


@pytest.mark.parametrize("name", ["grid", "adaptive_asha"])
def test_a_degenerate_trial_wins_nothing_on_the_master(cluster, name):
    (cluster.folder / "loops.py").write_text(
        "def f(completion_ids):\n    return [-len(set(x)) for x in completion_ids]"
    )
    rows = (json.dumps({"prompt": f"say {n}", "completion": " a" * 40}) + "\n" for n in range(40))
    (cluster.folder / "loops.jsonl").write_text("".join(rows))
    args = {"max_steps": 16, "learning_rate": {"type": "categorical", "vals": [0.3, 1e-4]}, "eval_strategy": "no"}
    hparams = {"datasets": ["loops.jsonl"], "judge": "loops.py:f", "generation": {"max_new_tokens": 16}}
    searcher = {"name": name, "metric": "eval_win_rate", "smaller_is_better": False, "max_concurrent_trials": 1}
    if name == "adaptive_asha":
        searcher |= {"time_metric": "batches", "max_time": 16, "max_trials": 4, "mode": "aggressive"}
    seed = {"experiment_seed": 3}
    id = cluster.submit(name, hparams | {"training_args": args}, "sft", searcher=searcher, reproducibility=seed)
    experiment = cluster.wait(id)
    ruined = [trial for trial in experiment.trials if trial.metrics["eval_degenerate"]]
    assert ruined and all(
        trial.metrics["eval_win_rate"] > experiment.best_trial.metrics["eval_win_rate"] for trial in ruined
    )
    assert experiment.best_trial.state == "completed" and experiment.best_trial not in ruined
    [masters_best] = csv.DictReader(det_cli("experiment", "list-checkpoints", id, "--best", 1, "--csv").splitlines())
    assert int(masters_best["Trial ID"]) not in [trial.id for trial in ruined]


def test_a_judge_that_cannot_be_loaded_ends_the_search_at_its_first_trial(cluster):
    (cluster.folder / "broken.py").write_text("import no_such_module\ndef f(completions): ...")
    searcher = {"name": "grid", "metric": "eval_win_rate", "smaller_is_better": False, "max_concurrent_trials": 1}
    hparams = {"judge": "broken.py:f", "dpo_beta": {"type": "categorical", "vals": [0.1, 0.2, 0.3]}}
    id = cluster.submit("broken", hparams, searcher=searcher)
    experiment = cluster.wait(id, lambda experiment: experiment.state in ("error", "canceled", "completed"))
    assert len(experiment.trials) == 1 and "no_such_module" in cluster.logs(experiment)


def test_a_search_in_the_wrong_direction_trains_nothing(cluster):
    searcher = {"name": "grid", "metric": "eval_accuracy"}
    id = cluster.submit("backwards", {"dpo_beta": {"type": "categorical", "vals": [0.1, 0.2]}}, searcher=searcher)
    experiment = cluster.wait(id, lambda experiment: experiment.state in ("error", "completed"))
    assert not any(trial.checkpoints for trial in experiment.trials)
    assert "smaller_is_better" in cluster.logs(experiment)


def test_a_grid_runs_every_point_and_its_report_names_the_winner_and_no_token(cluster, tmp_path):
    rates = {"type": "categorical", "vals": [1e-6, 1e-2]}
    hparams = {"lora": {}, "training_args": {"max_steps": 4, "learning_rate": rates}}
    searcher = {"name": "grid", "metric": "eval_loss"}
    id = cluster.submit("grid", hparams, searcher=searcher, overrides=[f"data.secrets.OUR_LOGIN={TOKEN}"])
    experiment = cluster.wait(id)
    assert sorted(trial.hparams["training_args"]["learning_rate"] for trial in experiment.trials) == rates["vals"]
    assert experiment.best_trial.hparams["training_args"]["learning_rate"] == 1e-2

    said = command("detalign", "report", "--experiment", id, "--output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"detalign-ckpt export trial:{experiment.best_trial.id}" in page
    assert TOKEN not in page + said + cluster.logs(experiment)


def test_asha_stops_losers_early_and_each_keeps_a_usable_model(cluster, tmp_path):
    rates = {"type": "log", "base": 10, "minval": -6, "maxval": -3}
    searcher = {"name": "adaptive_asha", "metric": "eval_loss", "time_metric": "batches", "max_time": 8}
    searcher |= {"max_trials": 4, "max_concurrent_trials": 1, "mode": "aggressive"}
    hparams = {"training_args": {"max_steps": 8, "learning_rate": rates}}
    experiment = cluster.wait(
        cluster.submit("asha", hparams, searcher=searcher, reproducibility={"experiment_seed": 3})
    )
    assert len(experiment.trials) == 4
    assert {(trial.state, trial.steps) for trial in experiment.trials} == {("completed", 8), ("stopped", 2)}
    loser = next(trial for trial in experiment.trials if trial.state == "stopped")
    assert loser.checkpoints[-1]["metrics"]["batches"] == 2
    assert weights(fetched(f"trial:{loser.id}", tmp_path / "loser")).isfinite().all()


def test_dpo_starts_from_an_sft_checkpoint_named_by_its_uuid(cluster, tmp_path):
    hparams = {"datasets": ["chats.jsonl"], "training_args": {"max_steps": 4, "learning_rate": 1e-2}}
    uuid = cluster.wait(cluster.submit("sft", hparams, method="sft")).best_trial.model_checkpoint
    hparams = {"model_ckpt": uuid, "training_args": {"max_steps": 2, "logging_steps": 1, "bf16": False}}
    [trial] = cluster.wait(cluster.submit("after-sft", hparams)).trials
    assert curve(trial, "training", "loss")[0] == (1, pytest.approx(math.log(2), abs=1e-4))
    sft, dpo = weights(fetched(uuid, tmp_path / "sft")), weights(fetched(f"trial:{trial.id}", tmp_path / "dpo"))
    assert 0 < (dpo - sft).norm() < 0.01 * (sft - weights(cluster.folder / "tiny")).norm()


def test_bad_input_fails_once_with_its_message(cluster):
    id = cluster.submit("bad", {"datasets": ["missing.jsonl"]}, max_restarts=5)
    experiment = cluster.wait(id, lambda experiment: experiment.state == "error")
    assert restarts(experiment.trials[0]) == 0
    assert re.search(f"{NO_RETRY}:\n.*Error: .*missing.jsonl", cluster.logs(experiment))
