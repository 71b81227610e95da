import asyncio

import pytest

from detalign.cli.model_options import parse_judge
from detalign.common.errors import DetalignError
from detalign.config.judge import JudgeSettings
from detalign.methods import parse_hyperparameters
from tests.support.judging import LETTERS, wins


def length(completions):
    return [len(text) for text in completions]


def penalty(completions):
    """It cannot read an answer that is no number."""
    return [-float(text) if text.isdigit() else None for text in completions]


def only_for_even(solution):
    return [None if number % 2 else 100 for number in solution]


def test_the_score_is_the_weighted_sum_and_each_part_is_told(judge, responses):
    opened = judge([length, {"function": LETTERS, "weight": -4}, {"function": penalty, "weight": 0}])
    mine, theirs = responses("ab", "12")[:2], responses("1")[:2]
    assert opened.score(mine) == [-2, 2] and [part.kind for part in opened.parts] == ["function"] * 3
    opened.prepare(theirs)
    first, second = opened.compare(mine, theirs)
    assert (first.win, first.score, first.baseline_score, first.parts) == (0, -2, 1, {"length": 2, "letters": 1})
    assert (second.win, second.parts) == (1, {"length": 2, "letters": 0, "penalty": -12})


def test_a_function_that_does_not_apply_to_a_prompt_is_left_out_as_in_trl(judge, responses):
    opened = judge([length, only_for_even])
    assert opened.score(responses("ab")[:2]) == [102, 2]
    assert wins(opened.compare(responses("ab")[:2], responses("a")[:2])) == [1, 1]
    assert judge([only_for_even]).score(responses("ab")[:2]) == [100, None]


def test_an_answer_gains_nothing_by_going_unscored(judge, responses):
    opened = judge([length, penalty])
    assert opened.score([responses(text)[0] for text in ("5", "x")]) == [-4, None]
    escaped, both_unscored, scored = opened.compare(responses("x", "y", "3")[:3], responses("5", "z", "9")[:3])
    assert (escaped.win, escaped.score, escaped.baseline_score) == (None, None, -4)
    assert both_unscored.win == 0.5 and both_unscored.score == scored.baseline_score < scored.score


@pytest.mark.parametrize("key", ["judge", "on_policy"])
def test_a_list_reads_back_as_it_was_stored_and_names_its_metrics(key):
    written = parse_judge("[a.py:right, {function: b.py:right, weight: -0.5}, runs/rm.v2/]")
    given = {"model_name": "m", "datasets": "d.jsonl", key: written if key == "judge" else {"judge": written}}
    hp = parse_hyperparameters("dpo", given)
    assert JudgeSettings.model_validate(hp.model_dump(mode="json")["judge"]) == hp.judge
    assert set(hp.user_functions["judge"]) == {"a.py:right", "b.py:right"}
    parts = {name: better for name, better in hp.validation_metrics.items() if name.startswith("eval_score/")}
    assert parts == {"eval_score/right": "higher", "eval_score/right_2": "lower", "eval_score/rm_v2": "higher"}


def test_two_lambdas_in_a_list_stay_two(judge, responses):
    assert judge([lambda completions: [1], lambda completions: [10]]).score(responses("a")[:1]) == [11]


async def _meet(score):
    """Returns only once another function has come here too, on the same event loop."""
    barrier = vars(asyncio.get_running_loop()).setdefault("barrier_of_this_test", asyncio.Barrier(2))
    await asyncio.wait_for(barrier.wait(), 10)
    return [score]


async def ten(completions):
    return await _meet(10)


async def hundred(completions):
    return await _meet(100)


def test_async_functions_wait_at_the_same_time(judge, responses):
    assert judge([ten, length, {"function": hundred, "weight": 2}]).score(responses("abc")[:1]) == [213]


async def one(completions):
    return [1]


async def broken(completions):
    raise SystemExit(0)


def test_the_async_function_that_fails_is_named(judge, responses):
    with pytest.raises(DetalignError, match="broken raised SystemExit"):
        judge([one, broken]).score(responses("abc")[:1])
