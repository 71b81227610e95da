"""Writing every example as a row of token ids, which is itself a dataset."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from detalign.common.errors import InputError
from detalign.config.hyperparameters import RowKind
from detalign.data.splits.held_out import SourceSplit
from detalign.data.tokenize.token_rows import write_token_row


def write_dump(path: Path, splits: list[SourceSplit], kind: RowKind) -> None:
    if kind == "prompts":
        raise InputError("With `on_policy` there are no answers to dump until training samples them. Leave out --dump.")
    if any(split.stored.images_read_by for split in splits):
        raise InputError("The data has images, and rows of token ids cannot hold those. Leave out --dump.")
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in _rows(splits, kind))


def _rows(splits: list[SourceSplit], kind: RowKind) -> Iterator[dict[str, Any]]:
    lists = 0
    for split in splits:
        groups = split.stored.field("group")
        ranked = np.zeros(len(groups), bool)
        ranked[1:] = groups[1:] == groups[:-1]
        ranked[:-1] |= ranked[1:]
        # A `weight` above 1 adds passes over the source, which follow the first.
        first_pass, held_out, last = len(np.unique(split.train)), set(split.eval.tolist()), len(groups)
        for index in np.concatenate([np.union1d(split.train[:first_pass], split.eval), split.train[first_pass:]]):
            row: dict[str, Any] = {"split": "eval" if index in held_out else "train"}
            row |= write_token_row(split.stored.example(index), kind)
            if ranked[index]:
                lists += bool(index <= last or groups[index] != groups[last])
                row["group"] = lists
            yield row
            last = index
