"""A trial, top to bottom: settings, data, models, training, the result."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

from detalign.common.errors import DetalignError, DivergedError, InputError, Preempted
from detalign.common.files import hash_value
from detalign.common.terminal import notice, warn
from detalign.config.pins import Pins
from detalign.config.search_space import show_value
from detalign.config.settings import Settings
from detalign.config.user_code import running_files_once
from detalign.data.report.summary import counted
from detalign.methods import Method, parse_hyperparameters
from detalign.reports.terminal import show_samples
from detalign.reports.verdict import show_shares
from detalign.reports.wandb_run import WandbRun
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.dtypes import PUBLISHED_DTYPE, published_dtype
from detalign.runtime.outages import explaining_a_full_disk
from detalign.runtime.protocol import Goal, Outcome, Runtime, Stop
from detalign.runtime.sources import began_with
from detalign.runtime.storage.cache import noticing_preemption
from detalign.runtime.storage.checkpoint.manifest import Manifest, read_manifest
from detalign.training.checkpoints.resuming import (
    check_resumable,
    check_same_judging,
    with_length_limit_of,
    with_step_size_of,
)
from detalign.training.on_policy import OnPolicySteps
from detalign.training.provenance import check_inputs
from detalign.training.samples import samples_in
from detalign.training.state import TrainingState
from detalign.training.trial.assemble import assemble, training_loop
from detalign.training.trial.named_checkpoint import named_checkpoint
from detalign.training.trial.setup import Setup, join, set_up


@explaining_a_full_disk()
@running_files_once()
def run_trial(method: str, runtime: Runtime) -> None:
    """Every rank calls it."""
    hp = parse_hyperparameters(method, runtime.info.hparams)
    settings, placement = join(hp)
    wandb, outcome = None, None
    with contextlib.ExitStack() as starting:
        # Only until training begins. From then on a wait runs to its end, and the loop saves before it stops.
        starting.enter_context(noticing_preemption(runtime.is_preempted))
        own = starting.enter_context(runtime.restore())
        resumed = own or starting.enter_context(named_checkpoint(settings.resume_from_checkpoint, runtime.scratch))
        try:
            setup, began, versions = set_up_attempt(hp, settings, placement, runtime, resumed)
            wandb = _announce(setup, runtime) if ranks.is_rank_zero() else None
            manifest = attempt_manifest(setup, runtime, began)
            state = starting_state(setup, manifest, resumed, is_own=resumed is own)
            if resumed and ranks.is_rank_zero():
                runtime.record_inputs(versions)
            outcome = _train(setup, runtime, wandb, manifest, state, resumed, on_loaded=starting.close)
        except Preempted:
            outcome = Outcome("interrupted", 0, 0)
        finally:
            if wandb:
                wandb.finish(failed=outcome is None)
    if outcome:
        runtime.finish(outcome)


def set_up_attempt(
    hp: Method, settings: Settings, placement: Placement, runtime: Runtime, resumed: Path | None
) -> tuple[Setup, Manifest | None, dict[str, str]]:
    """Also returns the manifest of `resumed`, and the versions of the inputs."""
    began = read_manifest(resumed) if resumed else None
    pinned, versions = ranks.on_rank_zero(lambda: _pin_inputs(hp, runtime, began))
    hp = hp.pinned_to(Pins(pinned | versions))
    if resumed and began:
        hp, settings = with_length_limit_of(resumed, hp), with_step_size_of(resumed, settings)
        placement = dataclasses.replace(placement, rounds_to_nearest=began.rounds_to_nearest)
    recorded = began.settings if began else None
    return set_up(hp, settings, placement, runtime.info.goal, runtime.scratch, recorded), began, versions


def _pin_inputs(hp: Method, runtime: Runtime, began: Manifest | None) -> tuple[dict[str, str], dict[str, str]]:
    """The experiment's versions, and this trial's. A resume records its own only once its checkpoint accepts them."""
    pinned = runtime.pinned_inputs()
    if began and began.base_revision:  # the checkpoint may be another experiment's, or its trial may have no record
        pinned[Pins.key("model", began.base_model, hp.model_kwargs.revision)] = began.base_revision
    versions = check_inputs(hp, pinned)
    if not began:
        runtime.record_inputs(versions)
    return pinned, versions


def starting_state(setup: Setup, manifest: Manifest, resumed: Path | None, is_own: bool) -> TrainingState:
    if not resumed:
        return TrainingState()
    check_resumable(resumed, manifest, setup.hp.objective.mixes_examples)
    state = TrainingState.read(resumed)
    if is_own:
        if (
            state.best_step
            and setup.settings.load_best_model_at_end
            and setup.best_by.metric in setup.hp.answer_metrics
        ):
            check_same_judging(resumed, manifest)
        return state
    if state.step >= setup.schedule.steps:
        raise InputError(
            f"`resume_from_checkpoint` has had {state.step} steps, and this trial has {setup.schedule.steps} in all. "
            "Raise `training_args.max_steps`."
        )
    # The best step so far has its checkpoint in the other trial.
    return dataclasses.replace(state, best_step=None, best_value=None, validations_since_best=0)


def _train(
    setup: Setup,
    runtime: Runtime,
    wandb: WandbRun | None,
    manifest: Manifest,
    state: TrainingState,
    resumed: Path | None,
    on_loaded: Callable[[], None],
) -> Outcome | None:
    """None if the trial diverged, in a search that must not see it fail."""
    if resumed:
        if not state.validation_pending:
            finished = setup.schedule.is_over(state)
            if (stop := None if finished else runtime.should_stop(state.step)) or finished:
                return _outcome(setup, stop, state)
        notice(f"Resuming after step {state.step}.")
    parts = assemble(setup, runtime, manifest, state, resumed, wandb)
    on_loaded()
    try:
        with training_loop(setup, parts, state, runtime, wandb) as loop:
            stop = loop.run()
    except OSError as error:
        raise DetalignError(f"{error}. The last checkpoint is safe: fix that, and the trial resumes.") from None
    except DivergedError as error:
        advice = "The last checkpoint stays as it is. Lower `learning_rate`, or use bf16 in place of fp16."
        if not runtime.diverged(state.step + 1):
            raise DivergedError(f"{error} {advice}") from None
        warn(f"{error} The search ranks this trial last.")
        return None

    if not stop and state.step < setup.schedule.steps:
        metric = parts.validator.best_by.metric
        notice(f"Ending early at step {state.step}: `{metric}` has not improved since step {state.best_step}.")
    if stop != "interrupted" and ranks.is_rank_zero():
        show_samples(samples_in(parts.artifacts))
        if isinstance(parts.source, OnPolicySteps):
            notice(parts.source.summary(state.stream_positions))
        notice(show_shares(parts.artifacts.trial["seconds"]))
    notice(f"Peak memory: {parts.artifacts.trial['peak_memory'] / 2**30:.1f} GiB a device.")
    return _outcome(setup, stop, state)


def _outcome(setup: Setup, stop: Stop | None, state: TrainingState) -> Outcome:
    best = state.best_step if setup.settings.load_best_model_at_end else None
    return Outcome(stop or "completed", state.step, best or state.step)


def _model_fingerprint(setup: Setup, began: Manifest | None) -> str:
    policy = setup.inputs.source
    models = [policy, *([model.opened.source for model in setup.frozen_models.values()] or [policy])]
    recorded = began.settings.get("model_fingerprint") if began else None
    if recorded and began_with(recorded, models):
        return recorded
    return hash_value([model.fingerprint() for model in models])


def attempt_manifest(setup: Setup, runtime: Runtime, began: Manifest | None) -> Manifest:
    inputs, source = setup.inputs, setup.inputs.source
    models = ranks.on_rank_zero(lambda: _model_fingerprint(setup, began))
    blocks = {
        f"deepspeed.{key}": (setup.settings.deepspeed or {}).get(key, {}).get("type")
        for key in ("optimizer", "scheduler")
    }
    facts = {"model_fingerprint": models, "day": setup.day, "step_size": setup.settings.step_size}
    facts["truncated"] = inputs.truncated
    if any(one.name for one in setup.hp.frozen_models.values()):  # `eval` must know the start without those models
        facts["start_fingerprint"] = ranks.on_rank_zero(source.fingerprint)
    if not setup.placement.rounds_to_nearest:
        facts[PUBLISHED_DTYPE] = published_dtype(source.weights, source.revision)
    return Manifest(
        step=0,
        method=setup.hp.method,
        trial_id=runtime.info.id,
        trial_key=runtime.info.key,
        ranks=ranks.count(),
        sharding=setup.placement.name,
        base_model=source.base_name,
        base_revision=source.revision,
        data_fingerprint=hash_value([inputs.train.fingerprint, inputs.held_out.fingerprint]),
        settings=setup.recorded_settings() | blocks | facts,
        rounds_to_nearest=setup.placement.rounds_to_nearest,
        files={},
    )


def _announce(setup: Setup, runtime: Runtime) -> WandbRun | None:
    notice(_headline(setup))
    notice(setup.fit.summary(details=False))
    wandb = WandbRun.start(setup.hp, runtime.info, setup.recorded_settings(), runtime.scratch)
    if wandb and wandb.url:
        runtime.link("W&B", wandb.url)
    return wandb


def _headline(setup: Setup) -> str:
    """The settings that matter most. All are in a checkpoint's artifacts/trial.json, and in the report."""
    hp, settings, placement = setup.hp, setup.settings, setup.placement
    trained = "LoRA" if hp.lora else "BAdam" if hp.badam else "full weights"
    trained += f" on {hp.quantization}" if hp.quantization else ""
    where = f"{ranks.count()} x {placement.device.type}" + f" ({placement.name})" * (placement.name != "none")
    shown = {"learning_rate": settings.learning_rate, "lr_scheduler_type": settings.lr_scheduler_type}
    shown |= {key: getattr(hp, key) for key in hp.headline} | ({"max_length": hp.max_length} if hp.max_length else {})
    values = (f"{key} {'+'.join(x) if isinstance(x, list) else show_value(x)}" for key, x in shown.items())
    each = f"prompts with {counted(hp.sampled_answers, 'sampled answer')} each" if hp.sampled_answers else "examples"
    each += f" ({hp.updates_per_batch} steps on each batch)" * (hp.updates_per_batch > 1)
    return (
        f"{hp.method.upper()} of {hp.model}, {trained}: {setup.schedule.steps} steps of {settings.step_size} {each}, "
        f"in {settings.dtype} on {where}.\n  {', '.join(values)}"
    )


def prefill(hp: Method) -> None:
    """Fills the cache with what a trial of these hyperparameters would compute before its first step."""
    with tempfile.TemporaryDirectory() as scratch:
        setup = set_up(hp, *join(hp), Goal("eval_loss", True), Path(scratch))
        for role, model in hp.frozen_models.items():
            if model.precomputed and setup.frozen(should_stop=lambda: None).precompute(role).kind == "cached":
                notice(f"{role.capitalize()} scores come from the cache.")
        if start := setup.starting_answers():
            start.from_own_model()
            if hp.judge and hp.judge.reward_models:
                start.open_judge(has_worked=False)
                start.prepare_judge()
