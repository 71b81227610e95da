"""A model's own processor, which makes an image's tokens and pixels."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detalign.common.errors import InputError
from detalign.data.images.ids import TokenizedImage, with_images
from detalign.data.images.image import BadImage, Image
from detalign.methods.records import Ids
from detalign.runtime.outages import input_error

_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets")


@dataclass(frozen=True, eq=False)
class Processor:
    """Nothing is loaded until there is an image."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> Any:
        return Processor, (self.name, self.revision, self.trust_remote_code, self.kwargs)

    @functools.cached_property
    def loaded(self) -> Any:
        """transformers' own object. It refuses a model that cannot see."""
        from transformers import AutoProcessor

        try:
            loaded = AutoProcessor.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=self.trust_remote_code, **self.kwargs
            )
        except (ImportError, OSError, ValueError) as error:
            what = f"the image processor of {self.name}"
            raise input_error(error, what, f"Cannot load {what}: {error}") from None
        if not (getattr(loaded, "image_processor", None) and getattr(loaded, "image_token", None)):
            raise InputError(f"{self.name} cannot see images: it has no image processor.")
        return loaded

    def inputs(self, image: Image) -> dict[str, Any]:
        return {name: value for name, value in self._run(image.decode()).items() if name not in _OF_TEXT}

    def ids(self, image: Image) -> Ids:
        """Of an image alone, with the tokens that the processor puts around it."""
        ids = self._run(image.decode())["input_ids"][0].numpy().astype(np.int32)
        counts = Counter(ids.tolist())
        own = getattr(self.loaded.tokenizer, "image_token_id", None) or getattr(self.loaded, "image_token_id", None)
        placeholder = max(counts, key=lambda token: (counts[token], token == own))
        tokenized = TokenizedImage(image, placeholder, counts[placeholder], self)
        ids[ids == placeholder] = tokenized.codes
        return with_images(ids, [tokenized])

    def _run(self, picture: Any) -> Any:
        loaded = self.loaded
        try:
            return loaded(images=[[picture]], text=[loaded.image_token], add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise BadImage(f"the processor refuses an image of {picture.width} by {picture.height}: {error}") from None


def set_processor(tokenizer: Any, processor: Processor) -> None:
    """It travels with the tokenizer, so whatever can tokenize a model's text can tokenize its images."""
    tokenizer.detalign_processor = processor


def processor_of(tokenizer: Any) -> Processor:
    if not hasattr(tokenizer, "detalign_processor"):
        set_processor(tokenizer, Processor(tokenizer.name_or_path))
    return tokenizer.detalign_processor
