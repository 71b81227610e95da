"""Loads a ZeRO checkpoint on another number of ranks, through DeepSpeed's universal checkpoints."""

import argparse
import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from detalign.common import private_api
from detalign.common.errors import DetalignError
from detalign.common.terminal import notice
from detalign.runtime.distributed import ranks
from detalign.training.checkpoints.writes import as_os_error

_TAG = "universal"


@contextlib.contextmanager
def plain_path(folder: Path) -> Iterator[str]:
    """A link to it, since DeepSpeed reads paths as patterns."""
    with tempfile.TemporaryDirectory() as aside:
        (link := Path(aside, "checkpoint")).symlink_to(folder.resolve())
        yield str(link)


def load_resharded(engine: Any, checkpoint: Path, scratch: Path, strict: bool) -> None:
    """Each node converts the checkpoint for itself, since nodes may share no disk. All ranks must call it."""
    folder = scratch / f"resharded-{ranks.first_rank_of_node()}"
    notice("Converting the ZeRO checkpoint for this number of ranks.")
    try:
        ranks.together(lambda: _convert(checkpoint, folder) if ranks.is_local_rank_zero() else None)
        with private_api.loading_universal_checkpoint(engine), plain_path(folder) as path:
            engine.load_checkpoint(path, tag=_TAG, load_module_strict=strict)
        _repair(engine.optimizer.optimizer, folder / _TAG / "zero" / "optimizer_state.pt")
        ranks.barrier()
    finally:
        if ranks.is_local_rank_zero():
            shutil.rmtree(folder, ignore_errors=True)


def _convert(checkpoint: Path, folder: Path) -> None:
    from deepspeed.checkpoint import ds_to_universal

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    quiet, shards = io.StringIO(), checkpoint / (checkpoint / "latest").read_text().strip()
    with (
        plain_path(shards) as source,
        plain_path(folder) as target,
        contextlib.redirect_stdout(quiet),
        contextlib.redirect_stderr(quiet),
    ):
        options = {"input_folder": source, "output_folder": f"{target}/{_TAG}", "keep_temp_folder": False}
        options |= {"num_extract_workers": 1, "num_merge_workers": 1, "strict": True, "inject_missing_state": True}
        try:
            with as_os_error(folder):
                ds_to_universal.main(argparse.Namespace(**options))
        except OSError as error:
            raise DetalignError(f"{error}. Converting a ZeRO checkpoint needs room for twice its size.") from None


def _repair(optimizer: Any, saved: Path) -> None:
    """ZeRO-3 gives all groups the first one's settings, and one step counter, which each of them then advances."""
    groups = torch.load(saved, map_location="cpu", mmap=True, weights_only=False)["param_groups"]
    for group, then in zip(optimizer.param_groups, groups, strict=True):
        group.update({key: value for key, value in then.items() if key != "params"})
    for state in optimizer.state.values():
        if isinstance(state.get("step"), torch.Tensor):
            state["step"] = state["step"].clone()
