"""One row as examples: read, rendered, tokenized and truncated."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detalign.common.errors import InputError
from detalign.config.hyperparameters import Hyperparameters, RowKind
from detalign.data.conversation import BrokenRow, Conversation, Turn, Unusable, images_of_turns
from detalign.data.identity import key_of, prefix_identity, prompt_key
from detalign.data.images.ids import untrained_in_images
from detalign.data.images.processor import processor_of
from detalign.data.layouts.fields import Fields
from detalign.data.layouts.text import read_conversation, read_prompt
from detalign.data.tokenize.outcome import EncodedExample, RowOutcome
from detalign.data.tokenize.ranking import EQUAL, RANK, ranks_of
from detalign.data.tokenize.selection import ALL, Selection, check_desirable, usable_answers
from detalign.data.tokenize.sequences import NOTHING_TRAINED, Sequences, with_weights
from detalign.data.tokenize.spans import Renderer
from detalign.data.tokenize.template import ChatTemplate
from detalign.data.tokenize.tidying import Tidier
from detalign.data.tokenize.token_rows import LAYOUTS, read_token_prompt, read_token_row
from detalign.data.tokenize.truncation import Encoded, Limits, Truncator
from detalign.methods.records import Answer, Example, Ids

LONG_IDS = "its token ids are longer than the limits, and ids are never truncated"


@dataclass(frozen=True)
class Recipe:
    """All the settings that decide a row's examples."""

    kind: RowKind
    limits: Limits
    train_on: str = "assistant"
    reward: bool = False
    scoring: bool = False
    """One pair for each row, even where it teaches nothing."""
    day: str | None = None
    """Today's date, for a template that prints it."""

    @classmethod
    def of(cls, hp: Hyperparameters, model_limit: int | None) -> "Recipe":
        if hp.max_length and model_limit and hp.max_length > model_limit:
            raise InputError(
                f"`max_length` is {hp.max_length}, but {hp.model} has only {model_limit} positions. "
                f"Set it to {model_limit} or less."
            )
        limits = Limits(model_limit, hp.max_prompt_length, hp.answer_limit, hp.max_length)
        return cls(hp.row_kind, limits, hp.trained_turns, hp.is_reward_model)


