"""A real trial that a test can hold in the middle of a step, through a loss of its own."""

from pathlib import Path

from tests.support.models import save_tiny_model
from tests.support.plain import BETA, random_pairs, settings, write_rows
from tests.support.slurm import wait_until

ZERO3 = {"deepspeed": str(Path(__file__).parents[2] / "deepspeed_configs" / "zero3.json")}
_LOSS = """
import itertools, os, pathlib, time
import torch

calls = itertools.count(1)


def sigmoid(chosen, rejected, settings):
    if next(calls) == 2 and os.environ["RANK"] == "0" and pathlib.Path("hold").exists():
        pathlib.Path("key").write_text(os.environ.get("JUDGE_KEY", ""))
        (held := pathlib.Path("held")).write_text(str(os.getpid()))
        while held.exists():
            time.sleep(0.05)
    pathlib.Path(f"rank{os.environ['RANK']}.pid").write_text(str(os.getpid()))
    if os.environ["RANK"] == os.environ.get("CRASHING_RANK"):
        raise SystemError("on purpose")
    return -torch.nn.functional.logsigmoid(settings.dpo_beta * (chosen.logratio - rejected.logratio))
"""


class Project:
    """A working folder with a model, pairs and that loss. Each attempt is held in its second step."""

    def __init__(self, folder, pairs=9):
        self.folder = folder
        self.model = save_tiny_model(folder / "model", tokenizer_name=None)
        self.rows = random_pairs(pairs, held_out=5)
        write_rows(folder / "pairs.jsonl", self.rows)
        (folder / "losses.py").write_text(_LOSS)

    def hyperparameters(self, training_args=None, **others):
        own = {"dpo_beta": BETA, "dpo_loss": "losses.py:sigmoid"}
        return settings("model", "pairs.jsonl", training_args, **own | others)

    def hold(self):
        (self.folder / "hold").touch()

    def wait_until_held(self):
        """Returns the process id of rank 0."""
        held = self.folder / "held"
        return int(wait_until(lambda: held.exists() and held.read_text()))

    def release(self, for_good=False):
        if for_good:
            (self.folder / "hold").unlink()
        (self.folder / "held").unlink()
