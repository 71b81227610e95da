"""Tells whether a server computes what our model does. A server's word that it has loaded weights proves nothing.

The server continues one prompt, always with the same seed, and our model scores those tokens. Two things are checked:

- The gap between its log-probs and ours is within rounding. In 16 bits, rounding hides many steps at a small rate.
- If our log-probs have changed, so have the server's. Equal weights give it the same numbers to the last bit, however
  it rounds, so this finds stale weights long before their gap shows.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from detalign.generation.generator import SampledTokens
from detalign.generation.server.client import CompletionRequest
from detalign.methods.records import Answer, Example, Ids
from detalign.models.attention.check import machine_epsilon
from detalign.models.rounding import Difference, RoundingBaseline
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks
from detalign.runtime.distributed.shards import reshard

Ask = Callable[[CompletionRequest], list[SampledTokens]]
"""Gives every rank the server's answers."""

_PROMPT_TOKENS, _TOKENS = 128, 32
_SECOND_OPINION = 8
"""Answers that decide when the first is beyond the limit. Over thousands of steps, a few will be by chance."""
_LEAST_LIMIT = 1e-3
_OF_THE_LOGITS = 8
"""In epsilons. vLLM rounds its logits to 16 bits and we do not, which costs about 5 of them at logits of 16 to 32."""
_LEAST_CHANGE = 1e-4
"""Of any one token, and well above the noise of fp32."""
_UNMOVED_SENDS = 3
"""One update may leave a server as it was, if it rounds otherwise than we do."""


@dataclass
class _LastChange:
    answer: SampledTokens
    """The server's."""
    ours: np.ndarray
    unmoved: int = 0
    """How often ours have changed since, and the server's have not."""


class WeightsCheck:
    """All ranks must make each call, and all get the same result."""

    def __init__(self, prompt: Ids, limit: int, max_gap: float | None) -> None:
        self._prompt = prompt[: max(min(_PROMPT_TOKENS, limit - _TOKENS), 1)]
        # One answer, since a server's rounding depends on what it batches together. At temperature 1 and with no stop
        # token, so that all its modes of log-probs agree, and a model that is sure of its answers still shows a change.
        self.request = CompletionRequest(self._prompt.tolist(), 1, min(_TOKENS, limit - len(self._prompt)), seed=0)
        self._max_gap = max_gap
        self._last: _LastChange | None = None

    @property
    def last_answer(self) -> SampledTokens | None:
        return self._last.answer if self._last else None

    @property
    def is_stuck(self) -> bool:
        """Whether the server's log-probs have stayed the same over several changes of ours."""
        return bool(self._last and self._last.unmoved >= _UNMOVED_SENDS)

    def forget(self) -> None:
        self._last = None

    def difference(self, policy: Scorer, ask: Ask) -> Difference:
        """The mean gap a token, and its limit."""
        placement = policy.placement
        epsilon = machine_epsilon(placement.compute_dtype, placement.device)
        limit = self._max_gap or max(_LEAST_LIMIT, _OF_THE_LOGITS * epsilon)
        (answer,) = ask(self.request)
        with policy.evaluating():
            ours = ranks.gather(self._scores(policy, [answer]).cpu().numpy())[0]
            self._note(answer, ours, max(_LEAST_CHANGE, epsilon / 2))
            found = Difference(float(np.abs(ours - answer.logps).mean()), limit)
            if not found.is_rounding:
                found = self._measured(policy, ask(self.request._replace(answers=_SECOND_OPINION, seed=1)), limit)
        reshard(policy.model)
        return found

    def _note(self, answer: SampledTokens, ours: np.ndarray, least_change: float) -> None:
        if not self._last or answer != self._last.answer:
            self._last = _LastChange(answer, ours)
        elif np.abs(ours - self._last.ours).max() > least_change:
            self._last = _LastChange(answer, ours, self._last.unmoved + 1)

    def _measured(self, policy: Scorer, answers: list[SampledTokens], limit: float) -> Difference:
        """With this model's own rounding noise added to the limit, unless the user has set one."""
        theirs = torch.tensor([logp for one in answers for logp in one.logps or ()], device=policy.placement.device)
        found = RoundingBaseline(policy, lambda: [self._scores(policy, answers)]).difference([theirs])
        return Difference(found.gap, self._max_gap or limit + found.limit)

    def _scores(self, policy: Scorer, answers: list[SampledTokens]) -> torch.Tensor:
        batch = policy.batch([Example(self._prompt, (Answer.trained(answer.ids),)) for answer in answers])
        return torch.cat(batch.by_answer(policy(batch).logps))
