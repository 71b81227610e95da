"""A message's content that is a list of parts, as OpenAI, Anthropic, Bedrock and Vertex write it."""

import json
from dataclasses import dataclass, field
from typing import Any

from detalign.data.conversation import BrokenRow, ContentPart, ImageSlot, Turn, UnreadKeys
from detalign.data.layouts.notation import decoded
from detalign.data.layouts.values import IMAGES, REFUSED_MEDIA, as_text, image_values, is_null, listed, refuse_media

# By a part's `type` or, without one, by its key; in lower case and without underscores.
_KINDS = {
    **dict.fromkeys(["text", "inputtext", "outputtext", "value", "content", "refusal"], "text"),
    **dict.fromkeys(["reasoning", "thinking", "reasoningcontent"], "reasoning"),
    **dict.fromkeys(["toolcall", "tooluse", "functioncall"], "call"),
    **dict.fromkeys(["toolresult", "functionresponse"], "result"),
    **dict.fromkeys(["image", "imageurl", "inputimage"], "image"),
    **dict.fromkeys([*REFUSED_MEDIA, "videourl", "audiourl", "inputaudio"], "media"),
    **dict.fromkeys(["inlinedata", "filedata", "document", "file"], "media"),
    "cachepoint": "nothing",
}
_HARMLESS = {"type", "cache_control", "signature", "thoughtSignature", "thought"}
_IMAGE_KEYS = ("image", "image_url", "source", "url", "path", "base64", "file_id")
_ABOUT_IMAGE = {"detail", "index"}
_RESULT_IDS = ("toolUseId", "tool_use_id", "id")


@dataclass
class Content:
    parts: list[ContentPart] = field(default_factory=list)
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[Turn] = field(default_factory=list)
    """Some vendors put tools' results into the user's message. Templates want a turn for each."""


def _kind(name: Any) -> str | None:
    return _KINDS.get(str(name).lower().replace("_", ""))


def image_key(part: dict[str, Any]) -> str | None:
    """The key under which a part holds or names an image of its own."""
    if "type" in part:
        is_image = _kind(part["type"]) == "image"
        return next((key for key in _IMAGE_KEYS if is_image and image_values(part.get(key))), None)
    for key, value in part.items() if len(part) == 1 else ():
        about = value.get("mimeType", value.get("mime_type")) if isinstance(value, dict) else None
        if _kind(key) == "image" or (_kind(key) == "media" and str(about).startswith("image/")):
            return key
    return None


def is_parts(content: Any) -> bool:
    """Tells parts from a tool's result that is itself a list."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") in ("text", "input_image", *IMAGES, *REFUSED_MEDIA) or "result" in map(
        _kind, (part.get("type"), *part)
    )


def read_parts(parts: list[Any], what: str, unread: UnreadKeys) -> Content:
    content = Content()
    for part in parts:
        part = {k: v for k, v in part.items() if not is_null(v)} if isinstance(part, dict) else {"text": part}
        if not part:
            continue
        named = [key for key in part if _kind(key)]
        name = part.get("type") or max(named, key=lambda key: _kind(key) != "text" and bool(part[key]), default="")
        kind, where = _kind(name), f"a part of {what}"
        if (holder := image_key(part)) or kind == "image":
            holder = holder or (None if "type" in part else name)
            content.parts.append(ImageSlot(part[holder]) if holder else ImageSlot())
            unread += [item for item in part.items() if item[0] not in (holder, *_HARMLESS, *_ABOUT_IMAGE)]
            continue
        if kind == "media":
            raise refuse_media(f"a part of type `{name}` in {what}")
        if kind is None:
            found = f"of type `{str(name)[:40]}`" if name else "with " + ", ".join(f"`{k}`" for k in part)[:200]
            raise BrokenRow(
                f"{what} has a part {found}, which is not text, an image, reasoning, a tool call or a tool's result. "
                "Make it one of those, or remove it."
            )
        keys = ("text", "value", "content", name) if "type" in part and kind != "result" else (name,)
        key = next((key for key in keys if key in part), None)
        value = part.get(key)
        if kind == "call":
            content.calls += listed(decoded(value, f"a tool call in {what}")) if key else [part]
        elif kind == "result":
            content.results.append(_result(value if key else part, where, unread))
        elif kind == "reasoning" or (kind == "text" and part.get("thought") is True):
            content.reasoning += as_text(_reasoning(value), where)
        elif kind == "text":
            content.parts.append(as_text(value, where))
        if key or kind in ("text", "reasoning"):
            unread += [(other, item) for other, item in part.items() if other != key and other not in _HARMLESS]
    return content


def _reasoning(value: Any) -> Any:
    inner = value.get("reasoningText") if isinstance(value, dict) else None  # Bedrock
    return inner.get("text") if isinstance(inner, dict) else value


def _result(result: Any, what: str, unread: UnreadKeys) -> Turn:
    key = next((key for key in ("content", "response") if key in result), None) if isinstance(result, dict) else None
    if key is None:
        raise BrokenRow(f"{what} is a tool's result, and must be a map with `content` or `response`.")
    given_id = next((result[name] for name in _RESULT_IDS if result.get(name)), None)
    extra = {"tool_call_id": str(given_id)} if given_id else {}
    if result.get("name"):
        extra["name"] = as_text(result["name"], what)
    usual = (("status", "success"), ("is_error", False))
    unread += [
        item for item in result.items() if item[0] not in (key, "name", *_RESULT_IDS, *_HARMLESS) and item not in usual
    ]
    pieces = result[key] if key == "content" and isinstance(result[key], list) else [{"json": result[key]}]
    parts: list[ContentPart] = []
    for piece in pieces:
        if isinstance(piece, dict) and "json" in piece:
            value = piece["json"]
            parts.append(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        else:
            parts += read_parts([piece], what, unread).parts
    return Turn("tool", parts, extra)
