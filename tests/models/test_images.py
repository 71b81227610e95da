"""Images in each layout and in the sampler, beside each family's own forward pass on what its own processor makes."""

import functools
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoProcessor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

from detalign.common.errors import InputError
from detalign.config.generation import Sampling
from detalign.data.images.ids import TokenizedImage
from detalign.data.images.image import Image
from detalign.data.images.processor import Processor
from detalign.generation.sampler import Sampler
from detalign.methods.records import Answer, Example
from detalign.models.attention import interface
from detalign.models.forward import BatchLayout, compile_layers
from detalign.models.image_probe import expect_images
from detalign.models.loading.load import make_runnable
from detalign.models.probe import choose_layout
from detalign.models.scorer import Scorer
from detalign.models.scoring import score_examples
from detalign.models.vision import encoder, showing
from detalign.models.vision.parts import freeze_but_for, trained_vision_modules, vision_modules
from detalign.runtime.distributed.placement import Placement
from tests.support.families import open_published
from tests.support.models import tiny_model
from tests.support.vision import SEEING, random_image, save_seeing_model, with_answer

FAST = ("SmolVLM", "Qwen3-VL", "Gemma 3")
EACH = [name if name in FAST else pytest.param(name, marks=pytest.mark.slow) for name in SEEING]
PICTURES = [random_image(0), random_image(1), random_image(2, 16, 40)]
# Equal text under different images, an image that two prompts show, and a prompt without any.
PROMPTS = [["what", 0, "is it"], ["what", 1, "is it"], ["one", 2, "plus", 0, "is"], ["what is one"]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: save_seeing_model(tmp_path_factory.mktemp("model"), family))


def scorer_of(model, packing="auto"):
    placement = Placement(torch.device("cpu"))
    scorer = Scorer(make_runnable(model, placement), placement)
    choose_layout(scorer, packing, 512, training=True)
    return scorer


def our_prompts(folder):
    processor = Processor(str(folder))

    def ids(part):
        if isinstance(part, str):
            return np.array(processor.loaded.tokenizer.encode(part), np.int32)
        PICTURES[part].save(file := io.BytesIO(), "PNG")
        return processor.ids(Image.of_bytes(file.getvalue()))

    return [np.concatenate(list(map(ids, parts))) for parts in PROMPTS]


def plain_prompts(folder):
    processor = AutoProcessor.from_pretrained(folder)
    for parts in PROMPTS:
        text = "".join(part if isinstance(part, str) else processor.image_token for part in parts)
        images = [PICTURES[part] for part in parts if isinstance(part, int)]
        yield processor(text=[text], images=[images] if images else None, return_tensors="pt")


def pairs(folder):
    answers = Answer.trained([40, 41, 42, 43, 44, 45, 46]), Answer.trained([40, 50, 51])
    return [Example(prompt, answers) for prompt in our_prompts(folder)]


def plain_logps(model, inputs, answer):
    logits = model(**with_answer(inputs, answer)).logits[0, -len(answer) - 1 : -1]
    return logits.log_softmax(1)[range(len(answer)), list(answer)]


def gradients(model):
    return torch.cat([(w.grad if w.grad is not None else 0 * w).flatten() for w in model.parameters()])


@pytest.mark.parametrize("family", EACH)
def test_scores_and_gradients_equal_the_models_own_in_each_layout(saved, family):
    folder = saved(family)
    examples, plain = pairs(folder), open_published(folder)
    shown = zip(examples, plain_prompts(folder), strict=True)
    expected = torch.cat([plain_logps(plain, inputs, a.ids.tolist()) for one, inputs in shown for a in one.answers])
    assert (expected[:10] - expected[10:20]).abs().mean() > 0.01, "the two images must matter"
    weights = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (expected * weights).sum().backward()

    model = open_published(folder)
    model.train_vision = "all"
    scorer = scorer_of(model)
    expect_images(scorer, examples)
    assert scorer.layout.packed
    for layout in (scorer.layout, BatchLayout(), BatchLayout(own_head=True)):
        scorer.use(layout)
        batch = scorer.batch(examples)
        found = torch.cat(batch.by_answer(scorer(batch).logps))
        model.zero_grad()
        (found * weights).sum().backward()
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert (gradients(model) - gradients(plain)).norm() < 1e-4 * gradients(plain).norm()


