"""A GRPO step with tool calls beside one of TRL's GRPOTrainer, on the task of experiments/tools.yaml.

    detalign run experiments/tools.yaml && detalign-ckpt export runs/tools --merge --output merged
    python benchmarks/tools_speed.py experiments/data/products_train.jsonl --model merged --max-new-tokens 80

That model calls the tool in nearly every answer, so both sides sample two turns. The rest is as in grpo_speed.py.
"""

import argparse
import os
import runpy
from pathlib import Path
from typing import Any

import turns

ANSWERS, TURNS = 8, 2
CALCULATOR = Path(__file__).parents[1] / "experiments/calculator.py"


def judge(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """As in turns.py. Of the ids, those of a result and of the next turn's header were not sampled."""
    end, header, sampled = int(os.environ["END_OF_TURN"]), int(os.environ["HEADER_TOKENS"]), 0
    for ids in completion_ids:
        ends = [at for at, token in enumerate(ids) if token == end]
        sampled += len(ids) - (ends[1] - ends[0] + header if len(ends) > 1 else 0)
    turns.end_turn(sampled)
    return [float(hash((at, *ids)) % 2**20) for at, ids in enumerate(completion_ids)]


def tokenizer_of(options: argparse.Namespace) -> Any:
    """TRL must be told how to parse the calls of a template that it does not know."""
    from transformers import AutoTokenizer
    from trl.chat_template_utils import qwen3_template

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.response_template = qwen3_template
    os.environ["HEADER_TOKENS"] = str(len(tokenizer.encode("\n" + qwen3_template["start_anchor"])))
    return tokenizer


def run_trl(options: argparse.Namespace) -> None:
    from trl import GRPOConfig, GRPOTrainer

    sizes = {"per_device_train_batch_size": ANSWERS, "gradient_accumulation_steps": options.prompts}
    limits = {"max_completion_length": options.max_new_tokens, "max_tool_calling_iterations": TURNS - 1}
    config = GRPOConfig(num_generations=ANSWERS, shuffle_dataset=False, **sizes, **limits, **turns.trl_config(options))
    own = {"tools": [runpy.run_path(str(CALCULATOR))["multiply"]], "processing_class": tokenizer_of(options)}
    GRPOTrainer(reward_funcs=judge, args=config, **turns.trl_inputs(options), **own).train()


def run_ours(options: argparse.Namespace) -> None:
    tokenizer_of(options)
    on_policy = {"answers": ANSWERS, "max_new_tokens": options.max_new_tokens, "judge": f"{__file__}:judge"}
    turns.train_ours("grpo", options, on_policy=on_policy | {"tools": [f"{CALCULATOR}:multiply"], "max_turns": TURNS})


if __name__ == "__main__":
    turns.race(turns.parser_for(__doc__, prompts=4).parse_args(), run_trl, run_ours)
