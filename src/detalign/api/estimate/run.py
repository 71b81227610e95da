"""`detalign run --estimate`."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detalign.api.arguments import PathLike, at_least
from detalign.api.estimate.forecast import CostedTrial, forecast, time_limit
from detalign.api.estimate.measuring import Bench
from detalign.api.estimate.result import Estimate, show_hours
from detalign.api.estimate.settings import distance, timed_in_place_of, work_of
from detalign.api.local.devices import allocations_for, find_gpus
from detalign.api.local.launch import Allocation
from detalign.api.local.paths import check_local_paths
from detalign.api.runs import load_checked
from detalign.common.errors import DetalignError, InputError
from detalign.common.files import hash_value
from detalign.common.secrets import redact
from detalign.common.terminal import notice, warn
from detalign.config.parallelism import parallelism
from detalign.config.search_space import show_point
from detalign.experiment.file import Experiment
from detalign.methods import Method
from detalign.methods.on_policy import SamplingMethod
from detalign.training.timing.costs import Part, Workload

_COMMAND_SECONDS = 2.0
"""For reading the file and writing the report, which hardly depend on the run."""
_WORTH_TELLING = 10.0
_TITLES: dict[Part | None, str] = {
    "start": "Starting and loading",
    "data": "Preparing data",
    "reference": "The reference pass",
    "baseline": "The starting model's answers",
    "judge": "Checking the judge",
    None: "Waiting for another trial's work",
    "sampling": "Sampling and judging for the steps",
    "training": "Training",
    "validation": "Validation",
    "judging": "Answering and judging",
    "saving": "Checkpoints",
    "end": "The last checkpoint, and the report",
}


def estimate(
    experiment: PathLike | Mapping[str, Any],
    config: Mapping[str, Any] | Sequence[str] | None = None,
    *,
    concurrent: int | None = None,
    output: PathLike | None = None,
) -> Estimate:
    """Times a few steps and a little generation on this machine, and works out what `run` would take.

    `concurrent` may be more trials than this machine holds. Checkpoints are timed on the disk of `output`.
    """
    at_least(1, concurrent=concurrent)
    loaded = load_checked(experiment, config)
    check_local_paths(loaded)
    hps, gpus = dict(enumerate(map(loaded.trial, loaded.points), start=1)), find_gpus(loaded)
    fits = not 0 < len(gpus) < loaded.slots
    at_once = min(concurrent or (len(allocations_for(loaded, gpus)) if fits else 1), len(hps))
    ranks = loaded.slots if fits else _ranks_that_fit(loaded, len(gpus), list(hps.values()))
    allocation = Allocation(ranks, tuple(gpus[:ranks]), sharers=ranks * at_once)
    bench = Bench(loaded, allocation, _folder_near(Path(output or "runs").expanduser().absolute()))
    notes = _assumptions(loaded, list(hps.values()), allocation, at_once)
    trials, preparing = _measure(bench, hps, notes)

    found = forecast(trials, loaded.searcher, at_once)
    once: dict[Part | None, float] = {"start": bench.import_seconds, "data": preparing, "end": _COMMAND_SECONDS}
    before = sum(once.values())
    busy = {title: found.busy.get(part, 0) + once.get(part, 0) for part, title in _TITLES.items()}
    if preparing > _WORTH_TELLING:
        notes.append("The prepared data is in the cache now, so a run with this cache saves that part.")

    def otherwise(trials: list[CostedTrial], stops: bool = True) -> str:
        return show_hours((forecast(trials, loaded.searcher, at_once, stops).seconds + before) / 3600)

    if sampled := next(filter(None, (trial.costs.answer_tokens for trial in trials)), None):
        least, most = (otherwise([trial.with_answers(times) for trial in trials]) for times in (0.5, math.inf))
        notes.append(
            f"Sampled answers now have {sampled[0]:,.0f} of at most {sampled[1]:,} tokens. The run takes as little as "
            f"{least} if training halves that, and up to {most} if all reach the limit."
        )
    if loaded.searcher.rungs:
        most = otherwise(trials, stops=False)
        notes.append(f"It assumes that ASHA stops its usual share of trials. If it stops none, expect {most}.")
    return Estimate(
        hours=(found.seconds + before) / 3600,
        device_hours=sum(busy.values()) * loaded.slots / 3600,
        longest_trial_hours=(found.longest + before) / 3600,
        time_limit=time_limit(found.longest + before),
        trials=len(trials),
        steps=round(found.steps),
        concurrent=at_once,
        slots=loaded.slots,
        device=trials[0].costs.device,
        judge_requests=round(found.requests),
        parts={title: seconds * loaded.slots / 3600 for title, seconds in busy.items() if seconds},
        notes=notes,
    )


def _measure(bench: Bench, hps: dict[int, Method], notes: list[str]) -> tuple[list[CostedTrial], float]:
    """The trials that would not fail, and the seconds that preparing their data took."""
    experiment, firsts, like = bench.experiment, dict[str, int](), dict[int, int]()
    works = {number: work_of(hp) for number, hp in hps.items()}
    for number in sorted(hps, key=lambda number: hps[number].learning_rate):  # the lowest is the last to diverge
        like[number] = firsts.setdefault(hash_value(works[number]), number)
    notice("Reading the data, and counting the work.", style="bold")
    counted = bench.count(list(firsts.values()))
    nearest = timed_in_place_of({n: works[n] for n, work in counted.items() if isinstance(work, Workload)})
    timed, chosen = {}, sorted(set(nearest.values()))
    for place, number in enumerate(chosen, start=1):
        point = f": setting {place} of {len(chosen)}, as at {show_point(redact(experiment.points[number - 1]))}"
        notice(f"Timing a few steps{point * (len(chosen) > 1)}.", style="bold")
        timed[number] = bench.time(number)
    if borrowing := sum(distance(works[n], works[nearest[like[n]]]) > 0 for n in hps if like[n] in nearest):
        notes.append(f"{borrowing:,} trials were not timed. Each has the speed of the nearest setting that was.")

    trials, errors, preparing = [], dict[int, DetalignError](), dict[int, float]()
    for number, planned in enumerate(experiment.trials, start=1):
        if isinstance(work := counted[like[number]], DetalignError):
            errors[number] = work
        elif isinstance(costs := timed[nearest[like[number]]], DetalignError):
            errors[number] = costs
        else:
            trials.append(CostedTrial(work, costs, planned.rungs))
            preparing[like[number]] = max(work.set_up_seconds - costs.set_up_seconds, 0)
    if errors:
        number, error = next(iter(errors.items()))
        if bench.allocation.ranks < experiment.slots:
            fewer = f"That was on the {bench.allocation.ranks} GPU(s) here, and a trial has {experiment.slots}."
            error = (InputError if isinstance(error, InputError) else DetalignError)(f"{error} {fewer}")
        if not trials:
            raise error
        notes.append(f"It leaves out {len(errors):,} trial(s) that would fail. Trial {number}: {error}")
    return trials, sum(preparing.values())


def _ranks_that_fit(experiment: Experiment, gpus: int, hps: list[Method]) -> int:
    together = math.lcm(*(parallelism(hp).ranks_per_row for hp in hps))
    if gpus < together:
        raise InputError(
            f"{experiment.path}: `training_args.parallelism_config` splits each example over {together} GPUs, and "
            f"this machine has {gpus}. Estimate on one with {together} or more."
        )
    return gpus - gpus % together


def _folder_near(output: Path) -> Path | None:
    """On the disk where the run would save. None stands for the system's temporary folder."""
    nearest = next(folder for folder in (output, *output.parents) if folder.is_dir())
    return nearest if os.access(nearest, os.W_OK) else None


