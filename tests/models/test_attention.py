"""The kernels on rows whose branches are several blocks of queries long."""

import pytest
import torch

from detalign.models.attention import varlen
from detalign.models.attention.dense import Dense
from detalign.models.attention.kernel import AttentionOptions
from detalign.models.attention.sdpa import Sdpa
from detalign.models.attention.shared_keys import keys_by_span
from detalign.packing.batch import PackedRow
from tests.support.scoring import long_row
from tests.support.varlen_contract import plain_varlen_attn

OPTIONS = [AttentionOptions(0.3), AttentionOptions(0.3, window=1), AttentionOptions(0.3, window=100)]
CAPPED = AttentionOptions(0.3, window=300, softcap=1.0)
HEADS = [(2, 2), (6, 2), (5, 1)]


def attend_alone(query, key, value, options):
    """One sequence, as the textbook has it."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    sees = torch.ones(scores.shape[1:], dtype=torch.bool).tril().triu(1 - (options.window or 10_000))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value)


def assert_as_alone(kernel, heads, key_heads, options, sizes=(8, 8)):
    torch.manual_seed(0)
    row = long_row(seed=heads)
    shapes = (heads, sizes[0]), (key_heads, sizes[0]), (key_heads, sizes[1])
    states = [torch.randn(n, row.length, size, dtype=torch.float64).transpose(0, 1) for n, size in shapes]
    states = [tensor.requires_grad_() for tensor in states]
    packed = kernel(*states, row, options)
    found = torch.cat([packed[indices] for indices in row.token_indices])
    expected = torch.cat([attend_alone(*(s[indices] for s in states), options) for indices in row.token_indices])
    torch.testing.assert_close(found.float(), expected.float())
    weights = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(out, states, weights) for out in (found, expected)), strict=True):
        torch.testing.assert_close(ours.float(), theirs.float())


@pytest.mark.parametrize(("heads", "key_heads"), HEADS)
@pytest.mark.parametrize("options", [*OPTIONS, CAPPED], ids=str)
def test_outputs_and_gradients_equal_those_of_each_sequence_alone(heads, key_heads, options):
    assert_as_alone(Sdpa(), heads, key_heads, options)


def test_so_do_those_of_the_dense_attention_that_the_probe_trusts():
    assert_as_alone(Dense(), 2, 1, CAPPED)


@pytest.mark.parametrize(
    ("heads", "options", "sizes"), list(zip(HEADS, OPTIONS, [(8, 8), (6, 6), (12, 8)], strict=True)), ids=str
)
def test_varlen_is_given_inputs_that_its_contract_makes_right(monkeypatch, heads, options, sizes):
    monkeypatch.setattr(varlen, "varlen_attn", plain_varlen_attn)
    assert_as_alone(varlen.Varlen(), *heads, options, sizes)


def test_a_key_that_many_answers_share_gets_their_gradients_summed_in_fp32():
    row = PackedRow([torch.tensor([0, answer], dtype=torch.int32).numpy() for answer in range(1, 513)])
    keys = torch.zeros(row.length, 1, 8, dtype=torch.bfloat16, requires_grad=True)
    keys_by_span(keys, row).sum().backward()
    assert keys.grad[0].tolist() == [[512] * 8]  # in bf16, 256 + 1 is 256
