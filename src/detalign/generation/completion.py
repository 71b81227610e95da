"""What a model wrote, from the tokens that were sampled."""

import contextlib
import copy
import functools
import itertools
import json
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from detalign.data.conversation import Unusable
from detalign.data.images.ids import model_ids
from detalign.data.tokenize.rendering import CALL, USER, WITH_TOOLS
from detalign.data.tokenize.spans import Renderer
from detalign.data.tokenize.template import ChatTemplate
from detalign.data.tokenize.thought import END_THINK, THINK, SplitAnswer, ThoughtFormat
from detalign.methods.records import Answer, Ids

_PROMPT_TAIL = 16
"""Tokens enough to see whether a prompt has opened the block of reasoning."""

Schemas = list[dict[str, Any]] | None
"""Of the tools that a prompt offers."""


@dataclass(frozen=True)
class Completion:
    """One turn. An answer with tools has several, and is a `ToolCompletion`."""

    ids: list[int]
    """With the token that ended the turn, if one did."""
    text: str
    """The answer itself, without its reasoning or tool calls."""
    stopped: bool
    """False if it was truncated."""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """As in a chat message: `{"type": "function", "function": {"name": ..., "arguments": {...}}}`."""
    written: str = ""
    """Where `text` is not all: the whole answer as written, but with any reasoning between `<think>` tags."""
    logps: list[float] | None = None
    """The generator's log-prob of each of `ids`, if they were asked for."""

    @property
    def judged(self) -> str:
        """What a reward model or an endpoint is shown: the text, then any tool calls as JSON, and no reasoning."""
        calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in self.tool_calls)
        return "\n".join(filter(None, [self.text, *calls]))

    @property
    def whole(self) -> str:
        """For people to read, and for a judge function."""
        return self.written or self.text

    @property
    def identity(self) -> str:
        """Equal for answers to one row that a reward model or an endpoint cannot tell apart."""
        return self.judged

    @property
    def messages(self) -> list[dict[str, Any]]:
        """For a judge function. `trl.rewards` looks for the reasoning in the content, between `<think>` tags."""
        if not self.tool_calls:
            return [{"role": "assistant", "content": self.whole}]
        reasoning = "".join(self.whole.partition(END_THINK)[:2]) if self.whole.startswith(THINK) else ""
        return [{"role": "assistant", "content": reasoning + self.text, "tool_calls": self.tool_calls}]

    @property
    def judged_messages(self) -> list[dict[str, Any]]:
        """What `judged` says, with the calls in their own field."""
        calls = {"tool_calls": self.tool_calls} if self.tool_calls else {}
        return [{"role": "assistant", "content": self.text, **calls}]

    @property
    def ids_with_results(self) -> list[int]:
        """TRL's `completion_ids`, which hold the tools' results too."""
        return self.ids

    @property
    def ids_by_turn(self) -> list[list[int]]:
        return [self.ids]

    @property
    def tool_counts(self) -> Counter[str] | None:
        """Of the calls that were run, as `call`, and of each `ToolEvent`. None if the model had no tools to run."""
        return None

    def branches(self, prompt: Ids) -> tuple[Ids, tuple[Answer, ...]]:
        """The start that all its sequences share, and the rest of each, in which only sampled tokens have a weight."""
        arrays = {} if self.logps is None else {"sampling_logps": np.array(self.logps, np.float32)}
        return prompt, (replace(Answer.trained(self.ids), arrays=arrays),)


