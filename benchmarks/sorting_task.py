"""A task whose answers can be checked: sort six digits. The starting model learnt it from answers 40% of them right."""

import json
import random
from pathlib import Path
from typing import Any

DIGITS = 6
RIGHT_SHARE = 0.4
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def right(prompt: str) -> str:
    return "".join(sorted(prompt))


def wrong(prompt: str, rng: random.Random) -> str:
    """The right answer with two neighbours swapped, or with one digit replaced."""
    while True:
        digits, at = list(right(prompt)), rng.randrange(DIGITS)
        if rng.random() < 0.5:
            digits[at - 1], digits[at] = digits[at], digits[at - 1]
        else:
            digits[at] = str(rng.randrange(10))
        if "".join(digits) != right(prompt):
            return "".join(digits)


def is_sorted(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The judge."""
    return [float(answer == right(prompt)) for prompt, answer in zip(prompts, completions, strict=True)]


def prompts(count: int, rng: random.Random, fresh: bool = False) -> list[str]:
    """A tenth of all prompts are `fresh`: no model trains on them, and no search sees them."""
    numbers = rng.sample(range(10**DIGITS), 20 * count if fresh else 2 * count)
    return [f"{n:0{DIGITS}}" for n in numbers if (n * 7919 % 1009 % 10 == 0) == fresh][:count]


def write_pairs(path: Path, asked: list[str], rng: random.Random) -> None:
    rows = ({"prompt": prompt, "chosen": right(prompt), "rejected": wrong(prompt, rng)} for prompt in asked)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _answer_logps(model: Any, tokenizer: Any, asked: list[str], answers: list[str]) -> Any:
    texts = [f"<user>{prompt}<assistant>{answer}<end>" for prompt, answer in zip(asked, answers, strict=True)]
    ids = tokenizer(texts, return_tensors="pt").input_ids.to(model.device)
    logps = model(input_ids=ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])
    return logps[:, -DIGITS - 1 :, 0].sum(1)


def write_starting_model(folder: Path, steps: int = 900) -> None:
    import tokenizers
    import torch
    import transformers

    vocabulary = {
        token: index for index, token in enumerate(["<pad>", "<end>", "<user>", "<assistant>", *"0123456789"])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(list(vocabulary)[:4])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    transformers.set_seed(0)
    model, rng = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **tokens)), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 20, steps)
    for _ in range(steps):
        asked = prompts(64, rng)
        answers = [right(prompt) if rng.random() < RIGHT_SHARE else wrong(prompt, rng) for prompt in asked]
        optimizer.zero_grad()
        (-_answer_logps(model, tokenizer, asked, answers).mean()).backward()
        optimizer.step()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def true_quality(folder: Path) -> float:
    """The probability that a sampled answer to a fresh prompt is right. It is computed, so no sampler has a part."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, asked = transformers.AutoTokenizer.from_pretrained(folder), prompts(1000, random.Random(0), fresh=True)
    with torch.no_grad():
        return float(_answer_logps(model, tokenizer, asked, list(map(right, asked))).exp().nan_to_num().mean())
