"""From a source as the user wrote it to its files: those to read, those of its own held-out split, and the rest."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from detalign.common.errors import InputError, suggest
from detalign.common.files import read_json
from detalign.config.hyperparameters import RowKind
from detalign.config.sections import Source
from detalign.data.layouts.columns import listing
from detalign.data.layouts.names import HELD_OUT_NAMES
from detalign.data.read.formats import format_of, sheets_of
from detalign.data.read.part import Part
from detalign.data.read.repository import Splits, folder_splits, hub_splits, is_image_file

_IS_HELD_OUT = re.compile(rf"(^|[-_. ])({'|'.join(HELD_OUT_NAMES)})[-_. \d]", re.IGNORECASE)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice|citation).*|(dataset_infos?|dataset_dict|state|config)\.json"
    r"|.*\.(md|py|sh|ipynb|ya?ml|svg|pdf|lock|metadata)",
    re.IGNORECASE,
)


@dataclass
class _Found:
    splits: Splits
    left_out: list[str] = field(default_factory=list)
    """Files that the path covers, and that are in no split."""
    is_glob: bool = False


def locate(
    source: Source, kind: RowKind, cache: Path, held_out: bool = False, eval_is_named: bool = False
) -> tuple[Part, Part | None]:
    """The rows that the source names, and its own held-out split if it has one beside them."""
    found = _find(source, cache)
    splits = found.splits
    name = source.split or _default_split(source, splits, kind, held_out)
    if name not in splits:
        fix = "To take the first rows, set `number_of_samples`." if "[" in name else suggest(name, splits)
        raise InputError(f"{source.path} has no split `{name}`. {fix}")

    def part(split: str) -> Part:
        details = [detail for detail in (source.subset, split if len(splits) > 1 else None) if detail]
        for file in splits[split]:
            if "://" not in file and not os.access(file, os.R_OK):
                raise InputError(f"Cannot read {file}. Check that it exists, and its permissions.")
        remarks = [f"held out for their names: {_names(splits[split], source)}"] * (found.is_glob and split == "test")
        title = source.path + (f" ({', '.join(details)})" if details else "")
        return _with_sheet(Part(title, tuple(splits[split]), source, remarks=tuple(remarks), cache=cache))

    named, limit = part(name), source.number_of_samples
    if source.ratio:
        limit = max(1, int(named.count() * source.ratio + 1e-9))
    candidates = [*(name.replace("train", word) for word in HELD_OUT_NAMES), *HELD_OUT_NAMES]
    own = None if held_out or "train" not in name else next((own for own in candidates if own in splits), None)
    others = [split for split in splits if split != name and (split != own or eval_is_named)]
    remarks, left_out = named.remarks, found.left_out
    if found.is_glob and not source.split:  # the user asked for these files, and only their names keep them out
        left_out = left_out + [file for split in others for file in splits[split]]
    elif others:
        remarks += (f"splits that are not read: {listing(others)}",)
    warning = f"{source.path}: these files are not read: {_names(left_out, source)}. To read one, name it as a source."
    warnings = named.warnings + (warning,) * bool(left_out)
    return replace(named, limit=limit, remarks=remarks, warnings=warnings), part(own) if own else None


def _names(files: Iterable[str], source: Source) -> str:
    folder = Path(source.path).expanduser()
    while not folder.is_dir():
        folder = folder.parent
    return listing(os.path.relpath(file, folder) for file in files)


def _with_sheet(part: Part) -> Part:
    """`subset` names a workbook's sheet."""
    books = [file for file in part.files if format_of(file) == "xlsx"]
    if not books or Path(part.source.path).expanduser().is_dir():
        return part
    if part.source.subset:
        return replace(part, sheet=part.source.subset)
    warnings = [
        f"{file}: only the sheet `{sheets[0]}` is read, and not {listing(sheets[1:])}. Name a sheet with `subset`."
        for file in books
        if len(sheets := sheets_of(file)) > 1
    ]
    sheet = sheets[0] if len(books) == 1 and sheets else None
    return replace(part, sheet=sheet, warnings=tuple(warnings))


