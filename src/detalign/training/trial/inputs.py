"""A trial's model files, tokenizer and examples. Training and `detalign data` get them in the same way."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from detalign.common.errors import InputError
from detalign.config.judge import JudgeSettings
from detalign.config.settings import Settings
from detalign.data.images.processor import processor_of
from detalign.data.prepare import PreparedData, prepare
from detalign.data.tokenize.ranking import EQUAL_ONCE_CUT
from detalign.data.tokenize.truncation import NO_ROOM
from detalign.data.training_prompts import training_prompts
from detalign.generation.judges.reward_model import HOW_TO_TRUST, cannot_load
from detalign.methods import Method
from detalign.methods.base import FrozenModel
from detalign.methods.records import Examples, ExampleStream
from detalign.models.loading.frozen import (
    check_sees_alike,
    is_published_quantized,
    naming_its_setting,
    open_frozen,
    teacher_quantization,
)
from detalign.models.loading.opening import Opened, open_for_trial, read_config
from detalign.models.loading.unlearnt import has_unlearnt_tokens
from detalign.models.memory.report import Fit, estimate_fit
from detalign.models.memory.setting import FrozenShape
from detalign.models.memory.shape import Shape, shape_of
from detalign.models.positions import model_limit
from detalign.models.stages.stage_plan import plan_stages
from detalign.runtime import sources
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.sources import ModelSource
from detalign.training.micro_batches import router_coefficient
from detalign.training.steps import EpochSteps, StreamedSteps


@dataclass(frozen=True)
class Inputs:
    start: Opened
    frozen: dict[str, Opened]
    """By role."""
    max_length: int
    """No sequence of the trial is longer: `max_length`, or without it a bound from the data."""
    prepared: PreparedData
    train: Examples | ExampleStream
    held_out: Examples
    steps: EpochSteps | StreamedSteps
    """With `on_policy`, of prompts that are yet to be answered."""
    learns_tokens: bool
    """Whether the data has tokens that the model never learnt, so that an adapter must train the embeddings too."""

    @property
    def source(self) -> ModelSource:
        return self.start.source

    @property
    def config(self) -> Any:
        return self.start.config

    @property
    def tokenizer(self) -> Any:
        return self.start.tokenizer

    @property
    def truncated(self) -> bool:
        """Whether the limits change any example that is known before training."""
        report = self.prepared.report
        return any(report.cut.values()) or not report.dropped.keys().isdisjoint((NO_ROOM, EQUAL_ONCE_CUT))

    def fit(self, hp: Method, settings: Settings, device_memory: float | None = None) -> Fit:
        longest = self.max_length
        if hp.streaming and not hp.max_length:
            lengths = self.prepared.lengths()
            longest = int((lengths[:, 0] + lengths[:, 1:].max(axis=1)).max())
        return estimate_fit(
            hp,
            settings,
            self.config,
            self.train,
            longest,
            device_memory,
            [_frozen_shape(wanted, self.frozen[role]) for role, wanted in hp.frozen_models.items()],
            self.learns_tokens,
            _judge_shape(hp),
        )


def _frozen_shape(wanted: FrozenModel, opened: Opened) -> FrozenShape:
    shape = shape_of(opened.config, False, opened.trust_remote_code) if wanted.name else None
    if wanted.divergence:
        quantization = "nf4" if is_published_quantized(opened) else teacher_quantization(wanted, opened)
        return FrozenShape(shape, teaches=True, quantization=quantization)
    return FrozenShape(shape, not wanted.precomputed, is_base=not (wanted.name or wanted.sync or opened.source.adapter))


def _judge_shape(hp: Method) -> Shape | None:
    """Those of `on_policy` stay loaded together. Validation loads its reward models one at a time."""
    staying = hp.training_judge.reward_models if hp.training_judge else []
    shapes = [_reward_model_shape(judge, hp) for judge in staying or (hp.judge.reward_models if hp.judge else [])]
    largest = max(shapes, key=lambda shape: shape.parameters, default=None)
    return replace(largest, parameters=sum(one.parameters for one in shapes)) if largest and staying else largest


def _reward_model_shape(judge: JudgeSettings, hp: Method) -> Shape:
    try:
        source = ranks.local_rank_zero_first(
            lambda: sources.resolve(judge.name, hp.cache, need_weights=False, pins=hp.pins)
        )
        config = read_config(source, judge.trust_remote_code, HOW_TO_TRUST)
        return shape_of(config, True, judge.trust_remote_code)
    except InputError as error:
        raise cannot_load(error) from None


def read_inputs(
    hp: Method,
    settings: Settings,
    placement: Placement,
    day: str | None = None,
    need_weights: bool = True,
    resumed: bool = False,
) -> Inputs:
    """All ranks must call it. `day` is the date that a chat template takes for today."""
    start = open_for_trial(_starting_source(hp, need_weights), hp)
    config, tokenizer = start.config, start.tokenizer
    _check_split(start, settings, placement)
    _check_router(hp, settings, config)
    frozen = {role: open_frozen(wanted, hp, start, need_weights) for role, wanted in hp.frozen_models.items()}
    for role, wanted in hp.frozen_models.items():
        if wanted.name:
            with naming_its_setting(wanted):
                _check_split(frozen[role], settings, placement)
    limit = model_limit(config)
    prepared = ranks.local_rank_zero_first(lambda: prepare(hp, tokenizer, limit, day, resumed))
    if len(set(ranks.gather((prepared.train.fingerprint, prepared.eval.fingerprint)))) > 1:
        raise InputError("The nodes of this trial read different data or tokenizers. Give all of them the same files.")

    max_length, train = prepared.recipe.limits.longest, prepared.train
    rows = functools.partial(hp.rows, max_length=max_length)
    steps: EpochSteps | StreamedSteps
    if isinstance(train, ExampleStream):
        steps = StreamedSteps(train, settings.step_size, settings.data_seed, settings.max_steps, placement, rows)
    else:
        train = rows(train)
        if hp.sampled_answers:
            splits = prepared.source_splits
            train = ranks.local_rank_zero_first(lambda: training_prompts(splits, "train", tokenizer, hp.cache))
        seed = settings.data_seed if hp.shuffle else None
        steps = EpochSteps(train, settings.step_size, seed, settings.dataloader_drop_last)
    named = hp.chat_tokens.special_tokens if hp.chat_tokens else []
    learns_tokens = bool(hp.lora) and has_unlearnt_tokens(
        start,
        named,
        (example for step in steps.steps_after(0, None) for example in step.examples),
        read_weights=need_weights or not start.source.revision,
    )
    held_out = rows(prepared.eval)
    is_unknown = hp.streaming or hp.tool_code  # the tools' schemas and observations make a prompt longer
    longest = max_length if hp.max_length or is_unknown else min(_longest_sequence(hp, prepared), max_length)
    for role, wanted in hp.frozen_models.items():
        if wanted.name and prepared.report.images:
            check_sees_alike(role, frozen[role], processor_of(tokenizer))
        if wanted.divergence and (most := frozen[role].limit) < longest:
            raise InputError(
                f"`{wanted.setting}`: {wanted.name} reads at most {most:,} tokens, and a prompt with its answer may "
                f"have {longest:,}. Set `max_length: {most}`."
            )
    return Inputs(start, frozen, longest, prepared, train, held_out, steps, learns_tokens)


def _longest_sequence(hp: Method, prepared: PreparedData) -> int:
    """Any prompt may get any answer: another row's under KTO, or one that the model writes."""
    prompt, *answers = prepared.lengths().max(axis=0).tolist()
    sampled = hp.answer_limit if hp.sampled_answers else None
    return prompt + max(*answers, sampled or 0, hp.max_new_tokens if hp.answers_prompts else 0)


