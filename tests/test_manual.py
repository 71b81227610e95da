"""The manual's links resolve, and its YAML and commands are valid. So are those of the docs of 0.1.0."""

import re
from pathlib import Path

import pytest
import yaml

from detalign.experiment.check import check_experiment
from detalign.experiment.file import load_experiment
from tests.support.manual import PAGES, RELEASED, ROOT, blocks, commands
from tests.support.runs import write_experiment
from tests.support.trained import ckpt, detalign

SECTIONS = {"hyperparameters", "searcher", "resources", "environment", "bind_mounts", "checkpoint_storage", "slurm"}
SOURCE = ("src", "checkpoints_util", "experiments", "benchmarks", "tests", "Dockerfile", "startup-hook.sh")


def pages_with(language):
    pages = [page for page in (*PAGES, RELEASED) if blocks(page.read_text(), language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def exists(folder, link):
    """Anchors are made from headings as GitHub makes them."""
    name, _, anchor = link.partition("#")
    if not (folder / name).exists() or not anchor:
        return (folder / name).exists()
    headings = re.findall(r"^#+ (.*)", prose(folder / name), re.MULTILINE)
    return anchor in {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves():
    broken = [
        f"{page.name}: {link}"
        for page in (*PAGES, ROOT / "CHANGELOG.md")
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
        if not exists(page.parent, page.name + link if link.startswith("#") else link)
    ]
    assert broken == []


def test_every_page_that_the_source_names_exists():
    files = [file for name in SOURCE for file in (ROOT / name, *(ROOT / name).rglob("*"))]
    named = [
        (file.name, link)
        for file in files
        if file.suffix in (".py", ".yaml", ".html", ".sh") or file.name == "Dockerfile"
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", file.read_text())
    ]
    assert named and [(name, link) for name, link in named if not exists(ROOT, link)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pages_with("yaml")
def test_every_yaml_example_passes_check(page, tmp_path, monkeypatch):
    """An example that is only a part of an experiment, or of its hyperparameters, is completed first."""
    monkeypatch.chdir(tmp_path)
    Path("deepspeed_configs").symlink_to(ROOT / "deepspeed_configs")
    Path("rewards.py").write_text("def is_right(): ...\ndef length(): ...\n")
    Path("my_losses.py").write_text("def decayed(): ...\n")
    Path("rubric.txt").write_text("Prefer the true answer.\n")
    for example in map(yaml.safe_load, blocks(page.read_text(), "yaml")):
        sections = example if example.keys() & SECTIONS else {"hyperparameters": example}
        hyperparameters = {"model_name": "org/model", "datasets": ["rows.jsonl"]} | sections.pop("hyperparameters", {})
        warnings = check_experiment(load_experiment(write_experiment("example.yaml", hyperparameters, **sections)))
        assert page == RELEASED or not warnings


@pages_with("bash")
def test_every_command_has_the_options_that_it_is_given(page):
    """`--help` is obeyed only once all else has been parsed."""
    for program, *arguments in commands(page.read_text()):
        assert "Usage" in {"detalign": detalign, "detalign-ckpt": ckpt}[program](*arguments, "--help").out


def test_help_does_not_hide_an_unknown_option():
    assert "--outptu" in detalign("run", "dpo.yaml", "--outptu", "runs", "--help", status=2).err
