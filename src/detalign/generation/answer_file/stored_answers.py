"""Sampled answers as a dataset holds them, so that training renders each as the model wrote it."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from detalign.data.conversation import Conversation, Turn, Unusable
from detalign.data.tokenize.encoding import Encoder
from detalign.data.tokenize.thought import THINK
from detalign.generation.completion import Completion
from detalign.generation.tools.agent import StoredTurn
from detalign.generation.tools.completion import ToolCompletion, ToolResult
from detalign.generation.tools.history import turns_of


def stored_answers(answers: Sequence[Completion], asked: Conversation, encoder: Encoder, tokenizer: Any) -> list[Any]:
    """Texts, or messages if any answer has parts. With tools, each is a list of messages."""
    if with_tools := [answer for answer in answers if isinstance(answer, ToolCompletion)]:
        return [_messages(answer, asked, encoder, tokenizer) for answer in with_tools]
    turns = [_turn(answer, asked, encoder, tokenizer) for answer in answers]
    if not any(turn.extra for turn in turns):
        return [turn.text for turn in turns]
    return list(map(_message, turns))


def _message(turn: Turn) -> dict[str, Any]:
    return {"role": turn.role, "content": turn.text, **turn.extra}


def _as_turn(message: dict[str, Any]) -> Turn:
    extra = {key: value for key, value in message.items() if key not in ("role", "content", "loss_weight")}
    return Turn(message.get("role", "assistant"), message["content"], extra)


def _messages(answer: ToolCompletion, asked: Conversation, encoder: Encoder, tokenizer: Any) -> list[dict[str, Any]]:
    earlier = [turn for one in answer.turns[:-1] for turn in turns_of(encoder.template, one.answer, one.results)]
    so_far = replace(asked, prompt=asked.prompt + earlier)
    last = _turn(answer.turns[-1].answer, so_far, encoder, tokenizer)
    # An agent may have nothing to say once its calls are done. Training would drop the whole answer as blank.
    untrained = {"loss_weight": 0} if earlier and last.is_blank and not last.extra else {}
    return [*map(_message, earlier), _message(last) | untrained]


def stored_turns(
    messages: list[dict[str, Any]], finished: bool, asked: Conversation, encoder: Encoder, tokenizer: Any
) -> list[StoredTurn]:
    """As `stored_ids`, for an answer with tools."""
    turns: list[tuple[list[int], list[ToolResult]]] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            turns[-1][1].append(ToolResult(message["name"], message["content"]))
            continue
        so_far = replace(asked, prompt=[*asked.prompt, *map(_as_turn, messages[:index])])
        ids = stored_ids(message, finished or index < len(messages) - 1, so_far, encoder, tokenizer)
        turns.append((ids or [tokenizer.eos_token_id], []))
    return list(turns)


def stored_ids(
    stored: str | dict[str, Any], finished: bool, asked: Conversation, encoder: Encoder, tokenizer: Any
) -> list[int]:
    """The tokens of an answer from `stored_answers`, as training would give them."""
    turn = _as_turn({"content": stored} if isinstance(stored, str) else stored)
    text = turn.text + tokenizer.eos_token * finished
    if not asked.plain:
        with contextlib.suppress(Unusable):
            is_whole = finished and not (turn.is_blank and turn.extra)
            text = encoder.answer_text(asked, replace(turn, finished=is_whole))
    return tokenizer.encode(text, add_special_tokens=False)


def _turn(answer: Completion, asked: Conversation, encoder: Encoder, tokenizer: Any) -> Turn:
    """In parts, unless the template gives the answer back better from one text.

    That is so where it has no field for reasoning, and for a tool call that could not be parsed.
    """
    if asked.plain or not answer.written:
        return Turn("assistant", answer.whole)
    thoughts, written = encoder.template.thought_format, tokenizer.decode(answer.ids)
    extra = {"reasoning_content": answer.reasoning, "tool_calls": answer.tool_calls}
    finished = answer.stopped and bool(answer.text or answer.tool_calls)
    in_parts = Turn("assistant", answer.text, {key: value for key, value in extra.items() if value}, finished=finished)
    in_one = Turn("assistant", answer.written if thoughts.opens == THINK else written, finished=answer.stopped)

    def likeness(turn: Turn) -> tuple[bool, bool, bool]:
        try:
            text = encoder.answer_text(asked, turn)
        except Unusable:
            return False, False, False
        # A template with a field for reasoning has its own white space, as it has when the model is served.
        is_exact = text == written and not thoughts.around
        return is_exact, "".join(text.split()) == "".join(written.split()), answer.reasoning in text

    return max(in_parts, in_one, key=likeness)
