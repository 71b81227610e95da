"""What the training loop needs to know about a method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from numpy.typing import NDArray

from detalign.config.answer_metrics import ANSWER_METRICS, TOOL_METRICS
from detalign.config.hyperparameters import Hyperparameters
from detalign.config.judge import JudgeSettings
from detalign.config.metrics import Direction, Metric, PerExampleStats
from detalign.config.searcher import Searcher
from detalign.methods.records import Example, Examples

if TYPE_CHECKING:
    from torch import Tensor

METHODS: dict[str, type[Method]] = {}


class Outputs(Protocol):
    """A model's scores for a micro-batch. Each is [answers, trained tokens], except `rewards`, which is [answers]."""

    @property
    def logps(self) -> Tensor: ...

    @property
    def weights(self) -> Tensor: ...

    @property
    def top1(self) -> Tensor: ...

    @property
    def log_sum_squares(self) -> Tensor: ...

    @property
    def divergence(self) -> Tensor:
        """From the frozen model that has a `divergence`. Then only this has a gradient, and `top1` is the teacher's."""

    @property
    def teacher_kls(self) -> Tensor:
        """With `top1`: the forward and the reverse KL from that model at temperature 1, stacked."""

    @property
    def rewards(self) -> Tensor: ...

    @property
    def arrays(self) -> Mapping[str, Tensor]:
        """The answers' own `arrays`."""


