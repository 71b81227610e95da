"""Judged trials, through the real runner. No model here writes sense: the judge counts letters."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from detalign.common.errors import DetalignError, InputError
from detalign.config.settings import MODERN_GPU, resolve_settings
from detalign.entrypoints.main import main
from detalign.methods import parse_hyperparameters
from detalign.reports.artifacts import read_artifacts
from detalign.reports.results import results_of_cluster, results_of_folder
from detalign.reports.warnings import warnings_of
from detalign.runtime.determined.cluster import find_checkpoint
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.sources import resolve
from detalign.training.trial.inputs import read_inputs
from tests.support.data import write_rows
from tests.support.judging import LETTERS, by_letters, chat_server
from tests.support.models import save_tiny_model
from tests.support.runs import run_experiment
from tests.support.standin_agent import inside
from tests.support.trained import ZERO2, ZERO3, detalign

ON_WIN_RATE = {"name": "single", "metric": "eval_win_rate", "smaller_is_better": False}
JUDGED = [f"eval_{name}" for name in ("win_rate", "lc_win_rate", "kl", "answer_tokens", "stop_rate", "repeat_rate")]
KEY = "sk-not-a-real-key"


def rows(numbers):
    return [{"prompt": f"what is {n}{'?' * (n % 4)}", "chosen": "It is two", "rejected": f"{n}.+{n}"} for n in numbers]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    # With many stop tokens, answers end at different lengths, and ranks finish at different times.
    save_tiny_model(folder / "model", tokenizer_name=None, eos_token_id=list(range(2, 30)))
    save_tiny_model(folder / "rm", "qwen2", tokenizer_name=None, seed=1)
    AutoModelForSequenceClassification.from_pretrained(folder / "rm", num_labels=1).save_pretrained(folder / "rm")
    write_rows(folder / "train.jsonl", rows(range(100, 116)))
    write_rows(folder / "test.jsonl", rows(range(15)))
    return folder


def hparams(files, training_args=(), **others):
    args = {"max_steps": 4, "learning_rate": 3e-3, "warmup_steps": 0, "per_device_train_batch_size": 4}
    return {
        "model_name": str(files / "model"),
        "datasets": [str(files / "train.jsonl")],
        "eval_datasets": [str(files / "test.jsonl")],
        "judge": LETTERS,
        "generation": {"max_new_tokens": 12, "answers": 2},
        "samples": 0,
        "training_args": args | dict(training_args),
    } | others


def rates(*values):
    return {"learning_rate": {"type": "categorical", "vals": list(values)}}


def judged(run, number=1):
    found = (row for row in run.trial(number).read_metrics() if "eval_kl" in row)
    return {row["step"]: {name: row[name] for name in JUDGED if name in row} for row in found}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert any(metrics["eval_win_rate"] != 0.5 for metrics in expected.values())  # at one step, wins may equal losses
    for step, metrics in expected.items():
        assert metrics["eval_kl"] > 1e-3
        assert found[step] == pytest.approx(metrics, rel=1e-3)


@pytest.mark.slow
def test_a_search_on_win_rate_answers_with_the_start_once_and_eval_agrees(files, tmp_path, capfd):
    settings = hparams(files, rates(1e-9, 3e-3), lora={})
    run = run_experiment(tmp_path / "run", settings, report=True, searcher=ON_WIN_RATE | {"name": "grid"})
    out, err = capfd.readouterr()
    still, moved = run.read_summary()["trials"]
    assert (still["metrics"]["eval_win_rate"], still["flags"], moved["flags"]) == (0.5, ["unchanged"], [])
    assert resolve(str(run.path), tmp_path).adapter == run.trial(2).model
    assert (
        err.count("Answering with the baseline") == 1
        and "Ship it?" in out
        and "generating and judging" in run.report.read_text()
    )

    options = ("--judge", LETTERS, "--max-new-tokens", 12, "--answers", 2, "--json")
    (found,) = json.loads(detalign("eval", run.path, "--data", files / "test.jsonl", *options).out)["models"]
    shared = [*JUDGED, "eval_score", "eval_accuracy"]
    assert [found["metrics"][name] for name in shared] == pytest.approx(
        [moved["metrics"][name] for name in shared], rel=1e-3
    )


@pytest.mark.slow
def test_with_no_judge_flagged_trials_do_not_win(files, tmp_path):
    settings = hparams(files, rates(1e-8, 1e-3, 1.0), judge=None, generation={}, samples=1, sample_max_new_tokens=24)
    searcher = {"name": "grid", "metric": "eval_accuracy", "smaller_is_better": False}
    summary = run_experiment(tmp_path / "run", settings, searcher=searcher).read_summary()
    assert [trial["flags"] for trial in summary["trials"]] == [["unchanged"], [], ["degenerate"]]
    assert summary["best_trial"] == 2


SHARDINGS = {
    "zero3": ZERO3,
    "zero2": ZERO2,
    "ddp": {},
    "fsdp2": {"fsdp": True},
    "tp": {"parallelism_config": {"tp_size": 2}, "per_device_train_batch_size": 4},
    "sp": {"parallelism_config": {"sp_size": 2}, "per_device_train_batch_size": 4},
}


@pytest.mark.parametrize(
    ("sharding", "lora"),
    [
        ("zero3", None),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("zero3", "ddp")),
        *(pytest.param(name, None, marks=pytest.mark.slow) for name in ("zero2", "fsdp2", "tp", "sp")),
    ],
)
def test_two_ranks_give_the_judged_metrics_of_one(files, tmp_path, sharding, lora):
    # 15 prompts in batches of 7: one rank has two batches, and the other one.
    generation = {"max_new_tokens": 12, "answers": 2, "steps": 2, "max_tokens_per_batch": 14 * 100}
    common = {"judge": str(files / "rm"), "generation": generation, "lora": lora, "samples": 1}
    two = hparams(files, {"per_device_train_batch_size": 2} | SHARDINGS[sharding], **common)
    sharded = run_experiment(tmp_path / "two", two, slots=2, searcher=ON_WIN_RATE)
    alone = run_experiment(tmp_path / "one", hparams(files, **common), searcher=ON_WIN_RATE)
    assert judged(alone).keys() == {2, 4}
    assert_same(judged(sharded), judged(alone))
    first, second = (read_artifacts(run.trial(1).artifacts()) for run in (sharded, alone))
    assert first.samples == second.samples
    assert [pair.answer.text for pair in first.comparison.pairs] == [
        pair.answer.text for pair in second.comparison.pairs
    ]


def down_after(server, requests):
    server.reply = lambda quoted: by_letters(quoted) if len(server.requests) <= requests else (503, f"Not now, {KEY}")


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_outage_saves_the_step_and_a_restart_judges_it_as_an_unbroken_run(
    files, tmp_path, monkeypatch, capfd, slots
):
    monkeypatch.setenv("OUR_JUDGE", KEY)
    generation = {"max_new_tokens": 12, "steps": 2}
    args = SHARDINGS["zero3"] | {"per_device_train_batch_size": 2} if slots > 1 else {}
    with chat_server() as server:
        judge = server.judge | {"retries": 0, "api_key_env": "OUR_JUDGE"}
        settings = hparams(files, args, judge=judge, generation=generation)
        down_after(server, 2 * 15 + 3)  # it is first tested on the 15 held-out pairs, in both orders
        with pytest.raises(DetalignError, match=r"HTTP 503.*Step 2 is saved"):
            run_experiment(tmp_path / "run", settings, slots=slots, searcher=ON_WIN_RATE)
        assert (tmp_path / "run/trials/1/checkpoints/checkpoint-2").is_dir()
        server.reply = by_letters
        shutil.rmtree(tmp_path / "detalign-cache")  # the baseline is still the starting model, not the resumed one
        resumed = run_experiment(tmp_path / "run", settings, slots=slots, searcher=ON_WIN_RATE)
    printed = "".join(capfd.readouterr())
    assert "Resuming after step 2" in printed and KEY not in printed
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    unbroken = hparams(files, generation=generation, cache_dir=str(tmp_path / "other"))
    assert_same(judged(resumed), judged(run_experiment(tmp_path / "unbroken", unbroken, searcher=ON_WIN_RATE)))


def test_a_judges_metric_chooses_the_best_step_on_prompts_of_their_own(files, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "calls = []\n"
        "def second_is_best(completions, topic):\n"
        "    calls.append(topic)\n"
        "    return [float(len(calls) == 3)] * len(completions)\n"  # the first call is for the starting model
    )
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"one {n}", "topic": "t"} for n in range(8)])
    args = {"load_best_model_at_end": True, "learning_rate": 2e-2}
    own = {"judge": f"{tmp_path}/rewards.py:second_is_best", "eval_datasets": [], "eval_fraction": 0}
    settings = hparams(files, args, generation={"datasets": prompts, "steps": 1, "max_new_tokens": 12}, **own)
    run = run_experiment(tmp_path / "run", settings, "sft", searcher=ON_WIN_RATE)
    (trial,) = run.read_summary()["trials"]
    assert judged(run).keys() == {1, 2, 3, 4} and trial["model_step"] == 2
    stored = read_artifacts(run.trial(1).artifacts()).comparison
    assert stored.metrics["eval_win_rate"] == trial["metrics"]["eval_win_rate"] > 0.5


@pytest.mark.parametrize(
    ("judge", "message"), [("/nowhere.py:f", "no file /nowhere.py"), ("./nowhere", "Cannot load the judge")]
)
def test_a_judge_that_cannot_be_loaded_is_refused_before_training(files, tmp_path, judge, message):
    with pytest.raises(InputError, match=message):
        run_experiment(tmp_path / "run", hparams(files, judge=judge))
    assert not list(tmp_path.glob("detalign-cache/reference/*")) and not list(tmp_path.glob("run/**/checkpoint-*"))


def test_the_memory_estimate_counts_a_reward_model_that_judges(files, tmp_path):
    large = shutil.copytree(files / "rm", tmp_path / "large")
    config = json.loads((large / "config.json").read_text())
    (large / "config.json").write_text(json.dumps(config | {"vocab_size": 2**27}))  # 2**32 parameters, never built
    peaks = []
    for judge in (LETTERS, str(large)):
        hp = parse_hyperparameters("dpo", hparams(files, judge=judge))
        settings = resolve_settings(hp, 1, MODERN_GPU)
        peaks.append(read_inputs(hp, settings, Placement(torch.device("cpu"))).fit(hp, settings, 80).memory.peak)
    assert peaks[1] - peaks[0] == pytest.approx(2 * 2**32, rel=0.01)


ASHA = ON_WIN_RATE | {"name": "adaptive_asha", "time_metric": "batches", "max_time": 4, "divisor": 2}
ASHA |= {"max_trials": 3, "bracket_rungs": [2]}


@pytest.mark.slow
def test_asha_judges_at_its_rungs_and_the_report_says_if_trials_did_not_differ_there(files, tmp_path):
    run = run_experiment(tmp_path / "run", hparams(files, rates(1e-9, 2e-9, 3e-9) | {"eval_steps": 1}), searcher=ASHA)
    assert judged(run).keys() == {2, 4}
    assert any("did not differ yet" in warning for warning in warnings_of(results_of_folder(run.path)))


def run_on(master, trial):
    with inside(master, trial):
        main("dpo")


@pytest.mark.slow
def test_asha_on_determined_ranks_on_win_rate(files, master):
    args = rates(1e-2, 1e-9, 2e-9) | {"eval_steps": 1}
    experiment = master.create(
        {"entrypoint": "python3 -m detalign.entrypoints.dpo", "searcher": ASHA, "hyperparameters": hparams(files, args)}
    )
    for trial in experiment.trials:  # the master adds one as another ends
        run_on(master, trial)
    assert [list(trial.metrics("validation")) for trial in experiment.trials] == [[2, 4], [2], [2]]
    results = results_of_cluster(1)
    assert [trial.flags for trial in results.ranked] == [[], ["unchanged"], ["unchanged"]]
    assert results.best.artifacts.comparison.metrics["eval_win_rate"] == results.best.value("eval_win_rate")


@pytest.mark.slow
def test_experiment_id_passes_over_a_flagged_trial_and_an_outage_at_the_last_step_is_made_good(files, master):
    searcher = {"name": "grid", "metric": "eval_kl", "smaller_is_better": True}
    with chat_server() as server:
        settings = hparams(files, rates(1e-9, 3e-3), judge=server.judge | {"retries": 0})
        still, moved = master.create({"searcher": searcher, "hyperparameters": settings}).trials
        run_on(master, still)
        down_after(server, len(server.requests) + 3)
        run_on(master, moved)
        assert moved.state != "COMPLETED" and moved.latest_checkpoint["metadata"]["steps_completed"] == 4
        server.reply = by_letters
        run_on(master, moved)
    uuid = find_checkpoint("experiment:1")
    assert uuid == moved.checkpoints[-1]["uuid"] and Path(master.storage, uuid, "artifacts/answers.json").is_file()
