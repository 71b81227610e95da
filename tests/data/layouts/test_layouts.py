import re

import pytest
import yaml

from detalign.common.errors import InputError
from tests.support.data import assistant, pairs, prepared, system, texts, trained, user, write_rows

ONE_TURN = ("<s><system>S</s>\n<user>Q</s>\n<assistant>", "Yes</s>", "No</s>")
TWO_TURNS = ("<s><user>P</s>\n<assistant>A</s>\n<user>Q</s>\n<assistant>", "Yes</s>", "No</s>")
SQ, PAQ = [system("S"), user("Q")], [user("P"), assistant("A"), user("Q")]
YES, NO = assistant("Yes"), assistant("No")
HH = "\n\nHuman: P\n\nAssistant: A\n\nHuman: Q\n\nAssistant:"


def shared_gpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def typed(messages):
    return [message | {"content": [{"type": "text", "value": message["content"]}]} for message in messages]


PAIRED = {
    "truthy": ({"id": "7", "system": "S", "prompt": "Q", "chosen": "Yes", "rejected": "No"}, ONE_TURN),
    "orca": ({"system": "S", "question": "Q", "chosen": "Yes", "rejected": "No"}, ONE_TURN),
    "messages": ({"prompt": SQ, "chosen": [YES], "rejected": [NO]}, ONE_TURN),
    "dpo-mix": ({"chosen": [*PAQ, YES], "rejected": [*PAQ, NO], "chosen_rating": 5, "dataset": "x"}, TWO_TURNS),
    "ultrafeedback": (
        {"prompt": "P", "chosen": [*PAQ, YES], "rejected": [*PAQ, NO], "messages": [*PAQ, YES]},
        TWO_TURNS,
    ),
    "whole, after the prompt": ({"prompt": SQ, "chosen": [*SQ, YES], "rejected": [*SQ, NO]}, ONE_TURN),
    "whole, with system apart": ({"system": "S", "chosen": [SQ[1], YES], "rejected": [SQ[1], NO]}, ONE_TURN),
    "hh-rlhf": ({"chosen": f"{HH} Yes", "rejected": f"{HH} No"}, TWO_TURNS),
    "hh-rlhf, prompt apart": ({"prompt": HH, "chosen": "Yes", "rejected": "No"}, TWO_TURNS),
    "helpsteer, first": ({"context": PAQ, "response1": "Yes", "response2": "No", "overall_preference": -2}, TWO_TURNS),
    "helpsteer, second": ({"context": PAQ, "response1": "No", "response2": "Yes", "overall_preference": 1}, TWO_TURNS),
    "paddle": ({"src": ["P", "Q"], "tgt": ["A"], "response": ["No", "Yes"], "sort": [0, 1]}, TWO_TURNS),
    "oumi": ({"messages": SQ, "chosen": [YES], "rejected": [NO], "tools": None}, ONE_TURN),
    "openai": ({"input": {"messages": SQ}, "preferred_output": [YES], "non_preferred_output": [NO]}, ONE_TURN),
    "sharegpt": (
        {
            "conversations": shared_gpt(("system", "S"), ("human", "Q")),
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        ONE_TURN,
    ),
    "typed parts": ({"chosen_messages": typed([*SQ, YES]), "rejected_messages": typed([*SQ, NO])}, ONE_TURN),
    "alpaca": ({"instruction": "Q", "input": "", "history": [["P", "A"]], "output": ["Yes", "No"]}, TWO_TURNS),
    "bare texts": ({"chosen": "Is it so? Yes", "rejected": "Is it so? No"}, ("<s>Is it so?", " Yes</s>", " No</s>")),
}


@pytest.fixture
def load(tmp_path):
    def load(rows, method="dpo", columns=None, **settings):
        return prepared(
            {"path": write_rows(tmp_path / "rows.jsonl", rows), "columns": columns or {}}, method, **settings
        )

    return load


@pytest.mark.parametrize("name", PAIRED)
def test_paired_layouts(load, name):
    row, expected = PAIRED[name]
    assert [texts(example) for example in load([row]).train] == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q\nI"), YES]},
        {"conversations": shared_gpt(("human", "Q\nI"), ("gpt", "Yes"), ("human", "Bye"))},
        {"prompt": "Q\nI", "completion": "Yes"},
        {"prompt": [user("Q\nI")], "completion": [YES]},
        {"prompt": "Q\nI", "text": "Yes", "seed_data": "web"},
        {"prompt": "Q\nI", "messages": [user("Q\nI"), YES]},
        {"instruction": "Q", "input": "I", "output": "Yes", "text": "### Instruction: all of it"},
        {"instruction": "Q", "input": "I", "output": "Yes", "prompt": "### Q I Yes"},
        {"question": "Q", "answer": "42", "messages": [user("Q\nI"), YES]},
        {"prompt": "Q", "text": "<user>Q", "messages": [user("Q\nI"), YES]},
        {"prompt": "Q\nI", "chosen": "Yes", "rejected": "No"},
    ],
)
def test_supervised_layouts(load, row):
    assert [texts(example) for example in load([row], "sft").train] == [("<s><user>Q\nI</s>\n<assistant>", "Yes</s>")]


def test_sft_on_a_prompt_with_history_trains_only_the_completion(load):
    assert trained(load([{"prompt": PAQ, "completion": [YES]}], "sft").train[0]) == "Yes</s>"


