import json
import multiprocessing
import time

import pytest

from detalign.common.errors import InputError, Preempted
from detalign.common.files import hash_file
from detalign.runtime.storage.cache import INDEX, Entry, list_entries, noticing_preemption
from detalign.runtime.storage.shared import computed_once

KEY = "a" * 64


def write_values(folder):
    (folder / "values").write_text("right")
    return {"name": "values"}


def never(folder):
    raise AssertionError("built again")


def test_an_entry_is_built_once(tmp_path):
    Entry(tmp_path, "data", KEY).get_or_build(write_values)
    assert (Entry(tmp_path, "data", KEY).get_or_build(never) / "values").read_text() == "right"


def test_four_processes_that_start_together_build_it_once(tmp_path):
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(4)

    def build(folder):
        with (tmp_path / "builds").open("a") as log:
            log.write("x")
        time.sleep(0.3)
        return write_values(folder)

    def trial():
        together.wait()
        assert (Entry(tmp_path, "data", KEY).get_or_build(build) / "values").read_text() == "right"

    trials = [fork.Process(target=trial) for _ in range(4)]
    for process in trials:
        process.start()
    for process in trials:
        process.join(30)
    assert [process.exitcode for process in trials] == [0] * 4
    assert (tmp_path / "builds").read_text() == "x"


def test_a_killed_owner_blocks_nobody_and_leaves_its_work(tmp_path):
    fork = multiprocessing.get_context("fork")
    working = fork.Event()

    def own():
        entry = Entry(tmp_path, "data", KEY)
        assert entry.try_lock()
        (entry.partial / "half").write_text("done so far")
        working.set()
        time.sleep(60)

    owner = fork.Process(target=own)
    owner.start()
    assert working.wait(30)
    entry = Entry(tmp_path, "data", KEY)
    assert not entry.try_lock() and not entry.remove()
    owner.kill()
    owner.join()
    assert not entry.is_complete()
    assert entry.try_lock()
    entry.unlock()
    assert (entry.partial / "half").read_text() == "done so far"
    assert sorted(path.name for path in entry.get_or_build(write_values).iterdir()) == [INDEX, "values"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "values").write_text("wrong"),
        lambda folder: (folder / "values").unlink(),
        lambda folder: (folder / INDEX).write_text('{"format'),
        lambda folder: (folder / INDEX).write_text("[]"),
        lambda folder: (folder / INDEX).unlink(),
    ],
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    entry = Entry(tmp_path, "data", KEY)
    damage(entry.get_or_build(write_values))
    assert not entry.is_complete()
    assert (entry.get_or_build(write_values) / "values").read_text() == "right"
    assert entry.is_complete()


@pytest.mark.parametrize(
    "wait", [lambda entry: entry.get_or_build(never), lambda entry: computed_once(entry, None, {})]
)
def test_every_wait_for_an_entry_notices_preemption_and_leaves_the_builder_alone(tmp_path, wait):
    builder, answers = Entry(tmp_path, "data", KEY), iter([False, True])
    assert builder.claim()
    description = write_values(builder.partial)
    with noticing_preemption(lambda: next(answers)), pytest.raises(Preempted):
        wait(Entry(tmp_path, "data", KEY))
    builder.commit(description)
    assert (Entry(tmp_path, "data", KEY).get_or_build(never) / "values").read_text() == "right"


def test_a_failed_build_leaves_nothing(tmp_path):
    def fail(folder):
        write_values(folder)
        raise InputError("bad row")

    with pytest.raises(InputError, match="bad row"):
        Entry(tmp_path, "data", KEY).get_or_build(fail)
    assert list_entries(tmp_path) == []
    assert Entry(tmp_path, "data", KEY).try_lock()


def test_a_newer_format_is_refused_and_kept(tmp_path):
    entry = Entry(tmp_path, "data", KEY)
    index = entry.get_or_build(write_values) / INDEX
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 2}))
    with pytest.raises(InputError, match="newer detalign"):
        entry.get_or_build(never)
    assert (entry.path / "values").exists()


def test_a_cache_that_cannot_be_written_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cache_dir"):
        Entry(tmp_path / "file", "data", KEY).get_or_build(write_values)


def test_a_file_that_its_readers_verify_is_hashed_again_only_once_it_is_written_to(tmp_path, monkeypatch):
    entry, hashed = Entry(tmp_path, "data", "a" * 32, checked_as_read="images"), []
    entry.get_or_build(lambda folder: {"bytes": (folder / "images").write_bytes(bytes(2**24))})
    for module in ("cache", "hashes"):
        monkeypatch.setattr(f"detalign.runtime.storage.{module}.hash_file", lambda p: hashed.append(p) or hash_file(p))
    assert entry.is_complete() and entry.is_complete() and len(hashed) == 1
    (entry.path / "images").write_bytes(b"\1" * 2**24)
    assert not entry.is_complete()
