"""The losses of GRPO and its relatives. Each gives one value for each sampled token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor

Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"]
Mean = Literal["tokens", "answers", "limit"]
"""What a step's loss is a mean over: all its tokens, each answer's own mean, or as many tokens as there could be."""

_LARGEST_LOG_RATIO = 50.0
_CISPO_LARGEST_RATIO = 5.0


@dataclass(frozen=True)
class SampledAnswers:
    """A micro-batch of roll-outs. Each tensor is [roll-outs, sampled tokens], and 0 after a roll-out's last token."""

    logps: Tensor
    """The policy's, at the sampling temperature. Only these carry a gradient."""
    old_logps: Tensor
    """The policy's before its first update on these answers."""
    advantages: Tensor
    rewards: Tensor
    """NaN for an answer that the judge did not score. Its advantage is 0."""
    mask: Tensor
    """1 for a sampled token."""

    @property
    def log_ratio(self) -> Tensor:
        return self.logps - self.old_logps


class ClipSettings(Protocol):
    @property
    def epsilon(self) -> float: ...

    @property
    def epsilon_high(self) -> float | None: ...


def token_kl(logps: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimate, for tokens that the policy drew. Past an answer's end both log-probs are 0, as is it."""
    log_ratio = (reference - logps).clamp(max=_LARGEST_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def sampling_weights(old_logps: Tensor, sampling_logps: Tensor, mode: Correction, most: float) -> Tensor:
    """Importance weights for tokens that another program sampled, whose log-probs differ a little from ours."""
    gap = old_logps - sampling_logps
    weights = (gap.sum(1, keepdim=True) if mode.startswith("sequence") else gap).exp()
    return weights.clamp(max=most) if mode.endswith("truncate") else weights.masked_fill(weights > most, 0)


def _clipped(log_ratio: Tensor, answers: SampledAnswers, s: ClipSettings) -> tuple[Tensor, Tensor]:
    ratio = log_ratio.clamp(max=_LARGEST_LOG_RATIO).exp()
    clipped = ratio.clamp(1 - s.epsilon, 1 + (s.epsilon_high or s.epsilon))
    free, bound = ratio * answers.advantages, clipped * answers.advantages
    return -free.minimum(bound), bound < free


def by_token(answers: SampledAnswers, s: ClipSettings) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective, with a ratio for each token."""
    return _clipped(answers.log_ratio, answers, s)


def gspo(answers: SampledAnswers, s: ClipSettings) -> tuple[Tensor, Tensor]:
    """arXiv 2507.18071: one ratio for an answer, the geometric mean of its tokens' ratios."""
    return _clipped(answers.log_ratio.sum(1, keepdim=True) / answers.mask.sum(1, keepdim=True), answers, s)


def rloo(answers: SampledAnswers, s: ClipSettings) -> tuple[Tensor, Tensor]:
    """arXiv 2402.14740: a whole answer is one action."""
    return _clipped(answers.log_ratio.sum(1, keepdim=True), answers, s)


def cispo(answers: SampledAnswers, s: ClipSettings) -> tuple[Tensor, Tensor]:
    """arXiv 2506.13585: the ratio is capped, and every token keeps its gradient."""
    ratio, most = answers.log_ratio.detach().exp(), s.epsilon_high or _CISPO_LARGEST_RATIO
    return -ratio.clamp(max=most) * answers.advantages * answers.logps, (ratio > most) & (answers.advantages > 0)


class PolicyLoss(NamedTuple):
    function: Callable[[SampledAnswers, ClipSettings], tuple[Tensor, Tensor]]
    """Returns each token's loss, and whether it was clipped."""
    mean: Mean


POLICY_LOSSES = {
    "dapo": PolicyLoss(by_token, "tokens"),  # arXiv 2503.14476
    "grpo": PolicyLoss(by_token, "answers"),  # arXiv 2402.03300
    "dr_grpo": PolicyLoss(by_token, "limit"),  # arXiv 2503.20783
    "cispo": PolicyLoss(cispo, "tokens"),
    "gspo": PolicyLoss(gspo, "answers"),
    "rloo": PolicyLoss(rloo, "answers"),
}
