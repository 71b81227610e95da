"""Where a row's images go in its conversation, and the same row with its images named in another way."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from detalign.data.conversation import BLANK_PROMPT, BrokenRow, ContentPart, Conversation, ImageSlot, Turn, Unusable
from detalign.data.images.image import Image
from detalign.data.layouts.columns import prompt_layout
from detalign.data.layouts.fields import Fields
from detalign.data.layouts.messages.parts import image_key, is_parts
from detalign.data.layouts.messages.turns import is_messages, speaker
from detalign.data.layouts.notation import structure
from detalign.data.layouts.values import IMAGES, image_values, normal

PLACEHOLDER = "<image>"
STAYS_TEXT = f"its text has {PLACEHOLDER} and the row has no image, so that stays text"
NO_TEXT = "the prompt is an image with no text"


def place_images(conversation: Conversation, row: Fields) -> None:
    """Puts the images of the row's column into the conversation: the same ones, in order, for each answer."""
    images, prompt = row.images(), conversation.prompt
    if not (images or row.has_image_parts):
        if "images" in row and any(PLACEHOLDER in turn.text for turn in prompt):
            row.notes.add(STAYS_TEXT)
        return
    if conversation.plain:
        raise BrokenRow(
            "it has an image and no conversation to put it in. Give the question as `prompt` and the answer in a "
            "column of its own, or write both as `messages`."
        )
    if not prompt:
        raise Unusable(BLANK_PROMPT)
    wholes = [filled(prompt + answer, images) for answer in conversation.answers or [[]]]
    conversation.prompt = wholes[0][: len(prompt)]
    if not any(turn.text.strip() for turn in conversation.prompt):
        row.notes.add(NO_TEXT)
    conversation.answers = [whole[len(prompt) :] for whole in wholes[: len(conversation.answers)]]


def filled(turns: list[Turn], images: list[Image]) -> list[Turn]:
    """With the images at their placeholders, or else at the start of the first user's turn."""
    if any(turn.role == "assistant" and not turn.is_text for turn in turns):
        raise BrokenRow("an assistant's turn has an image, and a model cannot learn to write one. Move it to a user's.")
    what = "part(s) of type `image` with no image of their own"
    if not _slots(turns) and images:
        own = [image for turn in turns for image in turn.images]
        if own == images:  # the column repeats what the messages hold
            return turns
        turns, what = list(map(_with_slots, turns)), f"{PLACEHOLDER} in its prompt"
        if not (_slots(turns) or own):  # as in TRL
            first = next((index for index, turn in enumerate(turns) if turn.role == "user"), 0)
            turns[first] = replace(turns[first], parts=[*images, *turns[first].parts])
            return turns
    if (count := _slots(turns)) != len(images):
        raise BrokenRow(f"it has {count} {what}, and {len(images)} image(s) for them. Make the two agree.")
    waiting = iter(images)
    return [
        replace(turn, parts=[next(waiting) if isinstance(part, ImageSlot) else part for part in turn.parts])
        for turn in turns
    ]


def _slots(turns: list[Turn]) -> int:
    return sum(isinstance(part, ImageSlot) for turn in turns for part in turn.parts)


def _with_slots(turn: Turn) -> Turn:
    def divided() -> Iterator[ContentPart]:
        for part in turn.parts:
            first, *rest = part.split(PLACEHOLDER) if isinstance(part, str) else [part]
            yield first
            for text in rest:
                yield from (ImageSlot(), text)

    return turn if turn.role == "assistant" else replace(turn, parts=list(divided()))


def with_images_as(row: dict[str, Any], renamed: dict[str, str], rewrite: Callable[[Any], Any]) -> dict[str, Any]:
    """The row with `rewrite` of each image's value, in its columns and in its messages. `renamed` is `columns`.

    It looks only where a reader does: a tool's result or an answer may be JSON that has a key `image` too.
    """

    def column(value: Any) -> Any:
        if not (value and (values := list(map(rewrite, image_values(value))))):
            return value
        return values if isinstance(structure(value), list) else values[0]

    def part(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(part, value))
        if not isinstance(value, dict):
            return value
        if not (key := image_key(value)):  # Anthropic and Bedrock have parts inside a tool's result
            inner = [name for name in ("toolResult", "content") if name in value]
            return value | {name: part(value[name]) for name in inner if name != "content" or type(value[name]) is list}
        if key == "image_url" and isinstance(value[key], dict):
            return value | {key: value[key] | {"url": rewrite(value[key])}}
        others = {name: item for name, item in value.items() if name != key}
        return others | {"type": "image", "image": rewrite(value[key])}

    def in_message(role: str, key: str, value: Any) -> Any:
        if key in IMAGES:
            return column(value)
        is_list = key in ("content", "value") and isinstance(value, list)
        return part(value) if key == "parts" or (is_list and (role != "tool" or is_parts(value))) else value

    def inside(value: Any, path: str) -> Any:
        if path in named:
            return column(value)
        if isinstance(value, str):
            if "image" not in value or not is_messages(decoded := structure(value)):
                return value
            return value if (changed := inside(decoded, path)) == decoded else changed
        if isinstance(value, list):
            return [inside(item, path) for item in value]
        if not isinstance(value, dict):
            return value
        if role := speaker(value):
            return {key: in_message(role, normal(key), item) for key, item in value.items()}
        return {key: inside(item, f"{path}.{normal(key)}") for key, item in value.items()}

    names = set(map(normal, row))
    named = {normal(theirs) for ours, theirs in renamed.items() if ours in IMAGES}
    named = named or {next((name for name in IMAGES if name in names), "")}
    layout = prompt_layout(row, renamed)
    read = {normal(theirs).partition(".")[0] for theirs in layout.columns.values()} | named if layout else names
    return row | {key: inside(row[key], normal(key)) for key in row if normal(key).partition(".")[0] in read}
