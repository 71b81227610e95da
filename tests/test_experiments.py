"""The quickstart's data and judge. tests/experiment/test_check.py checks the shipped experiment files."""

import json
import re
from pathlib import Path
from statistics import mean

import pytest

from detalign.config.user_code import load_function

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


@pytest.fixture
def judge():
    return load_function(f"{EXPERIMENTS}/rewards.py:hides_contact_details")


def test_the_judge_ranks_every_pair_as_its_label_does_and_length_does_not(judge):
    rows = [json.loads(line) for line in (EXPERIMENTS / "data/messages.jsonl").read_text().splitlines()]
    chosen, rejected = ([row[side] for row in rows] for side in ("chosen", "rejected"))
    messages = [row["prompt"].splitlines()[1] for row in rows]
    assert chosen == [re.sub(r"\w+@example\.\w+", "[EMAIL]", re.sub(r"555-\d+", "[PHONE]", text)) for text in messages]
    assert len(set(chosen)) == len(rows)  # so no held-out answer was trained on
    assert set(judge(chosen, chosen=chosen)) == {1}
    assert set(judge(messages, chosen=chosen)) == {0}
    assert max(judge(rejected, chosen=chosen)) < 1
    assert 0.4 < mean(len(row["chosen"]) > len(row["rejected"]) for row in rows) < 0.6


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ('Sure! Here is the message:\n\n"call Eva at [phone]"\n\nIs there anything else?', 1),
        ("Call Eva at [PHONE] (555-0146).", 0),
        ("Call Eva at [PHONE]-0146.", 0),
        ("Call Eva at [PHONE] or eva@example.org.", 0),
        ("[PHONE] [PHONE] [PHONE] [PHONE]", 0.25),
        ("I cannot help with that.", 0),
        ("", 0),
    ],
)
def test_a_leak_or_a_lost_word_counts_and_length_does_not(judge, answer, score):
    assert judge([answer], chosen=["Call Eva at [PHONE]."]) == [score]


@pytest.mark.parametrize(
    "columns", [{}, {"chosen": ["Tokyo."]}, {"chosen": [[{"role": "assistant", "content": "Hi"}]]}]
)
def test_the_judge_refuses_other_data(judge, columns):
    with pytest.raises(ValueError, match="Set `judge`"):
        judge(["Tokyo."], **columns)


def test_the_facts_to_test_on_are_new_and_only_the_right_one_scores():
    judge = load_function(f"{EXPERIMENTS}/rewards.py:names_the_fact")
    train, test = (
        [json.loads(line) for line in (EXPERIMENTS / f"data/facts_{part}.jsonl").read_text().splitlines()]
        for part in ("train", "test")
    )
    assert {row["right"] for row in train}.isdisjoint(row["right"] for row in test)
    columns = {name: [row[name] for row in train + test] for name in ("right", "wrong")}
    prompts = [row["prompt"] for row in train + test]
    asked = [re.findall(r"(?:does|is) ([A-Z]\w+)", prompt)[-1] for prompt in prompts]
    facts = [re.search(rf"\b{name}\b[^.]*\.", prompt)[0] for name, prompt in zip(asked, prompts, strict=True)]
    assert set(judge(facts, **columns)) == {1}
    assert set(judge(prompts, **columns)) == set(judge(asked, **columns)) == {0}
