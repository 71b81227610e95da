"""DPO on images: speed and peak memory beside TRL's DPOTrainer, and memory with ten times the images.

    python benchmarks/speed_images.py --cpu-time
    python benchmarks/speed_images.py --growth --size 256

Both sides read the same rows, of pictures that experiments/shapes.py draws. Both train all of the language model, with
the encoder and its projector frozen. TRL cannot precompute the reference with images, so `detalign-live` is its equal.
`detalign` has the default settings, and its time includes the reference pass, in which it encodes the images.
"""

import argparse
import json
import runpy
import tempfile
from pathlib import Path
from typing import Any

from speed import measure
from speed_side import CUDA, matrix_rates

ROOT = Path(__file__).parents[1]
SIDES = {"trl": {}, "detalign-live": {"precompute_ref_log_probs": False}, "detalign": {}}


def write_rows(folder: Path, count: int) -> Path:
    """As conversations, which both sides take."""
    runpy.run_path(str(ROOT / "experiments" / "shapes.py"))["write"](folder, str(count), count)
    file, roles = folder / f"{count}.jsonl", {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        {"image": str(folder / row["image"])}
        | {key: [{"role": who, "content": row[key]}] for key, who in roles.items()}
        for row in map(json.loads, file.read_text().splitlines())
    ]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def run_side(name: str, count: int, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    edge = {"longest_edge": options.size}
    processor: dict[str, Any] = {"do_image_splitting": False, "size": edge, "max_image_size": edge}
    processor["image_seq_len"] = (options.size // options.pixels_a_token) ** 2
    args = {"per_device_train_batch_size": options.batch, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    args |= {"bf16": CUDA, "gradient_checkpointing": CUDA, "save_strategy": "no"}
    job = {"side": name.partition("-")[0], "model": options.model, "data": str(write_rows(folder, count)), "args": args}
    job |= {"method": "dpo", "max_length": None, "lora": False, "cpu_time": options.cpu_time, "processor": processor}
    job["settings"] = SIDES[name] | ({} if name == "trl" else {"processor_kwargs": processor})
    if not (result := measure(job, folder / f"{name}-{count}", matrix_rates(576), ROOT)):
        raise SystemExit(1)
    result["all"] = result["training"] + result["reference_by_stopwatch"]
    cells = [result["training"] / count, result["all"] / count, result["peak"] / 2**30, result["rate"] / 1e9]
    print(f"| {name} | {count} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)
    return result


def main(options: argparse.Namespace, folder: Path) -> None:
    print("| side | pairs | s a pair in the steps | with the reference pass | peak GiB | GFLOP/s |")
    if options.growth:
        few, many = (run_side("detalign", options.examples * times, options, folder) for times in (1, 10))
        print(f"Ten times the images take {many['peak'] / few['peak']:.1%} of the memory.")
        return
    results = {name: run_side(name, options.examples, options, folder) for name in SIDES}
    theirs = results.pop("trl")
    for name, ours in results.items():
        speed, memory = theirs["all"] / ours["all"], ours["peak"] / theirs["peak"]
        print(f"{name} against trl: {speed:.2f} times the speed, in {memory:.0%} of the memory.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="of SmolVLM's architecture")
    parser.add_argument("--size", type=int, default=512, help="pixels along the edge of an image's one tile")
    parser.add_argument("--pixels-a-token", type=int, default=64, help="along the edge, in that model")
    parser.add_argument("--examples", type=int, default=256 if CUDA else 6)
    parser.add_argument("--batch", type=int, default=2, help="pairs a step")
    parser.add_argument("--cpu-time", action="store_true", help="time steps in CPU seconds, on a busy machine")
    parser.add_argument("--growth", action="store_true", help="detalign alone, with ten times the images")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
