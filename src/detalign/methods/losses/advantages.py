"""How much better each answer is than the others to its prompt."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Scaling = Literal["group", "batch", "none"]

_ADDED_TO_SPREAD = 1e-4


def advantages(
    rewards: Sequence[NDArray[np.float64]], scaling: Scaling, leave_one_out: bool
) -> list[NDArray[np.float64]]:
    """For each prompt's rewards. An answer with NaN, for no reward, counts in no mean and has the advantage 0."""
    centred = [_centred(group, leave_one_out) for group in rewards]
    if scaling == "group":
        centred = [own / _spread(group) for own, group in zip(centred, rewards, strict=True)]
    elif scaling == "batch":  # TRL's RLOO normalizes the advantages, and its GRPO the rewards
        spread = _spread(np.concatenate(centred if leave_one_out else rewards))
        centred = [own / spread for own in centred]
    return [np.nan_to_num(own) for own in centred]


def _centred(rewards: NDArray[np.float64], leave_one_out: bool) -> NDArray[np.float64]:
    scored = rewards[~np.isnan(rewards)]
    if len(scored) < 2:
        return np.full_like(rewards, np.nan)
    if not np.ptp(scored):  # exactly 0, which their mean may miss by rounding
        return rewards * 0
    return (rewards - scored.mean()) * (len(scored) / (len(scored) - 1) if leave_one_out else 1)


def _spread(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return (float(known.std(ddof=1)) if len(known) > 1 else 0.0) + _ADDED_TO_SPREAD
