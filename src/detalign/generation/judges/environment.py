"""An environment's own reward as a judge."""

from collections.abc import Hashable, Sequence

from detalign.generation.judges.base import Response, ScoringJudge
from detalign.generation.tools.completion import ToolCompletion


class EnvironmentJudge(ScoringJudge):
    """`get_reward` was called as each answer ended."""

    def _key(self, response: Response) -> Hashable:
        return response.prompt.key, response.completion.identity

    def score(self, responses: Sequence[Response]) -> list[float | None]:
        answers = (response.completion for response in responses)
        return [answer.reward if isinstance(answer, ToolCompletion) else None for answer in answers]
