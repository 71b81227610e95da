"""Turns as the text that a chat template makes of them, in whichever form that template wants its messages."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2.runtime import Context

from detalign.common import private_api
from detalign.common.errors import InputError
from detalign.data.conversation import BrokenRow, Conversation, ImageSlot, Turn, Unusable, images_of_turns
from detalign.data.images.processor import processor_of

# Made-up conversations, by which we learn what a template does.
SYSTEM, USER, LATER = Turn("system", "Zq0system"), Turn("user", "Zq1user"), Turn("user", "Zq3later")
ANSWER = Turn("assistant", "Zq2answer")
CALL = Turn(
    "assistant",
    "",
    {"tool_calls": [{"type": "function", "function": {"name": "zq4call", "arguments": {"zq5key": "Zq6value"}}}]},
)
RESULT = Turn("tool", "Zq7result")
_PARAMETERS = {"type": "object", "properties": {"zq5key": {"type": "string", "description": "A key."}}, "required": []}
TOOL = {"type": "function", "function": {"name": "zq4call", "description": "Zq8tool", "parameters": _PARAMETERS}}
WITH_TOOLS = Conversation([], [], tools=[TOOL])
BARE = Conversation([], [])


@dataclass(frozen=True)
class _Dialect:
    """The form in which a template wants its messages."""

    parts: bool = False
    arguments_as_text: bool = False
    call_ids: bool = False


def _with_day(source: str, day: str | None) -> str:
    """transformers hands no function to a template, so each call of its clock is replaced by that day's result."""
    if not day:
        return source
    date = datetime.date.fromisoformat(day)
    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: repr(date.strftime(call[2])), source)


