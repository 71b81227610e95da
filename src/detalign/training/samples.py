"""Answers a few held-out prompts, so that a person can see what training changed."""

from typing import Any

import torch

from detalign.distributed.shards import reshard
from detalign.models.scorer import Scorer
from detalign.records import Examples

_PROMPTS_AT_ONCE = 4


def sample_prompts(held_out: Examples, count: int) -> list[list[int]]:
    prompts: dict[tuple[int, ...], None] = {}
    for index in range(len(held_out)):
        if len(prompts) == count:
            break
        prompts[tuple(held_out[index].prompt.tolist())] = None
    return [list(prompt) for prompt in prompts]


def answer(model: Any, scorer: Scorer, tokenizer: Any, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
    """Greedy. Every rank answers every prompt, since a sharded model runs only when all do."""
    limit = getattr(scorer.transformer.config.get_text_config(), "max_position_embeddings", None)
    device, autocast = scorer.placement.device, scorer.placement.autocast
    answers = []
    for start in range(0, len(prompts), _PROMPTS_AT_ONCE):
        group = {"input_ids": prompts[start : start + _PROMPTS_AT_ONCE]}
        inputs = tokenizer.pad(group, padding_side="left", return_tensors="pt", verbose=False).to(device)
        width = inputs["input_ids"].shape[1]
        with (
            scorer.evaluating(),
            scorer.own_attention(),
            torch.autocast(device.type, autocast, enabled=bool(autocast)),
            torch.compiler.set_stance("force_eager"),
        ):
            output = model.generate(
                **inputs,
                max_new_tokens=min(max_new_tokens, limit - width) if limit else max_new_tokens,
                do_sample=False,
                use_cache=True,
                temperature=None,
                top_p=None,
                top_k=None,
            )
        answers += tokenizer.batch_decode(output[:, width:], skip_special_tokens=True)
    reshard(model)
    return answers
