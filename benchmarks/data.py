"""How data preparation scales, what a stream and long ranked lists hold in memory, and preparation beside TRL's.

    python benchmarks/data.py [--sizes 100000 1000000] [--trl-rows 5000] [--only scaling streaming trl lists images]

The rows are made-up conversations; for scaling and streaming, one exchange of a few words, for SFT.
Every preparation starts from a JSONL file and an empty cache. TRL gets the same file and tokenizer, and the better of
one process and one for each core. Its time is that of loading the file and building its trainer around a model too
small to matter. CPU seconds include the workers, so they hold on a busy machine too.
"""

import argparse
import functools
import io
import itertools
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from detalign.data.prepare import prepare
from detalign.methods import parse_hyperparameters

WORDS = ["the", "model", "learns", "which", "answer", "people", "prefer", "and", "why", "tokens", "cost", "hours"]
STREAM_RANKS = 16


def write_rows(path: Path, rows: int, words: int, method: str, exchanges: int = 1) -> str:
    rng = random.Random(0)

    def turn(role: str, number: int) -> dict[str, str]:
        return {"role": role, "content": f"{number} {' '.join(rng.choices(WORDS, k=words))}."}

    with path.open("w") as file:
        for number in range(rows):
            *prompt, chosen = [turn(role, number) for _ in range(exchanges) for role in ("user", "assistant")]
            pair = {"prompt": prompt, "chosen": [chosen], "rejected": [turn("assistant", -number - 1)]}
            file.write(json.dumps({"messages": [*prompt, chosen]} if method == "sft" else pair) + "\n")
    return str(path)


def timed(work: Callable[[], Any]) -> tuple[float, float]:
    """Seconds on the clock, and on all CPUs."""
    before, started = os.times(), time.perf_counter()
    work()
    return time.perf_counter() - started, sum(os.times()[:4]) - sum(before[:4])


def ours(file: str, tokenizer: Any, method: str, streaming: bool = False) -> Any:
    values = {"model": "unused", "datasets": [{"path": file, "streaming": streaming}], "cache_dir": f"{file}.cache"}
    return prepare(parse_hyperparameters(method, values), tokenizer, None)


def scaling(files: dict[int, str], tokenizer: Any) -> None:
    print("rows       seconds  CPU seconds  CPU time a row, against the smallest  seconds from the cache")
    smallest = None
    for rows, file in files.items():
        (wall, cpu), (cached, _) = (timed(functools.partial(ours, file, tokenizer, "sft")) for _ in range(2))
        smallest = smallest or cpu / rows
        print(f"{rows:<10,} {wall:7.1f}  {cpu:11.1f}  {cpu / rows / smallest:36.2f}  {cached:22.1f}", flush=True)


def streaming(files: dict[int, str], tokenizer: Any) -> None:
    print(f"Streaming the largest file, as one of {STREAM_RANKS} ranks: it reads every row and tokenizes its own.")
    steps = ours(files[max(files)], tokenizer, "sft", streaming=True).train.steps(1, 0, STREAM_RANKS, seed=0)
    process, passed, peak = psutil.Process(), 0, 0
    for rows in files:
        for step, _ in enumerate(itertools.islice(steps, (rows - passed) // STREAM_RANKS)):
            if step % 500 == 0:
                peak = max(peak, process.memory_info().rss)
        passed = rows
        print(f"  peak resident memory over the first {rows:,} rows: {peak / 1e6:.1f} MB", flush=True)


def long_lists(folder: Path, tokenizer: Any) -> None:
    """The baseline is the peak after preparing a few pairs. One core, so that no worker holds memory of its own."""

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    rng, path, cores = random.Random(0), folder / "lists.jsonl", os.sched_getaffinity(0)
    with path.open("w") as file:
        for number in range(96):
            answers = [f"{rank} {' '.join(rng.choices(WORDS, k=140))}." for rank in range(100)]
            file.write(json.dumps({"prompt": f"Question {number}?", "responses": answers}) + "\n")
    os.sched_setaffinity(0, {min(cores)})
    ours(write_rows(folder / "few.jsonl", 8, 8, "dpo"), tokenizer, "dpo")
    baseline, report = peak(), ours(str(path), tokenizer, "dpo").report
    os.sched_setaffinity(0, cores)
    cache = sum(file.stat().st_size for file in Path(f"{path}.cache").rglob("*") if file.is_file())
    print(
        f"96 rows of 100 answers ({path.stat().st_size / 1e6:.1f} MB; {report.train:,} pairs, {report.eval:,} held "
        f"out): peak {peak() - baseline:.0f} MB above the baseline of {baseline:.0f} MB, cache {cache / 1e6:.1f} MB",
        flush=True,
    )


def write_images(path: Path, rows: int) -> None:
    """JPEGs of 400 by 300 pixels, each another, in one row group as pandas writes them."""
    import pyarrow.parquet
    from PIL import Image

    def row(number: int) -> dict[str, Any]:
        picture = Image.frombytes("RGB", (40, 30), random.Random(number).randbytes(3600)).resize((400, 300))
        picture.save(file := io.BytesIO(), "JPEG")
        return {"image": {"bytes": file.getvalue()}, "question": "What is it?", "chosen": "Noise", "rejected": "A cat"}

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(row, range(rows)))), path)


