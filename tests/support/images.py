"""Rows with images, and tokenizers that can see, with no weights."""

import base64
import functools
import io
import tempfile

from detalign.data.images.ids import images_in, readable
from detalign.data.tokenize.tokenizer import read_tokenizer, set_up
from detalign.methods import parse_hyperparameters
from tests.support.data import prepared, write_rows
from tests.support.vision import random_image, seeing_processor

_FOLDERS = []


def png(seed, width=32, height=24):
    random_image(seed, width, height).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def as_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def write_images(folder, count):
    """0.png, 1.png and so on."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        (folder / f"{seed}.png").write_bytes(png(seed))


@functools.cache
def processor_folder(family="Qwen3-VL", template=None):
    processor = seeing_processor(family)
    if template:
        processor.chat_template = processor.tokenizer.chat_template = template
    _FOLDERS.append(tempfile.TemporaryDirectory())
    processor.save_pretrained(_FOLDERS[-1].name)
    return _FOLDERS[-1].name


def tokenizer_in(folder, **settings):
    hp = parse_hyperparameters("dpo", {"model": "unused", "datasets": ["unused.jsonl"]} | settings)
    return set_up(read_tokenizer(str(folder), None, False), hp)


@functools.cache
def seeing_tokenizer():
    return tokenizer_in(processor_folder())


def read_seeing(folder, rows, method="dpo", source=(), **settings):
    """Rows, or a file, as one source."""
    path = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else str(rows)
    return prepared({"path": path, **dict(source)}, method, seeing_tokenizer(), **settings)


def files_in(ids):
    """The bytes of each image."""
    return [placed.image.image.read() for placed in images_in(ids)]


def said(ids):
    """The text, with `@` for each image."""
    text = readable(ids, seeing_tokenizer()).replace("<|im_start|>", "").replace("<|im_end|>\n", "|")
    return text.replace("<|vision_start|>[an image of 12 tokens]<|vision_end|>", "@").replace("\n", ":")
