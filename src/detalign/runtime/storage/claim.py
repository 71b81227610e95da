"""Takes a run's folder for an experiment: a new one, the same one again, or one that extends it."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from detalign.common.errors import DetalignError, InputError
from detalign.common.files import hash_value, write_atomically
from detalign.common.secrets import redact
from detalign.common.terminal import notice
from detalign.config.search_space import Point, flatten
from detalign.config.yaml_file import dump_yaml
from detalign.experiment import extension
from detalign.experiment.file import Experiment
from detalign.runtime.outages import explaining_a_full_disk
from detalign.runtime.storage import formats
from detalign.runtime.storage.output import holding
from detalign.runtime.storage.run_folder import RunFolder, TrialFolder
from detalign.runtime.storage.snapshot import Snapshot
from detalign.runtime.storage.submission import check_not_submitted


@contextmanager
def claim(
    folder: RunFolder, wanted: Experiment, extend: bool = False, longer: Sequence[int] = ()
) -> Iterator[Experiment]:
    """Holds the folder, and yields the experiment with all its trials. A folder that is refused stays as it is."""
    extend = extend or bool(longer)
    if extend and not folder.identity_file.exists():
        raise InputError(f"{folder.path} holds no run to extend. Name the run's folder with `--output`.")
    with holding(folder.path, make_folder=True), explaining_a_full_disk():
        if not folder.identity_file.exists() and any(path.name[0] != "." for path in folder.path.iterdir()):
            raise InputError(f"{folder.path} is not empty, and holds no detalign run. Choose another `--output`.")
        check_not_submitted(folder)
        with _undoing_a_failure(folder) if extend else nullcontext():
            yield _settle(folder, wanted, extend, longer)


@contextmanager
def _undoing_a_failure(folder: RunFolder) -> Iterator[None]:
    before = Snapshot.take(folder)
    try:
        yield
    except DetalignError:
        before.restore(folder)
        raise


def _settle(folder: RunFolder, wanted: Experiment, extend: bool, longer: Sequence[int]) -> Experiment:
    if not folder.identity_file.exists():
        return _begin(folder, wanted)
    has_work = any(trial.has_saved() for trial in folder.trials().values())
    digest = formats.RUN.read(folder.identity_file).get("experiment")
    if not folder.experiment_file.exists():
        if digest != _digest(wanted) and has_work:
            raise InputError(
                f"{folder.experiment_file} is missing, and {wanted.path} is not known to be the experiment that ran "
                "there. Copy that experiment's file to this place, or choose another `--output`."
            )
        return _record(folder, folder.with_plan(wanted)) if has_work else _begin(folder, wanted)
    recorded = folder.read_experiment()
    if has_work and wanted.slots != recorded.slots:
        saved = sum(trial.has_saved() for trial in folder.trials().values())
        starts_trials = saved < len(recorded.trials) or (extend and not longer and len(wanted.trials) > 1)
        recorded = extension.on_slots_of(wanted, recorded, starts_trials)
    if extend and has_work:
        return _extend(folder, recorded, wanted, longer)
    if not (changed := extension.changed_keys(recorded, wanted)):
        return replace(wanted, plan=recorded.plan)
    if not has_work:  # as a rule the same file, corrected
        return _begin(folder, wanted)
    can_extend = not extension.refused_keys(recorded, extension.at_recorded_length(wanted, recorded)[0])
    raise _another_experiment(folder, wanted, changed, "Add `--extend` to build on it" * can_extend)


def _another_experiment(folder: RunFolder, wanted: Experiment, keys: list[str], advice: str = "") -> InputError:
    return InputError(
        f"{folder.path} holds another experiment: {wanted.path} differs from {folder.experiment_file} in "
        f"{', '.join(keys)}. {f'{advice}. Or choose' if advice else 'Choose'} another `--output`, "
        "or undo the change to resume."
    )


def _extend(folder: RunFolder, recorded: Experiment, wanted: Experiment, longer: Sequence[int]) -> Experiment:
    search, length = extension.at_recorded_length(wanted, recorded)
    if refused := extension.refused_keys(recorded, search):
        raise _another_experiment(folder, wanted, refused, "`--extend` takes only more trials or more steps")
    started = max(folder.trials())
    if len(search.points) == len(recorded.points) == 1 and length:
        search, longer = wanted, longer or [1]  # its file now describes it
    elif length and not longer:
        raise InputError(
            f"`{next(iter(length))}` differs from what the search ran with. Name each trial that is to train for "
            "longer with `--trial N`."
        )
    first = next(trial for trial in folder.trials().values() if trial.has_saved())
    defaults = flatten(first.read_facts().get("settings", {}), leaves=search.space.axes)
    grown = extension.extended(recorded, started, search, defaults)
    for number in longer:
        _check_can_continue(folder, grown, number, length)
    result = extension.continued(grown, longer, length)
    added = len(result.trials) - len(recorded.trials)
    if len(result.trials) == started and not longer and extension.changed_keys(recorded, search):
        raise InputError(f"{wanted.path} adds no trial to {folder.path}. Raise `max_trials`, or add grid values.")
    for number in longer:
        if result.trials[number - 1] != grown.trials[number - 1]:
            folder.trial(number).update_status(state="interrupted", steps=None, model_step=None, error=None)
    if added > 0:
        notice(f"Adding {added} trial(s) to the {len(recorded.trials)} of {folder.path}.")
    folder.write_plan(result)
    return _record(folder, result)


def _check_can_continue(folder: RunFolder, experiment: Experiment, number: int, length: Point) -> None:
    if number not in folder.trials():
        raise InputError(f"{folder.path} has no trial {number}. Its trials are 1 to {max(folder.trials())}.")
    trial, planned = folder.trial(number), experiment.trials[number - 1]
    status, steps = trial.read_status(), trial.checkpoint_steps()
    if not steps or steps[-1] < status.get("steps", 0):
        raise InputError(
            f"The last checkpoint of trial {number} is gone, and its optimizer with it. "
            f"Start a new experiment with `model_ckpt: {trial.model}`."
        )
    if planned.continued and planned.point | length == planned.point:
        return
    if not length and not trial.is_finished():
        return  # it only resumes
    if not length and status["state"] == "completed" and not experiment.trial(planned.point).early_stopping_patience:
        _check_longer(number, "max_steps", "steps", steps[-1], steps[-1])
    arguments = experiment.trial(planned.point | length).training_args
    most_steps, epochs = arguments.get("max_steps") or -1, arguments.get("num_train_epochs")
    if most_steps > 0:
        _check_longer(number, "max_steps", "steps", steps[-1], most_steps)
    elif epochs is None and (rungs := experiment.searcher.rungs) and experiment.searcher.time_metric == "batches":
        _check_longer(number, "max_steps", "steps", steps[-1], rungs[-1])
    else:
        most = epochs or (experiment.searcher.rungs or [1])[-1]
        _check_longer(number, "num_train_epochs", "epochs", _epochs_at(trial, steps[-1]), most)


def _epochs_at(trial: TrialFolder, step: int) -> float:
    row = next((row for row in reversed(trial.read_metrics()) if row["step"] and row.get("epoch")), None)
    return step / round(row["step"] / row["epoch"]) if row else 0.0


def _check_longer(number: int, key: str, unit: str, done: float, wanted: float) -> None:
    if wanted <= done:
        raise InputError(
            f"Trial {number} has trained for {done:.7g} {unit} already, and `{key}` would end it at {wanted:.7g}. "
            f"Give it more with `--config hyperparameters.training_args.{key}=N`."
        )


def _digest(experiment: Experiment) -> str:
    return hash_value(dump_yaml(dict(sorted(flatten(redact(experiment.raw)).items()))))


def _record(folder: RunFolder, experiment: Experiment) -> Experiment:
    write_atomically(folder.experiment_file, dump_yaml(redact(experiment.raw)))
    identity = formats.RUN.read(folder.identity_file)
    formats.RUN.write(folder.identity_file, identity | {"experiment": _digest(experiment)})
    return experiment


def _begin(folder: RunFolder, experiment: Experiment) -> Experiment:
    for trial in folder.trials().values():
        trial.discard()
    for path in (folder.study, folder.plan_file, folder.summary_file):
        path.unlink(missing_ok=True)
    formats.RUN.write(folder.identity_file, {"id": uuid.uuid4().hex, "name": experiment.name})
    return _record(folder, experiment)