class Objective(ABC):
    """A loss for each example, and the metrics that follow from what it computed on the way."""

    metrics: tuple[Metric, ...]
    mixes_examples = False
    """Whether an example's loss depends on the others in its micro-batch."""
    keeps_prompts_together = False
    """Whether a prompt's examples repeat its answers, and so are cheaper in one micro-batch."""
    needs_top1 = False
    needs_log_sum_squares = False
    needs_frozen = True
    """False if the frozen models have done their part before the step, so that it need not run them."""
    temperature = 1.0
    """Of all the log-probs that it gets. Other values need frozen models that are not `precomputed`."""

    @abstractmethod
    def __call__(
        self, examples: Sequence[Example], outputs: Outputs, frozen: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Tensors of shape [examples]. `loss` carries the gradient, and the others are for the metrics.

        `frozen` has the log-probs of each of the method's `frozen_models`, laid out as the policy's are.
        """

    def load(self) -> None:  # noqa: B027
        """Imports what the loss needs, and raises InputError if it cannot. `detalign check` never calls it."""

    def units(self, example: Example) -> float:
        """A step's loss is the sum of its examples' losses over the sum of their units."""
        return 1.0

    def example_stats(self, example: Example) -> dict[str, float]:
        """Statistics for the metrics that need no model."""
        return {}

    def margins(self, stats: PerExampleStats) -> NDArray[Any] | None:
        """Of each pair's chosen answer over its rejected one. None unless the examples are pairs."""
        return None

    def predictions(self, stats: PerExampleStats) -> dict[str, NDArray[Any]]:
        """The columns of a checkpoint's predictions.jsonl, among them `correct`, if it validates held-out examples."""
        return {}


class ReferenceSync(NamedTuple):
    every: int
    alpha: float


class Divergence(NamedTuple):
    beta: float
    """0 is the forward KL, 1 the reverse, and between them lies the generalized Jensen-Shannon divergence."""
    temperature: float


@dataclass(frozen=True)
class FrozenModel:
    """A model that scores the same tokens as the policy and is not trained, such as a reference or a teacher."""

    setting: str
    """The hyperparameter that names it, for messages."""
    name: str | None = None
    """None for the starting model."""
    precomputed: bool = False
    """Whether it scores all the data once, into the cache, and then leaves memory."""
    sync: ReferenceSync | None = None
    """How it follows the policy, if it does."""
    divergence: Divergence | None = None
    """Makes it a teacher: the objective gets `outputs.divergence` over the whole vocabulary, and not its log-probs."""
    quantization: str | None = None
    """A teacher's own. A reference has the policy's."""


class Method(Hyperparameters):
    """A subclass adds its own hyperparameters as fields, and names itself in `method`."""

    title: ClassVar[str] = "fine-tuning"
    """What a model card calls it."""
    keeps_dropout: ClassVar[bool] = False
    stays_near_start: ClassVar[bool] = False
    """Whether it refines the starting model, so that one which has lost its words or no longer stops is flagged."""
    accuracy_counts_tokens: ClassVar[bool] = False
    """Whether `eval_accuracy` is a share of tokens, and not of examples."""
    ranks_pairs: ClassVar[bool] = False
    """Whether its accuracies measure how the model ranks given answers, and not how well it writes its own."""
    headline: ClassVar[tuple[str, ...]] = ()
    """The hyperparameters that a trial prints at its start."""
    loss_scale_keys: ClassVar[tuple[str, ...]] = ()
    """The hyperparameters that change the scale of the loss, so that a search cannot compare `eval_loss` over them."""
    target_keys: ClassVar[tuple[str, ...]] = ()
    """Those that change what the model is measured against, so that only its answers compare over them."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "method" in vars(cls):  # else it only holds what several methods share
            METHODS[cls.method] = cls

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if owners := [name for name, other in METHODS.items() if key in other.model_fields]:
            named = " and ".join(filter(None, [", ".join(owners[:-1]), owners[-1]]))
            return f"It belongs to {named}, and the entrypoint is {cls.method}. Remove it, or change the entrypoint."
        return super().explain_unknown(key)

    @classmethod
    def variant(cls, settings: Mapping[str, Any]) -> tuple[str, Any] | None:
        """What a model card adds to `title` for these recorded settings: some words, and the value that follows."""
        return None

    @property
    @abstractmethod
    def objective(self) -> Objective: ...

    @property
    def validation_metrics(self) -> dict[str, Direction | None]:
        """The names that a validation reports, each with the direction in which it is better."""
        directions = {f"eval_{one.name}": one.better for one in self.objective.metrics if one.in_validation}
        return directions | self.answer_metrics | {"batches": None, "epoch": None}

    @property
    def answer_metrics(self) -> dict[str, Direction | None]:
        """Those of them that come from the model's answers."""
        own = ANSWER_METRICS | (TOOL_METRICS if self.generation.tool_code else {})
        return own | (self.judge.metrics if self.judge else {}) if self.answers_prompts else {}

    @property
    def training_judge(self) -> JudgeSettings | None:
        """The judge that scores the answers that are trained on. It stays in memory during the steps."""
        return None

    @property
    def updates_per_batch(self) -> int:
        """How many steps train on each batch of sampled answers."""
        return 1

    @property
    def judges(self) -> list[JudgeSettings]:
        """Each function, reward model and endpoint that judges, in validation or in training."""
        return [part for judge in (self.judge, self.training_judge) if judge for part in judge.parts]

    @property
    def tool_code(self) -> list[str]:
        """The names of the tools and environments, in validation or in training."""
        return self.generation.tool_code

    @property
    def user_functions(self) -> dict[str, list[str]]:
        """The names of the user's functions that a trial calls, by the key that names them."""
        return {"judge": [judge.function for judge in self.judges if judge.function], "tools": self.tool_code}

    def rows(self, examples: Examples, max_length: int) -> Examples:
        """The examples as the objective takes them, from those that the data layer made for `row_kind`."""
        return examples

    @property
    def frozen_models(self) -> dict[str, FrozenModel]:
        """By the name under which the objective gets each one's log-probs."""
        return {}

    @property
    def model_names(self) -> list[str]:
        """Of the starting model, its adapter and the frozen models, as the user wrote them."""
        names = self.model, self.lora and self.lora.adapter, *(one.name for one in self.frozen_models.values())
        return [name for name in names if name]

    def warnings(self, searcher: Searcher) -> list[str]:
        """About settings that are valid, but probably do not do what the user wants."""
        return []

    def why_never_reported(self, metric: str) -> str | None:
        """Advice of the method's own for a user who asked for a metric that no validation reports."""
        return None

    def starting_logp(self, validation: Mapping[str, float | None]) -> float | None:
        """`eval_logps/chosen` before any training, if it can be worked out from a later validation's metrics."""
        return None


def to_device(values: Sequence[float], like: Tensor) -> Tensor:
    """An fp32 tensor on the device of `like`, copied without waiting for that device."""
    return like.float().new_tensor(values, device="cpu").to(like.device, non_blocking=True)
