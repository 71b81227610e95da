"""Opens a model's weights, sharded as they are read where the placement asks for it."""

from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.distributed import DistributedConfig

from detalign import private_api
from detalign.config.sections import ModelKwargs
from detalign.distributed import ranks
from detalign.distributed.placement import Placement, local_device
from detalign.distributed.shards import gathered
from detalign.errors import InputError
from detalign.library_logs import without_log
from detalign.sources import ModelSource
from detalign.terminal import notice, warn


def load_config(source: ModelSource, kwargs: ModelKwargs) -> Any:
    try:
        return AutoConfig.from_pretrained(
            source.weights, revision=source.revision, trust_remote_code=kwargs.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise _cannot_open(source, error) from None


def _cannot_open(source: ModelSource, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(
            f"{source.base_name} runs code of its own. To allow it, set `model_kwargs.trust_remote_code`."
        )
    return InputError(f"Cannot open the model {source.base_name}: {str(error).splitlines()[0]}")


def is_classifier(config: Any) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or [])


def _placement_options(placement: Placement, quantization: str | None) -> dict[str, Any]:
    if quantization:
        config = BitsAndBytesConfig(
            load_in_8bit=quantization == "int8",
            load_in_4bit=quantization == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=placement.compute_dtype,
        )
        return {"quantization_config": config, "device_map": {"": placement.device}}
    if placement.split.uses_dtensors:
        split = placement.split
        sharded = DistributedConfig(
            tp_size=split.tp,
            fsdp_size=ranks.count() // split.tp,
            fsdp_cpu_offload=split.offload and placement.device.type != "cpu",
            fsdp_mixed_precision=placement.compute_dtype == torch.bfloat16,
        )
        return {"distributed_config": sharded}
    # Under ZeRO-3 transformers finds the DeepSpeed settings by itself, and shards each weight as it is made.
    return {} if placement.split.sharding == "zero3" else {"device_map": {"": placement.device}}


def load_weights(
    source: ModelSource,
    reward: bool,
    placement: Placement,
    kwargs: ModelKwargs,
    quantization: str | None = None,
    read: bool = True,
) -> Any:
    """The model without its adapter. A reward model whose checkpoint has no scalar head gets a new one.

    Without `read` the weights are random, for a caller that is about to overwrite them.
    """
    config = load_config(source, kwargs)
    if not reward and is_classifier(config):
        raise InputError(f"{source.base_name} is a reward model, and writes no text. Name a causal language model.")
    if reward:
        if is_classifier(config) and config.num_labels != 1:
            warn(f"{source.base_name} has a head for {config.num_labels} classes. A new scalar head replaces it.")
        config.num_labels, config.problem_type = 1, None
    options = _placement_options(placement, quantization)
    if kwargs.attn_implementation:
        options["attn_implementation"] = kwargs.attn_implementation
    loader: Any = AutoModelForSequenceClassification if reward else AutoModelForCausalLM
    if not read:  # an Auto class insists on a path
        loader = (MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if reward else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
        options["state_dict"] = {}
    try:
        # A new reward head always shows up in the report. Any other missing weight is an error below.
        with (
            without_log("transformers.modeling_utils", "LOAD REPORT"),
            without_log("transformers.modeling_utils", "This checkpoint seem corrupted"),
        ):
            model, report = loader.from_pretrained(
                source.weights if read else None,
                config=config,
                revision=source.revision,
                dtype=placement.weights_dtype,
                trust_remote_code=kwargs.trust_remote_code,
                ignore_mismatched_sizes=reward,
                output_loading_info=True,
                **options,
            )
    except (OSError, ValueError) as error:
        raise _cannot_open(source, error) from None
    absent = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])} if read else set()
    in_body = {key for key in absent if key.startswith(f"{model.base_model_prefix}.") and "pooler" not in key}
    if lacking := sorted(in_body if reward else absent):
        raise InputError(f"{source.base_name} lacks {len(lacking)} weights, such as {lacking[0]}. Name a whole model.")
    _keep_training_kernels(model)
    private_api.hide_tensor_parallelism(model)
    if "score.weight" in absent:
        _initialize_head(model.score.weight)
    return model


def _keep_training_kernels(model: nn.Module) -> None:
    """On the CPU bitsandbytes takes other kernels in evaluation mode, which the probe and the reference are in."""
    for layer in model.modules():
        if type(layer).__name__ == "Linear8bitLt":  # that one rounds activations
            layer.train()
            vars(layer)["train"] = lambda mode=True: None
        elif hasattr(layer, "support_avx512bf16_for_cpu"):  # and this one stays for good, with no backward pass
            vars(layer)["support_avx512bf16_for_cpu"] = False


def _initialize_head(weight: nn.Parameter) -> None:
    """Small, so that training starts from no preference, and the same however the model is sharded."""
    with gathered([weight], modify=True) as (whole,):
        whole.copy_(torch.randn(whole.shape, generator=torch.Generator().manual_seed(0)) / (whole.shape[1] + 1))


def grow_embeddings(model: Any, tokens: int) -> None:
    """New rows start at the mean of the old, so that a new token begins as an unlikely one, on every rank alike."""
    rows = model.config.get_text_config().vocab_size
    if tokens <= rows:
        return
    if model.is_distributed_loading_by_transformers:
        raise InputError(
            f"The tokenizer has {tokens - rows} tokens that the model lacks, and embeddings cannot grow under FSDP2 or "
            "`tp_size`. Use deepspeed_configs/zero3.json, or start from a model that has the tokens."
        )
    notice(f"Growing the embeddings from {rows} to {tokens} tokens.")
    model.resize_token_embeddings(tokens, mean_resizing=False)
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    with gathered(list({id(p): p for layer in layers for p in layer.parameters()}.values()), modify=True) as wholes:
        for whole in wholes:
            whole[rows:] = whole[:rows].mean(0, dtype=torch.float32)


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or "jitter" in name or name == "layerdrop"):
                setattr(module, name, 0.0)


def load_for_inference(
    source: ModelSource,
    reward: bool,
    quantization: str | None = None,
    trust_remote_code: bool = False,
    use_cpu: bool = False,
) -> Any:
    """A whole model on one device, with its adapter applied."""
    where = local_device(use_cpu)
    precision = torch.bfloat16 if where.type == "cuda" else torch.float32
    kwargs = ModelKwargs(trust_remote_code=trust_remote_code)
    model = load_weights(source, reward, Placement(where, precision, precision), kwargs, quantization)
    tokenizer = AutoTokenizer.from_pretrained(
        source.tokenizer, revision=source.tokenizer_revision, trust_remote_code=trust_remote_code
    )
    grow_embeddings(model, len(tokenizer))
    if tokenizer.pad_token_id is not None:
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return (PeftModel.from_pretrained(model, source.adapter) if source.adapter else model).eval()
