"""LoRA adapters: a new one, one that continues a saved one, or a saved one merged into full weights."""

import math
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

from detalign.config.sections import Lora
from detalign.distributed.shards import gathered, is_sharded
from detalign.errors import InputError
from detalign.models.forward import is_reward_model
from detalign.sources import ModelSource
from detalign.terminal import notice


def _embedding_names(model: Any) -> list[str]:
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [name.rpartition(".")[2] for name, module in model.named_modules() if any(module is x for x in layers)]


def _saved_config(folder: Path) -> Any:
    saved = PeftConfig.from_pretrained(str(folder))
    if not isinstance(saved, LoraConfig):
        raise InputError(f"{folder} is not a LoRA adapter. Merge it into its base, and start from the result.")
    return saved


def _continued(lora: Lora, saved: Any, folder: Path) -> dict[str, Any]:
    """The saved adapter's settings, widened by those that the user states, so that it can hold the saved weights."""
    stated = lora.model_fields_set
    if "use_dora" in stated and lora.use_dora != saved.use_dora:
        raise InputError(
            f"`lora.use_dora` differs from the adapter in {folder}, which training would continue. Remove the key, "
            "or start from the result of `detalign-ckpt merge`."
        )
    if "r" in stated and lora.r < saved.r:
        notice(f"Training continues the saved adapter, so its rank stays {saved.r} and not `lora.r`, {lora.r}.")
    return {
        "r": max(lora.r, saved.r) if "r" in stated else saved.r,
        "lora_alpha": lora.alpha if "alpha" in stated else saved.lora_alpha,
        "use_rslora": lora.use_rslora if "use_rslora" in stated else saved.use_rslora,
        "use_dora": saved.use_dora,
        "target_modules": _union(lora.target_modules, saved.target_modules)
        if "target_modules" in stated
        else saved.target_modules,
        "rank_pattern": saved.rank_pattern,
        "alpha_pattern": saved.alpha_pattern,
        "layers_to_transform": saved.layers_to_transform,
    }


def _union(stated: Any, saved: Any) -> Any:
    return sorted({*stated, *saved}) if isinstance(stated, list) and not isinstance(saved, str) else stated


def add_adapter(
    model: Any, lora: Lora, source: ModelSource, train_embeddings: bool, seed: int, merging: bool = False
) -> Any:
    """With a saved adapter in `source`, the result starts out computing just what that one did."""
    saved = _saved_config(source.adapter) if source.adapter else None
    settings: dict[str, Any] = {
        "r": lora.r,
        "lora_alpha": lora.alpha,
        "use_rslora": lora.use_rslora,
        "use_dora": lora.use_dora,
        "target_modules": lora.target_modules,
    }
    if saved and source.adapter:
        settings = _continued(lora, saved, source.adapter)
    reward = is_reward_model(model)
    if saved and not reward and saved.task_type == "SEQ_CLS":
        raise InputError(f"{source.adapter} is a reward model, and writes no text. Name a causal language model.")
    names = _embedding_names(model)
    whole = {name.rpartition(".")[2] for name in (saved and saved.modules_to_save) or []}
    embeddings = train_embeddings or bool(whole & {*names, "lm_head"})
    config = LoraConfig(
        **settings,
        task_type="SEQ_CLS" if reward else "CAUSAL_LM",
        lora_dropout=lora.dropout,
        modules_to_save=sorted(whole - {"lm_head", *names}) + names * embeddings or None,
        ensure_weight_tying=embeddings and not reward and getattr(model.config, "tie_word_embeddings", False),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    torch.manual_seed(seed)
    try:
        adapted = get_peft_model(model, config)
    except ValueError as error:
        linear = {n.rpartition(".")[2] for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D)}
        raise InputError(f"`lora.target_modules`: {error} This model has: {', '.join(sorted(linear))}.") from None
    config = adapted.peft_config["default"]
    config.base_model_name_or_path, config.revision = source.base_name, source.revision
    if not merging:
        _keep_whole_modules_in_fp32(adapted)
    if saved and source.adapter:
        _load_saved_adapter(adapted, source.adapter, saved)
    return adapted


def _keep_whole_modules_in_fp32(model: Any) -> None:
    """A reward head or trained embeddings. PEFT leaves them in the base's 16 bits, which round small updates away."""
    for name, module in model.named_modules():
        if ".modules_to_save." not in name:
            continue
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point() and not is_sharded(weight):
                weight.data = weight.data.float()
        if isinstance(module, torch.nn.Embedding):  # so that the layers round as they do for the reference
            dtype = model.get_submodule(name.partition(".modules_to_save.")[0]).original_module.weight.dtype
            module.register_forward_hook(lambda _, __, output, dtype=dtype: output.to(dtype))


def _load_saved_adapter(model: Any, folder: Path, saved: Any) -> None:
    """Writes a saved adapter into the leading ranks of a new one, whose other ranks start with no effect."""
    weights = load_peft_weights(str(folder), device="cpu")
    for name, layer in model.named_modules():
        if not isinstance(layer, LoraLayer) or f"{name}.lora_A.weight" not in weights:
            continue
        down, up = weights.pop(f"{name}.lora_A.weight"), weights.pop(f"{name}.lora_B.weight")
        rank = len(down)
        scale = saved.lora_alpha / (math.sqrt(rank) if saved.use_rslora else rank)
        change = 1.0 if saved.alpha_pattern else scale / layer.scaling["default"]
        with gathered([layer.lora_A["default"].weight, layer.lora_B["default"].weight], modify=True) as (a, b):
            a[:rank], b[:, :rank] = down, up.float() * change
    if is_reward_model(model):
        weights = {name: weight for name, weight in weights.items() if "lm_head" not in name}
    _load_whole_modules(model, weights, folder)


def _load_whole_modules(model: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """DoRA's magnitudes, a reward head and trained embeddings."""
    parameters = {
        name.replace(".modules_to_save.default", "")
        .replace("vector.default.weight", "vector")
        .replace(".default", ""): p
        for name, p in model.named_parameters(remove_duplicate=False)
        if "original_module" not in name
    }
    for name, weight in weights.items():
        parameter = parameters.get(name.replace(".modules_to_save", ""))
        if parameter is None:
            raise InputError(
                f"The adapter in {folder} holds {name}, which `lora.target_modules` leaves out. Remove that key, "
                "or start from the result of `detalign-ckpt merge`."
            )
        with gathered([parameter], modify=True) as (whole,):
            whole[: len(weight)] = weight  # embeddings may have grown since


def merge_adapter(model: Any, source: ModelSource) -> Any:
    """Full weights that compute what the base and its adapter did, all of them trainable."""
    adapted = add_adapter(model, Lora(), source, train_embeddings=False, seed=0, merging=True)
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer):
            with gathered(list(layer.parameters()), modify=True):
                layer.merge()
    return adapted.unload().requires_grad_()