class TemplateRunner:
    def __init__(self, tokenizer: Any, day: str | None = None) -> None:
        """`day` is the date that a template which prints one takes for today."""
        self._tokenizer = tokenizer
        self._clock = {"strftime_now": datetime.date.fromisoformat(day).strftime} if day else {}
        self._pinned = functools.cache(lambda source: _with_day(source, day))
        self._settle_content()
        self.tool_support = self._settle_calls()
        """Which of tool schemas, calls and results reach the text."""

    def _settle_content(self) -> None:
        """Finds whether a turn's content must be a text or a list of parts."""
        for parts in (False, True):
            self._dialect = _Dialect(parts)
            text = self.attempt([USER, ANSWER])
            if USER.text in text and ANSWER.text in text:
                return
        self._dialect = _Dialect()
        try:
            self.render([USER, ANSWER], BARE)
            problem = "it leaves out what the user or the assistant says"
        except Unusable as error:
            problem = str(error)
        raise InputError(f"The chat template cannot be used: {problem}. Fix it, or set `chat_template: chatml`.")

    def attempt(self, turns: list[Turn], conversation: Conversation = BARE, asking: bool = False) -> str:
        """Empty if the template refuses them."""
        try:
            return self.render(turns, conversation, asking)
        except Unusable:
            return ""

    def render(self, turns: Sequence[Turn], conversation: Conversation, asking: bool = False) -> str:
        """`asking` adds the generation prompt. Of `conversation` only the tools and the settings are read."""
        text = self._text(turns, conversation, asking)
        for turn in turns:
            if not turn.is_text:
                return self._with_images(text, turns)
        return text

    def _with_images(self, text: str, turns: Sequence[Turn]) -> str:
        """As the processor would tokenize it: with each image's tokens in place of the template's marker."""
        processor, images = processor_of(self._tokenizer), images_of_turns(turns)
        marker, expansions = processor.loaded.image_token, list(map(processor.expansion, images))
        last = max(index for index, turn in enumerate(turns) if not turn.is_text)
        for token in (marker, self._tokenizer.convert_ids_to_tokens(expansions[0].placeholder)):
            if any(token in turn.text or token in str(turn.extra) for turn in turns[: last + 1]):
                raise BrokenRow(f"beside its images, its text has {token}, which stands for one more. Remove that.")
        first, *rest = text.split(marker, len(images))
        if len(rest) < len(images):
            raise BrokenRow(
                f"the chat template shows {len(rest)} of its {len(images)} image(s). Put them into a user's turn, or "
                "set `chat_template` to a Jinja file that renders parts of type `image`."
            )
        return first + "".join(expansion.text + after for expansion, after in zip(expansions, rest, strict=True))

    @functools.cached_property
    def shows_images(self) -> bool:
        """It refuses a model that cannot see."""
        marker = processor_of(self._tokenizer).loaded.image_token
        try:
            return marker in self._text([Turn("user", [ImageSlot(), USER.text])], BARE, asking=True)
        except Unusable:
            return False

    def _text(self, turns: Sequence[Turn], conversation: Conversation, asking: bool) -> str:
        try:
            simple = not (conversation.tools or conversation.template_settings or any(turn.extra for turn in turns))
            if simple and self._direct:
                return self._direct(self._messages(turns), asking)
            return self._tokenizer.apply_chat_template(
                self._messages(turns),
                tools=conversation.tools,
                add_generation_prompt=asking,
                tokenize=False,
                chat_template=self._pinned(self._tokenizer.get_chat_template(None, conversation.tools)),
                **conversation.template_settings,
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise Unusable(f"the chat template refuses it ({str(error)[:120]})") from None

    @functools.cached_property
    def _direct(self) -> Callable[[list[dict[str, Any]], bool], str] | None:
        """`apply_chat_template` without its copying and checking of messages, which takes longer than rendering."""
        from transformers.tokenization_utils_base import PreTrainedTokenizerBase

        if type(self._tokenizer).apply_chat_template is not PreTrainedTokenizerBase.apply_chat_template:
            return None
        compiled = private_api.compile_chat_template(self._tokenizer.get_chat_template())
        fixed = {**compiled.globals, **self._tokenizer.special_tokens_map, "tools": None, "documents": None}
        fixed |= self._clock

        def render(messages: list[dict[str, Any]], asking: bool) -> str:
            variables = fixed | {"messages": messages, "add_generation_prompt": asking}
            return "".join(compiled.root_render_func(Context(compiled.environment, variables, None, compiled.blocks)))

        return render

    def _messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        dialect, messages = self._dialect, []
        unanswered: list[dict[str, Any]] = []
        for index, turn in enumerate(turns):
            content = turn.content_parts if dialect.parts else turn.content
            message = {"role": turn.role, "content": content, **turn.extra}
            if calls := turn.extra.get("tool_calls"):
                message["tool_calls"] = [self._call(call, f"call{index:03}{n:02}") for n, call in enumerate(calls)]
                unanswered = list(message["tool_calls"])
            elif turn.role == "tool" and unanswered:
                given_id = turn.extra.get("tool_call_id")
                call = next((call for call in unanswered if call.get("id") == given_id), unanswered[0])
                unanswered.remove(call)
                message.setdefault("name", call["function"]["name"])
                if "id" in call:
                    message.setdefault("tool_call_id", call["id"])
            messages.append(message)
        return messages

    def _call(self, call: dict[str, Any], spare_id: str) -> dict[str, Any]:
        if self._dialect.arguments_as_text:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            call = call | {"function": call["function"] | {"arguments": arguments}}
        return {"id": spare_id} | call if self._dialect.call_ids else call

    def _settle_calls(self) -> set[str]:
        """Finds the form that tool calls must have, and returns `tool_support`."""
        plain, supported = self._dialect, set()
        if "Zq8tool" in self.attempt([USER], WITH_TOOLS, asking=True):
            supported.add("tool schemas")
        for as_text, with_ids in ((False, False), (False, True), (True, False), (True, True)):
            self._dialect = replace(plain, arguments_as_text=as_text, call_ids=with_ids)
            called = self.attempt([USER, CALL], WITH_TOOLS)
            # A template that wants text prints a map in Python's notation.
            if "Zq6value" in called and "{'zq5key'" not in called:
                answered = RESULT.text in self.attempt([USER, CALL, RESULT], WITH_TOOLS, asking=True)
                if answered or with_ids:
                    self._dialect = replace(self._dialect, call_ids=with_ids and answered)
                    return supported | {"tool calls"} | ({"tool results"} if answered else set())
        self._dialect = plain
        return supported

    def check_tools(self, conversation: Conversation) -> None:
        if conversation.plain:
            return
        turns = [turn for turns in (conversation.prompt, *conversation.answers) for turn in turns]
        used = {
            "tool schemas": bool(conversation.tools),
            "tool calls": any("tool_calls" in turn.extra for turn in turns),
            "tool results": any(turn.role == "tool" for turn in turns),
        }
        if lost := [name for name, is_used in used.items() if is_used and name not in self.tool_support]:
            raise BrokenRow(
                f"it has {' and '.join(lost)}, which the chat template would leave out. "
                "Set `chat_template` to a Jinja file that renders tools."
            )

    def reads(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", str(self._tokenizer.chat_template)))
