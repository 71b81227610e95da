import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from detalign.models.adapters.lora import measure_dora_magnitudes
from detalign.models.adapters.lora_sum import round_lora_sums_once
from detalign.models.loading.quantization import keep_training_kernels
from detalign.runtime.distributed.placement import Placement
from tests.support.models import tiny_model

BF16 = Placement(torch.device("cpu"), torch.bfloat16, torch.bfloat16)
IDS = torch.arange(3, 123).view(4, 30)
ARCHITECTURES = ["llama", "qwen2", "gpt2"]  # without a bias, with one, and with transposed weights


def adapted(architecture, size, dtype):
    """The base's values are the same in both dtypes."""
    base = tiny_model(architecture).bfloat16().to(dtype)
    config = peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=architecture == "gpt2", lora_alpha=24)
    model, generator = peft.get_peft_model(base, config).eval(), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_" in name or name.endswith("bias"):
            scale = size if "lora_B" in name else 0.1
            weight.data = (torch.randn(weight.shape, generator=generator) * scale).bfloat16().to(weight.dtype)
    return model


def in_bf16(model, function):
    with torch.autocast("cpu", torch.bfloat16):
        return function(model)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_and_gradients_are_as_near_to_fp32_as_pefts(architecture):
    exact, theirs, ours = (adapted(architecture, 0.03, dtype) for dtype in (torch.float32, *[torch.bfloat16] * 2))
    round_lora_sums_once(ours, BF16)

    def results(model):
        logits = model(IDS).logits.float()
        gradients = torch.autograd.grad(logits.logsumexp(2).sum(), [w for w in model.parameters() if w.requires_grad])
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    for wanted, plain, found in zip(results(exact), in_bf16(theirs, results), in_bf16(ours, results), strict=True):
        assert (found - wanted).norm() < min(1.2 * (plain - wanted).norm(), 0.03 * wanted.norm())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_in_fp32_they_are_pefts(architecture):
    theirs, ours = (adapted(architecture, 0.03, torch.float32) for _ in range(2))
    round_lora_sums_once(ours, Placement(torch.device("cpu"), torch.float32, torch.float32))

    def results(model):
        logits, trained = model(IDS).logits, [w for w in model.parameters() if w.requires_grad]
        gradients = torch.autograd.grad(logits.logsumexp(2).mean(), trained)
        with model.disable_adapter():
            return logits, gradients, model(IDS).logits

    torch.testing.assert_close(results(ours), results(theirs))


def test_an_adapters_bias_is_scaled_in_bf16_too():
    config = peft.LoraConfig(target_modules=["q_proj"], lora_alpha=24, lora_bias=True)
    model = peft.get_peft_model(tiny_model("qwen2").bfloat16(), config).eval()
    layer, zeros = model.base_model.model.model.layers[0].self_attn.q_proj, torch.zeros(2, 32, dtype=torch.bfloat16)
    torch.nn.init.ones_(layer.lora_B["default"].bias)
    round_lora_sums_once(model, BF16)
    assert in_bf16(layer, lambda layer: layer(zeros)).float().mean().item() == pytest.approx(24 / 8, rel=0.01)


def test_an_adapter_too_small_for_bf16s_steps_still_has_its_whole_effect_on_average():
    exact, theirs, ours = (adapted("llama", 1e-4, dtype) for dtype in (torch.float32, *[torch.bfloat16] * 2))
    round_lora_sums_once(ours, BF16)
    inputs = torch.randn(4096, 32, generator=torch.Generator().manual_seed(0)).bfloat16()

    def effect(model):
        layer = model.base_model.model.model.layers[0].mlp.up_proj
        given = inputs.to(layer.base_layer.weight.dtype)
        with model.disable_adapter():
            before = layer(given).float()
        return (layer(given).float() - before).flatten()

    wanted = effect(exact)
    kept = [(in_bf16(model, effect) @ wanted / wanted.square().sum()).item() for model in (theirs, ours)]
    assert kept[0] < 0.7
    assert torch.equal(effect(ours), in_bf16(ours, effect))
    assert kept[1] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_new_adapter_equals_its_reference_to_the_last_bit(architecture):
    model = adapted(architecture, 0.0, torch.bfloat16)
    round_lora_sums_once(model, BF16)
    policy = in_bf16(model, lambda one: one(IDS).logits)
    with model.disable_adapter():
        assert torch.equal(in_bf16(model, lambda one: one(IDS).logits), policy)


@pytest.mark.parametrize("kind", ["dora", "load_in_4bit", "load_in_8bit"])
def test_so_does_one_whose_base_layer_rounds_by_itself(tmp_path, kind):
    tiny_model(hidden_size=64).save_pretrained(tmp_path)
    quantized = {} if kind == "dora" else {"quantization_config": BitsAndBytesConfig(**{kind: True})}
    base = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, **quantized)
    keep_training_kernels(base)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["up_proj"], use_dora=kind == "dora"))
    measure_dora_magnitudes(model)
    layer = base.model.layers[0].mlp.up_proj
    down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
    inputs, direction = torch.randn(4096, 64).bfloat16(), torch.randn(up.shape) * 1e-4

    def share_kept(model):
        up.data.zero_()
        before = layer(inputs)
        up.data.copy_(direction)
        torch.clear_autocast_cache()
        with torch.autocast("cpu", enabled=False):
            wanted = (inputs.float() @ down.T @ up.T).flatten()
        after = layer(inputs)
        (gradient,) = torch.autograd.grad(after.sum(), up)
        return before, gradient, ((after.bfloat16() - before).flatten().float() * wanted).sum() / wanted.square().sum()

    unchanged, gradient, by_peft = in_bf16(model, share_kept)
    round_lora_sums_once(model, BF16)
    found = in_bf16(model, share_kept)
    assert torch.equal(found[0], unchanged.bfloat16())
    torch.testing.assert_close(found[1], gradient, rtol=0.02, atol=0)
    assert by_peft < 0.7
    assert found[2].item() == pytest.approx(1, abs=0.05)
