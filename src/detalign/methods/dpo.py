"""DPO and its relatives: the losses of `detalign.methods.losses` on pairs, and KTO on single answers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from detalign.common.errors import InputError, suggest
from detalign.config.answer_metrics import ANSWER_METRICS, JUDGE_METRICS
from detalign.config.hyperparameters import RowKind
from detalign.config.metrics import LOSS, MEAN_OF, Direction, Metric, PerExampleStats, balanced_mean, mean, wins
from detalign.config.roles import MAY_CHANGE, PUBLIC_NAME, RECIPE, UNCACHED
from detalign.config.searcher import Searcher
from detalign.config.user_code import FUNCTION_NAME
from detalign.methods.base import FrozenModel, Objective, Outputs, ReferenceSync, to_device
from detalign.methods.losses import preference
from detalign.methods.losses.mismatch import Mismatched
from detalign.methods.losses.policy import token_kl
from detalign.methods.losses.preference import Side
from detalign.methods.losses.table import LOSSES, USER_LOSS, Loss
from detalign.methods.losses.user import UserLoss
from detalign.methods.on_policy import SamplingMethod
from detalign.methods.pairs import PairObjective
from detalign.methods.records import Answer, Example, Examples, RolloutGroup

if TYPE_CHECKING:
    from torch import Tensor


class Dpo(SamplingMethod):
    method: ClassVar = "dpo"
    title: ClassVar = "preference optimization"
    stays_near_start: ClassVar = True
    ranks_pairs: ClassVar = True
    example_noun: ClassVar = "a pair"
    learning_rates: ClassVar = (5e-7, 5e-6)
    headline: ClassVar = ("dpo_loss", "dpo_beta")
    loss_scale_keys: ClassVar = (
        "dpo_beta", "dpo_loss", "loss_weights", "sft_loss_ratio", "label_smoothing", "ld_alpha", "use_weighting",
        "f_divergence_type", "simpo_gamma", "dpop_lambda", "loss_kwargs",
    )  # fmt: skip

    dpo_beta: Annotated[PositiveFloat, RECIPE] = 0.1
    """How strongly the model is held to the reference."""
    dpo_loss: Annotated[list[str], PUBLIC_NAME | UNCACHED] = Field(default=["sigmoid"], min_length=1)
    """A loss, your own as `losses.py:name`, or a list of them to sum."""
    loss_weights: Annotated[list[float] | None, RECIPE] = None
    """One weight for each loss of that list."""
    sft_loss_ratio: Annotated[NonNegativeFloat, RECIPE] = 0.0
    """Adds this much of the chosen answer's negative log-prob per token."""
    loss_kwargs: Annotated[dict[str, Any], UNCACHED] = {}
    """More arguments for your own loss."""
    loss_metrics: Annotated[dict[str, Direction], MAY_CHANGE | UNCACHED] = {}
    """Metrics of your own loss that may choose a trial or a step, each `higher` or `lower`."""

    precompute_ref_log_probs: Annotated[bool, MAY_CHANGE | RECIPE] = True
    """Caches the reference's log-probs, instead of computing them at each step."""
    ref_model_name: Annotated[str | None, MAY_CHANGE | PUBLIC_NAME] = None
    """A reference other than the starting model, with the same vocabulary."""
    reference_free: Annotated[bool, RECIPE] = False
    """Counts the reference's log-probs as zero, and computes none."""
    sync_ref_model: Annotated[bool, RECIPE] = False
    """Lets the reference follow the policy, as in TR-DPO."""
    ref_model_mixup_alpha: Annotated[float, RECIPE] = Field(default=0.6, ge=0, le=1)
    """The share of the policy that is then mixed into the reference."""
    ref_model_sync_steps: Annotated[PositiveInt, RECIPE] = 512
    """The steps between two such updates."""

    label_smoothing: Annotated[float, RECIPE] = Field(default=0.0, ge=0, lt=0.5)
    """The share of flipped labels. As in TRL, `sigmoid` does not use it, but `robust` does."""
    ld_alpha: Annotated[float | None, RECIPE] = Field(default=None, ge=0, le=1)
    """LD-DPO: the weight of the longer answer's tokens past the shorter one's end."""
    use_weighting: Annotated[bool, RECIPE] = False
    """Gives more weight to pairs that the model would write itself (WPO)."""
    f_divergence_type: Annotated[str, RECIPE] = "reverse_kl"
    """Or `forward_kl`, `js_divergence` or `alpha_divergence`."""
    f_alpha_divergence_coef: Annotated[float, RECIPE] = 0.5
    """The alpha of `alpha_divergence`."""
    discopop_tau: Annotated[PositiveFloat, RECIPE] = 0.05
    """The temperature with which `discopop` blends its two losses."""
    simpo_gamma: Annotated[NonNegativeFloat, RECIPE] = 0.5
    """The margin that `simpo` aims at."""
    dpop_lambda: Annotated[NonNegativeFloat, RECIPE] = 50.0
    """How much `dpop` penalizes a fall in the chosen answer's log-prob."""
    desirable_weight: Annotated[NonNegativeFloat, RECIPE] = 1.0
    """The weight of good answers in `kto` and `kto_pair`."""
    undesirable_weight: Annotated[NonNegativeFloat, RECIPE] = 1.0
    """The weight of bad ones."""

    @field_validator("dpo_loss", mode="before")
    @classmethod
    def _known_losses(cls, given: Any) -> Any:
        names = given if isinstance(given, list) else [given]
        for name in map(str, names):
            if name not in LOSSES and not FUNCTION_NAME.fullmatch(name):
                fix = "Write your own as `losses.py:name`." if re.search(r"[.:]", name) else suggest(name, LOSSES)
                raise ValueError(f"unknown loss `{name}`. {fix}")
        return names

    @field_validator("f_divergence_type")
    @classmethod
    def _known_divergence(cls, name: str) -> str:
        known = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
        if name not in known:
            raise ValueError(f"unknown divergence `{name}`. {suggest(name, known)}")
        return name

    def _changed(self, key: str) -> bool:
        return getattr(self, key) != type(self).model_fields[key].default

    @model_validator(mode="after")
    def _fits_the_loss(self) -> Self:
        names = ", ".join(self.dpo_loss)
        if self.loss_weights is not None and len(self.loss_weights) != len(self.dpo_loss):
            raise ValueError(f"`loss_weights` needs one weight for each of: {names}.")
        if "kto" in self.dpo_loss and (len(self.dpo_loss) > 1 or self.reference_free):
            raise ValueError(
                "`kto` takes unpaired rows and a reference, so it cannot be mixed. On pairs use `kto_pair`."
            )
        if "kto" in self.dpo_loss and self.on_policy:
            raise ValueError("`on_policy` makes pairs, and `kto` is an unpaired loss. Use `kto_pair`, or another loss.")
        if "exo_pair" in self.dpo_loss and not self.label_smoothing:
            raise ValueError("`exo_pair` needs `label_smoothing` above 0. Its paper uses 0.001.")
        for key in filter(self._changed, ("loss_kwargs", "loss_metrics")):
            if not self.user_losses:
                raise ValueError(f"`{key}` is for a loss of your own, such as `dpo_loss: losses.py:name`. Remove it.")
        used = {key for loss, _ in self.losses for key in loss.settings}
        for key in sorted({key for loss in LOSSES.values() for key in loss.settings} - used):
            if self._changed(key):
                users = ", ".join(name for name, loss in LOSSES.items() if key in loss.settings)
                raise ValueError(f"`{key}` has no effect on {names}. Remove it, or set `dpo_loss` to one of: {users}.")
        # These two redefine every term of a mix. Only the `sft` term may ignore them.
        for key in filter(self._changed, ("f_divergence_type", "use_weighting")):
            built_in = [name for name in self.dpo_loss if name in LOSSES and name != "sft"]
            if others := [name for name in built_in if key not in LOSSES[name].settings]:
                raise ValueError(f"`{key}` is not defined for {others[0]}. Remove one of the two.")
        if self._changed("f_alpha_divergence_coef") and self.f_divergence_type != "alpha_divergence":
            raise ValueError("`f_alpha_divergence_coef` needs `f_divergence_type: alpha_divergence`.")
        return self

    @model_validator(mode="after")
    def _fits_the_reference(self) -> Self:
        for key in ("ref_model_name", "sync_ref_model"):
            if self._changed(key) and not self.frozen_models:
                raise ValueError(f"`{key}` has no effect, since this loss uses no reference. Remove it.")
        for key in ("ref_model_mixup_alpha", "ref_model_sync_steps"):
            if self._changed(key) and not self.sync_ref_model:
                raise ValueError(f"`{key}` needs `sync_ref_model: true`.")
        if (
            self.sync_ref_model
            and self.precompute_ref_log_probs
            and "precompute_ref_log_probs" in self.model_fields_set
        ):
            raise ValueError("`sync_ref_model` moves the reference. Set `precompute_ref_log_probs: false`.")
        if self.sync_ref_model and self.ref_model_name:
            raise ValueError(
                "`sync_ref_model` mixes the policy into its own starting weights. Remove `ref_model_name`."
            )
        return self

    @classmethod
    def variant(cls, settings: Mapping[str, Any]) -> tuple[str, Any] | None:
        return ("DPO with the loss", settings["dpo_loss"]) if settings.get("dpo_loss") else None

    @property
    def losses(self) -> list[tuple[Loss, float]]:
        weights = self.loss_weights or [1.0] * len(self.dpo_loss)
        return [(LOSSES.get(name, USER_LOSS), weight) for name, weight in zip(self.dpo_loss, weights, strict=True)]

    @property
    def user_losses(self) -> list[str]:
        return [name for name in self.dpo_loss if name not in LOSSES]

    @property
    def user_functions(self) -> dict[str, list[str]]:
        return super().user_functions | {"dpo_loss": self.user_losses}

    @property
    def row_kind(self) -> RowKind:
        return "unpaired" if self.dpo_loss == ["kto"] else super().row_kind

    @property
    def frozen_models(self) -> dict[str, FrozenModel]:
        if self.reference_free or not any(loss.needs_reference for loss, _ in self.losses):
            return {}
        must_be_live = self.sync_ref_model or self.streaming or self.on_policy  # nothing to score in advance
        precomputed = self.precompute_ref_log_probs and not must_be_live
        sync = ReferenceSync(self.ref_model_sync_steps, self.ref_model_mixup_alpha) if self.sync_ref_model else None
        return {"reference": FrozenModel("ref_model_name", self.ref_model_name, precomputed, sync)}

    @property
    def objective(self) -> Objective:
        return Kto(self) if self.row_kind == "unpaired" else PreferenceLosses(self)

    def rows(self, examples: Examples, max_length: int) -> Examples:
        return Mismatched(examples, max_length) if self.row_kind == "unpaired" else examples

    def examples_from(self, groups: Sequence[RolloutGroup]) -> list[list[Example]]:
        return list(map(self._pairs, groups))

    def _pairs(self, group: RolloutGroup) -> list[Example]:
        """Of distinct answers whose scores differ."""
        assert self.on_policy
        prompt, fix = group.rollouts[0].prompt, "DPO compares one sequence with another after the same prompt."
        if any(len(one.answers) > 1 for one in group.rollouts):
            raise InputError(
                f"The chat template rewrites the earlier turns of an answer to {group.prompt.origin} once a tool has "
                f"given its result. {fix} Use GRPO, or a `chat_template` that keeps the history as it was written."
            )
        if any(one.prompt is not prompt for one in group.rollouts):
            raise InputError(
                f"The environment's `reset` gave the answers to {group.prompt.origin} different observations. {fix} "
                "Use GRPO, or take the task from the row's columns."
            )
        distinct: dict[bytes, tuple[Answer, float]] = {}
        for one in group.rollouts:
            if (reward := self.reward(one)) is not None:
                (answer,) = one.answers
                distinct.setdefault(answer.ids.tobytes(), (answer, reward))
        answers = list(distinct.values())
        if answers and self.on_policy.pairs == "best_worst":  # of equal scores, the answer that was sampled first
            answers = [max(answers, key=lambda one: one[1]), min(answers, key=lambda one: one[1])]
        return [
            replace(group.prompt, prompt=prompt, answers=(better, worse))
            for (better, higher), (worse, lower) in itertools.permutations(answers, 2)
            if higher > lower
        ]

    def warnings(self, searcher: Searcher) -> list[str]:
        found = super().warnings(searcher)
        if self.on_policy and self.precompute_ref_log_probs and "precompute_ref_log_probs" in self.model_fields_set:
            found.append("`precompute_ref_log_probs` has no effect with `on_policy`, whose answers do not exist yet.")
        return found

    def why_never_reported(self, metric: str) -> str | None:
        if self.user_losses and metric not in ANSWER_METRICS | JUDGE_METRICS:
            return "A metric of your own loss is named in `loss_metrics`, such as `{margin: higher}` for `eval_margin`."
        return super().why_never_reported(metric)

    def starting_logp(self, validation: Mapping[str, float | None]) -> float | None:
        """The reward is beta times the distance from the reference."""
        logp, reward = validation.get("eval_logps/chosen"), validation.get("eval_rewards/chosen")
        if logp is None or reward is None or not (self.frozen_models and self.losses[0][0].needs_reference):
            return None
        return logp - reward / self.dpo_beta


