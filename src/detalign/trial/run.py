"""A trial, top to bottom: hyperparameters, data, reference scores, training, the result."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from detalign.config.hyperparameters import Hyperparameters, Method, parse_hyperparameters
from detalign.distributed import ranks
from detalign.errors import DivergedError
from detalign.files import hash_value
from detalign.fit.report import estimate_fit
from detalign.reference.stored import Interrupted
from detalign.reports.samples import show_samples
from detalign.reports.wandb_run import WandbRun
from detalign.runtime.protocol import Outcome, Runtime, Stop
from detalign.storage.checkpoint.manifest import Manifest, read_manifest
from detalign.terminal import notice, warn
from detalign.training import checkpoints
from detalign.training.arguments import resolve, trainer_arguments
from detalign.training.schedule import Schedule, make_schedule
from detalign.training.trainer import Tally
from detalign.trial.attempt import Attempt
from detalign.trial.setup import Setup, set_up


def run_trial(method: Method, runtime: Runtime) -> None:
    """Every rank calls it."""
    hp = parse_hyperparameters(method, runtime.info.hparams)
    args, placement = resolve(hp)
    with contextlib.ExitStack() as restoring:
        resumed = restoring.enter_context(runtime.restore())
        setup = set_up(hp, args, placement, day=read_manifest(resumed).settings.get("day") if resumed else None)
        schedule = make_schedule(args, setup.steps_per_epoch, runtime.info.goal, held_out=len(setup.held_out) > 0)
        wandb = _announce(setup, schedule, runtime) if ranks.is_rank_zero() else None
        outcome = None
        try:
            outcome = _train(setup, runtime, schedule, wandb, resumed, release_checkpoint=restoring.close)
        finally:
            if wandb:
                wandb.finish(failed=outcome is None)
    if outcome:
        runtime.finish(outcome)


def _announce(setup: Setup, schedule: Schedule, runtime: Runtime) -> WandbRun | None:
    _show_settings(setup, schedule)
    _show_fit(setup)
    wandb = WandbRun.start(setup.hp, runtime.info, setup.settings(), runtime.scratch)
    if wandb and wandb.url:
        runtime.link("W&B", wandb.url)
    return wandb


def _train(
    setup: Setup,
    runtime: Runtime,
    schedule: Schedule,
    wandb: WandbRun | None,
    resumed: Path | None,
    release_checkpoint: Callable[[], None],
) -> Outcome | None:
    """None if the trial diverged, in a search that must not see it fail."""
    arguments = trainer_arguments(setup.args, setup.start.placement, schedule.steps, runtime.scratch)
    manifest = _describe(setup, runtime)
    if resumed:
        manifest = dataclasses.replace(manifest, step=checkpoints.check_resumable(resumed, manifest).step)
        finished = manifest.step >= schedule.steps
        if (stop := None if finished else runtime.should_stop(manifest.step)) or finished:
            return _outcome(setup, stop, manifest.step, checkpoints.read_tally(resumed))
    try:
        stored = setup.precompute_reference(should_stop=lambda: runtime.should_stop(0))
    except Interrupted:
        return Outcome("interrupted", manifest.step, manifest.step)
    attempt = Attempt(setup, runtime, schedule, arguments, manifest, stored, resumed, wandb)
    try:
        attempt.train(release_checkpoint)
    except DivergedError as error:
        advice = "The last checkpoint stays as it is. Lower `learning_rate`, or use bf16 in place of fp16."
        if not runtime.diverged(attempt.trainer.state.global_step + 1):
            raise DivergedError(f"{error} {advice}") from None
        warn(f"{error} The search ranks this trial last.")
        return None

    stop, step = attempt.runtime_callback.stop, attempt.trainer.state.global_step
    if stop != "interrupted" and ranks.is_rank_zero() and attempt.artifacts.samples:
        show_samples(attempt.artifacts.samples)
    if peak := attempt.artifacts.trial.get("peak_memory"):
        notice(f"Peak memory: {peak / 2**30:.1f} GiB a device.")
    return _outcome(setup, None if step >= schedule.steps else stop, step, attempt.tally)


def _outcome(setup: Setup, stop: Stop | None, step: int, tally: Tally) -> Outcome:
    best = tally.best_step if setup.args.get("load_best_model_at_end") else None
    return Outcome(stop or "completed", step, best or step)


def _describe(setup: Setup, runtime: Runtime) -> Manifest:
    source = setup.start.source
    models = ranks.on_rank_zero(lambda sources=(source, setup.reference_source): [s.fingerprint() for s in sources])  # type: ignore[misc]
    return Manifest(
        step=0,
        method=setup.hp.method,
        trial_id=runtime.info.id,
        trial_key=runtime.info.key,
        ranks=ranks.count(),
        sharding=setup.start.placement.name,
        base_model=source.base_name,
        base_revision=source.revision,
        data_fingerprint=hash_value([setup.train.fingerprint, setup.held_out.fingerprint]),
        settings=setup.settings() | {"model_fingerprint": hash_value(models), "day": setup.day},
        files={},
    )


def _show_settings(setup: Setup, schedule: Schedule) -> None:
    hp, placement, settings = setup.hp, setup.start.placement, setup.settings()
    always = {"model_name", "max_length", "packing", "dpo_beta", "dpo_loss", "train_on", "training_args"}
    shown: dict[str, Any] = {key: value for key, value in settings.items() if key in always | hp.model_fields_set}
    for key in ("datasets", "eval_datasets"):  # the data report has named them
        shown.pop(key, None)
    notice(yaml.safe_dump(shown, sort_keys=False, default_flow_style=None, allow_unicode=True, width=110).rstrip())
    dtype = str(placement.compute_dtype).removeprefix("torch.")
    where = f"{ranks.count()} x {placement.device.type}" + f" ({placement.name})" * (placement.name != "none")
    notice(f"{hp.method}: {schedule.steps} steps of {setup.step_size} examples, in {dtype} on {where}.")


def _show_fit(setup: Setup) -> None:
    start = setup.start
    arguments = setup.hp, setup.config, ranks.count(), setup.train, setup.max_length
    fit = estimate_fit(*arguments, from_adapter=bool(start.source.adapter), trains_embeddings=start.learns_tokens)
    notice(fit.summary())


def prefill(hp: Hyperparameters) -> None:
    """Fills the cache with what a trial of these hyperparameters would compute before its first step."""
    setup = set_up(hp, *resolve(hp))
    with tempfile.TemporaryDirectory() as scratch:
        _sharding_stays_on = trainer_arguments(setup.args, setup.start.placement, 1, Path(scratch))
        setup.precompute_reference(should_stop=lambda: None)
