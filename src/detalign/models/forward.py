"""Makes a model take a Batch: `model(request=...)` returns a log-prob for each target, or a reward for each answer.

This runs inside the model's own forward, and the projection inside its head's, because that is where DDP, ZeRO-3 and
FSDP attach the hooks that gather weights and reduce gradients. Called in any other way the model behaves as before,
except that its logits are not rounded to 16 bits.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from detalign.common import private_api
from detalign.data.packing.batch import Batch
from detalign.models.attention.interface import AttentionTrace, Packing
from detalign.models.attention.kernel import Kernel
from detalign.models.classes import body_of, decoder_of
from detalign.models.head import Head, chunked_head, read_log_softmax
from detalign.models.mixers import accept_packed_rows
from detalign.models.projection import fp32_linear
from detalign.models.stages.stage import stage_of
from detalign.models.vision.showing import ShownImages
from detalign.runtime.distributed.sequence_parallel import SequenceGroup


@dataclass(frozen=True)
class BatchLayout:
    kernel: Kernel | None = None
    """The attention of the packed layout. None for the padded one, which keeps the model's own."""
    own_head: bool = False
    """Padded, and through the model's unchanged forward: for a head that is more than one projection."""
    fallback: str | None = None
    """Why it is padded, unless the user asked for that."""
    required: bool = field(default=False, compare=False)
    """Whether the user asked for packing, which images then may not undo."""

    @property
    def packed(self) -> bool:
        return self.kernel is not None


class Request:
    """One forward pass. Not a dataclass, for the reason that Batch is not."""

    def __init__(
        self,
        batch: Batch,
        layout: BatchLayout,
        autocast: torch.dtype | None,
        head: Head,
        router_loss: bool,
        sequence_group: SequenceGroup | None,
        trace: AttentionTrace | None,
    ) -> None:
        self.batch, self.layout, self.autocast, self.head = batch, layout, autocast, head
        self.router_loss, self.sequence_group, self.trace = router_loss, sequence_group, trace


def transformer_of(model: nn.Module) -> Any:
    """The transformers model inside any wrappers."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def is_reward_model(model: nn.Module) -> bool:
    return "SequenceClassification" in type(transformer_of(model)).__name__


def has_virtual_tokens(model: nn.Module) -> bool:
    """Whether it is a PEFT model with a tuned prompt or prefix, which only PEFT's own forward adds."""
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def _head(model: Any) -> Any:
    return getattr(model, "score", None) if is_reward_model(model) else model.get_output_embeddings()


def _copies(head: Any) -> list[Any]:
    """The head, with PEFT's trained copy if it has one."""
    return [head.original_module, *head.modules_to_save.values()] if hasattr(head, "modules_to_save") else [head]


def _is_projection(module: Any) -> bool:
    return isinstance(module, nn.Linear) and module.weight.is_floating_point()


def has_plain_head(model: nn.Module) -> bool:
    head, stage = _head(transformer_of(model)), stage_of(transformer_of(model))
    if stage and not stage.group.is_last:
        return True
    return head is not None if is_reward_model(model) else all(map(_is_projection, _copies(head)))


def accept_batches(model: nn.Module) -> None:
    inner = transformer_of(model)
    if stage := stage_of(inner):
        stage.drop_other_stages(inner)
    inner.forward = _with_request(inner, body_of(inner), inner.forward)
    accept_packed_rows(decoder_of(inner))
    head = None if stage and not stage.group.is_last else _head(inner)
    for projection in filter(_is_projection, _copies(getattr(head, "base_layer", head))):  # LoRA may wrap the head
        projection.forward = _with_targets(projection, projection.forward)


def compile_layers(model: nn.Module, backend: str | None, mode: str | None) -> None:
    """Layer by layer and with a symbolic length, so that one compilation serves all layers and all rows."""
    # Otherwise a first row that happens to be as long as the model is wide ties the two sizes together.
    private_api.disable_duck_shapes()
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.compile(dynamic=True, backend=backend or "inductor", mode=mode)


