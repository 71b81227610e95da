"""What follows from a trial's failure, whether its own job finds it or the command that follows the jobs."""

from detalign.api.search.records import Records
from detalign.common.errors import DetalignError
from detalign.runtime import slurm
from detalign.runtime.storage.run_folder import TrialFolder
from detalign.runtime.storage.snapshot import Snapshot
from detalign.runtime.storage.submission import Submission


def record_failure(submission: Submission, records: Records, number: int, error: DetalignError) -> None:
    """Only the first call for a trial acts. The others wait for it, since a rank that leaves ends the whole job."""
    with records.lock:
        if undoing_failure(submission) or not records.fail_once(number, error):
            return
        if records.ends_search(error):
            slurm.call("scancel", f"--name={submission.name}", "--state=PENDING")
        is_over = submission.extends and not _has_more_to_try(submission, records)
        if is_over and Snapshot.read(submission.snapshot).restore(records.folder):
            TrialFolder(submission.files).mark_failed(error)
        records.write_report()


def undoing_failure(submission: Submission) -> DetalignError | None:
    """The failure that undid an extension. Its trial is as it was before, so the submission keeps the error."""
    return TrialFolder(submission.files).read_error()


def _has_more_to_try(submission: Submission, records: Records) -> bool:
    return any(records.folder.trial(n).is_open() and not job.has_ended for n, job in submission.jobs().items())
