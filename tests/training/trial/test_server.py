"""On-policy trials that sample on a stand-in for vLLM."""

import errno
import functools
import itertools
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from detalign.api.local.launch import Allocation, Job
from detalign.common.errors import DetalignError, InputError, UnavailableError
from detalign.common.files import read_json
from detalign.runtime.local import LocalRuntime
from detalign.runtime.protocol import Goal, TrialInfo
from detalign.runtime.storage.run_folder import TrialFolder
from detalign.training.checkpoints.saving import WeightFiles
from detalign.training.trial import run_trial
from tests.support.data import user
from tests.support.models import save_tiny_model
from tests.support.plain import (
    assert_same_run,
    assert_same_update,
    logged,
    open_plainly,
    rewind,
    settings,
    train,
    train_here,
    trained_weights,
    write_rows,
)
from tests.support.standin_vllm import standin_vllm
from tests.support.tools import save_calling_model, write_code
from tests.support.trained import ZERO2, ZERO3

SLOW = pytest.mark.slow
LORA = {"lora": {"r": 4}}
KINDS = pytest.mark.parametrize("kind", [LORA, {}], ids=["lora", "full"])
QUICK_IN_FULL = pytest.mark.parametrize("kind", [pytest.param(LORA, marks=SLOW), {}], ids=["lora", "full"])
STEPS, PROMPTS = 3, 2
REWARDS = """
import json

def total(completion_ids, **others):
    with open(__file__ + ".seen", "a") as file:
        file.write(json.dumps(completion_ids) + "\\n")
    return [sum(ids) % 11 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its embeddings are tied, and its generation config would make all answers to a prompt the same."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer_name=None, eos_token_id=list(range(2, 30)))
    config = Path(folder, "generation_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_sample": True, "top_k": 1}))
    return folder


@pytest.fixture
def given(model, tmp_path):
    (file := tmp_path / "rewards.py").write_text(REWARDS)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"what is one plus {n}?"} for n in range(8)])
    return SimpleNamespace(model=model, data=data, file=file, output=tmp_path / "trial")


@pytest.fixture
def server(model):
    with standin_vllm(model) as running:
        yield running


def on_policy(given, server, sampling=None, **options):
    own = {"answers": 4, "max_new_tokens": 5, "judge": f"{given.file}:total"} | (sampling or {})
    return {"on_policy": own | {"server": {"url": server.url, "retry_seconds": 0} | options}, "eval_fraction": 0}


def run(given, server, kind, args=None, method="grpo", output=None, sampling=None, **options):
    args = {"max_steps": STEPS, "logging_steps": 1} | (args or {})
    return train_here(
        output or given.output, method, given, args, **on_policy(given, server, sampling, **options) | kind
    )


def seen(given):
    """The answers that each step has judged since the last call."""
    file = Path(f"{given.file}.seen")
    lines = file.read_text().splitlines()
    file.unlink()
    return list(map(json.loads, lines))


def after_steps(server, steps, act):
    """Calls `act` for each request from when so many steps have been sampled."""
    server.before = lambda route, body: act(route) if len(server.sampled()) > steps * PROMPTS else None


def assert_same_weights(found, expected):
    assert trained_weights(expected)
    torch.testing.assert_close(trained_weights(found), trained_weights(expected), rtol=0, atol=0)


def left_files():
    return [path.name for path in Path(os.environ["DETALIGN_CACHE"], "server").rglob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize(("method", "kind"), [("grpo", LORA), ("grpo", {}), ("dpo", {})])
def test_each_step_is_sampled_from_the_weights_of_the_step_before(given, server, method, kind):
    trial = run(given, server, kind, method=method)
    rows = logged(trial, "training")
    assert len(rows) == STEPS
    assert all(row["server_gap"] < 1e-5 and row["grad_norm"] > 0 for row in rows)
    assert (server.loads, len(server.sampled())) == (STEPS, STEPS * PROMPTS)
    assert ("/collective_rpc" in dict(server.requests)) != bool(kind)
    assert (server.adapters, left_files()) == ({}, [])


@pytest.mark.parametrize(("sampling", "processed"), [({"temperature": 0.6}, True), ({"top_p": 0.5}, False)])
def test_with_equal_weights_the_correction_changes_nothing(given, model, tmp_path, sampling, processed):
    """It would, if the server's log-probs were at another temperature than ours, or cut at `top_p`."""
    with standin_vllm(model, processed=processed) as server:
        args = {"max_steps": 1}
        corrected = run(given, server, {}, args, sampling=sampling)
        plain = run(given, server, {"sampling_correction": "none"}, args, output=tmp_path / "plain", sampling=sampling)
    assert_same_update(open_plainly(corrected.model), open_plainly(plain.model), open_plainly(model))