@pytest.mark.parametrize("family", EACH)
def test_the_sampler_answers_as_transformers_does(saved, family):
    folder = saved(family)
    plain, found = open_published(folder), likeliest_answers(scorer_of(open_published(folder)), folder)
    for answers, inputs in zip(found, plain_prompts(folder), strict=True):
        output = plain.generate(
            **inputs, max_new_tokens=6, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        logps, ids = torch.cat(output.logits).log_softmax(1).max(1)
        for answer in answers:
            assert list(answer.ids) == ids.tolist()
            np.testing.assert_allclose(answer.logps, logps, atol=1e-4)


def likeliest_answers(scorer, folder):
    sampler = Sampler(scorer, AutoProcessor.from_pretrained(folder).tokenizer)
    sampling = Sampling(answers=2, max_new_tokens=6, temperature=1, top_p=1e-9)
    return sampler.sample(our_prompts(folder), sampling, range(len(PROMPTS)), True, lambda done: None)


@pytest.mark.parametrize("family", FAST)
def test_training_the_projector_takes_no_backward_pass_through_the_encoder(saved, family):
    model = open_published(saved(family)).train()
    model.train_vision = "projector"
    freeze_but_for(model, vision_modules(model), trained_vision_modules(model, "projector"))
    model.activation_checkpointing_enable()
    encoder_parts, kept = model.get_submodule(vision_modules(model)[0]).modules(), []
    layer = next(part for part in encoder_parts if isinstance(part, GradientCheckpointingLayer))
    layer.register_forward_hook(lambda _, __, output: kept.append(output.requires_grad))
    scorer = scorer_of(model)
    scorer(scorer.batch(pairs(saved(family)))).logps.sum().backward()
    assert kept == [False]


def test_an_answer_may_hold_the_placeholders_id(saved):
    """transformers itself then fails, so it is given the embeddings."""
    folder = saved("SmolVLM")
    plain, inputs = open_published(folder), next(plain_prompts(folder))
    answer = [40, plain.config.image_token_id, 41]
    prompt = plain(**inputs, use_cache=True)
    rest = plain(input_ids=torch.tensor([answer[:-1]]), cache=prompt.cache)
    expected = torch.cat([prompt.logits[0, -1:], rest.logits[0]]).log_softmax(1)[range(3), answer]
    example = Example(our_prompts(folder)[0], (Answer.trained(answer),))
    [[found]] = score_examples(scorer_of(open_published(folder)), [example])
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


def test_an_image_is_decoded_once_for_sampling_and_scoring_while_the_cache_has_room(saved, monkeypatch):
    folder = saved("SmolVLM")
    scorer, examples = scorer_of(open_published(folder)), pairs(folder)
    expect_images(scorer, examples)
    decoded, inputs = [], TokenizedImage.inputs
    monkeypatch.setattr(TokenizedImage, "inputs", lambda image: decoded.append(image) or inputs(image))
    likeliest_answers(scorer, folder)
    cached = score_examples(scorer, examples)
    assert len(decoded) == len(PICTURES)

    monkeypatch.setattr(encoder, "CACHE_BYTES", 0)
    scorer.transformer.image_encoder.cache = encoder.FeatureCache()
    for _ in range(2):
        np.testing.assert_equal(score_examples(scorer, examples), cached)
    assert len(decoded) == 3 * len(PICTURES)


def test_kept_features_are_the_same_whether_sampling_or_training_came_first(saved):
    """The sampler runs uncompiled, and a trial that resumes between two updates on a batch begins by training."""

    def rounds_otherwise(graph, _):
        return lambda *inputs: [1.001 * output for output in graph(*inputs)]

    folder, found = saved("SmolVLM"), []
    for samples_first in (True, False):
        scorer = scorer_of(open_published(folder))
        expect_images(scorer, examples := pairs(folder))
        compile_layers(scorer.transformer.model.vision_model, rounds_otherwise, None)
        if samples_first:
            likeliest_answers(scorer, folder)
        found.append(score_examples(scorer, examples))
    np.testing.assert_equal(*found)


@pytest.mark.parametrize("packing", ["auto", True])
def test_a_model_whose_images_cannot_be_packed_runs_padded_unless_packing_is_required(saved, monkeypatch, packing):
    monkeypatch.setattr(interface, "sees_whole_images", lambda module, options: False)
    scorer, examples = scorer_of(open_published(saved("Gemma 3")), packing), pairs(saved("Gemma 3"))
    expect_images(scorer, examples[3:])
    assert scorer.layout.packed, "text alone is exact"
    if packing is True:
        with pytest.raises(InputError, match="not exact for this model's images"):
            expect_images(scorer, examples)
    else:
        expect_images(scorer, examples)
        assert not scorer.layout.packed and "images" in scorer.layout.fallback


def test_a_model_that_reads_images_in_an_unknown_way_is_refused(saved, monkeypatch):
    monkeypatch.setattr(showing.ShownImages, "positions", property(lambda shown: flat_positions(shown.layout)))
    with pytest.raises(InputError, match="differ from those of its own forward pass"):
        score_examples(scorer_of(open_published(saved("Qwen3-VL"))), pairs(saved("Qwen3-VL")))


def flat_positions(layout):
    positions = np.zeros((4, len(layout.features)), np.int64)
    for sequence in layout.sequences:
        positions[:, sequence.indices] = np.arange(len(sequence.ids))
    return positions


def test_the_docs_say_which_of_these_families_can_be_reward_models():
    table = (Path(__file__).parents[2] / "docs" / "models.md").read_text().partition("## Families that see")[2]
    rows = [line.split(" | ") for line in table.split("\n\n")[2].splitlines()[2:]]
    kinds = {seeing.family.model_type for seeing in SEEING.values()}
    assert {row[1].strip("`"): row[3] == "yes" for row in rows} == {kind: kind in CLASSIFIERS for kind in kinds}


def test_a_model_without_an_encoder_is_refused(saved):
    with pytest.raises(InputError, match="no vision encoder"):
        score_examples(scorer_of(tiny_model(vocab_size=512)), pairs(saved("SmolVLM")))
