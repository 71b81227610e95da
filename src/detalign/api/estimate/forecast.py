"""From each trial's work and its unit costs to the time of the whole run."""

import bisect
import heapq
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from detalign.api.slurm.requeue import seconds_to_save
from detalign.config.searcher import Searcher
from detalign.training.timing.costs import Part, UnitCosts, Workload

_TRIALS_PLAYED = 20_000
_ROOM_FOR_ERROR = 4 / 3
"""Enough for an estimate that is 25% too low."""


@dataclass(frozen=True)
class CostedTrial:
    work: Workload
    costs: UnitCosts
    rungs: tuple[int, ...] = ()
    """Those of its ASHA bracket."""

    def seconds(self, units: Iterable[tuple[Part, float]]) -> float:
        return sum(count * self.costs.seconds.get(part, 0) for part, count in units)

    def with_answers(self, times: float) -> "CostedTrial":
        """If its sampled answers were so many times as long, up to their limit, and a step's time followed them."""
        if not self.costs.answer_tokens:
            return self
        mean, limit = self.costs.answer_tokens
        return replace(self, work=replace(self.work, step_tokens=self.work.step_tokens * min(times, limit / mean)))


@dataclass(frozen=True)
class Forecast:
    seconds: float
    """By the clock."""
    busy: dict[Part | None, float]
    """The seconds of all trials in each part. None is their wait for work that another trial does for them."""
    longest: float
    """Of one trial that runs to its end, and does all of its shared work itself."""
    steps: float
    requests: float


def forecast(trials: Sequence[CostedTrial], searcher: Searcher, concurrent: int, stops: bool = True) -> Forecast:
    """Each trial starts in order, when devices are free. Without `stops`, ASHA lets all run to their end."""
    free, ready, wholes = [0.0] * concurrent, dict[str, float](), list[float]()
    busy, unstopped = defaultdict[Part | None, float](float), _endings(trials, searcher, stops=False)
    longest = steps = requests = 0.0
    for trial, endings, (end,) in zip(trials, _endings(trials, searcher, stops), unstopped, strict=True):
        work, done = trial.work, list[tuple[Part, float]]()
        now = heapq.heappop(free) + (start := trial.costs.seconds["start"])
        for key, units in work.shared.items():
            if key in ready:
                busy[None] += max(ready[key] - now, 0)
            else:
                ready[key] = now + trial.seconds([units])
                done.append(units)
            now = max(now, ready[key])

        own = [(part, chance * n) for last, chance in endings.items() for part, n in work.units(last).items()]
        heapq.heappush(free, now - start + trial.seconds(own))
        for part, count in done + own:
            busy[part] += trial.seconds([(part, count)])
            requests += count * trial.costs.requests.get(part, 0)
        steps += sum(chance * (last + 1 - work.steps.start) for last, chance in endings.items())
        wholes.append(trial.seconds(work.units(end).items()))
        longest = max(longest, wholes[-1] + trial.seconds(work.shared.values()))
    # Under ASHA the means hide that some trial does run to its end.
    return Forecast(max(*free, min(wholes)), dict(busy), longest, steps, requests)


def _endings(trials: Sequence[CostedTrial], searcher: Searcher, stops: bool) -> list[dict[int, float]]:
    """For each trial, the chance that it ends at each step. ASHA is played through on random losses."""
    generator, plays = random.Random(0), math.ceil(_TRIALS_PLAYED / len(trials)) if searcher.rungs else 1
    endings = [Counter[int]() for _ in trials]
    for _ in range(plays):
        losses = defaultdict[object, list[float]](list)
        for trial, own in zip(trials, endings, strict=True):
            steps, loss, end = trial.work.steps, generator.random(), trial.work.steps[-1]
            for rung in trial.rungs:
                end = rung * (1 if searcher.time_metric == "batches" else trial.work.steps_per_epoch)
                bisect.insort(seen := losses[trial.rungs, rung], loss)
                if stops and bisect.bisect_left(seen, loss) >= max(int(len(seen) / searcher.divisor), 1):
                    break
            own[min(max(end, steps[0]), steps[-1])] += 1
    return [{step: count / plays for step, count in own.items()} for own in endings]


def time_limit(seconds: float) -> str:
    """For sbatch: the first whole minute at which the trial would not yet stop to save and requeue."""
    minutes = math.ceil((needed := seconds * _ROOM_FOR_ERROR) / 60)
    while minutes * 60 - seconds_to_save(minutes * 60) < needed:
        minutes += 1
    return f"{minutes // 60}:{minutes % 60:02}:00"
