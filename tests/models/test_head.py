import peft
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from detalign.models import head as chunked
from detalign.models.head import Head, chunked_head
from detalign.models.projection import fp32_linear
from tests.support.models import tiny_model
from tests.support.scoring import scorer_for


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("with_bias", [True, False])
@pytest.mark.parametrize(("scale", "softcap"), [(1.0, None), (0.5, 1.5)])
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_values_and_gradients_equal_those_of_full_logits(monkeypatch, trained, with_bias, scale, softcap, temperature):
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 3 * 11)  # eight chunks: some kept, some computed again
    torch.manual_seed(0)
    hidden = torch.randn(23, 6, requires_grad=True)
    weight = torch.randn(11, 6, requires_grad=trained)
    bias = torch.randn(11, requires_grad=trained) if with_bias else None
    targets, pull = torch.randint(11, (23,)), torch.randn(23)
    inputs = [tensor for tensor in (hidden, weight, bias) if tensor is not None and tensor.requires_grad]

    logits = (hidden @ weight.T + (bias if with_bias else 0)) * scale
    probabilities = ((softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature).softmax(1)
    expected = probabilities[range(23), targets].log()
    logps, top1, squares = chunked_head(hidden, weight, bias, targets, Head(scale, softcap, temperature, True, True))

    torch.testing.assert_close(logps, expected)
    torch.testing.assert_close(top1, (probabilities.argmax(1) == targets).float())
    torch.testing.assert_close(squares, probabilities.square().sum(1).log())
    torch.testing.assert_close(torch.autograd.grad(logps @ pull, inputs), torch.autograd.grad(expected @ pull, inputs))


@pytest.mark.parametrize("in_chunks", [True, False])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_logits_are_not_rounded_under_bf16(device, in_chunks):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).bfloat16().float().requires_grad_() for shape in ((5, 8), (50, 8), 50)]
    hidden, weight, bias = inputs
    with torch.autocast(device, torch.bfloat16):
        if in_chunks:
            logps = chunked_head(hidden, weight, bias + 100, torch.arange(5, device=device), Head())[0]
        else:
            logps = fp32_linear(hidden[None], weight, bias + 100)[0].log_softmax(1).diagonal()
    expected = (hidden @ weight.T + (bias + 100)).log_softmax(1).diagonal()
    torch.testing.assert_close(logps, expected)
    for found, wanted in zip(*(torch.autograd.grad(values.sum(), inputs) for values in (logps, expected)), strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("kind", ["reward", "lora on the head"])
def test_nor_are_rewards_or_the_logits_of_a_models_own_forward(kind):
    model = tiny_model(tie_word_embeddings=False, num_labels=1)
    if kind == "reward":
        model = AutoModelForSequenceClassification.from_config(model.config)
    else:
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))
    scorer = scorer_for(model.bfloat16(), dtype=torch.bfloat16)
    assert scorer.layout.packed == (kind == "reward")
    with scorer.own_attention():
        logits = model(torch.arange(3, 43).view(10, 4)).logits
    assert (logits != logits.bfloat16()).float().mean() > 0.8
