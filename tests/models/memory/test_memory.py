"""Each term of the estimate against tensors that really exist. benchmarks/fit.py holds the total against real peaks."""

import dataclasses

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from detalign.config.sections import Lora
from detalign.methods.records import Answer, Example
from detalign.models.attention.choice import CPU_KERNEL
from detalign.models.forward import BatchLayout, accept_batches
from detalign.models.memory.advice import ways_that_fit
from detalign.models.memory.estimate import estimate
from detalign.models.memory.setting import FrozenShape, MemorySettings, TokenCounts
from detalign.models.memory.shape import shape_of
from detalign.models.scorer import Scorer
from detalign.models.stages.stage_plan import plan_stages
from detalign.runtime.distributed.placement import Placement
from tests.support.models import ARCHITECTURES, tiny_model

TOKENS = 192
PLAIN = MemorySettings(gpu=False, half=False, slots=1, load=TokenCounts(TOKENS, TOKENS, TOKENS, 2 / 3))
WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 8}


def given(**changes):
    return dataclasses.replace(PLAIN, **changes)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_weights_and_adams_state_are_counted_for_every_architecture(architecture):
    model = tiny_model(architecture)
    memory = estimate(shape_of(model.config, reward=False), PLAIN)
    assert memory.weights == sum(weight.nbytes for weight in model.parameters())
    assert memory.optimizer == 2 * memory.weights


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("gpt2", {"target_modules": "all-linear"}),
        ("qwen3", {"target_modules": ["q_proj", "mlp.down_proj"]}),
        ("qwen3", {"target_modules": r".*\.1\..*_proj"}),
    ],
)
def test_an_adapter_is_as_large_as_peft_makes_it(architecture, settings):
    model = tiny_model(architecture)
    memory = estimate(shape_of(model.config, reward=False), given(lora=Lora(r=4, **settings)))
    trained, _ = get_peft_model(model, LoraConfig(r=4, **settings)).get_nb_trainable_parameters()
    assert memory.optimizer == 8 * trained