def _sides(outputs: Outputs, reference: Tensor | None, ld_alpha: float | None) -> tuple[Side, Side]:
    logps, weights = outputs.logps, outputs.weights
    discounted = weights
    if ld_alpha is not None:  # LD-DPO, arXiv 2409.06411
        shared = (weights > 0).sum(1).view(-1, 2).amin(1).repeat_interleave(2)
        in_tail = shared.new_ones(weights.shape[1]).cumsum(0) > shared[:, None]
        discounted = (weights * ld_alpha).where(in_tail, weights)
    logp = (logps * discounted).sum(1)
    reference = logps.new_zeros(logps.shape) if reference is None else reference
    both = logp, (reference * discounted).sum(1), (logps * weights).sum(1), weights.sum(1), logps, reference, weights
    return Side(*(values[0::2] for values in both)), Side(*(values[1::2] for values in both))


def _logp_accuracy(stats: PerExampleStats) -> float | None:
    return mean(wins(stats["chosen_mean_logp"], stats["rejected_mean_logp"]))


def _kl_a_token(stats: PerExampleStats) -> float:
    return float(stats["kl"].sum(dtype=np.float64) / (stats["chosen_length"] + stats["rejected_length"]).sum())


_KL = Metric("kl", None, _kl_a_token, in_validation=False)


