"""Tools, an environment and a judge as TRL's users write them, and models that call tools without being trained."""

import json

from tests.support.data import small_tokenizer, trl_template
from tests.support.models import tiny_model

CODE = '''
import json, os, random

CALLS = []

def note(kind, value):
    with open(f"{__file__}.{kind}", "a") as file:
        file.write(json.dumps(value) + "\\n")

def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any but 13.
    """
    note("calls", os.environ.get("RANK", "0"))
    CALLS.append(number)
    if number == 13:
        raise ValueError("That is unlucky.")
    return 2 * number

class Counter:
    def reset(self, target, **row):
        self.count, self.target = 0, target
        return f" Stop at {target}."

    def step(self) -> int:
        """Counts one more."""
        self.count += 1
        return self.count

    def get_reward(self):
        return -abs(self.count - self.target)

class Lottery(Counter):
    def reset(self, **row):
        return super().reset(random.randrange(100))

class Restless(Counter):
    def reset(self, **row):
        return super().reset(random.SystemRandom().randrange(10**9))

def judge(prompts, completions, completion_ids, environments=None, **others):
    assert len(CALLS) >= any(message.get("name") == "double" for one in completions for message in one)
    counts = environments and [environment.count for environment in environments]
    note("seen", {"prompts": prompts, "completions": completions, "ids": completion_ids, "counts": counts})
    return [len(one) + sum(ids) % 3 for one, ids in zip(completions, completion_ids)]
'''
_PHRASES = [
    "You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    "You may call one or more functions to assist with the user query.",
    "You are provided with function signatures within <tools></tools> XML tags:",
    "For each function call, return a json object with function name and arguments within",
    '{"name": <function-name>, "arguments": <args-json-object>}',
    '{"type": "function", "function": {"name": ',
    '"parameters": {"type": "object", "properties": ',
    *('"description": ', '{"type": "integer"', "<tool_response>", "</tool_response>"),
]
"""Each is one token, which keeps the prompts short."""


def write_code(folder):
    (file := folder / "agent.py").write_text(CODE)
    return file


def noted(file, kind):
    """What the code has written of that kind since it was last asked."""
    path = file.with_name(f"{file.name}.{kind}")
    lines = path.read_text().splitlines() if path.exists() else []
    path.unlink(missing_ok=True)
    return list(map(json.loads, lines))


def written_call(name, **arguments):
    """As Qwen writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_calling_model(folder, template=None, seed=0):
    """A random model that has whole calls as single tokens, and writes nothing but those, "Yes" and its end of turn."""
    import torch

    tokenizer = small_tokenizer(template or trl_template("qwen2_5"), ["<|im_start|>", "<|im_end|>"])
    calls = [written_call("double", number=4), written_call("double", number=13), written_call("step")]
    tokenizer.add_tokens([*calls, *_PHRASES])
    tokenizer.eos_token = tokenizer.pad_token = "<|im_end|>"
    end = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    model = tiny_model("llama", len(tokenizer), seed, tie_word_embeddings=False, **end)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 3  # so the first dimension acts as a bias
        model.lm_head.weight[:, 0] = -2
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([*calls, "Yes"]), 0] = 2
        model.lm_head.weight[tokenizer.eos_token_id, 0] = 2.25
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
