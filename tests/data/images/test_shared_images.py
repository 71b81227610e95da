"""Questions about one image are not independent of each other."""

import json

import pytest

from detalign.config.sections import Source
from detalign.data.images.linking import linked_by_images
from detalign.data.prompts import read_prompts
from detalign.data.question_keys import distinctive_keys
from detalign.data.splits.held_out import questions_of
from detalign.data.splits.set_aside import set_aside
from detalign.evaluation.comparison import AnswerPair, Comparison, JudgedAnswer, share_of
from detalign.evaluation.judge_checks import UnseenPrompts
from detalign.evaluation.lineage import Lineage, PromptKeys, accuracy_of
from detalign.reports.interval import paired_lead
from tests.support.data import write_rows
from tests.support.images import files_in, png, read_seeing, write_images

SIDES = {"chosen": "Yes", "rejected": "No"}
ROWS = [{"prompt": f"Question {n}", "image": f"{n % 10}.png", **SIDES} for n in range(40)]


@pytest.fixture(autouse=True)
def images(tmp_path):
    write_images(tmp_path, 11)


def shown(examples):
    return {file for one in examples for file in files_in(one.prompt)}


def test_a_held_out_image_is_not_trained_on_unless_all_rows_show_it(tmp_path):
    data = read_seeing(tmp_path, [row | {"image": ["10.png", row["image"]]} for row in ROWS], eval_fraction=0.2)
    assert (len(data.train), len(data.eval)) == (32, 8)
    assert shown(data.train) & shown(data.eval) == {png(10)}


def test_a_stream_passes_over_later_rows_with_a_held_out_image(tmp_path, monkeypatch):
    monkeypatch.setattr("detalign.data.prepare.STREAM_HEAD", 10)
    data = read_seeing(tmp_path, ROWS, source={"streaming": True}, eval_fraction=0.2, training_args={"max_steps": 1})
    trained = shown(next(data.train.steps(40, 0, 1, 0))[0])
    assert len(trained) == 8 and not trained & shown(data.eval)


def test_split_keeps_an_image_in_one_file(tmp_path):
    files = tmp_path / "train.jsonl", tmp_path / "test.jsonl"
    set_aside(Source(path=write_rows(tmp_path / "rows.jsonl", ROWS)), *files, 0.2)
    train, test = ({json.loads(line)["image"] for line in file.read_text().splitlines()} for file in files)
    assert (len(train), len(test)) == (8, 2)


def test_a_named_held_out_set_stays_as_it_is_and_its_images_are_counted(tmp_path):
    data = read_seeing(tmp_path, ROWS[1:], eval_datasets=[write_rows(tmp_path / "test.jsonl", ROWS[:1])])
    assert (len(data.train), data.report.findings["trained on, though its image is held out too"]) == (39, 3)


def test_prompts_are_linked_through_others_but_never_all():
    first, second, third, *others = linked_by_images(range(8), ["a", "bc", "ab", "d", "", "", "", ""])
    assert first == second == third and others == [3, 4, 5, 6, 7]
    assert linked_by_images(range(8), [(n, n + 1) for n in range(8)]) == list(range(8))


def test_ten_questions_about_each_image_are_no_more_evidence_than_one():
    answer = JudgedAnswer("", 1, True, False)
    pairs = [AnswerPair(str(n), "", "", answer, answer, n % 10 < 7, thumbnails=[str(n % 10)]) for n in range(100)]
    assert vars(share_of(pairs)) == pytest.approx(vars(share_of(pairs[:10])))
    assert share_of(pairs).low < 0.5


@pytest.mark.parametrize("streaming", [False, True])
def test_a_new_question_about_a_trained_image_is_seen_unless_that_is_a_logo(tmp_path, streaming):
    rows = [row | {"image": ["10.png", row["image"]]} for row in ROWS if row["image"] != "9.png"]
    data = read_seeing(tmp_path, rows, source={"streaming": streaming}, eval_fraction=0, training_args={"max_steps": 1})
    if streaming:
        next(data.train.steps(len(rows), 0, 1, 0))
    questions = data.train.take_questions() if streaming else questions_of(data.source_splits, "train")
    unseen = UnseenPrompts([Lineage(PromptKeys(distinctive_keys(questions)))])
    asked = [{"prompt": "New?", "image": names} for names in (["3.png"], ["9.png", "3.png"], ["10.png", "9.png"], [])]
    prompts = read_prompts(Source(path=write_rows(tmp_path / "asked.jsonl", asked)), None, tmp_path)
    assert list(map(unseen, prompts)) == [False, False, True, True]


def test_no_other_interval_narrows_with_more_questions_about_the_same_images():
    def intervals(count):
        answer, images = JudgedAnswer("", 1, True, False), [str(n % 20) for n in range(count)]

        def model(wins):
            both = enumerate(images)
            pairs = [
                AnswerPair(str(n), "", "", answer, answer, n % 20 < wins, n % 20, thumbnails=[one]) for n, one in both
            ]
            rows = [{"origin": one.key, "correct": float(one.win), "images": one.thumbnails} for one in pairs]
            return Comparison(pairs, "judge", 1), rows

        (first, rows), (second, other_rows) = model(14), model(10)
        accuracy = accuracy_of("\n".join(map(json.dumps, rows)), 1).share
        found = first.estimates["eval_kl"], first.lead_over(second)[0], accuracy
        return [one.low for one in found], paired_lead(rows, other_rows, "eval_accuracy").low

    (few, few_lead), (many, many_lead) = intervals(20), intervals(200)
    assert many == pytest.approx(few)
    assert many_lead < 0.02 and few_lead < 0.02  # as 200 independent examples it would be 0.14
