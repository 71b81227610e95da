"""Two real CPU ranks against one process."""

import functools
import json

import pytest
import torch

from detalign.common.errors import InputError
from detalign.common.files import read_json
from detalign.methods import parse_hyperparameters
from detalign.models.low_bits import with_low_bits
from detalign.runtime.storage.run_folder import TrialFolder
from tests.support.plain import (
    BETA,
    assert_same_run,
    assert_same_update,
    logged,
    open_plainly,
    random_pairs,
    run_trial_here,
    settings,
    train,
    train_twice,
    trained_weights,
)
from tests.support.runs import on_ranks, run_experiment
from tests.support.scoring import examples_of
from tests.support.trained import CONFIGS

ZERO = {file.stem: {"deepspeed": str(file)} for file in sorted(CONFIGS.glob("*.json"))}
SPLITS = {
    "ddp": {},
    **ZERO,
    "fsdp2": {"fsdp": True},
    "tp": {"parallelism_config": {"tp_size": 2}},
    "sp": {"parallelism_config": {"sp_size": 2}},
    "sp+zero3": {"parallelism_config": {"sp_size": 2}} | ZERO["zero3"],
}
LORA = {"lora": {"r": 4, "plus_ratio": 4, "use_rslora": True, "alpha": 8}}
SLOW = pytest.mark.slow
LIVE = {"precompute_ref_log_probs": False}
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1}


def steps_of_four(split):
    """One example a micro-batch. The last step has one example, so a rank has none."""
    ranks = 2 if split in SPLITS and "parallelism_config" not in SPLITS[split] else 1
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // ranks}
    return sizes | {"max_grad_norm": 1.0, "weight_decay": 0.1, "gradient_checkpointing": True} | SPLITS.get(split, {})


@pytest.fixture(scope="module")
def alone(material, tmp_path_factory):
    @functools.cache
    def run(method, others):
        folder = tmp_path_factory.mktemp("alone")
        return train(folder / "run", method, material(method), steps_of_four(None), **json.loads(others))

    return lambda method, others: run(method, json.dumps(others))


CASES = [
    *(("dpo", split, others) for split in SPLITS for others in ({}, LORA)),
    *((method, split, {}) for method in ("sft", "rm") for split in ("zero3", "fsdp2", "tp", "sp")),
    ("rm", "zero3", LORA),
    *(("dpo", split, {"lora": {"use_dora": True}}) for split in ("ddp", "zero2", "zero3", "sp")),
    *(("dpo", split, LORA | {"quantization": "nf4"}) for split in ("ddp", "sp")),
    ("dpo", "zero3", LIVE | {"max_tokens_per_batch": 40}),
    ("dpo", "zero3", LIVE | LORA),
    ("dpo", "zero3", SYNC),
    ("dpo", "zero3", {"packing": False}),
    ("dpo", "fsdp2", SYNC),
]
# One case of each split and method. The others are marked slow.
QUICK = [
    *(("dpo", split, {}) for split in ("ddp", "zero1", "zero2", "zero3", "fsdp2", "tp", "sp")),
    *(("dpo", split, LORA) for split in ("zero2_offload", "fsdp2")),
    ("sft", "zero3", {}),
    ("rm", "fsdp2", {}),
]
CASES.sort(key=lambda case: list(SPLITS).index(case[1]))
CASES = [case if case in QUICK else pytest.param(*case, marks=SLOW) for case in CASES]


