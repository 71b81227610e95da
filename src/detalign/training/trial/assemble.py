"""Loads a trial's models, and builds the parts of its training loop."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detalign.common.terminal import notice, progress_bar
from detalign.export.portable.published import PortableFiles, find_published
from detalign.export.unused_layers import UnusedLayers
from detalign.methods.records import Answer, Example, ExampleStream
from detalign.models.forward import compile_layers
from detalign.models.image_probe import prepare_for_images
from detalign.models.probe import choose_layout
from detalign.models.scorer import Scorer
from detalign.reports.wandb_run import WandbRun
from detalign.runtime.distributed import ranks
from detalign.runtime.dtypes import validated_dtype
from detalign.runtime.protocol import Runtime
from detalign.runtime.sources import could_be_on_hub
from detalign.runtime.storage.checkpoint.manifest import Manifest
from detalign.training.checkpoints.artifacts import FOLDER, Artifacts
from detalign.training.checkpoints.checkpointer import Checkpointer, CheckpointPart
from detalign.training.checkpoints.saving import ModelFiles
from detalign.training.engine.engine import DeepSpeedEngine, DTensorEngine, Engine
from detalign.training.engine.pipeline_engine import PipelineEngine
from detalign.training.loop import TrainingLoop
from detalign.training.micro_batches import MicroBatchRunner, router_coefficient
from detalign.training.on_policy import OnPolicySteps
from detalign.training.pipeline import PipelineUpdater
from detalign.training.reference import agreement
from detalign.training.reference.live import LiveScores
from detalign.training.reference.provider import FrozenScores
from detalign.training.reporting import Integrations, MetricLogger, Reporter, RolloutsToWandb
from detalign.training.samples import TextSamples
from detalign.training.state import TrainingState
from detalign.training.steps import StepSource
from detalign.training.trial.judging import AnswerEvaluator
from detalign.training.trial.lineage import LineageFile
from detalign.training.trial.on_policy import on_policy_parts, training_agent, training_judge
from detalign.training.trial.server import check_server_before_resuming
from detalign.training.trial.setup import Setup
from detalign.training.update import Updater
from detalign.training.validation import Evaluator, HeldOutEvaluator, Validator


@dataclass(frozen=True)
class Parts:
    source: StepSource
    updater: Updater
    validator: Validator
    checkpointer: Checkpointer
    artifacts: Artifacts


def assemble(
    setup: Setup,
    runtime: Runtime,
    manifest: Manifest,
    state: TrainingState,
    resumed: Path | None,
    wandb: WandbRun | None,
) -> Parts:
    """`manifest` is what this attempt's checkpoints will say. Afterwards `resumed` is no longer read."""
    hp, settings, inputs = setup.hp, setup.settings, setup.inputs
    objective = hp.objective
    ranks.together(objective.load)
    if start := setup.starting_answers():
        start.open_judge(has_worked=resumed is not None)
        if resumed:  # the policy is no longer the starting model
            start.from_own_model()
    agent = training_agent(setup)
    judge = training_judge(setup, start, agent, has_worked=resumed is not None)
    if resumed:
        check_server_before_resuming(setup, runtime)
    engine, scorer, frozen = _load_models(setup, runtime, resumed)
    runner = MicroBatchRunner(
        scorer,
        objective,
        frozen,
        router_coefficient(hp, inputs.config),
        settings.per_device_train_batch_size,
        settings.per_device_eval_batch_size,
        hp.max_tokens_per_batch,
        setup.scoring_budget,
    )
    artifacts = _artifacts(setup, scorer, frozen)
    if wandb:
        artifacts.trial["wandb"] = wandb.place
    has_text_samples = hp.samples and hp.answers_prompts and not start and len(inputs.held_out)
    texts = TextSamples(hp, inputs.prepared, scorer, inputs.tokenizer, artifacts) if has_text_samples else None
    evaluators: list[Evaluator] = []
    source: StepSource = inputs.steps
    reused = None
    if hp.sampled_answers:
        sampled, evaluators = on_policy_parts(setup, runner, engine.policy, judge, agent, artifacts, state, runtime)
        source, reused = sampled, sampled.reused
    elif len(inputs.held_out):
        evaluators.append(HeldOutEvaluator(runner, inputs.held_out, inputs.tokenizer))
    if start:
        evaluators.append(
            AnswerEvaluator(
                start, scorer, artifacts, setup.judged_steps, settings.load_best_model_at_end, setup.lineage
            )
        )

    portable = PortableFiles.of_tokenizer(inputs.tokenizer, find_published(inputs.source, hp.tokenizer_name, hp.pins))
    unused = None if hp.lora else UnusedLayers(engine.policy, setup.factory.start)
    model = ModelFiles(engine.policy, setup.placement, portable, engine.writes, engine.masters, unused)
    saved: list[CheckpointPart | None] = [
        model,
        engine,
        *(one.moving for one in frozen.values()),
        reused,
        texts,
        artifacts,
        LineageFile(setup.lineage, artifacts, hp.is_reward_model),
        _ToWandb(wandb, state, settings.load_best_model_at_end) if wandb else None,
    ]
    checkpointer = Checkpointer(
        engine.policy, [part for part in saved if part], runtime, manifest, settings.save_total_limit, engine.writes
    )
    if resumed:
        artifacts.load(resumed)
        setup.lineage.load(resumed)
        if reused:
            reused.load(resumed)
    else:
        _check_frozen(setup, scorer, frozen)
        if texts:
            texts.answer_before_training()
    if start:
        with artifacts.timing("judging"):
            if not resumed:
                start.from_policy(scorer)
            start.prepare_judge()
    if settings.torch_compile:
        compile_layers(engine.policy, settings.torch_compile_backend, settings.torch_compile_mode)
    validator = Validator(evaluators, setup.best_by, artifacts)
    updater = (PipelineUpdater if scorer.stage else Updater)(engine, runner, settings, _first_runner(setup, runner))
    return Parts(source, updater, validator, checkpointer, artifacts)


