"""Keeps a trial's lineage up to date, and puts it into each checkpoint."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from detalign.data.question_keys import distinctive_keys
from detalign.data.splits.held_out import questions_of
from detalign.evaluation.lineage import Lineage, PromptKeys, accuracy_of, lineage_of, read_lineage
from detalign.methods import Method
from detalign.methods.records import ExampleStream
from detalign.runtime.distributed import ranks
from detalign.training.checkpoints.artifacts import Artifacts
from detalign.training.trial.inputs import Inputs


@dataclass
class TrialLineage:
    """All ranks must make each call."""

    lineage: Lineage
    stream: ExampleStream | None = None
    head: Any = None
    """The questions of a stream's first rows, which show what many of its rows share."""

    @classmethod
    def begin(cls, hp: Method, inputs: Inputs, trials: int) -> "TrialLineage":
        """A teacher is an ancestor too: it passes on what it learnt by heart, and the faults of its judges."""
        teachers = [inputs.frozen[role].source for role, wanted in hp.frozen_models.items() if wanted.divergence]
        ancestors = ranks.on_rank_zero(lambda: [lineage_of(one, hp.cache) for one in (inputs.source, *teachers)])
        splits = inputs.prepared.source_splits
        head, held_out = questions_of(splits, "train"), questions_of(splits, "eval")
        own = Lineage(
            trained_on=PromptKeys().plus(distinctive_keys(head), *(one.trained_on for one in ancestors)),
            trained_against=frozenset(judge for one in ancestors for judge in one.trained_against),
            chosen_on=PromptKeys().plus(distinctive_keys(held_out), *(one.chosen_on for one in ancestors)),
            trials=trials,
            earlier_looks=math.prod(one.looks for one in ancestors),
            is_ours=True,
            is_complete=all(one.is_complete for one in ancestors),
        )
        return cls(own, inputs.train, head) if isinstance(inputs.train, ExampleStream) else cls(own)

    def add(self, steps: Iterable[int] = (), judged: Iterable[int] = (), judges: Iterable[str] = ()) -> None:
        """Steps that may become the result, the keys of prompts that choose it, and judges that it learns from."""
        own = self.lineage
        self.lineage = replace(
            own,
            steps=own.steps.union(steps),
            chosen_on=own.chosen_on.plus(list(judged)),
            trained_against=own.trained_against.union(judges),
        )

    def load(self, checkpoint: Path) -> None:
        """A trial that is given more steps has been looked at once more."""
        if saved := ranks.on_rank_zero(lambda: read_lineage(checkpoint)):
            self.add(saved.steps, saved.chosen_on.keys.tolist(), saved.trained_against)
            trials = max(self.lineage.trials, saved.trials)
            self.lineage = replace(
                self.lineage, trained_on=self.lineage.trained_on.plus(saved.trained_on), trials=trials
            )

    def current(self) -> Lineage:
        """With the prompts that a stream has brought so far."""
        if self.stream:
            read = distinctive_keys(np.concatenate([self.head, *ranks.gather(self.stream.take_questions())]))
            self.lineage = replace(self.lineage, trained_on=self.lineage.trained_on.plus(read))
        return self.lineage


@dataclass(frozen=True)
class LineageFile:
    trial: TrialLineage
    artifacts: Artifacts
    is_reward_model: bool

    def save(self, folder: Path, is_result: bool) -> None:
        lineage = self.trial.current()
        if ranks.is_rank_zero():
            predictions = self.artifacts.files.get("predictions.jsonl", "") if self.is_reward_model else ""
            replace(lineage, accuracy=accuracy_of(predictions, lineage.own_looks)).write(folder)
