"""The loop in which a model answers with tools: it writes a turn, its calls run, and it goes on from their results.

Sampled tokens are never rendered again. The results' tokens are put after them, unless the chat template rewrites the
history: then the model gets what it would get from a server, and the turn starts another branch.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from detalign.common.errors import InputError
from detalign.config.generation import Sampling
from detalign.data.conversation import Turn, Unusable
from detalign.data.identity import key_of
from detalign.data.prompts import Prompt
from detalign.data.tokenize.encoding import Encoder
from detalign.data.training_prompts import TrainingPrompts
from detalign.generation.completion import CompletionReader
from detalign.generation.generator import Generator, Progress, complete
from detalign.generation.tools.completion import AssistantTurn, ToolCompletion, ToolResult
from detalign.generation.tools.history import Continuation, History, turns_of
from detalign.generation.tools.toolbox import Toolbox
from detalign.methods.records import Ids

_MALFORMED = ToolResult("unknown", str({"error": "The tool call could not be parsed."}), ["failure", "malformed"])
_CUT = "\n[The rest is cut off.]"
_CHARACTERS_A_TOKEN = 100
"""No more of a result is tokenized than could ever fit."""

StoredTurn = tuple[list[int], Sequence[ToolResult]]
Answered = tuple[Prompt, ToolCompletion]
"""The prompt has the tools, and what the environment added to it."""


@dataclass(eq=False)
class _Unfinished:
    """An answer while it is being written."""

    prompt: Prompt
    key: int
    context: Ids
    """What its next turn follows."""
    room: int
    """The tokens left of `max_new_tokens`, which the results use up too."""
    turns: list[AssistantTurn] = field(default_factory=list)
    history: list[Turn] = field(default_factory=list)
    """Its turns and results so far, for the template."""


class Agent:
    """One model's chat template with the tools. All ranks make each call with the same arguments."""

    def __init__(self, toolbox: Toolbox, encoder: Encoder, tokenizer: Any, name: str) -> None:
        """It refuses a template that cannot call tools. `name` is the model's."""
        self.toolbox, self._encoder, self._name = toolbox, encoder, name
        reader = CompletionReader(tokenizer, ())
        fix = "Use a model that was made for tools, or train with `chat_template` set to a Jinja file that has them."
        if lost := sorted({"tool schemas", "tool calls", "tool results"} - encoder.template.tool_support):
            raise InputError(f"The chat template of {name} cannot call tools: it leaves out {', '.join(lost)}. {fix}")
        if not reader.reads_calls:
            raise InputError(
                f"The chat template of {name} writes tool calls in a form that cannot be parsed. Add a "
                f"`response_template` to its tokenizer_config.json. {fix.replace('Use', 'Or use')}"
            )
        self._history = History(encoder.template, tokenizer)

    def check(self, prompts: TrainingPrompts) -> None:
        """Refuses before training what would else stop it in the middle."""
        for index in range(len(prompts)) if self.toolbox.has_several_environments else ():
            self.toolbox.offered_to(prompts.prompt(index))
        self._prompt_ids(self.toolbox.offered_to(prompts.prompt(int(prompts.lengths[:, 0].argmax()))), 1)

    def _prompt_ids(self, prompt: Prompt, answer_tokens: int) -> Ids:
        try:
            return prompt.ids(self._encoder, answer_tokens)
        except Unusable as reason:
            raise InputError(
                f"{self._name} cannot answer {prompt.origin} with the tools' schemas and any observation in its "
                f"prompt: {reason}. Shorten it, or set `max_length` in an experiment."
            ) from None

    def answer(
        self,
        generator: Generator,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        keys: Sequence[int],
        logps: bool,
        progress: Progress,
    ) -> list[list[Answered]]:
        count, room = sampling.answers, sampling.max_new_tokens
        asked = [
            (self.toolbox.offered_to(one), key) for one, key in zip(prompts, keys, strict=True) for _ in range(count)
        ]
        seen = self.toolbox.begin([prompt for prompt, _ in asked], [key_of(sampling.seed, key) for _, key in asked])
        answers: list[_Unfinished] = []
        for index, ((prompt, key), observation) in enumerate(zip(asked, seen, strict=True)):
            if index % count and observation == seen[index - 1]:
                prompt, ids = answers[-1].prompt, answers[-1].context
            else:
                ids = self._prompt_ids(prompt := _observing(prompt, observation), room)
            answers.append(_Unfinished(prompt, key_of(key, index % count), ids, room))

        # Where a prompt's answers all start alike, the generator computes that start once.
        groups = [answers[start : start + count] for start in range(0, len(answers), count)]
        alike = {n: group for n, group in enumerate(groups) if group[0].context is group[-1].context}
        self._sample(generator, list(alike.values()), sampling, [keys[n] for n in alike], logps)
        self._sample_each(generator, [one for one in answers if not one.turns], sampling, logps)
        going = dict(enumerate(answers))
        while going := self._call_tools(going):
            progress(len(prompts) - len({index // count for index in going}))
            self._sample_each(generator, list(going.values()), sampling, logps)
        progress(len(prompts))

        done = [
            (one.prompt, ToolCompletion.of(one.turns, observation=observation, **ending))
            for one, observation, ending in zip(answers, seen, self.toolbox.end(), strict=True)
        ]
        return [done[start : start + count] for start in range(0, len(done), count)]

    def replay(
        self, reader: CompletionReader, prompt: Prompt, turns: Sequence[StoredTurn], max_new_tokens: int
    ) -> Answered:
        """A stored answer, from each turn's tokens and the results as the model got them. No tool runs."""
        prompt = self.toolbox.offered_to(prompt)
        one = _Unfinished(prompt, 0, self._prompt_ids(prompt, max_new_tokens), max_new_tokens)
        for number, (ids, results) in enumerate(turns, 1):
            said = reader.read(one.context, ids, tools=prompt.conversation.tools)
            one.turns.append(AssistantTurn(one.context, said, results))
            if number < len(turns):
                self._go_on(one, self._continuation(one, results))
        return prompt, ToolCompletion.of(one.turns)

    def results_still_hold(self, answers: Sequence[Answered]) -> bool:
        """Runs the calls of stored answers again. A tool's data may have changed, or its server have been down."""
        self.toolbox.begin([prompt for prompt, _ in answers], [0] * len(answers))
        for number in range(max(len(answer.turns) for _, answer in answers)):
            turns = {at: answer.turns[number] for at, (_, answer) in enumerate(answers) if number < len(answer.turns)}
            calls = {
                at: turn.answer.tool_calls for at, turn in turns.items() if turn.answer.tool_calls and turn.results
            }
            for at, results in self.toolbox.call(calls).items():
                if not all(map(_is_same, turns[at].results, results)):
                    return False
        return True

    def _sample_each(self, generator: Generator, answers: list[_Unfinished], sampling: Sampling, logps: bool) -> None:
        keys = [key_of(one.key, len(one.turns)) for one in answers]
        self._sample(generator, [[one] for one in answers], sampling.but(answers=1), keys, logps)

    def _sample(
        self, generator: Generator, groups: list[list[_Unfinished]], sampling: Sampling, keys: list[int], logps: bool
    ) -> None:
        """Gives each answer its next turn. Those of a group have the same context."""
        firsts = [group[0] for group in groups]
        sampling = sampling.but(max_new_tokens=max((one.room for one in firsts), default=1), shares_starts=True)
        tools = [one.prompt.conversation.tools for one in firsts]
        found = complete(generator, [one.context for one in firsts], sampling, keys, logps, tools=tools)
        for group, sampled in zip(groups, found, strict=True):
            for one, said in zip(group, sampled, strict=True):
                if len(said.ids) > (room := min(one.room, self._encoder.recipe.limits.longest - len(one.context))):
                    said = generator.reader.read(one.context, said.ids[:room], said.logps and said.logps[:room])
                one.turns.append(AssistantTurn(one.context, said))
                one.room -= len(said.ids)

    def _call_tools(self, answers: dict[int, _Unfinished]) -> dict[int, _Unfinished]:
        """Returns the answers that go on."""
        most = self.toolbox.settings.max_turns
        last = {index: one.turns[-1].answer for index, one in answers.items() if len(one.turns) != most}
        calls = {index: said.tool_calls for index, said in last.items() if said.tool_calls}
        results = self.toolbox.call(calls) if calls else {}
        results |= {index: [_MALFORMED] for index in last if self._is_malformed(answers[index])}
        return {index: answers[index] for index in sorted(results) if self._take(answers[index], results[index])}

    def _is_malformed(self, one: _Unfinished) -> bool:
        said = one.turns[-1].answer
        if said.tool_calls or not (said.stopped and self._encoder.template.may_hold_call(said.text)):
            return False
        # Some templates write a call as bare JSON, which a final answer may be too.
        names = (tool["function"]["name"] for tool in one.prompt.conversation.tools or ())
        return not said.text.lstrip().startswith("{") or any(name in said.text for name in names)

    def _take(self, one: _Unfinished, results: Sequence[ToolResult]) -> bool:
        """Puts the results after the answer's last turn. False if they leave no room for another."""
        turn = one.turns[-1]
        room = min(one.room, self._encoder.recipe.limits.longest - len(turn.prompt) - len(turn.answer.ids))
        is_huge = any(len(result.content) > room * _CHARACTERS_A_TOKEN for result in results)
        if is_huge or len((following := self._continuation(one, results)).ids) >= room:
            following = self._continuation(one, results := self._shortened(one, results, room))
        one.turns[-1] = replace(turn, results=results)
        if fits := len(following.ids) < room:
            self._go_on(one, following)
        return fits

    def _continuation(self, one: _Unfinished, results: Sequence[ToolResult]) -> Continuation:
        turns = turns_of(self._encoder.template, one.turns[-1].answer, results)
        return self._history.after(one.prompt.conversation, one.history, turns)

    def _go_on(self, one: _Unfinished, following: Continuation) -> None:
        turn = one.turns[-1] = replace(one.turns[-1], result_ids=following.ids)
        one.history += turns_of(self._encoder.template, turn.answer, turn.results)
        one.room -= len(following.ids)
        one.context = np.concatenate([turn.prompt, np.array(turn.answer.ids + following.ids, np.int32)])
        if following.rewrites:
            asked = one.prompt.conversation
            with contextlib.suppress(Unusable):  # as where an earlier call was malformed, and the template refuses it
                one.context = self._encoder.encode_prompt(replace(asked, prompt=asked.prompt + one.history), 1)

    def _shortened(self, one: _Unfinished, results: Sequence[ToolResult], room: int) -> list[ToolResult]:
        """To half of the room, which leaves the model the other half."""
        around = self._continuation(one, [replace(result, content=_CUT) for result in results]).ids
        share, text, shortened = max(room - len(around), 0) // (2 * len(results)), self._history.text, []
        for result in results:
            start = result.content[: share * _CHARACTERS_A_TOKEN]
            if len(ids := text.encode(start)) > share or start != result.content:
                result = ToolResult(result.name, text.decode(ids[:share]) + _CUT, [*result.events, "truncation"])
            shortened.append(result)
        return shortened


def _is_same(stored: ToolResult, now: ToolResult) -> bool:
    is_cut = "truncation" in stored.events
    return now.content.startswith(stored.content.removesuffix(_CUT)) if is_cut else now.content == stored.content


def _observing(prompt: Prompt, observation: str) -> Prompt:
    *earlier, last = prompt.conversation.prompt
    turns = [*earlier, replace(last, parts=[*last.parts, observation])]
    return replace(prompt, conversation=replace(prompt.conversation, prompt=turns)) if observation else prompt
