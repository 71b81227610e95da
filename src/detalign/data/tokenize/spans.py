"""Which text a model is given, and which it must write, under any chat template.

The prompt is always what inference sends. An answer is what the template adds to that prompt when the answer is the
last turn. Many templates also change earlier text once a turn follows it; there the turns around an answer are marked
in a second rendering, to find it again. Nothing is found by searching for the user's own words.
"""

import re
from dataclasses import dataclass, replace

from detalign.data.conversation import BLANK_ANSWER, Conversation, Turn, Unusable
from detalign.data.tokenize.template import ChatTemplate
from detalign.data.tokenize.thought import THINK

UNCLOSED_THOUGHT = "the template's prompt opens a <think> block that the answer never closes"
REOPENED_THOUGHT = "the answer reasons, though the template's prompt has closed the thinking block"
LOST_REASONING = "the template leaves out the answer's reasoning"
SHORTENED_HISTORY = "the template leaves part of an earlier answer, such as its reasoning, out of the history"

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_MARK = "Zq7Mark7qZ"
_LOST = "its turns cannot be told apart in what the chat template writes"


@dataclass
class Renderer:
    """Renders the turns of one conversation. `notes` gathers what the user should hear about it."""

    template: ChatTemplate
    conversation: Conversation
    notes: set[str]

    def render(self, turns: list[Turn], asking: bool = False) -> str:
        return self.template.render(turns, self.conversation, asking)

    def answer(self, before: list[Turn], opening: str, turn: Turn) -> str:
        """What the model must write after `opening`, the prompt for `before`, up to and with its end of turn."""
        thoughts, reasoning = self.template.thought_format, turn.extra.get("reasoning_content", "").strip()
        if reasoning and turn.is_blank and not turn.finished:
            return self._cut_off_reasoning(before, opening, turn, reasoning)
        if thoughts.opens != THINK and not turn.extra and turn.text.lstrip().startswith(thoughts.opens):
            # It is in the template's own words already, and would get its headers twice.
            is_open = turn.finished and not turn.text.endswith(tuple(self.template.stops()))
            return turn.text + self.template.end_of_turn * is_open
        whole = self.render([*before, turn])
        start, unmet = self._start([*before, turn], len(before), opening, whole, asking=False)
        text = self.template.without_trailing(whole[start:])
        thinks = opening.rstrip().endswith("<think>")
        is_lost = reasoning and text.count(reasoning) <= turn.text.count(reasoning)
        may_restore = is_lost and "tool_calls" not in turn.extra and not opening.rstrip().endswith(thoughts.closes)

        if not reasoning and text.count("</think>") > 1 and (inline := _THOUGHT.match(turn.text)):
            # The template wrote an empty block before the answer's own: it takes the reasoning in a field of its own.
            apart = Turn(turn.role, turn.text[inline.end() :], turn.extra | {"reasoning_content": inline[1].strip()})
            return self.answer(before, opening, apart)
        if may_restore and thoughts.around and thoughts.is_left_out:
            text = reasoning.join(thoughts.around) + turn.text + self.template.closing
        elif may_restore and thinks:
            text = f"{reasoning}\n</think>\n\n{turn.text}{self.template.closing}"
        elif is_lost:
            self.notes.add(LOST_REASONING)
        elif not self._holds(text, turn.text):
            # Templates written for inference cut the reasoning out of every answer, even the one to be learnt.
            if "tool_calls" in turn.extra:
                raise Unusable("the chat template leaves out the text beside a tool call")
            text = turn.text + self.template.closing
        elif unmet.strip() and unmet.strip() in text and not thinks:
            # The answer would close a block that the prompt has closed already, so it opens its own.
            text = whole[max(whole.rfind("<", 0, start), 0) : start] + text
            self.notes.add(REOPENED_THOUGHT)

        if thinks and text.lstrip().startswith("<think>"):
            text = text.lstrip().removeprefix("<think>").removeprefix(opening[len(opening.rstrip()) :])
        if thinks and "</think>" not in text:
            self.notes.add(UNCLOSED_THOUGHT)
        if not turn.finished:
            return text.removesuffix(self.template.closing)
        return text + self.template.missing_end(turn)

    def _cut_off_reasoning(self, before: list[Turn], opening: str, turn: Turn, reasoning: str) -> str:
        """The answer ends where its reasoning does, with the block still open."""
        marked = replace(turn, parts=_MARK[::-1], extra=turn.extra | {"reasoning_content": reasoning + _MARK})
        text, found, _ = self.answer(before, opening, marked).partition(_MARK)
        if not found:
            raise Unusable(BLANK_ANSWER)
        return text

    def _holds(self, text: str, content: str) -> bool:
        return content.strip() in text or all(piece.strip() in text for piece in self.template.markers.split(content))

    def scored(self, before: list[Turn], opening: str, answer: list[Turn]) -> tuple[str, str]:
        """The whole conversation as the template writes it, split where the answer starts."""
        whole = self.render(before + answer)
        start, _ = self._start(before + answer, len(before), opening, whole, asking=False)
        return whole[:start], whole[start:]

    def spans(self, turns: list[Turn], wanted: list[int]) -> tuple[str, dict[int, tuple[int, int]]]:
        """The text of `turns`, which end with an answer, and where that answer and the `wanted` turns lie in it."""
        last = len(turns) - 1
        history = self.render(turns[:last], asking=True)
        text = history + self.answer(turns[:last], history, turns[last])
        spans = {last: (len(history), len(text))}
        for index in (index for index in wanted if index != last):
            if turns[index].role == "assistant":
                start, end = spans[index] = self._earlier_answer(turns[:last], index, history)
                said = (turns[index].text, turns[index].extra.get("reasoning_content", ""))
                if not all(self._holds(history[start:end], part) for part in said):
                    self.notes.add(SHORTENED_HISTORY)
            else:
                spans[index] = self._edge(turns[:last], index, history, 0), self._edge(turns[:last], index, history, 1)
        return text, spans

    def _earlier_answer(self, turns: list[Turn], index: int, history: str) -> tuple[int, int]:
        opening = self.render(turns[:index], asking=True)
        start, _ = self._start(turns, index, opening, history, asking=True)
        alone = self.render(turns[: index + 1])
        own_start, _ = self._start(turns[: index + 1], index, opening, alone, asking=False)
        own = self.template.without_trailing(alone[own_start:])
        missing_end = self.template.missing_end(turns[index])
        if history.startswith(own, start):
            end = start + len(own)
        else:
            limit = self._edge(turns, index + 1, history, 0) if index + 1 < len(turns) else len(history)
            closers = {self.template.end_of_earlier_turn, *self.template.markers.findall(own + missing_end)[-1:]}
            ends = [
                match.end() for match in self.template.markers.finditer(history, start, limit) if match[0] in closers
            ]
            if not ends:
                raise Unusable(_LOST)
            return start, ends[-1]
        return start, end + len(missing_end) * history.startswith(missing_end, end)

    def _start(self, turns: list[Turn], index: int, opening: str, text: str, asking: bool) -> tuple[int, str]:
        """Where turn `index` starts in `text`, and the end of its prompt `opening` that `text` does not have."""
        if text.startswith(opening):
            return len(opening), ""
        shift = 0
        if not text.startswith(opening[: len(opening) - len(self.template.generation_prompt)]):
            shift = self._edge(turns, index - 1, text, 1, asking)
            opening = opening[self._edge(turns[:index], index - 1, opening, 1) :]
        agreed = self.template.common_prefix_length(opening, text[shift:])
        return shift + agreed, opening[agreed:]

    def _edge(self, turns: list[Turn], index: int, text: str, side: int, asking: bool = True) -> int:
        """Where the words of turn `index` start (side 0) or end (side 1) in `text`, the rendering of `turns`."""
        parts = list(turns[index].parts)
        if not (texts := {number: part for number, part in enumerate(parts) if isinstance(part, str)}):
            texts[len(parts)] = ""
            parts.append("")
        number, outer = list(texts.items())[-side]
        at = len(outer.rstrip()) if side else len(outer) - len(outer.lstrip())
        parts[number] = outer[:at] + _MARK + outer[at:]
        marked = replace(turns[index], parts=parts)
        before, found, after = self.render([*turns[:index], marked, *turns[index + 1 :]], asking).partition(_MARK)
        if not found or before + after != text:
            raise Unusable(_LOST)
        return len(before)
