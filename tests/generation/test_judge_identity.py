"""Two judges have one identity exactly if they have the same content."""

import functools
import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from detalign.api.arguments import judge_settings
from detalign.config.sections import Source
from detalign.data.prompts import read_prompts
from detalign.evaluation.judge_checks import JudgeHistory, agreement
from detalign.generation.completion import Completion
from detalign.generation.judges import open_judge
from detalign.generation.judges.base import Response
from detalign.generation.judges.identity import judge_identity
from detalign.runtime.storage.cache import list_entries
from tests.support.data import write_rows
from tests.support.images import write_images
from tests.support.models import save_tiny_model
from tests.support.vision import save_seeing_model

FILES = {
    "rewards.py": "import helpers\ndef reward(completions):\n    from lazy.late import more\n"
    "    return [helpers.BASE + more for _ in completions]\ndef other(completions): ...\n",
    "helpers.py": "import json\nfrom deeper import BASE\n",
    "deeper.py": "BASE = 1\n",
    "lazy/late.py": "from .last import more\n",
    "lazy/last.py": "more = 10\n",
    "unrelated.py": "",
}


def identity(judge):
    return judge_identity(judge_settings(judge), Path("cache"))


def write(folder, **changes):
    for name, text in (FILES | changes).items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return f"{folder}/rewards.py:reward"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.parametrize("file", FILES)
def test_a_function_is_its_file_and_the_modules_that_it_leads_to(file):
    before = identity(write("a"))
    assert identity(write("a", **{file: FILES[file] + "\n# only a comment\n"})) == before
    assert (identity(write("a", **{file: FILES[file] + "edited = 1\n"})) == before) == (file == "unrelated.py")


def test_a_function_that_is_moved_or_renamed_is_the_same(judge):
    before = identity(write("a"))
    Path("a/rewards.py").rename("a/renamed.py")
    assert judge(f"{shutil.move('a', 'b')}/renamed.py:reward").identity == before != identity("b/renamed.py:other")


def test_a_module_in_a_folder_that_the_file_adds_to_the_path_counts():
    code = "import sys, pathlib\nsys.path.append(str(pathlib.Path(__file__).parents[1] / 'lib'))\nimport far\n"
    found = [identity(write("a", **{"rewards.py": code + "reward = 1", "../lib/far.py": x})) for x in ("1", "2")]
    assert found[0] != found[1]


def test_each_folder_has_its_own_helpers_and_an_edit_is_seen_in_one_process(judge, responses):
    first, second = judge(write("a")), judge(write("b", **{"deeper.py": "BASE = 2", "lazy/last.py": "more = 20"}))
    assert [one.score(responses("x")[:1]) for one in (first, second, first)] == [[11], [22], [11]]
    assert judge(write("a", **{"deeper.py": "BASE = 3\n"})).score(responses("x")[:1]) == [13]


def test_an_imported_function_is_its_file_until_that_is_edited_behind_it(monkeypatch):
    Path("our_judges.py").write_text("def reward(completions):\n    return [1]\n")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        imported = importlib.import_module("our_judges").reward
        assert identity(imported) == identity("our_judges:reward") == identity("our_judges.py:reward")
        Path("our_judges.py").write_text("def reward(completions):\n    return [2]\n")
        assert identity(imported) != identity("our_judges.py:reward")
    finally:
        del sys.modules["our_judges"]


def test_a_callable_is_its_code_and_all_that_it_holds():
    class Weighs:
        def __init__(self, weight):
            self.layer = torch.nn.Linear(1, 1, bias=False)
            torch.nn.init.constant_(self.layer.weight, weight)

        def __call__(self, completions): ...

    def in_a_notebook(scale):
        exec(f"scale = {scale}\ndef helper(): return scale\ndef reward(completions): return [helper()]", cell := {})
        return cell["reward"]

    makers = [
        lambda n: lambda completions: [n],
        lambda n: lambda completions, words=frozenset({"a", "b", n}): [],
        lambda n: functools.partial(in_a_notebook(0), completions=n),
        lambda n: Weighs(n).__call__,
        lambda n: eval(f"lambda completions: [len(text) * {n} for text in completions]"),
        Weighs,
        in_a_notebook,
    ]
    first, again, other = ([identity(make(n)) for make in makers] for n in (1, 1, 2))
    assert first == again and len({*first, *other}) == 2 * len(makers)


