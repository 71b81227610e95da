"""Gives a trial the log-probs of its frozen models, from the policy's own weights where those are the same."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from detalign.common.files import hash_value
from detalign.methods.base import FrozenModel
from detalign.methods.records import Examples
from detalign.models.forward import transformer_of
from detalign.models.loading.factory import ModelFactory
from detalign.models.loading.frozen import naming_its_setting
from detalign.models.loading.inference import InferenceModel
from detalign.models.scorer import Scorer
from detalign.runtime.distributed import ranks
from detalign.runtime.storage.cache import Entry
from detalign.training.reference import stored
from detalign.training.reference.agreement import ReferenceScores
from detalign.training.reference.live import LiveScores, MovingReference
from detalign.training.reference.teacher import Teacher

_VERSION = 3
"""Raise it when the stored values would change."""


@dataclass(frozen=True)
class FrozenScores:
    """Where one frozen model's log-probs come from. A split with no examples has none."""

    kind: Literal["computed", "cached", "live"]
    train: ReferenceScores | None
    eval: ReferenceScores | None
    moving: MovingReference | None = None
    teacher: Teacher | None = None
    """In place of `train` and `eval`."""


@dataclass(frozen=True)
class FrozenProvider:
    """All ranks must make each call. One that fills the cache raises Preempted if `should_stop` says so.

    A role is a key of the method's `frozen_models`.
    """

    factory: ModelFactory
    models: Mapping[str, InferenceModel]
    """By role."""
    splits: Sequence[Examples]
    """The training and the held-out examples, where they are scored in advance."""
    budget: int
    should_stop: Callable[[], object]

    def load_models(self, resumed: Path | None) -> tuple[Any, dict[str, FrozenScores]]:
        """The policy, and the roles that need weights of their own. `from_policy` gives the others."""
        factory, wanted = self.factory, self.factory.hp.frozen_models
        own = [role for role, model in wanted.items() if not self._policy_stands_in(role, model, resumed)]
        live = [role for role in own if not wanted[role].precomputed]
        # These come first, so that they have left memory when the policy is loaded.
        found = {role: self.precompute(role) for role in own if role not in live}
        twin = next((role for role in live if self._is_policy(role, resumed)), None)
        policy, copy = factory.policy_and_frozen_copy() if twin else (factory.policy(resumed), None)
        for role in live:
            sync, weights = wanted[role].sync, copy if role == twin else None
            with naming_its_setting(wanted[role]):
                if weights is None:
                    weights = factory.frozen_start(resumed) if sync else self.models[role].load()
                scorer = self.models[role].scorer_of(weights)
            if divergence := wanted[role].divergence:
                opened, rows = self.models[role].opened, transformer_of(policy).config.get_text_config().vocab_size
                found[role] = FrozenScores("live", None, None, teacher=Teacher(scorer, opened, divergence, rows))
                continue
            scores = LiveScores(scorer)
            moving = sync and MovingReference(role, policy, weights, sync, factory.placement)
            found[role] = FrozenScores("live", scores, scores, moving)
        return policy, found

    def from_policy(self, role: str, policy: Any, scorer: Scorer) -> FrozenScores:
        """`scorer` is the policy's, once the engine has wrapped it."""
        as_frozen = policy.disable_adapter if self._is_base_of_policy(role) else contextlib.nullcontext
        if not self.factory.hp.frozen_models[role].precomputed:
            scores = LiveScores(scorer, as_frozen)
            return FrozenScores("live", scores, scores)
        with as_frozen():
            return self._fill_cache(self.models[role], lambda: scorer)

    def precompute(self, role: str) -> FrozenScores:
        """With a model of its own, which is loaded only if the cache lacks a split, and freed afterwards."""
        with self.models[role] as model:
            return self._fill_cache(model, model.scorer)

    def _policy_stands_in(self, role: str, model: FrozenModel, resumed: Path | None) -> bool:
        if model.precomputed:
            return self._is_base_of_policy(role) or self._is_policy(role, resumed)
        return self._is_base_of_policy(role) and not model.sync

    def _is_base_of_policy(self, role: str) -> bool:
        """Whether the policy with its adapter disabled is that model."""
        opened = self.models[role].opened
        return bool(self.factory.hp.lora and opened is self.factory.start and not opened.source.adapter)

    def _is_policy(self, role: str, resumed: Path | None) -> bool:
        """Whether the policy starts as that model, to the last bit: merging or rescaling an adapter rounds."""
        lora, opened = self.factory.hp.lora, self.models[role].opened
        rounds = opened.source.adapter and (not lora or lora.model_fields_set & {"r", "alpha", "use_rslora"})
        return opened is self.factory.start and not resumed and not rounds

    def entry(self, model: InferenceModel, examples: Examples) -> Entry:
        """Where the cache keeps that model's scores of one split."""

        def key() -> str:
            files = model.opened.source.fingerprint()  # in memory, ranks hold different bytes
            return hash_value([_VERSION, files, len(model.opened.tokenizer), model.arithmetic, examples.fingerprint])

        return Entry(self.factory.hp.cache, "reference", ranks.on_rank_zero(key))

    def _fill_cache(self, model: InferenceModel, scorer: Callable[[], Scorer]) -> FrozenScores:
        computed = False
        scores: list[ReferenceScores | None] = []
        for examples in self.splits:
            if not len(examples):
                scores.append(None)
                continue
            entry = self.entry(model, examples)
            description: dict[str, object] = {"model": model.opened.source.base_name, "examples": len(examples)}
            computed |= stored.fill(entry, examples, scorer, self.budget, self.should_stop, description)
            scores.append(stored.open_scores(entry))
        train, held_out = scores
        return FrozenScores("computed" if computed else "cached", train, held_out)
