"""Messages, tool calls and tool schemas in their many spellings, as turns."""

import ast
import json
import math
import re
from dataclasses import replace
from typing import Any, TypeGuard

from detalign.data import limits
from detalign.data.conversation import BrokenRow, Turn

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "bot", "model", "chatgpt", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function", "ipython", "function_response", "tool_response"], "tool"),
}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
MEDIA = ("image", "images", "image_url", "video", "videos", "audio", "audios")


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def refuse_media(what: str) -> BrokenRow:
    return BrokenRow(f"it has {what}. detalign trains on text only: remove images, video and audio from the data.")


def decoded(value: Any, what: str) -> Any:
    """Structure that was stored as a string: JSON, or the Python notation that pandas writes into a CSV."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        structure = json.loads(value)
    except RecursionError:
        raise BrokenRow(limits.TOO_DEEP) from None
    except ValueError as error:
        try:
            structure = json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BrokenRow(f"{what} is not valid JSON ({error}). Fix it, or remove the row.") from None
    limits.check_shape(structure)
    return structure


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_null(value):
        return ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return str(value)
    raise BrokenRow(f"{what} must be text, not {_kind(value)}.")


def as_number(value: Any, what: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e38:
        raise BrokenRow(f"{what} must be a number such as 1.5, not {str(value)[:40]!r}.")
    return number


def _kind(value: Any) -> str:
    return {dict: "a map", list: "a list", bool: "true or false", str: "text"}.get(type(value), type(value).__name__)


def as_turns(value: Any, role: str, what: str) -> list[Turn]:
    """Messages, one message, or a text that `role` says."""
    if isinstance(value, dict):
        value = decoded(value["messages"], what) if "messages" in value else [value]
    if not isinstance(value, list):
        text = as_text(value, what)
        return [Turn(role, text)] if text else []
    if len(value) > limits.TURNS:
        raise BrokenRow(f"{what} has {len(value):,} turns, and the limit is {limits.TURNS:,}. Split the conversation.")
    turns: list[Turn] = []
    for number, message in enumerate(value, 1):
        turn = _turn(message, role if len(value) == 1 else None, f"turn {number} of {what}")
        last = turns[-1] if turns else None
        if last and "tool_calls" in turn.extra and not turn.content and last.role == "assistant":
            # ShareGPT gives each call a turn of its own, but the model writes them all in one turn.
            calls = last.extra.get("tool_calls", []) + turn.extra["tool_calls"]
            if last.weight == turn.weight:
                turns[-1] = replace(last, extra=last.extra | {"tool_calls": calls})
                continue
        turns.append(turn)
    return turns


def _turn(message: Any, default_role: str | None, what: str) -> Turn:
    if not isinstance(message, dict):
        raise BrokenRow(f"{what} must be a map with `role` and `content`, not {_kind(message)}.")
    given = {str(key).lower(): value for key, value in message.items() if not is_null(value)}
    spelling = str(given.get("role") or given.get("from") or default_role).strip().lower()
    if spelling not in _ROLES:
        raise BrokenRow(f"{what} has the role `{spelling[:40]}`. Use system, user, assistant or tool.")
    if not any(key in given for key in ("role", "from", "content", "value", "text")):
        raise BrokenRow(f"{what} must have `role` and `content`, but has: {', '.join(given)[:200]}.")
    for key in MEDIA:
        if given.get(key):
            raise refuse_media(f"`{key}` in {what}")
    role = _ROLES[spelling]
    content = next((given[key] for key in ("content", "value", "text") if key in given), None)
    calls = _listed(decoded(given.get("tool_calls") or given.get("function_call"), f"`tool_calls` in {what}"))
    reasoning = next((given[key] for key in ("reasoning_content", "thinking", "reasoning") if given.get(key)), "")
    if spelling in ("function_call", "tool_call") and not calls:
        content, calls = "", _listed(decoded(content, what))
    elif role == "tool" and isinstance(content, dict | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, thought, inline_calls = _parts(content, what)
        reasoning, calls = reasoning or thought, calls + inline_calls

    extra: dict[str, Any] = {key: as_text(given[key], what) for key in ("name", "tool_call_id") if given.get(key)}
    if calls:
        extra["tool_calls"] = [_call(call, f"a tool call in {what}") for call in calls]
    if reasoning:
        extra["reasoning_content"] = as_text(reasoning, f"the reasoning in {what}")
    weight = given.get("loss_weight", given.get("weight"))
    if weight is not None and (weight := as_number(weight, f"`loss_weight` in {what}")) < 0:
        raise BrokenRow(f"`loss_weight` in {what} is {weight}. It must be 0 or more.")
    return Turn(role, as_text(content, f"the content of {what}"), extra, weight)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _is_parts(content: Any) -> bool:
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    return isinstance(content, list) and bool(kinds) and all(kind in ("text", *MEDIA) for kind in kinds)


def _parts(parts: list[Any], what: str) -> tuple[str, str, list[Any]]:
    text, reasoning, calls = "", "", []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type") or next((key for key in MEDIA if part.get(key)), "text"))
        value = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text"):
            text += as_text(value, f"a part of {what}")
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(value, f"a part of {what}")
        elif kind == "tool_call":
            calls += _listed(decoded(value, f"a tool call in {what}"))
        else:
            raise refuse_media(f"a part of type `{kind[:40]}` in {what}")
    return text, reasoning, calls


def _function(value: Any, what: str) -> dict[str, Any]:
    function = decoded(value.get("function") or value, what) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BrokenRow(f"{what} must be a map with a `name`.")
    return function


def _call(value: Any, what: str) -> dict[str, Any]:
    value = decoded(value, what)
    function = _function(value, what)
    arguments = decoded(function.get("arguments", function.get("parameters")), f"`arguments` of {what}") or {}
    if not isinstance(arguments, dict):
        raise BrokenRow(f"`arguments` of {what} must be a map, or a map as JSON, not {_kind(arguments)}.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": str(value["id"])} | call if value.get("id") else call


def as_tools(value: Any) -> list[dict[str, Any]] | None:
    """Schemas in the form that transformers gives a template."""
    tools = []
    for tool in _listed(decoded(value, "`tools`")):
        tool = decoded(tool, "`tools`")
        function = dict(_function(tool, "each of `tools`"))
        if isinstance(function.get("parameters"), str):
            function["parameters"] = decoded(function["parameters"], "`parameters` in `tools`") or {}
        tools.append(
            tool | {"function": function} if "function" in tool else {"type": "function", "function": function}
        )
    return tools or None


def is_transcript(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def transcript_turns(text: str) -> list[Turn]:
    """Reads `Human:` and `Assistant:` paragraphs."""
    _, *pieces = _SPEAKER.split(text)
    messages = [{"role": role, "content": said} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]
    return as_turns(messages, "user", "the transcript")
