"""Opens a model's weights, sharded as they are read where the placement asks for it."""

import copy
import functools
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.distributed import DistributedConfig

from detalign.common import private_api
from detalign.common.errors import InputError
from detalign.common.library_logs import without_log
from detalign.common.terminal import notice, warn
from detalign.models.adapters.lora_sum import round_lora_sums_once
from detalign.models.adapters.saved_adapter import embedding_rows
from detalign.models.classes import auto_class, empty_model, is_classifier
from detalign.models.completeness import is_in_head, listed, require_complete, unused_weights
from detalign.models.forward import accept_batches, transformer_of
from detalign.models.loading.opening import Opened, cannot_open
from detalign.models.loading.quantization import keep_training_kernels, published_method, quantization_config
from detalign.models.loading.reward_head import find_head, initialize_head, install_head, value_head_file
from detalign.models.loading.rounded_copy import rounded_copy
from detalign.models.loading.stored_weights import StoredWeights
from detalign.models.stages.stage import Stage
from detalign.models.stages.stage_plan import plan_stages
from detalign.models.vision.encoder import ImageEncoder, feature_function
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.distributed.shards import gathered


def load_base(
    opened: Opened,
    placement: Placement,
    quantization: str | None = None,
    read: bool = True,
    training: bool = False,
    text_only: bool = False,
) -> Any:
    """The model without its adapter, as the class that was published, or with `text_only` without its towers.

    A reward model may lack its head only for `training` or an adapter to supply: `new_weights` names what it lacks.
    Without `read` the weights are random, for a caller that is about to overwrite them.
    """
    source, config = opened.source, _config_to_build(opened, training)
    options = _options(opened, placement, quantization)
    # cuDNN's attention plans anew for each shape, and is reported to corrupt decoding (pytorch#193893) and to give NaN
    # gradients under a mask (pytorch#196678).
    torch.backends.cuda.enable_cudnn_sdp(False)
    if read:
        if dtype := placement.stochastic_dtype:
            source = ranks.local_rank_zero_first(lambda: rounded_copy(opened.source, dtype))
        # First, because in an outage transformers would say that the model has no weights.
        stored = StoredWeights(source)
        model, report = _read(replace(opened, source=source, config=config), stored, placement, options, text_only)
        model.new_weights = _account_for_weights(model, opened, stored, report, training)
    else:  # an Auto class insists on a path
        kind = type(empty_model(config, opened.is_reward_model))
        model, _ = _from_pretrained(opened, None, options | {"config": config, "state_dict": {}}, kind)
        model.new_weights = set()
    model.stochastic_dtype = placement.stochastic_dtype
    if placement.split.sharding == "zero3":
        private_api.forget_unused_conversions(model, stored.names if read else None)
    grow_embeddings(model, len(opened.tokenizer), opened.source.adapter)
    if opened.tokenizer.pad_token_id is not None:  # a reward model finds the end of a padded row by it
        model.config.get_text_config().pad_token_id = opened.tokenizer.pad_token_id
    keep_training_kernels(model)
    if placement.split.tp > 1:
        _sum_each_gradient_once(model, placement.split.tp)
    private_api.hide_tensor_parallelism(model)
    return model


def _sum_each_gradient_once(model: Any, tp: int) -> None:
    """For weights such as Qwen3's `q_norm`, whose whole gradient transformers sums over the ranks after each backward
    pass. What earlier micro-batches left there is a sum already, and would be multiplied by `tp` each time."""

    def split_earlier(weight: torch.Tensor, _: torch.Tensor) -> None:
        if weight.grad is not None:
            weight.grad /= tp

    for name, module in model.named_modules():
        if model.tp_plan.get(re.sub(r"\.\d+\.", ".*.", name)) == "replicated_with_grad_allreduce":
            for weight in module.parameters(recurse=False):
                weight.register_hook(functools.partial(split_earlier, weight))


def make_runnable(model: Any, placement: Placement) -> Any:
    """The last step of loading, once an adapter is in place. The model then computes as it does in every trial."""
    accept_batches(model)
    if placement.split.uses_dtensors:
        private_api.share_tied_shards(model)
    if feature_function(inner := transformer_of(model)):
        inner.image_encoder = ImageEncoder(inner, placement)
    round_lora_sums_once(model, placement)
    return model


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or "jitter" in name or name == "layerdrop"):
                setattr(module, name, 0.0)


def _config_to_build(opened: Opened, training: bool) -> Any:
    config, name = copy.deepcopy(opened.config), opened.source.base_name
    if not opened.is_reward_model and is_classifier(config):
        raise InputError(f"{name} is a reward model, and writes no text. Name a causal language model.")
    if opened.is_reward_model:
        if training and not opened.source.adapter and is_classifier(config) and config.num_labels != 1:
            warn(f"{name} has a head for {config.num_labels} classes. A new scalar head replaces it.")
        config.num_labels, config.problem_type = 1, None
    return config


def _options(opened: Opened, placement: Placement, quantization: str | None) -> dict[str, Any]:
    """For `from_pretrained`."""
    split = placement.split
    options: dict[str, Any] = {"dtype": placement.weights_dtype, "ignore_mismatched_sizes": True}
    options["use_kernels"] = False  # on CUDA, transformers would fetch unpinned code from the Hub and run it
    if split.uses_dtensors:
        options["distributed_config"] = DistributedConfig(
            tp_size=split.tp,
            fsdp_size=ranks.count() // split.tp,
            fsdp_cpu_offload=split.offload and placement.device.type != "cpu",
            fsdp_mixed_precision=placement.compute_dtype == torch.bfloat16,
        )
    elif split.sharding != "zero3":  # there transformers finds DeepSpeed's settings, and shards each weight as made
        options["device_map"] = {"": placement.device}
    if quantized := quantization_config(opened.config, quantization, placement):
        options["quantization_config"] = quantized
    if opened.attention:
        options["attn_implementation"] = _installed(opened.attention)
    return options


