"""A reward model as the judge. Each rank loads it whole for one call, scores its share, and frees it."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from detalign.common.errors import BrokenJudgeError, DetalignError, InputError
from detalign.common.files import hash_value
from detalign.common.terminal import warn
from detalign.config.judge import JudgeSettings
from detalign.data.conversation import BrokenRow, Turn, Unusable
from detalign.data.images.image import BadImage
from detalign.data.images.processor import processor_of
from detalign.data.prompts import Prompt
from detalign.data.tokenize.encoding import Encoder, Recipe
from detalign.data.tokenize.tokenizer import tokenizer_fingerprint
from detalign.data.tokenize.truncation import Limits
from detalign.generation.completion import Completion
from detalign.generation.judges.base import Response, ScoringJudge
from detalign.methods.records import Example
from detalign.models.loading.inference import InferenceModel
from detalign.models.loading.opening import Opened, open_model
from detalign.models.scorer import Scorer
from detalign.models.scoring import score_examples
from detalign.runtime import sources
from detalign.runtime.distributed import ranks
from detalign.runtime.storage.cache import Entry
from detalign.runtime.storage.shared import computed_once

HOW_TO_TRUST = "write the judge as {reward_model: NAME, trust_remote_code: true}"


def cannot_load(error: InputError) -> InputError:
    return BrokenJudgeError(f"Cannot load the judge. {error}")


def open_reward_model(judge: JudgeSettings, cache: Path) -> Opened:
    try:
        source = sources.resolve(judge.name, cache, pins=judge.pins)
        opened = open_model(source, judge.trust_remote_code, to_score=True, how_to_trust=HOW_TO_TRUST)
        opened.require_reward_model()
    except InputError as error:
        raise cannot_load(error) from None
    return opened


def identity_of(opened: Opened) -> str:
    """Without its image processor: with other settings of that, it is still the judge that a model trained against."""
    return hash_value([opened.source.fingerprint(), tokenizer_fingerprint(opened.tokenizer)])


def _uses_tools(turn: Turn) -> bool:
    return turn.role == "tool" or "tool_calls" in turn.extra


def _as_text(turn: Turn) -> Turn:
    """A call or a result of the prompt, written as those of an answer are for a template that has no tools."""
    if turn.role == "tool":
        return Turn("user", [f"[Result of {turn.extra.get('name', 'the tool')}]\n", *turn.parts])
    return Turn(turn.role, Completion([], turn.text, True, tool_calls=turn.extra["tool_calls"]).judged)


class RewardModelJudge(ScoringJudge):
    def __init__(self, settings: JudgeSettings, cache: Path, use_cpu: bool) -> None:
        super().__init__(settings.name)
        opened = ranks.local_rank_zero_first(lambda: open_reward_model(settings, cache))
        self.source, self.identity = opened.source, ranks.on_rank_zero(lambda: identity_of(opened))
        self._model, self._cache = InferenceModel.whole(opened, use_cpu), cache
        self._encoder = Encoder(opened.tokenizer, Recipe("paired", Limits(opened.limit), reward=True))
        self._stays_loaded = False
        self._told: set[str] = set()

    def keep_loaded(self) -> None:
        self._scorer()
        self._stays_loaded = True

    def how_it_reads(self, prompts: Sequence[Prompt]) -> list[str]:
        has_calls = any(_uses_tools(turn) for prompt in prompts for turn in prompt.conversation.prompt)
        seeing = [processor_of(self._model.opened.tokenizer).fingerprint] if any(one.images for one in prompts) else []
        return ["with calls"] * has_calls + seeing

    def _score_baseline(self, baseline: Sequence[Response]) -> list[float | None]:
        def key() -> str:
            asked = [(r.prompt.messages, r.prompt.conversation.tools, self._key(r)) for r in baseline]
            reading = self.how_it_reads([r.prompt for r in baseline])
            return hash_value([self.identity, self._model.placement.device.type, asked, *reading])

        entry = Entry(self._cache, "judge-scores", ranks.on_rank_zero(key)[:32])
        return computed_once(entry, lambda: self.score(baseline), {"model": self.name, "examples": len(baseline)})

    def score(self, responses: Sequence[Response]) -> list[float | None]:
        examples = {}
        for index, response in enumerate(responses):
            try:
                examples[index] = self._example(response)
            except (BrokenRow, BadImage) as error:  # it cannot see, for one
                raise InputError(f"The judge {self.name} cannot read {response.prompt.origin}: {error}") from None
            except Unusable as reason:  # it is longer than the model's context, or its template refuses the prompt
                self._tell_once(str(reason), response)
        try:
            rewards = score_examples(self._scorer(), list(examples.values())) if examples else []
        finally:
            if not self._stays_loaded:
                self._model.free()
        scores = {index: float(reward[0]) for index, (reward,) in zip(examples, rewards, strict=True)}
        if broken := [index for index, score in scores.items() if not math.isfinite(score)]:
            raise DetalignError(
                f"The judge {self.name} gave a score that is not finite on {responses[broken[0]].prompt.origin}. "
                "Its weights may have diverged."
            )
        return [scores.get(index) for index in range(len(responses))]

    def _example(self, response: Response) -> Example:
        """Calls and results are read as turns of their own, or as text if the template would leave them out."""
        asked, answer = response.prompt.conversation, response.completion
        if not {"tool calls", "tool results"} <= self._encoder.template_for(asked).tool_support:
            asked = replace(asked, prompt=[_as_text(turn) if _uses_tools(turn) else turn for turn in asked.prompt])
        elif len(answer.ids_by_turn) > 1:
            *earlier, last = answer.judged_messages
            turns = [Turn(one.pop("role"), one.pop("content"), one) for one in earlier]
            said = Completion([], last["content"], True, tool_calls=answer.tool_calls).judged
            with contextlib.suppress(Unusable):  # it may refuse the result of a malformed call
                return self._encoder.encode_scored(replace(asked, prompt=asked.prompt + turns), said)
        return self._encoder.encode_scored(asked, answer.judged)

    def _tell_once(self, reason: str, response: Response) -> None:
        if reason not in self._told:
            self._told.add(reason)
            warn(
                f"The judge {self.name} cannot read the answer to {response.prompt.origin}: {reason}. "
                "It is left unjudged, as are any others like it."
            )

    def _scorer(self) -> Scorer:
        try:
            return self._model.scorer()
        except InputError as error:
            raise cannot_load(error) from None
        except torch.OutOfMemoryError:
            raise DetalignError(
                f"Out of memory while loading the judge {self.name}, which each device holds whole while it judges. "
                "Use a smaller reward model, or an endpoint."
            ) from None
