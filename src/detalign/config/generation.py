"""How answers are sampled, and the `generation` section: which prompts a trial answers."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from detalign.config.base import Section
from detalign.config.limits import AnswerCount
from detalign.config.roles import MAY_CHANGE, PUBLIC
from detalign.config.sections import Sources
from detalign.config.tools import ToolSettings

MAX_TOKENS_PER_BATCH = 32_768
"""On the CPU, and in estimates. On a GPU the default comes from its free memory."""
SCORING_TOKENS = 8192
MOST_ROWS = 256
"""Of one generated batch. Each row holds a few fp32 copies of its logits."""

JUDGED_PROMPTS, JUDGED_TOKENS = 256, 256
UNJUDGED_PROMPTS = 16


class SamplingSettings(Section):
    """What the `generation` and `on_policy` sections and the commands' flags have in common."""

    answers: Annotated[AnswerCount, PUBLIC] = 1
    """Answers to each prompt."""
    max_new_tokens: Annotated[PositiveInt | None, PUBLIC] = None
    """The longest answer, its reasoning included. Default: 256, or with no judge `sample_max_new_tokens`."""
    temperature: Annotated[NonNegativeFloat, PUBLIC] = 1.0
    """0 takes the likeliest token each time."""
    top_p: Annotated[float, PUBLIC] = Field(default=1.0, ge=0, le=1)
    """Samples only from this share of the probability."""

    @model_validator(mode="after")
    def _answers_differ(self) -> Self:
        for key in ("temperature", "top_p"):
            if self.answers > 1 and not getattr(self, key):
                raise ValueError(f"all answers to a prompt are the same at `{key}` 0. Raise it.")
        return self

    def sampling(self, max_new_tokens: int, max_tokens_per_batch: int | None) -> "Sampling":
        own = self.model_dump(include={"answers", "temperature", "top_p"})
        return Sampling(**own, max_new_tokens=max_new_tokens, max_tokens_per_batch=max_tokens_per_batch)


class Sampling(SamplingSettings):
    """The settings with all that a generator needs filled in."""

    max_new_tokens: PositiveInt
    seed: int = Field(default=0, ge=0, lt=2**63)
    max_tokens_per_batch: PositiveInt | None = None
    """The size of a batch's key-value cache, by default what fits. The answers to one prompt always share a batch."""
    shares_starts: bool = Field(default=False, exclude=True)
    """Computes what the prompts have in common only once. That changes the rounding, so stored answers may differ."""

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Generation(ToolSettings, SamplingSettings):
    """Without tools of its own, validation has those of `on_policy`."""

    prompts: Annotated[PositiveInt | None, PUBLIC] = None
    """The most held-out prompts that are answered. Default: 256, or 16 with no judge."""
    datasets: Annotated[Sources, PUBLIC] = []
    """Prompts to answer in place of the held-out rows."""
    steps: Annotated[PositiveInt | None, MAY_CHANGE | PUBLIC] = None
    """Also judges at this interval, in steps."""
    max_tokens_per_batch: Annotated[PositiveInt, MAY_CHANGE | PUBLIC] = MAX_TOKENS_PER_BATCH
    """The tokens in one generated batch. On a GPU the default is what fits."""

    @model_validator(mode="after")
    def _no_weights(self) -> Self:
        if any(source.weight != 1 for source in self.datasets):
            raise ValueError("`weight` has no effect on prompts to answer. Limit a source with `number_of_samples`.")
        return self
