"""Training on answers with tool calls. TRL's trainer gets the turns that ours sampled, and runs the tools itself."""

import runpy
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoTokenizer

from detalign.common.errors import InputError
from detalign.data.tokenize.tokenizer import CHATML
from detalign.runtime.storage.run_folder import TrialFolder
from tests.support.data import trl_template, user
from tests.support.oracle import trl_on_rollouts
from tests.support.plain import (
    BETA,
    RATE,
    assert_same_update,
    logged,
    open_plainly,
    rewind,
    settings,
    token_logps,
    train,
    train_here,
    trained_weights,
    write_rows,
)
from tests.support.runs import run_experiment
from tests.support.tools import noted, save_calling_model, write_code
from tests.support.trained import ZERO3

ANSWERS, TURNS, TOKENS = 4, 3, 1200


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_calling_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def given(model, tmp_path):
    file, rows = write_code(tmp_path), [{"prompt": [user(f"Go {n}.")], "target": n % 3} for n in range(4)]
    on_policy = {"answers": ANSWERS, "max_new_tokens": TOKENS, "max_turns": TURNS, "judge": f"{file}:judge"}
    on_policy |= {"tools": [f"{file}:double"], "environment": f"{file}:Counter"}
    data = write_rows(tmp_path / "prompts.jsonl", rows)
    return SimpleNamespace(model=model, data=data, rows=rows, file=file, on_policy=on_policy, folder=tmp_path)


def sampled_turns(ids, tokenizer):
    """Each turn's place in a reward function's `completion_ids`."""
    opening, places, start = tokenizer.encode("<|im_start|>assistant\n"), [], 0
    while start is not None:
        places.append(slice(start, end := ids.index(tokenizer.eos_token_id, start) + 1))
        start = next((at + len(opening) for at in range(end, len(ids)) if ids[at : at + len(opening)] == opening), None)
    return places


def assert_as_in_trl(trial, given, **config):
    tokenizer, code = AutoTokenizer.from_pretrained(given.model), runpy.run_path(str(given.file))
    seen, calls, turns = noted(given.file, "seen"), noted(given.file, "calls"), []
    for step in seen:
        answers = [[ids[place] for place in sampled_turns(ids, tokenizer)] for ids in step["ids"]]
        turns += filter(None, ([own[turn] for own in answers if turn < len(own)] for turn in range(TURNS)))
    config |= {"num_generations": ANSWERS, "max_completion_length": TOKENS, "max_tool_calling_iterations": TURNS - 1}
    config |= {"per_device_train_batch_size": 2 * ANSWERS}
    own = {"reward_funcs": code["judge"], "tools": [code["double"]], "environment_factory": code["Counter"]}
    trainer = trl_on_rollouts(given.model, given.rows, turns, given.folder / "trl", config, **own)

    assert noted(given.file, "seen") == seen
    assert noted(given.file, "calls") == calls and set(calls) == {"0"}  # each ran once, on one rank
    assert_same_update(open_plainly(trial.model), trainer.model, open_plainly(given.model))
    names = {name: name for name in ("tools/call_frequency", "tools/failure_frequency", "grad_norm")}
    names |= {"score/Counter_get_reward": "rewards/Counter/mean", "answer_tokens": "completions/mean_length"}
    for ours, theirs in zip(logged(trial, "training"), trainer.state.log_history[:-1], strict=True):
        assert [ours[name] for name in names] == pytest.approx([theirs[name] for name in names.values()], rel=2e-3)
        assert ours["tools/turns"] > 1 and ours["tools/failure_frequency"] > 0


def test_an_update_equals_trls(given):
    trial = train_here(given.folder / "run", "grpo", given, on_policy=given.on_policy, eval_fraction=0, kl_beta=0.5)
    assert_as_in_trl(trial, given, beta=0.5)


@pytest.mark.slow
def test_and_on_two_ranks_under_zero3(given):
    arguments, own = ZERO3 | {"per_device_train_batch_size": 1}, {"eval_fraction": 0, "grpo_loss": "grpo"}
    trial = train(given.folder / "run", "grpo", given, arguments, 2, on_policy=given.on_policy, **own)
    assert_as_in_trl(trial, given, loss_type="grpo")


def thoughtless(given):
    """Qwen3's template opens each turn with an empty block of reasoning, and leaves that out of the history."""
    given.model = save_calling_model(given.folder / "qwen3", trl_template("qwen3"))
    write_rows(given.data, [row | {"chat_template_kwargs": {"enable_thinking": False}} for row in given.rows[:2]])