class PreferenceLosses(PairObjective):
    """The weighted sum of the losses in `dpo_loss`."""

    metrics = (
        *PairObjective.metrics,
        Metric("logps/chosen", "higher", lambda s: mean(s["chosen_logp"])),
        Metric("logps/rejected", "lower", lambda s: mean(s["rejected_logp"])),
        Metric("logp_accuracy", "higher", _logp_accuracy, in_training=False),
    )

    def __init__(self, hp: Dpo) -> None:
        self.hp = hp
        self.mixes_examples = any(loss.mixes_examples for loss, _ in hp.losses)
        self.needs_log_sum_squares = hp.use_weighting
        self.keeps_prompts_together = bool(hp.on_policy and hp.on_policy.pairs == "all")
        if hp.on_policy and hp.frozen_models:
            self.metrics = (*self.metrics, _KL)
        # Their values come from the statistics, with those of the metrics that are not declared.
        self.metrics = (*self.metrics, *(Metric(*declared, lambda _: None) for declared in hp.loss_metrics.items()))
        self._user_losses: dict[str, UserLoss] = {}
        rewards = [loss.reward for loss, _ in hp.losses]
        self._reward = "logratio" if "logratio" in rewards else rewards[0]

    def load(self) -> None:
        kwargs, built_in = self.hp.loss_kwargs, PreferenceLosses.metrics
        self._user_losses = {
            name: UserLoss(name, ("chosen", "rejected"), "pair", kwargs, built_in) for name in self.hp.user_losses
        }

    def _total(self, chosen: Side, rejected: Side) -> tuple[Tensor, dict[str, Tensor]]:
        """With the metrics of the user's losses."""
        terms: list[Tensor] = []
        own: dict[str, Tensor] = {}
        for name, (loss, weight) in zip(self.hp.dpo_loss, self.hp.losses, strict=True):
            if loss.function:
                term = loss.function(chosen, rejected, self.hp)
            else:
                term, metrics = self._user_losses[name]((chosen, rejected, self.hp), like=chosen.logp)
                own |= metrics
            terms.append(weight * term)
        if missing := sorted(self.hp.loss_metrics.keys() - own.keys()):
            raise InputError(f"`loss_metrics` names `{missing[0]}`, and the loss returns the metrics {sorted(own)}.")
        return sum(terms[1:], terms[0]), own

    def __call__(
        self, examples: Sequence[Example], outputs: Outputs, frozen: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        hp, reference = self.hp, frozen.get("reference")
        chosen, rejected = _sides(outputs, reference, hp.ld_alpha)
        total, own = self._total(chosen, rejected)
        if hp.use_weighting:  # WPO, arXiv 2406.11827: pairs that the policy would write itself weigh more
            aligned = ((outputs.logps.detach() - outputs.log_sum_squares) * outputs.weights).sum(1)
            total = total * (aligned / outputs.weights.sum(1)).view(-1, 2).sum(1).exp()
        stats = {"loss": total - hp.sft_loss_ratio * chosen.mean_logp}
        for name, side in (("chosen", chosen), ("rejected", rejected)):
            stats[name] = hp.dpo_beta * getattr(side, self._reward)
            stats |= {f"{name}_logp": side.logp, f"{name}_mean_logp": side.mean_logp}
        if hp.on_policy and reference is not None:
            stats["kl"] = token_kl(outputs.logps.detach(), reference).sum(1).view(-1, 2).sum(1)
        return stats | {MEAN_OF + name: values for name, values in own.items()}


def _mean_of_label(stats: PerExampleStats, name: str, label: int) -> float | None:
    return mean(stats[name][stats["label"] == label])


def _margin_between_labels(stats: PerExampleStats) -> float | None:
    desirable, undesirable = (_mean_of_label(stats, "reward", label) for label in (1, 0))
    return None if desirable is None or undesirable is None else desirable - undesirable


def _sign_matches_label(stats: PerExampleStats) -> NDArray[np.float64]:
    return wins(np.where(stats["label"], stats["reward"], -stats["reward"]), 0)


def _balanced_over_labels(stats: PerExampleStats) -> float | None:
    return balanced_mean(_sign_matches_label(stats), stats["label"] == 1, stats["label"] == 0)


class Kto(Objective):
    """Each example's second answer was written for another prompt, and serves only to estimate the KL."""

    mixes_examples = True
    metrics = (
        LOSS,
        Metric("rewards/chosen", "higher", lambda s: _mean_of_label(s, "reward", 1)),
        Metric("rewards/rejected", "lower", lambda s: _mean_of_label(s, "reward", 0)),
        Metric("rewards/margins", "higher", _margin_between_labels),
        Metric("logps/chosen", "higher", lambda s: _mean_of_label(s, "logp", 1)),
        Metric("logps/rejected", "lower", lambda s: _mean_of_label(s, "logp", 0)),
        Metric("accuracy", "higher", lambda s: mean(_sign_matches_label(s)), in_training=False),
        Metric("balanced_accuracy", "higher", _balanced_over_labels, in_training=False),
    )

    def __init__(self, hp: Dpo) -> None:
        self.hp = hp

    def __call__(
        self, examples: Sequence[Example], outputs: Outputs, frozen: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        hp = self.hp
        own, mismatched = _sides(outputs, frozen["reference"], ld_alpha=None)
        label = to_device([bool(example.label) for example in examples], own.logp)
        kl = mismatched.logratio.detach().mean()
        if_desirable = preference.kto(own.logratio, kl, hp, desirable=True) - hp.sft_loss_ratio * own.mean_logp
        loss = if_desirable.where(label > 0, preference.kto(own.logratio, kl, hp, desirable=False))
        return {"loss": loss, "reward": hp.dpo_beta * own.logratio, "logp": own.logp, "label": label}

    def example_stats(self, example: Example) -> dict[str, float]:
        return {"tokens": len(example.answers[0].ids)}

    def predictions(self, stats: PerExampleStats) -> dict[str, NDArray[Any]]:
        return {"correct": _sign_matches_label(stats), "loss": stats["loss"], "tokens": stats["tokens"]}
