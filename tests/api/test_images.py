"""Images wherever a prompt goes: the commands, the judges and the pages."""

import base64
import html
import io
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image as pillow
from typer.testing import CliRunner

import detalign
from detalign.cli.main import app
from detalign.data.images.image import Image
from detalign.runtime.storage.run_folder import TrialFolder
from tests.support.data import prepared, user, write_rows
from tests.support.families import open_published
from tests.support.images import as_url, files_in, png, tokenizer_in, write_images
from tests.support.judging import completion
from tests.support.plain import run_trial_here
from tests.support.runs import run_experiment
from tests.support.vision import random_image, save_seeing_model

SHORT = {"max_new_tokens": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_seeing_model(tmp_path_factory.mktemp("seeing"), "SmolVLM")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "data", 12)
    rows = [{"prompt": "What?", "image": f"{n}.png", "chosen": f"one {n}", "rejected": "two"} for n in range(12)]
    write_rows(tmp_path / "data/pairs.jsonl", [*rows, {"prompt": "Text", "chosen": "one", "rejected": "two"}])


def corner(picture):
    return picture.getpixel((0, 0))[0]


def by_corner(images, completion_ids):
    return [sum(map(corner, own)) * 1000 + sum(ids) for own, ids in zip(images, completion_ids, strict=True)]


def thumbnail(seed):
    return Image.of_bytes(png(seed)).thumbnail()