@contextlib.contextmanager
def training_loop(
    setup: Setup, parts: Parts, state: TrainingState, runtime: Runtime, wandb: WandbRun | None
) -> Iterator[TrainingLoop]:
    """With its progress bar and its integrations open."""
    schedule = setup.schedule
    with contextlib.ExitStack() as stack:
        if isinstance(parts.source, OnPolicySteps) and parts.source.maker.server:
            stack.callback(parts.source.maker.server.close)
        loggers: list[MetricLogger] = [wandb, RolloutsToWandb(wandb, parts.artifacts)] if wandb else []
        if setup.arguments.report_to:
            integrations = Integrations(setup.arguments, parts.updater.engine, setup.inputs.tokenizer, state.step)
            loggers.append(stack.enter_context(integrations))
        advance = stack.enter_context(progress_bar("Training", schedule.steps, state.step))
        yield TrainingLoop(
            state,
            schedule,
            parts.source,
            parts.updater,
            parts.validator,
            parts.checkpointer,
            Reporter(runtime, schedule, loggers, advance),
            runtime,
            keeps_best=setup.settings.load_best_model_at_end,
        )


def _load_models(
    setup: Setup, runtime: Runtime, resumed: Path | None
) -> tuple[Engine, Scorer, dict[str, FrozenScores]]:
    provider = setup.frozen(should_stop=lambda: runtime.should_stop(0))
    policy, loaded = provider.load_models(resumed)
    engine = _engine_class(setup)(policy, setup.hp, setup.settings, setup.arguments)
    if dtype := setup.placement.stochastic_dtype:
        engine.keep_small_updates(dtype, has_low_bits=bool(resumed and validated_dtype(resumed)))
    if resumed:
        engine.load(resumed)
        for moving in filter(None, (one.moving for one in loaded.values())):
            moving.load(resumed)
    scorer = Scorer(engine.model, setup.placement)
    choose_layout(scorer, setup.hp.packing, setup.inputs.max_length, training=True, kernel=setup.hp.attention_kernel)
    prepare_for_images(scorer, setup.inputs.train, setup.inputs.tokenizer)
    frozen = {role: loaded.get(role) or provider.from_policy(role, policy, scorer) for role in setup.frozen_models}
    return engine, scorer, frozen


def _engine_class(setup: Setup) -> type[Engine]:
    split = setup.settings.parallelism
    if setup.settings.deepspeed:
        return DeepSpeedEngine
    return PipelineEngine if split.pp > 1 else DTensorEngine if split.uses_dtensors else Engine


def _first_runner(setup: Setup, runner: MicroBatchRunner) -> MicroBatchRunner:
    """In 16 bits, stored scores differ from the policy's by rounding. At step 1 it is its own reference."""
    own = {
        role: replace(frozen, train=LiveScores(runner.scorer))
        for role, frozen in runner.frozen.items()
        if frozen.kind != "live" and setup.placement.autocast and setup.frozen_models[role].opened is setup.inputs.start
    }
    return replace(runner, frozen={**runner.frozen, **own})


def _artifacts(setup: Setup, scorer: Scorer, frozen: Mapping[str, FrozenScores]) -> Artifacts:
    kinds = {"reference": "none"} | {role: one.kind for role, one in frozen.items()}
    layout = "packed" if scorer.layout.packed else "padded"
    kernel, fallback = scorer.layout.kernel and scorer.layout.kernel.name, scorer.layout.fallback
    said = " ".join(f"{role.capitalize()}: {kind}." for role, kind in kinds.items())
    notice(f"Layout: {layout}{f', with {kernel} attention' if kernel else ''}. {said}")
    warnings = [f"It trained padded, since {fallback}."] if fallback else []
    named = [*setup.hp.datasets, *setup.hp.eval_datasets, *setup.hp.generation.datasets]
    trial = {
        "method": setup.hp.method,
        **kinds,
        "settings": setup.recorded_settings(),
        "hub_datasets": [source.path for source in named if could_be_on_hub(source.path)],
        "warnings": warnings,
        "layout": layout,
        "attention_kernel": kernel,
    }
    return Artifacts(trial, setup.inputs.prepared.report.as_json(), setup.placement)


def _check_frozen(setup: Setup, scorer: Scorer, frozen: Mapping[str, FrozenScores]) -> None:
    """A frozen model that is the starting one must agree with the policy."""
    inputs, train = setup.inputs, setup.inputs.train
    for role, scores in frozen.items():
        if not (scores.train and setup.frozen_models[role].opened is inputs.start):
            continue
        examples: Any = next(inputs.steps.steps_after(0, None)).examples if isinstance(train, ExampleStream) else train
        if not (first := examples[0]).answers:  # they are yet to be sampled, so a prompt's own tokens are scored
            examples = [Example(first.prompt[:1], (Answer.trained(first.prompt),), first.origin)]
        agreement.check_agreement(scorer, scores.train, examples)


@dataclass(frozen=True)
class _ToWandb:
    """Logs the verdict and the tables of the trial's model so far. It comes after the parts that write them."""

    run: WandbRun
    state: TrainingState
    keeps_best: bool

    def save(self, folder: Path, is_result: bool) -> None:
        an_earlier_step_is_kept = self.keeps_best and self.state.best_step not in (None, self.state.step)
        if is_result and not an_earlier_step_is_kept:
            self.run.log_artifacts(folder / FOLDER)