@pytest.mark.parametrize(("method", "split", "others"), CASES, ids=str)
def test_two_ranks_give_one_process_update_and_figures(
    material, alone, on_shared_ranks, tmp_path, method, split, others
):
    given, expected, found = material(method), alone(method, others), TrialFolder(tmp_path / "trial")
    own = {"cache_dir": str(tmp_path / "cold")} | ({"dpo_beta": BETA} if method == "dpo" else {})
    hparams = settings(given.model, given.data, steps_of_four(split), **others | own)
    on_shared_ranks(2, split, functools.partial(run_trial_here, hparams, found.path, method))
    assert_same_update(*(open_plainly(folder, method) for folder in (found.model, expected.model, given.model)))
    (ours,), (theirs,) = logged(found, "validation"), logged(expected, "validation")
    assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    for name in ("loss", "grad_norm"):
        ours, theirs = ([row[name] for row in logged(trial, "training")] for trial in (found, expected))
        assert ours == pytest.approx(theirs, rel=1e-3)
    layout = read_json(found.model / "artifacts" / "trial.json")["layout"]
    assert layout == ("packed" if others.get("packing", True) else "padded")


def _report_shares(hyperparameters, scratch, ask):
    from detalign.models.probe import choose_layout
    from detalign.models.scorer import Scorer
    from detalign.runtime.distributed.shards import local_part, reshard
    from detalign.runtime.protocol import Goal
    from detalign.training.trial.setup import join, set_up

    hp = parse_hyperparameters("dpo", hyperparameters)
    setup = set_up(hp, *join(hp), Goal("eval_loss", True), scratch)
    for model in (setup.factory.policy(), setup.factory.frozen(setup.factory.start).load()):
        reshard(model)
        weight = next(weight for name, weight in model.named_parameters() if "up_proj" in name)
        ask(("weights", local_part(weight).numel() / (32 * 64)))
    scorer = Scorer(model, setup.placement)
    choose_layout(scorer, True, 64, training=False)
    batch = scorer.batch(examples_of(random_pairs(3)))
    layer = scorer.transformer.model.layers[0]
    layer.register_forward_hook(lambda _, __, output: ask(("tokens", output.shape[1] / batch.computed_tokens)))
    with scorer.evaluating():
        scorer(batch)


@pytest.mark.parametrize(
    ("split", "weights", "tokens"), [("zero3", 0.5, 1), ("fsdp2", 0.5, 1), ("tp", 0.5, 1), ("sp", 1, 0.5)]
)
def test_policy_reference_or_rows_really_are_split(material, tmp_path, split, weights, tokens):
    hyperparameters = settings(material().model, material().data, SPLITS[split])
    told = on_ranks(functools.partial(_report_shares, hyperparameters, tmp_path), 2)
    assert sorted(told) == [("tokens", tokens)] * 2 + [("weights", weights)] * 4


ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 1}
SAVING = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3, "save_total_limit": 9}


@pytest.mark.parametrize(
    ("split", "others"),
    [
        ("ddp", {}),
        ("zero2", LORA | {"quantization": "nf4"}),
        ("zero3", SYNC),
        pytest.param("zero3_offload", LORA, marks=SLOW),
        pytest.param("fsdp2", {}, marks=SLOW),
        ("fsdp2", LORA),
        pytest.param("tp", {}, marks=SLOW),
        pytest.param("sp", {}, marks=SLOW),
    ],
    ids=str,
)
def test_a_resume_with_a_cold_cache_gives_the_unbroken_run(material, tmp_path, split, others):
    others = others | {"samples": 2, "sample_max_new_tokens": 3, "shuffle": True}
    trials = train_twice(tmp_path, "dpo", material(), steps_of_four(split) | ADAM | SAVING, slots=2, **others)
    assert_same_run(*trials)
    samples = [read_json(trial.model / "artifacts" / "samples.json")["samples"] for trial in trials]
    assert samples[0] == samples[1]
    assert [sample["after"] is not None for sample in samples[0]] == [True, True]


