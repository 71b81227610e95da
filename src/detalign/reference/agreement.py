"""Checks before the first step that the policy and its reference give the same log-probs."""

from collections.abc import Callable, Sequence

from torch import Tensor

from detalign.distributed import ranks
from detalign.errors import DetalignError
from detalign.models.probe import tolerance
from detalign.models.scorer import Scorer
from detalign.packing.batch import Batch
from detalign.records import Example

ReferenceScores = Callable[[Sequence[int], Sequence[Example], Batch], Tensor]


def check_agreement(policy: Scorer, reference: ReferenceScores, index: int, example: Example) -> None:
    """Before the first update the policy is the reference, so any difference would be trained on as a preference."""
    batch = policy.batch([example])
    with policy.evaluating():
        gap = float((policy(batch).logps - reference([index], [example], batch)).abs().sum()) / batch.is_token.sum()
    gap = max(ranks.gather(gap))
    if not gap <= tolerance(policy):
        raise DetalignError(
            f"Before any training, the policy's and the reference's log-probs differ by {gap:.3g} a token on "
            f"{example.origin}, so the first loss would not be that of equal models. Either the cached scores are "
            "stale, because the model's code or a library changed (`detalign cache prune` removes them), or the model "
            "is random even in evaluation mode, or its scores depend on the other rows of a batch (`packing: false` "
            "with `precompute_ref_log_probs: false` gives both the same batches)."
        )
