"""Counts the work of a trial from its real schedule and data, without loading a model."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detalign.evaluation.answers import baseline_entry
from detalign.experiment.check import checked_settings
from detalign.methods import parse_hyperparameters
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.machine import hardware_of
from detalign.runtime.protocol import Runtime
from detalign.runtime.storage.checkpoint.manifest import Manifest
from detalign.training.state import TrainingState
from detalign.training.steps import EpochSteps
from detalign.training.timing.costs import Part, Workload
from detalign.training.trial.named_checkpoint import named_checkpoint
from detalign.training.trial.run import attempt_manifest, set_up_attempt, starting_state
from detalign.training.trial.setup import Setup, join


@dataclass(frozen=True)
class Attempt:
    """A trial that is about to load its models."""

    setup: Setup
    manifest: Manifest
    state: TrainingState
    resumed: Path | None
    set_up_seconds: float

    @property
    def fewer(self) -> float:
        """By this factor the real trial has more ranks than are here."""
        return self.setup.settings.data_ranks / self.setup.placement.data_ranks

    @property
    def sampled_tokens(self) -> int:
        """The most that a training prompt's answers have together."""
        return self.setup.hp.sampled_answers * (self.setup.hp.answer_limit or 0)

    def batches(self) -> tuple[list[list[int]], list[int]]:
        """The indices and the tokens of each batch that is trained on, for at most one epoch."""
        steps, updates = self.setup.inputs.steps, self.setup.hp.updates_per_batch
        assert isinstance(steps, EpochSteps)
        count = min(-((self.state.step - self.setup.schedule.steps) // updates), steps.steps_per_epoch)
        batches = list(itertools.islice(steps.indices_after(self.state.step // updates), count))
        tokens = steps.examples.lengths.sum(axis=1) + self.sampled_tokens
        return batches, [int(tokens[indices].sum()) for indices in batches]


@contextlib.contextmanager
def begin_attempt(method: str, runtime: Runtime, slots: int) -> Iterator[Attempt]:
    """With the settings and the steps that it has on `slots` ranks, also if fewer are here."""
    hp = parse_hyperparameters(method, runtime.info.hparams)
    _, placement = join(hp)
    settings = checked_settings(hp, slots, hardware_of(placement.device))
    with named_checkpoint(settings.resume_from_checkpoint, runtime.scratch) as resumed:
        started = time.monotonic()
        setup, began, _ = set_up_attempt(hp, settings, placement, runtime, resumed)
        manifest = attempt_manifest(setup, runtime, began)
        state = starting_state(setup, manifest, resumed, is_own=False)
        yield Attempt(setup, manifest, state, resumed, time.monotonic() - started)


def count_work(attempt: Attempt) -> Workload:
    setup, schedule = attempt.setup, attempt.setup.schedule
    if isinstance(setup.inputs.steps, EpochSteps):
        step_tokens = np.mean(attempt.batches()[1])
    else:  # a stream's first rows stand for all of it
        step_tokens = setup.inputs.prepared.lengths().sum(axis=1).mean() * setup.settings.step_size
    # A step that turns out to be the best is judged too, and any may.
    judged = setup.judged_steps | (schedule.validate_at - {0} if setup.settings.load_best_model_at_end else set())
    shared = _missing_scores(setup)
    start = setup.starting_answers()
    entry = start and baseline_entry(start.asked.questions, start.model_key(), setup.hp.cache)
    if entry:
        if not ranks.on_rank_zero(entry.is_complete):
            shared[entry.key] = "baseline", 1
        shared[f"{entry.key} {setup.hp.judge and setup.hp.judge.name}"] = "judge", 1
    return Workload(
        range(attempt.state.step + 1, schedule.steps + 1),
        schedule.steps_per_epoch,
        float(step_tokens),
        schedule.validate_at,
        schedule.validate_at & judged if start else frozenset(),
        schedule.save_at,
        shared,
        bool(start and not entry),
        attempt.set_up_seconds,
    )


def _missing_scores(setup: Setup) -> dict[str, tuple[Part, float]]:
    provider = setup.frozen(should_stop=lambda: None)
    models = [setup.frozen_models[role] for role, wanted in setup.hp.frozen_models.items() if wanted.precomputed]
    missing: dict[str, tuple[Part, float]] = {}
    for model, examples in itertools.product(models, filter(len, provider.splits)):
        if not ranks.on_rank_zero((entry := provider.entry(model, examples)).is_complete):
            missing[entry.key] = "reference", int(examples.lengths.sum()) / len(models)
    return missing
