import dataclasses

import pytest

from detalign.common.files import write_json
from detalign.config.searcher import parse_searcher
from detalign.evaluation.comparison import Comparison, loops
from detalign.evaluation.conditions import Accuracy, Conditions
from detalign.evaluation.verdict import decide
from detalign.methods import METHODS
from detalign.reports.judged import findings_of
from tests.support.judging import comparison
from tests.support.models import tokenizer

MOSTLY_WINS = [1, 1, 0.5, 1, 0] * 40
NARROW_WIN = [1, 1, 1, 0, 0] * 40
SOUND, AT_CHANCE = (Accuracy.of(range(100), [n % 10 < right for n in range(100)]) for right in (8, 5))


def under(wins=MOSTLY_WINS, **conditions):
    return dataclasses.replace(comparison(wins), conditions=Conditions(**conditions))


def changed(found, which, side, **changes):
    """With one side changed in the pairs whose number passes `which`."""
    pairs = [
        dataclasses.replace(pair, **{side: dataclasses.replace(getattr(pair, side), **changes)}) if which(n) else pair
        for n, pair in enumerate(found.pairs)
    ]
    return dataclasses.replace(found, pairs=pairs)


def scored(mine, theirs):
    found = comparison(
        [None if None in (a, b) else (1 + (a > b) - (a < b)) / 2 for a, b in zip(mine, theirs, strict=True)]
    )
    for side, scores in (("answer", mine), ("baseline", theirs)):
        for value in set(scores):
            found = changed(found, lambda n, value=value, scores=scores: scores[n] == value, side, score=value)
    return found


def with_wins_cut_off(**conditions):
    return changed(under(**conditions), lambda n: MOSTLY_WINS[n] == 1, "baseline", stopped=False)


@pytest.mark.parametrize(
    ("found", "ship", "reason"),
    [
        (comparison(MOSTLY_WINS), True, "Yes"),
        (comparison(MOSTLY_WINS[:10]), None, "do not show"),
        (comparison([1 - win for win in MOSTLY_WINS]), False, "worse"),
        (comparison(MOSTLY_WINS, longer_by=lambda number: 300), None, "longer answers"),
        (comparison(MOSTLY_WINS, longer_by=lambda number: -20), True, "Yes"),
        (comparison([0.5] * 50, kl=1e-7), False, "unchanged"),
        (comparison(MOSTLY_WINS, loops=True), False, "100% of its answers loop"),
        (comparison(MOSTLY_WINS, stopped=False), False, "do not end"),
        (comparison([None] * 50, judge=None), None, "no judge"),
        (under(NARROW_WIN), True, "Yes"),
        (under(NARROW_WIN, trials=4, steps=10), None, "do not show"),
        (under(trials=64, steps=10), True, "Yes"),
        (under(agreement=SOUND), True, "Yes"),
        (under(agreement=AT_CHANCE), None, "no better than chance"),
        (under([1 - win for win in MOSTLY_WINS], agreement=AT_CHANCE), None, "no better than chance"),
        (under(reward_models=[SOUND]), True, "Yes"),
        (under(reward_models=[SOUND, AT_CHANCE]), None, "reward model"),
        (under(reward_models=[None]), None, "reward model"),
        (under(reward_models=[None], agreement=SOUND), True, "Yes"),
        (under(trained_against=True), None, "trained against"),
        (scored([1.0] * 50, [1.0] * 50), None, "same score"),
        (under(prompts_unknown=True), None, "no record"),
        (comparison([0.5] * 50), None, "every pair a tie"),
        (scored([1.0, None, None, None] * 50, [0.0, 1.0] * 100), False, "worse"),
        (with_wins_cut_off(chose_length=False), None, "cut off at 64 tokens"),
        (with_wins_cut_off(chose_length=True), True, "Yes"),
        (dataclasses.replace(comparison(MOSTLY_WINS), conditions=None), None, "earlier detalign"),
    ],
)
def test_the_verdict_can_say_no(found, ship, reason, tmp_path):
    write_json(tmp_path / "answers.json", found.as_json())
    assert Comparison.read(tmp_path / "answers.json") == found
    decision = decide(found)
    assert decision.ship is ship and reason in decision.sentence
    assert bool(decision.advice) == (ship is not True) and len(decision.lines) <= 3


@pytest.mark.parametrize(
    ("found", "margin", "ship"),
    [
        (comparison([1, 0.5, 0.5, 0] * 100), 5, True),
        (comparison([1, 0.5, 0.5, 0] * 100), 2, None),
        (comparison([1, 0, 0.5, 0] * 100), 5, False),
        (comparison([1, 0.5, 0.5, 0] * 100, loops=True), 5, False),
        (scored([0.0] * 400, [0.0] * 400), 5, None),
        (dataclasses.replace(comparison([1, 0.5, 0.5, 0] * 100, kl=1e-7)), 5, True),
    ],
)
def test_no_worse_than(found, margin, ship):
    assert decide(found, margin=margin).ship is ship


