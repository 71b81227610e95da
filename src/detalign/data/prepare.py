"""A trial's data, from its hyperparameters to examples and a report."""

import datetime
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detalign.common.errors import InputError
from detalign.config.deepspeed import device_batch_size
from detalign.config.hyperparameters import Hyperparameters
from detalign.data.account.counts import RowCounts
from detalign.data.images.processor import processor_of
from detalign.data.read.locate import locate
from detalign.data.report.sources import source_warnings
from detalign.data.report.summary import DataReport, build_report, counted_lines
from detalign.data.splits.held_out import (
    MOST_HELD_OUT,
    SourceSplit,
    apply_weight,
    assign_splits,
    column,
    examples_of,
    images_only_held_out,
)
from detalign.data.splits.stream import Stream
from detalign.data.store.building import FILTERED, Store
from detalign.data.store.stored import StoredExamples
from detalign.data.tokenize.encoding import LONG_IDS, Encoder, Recipe
from detalign.data.tokenize.ranking import EQUAL_ONCE_CUT
from detalign.data.tokenize.template import ChatTemplate
from detalign.data.tokenize.truncation import NO_ROOM, NO_ROOM_BESIDE_IMAGES, TOO_LONG, Limits
from detalign.methods.records import Examples, ExampleStream

STREAM_HEAD = 10_000
"""The rows of a streamed source that give its report and its held-out share."""
MOST_LOST_TO_LENGTH = 0.2
"""A run stops if it would lose more of a source than this share, since what is left is no fair sample of it."""


@dataclass(frozen=True)
class PreparedData:
    train: Examples | ExampleStream
    eval: Examples
    report: DataReport
    source_splits: list[SourceSplit]
    """Where each source's examples went."""
    recipe: Recipe

    def lengths(self) -> NDArray[np.int64]:
        """As `Examples.lengths`, of those that are trained and held out. Of a stream, only its first rows."""
        return np.concatenate(
            [column(self.source_splits, role, "lengths") for role in ("train", "eval")], dtype=np.int64
        )


def prepare(
    hp: Hyperparameters, tokenizer: Any, model_limit: int | None, day: str | None = None, resumed: bool = False
) -> PreparedData:
    """A `resumed` trial passes the `day` on which it began, since some templates print the date."""
    recipe = Recipe.of(hp, model_limit)
    if "strftime_now" in str(tokenizer.chat_template):
        recipe = replace(recipe, day=day or datetime.date.today().isoformat())
    store = Store(hp.cache, tokenizer, recipe)
    # Every path is checked before the first is tokenized.
    located = [locate(source, hp.row_kind, hp.cache, eval_is_named=bool(hp.eval_datasets)) for source in hp.datasets]
    named = [locate(source, hp.row_kind, hp.cache, held_out=True)[0] for source in hp.eval_datasets]

    splits = []
    for part, own in located:
        stored = store.get(part.first(STREAM_HEAD), streamed=True) if hp.streaming else store.get(part)
        splits.append(SourceSplit(stored, "train", own is not None))
        if own and not named:
            splits.append(
                SourceSplit(store.get(own.first(MOST_HELD_OUT) if hp.streaming or part.limit else own), "eval")
            )
    splits += [SourceSplit(store.get(part), "eval") for part in named]

    if any(split.stored.images_read_by for split in splits) and _takes_template_for_images(tokenizer, store.encoder):
        return prepare(hp, tokenizer, model_limit, day, resumed)

    dropped = RowCounts()
    for split in splits:
        dropped.merge(split.stored.dropped)
        # A resume must have the examples that it began with, and is refused if it has not.
        if not (resumed and len(split.stored)):
            _check_lost_to_length(split.stored, recipe.limits, resumed)
    assign_splits(splits, hp.eval_fraction, bool(named), dropped)
    for split in splits:
        if split.role == "train" and not hp.streaming:
            apply_weight(split, dropped)
    _check_something_is_left(splits, dropped, bool(named))

    batch_size = device_batch_size(hp)
    # A judge function receives each row's other columns, and so does an environment.
    has_function = bool(hp.generation.environment or (hp.judge and any(part.function for part in hp.judge.parts)))
    for_judge = has_function and (hp.row_kind == "prompts" or not hp.generation.datasets)
    warnings = [warning for split in splits for warning in source_warnings(split.stored, for_judge)]
    warnings += _warnings(splits, hp, tokenizer)
    report = build_report(splits, recipe, dropped, batch_size, hp.streaming, warnings, for_judge)
    head = examples_of(splits, "train")
    train: Examples | ExampleStream = head
    if hp.streaming:
        held_out = set(column(splits, "eval", "prompt_key").tolist())
        reported = {(seen.place, seen.name) for split in splits for seen in split.stored.unread}
        parts, images = [part for part, _ in located], images_only_held_out(splits)
        train = Stream(parts, store.encoder, held_out, images, hp.shuffle, head.fingerprint, reported)
    return PreparedData(train, examples_of(splits, "eval"), report, splits, recipe)


