"""The loop of turns and calls, with a generator that writes what a test tells it to."""

import functools
import re

import numpy as np
import pytest

from detalign.api.arguments import tool_settings
from detalign.common.errors import DetalignError, InputError
from detalign.config.generation import Sampling
from detalign.data.conversation import Conversation, Turn
from detalign.data.prompts import Prompt
from detalign.data.tokenize.spans import Renderer
from detalign.data.tokenize.tokenizer import stop_token_ids
from detalign.generation.completion import CompletionReader
from detalign.generation.generator import SampledTokens
from detalign.generation.responses import respond
from detalign.generation.tools.agent import Agent
from detalign.generation.tools.completion import environments_of, tool_metrics
from detalign.generation.tools.toolbox import Toolbox
from tests.support.data import encoder, small_tokenizer, trl_template
from tests.support.judging import by_letters, chat_server
from tests.support.templates import NAMES, tokenizer_for
from tests.support.tools import write_code, written_call

END = "<|im_end|>"


class Scripted:
    """Each call of `sample` takes the next text, and gives it as every answer."""

    def __init__(self, tokenizer, texts):
        self.reader = CompletionReader(tokenizer, set(stop_token_ids(tokenizer)))
        self.tokenizer, self.texts, self.prompts = tokenizer, iter(texts), []

    def sample(self, prompts, sampling, keys, logps, progress):
        self.prompts.append(prompts)
        text = next(self.texts)
        ids = self.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
        ids = ids[: sampling.max_new_tokens]
        return [[SampledTokens(ids, [-1.0] * len(ids))] * sampling.answers for _ in prompts]


def look_up(word: str) -> str:
    """Looks a word up.

    Args:
        word: Which.
    """
    if word == "boom":
        raise KeyError("no sk-" + "a1" * 12)
    return {"huge": "long " * 2_000_000, "broken": "a\ud800", "parts": [{"type": "text", "text": "P"}]}.get(word, "R!")


async def count(number: int) -> int:
    """Adds one.

    Args:
        number: Which.
    """
    return number + 1


def prompt(columns=None, **settings):
    return Prompt(1, Conversation([Turn("user", "Go.")], [], template_settings=settings), True, columns or {}, "row 1")


@functools.cache
def encoder_for(name):
    return encoder(tokenizer_for(name))


def agent_for(name="qwen2_5", **settings):
    toolbox = Toolbox(tool_settings(settings if "environment" in settings else {"tools": [look_up, count]} | settings))
    return Agent(toolbox, encoder_for(name), tokenizer_for(name), "the model")


def play(texts, name="qwen2_5", agent=None, asked=None, tokens=900, answers=1, **settings):
    generator, agent = Scripted(tokenizer_for(name), texts), agent or agent_for(name, **settings)
    sampling = Sampling(max_new_tokens=tokens, answers=answers)
    (responses,) = respond(generator, agent, [asked or prompt()], [], sampling, [0], logps=True)
    assert next(generator.texts, None) is None
    return responses[0].completion if answers == 1 else responses


def results(answer):
    return [message["content"] for message in answer.messages if message["role"] == "tool"]


def trained(answer):
    return [token for branch in answer.branches(None)[1] for token in branch.ids[branch.weights > 0].tolist()]


CAUSAL = [name for name in NAMES if "_training" not in name and "diffusion" not in name]
QUICK = ("qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe", "gemma4")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in CAUSAL])
def test_each_turn_follows_what_a_server_would_send_or_the_template_is_refused(name):
    try:
        agent = agent_for(name)
    except InputError as error:
        assert name not in QUICK and "The chat template of the model" in str(error)
        return
    tokenizer, asked = tokenizer_for(name), agent.toolbox.offered_to(prompt()).conversation
    renderer, turns, texts, openings = Renderer(encoder_for(name).template, asked, set()), list(asked.prompt), [], []
    thought = {"reasoning_content": "Hm."} if renderer.template.generation_prompt.rstrip().endswith("<think>") else {}
    for tool, arguments, result in (("look_up", {"word": "7"}, "R!"), ("count", {"number": 7}, "8"), (None,) * 3):
        call = {"tool_calls": [{"type": "function", "function": {"name": tool, "arguments": arguments}}]}
        turn = Turn("assistant", "", call | thought) if tool else Turn("assistant", "Done.", thought)
        openings.append(renderer.render(turns, asking=True))
        texts.append(renderer.answer(turns, openings[-1], turn))
        turns += [turn, Turn("tool", result or "", {"name": tool})]
    answer = play(texts, name, agent)
    assert results(answer) == ["R!", "8"] and answer.stopped
    for turn, opening in zip(answer.turns, openings, strict=True):
        # An empty block of reasoning stays as the model wrote it, though some templates leave it out later.
        assert {tokenizer.decode(turn.prompt.tolist()), opening} == {opening} or "<think>" in texts[0]
    assert tokenizer.decode(trained(answer)) == "".join(texts)
    malformed = play([texts[0].replace("look_up", 'look_up"<\n', 1).replace("}", ""), texts[-1]], name, agent)
    assert malformed.tool_counts["failure"] == 1 and "error" in tokenizer.decode(malformed.turns[1].prompt.tolist())


