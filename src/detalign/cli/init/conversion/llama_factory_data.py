"""LLaMA-Factory names a dataset, and dataset_info.json says where it is and what its columns mean."""

from pathlib import Path
from typing import Any

from detalign.cli.init.conversion.draft import Draft, names, typed
from detalign.cli.init.conversion.sources import first_row, hold_out, source
from detalign.common.errors import InputError
from detalign.common.files import read_json
from detalign.config.yaml_file import read_yaml

INFO = "dataset_info.json"
_Entry = dict[str, Any]

_COLUMNS = {
    "prompt": "prompt", "query": "input", "response": "completion", "history": "history", "messages": "messages",
    "system": "system", "tools": "tools", "chosen": "chosen", "rejected": "rejected", "kto_tag": "label",
    "images": "images",
}  # fmt: skip
_READ_UNASKED = ("system", "history", "tools")
_TAGS = {
    "role_tag": ("from", "role"), "content_tag": ("value", "content"), "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "model", "bot"), "observation_tag": ("observation", "tool"),
    "function_tag": ("function_call", "tool_call"), "system_tag": ("system", "developer"),
}  # fmt: skip


def carry(draft: Draft, stage: str) -> None:
    if "train_dataset" in draft.unread:
        train, held_out = (_v1_entries(draft, draft.take(key, str)) for key in ("train_dataset", "eval_dataset"))
    else:
        folder = draft.take("dataset_dir", str, "data")
        info = _read_info(draft, folder)
        train, held_out = (
            [_entry(draft, name, info.get(name), folder, stage) for name in names(draft.take(key, str | list[str]))]
            for key in ("dataset", "eval_dataset")
        )
        with_images = [entry for entry in train + held_out if "images" in entry.get("columns", {})]
        for entry in with_images:
            entry["image_root"] = draft.path(typed("media_dir", draft.unread.get("media_dir", folder), str))
        if with_images:
            draft.take("media_dir")
    if most := draft.take("max_samples", int):
        for entry in train + held_out:
            entry["number_of_samples"] = min(most, entry.get("number_of_samples", most))
    if draft.take("streaming", bool):
        train = [entry | {"streaming": True} for entry in train]
        if draft.take("mix_strategy", str, "concat") != "concat" and "interleave_probs" in draft.unread:
            shares = typed("interleave_probs", names(str(draft.take("interleave_probs")).strip("[]")), list[float])
            if len(shares) != len(train):
                raise InputError("`interleave_probs` needs one number for each name in `dataset`.")
            train = [entry | {"weight": share} for entry, share in zip(train, shares, strict=True)]
    elif draft.unread.get("mix_strategy") == "concat":
        draft.take("mix_strategy")
    for key in ("mix_strategy", "interleave_probs"):
        draft.leave_out(
            key, "The datasets are shuffled together. An entry's `weight` is how often an epoch passes over it."
        )
    draft.set("datasets", train)
    if held_out:
        draft.set("eval_datasets", held_out)
    hold_out(draft, "val_size", None if held_out else draft.take("val_size", float))


def _read_info(draft: Draft, folder: str) -> dict[str, _Entry]:
    if not (file := draft.find(f"{folder}/{INFO}")):
        return {}
    try:
        return typed(str(file), read_json(file), dict[str, _Entry])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from None


def _entry(draft: Draft, name: str, info: _Entry | None, folder: str, stage: str) -> _Entry:
    if folder == "ONLINE":
        return source(draft, name)
    info = {key: value for key, value in (info or {}).items() if value is not None}
    if "hf_hub_url" in info:
        path = str(info["hf_hub_url"])
    elif "file_name" in info and not info.keys() & {"ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"}:
        path = str(Path(folder, str(info["file_name"])))
    else:
        why = (
            "is neither a file nor on the Hugging Face Hub"
            if info
            else f"is in no {folder}/{INFO} that can be found from here"
        )
        draft.to_do.append(f"The dataset `{name}` {why}. Put its file or Hub id in `datasets`, in place of that name.")
        path = name
    entry = source(draft, path, info.get("subset") or info.get("folder"), info.get("split"))
    if "num_samples" in info:
        entry["number_of_samples"] = typed(f"{name}.num_samples", info["num_samples"], int)
        draft.differences.append(f"Of `{name}` the first rows are taken, not random ones, and none is repeated.")
    theirs, tags = (typed(f"{name}.{key}", info.get(key, {}), dict[str, str | None]) for key in ("columns", "tags"))
    theirs = {key: column for key, column in theirs.items() if column}
    if columns := _columns(draft, name, theirs, stage):
        entry["columns"] = columns
    if others := [f"`{value}`" for key, value in tags.items() if value and value not in _TAGS.get(key, ())]:
        draft.to_do.append(f"The turns of `{name}` use {', '.join(others)}. Rewrite them with `role` and `content`.")
    if unasked := [f"`{key}`" for key in _READ_UNASKED if key not in theirs and first_row(draft, entry).get(key)]:
        draft.differences.append(f"`{name}` has {', '.join(unasked)}, which {INFO} does not name and detalign reads.")
    read = {"hf_hub_url", "ms_hub_url", "om_hub_url", "file_name", "script_url", "cloud_file_name", "subset", "folder"}
    for key in info.keys() - read - {"split", "num_samples", "columns", "tags", "formatting", "ranking", "file_sha1"}:
        draft.left_out[f"{name}.{key} in {INFO}"] = "detalign has no such setting."
    return entry


def _columns(draft: Draft, name: str, theirs: dict[str, str], stage: str) -> dict[str, str]:
    if others := sorted(theirs.keys() - _COLUMNS.keys()):
        draft.to_do.append(f"`{name}` has {', '.join(others)}. detalign reads text and images, and refuses such rows.")
    if stage == "pt":
        return {"text": theirs.get("prompt", "instruction")}
    if stage == "sft" and "history" in theirs:
        draft.differences.append(f"The answers in the `history` of `{name}` are context, and are not trained on.")
    return {ours: theirs[key] for key, ours in _COLUMNS.items() if key in theirs}


def _v1_entries(draft: Draft, name: str | None) -> list[_Entry]:
    """v1 names a file, a Hub id, or a YAML file that lists datasets."""
    if not name:
        return []
    if not name.endswith(".yaml"):
        return [source(draft, name)]
    if not (file := draft.find(name)):
        draft.to_do.append(f"{name} cannot be found from here. Put the files that it lists in `datasets`.")
        return []
    entries = []
    for label, one in typed(name, read_yaml(file), dict[str, _Entry]).items():
        entry = source(draft, typed(f"{label}.path", one.pop("path", None), str), split=one.pop("split", None))
        ours = {"size": "number_of_samples", "weight": "weight", "streaming": "streaming"}
        entries.append(entry | {ours[key]: value for key, value in one.items() if key in ours})
        for key in one.keys() - ours.keys() - {"source", "converter"}:
            draft.left_out[f"{label}.{key} in {name}"] = "detalign has no such setting."
    return entries
