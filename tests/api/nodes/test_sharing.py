import errno
import fcntl
import os
from types import SimpleNamespace

import psutil
import pytest

from detalign.api.nodes.sharing import SharedFolder
from detalign.common.errors import InputError


def test_a_probe_passes_only_where_it_is_seen_and_its_lock_holds(tmp_path):
    folder = SharedFolder.cache(tmp_path / "shared")
    with folder.locked_probe() as name:
        folder.check_probe(name, "node2", "node1")
        with pytest.raises(InputError, match="other on node2 is not the one that node1 has"):
            SharedFolder.cache(tmp_path / "other").check_probe(name, "node2", "node1")
    assert not any(folder.path.iterdir())
    (folder.path / name).touch()  # as where each node keeps its locks to itself
    with pytest.raises(InputError, match="node2 got a lock that node1 holds"):
        folder.check_probe(name, "node2", "node1")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_without_locks_is_refused(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(InputError, match=f"cannot be locked: {os.strerror(code)}. Set `--output`"):
        SharedFolder.run(tmp_path).check_locks()
    assert not any(tmp_path.iterdir())


def test_a_mount_whose_locks_stay_on_one_node_is_refused(tmp_path, monkeypatch):
    mounts = {"/": "rw", tmp_path / "nfs": "rw,local_lock=all", tmp_path / "nfs/good": "rw,local_lock=none"}
    listed = [SimpleNamespace(mountpoint=str(place), opts=options) for place, options in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    SharedFolder.cache(tmp_path / "nfs2").check_locks()
    SharedFolder.cache(tmp_path / "nfs/good/cache").check_locks()
    with pytest.raises(InputError, match="nfs is mounted with `local_lock=all`"):
        SharedFolder.cache(tmp_path / "nfs/cache").check_locks()