class Encoder:
    def __init__(self, tokenizer: Any, recipe: Recipe) -> None:
        self.recipe, self._tokenizer = recipe, tokenizer
        self.template = ChatTemplate(tokenizer, recipe.day)
        self._tidier, self._sequences = Tidier(tokenizer, self.template), Sequences(tokenizer)
        text = self._sequences.text
        self._bos, self._eos, self._vocabulary = tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)
        self._writes_bos = text.encode(self.template.sample())[:1] == [self._bos]
        self._end_ids = {self._eos, *text.encode(self.template.end_of_turn)[-1:]}

    @functools.cached_property
    def for_images(self) -> "Encoder":
        """Itself, unless the model has another chat template for images. Older ones keep that with the processor."""
        if self.template.shows_images:
            return self
        processor, tokenizer = processor_of(self._tokenizer), copy.copy(self._tokenizer)
        tokenizer.chat_template = processor.loaded.chat_template if processor.offers_template else None
        if tokenizer.chat_template and (other := Encoder(tokenizer, self.recipe)).template.shows_images:
            return other
        raise BrokenRow(
            "it has an image, which the chat template would leave out. "
            "Set `chat_template` to a Jinja file that renders parts of type `image`."
        )

    def _for(self, conversation: Conversation) -> "Encoder":
        return self.for_images if conversation.images else self

    def template_for(self, conversation: Conversation) -> ChatTemplate:
        return self._for(conversation).template

    def encode(self, layout: str, row: dict[str, Any], selection: Selection = ALL) -> RowOutcome:
        """Raises BrokenRow. A row that is merely unusable gives an outcome that says why."""
        row = row if isinstance(row, Fields) else Fields(row)
        outcome = RowOutcome(notes=row.notes)
        try:
            if self.recipe.kind == "prompts":
                self._prompt_alone(layout, row, outcome)
            elif layout in LAYOUTS:
                self._token_row(layout, row, outcome)
            else:
                outcome.conversation = read_conversation(layout, row, self.recipe.kind)
                self._conversation(outcome.conversation, outcome, selection)
        except Unusable as reason:
            return RowOutcome(prompt_key=outcome.prompt_key, dropped=[str(reason)], conversation=outcome.conversation)
        return outcome

    def encode_prompt(self, conversation: Conversation, answer_tokens: int, ids: Ids | None = None) -> Ids:
        """What training gives the model before an answer of that length. `ids` are those of a row of token ids.

        Raises Unusable if it leaves the model no position to answer in.
        """
        return self._checked_ids(ids) if ids is not None else self._prompt(conversation, answer_tokens, set())[1]

    def _checked_ids(self, ids: Ids) -> Ids:
        if len(ids) > self.recipe.limits.prompt_room(1):
            raise Unusable(LONG_IDS)
        self.recipe.limits.check_positions(len(ids) + 1)
        return ids

    def _prompt(self, conversation: Conversation, answer_tokens: int, notes: set[str]) -> tuple[int, Ids]:
        """Its length before the limits, and its ids."""
        if (other := self._for(conversation)) is not self:
            return other._prompt(conversation, answer_tokens, notes)  # noqa: SLF001
        turns = self._tidier.prompt(conversation, notes)
        self.template.check_tools(conversation)
        truncator = self._truncator(conversation, notes, self._sequences.answers)
        whole = truncator.encode(turns, [])
        _, (ids, _) = truncator.prompt(turns, [], whole, answer_tokens)
        self.recipe.limits.check_positions(len(ids) + 1)
        return len(whole[0]), ids

    def _prompt_alone(self, layout: str, row: Fields, outcome: RowOutcome) -> None:
        """An example with no answers, which leaves room for those that training will sample."""
        if layout in LAYOUTS:
            ids = read_token_prompt(layout, row, self._vocabulary)
            outcome.prompt_key = prompt_key(ids)
            length = len(self._checked_ids(ids))
        else:
            conversation = outcome.conversation = read_prompt(layout, row)
            outcome.prompt_key = prompt_key(conversation.prompt)
            length, ids = self._prompt(conversation, self.recipe.limits.answer or 1, outcome.notes)
        outcome.stored = [EncodedExample(Example(ids, ()), [length, 0], [outcome.prompt_key])]

    def encode_scored(self, conversation: Conversation, answer: str) -> Example:
        """A prompt and one answer, which may be blank, as a reward model reads them.

        Raises Unusable if the model cannot hold them.
        """
        if (other := self._for(conversation)) is not self:
            return other.encode_scored(conversation, answer)
        prompt, answers = self._tidier.prompt(conversation, set()), [[Turn("assistant", answer)]]
        truncator = self._truncator(conversation, set(), self._sequences.scored)
        ids, encoded = truncator.fit(prompt, answers, truncator.encode(prompt, answers), closed=True)
        return Example(ids, tuple(encoded))

    def answer_text(self, conversation: Conversation, answer: Turn) -> str:
        """What training would teach a model to write for this answer, before any limit."""
        if (other := self._for(conversation)) is not self:
            return other.answer_text(conversation, answer)
        renderer = Renderer(self.template, conversation, set())
        prompt = self._tidier.without_refused_system(self._tidier.prompt(conversation, set()), set(), opens=True)
        [turn] = self._tidier.turns([answer], conversation, set())
        return renderer.answer(prompt, renderer.render(prompt, asking=True), turn)

    def _truncator(
        self,
        conversation: Conversation,
        notes: set[str],
        sequences: Callable[[Renderer, list[Turn], list[list[Turn]]], Encoded],
    ) -> Truncator:
        renderer, has_images = Renderer(self.template, conversation, notes), bool(conversation.images)

        def encode(prompt: list[Turn], answers: list[list[Turn]]) -> Encoded:
            if conversation.plain:
                return self._sequences.plain(prompt, answers)
            # Only now, so that a system turn's text is not dropped with the oldest user turn.
            encoded = sequences(renderer, self._tidier.without_refused_system(prompt, notes, opens=True), answers)
            return self._with_images(encoded, prompt, answers) if has_images else encoded

        return Truncator(self.recipe.limits, self._sequences.text, encode)

    def _with_images(self, encoded: Encoded, prompt: list[Turn], answers: list[list[Turn]]) -> Encoded:
        """An answer of several turns may hold images too."""
        (ids, plain), processor, marked = encoded, processor_of(self._tokenizer), []
        wholes = [np.concatenate([ids, answer.ids]) for answer in plain] or [ids]
        for whole, turns in zip(wholes, answers or [[]], strict=True):
            marked.append(processor.marked(whole, images) if (images := images_of_turns(prompt + turns)) else whole)
        tails = [whole[len(ids) :] for whole in marked]
        return marked[0][: len(ids)], [
            Answer(tail, untrained_in_images(tail, answer.weights)) for tail, answer in zip(tails, plain, strict=False)
        ]

    def _whole_and_fitted(
        self, conversation: Conversation, prompt: list[Turn], answers: list[list[Turn]], notes: set[str]
    ) -> tuple[Encoded, Encoded]:
        """The ids before the limits, and within them."""
        recipe, sequences = self.recipe, self._sequences
        if recipe.kind != "supervised" or conversation.plain:
            truncator = self._truncator(conversation, notes, sequences.scored if recipe.reward else sequences.answers)
            whole = truncator.encode(prompt, answers)
            return whole, truncator.fit(prompt, answers, whole, closed=recipe.reward)

        def supervised(renderer: Renderer, before: list[Turn], after: list[list[Turn]]) -> Encoded:
            return sequences.supervised(renderer, before + after[0], elsewhere=float(recipe.train_on == "all"))

        truncator = self._truncator(conversation, notes, supervised)
        turns = with_weights(prompt, answers[0], recipe.train_on)
        whole = truncator.encode(turns[:-1], [turns[-1:]])
        turns, recent = truncator.recent_turns(turns, whole)
        first = next(index for index, turn in enumerate(turns) if turn.weight is not None)
        return whole, truncator.fit(turns[:first], [turns[first:]], recent, closed=False)

    def _token_row(self, layout: str, row: dict[str, Any], outcome: RowOutcome) -> None:
        example = read_token_row(layout, row, self.recipe.kind, self.recipe.limits, self._vocabulary)
        prompt, answers = prefix_identity(example.prompt).tolist(), [answer.ids.tolist() for answer in example.answers]
        if len(answers) == 2 and answers[0] == answers[1] and not self.recipe.scoring:
            raise Unusable(EQUAL)
        if self.recipe.kind == "supervised" and example.label is not None:
            check_desirable(example.label)
            example = replace(example, label=None)
        if prompt[:2] == [self._bos] * 2:
            outcome.notes.add("the ids start with two BOS tokens")
        elif self._writes_bos and prompt[0] != self._bos:
            outcome.notes.add("the ids do not start with BOS")
        for ids in answers:
            if ids[-2:] == [self._eos] * 2:
                outcome.notes.add("an answer's ids end with two EOS tokens")
            elif self._end_ids.isdisjoint(ids[-2:]):
                outcome.notes.add("an answer's ids do not end with EOS or the end of a turn")
        outcome.prompt_key = key_of(prompt, answers if len(prompt) == 1 else None)
        outcome.stored = [
            EncodedExample(example, [len(prompt), *map(len, answers)], [key_of(prompt, ids) for ids in answers])
        ]

    def _conversation(self, conversation: Conversation, outcome: RowOutcome, selection: Selection) -> None:
        if (other := self._for(conversation)) is not self:
            return other._conversation(conversation, outcome, selection)  # noqa: SLF001
        kind, notes = self.recipe.kind, outcome.notes
        asked = prefix_identity(conversation.prompt or conversation.answers[0])
        outcome.prompt_key = key_of(asked)
        outcome.dropped += conversation.dropped
        self.template.check_tools(conversation)
        prompt = self._tidier.prompt(conversation, notes)

        def tidy(answer: list[Turn]) -> list[Turn]:
            return self._tidier.without_refused_system(self._tidier.turns(answer, conversation, notes), notes)

        ranked = usable_answers(conversation, tidy, selection, kind, self.recipe.reward, outcome)
        if kind == "supervised":
            outcome.score = conversation.scores[min(ranked)] if conversation.scores else None
        answers = list(ranked.values())
        keys = [key_of(asked, conversation.tools, prefix_identity(answer)) for answer in answers]

        (prompt_ids, encoded), (short, truncated) = self._whole_and_fitted(conversation, prompt, answers, notes)
        if not all(answer.weights.any() for answer in truncated):
            raise Unusable(NOTHING_TRAINED)

        untruncated = [len(prompt_ids), *(len(answer.ids) for answer in encoded)]
        outcome.truncated = untruncated != [len(short), *(len(answer.ids) for answer in truncated)]
        whole = EncodedExample(Example(short, tuple(truncated), margin=conversation.margin), untruncated, keys)
        if len(answers) == 1:
            only = whole.with_only((0,), conversation.label if kind == "unpaired" else None)
            outcome.stored = [_with_prompt_trained(only) if self.recipe.train_on == "all" else only]
        elif self.recipe.scoring:
            outcome.stored = [whole.with_only((0, len(answers) - 1), margin=conversation.margin)]
        else:
            scores = [conversation.scores[rank] if conversation.scores else -rank for rank in ranked]
            may_win = [not conversation.scores or selection.allows(score) for score in scores]
            ranks = ranks_of(scores, may_win, encoded, truncated, outcome.dropped)
            if kind == "unpaired" and ranks is not None:
                outcome.stored = [whole.with_only((0,), True), whole.with_only((1,), False)]
            elif ranks is not None:
                outcome.stored = [replace(whole, ranks=np.array(ranks, RANK)) if len(answers) > 2 else whole]


def _with_prompt_trained(encoded: EncodedExample) -> EncodedExample:
    """For `train_on: all`. After truncation, only the first token counts as the prompt."""
    prompt, (answer,), moved = encoded.example.prompt, encoded.example.answers, len(encoded.example.prompt) - 1
    weights = np.concatenate([untrained_in_images(prompt, np.ones(moved + 1, np.float32))[1:], answer.weights])
    example = Example(prompt[:1], (Answer(np.concatenate([prompt[1:], answer.ids]), weights),))
    return EncodedExample(
        example, [encoded.untruncated[0] - moved, encoded.untruncated[1] + moved], encoded.answer_keys
    )
