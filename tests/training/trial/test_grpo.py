"""GRPO against TRL's trainers, which are given the answers that our trial sampled."""

import json
import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from detalign.common.errors import DetalignError, InputError
from detalign.common.files import read_json
from detalign.generation.sampler import Sampler
from detalign.methods import METHODS
from tests.support.manual import blocks, text_of
from tests.support.models import save_tiny_model
from tests.support.oracle import trl_on_rollouts
from tests.support.plain import (
    assert_same_run,
    assert_same_update,
    logged,
    open_plainly,
    token_logps,
    train,
    train_here,
    write_rows,
)
from tests.support.trained import ZERO3

SLOW = pytest.mark.slow
ANSWERS, TOKENS, STOPS = 4, 6, range(2, 30)
KINDS = ["plain", "tied", "some unscored", "one scored", "plain", "tied", "tied", "tied"]
"""Two batches of four prompts. In the second, a second rank has nothing to train on."""

REWARDS = """
import json, os, signal

def main(completion_ids, kind, trainer_state, log_metric, log_extra, **others):
    if os.path.exists(__file__ + ".kill") and trainer_state.global_step >= 4:
        os.remove(__file__ + ".kill")
        os.kill(os.getpid(), signal.SIGKILL)
    with open(__file__ + ".seen", "a") as file:
        file.write(json.dumps(completion_ids) + "\\n")
    log_metric("share_done", trainer_state.global_step / trainer_state.max_steps)
    log_metric("learning_rate", 7)
    log_extra("last token", [ids[-1] for ids in completion_ids])
    scores = [sum(ids) % 7 * (1 + trainer_state.global_step) / 5 for ids in completion_ids]
    unscored = {"some unscored": (0,), "one scored": (0, 1, 2)}
    return [
        0.1 if one == "tied" else None if at % 4 in unscored.get(one, ()) else score
        for at, (one, score) in enumerate(zip(kind, scores))
    ]

def length(completion_ids, kind, **others):
    return [len(ids) if one == "plain" else None for ids, one in zip(completion_ids, kind)]

def indifferent(completions):
    return [1.0] * len(completions)

def own_loss(answers, settings, scale):
    ratio = answers.log_ratio.exp()
    clipped = ratio.clamp(1 - settings.epsilon, 1 + settings.epsilon)
    losses = -(ratio * answers.advantages).minimum(clipped * answers.advantages)
    return scale * losses, {"longest": answers.mask.sum(1)}

def summed(answers, settings):
    return answers.logps.sum(1)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Many tokens end a turn, so that some answers end and some are cut off."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer_name=None, eos_token_id=list(STOPS))


@pytest.fixture
def given(model, tmp_path):
    (file := tmp_path / "rewards.py").write_text(REWARDS)
    rows = [
        {"prompt": [{"role": "user", "content": f"what is {'one plus ' * (n % 3)}{n}?"}], "kind": kind}
        for n, kind in enumerate(KINDS)
    ]
    judge = [f"{file}:main", {"function": f"{file}:length", "weight": 0.25}]
    on_policy = {"answers": ANSWERS, "max_new_tokens": TOKENS, "temperature": 0.8, "judge": judge}
    data = write_rows(tmp_path / "prompts.jsonl", rows)
    settings = {"on_policy": on_policy, "eval_fraction": 0}
    return SimpleNamespace(model=model, data=data, rows=rows, file=file, settings=settings)


def sampled(given):
    return [json.loads(line) for line in Path(f"{given.file}.seen").read_text().splitlines()]


def in_trl(given, folder, config, **options):
    functions = runpy.run_path(str(given.file))
    shared = {"num_generations": ANSWERS, "max_completion_length": TOKENS, "temperature": 0.8}
    shared |= {"per_device_train_batch_size": 4 * ANSWERS, "reward_weights": [1, 0.25]}
    options["reward_funcs"] = [functions["main"], functions["length"]]
    return trl_on_rollouts(given.model, given.rows, sampled(given), folder, shared | config, **options)


# The clipping is tight, so that the second update on a batch meets it.
TWICE = {"num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02}
MASKED = {"mask_truncated_completions": True}
CASES = {
    "defaults": ({}, {}),
    "dapo": (TWICE | MASKED, TWICE | MASKED),
    "dapo with KL": (
        TWICE | {"kl_beta": 0.5, "scale_rewards": "batch"},
        TWICE | {"beta": 0.5, "scale_rewards": "batch"},
    ),
    "grpo": (
        TWICE | MASKED | {"grpo_loss": "grpo", "kl_beta": 0.5},
        TWICE | MASKED | {"loss_type": "grpo", "beta": 0.5},
    ),
    "dr_grpo": (
        TWICE | {"grpo_loss": "dr_grpo", "scale_rewards": False},
        TWICE | {"loss_type": "dr_grpo", "scale_rewards": False},
    ),
    "cispo": (
        TWICE | {"grpo_loss": "cispo", "epsilon_high": 1.02},
        TWICE | {"loss_type": "cispo", "epsilon_high": 1.02},
    ),
    "cispo by default": ({"grpo_loss": "cispo"}, {"loss_type": "cispo"}),
    "gspo": (TWICE | {"grpo_loss": "gspo"}, TWICE | {"loss_type": "grpo", "importance_sampling_level": "sequence"}),
    "rloo": (TWICE | {"grpo_loss": "rloo", "kl_beta": 0.5}, TWICE | {"beta": 0.5}),
    "rloo normalized": (
        MASKED | {"grpo_loss": "rloo", "scale_rewards": "batch"},
        MASKED | {"beta": 0, "normalize_advantages": True},
    ),
}


def assert_as_in_trl(trial, given, folder, name):
    ours, theirs = CASES[name]
    trainer = in_trl(given, folder, theirs, rloo=name.startswith("rloo"))
    assert_same_update(open_plainly(trial.model), trainer.model, open_plainly(given.model))
    logs, expected = logged(trial, "training"), trainer.state.log_history[:-1]
    names = {"loss": "loss", "grad_norm": "grad_norm", "share_done": "share_done", "epoch": "epoch"}
    names |= {"score/main": "rewards/main/mean", "score/length": "rewards/length/mean"}
    names |= {} if name == "rloo" else {"score": "reward", "score_std": "reward_std"}  # there TRL's has the KL in it
    names |= {"kl": "kl"} if ours.get("kl_beta") else {}
    if name == "rloo normalized":  # TRL's logged loss has a constant for each masked answer
        del names["loss"]
    for log, other in zip(logs, expected, strict=True):
        assert {key: log[key] for key in names if key in log} == pytest.approx(
            {key: other[trl] for key, trl in names.items() if trl in other}, rel=2e-3, abs=1e-6
        )
    if ours.get("num_iterations"):
        assert logs[0]["clip_rate"] == 0 < logs[1]["clip_rate"]


@pytest.mark.parametrize("name", CASES)
def test_an_update_equals_trls(given, tmp_path, name):
    arguments = {"gradient_accumulation_steps": 2}
    trial = train_here(tmp_path / "run", "grpo", given, arguments, **given.settings, **CASES[name][0])
    assert {ids[-1] in STOPS for ids in sampled(given)[0]} == {True, False}
    assert_as_in_trl(trial, given, tmp_path / "trl", name)


@SLOW
@pytest.mark.parametrize(
    ("name", "arguments", "others"),
    [
        *((name, ZERO3, {}) for name in ("dapo", "grpo", "dr_grpo", "cispo", "gspo", "rloo")),
        ("dapo with KL", {"fsdp": True}, {}),
        ("rloo", {"fsdp": True}, {"max_tokens_per_batch": 30}),
        ("gspo", {}, {"packing": False}),
        ("dapo with KL", {"parallelism_config": {"pp_size": 2}, "gradient_accumulation_steps": 2}, {}),
        ("dapo with KL", {"parallelism_config": {"sp_size": 2}, "gradient_accumulation_steps": 2}, {}),
    ],
)
def test_and_on_two_ranks(given, tmp_path, name, arguments, others):
    trial = train(tmp_path / "run", "grpo", given, arguments, 2, **given.settings, **CASES[name][0], **others)
    assert_as_in_trl(trial, given, tmp_path / "trl", name)


@SLOW
def test_and_in_bf16_under_zero3(given, tmp_path):
    arguments = ZERO3 | {"bf16": True}
    trial = train(tmp_path / "run", "grpo", given, arguments, 2, **given.settings, num_iterations=2, kl_beta=0.5)
    trainer = in_trl(given, tmp_path / "trl", {"num_iterations": 2, "beta": 0.5})
    ours, theirs = logged(trial, "training"), trainer.state.log_history[:-1]
    assert [log["grad_norm"] for log in ours] == pytest.approx([log["grad_norm"] for log in theirs], rel=0.03)
    assert ours[0]["kl"] == ours[0]["clip_rate"] == 0


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"])
def test_the_correction_for_a_servers_log_probs_equals_trls(given, tmp_path, monkeypatch, mode):
    uniform = -math.log(len(AutoTokenizer.from_pretrained(given.model)))

    def reported(token):
        """Near a random model's own, and some of them too far below."""
        return uniform + (token % 5 - 2) / 4

    monkeypatch.setattr(Sampler, "_logps", lambda self, logits, tokens, sampling: reported(tokens))
    monkeypatch.setattr(METHODS["grpo"], "corrects_sampling", True)
    ours = {"sampling_correction": mode, "sampling_correction_max": 1.3, "num_iterations": 2}
    trial = train_here(tmp_path / "run", "grpo", given, {"gradient_accumulation_steps": 2}, **given.settings, **ours)
    theirs = {"vllm_importance_sampling_mode": mode, "vllm_importance_sampling_clip_max": 1.3, "num_iterations": 2}
    trainer = in_trl(given, tmp_path / "trl", theirs, server_logp=reported)
    assert 0 < trainer.state.log_history[0]["sampling/frac_modified_importance_sampling_ratio"] < 1
    assert_same_update(open_plainly(trial.model), trainer.model, open_plainly(given.model))


