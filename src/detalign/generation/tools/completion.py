"""An answer of several turns, with the tools' results between them."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from detalign.data.conversation import common_length
from detalign.generation.completion import Completion
from detalign.methods.records import Answer, Ids

ToolEvent = Literal["failure", "timeout", "malformed", "truncation", "print"]


@dataclass(frozen=True)
class ToolResult:
    name: str
    content: str
    events: Sequence[ToolEvent] = ()
    """A time-out and a malformed call are failures too."""

    @property
    def message(self) -> dict[str, Any]:
        return {"role": "tool", "name": self.name, "content": self.content}


@dataclass(frozen=True)
class AssistantTurn:
    prompt: Ids
    """All that the model had before it."""
    answer: Completion
    results: Sequence[ToolResult] = ()
    """Of its calls. Those of an answer's last turn found no room, and the model never saw them."""
    result_ids: Sequence[int] = ()
    """The template's tokens from its end to the start of the next turn."""


@dataclass
class EnvironmentLoan:
    """An answer's hold on its environment, which ends when that is reset for another answer."""

    instance: Any

    def get(self) -> Any:
        if self.instance is None:
            raise RuntimeError("An answer was judged after its environment had been reset for another.")
        return self.instance


@dataclass(frozen=True, kw_only=True)
class ToolCompletion(Completion):
    """`ids` and `logps` are of the sampled tokens of all turns, and `text` and `tool_calls` are the last turn's."""

    turns: Sequence[AssistantTurn]
    observation: str = ""
    """What the environment's `reset` added to the prompt."""
    reward: float | None = None
    """The environment's own."""
    environment: EnvironmentLoan | None = field(default=None, compare=False)
    """On rank 0."""

    @classmethod
    def of(cls, turns: Sequence[AssistantTurn], **of_environment: Any) -> "ToolCompletion":
        answers, last = [turn.answer for turn in turns], turns[-1].answer
        return cls(
            ids=[token for answer in answers for token in answer.ids],
            text=last.text,
            stopped=last.stopped and not turns[-1].results,
            reasoning="\n\n".join(filter(None, (answer.reasoning for answer in answers))),
            tool_calls=last.tool_calls,
            written=_transcript(turns, [answer.whole for answer in answers]),
            logps=None if last.logps is None else [logp for answer in answers for logp in answer.logps or ()],
            turns=turns,
            **of_environment,
        )

    @property
    def judged(self) -> str:
        return _transcript(self.turns, [turn.answer.judged for turn in self.turns])

    @property
    def identity(self) -> str:
        return json.dumps([self.observation, self.reward, self.judged_messages])

    @property
    def messages(self) -> list[dict[str, Any]]:
        return self._with_results([turn.answer.messages[0] for turn in self.turns])

    @property
    def judged_messages(self) -> list[dict[str, Any]]:
        return self._with_results([turn.answer.judged_messages[0] for turn in self.turns])

    def _with_results(self, said: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """A message for each turn, with those of the tools between them."""
        messages = []
        for turn, message in zip(self.turns[:-1], said, strict=False):
            messages += [message, *(result.message for result in turn.results)]
        return [*messages, said[-1]]

    @property
    def ids_with_results(self) -> list[int]:
        return [token for turn in self.turns for token in (*turn.answer.ids, *turn.result_ids)]

    @property
    def ids_by_turn(self) -> list[list[int]]:
        return [turn.answer.ids for turn in self.turns]

    @property
    def tool_counts(self) -> Counter[str]:
        results = [result for turn in self.turns for result in turn.results]
        return Counter(event for result in results for event in ("call", *result.events))

    def branches(self, prompt: Ids) -> tuple[Ids, tuple[Answer, ...]]:
        """A turn goes on in the branch of the one before, unless the template has written that one differently."""
        groups, so_far = list[list[AssistantTurn]](), None
        for turn in self.turns:
            if so_far is None or not np.array_equal(turn.prompt[: len(so_far)], so_far):
                groups.append([])
            groups[-1].append(turn)
            so_far = _sequence(turn)
        first, shared = self.turns[0].prompt, common_length(*(group[0].prompt.tolist() for group in groups))
        return first if shared == len(first) else first[:shared], tuple(_branch(group, shared) for group in groups)


def _sequence(turn: AssistantTurn) -> Ids:
    return np.concatenate([turn.prompt, np.array(turn.answer.ids, np.int32)])


def _branch(turns: list[AssistantTurn], start: int) -> Answer:
    ids = _sequence(turns[-1])
    weights, logps = np.zeros(len(ids), np.float32), np.zeros(len(ids), np.float32)
    for turn in turns:
        sampled = slice(len(turn.prompt), len(turn.prompt) + len(turn.answer.ids))
        weights[sampled], logps[sampled] = 1, turn.answer.logps or 0
    arrays = {} if turns[0].answer.logps is None else {"sampling_logps": logps[start:]}
    return Answer(ids[start:], weights[start:], arrays)


def _transcript(turns: Sequence[AssistantTurn], said: list[str]) -> str:
    parts = []
    for turn, text in zip(turns[:-1], said, strict=False):
        parts += [text, *(f"[Result of {result.name}]\n{result.content}" for result in turn.results)]
    return "\n\n".join([*parts, said[-1]])


def environments_of(answers: Sequence[Completion]) -> list[Any]:
    """For a reward function. It is empty if the answers had none."""
    return [answer.environment.get() for answer in answers if isinstance(answer, ToolCompletion) and answer.environment]


def tool_metrics(answers: Sequence[Completion]) -> dict[str, float]:
    """As in TRL, calls are counted for each answer, and what became of them as a share of the calls."""
    if not (with_tools := [answer for answer in answers if isinstance(answer, ToolCompletion)]):
        return {}
    counts = sum((answer.tool_counts for answer in with_tools), Counter[str]())
    return {
        "tools/turns": sum(len(answer.turns) for answer in with_tools) / len(with_tools),
        "tools/call_frequency": counts["call"] / len(with_tools),
    } | {f"tools/{event}_frequency": counts[event] / (counts["call"] or 1) for event in get_args(ToolEvent)}
