"""LoRA adapters: a new one, a saved one as it is, one that continues a saved one, or one merged into full weights."""

import copy
import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils.integrations import dequantize_module_weight
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from detalign.common import private_api
from detalign.common.errors import InputError
from detalign.common.terminal import notice
from detalign.config.sections import Lora
from detalign.models.adapters.saved_adapter import (
    PREFIX,
    SavedAdapter,
    exclusion_pattern,
    is_lora,
    load_adapter,
    read_adapter,
)
from detalign.models.classes import untrainable_modules
from detalign.models.completeness import listed
from detalign.models.forward import is_reward_model
from detalign.models.low_bits import rounded_stochastically
from detalign.models.vision.parts import TrainVision, trained_vision_modules
from detalign.runtime.distributed.shards import gathered, is_sharded
from detalign.runtime.sources import ModelSource

# The others, such as PiSSA, change the base as the adapter is built, by an amount that depends on its settings.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_REWARD_HEADS = {"score", "classifier", "pre_classifier"}


def add_adapter(
    model: Any, lora: Lora, source: ModelSource, train_embeddings: bool, seed: int, train_vision: TrainVision = False
) -> Any:
    """For training. With a saved adapter in `source`, the result starts out computing just what that one did."""
    saved = read_adapter(source.adapter, model) if source.adapter else None
    config = _continued(lora, saved) if saved else _new(lora, model)
    config.lora_dropout = lora.dropout
    _also_train(config, sorted(_head_modules(model)))
    if train_embeddings:
        _also_train_embeddings(config, model)
    if names := trained_vision_modules(model, train_vision):
        _also_adapt(config, model, names)
    return _adapted(model, config, source, saved, seed)


def apply_adapter(model: Any, source: ModelSource) -> Any:
    """The saved adapter as training holds it. Each of its weights is used, and none is made up."""
    assert source.adapter
    if not is_lora(source.adapter):
        try:
            return PeftModel.from_pretrained(model, source.adapter, strict_adapter_check="error")
        except (RuntimeError, ValueError) as error:
            raise InputError(f"The adapter in {source.adapter} does not match {source.base_name}: {error}") from None
    saved = read_adapter(source.adapter, model)
    if lacking := {name for name in model.new_weights if PREFIX + name not in saved.weights}:
        raise InputError(f"Neither the adapter in {source.adapter} nor {source.base_name} has {listed(lacking)}.")
    return _adapted(model, copy.deepcopy(saved.config), source, saved)


def merge_adapter(model: Any, source: ModelSource) -> Any:
    """Full weights that compute what the base and its adapter did, all of them trainable."""
    assert source.adapter
    saved, tied = read_adapter(source.adapter, model), _is_tied(model)
    adapted = _adapted(model, copy.deepcopy(saved.config), source, saved, to_merge=True)
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    if tied and any(isinstance(module, BaseTunerLayer) for end in ends for module in end.modules()):
        _untie(ends[1], source)
    if saved.config.layer_replication:
        _separate_repeated_layers(model)
    for name, layer in model.named_modules():
        if isinstance(layer, BaseTunerLayer):
            _merge_layer(layer, name, model.stochastic_dtype)
    with warnings.catch_warnings():  # `unload` would drop the modules that were trained whole
        warnings.filterwarnings("ignore", "All adapters are already merged|Input and output embeddings are no longer")
        merged = adapted.merge_and_unload()
    if tied and not _is_tied(merged):
        for config in (merged.config, merged.config.get_text_config()):
            config.tie_word_embeddings = False
    return merged.requires_grad_()


def _merge_layer(layer: Any, key: str, dtype: torch.dtype | None) -> None:
    """With a 16-bit `dtype`, the sum is taken in fp32 and rounded stochastically, which keeps a small adapter."""
    places = [(module, *named) for module in layer.modules() for named in module.named_parameters(recurse=False)]
    with gathered([weight for *_, weight in places], modify=True) as wholes:
        for (module, name, _), whole in zip(places, wholes, strict=True):
            setattr(module, name, nn.Parameter(whole.detach().to(torch.float32 if dtype else whole.dtype), False))
        layer.merge()
        for (module, name, weight), whole in zip(places, wholes, strict=True):
            merged = getattr(module, name)
            is_merged_into = module is layer.get_base_layer()
            whole.copy_(rounded_stochastically(merged, dtype, f"{key}.{name}") if dtype and is_merged_into else merged)
            setattr(module, name, weight)


def _is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def _untie(head: nn.Module, source: ModelSource) -> None:
    """Or what is merged into the head would change the embeddings too, and the other way round."""
    projection: Any = next(module for module in head.modules() if isinstance(module, nn.Linear))
    if is_sharded(projection.weight):
        raise InputError(
            f"The adapter in {source.adapter} changes tied embeddings, which cannot be merged while they are sharded. "
            "Start from the result of `detalign-ckpt merge`."
        )
    projection.weight = nn.Parameter(projection.weight.detach().clone(), requires_grad=False)


