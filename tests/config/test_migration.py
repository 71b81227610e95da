import re
from pathlib import Path

import pytest
import yaml

from detalign.common.errors import InputError
from detalign.config.migration import renamed
from detalign.experiment.check import check_experiment
from detalign.experiment.file import load_experiment
from detalign.methods import METHODS, parse_hyperparameters
from tests.support.runs import write_experiment

SOUND = {"model": "org/model", "datasets": ["org/pairs"]}


@pytest.mark.parametrize("method", METHODS)
def test_advice_names_a_setting_that_exists(method):
    schema = METHODS[method].model_json_schema()
    for ours in renamed(method).values():
        section, _, key = ours.partition(".")
        assert section in schema["properties"]
        if key:
            [model] = re.findall(r"\$defs/(\w+)", str(schema["properties"][section]))
            assert key in schema["$defs"][model]["properties"]


def test_the_docs_list_every_renamed_setting():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    rows = [set(re.findall("`([^`]+)`", line)) for line in page.splitlines()]
    names = {pair for method in METHODS for pair in renamed(method).items()}
    assert [pair for pair in names if not any(set(pair) <= row for row in rows)] == []


@pytest.mark.parametrize("given", [{"pref_beta": 0.1}, {"training_args": {"beta": 0.1}}])
def test_another_trainers_key_is_answered_with_ours(given):
    with pytest.raises(InputError, match=r"hyperparameters\.dpo_beta"):
        parse_hyperparameters("dpo", SOUND | given)


@pytest.mark.parametrize(
    ("method", "given", "words"),
    [
        ("grpo", {"beta": 0.1}, "is `hyperparameters.kl_beta`."),
        ("distill", {"training_args": {"beta": 0.1}}, "is `hyperparameters.distill_beta`."),
        ("sft", {"beta": 0.1}, "`hyperparameters.dpo_beta` for dpo, and `hyperparameters.kl_beta` for grpo"),
        ("grpo", {"loss_type": "dapo"}, "is `hyperparameters.grpo_loss`."),
        ("grpo", {"max_completion_length": 9}, "is `hyperparameters.on_policy.max_new_tokens`."),
        ("dpo", {"max_completion_length": 9}, "is `hyperparameters.max_target_length`."),
        ("grpo", {"reward_funcs": ["a"]}, "is `hyperparameters.judge`."),
        ("grpo", {"on_policy": {"num_generations": 4}}, "is `hyperparameters.on_policy.answers` for"),
        ("dpo", {"data_collator": {"on_completions_only": True}}, "`data_collator` chooses"),
    ],
)
def test_advice_fits_the_method(method, given, words):
    with pytest.raises(InputError, match=re.escape(words)):
        parse_hyperparameters(method, SOUND | given)


def test_the_text_to_sql_examples_are_told_a_line_that_works():
    with pytest.raises(InputError) as refusal:
        parse_hyperparameters("sft", {"model": "org/model", "dataset_subset": "easy"})
    line = yaml.safe_load(re.search("`(datasets: .*?)`", str(refusal.value))[1])
    assert parse_hyperparameters("sft", {"model": "org/model"} | line).datasets[0].path == "Clinton/Text-to-sql-v1"


@pytest.mark.parametrize("searcher", [{}, {"metrik": "eval_loss"}], ids=str)
def test_all_unknown_keys_of_a_file_are_reported_at_once(tmp_path, searcher):
    given = {"model_nam": "org/model", "datasets": [{"path": "a/b", "splt": "train"}], "pref_beta": 0.1}
    given |= {"lora": {"rank": 4, "alfa": 8}, "training_args": {"learning_rte": 1e-6, "max_step": 3}}
    searcher = {"name": "single", "metric": "eval_loss"} | searcher
    file = write_experiment(tmp_path / "dpo.yaml", given, searcher=searcher, cutoff_len=8, resources={"pol": 1})
    with pytest.raises(InputError) as refusal:
        check_experiment(load_experiment(file))
    expected = ["model_nam", "splt", "pref_beta", "rank", "alfa", "learning_rte", "max_step", "cutoff_len", "pol"]
    assert sorted(re.findall(r"unknown key `(\w+)`", str(refusal.value))) == sorted([*expected, *list(searcher)[2:]])
    assert len(str(refusal.value).splitlines()) == len(expected) + len(searcher) - 2  # and no fault that they cause
    for line in (
        "hyperparameters.datasets.0: unknown key `splt`. Did you mean `split`?",
        "`hyperparameters.max_length`",
    ):
        assert line in str(refusal.value)
