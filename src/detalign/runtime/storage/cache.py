"""Folders named by what decides their content, shared by ranks, trials and experiments.

ROOT/KIND/KEY/           a whole entry, with the hashes of its files in entry.json
ROOT/KIND/KEY.partial/   one being built
ROOT/KIND/KEY.lock       held by its builder; the operating system frees it when the builder dies
"""

import contextlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast, get_args

import filelock

from detalign.common.errors import DetalignError, InputError, Preempted
from detalign.common.files import hash_file, read_json, write_json
from detalign.common.terminal import notice
from detalign.runtime.storage.hashes import remembered_hash

FORMAT = 1
INDEX = "entry.json"
Kind = Literal["answers", "checkpoint", "data", "images", "judge-scores", "prompts", "reference"]
KINDS = get_args(Kind)
_KEY = re.compile(r"[0-9a-f]{32}|[0-9a-f]{64}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(-config)?")
_POLL_SECONDS = 0.2
_watched: list[Callable[[], bool]] = []
_diverted: dict[Kind, Path] = {}


@contextlib.contextmanager
def noticing_preemption(is_preempted: Callable[[], bool]) -> Iterator[None]:
    """Meanwhile any wait of this process for an entry ends in `Preempted` once `is_preempted` says so.

    Only the rank that waits raises it. So ranks use the cache through `ranks.together`, which tells the others.
    """
    _watched.append(is_preempted)
    try:
        yield
    finally:
        _watched.pop()


@contextlib.contextmanager
def diverting(root: Path, *kinds: Kind) -> Iterator[None]:
    """Meanwhile this process keeps those kinds of entry under `root`, where no other reads them."""
    _diverted.update(dict.fromkeys(kinds, root))
    try:
        yield
    finally:
        _diverted.clear()


class Entry:
    def __init__(self, root: Path, kind: Kind, key: str, checked_as_read: str | None = None) -> None:
        """`checked_as_read` names a file whose readers verify it. That is hashed again only once it is written to."""
        root = _diverted.get(kind, root)
        self.root, self.kind, self.key, self._checked_as_read = root, kind, key, checked_as_read
        self.path = root / kind / key
        self.partial = root / kind / f"{key}.partial"
        """The builder's work folder. It exists once the lock is taken, and survives a kill."""
        self._lock = filelock.FileLock(root / kind / f"{key}.lock", thread_local=False)

    def read_index(self) -> dict[str, Any] | None:
        try:
            index = read_json(self.path / INDEX)
        except (OSError, ValueError):
            return None
        whole = isinstance(index, dict) and isinstance(index.get("format"), int)
        return index if whole and isinstance(index.get("files"), dict) else None

    def is_complete(self) -> bool:
        """Whether the entry is there and undamaged. If so, it counts as used just now."""
        index = self.read_index()
        if index is None:
            return False
        if index["format"] > FORMAT:
            raise InputError(
                f"A newer detalign wrote the cache entry {self.path}. Upgrade detalign, or set another `cache_dir`."
            )
        try:
            if _hashes(self.path, self._hash) != index["files"]:
                return False
        except OSError:
            return False
        with contextlib.suppress(OSError):  # a cache may be mounted read-only
            (self.path / INDEX).touch()
        return True

    def _hash(self, path: Path) -> str:
        return remembered_hash(self.root, path) if path.name == self._checked_as_read else hash_file(path)

    def claim(self) -> bool:
        """False if the entry is complete. Else the caller is its builder, and must `unlock` it. Waits for any other."""
        if self.is_complete():
            return False
        if not self.try_lock():
            notice(f"Waiting for another process that is building the same {self.kind} cache entry.")
            while not self.try_lock():
                time.sleep(_POLL_SECONDS)
                if any(is_preempted() for is_preempted in _watched):
                    raise Preempted
        if is_built := self.is_complete():  # the last builder may just have ended
            self.unlock()
        return not is_built

    def try_lock(self) -> bool:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
            self.partial.mkdir(exist_ok=True)
        except filelock.Timeout:
            return False
        except OSError as error:
            self.unlock()
            raise InputError(
                f"Cannot write to the cache {self.root}: {error.strerror}. Set `cache_dir` to a folder that you can."
            ) from None
        return True

    def unlock(self) -> None:
        if self._lock.is_locked:
            with contextlib.suppress(OSError):
                self.partial.rmdir()  # only if no work was left in it
            self._lock.release(force=True)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DetalignError(f"Could not build the cache entry {self.path}: {error}") from error

    def commit(self, description: dict[str, Any]) -> None:
        """Turns the work folder into the entry. `description` is what `detalign cache list` shows."""
        index = {"format": FORMAT, "description": description, "files": _hashes(self.partial, hash_file)}
        write_json(self.partial / INDEX, index)
        shutil.rmtree(self.path, ignore_errors=True)
        self.partial.rename(self.path)

    def get_or_build(self, build: Callable[[Path], dict[str, Any]]) -> Path:
        """The entry's folder. If there is none, `build` fills an empty folder and returns the description."""
        if self.claim():
            try:
                with self.writing():
                    shutil.rmtree(self.partial)
                    self.partial.mkdir()
                    self.commit(build(self.partial))
            finally:
                shutil.rmtree(self.partial, ignore_errors=True)
                self.unlock()
        return self.path

    def remove(self) -> bool:
        """Deletes the entry and any unfinished work on it, unless it is being built."""
        if not self.try_lock():
            return False
        try:
            (self.path / INDEX).unlink(missing_ok=True)  # first, so that no reader trusts half an entry
            shutil.rmtree(self.path, ignore_errors=True)
            shutil.rmtree(self.partial, ignore_errors=True)
        finally:
            self.unlock()
        return True


def _hashes(folder: Path, hash_of: Callable[[Path], str]) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path != folder / INDEX)
    return {path.relative_to(folder).as_posix(): hash_of(path) for path in files}


@dataclass(frozen=True)
class Listing:
    entry: Entry
    size: int
    last_used: float
    description: dict[str, Any] | None
    """None for an entry that is unfinished, or has lost its index."""


def list_entries(root: Path) -> list[Listing]:
    """The most recently used first. Folders that are not the cache's own are left out."""
    return sorted(_listings(root), key=lambda listing: -listing.last_used)


def _is_ours(entry: Entry) -> bool:
    """The cache may be a folder that holds other things too, and those may have any file of any name."""
    linked = any(path.is_symlink() for path in (entry.path, entry.partial))
    unindexed = entry.path.exists() and not (entry.path / INDEX).exists()
    return entry.kind in KINDS and bool(_KEY.fullmatch(entry.key)) and not linked and not unindexed


def _listings(root: Path) -> Iterator[Listing]:
    folders = [*root.glob("*/*.partial/"), *(index.parent for index in root.glob(f"*/*/{INDEX}"))]
    for kind, key in {(folder.parent.name, folder.name.removesuffix(".partial")) for folder in folders}:
        entry = Entry(root, cast(Kind, kind), key)
        if not _is_ours(entry):
            continue
        index = entry.read_index()
        try:
            files = [path.stat() for top in (entry.path, entry.partial) for path in top.rglob("*") if path.is_file()]
            last_used = max(stat.st_mtime for stat in files or [entry.partial.stat()])
        except FileNotFoundError:  # its builder renamed it just now
            continue
        size = sum(stat.st_size for stat in files)
        yield Listing(entry, size, last_used, index.get("description") if index else None)