@SLOW
@pytest.mark.parametrize("split", ["ddp", "zero2", "zero3", "sp"])
def test_8_bit_adam_follows_one_process_and_resumes(material, tmp_path, split):
    """ZeRO hands it flat shards, whose blocks round the state in another way than whole weights' do."""
    args = ADAM | SAVING | {"optim": "adamw_bnb_8bit"}
    found, unbroken = train_twice(tmp_path, "dpo", material(), steps_of_four(split) | args, slots=2)
    assert_same_run(found, unbroken)
    expected = train(tmp_path / "alone", "dpo", material(), steps_of_four(None) | args)
    within = 0.1 if "zero" in split else 1e-3
    assert_same_update(*map(open_plainly, (found.model, expected.model, material().model)), within=within)


@pytest.mark.slow
def test_a_users_own_file_with_optimizer_scheduler_and_sizes_works(material, tmp_path):
    own = {
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": "auto",
        "fp16": {"enabled": "auto", "loss_scale": 0},
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")},
        "scheduler": {
            "type": "WarmupLR",
            "params": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps"), "auto"),
        },
        "zero_optimization": {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True},
    }
    (tmp_path / "own.json").write_text(json.dumps(own))
    given = settings(material().model, material().data)
    given["training_args"] = {"deepspeed": str(tmp_path / "own.json"), "learning_rate": 1e-3, "num_train_epochs": 3}
    losses = [row["loss"] for row in logged(run_experiment(tmp_path / "run", given, slots=2).trial(1), "training")]
    assert len(losses) == 9
    assert losses[-1] < losses[0] - 0.05

    given["training_args"]["per_device_train_batch_size"] = 2
    with pytest.raises(InputError, match=r"own.json sets `train_micro_batch_size_per_gpu` to 1"):
        run_experiment(tmp_path / "other", given, slots=2)


@SLOW
def test_tensor_parallelism_within_fsdp2_on_four_ranks(material, alone, tmp_path):
    args = steps_of_four("fsdp2") | SPLITS["tp"]
    found = train(tmp_path / "run", "dpo", material(), args, slots=4)
    assert_same_update(*map(open_plainly, (found.model, alone("dpo", {}).model, material().model)))


@pytest.mark.parametrize(
    ("args", "within"),
    [
        ({"fp16": True}, 0.002),
        pytest.param({"fp16": True} | ZERO["zero2"], 0.001, marks=SLOW),  # on the CPU this computes in fp32
        ({"bf16": True} | ZERO["zero3"], 0.25),  # these weights are also saved in bf16
        pytest.param({"bf16": True, "fsdp": "full_shard offload"}, 0.02, marks=SLOW),
    ],
    ids=str,
)
def test_half_precision_follows_fp32(material, alone, tmp_path, args, within):
    found = train(tmp_path / "run", "dpo", material(), steps_of_four("ddp") | args, slots=2)
    ours, theirs = ([row["loss"] for row in logged(trial, "training")] for trial in (found, alone("dpo", {})))
    assert ours == pytest.approx(theirs, abs=0.05)
    masters = found.checkpoint(found.checkpoint_steps()[-1]) / "master_weights"  # the model is these, rounded
    trained, start = open_plainly(masters if masters.is_dir() else found.model), open_plainly(material().model)
    for name, weight in start.named_parameters() if masters.is_dir() else ():  # norms of 1 were given low bits
        dtype = torch.float16 if args.get("fp16") else torch.bfloat16
        trained.get_parameter(name).data -= with_low_bits(weight, dtype, f"42/{name}") - weight.data
    assert_same_update(trained, open_plainly(alone("dpo", {}).model), start, within=within)


@pytest.mark.parametrize("split", ["zero2_offload", pytest.param("zero3", marks=SLOW)])
def test_an_adapter_that_deepspeed_trains_in_bf16_is_saved_from_its_fp32_copy(material, alone, tmp_path, split):
    found = train(tmp_path / "run", "dpo", material(), steps_of_four(split) | {"bf16": True}, slots=2, **LORA)
    assert all((weight != weight.bfloat16()).any() for weight in trained_weights(found).values())
    assert_same_update(*map(open_plainly, (found.model, alone("dpo", LORA).model, material().model)), within=0.05)
