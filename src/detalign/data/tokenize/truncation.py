"""Fitting a prompt and its answers into the length limits.

Messages are shortened and then rendered again, so the chat template's own tokens are never cut. Nor are images: a
turn that holds one is not dropped either, since the later turns are about it.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from detalign.data.conversation import Turn, Unusable, images_of_turns
from detalign.data.tokenize.text_ids import TextIds
from detalign.methods.records import Answer, Ids

TOO_LONG = "it has more tokens than the model has positions"
NO_ROOM = "the limits leave no room for its text beside the template's own tokens"
NO_ROOM_BESIDE_IMAGES = "the limits leave no room for its text beside its images, which are never cut"
UNLIMITED = 2**31 - 1
_REASONING = "reasoning_content"

Encoded = tuple[Ids, list[Answer]]
Encode = Callable[[list[Turn], list[list[Turn]]], Encoded]


@dataclass(frozen=True)
class Limits:
    """Only the limits that a user has set truncate. What is longer than the model's positions is refused."""

    positions: int | None = None
    prompt: int | None = None
    answer: int | None = None
    total: int | None = None
    """Of a prompt with one answer. It is not above `positions`."""

    @property
    def longest(self) -> int:
        """No sequence is longer."""
        return self.total or self.positions or UNLIMITED

    def prompt_room(self, longest_answer: int, template_tokens: int = 0) -> int:
        """A prompt is truncated first, down to `max_prompt_length` or, without one, to half of the room for text."""
        if not self.total:
            return self.prompt or UNLIMITED
        assured = self.prompt if self.prompt and self.prompt < self.total else (self.total + template_tokens) // 2
        spare = self.total - min(longest_answer, self.answer or self.total)
        return min(self.prompt or UNLIMITED, max(assured, spare), self.total - 1)

    def answer_room(self, prompt_length: int) -> int:
        return min(self.total - prompt_length if self.total else UNLIMITED, self.answer or UNLIMITED)

    def check_positions(self, length: int) -> None:
        if self.positions and length > self.positions:
            raise Unusable(TOO_LONG)


