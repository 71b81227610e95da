"""All that a trial works out before it loads any weights."""

import datetime
import functools
import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from detalign.common.errors import InputError
from detalign.common.secrets import redact
from detalign.common.terminal import notice, warn
from detalign.config.settings import Settings
from detalign.experiment.check import check_direction, check_searcher_metric, checked_settings
from detalign.generation.judges.identity import fallible_identities
from detalign.methods import Method
from detalign.methods.records import ExampleStream
from detalign.models.loading.factory import ModelFactory
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.quantization import check_trainable
from detalign.models.memory.free import tokens_that_fit
from detalign.models.memory.report import Fit
from detalign.models.memory.shape import shape_of
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.machine import check_compilers, hardware_of
from detalign.runtime.distributed.pipeline import PipelineGroup
from detalign.runtime.distributed.placement import Placement, join_ranks, local_device
from detalign.runtime.distributed.sequence_parallel import SequenceGroup
from detalign.runtime.protocol import Goal
from detalign.runtime.storage.scored_by import judges_of
from detalign.training.engine.arguments import library_arguments
from detalign.training.reference.provider import FrozenProvider
from detalign.training.reference.teacher import as_teacher
from detalign.training.schedule import Schedule, make_schedule
from detalign.training.trial.inputs import Inputs, read_inputs
from detalign.training.trial.judging import JudgedPrompts, StartingAnswers, judged_prompts
from detalign.training.trial.lineage import TrialLineage
from detalign.training.validation import BestBy


@dataclass(frozen=True)
class Setup:
    hp: Method
    settings: Settings
    placement: Placement
    inputs: Inputs
    frozen_models: dict[str, InferenceModel]
    """By role. None of them is loaded yet."""
    schedule: Schedule
    fit: Fit
    arguments: transformers.TrainingArguments
    factory: ModelFactory
    lineage: TrialLineage
    asked: JudgedPrompts | None
    """The held-out prompts that the model answers, if it does."""
    judged_steps: frozenset[int]
    best_by: BestBy
    day: str
    """When the trial began. Some chat templates print it."""

    @property
    def scoring_budget(self) -> int:
        return self.hp.scoring_budget(self.settings.per_device_eval_batch_size)

    def frozen(self, should_stop: Callable[[], object]) -> FrozenProvider:
        inputs = self.inputs
        splits = [] if isinstance(inputs.train, ExampleStream) else [inputs.train, inputs.held_out]
        return FrozenProvider(self.factory, self.frozen_models, splits, self.scoring_budget, should_stop)

    def starting_answers(self) -> StartingAnswers | None:
        if not self.asked:
            return None
        return StartingAnswers(self.asked, self.factory, self.scoring_budget)

    def recorded_settings(self) -> dict[str, Any]:
        """Shaped like the hyperparameters, and safe to show."""
        resolved = {"training_args": self.settings.training_args}
        return redact(self.hp.model_dump(mode="json") | resolved)


def join_group(hp: Method) -> tuple[Settings, torch.device]:
    """Resolves the settings for this machine, and joins the other ranks unless that is done."""
    device = local_device(hp.training_args.get("use_cpu", False))
    settings = checked_settings(hp, int(os.environ.get("WORLD_SIZE", "1")), hardware_of(device))
    backend = settings.torch_compile_backend or "inductor"
    check_compilers(device, backend if settings.torch_compile else None, settings.deepspeed)
    split = settings.parallelism
    join_ranks(device, settings.deepspeed is not None or split.sp > 1, settings.ddp_timeout, split.sharding == "fsdp2")
    return settings, device


def join(hp: Method) -> tuple[Settings, Placement]:
    settings, device = join_group(hp)
    split = settings.parallelism
    if settings.dtype == "float32" and (hp.training_args.get("fp16") or hp.model_kwargs.dtype == "float16"):
        warn("DeepSpeed has no fp16 on the CPU, so this run computes in fp32.")
    dtypes = getattr(torch, settings.dtype), getattr(torch, settings.weights_dtype)
    group = SequenceGroup(split.sp) if split.sp > 1 else None
    pipeline = PipelineGroup(split.pp) if split.pp > 1 else None
    return settings, Placement(device, *dtypes, split, settings.deepspeed, group, pipeline)


