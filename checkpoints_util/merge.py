"""An adapter folded into its base, as one model that needs neither PEFT nor bitsandbytes."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import AutoTokenizer, GenerationConfig

from detalign.config.sections import ModelKwargs
from detalign.distributed.placement import Placement, local_device
from detalign.errors import InputError
from detalign.models.load import grow_embeddings, load_weights
from detalign.sources import ModelSource
from detalign.storage.checkpoint import contents
from detalign.terminal import notice


def merge(source: ModelSource, target: Path, dtype: str, as_trained: bool, kwargs: ModelKwargs) -> None:
    assert source.adapter
    quantization = source.trained_with().get("quantization")
    if as_trained and not quantization:
        raise InputError(f"`--as-trained` is for QLoRA, and {source.adapter} has no record of that. Leave it out.")
    if quantization and not as_trained:
        notice(f"Merging into the original weights. `--as-trained` keeps the {quantization} rounding of training.")
    precision = getattr(torch, dtype)
    placement = Placement(local_device(use_cpu=True), precision, precision)
    model = load_weights(source, source.is_reward_adapter, placement, kwargs, quantization if as_trained else None)
    if as_trained:
        model = model.dequantize(dtype=precision)
    tokenizer = AutoTokenizer.from_pretrained(
        source.tokenizer, revision=source.tokenizer_revision, trust_remote_code=kwargs.trust_remote_code
    )
    grow_embeddings(model, len(tokenizer))
    model = _fold(model, source)

    if tokenizer.pad_token_id is not None:  # a reward model finds the end of a padded row by it
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    if (source.adapter / "generation_config.json").is_file() and not source.is_reward_adapter:
        model.generation_config = GenerationConfig.from_pretrained(source.adapter)
    model.save_pretrained(target)
    tokenizer.save_pretrained(target)
    contents.carry_manifest(source.adapter, target)


def _fold(model: Any, source: ModelSource) -> Any:
    tied = getattr(model.config, "tie_word_embeddings", False) and model.get_output_embeddings() is not None
    if tied:  # or what is merged into the head would change the embeddings too
        head = model.get_output_embeddings()
        head.weight = nn.Parameter(head.weight.detach().clone())
    try:
        merged = PeftModel.from_pretrained(model, source.adapter).merge_and_unload(safe_merge=True)
    except (RuntimeError, ValueError) as error:
        reason = " ".join(str(error).splitlines()[:2])
        raise InputError(f"{source.adapter} does not merge into {source.base_name}: {reason}") from None
    if tied:
        head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
        merged.config.tie_word_embeddings = torch.equal(head.weight, embeddings.weight)
        if merged.config.tie_word_embeddings:
            head.weight = embeddings.weight
    return merged