@pytest.mark.parametrize(
    ("started", "kind", "sampling", "message"),
    [
        ({}, LORA, {"temperature": 0.6}, "ignore the temperature.*--logprobs-mode processed_logprobs"),
        ({"processed": True}, LORA, {"top_p": 0.5}, "--logprobs-mode raw_logprobs"),
        ({"processed": True}, LORA, {"top_p": 0.5, "temperature": 0.6}, "`on_policy.top_p` or"),
        ({"dev_mode": False}, {}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({"dtype": torch.bfloat16}, LORA, {}, "lower precision.*--dtype float32"),
        ({"limit": 8}, LORA, {}, "takes 8 tokens.*--max-model-len"),
        ({}, {"lora": {"use_dora": True}}, {}, "cannot serve DoRA"),
    ],
)
def test_a_server_that_cannot_do_the_work_is_refused_before_training(given, model, started, kind, sampling, message):
    with standin_vllm(model, **started) as server, pytest.raises(InputError, match=message):
        run(given, server, kind, sampling=sampling)
    assert (server.sampled(), server.adapters, left_files()) == ([], {}, [])


def test_tokens_that_tie_for_the_top_do_not_hide_the_mode_of_the_log_probs(given, model, tmp_path):
    twins = open_plainly(model)
    head = twins.get_output_embeddings().weight.data
    head[1::2] = head[:-1:2]
    given.model = str(shutil.copytree(model, tmp_path / "twins"))
    twins.save_pretrained(given.model)
    with standin_vllm(given.model, processed=True) as server:
        with pytest.raises(InputError, match="--logprobs-mode raw_logprobs"):
            run(given, server, {}, sampling={"top_p": 0.5}, output=tmp_path / "refused")
        assert logged(run(given, server, {}, {"max_steps": 1}, sampling={"temperature": 0.6}), "training")


def test_max_gap_allows_a_server_of_lower_precision(given, model):
    with standin_vllm(model, dtype=torch.bfloat16, dev_mode=False) as server:
        trial = run(given, server, LORA, {"max_steps": 1}, max_gap=0.1)
    assert 1e-3 < logged(trial, "training")[0]["server_gap"] < 0.1


@KINDS
def test_a_server_with_another_model_is_refused_and_keeps_it(given, tmp_path, kind):
    other = save_tiny_model(tmp_path / "other", tokenizer_name=None, seed=1)
    with standin_vllm(other) as server, pytest.raises(InputError, match=f"(?s)another model than .* with {other}"):
        run(given, server, kind)
    assert (server.sampled(), server.label) == ([], "default")


def test_a_resumed_trial_does_not_overwrite_another_model(given, server, tmp_path):
    run(given, server, {}, {"max_steps": 1})
    server.restart(save_tiny_model(tmp_path / "other", tokenizer_name=None, seed=1))
    with pytest.raises(InputError, match="another model than"):
        run(given, server, {}, {"max_steps": 2})
    assert server.label == "default"
    server.restart()
    assert len(logged(run(given, server, {}, {"max_steps": 2}), "training")) == 2


def test_a_server_that_comes_back_with_another_model_keeps_it(given, server, tmp_path):
    other = save_tiny_model(tmp_path / "other", tokenizer_name=None, seed=1)

    def restart(route):
        server.root, server.before = str(other), lambda route, body: None
        server.restart()

    after_steps(server, 1, restart)
    with pytest.raises(DetalignError, match=f"restarted with {other}.*at step 2"):
        run(given, server, {}, retry_seconds=30)
    assert server.label == "default"


@pytest.mark.parametrize("steps", [0, 2])
def test_a_preemption_ends_the_wait_for_a_server_and_saves(given, server, monkeypatch, steps):
    away = []
    monkeypatch.setattr(LocalRuntime, "is_preempted", lambda self: bool(away))
    after_steps(server, steps or -1, lambda route: away.append(route) or 503)
    trial = run(given, server, {}, retry_seconds=30)
    assert (trial.checkpoint_steps(), trial.model.exists()) == ([2] if steps else [], False)


def test_after_full_weights_a_server_takes_only_more_of_that_model(given, server, tmp_path):
    first = run(given, server, {}, {"max_steps": 2})
    with pytest.raises(InputError, match="no longer has the model that it was started with"):
        run(given, server, LORA, output=tmp_path / "lora")
    assert_same_run(run(given, server, {}, {"max_steps": 2}, output=tmp_path / "again"), first)
    given.model = str(first.model)
    with pytest.raises(InputError, match="began with another model"):
        run(given, server, {}, output=tmp_path / "other")


def test_a_folder_that_the_server_cannot_read_is_named(given, server, tmp_path):
    server.before = lambda route, body: 404 if route == "/v1/load_lora_adapter" else None
    with pytest.raises(InputError, match=f"could not load {tmp_path}/shared/.*same path"):
        run(given, server, LORA, weights_dir=str(tmp_path / "shared"))


@pytest.mark.parametrize(("method", "kind"), [("grpo", LORA), ("dpo", {})])
def test_stale_weights_stop_the_trial_before_it_samples_from_them(given, server, method, kind):
    after_steps(server, 1, lambda route: setattr(server, "takes_weights", False))
    with pytest.raises(DetalignError, match=r"has stale weights.*differ from ours.*at step 3"):
        run(given, server, kind, {"learning_rate": 0.5}, method)
    assert len(server.sampled()) == 2 * PROMPTS
    assert TrialFolder(given.output).checkpoint_steps() == [2]


def small_rate(bf16, rate):
    return {"optim": "adamw_torch", "learning_rate": rate, "max_steps": 8, "bf16": bf16}


@QUICK_IN_FULL
@pytest.mark.parametrize("bf16", [False, pytest.param(True, marks=SLOW)])
def test_stale_weights_are_found_while_their_gap_is_still_within_rounding(given, model, kind, bf16):
    with standin_vllm(model, dtype=torch.bfloat16 if bf16 else torch.float32) as server:
        server.takes_weights = False
        with pytest.raises(DetalignError, match=r"has stale weights.*same to the last bit"):
            run(given, server, kind, small_rate(bf16, 1e-5 if bf16 else 3e-6))


def test_a_server_that_rounds_a_small_adapter_away_is_not_taken_for_stale(given, server):
    def take_only_a_large_one(route, body):
        if route == "/v1/load_lora_adapter":
            server.takes_weights = read_json(Path(body["lora_path"], "adapter_config.json"))["lora_alpha"] > 32
            large.append(server.takes_weights)

    server.before, large = take_only_a_large_one, []
    assert len(logged(run(given, server, LORA, small_rate(False, 3e-6) | {"max_steps": 5}), "training")) == 5
    assert any(large)


@SLOW
@KINDS
@pytest.mark.parametrize("rate", [1e-8, 1e-6, 1e-3])
def test_rounding_in_bf16_is_no_alarm(given, model, kind, rate):
    with standin_vllm(model, dtype=torch.bfloat16) as server:
        trial = run(given, server, kind, small_rate(True, rate))
    assert min(row["server_gap"] for row in logged(trial, "training")) > 1e-4  # in fp32 it is 1e-7


@QUICK_IN_FULL
@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=SLOW)])
def test_a_server_that_restarts_while_it_samples_gets_the_weights_again(given, server, tmp_path, kind, overlap):
    unbroken = run(given, server, kind, output=tmp_path / "unbroken", overlap=overlap)
    server.restart()
    server.requests.clear()

    def restart(route):
        server.restart()
        server.before = lambda route, body: None

    after_steps(server, 2, restart)
    trial = run(given, server, kind, retry_seconds=30, overlap=overlap)
    assert len(server.sampled()) == (STEPS + 1) * PROMPTS
    if not overlap:  # with it, the step is sampled again from newer weights
        assert_same_run(trial, unbroken)


