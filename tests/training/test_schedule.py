from detalign.config.settings import CPU, resolve_settings
from detalign.methods import parse_hyperparameters
from detalign.runtime.protocol import Goal
from detalign.training import schedule as scheduling

SINGLE = Goal("eval_loss", True)


def make_schedule(args, *others, **named):
    hp = parse_hyperparameters("dpo", {"model": "m", "datasets": "d", "training_args": args})
    return scheduling.make_schedule(resolve_settings(hp, 1, CPU), *others, **named)


def test_by_default_a_run_validates_and_saves_ten_times_and_at_its_end():
    schedule = make_schedule({}, 95, SINGLE, held_out=True)
    assert sorted(schedule.validate_at) == sorted(schedule.save_at) == [*range(10, 100, 10), 95]


def test_epochs_fractions_and_no():
    args = {"num_train_epochs": 2.5, "eval_strategy": "epoch", "save_strategy": "no", "logging_steps": 0.4}
    schedule = make_schedule(args, 10, SINGLE, held_out=True)
    assert (schedule.validate_at, schedule.save_at, schedule.log_at) == ({10, 20, 25}, {25}, {10, 20, 25})


def test_asha_sets_the_length_and_every_rung_is_validated_and_saved():
    schedule = make_schedule(
        {"eval_strategy": "no", "save_strategy": "no"}, 10, Goal("m", True, "batches", (3, 48)), True
    )
    assert (schedule.steps, schedule.validate_at, schedule.save_at) == (48, {3, 48}, {3, 48})


def test_without_held_out_data_it_still_saves():
    schedule = make_schedule({}, 20, SINGLE, held_out=False)
    assert (len(schedule.validate_at), len(schedule.save_at)) == (0, 10)
