"""On-policy training against plain PyTorch on the answers that the judge saw."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from detalign.common.errors import DetalignError, InputError
from detalign.common.files import read_json
from detalign.runtime.storage.run_folder import TrialFolder
from tests.support.judging import LETTERS, by_letters, chat_server
from tests.support.models import save_tiny_model
from tests.support.plain import (
    RATE,
    assert_same_run,
    assert_same_update,
    logged,
    open_plainly,
    plain_loss,
    settings,
    token_logps,
    train,
    write_rows,
)
from tests.support.runs import run_experiment
from tests.support.trained import ZERO3

SLOW = pytest.mark.slow
ANSWERS, TOKENS, STOPS = 3, 6, range(2, 40)
TIED = {1, 4, 5, 6, 7, 8, 9, 11}
"""In steps of four prompts: three pairs, none, one (so that a second rank has none), and four."""

JUDGE = """
import json, os, signal

def judge(prompts, completions, completion_ids, number, tied):
    scores = [0.0 if same else sum(ids) % 7 for ids, same in zip(completion_ids, tied)]
    if os.path.exists(__file__ + ".kill") and 12 in number:
        os.remove(__file__ + ".kill")
        os.kill(os.getpid(), signal.SIGKILL)
    with open(__file__ + ".seen", "a") as file:
        file.write(json.dumps(list(zip(prompts, completion_ids, scores))) + "\\n")
    return scores

def no_opinion(completions):
    return [None] * len(completions)

def indifferent(completions):
    return [1.0] * len(completions)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Many tokens end a turn, so that some answers end and some are cut off."""
    return save_tiny_model(tmp_path_factory.mktemp("model"), tokenizer_name=None, eos_token_id=list(STOPS))


@pytest.fixture
def given(model, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    rows = [{"prompt": f"what is {'one plus ' * (n % 3)}{n}?", "number": n, "tied": n in TIED} for n in range(16)]
    on_policy = {"answers": ANSWERS, "max_new_tokens": TOKENS, "judge": f"{tmp_path}/judge.py:judge"}
    return SimpleNamespace(model=model, data=write_rows(tmp_path / "prompts.jsonl", rows), on_policy=on_policy)


def seen_steps(folder):
    """For each step, each prompt's ids and its (ids, score) answers."""
    steps = [json.loads(line) for line in (folder / "judge.py.seen").read_text().splitlines()]
    return [[step[at : at + ANSWERS] for at in range(0, len(step), ANSWERS)] for step in steps]


