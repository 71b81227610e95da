"""Checks that all nodes see one run folder and one cache, and that a lock there keeps the other nodes out."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock
import psutil

from detalign.common.errors import InputError

_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}
"""With these options of NFS and Lustre, a lock succeeds on every node at once."""


@dataclass(frozen=True)
class SharedFolder:
    path: Path
    called: str
    setting: str

    @classmethod
    def run(cls, path: Path) -> Self:
        return cls(path.absolute(), "run's folder", "`--output`")

    @classmethod
    def cache(cls, path: Path) -> Self:
        return cls(path.absolute(), "cache", "`cache_dir` or DETALIGN_CACHE")

    def not_shared(self, node: str, other: str) -> InputError:
        return InputError(
            f"The {self.called} {self.path} on {node} is not the one that {other} has. "
            f"Set {self.setting} to a folder on a disk that all nodes share."
        )

    def _cannot_lock(self, cause: str) -> InputError:
        return InputError(
            f"Files in the {self.called} {self.path} cannot be locked: {cause}. Set {self.setting} to a folder on a "
            "shared disk with file locks, such as NFS, or Lustre mounted with `flock`."
        )

    @contextlib.contextmanager
    def locked_probe(self) -> Iterator[str]:
        """Yields the name of a new file in the folder, which this process holds locked."""
        probe = self.path / f".probe-{uuid.uuid4().hex}"
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                probe.touch()
                stack.callback(probe.unlink, missing_ok=True)
                stack.enter_context(_lock(probe))
            except OSError as error:
                raise self._cannot_lock(error.strerror or str(error)) from None
            mounts = [one for one in psutil.disk_partitions(all=True) if probe.resolve().is_relative_to(one.mountpoint)]
            nearest = max(reversed(mounts), key=lambda one: len(one.mountpoint), default=None)
            if nearest and (options := _LOCAL_LOCKS.intersection(nearest.opts.split(","))):
                raise self._cannot_lock(f"{nearest.mountpoint} is mounted with `{min(options)}`")
            yield probe.name

    def check_locks(self) -> None:
        """As far as one node can tell."""
        with self.locked_probe():
            pass

    def check_probe(self, name: str, node: str, other: str) -> None:
        """`other` holds the probe of that name."""
        if not (self.path / name).exists():
            raise self.not_shared(node, other)
        try:
            with _lock(self.path / name):
                raise self._cannot_lock(f"{node} got a lock that {other} holds")
        except filelock.Timeout:
            pass
        except OSError as error:
            raise self._cannot_lock(f"{error.strerror} on {node}") from None


def _lock(file: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(file, blocking=False, fallback_to_soft=False)  # a soft lock outlives a killed job
