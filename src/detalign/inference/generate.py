"""A model's answers to prompts, through its own chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import torch
from transformers import GenerationConfig

from detalign.data.prepare import model_limit
from detalign.data.tokenize.tokenizer import stop_token_ids
from detalign.errors import InputError
from detalign.inference.opening import Opened
from detalign.terminal import notice, warn


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    """0 takes the likeliest token."""
    top_p: float
    seed: int | None


def answers(opened: Opened, name: str, prompts: Sequence[str], system: str | None, sampling: Sampling) -> Iterator[str]:
    if opened.is_reward_model:
        raise InputError(f"{name} is a reward model, and writes no text. Use `detalign score`, or an SFT or DPO model.")
    tokenizer, limit = opened.tokenizer, model_limit(opened.config)
    if not tokenizer.chat_template:
        warn(f"{name} has no chat template, so it goes on from the prompt as plain text.")
    encoded = [_encode(tokenizer, prompt, system) for prompt in prompts]
    if limit and (longest := max(map(len, encoded))) >= limit:
        raise InputError(f"The prompt has {longest} tokens, and {name} has only {limit} positions. Shorten it.")

    model = opened.load()
    stops = _stops(opened, model)
    # Only the command's options apply, not the publisher's penalties, so that two models compare alike.
    model.generation_config.update(**GenerationConfig().to_dict())
    settings: dict[str, Any] = {"do_sample": False, "use_cache": True, "eos_token_id": stops or None}
    if sampling.temperature:
        settings |= {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0}
    torch.seed() if sampling.seed is None else torch.manual_seed(sampling.seed)
    for prompt in encoded:
        ids = torch.tensor([prompt], device=model.device)
        room = min(sampling.max_new_tokens, limit - len(prompt)) if limit else sampling.max_new_tokens
        output = model.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, pad_token_id=0, **settings
        )
        new = output[0, len(prompt) :].tolist()
        ended = new[-1] in stops
        yield tokenizer.decode(new[:-1] if ended else new, skip_special_tokens=True)
        if not ended:
            notice(f"The answer was cut at {room} tokens, before the model ended its turn.")


def _encode(tokenizer: Any, prompt: str, system: str | None) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(f"{system}\n\n{prompt}" if system else prompt)
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except jinja2.TemplateError as error:
        mend = " Put the text of `--system` into `--prompt`." if system else ""
        raise InputError(f"The model's chat template refuses this prompt: {error}.{mend}") from None


def _stops(opened: Opened, model: Any) -> list[int]:
    """The template's end of turn as well, which a base model's generation config knows nothing of."""
    known = model.generation_config.eos_token_id
    stops = [*stop_token_ids(opened.tokenizer), *(known if isinstance(known, list) else [known])]
    return [token for token in dict.fromkeys(stops) if token is not None]
