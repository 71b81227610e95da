"""What the benchmarks of on-policy steps share: TRL and detalign as two processes that take turns, step by step.

Other work on the machine then slows both alike. A step is timed from one call of `end_turn` to the next.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SIDES = ("TRL", "detalign")
RANK, ALPHA = 16, 32

Run = Callable[[argparse.Namespace], None]


def end_turn(tokens: int) -> None:
    """Tells the parent how far this side is, and waits for its next turn."""
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
    os.write(int(os.environ["TELL"]), f"{time.process_time()} {tokens} {peak}\n".encode())
    if not sys.stdin.readline():
        os._exit(0)


def judge(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It ends the turn, and never ties, so that both sides train on every answer."""
    end_turn(sum(map(_answer_length, completion_ids)))
    return [float(hash((at, *ids)) % 2**20) for at, ids in enumerate(completion_ids)]


def _answer_length(ids: list[int]) -> int:
    """TRL's online DPO hands over its padding too."""
    end = int(os.environ["END_OF_TURN"])
    return ids.index(end) + 1 if end in ids else len(ids)


def training_args(options: argparse.Namespace) -> dict[str, Any]:
    """For both sides, which then set their batch sizes."""
    quiet = {"eval_strategy": "no", "save_strategy": "no", "report_to": "none"}
    return quiet | {"learning_rate": 5e-6, "max_steps": options.steps + 1, "gradient_checkpointing": False}


def trl_config(options: argparse.Namespace) -> dict[str, Any]:
    import torch

    gpu = torch.cuda.is_available()
    own = {"output_dir": str(options.folder / "trl"), "use_cpu": not gpu, "bf16": gpu, "disable_tqdm": True}
    return training_args(options) | own


def trl_inputs(options: argparse.Namespace) -> dict[str, Any]:
    """A trainer's model, prompts and adapter."""
    import datasets
    import peft
    import torch
    import transformers

    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    rows = [json.loads(line) for line in (options.folder / "prompts.jsonl").read_text().splitlines()]
    return {
        "model": transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype),
        "train_dataset": datasets.Dataset.from_list(rows),
        "peft_config": peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
    }


def train_ours(method: str, options: argparse.Namespace, **settings: Any) -> None:
    from detalign.runtime.local import LocalRuntime
    from detalign.runtime.protocol import Goal, TrialInfo
    from detalign.training.trial import run_trial

    sizes = {"per_device_train_batch_size": options.prompts, "gradient_accumulation_steps": 1}
    hparams = {
        "model_name": options.model,
        "datasets": [str(options.folder / "prompts.jsonl")],
        "eval_fraction": 0,
        "shuffle": False,
        "cache_dir": str(options.folder / "cache"),
        "lora": {"r": RANK, "alpha": ALPHA},
        "training_args": training_args(options) | sizes,
    }
    trial = TrialInfo(1, "speed", "speed", hparams | settings, Goal("", True))
    run_trial(method, LocalRuntime(options.folder / "ours", trial))


def _write_prompts(options: argparse.Namespace, tokenizer: Any, folder: Path) -> list[int]:
    """Returns their lengths."""
    from detalign.config.sections import Source
    from detalign.data.prompts import Prompt, read_prompts

    found = (row for row in read_prompts(Source(path=options.data), tokenizer, folder) if isinstance(row, Prompt))
    prompts = [prompt.messages for prompt in itertools.islice(found, options.prompts * (options.steps + 1))]
    if options.system_tokens:
        rules = " ".join(f"Rule {number}: work step by step, and check the sum." for number in range(1, 999))
        system = tokenizer.decode(tokenizer.encode(rules, add_special_tokens=False)[: options.system_tokens])
        prompts = [[{"role": "system", "content": system}, *(t for t in p if t["role"] != "system")] for p in prompts]
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": turns}) + "\n" for turns in prompts))
    return [len(tokenizer.apply_chat_template(p, add_generation_prompt=True, return_dict=False)) for p in prompts]


def _compare(options: argparse.Namespace, folder: Path) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    lengths = _write_prompts(options, tokenizer, folder)
    children, last, peaks, totals = {}, {}, {}, {side: [0.0, 0.0, 0.0] for side in options.sides}
    for side in options.sides:
        told, tell = os.pipe()
        environment = os.environ | {"TELL": str(tell), "END_OF_TURN": str(tokenizer.eos_token_id)}
        command = [sys.executable, *sys.argv, "--side", side, "--folder", str(folder)]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr, env=environment, pass_fds=[tell])
        os.close(tell)
        children[side] = child, os.fdopen(told)
        last[side] = float(children[side][1].readline().split()[0])
    for _, (side, (child, told)) in itertools.product(range(options.steps), children.items()):
        started = time.perf_counter()
        os.write(child.stdin.fileno(), b"\n")
        cpu, tokens, peaks[side] = map(float, told.readline().split())
        step = (tokens, cpu - last[side], time.perf_counter() - started)
        totals[side], last[side] = [total + more for total, more in zip(totals[side], step, strict=True)], cpu
    for child, _ in children.values():
        child.communicate()

    print(f"{options.steps} steps of {options.prompts} prompts of {min(lengths)} to {max(lengths)} tokens. A step has:")
    first = options.sides[0]
    for side, (tokens, cpu, seconds) in totals.items():
        print(
            f"{side:9} {tokens / options.steps:5.0f} sampled tokens  "
            f"{cpu / options.steps:6.1f} CPU seconds ({totals[first][1] / cpu:.2f}x)  "
            f"{seconds / options.steps:6.1f} seconds ({totals[first][2] / seconds:.2f}x)  "
            f"a peak of {peaks[side] / 2**30:.1f} GiB ({peaks[side] / peaks[first]:.0%})"
        )


def parser_for(description: str | None, prompts: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file of prompts, in any layout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=prompts, help="in each step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=64)
    parser.add_argument("--system-tokens", type=int, help="gives every prompt one system prompt of this length")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    return parser


def race(options: argparse.Namespace, trl: Run, ours: Run) -> None:
    if options.side:
        (trl if options.side == "TRL" else ours)(options)
        return
    with tempfile.TemporaryDirectory() as scratch:
        _compare(options, Path(scratch))
