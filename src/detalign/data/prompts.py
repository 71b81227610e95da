"""Prompts for a model to answer, with their messages and their rows' other columns, which judges read."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from detalign.common.errors import InputError
from detalign.common.terminal import notice, warn
from detalign.config.sections import Source
from detalign.data.account.facts import Account
from detalign.data.conversation import BrokenRow, Conversation, Turn, Unusable
from detalign.data.identity import prompt_key
from detalign.data.images.image import BadImage, Image
from detalign.data.images.linking import linked_by_images
from detalign.data.layouts.columns import KNOWN, check_renamed, listing, prompt_layout
from detalign.data.layouts.fields import Fields
from detalign.data.layouts.messages.transcripts import is_transcript
from detalign.data.layouts.source import FOR_LAYOUT
from detalign.data.layouts.text import read_prompt
from detalign.data.layouts.values import normal
from detalign.data.question_keys import image_keys, keys_of
from detalign.data.read.locate import locate
from detalign.data.read.part import Part
from detalign.data.read.rows import Row
from detalign.data.reader import Reader
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.outcome import RowOutcome
from detalign.data.tokenize.token_rows import LAYOUTS, read_token_prompt
from detalign.data.tokenize.truncation import UNLIMITED, Limits
from detalign.methods.records import Ids


class NoPrompts(InputError):
    """None of a source's rows has a prompt to answer."""


@dataclass(frozen=True, eq=False)
class Prompt:
    """It belongs to no tokenizer, unless its row holds token ids."""

    key: int
    """A hash of what is asked. Rows that ask the same share it."""
    conversation: Conversation
    """With no answers."""
    is_text: bool
    """Whether the row's prompt is one string, and not messages."""
    columns: dict[str, Any]
    """The whole row, as it was read."""
    origin: str
    token_ids: Ids | None = None
    image_column: str | None = None
    """Which of `columns` holds its images."""

    @property
    def images(self) -> list[Image]:
        return self.conversation.images

    @functools.cached_property
    def thumbnails(self) -> list[str]:
        return [image.thumbnail() for image in self.images]

    @property
    def hex_key(self) -> str:
        """As stored answers name it."""
        return f"{self.key:016x}"

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A part of type `image` stands for each of `images`."""
        return [{"role": turn.role, "content": turn.content, **turn.extra} for turn in self.conversation.prompt]

    @property
    def text(self) -> str:
        """For people to read."""
        turns = self.conversation.prompt
        return turns[0].text if len(turns) == 1 else "\n\n".join(f"{turn.role}: {turn.text}" for turn in turns)

    @property
    def training_keys(self) -> set[int]:
        """Those under which a model may have been trained on it, or on one of its images."""
        as_ids = () if self.token_ids is None else (self.key,)
        return set(as_ids or keys_of(self.conversation.prompt)) | image_keys(self.conversation)

    def ids(self, encoder: Encoder, answer_tokens: int) -> Ids:
        """Truncated to leave room for an answer. Raises Unusable if the template or the limits refuse it."""
        try:
            return encoder.encode_prompt(self.conversation, answer_tokens, self.token_ids)
        except (BrokenRow, BadImage) as error:
            raise InputError(f"{self.origin}: {error}") from None


def independent_keys(prompts: Sequence[Prompt]) -> dict[int, int]:
    """For each prompt's key, the one under which an interval counts it: prompts about one image count once."""
    keys = [prompt.key for prompt in prompts]
    return dict(zip(keys, linked_by_images(keys, (prompt.images for prompt in prompts)), strict=True))


@dataclass(frozen=True)
class SkippedRow:
    reason: str
    columns: dict[str, Any]
    prompt: Prompt | None = None
    """If it has one, which a model cannot take."""


class Asked(NamedTuple):
    prompt: Prompt
    ids: list[Ids]
    """For each of the models that are to answer it."""


@dataclass
class _PromptOutcome(RowOutcome):
    is_text: bool = True
    token_ids: Ids | None = None


@dataclass(frozen=True)
class _Untokenized:
    """Takes the encoder's place in a Reader, and leaves each prompt as messages."""

    tokenizer: Any
    recipe = Recipe("prompts", Limits())

    def encode(self, layout: str, row: Fields, selection: object) -> _PromptOutcome:
        if layout not in LAYOUTS:
            asked, given = read_prompt(layout, row), row.get("prompt")
            is_text = asked.plain or (isinstance(given, str) and not is_transcript(given))
            return _PromptOutcome(prompt_key=prompt_key(asked.prompt), conversation=asked, is_text=is_text)
        if self.tokenizer is None:
            raise BrokenRow("its token ids cannot be read without a tokenizer.")
        ids = read_token_prompt(layout, row, len(self.tokenizer))
        asked = Conversation([Turn("user", self.tokenizer.decode(ids.tolist(), skip_special_tokens=True))], [])
        return _PromptOutcome(prompt_key=prompt_key(ids), conversation=asked, token_ids=ids)


