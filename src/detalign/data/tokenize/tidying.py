"""Turns as the chat template can take them, with a note on all that the user should hear about it."""

import re
from dataclasses import replace
from typing import Any

from detalign.data.conversation import BrokenRow, Conversation, Turn, Unusable, paragraphs
from detalign.data.layouts.messages.turns import is_messages
from detalign.data.layouts.notation import structure
from detalign.data.tokenize.template import ChatTemplate
from detalign.data.tokenize.templated import TemplatedPrompts

SPECIAL_TOKENS = "the text holds special tokens of the model, which it will read as such"
LOST_NAME = "the template leaves out the `name` of a turn"
NESTED_MESSAGES = "a turn's `content` is itself messages written as text, and is kept as that text"
JOINED_SYSTEM = "the template takes no system turn there, so its text joins the user's turn"


class Tidier:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        self._template, self._templated = template, TemplatedPrompts(template, tokenizer.bos_token or "")
        self._sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        self._eos_text = tokenizer.eos_token
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def prompt(self, conversation: Conversation, notes: set[str]) -> list[Turn]:
        turns = conversation.prompt
        if not conversation.plain:
            if any(turn.role == "user" and self._templated.is_templated(turn.text) for turn in turns[:2]):
                raise BrokenRow(
                    "its prompt has already been through the chat template, which would then be applied twice. "
                    "Give the prompt as plain text or as messages."
                )
            if conversation.was_templated:
                turns = self._templated.without_own_system_text(turns)
            for name in conversation.template_settings:
                if not self._template.reads(name):
                    notes.add(f"the template has no variable `{name}` of `chat_template_kwargs`")
        return self.turns(turns, conversation, notes)

    def turns(self, turns: list[Turn], conversation: Conversation, notes: set[str]) -> list[Turn]:
        tidy = []
        endings = tuple(filter(None, (self._eos_text, "" if conversation.plain else self._template.end_of_turn)))
        for turn in turns:
            while turn.role == "assistant" and (text := turn.text.rstrip()).endswith(endings):
                ending = next(ending for ending in endings if text.endswith(ending))
                turn = replace(turn, parts=text.removesuffix(ending))  # the template adds its own
            if self._special.search(turn.text) or (turn.extra and self._special.search(str(turn.extra))):
                if self._sanitizes:
                    raise Unusable("the text holds special tokens, which this tokenizer hides at inference")
                notes.add(SPECIAL_TOKENS)
            if "name" in turn.extra and turn.role != "tool" and not self._template.writes_name(turn.role):
                notes.add(LOST_NAME)
            if turn.text.startswith("[{") and is_messages(structure(turn.text)):
                notes.add(NESTED_MESSAGES)
            tidy.append(turn)
        return tidy

    def without_refused_system(self, turns: list[Turn], notes: set[str], opens: bool = False) -> list[Turn]:
        """Merges system turns that the template cannot take into user turns. `opens`: these start the conversation."""
        kept: list[Turn] = []
        waiting: list[Turn] = []
        for index, turn in enumerate(turns):
            is_taken = self._template.takes_system if opens and not index else self._template.takes_late_system
            if turn.role == "system" and not is_taken:
                notes.add(JOINED_SYSTEM)
                waiting += [turn] if not turn.is_blank else []
            elif waiting and turn.role == "user":
                kept.append(replace(turn, parts=paragraphs([*waiting, turn])))
                waiting = []
            else:
                kept.append(turn)
        if waiting:
            last = [kept.pop()] if kept and kept[-1].role == "user" else []
            kept.append(Turn("user", paragraphs(last + waiting)))
        return kept
