"""Every use of another library's private names. tests/common/test_private_api.py fails when one of them moves.

Each function imports its library when it is called.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


def decay_parameter_names(model: Any) -> set[str]:
    """The parameters to which transformers applies weight decay. The method reads nothing from its Trainer."""
    from transformers import Trainer

    return set(Trainer.get_decay_parameter_names(None, model))


def hide_tensor_parallelism(model: Any) -> None:
    """The model splits its own matrices. Libraries that saw its `tp_size` would split or gather them again."""
    model._tp_size = None


def share_tied_shards(model: Any) -> None:
    """FSDP2 pads an uneven shard with a copy for each module that holds the weight, and only the last is updated.

    So tied embeddings whose rows the ranks do not divide would go on being read as they were at the start.
    """
    from torch.distributed.fsdp import FSDPModule

    groups = (part._get_fsdp_state()._fsdp_param_group for part in model.modules() if isinstance(part, FSDPModule))
    first: dict[int, Any] = {}
    for held in (held for group in groups if group for held in group.fsdp_params):
        weight = getattr(held._module_info.module, held._module_info.param_name)
        if (other := first.setdefault(id(weight), held)) is not held:
            other.reset_sharded_param()
            held._sharded_param_data = other._sharded_param_data


def weights_skipped_by(model: Any) -> list[str]:
    """Patterns for the weights of a checkpoint that transformers leaves out of both the model and its report."""
    return list(model._keys_to_ignore_on_load_unexpected or [])


def onednn_packed(weight: Any) -> Any:
    """A copy in the layout that oneDNN multiplies in."""
    import torch

    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 64)


def onednn_linear(states: Any, weight: Any, bias: Any = None) -> Any:
    """The public way, through `to_mkldnn`, copies the states and the result, and takes no packed weight."""
    import torch

    weight = weight if weight.is_mkldnn else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(states.contiguous(), weight, bias, "none", [], "")


def weights_not_saved_by(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or [])


def weights_kept_in_fp32_by(model: Any, dtype: Any) -> list[str]:
    """Parts of the names of those that transformers loads in fp32 though it is asked for `dtype`."""
    return list(model._get_dtype_plan(dtype))


def as_plain_shards(state: Any) -> Any:
    """With each strided DTensor made a plain shard, since a distributed checkpoint would misplace its parts."""
    from transformers.distributed.checkpoint import _redistribute_state_dict

    return _redistribute_state_dict(state)


def _renamed(model: Any, rules: list[Any], stored: list[str]) -> dict[str, str]:
    """Each rule notes whether it matched."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    kinds = [[rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)]
    own = model.state_dict()
    renamed = {name: rename_source_key(name, *kinds, model.base_model_prefix, own)[0] for name in stored}
    return {name: name if target not in own and name in own else target for name, target in renamed.items()}


def loaded_names(model: Any, stored: list[str]) -> dict[str, str]:
    """The weight of the model that each one of a checkpoint goes into."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return _renamed(model, get_model_conversion_mapping(model), stored)


def forget_unused_conversions(model: Any, stored: list[str] | None) -> None:
    """Saving undoes each renaming of the load. Under ZeRO-3 transformers counts those that matched no weight too.

    Without `stored`, the model is saved under its family's usual names.
    """
    rules = getattr(model, "_weight_conversions", None) or []
    _renamed(model, rules, stored or [])
    model._weight_conversions = [rule for rule in rules if rule.was_used()] if stored and rules else None


@contextlib.contextmanager
def peft_without_needless_imports() -> Iterator[None]:
    """PEFT imports bitsandbytes to ask whether a layer is one of its. None can be, unless it is imported already."""
    from unittest import mock

    def is_imported() -> bool:
        return sys.modules.get("bitsandbytes") is not None

    with mock.patch.multiple("peft.tuners.lora.model", is_bnb_available=is_imported, is_bnb_4bit_available=is_imported):
        yield


def set_default_group_timeout(timeout: Any) -> None:
    """A new process group does not inherit the first one's, and DeepSpeed and device meshes pass none."""
    from torch.distributed import distributed_c10d

    vars(distributed_c10d).update(default_pg_timeout=timeout, default_pg_nccl_timeout=timeout)


def sequence_all_to_all() -> Callable[..., Any]:
    """DeepSpeed Ulysses' exchange between ranks, with its backward pass."""
    from deepspeed.sequence.layer import _SeqAllToAll

    return _SeqAllToAll.apply


def skip_deepspeed_op_probe() -> None:
    """DeepSpeed would probe all its ops, for seconds, only to decide on a two-minute compile for CPU ranks."""
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}


@contextlib.contextmanager
def loading_universal_checkpoint(engine: Any) -> Iterator[None]:
    """DeepSpeed takes this from its config alone, where it would hold for the engine's whole life."""
    before, engine._config.load_universal_checkpoint = engine.load_universal_checkpoint(), True
    try:
        yield
    finally:
        engine._config.load_universal_checkpoint = before


@contextlib.contextmanager
def without_zero3() -> Iterator[None]:
    """transformers shards every model that it loads while a ZeRO-3 config is alive, and offers no way to ask not."""
    from transformers.integrations import deepspeed

    alive = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = alive


def attention_of(model: Any) -> str:
    """The name of the attention function that a transformers model uses now."""
    return model.config._attn_implementation


def compile_chat_template(template: str) -> Any:
    """The Jinja template, with the sandbox and the filters that `apply_chat_template` gives it."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(template)


def maybe_mark_dynamic(tensor: Any, dimensions: int | list[int]) -> None:
    """Asks `torch.compile` to treat these sizes as symbolic from the first call."""
    import torch._dynamo

    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)


def with_recompile_limit(compiled: Callable[..., Any], limit: int) -> Callable[..., Any]:
    """For this function alone. In torch 2.11, `torch.compile` has no argument for it."""
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=limit)(compiled)


def disable_duck_shapes() -> None:
    """Stops `torch.compile` from assuming that two sizes which are equal at first stay equal."""
    from torch.fx.experimental import _config

    _config.use_duck_shape = False


def experiment_config(trial: Any) -> dict[str, Any]:
    """From Determined's `TrialInfo`."""
    return trial._config


def report_checkpoint(core: Any, uuid: str, sizes: dict[str, int], step: int) -> None:
    """Tells the master of a checkpoint that was uploaded without the Core API."""
    core.checkpoint._report_checkpoint(uuid, sizes, {"steps_completed": step})
