"""Trials on images, beside plain PyTorch on one sequence at a time with what the plain processor makes."""

import functools
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.nn.functional import logsigmoid
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoProcessor

import detalign
from detalign.common.errors import InputError
from detalign.common.files import read_json
from detalign.runtime.storage.run_folder import TrialFolder
from tests.support.families import open_published
from tests.support.plain import (
    BETA,
    RATE,
    assert_same_run,
    assert_same_update,
    logged,
    rewind,
    train,
    train_here,
    train_twice,
    weights_of,
    write_rows,
)
from tests.support.trained import ZERO3_OF_ALL, ckpt
from tests.support.vision import SEEING, random_image, save_seeing_model, with_answer

SLOW = pytest.mark.slow
SPLITS = {
    "ddp": {"gradient_checkpointing": True},
    "zero2": {"deepspeed": {"zero_optimization": {"stage": 2}}},
    "zero3": ZERO3_OF_ALL,
    "fsdp2": {"fsdp": True, "gradient_checkpointing": True},
    "sp": {"parallelism_config": {"sp_size": 2}},
}
# Two at a time on two ranks: first one rank has images and the other none, then one has three and the other one.
SHOWN = [[0], [1], [], [], [2, 0], [1], [], [2]]
VISION = ("vis", "connector", "projector")
PROJECTOR = ("connector", "projector", "merger", "embed_vision")


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("images")
        for number, size in enumerate([(32, 24), (32, 24), (16, 40), (32, 24), (32, 24)]):
            random_image(number, *size).save(folder / f"{number}.png")
        rows = [row(number, shown) for number, shown in enumerate(SHOWN)]
        held_out = write_rows(folder / "held_out.jsonl", [row(9, [3, 4])])
        model, data = save_seeing_model(folder / "base", family), write_rows(folder / "rows.jsonl", rows)
        return SimpleNamespace(model=model, data=data, rows=rows, held_out=held_out, folder=folder)

    return make