def _check_split(model: Opened, settings: Settings, placement: Placement) -> None:
    if placement.sequence_group:
        placement.sequence_group.check_heads(model.config.get_text_config().num_attention_heads)
    if (stages := settings.parallelism.pp) > 1:
        plan_stages(model.config, model.is_reward_model, stages, len(model.tokenizer), model.trust_remote_code)


def _check_router(hp: Method, settings: Settings, config: Any) -> None:
    split = settings.parallelism
    if split.sp * split.pp > 1 and router_coefficient(hp, config):
        needs, key = ("whole rows", "sp_size") if split.sp > 1 else ("all layers at once", "pp_size")
        raise InputError(f"The router's loss needs {needs}. Remove `{key}`, or set `router_aux_loss_coef: 0`.")


def _starting_source(hp: Method, need_weights: bool) -> ModelSource:
    adapter = hp.lora.adapter if hp.lora else None
    name, base = (adapter, hp.model) if adapter else (hp.model, None)
    revision = hp.model_kwargs.revision
    source = ranks.local_rank_zero_first(lambda: sources.resolve(name, hp.cache, revision, base, need_weights, hp.pins))
    if adapter and not source.adapter:
        raise InputError(f"`lora.adapter`: {adapter} holds full weights. Name it in `model_ckpt` instead.")
    return source
