"""Prompts that have been through the model's own chat template already, which must not be applied twice."""

import functools
import re
from dataclasses import replace

from detalign.data.conversation import Turn
from detalign.data.layouts.messages.transcripts import templated_messages
from detalign.data.tokenize.rendering import SYSTEM, USER
from detalign.data.tokenize.template import ChatTemplate


class TemplatedPrompts:
    def __init__(self, template: ChatTemplate, bos: str) -> None:
        self._markers, self._bos = template.markers, bos
        self._alone, self._with_system = (template.attempt(turns, asking=True) for turns in ([USER], [SYSTEM, USER]))

    def is_templated(self, text: str) -> bool:
        """Whether a text is a prompt as this template writes it: a user's turn, with the markers on both sides."""
        before, after = self._around_user
        start = text.lstrip().removeprefix(self._bos).lstrip()
        return bool(after) and start.startswith(before[:2]) and after in text.partition(before[2])[2]

    @functools.cached_property
    def _around_user(self) -> tuple[tuple[str, str, str], str]:
        """How a prompt starts without a system turn and with one, what is just before the user's words, and after."""
        texts = self._alone, self._with_system
        (lead, _, rest), (system_lead, _, _) = (re.split(r"(Zq\d[a-z]+)", text + "Zq0x", maxsplit=1) for text in texts)
        leads = [text.lstrip().removeprefix(self._bos).strip() for text in (lead, system_lead or lead)]
        if not all(leads):
            return ("", "", ""), ""
        first, other = ((match[0] if (match := self._markers.match(text)) else text[:20]) for text in leads)
        last = [leads[0], *self._markers.findall(leads[0])][-1]
        rest = rest.removesuffix("Zq0x")
        return (first, other, last), [*self._markers.findall(rest), rest.strip()][0]

    def without_own_system_text(self, turns: list[Turn]) -> list[Turn]:
        """For turns that were recovered from rendered text: takes out the lines that the template would write again."""
        if turns[0].role != "system" or not turns[0].is_text:
            return turns
        text = turns[0].text
        if {"role": "system", "content": text} in (templated_messages(self._alone) or ()):
            return turns[1:]
        if around := templated_messages(self._with_system):
            before, found, after = around[0]["content"].partition(SYSTEM.text)
            if found:
                text = text.removeprefix(before).removesuffix(after)
        written = self._markers.sub("\n", self._with_system.replace(SYSTEM.text, "\n"))
        own, lines = {_undated(line) for line in written.splitlines()} - {""}, text.split("\n")
        if not own.isdisjoint(map(_undated, lines)):
            text = "\n".join(line for line in lines if _undated(line) not in own).strip()
        return [replace(turns[0], parts=text), *turns[1:]] if text else turns[1:]


def _undated(line: str) -> str:
    return re.sub(r"(?i)(date|cutoff):.*", r"\1", line).strip()
