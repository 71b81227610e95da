"""`resume_from_checkpoint`: another trial's checkpoint, to go on from with its optimizer and place in the data."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from detalign.common.errors import InputError
from detalign.runtime.distributed import ranks
from detalign.runtime.fetching import Stored
from detalign.runtime.sources import is_on_cluster
from detalign.runtime.storage.checkpoint.manifest import verify
from detalign.runtime.storage.run_folder import TrialFolder
from detalign.training.state import has_state


@contextlib.contextmanager
def named_checkpoint(name: str | None, scratch: Path) -> Iterator[Path | None]:
    """All ranks must enter it. A trial, local or on the cluster, stands for its latest checkpoint."""
    if not name:
        yield None
        return
    uuid = None
    if is_on_cluster(name):
        from detalign.runtime.determined import cluster

        uuid = ranks.on_rank_zero(lambda: cluster.latest_checkpoint(name))
        folder = scratch / f"{uuid}-{ranks.first_rank_of_node()}"
    else:
        trial = TrialFolder(Path(name).expanduser())
        folder = trial.checkpoint(steps[-1]) if (steps := trial.checkpoint_steps()) else trial.path

    def bring() -> None:
        if uuid:
            Stored.on_cluster(uuid, folder).bring(lambda path: True)
        if not has_state(folder):
            raise InputError(
                f"`resume_from_checkpoint`: {name} is no checkpoint with its training state. Name a trial's folder, "
                "a folder in its `checkpoints`, a UUID or `trial:ID`. To start from weights alone, set `model_ckpt`."
            )
        if not uuid:  # a download was verified as it came
            verify(folder, called=name)

    ranks.together(lambda: bring() if ranks.is_local_rank_zero() else None)
    yield folder
    ranks.barrier()
    if uuid and ranks.is_local_rank_zero():
        shutil.rmtree(folder)
