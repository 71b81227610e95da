"""Distillation: the student learns a teacher's next-token distribution, on its own answers or on the data's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, model_validator

from detalign.config.hyperparameters import RowKind, TrainOn
from detalign.config.metrics import LOSS, Metric, PerExampleStats
from detalign.config.on_policy import OnPolicy
from detalign.config.roles import MAY_CHANGE, PUBLIC, PUBLIC_NAME, RECIPE, UNCACHED
from detalign.config.searcher import Searcher
from detalign.methods.base import Divergence, FrozenModel, Objective, Outputs, to_device
from detalign.methods.on_policy import SamplingMethod
from detalign.methods.records import Example, RolloutGroup

if TYPE_CHECKING:
    from torch import Tensor


class Distill(SamplingMethod):
    method: ClassVar = "distill"
    title: ClassVar = "distillation"
    accuracy_counts_tokens: ClassVar = True
    learning_rates: ClassVar = (1e-6, 1e-5)
    keeps_dropout: ClassVar = True
    needs_judge: ClassVar = False
    default_answers: ClassVar = 1
    default_new_tokens: ClassVar = 512
    headline: ClassVar = ("teacher", "distill_beta")
    loss_scale_keys: ClassVar = ("distill_beta", "distill_temperature")
    target_keys: ClassVar = ("teacher", "teacher_quantization", "on_policy", "train_on")

    teacher: Annotated[str | None, MAY_CHANGE | PUBLIC_NAME | UNCACHED] = None
    """The model to learn from, with the same vocabulary: a Hub id, a folder or an earlier result."""
    teacher_quantization: Annotated[Literal["nf4", "int8"] | None, RECIPE] = None
    """Holds the teacher's weights in 4 or 8 bits, unsharded."""
    distill_beta: Annotated[float, RECIPE] = Field(default=1.0, ge=0, le=1)
    """TRL's `beta`: 1 is the reverse KL, 0 the forward KL, and between them lies the Jensen-Shannon divergence."""
    distill_temperature: Annotated[PositiveFloat | None, RECIPE] = None
    """Divides both models' logits in the loss. Default: `on_policy.temperature`, or else 1."""
    train_on: Annotated[TrainOn, MAY_CHANGE | PUBLIC] = "assistant"
    """Which turns of a conversation the loss covers."""

    @model_validator(mode="after")
    def _has_a_teacher(self) -> Self:
        if not self.teacher:
            raise ValueError("no teacher. Set `teacher` to a model with the student's vocabulary.")
        if self.on_policy and self.train_on != "assistant":
            raise ValueError("`train_on` has no effect with `on_policy`, which trains the sampled tokens. Remove it.")
        return self

    @classmethod
    def variant(cls, settings: Mapping[str, Any]) -> tuple[str, Any] | None:
        answers = "its own answers" if settings.get("on_policy") else "the data's answers"
        return (f"on {answers}, from the teacher", settings["teacher"]) if settings.get("teacher") else None

    @property
    def row_kind(self) -> RowKind:
        return "prompts" if self.on_policy else "supervised"

    @property
    def trained_turns(self) -> TrainOn:
        return self.train_on

    @property
    def frozen_models(self) -> dict[str, FrozenModel]:
        divergence = Divergence(self.distill_beta, self.distill_temperature or self.objective.temperature)
        teacher = FrozenModel("teacher", self.teacher, divergence=divergence, quantization=self.teacher_quantization)
        return {"teacher": teacher}

    @property
    def objective(self) -> Objective:
        return TeacherDivergence(self.on_policy)

    def examples_from(self, groups: Sequence[RolloutGroup]) -> list[list[Example]]:
        return [[group.example(rollout) for rollout in group.rollouts] for group in groups]

    def warnings(self, searcher: Searcher) -> list[str]:
        """Each trial is measured on answers of its own, but against one teacher, so the metrics do compare."""
        if self.teacher == self.model and not (self.lora and self.lora.adapter):
            return ["The teacher is the student's starting model, so there is nothing to learn from it."]
        return []


def _by_example(values: Tensor, examples: Sequence[Example]) -> Tensor:
    """Sums the values of each example's answers. A roll-out with tools may have several."""
    if len(values) == len(examples):
        return values
    owners = to_device([at for at, example in enumerate(examples) for _ in example.answers], values)
    return (values * (owners == to_device(range(len(examples)), values)[:, None])).sum(1)


def _mean_a_token(name: str) -> Callable[[PerExampleStats], float]:
    return lambda stats: float(stats[name].sum(dtype=np.float64) / stats["tokens"].sum(dtype=np.float64))


class TeacherDivergence(Objective):
    """A mean over the step's trained tokens."""

    needs_top1 = True
    metrics = (
        LOSS,
        Metric("accuracy", "higher", _mean_a_token("agreeing_tokens"), in_training=False),
        Metric("forward_kl", "lower", _mean_a_token("forward_kl"), in_training=False),
        Metric("reverse_kl", "lower", _mean_a_token("reverse_kl"), in_training=False),
    )

    def __init__(self, on_policy: OnPolicy | None) -> None:
        self.temperature = (on_policy and on_policy.temperature) or 1.0
        self.keeps_prompts_together = bool(on_policy and on_policy.answers > 1)

    def units(self, example: Example) -> float:
        return float(sum(answer.weights.sum(dtype=np.float64) for answer in example.answers))

    def __call__(
        self, examples: Sequence[Example], outputs: Outputs, frozen: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        forward, reverse = outputs.teacher_kls
        by_token = {
            "loss": outputs.divergence * outputs.weights,
            "agreeing_tokens": outputs.top1,
            "forward_kl": forward,
            "reverse_kl": reverse,
            "tokens": outputs.weights > 0,
        }
        return {name: _by_example(values.sum(1), examples) for name, values in by_token.items()}

    def predictions(self, stats: PerExampleStats) -> dict[str, NDArray[Any]]:
        tokens = stats["tokens"].astype(int)
        means = {"correct": stats["agreeing_tokens"] / tokens, "loss": stats["loss"] / stats["units"]}
        return means | {name: stats[name] / tokens for name in ("forward_kl", "reverse_kl")} | {"tokens": tokens}
