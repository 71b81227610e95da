"""An estimate counts the work that the run then does, and stores nothing of its own."""

import os
import subprocess
import sys
from pathlib import Path
from time import sleep

import pytest

import detalign
from detalign.api.estimate import run as estimating
from detalign.api.estimate.measuring import Bench
from detalign.api.local.launch import Allocation
from detalign.api.runs import load_checked
from tests.support.data import pairs, user, write_rows
from tests.support.images import write_images
from tests.support.judging import LETTERS, chat_server
from tests.support.models import save_tiny_model
from tests.support.runs import write_experiment
from tests.support.standin_vllm import standin_vllm
from tests.support.tools import save_calling_model, write_code
from tests.support.trained import detalign as command
from tests.support.vision import save_seeing_model

DEEPSPEED = Path(__file__).parents[3] / "deepspeed_configs"
BY_WINS = {"name": "single", "metric": "eval_win_rate", "smaller_is_better": False}
ALL_TIE = """
import pathlib

def judge(completions):
    return [0.0] * len(completions)

def loss(answers, settings):
    pathlib.Path(__file__).with_suffix(".trained").touch()
    return -answers.logps
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer_name=None)


@pytest.fixture
def write(model, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    data = write_rows(tmp_path / "pairs.jsonl", pairs(100))

    def write(method="dpo", slots=1, searcher=None, **values):
        values = {"model_name": model, "datasets": [data], "sample_max_new_tokens": 3} | values
        return write_experiment(
            tmp_path / "e.yaml", values, method, slots, **{"searcher": searcher} if searcher else {}
        )

    return write


def cached():
    return {folder.name for folder in Path(os.environ["DETALIGN_CACHE"]).iterdir()}


def counted(file, ranks=1):
    return Bench(load_checked(file), Allocation(ranks), None).count([1])[1]


def test_the_counted_work_is_that_of_the_run_and_the_cache_takes_its_share_off(write):
    arguments = {"num_train_epochs": 1, "per_device_train_batch_size": 8, "eval_steps": 2, "save_total_limit": 99}
    file = write(judge=LETTERS, generation={"max_new_tokens": 3, "steps": 3}, training_args=arguments)
    before, work = detalign.estimate(file, {"hyperparameters.wandb": {}}), counted(file)
    assert list(Path().iterdir()) == [] and not cached() & {"reference", "answers", "judge-scores"}

    trial = detalign.run(file, "run").best
    validations = [row for row in trial.history if row["group"] == "validation"]
    assert before.steps == trial.steps == work.steps[-1] == 10
    assert work.validate_at == {row["step"] for row in validations}
    assert work.judge_at == {row["step"] for row in validations if "eval_win_rate" in row}
    assert work.save_at == {int(folder.name.split("-")[-1]) for folder in (trial.path / "checkpoints").iterdir()}
    shared = {"The reference pass", "The starting model's answers"}
    assert shared <= before.parts.keys() and not shared & detalign.estimate(file).parts.keys()

    longer = {"resume_from_checkpoint": str(trial.path), "max_steps": 14}
    assert detalign.estimate(write(training_args=arguments | longer)).steps == 4


@pytest.mark.slow
def test_an_endpoint_is_asked_little_and_the_requests_of_the_run_are_counted(write):
    with chat_server() as server:
        values = {"judge": server.judge, "on_policy": {"answers": 3, "max_new_tokens": 8}}
        file = write(searcher=BY_WINS, training_args={"per_device_train_batch_size": 8, "max_steps": 5}, **values)
        found = detalign.estimate(file)
        assert len(server.requests) <= 1 + 2 * 8 and "judge-scores" not in cached()
        server.requests.clear()
        detalign.run(file, "run")
    assert 0.8 * found.judge_requests < len(server.requests) - 1 <= found.judge_requests


def test_a_search_times_each_cost_once_and_leaves_out_trials_that_would_fail(write, model, monkeypatch, capfd):
    def axis(*values):
        return {"type": "categorical", "vals": values}

    timed, time = [], Bench.time
    monkeypatch.setattr(Bench, "time", lambda bench, number: timed.append(number) or time(bench, number))
    arguments = {"learning_rate": axis(1e-3, 1e-4), "max_steps": axis(2, 30), "per_device_train_batch_size": axis(1, 2)}
    values = {"model_name": axis(model, "./missing"), "training_args": arguments}
    found = detalign.estimate(write("sft", searcher={"name": "grid", "metric": "eval_loss"}, **values), concurrent=3)
    assert (len(timed), found.trials, found.steps, found.concurrent) == (2, 8, 4 * 32, 3)
    assert found.device_hours == pytest.approx(sum(found.parts.values()))
    found.show()
    printed = capfd.readouterr().out
    assert f"--time={found.time_limit}" in printed and "leaves out 8 trial(s)" in printed and "./missing" in printed


def test_fewer_gpus_than_slots_time_their_share_of_the_real_steps(write, monkeypatch):
    monkeypatch.setattr(estimating, "find_gpus", lambda experiment: ["0"])
    with chat_server() as server:
        values = {"judge": server.judge, "on_policy": {"answers": 2, "max_new_tokens": 8}, "eval_fraction": 0}
        found = detalign.estimate(write("dpo", 5, **values))
    assert (found.steps, found.slots) == (5, 5) and found.judge_requests == pytest.approx(2 * 100, rel=0.1)
    assert found.device_hours == pytest.approx(5 * found.hours)
    assert all(told in " ".join(found.notes) for told in ("1 of a trial's 5 GPUs", "of at most 8 tokens"))
    with pytest.raises(detalign.InputError, match="splits each example over 2 GPUs, and this machine has 1"):
        detalign.estimate(write(slots=2, training_args={"parallelism_config": {"tp_size": 2}}))


def test_a_batch_in_which_all_answers_tie_is_still_trained_on(write, tmp_path):
    (code := tmp_path / "mine.py").write_text(ALL_TIE)
    values = {"judge": f"{code}:judge", "grpo_loss": f"{code}:loss", "on_policy": {"answers": 2, "max_new_tokens": 2}}
    detalign.estimate(write("grpo", 1, BY_WINS, **values))
    assert code.with_suffix(".trained").exists()


@pytest.mark.parametrize("values", [{"dpo_betta": 1}, {"datasets": ["missing.jsonl"]}, {"judge": "./missing"}])
def test_bad_input_gives_the_error_of_a_run(write, values):
    errors = []
    for function in (detalign.estimate, detalign.run):
        assert list(Path().iterdir()) == []
        with pytest.raises(detalign.InputError) as caught:
            function(write(**values))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.slow
def test_the_command_stores_nothing_and_a_signal_leaves_no_checkpoint(write):
    file = write("sft")
    assert "device-hours" in command("run", file, "--estimate").out and list(Path().iterdir()) == []
    arguments = [sys.executable, "-m", "detalign", "run", file, "--estimate"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert any("Timing" in line for line in process.stderr)
        while not list(Path().glob("*/1/*")) and process.poll() is None:
            sleep(0.01)
        process.terminate()
    assert process.returncode and list(Path().iterdir()) == []


def kinds(folder):
    """Each makes its files only when it is asked for."""

    def tools():
        code, rows = write_code(folder), [{"prompt": [user(f"Go {n}.")], "target": n % 3} for n in range(20)]
        on_policy = {"answers": 4, "max_new_tokens": 400, "max_turns": 2, "environment": f"{code}:Counter"}
        values = {"model_name": save_calling_model(folder / "calling"), "judge": f"{code}:judge"}
        values |= {"datasets": [write_rows(folder / "prompts.jsonl", rows)]}
        return "grpo", 1, values | {"on_policy": on_policy | {"tools": [f"{code}:double"]}}

    def images():
        write_images(folder, 12)
        rows = [{"prompt": f"What {n}?", "image": f"{n}.png", "chosen": "one", "rejected": "two"} for n in range(12)]
        data = write_rows(folder / "seen.jsonl", rows)
        return "dpo", 1, {"model_name": str(save_seeing_model(folder / "seeing")), "datasets": [data]}

    def other():
        return save_tiny_model(folder / "other", tokenizer_name=None, seed=1)

    sampled = {"judge": LETTERS, "on_policy": {"answers": 4, "max_new_tokens": 8}}
    stream = {"datasets": [{"path": str(folder / "pairs.jsonl"), "streaming": True}], "training_args": {"max_steps": 9}}
    zero3 = {"training_args": {"deepspeed": str(DEEPSPEED / "zero3.json"), "per_device_train_batch_size": 8}}
    return {
        "tools": tools,
        "images": images,
        "stream": lambda: ("dpo", 1, stream | {"precompute_ref_log_probs": False}),
        "reward model": lambda: ("rm", 1, {}),
        "own reference": lambda: ("dpo", 1, {"ref_model_name": other(), "dpo_loss": "kto", "lora": {}}),
        "iterations": lambda: ("grpo", 1, sampled | {"num_iterations": 3, "kl_beta": 0.1}),
        "sampled loss": lambda: ("dpo", 1, sampled | {"training_args": {"max_steps": 1}}),
        "teacher": lambda: ("distill", 1, {"teacher": other(), "on_policy": {"max_new_tokens": 4}}),
        "zero3": lambda: ("dpo", 2, zero3 | {"judge": LETTERS, "generation": {"max_new_tokens": 3}}),
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds(Path()))
def test_every_kind_of_trial_is_estimated_with_the_steps_of_its_run(write, tmp_path, kind):
    method, slots, values = kinds(tmp_path)[kind]()
    file = write(method, slots, BY_WINS if method == "grpo" else None, **values)
    found = detalign.estimate(file)
    assert not cached() & {"reference", "answers", "judge-scores"}
    assert ("Sampling and judging for the steps" in found.parts) == ("on_policy" in values)
    assert ("Validation" in found.parts) == (method != "grpo")
    assert found.steps == detalign.run(file, "run").trials[0].steps


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, None])
def test_a_server_loses_the_adapter_again_and_full_weights_are_announced(write, model, lora):
    with standin_vllm(model) as server:
        on_policy = {"answers": 2, "max_new_tokens": 4, "server": server.url}
        found = detalign.estimate(write("grpo", 1, BY_WINS, judge=LETTERS, lora=lora, on_policy=on_policy))
    assert server.sampled() and not server.adapters
    assert (server.label != "default") == (lora is None) == any("vLLM" in note for note in found.notes)
    assert not list(Path(os.environ["DETALIGN_CACHE"]).rglob("*.safetensors"))
