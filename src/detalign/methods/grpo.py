"""GRPO and its relatives: the policy learns from which of its answers to one prompt get the higher rewards."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from detalign.common.errors import suggest
from detalign.config.metrics import LOSS, MEAN_OF, Metric, PerExampleStats
from detalign.config.on_policy import OnPolicy
from detalign.config.roles import PUBLIC, PUBLIC_NAME, RECIPE, UNCACHED
from detalign.config.sections import SWITCH
from detalign.config.user_code import FUNCTION_NAME
from detalign.methods.base import FrozenModel, Objective, Outputs
from detalign.methods.losses.advantages import Scaling, advantages
from detalign.methods.losses.policy import POLICY_LOSSES, Correction, SampledAnswers, sampling_weights, token_kl
from detalign.methods.losses.user import UserLoss
from detalign.methods.on_policy import SamplingMethod
from detalign.methods.records import Example, Rollout, RolloutGroup

if TYPE_CHECKING:
    from torch import Tensor


class Grpo(SamplingMethod):
    method: ClassVar = "grpo"
    title: ClassVar = "reinforcement learning"
    example_noun: ClassVar = "answers with different rewards"
    stays_near_start: ClassVar = True
    needs_sampling_logps: ClassVar = True
    default_answers: ClassVar = 8
    default_new_tokens: ClassVar = 512
    learning_rates: ClassVar = (1e-6, 1e-5)
    headline: ClassVar = ("grpo_loss", "kl_beta")

    on_policy: Annotated[OnPolicy | None, SWITCH, PUBLIC | UNCACHED] = OnPolicy()
    """How the answers are sampled and judged. By default there are 8, of up to 512 tokens."""
    grpo_loss: Annotated[str, PUBLIC_NAME | UNCACHED] = "dapo"
    """Or `grpo`, `dr_grpo`, `cispo`, `gspo`, `rloo`, or your own as `losses.py:name`."""
    loss_kwargs: Annotated[dict[str, Any], UNCACHED] = {}
    """More arguments for your own loss."""
    kl_beta: Annotated[NonNegativeFloat, RECIPE] = 0.0
    """TRL's `beta`: the weight of the KL from the starting model. At 0 no reference runs."""
    epsilon: Annotated[float, RECIPE] = Field(default=0.2, gt=0)
    """How far the ratio of new to old probability may move from 1 before it is clipped."""
    epsilon_high: Annotated[PositiveFloat | None, RECIPE] = None
    """The same upwards, by default `epsilon`. For `cispo` it is the largest ratio, by default 5."""
    num_iterations: Annotated[PositiveInt, RECIPE] = 1
    """Steps on each batch of answers."""
    scale_rewards: Annotated[Scaling | None, RECIPE] = None
    """Divides advantages by the spread of their `group` (the default), of the `batch`, or `none` (that of `rloo`)."""
    mask_truncated_completions: Annotated[bool, RECIPE] = False
    """Does not train on answers that were cut off. Their rewards still count in their group."""
    sampling_correction: Annotated[Correction, RECIPE] = "token_truncate"
    """Weights a server's answers by our probability over its own: `none`, or TRL's `vllm_importance_sampling_mode`."""
    sampling_correction_max: Annotated[float, RECIPE] = Field(default=3.0, gt=1)
    """Weights above this are truncated or masked."""

    @field_validator("grpo_loss")
    @classmethod
    def _known_loss(cls, name: str) -> str:
        if name not in POLICY_LOSSES and not FUNCTION_NAME.fullmatch(name):
            fix = "Write your own as `losses.py:name`." if re.search(r"[.:]", name) else suggest(name, POLICY_LOSSES)
            raise ValueError(f"unknown loss `{name}`. {fix}")
        return name

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_in_trl(cls, given: Any) -> Any:
        return ("group" if given else "none") if isinstance(given, bool) else given

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if not self.on_policy:
            raise ValueError("GRPO always trains on the model's own answers. Remove `on_policy`, or make it a map.")
        if self.loss_kwargs and not self.has_own_loss:
            raise ValueError("`loss_kwargs` is for a loss of your own, such as `grpo_loss: losses.py:name`. Remove it.")
        return self

    @classmethod
    def variant(cls, settings: Mapping[str, Any]) -> tuple[str, Any] | None:
        return ("GRPO with the loss", settings["grpo_loss"]) if settings.get("grpo_loss") else None

    @property
    def has_own_loss(self) -> bool:
        return self.grpo_loss not in POLICY_LOSSES

    @property
    def kl_in_loss(self) -> bool:
        """RLOO subtracts it from the reward instead."""
        return bool(self.kl_beta) and self.grpo_loss != "rloo"

    @property
    def corrects_sampling(self) -> bool:
        """Our own sampler runs the very weights that are trained, and so needs no correction."""
        return bool(self.on_policy and self.on_policy.server) and self.sampling_correction != "none"

    @property
    def updates_per_batch(self) -> int:
        return self.num_iterations

    @property
    def user_functions(self) -> dict[str, list[str]]:
        return super().user_functions | {"grpo_loss": [self.grpo_loss] * self.has_own_loss}

    @property
    def frozen_models(self) -> dict[str, FrozenModel]:
        return {"reference": FrozenModel("model_name")} if self.kl_beta else {}

    @property
    def objective(self) -> Objective:
        return PolicyGradient(self)

    @property
    def rollout_objective(self) -> Objective | None:
        return LogRatioToReference(self) if self.kl_beta and not self.kl_in_loss else None

    def examples_from(self, groups: Sequence[RolloutGroup]) -> list[list[Example]]:
        """One for each roll-out that has a gradient. The others need no forward pass, but count in the step's mean."""
        is_rloo = self.grpo_loss == "rloo"
        rewards = [np.array(list(map(self._penalized_reward, group.rollouts))) for group in groups]
        found = advantages(rewards, self.scale_rewards or ("none" if is_rloo else "group"), leave_one_out=is_rloo)
        always = self.kl_in_loss or self.has_own_loss
        trained = [
            [at for at, one in enumerate(group.rollouts) if not self._is_masked(one) and (always or own[at])]
            for group, own in zip(groups, found, strict=True)
        ]
        divisor = self._divisor([one for group in groups for one in group.rollouts])
        count = sum(map(len, trained))  # the loop divides by it

        def example(number: int, at: int) -> Example:
            group, rollout = groups[number], groups[number].rollouts[at]
            share = count / divisor(rollout)
            return group.example(rollout, advantages=found[number][at], rewards=rewards[number][at], shares=share)

        return [[example(number, at) for at in own] for number, own in enumerate(trained)]

    def _is_masked(self, rollout: Rollout) -> bool:
        return self.mask_truncated_completions and not rollout.stopped

    def _penalized_reward(self, rollout: Rollout) -> float:
        if (reward := self.reward(rollout)) is None:
            return np.nan
        return reward if self._is_masked(rollout) else reward - self.kl_beta * rollout.stats.get("log_ratio", 0.0)

    def _divisor(self, step: Sequence[Rollout]) -> Callable[[Rollout], int]:
        """What the loss of each token of a roll-out is divided by."""
        mean = "tokens" if self.has_own_loss else POLICY_LOSSES[self.grpo_loss].mean
        if mean == "answers":
            return lambda rollout: rollout.tokens * len(step)
        assert self.answer_limit
        sampled = sum(one.tokens for one in step if not self._is_masked(one))
        total = sampled if mean == "tokens" else self.answer_limit * len(step)
        return lambda rollout: total

    def why_never_reported(self, metric: str) -> str | None:
        if metric == "eval_loss":
            return (
                "GRPO's loss is near 0 however good the model is. Use `eval_win_rate` or `eval_score`, with "
                "`smaller_is_better: false`."
            )
        return super().why_never_reported(metric)


