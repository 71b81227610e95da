import pytest

from detalign.config.settings import CPU, resolve_settings
from detalign.methods import parse_hyperparameters
from detalign.runtime.protocol import Goal
from detalign.training import schedule as scheduling

SINGLE = Goal("eval_loss", True)


def make_schedule(args, *others, **named):
    hp = parse_hyperparameters("dpo", {"model": "m", "datasets": "d", "training_args": args})
    return scheduling.make_schedule(resolve_settings(hp, 1, CPU), *others, **named)


@pytest.mark.parametrize(
    ("args", "held_out", "expected"),
    [
        ({}, 20, [*range(10, 100, 10), 95]),
        ({}, 190, [50, 95]),  # a fifth of the data, for one epoch
        ({}, 2000, [95]),
        ({"load_best_model_at_end": True}, 2000, [30, 50, 80, 95]),
    ],
)
def test_by_default_a_run_saves_ten_times_and_validates_as_often_as_is_cheap(args, held_out, expected):
    schedule = make_schedule(args | {"per_device_train_batch_size": 8}, 95, SINGLE, held_out)
    assert (sorted(schedule.validate_at), sorted(schedule.save_at)) == (expected, [*range(10, 100, 10), 95])


def test_epochs_fractions_and_no():
    args = {"num_train_epochs": 2.5, "eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 0.4}
    schedule = make_schedule(args, 10, SINGLE, held_out=1)
    assert (schedule.validate_at, schedule.save_at, schedule.log_at) == ({10, 20, 25}, {25}, {10, 20, 25})


def test_asha_sets_the_length_and_every_rung_is_validated_and_saved():
    schedule = make_schedule({"eval_strategy": "no", "save_strategy": "no"}, 10, Goal("m", True, "batches", (3, 48)), 1)
    assert (schedule.steps, schedule.validate_at, schedule.save_at) == (48, {3, 48}, {3, 48})


def test_without_held_out_data_it_still_saves():
    schedule = make_schedule({}, 20, SINGLE, held_out=0)
    assert (len(schedule.validate_at), len(schedule.save_at)) == (0, 10)
