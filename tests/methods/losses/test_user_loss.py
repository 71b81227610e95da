import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from detalign.common.errors import DetalignError, InputError
from detalign.methods import parse_hyperparameters
from tests.support.models import save_tiny_model
from tests.support.plain import (
    BETA,
    RATE,
    assert_same_update,
    logged,
    open_plainly,
    random_pairs,
    rewind,
    token_logps,
    train,
    write_rows,
)
from tests.support.runs import write_experiment
from tests.support.trained import ZERO3, detalign

LOSSES = """
import torch

def decayed(chosen, rejected, settings, gamma):
    def reward(side):
        decay = gamma ** torch.arange(side.mask.shape[1])
        return settings.dpo_beta * ((side.token_logps - side.token_ref_logps) * decay).sum(1)

    margin = reward(chosen) - reward(rejected)
    return -torch.nn.functional.logsigmoid(margin), {"margin": margin, "tokens": chosen.mask.sum(1), "gamma": gamma}

def averaged(chosen, rejected, settings): return (rejected.logp - chosen.logp).mean()
def by_token(chosen, rejected, settings): return rejected.token_logps - chosen.token_logps
def forgets(chosen, rejected, settings): pass
def detached(chosen, rejected, settings): return chosen.logp.detach()
def two_arguments(chosen, rejected): return chosen.logp
def raises(chosen, rejected, settings): return chosen.logits
def shadows(chosen, rejected, settings): return chosen.logp, {"accuracy": 1.0}
def wide_metric(chosen, rejected, settings): return chosen.logp, {"wide": chosen.token_logps}
def plain(chosen, rejected, settings): return chosen.logp
"""
GAMMA = 0.8


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("losses.py").write_text(LOSSES)


def plain_margin(policy, reference, row):
    def reward(answer):
        ratios = (
            token_logps(policy, row["prompt_ids"], answer) - token_logps(reference, row["prompt_ids"], answer).detach()
        )
        return BETA * sum(GAMMA**position * ratio for position, ratio in enumerate(ratios))

    return reward(row["chosen_ids"]) - reward(row["rejected_ids"])


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_it_trains_as_plain_pytorch_does_and_its_metrics_are_logged(tmp_path, capfd, slots):
    rows = random_pairs(8, held_out=5)
    given = SimpleNamespace(
        model=save_tiny_model(tmp_path / "model", tokenizer_name=None), data=write_rows("rows.jsonl", rows)
    )
    arguments = {"gradient_accumulation_steps": 2 // slots, "save_strategy": "steps", "save_steps": 1}
    arguments |= {"metric_for_best_model": "eval_margin", "save_total_limit": 2}
    arguments |= ZERO3 if slots > 1 else {}
    loss = {"dpo_loss": "losses.py:decayed", "loss_kwargs": {"gamma": GAMMA}, "loss_metrics": {"margin": "higher"}}
    trial = train(tmp_path / "run", "dpo", given, arguments, slots, **loss)

    policy, reference = open_plainly(given.model), open_plainly(given.model)
    for step, log in zip((rows[:4], rows[4:8]), logged(trial, "training"), strict=True):
        margins = torch.stack([plain_margin(policy, reference, row) for row in step])
        assert log["margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
        assert (log["tokens"], log["gamma"]) == pytest.approx((sum(len(row["chosen_ids"]) for row in step) / 4, GAMMA))
        torch.nn.functional.softplus(-margins).mean().backward()
        torch.optim.SGD(policy.parameters(), RATE).step()
        policy.zero_grad()
    held_out = sum(plain_margin(policy, reference, row).item() for row in rows[8:]) / 5
    assert logged(trial, "validation")[-1]["eval_margin"] == pytest.approx(held_out, abs=1e-5)
    assert_same_update(open_plainly(trial.model), policy, reference)

    rewind(trial, 1)
    Path("losses.py").write_text(LOSSES + "# edited")
    train(tmp_path / "run", "dpo", given, arguments, slots, **loss)
    assert "the file losses.py changed" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "others", "message"),
    [
        ("averaged", {}, r"averaged returned a Tensor of shape \[\]. Expected a tensor of shape \[3\]"),
        ("by_token", {}, r"shape \[3, 5\]. Expected a tensor of shape \[3\]"),
        ("forgets", {}, "returned None. Expected"),
        ("detached", {}, "has no gradient"),
        ("two_arguments", {}, r"takes \(chosen, rejected\), and is called with \(chosen, rejected, settings\)"),
        ("decayed", {"loss_kwargs": {"gama": 1}}, r"settings, gama=\.\.\.\).*`loss_kwargs`"),
        ("raises", {}, r"raised AttributeError.*losses.py line \d+"),
        ("shadows", {}, "`accuracy`, which is built in"),
        ("wide_metric", {}, r"shape \[3, 5\] as its metric `wide`"),
        ("plain", {"loss_metrics": {"margin": "higher"}}, "`loss_metrics` names `margin`"),
        ("decay", {}, "has no `decay`. Did you mean `decayed`"),
    ],
)
def test_a_wrong_function_is_named_with_what_was_expected(name, others, message):
    values = {"model_name": "m", "datasets": "d.jsonl", "dpo_loss": ["sigmoid", f"losses.py:{name}"]}
    objective = parse_hyperparameters("dpo", values | others).objective
    outputs = SimpleNamespace(logps=-torch.ones(6, 5, requires_grad=True), weights=torch.ones(6, 5))
    with pytest.raises(DetalignError, match=message):
        objective.load()
        objective([], outputs, {"reference": torch.zeros(6, 5)})


def test_its_settings_are_refused_with_a_built_in_loss():
    with pytest.raises(InputError, match="`loss_kwargs` is for a loss of your own"):
        parse_hyperparameters("dpo", {"model_name": "m", "datasets": "d.jsonl", "loss_kwargs": {"gamma": 1}})


def experiment(loss, metric="eval_loss", **others):
    values = {"model_name": "m", "datasets": "d.jsonl", "dpo_loss": loss} | others
    return write_experiment("dpo.yaml", values, searcher={"name": "single", "metric": metric})


def test_check_finds_a_missing_function_and_a_file_that_would_not_be_uploaded():
    Path("broken.py").write_text("def loss(:")
    for loss, message in [
        ("absent.py:decayed", "`dpo_loss`: there is no file absent.py"),
        ("losses.py:decay", "Did you mean `decayed`?"),
        ("losses.py", "Write your own as `losses.py:name`"),
        ("broken.py:loss", "line 1"),
    ]:
        assert message in detalign("check", experiment(loss), status=2).err
    assert "`loss_metrics`" in detalign("check", experiment("losses.py:decayed", "eval_margin"), status=2).err
    assert "cluster with this folder" not in detalign("check", experiment("losses.py:decayed")).err
    Path(".detignore").write_text("/loss*\n")
    assert "losses.py does not go up to the cluster" in detalign("check", experiment("./losses.py:decayed")).err


def test_check_imports_neither_the_file_nor_torch():
    file = experiment("losses.py:decayed", "eval_margin", loss_metrics={"margin": "lower"}, on_policy={}, judge="rm")
    program = "import sys; sys.modules['torch'] = None; from detalign.cli.main import main; main()"
    assert "is valid" in subprocess.check_output([sys.executable, "-c", program, "check", file], text=True)
