"""Messages in their many spellings, as turns. Each key is read, or is added to `unread`."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from detalign.data import limits
from detalign.data.conversation import BrokenRow, ImageSlot, Turn, UnreadKeys
from detalign.data.layouts.messages.parts import Content, is_parts, read_parts
from detalign.data.layouts.messages.tools import as_call
from detalign.data.layouts.notation import decoded, is_cut_off, structure
from detalign.data.layouts.values import (
    IMAGES,
    REFUSED_MEDIA,
    as_number,
    as_text,
    image_values,
    is_null,
    kind_of,
    listed,
    refuse_media,
    truth,
    word,
)

ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "chatgpt", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython", "function_response", "tool_response"], "tool"),
}
_SPEAKER_KEYS = ("role", "from", "author")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_WEIGHTS = ("loss_weight", "weight", "loss_scale")
# Each with the value that means "train on this turn".
_FLAGS = {**dict.fromkeys(["loss_mask", "loss", "train", "trainable", "training"], True), "masked": False}
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))

_QUOTE = r"""\\*["']"""
_MAPS = re.compile(rf"""\s*"?(array\()?(\[\s*["']?)*\{{\s*{_QUOTE}""")
_HAS_ROLE = re.compile(rf"""["']({"|".join(_SPEAKER_KEYS)}){_QUOTE}\s*:\s*{_QUOTE}({"|".join(ROLES)}){_QUOTE}""", re.I)
_OPENS_MESSAGES = re.compile(r"""\s*(array\()?(\[\s*\{\s*["'](role|content|from)|\{\s*["']messages)["']""")


def speaker(message: Any) -> str | None:
    """The role of a map that is a message."""
    if not isinstance(message, dict):
        return None
    given = (value for key, value in message.items() if str(key).lower() in _SPEAKER_KEYS and value)
    return ROLES.get(word(next(given, None)))


def is_messages(value: Any) -> bool:
    if isinstance(value, dict):
        said = {str(key).lower() for key in value} & {*_CONTENT_KEYS, "tool_calls", "function_call", "candidates"}
        return is_messages(structure(value["messages"])) if "messages" in value else bool(said and speaker(value))
    return isinstance(value, list) and any(is_messages(structure(item)) for item in value)


def holds_turns(value: dict[str, Any]) -> bool:
    """Whether a map can be read as turns, though it may name no speaker."""
    keys = {str(key).lower() for key in value}
    return bool(keys & {"messages", *_SPEAKER_KEYS[:2], *_CONTENT_KEYS}) or any(map(keys.issuperset, _EXCHANGES))


def exchange_messages(exchanges: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
    """[question, answer] pairs as messages."""
    roles = ("user", "assistant")
    return [{"role": role, "content": said} for pair in exchanges for role, said in zip(roles, pair, strict=True)]


def stored_messages(text: str, what: str) -> Any:
    """The messages that a text spells, or else the text. An answer may well be JSON of some other kind."""
    if not _MAPS.match(text):
        return text
    has_role = _HAS_ROLE.search(text)
    try:
        value = decoded(text, what)
    except BrokenRow:
        if (has_role or _OPENS_MESSAGES.match(text)) and is_cut_off(text):
            raise
        if has_role and _OPENS_MESSAGES.match(text) and text.rstrip().endswith(("]", "}")):
            raise
        return text
    if isinstance(value, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return {"content": value} if all(part.keys() == {"type", "text"} for part in value) else text
    return value if is_messages(value) else text


def as_turns(value: Any, role: str, what: str, unread: UnreadKeys) -> list[Turn]:
    """Messages, one message, or a text that `role` says."""
    if isinstance(value, dict):
        if "messages" in value:
            unread += [item for item in value.items() if item[0] not in ("messages", "tools", "parallel_tool_calls")]
        value = decoded(value["messages"], what) if "messages" in value else [value]
    if not isinstance(value, list):
        text = as_text(value, what)
        return [Turn(role, text)] if text else []
    if len(value) > limits.TURNS:
        raise BrokenRow(f"{what} has {len(value):,} turns, and the limit is {limits.TURNS:,}. Split the conversation.")
    turns: list[Turn] = []
    for number, message in enumerate(value, 1):
        if _is_plain(message):
            turns.append(Turn(message["role"], message["content"]))
            continue
        for turn in _turns(message, role if len(value) == 1 else None, f"turn {number} of {what}", unread):
            last = turns[-1] if turns else None
            if last and "tool_calls" in turn.extra and not turn.text and last.role == "assistant":
                # ShareGPT gives each call a turn of its own, but the model writes them all in one turn.
                calls = last.extra.get("tool_calls", []) + turn.extra["tool_calls"]
                if last.weight == turn.weight:
                    turns[-1] = replace(last, extra=turn.extra | last.extra | {"tool_calls": calls})
                    continue
            turns.append(turn)
    return turns


def _is_plain(message: Any) -> bool:
    """Most messages are, and then there is nothing to look for."""
    return (
        type(message) is dict
        and len(message) == 2
        and message.get("role") in ("user", "assistant", "system")
        and type(message.get("content")) is str
    )


def _turns(message: Any, default_role: str | None, what: str, unread: UnreadKeys) -> list[Turn]:
    message = stored_messages(message, what) if isinstance(message, str) else message
    if not isinstance(message, dict):
        raise BrokenRow(f"{what} must be a map with `role` and `content`, not {kind_of(message)}.")
    rest = {str(key).lower(): value for key, value in message.items() if not is_null(value)}
    if rest.keys().isdisjoint((*_SPEAKER_KEYS[:2], *_CONTENT_KEYS)):
        turns = _exchange(rest, what)
    else:
        turns = _message(rest, default_role, what, unread)
    if rest:
        unread += [(str(key), value) for key, value in message.items() if str(key).lower() in rest]
    return turns


def _take(rest: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Removes the first of these keys that holds something, and returns its value."""
    return next((rest.pop(key) for key in keys if rest.get(key)), None)


def _exchange(rest: dict[str, Any], what: str) -> list[Turn]:
    """A question and its answer in one map."""
    for asked, answered in _EXCHANGES:
        if asked in rest and answered in rest:
            question, answer = (as_text(rest.pop(key), f"`{key}` in {what}") for key in (asked, answered))
            return [Turn("user", question), Turn("assistant", answer, weight=_weight(rest, "assistant", what))]
    raise BrokenRow(f"{what} must have `role` and `content`, but has: {', '.join(rest)[:200]}.")


def _message(rest: dict[str, Any], default_role: str | None, what: str, unread: UnreadKeys) -> list[Turn]:
    """Removes from `rest` what it reads."""
    spelling = str(_take(rest, _SPEAKER_KEYS) or default_role).strip().lower()
    if spelling not in ROLES:
        raise BrokenRow(f"{what} has the role `{spelling[:40]}`. Use system, user, assistant or tool.")
    for key in REFUSED_MEDIA:
        if rest.get(key):
            raise refuse_media(f"`{key}` in {what}")
    role, key = ROLES[spelling], next((key for key in _CONTENT_KEYS if key in rest), "")
    given = rest.pop(key, None)
    calls = listed(decoded(_take(rest, ("tool_calls", "function_call")), f"`tool_calls` in {what}"))
    if spelling in ("function_call", "tool_call") and not calls:
        content = Content(calls=listed(decoded(given, what)))
    elif role == "tool" and key != "parts" and isinstance(given, dict | list) and not is_parts(given):
        content = Content([json.dumps(given, ensure_ascii=False)])
    elif isinstance(given, list) or (key == "parts" and isinstance(given, dict)):
        content = read_parts(listed(given), what, unread)
    else:
        content = Content([as_text(given, f"the content of {what}")])

    extra: dict[str, Any] = {key: as_text(rest.pop(key), what) for key in ("name", "tool_call_id") if rest.get(key)}
    if calls := calls + content.calls:
        extra["tool_calls"] = [as_call(call, f"a tool call in {what}", unread) for call in calls]
    reasoning = _take(rest, ("reasoning_content", "thinking", "reasoning"))
    if reasoning and content.reasoning:
        unread.append(("reasoning", content.reasoning))
    if reasoning := reasoning or content.reasoning:
        extra["reasoning_content"] = as_text(reasoning, f"the reasoning in {what}")
    shown = map(ImageSlot, image_values(_take(rest, IMAGES)))  # as Ollama has them
    turn = Turn(role, [*shown, *content.parts], extra, _weight(rest, role, what))
    if role == "assistant" and content.results:
        raise BrokenRow(f"{what} is the assistant's, and holds a tool's result. Give the result a turn of its own.")
    return content.results if content.results and turn.is_blank else [*content.results, turn]


def _weight(rest: dict[str, Any], role: str, what: str) -> float | None:
    weight = None
    if key := next((key for key in _WEIGHTS if key in rest), None):
        weight = as_number(rest.pop(key), f"`{key}` in {what}")
        if weight < 0:
            raise BrokenRow(f"`{key}` in {what} is {weight}. It must be 0 or more.")
    for key in [key for key in rest if key in _FLAGS]:
        flag = truth(rest[key])
        # Trainers differ on a flag that is set on a user's turn, so it stays unread, and is reported.
        if flag is not None and (role == "assistant" or flag != _FLAGS[key]):
            del rest[key]
            weight = (1.0 if weight is None else weight) * (flag == _FLAGS[key])
    return weight
