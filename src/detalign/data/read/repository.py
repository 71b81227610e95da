"""The files of a Hub dataset, or of a folder like one, by split. `datasets` knows how they are sorted."""

import contextlib
import glob
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from detalign.common.errors import DetalignError, InputError, UnavailableError
from detalign.common.files import hash_value, read_json, write_json
from detalign.common.terminal import warn
from detalign.config.sections import Source
from detalign.data.read.formats import format_of
from detalign.runtime.outages import input_error

Splits = dict[str, list[str]]


def is_image_file(name: str) -> bool:
    return name.lower().endswith((".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2"))


def folder_splits(source: Source, folder: Path) -> Splits:
    folder = folder.resolve()
    has_images = any(is_image_file(name) for _, _, names in os.walk(folder, followlinks=True) for name in names)
    if not (glob.has_magic(str(folder)) or has_images):
        return _splits(source, str(folder))
    # `datasets` would take the folder's name for a pattern, or the images for the rows.
    with tempfile.TemporaryDirectory() as aside:
        link = Path(aside).resolve() / "data"
        # It would resolve a link to the folder.
        shutil.copytree(
            folder, link, ignore=lambda _, names: set(filter(is_image_file, names)), copy_function=os.symlink
        )
        splits = _splits(source, str(link))
    return {name: [file.replace(str(link), str(folder), 1) for file in files] for name, files in splits.items()}


def hub_splits(source: Source, cache: Path) -> Splits:
    """The list of files is remembered, so that data which is already tokenized needs no connection."""
    commit = source.pins.version("dataset", source.path)
    remembered = cache / "hub" / f"{hash_value([source.path, source.subset])}.json"
    try:
        if not _is_at(commit, splits := _splits(source, source.path, commit)):  # `datasets` fell back on its cache
            raise UnavailableError(f"Could not get the dataset {source.path} at {commit}, where this experiment began.")
    except DetalignError as error:
        if snapshot := _snapshot(source.path, commit):
            warn(f"{error} Using the copy in {snapshot}.")
            return folder_splits(source, snapshot)
        if not remembered.exists() or (last := read_json(remembered))["format"] != 1:
            raise
        if not _is_at(commit, last["splits"]):
            raise
        warn(f"{error} Using the version that was last seen.")
        return last["splits"]
    with contextlib.suppress(OSError):  # a cache may be mounted read-only
        write_json(remembered, {"format": 1, "splits": splits})
    return splits


def _is_at(commit: str | None, splits: Splits) -> bool:
    return not commit or all(commit in file for files in splits.values() for file in files)


def _splits(source: Source, name: str, commit: str | None = None) -> Splits:
    try:
        builder = _builder(name, source.subset, commit)
    except Exception as error:  # the library has no common base for a missing, gated or unreachable dataset
        what = "folder" if Path(name).is_dir() else "Hub dataset (there is no such file or folder here either)"
        message = f"Cannot open {source.path} as a {what}: {error} Check `path` and `subset`."
        raise input_error(error, f"the dataset {source.path} from the Hub", message) from None
    if not (files := builder.config.data_files or _loaded_before(builder)):
        raise InputError(f"Cannot list the files of {source.path}. Check the connection, or download it to a folder.")
    return {
        str(split): [str(one) for one in names if not is_image_file(one)] or list(map(str, names))
        for split, names in files.items()
    }


def _builder(name: str, subset: str | None, commit: str | None) -> Any:
    """A subset is one that the dataset's card names, or else one of its folders, as in hh-rlhf."""
    import datasets

    try:
        return datasets.load_dataset_builder(name, subset, revision=commit)
    except ValueError:
        if subset:
            with contextlib.suppress(ValueError, FileNotFoundError):
                return datasets.load_dataset_builder(name, data_dir=subset, revision=commit)
        raise


def _loaded_before(builder: Any) -> Splits:
    """Offline, `datasets` offers what an earlier `load_dataset` left in HF_HOME."""
    from datasets.naming import filenames_for_dataset_split

    return {
        split.name: filenames_for_dataset_split(
            builder.cache_dir, builder.dataset_name, split.name, "arrow", split.shard_lengths
        )
        for split in (builder.info.splits or {}).values()
    }


def _snapshot(name: str, commit: str | None) -> Path | None:
    """What `hf download` left in HF_HOME, if it has data and the Hub is switched off."""
    import huggingface_hub

    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        return None
    try:
        folder = Path(
            huggingface_hub.snapshot_download(name, repo_type="dataset", revision=commit, local_files_only=True)
        )
    except (OSError, ValueError):
        return None
    return folder if any(format_of(file.name) for file in folder.rglob("*")) else None
