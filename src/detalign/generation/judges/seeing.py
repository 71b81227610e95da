"""How a prompt's images reach a judge function and an endpoint."""

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

from detalign.data.conversation import Conversation, Turn
from detalign.data.images.image import Image
from detalign.data.layouts.notation import structure
from detalign.data.layouts.shapes import look_up
from detalign.data.prompts import Prompt

_LONGEST_SENT, _QUALITY = 2048, 92
"""Providers scale larger images down, or refuse them."""
_IN_ORDER = "The images follow the JSON object, in the order of the conversation's parts of type `image`."


class _OnDemand(Sequence[Any]):
    """Decoded all at once, the images of a validation might not fit in memory."""

    def __init__(self, get: Callable[[Prompt], Any], prompts: Sequence[Prompt]) -> None:
        self._get, self._prompts = functools.lru_cache(maxsize=1)(get), prompts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._prompts[index]
        return list(map(self._get, chosen)) if isinstance(index, slice) else self._get(chosen)


def image_arguments(prompts: Sequence[Prompt], needs_images: bool) -> dict[str, Any]:
    """For a function: `images`, with a list of Pillow's images for each prompt, and the same in the row's own column.

    If it `needs_images`, it gets them even for prompts that have none.
    """

    def decoded(prompt: Prompt) -> list[Any]:
        return [image.decode() for image in prompt.images]

    def in_column(name: str, prompt: Prompt) -> Any:
        cell = look_up(prompt.columns, name)
        if not prompt.images or prompt.image_column != name or not cell:
            return cell
        return decoded(prompt) if isinstance(structure(cell), list) else decoded(prompt)[0]

    names = {prompt.image_column for prompt in prompts if prompt.image_column}
    arguments = {name: _OnDemand(functools.partial(in_column, name), prompts) for name in names}
    is_given = needs_images or any(prompt.images for prompt in prompts)
    return arguments | {"images": _OnDemand(decoded, prompts)} if is_given else arguments


def with_pictures(messages: list[dict[str, Any]], images: Sequence[Image]) -> list[dict[str, Any]]:
    """For an endpoint. It gets each image as the model does: upright and in RGB."""
    if not images:
        return messages
    system, user = messages
    shown = [{"type": "image_url", "image_url": {"url": one.as_jpeg(_LONGEST_SENT, _QUALITY)}} for one in images]
    return [
        system | {"content": f"{system['content']}\n{_IN_ORDER}"},
        user | {"content": [{"type": "text", "text": user["content"]}, *shown]},
    ]


def colour_question(colour: str) -> Prompt:
    """Its text is the same for every colour, so only a judge that sees can get two of them right."""
    from PIL import Image as pillow

    pillow.new("RGB", (224, 224), colour).save(file := io.BytesIO(), "PNG")
    asked = Turn("user", [Image.of_bytes(file.getvalue()), "What colour is this image?"])
    return Prompt(0, Conversation([asked], []), True, {}, "a test question")