def _installed(attention: str) -> str:
    """In place of a missing FlashAttention, transformers would fetch one from the Hub."""
    version = re.fullmatch(r"flash_attention_(\d)", attention)
    is_available = version and getattr(transformers.utils, f"is_flash_attn_{version[1]}_available", None)
    if is_available and not is_available():
        raise InputError(
            f"`model_kwargs.attn_implementation` is {attention}, which is not installed or cannot run here. Remove "
            "the key, since packed training uses torch's own FlashAttention, or install that package."
        )
    return attention


def _read(
    opened: Opened, stored: StoredWeights, placement: Placement, options: dict[str, Any], text_only: bool
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report on its weights, which is the same on all ranks."""
    source, config, reward, trust = opened.source, opened.config, opened.is_reward_model, opened.trust_remote_code
    options = options | {"config": config, "revision": source.revision, "trust_remote_code": trust}
    load = functools.partial(_from_pretrained, opened, source.weights, options)
    is_quantized = published_method(config)
    if group := placement.pipeline_group:
        plan = plan_stages(config, reward, group.size, len(opened.tokenizer), trust)
        model, report = Stage(plan, group, placement.weights_dtype, placement.device).load(load)
        for key in ("missing_keys", "mismatched_keys"):  # so that all stages agree on the faults and on a new head
            report[key] = set().union(*ranks.gather(set(report[key])))
    else:
        model, report = load(auto_class(config, reward, text_only))
    if (placement.split.sharding == "zero3" or group) and not is_quantized:
        report["unexpected_keys"] = unused_weights(model, stored.names)
    return model, report


def _from_pretrained(opened: Opened, path: str | None, options: dict[str, Any], loader: Any) -> Any:
    try:
        # The caller reads the report. The seed is for a new head, which every run must draw alike.
        with (
            without_log("transformers.modeling_utils", "LOAD REPORT"),
            without_log("transformers.modeling_utils", "This checkpoint seem corrupted"),
            torch.random.fork_rng([]),
        ):
            torch.default_generator.manual_seed(0)
            return loader.from_pretrained(path, output_loading_info=True, **options)
    except RuntimeError as error:  # ZeRO-3 raises what is otherwise in the report
        if not (misshapen := re.findall(r"size mismatch for (\S+):", str(error))):
            raise
        raise InputError(
            f"These weights of {opened.source.base_name} have another shape than its config gives: {listed(misshapen)}."
        ) from None
    except (ImportError, OSError, ValueError) as error:
        raise cannot_open(opened.source, error, opened.how_to_trust) from None


def _account_for_weights(
    model: Any, opened: Opened, stored: StoredWeights, report: dict[str, Any], training: bool
) -> set[str]:
    """Refuses a model that was read in part. Returns the names of a reward head that has yet to be filled."""
    source = opened.source
    missing, unused = set(report["missing_keys"]), set(report["unexpected_keys"])
    misshapen = {name for name, *_ in report["mismatched_keys"]}
    if not opened.is_reward_model:
        # PPO trains a value head beside the language model, which does not read it.
        value_head = {name for name in unused if name.startswith("v_head.")}
        if beside := listed(value_head) or value_head_file(source):
            warn(f"{source.base_name} is opened as a language model, so its value head is not used: {beside}.")
        require_complete(model, source.base_name, missing, unused - value_head, misshapen)
        return set()
    if head := find_head(source, model.config, stored):
        install_head(model, head, with_bias=not (training or source.is_reward_adapter))
        missing, unused = missing - {"score.weight"}, unused - head.names
        if training and head.bias is not None:
            notice("The bias of the reward head is dropped, since it shifts all scores alike.")
    # The reward head replaces that of the task that the checkpoint was trained for.
    if head or training or source.adapter:
        old_head = {name for name in unused if is_in_head(model, name)}
        if training and (others := [name for name in old_head if "lm_head" not in name]):
            notice(f"A reward model has no use for {listed(others)} of {source.base_name}.")
        unused -= old_head
    new = {name for name in missing | misshapen if is_in_head(model, name)} if training or source.adapter else set()
    require_complete(model, source.base_name, missing - new, unused, misshapen - new)
    if "score.weight" in new:
        initialize_head(model.score.weight)
    return new


def grow_embeddings(model: Any, tokens: int, adapter: Path | None = None) -> None:
    """New rows start at the mean of the old, so that a new token begins as an unlikely one, on every rank alike."""
    rows = model.config.get_text_config().vocab_size
    if tokens <= rows:
        return
    if model.is_distributed_loading_by_transformers:
        raise InputError(
            f"The tokenizer has {tokens - rows} tokens that the model lacks, and embeddings cannot grow under FSDP2 or "
            "`tp_size`. Use deepspeed_configs/zero3.json, or start from a model that has the tokens."
        )
    if adapter:  # its author may have rounded the size up
        tokens = max(tokens, embedding_rows(adapter))
    notice(f"Growing the embeddings from {rows} to {tokens} tokens.")
    model.resize_token_embeddings(tokens, mean_resizing=False)
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    with gathered(list({id(p): p for layer in layers for p in layer.parameters()}.values()), modify=True) as wholes:
        for whole in wholes:
            whole[rows:] = whole[:rows].mean(0, dtype=torch.float32)
