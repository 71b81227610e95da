"""An image's tokens and pixels are those of plain transformers, and the limits never cut into them."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image as pillow

from detalign.common.errors import InputError
from detalign.data.images.ids import images_in, model_ids
from detalign.data.images.image import Image
from detalign.data.images.processor import processor_of, save_processor
from detalign.data.tokenize.truncation import NO_ROOM_BESIDE_IMAGES
from tests.support.data import TAGGED, assistant, encoder, prepared, trl_template, user, write_rows
from tests.support.images import as_url, files_in, png, processor_folder, said, seeing_tokenizer, tokenizer_in
from tests.support.vision import random_image

TEMPLATES = {
    "SmolVLM": "smolvlm",
    "Qwen2.5-VL": "qwen2_5_vl",
    "Qwen3-VL": "qwen3_vl",
    "Qwen3.5": "qwen3_5_think",
    "Gemma 3": "gemma3",
    "Gemma 4": "gemma4",
    "Mistral 3": "mistral_medium_3_5",
    "LLaVA": "llava_next",
}


def text(words):
    return {"type": "text", "text": words}


def image(seed, *size):
    return {"type": "image", "image": as_url(png(seed, *size))}


def whole(example):
    return np.concatenate([example.prompt, example.answers[0].ids])


def only(row, tokenizer=None, kind="supervised", **how):
    from detalign.data.images.finding import ImageFinder
    from detalign.data.layouts.fields import Fields

    layout = "pairs" if "chosen" in row else "conversations"
    outcome = encoder(tokenizer or seeing_tokenizer(), kind, **how).encode(layout, Fields(row, ImageFinder()))
    return outcome.stored[0].example if outcome.stored else outcome.dropped[0]


CHAT = [
    user([text("Is "), image(0), text(" like "), image(1, 17, 40)]),
    assistant([text("Yes")]),
    user([image(2, 50, 20), text("And this?")]),
    assistant([text("No")]),
]


@pytest.mark.parametrize("family", TEMPLATES)
def test_tokens_and_pixels_are_those_of_plain_transformers(family):
    folder = processor_folder(family, trl_template(TEMPLATES[family]))
    tokenizer, processor = tokenizer_in(folder), transformers.AutoProcessor.from_pretrained(folder)

    def plain(messages, **how):
        return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **how)

    asked = plain(CHAT[:3], add_generation_prompt=True)["input_ids"][0].tolist()
    row = {"prompt": CHAT[:3], "chosen": "No", "rejected": "Yes"}
    prompt = only(row, tokenizer, "paired").prompt
    assert model_ids(prompt).tolist() == model_ids(only(row, tokenizer, "prompts").prompt).tolist() == asked
    assert (
        model_ids(whole(only(row, tokenizer, "paired", reward=True))).tolist() == plain(CHAT)["input_ids"][0].tolist()
    )

    supervised = only({"messages": CHAT}, tokenizer)
    assert model_ids(whole(supervised))[: len(asked)].tolist() == asked
    assert files_in(supervised.answers[0].ids) == [png(2, 50, 20)]
    trained = tokenizer.decode(supervised.answers[0].ids[supervised.answers[0].weights > 0].tolist())
    assert "Yes" in trained and "No" in trained and "this" not in trained

    expected, found = plain([user([image(1, 17, 40)])]), images_in(prompt)[1].image.inputs()
    assert set(expected) - set(found) <= {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}
    assert all(torch.equal(value, expected[name]) for name, value in found.items())


@pytest.mark.parametrize(
    ("family", "kwargs"),
    [
        ("SmolVLM", {"do_image_splitting": False}),
        ("Qwen3-VL", {"size": {"shortest_edge": 64, "longest_edge": 400}}),
        ("Gemma 3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
    ],
)
def test_processor_kwargs_change_the_tokens_and_are_saved(tmp_path, family, kwargs):
    folder, picture = processor_folder(family), Image.of_bytes(png(0, 64, 32))
    usual, changed = (tokenizer_in(folder, processor_kwargs=given) for given in ({}, kwargs))
    ids = processor_of(changed).ids(picture)
    assert len(ids) != len(processor_of(usual).ids(picture))
    changed.save_pretrained(tmp_path)
    save_processor(changed, tmp_path)
    assert model_ids(processor_of(tokenizer_in(tmp_path)).ids(picture)).tolist() == model_ids(ids).tolist()


def test_processor_kwargs_are_checked_and_are_part_of_an_images_identity():
    picture, folder = Image.of_bytes(png(0)), processor_folder()
    usual, other = (processor_of(tokenizer_in(folder, processor_kwargs=k)).ids(picture) for k in ({}, {"resample": 0}))
    assert model_ids(usual).tolist() == model_ids(other).tolist()
    assert usual.tolist() != other.tolist()
    with pytest.raises(InputError, match=r"no `max_pixel`\. Did you mean `max_pixels`"):
        processor_of(tokenizer_in(folder, processor_kwargs={"max_pixel": 9})).ids(picture)


def test_a_template_that_only_the_processor_has_serves_the_whole_trial(tmp_path):
    folder = Path(shutil.copytree(processor_folder(), tmp_path / "model"))
    own = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT[2:]}, {"messages": [user("Hi"), assistant("Yes")]}])
    data = prepared(rows, "sft", tokenizer := tokenizer_in(folder))
    assert tokenizer.chat_template == own
    assert said(data.train[1].prompt) == "user:Hi|assistant:"

    (tmp_path / "mine.jinja").write_text(TAGGED)
    with pytest.raises(InputError, match="line 1: it has an image, which the chat template would leave out"):
        prepared(rows, "sft", tokenizer_in(folder, chat_template=str(tmp_path / "mine.jinja")))


def test_ids_keep_their_images_or_fail():
    example = only({"messages": CHAT})
    ids = np.concatenate([np.array([1], np.int32), whole(example)[1:]])
    assert files_in(pickle.loads(pickle.dumps(ids))) == [png(0), png(1, 17, 40), png(2, 50, 20)]
    with pytest.raises(ValueError, match="lost their images"):
        model_ids(np.asarray(ids))
    with pytest.raises(ValueError, match="only a part of an image"):
        images_in(ids[: images_in(ids)[0].positions[-1]])


def test_an_answer_may_spell_the_placeholder():
    example = only({"prompt": CHAT[2:3], "chosen": "<|image_pad|>", "rejected": "No"}, kind="paired")
    assert said(example.answers[0].ids).startswith("<|image_pad|>")
    assert example.answers[0].weights.all()


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_no_limit_cuts_into_an_image_or_drops_one_that_an_answer_is_about(train_on):
    tokenizer = tokenizer_in(processor_folder("Mistral 3"))  # which has other tokens inside an image
    messages = [user("Hello there"), assistant("Hi"), user([image(0), text("What is it, then?")]), *CHAT[1:]]
    longest, seen = len(whole(only({"messages": messages}, tokenizer))), set()
    for limit in range(8, longest + 1, 2):
        if isinstance(example := only({"messages": messages}, tokenizer, limits=[limit], train_on=train_on), str):
            continue
        ids, files = whole(example), files_in(whole(example))
        trained = tokenizer.decode(example.answers[0].ids[example.answers[0].weights > 0].tolist())
        assert len(ids) <= limit
        assert files == [png(0), png(2, 50, 20)][: len(files)]
        assert len(files) >= ("Yes" in trained) + ("No" in trained)
        seen.add(len(files))
    assert seen >= {1, 2}

    row = {"prompt": messages[:-1], "chosen": "No", "rejected": "Yes"}
    found = [only(row, tokenizer, "paired", limits=[None, limit]) for limit in range(8, longest, 3)]
    assert {one if isinstance(one, str) else len(images_in(one.prompt)) for one in found} == {NO_ROOM_BESIDE_IMAGES, 2}


def saved(picture, kind="PNG", **how):
    picture.save(file := io.BytesIO(), kind, **how)
    return np.asarray(Image.of_bytes(file.getvalue()).decode()).astype(int)


def test_files_are_decoded_as_a_viewer_shows_them():
    picture = random_image(0)
    rgb, grey = np.asarray(picture), np.asarray(picture.convert("L"))
    turned = pillow.Exif()
    turned[0x0112] = 6
    assert (saved(picture.transpose(pillow.Transpose.ROTATE_90), exif=turned) == rgb).all()
    assert (saved(picture.quantize(), "GIF") == rgb).all()
    assert (saved(picture.convert("CMYK"), "TIFF") == rgb).all()
    assert abs(saved(picture.convert("CMYK"), "JPEG", quality=100) - rgb).max() <= 4
    assert (saved(picture.convert("L")) == grey[..., None]).all()
    for kind in ("PNG", "TIFF"):
        assert (saved(pillow.fromarray(grey.astype(np.uint16) * 257), kind) == grey[..., None]).all()
    assert (saved(pillow.fromarray(grey.astype(np.float32) / 255), "TIFF") == grey[..., None]).all()
    assert (saved(pillow.new("RGBA", (2, 2), (0, 0, 0, 0)), "WEBP", lossless=True) == 255).all()
    assert (saved(pillow.new("LA", (2, 2), (0, 128))) == 127).all()
    assert (saved(pillow.new("P", (2, 2), 0), transparency=0) == 255).all()