def test_generate_answers_about_images_as_plain_transformers_does(model):
    processor = transformers.AutoProcessor.from_pretrained(model)
    parts = [{"type": "image", "image": random_image(seed)} for seed in (0, 1)] + [{"type": "text", "text": "What?"}]
    inputs = processor.apply_chat_template(
        [user(parts)], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    with torch.no_grad():
        ids = transformers.AutoModelForImageTextToText.from_pretrained(model).generate(**inputs, max_new_tokens=8)
    expected = processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    for images in (["data/0.png", Path("data/1.png")], [random_image(0), png(1)]):
        assert detalign.generate(model, "What?", images=images, max_new_tokens=8) == [expected]
    assert detalign.generate(model, "What?", images=random_image(2), max_new_tokens=8) != [expected]
    command = ["generate", str(model), "--prompt", "What?", "--max-new-tokens", "1", "--image", "data/0.png"]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0


def test_an_address_given_with_a_prompt_is_fetched_each_time(model, monkeypatch):
    files = [png(2), png(0)]
    monkeypatch.setattr("detalign.data.images.finding._fetch", lambda _: files.pop())
    for _ in range(2):
        detalign.generate(model, "What?", images="https://example.com/now.png", fetch_images=True, max_new_tokens=1)
    assert not files


def test_generate_refuses_images_that_it_cannot_show(model, tiny_llama):
    for name, prompt, images, message in [
        (model, "What?", "gone.png", "`--image`: the image gone.png is missing.$"),
        (model, "<image> or <image>?", "data/0.png", r"`--prompt`: it has 2 <image>"),
        (tiny_llama, "What?", "data/0.png", "cannot see"),
    ]:
        with pytest.raises(detalign.InputError, match=message):
            detalign.generate(name, prompt, images=images)
    with pytest.raises(detalign.InputError, match="`--image` is for `--prompt`"):
        detalign.generate(model, data=["What?"], images="data/0.png")


def test_a_file_of_answers_keeps_its_images_and_trains_as_it_is(model):
    rows = [{"prompt": "What?", "photo": photo} for photo in ("data/0.png", random_image(1), None)]
    given = {}

    def judge(images, completion_ids, prompts, photo):
        given.update(prompts=prompts, photos=[one and corner(one) for one in photo])
        return by_corner(images, completion_ids)

    options = {"columns": {"images": "photo"}, "judge": judge, "answers": 2, **SHORT}
    found = detalign.generate(model, data=rows, output="answers.jsonl", **options)
    corners = [corner(random_image(0)), corner(random_image(1)), None]
    assert given == {"prompts": ["What?"] * 6, "photos": [one for one in corners for _ in range(2)]}
    assert [row["scores"][0] // 1000 >= (one or 0) for row, one in zip(found, corners, strict=True)] == [True] * 3
    assert found[0]["images"] == ["data/0.png"] and "photo" not in found[1] and "images" not in found[2]

    trained = prepared("answers.jsonl", tokenizer=tokenizer_in(model)).train
    shown = [[corner(Image.of_bytes(file).decode()) for file in files_in(one.prompt)] for one in trained]
    assert shown == [corners[:1], corners[1:2], []]

    Path("data/0.png").write_bytes(png(5))
    with pytest.raises(detalign.InputError, match="data changed since"):
        detalign.generate(model, data=rows, output="answers.jsonl", **options)


@pytest.mark.slow
def test_a_reward_model_scores_and_judges_with_the_image(model):
    values = {
        "model_name": str(save_seeing_model("gemma", "Gemma 3")),
        "datasets": ["data/pairs.jsonl"],
        "training_args": {"max_steps": 1},
    }
    run_trial_here(values, Path("rm"), "rm")
    reward = TrialFolder(Path("rm")).model
    rows = [{"prompt": "What?", "response": "one", "image": f"{n}.png"} for n in (0, 1, 0)]
    scores = [row["score"] for row in detalign.score(reward, rows, image_root="data")]
    assert scores[0] == pytest.approx(scores[2], abs=1e-6) and abs(scores[0] - scores[1]) > 1e-5

    judged = detalign.generate(model, data="data/pairs.jsonl", output="answers.jsonl", judge=reward, **SHORT)
    Path("elsewhere").mkdir()
    again = detalign.score(reward, "answers.jsonl", "elsewhere/scored.jsonl")
    for first, second in zip(judged, again, strict=True):
        assert second["scores"] in ([None], pytest.approx(first["scores"], abs=1e-4))
    assert again[0]["images"] == [str(Path("data/0.png").absolute())]

    blind = shutil.copytree(reward, "blind", ignore=shutil.ignore_patterns("*processor_config.json", "detalign*"))
    with pytest.raises(detalign.InputError, match=r"The judge blind cannot read data/pairs.jsonl line 1: .*cannot see"):
        detalign.generate(model, data="data/pairs.jsonl", judge=blind, **SHORT)


class Endpoint(BaseHTTPRequestHandler):
    """It prefers the answer that names the image's colour, or else the first. A blind one takes all for red."""

    def do_POST(self):
        content = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        text, *parts = content if isinstance(content, list) else [{"text": content}]
        files = (base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts)
        pictures = [np.asarray(pillow.open(io.BytesIO(file))).astype(int) for file in files]
        self.server.pictures += pictures
        colour = "blue" if self.server.sees and pictures and pictures[0][0, 0, 2] > 200 else "red"
        self.send_response(200)
        self.end_headers()
        verdict = "[[B]]" if colour in json.loads(text["text"])["answer_b"] else "[[A]]"
        self.wfile.write(json.dumps(completion(verdict)).encode())

    def log_message(self, *_):
        pass


def test_an_endpoint_is_sent_the_images_and_must_see_them(model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        judge = {"endpoint": f"http://127.0.0.1:{server.server_port}/v1", "model": "judge"}

        def shown(seed, sees=True):
            server.sees, server.pictures = sees, []
            rows = [{"prompt": "What?", "image": as_url(png(seed))}]
            detalign.generate(model, data=rows, judge=judge, answers=2, **SHORT)
            return [abs(one - np.asarray(random_image(seed))).mean() for one in server.pictures if len(one) == 24]

        try:
            with pytest.raises(detalign.InputError, match=r"line 1 has an image, and the judge .* does not see"):
                shown(0, sees=False)
            assert len(differences := shown(0)) == 2 and max(differences) < 5
            assert not shown(0)  # its verdicts are kept
            assert len(shown(1)) == 2
        finally:
            server.shutdown()


def test_evals_page_shows_each_prompts_images(model):
    for baseline in (save_seeing_model("other", "SmolVLM", num_hidden_layers=1), None):
        options = {"baseline": baseline, "judge": by_corner, "output": "eval.html", **SHORT}
        detalign.evaluate(model, "data/pairs.jsonl", **options)
        page = html.unescape(Path("eval.html").read_text())
        assert sum(f'<img src="{thumbnail(seed)}"' in page for seed in range(12)) >= 5


@pytest.mark.slow
def test_a_runs_report_has_thumbnails(model):
    values = {"model_name": model, "datasets": ["data/pairs.jsonl"], "eval_fraction": 0.3, "sample_max_new_tokens": 2}
    values |= {"training_args": {"max_steps": 1, "per_device_train_batch_size": 2}}
    trial = run_experiment(Path("run"), values, report=True).trial(1)
    page = html.unescape(Path("run/report.html").read_text())
    for name, key in (("samples.json", "samples"), ("worst.json", "pairs")):
        kept = json.loads((trial.model / "artifacts" / name).read_text())[key]
        shown = [url for one in kept for url in one.get("thumbnails", ())]
        assert shown and set(shown) <= set(map(thumbnail, range(12))) and all(url in page for url in shown)
    assert "12 examples have images" in page
    predicted = map(json.loads, (trial.model / "artifacts/predictions.jsonl").read_text().splitlines())
    hashes = {one for row in predicted for one in row.get("images", ())}
    assert hashes and hashes <= {Image.of_bytes(png(seed)).sha256[:16] for seed in range(12)}


@pytest.mark.slow
def test_eval_shows_the_start_each_image_as_the_trial_did(model):
    values = {"model_name": str(model), "datasets": ["data/pairs.jsonl"], "eval_fraction": 0, "samples": 0}
    values |= {"processor_kwargs": {"do_image_splitting": False}}
    run_trial_here(values | {"training_args": {"max_steps": 1, "learning_rate": 1e-12}}, Path("trial"))
    rows = [{"prompt": "Which?", "image": png(seed)} for seed in range(10, 18)]  # two were trained on
    [found] = detalign.evaluate(TrialFolder(Path("trial")).model, rows, judge=by_corner, max_new_tokens=8).models
    assert found.metrics["eval_win_rate"] == 0.5 and found.flags == ["unchanged"]
    assert found.metrics["eval_kl"] < 1e-8
    assert "2 other prompts are left out" in " ".join(found.verdict)


@pytest.mark.slow
def test_a_changed_image_stops_a_resume(model):
    values = {"model_name": str(model), "datasets": ["data/pairs.jsonl"], "eval_fraction": 0, "samples": 0}
    run_trial_here(values | {"training_args": {"max_steps": 1}}, Path("trial"))
    Path("data/0.png").write_bytes(png(20))
    with pytest.raises(detalign.InputError, match=r"Cannot resume.*data"):
        run_trial_here(values | {"training_args": {"max_steps": 2}}, Path("trial"))


def test_an_adapter_that_was_saved_with_only_a_tokenizer_sees_through_its_bases_processor(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(open_published(model), config).save_pretrained("adapter")
    asked = {"data": [{"prompt": "Which?", "image": png(0)}], "temperature": 0, **SHORT}
    expected = detalign.generate("adapter", **asked)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained("adapter")
    assert detalign.generate("adapter", **asked)[0]["responses"] == expected[0]["responses"]
    values = {"model_name": "adapter", "datasets": ["data/pairs.jsonl"], "lora": {}, "samples": 0}
    run_trial_here(values | {"training_args": {"max_steps": 1}}, Path("trial"))
    assert transformers.AutoProcessor.from_pretrained(TrialFolder(Path("trial")).model).image_processor
