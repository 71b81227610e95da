"""Against a real vLLM server, whose address is in DETALIGN_TEST_VLLM. These tests replace its weights for a while.

Start it on this machine as docs/vllm.md says, with a small model, for adapters and full weights, and in fp32.
"""

import os
from types import SimpleNamespace

import httpx
import pytest

import detalign
from detalign.common.errors import DetalignError
from detalign.config.server import ServerSettings
from detalign.generation.server.client import VllmClient
from tests.support.plain import logged, train_here, write_rows

URL = os.environ.get("DETALIGN_TEST_VLLM", "")
ROWS = [{"prompt": f"{number * 7919:06}"} for number in range(8)]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not URL, reason="DETALIGN_TEST_VLLM names no vLLM server")]


@pytest.fixture
def given(tmp_path):
    (judge := tmp_path / "rewards.py").write_text("def total(completion_ids): return list(map(sum, completion_ids))")
    model = VllmClient(ServerSettings(url=URL)).model().root
    given = SimpleNamespace(model=model, data=write_rows(tmp_path / "prompts.jsonl", ROWS), judge=f"{judge}:total")
    yield given
    run(given, tmp_path / "restore", steps=1, rate=0.0)  # which sends the starting weights, with their tied head
    httpx.post(f"{URL}/update_weight_version", json={"new_version": "default"}).raise_for_status()


def run(given, output, steps=3, rate=1e-3, **others):
    args = {"optim": "adamw_torch", "learning_rate": rate, "max_steps": steps, "logging_steps": 1}
    on_policy = {"max_new_tokens": 8, "judge": given.judge, "server": URL}
    return train_here(output, "grpo", given, args, on_policy=on_policy, eval_fraction=0, **others)


@pytest.mark.parametrize("kind", [{"lora": {"r": 8}}, {}], ids=["lora", "full"])
def test_the_server_follows_the_weights(given, tmp_path, kind):
    rows = logged(run(given, tmp_path / "trial", **kind), "training")
    assert rows[0]["grad_norm"] > 0
    assert max(row["server_gap"] for row in rows) < 1e-4


def test_a_server_that_is_left_on_old_weights_is_caught(given, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(VllmClient, "_load", lambda *_: None)
        with pytest.raises(DetalignError, match="has stale weights"):
            run(given, tmp_path / "trial", steps=8, rate=1e-5)


def test_greedy_answers_are_those_of_our_own_sampler(given):
    options = {"data": ROWS, "temperature": 0, "max_new_tokens": 8}
    assert list(detalign.generate(given.model, server=URL, **options)) == list(
        detalign.generate(given.model, **options)
    )
