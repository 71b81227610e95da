"""The maps nested in the hyperparameters."""

import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, field_validator, model_validator

from detalign.config.base import Section, without
from detalign.config.pins import PinnableSection
from detalign.config.roles import MAY_CHANGE, PUBLIC, PUBLIC_NAME, RECIPE, SELECTS_ROWS


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else [given]


ONE_OR_MANY = BeforeValidator(_listed)
SWITCH = BeforeValidator(lambda given: ({} if given else None) if isinstance(given, bool) else given)
"""For a section that may be left out: `true` takes its defaults, and `false` leaves it out."""

Scalar = bool | int | float | str | None


class WinnerValues(Section):
    first: Annotated[list[Scalar], ONE_OR_MANY] = Field(min_length=1)
    """The values that mean the first answer won."""
    second: Annotated[list[Scalar], ONE_OR_MANY] = Field(min_length=1)
    """The same for the second answer."""
    tie: Annotated[list[Scalar], ONE_OR_MANY] = []
    """The same for a tie."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        sides = [{str(value).lower() for value in side} for side in (self.first, self.second, self.tie)]
        if twice := [value for value in set.union(*sides) if sum(value in side for side in sides) > 1]:
            raise ValueError(f"`{twice[0]}` is listed under two of `first`, `second` and `tie`. Keep one.")
        return self


class Source(PinnableSection):
    """The keys of one entry."""

    path: Annotated[str, PUBLIC_NAME | SELECTS_ROWS] = Field(min_length=1)
    """A file, a glob, a folder or a Hub id."""
    subset: Annotated[str | None, PUBLIC] = None
    """A Hub dataset's configuration, a folder inside `path`, or a workbook's sheet."""
    split: Annotated[str | None, PUBLIC | SELECTS_ROWS] = None
    """The split to read."""
    number_of_samples: Annotated[PositiveInt | None, PUBLIC | SELECTS_ROWS] = None
    """Takes this many rows from the start, after `where`."""
    ratio: Annotated[float | None, PUBLIC | SELECTS_ROWS] = Field(default=None, gt=0, le=1)
    """Takes this share of the rows, from the start."""
    columns: dict[str, str] = {}
    """Maps our column names to yours: `{prompt: meta.question}`."""
    winner_values: WinnerValues | None = None
    """What the values in a winner column mean."""
    where: dict[str, list[Scalar]] = {}
    """Keeps the rows with one of these values, ignoring case: `{language: [en, de]}`."""
    ignore: Annotated[list[str], ONE_OR_MANY] = []
    """Columns or message keys to skip without a warning."""
    pairs: Annotated[Literal["all", "best_worst"], PUBLIC] = "all"
    """Which pairs a ranked list gives."""
    min_score: Annotated[float | None, PUBLIC] = None
    """The lowest score that a chosen answer, or one for SFT, may have."""
    weight: Annotated[PositiveFloat, PUBLIC | SELECTS_ROWS] = 1.0
    """Passes over these rows in each epoch, such as 2.5."""
    streaming: Annotated[bool, PUBLIC | SELECTS_ROWS] = False
    """Reads rows as training needs them. It needs `max_steps`."""
    image_root: Annotated[str | None, SELECTS_ROWS] = None
    """The folder in which the relative paths of images start. Default: the data file's."""
    fetch_images: Annotated[bool, SELECTS_ROWS] = False
    """Downloads the images that rows name by a URL."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given

    @field_validator("where", mode="before")
    @classmethod
    def _bare_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        # YAML reads 2024-05-01 as a date.
        return {
            str(column): [str(one) if isinstance(one, datetime.date) else one for one in _listed(values)]
            for column, values in given.items()
        }

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if self.number_of_samples and self.ratio:
            raise ValueError("`number_of_samples` and `ratio` both limit the rows. Keep one of them.")
        return self

    def cache_key(self) -> dict[str, Any]:
        """How the rows are read. The caller adds a hash of the rows themselves."""
        return without(super().cache_key(), self.roles(), SELECTS_ROWS)


Sources = Annotated[list[Source], BeforeValidator(lambda given: _listed(given or []))]


class ModelKwargs(Section):
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"] | None, PUBLIC] = None
    """The precision to compute in. Default: bf16 on a GPU that has it, else fp32."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: Annotated[bool, PUBLIC] = False
    """Runs code from the model's repository."""
    attn_implementation: Annotated[str | None, PUBLIC] = None
    """transformers' attention, for padded batches and for generating."""


class ChatTokens(Section):
    add_chat_tokens: Annotated[bool, PUBLIC] = True
    """Set it to false to add no token."""
    special_tokens: Annotated[list[str], PUBLIC] = []
    """The tokens to add. Default: those of the chat template."""


class Lora(Section):
    r: Annotated[PositiveInt, RECIPE] = 16
    """The rank."""
    alpha: Annotated[PositiveFloat, RECIPE] = 32
    """The update is scaled by `alpha / r`."""
    dropout: Annotated[float, RECIPE] = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input, in every method."""
    target_modules: Annotated[Any, RECIPE] = "all-linear"
    """Module names, or a regular expression. The default is every linear layer but the head."""
    use_rslora: Annotated[bool, RECIPE] = False
    """Scales by the square root of the rank."""
    use_dora: Annotated[bool, RECIPE] = False
    """DoRA: also trains each weight's magnitude."""
    plus_ratio: Annotated[PositiveFloat | None, RECIPE] = None
    """LoRA+: the up projections learn this many times faster."""
    adapter: Annotated[str | None, MAY_CHANGE | PUBLIC_NAME] = None
    """A saved adapter to go on training."""

    @model_validator(mode="after")
    def _module_names(self) -> Self:
        names = _listed(self.target_modules)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError("`target_modules` must be `all-linear`, a regular expression or a list of module names.")
        return self


class BAdam(Section):
    switch_block_every: Annotated[PositiveInt, PUBLIC] = 50
    """Steps on each layer."""
    switch_mode: Annotated[Literal["ascending", "descending", "random", "fixed"], PUBLIC] = "descending"
    """The order of the layers."""
    start_block: Annotated[int | None, PUBLIC] = Field(default=None, ge=0)
    """The layer to start with."""
    include_embedding: Annotated[bool, PUBLIC] = False
    """Also trains the embeddings."""
    include_lm_head: Annotated[bool, PUBLIC] = False
    """Also trains the head."""


class Wandb(Section):
    project: str | None = None
    """Default: `$WANDB_PROJECT`, else `detalign`."""
    entity: str | None = None
    """The team or user."""
    group: str | None = None
    """Default: one group for each experiment."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = []
    """Tags for each run."""

    @field_validator("project")
    @classmethod
    def _a_name_that_wandb_takes(cls, name: str | None) -> str | None:
        if name and (len(name) > 128 or set(name) & set("/\\#?%:")):
            raise ValueError("W&B takes at most 128 characters, and none of / \\ # ? % :. A team goes in `entity`.")
        return name
