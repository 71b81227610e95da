"""Finds the fastest layout that is exact for a model, by trying each on a few tokens."""

import dataclasses
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from detalign.distributed import ranks
from detalign.errors import InputError
from detalign.models import flex
from detalign.models.attention import Rule, Witness, attend
from detalign.models.forward import Layout, has_plain_head
from detalign.models.scorer import Scorer
from detalign.packing.batch import PackedRow, sequences_of
from detalign.records import Answer, Example
from detalign.terminal import notice


def tolerance(scorer: Scorer) -> float:
    """The mean difference between two log-probs of one token that rounding can explain."""
    if getattr(scorer.transformer, "is_quantized", False):
        return 0.25
    return {torch.bfloat16: 0.15, torch.float16: 0.03}.get(scorer.placement.compute_dtype, 1e-3)


def choose_layout(scorer: Scorer, packing: Literal["auto"] | bool, max_length: int, training: bool) -> Layout:
    """Switches the scorer to its layout, which is the same on every rank. All ranks must call it."""
    with scorer.evaluating():
        examples = _examples(scorer, seed=0)
        own = _score(scorer, Layout(packed=False, own_head=True), examples)
        plain_head = has_plain_head(scorer.model)
        plain_head = plain_head and all(ranks.gather(_agree(scorer, own, _score(scorer, Layout(False), examples))))
        objection = None
        if not plain_head:
            objection = "its head is more than one projection, so the model's own forward runs, with full logits"
        elif packing is not False:
            objection = next(filter(None, ranks.gather(_object_to_packing(scorer, own, max_length, training))), None)
    if objection and (packing is True or scorer.placement.sequence_group):
        mend = "Set `packing: auto`" if packing is True else "Remove `sp_size`, which needs it,"
        raise InputError(f"The packed layout is not exact for this model: {objection}. {mend} to train padded.")
    if objection:
        notice(f"Using the padded layout, since the packed one is not exact for this model: {objection}.")
    scorer.use(Layout(packed=packing is not False and not objection, own_head=not plain_head))
    return scorer.layout


def _examples(scorer: Scorer, seed: int) -> list[Example]:
    """Two pairs. Only the first pair's answers depend on the seed, and no length or order in the row does."""
    config = scorer.transformer.config.get_text_config()
    usable = np.setdiff1d(np.arange(min(config.vocab_size, 256)), [getattr(config, "pad_token_id", None) or 0])
    fixed, varied = np.random.default_rng(0), np.random.default_rng(seed + 1)

    def ids(first: int, length: int, source: np.random.Generator = fixed) -> np.ndarray:
        return np.array([usable[first], *source.choice(usable, length - 1)], np.int32)

    return [
        Example(ids(3, 9), (Answer.trained(ids(3, 12, varied)), Answer.trained(ids(4, 5)))),
        Example(ids(4, 4), (Answer.trained(ids(3, 6)), Answer.trained(ids(4, 8)))),
    ]


def _score(scorer: Scorer, layout: Layout, examples: list[Example], witness: Witness | None = None) -> list[Tensor]:
    """The figures of each answer."""
    scorer.use(layout)
    scores = scorer(scorer.batch(examples), witness=witness)
    if scorer.is_reward_model:
        return list(scores.rewards[:, None])
    return [logps[: tokens.sum()] for logps, tokens in zip(scores.logps, scores.batch.is_token, strict=True)]


def _agree(scorer: Scorer, expected: list[Tensor], found: list[Tensor]) -> bool:
    return bool((torch.cat(expected) - torch.cat(found)).abs().mean() <= tolerance(scorer))


