"""`detalign run --estimate` against the time that the same run then takes, with SmolLM2-135M-Instruct.

    python benchmarks/estimate.py gsm8k_chat_train.jsonl orca_dpo_validation.jsonl

The estimate and the run are each a fresh process with an empty cache of its own, and the run is timed by the clock
from start to exit. SFT trains all weights on the first file. DPO trains an adapter on the second, and its judge is a
reward model with a random head, which costs as much as a trained one. The on-policy runs are the shipped experiments.
`steady` is on_policy.yaml at the default learning rate, at which its answers hardly change.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ESTIMATE = "import detalign, sys; found = detalign.estimate(sys.argv[1]); found.show(); print(found.hours * 3600)"
REWARD_MODEL = """
import sys, transformers
transformers.set_seed(0)
transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[1], num_labels=1).save_pretrained(sys.argv[2])
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def write_experiment(folder: Path, method: str, **hyperparameters: Any) -> Path:
    experiment = {
        "entrypoint": f"python3 -m detalign.entrypoints.{method}",
        "searcher": {"name": "single", "metric": "eval_loss"},
        "hyperparameters": {"model_name": MODEL} | hyperparameters,
    }
    (path := folder / f"{method}.yaml").write_text(json.dumps(experiment))
    return path


def experiments(folder: Path, conversations: Path, pairs: Path) -> dict[str, Path]:
    steady = yaml.safe_load((ROOT / "experiments/on_policy.yaml").read_text())
    del steady["hyperparameters"]["training_args"]["learning_rate"]
    (folder / "steady.yaml").write_text(json.dumps(steady))
    return {
        "sft": write_experiment(folder, "sft", datasets=[{"path": str(conversations), "number_of_samples": 200}]),
        "dpo": write_experiment(
            folder,
            "dpo",
            datasets=[{"path": str(pairs), "number_of_samples": 80}],
            eval_fraction=0.4,
            max_length=256,
            lora={},
            judge=str(folder / "judge"),
            generation={"max_new_tokens": 48},
            training_args={"per_device_train_batch_size": 2},
        ),
        "on_policy": ROOT / "experiments/on_policy.yaml",
        "grpo": ROOT / "experiments/grpo.yaml",
        "tools": ROOT / "experiments/tools.yaml",
        "steady": folder / "steady.yaml",
    }


def timed(*arguments: Any) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, *map(str, arguments)], os.environ | {"DETALIGN_CACHE": cache}
        started = time.monotonic()
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
        seconds = time.monotonic() - started
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, done.stdout


def compare(name: str, file: Path, output: Path) -> None:
    took, printed = timed("-c", ESTIMATE, file)
    *shown, estimated = printed.splitlines()
    print(*shown, sep="\n", flush=True)
    measured, _ = timed("-m", "detalign", "run", file, "--output", output)
    print(
        f"{name}: estimated {float(estimated):.0f} s, measured {measured:.0f} s "
        f"({float(estimated) / measured - 1:+.0%}). The estimate took {took:.0f} s.\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("conversations", type=Path)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--only", nargs="+", choices=["sft", "dpo", "on_policy", "grpo", "tools", "steady"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder for the runs, which are then kept")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := (options.keep or Path(scratch)).resolve()).mkdir(exist_ok=True)
        files = experiments(folder, options.conversations.resolve(), options.pairs.resolve())
        for name in options.only or files:
            if name == "dpo":
                timed("-c", REWARD_MODEL, MODEL, folder / "judge")
            compare(name, files[name], folder / name)


if __name__ == "__main__":
    main()
