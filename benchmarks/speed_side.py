"""One side of speed.py, in a process of its own. Both sides are timed by the same stopwatch."""

import json
import resource
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

CUDA = torch.cuda.is_available()
ONE_THREAD = not CUDA and torch.get_num_threads() == 1
seconds = {"start_up": 0.0, "reference": 0.0, "training": 0.0, "saving": 0.0, "storing": 0.0}
seconds["reference_by_stopwatch"] = 0.0


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.time()


class Stopwatch:
    """Times the steps of the last epoch. Earlier epochs warm up: they hold compilation and first allocations."""

    def __init__(self, epochs: int, cpu_time: bool) -> None:
        self.epochs, self.steps = epochs, list[float]()
        self.clock = time.process_time if cpu_time else now

    def begin_step(self) -> None:
        self.began = self.clock()
        if not self.steps:
            seconds["start_up"] = now() - psutil.Process().create_time() - seconds["reference"]

    def end_step(self) -> None:
        self.ended = now()
        self.steps.append(self.clock() - self.began)

    def end_training(self) -> None:
        seconds["training"] = sum(self.steps[len(self.steps) * (self.epochs - 1) // self.epochs :])
        # After the last step there is no training for the storing to overlap with.
        seconds["saving"] = now() - self.ended - seconds["storing"]


def counted_as(part: str, function: Callable[..., Any], clock: Callable[[], float] = now) -> Callable[..., Any]:
    def timed(*args: Any, **kwargs: Any) -> Any:
        began = clock()
        result = function(*args, **kwargs)
        seconds[part] += clock() - began
        return result

    return timed


def run_detalign(job: dict[str, Any], folder: Path, watch: Stopwatch) -> None:
    from detalign.runtime.local import LocalRuntime
    from detalign.runtime.protocol import Goal, TrialInfo
    from detalign.training import loop, update
    from detalign.training.checkpoints import checkpointer
    from detalign.training.reference import stored
    from detalign.training.trial import run_trial

    def timed_update(*args: Any, work: Callable[..., Any] = update.Updater.update) -> Any:
        watch.begin_step()
        metrics = work(*args)
        watch.end_step()
        return metrics

    def timed_run(*args: Any, work: Callable[..., Any] = loop.TrainingLoop.run) -> None:
        work(*args)
        watch.end_training()

    update.Updater.update, loop.TrainingLoop.run = timed_update, timed_run
    stored._score_what_is_left = counted_as("reference", stored._score_what_is_left)
    stored._score_what_is_left = counted_as("reference_by_stopwatch", stored._score_what_is_left, watch.clock)
    checkpointer.store_checkpoint = counted_as("storing", checkpointer.store_checkpoint)
    hparams = {"model_name": job["model"], "datasets": [job["data"]], "max_length": job["max_length"], "samples": 0}
    hparams |= {"eval_fraction": 0, "shuffle": False, "cache_dir": str(folder / "cache"), "lora": job["lora"]}
    hparams |= job["settings"] | {"training_args": job["args"]}
    run_trial(job["method"], LocalRuntime(folder, TrialInfo(1, "speed", "speed", hparams, Goal("eval_loss", True))))


def run_trl(job: dict[str, Any], folder: Path, watch: Stopwatch) -> None:
    import datasets
    import peft
    import transformers
    import trl

    callback = transformers.TrainerCallback()
    callback.on_step_begin = lambda *_, **__: watch.begin_step()
    callback.on_step_end = lambda *_, **__: watch.end_step()
    callback.on_train_end = lambda *_, **__: watch.end_training()

    method, rows = job["method"], [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    if "processor" in job:
        trl_on_images(job, rows, folder, callback).train()
        return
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
    arguments = config(**args | job["args"] | job["settings"])
    trainer(job["model"], args=arguments, train_dataset=data, peft_config=lora, callbacks=[callback]).train()


def trl_on_images(job: dict[str, Any], rows: list[dict[str, Any]], folder: Path, callback: Any) -> Any:
    import datasets
    import transformers
    import trl

    model = transformers.AutoModelForImageTextToText.from_pretrained(job["model"], dtype=torch.float32)
    for frozen in (model.model.vision_model, model.model.connector):
        frozen.requires_grad_(False)
    args = {"output_dir": str(folder), "max_length": None, "use_cpu": not CUDA, "report_to": "none"}
    return trl.DPOTrainer(
        model,
        args=trl.DPOConfig(**args | job["args"], train_sampling_strategy="sequential"),
        train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
        processing_class=transformers.AutoProcessor.from_pretrained(job["model"], **job["processor"]),
        callbacks=[callback],
    )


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
    watch = Stopwatch(job["args"]["num_train_epochs"], job["cpu_time"])
    (run_trl if job["side"] == "trl" else run_detalign)(job, file.parent, watch)
    peak = torch.cuda.max_memory_allocated() if CUDA else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    file.with_name("result.json").write_text(json.dumps(seconds | {"peak": peak}))
