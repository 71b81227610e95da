"""`detalign init --from`, on model-written files for TRL's GRPO, RLOO and distillation."""

import dataclasses
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from detalign.config.user_code import load_function
from detalign.experiment.file import load_experiment
from tests.cli.init.test_conversion import TRL, convert, project  # noqa: F401
from tests.support.trained import detalign

GRPO = TRL | {"reward_funcs": ["think_format_reward"]}
DISTILL = TRL | {"teacher_model_name_or_path": "org/teacher"}
TRAINERS = [("grpo", "GRPOConfig", GRPO), ("rloo", "RLOOConfig", GRPO), ("distill", "DistillationConfig", DISTILL)]


def defaults_of(*configs):
    import trl

    return {field.name: field.default for name in configs for field in dataclasses.fields(getattr(trl, name))}


def to_do(notes):
    return re.split("Not carried over|Different here", notes.partition("Before you run it")[2])[0]


@pytest.mark.parametrize(("method", "config", "given"), TRAINERS)
def test_what_the_file_leaves_unsaid_is_what_trl_would_do(method, config, given):
    theirs = defaults_of(config, "ModelConfig")
    hp, settings, _ = convert(given | {"use_peft": True}, "--method", method)
    assert settings.step_size * hp.sampled_answers == theirs["per_device_train_batch_size"]
    ours = {
        "learning_rate": settings.learning_rate,
        "num_generations": hp.sampled_answers,
        "max_completion_length": hp.answer_limit,
        "temperature": hp.on_policy.temperature,
        "beta": hp.distill_beta if method == "distill" else hp.kl_beta,
        "lora_dropout": hp.lora.dropout,
    }
    assert ours == {key: theirs.get(key, 1) for key in ours} and hp.max_length is None
    if method != "distill":
        assert (hp.grpo_loss, hp.epsilon) == (theirs.get("loss_type", "rloo"), theirs["epsilon"])


@pytest.mark.parametrize(("method", "config", "given"), TRAINERS)
def test_each_of_the_trainers_own_settings_is_carried_or_has_a_reason(method, config, given):
    import transformers

    general = {field.name for field in dataclasses.fields(transformers.TrainingArguments)} | {"model_init_kwargs"}
    own = {key: value for key, value in defaults_of(config).items() if key not in general}
    _, _, notes = convert(own | given, "--method", method)
    assert "changes the result" not in notes
    # What is off by default is now on. The file need not be valid any more.
    Path("all.yaml").write_text(yaml.safe_dump({key: value or 2 for key, value in own.items()} | SOUND_TYPES | given))
    notes = " ".join(detalign("init", "--from", "all.yaml", "--method", method).out.split())
    unexplained = re.findall(r"- ([\w, ]+): (?:detalign has no such setting|It has no effect with)", notes)
    assert not set(", ".join(unexplained).split(", ")) & own.keys()


SOUND_TYPES = dict.fromkeys(("reward_weights", "vllm_server_base_url", "normalize_advantages", "trust_remote_code"))


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("a.yaml", GRPO | {"beta": 0.04}, {"grpo_loss": "dapo", "kl_beta": 0.04}),
        ("my_rloo.yaml", GRPO, {"grpo_loss": "rloo", "kl_beta": 0.05}),
        ("a.yaml", GRPO | {"normalize_advantages": True}, {"grpo_loss": "rloo", "scale_rewards": "batch"}),
        ("a.yaml", GRPO | {"loss_type": "grpo", "importance_sampling_level": "sequence"}, {"grpo_loss": "gspo"}),
        ("a.yaml", GRPO | {"loss_type": "dr_grpo", "scale_rewards": False}, {"scale_rewards": "none"}),
        ("a.yaml", GRPO | {"loss_type": "cispo", "shuffle_dataset": False}, {"grpo_loss": "cispo", "shuffle": False}),
        ("a.yaml", DISTILL | {"beta": 0.3}, {"teacher": "org/teacher", "distill_beta": 0.3, "sampled_answers": 1}),
        ("a.yaml", DISTILL | {"lmbda": 0}, {"distill_beta": 0.5, "on_policy": None, "train_on": "last_assistant"}),
        ("gkd.yaml", DISTILL, {"answer_limit": 128, "distill_temperature": 1, "learning_rate": 2e-5}),
        ("config_distill.yaml", TRL, {"method": "sft"}),
    ],
)
def test_the_trainer_is_inferred_and_its_settings_get_our_names(name, keys, expected):
    hp, _, _ = convert(keys, name=name)
    assert {key: getattr(hp, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("size", "steps", "answers", "ours"),
    [(16, 4, 16, (1, 4)), (4, 32, 16, (1, 8)), (24, 2, 8, (3, 2)), (20, 2, 8, (1, 5))],
)
def test_a_step_keeps_its_number_of_answers(size, steps, answers, ours):
    keys = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps, "num_generations": answers}
    _, settings, notes = convert(GRPO | keys | {"steps_per_generation": steps})
    assert (settings.per_device_train_batch_size, settings.gradient_accumulation_steps) == ours
    assert settings.step_size * answers == size * steps and "answers" not in to_do(notes)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"top_k": 50}, "`top_k`"),
        ({"sync_ref_model": True, "beta": 0.1}, "`sync_ref_model`"),
        ({"steps_per_generation": 4}, "`steps_per_generation`"),
        ({"loss_type": "sapo"}, "`loss_type: sapo`"),
        ({"importance_sampling_level": "sequence"}, "`importance_sampling_level`"),
        ({"num_generations": 14, "per_device_train_batch_size": 16}, "no whole number of groups"),
        ({"max_completion_length": None}, "`on_policy.max_new_tokens`"),
        ({"system_prompt": "Think."}, "`system_prompt`"),
        (DISTILL | {"lmbda": 0.5}, "`lmbda: 0.5`"),
    ],
)
def test_what_changes_the_result_and_is_lacking_comes_first(keys, words):
    assert words in to_do(convert(GRPO | keys)[2])


