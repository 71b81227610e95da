"""The hyperparameters that all methods share, typed, with their defaults."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator, model_validator

from detalign.config.base import FieldRole
from detalign.config.cache_folder import cache_folder
from detalign.config.generation import JUDGED_PROMPTS, JUDGED_TOKENS, UNJUDGED_PROMPTS, Generation
from detalign.config.judge import JudgeSettings
from detalign.config.migration import advice
from detalign.config.pins import PinnableSection
from detalign.config.roles import JUDGING, MAY_CHANGE, PUBLIC, PUBLIC_NAME, RECIPE, UNCACHED
from detalign.config.sections import SWITCH, BAdam, ChatTokens, Lora, ModelKwargs, Sources, Wandb
from detalign.config.spellings import SPELLINGS, translate
from detalign.config.training_args import ARGUMENTS, check_training_args, known_types

RowKind = Literal["paired", "unpaired", "supervised", "prompts"]
TrainOn = Literal["assistant", "last_assistant", "all"]

_SCORING_TOKENS_AN_EXAMPLE = 2048
_FACTS = {
    **dict.fromkeys(("model_fingerprint", "day", "published_dtype"), PUBLIC),
    **dict.fromkeys(("step_size", "truncated", "start_fingerprint"), MAY_CHANGE | PUBLIC),
}


class Hyperparameters(PinnableSection):
    method: ClassVar[str]
    learning_rates: ClassVar[tuple[float, float]]
    """The default for full weights, and for LoRA."""
    is_reward_model: ClassVar[bool] = False
    adds_chat_tokens: ClassVar[bool] = False
    """Whether a model with no chat template gets ChatML's tokens by default. Only SFT can teach new tokens."""

    model_name: Annotated[str | None, MAY_CHANGE | PUBLIC_NAME] = None
    """The model to start from: a Hub id or a folder."""
    model_ckpt: Annotated[str | None, MAY_CHANGE | PUBLIC_NAME] = None
    """An earlier result to start from, such as a run's folder. It wins over `model_name`."""
    model_kwargs: Annotated[ModelKwargs, MAY_CHANGE | PUBLIC] = ModelKwargs()
    """How the model is loaded."""
    tokenizer_name: Annotated[str | None, MAY_CHANGE | PUBLIC_NAME] = None
    """A tokenizer other than the model's."""
    chat_template: Annotated[str | None, MAY_CHANGE | PUBLIC_NAME] = None
    """A Jinja file, or `chatml`, in place of the tokenizer's template."""
    chat_tokens: Annotated[ChatTokens | None, SWITCH, MAY_CHANGE | PUBLIC] = None
    """Adds special tokens, and grows the embeddings where needed."""
    processor_kwargs: Annotated[dict[str, Any], MAY_CHANGE | PUBLIC] = {}
    """Settings of the model's image processor, such as `{do_image_splitting: false}`."""

    datasets: Annotated[Sources, MAY_CHANGE | PUBLIC] = []
    """The training data. Each entry is a path, or a map."""
    eval_datasets: Annotated[Sources, MAY_CHANGE | PUBLIC] = []
    """Held-out data, written like `datasets`."""
    eval_fraction: Annotated[float, MAY_CHANGE | PUBLIC] = Field(default=0.2, ge=0, lt=1)
    """The share to hold out, up to 2,000 examples, if you name no held-out data."""
    max_length: Annotated[int | None, MAY_CHANGE | PUBLIC] = Field(default=None, ge=2)
    """The token limit for a prompt plus one answer. By default nothing is truncated."""
    max_prompt_length: Annotated[PositiveInt | None, MAY_CHANGE | PUBLIC] = None
    """The token limit for a prompt. Its oldest turns are dropped first."""
    max_target_length: Annotated[PositiveInt | None, MAY_CHANGE | PUBLIC] = None
    """The token limit for an answer. Its end is dropped."""
    shuffle: Annotated[bool, PUBLIC] = True
    """Shuffles the examples, by `data_seed` or else `seed`."""

    packing: Annotated[Literal["auto", True, False], MAY_CHANGE | PUBLIC] = "auto"
    """Trains without padding. If that would change the results, `auto` pads and `true` fails."""
    attention_kernel: Annotated[Literal["auto", "varlen", "flex"], MAY_CHANGE | PUBLIC] = "auto"
    """The kernel for packed rows on a GPU."""
    max_tokens_per_batch: Annotated[PositiveInt | None, MAY_CHANGE | PUBLIC] = None
    """Bounds memory by regrouping each step into micro-batches of this many tokens. The update stays the same."""
    lora: Annotated[Lora | None, SWITCH, PUBLIC] = None
    """Trains a LoRA adapter. Write `lora: {}` for the defaults."""
    quantization: Annotated[Literal["nf4", "int8"] | None, PUBLIC] = None
    """QLoRA: holds the frozen weights in 4 or 8 bits. It needs `lora`."""
    badam: Annotated[BAdam | None, SWITCH, RECIPE] = None
    """Trains one layer at a time, to save the optimizer's memory."""
    train_vision: Annotated[Literal[False, "projector", "all"], RECIPE] = False
    """Also trains the vision encoder's `projector`, or `all` of it. With `lora`, they get adapters."""
    router_aux_loss_coef: Annotated[NonNegativeFloat | None, RECIPE] = None
    """The weight of a mixture of experts' balancing loss. Default: the model's."""

    judge: Annotated[JudgeSettings | None, JUDGING | PUBLIC] = None
    """Compares the model's answers with the starting model's. A list of judges is a weighted sum."""
    generation: Annotated[Generation, JUDGING | PUBLIC] = Generation()
    """Which prompts validation answers, and how."""
    early_stopping_patience: Annotated[PositiveInt | None, MAY_CHANGE | RECIPE] = None
    """Ends a trial after this many validations without improvement. It needs `load_best_model_at_end`."""

    cache_dir: Annotated[str | None, MAY_CHANGE] = None
    """Holds tokenized data, reference scores and answers. Default: `$DETALIGN_CACHE`, else your cache folder."""
    samples: Annotated[NonNegativeInt, MAY_CHANGE | PUBLIC] = 4
    """How many held-out prompts to show with their answers from before and after training."""
    sample_max_new_tokens: Annotated[PositiveInt, MAY_CHANGE | PUBLIC] = 64
    """Their longest answer, unless there is a judge or `generation.max_new_tokens`."""
    wandb: Annotated[Wandb | None, SWITCH, MAY_CHANGE | UNCACHED] = None
    """Reports to Weights & Biases. Write `wandb: {}` for the defaults."""
    training_args: Annotated[dict[str, Any], MAY_CHANGE | RECIPE] = {}
    """The fields of `transformers.TrainingArguments`. `detalign check` names any that is refused or has no effect."""

    @classmethod
    def roles(cls) -> dict[str, FieldRole]:
        """Also of the training arguments, and of the facts that a trial stores beside its settings."""
        roles = super().roles() | {name: FieldRole(role) for name, role in _FACTS.items()}
        arguments = {name: FieldRole(argument.role) for name, argument in ARGUMENTS.items()}
        return roles | {"training_args": FieldRole(roles["training_args"].role, arguments)}

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if hint := advice(key, cls.method):
            return hint
        if key in known_types() or f"training_args.{key}" in SPELLINGS:
            return "Move it under `training_args`."
        return super().explain_unknown(key)

    @model_validator(mode="before")
    @classmethod
    def _in_our_names(cls, given: Any) -> Any:
        return translate(given, "train_on" in cls.model_fields) if isinstance(given, dict) else given

    @field_validator("training_args")
    @classmethod
    def _training_args(cls, given: dict[str, Any]) -> dict[str, Any]:
        return check_training_args(given, cls.method)

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.model_name or self.model_ckpt):
            raise ValueError("no model. Set `model_name` to a Hub id or a folder, or set `model_ckpt`.")
        if not self.datasets:
            raise ValueError("no data. Set `datasets` to a list of files or Hub ids.")
        if self.quantization and not self.lora:
            raise ValueError("`quantization` freezes the weights, so it needs an adapter. Add `lora: {}`.")
        if self.early_stopping_patience and not self.training_args.get("load_best_model_at_end"):
            raise ValueError(
                "`early_stopping_patience` ends a trial after its best step. "
                "Keep that step with `training_args.load_best_model_at_end: true`."
            )
        if self.is_reward_model and (self.judge or self.generation != Generation()):
            raise ValueError("a reward model writes no answers to judge. Remove `judge` and `generation`.")
        if self.judge and not (self.holds_out or self.generation.datasets or self.sampled_answers):
            raise ValueError(
                "with `eval_fraction: 0` the judge has no prompts. Hold data out, or set `generation.datasets`."
            )
        return self

    @property
    def sampled_answers(self) -> int:
        """How many answers the policy writes to each training prompt. 0 if the data holds the answers."""
        return 0

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_fraction or self.eval_datasets)

    @property
    def answers_prompts(self) -> bool:
        """Whether validation compares the model's answers with the starting model's, if there are prompts."""
        return not self.is_reward_model and bool(self.judge or self.samples)

    @property
    def prompts_to_answer(self) -> int:
        return self.generation.prompts or max(JUDGED_PROMPTS if self.judge else UNJUDGED_PROMPTS, self.samples)

    @property
    def max_new_tokens(self) -> int:
        return self.generation.max_new_tokens or (JUDGED_TOKENS if self.judge else self.sample_max_new_tokens)

    @property
    def answer_limit(self) -> int | None:
        """The most tokens of an answer that is trained on, `max_length` aside."""
        return self.max_target_length

    def scoring_budget(self, batch_size: int) -> int:
        """Tokens in a micro-batch without gradients. A longer example stands alone, and so is not cut."""
        return self.max_tokens_per_batch or batch_size * (self.max_length or _SCORING_TOKENS_AN_EXAMPLE)

    @property
    def model(self) -> str:
        return self.model_ckpt or self.model_name or ""

    @property
    def streaming(self) -> bool:
        return any(source.streaming for source in self.datasets)

    @property
    def row_kind(self) -> RowKind:
        return "paired"

    @property
    def trained_turns(self) -> TrainOn:
        return "assistant"

    @property
    def cache(self) -> Path:
        return cache_folder(self.cache_dir)

    @property
    def learning_rate(self) -> float:
        return self.training_args.get("learning_rate", self.learning_rates[self.lora is not None])