@SLOW
@KINDS
def test_a_server_that_goes_away_is_retried_and_the_step_before_is_saved(given, server, tmp_path, kind):
    def attempt(output):
        return train(output, "grpo", given, {"max_steps": STEPS}, **on_policy(given, server, retry_seconds=0.6) | kind)

    def hang_up(route):
        raise ConnectionError

    after_steps(server, 2, hang_up)
    with pytest.raises(DetalignError, match=r"did not come back within 0.6 seconds.*at step 3"):
        attempt(tmp_path / "run")
    assert TrialFolder(tmp_path / "run/trials/1").checkpoint_steps() == [2]
    assert [route for route, _ in server.requests[-3:]].count("/v1/completions") < 2, "it was not tried again"
    server.before = lambda route, body: None
    server.restart()
    resumed = attempt(tmp_path / "run")
    assert_same_weights(resumed, attempt(tmp_path / "unbroken"))


def test_when_the_servers_folder_is_full_the_step_before_is_saved(given, server, monkeypatch):
    write = WeightFiles.write

    def write_until_full(self, folder, *others):
        if folder.parents[1].name == "server" and len(server.sampled()) == 2 * PROMPTS:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, folder, *others)

    monkeypatch.setattr(WeightFiles, "write", write_until_full)
    with pytest.raises(DetalignError, match=r"No space left.*weights_dir.*at step 3"):
        run(given, server, {})
    assert TrialFolder(given.output).checkpoint_steps() == [2]


