"""Which transformers class a checkpoint opens as, and where the parts of such a model are."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from detalign.common import private_api
from detalign.common.errors import InputError

# The classes that OpenRLHF has saved its reward models as.
_REWARD_CLASSES = {"RewardModel", "CriticModel", "LLMForSequenceRegression"}


def is_openrlhf_reward_model(config: Any) -> bool:
    return bool(_REWARD_CLASSES & set(config.architectures or []))


def is_classifier(config: Any) -> bool:
    names = config.architectures or []
    return is_openrlhf_reward_model(config) or any("SequenceClassification" in name for name in names)


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def auto_class(config: Any, reward: bool, text_only: bool = False) -> Any:
    """The Auto class that gives the publisher's own class. `AutoModelForCausalLM` would drop a vision tower."""
    kind, code = type(config), getattr(config, "auto_map", None) or {}
    if reward:
        if (
            kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
            or "AutoModelForSequenceClassification" in code
        ):
            return transformers.AutoModelForSequenceClassification
        raise InputError(
            f"transformers has no sequence classifier for {config.name_or_path}, of type `{config.model_type}`, so it "
            "cannot be a reward model. docs/models.md lists the families that can."
        )
    causal, multimodal = (
        mapping[kind].__name__ if kind in mapping else None
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    )
    if "AutoModelForCausalLM" in code or (causal and (text_only or causal in (config.architectures or []))):
        return transformers.AutoModelForCausalLM
    if multimodal or "AutoModelForImageTextToText" in code:
        return transformers.AutoModelForImageTextToText
    if causal:
        return transformers.AutoModelForCausalLM
    raise InputError(f"{config.name_or_path} is of type `{config.model_type}`. Name a causal language model.")


def empty_model(config: Any, reward: bool, trust_remote_code: bool = False) -> Any:
    """On the meta device, so it holds no numbers."""
    config = copy.deepcopy(config)
    if reward:
        config.num_labels = 1
    try:
        with torch.device("meta"), private_api.without_zero3():
            return auto_class(config, reward).from_config(config, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise InputError(f"Cannot open the model {config.name_or_path}: {str(error).splitlines()[0]}") from None


def name_of(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def around_embeddings(model: Any) -> list[nn.Module]:
    """The modules that hold the input embeddings, from the model inwards."""
    path = name_of(model, model.get_input_embeddings()).split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


def body_of(model: Any) -> Any:
    """What turns token ids into hidden states. Llama 4's `base_model` holds its head too."""
    head = model.get_output_embeddings()
    inside = (part for part in around_embeddings(model)[1:] if isinstance(part, PreTrainedModel))
    return next((part for part in inside if all(child is not head for child in part.children())), model.base_model)


def decoder_of(model: Any) -> Any:
    """The body without any vision or audio tower."""
    if not is_multimodal(model.config):
        return body_of(model)
    return [part for part in around_embeddings(model) if isinstance(part, PreTrainedModel)][-1]


def non_text_towers(model: Any) -> list[str]:
    """The names of the modules that text never passes through: towers, and their projectors."""
    if not is_multimodal(model.config):
        return []
    path = around_embeddings(model)
    used = [*path, model.get_output_embeddings(), getattr(model, "score", None)]
    beside = (child for part in path[: path.index(decoder_of(model))] for child in part.children())
    return [name_of(model, child) for child in beside if child not in used]


def untrainable_modules(model: Any) -> list[str]:
    """Those that text gives no gradient. A sparse attention's indexer only chooses keys."""
    return non_text_towers(model) + [name for name, _ in model.named_modules() if name.endswith(".indexer")]
