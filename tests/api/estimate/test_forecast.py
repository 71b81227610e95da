"""The estimate's arithmetic, on given timings."""

import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from detalign.api.estimate.forecast import CostedTrial, forecast, time_limit
from detalign.api.estimate.settings import MOST_TIMED, distance, timed_in_place_of, work_of
from detalign.config.generation import Sampling
from detalign.config.searcher import Searcher
from detalign.methods import parse_hyperparameters
from detalign.training.timing.costs import UnitCosts, Workload
from detalign.training.timing.samples import Gauge
from detalign.training.timing.stopwatch import Stopwatch, along_line

GRID = Searcher(name="grid", metric="eval_loss")
WORK = Workload(
    steps=range(1, 65),
    steps_per_epoch=16,
    step_tokens=100,
    validate_at=frozenset({0, 16, 32, 64}),
    judge_at=frozenset({16, 64}),
    save_at=frozenset({16, 32, 64}),
    shared={"scores": ("reference", 6400), "answers": ("baseline", 1)},
    own_baseline=False,
    set_up_seconds=0,
)
SECONDS = {"start": 10, "reference": 0.01, "baseline": 36, "training": 0.03, "validation": 5, "judging": 40}
TRIAL = CostedTrial(WORK, UnitCosts(SECONDS | {"saving": 2, "end": 4}, {"judging": 512}, 0, "CPU"))
SHARED, OWN = 64 + 36, 10 + 192 + 4 * 5 + 2 * 40 + 2 * 2 + 4


def test_shared_work_is_done_once_and_trials_that_start_together_wait_for_it():
    in_turn, in_pairs = (forecast([TRIAL] * 3, GRID, concurrent) for concurrent in (1, 2))
    assert in_turn.seconds == sum(in_turn.busy.values()) == pytest.approx(SHARED + 3 * OWN)
    assert in_pairs.seconds == pytest.approx(SHARED + 2 * OWN)
    assert sum(in_pairs.busy.values()) == pytest.approx(2 * SHARED + 3 * OWN)
    assert (in_pairs.longest, in_pairs.steps, in_pairs.requests) == pytest.approx((SHARED + OWN, 192, 3 * 2 * 512))


def test_a_continued_trial_counts_only_what_is_left():
    found = forecast([replace(TRIAL, work=replace(WORK, steps=range(17, 65), shared={}))], GRID, 1)
    assert (found.steps, found.seconds) == pytest.approx((48, 10 + 144 + 2 * 5 + 40 + 2 + 4))


def test_longer_answers_make_the_steps_longer_up_to_their_limit():
    sampling = replace(TRIAL, costs=replace(TRIAL.costs, answer_tokens=(20, 60)))
    training = [forecast([sampling.with_answers(times)], GRID, 1).busy["training"] for times in (0.5, 1, np.inf)]
    assert training == pytest.approx([96, 192, 576]) and TRIAL.with_answers(np.inf) == TRIAL


@pytest.mark.parametrize("time", [{"time_metric": "batches", "max_time": 64}, {"time_metric": "epoch", "max_time": 4}])
@pytest.mark.parametrize("mode", ["aggressive", "standard"])
def test_the_steps_of_asha_are_those_of_simulated_searches(time, mode):
    searcher = Searcher(name="adaptive_asha", metric="eval_loss", max_trials=32, mode=mode, **time)
    generator, steps = random.Random(0), 0
    for _ in range(300):
        seen = defaultdict(list)
        for rungs in searcher.rungs_by_trial:
            loss = generator.random()
            for rung in rungs:
                (others := seen[rungs, rung]).append(loss)
                if sum(other < loss for other in others) >= max(len(others) // 4, 1):
                    break
            steps += rung * 64 // searcher.max_time
    trials = [replace(TRIAL, rungs=rungs) for rungs in searcher.rungs_by_trial]
    assert forecast(trials, searcher, 1).steps == pytest.approx(steps / 300, rel=0.03)
    assert forecast(trials, searcher, 1, stops=False).steps == 32 * 64
    assert forecast(trials, searcher, 32).seconds >= OWN


@pytest.mark.parametrize("seconds", [1, 100, 3000, 40_000, 400_000])
def test_the_time_limit_has_room_for_the_error_and_for_requeueing(seconds):
    hours, minutes, _ = map(int, time_limit(seconds).split(":"))
    limit = 60 * (60 * hours + minutes)
    assert 0 <= limit - min(max(limit / 10, 20), 600) - seconds / 0.75 < 60


def test_a_line_through_two_samples_keeps_the_fixed_cost_and_withstands_noise():
    def at_100(small, large):
        return along_line({4: np.array([small, 0.0]), 12: np.array([large, 0.0])}, 100)[0]

    assert (at_100(7, 11), at_100(12, 11), at_100(1, 12)) == (55, 11, 100)


def test_each_second_goes_to_one_part(monkeypatch):
    now = [3.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def work(count):
        now[0] += 2 + count

    watch = Stopwatch(began=0)
    with watch.apart("validation"):
        work(1)
        with watch.scaled(10):
            work(2)
        with watch.apart("judging"):
            watch.charge(watch.extrapolated(work, [4, 12], 100))
    assert {part: cost[0] for part, cost in watch.costs.items()} == {"start": 3, "validation": 43, "judging": 102}


@pytest.mark.parametrize(("device", "sizes"), [("cpu", [4, 12]), ("cuda", [50])])
def test_answering_is_scaled_to_the_batches_of_the_real_ranks(monkeypatch, device, sizes):
    now, asked = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: now[0])

    def answer(count):
        asked.append(count)
        now[0] += 7 + count

    gauge = Gauge(Stopwatch(began=0), SimpleNamespace(device=SimpleNamespace(type=device), data_ranks=1), fewer=4)
    gauge.charge_answers(answer, [np.zeros(10)] * 600, Sampling(max_new_tokens=10, max_tokens_per_batch=1000))
    assert asked == sizes and gauge.watch.costs["start"][0] == 3 * (7 + 50)


def work(method="dpo", **values):
    return work_of(parse_hyperparameters(method, {"model_name": "org/model", "datasets": ["rows.jsonl"]} | values))


def test_only_settings_that_change_the_cost_are_timed_apart():
    assert work(dpo_beta=0.3, training_args={"learning_rate": 1e-3, "seed": 1}) == work(training_args={"seed": 2})
    longer = [work(training_args={"num_train_epochs": epochs}) for epochs in (1, 2.5)]
    assert longer[0] != longer[1] and not distance(*longer)
    others = {"model_name": "org/large"}, {"lora": {}}, {"max_length": 64}, {"dpo_loss": "simpo"}, {"samples": 0}
    assert all(distance(work(), work(**other)) for other in others)
    assert distance(*(work("grpo", judge="org/judge", kl_beta=beta) for beta in (0, 0.1)))


def test_settings_beyond_the_bound_take_the_speed_of_a_near_one():
    points = dict(enumerate((model, length) for model in ("org/a", "org/b") for length in range(100, 1100, 100)))
    nearest = timed_in_place_of({n: work(model_name=model, max_length=length) for n, (model, length) in points.items()})
    assert len(set(nearest.values())) == MOST_TIMED
    for number, timed in nearest.items():
        assert points[number][0] == points[timed][0] and 0.5 <= points[number][1] / points[timed][1] <= 2
