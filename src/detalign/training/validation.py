"""A step's validation: every evaluator adds its metrics to one report, and the best step is chosen from that."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from detalign.config import metrics
from detalign.config.answer_metrics import searched_value
from detalign.config.metrics import PerExampleStats
from detalign.config.settings import Settings
from detalign.data.images.ids import images_of, readable
from detalign.methods import Method
from detalign.methods.records import Example, Examples
from detalign.runtime.protocol import Goal
from detalign.runtime.storage import formats
from detalign.training.checkpoints.artifacts import Artifacts
from detalign.training.micro_batches import MicroBatchRunner, require_finite
from detalign.training.state import TrainingState

_WORST_PAIRS = 20


@dataclass(frozen=True)
class BestBy:
    """The metric that makes a step the best."""

    metric: str
    smaller_is_better: bool

    @classmethod
    def of(cls, hp: Method, settings: Settings, goal: Goal) -> "BestBy":
        """`metric_for_best_model`, or else the searcher's metric."""
        if metric := settings.metric_for_best_model:
            greater = settings.greater_is_better
            return cls(metric, hp.validation_metrics[metric] == "lower" if greater is None else not greater)
        known = goal.metric in hp.validation_metrics and goal.metric != "epoch"
        if known:
            return cls(goal.metric, goal.smaller_is_better)
        return cls("eval_loss", True) if "eval_loss" in hp.validation_metrics else cls("eval_win_rate", False)


@dataclass
class Validation:
    """One step's validation, as far as the evaluators before have filled it in."""

    step: int
    best_by: BestBy
    best_so_far: float | None
    metrics: dict[str, float] = field(default_factory=dict)
    """The same on every rank. Each name is among the method's `validation_metrics`, which gives its direction."""
    files: dict[str, str] = field(default_factory=dict)
    """Text files for the artifacts of this and later checkpoints. Only rank 0's are read."""

    @property
    def is_best(self) -> bool:
        """The first of equally good steps is the best. Neither the starting model nor a degenerate one ever is."""
        value, best = searched_value(self.metrics, self.best_by.metric), self.best_so_far
        if value is None or self.step == 0:
            return False
        return best is None or (value < best if self.best_by.smaller_is_better else value > best)


class Evaluator(Protocol):
    activity: ClassVar[str]
    """What its time counts as."""

    def evaluate(self, validation: Validation) -> None:
        """Called on every rank at each validation, to which it adds its metrics and files, or nothing.

        If it raises a DetalignError, it must do so on every rank. The step is then saved, and a restart validates it.
        """


@dataclass(frozen=True)
class Validator:
    evaluators: Sequence[Evaluator]
    best_by: BestBy
    artifacts: Artifacts

    def validate(self, state: TrainingState) -> dict[str, float]:
        validation = Validation(state.step, self.best_by, state.best_value)
        try:
            for evaluator in self.evaluators:
                with self.artifacts.timing(evaluator.activity):
                    evaluator.evaluate(validation)
        finally:
            self.artifacts.files |= validation.files
        finite = {name: value for name, value in validation.metrics.items() if np.isfinite(value)}
        self.artifacts.trial["validation"] = {"step": state.step, "metrics": finite}  # for the model card
        if validation.is_best:
            state.best_step, state.best_value = state.step, validation.metrics[self.best_by.metric]
            state.validations_since_best = 0
        elif state.best_step is not None:
            state.validations_since_best += 1
        return validation.metrics


@dataclass(frozen=True)
class HeldOutEvaluator:
    """The method's own loss and metrics on the held-out examples."""

    activity: ClassVar[str] = "validation"
    runner: MicroBatchRunner
    held_out: Examples
    tokenizer: Any

    def evaluate(self, validation: Validation) -> None:
        stats = self.runner.validate(self.held_out)
        require_finite(stats, self.held_out, "held-out loss", validation.step)
        validation.metrics |= metrics.held_out_metrics(self.runner.objective.metrics, stats)
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in self._predictions(stats))
        validation.files["predictions.jsonl"] = "".join(lines)
        if (margins := self.runner.objective.margins(stats)) is not None:
            worst = formats.ARTIFACT.stamped({"pairs": self._worst_pairs(margins)})
            validation.files["worst.json"] = json.dumps(worst, indent=2, ensure_ascii=False) + "\n"

    def _predictions(self, stats: PerExampleStats) -> list[dict[str, Any]]:
        columns = {"index": stats["index"]} | self.runner.objective.predictions(stats)
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) | _named(self.held_out[row[0]]) for row in rows]

    def _worst_pairs(self, margins: NDArray[Any]) -> list[dict[str, Any]]:
        pairs = []
        for index in np.argsort(margins, kind="stable")[:_WORST_PAIRS].tolist():
            example = self.held_out[index]
            texts = (readable(ids, self.tokenizer) for ids in (example.prompt, *(a.ids for a in example.answers)))
            named: dict[str, Any] = dict(zip(("prompt", "chosen", "rejected"), texts, strict=True))
            if images := images_of(example):
                named["thumbnails"] = [one.image.thumbnail() for one in images]
            pairs.append({"origin": example.origin, **named, "margin": float(margins[index])})
        return pairs


def _named(example: Example) -> dict[str, Any]:
    """Its images' hashes tell an interval which examples are not independent."""
    images = [one.image.sha256[:16] for one in images_of(example)]
    return {"origin": example.origin} | ({"images": images} if images else {})
