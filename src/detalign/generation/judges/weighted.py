"""A list of reward functions and reward models as one judge: the weighted sum of their scores.

TRL leaves a None out of the sum, which lets an answer escape a penalty by being unreadable. Here a function is left
out only for a prompt on which it scored no answer at all, and a reward model never. Any other None is the sum's too.
"""

from collections.abc import Sequence
from typing import Any

from detalign.generation.judges.base import Judge, Judgement, Response, Scored, ScoringJudge, TrainingProgress
from detalign.generation.judges.function import FunctionJudge

Scores = list[float | None]


class WeightedJudge(ScoringJudge):
    def __init__(self, name: str, parts: Sequence[Any], weights: dict[str, float]) -> None:
        super().__init__(name)
        self._parts: dict[str, ScoringJudge] = dict(zip(weights, parts, strict=True))
        self._weights = weights

    @property
    def parts(self) -> list[Judge]:
        return list(self._parts.values())

    def keep_loaded(self) -> None:
        for name, part in self._parts.items():
            if self._weights[name]:
                part.keep_loaded()

    def prepare(self, baseline: Sequence[Response]) -> None:
        for part in self.parts:
            part.prepare(baseline)

    def score(self, responses: Sequence[Response]) -> Scores:
        return self.score_in_training(responses, None).scores

    def score_in_training(self, responses: Sequence[Response], progress: TrainingProgress | None) -> Scored:
        """In a step, a function with the weight 0 is called too, to be logged. A reward model would cost too much."""
        wanted = {
            name: part
            for name, part in self._parts.items()
            if self._weights[name] or (progress and part.kind == "function")
        }
        waiting = {name: part for name, part in wanted.items() if isinstance(part, FunctionJudge) and part.is_async}
        together = FunctionJudge.score_together(list(waiting.values()), responses, progress) if waiting else []
        done = dict(zip(waiting, together, strict=True))
        found = {name: done.get(name) or part.score_in_training(responses, progress) for name, part in wanted.items()}
        scores = {name: one.scores for name, one in found.items()}
        scored = Scored(self._totals(responses, scores, for_a_mean=False), scores)
        for one in found.values():
            scored.notes.update(one.notes)
            for name, values in one.metrics.items():
                scored.metrics.setdefault(name, []).extend(values)
        return scored

    def compare(self, answers: Sequence[Response], baseline: Sequence[Response]) -> list[Judgement]:
        found = {name: part.compare(answers, baseline) for name, part in self._parts.items()}
        scores = {name: [j.score for j in own] + [j.baseline_score for j in own] for name, own in found.items()}
        totals = self._totals([*answers, *baseline], scores, for_a_mean=True)
        return [
            Judgement.of_scores(
                totals[index],
                totals[len(answers) + index],
                {name: score for name, own in scores.items() if (score := own[index]) is not None},
            )
            for index in range(len(answers))
        ]

    def _totals(self, responses: Sequence[Response], scores: dict[str, Scores], for_a_mean: bool) -> Scores:
        """A part that is left out adds 0. For a mean over prompts it adds its worst term, if that is below 0."""
        prompts = [(response.prompt.key, response.prompt.origin) for response in responses]
        totals = [0.0] * len(responses)
        scored, missed = set[int](), set[int]()
        for name, own in scores.items():
            if not (weight := self._weights[name]):
                continue
            terms = {index: weight * score for index, score in enumerate(own) if score is not None}
            applies = {prompts[index] for index in terms} if self._parts[name].kind == "function" else set(prompts)
            left_out = min([0.0, *terms.values()]) if for_a_mean else 0.0
            totals = [total + terms.get(index, left_out) for index, total in enumerate(totals)]
            scored |= terms.keys()
            missed |= {index for index, prompt in enumerate(prompts) if prompt in applies and index not in terms}
        return [total if index in scored and index not in missed else None for index, total in enumerate(totals)]