def test_layouts_may_differ_between_rows_and_a_missing_key_is_a_null(load):
    rows = [
        {"prompt": "Q", "chosen": "Yes"},
        PAIRED["truthy"][0],
        PAIRED["dpo-mix"][0],
        {"chosen": "a b", "rejected": "a c"},
    ]
    data = load(rows)
    assert [texts(example) for example in data.train] == [ONE_TURN, TWO_TURNS]
    assert data.report.dropped == {"blank answer": 1, "blank prompt": 1}


def test_a_ranked_list_gives_every_pair_as_neighbours_with_one_prompt(load):
    rows = [
        {"instruction": "Q", "output": ["1", "2", "", "3"]},
        {"src": ["R"], "response": list("456"), "sort": [1, 2, 1]},
    ]
    data = load(rows)
    assert ["".join(texts(example)[1:]).replace("</s>", "") for example in data.train] == ["12", "13", "23", "54", "56"]
    assert data.train.groups.tolist() == [0, 0, 0, 1, 1] and data.report.sources[0]["layout"] == "ranked answers"
    assert data.report.dropped == {"blank answer": 1, "tie": 1}


def test_unpaired_rows(load):
    rows = [{"messages": [*PAQ, YES], "label": label} for label in (True, "FALSE", 1, None)]
    data = load(rows, dpo_loss="kto")
    assert [(texts(example), example.label) for example in data.train] == [
        (TWO_TURNS[:2], x) for x in (True, False, True)
    ]
    assert data.report.dropped == {"no label": 1} and data.report.contradictions == 3
    with pytest.raises(InputError, match=r"unpaired.*dpo_loss: kto"):
        load(rows)
    assert load(rows[:2], "sft").report.dropped == {"labelled undesirable, so not for SFT": 1}


def test_kto_takes_a_pair_as_two_rows(load):
    data = load([PAIRED["truthy"][0]], dpo_loss="kto")
    assert [(trained(example), example.label) for example in data.train] == [("Yes</s>", True), ("No</s>", False)]


def test_margins(load):
    rows = [row | {"margin": margin} for row, margin in zip(pairs(3), [1.5, None, "2"], strict=True)]
    assert [example.margin for example in load(rows, "rm").train] == [1.5, 0, 2]


@pytest.mark.parametrize(
    "row",
    [
        {"qid": 3, "question": "Q", "response_j": "Yes", "response_k": "No"},
        {"Bad one": "No", "Good one": "Yes", "query": "Q"},
        {"task": "Q", "chosen": "Yes", "rejected": "No"},
    ],
)
def test_an_unknown_layout_shows_its_columns_and_a_line_that_mends_it(load, row):
    with pytest.raises(InputError, match=", ".join(row)) as error:
        load([row])
    fix = yaml.safe_load(re.search(r"columns: \{.*\}", str(error.value))[0])
    assert texts(load([row], **fix).train[0]) == ("<s><user>Q</s>\n<assistant>", "Yes</s>", "No</s>")


def test_columns_win_over_the_usual_names(load):
    row = {"meta": {"ask": "Q"}, "system": "S", "prompt": "other", "chosen": "No", "rejected": "Yes"}
    columns = {"prompt": "meta.ask", "chosen": "rejected", "rejected": "chosen"}
    assert texts(load([row], columns=columns).train[0]) == ONE_TURN
    assert texts(load([{"prompt": "Q", "text": "Yes"}], "sft", {"text": "text"}).train[0]) == ("<s>", "Yes</s>")
    with pytest.raises(InputError, match="Did you mean `chosen`"):
        load([row], columns={"chosn": "chosen"})
    with pytest.raises(InputError, match="`best`, but there is no such column"):
        load([row], columns={"chosen": "best"})


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audios": ["cat.wav"]}, "`audios`.*remove video and audio"),
        ({"prompt": [user([{"type": "video_url", "video_url": {"url": "cat.mp4"}}])]}, "`video_url`.*remove video"),
        ({"prompt": [{"role": "narrator", "content": "Q"}]}, "narrator"),
        ({"chosen": {"score": 1}}, "`role` and `content`"),
        ({"chosen": True}, "must be text"),
        ({"margin": "wide"}, "`margin` must be a number"),
        ({"tools": "[{"}, "`tools` is not valid JSON"),
        ({"tools": [{"name": "add"}]}, "tool schemas, which the chat template would leave out"),
        ({"chosen": assistant("Yes", loss_weight=-1)}, "0 or more"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "Remove `chat_template`"),
        ({"extra": nested(70)}, "nested deeper than 64"),
        ({"prompt": [user("Q")] * 1001}, "limit is 1,000"),
    ],
)
def test_a_broken_row_is_named(load, change, message):
    with pytest.raises(InputError, match=rf"rows\.jsonl line 2: .*{message}"):
        load([pairs(1)[0], pairs(1)[0] | change])


def test_rows_with_one_answer_are_refused_for_pairs(load):
    with pytest.raises(InputError, match="sft entrypoint"):
        load([{"messages": [*SQ, YES]}])


def test_rows_wrapped_in_an_object_are_pointed_out(load):
    with pytest.raises(InputError, match="inside `data`"):
        load([{"version": 1, "data": pairs(2)}])
