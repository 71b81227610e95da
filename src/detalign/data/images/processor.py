"""A model's own processor, which makes an image's tokens and pixels."""

import functools
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detalign.common.errors import InputError, suggest
from detalign.common.files import hash_value
from detalign.data.images.ids import TokenizedImage, with_images
from detalign.data.images.image import BadImage, Image
from detalign.methods.records import Ids
from detalign.runtime import hub
from detalign.runtime.outages import input_error

_SETTINGS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_CALL_KWARGS = "detalign_call_kwargs"
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


class Expansion(NamedTuple):
    """What the processor puts in place of the chat template's marker for an image."""

    text: str
    placeholder: int
    placeholders: int


@dataclass(frozen=True, eq=False)
class Processor:
    """Nothing is read until there is an image."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)
    offers_template: bool = True
    """False if the user has chosen a chat template, for which the processor's must not stand in."""

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """Its settings as they were published. A model of text has none."""
        found = {name: hub.file_if_any(self.name, name, self.revision) for name in _SETTINGS}
        return {name: path.read_bytes() for name, path in found.items() if path}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with all that decides an image's pixels, and not with where the processor came from."""
        return hash_value([[hashlib.sha256(data).hexdigest() for data in self.files.values()], self.kwargs])

    def __hash__(self) -> int:
        return hash((self.name, self.revision, self.fingerprint))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Processor) and hash(self) == hash(other)

    @property
    def loaded(self) -> Any:
        """transformers' own object. It refuses a model that cannot see."""
        return _load(self)

    @functools.cached_property
    def call_kwargs(self) -> dict[str, Any]:
        """The user's settings that each call must repeat, since its defaults win over what was loaded."""
        saved = json.loads(self.files.get(_SETTINGS[0], b"{}")).get(_CALL_KWARGS, {})
        return saved | {
            key: value for key, value in self.kwargs.items() if key in getattr(self.loaded, "images_kwargs", ())
        }

    def inputs(self, image: Image) -> dict[str, Any]:
        return {name: value for name, value in _run(self, image.decode()).items() if name not in _OF_TEXT}

    def expansion(self, image: Image) -> Expansion:
        """It decodes the whole image, so that a broken one shows now."""
        return _expansion(self, image)

    def ids(self, image: Image) -> Ids:
        """Of an image alone, with the tokens that the processor puts around it."""
        ids = self.loaded.tokenizer.encode(self.expansion(image).text, add_special_tokens=False)
        return self.marked(np.array(ids, np.int32), [image])

    def marked(self, ids: Ids, images: Sequence[Image]) -> Ids:
        """The ids with these images in their first placeholders. Any after those are an answer's own tokens."""
        tokenized = [TokenizedImage(image, *self.expansion(image)[1:], self) for image in images]
        codes = np.concatenate([image.codes for image in tokenized])
        positions = np.flatnonzero(ids == tokenized[0].placeholder)[: len(codes)]
        if len(positions) < len(codes):
            raise BadImage(f"the tokenizer has other tokens for images than the processor of {self.name}.")
        ids = ids.copy()
        ids[positions] = codes
        return with_images(ids, tokenized)


@functools.lru_cache(maxsize=8)
def _load(processor: Processor) -> Any:
    from transformers import AutoProcessor

    name, loaded = processor.name, None
    try:
        if processor.files:
            loaded = AutoProcessor.from_pretrained(
                name, revision=processor.revision, trust_remote_code=processor.trust_remote_code, **processor.kwargs
            )
    except ImportError as error:
        raise InputError(f"Images need more packages. Install `detalign[images]`. {error}") from None
    except (OSError, ValueError, TypeError) as error:
        what = f"the image processor of {name}"
        raise input_error(error, what, f"Cannot load {what}: {error}") from None
    if not (loaded and getattr(loaded, "image_processor", None)):
        raise BadImage(f"there is an image, and {name} cannot see: it has no image processor. Take a model that can.")
    if not isinstance(getattr(loaded, "image_token", None), str):
        raise InputError(f"The processor of {name} has no token that stands for an image, and detalign needs one.")
    # transformers passes over a misspelt key.
    known = {*loaded.image_processor.valid_kwargs.__annotations__, *loaded.to_dict()} - {"image_processor"}
    if unknown := [key for key in processor.kwargs if key not in known]:
        raise InputError(
            f"`processor_kwargs`: the processor of {name} has no `{unknown[0]}`. {suggest(unknown[0], known)}"
        )
    return loaded


def _run(processor: Processor, picture: Any) -> Any:
    loaded = processor.loaded
    fixed = {"add_special_tokens": False, "return_tensors": "pt", "return_text_replacement_offsets": True}
    try:
        return loaded(images=[[picture]], text=[loaded.image_token], **fixed, **processor.call_kwargs)
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        size = f"{picture.width:,} by {picture.height:,} pixels"
        raise BadImage(f"the processor of {processor.name} refuses an image of {size}: {error}") from None


@functools.lru_cache(maxsize=64)
def _expansion(processor: Processor, image: Image) -> Expansion:
    return _expansion_of_size(processor, image.decode().size)


@functools.lru_cache(maxsize=4096)
def _expansion_of_size(processor: Processor, size: tuple[int, int]) -> Expansion:
    from PIL import Image as pillow

    outputs, loaded = _run(processor, pillow.new("RGB", size)), processor.loaded
    if not (replacements := outputs.get("text_replacement_offsets", [[]])[0]):
        raise InputError(f"The processor of {processor.name} does not say which tokens it gives an image.")
    # Gemma 3 and Llama 4 mark an image with one token, and fill it with another.
    counts = Counter(outputs["input_ids"][0].tolist())
    named = getattr(loaded.tokenizer, "image_token_id", None) or getattr(loaded, "image_token_id", None)
    placeholder = max(counts, key=lambda token: (counts[token], token == named))
    return Expansion(replacements[0]["replacement"], placeholder, counts[placeholder])


def set_processor(tokenizer: Any, processor: Processor) -> None:
    """It travels with the tokenizer, so whatever can tokenize a model's text can tokenize its images."""
    tokenizer.detalign_processor = processor


def processor_of(tokenizer: Any) -> Processor:
    if not hasattr(tokenizer, "detalign_processor"):
        set_processor(tokenizer, Processor(tokenizer.name_or_path))
    return tokenizer.detalign_processor


def save_processor(tokenizer: Any, folder: Path) -> None:
    """Writes its settings beside a saved tokenizer, with `processor_kwargs` in them. A model of text has none."""
    processor = processor_of(tokenizer)
    files = dict(processor.files)
    if files and processor.kwargs:
        settings = processor.loaded.to_dict() | ({_CALL_KWARGS: processor.call_kwargs} if processor.call_kwargs else {})
        files = {_SETTINGS[0]: json.dumps(settings, indent=2).encode()}
    for name, data in files.items():
        (folder / name).write_bytes(data)
