import gc
import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from detalign.cli.model_options import parse_judge
from detalign.common.errors import DetalignError, InputError
from detalign.config.judge import JudgeSettings
from tests.support.data import user
from tests.support.judging import KEY, LETTERS, wins
from tests.support.models import save_tiny_model


@pytest.fixture
def function(tmp_path, judge):
    def write(code):
        (tmp_path / "rewards.py").write_text(code)
        return judge(f"{tmp_path}/rewards.py:reward")

    return write


@pytest.mark.parametrize(
    ("given", "kind"),
    [
        *[(name, "reward_model") for name in ("runs/rm", "experiment:12", "trial:3", "org/model")],
        *[(name, "function") for name in ("my rewards.py:name", "trl.rewards:accuracy_reward")],
        ("{endpoint: 'http://127.0.0.1:1/v1', model: m}", "endpoint"),
    ],
)
def test_short_forms(given, kind):
    assert JudgeSettings(**parse_judge(given)).kind == kind


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("rewards.py", "names no function"),
        ("http://127.0.0.1:1/v1", "name of its model"),
        ("{function: 'a.py:f', reward_model: b}", "exactly one"),
        ("{reward_model: b, rubric: r.txt}", "`rubric` has no effect"),
        (f"{{endpoint: 'http://127.0.0.1:1/v1?key={KEY}', model: m}}", "OPENAI_API_KEY"),
        (f"{{endpoint: 'http://127.0.0.1:1/v1', model: m, api_key: {KEY}}}", "OPENAI_API_KEY"),
        (f"{{endpoint: 'http://127.0.0.1:1/v1', model: m, api_key_env: {KEY}}}", "not the name of a variable"),
        (f"{{endpoint: 'http://:{KEY}@127.0.0.1:1/v1', model: m}}", "no credentials"),
        (f"{{endpoint: 'http://me:{KEY}/@127.0.0.1:1/v1', model: m}}", "no credentials"),
        ("[]", "exactly one"),
        ("['a.py:f', [b, c]]", "another list"),
        ("['a.py:f', {endpoint: 'http://127.0.0.1:1/v1', model: m}]", "gives no score"),
        ("[{function: 'a.py:f', weight: 0}]", "every `weight` is 0"),
        ("[{function: 'a.py:f', wieght: 2}]", "Did you mean `weight`"),
        ("{function: 'a.py:f', weight: 2}", "in a list"),
    ],
)
def test_settings_that_are_refused(given, message):
    with pytest.raises(InputError, match=message) as caught:
        parse_judge(given)
    assert KEY not in str(caught.value)


def test_a_function_is_called_as_trl_calls_it(function, responses, tmp_path):
    judge = function(
        "import json\n"
        "def reward(trainer_state, log_metric, log_extra, **given):\n"
        "    assert trainer_state.global_step == trainer_state.max_steps > 0\n"
        "    log_metric('a', 1), log_extra('b', given['prompts'])\n"
        f"    print(json.dumps(given), file=open({str(tmp_path / 'calls')!r}, 'a'))\n"
        "    return [len(ids) for ids in given['completion_ids']]\n"
    )
    assert judge.score(responses("a", "bc")) == [1, 2] * 4
    text, chat = map(json.loads, (tmp_path / "calls").read_text().splitlines())
    assert (text["prompts"][1], text["completions"][1], text["solution"]) == ("Question 1?", "bc", list(range(7)))
    assert chat == {
        "prompts": [[user("Hi")]],
        "completions": [[{"role": "assistant", "content": "bc"}]],
        "completion_ids": [[98, 99]],
        "solution": [None],
        "topic": ["t"],
    }


def test_trls_own_rewards_and_an_async_function_work(judge, function, responses):
    chat = responses("<think>a</think>b")[-1:] + responses("b")[-1:]
    assert judge("trl.rewards:think_format_reward").score(chat) == [1, 0]
    assert function("async def reward(completions):\n    return [True for _ in completions]").score(chat) == [1, 1]


