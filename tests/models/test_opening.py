"""A trial and every command open a model in one way, so they compute the same and fail alike."""

import itertools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from transformers import PhimoeConfig, PhimoeForCausalLM

from detalign.common.errors import InputError
from detalign.methods import parse_hyperparameters
from detalign.methods.base import FrozenModel
from detalign.models.loading import inference
from detalign.models.loading.factory import ModelFactory
from detalign.models.loading.frozen import open_frozen
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.opening import open_for_trial, open_model
from detalign.runtime import hub, sources
from detalign.runtime.distributed.placement import Placement
from tests.support.hub_repos import hub_in_use
from tests.support.models import save_tiny_model, small_tokenizer
from tests.support.plain import logged, open_plainly, random_pairs, settings, train, train_here, write_rows
from tests.support.runs import write_experiment, write_pairs
from tests.support.scoring import examples_of
from tests.support.trained import ckpt, detalign

CPU = torch.device("cpu")
ADAPTERS = {
    "LoRA": ("dpo", {"lora": {}}),
    "QLoRA": ("dpo", {"lora": {}, "quantization": "nf4"}),
    "DoRA": ("dpo", {"lora": {"use_dora": True}}),
    "new tokens": ("dpo", {"lora": {}, "chat_tokens": {"special_tokens": ["<|new|>"]}}),
    "a reward head": ("rm", {"lora": {}}),
}
CASES = [("LoRA", torch.float32, False), *((kind, torch.bfloat16, False) for kind in ADAPTERS)]
CASES += [pytest.param("DoRA", torch.bfloat16, True, marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """A model that was published in bf16."""
    folder, rows = tmp_path_factory.mktemp("opening"), random_pairs(6, held_out=3)
    model = save_tiny_model(folder / "model", tokenizer_name=None, hidden_size=64, intermediate_size=128)
    open_plainly(model).bfloat16().save_pretrained(model)
    return SimpleNamespace(model=model, rows=rows, data=write_rows(folder / "rows.jsonl", rows))


@pytest.mark.parametrize(("kind", "dtype", "zero"), CASES, ids=str)
def test_commands_compute_an_adapter_as_its_trial_did(given, tmp_path, monkeypatch, kind, dtype, zero):
    method, others = ADAPTERS[kind]
    args = {"optim": "adamw_torch", "learning_rate": 1e-4, "max_steps": 2, "per_device_eval_batch_size": 9}
    args |= {"bf16": dtype == torch.bfloat16} | ({"deepspeed": {"zero_optimization": {"stage": 2}}} if zero else {})
    trial = (train if zero else train_here)(tmp_path / "run", method, given, args, **others)
    monkeypatch.setattr(inference, "inference_placement", lambda use_cpu: Placement(CPU, dtype, dtype))  # as on a GPU
    scorer = InferenceModel.whole(open_model(sources.resolve(str(trial.model), tmp_path), False)).scorer()
    with scorer.evaluating():
        scores = scorer(scorer.batch(examples_of([row for row in given.rows if row["split"] == "eval"])))
    found, metric = (scores.rewards, "rewards") if method == "rm" else (scores.logps.sum(1), "logps")
    validated = logged(trial, "validation")[-1][f"eval_{metric}/chosen"]
    assert validated == pytest.approx(float(found[::2].mean()), rel=1e-6)


def test_a_teacher_is_opened_by_name_beside_the_reference_and_may_be_quantized_alone(given, tmp_path):
    teacher = save_tiny_model(tmp_path / "teacher", tokenizer_name=None, hidden_size=128, seed=1)
    hp = parse_hyperparameters("dpo", settings(given.model, given.data))
    start = open_for_trial(sources.resolve(hp.model, hp.cache), hp)
    factory = ModelFactory(hp, start, Placement(CPU), max_length=64)
    exact = factory.frozen(open_frozen(FrozenModel("teacher", str(teacher)), hp, start))
    pair = examples_of(given.rows[:1])

    def logps(model):
        with model, model.scorer().evaluating():
            return model.scorer()(model.scorer().batch(pair)).logps[0, : len(pair[0].answers[0].ids)]

    ids = torch.tensor([*pair[0].prompt, *pair[0].answers[0].ids]).long()
    plain = open_plainly(teacher)(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    torch.testing.assert_close(logps(exact), plain[len(pair[0].prompt) - 1 :])
    quantizing, another_model = (
        (logps(model) - logps(exact)).abs().mean()
        for model in (replace(exact, quantization="nf4"), factory.frozen(start))
    )
    assert 0 < quantizing < another_model / 2


def test_a_reference_that_is_loaded_alone_equals_the_policy_if_a_router_jitters(given, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = PhimoeConfig(vocab_size=len(small_tokenizer()), num_hidden_layers=1, **sizes)
    PhimoeForCausalLM(config).save_pretrained(tmp_path / "model")
    small_tokenizer().save_pretrained(tmp_path / "model")
    hp = parse_hyperparameters("dpo", settings(str(tmp_path / "model"), given.data))
    start = open_for_trial(sources.resolve(hp.model, hp.cache), hp)
    factory, ids = ModelFactory(hp, start, Placement(CPU), max_length=64), torch.arange(64)[None]
    torch.testing.assert_close(factory.frozen(start).load()(ids).logits, factory.policy().eval()(ids).logits)


@pytest.fixture
def published(given, tmp_path, monkeypatch):
    """The model on a Hub, and a folder with data and with an adapter on it."""
    monkeypatch.chdir(tmp_path)
    write_pairs(tmp_path / "pairs.jsonl", 8)
    write_experiment("experiment.yaml", settings("org/model", "pairs.jsonl", lora={}))
    adapted = get_peft_model(open_plainly(given.model), LoraConfig(task_type="CAUSAL_LM"))
    adapted.peft_config["default"].base_model_name_or_path = "org/model"
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    with hub_in_use(tmp_path, monkeypatch) as server:
        server.commit("org/model", {path.name: path.read_bytes() for path in Path(given.model).iterdir()})
        yield server


COMMANDS = {
    "generate a prompt": (detalign, "generate", "org/model", "--prompt", "one?"),
    "generate a file": (detalign, "generate", "org/model", "--data", "pairs.jsonl", "--output", "answers.jsonl"),
    "eval": (detalign, "eval", "adapter", "--data", "pairs.jsonl"),
    "a judge": (detalign, "eval", "{local}", "--data", "pairs.jsonl", "--judge", "org/model"),
    "score": (detalign, "score", "org/model", "pairs.jsonl", "--output", "scores.jsonl"),
    "data": (detalign, "data", "experiment.yaml"),
    "export": (ckpt, "export", "org/model"),
    "merge": (ckpt, "merge", "adapter"),
}
DESCRIPTIONS = ["config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_outage_of_the_hub_is_no_bad_input_wherever_a_download_had_got_to(given, published, command):
    call, *arguments = COMMANDS[command]
    for file in [None, *DESCRIPTIONS[: -1 if command == "data" else None]]:  # `data` needs no weights
        published.faults = iter(())
        if file:
            hf_hub_download("org/model", file)
        published.faults = itertools.repeat(503)
        said = call(*(argument.format(local=given.model) for argument in arguments), status=1).err
        assert "Could not get the model org/model" in " ".join(said.split()), file


def test_a_model_that_another_library_downloaded_works_in_an_outage(published):
    for file in [*DESCRIPTIONS, "model.safetensors"]:
        hf_hub_download("org/model", file)
    published.faults = itertools.repeat(503)
    detalign("generate", "adapter", "--prompt", "one?", "--max-new-tokens", "2")


def test_a_file_that_a_model_lacks_is_no_error_and_a_model_that_the_hub_lacks_is(given, published):
    for model in (str(given.model), "org/model"):
        assert hub.file_if_any(model, "config.json", None).read_bytes() == Path(given.model, "config.json").read_bytes()
        assert hub.file_if_any(model, "absent.json", None) is None
    with pytest.raises(InputError, match="Cannot find the model org/none"):
        hub.file_if_any("org/none", "config.json", None)
