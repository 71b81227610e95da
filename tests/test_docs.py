"""Every Python example in the docs, and in those of 0.1.0, runs as it is written, with a tiny model."""

import contextlib
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

import detalign as api
from detalign.cli.init.template import template_files
from detalign.methods import METHODS, parse_hyperparameters
from tests.support.families import open_published, save_family
from tests.support.manual import PAGES, RELEASED, blocks, commands, released_text_of, text_of
from tests.support.models import INSTRUCT, save_tiny_model, tiny_model
from tests.support.plain import logged, random_pairs, train, write_rows
from tests.support.runs import write_pairs
from tests.support.standin_agent import inside
from tests.support.standin_trials import create
from tests.support.trained import detalign, logits

TESTED = {"architecture.md", "cluster.md", "grpo.md", "judges.md", "losses.md", "models.md", "python.md", "serving.md"}
WITH_NOISE = """
def follows_instruction(completions, shipped=follows_instruction, **columns):
    return [score + len(text) % 2 for score, text in zip(shipped(completions, **columns), completions)]
"""


def each_version_of(page):
    """Today's page, and the released one too if its examples differ."""
    versions = {"today": text_of(page), "0.1.0": released_text_of(page)}
    if blocks(versions["today"]) == blocks(versions["0.1.0"]):
        del versions["0.1.0"]
    return pytest.mark.parametrize("text", versions.values(), ids=versions)


def run_examples(text, **given):
    """All of a page's, in order. Returns the names that they defined."""
    names = {"__name__": "example"} | given
    for block in blocks(text):
        exec(compile(block, "example", "exec"), names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def new_folder():
    """The examples of `detalign init`. A folder with the real model's name holds the tiny one."""
    for name, content in template_files().items():
        if not name.startswith("vendor/"):
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(content)
    shutil.move(save_tiny_model("tiny", tokenizer_name=None), made(INSTRUCT))


def made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def test_no_page_has_examples_that_are_not_run():
    assert {page.name for page in PAGES if "```py" in page.read_text()} == TESTED
    assert sum(len(blocks(released_text_of(page))) for page in TESTED) == len(blocks(RELEASED.read_text()))


def test_architecture():
    try:
        example = run_examples(text_of("architecture.md"))
        objective = parse_hyperparameters("ranker", {"model_name": "m", "datasets": "d.jsonl", "margin": 2}).objective
    finally:
        METHODS.pop("ranker", None)
    stats = objective([], SimpleNamespace(rewards=torch.tensor([3.0, 0.0, 1.0, 0.5])), None)
    assert stats["loss"].tolist() == [0, 1.5] and example.worst_margin.compute(stats) == 0.5
    chosen, rejected = (SimpleNamespace(logratio=torch.tensor(ratios)) for ratios in ([1.0, 5.0], [0.0, 0.0]))
    assert example.squared_hinge(chosen, rejected, SimpleNamespace(dpo_beta=0.5)).tolist() == [0.25, 0]


@each_version_of("serving.md")
def test_serving(text):
    given = SimpleNamespace(model=save_tiny_model("tiny", tokenizer_name=None), data=write_pairs("pairs.jsonl", 4))
    train(Path("runs/rm"), "rm", given, lora={}, eval_fraction=0)
    example = run_examples(text)
    ours = api.score("runs/rm", [{"messages": turns} for turns in example.conversations])
    assert example.scores.tolist() == pytest.approx([row["score"] for row in ours], abs=1e-5)


@each_version_of("cluster.md")
def test_cluster(text, master, tmp_path, monkeypatch):
    import transformers

    own = transformers.TrainingArguments
    monkeypatch.setattr(transformers, "TrainingArguments", lambda _, **others: own(tmp_path, use_cpu=True, **others))
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    [trial] = create(master, hyperparameters={"learning_rate": 0.01}).trials
    with inside(master, trial), contextlib.ExitStack() as closing:
        example = run_examples(text, model=tiny_model(), train=rows, held_out=rows)
        closing.callback(example.callback.close)
    assert (trial.state, trial.latest_checkpoint["metadata"]["steps_completed"]) == ("COMPLETED", 3)


@each_version_of("judges.md")
def test_judges(text):
    model, rows = save_tiny_model("tiny", tokenizer_name=None), ["one?", "two?"]
    first = api.generate(model, data=rows, max_new_tokens=3)[0]["responses"][0].strip()
    asked = [{"prompt": prompt, "answer": first} for prompt in rows]
    judged = api.generate(model, data=asked, max_new_tokens=3, judge=run_examples(text).is_right)
    assert [row["scores"] for row in judged] == [[1], [0]]


@each_version_of("losses.md")
def test_losses(text):
    Path("my_losses.py").write_text("\n".join(blocks(text)))
    given = SimpleNamespace(
        model=save_tiny_model("tiny", tokenizer_name=None), data=write_rows("rows.jsonl", random_pairs(8, held_out=2))
    )
    *_, settings = map(yaml.safe_load, blocks(text, "yaml"))
    trial = train(Path("run"), "dpo", given, {"metric_for_best_model": "eval_margin"}, **settings)
    assert logged(trial, "training")[0]["margin"] == pytest.approx(0, abs=1e-5)
    assert abs(logged(trial, "validation")[-1]["eval_margin"]) > 1e-4


@pytest.mark.slow
@each_version_of("models.md")
def test_models(text):
    name = str(save_family(Path("published"), "Qwen3-VL"))
    given = SimpleNamespace(model=name, data=write_rows("rows.jsonl", random_pairs(4, held_out=0)))
    train(Path("runs/dpo"), "dpo", given, lora={}, eval_fraction=0)
    example = run_examples(text, name=name)
    assert not torch.allclose(logits(example.model), logits(open_published(name)), atol=1e-5)


@pytest.mark.slow
@each_version_of("python.md")
def test_python_as_a_script_with_no_guard(text, new_folder):
    Path("script.py").write_text("\n".join(['print("started")', *blocks(text)]))
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("started") == 1 and "Did you mean `dpo_beta`?" in done.stdout
    assert [trial.state for trial in api.open_run("runs/rm").trials] == ["completed"] * 2
    for row in map(json.loads, Path("answers.jsonl").read_text().splitlines()):
        assert row["scores"] == [-len(answer) for answer in row["responses"]] and len(row["scores"]) == 4


@pytest.mark.slow
def test_the_commands_of_on_policy(new_folder):
    """A random model follows no instruction, so here the judge adds noise, and many tokens end an answer."""
    save_tiny_model(INSTRUCT, tokenizer_name=None, eos_token_id=list(range(2, 30)))
    for name in ("data/instructions_train.jsonl", "data/instructions_test.jsonl"):
        Path(name).write_text("".join(Path(name).read_text().splitlines(True)[:40]))
    Path("rewards.py").write_text(Path("rewards.py").read_text() + WITH_NOISE)
    sampled, *judged = (detalign(*words[1:]).out for words in commands(text_of("on-policy.md")))
    assert sampled.startswith("320 answers to 40 prompts.") and len(judged) == 3
    assert all("Ship it?" in printed for printed in judged)
