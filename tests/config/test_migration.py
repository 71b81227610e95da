import re
from pathlib import Path

import pytest
import yaml

from detalign.config.migration import RENAMED
from detalign.errors import InputError
from detalign.methods import METHODS, parse_hyperparameters

SOUND = {"model": "org/model", "datasets": ["org/pairs"]}


@pytest.mark.parametrize("ours", sorted(set(RENAMED.values())))
def test_advice_names_a_setting_that_exists(ours):
    schema = METHODS["dpo"].model_json_schema()
    section, _, key = ours.partition(".")
    assert section in schema["properties"]
    if key:
        [model] = re.findall(r"\$defs/(\w+)", str(schema["properties"][section]))
        assert key in schema["$defs"][model]["properties"]


def test_the_docs_list_every_renamed_setting():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    rows = [set(re.findall("`([^`]+)`", line)) for line in page.splitlines()]
    assert [theirs for theirs, ours in RENAMED.items() if not any({theirs, ours} <= row for row in rows)] == []


@pytest.mark.parametrize("given", [{"pref_beta": 0.1}, {"training_args": {"beta": 0.1}}])
def test_another_trainers_key_is_answered_with_ours(given):
    with pytest.raises(InputError, match=r"hyperparameters\.dpo_beta"):
        parse_hyperparameters("dpo", SOUND | given)


def test_the_text_to_sql_examples_are_told_a_line_that_works():
    with pytest.raises(InputError) as refusal:
        parse_hyperparameters("sft", {"model": "org/model", "dataset_subset": "easy"})
    line = yaml.safe_load(re.search("`(datasets: .*?)`", str(refusal.value))[1])
    assert parse_hyperparameters("sft", {"model": "org/model"} | line).sources[0].path == "Clinton/Text-to-sql-v1"
