"""Draws the pictures for images.yaml, and judges answers about them.

    python experiments/shapes.py

Each picture has two coloured shapes, and the question is always the same, so only the picture tells the answer.
"""

import json
import random
import re
from collections.abc import Iterable
from pathlib import Path

QUESTION = "Name the colour and the shape on the left, and then on the right."
COLOURS = {"red": "#d62828", "green": "#2a9d3f", "blue": "#1d4ed8", "yellow": "#f2c500", "purple": "#8e24aa"}
SHAPES = ("circle", "square", "triangle")
SIZE = 256


def draw(words: list[str], rng: random.Random, file: Path) -> None:
    from PIL import Image, ImageDraw

    picture = Image.new("RGB", (SIZE, SIZE), "white")
    pen = ImageDraw.Draw(picture)
    for middle, colour, shape in zip((SIZE // 4, 3 * SIZE // 4), words[::2], words[1::2], strict=True):
        radius = rng.randint(32, 50)
        centre = middle + rng.randint(-10, 10), rng.randint(60, SIZE - 60)
        if shape == "circle":
            pen.circle(centre, radius, COLOURS[colour])
        else:
            pen.regular_polygon((centre, radius), 4 if shape == "square" else 3, fill=COLOURS[colour])
    picture.save(file)


def write(folder: Path, name: str, count: int) -> None:
    """Pairs whose rejected answer has one wrong word."""
    (folder / name).mkdir(parents=True, exist_ok=True)
    rng, kinds, rows = random.Random(name), [list(COLOURS), SHAPES] * 2, []
    for number in range(count):
        right = [rng.choice(kind) for kind in kinds]
        wrong, at = list(right), rng.randrange(len(right))
        wrong[at] = rng.choice([word for word in kinds[at] if word != right[at]])
        draw(right, rng, folder / name / f"{number}.png")
        chosen, rejected = ("A {} {} and a {} {}.".format(*words) for words in (right, wrong))
        rows.append({"image": f"{name}/{number}.png", "prompt": QUESTION, "chosen": chosen, "rejected": rejected})
    (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def names_the_shapes(completions: list[str], chosen: list[str], **other_columns: list) -> list[float]:
    """The share of the two colours and the two shapes that an answer names in the right order, in any wording."""

    def named(text: str, words: Iterable[str]) -> list[str]:
        return re.findall("|".join(words), text.lower())

    def score(answer: str, right: str) -> float:
        pairs = (zip(named(answer, words), named(right, words), strict=False) for words in (COLOURS, SHAPES))
        return sum(said == wanted for each in pairs for said, wanted in each) / 4

    return list(map(score, completions, chosen))


if __name__ == "__main__":
    for name, count in {"train": 192, "fresh": 48}.items():
        write(Path(__file__).parent / "data" / "shapes", name, count)