def test_sampled_tokens_are_kept_as_they_were_sampled():
    tokenizer = tokenizer_for("qwen2_5")
    odd = "Yes" + written_call("look_up", word="a").replace(": ", ":")  # which the template would space otherwise
    by_letter = [
        token for letter in re.findall("(?s)<.*?>|.", odd) for token in tokenizer.encode(letter)
    ] + tokenizer.encode(END)
    answer = play([by_letter, "No" + END])
    start, (branch,) = answer.branches(None)
    assert start is answer.turns[0].prompt and branch.ids.tolist() == answer.ids_with_results
    assert trained(answer) == answer.ids == by_letter + tokenizer.encode("No" + END)
    context = "\n<|im_start|>user\n<tool_response>\nR!\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(branch.ids[branch.weights == 0].tolist()) == context
    np.testing.assert_array_equal(branch.arrays["sampling_logps"], -branch.weights)


def test_where_the_template_rewrites_the_history_a_later_turn_is_another_branch():
    tokenizer, texts = tokenizer_for("qwen3"), [written_call("look_up", word="a") + END, "No" + END]
    answer = play(texts, "qwen3", asked=prompt(enable_thinking=False))
    start, branches = answer.branches(None)
    tools = agent_for("qwen3").toolbox.offered_to(prompt()).conversation.tools
    for turn, (branch, text) in enumerate(zip(branches, texts, strict=True)):
        messages = [{"role": "user", "content": "Go."}, *answer.messages[: 2 * turn]]
        sent = tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        assert tokenizer.decode([*start, *branch.ids]) == sent + text
        assert tokenizer.decode(branch.ids[branch.weights > 0].tolist()) == text
    assert tokenizer.decode(start.tolist()).endswith("Go.<|im_end|>\n<|im_start|>assistant\n")
    assert len(play(["<think>\nHm.\n</think>\n\n" + texts[0], texts[1]], "qwen3").branches(None)[1]) == 1


def test_what_goes_wrong_in_a_call_goes_to_the_model_and_is_counted(capfd):
    calls = [written_call("count", number=1), written_call("nothing"), written_call("count", wrong=1)]
    calls += [written_call("look_up", word=word) for word in ("boom", "broken", "parts")]
    broken = '<tool_call>\n{"name": look_up}\n</tool_call>'
    answer = play(
        ["".join(calls) + END, broken + END, written_call("look_up", word="huge") + END, "So." + END], tokens=2000
    )
    *short, huge = results(answer)
    assert short == [
        "2",
        "{'error': 'Tool nothing not found.'}",
        """{'error': "count() got an unexpected keyword argument 'wrong'"}""",
        """{'error': "'no ********'"}""",
        "a?",
        "P",
        "{'error': 'The tool call could not be parsed.'}",
    ]
    assert huge.startswith("long long") and huge.endswith("cut off.]")
    assert answer.stopped and answer.text == "So." and 1000 < len(answer.ids_with_results) < 1600
    shares = {"failure": 4 / 8, "malformed": 1 / 8, "truncation": 1 / 8, "timeout": 0, "print": 0, "call": 8}
    assert tool_metrics([answer]) == {"tools/turns": 4} | {f"tools/{k}_frequency": v for k, v in shares.items()}
    assert "The tool `look_up` failed on row 1: KeyError" in capfd.readouterr().err


def test_the_limits_on_turns_and_tokens():
    call = written_call("look_up", word="a") + END
    limited = play([call, call], max_turns=2)
    assert limited.stopped and limited.tool_calls and limited.tool_counts["call"] == 1
    whole = len(play([call, "No" * 9 + END]).ids_with_results)
    cut = play([call, "No" * 9 + END], tokens=whole - 3)
    assert not cut.stopped and len(cut.ids_with_results) == whole - 3 and len(cut.logps) == len(cut.ids)
    cramped = play([call], tokens=len(limited.turns[0].answer.ids) + 5)
    assert not cramped.stopped and not results(cramped) and cramped.ids_with_results == cramped.ids


