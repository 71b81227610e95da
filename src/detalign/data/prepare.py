"""A trial's data, from its hyperparameters to examples and a report."""

import datetime
from dataclasses import dataclass, replace
from typing import Any

from detalign.config.deepspeed import device_batch_size
from detalign.config.hyperparameters import Hyperparameters
from detalign.data.examples import IndexedExamples
from detalign.data.read.locate import locate
from detalign.data.report.summary import DataReport, build_report
from detalign.data.split import MOST_HELD_OUT, Share, column, divide, examples_of, weigh
from detalign.data.store import Store
from detalign.data.stream import Stream
from detalign.data.tally import Tally
from detalign.data.tokenize.encoding import Recipe
from detalign.data.tokenize.template import ChatTemplate
from detalign.errors import InputError
from detalign.records import Examples, ExampleStream

STREAM_HEAD = 10_000
"""The rows of a streamed source that give its report and its held-out share."""


@dataclass(frozen=True)
class PreparedData:
    train: Examples | ExampleStream
    eval: Examples
    report: DataReport
    shares: list[Share]
    """Where each source's examples went."""


def model_limit(config: Any) -> int | None:
    """How many positions a model has, from its transformers config."""
    config = config.get_text_config()
    limits = (getattr(config, name, None) for name in ("max_position_embeddings", "n_positions", "max_seq_len"))
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if limit and rope.get("rope_type") in ("yarn", "linear", "dynamic"):  # these stretch the stated limit
        stretched = rope.get("original_max_position_embeddings", limit) * (rope.get("factor") or 1)
        return max(limit, int(stretched))
    return limit


def prepare(hp: Hyperparameters, tokenizer: Any, model_limit: int | None, day: str | None = None) -> PreparedData:
    """A resumed trial passes the `day` on which it began, since some templates print the date."""
    recipe = Recipe.of(hp, model_limit)
    if "strftime_now" in str(tokenizer.chat_template):
        recipe = replace(recipe, day=day or datetime.date.today().isoformat())
    store = Store(hp.cache, tokenizer, recipe)
    # Every path is checked before the first is tokenized.
    located = [locate(source, hp.row_kind, hp.cache) for source in hp.sources]
    named = [locate(source, hp.row_kind, hp.cache, held_out=True)[0] for source in hp.eval_datasets]

    shares = []
    for part, own in located:
        shares.append(Share(store.get(part.first(STREAM_HEAD) if hp.streaming else part), "train", own is not None))
        if own and not named:
            shares.append(Share(store.get(own.first(MOST_HELD_OUT) if hp.streaming or part.limit else own), "eval"))
    shares += [Share(store.get(part), "eval") for part in named]

    dropped = Tally()
    for share in shares:
        dropped.merge(share.stored.dropped)
    divide(shares, hp.eval_fraction, bool(named), dropped)
    for share in shares:
        if share.role == "train" and not hp.streaming:
            weigh(share, dropped)
    _check_something_is_left(shares, dropped, bool(named))

    batch_size = device_batch_size(hp)
    report = build_report(shares, store.recipe, dropped, batch_size, hp.streaming, _warnings(shares, hp, tokenizer))
    head: IndexedExamples = examples_of(shares, "train")
    train: Examples | ExampleStream = head
    if hp.streaming:
        held_out = set(column(shares, "eval", "prompt_key").tolist())
        train = Stream([part for part, _ in located], store.encoder, held_out, hp.shuffle, head.fingerprint)
    return PreparedData(train, examples_of(shares, "eval"), report, shares)


def _check_something_is_left(shares: list[Share], dropped: Tally, eval_is_named: bool) -> None:
    for role, purpose in [("train", "train on")] + [("eval", "validate on")] * eval_is_named:
        if not any(len(getattr(share, role)) for share in shares):
            names = ", ".join(share.stored.part.name for share in shares if share.role == role)
            reasons = [f"  {n:,}: {why} (first at {dropped.rows[why][0]})" for why, n in dropped.counts.items()]
            if role == "train" and (marked := sum(len(share.eval) for share in shares if share.role == role)):
                reasons.append(f"  {marked:,}: held out, by their `split` column or by `eval_fraction`")
            raise InputError("\n".join([f"No usable rows are left to {purpose} in {names}. Mend these:", *reasons]))


def _warnings(shares: list[Share], hp: Hyperparameters, tokenizer: Any) -> list[str]:
    warnings = []
    for share in shares:
        if not len(share.train) and not len(share.eval):
            warnings.append(f"Every row of {share.stored.part.name} was dropped.")
        elif hp.row_kind == "supervised" and "pairs" in share.stored.layout["name"]:
            warnings.append(f"{share.stored.part.name} holds pairs; SFT trains on the chosen answers.")
    if hp.eval_fraction and not any(len(share.eval) for share in shares):
        warnings.append("Nothing is held out. Add more prompts, or name `eval_datasets`.")
    end = ChatTemplate(tokenizer).end_of_turn
    if end and end not in tokenizer.get_added_vocab() and not hp.is_reward_model:
        warnings.append(
            f"The template ends a turn with {end}, which is not one token here, so generation cannot stop at it. "
            "Add `chat_tokens: {}`."
        )
    return warnings