def prepare_images(path: Path) -> tuple[float, int]:
    """CPU seconds and peak bytes. One core, so that no worker holds memory of its own."""
    from detalign.data.images.processor import processor_of
    from detalign.data.tokenize.tokenizer import read_tokenizer

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    tokenizer = read_tokenizer("HuggingFaceTB/SmolVLM-256M-Instruct", None, False)
    assert processor_of(tokenizer).loaded
    cpu = timed(functools.partial(ours, str(path), tokenizer, "dpo"))[1]
    return cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def images(folder: Path) -> None:
    print("images  Parquet MB  CPU ms an image  peak GiB")
    # Each task gets a new process, so that no peak is another's.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for rows in (250, 2500):
            pool.submit(write_images, path := folder / f"{rows}.parquet", rows).result()
            cpu, peak = pool.submit(prepare_images, path).result()
            size = path.stat().st_size / 1e6
            print(f"{rows:6,}  {size:10.0f}  {1000 * cpu / rows:15.1f}  {peak / 2**30:8.2f}", flush=True)


def beside_trl(folder: Path, rows: int, tokenizer: Any) -> None:
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    shape = {"vocab_size": len(tokenizer), "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**shape)
    causal = transformers.LlamaForCausalLM(config)
    scalar = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**shape, num_labels=1))
    trainers = {
        "dpo": (functools.partial(trl.DPOTrainer, causal, transformers.LlamaForCausalLM(config)), trl.DPOConfig),
        "rm": (functools.partial(trl.RewardTrainer, scalar), trl.RewardConfig),
        "sft": (functools.partial(trl.SFTTrainer, causal), trl.SFTConfig),
    }

    def theirs(file: str, method: str, workers: int | None = None) -> None:
        trainer, settings = trainers[method]
        args = settings(str(folder), use_cpu=True, bf16=False, max_length=2048, dataset_num_proc=workers, report_to=[])
        loaded = datasets.load_dataset("json", data_files=file, split="train", cache_dir=f"{file}.trl{workers}")
        trainer(args=args, train_dataset=loaded, processing_class=tokenizer)

    print("method  exchanges  words a turn    rows  seconds (ours, TRL)  CPU seconds (ours, TRL)  TRL's CPU over ours")
    methods: tuple[str, ...] = ("dpo", "rm", "sft")
    for method in methods:
        theirs(write_rows(folder / f"warm-{method}.jsonl", 4, 4, method), method)  # its first call imports much
        for exchanges, words, count in ((1, 8, rows), (3, 100, rows // 2)):
            file = write_rows(folder / f"{method}-{exchanges}.jsonl", count, words, method, exchanges)
            wall, cpu = timed(functools.partial(ours, file, tokenizer, method))
            ways = [timed(functools.partial(theirs, file, method, n)) for n in (None, len(os.sched_getaffinity(0)))]
            trl_wall, trl_cpu = map(min, zip(*ways, strict=True))
            print(
                f"{method:<6}  {exchanges:9}  {words:12}  {count:6,}  {wall:9.1f} {trl_wall:9.1f}  "
                f"{cpu:11.1f} {trl_cpu:11.1f}  {trl_cpu / cpu:19.2f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--trl-rows", type=int, default=5000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parts = ["scaling", "streaming", "trl", "lists", "images"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # `datasets` would spend TRL's time on a request

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sizes = sorted(args.sizes) if {"scaling", "streaming"} & set(args.only) else []
        files = {rows: write_rows(folder / f"{rows}.jsonl", rows, 3, "sft") for rows in sizes}
        if "images" in args.only:
            images(folder)
        if "lists" in args.only:  # these two first, while no other work has left its memory behind
            long_lists(folder, tokenizer)
        if "streaming" in args.only:
            streaming(files, tokenizer)
        if "scaling" in args.only:
            scaling(files, tokenizer)
        if "trl" in args.only:
            beside_trl(folder, args.trl_rows, tokenizer)


if __name__ == "__main__":
    main()