def _object_to_packing(scorer: Scorer, own: list[Tensor], max_length: int, training: bool) -> str | None:
    config = scorer.transformer.config.get_text_config()
    if objection := _object_to_config(config, max_length):
        return objection
    if not scorer.use(Layout(packed=True)):
        return "its attention cannot be replaced"
    witness = Witness()
    try:
        packed = _score(scorer, Layout(packed=True), _examples(scorer, seed=0), witness)
        beside_others = _score(scorer, Layout(packed=True), _examples(scorer, seed=1), Witness())
    except Exception as error:
        return f"it fails on a packed row ({error})"
    if witness.objections:
        return min(witness.objections)
    if [_within(rule.window, max_length) for rule in witness.layers] != _windows(config, max_length):
        return "its layers do not attend as its config says"
    # Unlike the comparison below, this one is sharp in half precision too: the same arithmetic runs twice.
    if not (torch.cat(packed[1:]) - torch.cat(beside_others[1:])).abs().max() <= 1e-4:
        return "one answer's tokens change another's scores"
    if not _agree(scorer, own, packed):
        return "its scores differ between the layouts"
    dropout = training and _attention_dropout(scorer.transformer)
    return _object_to_kernel(witness, scorer, dropout) if training else None


def _attention_dropout(model: Any) -> float:
    rates = [getattr(m, name, 0.0) for m in model.modules() for name in ("attention_dropout", "attn_dropout")]
    return max(getattr(rate, "p", rate) or 0.0 for rate in rates)


def _within(window: int | None, max_length: int) -> int | None:
    return window if window and window < max_length else None


def _layer_types(config: Any) -> list[str]:
    uniform = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers


def _windows(config: Any, max_length: int) -> list[int | None]:
    sliding = (kind == "sliding_attention" for kind in _layer_types(config))
    return [_within(config.sliding_window, max_length) if slides else None for slides in sliding]


def _object_to_config(config: Any, max_length: int) -> str | None:
    """What a short probe cannot see."""
    if others := set(_layer_types(config)) - {"full_attention", "sliding_attention"}:
        return f"it has {min(others)} layers"
    rotary = getattr(config, "rope_parameters", None) or {}
    for rope in [rotary, *(nested for nested in rotary.values() if isinstance(nested, dict))]:
        if rope.get("rope_type") in ("dynamic", "longrope"):
            switch = rope.get("original_max_position_embeddings") or config.max_position_embeddings
            if switch < max_length:
                return f"its rotary scaling changes with a batch's longest sequence past {switch} tokens"
    return None


def dense_attention(query: Tensor, key: Tensor, value: Tensor, row: PackedRow, rule: Rule) -> Tensor:
    """The plain twin of `attend`, with a mask over the whole row."""
    place, end, position = (torch.tensor(a, device=query.device) for a in (range(row.length), row.ends, row.positions))
    sees = (
        (place <= place[:, None])
        & (place[:, None] < end)
        & (position[:, None] - position < (rule.window or row.length))
    )
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1).float() for states in (key, value))
    scores = query.float() @ key.mT * rule.scale
    if rule.softcap:
        scores = (scores / rule.softcap).tanh() * rule.softcap
    return (scores.masked_fill(~sees, -torch.inf).softmax(-1) @ value).transpose(1, 2)


def _object_to_kernel(witness: Witness, scorer: Scorer, dropout: float) -> str | None:
    """The backward pass, on the attention alone: all else is the model's own code, and may be sharded."""
    device = scorer.placement.device
    row = PackedRow(sequences_of(_examples(scorer, seed=0)), flex.BLOCK if device.type == "cuda" else 1)
    source = torch.Generator().manual_seed(0)
    for rule, heads, shared_heads, width, value_width, dtype in witness.shapes:
        shapes = (heads, width), (shared_heads, width), (shared_heads, value_width)
        states = [torch.randn(1, n, row.length, size, generator=source).to(device, dtype) for n, size in shapes]
        query, key, value = (tensor.requires_grad_() for tensor in states)
        short = dataclasses.replace(rule, window=rule.window and 6)
        try:
            with torch.enable_grad():
                found, expected = (
                    torch.cat(
                        [g.flatten() for g in torch.autograd.grad(f(query, key, value, row, short).sin().sum(), states)]
                    )
                    for f in (attend, dense_attention)
                )
                if dropout:
                    attend(query, key, value, row, dataclasses.replace(rule, dropout=dropout))
        except Exception as error:
            return f"the attention kernel failed ({error})"
        if (
            not (found - expected).float().norm()
            <= (0.005 if dtype == torch.float32 else 0.05) * expected.float().norm()
        ):
            return "the attention kernel's gradients are wrong"
    return None