def test_branches_are_trained_each_after_what_the_model_saw(given, monkeypatch):
    from detalign.generation.sampler import Sampler

    thoughtless(given)
    calls, sample = [], Sampler.sample

    def recording(self, prompts, *others):
        calls.append((prompts, found := sample(self, prompts, *others)))
        return found

    monkeypatch.setattr(Sampler, "sample", recording)
    on_policy = given.on_policy | {"environment": None}
    trial = train_here(given.folder / "run", "grpo", given, on_policy=on_policy, eval_fraction=0)
    (seen,) = noted(given.file, "seen")
    rewards = [len(one) + sum(ids) % 3 for one, ids in zip(seen["completions"], seen["ids"], strict=True)]
    rewards = torch.tensor(rewards, dtype=torch.float32).view(-1, ANSWERS)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    lengths = [sum(message["role"] == "assistant" for message in one) for one in seen["completions"]]
    plain, terms = open_plainly(given.model), []
    for turn, (prompts, found) in enumerate(calls):
        going = (at for at, length in enumerate(lengths) if length > turn)
        pairs = [(prompt.tolist(), one.ids) for prompt, own in zip(prompts, found, strict=True) for one in own]
        terms += [advantages[at] * token_logps(plain, *pair) for at, pair in zip(going, pairs, strict=True)]
    assert len(calls) == TURNS
    (-torch.cat(terms).mean()).backward()
    torch.optim.SGD(plain.parameters(), RATE).step()
    assert_same_update(open_plainly(trial.model), plain, open_plainly(given.model))


def test_dpo_compares_the_sampled_tokens_of_the_best_and_the_worst_answer(given):
    from transformers.utils import get_json_schema

    write_rows(given.data, given.rows[:2])
    on_policy = given.on_policy | {"environment": None}
    trial = train_here(given.folder / "run", "dpo", given, on_policy=on_policy, eval_fraction=0)
    (seen,), plain = noted(given.file, "seen"), open_plainly(given.model)
    tokenizer, tools = AutoTokenizer.from_pretrained(given.model), [runpy.run_path(str(given.file))["double"]]

    def log_ratio(at):
        prompt = tokenizer.apply_chat_template(
            seen["prompts"][at], tools=list(map(get_json_schema, tools)), add_generation_prompt=True, return_dict=False
        )
        logps = token_logps(plain, prompt, seen["ids"][at])
        total = sum(logps[place].sum() for place in sampled_turns(seen["ids"][at], tokenizer))
        return total - total.detach()

    def reward(at):
        return len(seen["completions"][at]) + sum(seen["ids"][at]) % 3

    groups = [range(start, start + ANSWERS) for start in (0, ANSWERS)]
    margins = [log_ratio(max(group, key=reward)) - log_ratio(min(group, key=reward)) for group in groups]
    (-logsigmoid(BETA * torch.stack(margins)).mean()).backward()
    torch.optim.SGD(plain.parameters(), RATE).step()
    assert_same_update(open_plainly(trial.model), plain, open_plainly(given.model))


def test_what_is_refused(given):
    def refused(match, method="grpo", on_policy=None, **others):
        with pytest.raises(InputError, match=match):
            own = given.on_policy | (on_policy or {})
            train_here(given.folder / match[:9], method, given, on_policy=own, eval_fraction=0, **others)

    (template := given.folder / "plain.jinja").write_text(CHATML)
    refused("cannot call tools", chat_template=str(template))
    refused("`note` has no schema", on_policy={"tools": [f"{given.file}:note"]})
    given.file.write_text(given.file.read_text() + "\nclass Mute:\n    def reset(self, **row): ...\n")
    refused("Nothing scores the answers", on_policy={"environment": f"{given.file}:Mute", "judge": None})
    assert not noted(given.file, "seen")
    refused("different observations", "dpo", {"environment": f"{given.file}:Restless"})
    thoughtless(given)
    refused("rewrites the earlier turns", "dpo")


@pytest.mark.slow
def test_a_resume_is_exact_with_validation_and_changed_tools_are_refused(given):
    held_out = write_rows(given.folder / "held_out.jsonl", [{"prompt": f"New {n}.", "target": 1} for n in range(3)])
    on_policy = {key: value for key, value in given.on_policy.items() if key != "judge"}
    own = {"on_policy": on_policy | {"environment": f"{given.file}:Lottery"}, "eval_datasets": [held_out]}
    arguments = {
        "optim": "adamw_torch",
        "learning_rate": 1e-3,
        "max_steps": 6,
        "save_strategy": "steps",
        "save_steps": 3,
        "save_total_limit": 9,
    }
    hparams = settings(given.model, given.data, arguments, num_iterations=2, **own)
    searcher = {"name": "single", "metric": "eval_win_rate", "smaller_is_better": False}

    def run():
        return run_experiment(given.folder / "run", hparams, "grpo", searcher=searcher).trial(1)

    unbroken = TrialFolder(shutil.copytree((trial := run()).path, given.folder / "unbroken"))
    assert (last := logged(unbroken, "validation")[-1])["eval_tool_calls"] > 0 > last["eval_score"]
    rewind(trial, 3)
    saved = trial.checkpoint(3).stat().st_mtime_ns
    run()
    assert trial.checkpoint(3).stat().st_mtime_ns == saved
    torch.testing.assert_close(trained_weights(trial), trained_weights(unbroken), rtol=0, atol=0)
    assert logged(trial, "validation") == logged(unbroken, "validation")

    rewind(trial, 3)
    given.file.write_text(given.file.read_text().replace("2 * number", "3 * number"))
    with pytest.raises(InputError, match=r"the code of the tool .*double.* changed"):
        run()
