"""`generate` and `eval` with tools."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from typer.testing import CliRunner

import detalign
from detalign.api.arguments import judge_settings
from detalign.cli.main import app
from detalign.common.errors import InputError
from detalign.config.sections import Source
from detalign.data.prompts import read_prompts
from detalign.data.tokenize.tokenizer import CHATML
from detalign.generation.completion import Completion
from detalign.generation.generator import SampledTokens
from detalign.generation.judges import open_judge
from detalign.generation.judges.base import Response
from tests.support.data import prepared, trained, trl_template, write_rows
from tests.support.models import tiny_model
from tests.support.tools import noted, save_calling_model, write_code, written_call


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [save_calling_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1)]


@pytest.fixture
def given(tmp_path):
    file = write_code(tmp_path)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Go {n}.", "target": n % 3} for n in range(4)])
    options = {"tools": [f"{file}:double"], "max_turns": 3, "max_new_tokens": 900, "judge": f"{file}:judge"}
    return SimpleNamespace(file=file, data=data, options=options, output=tmp_path / "answers.jsonl")


def test_the_answer_file_trains_as_it_is_on_the_assistants_turns(models, given):
    flags = [
        "--tool",
        f"{given.file}:double",
        "--environment",
        f"{given.file}:Counter",
        "--judge",
        f"{given.file}:judge",
    ]
    command = ["generate", models[0], "--data", given.data, "--output", str(given.output), "--answers", "4"]
    result = CliRunner().invoke(app, [*command, *flags, "--max-new-tokens", "900"], catch_exceptions=False)
    assert result.exit_code == 0
    rows = list(map(json.loads, given.output.read_text().splitlines()))
    assert rows[1]["prompt"] == [{"role": "user", "content": "Go 1. Stop at 1."}]
    assert [tool["function"]["name"] for tool in rows[1]["tools"]] == ["double", "step"]
    (seen,) = noted(given.file, "seen")
    answers = [answer for row in rows for answer in row["responses"]]
    assert {answer[-1].pop("loss_weight", None) for answer in answers} == {0, None} and answers == seen["completions"]
    steps = [sum(message.get("name") == "step" for message in answer) for answer in seen["completions"]]
    own = [len(answer) + sum(ids) % 3 for answer, ids in zip(seen["completions"], seen["ids"], strict=True)]
    assert seen["counts"] == steps and any(steps)
    assert [score for row in rows for score in row["scores"]] == [
        own[at] - abs(steps[at] - at // 4 % 3) for at in range(16)
    ]

    tokenizer = AutoTokenizer.from_pretrained(models[0])
    examples = prepared([str(given.output)], "sft", tokenizer).train
    wholes = [tokenizer.decode([*examples[at].prompt, *examples[at].answers[0].ids]) for at in range(len(examples))]
    assert any("</tool_response>" in whole for whole in wholes) and all("Doubles a number" in one for one in wholes)
    for at, whole in enumerate(wholes):
        said = [turn.partition("<|im_end|>")[0] + "<|im_end|>" for turn in whole.split("<|im_start|>assistant\n")[1:]]
        assert trained(examples[at], tokenizer) == "".join(said)


def test_a_changed_judge_scores_again_without_the_tools_and_changed_tools_are_refused(models, given, tmp_path):
    (judge := tmp_path / "judge.py").write_text("def turns(completions):\n    return [0 for one in completions]\n")
    options = given.options | {"judge": f"{judge}:turns", "data": given.data, "output": given.output, "answers": 3}
    detalign.generate(models[0], **options)
    assert noted(given.file, "calls")
    judge.write_text(judge.read_text().replace("[0", "[len(one)"))
    rows = detalign.generate(models[0], **options)
    assert all(row["scores"] == list(map(len, row["responses"])) for row in rows) and not noted(given.file, "calls")
    given.file.write_text(given.file.read_text().replace("2 * number", "3 * number"))
    with pytest.raises(InputError, match="the tools changed since"):
        detalign.generate(models[0], **options)
    with pytest.raises(InputError, match="different observations"):
        detalign.generate(models[0], data=given.data, environment=f"{given.file}:Restless", answers=2)


def test_eval_gives_both_models_the_tools_and_keeps_the_baselines_answers_while_they_hold(
    models, given, monkeypatch, capfd
):
    def evaluated():
        found = detalign.evaluate(models[1], given.data, baseline=models[0], answers=2, **given.options)
        return found.as_json(), noted(given.file, "seen"), "Answering with the baseline" in capfd.readouterr().err

    given.file.write_text(given.file.read_text().replace("2 * number", "int(os.environ['FACTOR']) * number"))
    monkeypatch.setenv("FACTOR", "2")
    first, seen, sampled = evaluated()
    assert first["baseline"]["metrics"]["eval_tool_calls"] > 0 < first["models"][0]["metrics"]["eval_tool_calls"]
    assert first["models"][0]["metrics"]["eval_kl"] > 0 and sampled
    assert evaluated() == (first, seen, False)
    monkeypatch.setenv("FACTOR", "3")
    _, (of_baseline, *_), sampled = evaluated()
    assert sampled and any(
        {"role": "tool", "name": "double", "content": "12"} in one for one in of_baseline["completions"]
    )


def test_an_environments_own_reward_judges_and_a_model_ties_with_itself(models, given):
    options = {"environment": f"{given.file}:Lottery", "max_turns": 2, "max_new_tokens": 400}
    (found,) = detalign.evaluate(models[0], given.data, baseline=models[0], **options).models
    assert found.metrics["eval_win_rate"] == 0.5 and found.metrics["eval_score"] < 0


@pytest.mark.parametrize("template", [trl_template("qwen2_5"), CHATML], ids=["with tools", "without"])
def test_a_reward_model_reads_every_turn(models, given, tmp_path, template):
    tokenizer = AutoTokenizer.from_pretrained(models[0], chat_template=template)
    tokenizer.chat_template, tokenizer.pad_token = template, "<s>"
    config = tiny_model("qwen2", len(tokenizer), num_labels=1, pad_token_id=tokenizer.pad_token_id).config
    (model := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path / "rm")
    tokenizer.save_pretrained(tmp_path / "rm")
    rows = detalign.generate(models[0], data=given.data, answers=4, **given.options | {"judge": tmp_path / "rm"})
    answers = [(row, *one) for row in rows for one in zip(row["responses"], row["scores"], strict=True)]
    row, messages, score = next(one for one in answers if len(one[1]) == 3 and "tool_calls" not in one[1][-1])
    if template == CHATML:
        call, result, last = messages
        parts = [call["content"], json.dumps(call["tool_calls"][0]["function"])]
        text = "\n".join(filter(None, parts)) + f"\n\n[Result of {result['name']}]\n{result['content']}\n\n"
        messages = [{"role": "assistant", "content": text + last["content"]}]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "rm")  # beside Qwen2's config it splits text as Qwen2's does
    ids = tokenizer.apply_chat_template(row["prompt"] + messages, tools=row["tools"], return_dict=False)
    assert score == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)

    def after_a_call(number):
        call = {"type": "function", "function": {"name": "double", "arguments": {"number": number}}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {"prompt": [*row["prompt"], called, {"role": "tool", "name": "double", "content": "2"}]}

    prompts = read_prompts(Source(path=write_rows(tmp_path / "calls.jsonl", map(after_a_call, (1, 7)))), None, tmp_path)
    judge = open_judge(judge_settings(tmp_path / "rm"), tmp_path)
    first, second = judge.score([Response(prompt, Completion([], "It is 2.", True)) for prompt in prompts])
    assert abs(first - second) > 1e-6, "it did not read the prompt's own call"


@pytest.mark.slow
def test_later_turns_still_see_the_prompts_image(given, tmp_path, monkeypatch):
    from detalign.data.images.ids import images_in
    from detalign.generation.sampler import Sampler
    from tests.support.vision import random_image, save_seeing_model

    folder = save_seeing_model(tmp_path / "model", "Qwen3-VL")
    (folder / "chat_template.jinja").write_text(trl_template("qwen3_vl"))
    tokenizer, sample, shown = AutoTokenizer.from_pretrained(folder), Sampler.sample, []

    def calling(self, prompts, sampling, *others):
        shown.append(len(images_in(prompts[0])))
        sample(self, prompts, sampling.but(max_new_tokens=1), *others)
        return [[SampledTokens(tokenizer.encode(written_call("double", number=4) + "<|im_end|>"))]]

    monkeypatch.setattr(Sampler, "sample", calling)
    random_image(0).save(tmp_path / "a.png")
    data = [{"prompt": "Look.", "image": str(tmp_path / "a.png"), "target": 1}]
    options = given.options | {"max_turns": 2, "environment": f"{given.file}:Counter"}
    (row,) = detalign.generate(folder, data=data, **options)
    assert shown == [1, 1] and row["responses"][0][1]["content"] == "8" and row["images"]
