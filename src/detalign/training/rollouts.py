"""From prompts to examples: the policy answers, a judge scores, and the method decides what to train on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from detalign.config.generation import Sampling
from detalign.config.metrics import training_metrics
from detalign.data.examples import in_memory
from detalign.data.prompts import Prompt
from detalign.data.training_prompts import TrainingPrompts
from detalign.generation.completion import Completion
from detalign.generation.generator import Generator
from detalign.generation.judges.base import Judge, Response, Scored, TrainingProgress
from detalign.generation.judges.ranking import judge_lists
from detalign.generation.responses import respond
from detalign.generation.server.generator import ServerGenerator
from detalign.generation.tools.agent import Agent
from detalign.methods.on_policy import SamplingMethod
from detalign.methods.records import Example, Ids, Rollout, RolloutGroup
from detalign.training.micro_batches import MicroBatchRunner


@dataclass(frozen=True)
class JudgedGroup:
    """One prompt's sampled answers, their scores, and the examples that the method made of them."""

    index: int
    """Among the prompts."""
    asked: Prompt
    answers: list[Completion]
    scores: list[float | None]
    examples: list[Example]
    rewards_tie: bool
    """Whether a judge left it without two different rewards, once any penalty is subtracted."""

    @property
    def is_useful(self) -> bool:
        """Whether the model can learn from it. Under a KL term, answers with equal rewards still give examples."""
        return bool(self.examples) and not self.rewards_tie


@dataclass(frozen=True)
class JudgedBatch:
    groups: list[JudgedGroup]
    scored: Scored
    """Of all answers, one group after another."""
    metrics: dict[str, float]
    """Those of the method's `rollout_objective`."""

    @property
    def examples(self) -> list[Example]:
        return [example for group in self.groups for example in group.examples]


@dataclass(frozen=True)
class RolloutMaker:
    """All ranks make each call with the same prompts, share the work, and get the same result."""

    runner: MicroBatchRunner
    generator: Generator
    sampling: Sampling
    judge: Judge | None
    method: SamplingMethod
    agent: Agent | None = None

    @property
    def server(self) -> ServerGenerator | None:
        return self.generator if isinstance(self.generator, ServerGenerator) else None

    def sample_ahead(self, prompts: TrainingPrompts, indices: Sequence[int], seed: int) -> None:
        """With `overlap`, has the server start on what `sample` will be asked for next."""
        if self.server and self.server.overlaps:
            ids, logps = [prompts[index].prompt for index in indices], self.method.needs_sampling_logps
            self.server.sample_ahead(ids, self.sampling.but(seed=seed), range(len(ids)), logps)

    def sample(self, prompts: TrainingPrompts, indices: Sequence[int], seed: int) -> list[list[Response]]:
        self.generator.take_weights(self.runner.scorer)
        ids = [prompts[index].prompt for index in indices]
        keys = range(len(ids))  # by position, so that a prompt that is repeated in one step gets other answers
        asked, sampling = list(map(prompts.prompt, indices)), self.sampling.but(seed=seed)
        return respond(self.generator, self.agent, asked, ids, sampling, keys, self.method.needs_sampling_logps)

    def judged(
        self,
        prompts: TrainingPrompts,
        indices: Sequence[int],
        lists: list[list[Response]],
        progress: TrainingProgress | None,
    ) -> JudgedBatch:
        """`progress` is None for held-out prompts."""
        asked, answers = [own[0].prompt for own in lists], [[one.completion for one in own] for own in lists]
        scored = self._score(lists, progress)
        scores = iter(scored.scores)
        sampled = [
            _group(prompt, own, scores) for prompt, own in zip(map(prompts.__getitem__, indices), answers, strict=True)
        ]
        sampled, metrics = self._with_stats(sampled)
        groups = []
        for at, (group, examples) in enumerate(zip(sampled, self.method.examples_from(sampled), strict=True)):
            rewards_tie = bool(self.judge) and not self.method.rewards_differ(group)
            own = [rollout.score for rollout in group.rollouts]
            groups.append(JudgedGroup(indices[at], asked[at], answers[at], own, examples, rewards_tie))
        return JudgedBatch(groups, scored, metrics)

    def _score(self, lists: list[list[Response]], progress: TrainingProgress | None) -> Scored:
        return judge_lists(self.judge, lists, progress) if self.judge else Scored([None] * sum(map(len, lists)))

    def _with_stats(self, groups: list[RolloutGroup]) -> tuple[list[RolloutGroup], dict[str, float]]:
        if not (objective := self.method.rollout_objective):
            return groups, {}
        examples = in_memory([group.example(rollout) for group in groups for rollout in group.rollouts])
        stats = replace(self.runner, objective=objective).validate(examples)
        rows = (dict(zip(stats, map(float, row), strict=True)) for row in zip(*stats.values(), strict=True))
        groups = [replace(one, rollouts=[replace(r, stats=next(rows)) for r in one.rollouts]) for one in groups]
        return groups, training_metrics(objective.metrics, stats)


def _group(prompt: Example, answers: list[Completion], scores: Iterator[float | None]) -> RolloutGroup:
    starts: dict[bytes, Ids] = {}  # micro-batches are planned by which examples share a prompt's array
    rollouts = []
    for answer in answers:
        start, branches = answer.branches(prompt.prompt)
        rollouts.append(Rollout(starts.setdefault(start.tobytes(), start), branches, answer.stopped, next(scores)))
    return RolloutGroup(prompt, rollouts)
