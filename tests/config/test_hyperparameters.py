import pytest

from detalign.common.errors import InputError
from detalign.config.deepspeed import merged_training_args
from detalign.config.settings import CPU
from detalign.experiment.check import checked_settings
from detalign.methods import parse_hyperparameters

ZERO3 = {"deepspeed": {"zero_optimization": {"stage": 3}}}


def parse(method="dpo", **given):
    return parse_hyperparameters(method, {"model": "m", "datasets": ["d"]} | given)


@pytest.mark.parametrize(("method", "full", "lora"), [("dpo", 5e-7, 5e-6), ("rm", 1e-5, 1e-4), ("sft", 2e-5, 2e-4)])
def test_default_learning_rates(method, full, lora):
    assert (parse(method).learning_rate, parse(method, lora={}).learning_rate) == (full, lora)


def test_what_yaml_and_older_transformers_write_is_understood():
    given = {"learning_rate": "1e-7", "evaluation_strategy": False, "warmup_ratio": 0.03, "overwrite_output_dir": True}
    hp = parse(training_args=given, max_seq_length=512, dpo_beta=1)
    assert hp.training_args == {"learning_rate": 1e-7, "eval_strategy": "no", "warmup_steps": 0.03}
    assert (hp.max_length, hp.dpo_beta) == (512, 1.0)
    assert parse("sft", data_collator={"on_completions_only": False, "response_template": "x"}).train_on == "all"
    subsets = parse(datasets=[], dataset="a/b", dataset_subsets=[{"subset": "s", "ratio": 0.5}]).datasets
    assert [(source.path, source.subset, source.ratio) for source in subsets] == [("a/b", "s", 0.5)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dpo_bta": 1}, "Did you mean `dpo_beta`"),
        ({"lora": {"alpah": 1}}, r"hyperparameters.lora: unknown key `alpah`. Did you mean `alpha`"),
        ({"training_args": {"lerning_rate": 1}}, "Did you mean `learning_rate`"),
        ({"training_args": {"learning_rate": "fast"}}, "`learning_rate`: Input should be a valid number"),
        ({"training_args": {"optim": "adam_torch"}}, "Did you mean `adamw_torch`"),
        ({"training_args": {"save_only_model": True}}, "needs its optimizer to resume"),
        ({"weight_decay": 0.1}, "under `training_args`"),
        ({"train_on": "all"}, "belongs to distill and sft"),
        ({"dpo_beta": 0}, "hyperparameters.dpo_beta: Input should be greater than 0"),
        ({"dpo_loss": "simp"}, "Did you mean `simpo`"),
        ({"simpo_gamma": 1}, "no effect on sigmoid. Remove it, or set `dpo_loss` to one of: simpo"),
        ({"dpo_loss": ["sigmoid", "aot"], "use_weighting": True}, "not defined for aot"),
        ({"dpo_loss": ["sigmoid", "sft"], "loss_weights": [1]}, "one weight for each"),
        ({"dpo_loss": "exo_pair"}, "needs `label_smoothing`"),
        ({"dpo_loss": "orpo", "ref_model_name": "r"}, "uses no reference"),
        ({"sync_ref_model": True, "precompute_ref_log_probs": True}, "moves the reference"),
        ({"quantization": "nf4"}, "Add `lora"),
        ({"dataset_subsets": [{"subset": "s"}]}, "needs `dataset`"),
        ({"dataset": "a/b", "dataset_subsets": "s"}, "`dataset_subsets`: Input should be a valid list"),
        ({"data_collator": {"on_completion_only": True}}, "has no `on_completion_only`"),
        ({"train_on": "all", "data_collator": {"on_completions_only": True}}, "contradicts"),
        ({"training_args": {"warmup_ratio": 0.1, "warmup_steps": 2}}, "another name for `warmup_steps`"),
        ({"training_args": {"warmup_ratio": 2}}, "`warmup_ratio`: Input should be less than or equal to 1"),
        ({"warmup_ratio": 0.1}, "under `training_args`"),
        ({"lora": {"lora_alpha": 8}}, "Did you mean `alpha`"),
        ({"model_kwargs": {"torch_dtype": "auto"}}, "Did you mean `dtype`"),
        ({"model_name": "other"}, "another name for `model_name`"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_named_with_its_mend(given, message):
    with pytest.raises(InputError, match=message):
        parse(**given)


@pytest.mark.parametrize(
    ("given", "args", "slots", "message"),
    [
        ({"quantization": "nf4", "lora": {}}, ZERO3, 2, "zero2.json"),
        ({"badam": {}}, {}, 2, "one rank"),
        ({}, {"fsdp": True, "fsdp_config": {"version": 1}}, 2, "FSDP1"),
        ({}, {"fsdp": "no_shard"}, 2, "shards fully"),
        ({}, {"fsdp": True} | ZERO3, 2, "Keep one"),
        ({}, {"parallelism_config": {"pp_size": 2}} | ZERO3, 2, "`pp_size` does not combine"),
        ({}, {"parallelism_config": {"pp_size": 2, "tp_size": 2}}, 4, "`pp_size` does not combine"),
        ({}, {"parallelism_config": {"pp_size": 2}}, 3, "groups of 2"),
        ({}, {"parallelism_config": {"pp_size": 2}, "fp16": True}, 2, "Use `bf16`"),
        ({}, {"deepspeed": {"pipeline": {"stages": 2}}}, 2, "pp_size: N"),
        ({}, {"parallelism_config": {"sp_size": 2}}, 3, "groups of 2"),
        ({}, {"parallelism_config": {"tp_size": 2}} | ZERO3, 2, "fsdp: true"),
        ({}, {"deepspeed": "absent.json"}, 1, "cannot read absent.json"),
        ({}, {"deepspeed": {"train_batch_size": 7}}, 2, 'Set `train_batch_size` to "auto"'),
        ({"lora": {"plus_ratio": 4}}, {"deepspeed": {"optimizer": {"type": "AdamW"}}}, 1, "needs two"),
        ({"datasets": [{"path": "d", "streaming": True}]}, {}, 1, "max_steps"),
    ],
    ids=str,
)
def test_a_combination_that_cannot_work_names_the_nearest_that_does(given, args, slots, message):
    with pytest.raises(InputError, match=message):
        checked_settings(parse(training_args=args, **given), slots, CPU)


def test_sizes_that_only_the_deepspeed_file_states_are_taken_from_it():
    hp = parse(training_args={"deepspeed": {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2}})
    args = merged_training_args(hp, data_ranks=2)
    assert (args["per_device_train_batch_size"], args["gradient_accumulation_steps"]) == (2, 3)


def test_an_empty_dataset_adds_no_source():
    hp = parse_hyperparameters("sft", {"model": "org/model", "datasets": "a.jsonl", "dataset": ""})
    assert [source.path for source in hp.datasets] == ["a.jsonl"]
