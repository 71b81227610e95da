"""A reference to an image file, and its decoding."""

import base64
import contextlib
import hashlib
import io
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from detalign.common.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

MOST_PIXELS = 64_000_000
"""Decoded, that is a quarter of a gigabyte."""
MOST_BYTES = 400_000_000
_THUMBNAIL = 160
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
"""Pillow knows more, some of which it opens by running another program."""


class BadImage(InputError):
    """Whoever knows the image's row adds it."""


@dataclass(frozen=True)
class Image:
    """Images are equal if their files' bytes are, wherever those are kept."""

    sha256: str
    path: str = field(default="", compare=False, repr=False)
    """Absolute. Empty if the bytes are in `data`."""
    span: tuple[int, int] | None = field(default=None, compare=False, repr=False)
    """Where the bytes start and end, in a file that holds many images."""
    data: bytes = field(default=b"", compare=False, repr=False)

    @classmethod
    def of_bytes(cls, data: bytes) -> Self:
        return cls(hashlib.sha256(data).hexdigest(), data=data)

    @classmethod
    def of_file(cls, path: Path) -> Self:
        return cls(hashlib.sha256(_read(str(path), None)).hexdigest(), str(path.absolute()))

    @property
    def name(self) -> str:
        return f"the image {self.path}" if self.path and not self.span else "an image"

    def read(self) -> bytes:
        """The file as it was when its hash was taken."""
        if not self.path:
            return self.data
        data = _read(self.path, self.span)
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise BadImage(f"{self.name} has changed since it was first read. Put it back, or start a new run.")
        return data

    def decode(self, longest: int | None = None) -> "PIL.Image.Image":
        """As a viewer shows it: upright, in RGB of 8 bits, on white where it is transparent, and at most so long."""
        with self._opened() as picture:
            from PIL import ImageOps

            if longest:
                picture.draft(None, (longest, longest))  # a JPEG is then decoded at a fraction of its size
            upright = _in_rgb(ImageOps.exif_transpose(picture))
        upright.info = {}  # Pillow would copy the file's comment into each thumbnail, and to an endpoint
        if longest:
            upright.thumbnail((longest, longest))
        return upright

    def as_jpeg(self, longest: int, quality: int) -> str:
        """A data URL of what `decode` gives."""
        self.decode(longest).save(file := io.BytesIO(), "JPEG", quality=quality, subsampling=0)
        return data_url(file.getvalue(), "image/jpeg")

    def thumbnail(self) -> str:
        return self.as_jpeg(_THUMBNAIL, 70)

    def reference(self, folder: Path | None = None) -> str:
        """How a data file in that folder names it: by its path, which is relative if it can be, or by a data URL."""
        if not self.path or self.span:
            with self._opened() as picture:
                return data_url(self.read(), picture.get_format_mimetype() or "")
        path = Path(self.path)
        return str(path.relative_to(folder) if folder and path.is_relative_to(folder) else path)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        """Only its header has been decoded."""
        try:
            from PIL import Image as pillow
        except ImportError:
            raise BadImage("images need Pillow. Install `detalign[images]`.") from None

        data = self.read()
        too_large = f"{self.name} has more than {MOST_PIXELS:,} pixels. Scale it down."
        try:
            with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
                picture = pillow.open(io.BytesIO(data), formats=_FORMATS)
            if picture.width * picture.height > MOST_PIXELS:
                raise BadImage(too_large)
            yield picture
        except pillow.DecompressionBombError:
            raise BadImage(too_large) from None
        except pillow.UnidentifiedImageError:
            raise BadImage(f"{self.name} is broken, or in none of the formats {', '.join(_FORMATS)}.") from None
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise BadImage(f"{self.name} is broken ({error}).") from None


def data_url(data: bytes, kind: str = "image/*") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _read(path: str, span: tuple[int, int] | None) -> bytes:
    try:
        if not Path(path).is_file():
            raise BadImage(f"the image {path} is missing.")
        if not span and Path(path).stat().st_size > MOST_BYTES:
            raise BadImage(f"the image {path} is larger than {MOST_BYTES // 10**6} MB. Scale it down.")
        with Path(path).open("rb") as file:
            file.seek(span[0] if span else 0)
            return file.read(span[1] - span[0] if span else -1)
    except (OSError, ValueError) as error:
        raise BadImage(f"the image {path[:200]} cannot be read ({getattr(error, 'strerror', error)}).") from None


def _in_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    from PIL import Image as pillow

    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, which leaves nearly all of it white
        picture = pillow.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    elif picture.mode == "F" and (values := np.asarray(picture)).max() <= 1:
        picture = pillow.fromarray((values.clip(0) * 255).round().astype(np.uint8))
    if picture.has_transparency_data:
        picture = pillow.alpha_composite(pillow.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