def test_each_answer_has_its_own_environment_and_those_of_a_prompt_draw_one_task(tmp_path):
    agent, texts = agent_for(environment=f"{write_code(tmp_path)}:Lottery"), [written_call("step") * 2 + END, END]
    first = [one.completion for one in play(texts, agent=agent, answers=3)]
    environments = environments_of(first)
    assert len(set(environments)) == 3 and [results(one) for one in first] == [["1", "2"]] * 3
    assert {one.observation for one in first} == {f" Stop at {environments[0].target}."}
    assert first[0].reward == -abs(2 - environments[0].target)
    again = play(texts, agent=agent, answers=3)
    assert environments_of([one.completion for one in again]) == environments
    assert again[0].prompt.text == "Go." + first[0].observation
    with pytest.raises(RuntimeError, match="reset for another"):
        environments_of(first)


def test_a_row_chooses_among_several_environments(tmp_path):
    file = write_code(tmp_path)
    other = "class Quiet:\n    def reset(self, prompt, target):\n        assert target\n"
    file.write_text(f"{file.read_text()}\n{other}\nALL = {{'count': Counter, 'quiet': Quiet}}\n")
    agent = agent_for(environment=f"{file}:ALL")
    counted, quiet = (
        play([END], agent=agent, asked=prompt({"environment": n, "target": 2})) for n in ("count", "quiet")
    )
    assert (counted.reward, quiet.reward) == (-2, None)
    with pytest.raises(InputError, match=r"row 1: its column `environment`.*Did you mean `count`"):
        play([], agent=agent, asked=prompt({"environment": "cont"}))
    with pytest.raises(DetalignError, match=r"`reset` of the environment .* failed on row 1. AssertionError"):
        play([], agent=agent, asked=prompt({"environment": "quiet", "target": 0}))


def test_tools_that_rely_on_the_main_thread_get_it(tmp_path):
    code = 'import {0}\ndef guarded():\n    "Needs the main thread."\n    {0}.{0}({0}.SIGUSR2, {0}.SIG_DFL)\n'
    (tmp_path / "tools.py").write_text(code.format("signal"))  # spelt out, it would be found in this file too
    texts, tools = [written_call("guarded") + END, END], [f"{tmp_path}/tools.py:guarded"]
    assert results(play(texts, tools=tools)) == ["None"]
    assert "main thread" in results(play(texts, tools=tools, tool_concurrency=4))[0]


def test_so_does_an_environment_without_tools_that_grades_by_what_code_prints(tmp_path):
    code = """import contextlib, io, time
class Grader:
    def reset(self, **row): ...
    def get_reward(self):
        with contextlib.redirect_{}(io.StringIO()) as printed:
            time.sleep(0.02)
            print("a", end="")
        return len(printed.getvalue())
"""
    (tmp_path / "env.py").write_text(code.format("stdout"))
    answers = play(["Yes" + END], answers=4, environment=f"{tmp_path}/env.py:Grader")
    assert [one.completion.reward for one in answers] == [1] * 4


def test_a_call_that_loops_on_brackets_is_malformed():
    answer = play([written_call("count", number=7).replace("7", "[" * 2000) + END, END], tokens=5000)
    assert answer.tool_counts["malformed"] == 1


def test_what_is_refused():
    def undescribed(number: int):
        """Says nothing of its argument."""

    with pytest.raises(InputError, match=r"undescribed` has no schema.*'number'"):
        agent_for(tools=[undescribed])
    with pytest.raises(InputError, match="Two tools are called `count`"):
        agent_for(tools=[count, count])
    with pytest.raises(InputError, match="has no `reset`"):
        agent_for(environment="builtins:dict")
    with pytest.raises(InputError, match="cannot call tools: it leaves out tool calls, tool results, tool schemas"):
        agent_for("smollm2")
    with pytest.raises(InputError, match="`max_turns` has no effect"):
        tool_settings({"max_turns": 2})


def test_the_calls_of_an_edited_template_are_still_read():
    def reads(template):
        return CompletionReader(small_tokenizer(template, ["<|im_start|>", END]), ()).reads_calls

    assert reads(trl_template("qwen2_5").replace("You are Qwen", "You are someone"))
    assert not reads(trl_template("qwen2_5").replace("tool_call>", "invoke>"))


def test_an_endpoint_is_shown_the_turns_as_messages(judge):
    mine, theirs = (play(texts, answers=2)[:1] for texts in ([written_call("count", number=1) + END, "2" + END], [END]))
    with chat_server(lambda quoted: by_letters({key: str(value) for key, value in quoted.items()})) as server:
        opened, quoted = judge(server.judge), []
        server.reply = lambda one: quoted.append(one) or "[[TIE]]"
        opened.compare(mine, theirs)
    (seen,) = (one for one in quoted if len(one["answer_a"]) == 3)
    assert seen["answer_a"][1:] == [
        {"role": "tool", "name": "count", "content": "2"},
        {"role": "assistant", "content": "2"},
    ]
    assert len(seen["tools"]) == 2
