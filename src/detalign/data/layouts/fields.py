"""A row under our column names, with text that is really something else decoded."""

import hashlib
import re
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

from detalign.data.conversation import BrokenRow, ImageSlot, Turn, UnreadKeys
from detalign.data.images.image import Image
from detalign.data.layouts.messages.transcripts import (
    is_transcript,
    templated_messages,
    transcript_messages,
    without_end,
)
from detalign.data.layouts.messages.turns import as_turns, exchange_messages, speaker, stored_messages
from detalign.data.layouts.notation import decoded, structure
from detalign.data.layouts.values import as_text, image_values, is_empty, word

STORED_AS_TEXT = "messages were stored as text, and are decoded"
TEMPLATED = "the text had been through a chat template, and is read as its messages"
TEMPLATED_PLAIN = (
    "the text has been through a chat template, and is taken as it is, with no template or mask. "
    "To train only the assistant's turns, name its column as `messages` in `columns`"
)
TEMPLATED_PAIR = "the two texts have been through a chat template, and are taken as they are, without the model's own"
OTHER_DIALOGUE = "the answer spells a conversation that does not hold its prompt, and is kept as that text"

FindImage = Callable[[Any], Image]

_ANSWERS = ("chosen", "rejected", "first", "second", "completion")
_SAID = frozenset({"system", "prompt", "text", *_ANSWERS})
_NO_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>\s*")
_TEXTS = re.compile(r"""\s*(array\()?\[\s*["']""")


def rating_field(names: Container[str]) -> tuple[str, int]:
    """Which of a row's fields orders its answers, and the sign that makes higher better."""
    return ("ranks", -1) if "ranks" in names else ("scores", 1)


def _spells_other_dialogue(row: dict[str, Any]) -> bool:
    """A model may be asked to write a conversation. One that was only stored as text repeats the row's prompt."""
    prompt, answer = row.get("prompt"), row.get("completion")
    if not (isinstance(prompt, str) and isinstance(answer, str) and prompt.strip()):
        return False
    messages = templated_messages(answer) or stored_messages(answer, "`completion`")
    messages = messages.get("messages") if isinstance(messages, dict) else messages
    if not isinstance(messages, list) or "user" not in map(speaker, messages):
        return False
    asked = [turn.text.strip() for turn in as_turns(messages, "user", "`completion`", []) if turn.role == "user"]
    return not any(prompt.strip() in said or said in prompt for said in asked if said)


def unread_image(value: Any) -> Image:
    """Stands for an image where only the row's layout matters. It is equal for equal values, and cannot be decoded."""
    return Image(hashlib.sha256(ascii(value).encode()).hexdigest())


