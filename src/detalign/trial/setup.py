"""All that a trial works out before it loads any weights."""

import dataclasses
import datetime
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers

from detalign import sources
from detalign.config.hyperparameters import DpoHyperparameters, Hyperparameters
from detalign.data.prepare import model_limit, prepare
from detalign.data.tokenize.tokenizer import load_tokenizer, stop_token_ids
from detalign.distributed import ranks
from detalign.distributed.placement import Placement
from detalign.errors import InputError
from detalign.losses.mismatch import Mismatched
from detalign.models.factory import ModelFactory
from detalign.models.load import load_config
from detalign.records import Example, Examples, ExampleStream
from detalign.reference import provider
from detalign.secrets import redact
from detalign.sources import ModelSource
from detalign.terminal import notice, progress
from detalign.training import steps

_EXAMPLES_TO_LOOK_AT = 64


@dataclass(frozen=True)
class Setup:
    hp: Hyperparameters
    args: dict[str, Any]
    """`training_args`, with the defaults filled in."""
    start: ModelFactory
    config: Any
    max_length: int
    train: Examples | ExampleStream
    held_out: Examples
    data_report: dict[str, Any]
    day: str
    """When the trial began. Some chat templates print it."""

    @property
    def step_size(self) -> int:
        per_rank = self.args["per_device_train_batch_size"] * self.args["gradient_accumulation_steps"]
        return per_rank * self.start.placement.data_ranks

    @property
    def steps_per_epoch(self) -> int:
        if isinstance(self.train, ExampleStream):
            return self.args["max_steps"]
        return steps.steps_per_epoch(len(self.train), self.step_size, self.args.get("dataloader_drop_last", False))

    @property
    def scoring_budget(self) -> int:
        """Tokens in a micro-batch without gradients: as many as the longest batch with them could hold."""
        return self.hp.max_tokens_per_batch or self.args["per_device_eval_batch_size"] * self.max_length

    def steps_from(self, step: int, stream_positions: list[Any] | None) -> Iterator[steps.Step]:
        seed = self.args.get("data_seed", self.args["seed"])
        if isinstance(self.train, ExampleStream):
            placement = self.start.placement
            return steps.streamed_steps(self.train, self.step_size, placement, seed, stream_positions, self.max_length)
        order = seed if self.hp.shuffle else None
        return steps.shuffled_steps(self.train, self.step_size, self.steps_per_epoch, order, step)

    @functools.cached_property
    def reference_source(self) -> ModelSource:
        hp = self.hp
        if not (isinstance(hp, DpoHyperparameters) and hp.ref_model_name):
            return self.start.source
        source = _resolve(hp.ref_model_name, hp, revision=None)
        theirs, ours = _own_tokenizer(source, hp).get_vocab(), self.start.tokenizer.get_vocab()
        if any(ours.get(token, index) != index for token, index in theirs.items()):
            raise InputError(
                f"`ref_model_name`: {hp.ref_model_name} has another vocabulary than {hp.model}, so their log-probs "
                "cannot be compared. Name a model with the same tokenizer."
            )
        return source

    def precompute_reference(self, should_stop: Callable[[], object]) -> provider.Reference | None:
        hp = self.hp
        if not isinstance(hp, DpoHyperparameters) or hp.reference != "precomputed":
            return None
        assert not isinstance(self.train, ExampleStream)
        splits = [self.train, self.held_out]
        source = self.reference_source
        return provider.precomputed(self.start, source, splits, self.max_length, self.scoring_budget, should_stop)

    def settings(self) -> dict[str, Any]:
        """Shaped like the hyperparameters, and safe to show."""
        resolved = {"max_length": self.max_length, "training_args": self.args}
        return redact(self.hp.model_dump(mode="json") | resolved)


def _resolve(name: str, hp: Hyperparameters, revision: str | None, base: str | None = None) -> ModelSource:
    return ranks.local_rank_zero_first(lambda: sources.resolve(name, hp.cache, revision, base))


def _own_tokenizer(source: ModelSource, hp: Hyperparameters) -> Any:
    return transformers.AutoTokenizer.from_pretrained(
        source.tokenizer, revision=source.tokenizer_revision, trust_remote_code=hp.model_kwargs.trust_remote_code
    )


def _starting_source(hp: Hyperparameters) -> ModelSource:
    if not (hp.lora and hp.lora.adapter):
        return _resolve(hp.model, hp, hp.model_kwargs.revision)
    source = _resolve(hp.lora.adapter, hp, hp.model_kwargs.revision, base=hp.model)
    if not source.adapter:
        raise InputError(f"`lora.adapter`: {hp.lora.adapter} holds full weights. Name it in `model_ckpt` instead.")
    return source


def _quieten_libraries() -> None:
    if not progress.is_terminal or not ranks.is_rank_zero():
        transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"torch\.distributed")  # at DeepSpeed's calls
    if not ranks.is_rank_zero():
        warnings.simplefilter("ignore")


def set_up(hp: Hyperparameters, args: dict[str, Any], placement: Placement, day: str | None = None) -> Setup:
    day = day or ranks.on_rank_zero(lambda: datetime.date.today().isoformat())
    _quieten_libraries()
    source = _starting_source(hp)
    config = load_config(source, hp.model_kwargs)
    if placement.sequence_group:
        placement.sequence_group.check_heads(config.get_text_config().num_attention_heads)
    tokenizer = load_tokenizer(hp, source)
    limit = model_limit(config)
    data = ranks.local_rank_zero_first(lambda: prepare(hp, tokenizer, limit, day))
    if len(set(ranks.gather((data.train.fingerprint, data.eval.fingerprint)))) > 1:
        raise InputError("The nodes of this trial read different data or tokenizers. Give all of them the same files.")
    notice(data.report.summary())

    max_length = hp.length_limit(limit)
    train, held_out = data.train, data.eval
    if hp.row_kind == "unpaired":
        held_out = Mismatched(held_out, max_length)
        train = train if isinstance(train, ExampleStream) else Mismatched(train, max_length)
    start = ModelFactory(
        hp, source, tokenizer, stop_token_ids(tokenizer), placement, learns_tokens=False, seed=args["seed"]
    )
    setup = Setup(hp, args, start, config, max_length, train, held_out, data.report.as_json(), day)
    if hp.lora and _has_unlearnt_tokens(setup):
        notice("The data has chat tokens that this model never learnt, so the adapter trains the embeddings too.")
        return dataclasses.replace(setup, start=dataclasses.replace(start, learns_tokens=True))
    return setup


def _has_unlearnt_tokens(setup: Setup) -> bool:
    """A base model's vocabulary often has chat tokens already, with embeddings that no training has touched."""
    hp, tokenizer = setup.hp, setup.start.tokenizer
    own = _own_tokenizer(setup.start.source, hp)
    unlearnt = set(range(len(own), len(tokenizer)))
    if hp.chat_tokens and unlearnt & set(tokenizer.convert_tokens_to_ids(hp.chat_tokens.special_tokens)):
        return True
    if not own.chat_template:
        unlearnt |= own.added_tokens_decoder.keys() - {own.bos_token_id, own.eos_token_id}
    if not unlearnt:
        return False
    examples: Iterator[Example] = (example for step in setup.steps_from(0, None) for example in step.examples)
    looked_at = itertools.islice(examples, _EXAMPLES_TO_LOOK_AT)
    ids = np.concatenate([part for example in looked_at for part in (example.prompt, example.answers[0].ids)])
    return bool(np.isin(ids, list(unlearnt)).any())
