"""The pictures and the judge of experiments/images.yaml."""

import json
import runpy
from pathlib import Path

import pytest
from PIL import Image, ImageColor

SHAPES = runpy.run_path(str(Path(__file__).parents[1] / "experiments" / "shapes.py"))


def test_each_picture_shows_the_chosen_colours_and_the_judge_prefers_that_answer(tmp_path):
    SHAPES["write"](tmp_path, "few", 12)
    for row in map(json.loads, (tmp_path / "few.jsonl").read_text().splitlines()):
        picture, words = Image.open(tmp_path / row["image"]), row["chosen"].split()
        for left, colour in ((0, words[1]), (128, words[5])):
            shown = {rgb for _, rgb in picture.crop((left, 0, left + 128, 256)).getcolors()}
            assert shown == {(255, 255, 255), ImageColor.getrgb(SHAPES["COLOURS"][colour])}
        assert SHAPES["names_the_shapes"]([row["chosen"], row["rejected"]], [row["chosen"]] * 2) == [1, 0.75]


@pytest.mark.parametrize(
    ("answer", "score"),
    [("Left: a square, in Red. Right: a circle, in blue.", 1), ("It is a red square.", 0.5), ("blue circle, red", 0)],
)
def test_the_order_counts_and_the_wording_does_not(answer, score):
    assert SHAPES["names_the_shapes"]([answer], ["A red square and a blue circle."]) == [score]