def test_the_manuals_own_loss_trains(given, tmp_path):
    (tmp_path / "my_losses.py").write_text(blocks(text_of("grpo.md"))[0])
    own = {"grpo_loss": f"{tmp_path}/my_losses.py:reinforce"}
    trial = train_here(tmp_path / "run", "grpo", given, {"gradient_accumulation_steps": 2}, **given.settings, **own)
    assert_same_update(open_plainly(trial.model), in_trl(given, tmp_path / "trl", {}).model, open_plainly(given.model))
    assert 0 < logged(trial, "training")[0]["better"] < 0.5


def test_a_users_loss_is_averaged_as_dapo_is(given, tmp_path):
    own = {"grpo_loss": f"{given.file}:own_loss", "loss_kwargs": {"scale": 2}, "num_iterations": 2, "epsilon": 0.01}
    arguments = {"gradient_accumulation_steps": 2, "learning_rate": 0.025}
    trial = train_here(tmp_path / "run", "grpo", given, arguments, **given.settings, **own)
    trainer = in_trl(given, tmp_path / "trl", {"num_iterations": 2, "epsilon": 0.01})
    assert_same_update(open_plainly(trial.model), trainer.model, open_plainly(given.model))
    assert logged(trial, "training")[0]["longest"] == pytest.approx(sum(map(len, sampled(given)[0])) / 16)

    with pytest.raises(InputError, match="one loss for each token"):
        train_here(tmp_path / "bad", "grpo", given, **given.settings, grpo_loss=f"{given.file}:summed")


