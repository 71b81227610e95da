"""Finds the fastest layout that is exact for a model and can run here, by trying each on a few tokens."""

import dataclasses
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from detalign.common.errors import InputError
from detalign.common.terminal import notice
from detalign.methods.records import Answer, Example
from detalign.models.attention import choice
from detalign.models.attention.check import kernel_failure, summary_of
from detalign.models.attention.dense import Dense
from detalign.models.attention.interface import AttentionTrace
from detalign.models.attention.kernel import AttentionLayer, Kernel
from detalign.models.classes import decoder_of
from detalign.models.forward import BatchLayout, has_plain_head
from detalign.models.mixers import find_mixers
from detalign.models.rounding import RoundingBaseline, is_int8
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks

_NOT_EXACT = "packing is not exact for this model"
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "indexed_attention", "hybrid"}
_OTHER_LAYERS = {"linear_attention", "conv", "mlp", "moe"}


def choose_layout(
    scorer: Scorer, packing: Literal["auto"] | bool, max_length: int, training: bool, kernel: str = "auto"
) -> BatchLayout:
    """Switches the scorer to its layout, which is the same on every rank. All ranks must call it."""
    with scorer.evaluating():
        layout = _fastest(scorer, packing is not False, max_length, training, kernel)
    if layout.fallback and (packing is True or scorer.placement.sequence_group):
        fix = "Set `packing: auto`" if packing is True else "Remove `sp_size`, which needs it,"
        raise InputError(f"The packed layout cannot be used, since {layout.fallback}. {fix} to train padded.")
    if layout.fallback:
        notice(f"Using the padded layout, since {layout.fallback}.")
    layout = dataclasses.replace(layout, required=packing is True)
    scorer.use(layout)
    return layout


def _fastest(scorer: Scorer, packing: bool, max_length: int, training: bool, name: str) -> BatchLayout:
    if scorer.is_reward_model and not hasattr(scorer.transformer, "score"):
        return BatchLayout(
            own_head=True, fallback=f"{_NOT_EXACT}: it is an encoder, whose prompt attends to the answer"
        )
    own = RoundingBaseline(scorer, lambda: _score(scorer, BatchLayout(own_head=True)))
    if not (
        all(ranks.gather(has_plain_head(scorer.model))) and own.difference(_score(scorer, BatchLayout())).is_rounding
    ):
        reason = "its head is more than one projection, so the model's own forward runs, with full logits"
        return BatchLayout(own_head=True, fallback=f"{_NOT_EXACT}: {reason}")
    if not packing:
        return BatchLayout()
    trace = AttentionTrace()
    if inexact := _why_not_exact(scorer, own, max_length, trace):
        return BatchLayout(fallback=f"{_NOT_EXACT}: {inexact}")

    dropout = _attention_dropout(scorer.transformer) if training else 0.0
    layers = [dataclasses.replace(x, options=dataclasses.replace(x.options, dropout=dropout)) for x in trace.layers]
    failures: dict[str, str] = {}
    for kernel in choice.kernels_for(scorer.placement.device, name):
        if not (failure := _why_not_usable(kernel, scorer, own, layers, training)):
            for other, cause in failures.items():
                notice(f"Using the {kernel.name} attention kernel. The {other} kernel cannot run here: {cause}.")
            return BatchLayout(kernel)
        if kernel.name == name:
            raise InputError(f"`attention_kernel` is {name}, which cannot run here: {failure}. Set it to `auto`.")
        failures[kernel.name] = failure
    causes = "; ".join(f"{other}: {cause}" for other, cause in failures.items())
    return BatchLayout(fallback=f"no attention kernel for the packed one can run here ({causes})")


def _examples(scorer: Scorer, seed: int) -> list[Example]:
    """Two pairs. Only the first pair's first answer depends on the seed, and no length or order in the row does."""
    config = scorer.transformer.config.get_text_config()
    usable = np.setdiff1d(np.arange(min(config.vocab_size, 256)), [getattr(config, "pad_token_id", None) or 0])
    fixed, varied = np.random.default_rng(0), np.random.default_rng(seed + 1)
    # In 16 bits it takes a mean over many tokens to tell a mistake from noise.
    length = 32 if scorer.placement.autocast else 8

    def ids(first: int, size: int, source: np.random.Generator = fixed) -> np.ndarray:
        return np.array([usable[first], *source.choice(usable, size - 1)], np.int32)

    return [
        Example(ids(3, 9), (Answer.trained(ids(3, length + 4, varied)), Answer.trained(ids(4, length - 3)))),
        Example(ids(4, 4), (Answer.trained(ids(3, length - 2)), Answer.trained(ids(4, length)))),
    ]


