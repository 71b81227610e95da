"""The one way to open a model, for a trial and for every command.

    source = sources.resolve(name, cache)           # its files, without importing torch
    opened = open_model(source, trust_remote_code)  # its config and tokenizer, to check it before loading
    scorer = InferenceModel.whole(opened).scorer()  # its weights

A trial gets its policy, and frozen models that are placed as the policy is, from `ModelFactory`.
"""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import transformers

from detalign.common.errors import DetalignError, InputError
from detalign.common.terminal import progress
from detalign.config.hyperparameters import Hyperparameters
from detalign.data.images.processor import Processor, set_processor
from detalign.data.tokenize.tokenizer import read_tokenizer, set_up
from detalign.data.tokenize.truncation import UNLIMITED
from detalign.models.classes import is_classifier, is_openrlhf_reward_model
from detalign.models.loading.reward_head import value_head_file
from detalign.models.positions import model_limit
from detalign.runtime.outages import input_error
from detalign.runtime.sources import ModelSource

BY_FLAG, BY_SETTING = "pass --trust-remote-code", "set `model_kwargs.trust_remote_code`"


class PublishedTokens(NamedTuple):
    size: int
    added: set[int]
    suspect: set[int]
    """Those that a model has probably never learnt, going by its tokenizer alone."""

    @classmethod
    def of(cls, tokenizer: Any) -> Self:
        added = set(tokenizer.added_tokens_decoder)
        ends = {tokenizer.bos_token_id, tokenizer.eos_token_id}
        return cls(len(tokenizer), added, set() if tokenizer.chat_template else added - ends)


@dataclass(frozen=True)
class Opened:
    """A model's files, config and tokenizer. Its weights have not been read."""

    source: ModelSource
    config: Any
    tokenizer: Any
    is_reward_model: bool
    trust_remote_code: bool
    how_to_trust: str
    """What the user must do to allow a model's own code."""
    attention: str | None = None
    """transformers' `attn_implementation`."""
    published_tokens: PublishedTokens | None = None
    """Of a model that a trial starts from: what its own tokenizer had before the trial added to it."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def limit(self) -> int:
        """The most tokens that it can read."""
        return model_limit(self.config) or UNLIMITED

    def with_weights_in(self, checkpoint: Path) -> "Opened":
        source = replace(self.source, weights=str(checkpoint), revision=None, adapter=None)
        return replace(self, source=source, config=read_config(source, self.trust_remote_code, self.how_to_trust))

    def require_language_model(self) -> None:
        if self.is_reward_model:
            raise InputError(
                f"{self.name} is a reward model, and writes no text. Use `detalign score`, or an SFT or DPO model."
            )

    def require_reward_model(self) -> None:
        if not self.is_reward_model:
            raise InputError(
                f"{self.name} is a causal language model, and has no reward head to score with. Give a reward model: "
                "the result of `detalign.entrypoints.rm`, or any sequence classifier with one label. For its answers, "
                "use `detalign generate`."
            )
        if self.config.num_labels != 1 and not (self.source.is_reward_adapter or value_head_file(self.source)):
            raise InputError(
                f"{self.name} has a head for {self.config.num_labels} classes, and a reward model has one score. "
                "Train one from it with `detalign.entrypoints.rm`."
            )
        if not self.tokenizer.chat_template:
            raise InputError(
                f"{self.name} has no chat template, so there is no telling how it reads a conversation. "
                "Put the one that it was trained with beside its tokenizer, as chat_template.jinja."
            )


def open_model(
    source: ModelSource, trust_remote_code: bool, to_score: bool = False, how_to_trust: str = BY_FLAG
) -> Opened:
    """As it was published. With `to_score`, a language model that has a value head beside it is a reward model.

    LLaMA-Factory saves such a head both for a reward model and for PPO's policy, so the files alone do not tell.
    """
    config = read_config(source, trust_remote_code, how_to_trust)
    tokenizer = read_tokenizer(source.tokenizer, source.tokenizer_revision, trust_remote_code)
    set_processor(tokenizer, own_processor(source, trust_remote_code))
    is_reward_model = source.is_reward_adapter or is_classifier(config) or (to_score and bool(value_head_file(source)))
    return Opened(source, config, tokenizer, is_reward_model, trust_remote_code, how_to_trust)


def open_for_trial(source: ModelSource, hp: Hyperparameters) -> Opened:
    """The model that a trial starts from, as the kind that its method trains, with the tokenizer that it will save."""
    trust, attention = hp.model_kwargs.trust_remote_code, hp.model_kwargs.attn_implementation
    config = read_config(source, trust, BY_SETTING)
    read_own = functools.partial(read_tokenizer, source.tokenizer, source.tokenizer_revision, trust)
    name = hp.tokenizer_name
    own = tokenizer = read_tokenizer(name, hp.pins.version("tokenizer", name), trust) if name else read_own()
    set_processor(tokenizer, own_processor(source, trust))  # also beside another model's tokenizer
    if name and hp.lora:  # only an adapter needs to know which tokens are new
        with contextlib.suppress(InputError):  # the model may have no tokenizer of its own
            own = read_own()
    published = PublishedTokens.of(own)
    return Opened(source, config, set_up(tokenizer, hp), hp.is_reward_model, trust, BY_SETTING, attention, published)


def own_processor(source: ModelSource, trust_remote_code: bool) -> Processor:
    """The one beside its tokenizer. An adapter that was saved with a tokenizer alone has its base's."""
    beside = Processor(source.tokenizer, source.tokenizer_revision, trust_remote_code)
    if source.tokenizer == source.weights or beside.files:
        return beside
    return Processor(source.weights, source.revision, trust_remote_code)


def read_config(source: ModelSource, trust_remote_code: bool, how_to_trust: str = BY_FLAG) -> Any:
    if not progress.is_terminal:
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(
            source.weights, revision=source.revision, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise cannot_open(source, error, how_to_trust) from None
    if is_openrlhf_reward_model(config):
        config.num_labels = 1
    return config


def cannot_open(source: ModelSource, error: Exception, how_to_trust: str) -> DetalignError:
    if "trust_remote_code" in str(error):
        return InputError(f"{source.base_name} runs code of its own. To allow it, {how_to_trust}.")
    model = f"the model {source.base_name}"
    return input_error(error, model, f"Cannot open {model}: {str(error).splitlines()[0]}")
