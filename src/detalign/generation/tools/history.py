"""What a chat template puts between a model's tool calls and its next turn."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from detalign.data.conversation import Conversation, Turn, Unusable
from detalign.data.tokenize.rendering import ANSWER, USER
from detalign.data.tokenize.spans import SHORTENED_HISTORY, Renderer
from detalign.data.tokenize.template import ChatTemplate
from detalign.data.tokenize.text_ids import TextIds
from detalign.generation.completion import Completion
from detalign.generation.tools.completion import ToolResult


class Continuation(NamedTuple):
    ids: list[int]
    """The results in the template's words, and the start of the next turn."""
    rewrites: bool
    """Whether the template now leaves out or changes what came before, such as the model's reasoning."""


def turns_of(template: ChatTemplate, answer: Completion, results: Sequence[ToolResult]) -> list[Turn]:
    """A model's turn and its results, as a server would give them to the template."""
    extra: dict[str, Any] = {"tool_calls": answer.tool_calls} if answer.tool_calls else {}
    text = answer.messages[0]["content"]
    if answer.reasoning and template.thought_format.around:
        text, extra = answer.text, extra | {"reasoning_content": answer.reasoning}
    return [Turn("assistant", text, extra), *(Turn("tool", one.content, {"name": one.name}) for one in results)]


class History:
    def __init__(self, template: ChatTemplate, tokenizer: Any) -> None:
        self._template, self.text = template, TextIds(tokenizer)

    def after(self, asked: Conversation, earlier: list[Turn], turns: list[Turn]) -> Continuation:
        """`turns` are a model's turn and its results, and `earlier` those between the prompt and them."""
        said, *results = turns
        if "tool_calls" in said.extra:
            with contextlib.suppress(Unusable):
                return self._after(asked, earlier, turns)
        # The template has no way to write what the model did, so the results are those of a stand-in.
        calls = [{"type": "function", "function": {"name": one.extra["name"], "arguments": {}}} for one in results[:1]]
        stand_in = replace(said, parts="", extra={"tool_calls": calls})
        return Continuation(self._after(asked, [], [stand_in, *results]).ids, rewrites=False)

    def _after(self, asked: Conversation, earlier: list[Turn], turns: list[Turn]) -> Continuation:
        renderer, before = Renderer(self._template, asked, set()), [USER, *earlier]  # the real prompt may be long
        whole = [*before, *turns, ANSWER]
        text, spans = renderer.spans(whole, [len(before)])
        end, next_start = spans[len(before)][1], spans[len(whole) - 1][0]
        is_kept = text.startswith(renderer.render(before, asking=True)) and SHORTENED_HISTORY not in renderer.notes
        return Continuation(self.text.after(text[:end], text[end:next_start]), rewrites=not is_kept)
