"""Questions about one image are not independent of each other."""

import json

import pytest

from detalign.config.sections import Source
from detalign.data.images.linking import linked_by_images
from detalign.data.splits.set_aside import set_aside
from detalign.evaluation.comparison import AnswerPair, JudgedAnswer, share_of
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