def _by_rollout(examples: Sequence[Example], like: Tensor) -> Callable[[Tensor], Tensor]:
    """From a row for each branch to a row for each roll-out, in which its branches follow each other."""
    if len(examples) == len(like):
        return lambda values: values
    starts = iter(range(0, like.numel(), like.shape[1]))
    rows: list[NDArray[np.int64]] = [
        np.concatenate([next(starts) + np.arange(np.count_nonzero(one.weights)) for one in example.answers])
        for example in examples
    ]
    width = max(map(len, rows))
    index = like.long().new_tensor(np.stack([np.pad(row, (0, width - len(row)), constant_values=-1) for row in rows]))
    return lambda values: values.flatten()[index].masked_fill(index < 0, 0)


def _per_token(name: str) -> Callable[[PerExampleStats], float | None]:
    return lambda s: float(s[name].sum(dtype=np.float64) / s["tokens"].sum(dtype=np.float64)) if name in s else None


class PolicyGradient(Objective):
    keeps_prompts_together = True
    metrics = (
        Metric("loss", None, LOSS.compute, in_validation=False),
        Metric("kl", None, _per_token("kl"), in_validation=False),
        Metric("clip_rate", None, _per_token("clipped"), in_validation=False),
    )

    def __init__(self, hp: Grpo) -> None:
        assert hp.on_policy
        self.hp, self.temperature, self.needs_frozen = hp, hp.on_policy.temperature, hp.kl_in_loss

    def load(self) -> None:
        if self.hp.has_own_loss:
            self._own = UserLoss(self.hp.grpo_loss, ("answers",), "answer", self.hp.loss_kwargs, self.metrics)

    def __call__(
        self, examples: Sequence[Example], outputs: Outputs, frozen: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        hp, joined = self.hp, _by_rollout(examples, outputs.logps)
        logps, mask = joined(outputs.logps), joined(outputs.weights)
        arrays = {name: joined(values) for name, values in outputs.arrays.items()}
        old = arrays.get("old_logps", logps.detach())
        answers, stats = SampledAnswers(logps, old, arrays["advantages"], arrays["rewards"], mask), {}
        if hp.has_own_loss:
            losses, own = self._own((answers, hp), like=logps)
            stats = {MEAN_OF + name: values for name, values in own.items()}
        else:
            losses, clipped = POLICY_LOSSES[hp.grpo_loss].function(answers, hp)
            stats = {"clipped": (clipped * mask).sum(1)}
        if hp.corrects_sampling:
            mode, most = hp.sampling_correction, hp.sampling_correction_max
            losses = losses * sampling_weights(old, arrays["sampling_logps"], mode, most)
        if hp.kl_in_loss:  # the ratio makes its gradient that of the KL itself, as in TRL
            kl = token_kl(logps, joined(frozen["reference"])) * answers.log_ratio.exp()
            losses, stats["kl"] = losses + hp.kl_beta * kl, kl.sum(1)
        return stats | {"loss": (losses.masked_fill(mask == 0, 0) * arrays["shares"]).sum(1), "tokens": mask.sum(1)}


class LogRatioToReference(Objective):
    """What RLOO subtracts from an answer's reward."""

    keeps_prompts_together = True
    metrics = (Metric("kl", None, _per_token("log_ratio")),)

    def __init__(self, hp: Grpo) -> None:
        assert hp.on_policy
        self.temperature = hp.on_policy.temperature

    def __call__(
        self, examples: Sequence[Example], outputs: Outputs, frozen: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        joined = _by_rollout(examples, outputs.logps)
        log_ratio = joined(outputs.logps - frozen["reference"]).sum(1)
        return {"log_ratio": log_ratio, "tokens": joined(outputs.weights).sum(1)}
