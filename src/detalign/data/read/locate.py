"""From a source as the user wrote it to its files: those to read, and those of its own held-out split."""

import contextlib
import glob
import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from detalign.config.hyperparameters import RowKind
from detalign.config.sections import Source
from detalign.data.read.formats import Row, count_rows, format_of, read_rows
from detalign.errors import InputError, suggest
from detalign.files import hash_file, hash_value, read_json, write_json
from detalign.terminal import warn

Splits = dict[str, list[str]]

_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
_HELD_OUT_NAME = re.compile(rf"(^|[-_. ])({'|'.join(_HELD_OUT)})[-_. \d]", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Part:
    """One split of one source."""

    name: str
    files: tuple[str, ...]
    source: Source
    limit: int | None = None
    """How many of its first rows are taken."""

    def file_rows(self, index: int) -> Iterator[Row]:
        for row in read_rows(self.files[index], list(self.source.columns.values())):
            yield row._replace(file=index) if index else row

    def rows(self) -> Iterator[Row]:
        return itertools.islice(itertools.chain.from_iterable(map(self.file_rows, range(len(self.files)))), self.limit)

    def first(self, rows: int) -> "Part":
        return replace(self, limit=min(rows, self.limit or rows))

    def content_key(self) -> str:
        """Changes with the rows, and not with their path."""
        if "://" in self.files[0]:
            return hash_value([self.files, self.limit])  # the address of a Hub file holds its commit
        if self.limit is None:
            return hash_value([(format_of(file), hash_file(Path(file))) for file in self.files])
        digest = hashlib.sha256()
        for row in self.rows():  # the files may be far larger than the sample
            digest.update(ascii(row).encode())
        return digest.hexdigest()


def locate(source: Source, kind: RowKind, cache: Path, held_out: bool = False) -> tuple[Part, Part | None]:
    """The rows that the source names, and its own held-out split if it has one beside them."""
    splits = _splits(source, cache)
    name = source.split or _default_split(source, splits, kind, held_out)
    if name not in splits:
        fix = "To take the first rows, set `number_of_samples`." if "[" in name else suggest(name, splits)
        raise InputError(f"{source.path} has no split `{name}`. {fix}")

    def part(split: str) -> Part:
        details = [detail for detail in (source.subset, split if len(splits) > 1 else None) if detail]
        for file in splits[split]:
            if "://" not in file and not os.access(file, os.R_OK):
                raise InputError(f"Cannot read {file}. Check that it exists, and its permissions.")
        return Part(source.path + (f" ({', '.join(details)})" if details else ""), tuple(splits[split]), source)

    named, limit = part(name), source.number_of_samples
    if source.ratio:
        total = sum(count_rows(file, list(source.columns.values())) for file in named.files)
        limit = max(1, int(total * source.ratio + 1e-9))
    candidates = [name.replace("train", word) for word in _HELD_OUT] + list(_HELD_OUT) if "train" in name else []
    own = next((own for own in candidates if own in splits), None)
    return replace(named, limit=limit), part(own) if own and not held_out else None


def _default_split(source: Source, splits: Splits, kind: RowKind, held_out: bool) -> str:
    suffix = "_sft" if kind == "supervised" else "_prefs"
    for word in (*_HELD_OUT, "train") if held_out else ("train",):
        for name in (word, word + suffix):
            if name in splits:
                return name
    if len(splits) == 1 and (held_out or not _HELD_OUT_NAME.search(f"{next(iter(splits))} ")):
        return next(iter(splits))
    raise InputError(f"{source.path} has no `train` split. Set `split` to one of: {', '.join(splits)}.")


def _splits(source: Source, cache: Path) -> Splits:
    path = Path(source.path).expanduser()
    if path.is_dir():
        saved = path / (source.subset or "")
        if (saved / "dataset_dict.json").exists():
            return {name: _saved_files(saved / name) for name in _saved_list(saved / "dataset_dict.json", "splits")}
        return {"train": _saved_files(saved)} if (saved / "state.json").exists() else _repository(source, str(path))
    if not path.exists() and not glob.has_magic(source.path):
        if format_of(source.path) or not _HUB_ID.fullmatch(source.path):
            raise InputError(
                f"The data file {source.path} does not exist. A relative path starts at {Path.cwd()}; check the path."
            )
        return _hub(source, cache)
    if source.subset:
        raise InputError(f"{source.path} is a file, so it has no subset `{source.subset}`. Remove `subset`.")
    if path.exists():
        return {"train": [str(path)]}
    files = [file for file in sorted(glob.glob(str(path), recursive=True)) if format_of(file)]  # noqa: PTH207
    if not files:
        raise InputError(f"No data file matches {source.path}. A relative path starts at {Path.cwd()}.")
    start = len(os.path.commonpath(files)) + 1
    tests = [file for file in files if _HELD_OUT_NAME.search(file[start:].replace("/", "_"))]
    rest = [file for file in files if file not in tests]
    return {"train": rest, "test": tests} if tests and rest else {"train": files}


def _saved_list(index: Path, key: str) -> list:
    try:
        return list(read_json(index)[key])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{index} is missing or damaged. Write the folder again with `save_to_disk`.") from None


def _saved_files(folder: Path) -> list[str]:
    return [str(folder / file["filename"]) for file in _saved_list(folder / "state.json", "_data_files")]


def _repository(source: Source, name: str) -> Splits:
    """`datasets` knows how a Hub repository, or a folder like one, sorts its files into subsets and splits."""
    import datasets

    try:
        files = datasets.load_dataset_builder(name, source.subset).config.data_files
    except Exception as error:  # the library has no common base for a missing, gated or unreachable dataset
        what = "folder" if Path(name).is_dir() else "Hub dataset (there is no such file or folder here either)"
        raise InputError(f"Cannot open {source.path} as a {what}: {error} Check `path` and `subset`.") from None
    if not files:
        raise InputError(f"Cannot list the files of {source.path}. Check the connection, or download it to a folder.")
    return {str(split): list(map(str, names)) for split, names in files.items()}


def _hub(source: Source, cache: Path) -> Splits:
    """The list of files is remembered, so that data which is already tokenized needs no connection."""
    remembered = cache / "hub" / f"{hash_value([source.path, source.subset])}.json"
    try:
        splits = _repository(source, source.path)
    except InputError as error:
        if not remembered.exists() or (last := read_json(remembered))["format"] != 1:
            raise
        warn(f"{error} Using the version that was last seen.")
        return last["splits"]
    with contextlib.suppress(OSError):  # a cache may be mounted read-only
        write_json(remembered, {"format": 1, "splits": splits})
    return splits
