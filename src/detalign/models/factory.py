"""The models with which a trial starts: the one it trains, and the one it compares with."""

import copy
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import cached_file

from detalign.config.hyperparameters import Hyperparameters
from detalign.config.sections import Lora
from detalign.distributed.placement import Placement
from detalign.models.adapters import add_adapter, merge_adapter
from detalign.models.forward import accept_batches, transformer_of
from detalign.models.load import grow_embeddings, load_weights, switch_off_dropout
from detalign.sources import ModelSource


@dataclass(frozen=True)
class ModelFactory:
    hp: Hyperparameters
    source: ModelSource
    tokenizer: Any
    stop_ids: list[int]
    placement: Placement
    learns_tokens: bool
    """Whether the data has tokens that the model never learnt, so that an adapter must train the embeddings too."""
    seed: int

    def _base(self, source: ModelSource) -> Any:
        hp = self.hp
        model = load_weights(source, hp.method == "rm", self.placement, hp.model_kwargs, hp.quantization)
        grow_embeddings(model, len(self.tokenizer))
        if hp.method != "sft":
            switch_off_dropout(model)
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
        return model

    def policy(self, resumed: Path | None = None) -> Any:
        """Resumed weights are read here, unless by DeepSpeed: the Trainer skips those stored under other names."""
        hp, source = self.hp, self.source
        if resumed and not self.placement.deepspeed:
            changes: dict[str, Any] = {"weights": str(resumed), "revision": None, "adapter": None}
            source = dataclasses.replace(source, **({"adapter": resumed} if hp.lora else changes))
        model = self._base(source)
        if hp.lora:
            model = add_adapter(model, hp.lora, source, self.learns_tokens, self.seed)
        elif source.adapter:
            model = merge_adapter(model, source)
        freeze_non_text_towers(transformer_of(model))
        if generation := getattr(transformer_of(model), "generation_config", None):
            known = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
            stops = list(dict.fromkeys([*self.stop_ids, *(token for token in known if token is not None)]))
            generation.eos_token_id = stops if len(stops) > 1 else stops[0]
            generation.pad_token_id = self.tokenizer.pad_token_id
        accept_batches(model)
        return model

    def processor_files(self) -> list[Path]:
        """A model that also sees or hears opens through a processor, whose settings no training changes."""
        where = {"revision": self.source.tokenizer_revision, "_raise_exceptions_for_missing_entries": False}
        names = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
        return [Path(file) for name in names if (file := cached_file(self.source.tokenizer, name, **where))]

    def reference(self, source: ModelSource) -> nn.Module:
        model = self._base(source)
        if source.adapter:
            model = add_adapter(model, Lora(), source, train_embeddings=False, seed=0)
        accept_batches(model)
        return self.frozen(model)

    def frozen(self, model: nn.Module) -> nn.Module:
        """Ready to run without an optimizer, and sharded if the policy is."""
        model.requires_grad_(False).eval()
        if self.placement.split.sharding != "zero3":
            # DeepSpeed casts an adapter along with the rest, and the reference has to round as the policy does.
            return _cast_parameters(model, self.placement.weights_dtype) if self.placement.deepspeed else model
        import deepspeed

        settings = copy.deepcopy(self.placement.deepspeed or {})
        zero = {k: v for k, v in settings["zero_optimization"].items() if v != "auto" and k != "offload_optimizer"}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
        config |= {name: {"enabled": self.placement.weights_dtype == dtype} for name, dtype in _HALVES.items()}
        return deepspeed.initialize(model=model, config=config)[0]


_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def freeze_non_text_towers(model: Any) -> None:
    """Text gives a vision or audio tower no gradient, and DDP would wait for one."""
    if model.config.get_text_config() is not model.config:
        decoder = model.get_decoder()
        for part in model.base_model.children():
            if not any(module is decoder for module in part.modules()):
                part.requires_grad_(False)


def _cast_parameters(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    return model
