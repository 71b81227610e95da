"""From a value in a row to its image: a path, the file's bytes, a data URL, or an address that may be fetched."""

import base64
import binascii
import os
import re
import unicodedata
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any, Literal

from detalign.common.errors import DetalignError
from detalign.common.files import hash_value, write_atomically
from detalign.common.secrets import redact_text
from detalign.data.images.image import MOST_BYTES, BadImage, Image
from detalign.runtime.storage.cache import Entry

# Where `datasets`, OpenAI, Anthropic, Bedrock and Vertex keep the image inside a map. The first that is there counts.
_ENCODED = ("bytes", "data", "base64")
_KEYS = (*_ENCODED, "image", "image_url", "source", "url", "path", "src")
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGgo)[A-Za-z0-9+/\r\n]{60,}={0,2}\s*")
_TIMEOUT_SECONDS = 60
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")


def unwrapped(value: Any) -> str | bytes:
    """The file's bytes, or its path or address."""
    is_base64 = False
    while isinstance(value, dict) and (key := next((key for key in _KEYS if value.get(key)), None)):
        value, is_base64 = value[key], key in _ENCODED
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip():
        raise BadImage(f"an image must be a path, a data URL or the file's bytes, and not {str(value)[:60]!r}.")
    if value.startswith("data:"):
        value, is_base64 = value.partition(",")[2], True
    if not (is_base64 or _BARE_BASE64.fullmatch(value)):
        return value.strip()
    try:
        return base64.b64decode("".join(value.split()), validate=True)
    except (binascii.Error, ValueError):
        raise BadImage("an image is not valid base64. It may have been cut off.") from None


def is_url(given: str | bytes) -> bool:
    return isinstance(given, str) and given.lower().startswith(("http://", "https://"))


def downloads_of(source: str, cache: Path) -> Entry:
    return Entry(cache, "images", hash_value(source)[:32])


@dataclass(frozen=True)
class ImageFinder:
    """Finds the images of one data file."""

    start: str = "."
    """Where relative paths start: a folder, or its address in a Hub dataset."""
    top: str = "."
    """The folder that they may not leave."""
    may_fetch: bool = False
    downloads: Entry | None = None
    """It grows by a file for each address, so that none is fetched twice. Without it, none is kept."""

    def __call__(self, value: Any) -> Image:
        if isinstance(given := unwrapped(value), bytes):
            return Image.of_bytes(given)
        if is_url(given):
            if not self.may_fetch:
                raise BadImage(
                    f"the image {_shown(given)} is on the web, and is fetched only if you ask. Set `fetch_images: "
                    "true` beside the data's `path`, or pass `--fetch-images` to a command."
                )
            return self._downloaded(given)
        path = given.removeprefix("file://")
        if "://" in path:
            raise BadImage(f"the image {_shown(path)} cannot be fetched. Give a path, or an address with http(s).")
        scheme, is_remote, start = self.start.rpartition("://")
        if not is_remote and os.path.isabs(path):  # noqa: PTH117
            return Image.of_file(Path(path))
        # Links are not resolved: people link a folder of images into their data, and so does the Hub's cache.
        whole = Path(os.path.normpath(Path(start, path.replace("\\", "/"))))
        if not whole.is_relative_to(self.top.rpartition("://")[2]):
            raise BadImage(
                f"the image {_shown(path)} is outside {self.top}. Set `image_root` (`--image-root` in a command) to a "
                "folder that holds all images, and start the paths there."
            )
        if is_remote:
            return self._downloaded(f"{scheme}://{whole}")
        # macOS writes an accent apart from its letter, in names and in listings of them.
        spellings = (whole, *(Path(unicodedata.normalize(form, str(whole))) for form in _FORMS))
        if not (found := next(filter(os.path.lexists, spellings), None)):
            raise BadImage(
                f"the image {_shown(path)} is missing. Relative paths start in {start}; to start them elsewhere, set "
                "`image_root` (`--image-root` in a command)."
            )
        return Image.of_file(found)

    def named_in(self, folder: Path | None, value: Any) -> str:
        """What a data file in that folder must hold for the same image."""
        return str(given) if is_url(given := unwrapped(value)) else self(value).reference(folder)

    def _downloaded(self, address: str) -> Image:
        if not self.downloads:
            return Image.of_bytes(_fetch(address))
        if not (path := self.downloads.path / hash_value(address)).exists():
            data = _fetch(address)
            Image.of_bytes(data).decode()  # a server's error page must not be kept
            with self.downloads.writing():
                _create(self.downloads)
                write_atomically(path, data)
        # The bytes, since a file that names this image must outlive the cache.
        return Image.of_bytes(path.read_bytes())


def _create(downloads: Entry) -> None:
    """`get_or_build` would take what another worker has added meanwhile for damage, and delete it."""
    if not downloads.path.is_dir() and downloads.claim():
        try:
            if not downloads.path.is_dir():
                downloads.commit({"source": "images from the web"})
        finally:
            downloads.unlock()


def _fetch(address: str) -> bytes:
    import fsspec

    try:
        if is_url(address):
            request = urllib.request.Request(address, headers={"User-Agent": "detalign"})
            opened = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        else:
            opened = fsspec.open(address, expand=False)
        with opened as stream:
            data = stream.read(MOST_BYTES + 1)
    except (OSError, ValueError, HTTPException) as error:
        message = f"the image {_shown(address)} cannot be fetched ({_shown(str(error))})."
        if getattr(error, "code", 0) in (429, 500, 502, 503, 504):  # a restart may well fix it
            raise DetalignError(message[0].upper() + message[1:]) from None
        raise BadImage(message) from None
    if len(data) > MOST_BYTES:
        raise BadImage(f"the image {_shown(address)} is larger than {MOST_BYTES // 10**6} MB. Scale it down.")
    return data


def _shown(text: str) -> str:
    """A signed address has its secret in the query."""
    return redact_text(text.partition("?")[0] if is_url(text) else text)[:200]
