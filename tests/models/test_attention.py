"""The CPU back end on rows whose branches are several blocks of queries long."""

import pytest
import torch

from detalign.models.attention import Rule, attend
from tests.support.scoring import long_row


def attend_alone(query, key, value, rule):
    """One sequence, as the textbook has it."""
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = query @ key.mT * rule.scale
    if rule.softcap:
        scores = rule.softcap * torch.tanh(scores / rule.softcap)
    sees = torch.ones(scores.shape[2:], dtype=torch.bool).tril().triu(1 - (rule.window or 10_000))
    return (scores.masked_fill(~sees, -torch.inf).softmax(-1) @ value).transpose(1, 2)


@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (6, 2), (5, 1)])
@pytest.mark.parametrize(
    "rule", [Rule(0.3), Rule(0.3, window=1), Rule(0.3, window=100), Rule(0.3, window=300, softcap=1.0)], ids=str
)
def test_outputs_and_gradients_equal_those_of_each_sequence_alone(heads, key_heads, rule):
    torch.manual_seed(0)
    row = long_row(seed=heads)
    states = [torch.randn(1, n, row.length, 8, dtype=torch.float64) for n in (heads, key_heads, key_heads)]
    states = [tensor.requires_grad_() for tensor in states]
    packed = attend(*states, row, rule)
    found = torch.cat([packed[:, places] for places in row.places], 1)
    expected = torch.cat([attend_alone(*(s[:, :, places] for s in states), rule) for places in row.places], 1)
    torch.testing.assert_close(found.float(), expected.float())
    pull = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(output, states, pull) for output in (found, expected)), strict=True):
        torch.testing.assert_close(ours.float(), theirs.float())
