"""What detalign adds to the Trainer's checkpoint, and what it asks of one before resuming from it."""

import dataclasses
from pathlib import Path

import torch
from transformers import TrainerState
from transformers.distributed.checkpoint import load_optimizer_distributed, save_optimizer_distributed

from detalign.distributed import ranks
from detalign.distributed.shards import local_part, reshard
from detalign.errors import DivergedError, InputError
from detalign.files import read_json, write_json
from detalign.storage.checkpoint.manifest import Manifest, read_manifest
from detalign.training.trainer import AlignmentTrainer, Tally

_TALLY = "detalign-progress.json"
_SPLIT_OPTIMIZER = "optimizer_shards"
_SCHEDULER = "scheduler.pt"


def check_resumable(folder: Path, now: Manifest) -> Manifest:
    """`now` describes this attempt. A resume is exact, or it is refused."""
    then = read_manifest(folder)
    differences = [
        (
            (then.ranks, then.sharding) != (now.ranks, now.sharding),
            f"it was saved by {then.ranks} ranks ({then.sharding}), and there are {now.ranks} now ({now.sharding}). "
            "Give the trial the same `slots_per_trial` again",
        ),
        (
            then.data_fingerprint != now.data_fingerprint,
            "the data, the tokenizer or the chat template has changed since. Put back what it was",
        ),
        (
            then.settings.get("model_fingerprint") != now.settings["model_fingerprint"],
            f"the files of {now.base_model} have changed since. Put them back, or pin `model_kwargs.revision`",
        ),
    ]
    for differs, cause in differences:
        if differs:
            raise InputError(
                f"Cannot resume from the checkpoint of step {then.step}: {cause}, or start a new experiment with that "
                "checkpoint as `model_ckpt`."
            )
    return then


def read_tally(folder: Path) -> Tally:
    return Tally(**read_json(folder / _TALLY))


def complete(folder: Path, trainer: AlignmentTrainer) -> None:
    """Adds what resuming needs and the Trainer does not write. All ranks must call it."""
    step = trainer.state.global_step
    reshard(trainer.model)
    trained = (local_part(weight) for weight in trainer.model.parameters() if weight.requires_grad)
    sums = [weight.sum(dtype=torch.float32).cpu() for weight in trained]  # finite only if all their terms are
    if not all(ranks.gather(bool(torch.stack(sums).isfinite().all()))):
        raise DivergedError(f"The weights are not finite after step {step}.")
    if trainer.placement.split.uses_dtensors:
        save_optimizer_distributed(trainer.model, trainer.optimizer.optimizer, str(folder / _SPLIT_OPTIMIZER))
        if ranks.is_rank_zero():
            torch.save(trainer.lr_scheduler.state_dict(), folder / _SCHEDULER)
    if ranks.is_rank_zero():
        write_json(folder / _TALLY, dataclasses.asdict(trainer.tally))


def load_split_state(folder: Path, trainer: AlignmentTrainer) -> None:
    """The Trainer cannot resume a model of DTensors, so it starts afresh and is moved to the checkpoint's step."""
    reshard(trainer.model)
    load_optimizer_distributed(trainer.model, trainer.optimizer.optimizer, str(folder / _SPLIT_OPTIMIZER))
    trainer.lr_scheduler.load_state_dict(torch.load(folder / _SCHEDULER))
    saved = TrainerState.load_from_json(folder / "trainer_state.json")
    for name in ("global_step", "log_history", "best_global_step"):
        setattr(trainer.state, name, getattr(saved, name))