def plain_pairs(step, tokenizer, every_pair):
    rows = []
    for answers in step:
        turns = [{"role": "user", "content": answers[0][0]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        extremes = [(max(answers, key=lambda a: a[2]), min(answers, key=lambda a: a[2]))]
        for a, b in [(a, b) for a in answers for b in answers] if every_pair else extremes:
            if a[2] > b[2]:
                rows.append({"prompt_ids": prompt, "chosen_ids": a[1], "rejected_ids": b[1]})
    return rows


def plain_kl(policy, reference, rows):
    with torch.no_grad():
        sides = [(row["prompt_ids"], row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
        ratios = torch.cat([token_logps(reference, *side) - token_logps(policy, *side) for side in sides])
    return float((ratios.exp() - 1 - ratios).mean())


@pytest.mark.parametrize(
    ("slots", "arguments", "pairs"),
    [
        (1, {}, "best_worst"),
        (1, {}, "all"),
        (2, ZERO3, "best_worst"),
        pytest.param(2, {}, "all", marks=SLOW),
        pytest.param(2, {"fsdp": True}, "best_worst", marks=SLOW),
    ],
)
def test_steps_equal_plain_pytorch_on_the_same_answers(given, tmp_path, slots, arguments, pairs):
    arguments = arguments | {"gradient_accumulation_steps": 2 // slots, "lr_scheduler_type": "linear"}
    on_policy = given.on_policy | {"pairs": pairs}
    trial = train(tmp_path / "run", "dpo", given, arguments, slots, on_policy=on_policy, eval_fraction=0)

    policy, reference, tokenizer = (
        open_plainly(given.model),
        open_plainly(given.model),
        AutoTokenizer.from_pretrained(given.model),
    )
    steps, skipped = seen_steps(tmp_path), 0
    for number, (step, log) in enumerate(zip(steps, logged(trial, "training"), strict=True)):
        rows, answers = plain_pairs(step, tokenizer, pairs == "all"), [answer for own in step for answer in own]
        skipped += 4 - len(plain_pairs(step, tokenizer, False))
        assert log["skipped_prompts"] == skipped
        assert log["score"] == pytest.approx(sum(score for *_, score in answers) / 12)
        assert log["answer_tokens"] == pytest.approx(sum(len(ids) for _, ids, _ in answers) / 12)
        assert log["stop_rate"] == pytest.approx(sum(ids[-1] in STOPS for _, ids, _ in answers) / 12)
        assert ("loss" in log) == bool(rows) == (number != 1)
        if rows:
            loss = plain_loss("dpo", policy, reference, rows)
            assert log["loss"] == pytest.approx(loss.item(), rel=1e-4)
            assert log["kl"] == pytest.approx(plain_kl(policy, reference, rows), rel=1e-3, abs=1e-7)
            loss.backward()
            torch.optim.SGD(policy.parameters(), RATE * (1 - number / 4)).step()
            policy.zero_grad()
    assert_same_update(open_plainly(trial.model), policy, reference)
    # The plain side adds no end of turn, so this shows that answers which were cut off got none.
    trained = [row["chosen_ids"] for step in steps for row in plain_pairs(step, tokenizer, False)]
    assert {ids[-1] in STOPS for ids in trained} == {True, False}


ADAM = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear", "save_strategy": "steps"}


@pytest.mark.parametrize(
    ("slots", "arguments", "others"),
    [
        (1, {}, {"lora": {"dropout": 0.1}}),
        pytest.param(2, ZERO3, {}, marks=SLOW),
        pytest.param(2, ZERO3, {"lora": {}}, marks=SLOW),
    ],
)
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(given, tmp_path, slots, arguments, others):
    arguments = ADAM | arguments | {"gradient_accumulation_steps": 2 // slots, "save_steps": 1, "max_steps": 5}

    def run(name):
        return train(
            tmp_path / name, "dpo", given, arguments, slots, on_policy=given.on_policy, eval_fraction=0, **others
        )

    unbroken = run("unbroken")
    expected = seen_steps(tmp_path)
    (tmp_path / "judge.py.kill").touch()
    with pytest.raises(DetalignError, match="signal"):
        run("killed")
    (tmp_path / "judge.py.seen").unlink()
    assert_same_run(run("killed"), unbroken)
    again = seen_steps(tmp_path)
    assert 2 <= len(again) <= 3 and again == expected[-len(again) :]
    assert expected[4][0][0][0] == expected[0][0][0][0] and expected[4] != expected[0]  # the second epoch


@pytest.mark.parametrize(
    ("judge", "why"), [("indifferent", "on 16 the judge's scores all tied"), ("no_opinion", "fewer")]
)
def test_a_run_in_which_no_prompt_gives_a_pair_stops_and_says_why(given, tmp_path, judge, why):
    on_policy = given.on_policy | {"judge": f"{tmp_path}/judge.py:{judge}"}
    with pytest.raises(InputError, match=f"None of 16 prompts gave a pair.*{why}.*prompts.jsonl line"):
        train(tmp_path / "run", "dpo", given, on_policy=on_policy, eval_fraction=0)
    assert not TrialFolder(tmp_path / "run/trials/1").model.exists()


def test_a_long_run_without_pairs_stops_early(given, tmp_path):
    arguments = {"per_device_train_batch_size": 16, "max_steps": 10_000}
    on_policy = given.on_policy | {"temperature": 1e-6, "max_new_tokens": 1}
    with pytest.raises(InputError, match=r"None of 256 .* all the same.*Raise `on_policy.temperature`"):
        train(tmp_path / "run", "dpo", given, arguments, on_policy=on_policy, eval_fraction=0)


@pytest.mark.slow
def test_an_endpoint_ranks_the_answers_and_its_outage_loses_no_step(given, tmp_path):
    with chat_server() as server:
        on_policy = given.on_policy | {"judge": server.judge | {"retries": 0}}

        def run(name, **changes):
            arguments = {"per_device_train_batch_size": 4}
            return train(tmp_path / name, "dpo", given, arguments, on_policy=on_policy | changes, eval_fraction=0)

        unbroken = run("unbroken")
        shutil.rmtree(tmp_path / "detalign-cache")  # which keeps the verdicts
        server.reply = lambda quoted: (503, {}) if "9?" in str(quoted["conversation"]) else by_letters(quoted)
        with pytest.raises(DetalignError, match=r"did not answer.*step 3"):
            run("broken")
        assert TrialFolder(tmp_path / "broken/trials/1").checkpoint_steps() == [2]
        server.reply = by_letters
        assert_same_run(run("broken"), unbroken)
    assert all("score" not in row and "loss" in row for row in logged(unbroken, "training"))
    # The endpoint agrees with this function, so both pick the same pairs.
    by_function = run("function", judge=LETTERS)
    assert [row["loss"] for row in logged(by_function, "training")] == [
        row["loss"] for row in logged(unbroken, "training")
    ]


def test_a_search_with_a_reward_model_as_the_judge(given, material, tmp_path, capfd):
    on_policy = {"answers": {"type": "categorical", "vals": [2, 3]}, "max_new_tokens": TOKENS}
    arguments = {"per_device_train_batch_size": 4, "eval_strategy": "steps", "eval_steps": 2}
    values = settings(
        given.model, given.data, arguments, on_policy=on_policy, judge=str(material("rm").model), samples=1
    )
    searcher = {"name": "grid", "metric": "eval_win_rate", "smaller_is_better": False}
    run = run_experiment(tmp_path / "run", values, searcher=searcher, report=True)
    assert [trial["state"] for trial in run.read_summary()["trials"]] == ["completed"] * 2
    rows = logged(run.trial(2), "validation")
    assert [row["step"] for row in rows] == [2, 4]
    assert all({"eval_win_rate", "eval_score", "eval_kl"} <= row.keys() and "eval_loss" not in row for row in rows)
    printed = capfd.readouterr()
    assert "13 of 13 prompts gave a pair" in printed.err and "trained against this judge" in printed.out
    assert read_json(run.trial(1).model / "artifacts/data.json")["eval"] == 3


def test_a_file_of_pairs_gives_its_prompts_and_eval_loss_where_it_is_asked_for(material, tmp_path):
    on_policy = {"answers": 2, "max_new_tokens": 40, "judge": LETTERS}
    trial = train(tmp_path / "run", "dpo", material(), on_policy=on_policy, max_length=26, dpo_loss="simpo")
    (validation,) = logged(trial, "validation")
    assert validation["eval_loss"] > 0 and "eval_win_rate" in validation
    assert all(13 <= row["answer_tokens"] <= 25 and "kl" not in row for row in logged(trial, "training"))