class PromptReader(Reader):
    """Reads a row's prompt as on-policy training does. The tokenizer only decodes rows of token ids."""

    def __init__(self, part: Part, tokenizer: Any) -> None:
        super().__init__(part, _Untokenized(tokenizer))
        self._image_columns: dict[tuple[str, ...], str | None] = {}
        """For each set of columns that has a prompt."""

    def prompt(self, row: Row, account: Account | None = None) -> Prompt | SkippedRow:
        # Training refuses a row that has none of the others' columns. Nothing is learnt here, so it is passed over.
        if (columns := tuple(row.values)) not in self._image_columns:
            if not (layout := prompt_layout(row.values, self.part.source.columns)):
                return SkippedRow("no prompt", row.values)
            images = layout.columns.get("images")
            self._image_columns[columns] = None if normal(images) in self.layout.ignored else images
        found = self.read(row, account=account)[0]
        if not (isinstance(found, _PromptOutcome) and found.conversation):
            return SkippedRow(found.dropped[0], row.values)
        origin, images = self.location(row), self._image_columns[columns]
        return Prompt(found.prompt_key, found.conversation, found.is_text, row.values, origin, found.token_ids, images)


def read_prompts(
    source: Source, tokenizer: Any, cache: Path, quiet: bool = False, held_out: bool = True
) -> Iterator[Prompt | SkippedRow]:
    """One item for each row, in order."""
    part, _ = locate(source, "paired", cache, held_out=held_out)
    others = _other_columns(part)
    reader, account = PromptReader(part, tokenizer), Account()
    if not quiet:
        for warning in part.warnings:
            warn(warning)
        if others:
            notice(f"Not part of the prompts of {part.name}, and read only by a judge function: {listing(others)}.")
    for row in part.rows():
        yield reader.prompt(row, account)
    if not quiet:
        reader.warn(account, columns=False)


def _other_columns(part: Part) -> list[str]:
    """Those of its first rows that hold neither a prompt nor an answer. It refuses a part that has no prompts."""
    source = part.source
    if not (head := part.head(FOR_LAYOUT)):
        raise InputError(f"{part.name} has no rows. Fill it with prompts.")
    check_renamed(part.name, source.columns, head)
    if not (layouts := list(filter(None, (prompt_layout(row, source.columns) for row in head)))):
        spellings = ", ".join(spelling for spelling, ours in KNOWN.items() if ours in ("prompt", "messages"))
        raise InputError(
            f"{part.name} has no column of prompts. The columns found are: {listing(head[0])}. Call it one of "
            f"{spellings}, or name it: `columns: {{prompt: YOURS}}` in a file, `--column prompt=YOURS` in a command."
        )
    known = {normal(theirs).partition(".")[0] for layout in layouts for theirs in layout.columns.values()}
    known.update(map(normal, [*source.ignore, *source.where]))
    return list(dict.fromkeys(key for row in head for key in row if normal(key) not in known))


def counted_reasons(skipped: Counter[str]) -> str:
    return "; ".join(f"{count:,}: {reason}" for reason, count in skipped.items())


def _warn_of_skipped(skipped: Counter[str]) -> None:
    if skipped:
        warn(f"{skipped.total():,} rows get no answers ({counted_reasons(skipped)}).")


def choose(rows: Iterable[Prompt | SkippedRow], most: int, name: str) -> list[Prompt]:
    """Each prompt once. Of too many, those with the lowest hashes: a sample that the file's order does not bias."""
    kept: dict[int, Prompt] = {}
    skipped: Counter[str] = Counter()
    for row in rows:
        if isinstance(row, SkippedRow):
            skipped[row.reason] += 1
        elif kept.setdefault(row.key, row) is row and len(kept) >= 2 * most:
            kept = _lowest(kept, most)
    if not kept:
        raise NoPrompts(f"{name} has no prompt to answer ({counted_reasons(skipped)}).")
    _warn_of_skipped(skipped)
    return list(_lowest(kept, most).values())


def _lowest(prompts: dict[int, Prompt], most: int) -> dict[int, Prompt]:
    highest = sorted(prompts)[:most][-1]
    return {key: prompt for key, prompt in prompts.items() if key <= highest}


def encode_prompts(
    rows: Iterable[Prompt | SkippedRow], encoders: Sequence[Encoder], answer_tokens: int, quiet: bool = False
) -> Iterator[Asked | SkippedRow]:
    """One item for each row. A prompt that is too long for any of the models, or that a template refuses, is skipped.

    After the last row it warns of those, and of prompts that leave too little room for an answer.
    """
    skipped, cramped = Counter[str](), 0
    rooms = [(encoder.recipe.limits.positions or UNLIMITED) - answer_tokens for encoder in encoders]
    for row in rows:
        found: Asked | SkippedRow
        try:
            found = Asked(row, [row.ids(one, answer_tokens) for one in encoders]) if isinstance(row, Prompt) else row
        except Unusable as reason:
            found = SkippedRow(str(reason), row.columns, cast(Prompt, row))
        if isinstance(found, SkippedRow):
            skipped[found.reason] += 1
        else:
            cramped += any(len(ids) > room for ids, room in zip(found.ids, rooms, strict=True))
        yield found
    if not quiet:
        _warn_of_skipped(skipped)
        if cramped:
            warn(
                f"{cramped:,} prompts leave the model fewer positions than an answer may have ({answer_tokens:,} "
                "tokens), so their answers may be cut off."
            )