class Fields(dict[str, Any]):
    def __init__(self, row: dict[str, Any], find_image: FindImage = unread_image) -> None:
        super().__init__(row)
        self.find_image, self.has_image_parts = find_image, False
        self.unread: UnreadKeys = []
        self.skipped: set[str] = set()
        """Our names of the columns that the layout has, and that this row's reading passed over."""
        self.weighed: set[str] = set()
        """The normal names of the row's other columns and keys that were read as evidence about its label."""
        self.notes: set[str] = set()
        self.was_templated = False
        self._verbatim = row["completion"] if _spells_other_dialogue(row) else None
        if self._verbatim:
            self.notes.add(OTHER_DIALOGUE)
        for name, value in row.items():
            if name in _SAID and isinstance(value, str) and value is not self._verbatim:
                self[name] = self._stored(value, f"`{name}`")
        if isinstance(row.get("messages"), str):
            self._decode_messages()
        if isinstance(self.get("messages"), list) and "completion" not in row:
            self._take_candidates()
        if isinstance(self.get("prompt"), str):
            self._decode_prompt()

    def turns(self, value: Any, role: str, what: str) -> list[Turn]:
        return self.with_own_images(as_turns(value, role, what, self.unread))

    def with_own_images(self, turns: list[Turn]) -> list[Turn]:
        """Finds the images that the turns name themselves."""
        for index, turn in enumerate(turns):
            if not turn.is_text:
                self.has_image_parts = True
                parts = [
                    self.find_image(part.value) if isinstance(part, ImageSlot) and part.value is not None else part
                    for part in turn.parts
                ]
                turns[index] = replace(turn, parts=parts)
        return turns

    def images(self) -> list[Image]:
        """Those of its column."""
        return list(map(self.find_image, image_values(self["images"]))) if "images" in self else []

    def answer(self, value: Any, what: str) -> list[Turn]:
        """An answer's turns, which may repeat the prompt's."""
        if isinstance(value, str) and value is not self._verbatim:
            value = self._stored(value, what)
        if isinstance(value, str) and value is not self._verbatim:
            value = self._templated(value) or (without_end(value) if self.was_templated else value)
        turns = self.turns(value, "assistant", what)
        if self.get("answer_prefix") and turns and turns[0].role == "assistant" and not turns[0].is_blank:
            first, prefix = turns[0], as_text(self["answer_prefix"], "`answer_prefix`")
            if prefix.strip() == "<think>" and "</think>" not in first.text:
                prefix = ""  # a template opened it, and the answer does not reason
            turns[0] = replace(first, parts=[prefix, *first.parts])
        else:
            self.skip("answer_prefix")
        return turns

    def skip(self, *names: str) -> None:
        self.skipped.update(name for name in names if name in self)

    def _stored(self, text: str, what: str) -> Any:
        if (value := stored_messages(text, what)) is not text:
            self.notes.add(STORED_AS_TEXT)
        return value

    def _templated(self, text: str) -> Any:
        if messages := templated_messages(text):
            self.notes.add(TEMPLATED)
            self.was_templated = True
        return messages

    def _decode_messages(self) -> None:
        text = self["messages"]
        flattened = transcript_messages(text) if is_transcript(text) else None
        self["messages"] = flattened or self._templated(text) or decoded(text, "`messages`")

    def _decode_prompt(self) -> None:
        if messages := self._templated(self["prompt"]):
            if messages[-1]["role"] == "assistant" and without_end(self["prompt"]) == self["prompt"]:
                opened = messages.pop()["content"]  # what follows the generation prompt starts each answer
                if opened.strip() and not _NO_THOUGHT.fullmatch(opened):
                    self["answer_prefix"] = opened + as_text(self.get("answer_prefix"), "`answer_prefix`")
            self["prompt"] = messages
        elif "first" in self and _TEXTS.match(self["prompt"]):
            self._join_rounds()

    def _join_rounds(self) -> None:
        """Chatbot Arena's CSV files have a list of questions, and each side's list of answers to them."""
        asked, *sides = (structure(self.get(name)) for name in ("prompt", "first", "second"))
        if not all(isinstance(said, list) for said in (asked, *sides)):
            return
        for name, said in zip(("first", "second"), sides, strict=True):
            if len(said) != len(asked):
                raise BrokenRow(f"its prompt lists {len(asked)} questions, and `{name}` {len(said)} answers.")
            self[name] = exchange_messages(zip(asked, said, strict=True))
        self["prompt"] = None
        self.notes.add(STORED_AS_TEXT)

    def _take_candidates(self) -> None:
        """Bedrock's preference rows end with a turn that holds the answers."""
        last = self["messages"][-1] if self["messages"] else None
        if not (isinstance(last, dict) and isinstance(last.get("candidates"), list) and is_empty(last.get("content"))):
            return
        self.unread += [item for item in last.items() if item[0] not in ("role", "content", "candidates")]
        self["messages"], self["completion"], self["scores"] = self["messages"][:-1], [], []
        for candidate in last["candidates"]:
            answer = dict(candidate) if isinstance(candidate, dict) else {}
            label = word(answer.pop("preferenceLabel", None))
            if label not in ("preferred", "non-preferred"):
                raise BrokenRow("each of its `candidates` needs a `preferenceLabel`: preferred or non-preferred.")
            self["completion"].append([answer])
            self["scores"].append(label == "preferred")
