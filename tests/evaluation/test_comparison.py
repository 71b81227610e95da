import dataclasses
import json

import pytest

from detalign.config.searcher import parse_searcher
from detalign.evaluation.comparison import Comparison, loops
from detalign.reports.judged import decide
from tests.support.judging import comparison
from tests.support.models import tokenizer

MOSTLY_WINS = [1, 1, 0.5, 1, 0] * 40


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
    ],
)
def test_the_verdict_can_say_no(found, ship, reason):
    decision = decide(Comparison.from_json(json.loads(json.dumps(found.as_json()))))
    assert decision.ship is ship and reason in decision.sentence


def test_failed_judgements_are_left_out_and_named():
    found = comparison([1, None, 1, 0])
    assert (found.metrics["eval_win_rate"], found.metrics["eval_unjudged_rate"]) == (2 / 3, 0.25)
    assert any("no result for 1 answers" in finding for finding in decide(found).findings)


def test_sft_may_leave_the_baseline_far_behind():
    found = comparison([None] * 8, judge=None, kl=5.0)
    found = dataclasses.replace(found, pairs=[dataclasses.replace(pair, lost_tokens=9) for pair in found.pairs])
    assert list(found.flags) == ["degenerate"] and not dataclasses.replace(found, stays_near=False).flags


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