def test_answers_go_unjudged_at_the_cost_of_the_side_that_wrote_more_of_them():
    even = scored([1.0, None, 1.0, 0.0, 1.0], [0.0, 1.0, 0.0, 1.0, None])
    assert (even.metrics["eval_win_rate"], even.metrics["eval_unjudged_rate"]) == (2 / 3, 0.4)
    assert any("no result for 2 answers" in finding for finding in findings_of(even))
    assert scored([1.0, 1.0, 0.0], [0.0, None, 1.0]).metrics["eval_win_rate"] == 0.5  # and the model gains nothing
    worse = scored([1.0, None, None, None], [0.0, 1.0, 1.0, 0.0])
    assert (worse.metrics["eval_win_rate"], worse.metrics["eval_score"]) == (0.25, 0.25)
    assert "3 answers that the judge could not score" in decide(worse).evidence
    for longer in ("", "a" * 99):  # where neither answer has a score, length decides nothing
        neither = scored([1.0, None, None, None], [0.0, 1.0, None, None])
        assert changed(neither, lambda n: n > 1, "answer", text=longer).metrics["eval_win_rate"] == 0.5
    too_long_for_an_endpoint = comparison([1, None], longer_by=lambda number: 1000 * number)
    assert too_long_for_an_endpoint.metrics["eval_win_rate"] == 0.5


def test_length_control_does_not_lift_a_model_that_lost_by_stopping_short():
    wins = [0, 0, 0, 0.5, 1] * 40
    metrics = comparison(wins, longer_by=lambda number: -30 * (wins[number] == 0) + number % 3).metrics
    assert metrics["eval_lc_win_rate"] == metrics["eval_win_rate"] == pytest.approx(0.3)


def test_a_search_that_has_grown_widens_the_interval():
    found = under(NARROW_WIN, trials=2)
    assert (decide(found).ship, decide(found.among(1)).ship, decide(found.among(64)).ship) == (True, True, None)


def test_sft_may_leave_the_baseline_far_behind():
    found = comparison([None] * 8, judge=None, kl=5.0)
    found = dataclasses.replace(found, pairs=[dataclasses.replace(pair, lost_tokens=9) for pair in found.pairs])
    assert list(found.flags) == ["degenerate"] and not dataclasses.replace(found, stays_near=False).flags


@pytest.mark.parametrize(("method", "ship"), [("dpo", False), ("grpo", False), ("sft", None), ("distill", None)])
def test_a_model_that_wins_without_ending_its_answers_gets_no_yes(method, ship):
    found = comparison(MOSTLY_WINS, stopped=False)
    decision = decide(dataclasses.replace(found, stays_near=METHODS[method].stays_near_start))
    assert decision.ship is ship and ("do not end" if ship is False else "were cut off") in decision.sentence


def test_loops():
    assert loops(tokenizer().encode("thethemol isthe" + " largest, the" * 6))
    assert not loops(tokenizer().encode("1. The cat sat.\n2. The dog sat.\n3. The owl sat.\n4. The hen sat."))
    assert loops(tokenizer().encode("Well, it is the largest, the largest, the largest, and I have more to say."))
    assert not loops(tokenizer().encode("It is 1000000, or 1,000,000."))


def test_sound_trials_come_first_and_a_tie_goes_to_the_one_that_learnt_more():
    metrics = [
        {"eval_accuracy": 1.0, "eval_degenerate": 1.0},
        {"eval_accuracy": 0.99, "eval_unchanged": 1.0},
        {"eval_accuracy": 0.9, "eval_kl": 0.01},
        {"eval_accuracy": 0.9, "eval_kl": 0.1},
        {"eval_accuracy": 0.8, "eval_loss": 0.69},
        {"eval_accuracy": 0.8, "eval_loss": 0.4},
    ]
    trials = [{"id": n, "state": "completed", "steps": 9, "metrics": one} for n, one in enumerate(metrics)]
    searcher = parse_searcher({"name": "grid", "metric": "eval_accuracy", "smaller_is_better": False})
    assert [trial["id"] for trial in searcher.ranked(trials)] == [3, 2, 5, 4, 1, 0]
    trials[2]["state"] = "stopped"
    assert [trial["id"] for trial in searcher.ranked(trials)] == [3, 5, 4, 1, 2, 0]


@pytest.mark.parametrize(("tied_at", "advice"), [(0, "lowest score on 96% of the answers"), (1, "fresh prompts")])
def test_more_prompts_are_not_advised_for_a_model_that_is_nearly_always_wrong(tied_at, advice):
    def scored(pair):
        mine, theirs = (1, 0) if pair.win == 1 else (tied_at, tied_at)
        answer, baseline = (
            dataclasses.replace(pair.answer, score=mine),
            dataclasses.replace(pair.baseline, score=theirs),
        )
        return dataclasses.replace(pair, answer=answer, baseline=baseline)

    plain = comparison([1] + [0.5] * 25)
    decision = decide(dataclasses.replace(plain, pairs=list(map(scored, plain.pairs))))
    assert decision.ship is None and advice in decision.advice
