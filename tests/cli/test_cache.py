import os
import time

from typer.testing import CliRunner

from detalign.cli.main import app
from detalign.storage.cache import INDEX, Entry


def cache(*arguments):
    return CliRunner().invoke(app, ["cache", *map(str, arguments)], catch_exceptions=False).stdout


def make(root, key, days_ago):
    entry = Entry(root, "data", key)
    entry.get_or_build(lambda folder: {"bytes": (folder / "ids").write_bytes(bytes(10_000))})
    for name in ("ids", INDEX):
        os.utime(entry.path / name, (time.time() - days_ago * 86400,) * 2)
    return entry


def test_list_and_prune(tmp_path):
    root = tmp_path / "detalign-cache"
    fresh, used, middle, old = (make(root, f"key{n}", days) for n, days in enumerate([1, 50, 10, 40]))
    assert used.is_complete()
    building = Entry(root, "reference", "busy")
    assert building.try_lock()
    (root / "data" / "mine").mkdir()
    listed = cache("list")
    assert [line.split()[1] for line in listed.splitlines()[:-1] if "key" in line] == ["key1", "key0", "key2", "key3"]
    assert "unfinished" in listed and "bytes 10000" in listed and "5 entries" in listed

    def left():
        return [entry.path.exists() for entry in (fresh, used, middle, old)]

    assert "Would remove 1 entry" in cache("prune", "--dry-run") and all(left())
    cache("prune")
    assert left() == [True, True, True, False]
    cache("prune", "--max-size", 25e-6, "--cache-dir", root)
    assert left() == [True, True, False, False]
    cache("prune", "--all")
    assert not any(left()) and building.partial.exists() and (root / "data" / "mine").exists()
