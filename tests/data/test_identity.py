"""Which prompts are the same. Stored runs depend on the keys."""

import numpy as np
import pytest

from detalign.common.errors import InputError
from detalign.data.conversation import Turn
from detalign.data.identity import prompt_key
from tests.support.data import assistant, read, texts, user


def test_keys_are_those_of_the_first_release():
    calls = [{"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
    turns = [Turn("system", "Be brief."), Turn("user", " Why é? "), Turn("assistant", "", {"tool_calls": calls})]
    assert prompt_key(turns) == 1316521728152508929
    assert prompt_key(np.array([1, 5, 7], np.int64)) == 14916393177717545325


def test_a_prompt_is_the_same_however_a_file_divides_it_into_parts(tmp_path):
    divided = user([{"type": "text", "text": text} for text in ("Why ", "", "so?")])
    rows = [
        {"chosen": [first, assistant("Yes")], "rejected": [second, assistant("No")]}
        for first, second in ((user("Why so?"), divided), (divided, user("Why so?")))
    ]
    data = read(tmp_path, rows)
    assert data.report.repeats == 1
    assert {texts(example)[0] for example in data.train} == {"<s><user>Why so?</s>\n<assistant>"}


@pytest.mark.parametrize("kind", ["audio", "video"])
def test_a_part_of_audio_or_video_is_refused_by_name(tmp_path, kind):
    rows = [{"messages": [user([{"type": "text", "text": "What is it?"}, {"type": kind}]), assistant("A pear.")]}]
    with pytest.raises(InputError, match=f"line 1: it has a part of type `{kind}`"):
        read(tmp_path, rows, "sft")
