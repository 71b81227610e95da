"""More steps for a trial that has ended, and what a trial does when its disk fails it."""

import functools
import resource
import signal

import pytest
import torch

import detalign
from detalign.common.errors import DetalignError, InputError
from detalign.runtime.storage.checkpoint.manifest import verify
from detalign.runtime.storage.run_folder import RunFolder, TrialFolder
from tests.support.plain import assert_same_run, logged, rewind, run_trial_here, settings, trained_weights
from tests.support.runs import on_ranks, run_experiment, write_experiment
from tests.support.trained import ZERO3, flip_last_byte

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1}


@pytest.fixture
def hparams(material):
    def make(steps, **args):
        return settings(material().model, material().data, ADAM | {"max_steps": steps} | args, shuffle=True)

    return make


def here(folder, hparams):
    run_trial_here(hparams, folder)
    return TrialFolder(folder)


@pytest.mark.parametrize("slots", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_finished_run_that_is_extended_ends_as_one_of_that_length(hparams, tmp_path, slots):
    args = {"eval_strategy": "steps", "eval_steps": 3} | (ZERO3 if slots == 2 else {})
    file = write_experiment(tmp_path / "short.yaml", hparams(3, **args), slots=slots)
    detalign.run(file, tmp_path / "run")
    longer = {"hyperparameters.training_args.max_steps": 7}
    with pytest.raises(InputError, match="--extend"):
        detalign.run(file, tmp_path / "run", longer)
    assert detalign.run(file, tmp_path / "run", longer, extend=True).best.steps == 7
    unbroken = run_experiment(tmp_path / "whole", hparams(7, **args), slots=slots)
    assert_same_run(RunFolder(tmp_path / "run").trial(1), unbroken.trial(1))


def test_resume_from_checkpoint_keeps_the_optimizer_and_the_reference(hparams, tmp_path):
    first, whole = here(tmp_path / "first", hparams(3)), here(tmp_path / "whole", hparams(7))
    second = here(tmp_path / "second", hparams(7, resume_from_checkpoint=str(first.path)))
    torch.testing.assert_close(trained_weights(second), trained_weights(whole), rtol=0, atol=0)
    assert logged(second, "training") == logged(whole, "training")[3:]
    assert verify(first.checkpoint(3)).step == 3
    for steps, name, message in ((3, first.path, "has had 3 steps"), (7, first.model, "set `model_ckpt`")):
        with pytest.raises(InputError, match=message):
            here(tmp_path / "refused", hparams(steps, resume_from_checkpoint=str(name)))


def test_a_decayed_learning_rate_takes_the_longer_schedule_from_the_first_new_step(hparams, tmp_path, capsys):
    decaying = functools.partial(hparams, lr_scheduler_type="linear", warmup_steps=0)
    here(tmp_path / "trial", decaying(2))
    rates = [row["learning_rate"] for row in logged(here(tmp_path / "trial", decaying(4)), "training")]
    assert rates == pytest.approx([1e-3, 5e-4, 5e-4, 2.5e-4])
    assert "rises again" in capsys.readouterr().err


def test_a_damaged_best_checkpoint_never_becomes_the_model(material, tmp_path):
    args = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "num_train_epochs": 2}
    given = settings(material().model, material().data, args | {"save_total_limit": 99})
    trial = here(tmp_path / "trial", given)
    best = trial.read_status()["model_step"]
    assert best < 9
    rewind(trial, 9)
    flip_last_byte(trial.checkpoint(best) / "model.safetensors")
    status = here(tmp_path / "trial", given).read_status()
    assert (status["state"], status["model_step"], verify(trial.model).step) == ("completed", 10, 10)
    assert f"not of its best, {best}" in status["warning"]


def _with_files_of_at_most(size, hparams, folder, ask):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    run_trial_here(hparams, folder)


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.pt"])
def test_a_full_disk_is_one_message_and_the_last_checkpoint_resumes(hparams, tmp_path, file):
    given = hparams(2, save_strategy="steps", save_steps=1, save_total_limit=2)
    trial = here(tmp_path / "trial", given)
    rewind(trial, 1)
    size = (trial.checkpoint(1) / file).stat().st_size - 1000
    with pytest.raises(DetalignError, match=r"Could not write .*checkpoint-2") as raised:
        on_ranks(functools.partial(_with_files_of_at_most, size, given, trial.path), 1)
    assert "Traceback" not in str(raised.value) and raised.value.exit_status == 1
    assert here(trial.path, given).checkpoint_steps() == [1, 2]
