"""The vision encoder in the memory estimate, beside what torch really holds."""

import dataclasses

import pytest
import torch
from transformers import AutoConfig

from detalign.config.sections import Lora
from detalign.models.classes import empty_model
from detalign.models.memory.estimate import estimate
from detalign.models.memory.setting import MemorySettings, TokenCounts
from detalign.models.memory.shape import shape_of_model
from detalign.models.vision.sizes import ImageLoad

# One image of 16 tokens, which the encoder reads as 256 patches.
SETTING = MemorySettings(False, False, 1, TokenCounts(32, 32, 32, 0.25), images=ImageLoad(0.5, 16))
VISION = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 6, "num_attention_heads": 2}
TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}


@pytest.fixture(scope="module")
def model():
    config = AutoConfig.for_model("idefics3", vision_config=VISION, text_config=TEXT, scale_factor=4)
    return empty_model(config, reward=False)


def memory(model, **changes):
    return estimate(shape_of_model(model), dataclasses.replace(SETTING, **changes))


def test_only_the_trained_part_has_an_optimizers_state(model):
    def count(module):
        return sum(weight.numel() for weight in module.parameters())

    encoder, projector = count(model.model.vision_model), count(model.model.connector)
    for trained, frozen in ((False, encoder + projector), ("projector", encoder), ("all", 0)):
        assert memory(model, train_vision=trained).optimizer == 8 * (count(model) - frozen)
    text, both = (memory(model, lora=Lora(r=4), train_vision=trained).optimizer for trained in (False, "projector"))
    assert both - text == 8 * 4 * (16 * 64 + 32)


def test_a_trained_encoders_activations_are_what_autograd_keeps(model):
    encoder, kept = type(model.model.vision_model.encoder)(model.config.vision_config), {}

    def keep(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        encoder(torch.randn(1, 256, 64, requires_grad=True))
    more = memory(model, train_vision="all").activations - memory(model, train_vision="projector").activations
    assert more == pytest.approx(sum(tensor.untyped_storage().nbytes() for tensor in kept.values()), rel=0.05)


def test_a_frozen_encoders_features_fill_their_cache_on_the_host(model):
    few, many = (ImageLoad(0.5, 16, total) for total in (1000, 10**9))
    assert memory(model, images=few).peak - memory(model).peak == 1000 * 32 * 4
    assert memory(model, images=many).peak - memory(model).peak == 2**29
    on_a_gpu = memory(model, gpu=True, images=many)
    assert (on_a_gpu.host, on_a_gpu.peak) == (2**29, memory(model, gpu=True).peak)
    for other in ({"train_vision": "projector"}, {"sharding": "zero3"}):
        assert memory(model, images=many, **other) == memory(model, **other)
