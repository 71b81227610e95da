"""The one type that every layout becomes."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from detalign.data.images.image import Image

BLANK_ANSWER = "blank answer"
BLANK_PROMPT = "blank prompt"

UnreadKeys = list[tuple[str, Any]]
"""Keys on a row's turns, parts and calls that nothing has read, with their values."""


class Unusable(Exception):
    """The row is dropped and counted. The message is the reason, in the same words for every such row."""


class BrokenRow(Exception):
    """The row stops the run. Whoever knows its file and line adds them."""


@dataclass(frozen=True)
class ImageSlot:
    """An image's place in a turn, while its row is being read."""

    value: Any = None
    """What names the image. Without it, the row's column of images does."""


ContentPart = str | Image | ImageSlot
"""One piece of a turn's content. Audio and video are refused as they are read."""


@dataclass(frozen=True)
class Turn:
    role: str
    parts: Sequence[ContentPart]
    """Its content, in order. A text alone may be given for it."""
    extra: dict[str, Any] = field(default_factory=dict)
    """What else the template may read: `tool_calls`, `tool_call_id`, `name`, `reasoning_content`."""
    weight: float | None = field(default=None, compare=False)
    """Its `loss_weight`, if it has one."""
    finished: bool = True
    """An answer that was cut off gets no end of turn."""

    is_text = True
    """Whether its content is one text. It is no field, since it follows from `parts`."""

    def __post_init__(self) -> None:
        parts = (self.parts,) if isinstance(self.parts, str) else _joined(self.parts)
        object.__setattr__(self, "parts", parts)
        if len(parts) > 1 or not isinstance(parts[0], str):
            object.__setattr__(self, "is_text", False)

    @property
    def text(self) -> str:
        """To read and to search. What compares turns or changes a prompt goes by `parts`."""
        parts: Sequence[Any] = self.parts
        return parts[0] if self.is_text else "".join(part for part in parts if isinstance(part, str))

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    @property
    def is_blank(self) -> bool:
        return not self.text.strip() and "tool_calls" not in self.extra and self.is_text

    @property
    def content(self) -> str | list[dict[str, str]]:
        """As a message has it for a processor, which is given the images apart."""
        return self.text if self.is_text else self.content_parts

    @property
    def content_parts(self) -> list[dict[str, str]]:
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in self.parts]


def paragraphs(turns: Iterable[Turn]) -> list[ContentPart]:
    """Their contents as one."""
    return [part for turn in turns for part in ("\n\n", *turn.parts)][1:]


def images_of_turns(turns: Iterable[Turn]) -> list[Image]:
    return [image for turn in turns if not turn.is_text for image in turn.images]


def _joined(parts: Sequence[ContentPart]) -> tuple[ContentPart, ...]:
    """Neighbouring texts become one part, so that turns which say the same are equal however a file divides them."""
    joined: list[ContentPart] = []
    for part in parts:
        if joined and isinstance(part, str) and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined) or ("",)


@dataclass
class Conversation:
    prompt: list[Turn]
    answers: list[list[Turn]]
    """Best first. An answer starts with an assistant turn and may go on for more turns; a null one is empty."""
    scores: list[float] | None = None
    """One for each answer, where answers can tie."""
    label: bool | None = None
    margin: float = 0.0
    tools: list[dict[str, Any]] | None = None
    template_settings: dict[str, Any] = field(default_factory=dict)
    plain: bool = False
    """Text that no chat template touches."""
    listed: int = 0
    """How many answers the row has in a list, if that is where they are."""
    finished: list[bool] | None = None
    """For sampled answers: whether each ended by itself."""
    dropped: list[str] = field(default_factory=list)
    """A reason for each answer of the row that is not here."""
    was_templated: bool = False
    """Whether the turns were recovered from a chat template's output."""

    @property
    def images(self) -> list[Image]:
        return images_of_turns(itertools.chain(self.prompt, *self.answers))


def common_length(*sequences: Any) -> int:
    """How far texts, or lists of ids, start alike."""
    return len(os.path.commonprefix(sequences))  # noqa: RUF071 (they are not paths)