def test_a_new_key_makes_no_new_callable(monkeypatch):
    found = set()
    for key in ("the-first-key", "the-second-key"):
        monkeypatch.setenv("OUR_API_KEY", key)
        found.add(identity(lambda completions, key=key: []))
    assert len(found) == 1


def test_an_endpoint_is_its_address_model_rubric_and_request():
    for name, text in {"a.txt": "Be brief.", "b.txt": "Be brief.\r\n", "c.txt": "Be long."}.items():
        Path(name).write_text(text)
    given = {"endpoint": "http://127.0.0.1:1/v1", "model": "m", "rubric": "a.txt", "request": {"api-key": "first-key"}}
    same = [{"rubric": "b.txt"}, {"timeout": 1}, {"api_key_env": "OURS"}, {"request": {"api-key": "second-key"}}]
    others = [{"rubric": "c.txt"}, {"model": "n"}, {"request": {"top_p": 0.5}}, {"endpoint": "http://127.0.0.1:2/v1"}]
    assert [change for change in same + others if identity(given | change) == identity(given)] == same


def test_a_list_is_its_parts_and_their_weights(judge):
    one, other = write("a"), "a/rewards.py:other"
    assert identity([one, other]) == identity([other, one]) == judge([one, other]).identity
    assert identity([one, other]) != identity([one, {"function": other, "weight": 2}])
    assert identity([one, {"function": other, "weight": 0}]) == identity(one)


def test_a_reward_model_is_its_weights_and_its_tokenizer(judge):
    folder = save_tiny_model("rm", tokenizer_name=None)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    model.save_pretrained(folder)
    opened = judge(shutil.copytree(folder, "copy"))
    assert opened.identity == identity(folder) and opened.source.weights.endswith("copy")
    template = Path("copy/chat_template.jinja")
    template.write_text(template.read_text() + " ")
    model.score.weight.data *= -1
    model.save_pretrained(folder)
    assert len({opened.identity, identity("copy"), identity(folder)}) == 3


def test_a_processors_settings_renew_the_cached_scores_of_images_and_make_no_new_judge(tmp_path):
    """A new judge could approve a model that was trained against the old one."""
    folder = Path(save_seeing_model("seeing", "Gemma 3"))
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["Gemma3ForSequenceClassification"], "id2label": {"0": "reward"}}
    (folder / "config.json").write_text(json.dumps(config))
    write_images(tmp_path, 8)

    def new_entries(rows):
        """Of the baseline's scores, and of the agreement with labels."""
        judge, before = open_judge(judge_settings(folder), tmp_path), len(list_entries(tmp_path))
        judge.score = lambda responses: [0.0] * len(responses)
        prompts = list(read_prompts(Source(path=write_rows(tmp_path / "rows.jsonl", rows)), None, tmp_path))
        judge.prepare([Response(prompt, Completion([], "Yes.", True)) for prompt in prompts])
        agreement(judge, JudgeHistory([], set()), prompts, [], None, AutoTokenizer.from_pretrained(folder), tmp_path)
        return len(list_entries(tmp_path)) - before

    text = [{"prompt": f"Is it {n}?"} for n in range(8)]
    seen = [row | {"image": f"{n}.png"} for n, row in enumerate(text)]
    before = identity(folder)
    assert list(map(new_entries, (text, seen, seen))) == [2, 2, 0]
    settings = json.loads((folder / "processor_config.json").read_text())
    settings["image_processor"]["image_mean"] = [0.1, 0.1, 0.1]
    (folder / "processor_config.json").write_text(json.dumps(settings))
    assert identity(folder) == before and list(map(new_entries, (text, seen))) == [0, 2]