def set_up(
    hp: Method,
    settings: Settings,
    placement: Placement,
    goal: Goal,
    scratch: Path,
    began: Mapping[str, Any] | None = None,
) -> Setup:
    """`began` are the settings that a resumed trial recorded."""
    day = (began or {}).get("day") or ranks.on_rank_zero(lambda: datetime.date.today().isoformat())
    _silence_libraries()
    check_searcher_metric(goal.metric, hp)
    check_direction(goal.metric, goal.smaller_is_better, goal.trials, hp, settings)
    inputs = read_inputs(hp, settings, placement, day, resumed=began is not None)
    check_trainable(inputs.config, bool(hp.lora), placement)
    if hp.train_vision and not inputs.prepared.report.images:
        raise InputError("`train_vision` is set, and the data has no images. Remove it, or check the data's columns.")
    notice(inputs.prepared.report.summary())
    if inputs.learns_tokens:
        notice("The data has chat tokens that this model never learnt, so the adapter trains the embeddings too.")
    fit = inputs.fit(hp, settings)
    hp = _with_generation_batch(hp, inputs, fit, placement, began or {})
    lineage = TrialLineage.begin(hp, inputs, goal.trials)
    asked = judged_prompts(hp, inputs, lineage.lineage, day, {goal.metric, settings.metric_for_best_model})
    on_policy = bool(hp.sampled_answers)  # then the data has no answers, so every validation generates its own
    held_out = len(asked.questions.prompts if on_policy and asked else inputs.held_out)
    steps_per_epoch = inputs.steps.steps_per_epoch * hp.updates_per_batch
    schedule = make_schedule(settings, steps_per_epoch, goal, held_out, costly=on_policy)
    judged = _judged_steps(schedule, hp.generation.steps) if asked else frozenset()
    judged |= schedule.validate_at if on_policy else set()
    schedule = replace(schedule, validate_at=schedule.validate_at | (judged - {0}), patience=hp.early_stopping_patience)
    if schedule.patience and (validations := len(schedule.validate_at - {0})) < schedule.patience + 2:
        warn(
            f"`early_stopping_patience: {schedule.patience}` has no effect on a trial of {validations} validation(s). "
            "Set `training_args.eval_steps` or `generation.steps`."
        )
    lineage.add(
        steps=schedule.result_steps(settings.load_best_model_at_end),
        judged=[prompt.key for prompt in asked.questions.prompts] if asked else (),
        judges=fallible_identities(hp.training_judge, hp.cache)
        | ranks.on_rank_zero(lambda: {judge for one in hp.datasets for judge in judges_of(one.path)}),
    )
    settings = _with_warm_up(settings, schedule, began)
    arguments = library_arguments(settings, schedule.steps, scratch)
    factory = ModelFactory(hp, inputs.start, placement, inputs.max_length, inputs.learns_tokens, settings.seed)
    frozen = {role: factory.frozen(opened) for role, opened in inputs.frozen.items()}
    frozen |= {role: as_teacher(frozen[role], wanted) for role, wanted in hp.frozen_models.items() if wanted.divergence}
    best_by = BestBy.of(hp, settings, goal)
    return Setup(
        hp,
        settings,
        placement,
        inputs,
        frozen,
        schedule,
        fit,
        arguments,
        factory,
        lineage,
        asked,
        judged,
        best_by,
        day,
    )


def _with_warm_up(settings: Settings, schedule: Schedule, began: Mapping[str, Any] | None) -> Settings:
    """The default warm-up ends halfway to ASHA's first rung, which else would compare trials that have hardly moved."""
    if not settings.has_default_warm_up:
        return settings
    warm_up, first_rung = settings.training_args["warmup_steps"], min(schedule.milestones)
    if began:
        warm_up = began["training_args"]["warmup_steps"]
    elif first_rung < schedule.steps and first_rung <= math.ceil(warm_up * schedule.steps):
        warm_up = first_rung // 2
    return replace(settings, training_args=settings.training_args | {"warmup_steps": warm_up})


def _with_generation_batch(
    hp: Method, inputs: Inputs, fit: Fit, placement: Placement, began: Mapping[str, Any]
) -> Method:
    """Chosen once and recorded, so that the baseline, each validation and a resume all have the same batches."""
    if hp.is_reward_model or "max_tokens_per_batch" in hp.generation.model_fields_set:
        return hp
    if not (tokens := began.get("generation", {}).get("max_tokens_per_batch")):
        judge = 0 if fit.setting.judge_stays else fit.setting.judge_weights
        held = fit.memory.weights + fit.memory.gradients + fit.memory.optimizer + judge
        shape = functools.partial(shape_of, inputs.config, False, hp.model_kwargs.trust_remote_code)
        tokens = tokens_that_fit(shape, placement, held)
    return hp.model_copy(update={"generation": hp.generation.model_copy(update={"max_tokens_per_batch": tokens})})


def _judged_steps(schedule: Schedule, every: int | None) -> frozenset[int]:
    return schedule.milestones | set(range(0, schedule.steps + 1, every) if every else ())


def _silence_libraries() -> None:
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed")  # at DeepSpeed's calls
    warnings.filterwarnings("ignore", "`broadcast_buffers`", FutureWarning)  # at Accelerate's
    if not ranks.is_rank_zero():
        transformers.logging.disable_progress_bar()
        warnings.simplefilter("ignore")
