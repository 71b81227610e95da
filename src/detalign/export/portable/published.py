"""The small files of the model that training started from, and saved folders that keep them."""

import json
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detalign.common.files import read_json, write_json
from detalign.config.pins import UNPINNED, Pins
from detalign.data.images.processor import processor_of, save_processor
from detalign.export.portable import tokenizer
from detalign.export.portable.config import Config, portable_config
from detalign.export.portable.tokenizer import Files
from detalign.runtime import hub
from detalign.runtime.sources import ModelSource

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@dataclass(frozen=True)
class Published:
    config: Config | None
    tokenizer: Files
    processor: Files


def find_published(source: ModelSource, tokenizer_name: str | None = None, pins: Pins = UNPINNED) -> Published:
    weights, beside = (source.weights, source.revision), (source.tokenizer, source.tokenizer_revision)
    config = _read(*weights, ("config.json",)).get("config.json")
    processor = _read(*weights, _PROCESSOR_FILES) | _read(*beside, _PROCESSOR_FILES)
    named = (tokenizer_name, pins.version("tokenizer", tokenizer_name)) if tokenizer_name else beside
    return Published(
        json.loads(config) if config else None,
        _read(*named, tokenizer.FILES),
        {name: _without_path(content) for name, content in processor.items()},
    )


def _without_path(content: bytes) -> bytes:
    """A processor that was opened from a folder and saved again may name that folder."""
    stated = json.loads(content)
    kept = {key: value for key, value in stated.items() if key not in ("name_or_path", "_name_or_path")}
    return content if kept == stated else json.dumps(kept, indent=2).encode()


def _processor_as_trained(loaded: Any) -> Files:
    """With `processor_kwargs`, also in the file of its own in which older readers look for the image processor."""
    with tempfile.TemporaryDirectory() as folder:
        save_processor(loaded, Path(folder))
        files = {name: _without_path(content) for name, content in _read(folder, None, _PROCESSOR_FILES).items()}
    whole, of_images, _ = _PROCESSOR_FILES
    settings = json.loads(files.get(whole, "{}")).get("image_processor")
    return files | ({of_images: json.dumps(settings, indent=2).encode()} if settings else {})


def is_rewritten(folder: Path) -> bool:
    """Whether the folder has the tokenizer files that transformers 5 wrote, as the first release's checkpoints do."""
    return (folder / tokenizer.CONFIG).is_file() and "backend" in read_json(folder / tokenizer.CONFIG)


def _read(model: str, revision: str | None, names: tuple[str, ...]) -> Files:
    found = {name: hub.file_if_any(model, name, revision) for name in names}
    return {name: file.read_bytes() for name, file in found.items() if file}


@dataclass(frozen=True)
class PortableFiles:
    """What goes beside a model's weights. It is worked out once, since a large vocabulary takes seconds."""

    published_config: Config | None
    files: Files

    @classmethod
    def of_tokenizer(cls, loaded: Any, published: Published) -> "PortableFiles":
        with tempfile.TemporaryDirectory() as name:
            loaded.save_pretrained(folder := Path(name))
            saved = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}
        if processor_of(loaded).kwargs:
            published = replace(published, processor=published.processor | _processor_as_trained(loaded))
        return cls._of(saved, published)

    @classmethod
    def of_folder(cls, folder: Path, published: Published | None) -> "PortableFiles":
        saved = _read(str(folder), None, tokenizer.FILES)
        return cls._of(saved, published or Published(None, saved, {}))

    @classmethod
    def _of(cls, saved: Files, published: Published) -> "PortableFiles":
        return cls(published.config, published.processor | tokenizer.portable_tokenizer(saved, published.tokenizer))

    def write(self, folder: Path) -> None:
        """Completes a folder in which transformers or PEFT has saved the model."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if (config := folder / "config.json").is_file():
            write_json(config, portable_config(read_json(config), self.published_config))
