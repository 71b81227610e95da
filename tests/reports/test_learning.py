"""What the reports say and show of a trial that samples its own answers."""

import dataclasses
import html
import json
import random
import re

import pytest

from detalign.cli.report import report
from detalign.common.terminal import visible
from detalign.reports.figures import curves
from detalign.reports.results import results_of_folder
from detalign.reports.verdict import verdict_of
from tests.reports.test_page import open_in_chromium
from tests.support.judging import comparison
from tests.support.reported_run import MARKUP, SAMPLED_STEPS, write_sampled_run


def ramp(start, end):
    return lambda step: start + (end - start) * min(1.25 * step / SAMPLED_STEPS, 1)


def noisy(curve, seed=0):
    rng = random.Random(seed)
    return lambda step: curve(step) + rng.gauss(0, 0.08)


def scored(wins, gain):
    """Held-out scores that lie `gain` above the starting model's."""
    found = comparison(wins)
    pairs = [
        dataclasses.replace(
            pair,
            answer=dataclasses.replace(pair.answer, score=number % 2 / 5 + gain),
            baseline=dataclasses.replace(pair.baseline, score=number % 2 / 5),
        )
        for number, pair in enumerate(found.pairs)
    ]
    return dataclasses.replace(found, pairs=pairs)


def warnings(path, *arguments, **options):
    found = verdict_of(results_of_folder(write_sampled_run(path, *arguments, **options).path)).warnings
    return [warning for warning in found if warning.startswith("Trial 1: ")]


@pytest.mark.parametrize(
    ("changed", "judged", "sign", "fix"),
    [
        ({"entropy": ramp(1.2, 0.02)}, None, "entropy collapsed from 1.0", "`kl_beta`"),
        ({"equal_rewards_rate": ramp(0.5, 0.95)}, None, "95% of its groups", "partial credit"),
        (
            {"equal_rewards_rate": ramp(0.5, 0.95), "score": ramp(0.3, 0.99), "entropy": ramp(1.2, 0.02)},
            None,
            "95% of its groups",
            "harder prompts",
        ),
        ({"stop_rate": ramp(0.9, 0.2)}, None, "80% of its sampled answers were cut off", "max_new_tokens"),
        ({}, comparison([1, 0, 0.5, 0] * 20), "rose from 0.355 to 0.7, but on held-out", "more prompts"),
        ({}, scored([1, 0, 1, 0, 0.5, 1, 0, 1] * 2, 0.01), "but on held-out", "mend the reward"),
        ({"score": lambda step: 0.8 if step < 30 else 0.3}, None, "fell from 0.8 to 0.3", "learning rate"),
        ({"score/format": lambda step: 0}, None, "`format` was always 0", "partial credit"),
        ({"score/format": None}, None, "`format` scored no answer", "columns"),
        ({"tools/failure_frequency": ramp(0.9, 0.8)}, None, "80% of its tool calls failed", "docstring"),
    ],
)
def test_each_bad_sign_gives_one_warning_with_its_fix(tmp_path, changed, judged, sign, fix):
    (warning,) = warnings(tmp_path / "run", changed, judged)
    assert sign in warning and fix in warning


@pytest.mark.parametrize(
    ("changed", "judged"),
    [
        ({}, None),
        ({}, scored([1, 0, 1, 0, 0.5, 1, 0, 1] * 2, 0.3)),  # too few prompts to show a gain that is there
        ({"entropy": ramp(0.08, 0.05)}, None),
        *(({"score": noisy(ramp(0.5, 0.5), seed)}, comparison([1, 0] * 40)) for seed in range(5)),
    ],
)
def test_a_sound_or_merely_noisy_run_gets_none(tmp_path, changed, judged):
    assert warnings(tmp_path / "run", changed, judged) == []


def test_steps_after_the_one_that_is_kept_do_not_count(tmp_path):
    late_fall = {"score": lambda step: 0.8 if step < 30 else 0.3}
    assert warnings(tmp_path / "run", late_fall, model_step=25) == []


def test_the_closing_lines_and_the_curves_have_each_reward_and_the_users_metrics(tmp_path, capsys):
    run = write_sampled_run(tmp_path / "run")
    report(run.path)
    said = " ".join(capsys.readouterr().out.split())
    assert (
        "the mean reward went from 0.355 to 0.7 (is_right from 0.355 to 0.7; format from 1 to 1), the entropy" in said
    )
    assert "In the end 40% of the groups had equal rewards. Ship it? Yes" in said
    assert [figure.title for figure in curves(results_of_folder(run.path))] == [
        "eval_win_rate", "score", "score/is_right", "score/format", "entropy", "equal_rewards_rate",
        "answer_tokens", "stop_rate", MARKUP, "eval_kl", "loss",
    ]  # fmt: skip


def test_without_a_judge_the_loss_is_what_training_shows(tmp_path):
    unjudged = dict.fromkeys(("score", "score/is_right", "score/format", "entropy", "equal_rewards_rate"))
    run = write_sampled_run(tmp_path / "run", unjudged | {"loss": ramp(1, 0.5), "stop_rate": ramp(0.1, 0.1)})
    results = results_of_folder(run.path)
    assert verdict_of(results).progress.startswith("In training, the loss went from 0.93 to 0.5 and the answers'")
    assert not verdict_of(results).warnings and [figure.title for figure in curves(results)][1] == "loss"


def test_runs_that_train_on_different_judges_do_not_share_a_plot_of_rewards(tmp_path):
    runs = [write_sampled_run(tmp_path / name).path for name in "ab"]
    runs.append(write_sampled_run(tmp_path / "c", on_policy={"judge": "other.py:reward"}).path)
    report(runs[0], runs[1:], output=tmp_path / "page.html")
    titles = re.findall("<figcaption>([^<]*)", (tmp_path / "page.html").read_text())
    assert {"entropy", "eval_win_rate", f"score of {runs[0]} and {runs[1]}", f"score of {runs[2]}"} <= set(titles)


PROBE = """<script>addEventListener("load", () => document.title = JSON.stringify({
  steps: [...document.querySelectorAll("#rollouts details")].map(one => [one.children[0].textContent, one.open]),
  answers: [...document.querySelectorAll("#rollouts details[open] li")].map(one => one.innerText),
  captions: [...document.querySelectorAll("#curves figcaption")].map(one => one.textContent),
  foreign: document.querySelectorAll("img, a:not([href^='#'])").length,
}));</script>"""


@pytest.mark.slow
def test_the_page_shows_the_rollouts_best_first_and_as_text_in_chromium(tmp_path):
    run = write_sampled_run(tmp_path / "run")
    report(run.path)
    run.report.write_text(run.report.read_text() + PROBE)
    dom, console = open_in_chromium(run.report, tmp_path / "profile")
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))
    assert not console and not seen["foreign"]
    assert seen["steps"] == [["Step 1", False], [f"Step {SAMPLED_STEPS}", True]]
    best, worst, unscored = seen["answers"]
    assert "2 times" in worst and "times" not in best
    assert best.startswith("score 1") and best.count(visible(MARKUP)) == 3
    assert worst.startswith("score 0") and "cut off" in worst and "is_right not scored" in unscored
    assert visible(MARKUP) in seen["captions"]