def test_a_quantized_base_is_as_large_as_bitsandbytes_makes_it(tmp_path):
    (model := tiny_model("qwen2", **WIDE)).save_pretrained(tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    quantized = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    setting = given(lora=Lora(target_modules=["none"]), quantization="nf4")
    unpacked_for_a_moment = 128 * 384 * 4
    stored = estimate(shape_of(model.config, reward=False), setting).weights - unpacked_for_a_moment
    assert stored == pytest.approx(sum(weight.nbytes for weight in quantized.parameters()), rel=0.04)


def kept_for_backward(model, autocast):
    accept_batches(model)
    scorer = Scorer(model.train(), Placement(torch.device("cpu"), autocast or torch.float32))
    assert scorer.use(BatchLayout(CPU_KERNEL))
    ids = torch.arange(TOKENS, dtype=torch.int32).remainder(100).view(3, -1).numpy()
    batch = scorer.batch([Example(ids[0], (Answer.trained(ids[1]), Answer.trained(ids[2])))])
    kept = {}

    def keep(tensor):
        if TOKENS in tensor.shape or tensor.dim() == 4 or tensor.shape[:1] == (2 * TOKENS,):  # no weight has that size
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        scorer(batch)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


@pytest.mark.parametrize(
    ("architecture", "lora", "half"),
    [("llama", None, False), ("llama", None, True), ("qwen3", Lora(r=4), False), ("llama", Lora(r=4), True)],
)
def test_activations_are_what_autograd_keeps(architecture, lora, half):
    model = tiny_model(architecture, **WIDE)
    memory = estimate(shape_of(model.config, reward=False), given(lora=lora, half=half))
    if lora:
        model = get_peft_model(model.bfloat16() if half else model, LoraConfig(r=4, target_modules="all-linear"))
    assert memory.activations == pytest.approx(kept_for_backward(model, torch.bfloat16 if half else None), rel=0.15)


def test_zero_divides_what_its_paper_says(llama_3):
    """arXiv 1910.02054, figure 1: 2 bytes of weights, 2 of gradients and 12 of optimizer a parameter."""
    shape = shape_of(llama_3[70], reward=False)
    assert shape.parameters == 70_553_706_496
    for sharding, each in {"zero1": 2 + 2 + 12 / 64, "zero2": 2 + 14 / 64, "zero3": 16 / 64}.items():
        memory = estimate(shape, given(gpu=True, half=True, slots=64, checkpointing=True, sharding=sharding))
        buffers = memory.peak - each * shape.parameters
        assert 0 < buffers < 9 * 2**30


def test_offloading_moves_bytes_to_the_host_and_a_live_reference_costs_a_model(llama_3):
    shape = shape_of(llama_3[8], reward=False)
    zero2 = given(gpu=True, half=True, slots=4, checkpointing=True, sharding="zero2")
    reference = (FrozenShape(is_base=True),)
    plain, offloaded, live = (
        estimate(shape, dataclasses.replace(zero2, **change))
        for change in ({}, {"offload_optimizer": True}, {"frozen": reference})
    )
    assert (offloaded.optimizer, offloaded.host) == (0, 16 * shape.parameters / 4)
    assert live.peak - plain.peak == 2 * shape.parameters
    adapter = dataclasses.replace(zero2, lora=Lora())
    assert estimate(shape, dataclasses.replace(adapter, frozen=reference)) == estimate(shape, adapter)


def test_every_frozen_model_counts_at_its_own_size(llama_3):
    small, large = (shape_of(llama_3[size], reward=False) for size in (8, 70))
    teacher, quantized = FrozenShape(large, teaches=True), FrozenShape(large, teaches=True, quantization="nf4")

    def more_weights(*frozen, **changes):
        setting = given(gpu=True, half=True, **changes)
        return estimate(small, dataclasses.replace(setting, frozen=frozen)).weights - estimate(small, setting).weights

    assert more_weights(teacher) == 2 * large.parameters  # beside a policy and a reference in fp32
    assert more_weights(teacher, FrozenShape()) == 2 * large.parameters + 4 * small.parameters
    whole_head = 2 * large.vocabulary * large.hidden
    assert more_weights(teacher, slots=8, sharding="zero3") == 2 * large.parameters / 8 + whole_head
    assert more_weights(quantized, slots=8, sharding="zero3") == pytest.approx(0.56 * large.parameters, rel=0.02)
    assert more_weights(teacher, slots=4, pp=4) == pytest.approx(2 * large.parameters / 4, rel=0.1)

    adapter = given(gpu=True, half=True, lora=Lora())
    scored_before = estimate(small, dataclasses.replace(adapter, frozen=(FrozenShape(large, stays=False),)))
    assert scored_before.weights == estimate(small, adapter).weights
    assert scored_before.peak == pytest.approx(2 * large.parameters, rel=0.02)
    (way, _), *_ = ways_that_fit(small, dataclasses.replace(adapter, frozen=(teacher,)), 80 * 2**30)
    assert way.changes == {"hyperparameters.teacher_quantization": "nf4"}


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_a_stage_has_the_weights_that_its_rank_holds(architecture):
    model = tiny_model(architecture, num_hidden_layers=5)
    plan = plan_stages(model.config, False, 3, model.config.vocab_size)
    for stage, shape in enumerate(shape_of(model.config, reward=False).stages(3)):
        away = tuple(f"{name}." for name in plan.elsewhere(stage))
        held = {weight for name, weight in model.named_parameters(remove_duplicate=False) if not name.startswith(away)}
        assert shape.parameters == pytest.approx(sum(map(torch.numel, held)), abs=model.config.hidden_size)


def test_a_stage_keeps_the_activations_of_the_micro_batches_in_flight(llama_3):
    shape = shape_of(llama_3[70], reward=False)
    whole, few, many = (
        estimate(shape, given(gpu=True, half=True, slots=pp, pp=pp, accumulation=accumulation))
        for pp, accumulation in ((1, 1), (8, 1), (8, 8))
    )
    assert few.optimizer == pytest.approx(whole.optimizer / 8, rel=0.15)
    assert few.activations < whole.activations / 4
    assert many.activations == pytest.approx(whole.activations, rel=0.15)