def test_a_server_that_never_starts_is_an_outage_and_no_mistake(given, server):
    server.before = lambda route, body: 503
    with pytest.raises(UnavailableError, match="HTTP 503"):
        run(given, server, LORA)


def test_another_model_after_a_restart_is_not_sampled_from(given, server, tmp_path):
    other = save_tiny_model(tmp_path / "other", tokenizer_name=None, seed=1)

    def restart(route):
        server.restart(other)
        server.before = lambda route, body: None

    after_steps(server, 1, restart)
    with pytest.raises(DetalignError, match=r"differ from ours.*at step 2"):
        run(given, server, LORA, retry_seconds=30)
    assert len(seen(given)) == 1


def test_weights_that_another_run_sends_during_a_turn_stop_the_trial(given, server):
    after_steps(server, 1, lambda route: setattr(server, "label", "detalign-other"))
    with pytest.raises(DetalignError, match="another run's weights"):
        run(given, server, {})
    assert len(seen(given)) == 1


@QUICK_IN_FULL
def test_overlap_samples_each_batch_from_the_weights_of_the_batch_before(given, server, tmp_path, kind):
    def sampled_versions():
        versions = [body["cache_salt"] for body in server.sampled()[::PROMPTS]]
        return [list(dict.fromkeys(versions)).index(version) for version in versions]

    trial = run(given, server, kind, {"max_steps": 4, "learning_rate": 0.5}, overlap=True)
    assert sampled_versions() == [0, 0, 1, 2]
    assert all(row["server_gap"] < 1e-5 for row in logged(trial, "training"))
    overlapped = seen(given)
    # At a rate of 0 every step is sampled from the starting weights.
    run(given, server, kind, {"learning_rate": 0.0}, output=tmp_path / "unmoved")
    unmoved = seen(given)
    assert overlapped[:2] == unmoved[:2]
    assert overlapped[2] != unmoved[2]


def test_the_key_is_sent_and_is_stored_nowhere(given, model, tmp_path, monkeypatch, capfd):
    with standin_vllm(model, key="open-sesame-42") as server:
        monkeypatch.setenv("VLLM_API_KEY", "the-wrong-key")
        with pytest.raises(InputError, match="VLLM_API_KEY") as error:
            run(given, server, LORA, output=tmp_path / "refused")
        assert "the-wrong-key" not in str(error.value)
        monkeypatch.setenv("VLLM_API_KEY", server.key)
        run(given, server, LORA, {"max_steps": 1})
    assert server.key not in "".join(capfd.readouterr())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and server.key.encode() in path.read_bytes()]


@SLOW
@KINDS
def test_trials_that_share_a_server_end_as_they_would_alone(given, server, tmp_path, kind):

    def trial(name, rate):
        own = settings(
            given.model, given.data, {"max_steps": 6, "learning_rate": rate}, **on_policy(given, server) | kind
        )
        return Job(functools.partial(_run_trial, own, tmp_path / name), Allocation(1, sharers=1))

    for job in [trial("slow", 0.05), trial("fast", 0.5)]:
        job.wait()
    owners = [body["cache_salt"].split("-")[1] for body in server.sampled()]
    assert len(list(itertools.groupby(owners))) > 2, "they did not run at the same time"
    for name, rate in (("slow", 0.05), ("fast", 0.5)):
        alone = run(given, server, kind, {"max_steps": 6, "learning_rate": rate}, output=tmp_path / f"{name}-alone")
        assert_same_weights(TrialFolder(tmp_path / name), alone)


def _run_trial(hyperparameters, output, ask):
    info = TrialInfo(1, "search", output.name, hyperparameters, Goal("eval_loss", True))
    run_trial("grpo", LocalRuntime(output, info))


SPLITS = {
    "zero2": ZERO2,
    "zero3": ZERO3,
    "fsdp2": {"fsdp": True},
}


