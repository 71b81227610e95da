"""Finished runs that several tests of checkpoints read, and the two commands as a user calls them."""

import contextlib
import functools
import io
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tests.support.models import save_tiny_model
from tests.support.plain import as_supervised, plain_loss, random_pairs, settings, write_rows
from tests.support.runs import run_experiment

CONFIGS = Path(__file__).parents[2] / "deepspeed_configs"
ZERO2, ZERO3 = ({"deepspeed": str(CONFIGS / f"zero{stage}.json")} for stage in (2, 3))
ZERO3_OF_ALL = {"deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}}
"""The shipped file leaves small weights whole, and a tiny model has few others."""
ROWS = as_supervised(random_pairs(8, held_out=3))
EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
# Steps large enough to tell apart by their losses. Weight decay makes two parameter groups.
EVERY_STEP |= {"save_total_limit": 9, "learning_rate": 1.0, "weight_decay": 0.01}


def sft_run(tmp_path_factory, zero=None, architecture="llama", width=15, training_args=None, **others):
    """Two steps of SFT on ROWS, each validated and saved. Shared between tests: copy it before changing it.

    The width is odd so that shards need padding.
    """
    return _sft_run(
        tmp_path_factory.getbasetemp(), zero, architecture, width, json.dumps([training_args or {}, others])
    )


@functools.cache
def _sft_run(temp, zero, architecture, width, changes):
    training_args, others = json.loads(changes)
    folder = Path(tempfile.mkdtemp(prefix="sft-", dir=temp))
    model = save_tiny_model(
        folder / "base", architecture, None, hidden_size=width, num_attention_heads=1, num_key_value_heads=1
    )
    args = EVERY_STEP | {"per_device_train_batch_size": 2 if zero else 4} | training_args
    args |= {"deepspeed": str(CONFIGS / f"{zero}.json")} if zero else {}
    hparams = settings(model, write_rows(folder / "rows.jsonl", ROWS), args, cache_dir=str(folder / "cache"), **others)
    return run_experiment(folder / "run", hparams, "sft", slots=2 if zero else 1)


def held_out_loss(model):
    with torch.no_grad():
        return float(plain_loss("sft", model, None, [row for row in ROWS if row["split"] == "eval"]))


def reported_loss(run, step):
    """What the model in training, sharded or adapted, scored at that step."""
    rows = run.trial(1).read_metrics()
    return next(row["eval_loss"] for row in rows if (row["group"], row["step"]) == ("validation", step))


def logits(model, ids=(5, 9, 77, 3, 120, 41)):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits


def _call(main, arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch("sys.argv", ["command", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            status = exit.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def _checked(result, status):
    assert result.status == status, result.err
    assert "Traceback" not in result.err
    return result


def ckpt(*arguments, status=0):
    from checkpoints_util.cli import main

    return _checked(_call(main, arguments), status)


def detalign(*arguments, status=0):
    from detalign.cli.main import main

    return _checked(_call(main, arguments), status)


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
