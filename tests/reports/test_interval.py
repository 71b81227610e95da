import math
import random

import pytest

from detalign.reports.interval import paired_lead
from detalign.reports.words import lead_sentence
from tests.support.reported_run import predictions


def rows(corrects, origins=None, **columns):
    return [
        {"index": n, "origin": f"a:{origins[n] if origins else n}", "correct": correct}
        | {name: values[n] for name, values in columns.items()}
        for n, correct in enumerate(corrects)
    ]


def test_it_is_agresti_and_mins_interval_for_paired_proportions():
    # Of 200 pairs, 30 are right in the first trial alone and none in the second alone.
    b, c, n = 30.5, 0.5, 202
    margin = 1.972 * math.sqrt((b + c) - (b - c) ** 2 / n) / n * math.sqrt(200 / 199)
    lead = paired_lead(predictions(180), predictions(150), "eval_accuracy")
    assert lead.difference == pytest.approx(0.15)
    assert (lead.low, lead.high) == pytest.approx(((b - c) / n - margin, (b - c) / n + margin), abs=1e-5)


@pytest.mark.parametrize(("count", "copies"), [(20, 1), (150, 1), (40, 5)])
def test_it_covers_the_truth_95_times_in_100_also_when_a_row_gives_several_pairs(count, copies):
    generator, covered = random.Random(0), 0
    origins = [n for n in range(count) for _ in range(copies)]
    for _ in range(600):
        outcomes = generator.choices([(1, 1), (1, 0), (0, 1), (0, 0)], [0.6, 0.15, 0.05, 0.2], k=count)
        first, second = ([outcomes[n][side] for n in origins] for side in (0, 1))
        lead = paired_lead(rows(first, origins), rows(second, origins), "eval_accuracy")
        covered += lead.low <= 0.1 <= lead.high
    assert 0.92 <= covered / 600 <= 0.995


def test_balanced_accuracy_and_a_loss_by_token_are_weighted_as_their_metrics_are():
    lengths = {"chosen_length": [9] * 2 + [1] * 8 + [5], "rejected_length": [5] * 11}
    lead = paired_lead(rows([1] + [0] * 9 + [1], **lengths), rows([0] * 11, **lengths), "eval_balanced_accuracy")
    assert (lead.metric, lead.difference) == ("eval_balanced_accuracy", pytest.approx((1 / 2 + 0 / 8) / 2))
    tokens = [91] + [1] * 9
    first, second = (rows([0.5] * 10, tokens=tokens, loss=[loss] + [2.0] * 9) for loss in (1.0, 2.0))
    assert paired_lead(first, second, "eval_loss", per_token=True).difference == pytest.approx(-0.91)


def test_there_is_none_for_other_examples_or_too_few():
    assert paired_lead(rows([1] * 20), rows([0] * 20, origins=range(1, 21)), "eval_accuracy") is None
    assert paired_lead(rows([1] * 5), rows([0] * 5), "eval_accuracy") is None
    assert paired_lead([], [], "eval_accuracy") is None


def test_a_search_on_a_kl_from_the_teacher_gets_its_lead_in_that_kl():
    first, second = (rows([1] * 12, reverse_kl=[kl] * 12, tokens=[3] * 12) for kl in (0.25, 0.75))
    lead = paired_lead(first, second, "eval_reverse_kl", per_token=True)
    assert "in reverse KL to the teacher is +0.5000" in lead_sentence(lead, "trial 2")
