"""Writes the full weights of a model that is split over ranks, one small file at a time, by all ranks in turn.

torch's `HuggingFaceStorageWriter` takes neither ZeRO-3's shards nor the publisher's names, and it joins the ranks'
pieces in a second pass over a disk that they all must share. `async_save` covers only its own kind of checkpoint, so
DeepSpeed's and a pipeline's files would still need `Writes`.
"""

import ctypes
import itertools
import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from detalign.export.model_weights import saved_weights
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.distributed.shards import gathered, reshard, whole_shape
from detalign.runtime.storage.checkpoint.weights import FILE_BYTES, Named, file_names, in_files, write_file, write_index
from detalign.training.checkpoints.writes import Writes

_FILES, _SMALLEST_FILE = 16, 32 * 2**20


def write_split_model(
    model: Any,
    folder: Path,
    dtypes: dict[str, torch.dtype],
    unused: Iterable[Named] | None,
    placement: Placement,
    writes: Writes,
) -> None:
    """The weights that `dtypes` names are rounded to nearest. All ranks must call it."""
    reshard(model)
    weights = saved_weights(model)
    dtypes = {name: weight.dtype for name, weight in weights.items()} | dtypes
    sizes = {name: math.prod(whole_shape(weight)) * dtypes[name].itemsize for name, weight in weights.items()}
    writers = ranks.count() // placement.split.pp
    planned = _plan(ranks.gather(sizes)[::writers])
    files = file_names(len(planned) + bool(unused))
    written: dict[str, dict[str, int]] = {}

    def write(file: str, state: dict[str, Tensor]) -> None:
        written[file] = {name: weight.nbytes for name, weight in state.items()}
        writes.add(partial(write_file, folder / file), state, is_copy=True)

    of_stage = [(file, names) for file, (stage, names) in zip(files, planned, strict=False) if stage == placement.stage]
    me = ranks.rank() % writers
    for start in range(0, len(of_stage), writers):  # a file for each rank, so that all write at the same time
        turn = of_stage[start : start + writers]
        state: dict[str, Tensor] = {}
        for writer, (_, names) in enumerate(turn):
            for name in names:
                with gathered([weights[name]]) as (whole,):
                    state |= {name: whole.detach().to("cpu", dtypes[name], copy=True)} if writer == me else {}
        if state:
            state = revert_weight_conversion(model, state)
            write(turn[me][0], state)
        del state
        _release_freed_memory()
    if unused and ranks.is_rank_zero():
        write(files[-1], dict(unused))
    by_all = {file: sizes for own in ranks.gather(written) for file, sizes in own.items()}
    if ranks.is_rank_zero():
        write_index(folder, by_all)


def _plan(stages: list[dict[str, int]]) -> list[tuple[int, list[str]]]:
    """The stage and the weights of each file, from the bytes of each stage's weights.

    The weights of one attention or feed-forward block stay together, since a publisher may have fused them.
    """
    sizes = {name: size for own in stages for name, size in own.items()}
    file_bytes = min(max(sum(sizes.values()) // _FILES, _SMALLEST_FILE), FILE_BYTES)
    planned = []
    for stage, own in enumerate(stages):
        new = (name for name in own if not any(name in earlier for earlier in stages[:stage]))  # the first writes it
        blocks = (list(block) for _, block in itertools.groupby(new, lambda name: name.rsplit(".", 2)[0]))
        for file in in_files(blocks, lambda block: sum(sizes[name] for name in block), file_bytes):
            planned.append((stage, [name for block in file for name in block]))
    return planned


def _release_freed_memory() -> None:
    """glibc does not reuse the buffers of earlier weights, so a rank would grow by all that it has written."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
