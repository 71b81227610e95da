"""`detalign generate --data --server`, against a stand-in for vLLM."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from typer.testing import CliRunner

import detalign
from detalign.cli.main import app
from detalign.common.errors import InputError
from detalign.generation.server.generator import require_text
from tests.support.hub_repos import hub_in_use
from tests.support.models import save_tiny_model
from tests.support.plain import open_plainly, write_rows
from tests.support.standin_vllm import standin_vllm

ROWS = [{"prompt": f"what is one plus {n}?"} for n in (1, 2, 1)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its generation config would make all answers to a prompt the same."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer_name=None)
    config = Path(folder, "generation_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_sample": True, "top_k": 1}))
    return folder


@pytest.fixture
def server(model):
    with standin_vllm(model, dev_mode=False) as running:
        yield running


def answers(model, **options):
    return [row["responses"] for row in detalign.generate(model, data=ROWS, max_new_tokens=6, **options)]


def test_greedy_answers_are_those_of_our_own_sampler(model, server, tmp_path):
    data, output = write_rows(tmp_path / "prompts.jsonl", ROWS), tmp_path / "answers.jsonl"
    flags = ["--data", data, "--output", str(output), "--max-new-tokens", "6", "--temperature", "0"]
    assert CliRunner().invoke(app, ["generate", model, *flags, "--server", f"{server.url}/v1"]).exit_code == 0
    assert len(server.sampled()) == len(ROWS)
    assert [json.loads(line)["responses"] for line in output.read_text().splitlines()] == answers(model, temperature=0)


def test_only_the_seed_and_the_row_decide_the_answers(model, server):
    found = answers(model, server=server.url, answers=3)
    assert len({answer for own in found for answer in own}) == 9
    assert answers(model, server=server.url, answers=3) == found != answers(model, server=server.url, answers=3, seed=1)


def test_an_adapter_is_sent_and_then_removed(model, server, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(open_plainly(model), config).save_pretrained(adapter := tmp_path / "adapter")
    found = answers(adapter, server=server.url, temperature=0)
    assert found == answers(adapter, temperature=0) != answers(model, temperature=0)
    assert (server.loads, server.adapters) == (1, {})


def test_a_model_is_told_from_one_within_rounding_of_it_by_its_files(model, server, tmp_path):
    trained = shutil.copytree(model, tmp_path / "trained")
    assert answers(trained, server=server.url)
    weights = open_plainly(model)
    weights.model.norm.weight.data *= 1.001
    weights.generation_config.do_sample = True
    weights.save_pretrained(trained)
    with pytest.raises(InputError, match=f"another model than .*started with {model}"):
        answers(trained, server=server.url)
    get_peft_model(open_plainly(trained), LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path / "adapter")
    with pytest.raises(InputError, match=f"another model than the base of .*started with {model}"):
        answers(tmp_path / "adapter", server=server.url)


def test_a_hub_model_may_be_served_from_a_folder_with_its_files(model, server, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(model).iterdir()}
    with hub_in_use(tmp_path, monkeypatch) as hub:
        hub.commit("org/same", files)
        hub.commit("org/other", files | {"config.json": files["config.json"] + b" "})
        assert answers("org/same", server=server.url)
        with pytest.raises(InputError, match="another model than org/other"):
            answers("org/other", server=server.url)


def test_a_folder_that_has_changed_since_the_server_read_it_is_found_by_its_log_probs(model, server, tmp_path):
    server.restart(save_tiny_model(tmp_path / "earlier", tokenizer_name=None, seed=1))
    with pytest.raises(InputError, match=r"another model than .* differ from ours"):
        answers(model, server=server.url)
    assert not server.sampled()


def test_what_is_refused(model, server):
    with pytest.raises(InputError, match="`--server` has no effect with `--prompt`"):
        detalign.generate(model, "Hello", server=server.url)
    with pytest.raises(InputError, match="`--devices` has no effect with `--server`"):
        answers(model, server=server.url, devices=2)
    with pytest.raises(InputError, match="looks like http://localhost:8000"):
        answers(model, server="localhost:8000")
    with pytest.raises(InputError, match="HTTP 404"):
        answers(model, server=f"{server.url}/elsewhere")
    with pytest.raises(InputError, match="cannot answer prompts with images"):
        require_text([np.array([1, 2]), np.array([1, -5, 2])])
