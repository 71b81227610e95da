"""Parts of a trial that do a sample of their work, and charge the stopwatch for all of it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detalign.config.generation import Sampling
from detalign.config.judge import JudgeSettings
from detalign.generation.judges.base import Judge, Judgement, Response, Scored, ScoringJudge, TrainingProgress
from detalign.generation.sampler import plan_batches
from detalign.methods.records import Ids
from detalign.models.loading.inference import InferenceModel
from detalign.models.scorer import Scorer
from detalign.models.scoring import score_examples
from detalign.models.vision.encoder import FeatureCache, encoder_of
from detalign.runtime.distributed.placement import Placement
from detalign.training.reference.provider import FrozenProvider, FrozenScores
from detalign.training.rollouts import RolloutMaker
from detalign.training.timing.stopwatch import Cost, Stopwatch, spread
from detalign.training.trial.judging import StartingAnswers
from detalign.training.trial.setup import Setup

_PAID_REQUESTS = 8


@dataclass(frozen=True)
class Gauge:
    """The stopwatch, and how large a sample must be on these devices."""

    watch: Stopwatch
    placement: Placement
    fewer: float
    """By this factor the real trial has more ranks."""

    @property
    def sizes(self) -> list[int]:
        return [size * self.placement.data_ranks for size in ((16, 64) if self._on_gpu else (4, 12))]

    @property
    def _on_gpu(self) -> bool:
        return self.placement.device.type == "cuda"

    def charge_answers(self, answer: Callable[[int], object], prompts: Sequence[Ids], sampling: Sampling) -> None:
        """`answer` answers so many of the prompts. A GPU takes hardly longer for a whole batch than for a few."""
        here = self.placement.data_ranks
        longest_first = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        batches = plan_batches(longest_first[:: round(here * self.fewer)], prompts, sampling)
        size = min(math.ceil(sum(map(len, batches)) / len(batches)) * here, len(prompts))
        if self._on_gpu:  # a sample has long prompts and short ones, and so may need several batches
            sizes, timed_batches = [size], len(plan_batches(spread(longest_first, size)[::here], prompts, sampling))
        else:
            sizes, timed_batches = sorted({math.ceil(rows / sampling.answers) for rows in self.sizes}), 1
        self.watch.charge(len(batches) / timed_batches * self.watch.extrapolated(answer, sizes, size))


def forget_images(scorer: Scorer) -> None:
    """A sample's features all stay in the encoder's cache, and those of a large dataset do not."""
    if encoder := encoder_of(scorer.transformer):
        encoder.cache = FeatureCache()


class SampledJudge(Judge):
    """Its verdicts are made up: the first answer always wins."""

    def __init__(self, judge: Judge, settings: JudgeSettings, gauge: Gauge) -> None:
        self.name, self.kind, self.identity = judge.name, judge.kind, judge.identity
        self._judge, self._concurrency, self._gauge = judge, settings.concurrency, gauge
        self._round: Cost | None = None

    @property
    def parts(self) -> list[Judge]:
        return self._judge.parts

    def prepare(self, baseline: Sequence[Response]) -> None:
        if isinstance(judge := self._judge, ScoringJudge):
            gauge, functions = self._gauge, any(part.kind == "function" for part in self.parts)
            total = math.ceil(len(baseline) / (1 if functions else gauge.fewer))  # rank 0 alone calls a function
            gauge.watch.charge(gauge.watch.extrapolated(lambda n: judge.score(spread(baseline, n)), gauge.sizes, total))
        else:
            judge.prepare(baseline)

    def compare(self, answers: Sequence[Response], baseline: Sequence[Response]) -> list[Judgement]:
        if isinstance(self._judge, ScoringJudge):
            self.prepare([*answers, *baseline])
        elif answers:
            if self._round is None:  # of requests at once, two for each pair. No others are paid for.
                pairs = max(min(self._concurrency, _PAID_REQUESTS) // 2, 1)
                with self._gauge.watch.apart() as cost:
                    self._judge.compare(answers[:pairs], baseline[:pairs])
                self._round = cost / math.ceil(2 * pairs / self._concurrency)
            requests = 2 * len(answers)
            self._gauge.watch.charge([self._round[0] * math.ceil(requests / self._concurrency), requests])
        return [Judgement(1.0)] * len(answers)


@dataclass(kw_only=True)
class SampledStart(StartingAnswers):
    """A validation answers as the baseline does, and judges as many answers. So both are timed here."""

    gauge: Gauge

    def _answer(self, scorer: Callable[[], Scorer]) -> None:
        watch, questions = self.gauge.watch, self.asked.questions
        by_length = sorted(zip(questions.prompts, questions.ids, strict=True), key=lambda pair: len(pair[1]))

        def answer(count: int, sampling: Sampling = questions.sampling) -> None:
            prompts, ids = zip(*spread(by_length, count), strict=True)
            few = replace(self.asked, questions=replace(questions, prompts=prompts, ids=ids, sampling=sampling))
            start = StartingAnswers(few, self.factory, self.budget)
            start.from_policy(scorer())
            self.baseline = start.baseline

        with watch.apart("baseline"):
            answer(1, questions.sampling.but(max_new_tokens=2))  # loads the model, and warms up
        with watch.apart("judging") as cost:
            self.gauge.charge_answers(answer, questions.ids, questions.sampling)
        watch.costs["baseline"] += cost

    def prepare_judge(self) -> None:
        settings, watch, questions = self.factory.hp.judge, self.gauge.watch, self.asked.questions
        if not (self.judge and settings and self.baseline):
            return
        count = len(questions.prompts) * questions.sampling.answers
        responses = list(itertools.islice(itertools.cycle(self.baseline.responses), count))
        judge = SampledJudge(self.judge, settings, self.gauge)
        baseline = replace(self.baseline, responses=responses)
        with watch.apart("judging"):
            if isinstance(self.judge, ScoringJudge):
                with watch.apart():
                    self.judge.score(responses[:1])  # warms up
                judge.prepare(responses)
            else:  # against other prompts' answers, since an endpoint is not asked about equal ones
                others = zip(responses, responses[1:] + responses[:1], strict=True)
                judge.compare([Response(one.prompt, other.completion) for one, other in others], responses)
        with watch.apart("judge"):
            StartingAnswers(self.asked, self.factory, self.budget, judge, baseline).prepare_judge()


@dataclass(frozen=True)
class SampledProvider(FrozenProvider):
    """Its `splits` are samples."""

    gauge: Gauge
    all_tokens: int

    def _fill_cache(self, model: InferenceModel, scorer: Callable[[], Scorer]) -> FrozenScores:
        watch, tokens = self.gauge.watch, sum(int(split.lengths.sum()) for split in self.splits)
        examples = [split[index] for split in self.splits for index in range(len(split))]
        with watch.apart() as once:  # it loads the model, warms up, and makes the cache's entries
            scores = super()._fill_cache(model, scorer)
        forget_images(scorer())
        with watch.apart() as scoring:
            score_examples(scorer(), examples, self.budget)
        once = np.maximum(once - scoring, 0)
        # Of one token. So nothing may be timed straight into it: the stopwatch's own microseconds would become hours.
        watch.costs["reference"] += once / self.all_tokens + scoring / (tokens * self.gauge.fewer)
        return scores


@dataclass(frozen=True)
class SampledSetup(Setup):
    """Its `inputs` are samples."""

    gauge: Gauge
    all_tokens: int
    """Of the real trial's training and held-out examples."""

    def frozen(self, should_stop: Callable[[], object]) -> FrozenProvider:
        return SampledProvider(**vars(super().frozen(should_stop)), gauge=self.gauge, all_tokens=self.all_tokens)

    def starting_answers(self) -> StartingAnswers | None:
        return (start := super().starting_answers()) and SampledStart(**vars(start), gauge=self.gauge)


@dataclass(frozen=True, kw_only=True)
class SampledMaker(RolloutMaker):
    """More ranks bring more prompts to a step. A server, a function or an endpoint then takes longer."""

    gauge: Gauge

    def sample(self, *arguments: Any, **named: Any) -> list[list[Response]]:
        with self.gauge.watch.scaled(self.gauge.fewer if self.server else 1):
            return super().sample(*arguments, **named)

    def _score(self, lists: list[list[Response]], progress: TrainingProgress | None) -> Scored:
        is_shared = not self.judge or all(part.kind == "reward_model" for part in self.judge.parts)
        with self.gauge.watch.scaled(1 if is_shared else self.gauge.fewer):
            scored = super()._score(lists, progress)
        scores = iter(scored.scores)
        differ = [len(set(itertools.islice(scores, len(answers))) - {None}) > 1 for answers in lists]
        if self.judge and not any(differ):  # later steps do train, so this one must show what that costs
            return replace(scored, scores=list(map(float, range(len(scored.scores)))))
        return scored