@dataclass(frozen=True)
class Truncator:
    """Shortens one conversation. `encode` gives the ids of any version of it."""

    limits: Limits
    text: TextIds
    encode: Encode

    def fit(self, prompt: list[Turn], answers: list[list[Turn]], whole: Encoded, closed: bool) -> Encoded:
        """One truncation of the prompt serves all its answers, so that a batch can share it.

        A `closed` answer keeps its end of turn, since a reward model scores the last token.
        """
        prompt, encoded = self.prompt(prompt, answers, whole, max(len(answer.ids) for answer in whole[1]))
        ids, fitted = self._closed_answers(prompt, answers, encoded) if closed else encoded
        fitted = [_truncate_answer(answer, self.limits.answer_room(len(ids))) for answer in fitted]
        self.limits.check_positions(len(ids) + max(len(answer.ids) for answer in fitted))
        return ids, fitted

    def recent_turns(self, turns: list[Turn], whole: Encoded) -> tuple[list[Turn], Encoded]:
        """For SFT, where every turn with a weight is trained: drops the oldest exchanges until the rest fits."""

        def fits(encoded: Encoded) -> bool:
            ids, (answer,) = encoded
            return len(ids) <= (self.limits.prompt or UNLIMITED) and len(answer.ids) <= self.limits.answer_room(
                len(ids)
            )

        def encode(kept: list[Turn]) -> Encoded:
            return self.encode(kept[:-1], [kept[-1:]])

        def trained(kept: list[Turn]) -> int:
            return sum(bool(turn.weight) for turn in kept)

        versions = [] if fits(whole) else list(filter(trained, _without_oldest_exchanges(turns)))
        if not versions or trained(versions[-1]) == trained(turns):  # then all that can go is the prompt's
            return turns, whole
        first = bisect.bisect(versions, False, hi=len(versions) - 1, key=lambda kept: fits(encode(kept)))
        return versions[first], encode(versions[first])

    def prompt(
        self, prompt: list[Turn], answers: list[list[Turn]], whole: Encoded, answer_tokens: int
    ) -> tuple[list[Turn], Encoded]:
        """Drops the oldest whole turns, and then the start of the longest texts that are left."""
        if len(whole[0]) <= self.limits.prompt_room(answer_tokens):
            return prompt, whole
        versions = [prompt, *_without_oldest_exchanges(prompt)]
        versions += _without_oldest_calls(versions[-1])
        kept = versions[-1]
        encoded = whole if kept is prompt else self.encode(kept, answers)
        template_tokens = max(len(encoded[0]) - sum(len(self.text.encode(said)) for said in _texts(kept)), 0)
        room = self.limits.prompt_room(answer_tokens, template_tokens)
        if len(encoded[0]) <= room:
            first = bisect.bisect(
                versions, False, hi=len(versions) - 1, key=lambda turns: len(self.encode(turns, answers)[0]) <= room
            )
            return versions[first], encoded if versions[first] is kept else self.encode(versions[first], answers)
        for pace in _paces():
            kept = self._cut(kept, pace * (len(encoded[0]) - room), keep_end=True)
            if len((encoded := self.encode(kept, answers))[0]) <= room:
                break
        return kept, encoded

    def _closed_answers(self, prompt: list[Turn], answers: list[list[Turn]], encoded: Encoded) -> Encoded:
        for pace in _paces():
            excess = [len(answer.ids) - self.limits.answer_room(len(encoded[0])) for answer in encoded[1]]
            if max(excess) <= 0:
                break
            answers = [
                self._cut(turns, pace * tokens, keep_end=False) if tokens > 0 else turns
                for turns, tokens in zip(answers, excess, strict=True)
            ]
            encoded = self.encode(prompt, answers)
        return encoded

    def _cut(self, turns: list[Turn], tokens: int, keep_end: bool) -> list[Turn]:
        """Takes about so many tokens from the longest texts. None becomes blank."""
        texts = _texts(turns)
        ids = [self.text.encode(said) for said in texts]
        lengths = list(map(len, ids))
        spare = range(1, max(lengths, default=0) + 1)
        most = max(bisect.bisect(spare, False, key=lambda cap: sum(max(n - cap, 0) for n in lengths) < tokens), 1)

        def cut(said: str, own: list[int]) -> str:
            if len(own) <= most:
                return said
            # A slice of the text itself, since tokens may split a character and do not always decode to their text.
            characters = len(self.text.decode(own[-most:] if keep_end else own[:most]))
            blank = len(said) - len(said.rstrip() if keep_end else said.lstrip())
            characters = max(min(characters, len(said) - 1), blank + 1)
            return said[-characters:] if keep_end else said[:characters]

        shorter = dict(zip(texts, map(cut, texts, ids), strict=True))
        if all(said == rest for said, rest in shorter.items()):
            raise Unusable(NO_ROOM_BESIDE_IMAGES if images_of_turns(turns) else NO_ROOM)
        return [
            replace(
                turn,
                parts=[shorter[part] if isinstance(part, str) else part for part in turn.parts],
                extra={key: shorter[value] if key == _REASONING else value for key, value in turn.extra.items()},
            )
            for turn in turns
        ]


def _texts(turns: list[Turn]) -> list[str]:
    reasoning = [turn.extra[_REASONING] for turn in turns if _REASONING in turn.extra]
    return [part for turn in turns for part in turn.parts if isinstance(part, str)] + reasoning


def _paces() -> Iterable[int]:
    """Cuts are exact at first. If they keep falling short, the template leaves out what was cut, so they grow."""
    return itertools.chain([1, 1, 1], (2**power for power in itertools.count(1)))


def _without_oldest_exchanges(turns: list[Turn]) -> list[list[Turn]]:
    """Ever shorter conversations. Each has the system turn, and goes on from a user's turn."""
    start = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
    return _without(turns, start, [index for index in range(start + 1, len(turns)) if turns[index].role == "user"])


def _without_oldest_calls(turns: list[Turn]) -> list[list[Turn]]:
    """Ever shorter versions of one exchange, which lose tool calls together with their results."""
    calls = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    return _without(turns, calls[0], calls[1:]) if calls else []


def _without(turns: list[Turn], start: int, ends: list[int]) -> list[list[Turn]]:
    """Less the turns from `start` to each of the `ends`, for as long as that loses no image."""
    first_image = next((index for index in range(start, len(turns)) if not turns[index].is_text), len(turns))
    return [turns[:start] + turns[end:] for end in ends if end <= first_image]


def _truncate_answer(answer: Answer, room: int) -> Answer:
    """Drops the last tokens. No EOS takes their place: the answer does not end there.

    It ends with a trained token, and so never inside an image.
    """
    if len(answer.ids) <= room:
        return answer
    end = len(np.trim_zeros(answer.weights[:room], "b"))
    return Answer(answer.ids[:end], answer.weights[:end])