def _takes_template_for_images(tokenizer: Any, encoder: Encoder) -> bool:
    """A trial has one chat template, for all its rows and for its result. Returns whether that has changed."""
    if encoder.for_images is encoder:
        return False
    tokenizer.chat_template = processor_of(tokenizer).loaded.chat_template
    return True


def _check_lost_to_length(stored: StoredExamples, limits: Limits, resumed: bool) -> None:
    counts = stored.dropped.counts
    lost = {
        why: counts[why]
        for why in (TOO_LONG, NO_ROOM, NO_ROOM_BESIDE_IMAGES, LONG_IDS, EQUAL_ONCE_CUT)
        if why in counts
    }
    # Equal pairs are counted by the pair, of which a ranked list has many, and the others by the row.
    pairs = lost.get(EQUAL_ONCE_CUT, 0)
    of_rows = (sum(lost.values()) - pairs) / max(stored.rows_read - counts.get(FILTERED, 0), 1)
    share = of_rows + (1 - of_rows) * pairs / max(pairs + len(stored), 1)
    if share <= MOST_LOST_TO_LENGTH:
        return
    fix = "Raise `max_length`, `max_prompt_length` or `max_target_length`, or remove them"
    if TOO_LONG in lost:
        fix = f"Take a model with more positions, or truncate with `max_length: {limits.positions}`"
    if stored.images_read_by:
        fix += ". Or give each image fewer tokens, with `processor_kwargs`"
    if resumed:
        fix += ", in a new experiment with this one's checkpoint as `model_ckpt`"
    reasons = counted_lines(lost, stored.dropped.rows)
    raise InputError(
        "\n".join([f"{share:.0%} of {stored.part.name} would be lost to its length:", *reasons, f"{fix}."])
    )


def _check_something_is_left(splits: list[SourceSplit], dropped: RowCounts, eval_is_named: bool) -> None:
    for role, purpose in [("train", "train on")] + [("eval", "validate on")] * eval_is_named:
        if not any(len(getattr(split, role)) for split in splits):
            names = ", ".join(split.stored.part.name for split in splits if split.role == role)
            reasons = counted_lines(dropped.counts, dropped.rows)
            if role == "train" and (marked := sum(len(split.eval) for split in splits if split.role == role)):
                reasons.append(f"  {marked:,}: held out, by their `split` column or by `eval_fraction`")
            raise InputError("\n".join([f"No usable rows are left to {purpose} in {names}. Fix these:", *reasons]))


def _warnings(splits: list[SourceSplit], hp: Hyperparameters, tokenizer: Any) -> list[str]:
    warnings = []
    for split in splits:
        if not len(split.train) and not len(split.eval):
            warnings.append(f"Every row of {split.stored.part.name} was dropped.")
        elif hp.row_kind == "supervised" and "pairs" in split.stored.layout["name"]:
            warnings.append(f"{split.stored.part.name} holds pairs; only the chosen answers are trained on.")
    if hp.eval_fraction and not any(len(split.eval) for split in splits):
        warnings.append("Nothing is held out. Add more prompts, or name `eval_datasets`.")
    end = ChatTemplate(tokenizer).end_of_turn
    if end and end not in tokenizer.get_added_vocab() and not hp.is_reward_model:
        warnings.append(
            f"The template ends a turn with {end}, which is not one token here, so generation cannot stop at it. "
            "Add `chat_tokens: {}`."
        )
    return warnings