class CompletionReader:
    """The reasoning is found by what the chat template writes around it, and tool calls by a response template.

    Response templates alone will not do: many families have none, and several take cut-off reasoning for the answer.
    """

    def __init__(self, tokenizer: Any, stops: Collection[int]) -> None:
        self._tokenizer, self.stops = tokenizer, stops
        self._template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._format = self._template.thought_format if self._template else ThoughtFormat()
        meaningful = {THINK, END_THINK, *(self._template.answer_markers if self._template else ())}
        added = tokenizer.added_tokens_decoder.items()
        self._stray = {index for index, token in added if token.special and token.content not in meaningful}

    def read(self, prompt: Ids, ids: list[int], logps: list[float] | None = None, tools: Schemas = None) -> Completion:
        """`tools` are those that will be run. Their schemas give the arguments their types."""
        stopped = ids[-1] in self.stops
        text = self._tokenizer.decode([token for token in ids[: len(ids) - stopped] if token not in self._stray])
        if self._template:  # some end a turn with two markers
            text = text.removesuffix(self._template.closing.removesuffix(self._template.end_of_turn))
        split = self._split(prompt, text, stopped)
        content, reasoning, written = split.rest or "", split.reasoning or "", ""
        may_call = stopped and bool(self._template and self._template.may_hold_call(content))
        if split.reasoning is not None:
            written = THINK + reasoning + ("" if split.rest is None else END_THINK + split.rest)
            content = content if may_call else content.lstrip()

        # A tokenizer's own response template may know reasoning of which its chat template shows nothing.
        may_reason = not (written or self._format.around) and getattr(self._tokenizer, "response_template", None)
        message = self._parsed(prompt, ids, tools) if may_call or may_reason else {}
        calls = message.get("tool_calls", []) if may_call else []
        calls = calls if all(map(_is_sound, calls)) else []
        if may_reason and (reasoning := message.get("reasoning_content") or message.get("thinking") or ""):
            content, written = message["content"], self._tokenizer.decode(ids[: len(ids) - stopped])
        elif calls:
            content, written = message["content"], written or content
        return Completion(ids, content, stopped, reasoning.strip(), calls, written, logps)

    def _split(self, prompt: Ids, text: str, stopped: bool) -> SplitAnswer:
        tail = model_ids(prompt[-_PROMPT_TAIL:])
        _, opens, after = self._tokenizer.decode(tail.tolist()).rpartition(self._format.opens)
        if not opens or after.strip():
            return self._format.split(text)
        split = self._format.split(opens + after + text)
        if split.rest is None and stopped and self._template and not self._template.closes_thought:
            return SplitAnswer(None, text)  # this is how the template itself writes an answer with no reasoning
        return split

    def _parsed(self, prompt: Ids, ids: list[int], tools: Schemas) -> dict[str, Any]:
        from trl.chat_template_utils import parse_response

        parser = self._call_parser if tools else self._parser
        try:
            return parse_response(parser, ids, model_ids(prompt).tolist(), tools) if parser else {}
        except RecursionError:  # the model has looped on opening brackets
            return {}

    @property
    def reads_calls(self) -> bool:
        return self._call_parser is not None

    @functools.cached_property
    def _call_parser(self) -> Any:
        """TRL knows a chat template only by its exact text. For another, this finds a parser that reads its calls."""
        from trl import chat_template_utils

        if not self._template:
            return None
        known = (value for name, value in vars(chat_template_utils).items() if name.endswith("_template"))
        others = (_with_response_template(self._tokenizer, one) for one in known if isinstance(one, dict))
        for parser in filter(None, itertools.chain([self._parser], others)):
            for prompt, call in self._written_calls():
                found = chat_template_utils.parse_response(parser, call, prompt, WITH_TOOLS.tools).get("tool_calls")
                if [one.get("function") for one in found or ()] == [CALL.extra["tool_calls"][0]["function"]]:
                    return parser
        return None

    def _written_calls(self) -> Iterator[list[list[int]]]:
        """The ids of a prompt, and of a call as a model would write it: alone, and after reasoning."""
        assert self._template
        renderer = Renderer(self._template, WITH_TOOLS, set())
        for turn in (CALL, replace(CALL, extra=CALL.extra | {"reasoning_content": "Hm."})):
            with contextlib.suppress(Unusable):
                opening = renderer.render([USER], asking=True)
                texts = opening, renderer.answer([USER], opening, turn)
                yield [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]

    @functools.cached_property
    def _parser(self) -> Any:
        """A tokenizer with a response template, its own or TRL's. None if neither has one."""
        from trl.chat_template_utils import add_response_schema

        if getattr(self._tokenizer, "response_template", None):
            return self._tokenizer
        try:
            return add_response_schema(copy.copy(self._tokenizer))  # the original is saved with the model
        except ValueError:
            return None


def _with_response_template(tokenizer: Any, template: dict[str, Any]) -> Any:
    parser = copy.copy(tokenizer)
    parser.response_template = template
    return parser


def _is_sound(call: dict[str, Any]) -> bool:
    """A file of answers must be valid JSON, with a map of arguments for each call."""
    try:
        json.dumps(call, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return False
    return isinstance(call.get("function", {}).get("arguments"), dict)
