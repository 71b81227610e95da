import pytest
import torch

from detalign.models import head as chunked
from detalign.models.divergence import Lesson
from detalign.models.head import Head, chunked_head, logits_from, read_log_softmax
from tests.support.distillation import plain_divergence


def final(logits, scale, softcap):
    return softcap * torch.tanh(logits * scale / softcap) if softcap else logits * scale


@pytest.mark.parametrize("how", ["trained head", "frozen head", "the model's own head"])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize(
    ("ours", "theirs", "teacher_rows", "sampled_at", "temperature"),
    [((1.0, None), (1.0, None), 11, 1.0, 1.0), ((0.5, 1.5), (2.0, 3.0), 14, 0.7, 0.7), ((2, None), (1, 2), 9, 0.7, 2)],
)
def test_values_and_gradients_equal_those_of_full_logits(
    monkeypatch, how, beta, ours, theirs, teacher_rows, sampled_at, temperature
):
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 4 * 11)  # twelve chunks: some kept, some computed again
    torch.manual_seed(0)
    hidden = torch.randn(23, 6, requires_grad=True)
    weight, bias = (torch.randn(shape, requires_grad=how != "frozen head") for shape in ((11, 6), 11))
    states, layer = torch.randn(23, 9), (torch.randn(teacher_rows, 9), torch.randn(teacher_rows))
    targets, pull = torch.randint(11, (23,)), torch.randn(23)
    inputs = [tensor for tensor in (hidden, weight, bias) if tensor.requires_grad]
    student, teacher = final(hidden @ weight.T + bias, *ours), final(states @ layer[0].T + layer[1], *theirs)

    lesson = Lesson(logits_from(states, layer, Head(*theirs)), beta, temperature)
    head = Head(*ours, temperature=sampled_at, top1=True, lesson=lesson)
    if how == "the model's own head":
        values = read_log_softmax((student / sampled_at).log_softmax(1), targets, head)
    else:
        values = chunked_head(hidden, weight, bias, targets, head)

    torch.testing.assert_close(values[chunked.LOGP], (student / sampled_at).log_softmax(1)[range(23), targets])
    student, teacher = student[:, :teacher_rows], teacher[:, :11]
    expected = plain_divergence(student, teacher, beta, temperature)
    torch.testing.assert_close(values[chunked.DIVERGENCE], expected)
    torch.testing.assert_close(values[chunked.TOP1], (student.argmax(1) == teacher.argmax(1)).float())
    torch.testing.assert_close(values[chunked.FORWARD_KL], plain_divergence(student, teacher, 0))
    torch.testing.assert_close(values[chunked.REVERSE_KL], plain_divergence(student, teacher, 1))
    found = torch.autograd.grad(values[chunked.DIVERGENCE] @ pull, inputs, retain_graph=True)
    torch.testing.assert_close(found, torch.autograd.grad(expected @ pull, inputs))


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_under_bf16_no_logit_is_rounded_and_a_sure_teacher_gives_finite_values(beta, device):
    torch.manual_seed(0)
    hidden, weight, states, theirs = (torch.randn(rows, 8, device=device).bfloat16() for rows in (5, 50, 5, 50))
    states[0] *= 64  # most of its probabilities are 0 in fp32
    inputs = [hidden.float().requires_grad_(), weight.float().requires_grad_()]
    head = Head(lesson=Lesson(logits_from(states, (theirs, None), Head()), beta, 1.0))
    with torch.autocast(device, torch.bfloat16):
        found = chunked_head(*inputs, None, torch.arange(5, device=device), head)[chunked.DIVERGENCE]
    expected = plain_divergence(inputs[0] @ inputs[1].T, states.float() @ theirs.float().T, beta)
    torch.testing.assert_close(found, expected)
    for ours, wanted in zip(*(torch.autograd.grad(values.sum(), inputs) for values in (found, expected)), strict=True):
        assert (ours - wanted).norm() < 0.01 * wanted.norm()


def test_no_more_than_a_chunk_of_the_teachers_logits_is_computed_at_once(monkeypatch):
    monkeypatch.setitem(chunked.LOGITS_PER_CHUNK, "cpu", 4 * 11)
    teacher, sizes = torch.randn(100, 11), []

    def logits(rows):
        sizes.append(teacher[rows].numel())
        return teacher[rows].clone()

    hidden, weight = torch.randn(100, 6, requires_grad=True), torch.randn(11, 6, requires_grad=True)
    values = chunked_head(hidden, weight, None, torch.zeros(100).long(), Head(lesson=Lesson(logits, 1.0, 1.0)))
    values[chunked.DIVERGENCE].sum().backward()
    assert max(sizes) <= 4 * 11 < teacher.numel() < sum(sizes)  # the backward pass computed some again
