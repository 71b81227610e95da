"""Writes the model at a checkpoint's root, in the form that plain transformers or PEFT opens."""

import contextlib
import copy
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load

from detalign.export.model_weights import write_model
from detalign.export.portable.published import PortableFiles
from detalign.export.unused_layers import UnusedLayers
from detalign.models.forward import transformer_of
from detalign.models.low_bits import is_lora_weight, rounded_weights
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.distributed.shards import whole_adapter
from detalign.runtime.dtypes import MASTER_WEIGHTS
from detalign.runtime.storage.checkpoint.contents import UNUSED_LAYERS
from detalign.runtime.storage.checkpoint.weights import Named, note_dtype, open_up, write_file
from detalign.training.checkpoints.weight_files import write_split_model
from detalign.training.checkpoints.writes import Writes
from detalign.training.master_weights import MasterWeights, masters_in_deepspeed


@dataclass(frozen=True)
class ModelFiles:
    """The part of a checkpoint that is the model."""

    model: Any
    placement: Placement
    portable: PortableFiles
    writes: Writes
    masters: MasterWeights | None = None
    unused_layers: UnusedLayers | None = None

    def save(self, folder: Path, is_result: bool) -> None:
        """The root has the model that is validated. If that is rounded, the master weights get a folder too."""
        dtype = self.placement.compute_dtype
        rounded = dict.fromkeys(rounded_weights(self.model, dtype), dtype) if self.masters else {}
        weights = WeightFiles(self.model, self.placement, self.writes)
        weights.write(folder, is_result, rounded, self.unused_layers)
        if ranks.is_rank_zero():
            if rounded:
                note_dtype(folder, str(dtype).removeprefix("torch."))
            self.portable.write(folder)
        if self.masters and any(ranks.gather(self.masters.exist)):
            (folder / MASTER_WEIGHTS).mkdir(exist_ok=True)
            with self.masters.in_policy():
                weights.write(folder / MASTER_WEIGHTS, is_result, {}, None)


@dataclass(frozen=True)
class WeightFiles:
    """A model's weights or its adapter, with their configs, under any sharding."""

    model: Any
    placement: Placement
    writes: Writes

    def write(
        self, folder: Path, is_result: bool, rounded: dict[str, torch.dtype], unused: Iterable[Named] | None
    ) -> None:
        """All ranks must call it. `unused` are written too, though the model does not hold them."""
        model, split = self.model, self.placement.split
        if isinstance(model, PeftModel):
            self._save_adapter(folder, rounded)
            return
        if ranks.is_rank_zero():
            with _as_published(model):
                model.save_pretrained(folder, state_dict={})  # the configs
        if split.sharding == "zero3" and not is_result:  # its shards hold the weights anyway, and gathering is slow
            if unused and ranks.is_rank_zero():
                write_file(folder / UNUSED_LAYERS, dict(unused))
        elif split.splits_weights:
            write_split_model(model, folder, rounded, unused, self.placement, self.writes)
        elif ranks.is_rank_zero():
            write_model(model, folder, rounded, unused or ())

    def _save_adapter(self, folder: Path, rounded: dict[str, torch.dtype]) -> None:
        """PEFT reads only one file, so rank 0 writes all of it."""
        model, placement = self.model, self.placement
        is_split = placement.split.splits_weights and not placement.pipeline_group
        state = _rounded(whole_adapter(model) if is_split else model.state_dict(keep_vars=True), rounded)
        if placement.deepspeed and placement.weights_dtype != torch.float32:
            masters = masters_in_deepspeed(model).items()
            state |= {name: weight for name, weight in masters if is_lora_weight(name) or placement.rounds_to_nearest}
        others = model.replaced_weights | (self._adapter_of_later_stages(state) if placement.pipeline_group else {})
        if ranks.is_rank_zero():
            file = self._write_adapter(folder, state)
            if others:
                write_file(file, load(file.read_bytes()) | others)
            open_up(file)
            if generation := getattr(transformer_of(model), "generation_config", None):
                generation.save_pretrained(folder)

    def _adapter_of_later_stages(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """On rank 0. It goes through a file, in which PEFT has given the weights their names."""
        own = None
        if self.placement.stage and self.placement.data_rank == 0:
            with tempfile.TemporaryDirectory() as aside:
                own = self._write_adapter(Path(aside), state).read_bytes()
        return {name: weight for file in ranks.to_rank_zero(own) if file for name, weight in load(file).items()}

    def _write_adapter(self, folder: Path, state: dict[str, torch.Tensor]) -> Path:
        with _as_published(transformer_of(self.model)):
            # Trained embeddings are among the adapter's own modules, so PEFT need not guess at them.
            self.model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an empty form
        return folder / SAFETENSORS_WEIGHTS_NAME


def _rounded(state: dict[str, torch.Tensor], rounded: dict[str, torch.dtype]) -> dict[str, torch.Tensor]:
    """Tied weights stay one tensor."""
    once = {id(weight): name for name, weight in state.items() if name in rounded}
    copies = {key: state[name].detach().to("cpu", rounded[name]) for key, name in once.items()}
    return {name: copies.get(id(weight), weight).detach() for name, weight in state.items()}


@contextlib.contextmanager
def _as_published(model: Any) -> Iterator[None]:
    """The saved config must not carry what only training needs: no key-value cache, and a split over ranks."""
    config = model.config
    model.config = copy.deepcopy(config)
    model.config.use_cache = True
    vars(model.config).pop("distributed_config", None)
    try:
        yield
    finally:
        model.config = config
