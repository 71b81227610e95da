"""Has a baseline and a model answer the same prompts with the same noise, and compares the answers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from detalign.common.errors import DetalignError
from detalign.common.files import hash_value
from detalign.common.terminal import notice, progress_bar
from detalign.config.generation import Sampling
from detalign.data.identity import prefix_identity
from detalign.data.prompts import Asked, Prompt
from detalign.data.tokenize.tokenizer import tokenizer_fingerprint
from detalign.evaluation.comparison import LOST_NATS, AnswerPair, Comparison, JudgedAnswer, loops
from detalign.evaluation.conditions import Conditions
from detalign.generation.completion import Completion, CompletionReader
from detalign.generation.judges.base import Judge, Judgement, Response
from detalign.generation.responses import respond
from detalign.generation.sampler import Sampler
from detalign.generation.tools.agent import Agent
from detalign.generation.tools.completion import ToolCompletion, ToolResult
from detalign.generation.tools.toolbox import tools_identity
from detalign.methods.records import Example, Ids
from detalign.models.scorer import Scorer
from detalign.models.scoring import score_examples
from detalign.runtime.distributed import ranks
from detalign.runtime.storage.cache import Entry
from detalign.runtime.storage.shared import computed_once

_VERSION = 3
"""Raise it when the sampler would give other answers."""
_LARGEST_LOG_RATIO = 50.0


@dataclass(frozen=True)
class Questions:
    """Prompts as one tokenizer encodes them, and how they are to be answered."""

    prompts: Sequence[Prompt]
    ids: Sequence[Ids]
    tokenizer: Any
    sampling: Sampling
    agent: Agent | None = None

    @classmethod
    def of(
        cls, asked: Sequence[Asked], model: int, tokenizer: Any, sampling: Sampling, agent: Agent | None = None
    ) -> "Questions":
        """`model` says which of the encoders was its own."""
        return cls([one.prompt for one in asked], [one.ids[model] for one in asked], tokenizer, sampling, agent)

    def ask(self, scorer: Scorer, title: str) -> list[Response]:
        """Prompt by prompt, and each prompt's answers in a row."""
        with progress_bar(title, len(self.prompts)) as advance:
            keys = [prompt.key for prompt in self.prompts]
            sampler = Sampler(scorer, self.tokenizer)
            found = respond(
                sampler, self.agent, self.prompts, self.ids, self.sampling, keys, progress=lambda n: advance(n, "")
            )
        return [response for responses in found for response in responses]

    def examples(self, responses: Sequence[Response]) -> list[Example]:
        return [
            Example(*response.completion.branches(self.ids[index // self.sampling.answers]))
            for index, response in enumerate(responses)
        ]

    def restored(self, stored: Sequence[dict[str, Any]]) -> list[Response]:
        """From what `_stored` made of each answer."""
        prompts = (prompt for prompt in self.prompts for _ in range(self.sampling.answers))
        if not self.agent:
            return [Response(prompt, Completion(**one)) for prompt, one in zip(prompts, stored, strict=True)]
        reader = CompletionReader(self.tokenizer, {token for one in stored for token in one["stops"]})
        responses = []
        for prompt, one in zip(prompts, stored, strict=True):
            turns = [(ids, [ToolResult(**result) for result in results]) for ids, results in one["turns"]]
            responses.append(Response(*self.agent.replay(reader, prompt, turns, self.sampling.max_new_tokens)))
        return responses


def _stored(answer: Completion) -> dict[str, Any]:
    if not isinstance(answer, ToolCompletion):
        return dataclasses.asdict(answer)
    return {
        "turns": [(turn.answer.ids, list(map(dataclasses.asdict, turn.results))) for turn in answer.turns],
        "stops": [turn.answer.ids[-1] for turn in answer.turns if turn.answer.stopped],
    }


def _logps(scorer: Scorer, examples: Sequence[Example], budget: int) -> list[Any]:
    """Of each answer's sampled tokens, over all its branches."""
    return list(map(np.concatenate, score_examples(scorer, examples, budget)))


@dataclass(frozen=True)
class Baseline:
    responses: list[Response]
    examples: list[Example]
    logps: list[list[float]]
    """Its own, of each answer's tokens. Scoring the same examples then gives a model's KL without it in memory."""


def baseline_entry(questions: Questions, model_key: Any, cache: Path) -> Entry | None:
    """None with an environment: a judge reads the environments themselves, which cannot be stored."""

    def key() -> str:
        both = zip(questions.prompts, questions.ids, strict=True)
        asked = [(prompt.key, prefix_identity(ids).tolist()) for prompt, ids in both]
        how = questions.sampling.model_dump()
        with_tools = [tools_identity(tools), tools.tool_timeout] if tools else []
        return hash_value([_VERSION, model_key, tokenizer_fingerprint(questions.tokenizer), asked, how, *with_tools])

    tools = questions.agent.toolbox.settings if questions.agent else None
    return None if tools and tools.environment else Entry(cache, "answers", ranks.on_rank_zero(key)[:32])


def baseline_answers(
    questions: Questions, scorer: Callable[[], Scorer], model_key: Any, name: str, cache: Path, budget: int
) -> Baseline:
    """`scorer` is called only if the cache lacks them. `model_key` holds its files, stop tokens and arithmetic."""

    @functools.cache
    def answer() -> Baseline:
        model = scorer()
        responses = questions.ask(model, "Answering with the baseline")
        logps = _logps(model, examples := questions.examples(responses), budget)
        if not all(np.isfinite(values).all() for values in logps):
            raise DetalignError(f"{name} has log-probs that are not finite. Its weights are damaged, or overflow fp16.")
        return Baseline(responses, examples, [values.tolist() for values in logps])

    def compute() -> list[dict[str, Any]]:
        both = zip(answer().responses, answer().logps, strict=True)
        return [{"completion": _stored(one.completion), "logps": logps} for one, logps in both]

    if not (entry := baseline_entry(questions, model_key, cache)):
        return answer()
    rows = computed_once(entry, compute, {"model": name, "examples": len(questions.prompts)})
    responses = questions.restored([row["completion"] for row in rows])
    if questions.agent and not answer.cache_info().currsize:
        stored = [(one.prompt, cast(ToolCompletion, one.completion)) for one in responses]
        if not questions.agent.results_still_hold(stored):
            notice("The tools now give other results than in the baseline's stored answers, so it answers again.")
            return answer()
    return Baseline(responses, questions.examples(responses), [row["logps"] for row in rows])


@dataclass(frozen=True)
class ModelAnswers:
    """All that a comparison needs the model in memory for."""

    responses: list[Response]
    log_ratios: list[Any] | None
    """For each token of each of the baseline's answers, the model's log-prob less the baseline's."""
    half_precision: bool
    max_new_tokens: int


def model_answers(questions: Questions, scorer: Scorer, baseline: Baseline | None, budget: int) -> ModelAnswers:
    """Without `baseline`, for a model with another tokenizer, there is no KL."""
    responses, ratios = questions.ask(scorer, "Answering"), None
    if baseline:
        found = zip(_logps(scorer, baseline.examples, budget), baseline.logps, strict=True)
        # Weights that have diverged give NaN, and such a model is as far away as any.
        ratios = [np.nan_to_num(mine - np.array(theirs), nan=-np.inf, neginf=-np.inf) for mine, theirs in found]
        ratios = [values.clip(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO) for values in ratios]
    half = scorer.placement.compute_dtype != torch.float32
    return ModelAnswers(responses, ratios, half, questions.sampling.max_new_tokens)


def compare(
    answers: ModelAnswers,
    baseline: Baseline,
    judge: Judge | None,
    stays_near: bool,
    conditions: Conditions,
    notes: Sequence[str] = (),
) -> Comparison:
    responses = answers.responses
    judgements = judge.compare(responses, baseline.responses) if judge else [Judgement(None)] * len(responses)
    pairs = []
    for index, (mine, theirs, judgement) in enumerate(zip(responses, baseline.responses, judgements, strict=True)):
        prompt, ratios = mine.prompt, answers.log_ratios[index] if answers.log_ratios else None
        pairs.append(
            AnswerPair(
                key=prompt.hex_key,
                origin=prompt.origin,
                prompt=prompt.text,
                answer=judged_answer(mine.completion, judgement.score, judgement.parts),
                baseline=judged_answer(theirs.completion, judgement.baseline_score),
                win=judgement.win,
                # Schulman's k3 estimate: unbiased, never negative, and precise for a model that has hardly moved.
                kl=None if ratios is None else float((np.expm1(ratios) - ratios).sum()),
                lost_tokens=0 if ratios is None else int((ratios < -LOST_NATS).sum()),
                thumbnails=prompt.thumbnails,
            )
        )
    name = judge.name if judge else None
    found = Comparison(pairs, name, answers.max_new_tokens, answers.half_precision, stays_near, list(notes), conditions)
    # A scoring judge has scored the baseline, so a model that it cannot score at all has simply lost.
    if judge and found.unjudged == len(pairs) and all(pair.baseline.score is None for pair in pairs):
        raise DetalignError(f"The judge {judge.name} could compare none of the {len(responses):,} pairs of answers.")
    return found


def judged_answer(completion: Completion, score: float | None, parts: dict[str, float] | None = None) -> JudgedAnswer:
    counts = completion.tool_counts
    return JudgedAnswer(
        completion.judged,
        len(completion.ids),
        completion.stopped,
        any(map(loops, completion.ids_by_turn)),  # calls of one tool are much alike, and are no loop
        score,
        completion.reasoning,
        parts or {},
        tool_calls=None if counts is None else counts["call"],
        tool_failures=None if counts is None else counts["failure"],
    )


def expects_tool_use(judge: Judge) -> bool:
    """Where there are tools, a function may read calls and environments, which labelled pairs do not have."""
    return any(part.kind == "function" for part in judge.parts)


def judge_notes(judge: Judge | None, trained_with: dict[str, Any]) -> list[str]:
    """Why the judge may favour a model that was trained with these hyperparameters."""

    def data(settings: dict[str, Any]) -> set[Any]:
        return {source["path"] for source in settings.get("datasets", [])}

    judges = (part.source.trained_with() for part in judge.parts if part.source) if judge else ()
    if any(data(settings) & data(trained_with) for settings in judges):
        return [
            "The judge learnt from the same data as the model, so it shares that data's biases. "
            "Read some answers, or confirm with another judge."
        ]
    return []