def _assumptions(experiment: Experiment, hps: list[Method], allocation: Allocation, concurrent: int) -> list[str]:
    notes = ["It holds for this kind of device and disk, and for a run that is not interrupted."]
    if allocation.ranks < experiment.slots:
        notes.append(
            f"It was timed on {allocation.ranks} of a trial's {experiment.slots} GPUs, each with its real share of "
            "a step. Communication with the others is left out, so expect longer, above all across nodes."
        )
    if concurrent > 1:
        notes.append("It assumes that trials do not slow each other. They may, if they share an endpoint or a server.")
    if any(hp.sampled_answers or hp.answers_prompts for hp in hps):
        notes.append("It assumes that answers stay as long as they are now.")
    if any(hp.training_judge for hp in hps):
        notes.append(
            "Prompts whose answers all tie cost no training. It assumes that their share stays as it is, but times a "
            "batch in which all tie as if none did."
        )
    if any(hp.early_stopping_patience for hp in hps):
        notes.append("Early stopping is left out. It can only shorten the run.")
    if any(hp.streaming for hp in hps):
        notes.append("The first rows of a stream stand for all of it.")
    if any(isinstance(hp, SamplingMethod) and hp.on_policy and hp.on_policy.server and not hp.lora for hp in hps):
        notes.append(
            "The estimate sends full weights to the vLLM server, where they stay. This run will replace them. "
            "Restart the server before you use it for anything else."
        )
        warn(notes[-1])
    return notes
