import pytest

from detalign.config import installed

ask = installed.accepted.__wrapped__


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("DETALIGN_CACHE", str(tmp_path / "cache"))


def test_transformers_is_asked_once_for_each_version(tmp_path, monkeypatch):
    first = ask()
    assert (first.arguments["max_steps"], first.arguments["tf32"], first.arguments["optim"]) == ("int", "bool", None)
    assert "adafactor" in first.optimizers and "num_cycles" in first.schedulers["cosine"]
    monkeypatch.setattr(installed, "_ask_transformers", lambda: first._replace(optimizers=["newer"]))
    assert ask() == first
    monkeypatch.setattr(installed.importlib.metadata, "version", lambda _: "99.0")
    assert ask().optimizers == ["newer"]


def test_a_cache_that_is_damaged_or_cannot_be_written_changes_nothing(tmp_path, monkeypatch):
    first = ask()
    [file] = (tmp_path / "cache").rglob("*.json")
    for damage in ('{"arguments": ', "[]", "{}"):
        file.write_text(damage)
        assert ask() == first
    monkeypatch.setenv("DETALIGN_CACHE", str(file))
    assert ask() == first and not (tmp_path / "home").exists()
