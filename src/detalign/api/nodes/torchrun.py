"""`torchrun -m detalign run`: this process is one rank of one trial."""

import contextlib
import os
import signal
from collections.abc import Sequence

from detalign.api.local.runner import interrupted
from detalign.api.nodes.attempt import Attempt, check_rank_count, shared_records
from detalign.common.errors import InputError
from detalign.experiment.file import Experiment
from detalign.runtime.storage.claim import claim
from detalign.runtime.storage.run_folder import RunFolder


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def run_as_rank(experiment: Experiment, folder: RunFolder, extend: bool, longer: Sequence[int]) -> None:
    check_rank_count(experiment, "torchrun")
    if not longer:
        _check_one_trial(experiment, len(experiment.points))
    attempt = Attempt()
    attempt.join(experiment, experiment.first_trial())
    from detalign.runtime.distributed import ranks

    with attempt.handling_signals(), contextlib.ExitStack() as holding:
        planned = ranks.on_rank_zero(lambda: holding.enter_context(claim(folder, experiment, extend, longer)))
        records = shared_records(planned, folder)
        waiting = [number for number in ranks.on_rank_zero(records.prepare) if not longer or number in longer]
        _check_one_trial(experiment, len(waiting))
        if waiting and not attempt.train(records, waiting[0]):
            raise interrupted(folder, attempt.signal or signal.SIGTERM)
        ranks.on_rank_zero(lambda: records.write_report(extend))


def _check_one_trial(experiment: Experiment, trials: int) -> None:
    if trials > 1:
        raise InputError(
            f"{experiment.path} has {trials} trials to train, and torchrun runs one. Run a search with `detalign run` "
            "alone on one machine, or with `--slurm` on several."
        )