@SLOW
@KINDS
@pytest.mark.parametrize(("split", "bf16"), [("zero3", False), ("fsdp2", False), ("zero3", True), ("zero2", True)])
def test_on_two_ranks_one_talks_to_the_server(given, model, tmp_path, kind, split, bf16):
    args = SPLITS[split] | {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 1, "bf16": bf16}
    with standin_vllm(model, dtype=torch.bfloat16 if bf16 else torch.float32) as server:
        trial = train(tmp_path / "run", "grpo", given, args, 2, **on_policy(given, server, overlap=bf16) | kind)
        assert (len(server.sampled()), left_files()) == (2 * PROMPTS, [])
        assert all(row["server_gap"] < (0.05 if bf16 else 1e-5) for row in logged(trial, "training"))
        if not bf16:
            alone = run(given, server, kind, {"max_steps": 2})
            assert_same_update(open_plainly(trial.model), open_plainly(alone.model), open_plainly(model))


@SLOW
@pytest.mark.parametrize("split", [ZERO3, {"parallelism_config": {"pp_size": 2}}], ids=["zero3", "pp2"])
def test_a_split_trial_resumes_only_on_a_server_with_its_starting_model(given, server, tmp_path, split):
    def attempt():
        args = split | {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 1}
        args |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 9}
        return train(tmp_path / "run", "grpo", given, args, 2, **on_policy(given, server))

    rewind(attempt(), 1)
    server.restart(save_tiny_model(tmp_path / "other", tokenizer_name=None, seed=1))
    with pytest.raises(DetalignError, match="another model than"):
        attempt()
    assert server.label == "default"
    server.restart()
    assert logged(attempt(), "training")[1]["server_gap"] < 1e-5


@SLOW
def test_every_turn_of_an_answer_with_tools_is_sampled_on_the_server(given, tmp_path):
    given.model, file = save_calling_model(tmp_path / "calling"), write_code(tmp_path)
    given.data = write_rows(tmp_path / "go.jsonl", [{"prompt": [user(f"Go {n}.")], "target": n} for n in range(2)])
    tools = {"tools": [f"{file}:double"], "max_new_tokens": 200, "max_turns": 3}
    with standin_vllm(given.model, limit=4096) as server:
        with pytest.raises(InputError, match="cannot be used with tools"):
            run(given, server, {}, sampling=tools, overlap=True)
        corrected = run(given, server, {}, {"max_steps": 1}, sampling=tools)
        assert server.loads == 1 and len(server.sampled()) > PROMPTS
        plain = run(given, server, {"sampling_correction": "none"}, {"max_steps": 1}, "grpo", tmp_path / "plain", tools)
    assert logged(corrected, "training")[0]["tools/turns"] > 1
    assert_same_update(open_plainly(corrected.model), open_plainly(plain.model), open_plainly(given.model))


@SLOW
@pytest.mark.parametrize(("split", "kind"), [("pp_size", {}), ("pp_size", LORA), ("tp_size", {})])
def test_a_model_that_is_split_over_ranks_arrives_whole(given, server, tmp_path, split, kind):
    args = {"parallelism_config": {split: 2}, "max_steps": 2, "logging_steps": 1}
    rows = logged(train(tmp_path / "run", "grpo", given, args, 2, **on_policy(given, server) | kind), "training")
    assert rows[0]["grad_norm"] > 0 and rows[1]["server_gap"] < 1e-5


def test_a_student_is_distilled_on_the_servers_answers(given, server, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", tokenizer_name=None, seed=1)
    own = {"teacher": teacher, "on_policy": {"max_new_tokens": 5, "server": server.url}, "eval_fraction": 0}
    rows = logged(train_here(given.output, "distill", given, {"max_steps": 2, "logging_steps": 1}, **own), "training")
    assert (server.loads, len(server.sampled())) == (2, 2 * PROMPTS)
    assert all(row["server_gap"] < 1e-5 and row["grad_norm"] > 0 for row in rows)


def test_held_out_losses_come_from_the_server_and_leave_the_batch_ahead_alone(given, server, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", tokenizer_name=None, seed=1)
    sampling = {"max_new_tokens": 5, "server": {"url": server.url, "overlap": True}}
    args = {"max_steps": STEPS, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
    trial = train_here(
        given.output, "distill", given, args, teacher=str(teacher), on_policy=sampling, eval_fraction=0.25
    )
    assert all(row["server_gap"] < 1e-5 and row["grad_norm"] > 0 for row in logged(trial, "training"))
    validations = logged(trial, "validation")
    assert all(row["eval_reverse_kl"] > 0 for row in validations)
    assert len(server.sampled()) == STEPS * PROMPTS + 2 * len(validations)
