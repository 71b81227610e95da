"""The sizes of a model that decide its memory, read from a copy of it that holds no numbers."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from detalign.common.errors import InputError
from detalign.models.classes import decoder_of, empty_model
from detalign.models.forward import is_reward_model
from detalign.models.stages.stage_plan import layer_costs, layers_of, stage_bounds
from detalign.models.vision.sizes import VisionShape

FP32 = 4


class Linear(NamedTuple):
    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Shape:
    parameters: int
    layers: int
    layer_parameters: int
    """Of the largest layer."""
    embedding_parameters: int
    """Of the input embeddings and the vocabulary projection. Tied weights count once."""
    linears: tuple[Linear, ...]
    """What LoRA can adapt and bitsandbytes can quantize: neither the head nor fused experts."""
    vocabulary: int
    """0 for a reward model, which has no logits."""
    hidden: int
    queries: int
    keys: int
    """Like `queries`, the width of all heads together."""
    inner: int
    """The width of the feed-forward part that one token passes through."""
    inner_kept: int
    """How many tensors of that width its backward pass needs."""
    normed: int
    """The widths that one layer normalizes, summed."""
    experts_per_token: int
    layer_sizes: tuple[int, ...] = ()
    layer_costs: tuple[float, ...] = ()
    """By which pipeline stages are balanced."""
    vision: VisionShape | None = None

    def working_bytes(self, number_bytes: int, tp: int = 1) -> float:
        """A token's tensors that exist only while one layer runs, forward or backward."""
        return 3 * self.inner * number_bytes / tp + 4 * self.hidden * FP32

    def stages(self, count: int) -> Iterator["Shape"]:
        """Of what each pipeline stage holds."""
        head = self.vocabulary * self.hidden
        is_tied = self.embedding_parameters < 2 * head
        ends = {0: self.embedding_parameters - head * (not is_tied), count - 1: head}
        others = self.parameters - self.embedding_parameters - sum(self.layer_sizes)
        for stage, (start, end) in enumerate(itertools.pairwise(stage_bounds(self.layer_costs, head, count))):
            sizes, embeddings = self.layer_sizes[start:end], ends.get(stage, 0)
            yield replace(
                self,
                parameters=sum(sizes) + embeddings + others * (stage == 0),
                layers=len(sizes),
                layer_parameters=max(sizes),
                embedding_parameters=embeddings,
                linears=tuple(linear for linear in self.linears if start <= _layer_of(linear) < end),
                vocabulary=self.vocabulary * bool(embeddings),
            )

    def adapted(self, targets: str | tuple[str, ...]) -> list[Linear]:
        """By PEFT's rules: a string is a regular expression, and a list holds the ends of names."""
        if targets == "all-linear":
            return list(self.linears)
        if isinstance(targets, str):
            try:
                return [linear for linear in self.linears if re.fullmatch(targets, linear.name)]
            except re.error as error:
                raise InputError(f"`lora.target_modules` is no regular expression ({error}). Give a list.") from None
        return [linear for linear in self.linears if f".{linear.name}".endswith(tuple(f".{end}" for end in targets))]


def shape_of(config: Any, reward: bool, trust_remote_code: bool = False) -> Shape:
    return shape_of_model(empty_model(config, reward, trust_remote_code))


def shape_of_model(model: Any) -> Shape:
    text = model.config.get_text_config()
    layers = layers_of(model)
    layer = max(layers, key=_count, default=model)
    ends = {model.get_input_embeddings().weight}
    if head := model.get_output_embeddings():
        ends.add(head.weight)

    hidden, heads = text.hidden_size, _first(text, "num_attention_heads") or 1
    width = _first(text, "head_dim") or hidden // heads
    queries, keys = heads * width, (_first(text, "num_key_value_heads") or heads) * width
    experts = _first(text, "num_experts_per_tok")
    dense = _first(text, "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size") or 4 * hidden
    expert = _first(text, "moe_intermediate_size") or dense
    shared = _first(text, "shared_expert_intermediate_size") or _first(text, "n_shared_experts") * expert
    gated = any(re.search(r"gate|\bw3\b", name) for name, _ in layer.named_parameters())
    stepwise = getattr(text, "activation_function", getattr(text, "hidden_act", "")) == "gelu_new"  # not one kernel
    norms = [name for name, module in layer.named_modules() if "Norm" in type(module).__name__]
    return Shape(
        parameters=_count(model),
        layers=text.num_hidden_layers,
        layer_parameters=_count(layer),
        embedding_parameters=sum(weight.numel() for weight in ends),
        linears=tuple(_linears(model)),
        vocabulary=0 if is_reward_model(model) else text.vocab_size,
        hidden=hidden,
        queries=queries,
        keys=keys,
        inner=experts * expert + shared if experts else dense,
        inner_kept=1 + 2 * gated + 3 * stepwise,
        normed=sum(queries if "q_norm" in name else keys if "k_norm" in name else hidden for name in norms),
        experts_per_token=experts,
        layer_sizes=tuple(map(_count, layers)),
        layer_costs=tuple(layer_costs(layers, text)),
        vision=VisionShape.of(model),
    )


def _layer_of(linear: Linear) -> int:
    return next((int(part) for part in linear.name.split(".") if part.isdigit()), 0)


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _first(config: Any, *names: str) -> int:
    """The largest of any layer, where the layers differ."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    sizes = ([size for layer in layers if isinstance(size := getattr(layer, name, None), int)] for name in names)
    return max(next(filter(None, sizes), [0]))


def _linears(model: Any) -> list[Linear]:
    body = set(decoder_of(model).modules())
    return [
        Linear(name, *(module.weight.shape if isinstance(module, Conv1D) else reversed(module.weight.shape)))
        for name, module in model.named_modules()
        if module in body and isinstance(module, torch.nn.Linear | Conv1D)
    ]
