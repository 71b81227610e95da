"""Turns a folder that the Trainer has written into a stored checkpoint."""

import dataclasses
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from detalign.distributed import ranks
from detalign.runtime.protocol import Runtime
from detalign.storage.checkpoint.manifest import Manifest, hash_files, write_manifest


def hand_over(runtime: Runtime, folder: Path, manifest: Manifest, keep: int | None = 1) -> None:
    """Adds the manifest, without which a folder is no checkpoint. Each rank calls it once it has written its part."""
    ranks.barrier()
    nodes = ranks.gather(hash_files(folder) if ranks.is_local_rank_zero() else {})
    files = {path: digest for node in reversed(nodes) for path, digest in node.items()}  # the lowest rank's is stored
    ranks.on_rank_zero(lambda: write_manifest(folder, dataclasses.replace(manifest, files=files)))
    runtime.store(folder, manifest.step, keep)


class BackgroundHandover(TrainerCallback):
    """Hashes, flushes and uploads one checkpoint at a time while training goes on. A failure ends the training."""

    def __init__(self, runtime: Runtime, keep: int | None) -> None:
        self._runtime, self._keep = runtime, keep
        self._pending: Future[None] | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.wait()  # a step that fails must not lose the checkpoint before it

    def start(self, folder: Path, manifest: Manifest) -> None:
        """Call `wait` first, before writing the folder."""
        self._pending = ranks.in_background(lambda: hand_over(self._runtime, folder, manifest, self._keep))

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._pending and any(ranks.gather(self._pending.done())):  # so that all fail at the same step
            self.wait()