def test_no_score_is_not_a_tie(function, responses):
    judge = function(
        "def reward(completions):\n    return [{'n': None, 'f': float('nan')}.get(c, len(c)) for c in completions]"
    )
    mine, theirs = responses("abc", "a", "xy", "n", "f", "ab", "n")[:7], responses(*["ab"] * 6, "n")[:7]
    assert wins(judge.compare(mine, theirs)) == [1, 0, 0.5, None, None, 0.5, None]
    with pytest.raises(InputError, match="no score to any of 7"):
        judge.prepare(responses("n")[:7])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[1 / (n - 5) for n in solution]", r"ZeroDivisionError.*rewards.py line 2.*line 6: 'Question 5\?'"),
        ("[1.0 for n in solution if n != 3]", r"6 scores for 7 answers.*line 4: 'Question 3\?'"),
        ("[1.0]", "1 scores for 7 answers.*Question"),
        ("1.0", "must return a list"),
        ("['good' for n in solution]", "returned 'good'"),
    ],
)
def test_a_failing_function_is_named_with_the_prompt(function, responses, body, message):
    with pytest.raises(DetalignError, match=f"rewards.py:reward.*{message}"):
        function(f"def reward(solution, **_):\n    return {body}").score(responses("a")[:7])


def test_a_function_that_needs_a_column_that_is_not_there_is_bad_input(function, responses):
    with pytest.raises(InputError, match=r"needs `order_no`.*The columns are: .*solution"):
        function("def reward(completions, order_no, **_): ...").score(responses("a"))
    assert function("def reward(completions, order_no=2):\n    return [order_no]").score(responses("a")[:1]) == [2]


@pytest.mark.parametrize(
    ("code", "message"),
    [("def rewards(): ...", "Did you mean `rewards`"), ("import nowhere", "nowhere"), ("def (", "SyntaxError")],
)
def test_a_function_that_cannot_be_loaded(function, code, message):
    with pytest.raises(InputError, match=message):
        function(code)


def test_a_reward_model_scores_as_transformers_does_and_is_then_freed(judge, responses, tmp_path):
    folder = save_tiny_model(tmp_path / "rm", tokenizer_name=None, pad_token_id=0)
    with pytest.raises(InputError, match=r"Cannot load the judge.*no reward head"):
        judge(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    model.save_pretrained(folder)
    tokenizer, given = AutoTokenizer.from_pretrained(folder), responses("It is two.", "", "what is one")
    conversations = [[*r.prompt.messages, {"role": "assistant", "content": r.completion.text}] for r in given]
    with torch.no_grad():
        expected = [float(model(**tokenizer.apply_chat_template(c, return_tensors="pt")).logits) for c in conversations]

    def alive():
        return sum(type(one) is type(model) for one in gc.get_objects())

    opened, before = judge(folder), alive()
    assert opened.score(given) == pytest.approx(expected, abs=1e-5)
    assert alive() <= before


def test_an_answer_beyond_a_reward_models_context_is_unjudged_in_a_list_too(judge, responses, tmp_path, capsys):
    folder = save_tiny_model(tmp_path / "rm", tokenizer_name=None, max_position_embeddings=256)
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(folder)
    long = "one " * 300
    mine, theirs = responses(long + "two", long, "two")[:3], responses(long + "is", "one", "two")[:3]
    for given in (folder, [folder, LETTERS]):
        found = judge(given).compare(mine, theirs)
        assert wins(found) == [None, None, 0.5] and found[1].score is None and found[1].baseline_score is not None
        assert capsys.readouterr().err.count("more tokens than") == 1


SHARED_LIMIT = """
import asyncio

LIMIT = asyncio.Semaphore(1)  # like a client, it belongs to the loop that first waits for it

async def _one():
    async with LIMIT:
        await asyncio.sleep(0)
    return 1

async def reward(completions):
    if "exit" in completions:
        raise SystemExit(0)
    return await asyncio.gather(*(_one() for _ in completions))
"""


def test_an_async_function_keeps_its_loop_from_call_to_call(function, responses):
    judge = function(SHARED_LIMIT)
    assert judge.score(responses("a")[:3]) == judge.score(responses("b")[:3]) == [1] * 3
    with pytest.raises(DetalignError, match="raised SystemExit"):
        judge.score(responses("exit")[:1])
    assert judge.score(responses("c")[:3]) == [1] * 3