def row(number, shown):
    question = "what is it?" if shown else f"what is {number}?"
    content = [{"type": "image"}] * len(shown) + [{"type": "text", "text": question}]
    answers = {"chosen": "It is one" + " plus one" * (number // 2), "rejected": "It is two"}
    sides = {side: [{"role": "assistant", "content": text}] for side, text in answers.items()}
    return {"prompt": [{"role": "user", "content": content}], "images": [f"{n}.png" for n in shown]} | sides


def sequences(given, row, processor=None, end="<|im_end|>"):
    """For each answer, the model's inputs and the answer's ids."""
    processor = processor or AutoProcessor.from_pretrained(given.model)
    text = processor.apply_chat_template(row["prompt"], add_generation_prompt=True)
    images = [Image.open(given.folder / name) for name in row["images"]]
    prompt = processor(text=[text], images=[images] if images else None, return_tensors="pt")
    for side in ("chosen", "rejected"):
        answer = processor.tokenizer.encode(row[side][0]["content"] + end)
        yield with_answer(prompt, answer), answer


def logp(model, inputs, answer):
    return model(**inputs).logits[0, -len(answer) - 1 : -1].log_softmax(1)[range(len(answer)), answer].sum()


def dpo_loss(model, start, given, rows, processor=None):
    processor, total = processor or AutoProcessor.from_pretrained(given.model), 0
    for one in rows:
        sides = sequences(given, one, processor)
        chosen, rejected = (logp(model, *side) - logp(start, *side) for side in sides)
        total -= logsigmoid(BETA * (chosen - rejected))
    return total / len(rows)


def trained_plainly(given, train_vision):
    """Two steps of four rows. Returns the result and the start."""
    model, start = open_published(given.model), open_published(given.model).requires_grad_(False)
    for name, weight in model.named_parameters():
        is_vision, is_projector = (any(word in name for word in words) for words in (VISION, PROJECTOR))
        weight.requires_grad_(not is_vision or train_vision == "all" or (train_vision == "projector" and is_projector))
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for rows in (given.rows[:4], given.rows[4:]):
        optimizer.zero_grad()
        dpo_loss(model, start, given, rows).backward()
        optimizer.step()
    return model, start


def vision_of(model):
    """Alone, since its part of the update could hide in the tolerance of the whole."""
    weights = {name: x for name, x in model.state_dict().items() if any(word in name for word in VISION)}
    return SimpleNamespace(state_dict=lambda: weights)


def assert_trained_as_plainly(trial, given, train_vision, layout="packed"):
    assert read_json(trial.model / "artifacts" / "trial.json")["layout"] == layout
    models = open_published(trial.model), *trained_plainly(given, train_vision)
    assert_same_update(*models)
    found, _, start = towers = list(map(vision_of, models))
    if train_vision:
        assert_same_update(*towers)
    else:
        torch.testing.assert_close(found.state_dict(), start.state_dict(), rtol=0, atol=0)


def in_steps_of_four(slots=1):
    return {"gradient_accumulation_steps": 2 // slots, "num_train_epochs": 1}


def run_here(tmp_path, given, args=None, method="dpo", **others):
    others = {"eval_datasets": [given.held_out]} | others
    return train_here(tmp_path / "run", method, given, in_steps_of_four() | (args or {}), **others)


@pytest.mark.parametrize(
    ("family", "train_vision"),
    [
        pytest.param(family, trained, marks=[] if (family, trained) == ("SmolVLM", False) else [SLOW])
        for family in SEEING
        for trained in (False, "all")
    ],
)
def test_a_dpo_update_equals_plain_pytorch(given, tmp_path, family, train_vision):
    trial = run_here(tmp_path, given(family), train_vision=train_vision)
    assert_trained_as_plainly(trial, given(family), train_vision)


@SLOW
@pytest.mark.parametrize(("family", "packing"), [("Qwen3-VL", "auto"), ("Gemma 3", False)])
def test_so_does_one_of_the_projector_with_a_live_reference_and_checkpointing(given, tmp_path, family, packing):
    settings = {"train_vision": "projector", "precompute_ref_log_probs": False, "packing": packing}
    trial = run_here(tmp_path, given(family), {"gradient_checkpointing": True}, **settings)
    assert_trained_as_plainly(trial, given(family), "projector", "packed" if packing else "padded")


@SLOW
@pytest.mark.parametrize(
    ("family", "split", "train_vision"),
    [
        ("SmolVLM", "zero3", False),
        ("Qwen3-VL", "zero3", "all"),
        ("Gemma 3", "fsdp2", "all"),
        ("Mistral 3", "zero2", "projector"),
        ("LLaVA", "ddp", "all"),
        ("Qwen3-VL", "sp", "all"),
    ],
)
def test_so_does_one_on_two_ranks_of_which_one_has_no_images(given, tmp_path, family, split, train_vision):
    args = SPLITS[split] | in_steps_of_four(1 if split == "sp" else 2)
    settings = {"train_vision": train_vision, "eval_datasets": [given(family).held_out]}
    trial = train(tmp_path / "run", "dpo", given(family), args, slots=2, **settings)
    assert_trained_as_plainly(trial, given(family), train_vision)


@SLOW
def test_in_bf16_zero3_gives_the_adapter_of_one_process(given, tmp_path):
    given, args = given("Qwen3-VL"), {"bf16": True}
    settings = {"train_vision": "all", "lora": {"dropout": 0}, "eval_datasets": [given.held_out]}
    alone = train_here(tmp_path / "alone", "dpo", given, args | in_steps_of_four(), **settings)
    split = train(tmp_path / "split", "dpo", given, args | ZERO3_OF_ALL | in_steps_of_four(2), slots=2, **settings)
    assert read_json(split.model / "artifacts" / "trial.json")["layout"] == "packed"
    assert logged(split, "training")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    models = (open_published(given.model, adapter) for adapter in (split.model, alone.model, None))
    assert_same_update(*models, within=0.03)


@pytest.mark.parametrize(
    ("family", "train_vision", "targets"),
    [
        ("Qwen3-VL", "projector", ["q_proj"]),
        pytest.param("Gemma 3", "all", "all-linear", marks=SLOW),
        pytest.param("SmolVLM", False, ["q_proj"], marks=SLOW),
        pytest.param("Gemma 4", "all", ["q_proj"], marks=SLOW),  # its encoder's q_proj only wraps a linear layer
    ],
)
def test_an_adapter_trains_what_train_vision_names_against_the_starting_model(
    given, tmp_path, family, train_vision, targets
):
    given = given(family)
    settings = {"train_vision": train_vision, "lora": {"target_modules": targets}, "precompute_ref_log_probs": False}
    trial = run_here(tmp_path, given, {"learning_rate": 0.5}, **settings)
    start, adapted = open_published(given.model), open_published(given.model, trial.model)
    with torch.no_grad():
        loss = dpo_loss(adapted, start, given, [row(9, [3, 4])])
    assert logged(trial, "validation")[-1]["eval_loss"] == pytest.approx(float(loss), rel=1e-3)
    before, after = (vision_of(model).state_dict() for model in (start, adapted.merge_and_unload()))
    moved = [name for name in before if not torch.equal(before[name], after[name])]
    in_projector = {any(word in name for word in PROJECTOR) for name in moved}
    assert in_projector == {False: set(), "projector": {True}, "all": {True, False}}[train_vision]


@SLOW
@pytest.mark.parametrize("family", ["Qwen3-VL", "Gemma 3"])
def test_an_sft_update_on_images_in_later_turns_equals_plain_pytorch(given, tmp_path, family):
    given, rows = SimpleNamespace(**vars(given(family))), []
    expected, total, tokens = open_published(given.model), 0, 0
    for turns in [([0], [1]), ([0], [2]), ([], [1]), ([], [0])]:
        messages, images = [], []
        for one in (row(0, shown) for shown in turns):
            messages, images = messages + one["prompt"], images + one["images"]
            inputs, answer = next(sequences(given, one | {"prompt": messages, "images": images}))
            total, tokens = total - logp(expected, inputs, answer), tokens + len(answer)
            messages += one["chosen"]
        rows.append({"messages": messages, "images": images})
    (total / tokens).backward()
    torch.optim.SGD(expected.parameters(), RATE).step()

    given.data = write_rows(given.folder / "chats.jsonl", rows)
    trial = run_here(tmp_path, given, {}, "sft", train_vision="all", eval_datasets=[], eval_fraction=0)
    assert_same_update(open_published(trial.model), expected, open_published(given.model))


@SLOW
def test_a_reward_models_update_equals_plain_pytorch(given, tmp_path):
    given = SimpleNamespace(**vars(given("Gemma 3")))
    config, processor = (
        AutoConfig.from_pretrained(given.model, num_labels=1),
        AutoProcessor.from_pretrained(given.model),
    )
    config.text_config.pad_token_id = processor.tokenizer.pad_token_id = 0
    given.model = tmp_path / "reward"
    model = AutoModelForSequenceClassification.from_config(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    for part in (model, processor):
        part.save_pretrained(given.model)
    trial = run_here(tmp_path, given, {"max_steps": 1}, "rm", train_vision="all")

    expected, start = open_published(given.model), open_published(given.model)
    for one in given.rows[:4]:
        chosen, rejected = (expected(**inputs).logits[0, 0] for inputs, _ in sequences(given, one, end="<|im_end|>\n"))
        (-logsigmoid(chosen - rejected) / 4).backward()
    torch.optim.SGD(expected.parameters(), RATE).step()
    assert_same_update(open_published(trial.model), expected, start)


@SLOW
@pytest.mark.parametrize("family", ["Gemma 3", "Qwen3.5"])
def test_a_reward_models_card_scores_an_answer_about_an_image(given, tmp_path, monkeypatch, family):
    trial = run_here(tmp_path, given(family), {"learning_rate": 0.1}, "rm", lora={}, train_vision="all")
    monkeypatch.chdir(tmp_path)
    random_image(0).save("picture.png")
    [expected] = detalign.score(
        trial.model, [{"image": "picture.png", "prompt": "What do you see?", "response": "A pear."}]
    )
    for command in ("export", "merge"):
        ckpt(command, trial.model, "--output", tmp_path / command)
        exec((tmp_path / command / "README.md").read_text().partition("```python")[2].partition("```")[0], found := {})
        assert "pixel_values" in found["inputs"]
        assert found["model"](**found["inputs"]).logits.item() == pytest.approx(expected["score"], abs=1e-4)


JUDGE = "def judge(completion_ids, **columns):\n    return [sum(ids) % 7 for ids in completion_ids]\n"


@SLOW
def test_sampling_under_zero3_resumes_to_the_last_bit(given, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    args = ZERO3_OF_ALL | {
        "optim": "adamw_torch",
        "learning_rate": 3e-3,
        "max_steps": 4,
        "gradient_accumulation_steps": 1,
    }
    args |= {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 9}
    settings = {"on_policy": {"answers": 2, "max_new_tokens": 3, "judge": f"{tmp_path}/judge.py:judge"}}
    settings |= {"lora": {}, "train_vision": "projector", "eval_datasets": [given("Qwen3-VL").held_out]}
    assert_same_run(*train_twice(tmp_path, "dpo", given("Qwen3-VL"), args, slots=2, **settings))


@SLOW
def test_grpo_resumes_between_two_updates_on_a_batch(given, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    args = {"optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 4, "gradient_accumulation_steps": 1}
    args |= {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 9}
    settings = {"on_policy": {"answers": 3, "max_new_tokens": 3, "judge": f"{tmp_path}/judge.py:judge"}}
    run = functools.partial(run_here, tmp_path, given("Qwen3-VL"), args, "grpo", kl_beta=0.5, num_iterations=2)
    trial = run(**settings)
    unbroken = TrialFolder(shutil.copytree(trial.path, tmp_path / "unbroken"))
    rewind(trial, 3)
    saved_at = trial.checkpoint(3).stat().st_mtime_ns
    assert_same_run(run(**settings), unbroken)
    assert trial.checkpoint(3).stat().st_mtime_ns == saved_at, "the trial started again instead of resuming"
    assert [step["kl"] > 0 for step in logged(trial, "training")] == [False, True, True, True]


def test_a_merged_export_opens_with_the_processor_as_it_was_trained(given, tmp_path, monkeypatch):
    given = given("SmolVLM")
    trial = run_here(tmp_path, given, {"learning_rate": 0.5}, lora={}, processor_kwargs={"do_image_splitting": False})
    ckpt("merge", trial.model, "--output", tmp_path / "merged")
    for folder in (trial.model, tmp_path / "merged"):
        processor = AutoProcessor.from_pretrained(folder)
        assert not processor.image_processor.do_image_splitting
        assert not read_json(folder / "preprocessor_config.json")["do_image_splitting"]
    with torch.no_grad():
        models = open_published(tmp_path / "merged"), open_published(given.model)
        loss = dpo_loss(*models, given, [row(9, [3, 4])], processor)
    assert logged(trial, "validation")[-1]["eval_loss"] == pytest.approx(float(loss), rel=1e-3)

    ckpt("export", trial.model, "--output", tmp_path / "adapter")
    monkeypatch.chdir(tmp_path)
    random_image(0).save("picture.png")
    answers = []
    for name in ("adapter", "merged"):
        card = (tmp_path / name / "README.md").read_text()
        assert "pipeline_tag: image-text-to-text" in card
        exec(card.partition("```python")[2].partition("```")[0].replace("=64", "=4"), found := {})
        assert "pixel_values" in found["inputs"]
        answers.append(found["output"].tolist())
    assert answers[0] == answers[1]


@SLOW
@pytest.mark.parametrize(("first", "then"), [(False, "all"), ("all", False)])
def test_an_adapter_goes_on_with_another_part_of_the_encoder(given, tmp_path, first, then):
    given, args = given("Qwen3-VL"), {"learning_rate": 0.5}
    earlier = run_here(tmp_path / "first", given, args, lora={}, train_vision=first)
    later = run_here(tmp_path / "then", given, args, lora={}, train_vision=then, model_ckpt=str(earlier.model))
    start, result = (open_published(given.model, trial.model).merge_and_unload() for trial in (earlier, later))
    assert torch.equal(*(weights_of(vision_of(model)) for model in (start, result))) == (not then)
    with torch.no_grad():
        loss = dpo_loss(result, start, given, [row(9, [3, 4])])
    assert logged(later, "validation")[-1]["eval_loss"] == pytest.approx(float(loss), rel=1e-3)


@SLOW
@pytest.mark.parametrize(
    ("split", "settings", "cause"),
    [
        ({"parallelism_config": {"pp_size": 2}}, {}, r"cannot take images.*Remove `pp_size`"),
        ({"fsdp": True}, {"lora": {}, "train_vision": "projector"}, "which FSDP2 cannot make"),
    ],
)
def test_a_split_that_cannot_work_is_refused(given, tmp_path, split, settings, cause):
    with pytest.raises(InputError, match=cause):
        train(tmp_path / "run", "dpo", given("Gemma 3"), split, slots=2, **settings)


def test_a_named_reference_must_prepare_images_as_the_policy_does(given, tmp_path):
    own = given("SmolVLM")
    reference = shutil.copytree(own.model, tmp_path / "reference")
    trial = train_here(tmp_path / "alike", "dpo", own, {"max_steps": 1}, ref_model_name=str(reference))
    assert logged(trial, "training")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    processor = AutoProcessor.from_pretrained(reference)
    processor.image_processor.image_mean = [0.1, 0.2, 0.3]
    processor.save_pretrained(reference)
    with pytest.raises(InputError, match=r"The reference .* Their processors differ in: image_mean"):
        train_here(tmp_path / "other", "dpo", own, ref_model_name=str(reference))
