"""The CUDA back end. Without a GPU its masks and its forward arithmetic are tested, but not its kernels."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from detalign.models import flex
from detalign.models.attention import Rule, attend
from tests.support.models import tiny_model
from tests.support.plain import random_pairs, token_logps
from tests.support.scoring import examples_of, long_row, scorer_for


@pytest.mark.parametrize("window", [None, 50, 300])
@pytest.mark.parametrize("seed", range(4))
def test_blocks_that_are_skipped_are_empty_and_blocks_that_are_not_masked_are_full(seed, window):
    row = long_row(seed)
    sees = np.zeros((row.length, row.length), bool)
    for places in [*row.places, np.arange(row.useful, row.length)]:
        for position, place in enumerate(places):
            sees[place, places[max(0, position + 1 - (window or row.length)) : position + 1]] = True
    mask = flex.block_mask(row, window, torch.device("cpu"))
    place = torch.arange(row.length)
    assert (mask.mask_mod(0, 0, place[:, None], place).numpy() == sees).all()

    blocks = sees.reshape(-1, flex.BLOCK, row.length // flex.BLOCK, flex.BLOCK)
    visited = mask.to_dense()[0, 0].numpy().astype(bool)
    assert not blocks.any((1, 3))[~visited].any()
    assert visited.sum() <= 1.5 * blocks.any((1, 3)).sum()
    for line, (count, columns) in enumerate(
        zip(mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0], strict=True)
    ):
        assert blocks.all((1, 3))[line, columns[:count].numpy()].all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("rule", [Rule(0.3), Rule(0.3, window=50, softcap=1.0)])
def test_flex_attention_gives_what_the_cpu_back_end_does(monkeypatch, rule):
    monkeypatch.setattr(flex, "_compiled", lambda: flex_attention)
    row = long_row(0)
    query, key, value = (torch.randn(1, heads, row.length, 16) for heads in (4, 2, 2))
    found = flex.flex_attend(query, key, value, row, rule.scale, rule.window, rule.softcap).transpose(1, 2)
    torch.testing.assert_close(found, attend(query, key, value, row, rule))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-3), (torch.bfloat16, 5e-2)])
def test_on_a_gpu_gradients_equal_unpadded_ones(architecture, dtype, within):
    model, plain = (tiny_model(architecture, hidden_size=256, head_dim=64, initializer_range=0.02) for _ in range(2))
    scorer, rows = scorer_for(model.cuda(), packing=True, dtype=dtype), random_pairs(24)
    scorer(scorer.batch(examples_of(rows))).logps.sum().backward()
    sum(
        token_logps(plain, r["prompt_ids"], r[s]).sum() for r in rows for s in ("chosen_ids", "rejected_ids")
    ).backward()
    found, expected = (torch.cat([w.grad.flatten().cpu() for w in owner.parameters()]) for owner in (model, plain))
    assert (found - expected).norm() < within * expected.norm()
