"""Hybrid and multimodal models on two ranks, whose rows make different numbers of groups."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from detalign.common.errors import InputError
from detalign.common.files import read_json
from tests.support.families import open_published, save_family
from tests.support.plain import (
    RATE,
    assert_same_run,
    assert_same_update,
    logged,
    plain_loss,
    train,
    train_plainly,
    train_twice,
    write_rows,
)
from tests.support.trained import ZERO3_OF_ALL

pytestmark = pytest.mark.slow

SHARDINGS = {
    "ddp": {"gradient_checkpointing": True},
    "zero3": ZERO3_OF_ALL,
    "fsdp2": {"fsdp": True},
    "sp": {"parallelism_config": {"sp_size": 2}},
    "tp": {"parallelism_config": {"tp_size": 2}},
}


def saved(folder, family, **changes):
    def ids(length):
        return np.random.default_rng(length).integers(3, 128, length).tolist()

    lengths = [(9, 90, 3), (7, 4, 5), (5, 6, 8), (4, 7, 9), (8, 5, 6)]
    rows = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), map(ids, one), strict=True)) for one in lengths]
    rows = [row | {"split": "train" if number < 4 else "eval"} for number, row in enumerate(rows)]
    model = save_family(folder / "base", family, **changes)
    return SimpleNamespace(model=model, rows=rows, data=write_rows(folder / "rows.jsonl", rows))


@pytest.mark.parametrize(
    ("family", "sharding"),
    [
        ("Qwen4", "ddp"),
        ("Qwen3.5", "zero3"),
        ("Granite 4", "zero3"),
        ("Qwen3.5", "fsdp2"),
        ("gpt-oss", "sp"),
        ("Qwen3.5", "tp"),
    ],
)
def test_a_dpo_update_equals_plain_pytorch(tmp_path, family, sharding):
    given = saved(tmp_path, family)
    args = SHARDINGS[sharding] | {"per_device_train_batch_size": 4 if sharding in ("sp", "tp") else 2}
    trial = train(tmp_path / "run", "dpo", given, args, slots=2, router_aux_loss_coef=0)
    assert read_json(trial.model / "artifacts" / "trial.json")["layout"] == "packed"
    start, expected = open_published(given.model), open_published(given.model)
    plain_loss("dpo", expected, start, given.rows[:4]).backward()
    torch.optim.SGD(expected.parameters(), RATE).step()
    assert_same_update(open_published(trial.model), expected, start)


def test_tensor_parallelism_counts_each_micro_batch_once_in_the_norms_of_heads(tmp_path):
    given = saved(tmp_path, "Qwen3")
    args = SHARDINGS["tp"] | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
    trial = train(tmp_path / "run", "dpo", given, args, slots=2)
    expected, _ = train_plainly("dpo", given.model, given.rows, step_size=4)
    assert_same_update(open_published(trial.model), expected, open_published(given.model))


def test_fsdp2_updates_tied_embeddings_whose_rows_the_ranks_do_not_divide(tmp_path):
    given = saved(tmp_path, "Llama 3", vocab_size=301)
    for row in given.rows:  # tokens of the second rank's shard, which is the padded one
        row["prompt_ids"] = [200 + token % 3 for token in row["prompt_ids"]]
    write_rows(given.data, given.rows)
    args = SHARDINGS["fsdp2"] | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    trial = train(tmp_path / "run", "dpo", given, args, slots=2)
    expected, _ = train_plainly("dpo", given.model, given.rows, step_size=2)
    assert_same_update(open_published(trial.model), expected, open_published(given.model))


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3 MoE"])
def test_lora_resumes_under_zero3_and_opens_on_the_published_class(tmp_path, family):
    given = saved(tmp_path, family)
    args = ZERO3_OF_ALL | {"optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 4}
    args |= {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 9}
    trial, unbroken = train_twice(tmp_path, "dpo", given, args, slots=2, lora={})
    assert_same_run(trial, unbroken)
    with torch.no_grad():
        loss = plain_loss("dpo", open_published(given.model, trial.model), open_published(given.model), given.rows[4:])
    assert float(loss) == pytest.approx(logged(trial, "validation")[-1]["eval_loss"], rel=1e-4)


def test_sequence_parallelism_is_refused_for_recurrent_layers(tmp_path):
    with pytest.raises(InputError, match=r"need whole sequences\. Remove `sp_size`"):
        train(tmp_path / "run", "dpo", saved(tmp_path, "LFM2"), SHARDINGS["sp"], slots=2)