def _separate_repeated_layers(model: nn.Module) -> None:
    """PEFT's copies of a layer share their weights, and each has an adapter of its own to merge."""
    layers = (layer for part in model.modules() if isinstance(part, nn.ModuleList) for layer in part)
    for module in {module for layer in layers for module in layer.modules()}:
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, copy.deepcopy(weight))


def _new(lora: Lora, model: Any) -> LoraConfig:
    return LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        use_rslora=lora.use_rslora,
        use_dora=lora.use_dora,
        target_modules=lora.target_modules,
        exclude_modules=exclusion_pattern(unadaptable_modules(model, lora.target_modules == "all-linear")),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )


def unadaptable_modules(model: Any, all_linear: bool) -> list[str]:
    """A Mamba layer's fused kernel reads its `out_proj` past any adapter, and Llama 4's router returns two tensors."""
    modules = dict(model.named_modules()) if all_linear else {}
    mambas = [
        f"{name}.out_proj" for name, module in modules.items() if hasattr(module, "A_log") and hasattr(module, "D")
    ]
    routers = [name for name, module in modules.items() if isinstance(module, nn.Linear) and hasattr(module, "top_k")]
    return untrainable_modules(model) + mambas + routers


def _continued(lora: Lora, saved: SavedAdapter) -> Any:
    """The saved adapter's settings, widened by those that the user states, so that it can hold the saved weights."""
    stated, config = lora.model_fields_set, copy.deepcopy(saved.config)
    if "use_dora" in stated and lora.use_dora != config.use_dora:
        raise InputError(
            f"`lora.use_dora` differs from the adapter in {saved.folder}, which training would continue. Remove the "
            "key, or start from the result of `detalign-ckpt merge`."
        )
    if "r" in stated and lora.r < config.r:
        notice(f"Training continues the saved adapter, so its rank stays {config.r} and not `lora.r`, {lora.r}.")
    wanted = {
        "r": ("r", max(lora.r, config.r)),
        "alpha": ("lora_alpha", lora.alpha),
        "use_rslora": ("use_rslora", lora.use_rslora),
        "target_modules": ("target_modules", _union(lora.target_modules, config.target_modules)),
    }
    plain = config.init_lora_weights in _PLAIN_INITIALIZATIONS
    uniform = not (config.rank_pattern or config.alpha_pattern or config.target_parameters)
    for key, (field, value) in wanted.items():
        if key not in stated or value == getattr(config, field):
            continue
        if plain and (uniform or key == "target_modules"):
            setattr(config, field, value)
        else:
            cause = "has ranks by layer" if plain else f"was initialized with {config.init_lora_weights}"
            notice(f"Training continues the saved adapter, which {cause}, so `lora.{key}` has no effect.")
    if plain:
        config.init_lora_weights = True
    if isinstance(config.target_modules, str):
        config.layers_to_transform = config.layers_pattern = None
    return config


def _union(stated: Any, saved: Any) -> Any:
    return {*stated, *(saved or ())} if isinstance(stated, list) and not isinstance(saved, str) else stated


def _head_modules(model: Any) -> set[str]:
    """Where a reward model has weights that its base lacks. PEFT knows the usual names itself."""
    return {"pooler" if ".pooler." in name else name.partition(".")[0] for name in model.new_weights} - _REWARD_HEADS


def _also_train(config: Any, names: list[str]) -> None:
    already = {name.rpartition(".")[2] for name in config.modules_to_save or []}
    config.modules_to_save = [*(config.modules_to_save or []), *(name for name in names if name not in already)] or None


def _also_train_embeddings(config: Any, model: Any) -> None:
    if config.trainable_token_indices:
        return
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if any(module is end for end in ends)]
    if not any(name.endswith(end) for name in names for end in config.modules_to_save or []):
        config.ensure_weight_tying = _is_tied(model)
    # A layer that has LoRA cannot be trained whole as well.
    targeted = (name for name in names if check_target_module_exists(config, name))
    _also_train(config, [name.rpartition(".")[2] for name in sorted({*names} - {*targeted}, key=names.index)])


