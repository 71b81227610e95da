"""From a sample of the work to all of it, on a clock that the test moves."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from detalign.config.generation import Sampling
from detalign.data.examples import in_memory
from detalign.generation.sampler import plan_batches
from detalign.methods.records import Answer, Example
from detalign.training.reference.provider import FrozenProvider
from detalign.training.timing import samples
from detalign.training.timing.samples import Gauge, SampledProvider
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


def test_what_a_reference_pass_does_once_is_not_multiplied_by_the_size_of_the_data(monkeypatch):
    now, ids, ticks = [0.0], np.arange(5, dtype=np.int32), itertools.count(step=1e-4)
    monkeypatch.setattr("time.monotonic", lambda: now[0] + next(ticks))  # the ranks' agreeing on the time takes some
    sample = in_memory([Example(ids, (Answer.trained(ids),), "a row")] * 20)

    def score(scorer, examples, budget):
        now[0] += 0.01 * len(examples)

    def fill(provider, model, scorer):
        now[0] += 3
        score(scorer, sample, 0)

    monkeypatch.setattr(samples, "score_examples", score)
    monkeypatch.setattr(samples, "forget_images", lambda scorer: None)
    monkeypatch.setattr(FrozenProvider, "_fill_cache", fill)
    watch, all_tokens = Stopwatch(began=0), 5000 * int(sample.lengths.sum())
    SampledProvider(None, {}, [sample], 0, None, Gauge(watch, None, 1), all_tokens)._fill_cache(None, lambda: None)
    assert watch.costs["reference"][0] * all_tokens == pytest.approx(3 + 0.01 * 20 * 5000, rel=0.01)
