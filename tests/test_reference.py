"""docs/reference says what the code says."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from detalign.config.base import Section

ROOT = Path(__file__).parents[1]
generator = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/reference/generate.py")))


def test_the_pages_are_up_to_date_and_short():
    pages = generator.pages()
    for path, text in pages.items():
        assert path.read_text() == text, f"{path.name} is stale. Run `{generator.COMMAND}`."
    assert sum(len(text.split()) for text in pages.values()) < 5000


def test_a_field_needs_a_description():
    class Newer(Section):
        told: int = 1
        """What it is for."""
        untold: int = 2

    assert generator.settings_of(Newer, left_out=["untold"]) == "- `told` (`1`): What it is for."
    with pytest.raises(ValueError, match="`untold` has no description"):
        generator.settings_of(Newer)


def test_the_metrics_that_no_method_declares_are_named_in_the_training_loop():
    folders = (ROOT / "src/detalign" / name for name in ("training", "generation/tools"))
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    names = generator.TRAINING_METRICS | generator.ON_POLICY_METRICS
    patterns = {name: re.sub("[A-Z]+", r"[{\\w}]+", name) for name in names}  # capitals stand for any name
    assert [name for name, pattern in patterns.items() if not re.search(f'"{pattern}"', source)] == []
