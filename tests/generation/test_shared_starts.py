"""Computing the prompts' common tokens once must change no answer."""

import numpy as np
import pytest

from detalign.config.generation import Sampling
from detalign.generation.generator import complete
from tests.generation.test_sampler import sampler_of
from tests.support.models import tiny_model


def histories():
    """Answers to three prompts under one system prompt, with repeats, and a short prompt that shares nothing."""
    rng = np.random.default_rng(0)

    def ids(low, high):
        return rng.integers(3, 128, rng.integers(low, high)).tolist()

    system = ids(60, 61)
    rows = [asked + ids(1, 7) for asked in [system + ids(15, 20) for _ in range(3)] for _ in range(6)]
    return [np.array(row, np.int32) for row in [*rows, rows[0], rows[0][:-9], [5, 6]]]


@pytest.mark.parametrize(
    ("architecture", "shares"), [("llama", True), ("gpt2", True), ("mistral", False), ("lfm2", False)]
)
def test_the_answers_are_the_same_for_fewer_tokens(architecture, shares):
    model, computed = tiny_model(architecture), []
    sampler, sampling = sampler_of(model), Sampling(max_new_tokens=4)
    model.get_input_embeddings().register_forward_hook(lambda _, given, __: computed.append(given[0].numel()))
    plain, work = complete(sampler, histories(), sampling, logps=True), sum(computed)
    computed.clear()
    found = complete(sampler, histories(), sampling.but(shares_starts=True), logps=True)
    for (one,), (other,) in zip(found, plain, strict=True):
        assert one.ids == other.ids and one.logps == pytest.approx(other.logps, abs=1e-5)
    assert sum(computed) < work / 3 if shares else sum(computed) == work
