"""Steps that the model writes itself: it answers each prompt, and the method makes examples of the answers."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

from detalign.common.errors import DetalignError, InputError
from detalign.common.files import hash_value
from detalign.data.examples import in_memory
from detalign.data.training_prompts import TrainingPrompts
from detalign.generation.judges.base import TrainingProgress
from detalign.training.checkpoints.artifacts import Artifacts
from detalign.training.micro_batches import MicroBatchRunner
from detalign.training.reused_batch import ReusedBatch
from detalign.training.rollout_log import keep_rollouts, rollout_metrics
from detalign.training.rollouts import JudgedBatch, JudgedGroup, RolloutMaker
from detalign.training.schedule import Schedule
from detalign.training.steps import Step, StepFailed, StepSource
from detalign.training.validation import HeldOutEvaluator, Validation

_FRUITLESS_PROMPTS = 256
"""A trial stops if so many prompts, from its start, give nothing to train on."""
_SHOWN = 200


@dataclass
class PromptCounts:
    """What became of the prompts since the trial began. Checkpoints hold these names."""

    paired: int = 0
    """Those that gave something to learn from."""
    identical: int = 0
    tied: int = 0
    unjudged: int = 0
    masked: int = 0
    """Their rewards differed, but `mask_truncated_completions` left nothing to train on."""

    def add(self, group: JudgedGroup) -> None:
        if group.is_useful:
            self.paired += 1
        elif all(answer.ids == group.answers[0].ids for answer in group.answers):
            self.identical += 1
        elif sum(score is not None for score in group.scores) < 2:
            self.unjudged += 1
        elif group.rewards_tie or all(answer.stopped for answer in group.answers):
            self.tied += 1
        else:
            self.masked += 1

    @property
    def skipped(self) -> int:
        return self.identical + self.tied + self.unjudged + self.masked

    def reasons(self) -> str:
        found = {
            "the judge's scores all tied": self.tied,
            "the answers were all the same": self.identical,
            "the judge scored fewer than two answers": self.unjudged,
            "the answers were cut off, and so left out": self.masked,
        }
        return "; ".join(f"on {count:,} {reason}" for reason, count in found.items() if count)


@dataclass(frozen=True)
class OnPolicySteps:
    """A step's answers depend on the weights, the seed and its number alone, which makes a resume exact."""

    batches: StepSource
    """Of `prompts`."""
    prompts: TrainingPrompts
    maker: RolloutMaker
    seed: int
    schedule: Schedule
    artifacts: Artifacts
    reused: ReusedBatch

    def steps_after(self, step: int, position: Any) -> Iterator[Step]:
        counts, updates = PromptCounts(**position or {}), self.maker.method.updates_per_batch
        batches = itertools.pairwise(batch.indices for batch in self.batches.steps_after(-(-step // updates), None))
        for done in itertools.count(step):
            if done % updates:
                examples = self.reused.examples
                yield Step(list(range(len(examples))), examples, asdict(counts), {"skipped_prompts": counts.skipped})
            else:
                yield self._sampled_step(*next(batches), done + 1, counts)

    def _sampled_step(self, indices: list[int], following: list[int], number: int, counts: PromptCounts) -> Step:
        started, updates = time.perf_counter(), self.maker.method.updates_per_batch
        with self.artifacts.timing("judging"):
            batch = self._batch(indices, following, number)
        for group in batch.groups:
            counts.add(group)
        if not counts.paired and (counts.skipped >= _FRUITLESS_PROMPTS or number + updates > self.schedule.steps):
            raise self._nothing_to_train_on(counts, batch.groups[0])
        keep_rollouts(self.artifacts, batch, number, self.schedule.steps, updates)
        metrics = rollout_metrics(batch, self.maker)
        metrics |= {"skipped_prompts": counts.skipped, "seconds": time.perf_counter() - started}
        examples = batch.examples
        self.reused.begin(batch.groups if updates > 1 else [])
        on_logps = self.reused.take_old_logps if updates > 1 else None
        return Step(list(range(len(examples))), examples, asdict(counts), metrics, on_logps)

    def summary(self, position: Any) -> str:
        counts = PromptCounts(**position)
        skipped = f" The others were skipped: {counts.reasons()}." if counts.skipped else ""
        total, noun = counts.paired + counts.skipped, self.maker.method.example_noun
        return f"{counts.paired:,} of {total:,} prompts gave {noun} to train on.{skipped}"

    def _seed(self, number: int) -> int:
        return int(hash_value([self.seed, number])[:15], 16)

    def _batch(self, indices: list[int], following: list[int], number: int) -> JudgedBatch:
        progress = TrainingProgress(number - 1, self.schedule.steps, (number - 1) / self.schedule.steps_per_epoch)
        try:
            answers = self.maker.sample(self.prompts, indices, self._seed(number))
            if (later := number + self.maker.method.updates_per_batch) <= self.schedule.steps:
                self.maker.sample_ahead(self.prompts, following, self._seed(later))
            return self.maker.judged(self.prompts, indices, answers, progress)
        except InputError:
            raise
        except DetalignError as error:
            raise StepFailed(f"{error} That was at step {number}, where a restart goes on.") from None

    def _nothing_to_train_on(self, counts: PromptCounts, example: JudgedGroup) -> InputError:
        assert self.maker.judge
        if counts.masked:
            fix = "Raise `on_policy.max_new_tokens`, or remove `mask_truncated_completions`."
        elif counts.identical > counts.tied + counts.unjudged:
            fix = "Raise `on_policy.temperature`."
        else:
            fix = (
                "Check the judge, give it partial credit, raise `on_policy.answers` or `max_new_tokens`, or use "
                "prompts that the model gets right only some of the time."
            )
        return InputError(
            f"None of {counts.skipped:,} prompts gave {self.maker.method.example_noun}, so there is nothing to train "
            f"on: {counts.reasons()}. "
            f"For {example.asked.origin} the scores of {self.maker.judge.name} were {example.scores}, and the first "
            f"answer was {example.answers[0].whole[:_SHOWN]!r}. {fix}"
        )


@dataclass(frozen=True)
class SampledLossEvaluator:
    """The loss and its metrics, on examples that are made of held-out prompts as a step makes them."""

    activity: ClassVar[str] = "judging"
    runner: MicroBatchRunner
    prompts: TrainingPrompts
    most: int
    maker: RolloutMaker
    tokenizer: Any

    def evaluate(self, validation: Validation) -> None:
        count = min(self.most, len(self.prompts))
        indices = [number * len(self.prompts) // count for number in range(count)]
        batch = self.maker.judged(self.prompts, indices, self.maker.sample(self.prompts, indices, seed=0), None)
        if examples := batch.examples:
            own = replace(validation, files={})  # its predictions are of other examples than another trial's
            HeldOutEvaluator(self.runner, in_memory(examples), self.tokenizer).evaluate(own)
