"""One side of speed.py, in a process of its own. Both sides are timed by the same callback."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers.trainer

CUDA = torch.cuda.is_available()
ONE_THREAD = not CUDA and torch.get_num_threads() == 1
seconds = {"start_up": 0.0, "reference": 0.0, "training": 0.0, "saving": 0.0, "storing": 0.0}


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.time()


class Stopwatch(transformers.TrainerCallback):
    """Times the steps of the last epoch. Earlier epochs warm up: they hold compilation and first allocations."""

    epochs = 1

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.began = now()
        if not state.global_step:
            seconds["start_up"] = self.began - psutil.Process().create_time() - seconds["reference"]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.ended = now()
        if state.global_step * self.epochs > state.max_steps * (self.epochs - 1):
            seconds["training"] += self.ended - self.began

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # After the last step there is no training for the storing to hide behind.
        seconds["saving"] = now() - self.ended - seconds["storing"]


def counted_as(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        began = now()
        result = function(*args, **kwargs)
        seconds[part] += now() - began
        return result

    return timed


def run_detalign(job: dict[str, Any], folder: Path) -> None:
    from detalign.reference import stored
    from detalign.runtime.local import LocalRuntime
    from detalign.runtime.protocol import Goal, TrialInfo
    from detalign.training import handover
    from detalign.trial import run_trial

    stored._score_what_is_left = counted_as("reference", stored._score_what_is_left)
    handover.hand_over = counted_as("storing", handover.hand_over)
    hparams = {"model_name": job["model"], "datasets": [job["data"]], "max_length": job["max_length"], "samples": 0}
    hparams |= {"eval_fraction": 0, "shuffle": False, "cache_dir": str(folder / "cache"), "lora": job["lora"]}
    hparams |= job["settings"] | {"training_args": job["args"]}
    run_trial(job["method"], LocalRuntime(folder, TrialInfo(1, "speed", "speed", hparams, Goal("eval_loss", True))))


def run_trl(job: dict[str, Any], folder: Path) -> None:
    import datasets
    import peft
    import trl

    method, rows = job["method"], [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    if method == "rm":
        rows = [{side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")} for row in rows]
    for row in rows if method != "sft" else []:
        row["length"] = len(row.get("prompt_ids", [])) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))
    trainer, config = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "rm": (trl.RewardTrainer, trl.RewardConfig),
        "sft": (trl.SFTTrainer, trl.SFTConfig),
    }[method]
    args = {"output_dir": str(folder), "max_length": job["max_length"], "use_cpu": not CUDA, "report_to": "none"}
    args |= {"train_sampling_strategy": "sequential", "remove_unused_columns": method == "sft"}
    args |= {"model_init_kwargs": {"dtype": "bfloat16" if CUDA and job["lora"] else "float32"}}
    if method != "sft":  # SFTTrainer takes token ids as they are, and its packing is part of this method
        trainer._prepare_dataset = lambda self, dataset, *_, **__: dataset
    if method == "dpo":
        trainer._precompute_ref_logps = counted_as("reference", trainer._precompute_ref_logps)
        args["precompute_ref_log_probs"] = True
    task = "SEQ_CLS" if method == "rm" else "CAUSAL_LM"
    lora = peft.LoraConfig(task_type=task, r=16, lora_alpha=32, target_modules="all-linear") if job["lora"] else None
    data = datasets.Dataset.from_list(rows)
    trainer(
        job["model"], args=config(**args | job["args"] | job["settings"]), train_dataset=data, peft_config=lora
    ).train()


def matrix_rates(width: int) -> Iterator[float]:
    """FLOPs a second, of one product as large as a layer's after another."""
    options = {"device": "cuda", "dtype": torch.bfloat16} if CUDA else {}
    rows = 16384 if CUDA else 2048
    left, right = torch.randn(rows, width, **options), torch.randn(width, 3 * width, **options)
    product = left @ right
    clock = time.thread_time if ONE_THREAD else now  # which a side on the same core does not disturb
    while True:
        began = clock()
        torch.mm(left, right, out=product)
        yield 6 * rows * width**2 / (clock() - began)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    job = json.loads(file.read_text())
    Stopwatch.epochs = job["args"]["num_train_epochs"]
    transformers.trainer.DEFAULT_CALLBACKS.insert(0, Stopwatch)
    (run_trl if job["side"] == "trl" else run_detalign)(job, file.parent)
    peak = torch.cuda.max_memory_allocated() if CUDA else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    file.with_name("result.json").write_text(json.dumps(seconds | {"peak": peak}))