def _also_adapt(config: Any, model: Any, names: list[str]) -> None:
    """All linear layers of these modules. One that has none, as Gemma 3's projector, is trained whole."""
    linear: list[str] = []
    for name in names:
        own = [
            inner for inner, part in model.get_submodule(name).named_modules(prefix=name) if isinstance(part, nn.Linear)
        ]
        if not own and (weights := list(model.get_submodule(name).parameters())):
            if isinstance(weights[0], DTensor):
                raise InputError(
                    f"With `lora`, `train_vision` trains a copy of {name}, which FSDP2 cannot make. "
                    "Use deepspeed_configs/zero3.json, or remove `train_vision`."
                )
            _also_train(config, [name.rpartition(".")[2]])
        linear += own
    if not linear:
        return
    if not isinstance(config.target_modules, str):
        config.target_modules = {*(config.target_modules or ()), *linear}
    elif config.target_modules != "all-linear":
        config.target_modules += f"|{exclusion_pattern(linear)}"
    if isinstance(config.exclude_modules, str):
        others = f"(?!{exclusion_pattern(linear)}$)(?:{config.exclude_modules})"
        is_needed = any(re.fullmatch(others, name) for name, _ in model.named_modules())  # else PEFT warns at each load
        config.exclude_modules = others if is_needed else None


def _adapted(
    model: Any, config: Any, source: ModelSource, saved: SavedAdapter | None, seed: int = 0, to_merge: bool = False
) -> Any:
    reward = is_reward_model(model)
    if config.task_type == "SEQ_CLS" and not reward:
        raise InputError(f"{source.adapter} is a reward model, and writes no text. Name a causal language model.")
    if config.layer_replication and any(map(is_sharded, model.parameters())):
        raise InputError(
            f"The adapter in {source.adapter} repeats layers, which cannot be done while they are sharded. "
            "Start from the result of `detalign-ckpt merge`."
        )
    config.task_type, config.inference_mode = "SEQ_CLS" if reward else "CAUSAL_LM", False
    config.base_model_name_or_path = None
    # An initialization that changes the base must do so alike in the policy, the reference and a resume.
    torch.manual_seed(seed if config.init_lora_weights in _PLAIN_INITIALIZATIONS else 0)
    is_new = _new_modules(config, saved.config) if saved else None  # before PEFT rewrites `config`
    try:
        with warnings.catch_warnings(), private_api.peft_without_needless_imports():
            warnings.filterwarnings("ignore", "You have passed exclude_modules")
            adapted = get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise _cannot_build(error, model, saved.folder if saved else None) from None
    config.base_model_name_or_path, config.revision = source.base_name, source.revision
    if not to_merge:
        _keep_whole_modules_in_fp32(adapted)
    if model.stochastic_dtype:
        measure_dora_magnitudes(adapted)
    adapted.replaced_weights = {}
    if saved and is_new:
        adapted.replaced_weights = load_adapter(adapted, saved, is_new, _scale(saved.config) / _scale(config))
    return adapted


def measure_dora_magnitudes(model: Any) -> None:
    """In fp32, as the forward pass does. PEFT rounds them to 16 bits, so a new adapter would scale each row."""
    for layer in model.modules():
        is_dora = getattr(layer, "lora_magnitude_vector", None) and isinstance(layer.base_layer, nn.Linear | Conv1D)
        if is_dora and not is_sharded(layer.base_layer.weight):
            dora, weight = layer.lora_magnitude_vector["default"], dequantize_module_weight(layer.base_layer).float()
            product = (layer.lora_B["default"].weight @ layer.lora_A["default"].weight).detach()
            dora.weight.data.copy_(dora.get_weight_norm(weight, product, layer.scaling["default"]))


def _cannot_build(error: Exception, model: Any, saved: Path | None) -> InputError:
    linear = {n.rpartition(".")[2] for n, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D)}
    cause = f"PEFT cannot build the adapter in {saved}" if saved else "`lora.target_modules`"
    return InputError(f"{cause}: {error} This model has: {', '.join(sorted(linear))}.")


def _scale(config: Any) -> float:
    return config.lora_alpha / (math.sqrt(config.r) if config.use_rslora else config.r)


def _new_modules(config: Any, saved: Any) -> Callable[[str], bool]:
    """Tells from a weight's name whether `config` has added its module to those of the saved adapter."""
    widened = config.target_modules != saved.target_modules
    whole = {*(config.modules_to_save or [])} - {*(saved.modules_to_save or [])}
    whole |= _REWARD_HEADS if saved.task_type != "SEQ_CLS" else set()

    def is_new(name: str) -> bool:
        module, is_lora_weight, _ = name.partition(".lora_")
        if is_lora_weight:
            return widened and not check_target_module_exists(saved, module)
        return bool(whole & {*name.split(".")})

    return is_new


def _keep_whole_modules_in_fp32(model: Any) -> None:
    """A reward head or trained embeddings. PEFT leaves them in the base's 16 bits, which round small updates away."""
    for name, module in model.named_modules():
        if ".modules_to_save." not in name:
            continue
        for weight in module.parameters(recurse=False):
            if weight.is_floating_point() and not is_sharded(weight):
                weight.data = weight.data.float()
        if isinstance(module, nn.Embedding):  # so that the layers round as they do for the reference
            dtype = model.get_submodule(name.partition(".modules_to_save.")[0]).original_module.weight.dtype
            module.register_forward_hook(lambda _, __, output, dtype=dtype: output.to(dtype))
