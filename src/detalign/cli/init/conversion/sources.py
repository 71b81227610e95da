"""Entries of `datasets`, from the way that the `datasets` library names data."""

import re
from pathlib import Path
from typing import Any

from detalign.cli.init.conversion.draft import Draft
from detalign.common.errors import InputError
from detalign.config.cache_folder import cache_folder
from detalign.config.sections import Source

_BUILDERS = ("json", "csv", "parquet", "arrow")


def source(draft: Draft, path: str, subset: str | None = None, split: str | None = None) -> dict[str, Any]:
    entry: dict[str, Any] = {"path": draft.path(path), "subset": subset}
    if re.search(r"^[^*?]*\.(jsonl?|csv|tsv|parquet|arrow|txt)$", path) and "://" not in path and not draft.find(path):
        draft.to_do.append(f"{path} cannot be found from here. Correct it in `datasets`.")
    if first := re.fullmatch(r"(\w+)\[0?:(\d+)(%?)\]", split or ""):
        split = first[1]
        entry |= {"ratio": int(first[2]) / 100} if first[3] else {"number_of_samples": int(first[2])}
    elif re.search(r"[\[+]", split or ""):
        draft.to_do.append(f"The split `{split}` of {path}: name one split an entry, and take its first rows only.")
    entry["split"] = None if split == "train" else split
    return {key: value for key, value in entry.items() if value is not None}


def sources_in_files(draft: Draft, path: str, inside: str, files: Any, split: str) -> list[dict[str, Any]]:
    """For `load_dataset(path, data_dir=inside, data_files=files, split=split)`."""
    name, bracket, rows = split.partition("[")
    files = files.get(name, []) if isinstance(files, dict) else files
    if path not in _BUILDERS and not draft.find(path):
        draft.to_do.append(f"`data_files` chose files of {path}. Download those, and name them in `datasets`.")
        return [source(draft, path, split=split)]
    start = "".join(f"{part}/" for part in ("" if path in _BUILDERS else path, inside) if part)
    listed = files if isinstance(files, list) else [files]
    return [source(draft, f"{start}{file}", split=f"train{bracket}{rows}") for file in listed]


def first_row(draft: Draft, entry: dict[str, Any]) -> dict[str, Any]:
    """Empty unless the data is on this machine."""
    from detalign.data.read.locate import locate

    path = draft.folder.absolute() / Path(entry["path"]).expanduser()
    if not (path.exists() or "*" in path.name):
        return {}
    try:
        part, _ = locate(Source(path=str(path), split=entry.get("split")), "supervised", cache_folder())
        return next((row.values for row in part.rows()), {})
    except InputError:  # `detalign data` will say why
        return {}


def hold_out(draft: Draft, key: str, size: float | None) -> None:
    """Neither trainer holds data out unasked."""
    if draft.hp.get("eval_datasets"):
        return
    if not size:
        draft.set_default("eval_fraction", 0)
        draft.differences.append(
            "No training row is held out, as in your file. For results in the report, raise `eval_fraction`."
        )
    elif size < 1:
        draft.set("eval_fraction", size)
        draft.differences.append(f"`{key}` is `eval_fraction`, which takes other rows, and at most 2,000.")
    else:
        draft.left_out[key] = "It counts rows. A fifth is held out, at most 2,000 rows: set `eval_fraction` to a share."
