"""From a sample of the work to all of it, on a clock that the test moves."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from detalign.config.generation import Sampling
from detalign.generation.sampler import plan_batches
from detalign.training.timing.samples import Gauge
from detalign.training.timing.stopwatch import Stopwatch, spread


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize("skew", [0, 0.5, 1])
def test_a_gpu_is_charged_for_the_batches_that_long_tailed_prompts_need(monkeypatch, skew, ranks):
    now, sampling = [0.0], Sampling(max_new_tokens=256, max_tokens_per_batch=32_768)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    prompts = sorted((np.zeros(int(n)) for n in np.random.default_rng(0).lognormal(5.5, skew, 1000)), key=len)

    def batches(asked):
        return len(plan_batches(list(range(len(asked)))[::-ranks], asked, sampling))

    def answer(count):
        now[0] += batches(spread(prompts, count))

    watch = Stopwatch(began=0)
    Gauge(watch, SimpleNamespace(data_ranks=ranks, device=torch.device("cuda")), 1).charge_answers(
        answer, prompts, sampling
    )
    assert watch.costs["start"][0] == pytest.approx(batches(prompts))
