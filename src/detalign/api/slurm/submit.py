"""`detalign run --slurm`: submits the trials that have not finished, unless they are in the queue already."""

import contextlib
import io
import json
import re
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from detalign.api.nodes.attempt import shared_records
from detalign.api.nodes.sharing import SharedFolder
from detalign.api.search.records import Records
from detalign.api.slurm.follow import Follower
from detalign.api.slurm.job import EXPERIMENT_VARIABLE, cache_mark, run_job
from detalign.api.slurm.request import JobRequest, request_for
from detalign.common.environment import environment_for_python
from detalign.common.errors import InputError, UnavailableError
from detalign.common.files import hash_value
from detalign.common.secrets import redact
from detalign.common.terminal import notice, visible
from detalign.data.report.summary import counted
from detalign.experiment.file import Experiment, naming
from detalign.experiment.master_rules import check_like_master
from detalign.runtime import slurm
from detalign.runtime.storage.claim import claim
from detalign.runtime.storage.output import real_path
from detalign.runtime.storage.run_folder import RunFolder
from detalign.runtime.storage.snapshot import Snapshot
from detalign.runtime.storage.submission import Submission


def run_on_slurm(
    experiment: Experiment, folder: RunFolder, concurrent: int | None, extend: bool, longer: Sequence[int], wait: bool
) -> None:
    _check_can_submit(folder)
    asked = hash_value([redact(experiment.raw), extend, list(longer)])
    submission = Submission.read(folder)
    if submission and submission.request == asked and submission.is_in_queue():
        records = shared_records(folder.with_plan(experiment), folder)
    else:
        with naming(experiment.path):
            check_like_master({key: experiment.raw[key] for key in experiment.raw.keys() & {"slurm"}})
            request = request_for(experiment, slurm.nodes())
        before = Snapshot.take(folder) if extend or longer else None
        with claim(folder, experiment, extend, longer) as planned:
            records = shared_records(planned, folder)
            if submission and submission.request == asked:
                Follower(records, submission).tell_failures()
            if not (waiting := records.prepare()):
                records.write_report(extend)
                return
            name = re.sub(r"[^\w.]+", "-", folder.name, flags=re.ASCII).strip("-.")[:40] or "detalign"
            name += f"-{uuid.uuid4().hex[:8]}"
            submission = Submission(name, str(real_path(folder.path)), asked, waiting, extend or bool(longer))
            if before:
                before.write(submission.snapshot)
            _submit(records, submission, request, concurrent or experiment.searcher.max_concurrent_trials)
    follower = Follower(records, submission)
    if wait:
        follower.follow()
        records.raise_if_nothing_trained(follower.errors, len(submission.trials), extend, longer)
        follower.raise_if_unfinished()
    else:
        follower.show_state()


def _check_can_submit(folder: RunFolder) -> None:
    if not slurm.is_installed():
        raise InputError("`--slurm` needs Slurm's commands, and there is no `squeue` here. Run it on a login node.")
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise InputError("`--slurm` needs submitit. Install it with `pip install 'detalign[slurm]'`.") from None
    path = str(real_path(folder.path))
    if re.search(r"[%\\\n]", path) or visible(path) != path:
        raise InputError(
            f"The path {path!r} has a `%`, a backslash or a control character, which Slurm does not read as text in "
            "the path of a log. Give another `--output`."
        )


def _submit(records: Records, submission: Submission, request: JobRequest, most_at_once: int) -> None:
    import submitit

    experiment, folder, trials = records.experiment, records.folder, submission.trials
    caches = {number: experiment.trial(experiment.points[number - 1]).cache for number in trials}
    for shared in (SharedFolder.run(folder.path), *map(SharedFolder.cache, set(caches.values()))):
        shared.check_locks()
    marks = {cache: cache_mark(cache, create=True) for cache in set(caches.values())}
    if experiment.plan is not None:
        folder.write_plan(experiment)
    executor = submitit.SlurmExecutor(submission.files)
    executor.update_parameters(
        job_name=submission.name, array_parallelism=most_at_once or len(trials), **request.parameters(submission.files)
    )
    # submitit stores a job's arguments in a file, so the experiment and its secrets go by the environment.
    variables = request.environment() | {EXPERIMENT_VARIABLE: json.dumps([experiment.raw, str(experiment.path)])}
    submission.write()
    with records.lock:  # a job that starts at once must not find the failure of an earlier one
        try:
            with environment_for_python(variables), contextlib.redirect_stderr(io.StringIO()), executor.batch():
                for number in trials:
                    executor.submit(run_job, submission, number, Path.cwd(), marks[caches[number]])
        except submitit.core.utils.FailedJobError as error:
            folder.submission_file.unlink()
            shutil.rmtree(submission.files)
            raise _rejection(str(error), request) from None
        for number in folder.trials().keys() & trials:
            folder.trial(number).mark_waiting()
        records.summarize(*folder.trials())
    notice(f"Submitted {counted(len(trials), 'trial')} to Slurm as {submission.name}, each on {request}.")


def _rejection(said: str, request: JobRequest) -> InputError | UnavailableError:
    cause = " ".join(
        line.removeprefix("sbatch: ").removeprefix("error: ").rstrip(".") + "." for line in said.splitlines()
    )
    if slurm.is_outage(cause):
        return UnavailableError(f"Slurm did not take the job: {cause} Try again later.")
    return InputError(
        f"Slurm rejected a job of {request}: {cause} Check the `slurm` section and `resources` against `sinfo`."
    )