def _default_split(source: Source, splits: Splits, kind: RowKind, held_out: bool) -> str:
    suffix = "_sft" if kind == "supervised" else "_prefs"
    for word in (*HELD_OUT_NAMES, "train") if held_out else ("train",):
        for name in (word, word + suffix):
            if name in splits:
                return name
    if len(splits) == 1 and (held_out or not _IS_HELD_OUT.search(f"{next(iter(splits))} ")):
        return next(iter(splits))
    raise InputError(f"{source.path} has no `train` split. Set `split` to one of: {', '.join(splits)}.")


def is_on_hub(source: Source) -> bool:
    return bool(_HUB_ID.fullmatch(source.path)) and not format_of(source.path) and not Path(source.path).exists()


def _find(source: Source, cache: Path) -> _Found:
    path = Path(source.path).expanduser()
    if path.is_dir():
        return _in_folder(source, path)
    if is_on_hub(source):
        return _Found(hub_splits(source, cache))
    if not path.exists() and not glob.has_magic(source.path):
        raise InputError(
            f"The data file {source.path} does not exist. A relative path starts at {Path.cwd()}; check the path."
        )
    if source.subset and format_of(source.path) != "xlsx":
        raise InputError(f"{source.path} is a file, so it has no subset `{source.subset}`. Remove `subset`.")
    if path.exists():
        return _Found({"train": [str(path)]})
    matched = [file for file in sorted(glob.glob(str(path), recursive=True)) if _is_a_file(Path(file))]  # noqa: PTH207
    if not (files := [file for file in matched if format_of(file)]):
        raise InputError(f"No data file matches {source.path}. A relative path starts at {Path.cwd()}.")
    start = len(os.path.commonpath(files)) + 1
    tests = [file for file in files if _IS_HELD_OUT.search(file[start:].replace("/", "_"))]
    rest = [file for file in files if file not in tests]
    left_out = [file for file in matched if not format_of(file) and _may_be_data(Path(file))]
    return _Found({"train": rest, "test": tests} if tests and rest else {"train": files}, left_out, is_glob=True)


def _is_a_file(path: Path) -> bool:
    return not path.is_dir() and not path.name.startswith("~$")  # Excel's mark of an open workbook


def _may_be_data(path: Path) -> bool:
    return _is_a_file(path) and not _NOT_DATA.fullmatch(path.name) and not is_image_file(path.name)


def _in_folder(source: Source, folder: Path) -> _Found:
    saved = folder / (source.subset or "")
    if (saved / "dataset_dict.json").exists():
        names = _saved_list(saved / "dataset_dict.json", "splits")
        found = _Found({name: _saved_files(saved / name) for name in names})
    elif (saved / "state.json").exists():
        found = _Found({"train": _saved_files(saved)})
    else:
        found = _Found(folder_splits(source, folder))
    read = [Path(file) for files in found.splits.values() for file in files]
    # Other subsets have their own folders.
    tops = sorted({file.parent for file in read}) if source.subset else [folder]
    known = {file.resolve() for file in read}
    for top in tops:
        for file in sorted(top.iterdir() if source.subset else top.rglob("*")):
            is_hidden = any(name.startswith((".", "__", "cache-")) for name in file.relative_to(top).parts)
            if _may_be_data(file) and not is_hidden and file.resolve() not in known:
                found.left_out.append(str(file))
    return found


def _saved_list(index: Path, key: str) -> list:
    try:
        return list(read_json(index)[key])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{index} is missing or damaged. Write the folder again with `save_to_disk`.") from None


def _saved_files(folder: Path) -> list[str]:
    return [str(folder / file["filename"]) for file in _saved_list(folder / "state.json", "_data_files")]
