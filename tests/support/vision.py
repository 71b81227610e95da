"""Shrunk models that see images, each with its family's real processor. An image takes from 4 to 70 tokens."""

import copy
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers as tf
from PIL import Image

from tests.support import families
from tests.support.models import small_tokenizer

# IMAGE stands for what the family's own template writes for an image.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class SeeingFamily(NamedTuple):
    family: families.Family
    processor: Callable
    """Given the tokenizer."""
    placeholder: str
    tokens: dict
    """By the names that the tokenizer has for them."""
    ids: dict
    """The config's keys for token ids, each with its token."""
    config: dict = {}


def _qwen(model_type, text, vision):
    sizes = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 16 * 16, "longest_edge": 40 * 40}}
    images, videos = tf.Qwen2VLImageProcessor, tf.Qwen3VLVideoProcessor
    kind = tf.Qwen2_5_VLProcessor if model_type == "qwen2_5_vl" else tf.Qwen3VLProcessor
    tokens = {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    }
    return SeeingFamily(
        families.Family(model_type, text, {"vision_config": {"patch_size": 4} | vision}),
        lambda tokenizer: kind(images(**sizes), tokenizer, videos()),
        "<|vision_start|><|image_pad|><|vision_end|>",
        tokens,
        {f"{name}_id": token for name, token in tokens.items()},
    )


def _gemma4(text):
    tokens = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
    tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    vision = {"patch_size": 2, "position_embedding_size": 128}
    return SeeingFamily(
        families.Family(
            "gemma4", families.FAMILIES["Gemma 4"].text | text, {"vision_config": vision, "audio_config": {}}
        ),
        lambda tokenizer: tf.Gemma4Processor(
            tf.Gemma4AudioFeatureExtractor(),
            tf.Gemma4ImageProcessor(patch_size=2, max_soft_tokens=70),
            tokenizer,
            tf.Gemma4VideoProcessor(),
        ),
        "<|image|>",
        tokens,
        {f"{name}_id": tokens[name] for name in ("image_token", "video_token", "audio_token")},
    )


_MROPE = {"rope_parameters": families.FAMILIES["Qwen3-VL"].text["rope_parameters"]}
_PARTIAL_MROPE = {"head_dim": 32, "rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.25}}
_SQUARE = {"image_size": 16, "patch_size": 4}
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

SEEING = {
    "SmolVLM": SeeingFamily(
        families.Family("idefics3", towers={"vision_config": _SQUARE}),
        lambda tokenizer: tf.Idefics3Processor(
            tf.Idefics3ImageProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 16}), tokenizer, 4
        ),
        "<image>",
        {
            f"token_{number}": token
            for number, token in enumerate(
                ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]
            )
        },
        {"image_token_id": "<image>"},
    ),
    "Qwen2.5-VL": _qwen(
        "qwen2_5_vl",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]}},
        {"window_size": 16, "depth": 2, "fullatt_block_indexes": [1]},
    ),
    "Qwen3-VL": _qwen("qwen3_vl", _MROPE, {"depth": 2, "deepstack_visual_indexes": [0, 1]}),
    "Qwen3.5": _qwen("qwen3_5", _PARTIAL_MROPE, {}),
    "Gemma 3": SeeingFamily(
        families.FAMILIES["Gemma 3"]._replace(towers={"vision_config": _SQUARE | {"vision_use_head": False}}),
        lambda tokenizer: tf.Gemma3Processor(
            tf.Gemma3ImageProcessor(size={"height": 16, "width": 16}), tokenizer, image_seq_length=16
        ),
        "<start_of_image>",
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        {"image_token_index": "<image_soft_token>"},
        {"mm_tokens_per_image": 16},
    ),
    "Gemma 4": _gemma4({}),
    "Gemma 4, large": _gemma4({"use_bidirectional_attention": "vision"}),
    "Mistral 3": SeeingFamily(
        families.Family("mistral3", towers={"vision_config": {"image_size": 32, "patch_size": 4}}),
        lambda tokenizer: tf.PixtralProcessor(
            tf.PixtralImageProcessor(size={"longest_edge": 32}, patch_size=4), tokenizer, 4, 2
        ),
        "[IMG]",
        {"token_0": "[IMG]", "token_1": "[IMG_BREAK]", "token_2": "[IMG_END]"},
        {"image_token_index": "[IMG]"},
    ),
    "LLaVA": SeeingFamily(
        families.Family("llava", towers={"vision_config": _SQUARE | {"num_hidden_layers": 2}}),
        lambda tokenizer: tf.LlavaProcessor(
            tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
            tokenizer,
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        ),
        "<image>",
        {"image_token": "<image>"},
        {"image_token_index": "<image>"},
    ),
}


def seeing_processor(name):
    seeing = SEEING[name]
    with tempfile.TemporaryDirectory() as folder:
        small_tokenizer().save_pretrained(folder)
        tokenizer = tf.AutoTokenizer.from_pretrained(folder, extra_special_tokens=seeing.tokens)
    processor = seeing.processor(tokenizer)
    processor.chat_template = tokenizer.chat_template = _TEMPLATE.replace("IMAGE", seeing.placeholder)
    return processor


def save_seeing_model(folder, name="SmolVLM", **changes):
    """Writes a random model of that family with its processor, and returns the folder. `changes` are the text's."""
    seeing, processor = SEEING[name], seeing_processor(name)
    ids = {key: processor.tokenizer.convert_tokens_to_ids(token) for key, token in seeing.ids.items()}
    config = families.config_of(seeing.family, len(processor.tokenizer), ids | copy.deepcopy(seeing.config), **changes)
    model = families.random_model(config, name)
    with torch.no_grad():
        for weight in model.parameters():  # Gemma 3's projection starts at zero, which would hide the image
            weight += 0.1 * torch.randn_like(weight) * (not weight.any())
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def random_image(seed, width=32, height=24):
    """Patches of colour, which still differ after any resizing."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def with_answer(inputs, answer):
    """What a processor made of one prompt, with more ids after it."""
    more = {"input_ids": answer, "attention_mask": [1] * len(answer)}
    more |= dict.fromkeys(("token_type_ids", "mm_token_type_ids"), [0] * len(answer))
    return {name: torch.cat([x, torch.tensor([more[name]])], 1) if name in more else x for name, x in inputs.items()}
