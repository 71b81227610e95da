"""Token ids that carry their images.

To a tokenizer, all images of one size are the same run of placeholders. Here each placeholder is replaced by a negative
number, which is a piece of its image's hash. So whatever compares, sorts or hashes ids tells two images apart without
knowing of them, and a model or tokenizer that is given such ids by mistake fails.

The array also knows which image each hash stands for, and keeps that through slices, `np.concatenate` and pickling.
Ids without images are plain arrays.
"""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detalign.data.images.image import Image
from detalign.methods.records import Example, Ids

if TYPE_CHECKING:
    from detalign.data.images.processor import Processor


@dataclass(frozen=True)
class TokenizedImage:
    """An image as one model reads it."""

    image: Image
    placeholder: int
    """The id in whose place the model puts the image's features."""
    count: int
    """How many placeholders it has. Other tokens may stand between them."""
    processor: "Processor"

    @functools.cached_property
    def codes(self) -> Ids:
        """What stands for its placeholders. Other settings of the processor give other pixels, and so other codes."""
        words = np.frombuffer(hashlib.sha256((self.image.sha256 + self.processor.fingerprint).encode()).digest(), "<i4")
        return np.resize(words | np.int32(-(2**31)), self.count)

    def inputs(self) -> dict[str, Any]:
        """The processor's tensors for this image alone, such as `pixel_values`. Each call decodes it again."""
        return self.processor.inputs(self.image)


class PlacedImage(NamedTuple):
    image: TokenizedImage
    positions: NDArray[np.int64]
    """Of its placeholders."""


class _IdsWithImages(np.ndarray):
    images: tuple[TokenizedImage, ...]
    """A slice keeps them all."""

    def __array_finalize__(self, source: Any) -> None:
        self.images = getattr(source, "images", ())

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from ids is a plain array."""
        return array[()] if return_scalar else array.view(np.ndarray)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        result = super().__array_function__(func, types, args, kwargs)
        if func is np.concatenate:
            return with_images(result, (image for part in args[0] for image in getattr(part, "images", ())))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return with_images, (np.asarray(self), self.images)


def with_images(ids: Ids, images: Iterable[TokenizedImage]) -> Ids:
    """For ids in which the codes of these images already stand."""
    if not (distinct := tuple(dict.fromkeys(images)) if images else ()):
        return ids
    carrying = ids.view(_IdsWithImages)
    carrying.images = distinct
    return carrying


def has_images(ids: Ids) -> bool:
    return bool(len(ids)) and bool(np.asarray(ids).min() < 0)


def images_in(ids: Ids) -> list[PlacedImage]:
    """In order, and twice if an image is shown twice. Each must be whole."""
    plain, placed = np.asarray(ids), []
    positions = np.flatnonzero(plain < 0)
    while len(positions):
        matches = (one for one in _known(ids) if np.array_equal(plain[positions[: one.count]], one.codes))
        if not (image := next(matches, None)):
            raise ValueError("These ids hold only a part of an image.")
        placed.append(PlacedImage(image, positions[: image.count]))
        positions = positions[image.count :]
    return placed


def images_of(example: Example) -> list[TokenizedImage]:
    """Each once."""
    sequences = [np.concatenate([example.prompt, answer.ids]) for answer in example.answers] or [example.prompt]
    return list(dict.fromkeys(image for ids in sequences for image, _ in images_in(ids)))


def model_ids(ids: Ids) -> Ids:
    """The ids of the model's own processor, for its embedding or its tokenizer. They may hold a part of an image."""
    plain = np.asarray(ids)
    return np.where(plain < 0, plain.dtype.type(_known(ids)[0].placeholder), plain) if has_images(plain) else plain


def untrained_in_images(ids: Ids, weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """The weights with 0 from each image's first placeholder to its last, since a model never writes those."""
    weights = weights.copy()
    for _, positions in images_in(ids):
        weights[positions[0] : positions[-1] + 1] = 0
    return weights


def readable(ids: Ids, tokenizer: Any, **how: Any) -> str:
    """The ids as text for people, with a few words in place of each image's tokens."""
    plain, pieces, at = np.asarray(ids), [], 0
    for _, positions in images_in(ids):
        start, end = positions[0], positions[-1] + 1
        pieces += [tokenizer.decode(plain[at:start].tolist(), **how), f"[an image of {end - start:,} tokens]"]
        at = end
    return "".join(pieces) + tokenizer.decode(plain[at:].tolist(), **how)


def _known(ids: Ids) -> tuple[TokenizedImage, ...]:
    if not (images := getattr(ids, "images", ())):
        raise ValueError("These ids have lost their images, as in `tolist` or `np.asarray`. Use `np.concatenate`.")
    return images