def test_rewards_keep_their_order_and_weights():
    Path("mine").mkdir()
    Path("mine/scores.py").write_text("def short(completions, **_): ...")
    keys = {"reward_funcs": ["mine.scores.short", "get_soft_overlong_punishment"], "reward_weights": [0.5, 1, 2]}
    hp, _, _ = convert(TRL | keys | {"reward_model_name_or_path": "org/rm", "eval_strategy": "steps"})
    assert hp.judge.name == "0.5 * org/rm + mine.scores:short + 2 * theirs_rewards.py:soft_overlong_punishment"
    assert load_function(hp.judge.parts[2].function)(completion_ids=[[1] * 1152, [1]]) == [-0.5, 0]
    assert load_experiment("last.yaml").searcher.metric == "eval_win_rate"

    detalign("init", "new", "--from", "theirs.yaml")
    assert (
        load_experiment("new/theirs.yaml").first_trial().judge.parts[1].function == f"{Path.cwd()}/mine/scores.py:short"
    )


def test_open_r1s_rewards_get_their_options_and_messages(monkeypatch):
    keys = {"reward_funcs": ["format", "cosine"], "cosine_max_len": 99, "dataset_prompt_column": "problem"}
    hp, _, notes = convert(TRL | keys | {"max_completion_length": 7}, name="r1.yaml")
    assert (hp.datasets[0].columns, hp.answer_limit) == ({"prompt": "problem"}, 7) and "open-r1" in to_do(notes)

    def get_reward_funcs(given):
        return [lambda completions, **_: (given.reward_funcs, given.cosine_max_len, completions[0][0]["content"])]

    package = SimpleNamespace(GRPOScriptArguments=SimpleNamespace, get_reward_funcs=get_reward_funcs)
    for name in ("open_r1", "open_r1.configs", "open_r1.rewards"):
        monkeypatch.setitem(sys.modules, name, package)
    assert load_function(hp.judge.parts[1].function)(completions=["42"], solution=[1]) == (["cosine"], 99, "42")


@pytest.mark.parametrize(
    ("keys", "url", "correction"),
    [
        ({"vllm_mode": "server"}, "http://localhost:8000", "sequence_mask"),
        ({"vllm_mode": "server", "vllm_server_port": 9, "normalize_advantages": False}, "http://localhost:9", "none"),
        ({"vllm_mode": "server", "vllm_server_base_url": "http://me:hidden@localhost"}, None, "sequence_mask"),
        ({"vllm_gpu_memory_utilization": 0.5}, None, "token_truncate"),
    ],
)
def test_a_server_keeps_trls_correction(keys, url, correction):
    hp, _, _ = convert(GRPO | keys | {"use_vllm": True})
    assert (hp.on_policy.server and hp.on_policy.server.url, hp.sampling_correction) == (url, correction)
    assert "hidden" not in Path("last.yaml").read_text()