def _with_targets(projection: nn.Linear, plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(hidden: Tensor, targets: Tensor | None = None, head: Head | None = None) -> Tensor:
        if targets is None or head is None:
            rounds = torch.is_autocast_enabled(hidden.device.type) or hidden.dtype != torch.float32
            whole = not isinstance(projection.weight, DTensor)
            return fp32_linear(hidden, projection.weight, projection.bias) if rounds and whole else plain(hidden)
        # Tensor parallelism splits the vocabulary. One gathered weight is smaller than gathered logits.
        weight, bias = (p.full_tensor() if isinstance(p, DTensor) else p for p in (projection.weight, projection.bias))
        return chunked_head(hidden, weight, bias, targets, head)

    return forward


def _with_request(model: Any, body: nn.Module, plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)  # generate() reads the signature
    def forward(*args: Any, request: Request | None = None, shown: ShownImages | None = None, **kwargs: Any) -> Any:
        if shown:
            with shown.in_pass(
                np.arange(kwargs["input_ids"].numel()).reshape(kwargs["input_ids"].shape), False
            ) as more:
                return plain(*args, **kwargs | more)
        if request is None:
            return plain(*args, **kwargs)
        with torch.autocast(request.batch.input_ids.device.type, request.autocast, enabled=bool(request.autocast)):
            return _score(model, body, plain, request)

    return forward


def _score(model: Any, body: nn.Module, plain: Callable[..., Any], request: Request) -> dict[str, Tensor]:
    batch, group = request.batch, request.sequence_group
    mine = group.my_tokens(batch.computed_tokens) if group else slice(0, batch.computed_tokens)
    passes: list[dict[str, Any]]
    if batch.row and batch.position_ids is not None and (kernel := request.layout.kernel):
        packing = Packing(batch.row, kernel, group, request.trace, batch.spare_padding)
        passes = [
            {"input_ids": batch.input_ids[:, mine], "position_ids": batch.position_ids[:, mine], "packing": packing}
        ]
    else:
        padded = zip(batch.by_pass(batch.input_ids), batch.by_pass(batch.uses), strict=True)
        passes = [{"input_ids": ids, "attention_mask": mask} for ids, mask in padded]
    options = {"use_cache": False} | ({"output_router_logits": True} if request.router_loss else {})

    reward = is_reward_model(model)
    indices = batch.last_indices if reward else batch.predictors
    here = np.flatnonzero((mine.start <= indices) & (indices < mine.stop))

    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(batch.input_ids.device, non_blocking=True)

    def at_indices(states: list[Tensor]) -> Tensor:
        return _joined([part.flatten(0, 1) for part in states]).index_select(0, tensor(indices[here] - mine.start))

    outputs, shown, start = [], ShownImages(model, batch.images, batch.input_ids.device), mine.start
    for inputs in passes:
        tokens = np.arange(start, start := start + inputs["input_ids"].numel()).reshape(inputs["input_ids"].shape)
        with shown.in_pass(tokens, request.layout.packed) as of_images:
            outputs.append((plain if request.layout.own_head else body)(**inputs | of_images, **options))
    if (stage := stage_of(model)) and not stage.group.is_last:
        return {"values": torch.zeros(1 if reward else request.head.rows, len(indices), device=batch.input_ids.device)}
    states = [output.logits if request.layout.own_head else output[0] for output in outputs]
    if request.head.states_only:
        return {"values": at_indices(states)}
    if reward and request.layout.own_head:  # a score for each sequence, in the order of the passes
        values = _joined(states).float().index_select(0, tensor(indices.argsort().argsort())).T
    elif reward:
        values = model.score(at_indices(states)).float().T
    elif request.layout.own_head:
        log_probs = (at_indices(states).float() / request.head.temperature).log_softmax(1)
        values = read_log_softmax(log_probs, tensor(batch.target_ids), request.head)
    else:
        head = request.head.with_rules_of(model.config.get_text_config())
        values = model.get_output_embeddings()(at_indices(states), targets=tensor(batch.target_ids[here]), head=head)
    if group:
        values = group.sum(values.new_zeros(len(values), len(indices)).index_copy(1, tensor(here), values))

    result = {"values": values}
    # A family with experts may have dense members, whose config still has a coefficient.
    if request.router_loss and outputs[0].get("router_logits"):
        logits = tuple(map(_joined, zip(*(output.router_logits for output in outputs), strict=True)))
        experts_per_token = model.config.get_text_config().num_experts_per_tok
        # A shared token counts once for each sequence that holds it, as it would in the padded layout.
        result["router_loss"] = load_balancing_loss_func(logits, logits[0].shape[-1], experts_per_token, batch.uses)
    return result


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
