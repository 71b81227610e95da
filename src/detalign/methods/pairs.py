"""What the objectives on pairs share. Each returns the two answers' rewards as `chosen` and `rejected`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from detalign.config.metrics import LOSS, Metric, PerExampleStats, balanced_mean, mean, wins
from detalign.methods.base import Objective
from detalign.methods.records import Example


def _correct(stats: PerExampleStats) -> NDArray[np.float64]:
    return wins(stats["chosen"], stats["rejected"])


def _chosen_is_longer(stats: PerExampleStats) -> NDArray[np.float64]:
    return wins(stats["chosen_length"], stats["rejected_length"])


def _balanced_accuracy(stats: PerExampleStats) -> float | None:
    longer = _chosen_is_longer(stats)
    return balanced_mean(_correct(stats), longer == 1, longer == 0)


def _length_accuracy(stats: PerExampleStats) -> float:
    """The better of "the longer answer wins" and "the shorter answer wins"."""
    longer = float(_chosen_is_longer(stats).mean())
    return max(longer, 1 - longer)


class PairObjective(Objective):
    metrics: tuple[Metric, ...] = (
        LOSS,
        Metric("rewards/chosen", "higher", lambda s: mean(s["chosen"])),
        Metric("rewards/rejected", "lower", lambda s: mean(s["rejected"])),
        Metric("rewards/margins", "higher", lambda s: mean(s["chosen"].astype(np.float64) - s["rejected"])),
        Metric("rewards/accuracies", "higher", lambda s: mean(_correct(s))),
        Metric("accuracy", "higher", lambda s: mean(_correct(s)), in_training=False),
        Metric("balanced_accuracy", "higher", _balanced_accuracy, in_training=False),
        Metric("length_accuracy", None, _length_accuracy, in_training=False),
    )

    def example_stats(self, example: Example) -> dict[str, float]:
        chosen, rejected = example.answers
        return {"chosen_length": len(chosen.ids), "rejected_length": len(rejected.ids)}

    def margins(self, stats: PerExampleStats) -> NDArray[Any]:
        return stats["chosen"] - stats["rejected"]

    def predictions(self, stats: PerExampleStats) -> dict[str, NDArray[Any]]:
        names = ("chosen", "rejected", "chosen_length", "rejected_length")
        return {"correct": _correct(stats)} | {name: stats[name] for name in names}
