"""Writes the model at a checkpoint's root, in the form that plain transformers or PEFT opens."""

import contextlib
import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from peft import PeftModel

from detalign.distributed import ranks
from detalign.distributed.placement import Placement
from detalign.distributed.shards import whole_weights
from detalign.models.forward import transformer_of


def save_model(model: Any, tokenizer: Any, placement: Placement, folder: Path, with_full_weights: bool) -> None:
    """All ranks must call it."""
    folder.mkdir(parents=True, exist_ok=True)
    adapter, inner = isinstance(model, PeftModel), transformer_of(model)
    zero3 = placement.split.sharding == "zero3"
    with_weights = adapter or with_full_weights or not zero3
    sharded = zero3 or placement.split.uses_dtensors
    state = whole_weights(model, trained_only=adapter) if sharded and with_weights else None
    if not ranks.is_rank_zero():
        return
    with _as_published(inner):
        if adapter:
            # Trained embeddings are among the adapter's own modules, so PEFT need not guess at them.
            model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # an empty form
        elif with_weights:
            model.save_pretrained(folder, state_dict=state)
        else:
            inner.config.save_pretrained(folder)
    if getattr(inner, "generation_config", None):
        inner.generation_config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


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
