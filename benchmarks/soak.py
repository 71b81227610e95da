"""Kills a two-rank ZeRO-3 run again and again, and holds its result against that of an unbroken run.

    python benchmarks/soak.py [--kills 20] [--seed 0]

The run is DPO with AdamW on a tiny random Llama, shuffled, over several epochs, and saved every other step. Each kill
is a SIGKILL of one rank or of both. Four in five come at a random time in an attempt's second round of steps and
saving, and the fifth while the attempt starts and reads its checkpoint. The ranks are frozen for an instant before a
kill, to see whether a save was under way. Exits 1 unless weights and metrics are the unbroken run's, to the last bit.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from detalign.doctor.random_model import write_experiment, write_model, write_pairs
from detalign.experiment.file import Experiment
from detalign.local.runner import Runner
from detalign.storage.checkpoint.manifest import verify
from detalign.storage.run_folder import RunFolder, TrialFolder

ZERO3 = Path(__file__).parents[1] / "deepspeed_configs" / "zero3.json"
SAVE_STEPS = 2


def attempt(experiment: Experiment, folder: RunFolder) -> str | None:
    """What `detalign run` does, but for the report. Returns the trial's error."""
    with folder.claim(experiment):
        runner = Runner(experiment, folder)
        runner.run()
    return str(runner.errors[1]) if runner.errors else None


def last_step(trial: TrialFolder) -> int:
    return max((row["step"] for row in trial.read_metrics()), default=0)


class Killer(threading.Thread):
    def __init__(self, trial: TrialFolder, rng: random.Random, startup: float | None) -> None:
        """With `startup`, the seconds that an attempt takes to its first step, the kill comes within those."""
        super().__init__(daemon=True)
        self.trial, self.startup, self.over = trial, startup, threading.Event()
        self.share, self.victims = rng.random(), rng.choice([[0], [1], [0, 1]])
        self.resumed = max(trial.checkpoint_steps(), default=0)
        self.since = time.time()
        self.moment: str | None = None

    def steps_done(self) -> int:
        """An attempt begins by forgetting the metrics after its checkpoint."""
        fresh = self.trial.metrics.exists() and self.trial.metrics.stat().st_mtime > self.since
        return last_step(self.trial) - self.resumed if fresh else 0

    def wait_for(self, reached: Callable[[], bool]) -> float:
        while not reached() and not self.over.wait(0.01):
            pass
        return time.time() - self.since

    def run(self) -> None:
        self.wait_for(lambda: len(multiprocessing.active_children()) == 2)
        window = self.startup
        if window is None:  # one round of steps and a save is timed, and the kill falls somewhere in the next
            self.startup = self.wait_for(lambda: self.steps_done() > 0)
            window = self.wait_for(lambda: self.steps_done() > SAVE_STEPS) - self.startup
        if self.over.wait(self.share * window):
            return
        ranks = sorted(process.pid or 0 for process in multiprocessing.active_children())
        for pid in ranks:
            os.kill(pid, signal.SIGSTOP)
        saving = any(self.trial.scratch.glob("checkpoint-*")) or any(self.trial.scratch.glob("pruned-*"))
        self.moment = "in a save" if saving else "between saves" if self.steps_done() else "while starting"
        for rank, pid in enumerate(ranks):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if rank in self.victims else signal.SIGCONT)


def history(trial: TrialFolder) -> list[dict[str, Any]]:
    return [{name: x for name, x in row.items() if name != "tokens_per_second"} for row in trial.read_metrics()]


def distance(one: Path, other: Path) -> float:
    first, second = (load_file(folder / "model.safetensors") for folder in (one, other))
    assert first.keys() == second.keys()
    return sum(float(((first[name] - second[name]).astype("float64") ** 2).sum()) for name in first) ** 0.5


def soak(folder: Path, kills: int, seed: int) -> dict[str, Any]:
    steps = 2 * SAVE_STEPS * (kills + 1)
    model = write_model(folder / "model", width=32, layers=2, vocabulary=256)
    args = {"deepspeed": str(ZERO3), "learning_rate": 1e-3, "weight_decay": 0.1, "max_steps": steps, "use_cpu": True}
    args |= {
        "per_device_train_batch_size": 2,
        "logging_steps": 1,
        "save_steps": SAVE_STEPS,
        "eval_steps": 3 * SAVE_STEPS,
    }
    data = write_pairs(folder / "pairs.jsonl", train=45, held_out=3, tokens=(8, 40), vocabulary=256)
    experiment = write_experiment(folder, model, data, "dpo", slots=2, training_args=args)

    unbroken, broken = RunFolder(folder / "unbroken"), RunFolder(folder / "broken")
    if error := attempt(experiment, unbroken):
        sys.exit(error)
    rng, moments, startup, trial = random.Random(seed), Counter[str](), None, broken.trial(1)
    for number in range(1, kills + 1):
        killer = Killer(trial, rng, startup if number % 5 == 0 else None)
        killer.start()
        error = attempt(experiment, broken)
        killer.over.set()
        killer.join()
        if not (killer.moment and error and "ended by a signal" in error):
            sys.exit(f"Attempt {number} did not end by its kill: {error or 'it finished'}")
        startup = killer.startup
        moments[killer.moment] += 1
        print(f"Kill {number}: ranks {killer.victims}, {killer.moment}, at step {last_step(trial)}", file=sys.stderr)
    if error := attempt(experiment, broken):
        sys.exit(error)
    verify(trial.model)
    return {
        "steps": steps,
        "kills": dict(moments),
        "weights_moved": distance(unbroken.trial(1).model, model),
        "weights_differ": distance(trial.model, unbroken.trial(1).model),
        "same_metrics": history(trial) == history(unbroken.trial(1)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = soak(Path(folder), options.kills, options.seed)
    print(json.dumps(found, indent=2))
    sys.exit(0 if found["weights_moved"] and not found["weights_differ"] and found["same_metrics"] else 1)


if __name__ == "__main__":
    main()