def test_what_is_logged_covers_the_answers_that_were_not_trained_on(given, tmp_path):
    trial = train_here(tmp_path / "run", "grpo", given, {"gradient_accumulation_steps": 2}, **given.settings)
    first, second = logged(trial, "training")
    assert (first["equal_rewards_rate"], second["equal_rewards_rate"]) == (0.5, 0.75)
    assert (first["skipped_prompts"], second["skipped_prompts"]) == (2, 5)
    assert first["judge/learning_rate"] == 7 != first["learning_rate"]

    start, tokenizer = open_plainly(given.model), AutoTokenizer.from_pretrained(given.model)
    start.lm_head.weight = torch.nn.Parameter(start.lm_head.weight / 0.8)
    prompts = [tokenizer.apply_chat_template(r["prompt"], add_generation_prompt=True)["input_ids"] for r in given.rows]
    logps = torch.cat([token_logps(start, prompts[at // ANSWERS], ids) for at, ids in enumerate(sampled(given)[0])])
    assert first["entropy"] == pytest.approx(-logps.mean().item(), rel=1e-4)

    groups = read_json(trial.model / "artifacts" / "rollouts.json")["groups"]
    assert [(group["step"], group["prompt"][-2]) for group in groups] == [(1, "0"), (1, "2"), (2, "4"), (2, "5")]
    for answer, ids in zip(groups[1]["answers"], sampled(given)[0][8:12], strict=True):
        assert answer["notes"] == {"last token": ids[-1]} and answer["finished"] == (ids[-1] in STOPS)
    assert [answer["score"] for answer in groups[1]["answers"]] == [
        one["parts"]["main"] for one in groups[1]["answers"]
    ]


def test_a_kl_term_does_not_hide_that_all_rewards_are_equal(given, tmp_path):
    on_policy = given.settings["on_policy"] | {"judge": f"{given.file}:indifferent"}
    with pytest.raises(InputError, match="None of 8 prompts gave answers with different rewards"):
        train_here(tmp_path / "run", "grpo", given, on_policy=on_policy, eval_fraction=0, kl_beta=0.1)


def test_a_run_whose_answers_are_all_cut_off_and_masked_does_not_blame_the_judge(given, tmp_path, monkeypatch):
    monkeypatch.setattr(METHODS["grpo"], "_is_masked", lambda self, rollout: True)
    with pytest.raises(InputError, match=r"on 3 the answers were cut off.*remove `mask_truncated_completions`"):
        train_here(tmp_path / "run", "grpo", given, **given.settings)


def test_rewards_that_differ_by_the_penalty_alone_are_not_counted_as_equal(given, tmp_path):
    on_policy = given.settings["on_policy"] | {"judge": f"{given.file}:indifferent", "missing_eos_penalty": 1}
    logs = logged(train_here(tmp_path / "run", "grpo", given, on_policy=on_policy, eval_fraction=0), "training")
    assert [log["equal_rewards_rate"] for log in logs] == [log["skipped_rate"] for log in logs]


ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear", "save_strategy": "steps"}


@SLOW
@pytest.mark.parametrize(
    ("slots", "arguments", "others"),
    [(1, {}, {"lora": {"dropout": 0.1}, "grpo_loss": "rloo"}), (2, ZERO3 | {"bf16": True}, {})],
)
def test_a_run_that_is_killed_resumes_between_two_updates_on_one_batch(given, tmp_path, slots, arguments, others):
    arguments = ADAM | arguments | {"gradient_accumulation_steps": 2 // slots, "save_steps": 2, "max_steps": 8}

    def run(name):
        return train(tmp_path / name, "grpo", given, arguments, slots, **given.settings, **others, **reused)

    reused = {"num_iterations": 5, "kl_beta": 0.1}
    unbroken = run("unbroken")
    expected = sampled(given)
    Path(f"{given.file}.kill").touch()
    with pytest.raises(DetalignError, match="signal"):
        run("killed")
    Path(f"{given.file}.seen").unlink()
    resumed = run("killed")
    assert_same_run(resumed, unbroken)
    assert sampled(given) == expected[1:]
    assert len({(one.model / "artifacts" / "rollouts.json").read_text() for one in (resumed, unbroken)}) == 1
