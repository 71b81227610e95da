import collections
import contextlib
import itertools

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TopPLogitsWarper

from detalign.config.generation import Sampling
from detalign.generation import noise
from detalign.generation.generator import complete
from detalign.generation.onednn import faster_linear
from detalign.generation.sampler import Sampler
from detalign.models.forward import accept_batches
from detalign.models.probe import choose_layout
from detalign.models.scorer import Scorer
from detalign.runtime.distributed.placement import Placement
from tests.support.data import tagged_tokenizer, user
from tests.support.models import ARCHITECTURES, INSTRUCT, tiny_model, tokenizer

PROMPTS = [np.random.default_rng(length).integers(3, 24, length).astype(np.int32) for length in (3, 11, 1, 7, 7, 16)]
STOPS = [1, 2, 5]


def sampler_of(model):
    model.generation_config.eos_token_id = STOPS
    accept_batches(model)
    return Sampler(Scorer(model, Placement(torch.device("cpu"))), tagged_tokenizer())


def ids_of(answers):
    return [[answer.ids for answer in row] for row in answers]


def assert_greedy_equals_transformers(model):
    found = complete(sampler_of(model), PROMPTS, Sampling(max_new_tokens=12, temperature=0).but(answers=2))
    for prompt, answers in zip(PROMPTS, found, strict=True):
        ids = torch.tensor(prompt)[None].long()
        expected = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=12)
        assert [answer.ids for answer in answers] == [expected[0, len(prompt) :].tolist()] * 2
        assert answers[0].stopped == (answers[0].ids[-1] in STOPS)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_answers_equal_transformers(architecture):
    assert_greedy_equals_transformers(tiny_model(architecture, vocab_size=24, initializer_range=0.5))


def test_greedy_answers_of_an_adapter_equal_transformers():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    assert_greedy_equals_transformers(get_peft_model(tiny_model(vocab_size=24), config).eval())


@pytest.mark.parametrize("architecture", ["llama", "mistral", "lfm2"])
def test_samples_depend_on_neither_the_batch_nor_the_global_seed(architecture):
    sampler = sampler_of(tiny_model(architecture, vocab_size=24, initializer_range=0.3))
    state = torch.get_rng_state()
    together = ids_of(complete(sampler, PROMPTS, Sampling(max_new_tokens=20, answers=5)))
    assert torch.equal(state, torch.get_rng_state())
    assert len({len(ids) for row in together for ids in row}) > 5  # rows are dropped at many positions
    torch.manual_seed(1)
    assert (
        ids_of(complete(sampler, PROMPTS[::-1], Sampling(max_new_tokens=20, answers=5, max_tokens_per_batch=1)))
        == together[::-1]
    )
    assert ids_of(complete(sampler, PROMPTS, Sampling(max_new_tokens=20))) == [row[:1] for row in together]
    assert ids_of(complete(sampler, PROMPTS, Sampling(max_new_tokens=20, answers=5, seed=1))) != together


def test_each_prompt_is_computed_once_and_finished_rows_are_dropped():
    model, shapes = tiny_model(vocab_size=24), []
    sampler = sampler_of(model)
    choose_layout(sampler._scorer, "auto", 64, training=False)
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    lengths = [
        len(ids) for row in ids_of(complete(sampler, PROMPTS, Sampling(max_new_tokens=20, answers=4))) for ids in row
    ]
    assert shapes == [(6, 16)] + [(sum(n > done for n in lengths), 1) for done in range(1, max(lengths))]
    assert sampler._scorer.layout.packed


@pytest.mark.parametrize(("temperature", "top_p", "answers"), [(1.0, 1.0, 3), (0.6, 1.0, 3), (1.3, 0.7, 3), (0, 1, 1)])
def test_log_probs_are_those_of_a_plain_forward_pass_at_the_temperature(temperature, top_p, answers):
    model = tiny_model(vocab_size=24, initializer_range=0.3)
    sampler = sampler_of(model)
    sampling = Sampling(max_new_tokens=20, temperature=temperature, top_p=top_p, answers=answers)
    found, without = complete(sampler, PROMPTS, sampling, logps=True), complete(sampler, PROMPTS, sampling)
    assert ids_of(found) == ids_of(without) and all(one.logps is None for row in without for one in row)
    assert len({len(one.ids) for row in found for one in row}) > 1  # rows are dropped, and others move
    for prompt, row in zip(PROMPTS, found, strict=True):
        for answer in row:
            with torch.no_grad():
                logits = model(input_ids=torch.tensor([[*prompt, *answer.ids]]).long()).logits[0, len(prompt) - 1 : -1]
            expected = (logits / (temperature or 1)).log_softmax(1)[range(len(answer.ids)), answer.ids]
            torch.testing.assert_close(torch.tensor(answer.logps), expected, atol=1e-4, rtol=0)