def _score(scorer: Scorer, layout: BatchLayout, seed: int = 0, trace: AttentionTrace | None = None) -> list[Tensor]:
    """A tensor for each answer: its tokens' log-probs, or its rewards when it is truncated at every other token."""
    scorer.use(layout)
    examples = _examples(scorer, seed)
    if not scorer.is_reward_model:
        batch = scorer.batch(examples)
        return batch.by_answer(scorer(batch, trace=trace).logps)
    truncated = [
        Example(example.prompt, tuple(Answer.trained(answer.ids[:end]) for end in range(len(answer.ids), 0, -2)))
        for example in examples
        for answer in example.answers
    ]
    return list(scorer(scorer.batch(truncated), trace=trace).rewards.split([len(one.answers) for one in truncated]))


def _on_any_rank(reason: str | None) -> str | None:
    return next(filter(None, ranks.gather(reason)), None)


def _why_not_exact(scorer: Scorer, own: RoundingBaseline, max_length: int, trace: AttentionTrace) -> str | None:
    """With dense attention, so that what is found here is the model's doing and not a kernel's."""
    config, dense = scorer.transformer.config.get_text_config(), BatchLayout(Dense())
    if reason := _unsupported_config(config, max_length):
        return reason
    if scorer.placement.sequence_group and find_mixers(decoder_of(scorer.transformer)):
        return "some of its layers need whole sequences"
    if not scorer.use(dense):
        return "its attention cannot be replaced"
    if scorer.stage and (reason := _on_any_rank(_failure_of_stage(scorer))):
        return reason
    try:
        packed, beside_another = _score(scorer, dense, trace=trace), _score(scorer, dense, seed=1)
        reason = min(trace.unsupported, default=None)
    except Exception as error:
        reason = f"it fails on a packed row ({summary_of(error)})"
    if reason := _on_any_rank(reason):
        return reason
    stages = ranks.gather(trace.options)[:: scorer.placement.data_ranks] if scorer.stage else [trace.options]
    if [_within(options.window, max_length) for own in stages for options in own] != _windows(config, max_length):
        return "its layers do not attend as its config says"
    if any(ranks.gather(_rounds_by_batch(scorer))):
        leaks = not own.difference(packed[:1] + beside_another[1:]).is_rounding
    else:  # the same arithmetic runs twice, so this finds the least leak in 16 bits too
        leaks = not (torch.cat(packed[1:]) - torch.cat(beside_another[1:])).abs().max() <= 1e-4
    if any(ranks.gather(leaks)):
        return "one answer's tokens change another's scores"
    return None if own.difference(packed).is_rounding else "its scores differ between the layouts"


def _failure_of_stage(scorer: Scorer) -> str | None:
    """With no exchange, since the other stages would wait for one that fails."""
    assert scorer.stage
    try:
        with scorer.stage.exchanging(torch.ones_like, lambda states: None):
            scorer.on_this_stage(scorer.batch(_examples(scorer, 0)))
    except Exception as error:
        return f"it fails on a packed row ({summary_of(error)})"
    return None


def _rounds_by_batch(scorer: Scorer) -> bool:
    """The other tokens of a batch decide the shape of an expert's products, and int8's outlier columns."""
    return is_int8(scorer) or any("experts" in name for name, _ in scorer.transformer.named_parameters())


def _why_not_usable(
    kernel: Kernel, scorer: Scorer, own: RoundingBaseline, layers: list[AttentionLayer], training: bool
) -> str | None:
    """Alone first, where a failure leaves no sharded forward pass half run, and then inside the model."""
    failures = (kernel_failure(kernel, layer, scorer.placement.device, training) for layer in layers)
    if failure := _on_any_rank(next(filter(None, failures), None)):
        return failure
    return (
        None if own.difference(_score(scorer, BatchLayout(kernel))).is_rounding else "the model's scores differ with it"
    )


def _attention_dropout(model: Any) -> float:
    rates = [getattr(m, name, 0.0) for m in model.modules() for name in ("attention_dropout", "attn_dropout")]
    return max(getattr(rate, "p", rate) or 0.0 for rate in rates)


def _within(window: int | None, max_length: int) -> int | None:
    return window if window and window < max_length else None


def _layer_types(config: Any) -> list[str]:
    uniform = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers


def _windows(config: Any, max_length: int) -> list[int | None]:
    sliding = (kind == "sliding_attention" for kind in _layer_types(config) if kind in _ATTENTION)
    return [_within(config.sliding_window, max_length) if slides else None for slides in sliding]


def _unsupported_config(config: Any, max_length: int) -> str | None:
    """What a short probe cannot see."""
    if others := set(_layer_types(config)) - _ATTENTION - _OTHER_LAYERS:
        return f"it has {min(others)} layers"
    rotary = getattr(config, "rope_parameters", None) or {}
    for rope in [rotary, *(nested for nested in rotary.values() if isinstance(nested, dict))]:
        if rope.get("rope_type") in ("dynamic", "longrope"):
            switch = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            if switch < max_length:
                return f"its rotary scaling changes with a batch's longest sequence past {switch} tokens"
    return None
