"""The images of a part's examples in the cache: each one's hash, with its path, or its bytes if the row held those."""

import os
from pathlib import Path
from typing import IO, Any

import numpy as np

from detalign.data.images.ids import TokenizedImage
from detalign.data.images.image import BadImage, Image
from detalign.data.images.processor import Processor

IMAGE = np.dtype(
    [
        ("sha256", "V32"),
        ("placeholder", "i4"),
        ("count", "i4"),  # 0 if no example has it
        ("is_path", "?"),
        ("span", "i8", 2),  # of its path or bytes in SOURCES
        ("stamp", "i8", 3),  # of its file
    ]
)
RECORDS, SOURCES = "images", "image_sources"


class ImageWriter:
    def __init__(self, records: IO[bytes], sources: IO[bytes]) -> None:
        self._records, self._sources = records, sources
        self._written: dict[str, tuple[int, int]] = {}
        """Datasets that hold their images repeat one in each row that asks about it."""

    def add(self, image: Image, placeholder: int, count: int) -> None:
        start = self._sources.tell()
        if image.path or not count:
            span = start, start + self._sources.write(os.fsencode(image.path))
        elif image.sha256 in self._written:
            span = self._written[image.sha256]
        else:
            span = self._written[image.sha256] = start, start + self._sources.write(image.data)
        record = (bytes.fromhex(image.sha256), placeholder, count, bool(image.path), span, _stamp(image.path))
        self._records.write(np.array(record, IMAGE).tobytes())


class StoredImages:
    def __init__(self, records: Any, folder: Path, processor: Processor) -> None:
        self.records, self._sources, self._processor = records, (folder / f"{SOURCES}.bin").absolute(), processor

    def get(self, start: int, count: int) -> list[TokenizedImage]:
        with self._sources.open("rb") as sources:
            return [
                TokenizedImage(self._image(one, sources), int(one["placeholder"]), int(one["count"]), self._processor)
                for one in self.records[start : start + count]
            ]

    def _image(self, record: Any, sources: IO[bytes]) -> Image:
        sha256, (start, end) = record["sha256"].tobytes().hex(), record["span"].tolist()
        if not record["is_path"]:
            return Image(sha256, str(self._sources), (start, end))
        return Image(sha256, os.fsdecode(os.pread(sources.fileno(), end - start, start)))

    def changed(self) -> dict[str, str | None]:
        """Today's hash of each file that is not what it was. Only those with another size or time are read."""
        found: dict[str, str | None] = {}
        with self._sources.open("rb") as sources:
            for record in self.records:
                image = self._image(record, sources)
                if record["is_path"] and _stamp(image.path) != record["stamp"].tolist():
                    try:
                        if (now := Image.of_file(Path(image.path))) != image:
                            found[image.path] = now.sha256
                    except BadImage:
                        found[image.path] = None
        return found


def _stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)  # noqa: PTH116 (an empty path must fail)
    except OSError:
        return [0, 0, 0]
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