def test_it_samples_from_the_weights_that_it_was_last_given():
    first, second = (tiny_model(vocab_size=24, initializer_range=spread) for spread in (0.02, 0.5))
    sampler, other, sampling = sampler_of(first), sampler_of(second), Sampling(max_new_tokens=8)
    expected = ids_of(complete(other, PROMPTS, sampling))
    assert ids_of(complete(sampler, PROMPTS, sampling)) != expected
    sampler.take_weights(other._scorer)
    assert ids_of(complete(sampler, PROMPTS, sampling)) == expected


def test_an_answer_ends_where_the_positions_do():
    sampler = sampler_of(tiny_model("gpt2", vocab_size=2000, n_positions=18))
    assert [len(row[0].ids) for row in complete(sampler, PROMPTS, Sampling(max_new_tokens=12))] == [
        12,
        7,
        12,
        11,
        11,
        2,
    ]


def test_a_prompt_past_the_stated_positions_of_a_stretched_model_is_answered():
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    sampler = sampler_of(tiny_model(vocab_size=2000, max_position_embeddings=8, rope_parameters=rope))
    assert len(complete(sampler, PROMPTS[-1:], Sampling(max_new_tokens=3))[0][0].ids) == 3


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_moe", "lfm2"])
@pytest.mark.parametrize("room", [20_000, 2**30])
@pytest.mark.parametrize("adapter", [None, {}, {"use_dora": True}, "disabled"])
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="oneDNN is used on x86")
def test_onednn_changes_only_the_rounding(architecture, room, adapter, monkeypatch):
    monkeypatch.setattr("detalign.generation.onednn._COPIED_BYTES", room)
    for least in ("_SMALLEST_WEIGHT", "_SMALLEST_MODEL"):
        monkeypatch.setattr(f"detalign.generation.onednn.{least}", 0)
    model, ids = tiny_model(architecture), torch.arange(3, 23).reshape(2, 10)
    if adapter is not None:
        options = {} if adapter == "disabled" else adapter
        model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=24, **options))
    for name, weight in model.named_parameters():
        if name.endswith("bias") or "lora_B" in name:  # which begin as zeros
            torch.nn.init.normal_(weight, std=0.1)
    with torch.no_grad(), model.disable_adapter() if adapter == "disabled" else contextlib.nullcontext():
        expected = model(input_ids=ids).logits
        with faster_linear(model, torch.device("cpu"), None), torch.profiler.profile() as profile:
            found = model(input_ids=ids).logits
        assert torch.equal(model(input_ids=ids).logits, expected)
    assert "mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_greedy_answers_of_a_real_model_equal_transformers():
    model, real = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32), tokenizer()
    asked = ["Why is the sky blue?", "Say hi.", "What is 9+14? Answer with a number and nothing else."]
    prompts = [real.apply_chat_template([user(text)], add_generation_prompt=True).input_ids for text in asked]
    found = complete(
        Sampler(Scorer(model, Placement(torch.device("cpu"))), real),
        list(map(np.array, prompts)),
        Sampling(max_new_tokens=24, temperature=0),
    )
    for ids, (answer,) in zip(prompts, found, strict=True):
        assert (
            answer.ids
            == model.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0, len(ids) :].tolist()
        )


def assert_fits(counts, probabilities):
    """Pearson's test, at about one false alarm in 100,000. Rare outcomes are pooled."""
    counts, expected = np.asarray(counts), np.asarray(probabilities) * sum(counts)
    assert not counts[expected == 0].any()
    rare = expected < 5
    counts, expected = np.append(counts[~rare], counts[rare].sum()), np.append(expected[~rare], expected[rare].sum())
    freedom = len(counts) - 1
    assert ((counts - expected) ** 2 / expected.clip(1e-9)).sum() < freedom + 6 * np.sqrt(2 * freedom)


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.3, 0.7)])
def test_samples_have_the_models_distribution(temperature, top_p):
    model = tiny_model(vocab_size=8, initializer_range=0.2)

    def probabilities(*ids):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([[3, 4, *ids]])).logits[:, -1] / temperature
        return TopPLogitsWarper(top_p)(None, logits).softmax(1)[0].double().numpy()

    exact = {(first,): probabilities()[first] for first in STOPS}
    for first, second in itertools.product(set(range(8)) - set(STOPS), range(8)):
        exact[first, second] = probabilities()[first] * probabilities(first)[second]
    sampling = Sampling(max_new_tokens=2, temperature=temperature, top_p=top_p, answers=100)
    found = complete(sampler_of(model), [np.array([3, 4], np.int32)] * 100, sampling, keys=range(100))
    counts = collections.Counter(tuple(answer.ids) for row in found for answer in row)
    assert counts.keys() <= exact.keys()
    assert_fits([counts[ids] for ids in exact], list(exact.values()))


def test_the_noise_is_exact_on_a_long_tail():
    logits = -1.1 * torch.arange(1, 3001).log()
    keys = noise.position_keys(0, range(50), 10, 20).flatten(0, 1)
    drawn = noise.draw(logits.expand(len(keys), -1), keys, noise.token_keys(3000), 1.0, 1.0)
    assert_fits(drawn.bincount(minlength=3000).numpy(), logits.double().softmax(0).numpy())
