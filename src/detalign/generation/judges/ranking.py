"""Scores for several answers to one prompt, from any kind of judge."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean

from detalign.generation.judges.base import Judge, Response, Scored, ScoringJudge, TrainingProgress

_NEIGHBOURS = 2
"""On each side. So up to five answers all meet each other, and more cost two comparisons each."""


def score_lists(judge: Judge, lists: Sequence[Sequence[Response]]) -> list[list[float | None]]:
    """The scores of `judge_lists`, list by list."""
    scores = iter(judge_lists(judge, lists).scores)
    return [[next(scores) for _ in answers] for answers in lists]


def judge_lists(judge: Judge, lists: Sequence[Sequence[Response]], progress: TrainingProgress | None = None) -> Scored:
    """One list after another, with None where the judge has no opinion. All ranks must call it.

    Under a judge that only compares, a score is the share of its comparisons that an answer won, a tie counting half.
    """
    if isinstance(judge, ScoringJudge):
        responses = list(itertools.chain.from_iterable(lists))
        return judge.score_in_training(responses, progress) if responses else Scored([])

    # Equal answers are compared once, and share their score.
    distinct = [list({one.completion.identity: one for one in answers}.values()) for answers in lists]
    matches = [(n, found[a], found[b]) for n, found in enumerate(distinct) for a, b in _matches(len(found))]
    judgements = judge.compare([first for _, first, _ in matches], [second for _, _, second in matches])
    wins: dict[tuple[int, str], list[float]] = defaultdict(list)
    for (number, first, second), judgement in zip(matches, judgements, strict=True):
        if judgement.win is not None:
            wins[number, first.completion.identity].append(judgement.win)
            wins[number, second.completion.identity].append(1 - judgement.win)

    def share(number: int, answer: Response) -> float | None:
        own = [0.5] if len(distinct[number]) == 1 else wins[number, answer.completion.identity]
        return mean(own) if own else None

    return Scored([share(number, answer) for number, answers in enumerate(lists) for answer in answers])


def _matches(count: int) -> list[tuple[int, int]]:
    """The answers stand in a ring, and each meets its neighbours."""
    return [(a, b) for a, b in itertools.combinations(range(count), 2) if min(b - a, count - b + a) <= _NEIGHBOURS]
