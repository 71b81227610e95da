"""Images in the layouts that people have, and all that can be wrong with them."""

import base64
import csv
import http.server
import io
import json
import os
import shutil
import struct
import threading
import zlib

import numpy as np
import pytest

from detalign.common.errors import InputError
from detalign.config.sections import Source
from detalign.data.images.finding import ImageFinder, downloads_of, unwrapped
from detalign.data.images.ids import has_images
from detalign.data.images.image import Image
from detalign.data.read.part import Part
from detalign.data.report.display import show_examples
from detalign.data.report.dump import write_dump
from detalign.data.splits.set_aside import set_aside
from detalign.data.training_prompts import training_prompts
from detalign.methods.losses.mismatch import Mismatched
from tests.support.data import assistant, prepared, read, user, write_rows
from tests.support.images import as_url, files_in, png, read_seeing, said, seeing_tokenizer, write_images
from tests.support.vision import random_image

SLOT, WHY = {"type": "image"}, {"type": "text", "text": "Why?"}
SIDES = {"chosen": "Yes", "rejected": "No"}
A, B = png(0), png(1)
BASE64 = base64.b64encode(A).decode()


@pytest.fixture(autouse=True)
def images(tmp_path):
    write_images(tmp_path, 4)


def asking(*content, **more):
    return {"prompt": [user(list(content))], **SIDES, **more}


def pair(image, prompt="Why?"):
    return {"prompt": prompt, "image": image, **SIDES}


def write_parquet(path, rows, **features):
    import datasets

    table = datasets.Dataset.from_list(rows)
    for name, feature in features.items():
        table = table.cast_column(name, feature)
    table.to_parquet(path)
    return path


LAYOUTS = {
    "TRL": asking(SLOT | {"text": None, "index": 0}, WHY, images=["0.png"]),
    "TRL with no placeholder": pair("0.png"),
    "TRL with whole conversations": {
        "images": ["0.png"],
        **{side: [user([SLOT, WHY]), assistant(text)] for side, text in SIDES.items()},
    },
    "LLaMA-Factory": {
        "conversations": [{"from": "human", "value": "<image>Why?"}],
        **{side: {"from": "gpt", "value": text} for side, text in SIDES.items()},
        "images": ["0.png"],
    },
    "Alpaca": {"instruction": "<image>Why?", "images": ["./0.png"], **SIDES},
    "OpenAI": {
        "input": {"messages": [user([{"type": "image_url", "image_url": {"url": as_url(A), "detail": "low"}}, WHY])]},
        "preferred_output": [assistant("Yes")],
        "non_preferred_output": [assistant("No")],
    },
    "OpenAI's responses": asking({"type": "input_image", "image_url": as_url(A)}, WHY),
    "Qwen": asking({"type": "image", "image": "0.png"}, WHY),
    "a column that repeats the parts": asking({"type": "image", "path": "0.png"}, WHY, images=["0.png"]),
    "Anthropic": asking({"type": "image", "source": {"type": "base64", "data": BASE64}}, WHY),
    "Bedrock": asking({"image": {"format": "png", "source": {"bytes": BASE64}}}, WHY),
    "Vertex": asking({"inlineData": {"mimeType": "image/png", "data": BASE64}}, WHY),
    "Ollama": {"prompt": [user("Why?", images=[BASE64])], **SIDES},
    "an address beside the image": pair("0.png") | {"image_url": "https://example.com/0.png"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_example_also_once_it_is_split(tmp_path, layout):
    rows = [LAYOUTS[layout], {"prompt": "Text", **SIDES}]
    data = read_seeing(tmp_path, rows)
    assert [said(one.prompt) for one in data.train] == ["user:@Why?|assistant:", "user:Text|assistant:"]
    assert [files_in(one.prompt) for one in data.train] == [[A], []]
    assert type(data.train[1].prompt) is np.ndarray
    assert not data.report.sources[0]["unused_keys"]

    files = [tmp_path / "elsewhere" / name for name in ("a.jsonl", "b.jsonl")]
    files[0].parent.mkdir()
    set_aside(Source(path=str(tmp_path / "rows.jsonl")), *files, 0.5)
    again = prepared(list(map(str, files)), tokenizer=seeing_tokenizer())
    assert {one.prompt.tobytes() for one in again.train} == {one.prompt.tobytes() for one in data.train}


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet_with_the_images_inside(tmp_path, streaming):
    import datasets

    rows = [
        {"ds_name": "RLAIF-V", "image": image and {"bytes": image, "path": "gone.jpg"}, "question": "Why?", **SIDES}
        for image in (A, None, B, A)
    ]
    path = write_parquet(tmp_path / "rows.parquet", rows, image=datasets.Image())
    data = read_seeing(tmp_path, path, source={"streaming": streaming}, shuffle=False, training_args={"max_steps": 1})
    examples = next(data.train.steps(4, 0, 1, 0))[0] if streaming else list(data.train)
    assert [files_in(one.prompt) for one in examples] == [[A], [], [B], [A]]
    assert data.report.images == {"examples": 3, "distinct": 2, "median": 12, "most": 12}
    assert data.report.repeats == 1


def test_prompts_to_sample_from_keep_images_that_were_bytes(tmp_path):
    rows = [{"query": "Why?", "picture": [{"bytes": one} for one in images]} for images in ([A, B], [B], [])]
    path, columns = write_parquet(tmp_path / "rows.parquet", rows), {"prompt": "query", "images": "picture"}
    data = read_seeing(tmp_path, path, source={"columns": columns}, on_policy={"judge": "a.py:b"})
    found = training_prompts(data.source_splits, "train", seeing_tokenizer(), tmp_path / "cache")
    prompts = [found.prompt(index) for index in range(3)]
    assert [[image.read() for image in one.images] for one in prompts] == [[A, B], [B], []]
    assert [files_in(one.prompt) for one in found] == [[A, B], [B], []]
    assert len({one.key for one in prompts}) == 3


def test_a_spreadsheet_lists_paths_as_text_and_an_image_may_be_the_whole_question(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        rows = [["<image> or <image>?", "['1.png', '0.png']", "Yes"], ["", "0.png", "A"], ["An <image> tag", "", "B"]]
        csv.writer(file).writerows([["Prompt", "Images", "Response"], *rows])
    data = read_seeing(tmp_path, tmp_path / "rows.csv", "sft")
    assert [said(one.prompt)[5:-11] for one in data.train] == ["@ or @?", "@", "An <image> tag"]
    assert files_in(data.train[0].prompt) == [B, A]
    assert "stays text" in str(data.report.findings) and "with no text" in str(data.report.findings)


def test_a_name_is_found_however_its_accents_are_written(tmp_path):
    (tmp_path / "cafe\u0301.png").write_bytes(B)
    assert files_in(read_seeing(tmp_path, [pair("caf\u00e9.png")]).train[0].prompt) == [B]


def test_a_folder_of_data_may_hold_more_images_than_files_of_rows(tmp_path):
    write_images(tmp_path / "set" / "images", 4)
    write_rows(tmp_path / "set" / "data" / "rows.jsonl", [pair("../images/1.png")])
    data = read_seeing(tmp_path, tmp_path / "set")
    assert files_in(data.train[0].prompt) == [B]
    assert not data.report.warnings


def test_equal_text_with_other_images_is_another_prompt(tmp_path):
    shutil.copy(tmp_path / "0.png", tmp_path / "copy.png")
    rows = [pair(name) for name in ("0.png", "copy.png", "1.png", "2.png")]
    data = read_seeing(tmp_path, rows, eval_fraction=0.5)
    train, held_out = ({files_in(one.prompt)[0] for one in split} for split in (data.train, data.eval))
    assert train and held_out and not train & held_out
    assert data.report.repeats == 1

    rated = [
        {"prompt": "Why?", "image": name, "response": text, "score": score}
        for name, text, score in [("0.png", "a", 2), ("1.png", "b", 4), ("copy.png", "c", 3), ("1.png", "d", 1)]
    ]
    pairs = [(files_in(one.prompt), said(one.answers[0].ids)[0]) for one in read_seeing(tmp_path, rated).train]
    assert pairs == [([A], "c"), ([B], "b")]

    kto = read_seeing(tmp_path, [pair("0.png"), pair("1.png") | {"chosen": "1", "rejected": "2"}], dpo_loss="kto")
    assert said(Mismatched(kto.train, 99)[1].answers[1].ids)[0] in "12"


def huge_png():
    """Only a header, so that decoding it would fail in another way."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    return A[:8] + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (pair("gone.png"), "gone.png is missing.*`image_root`"),
        (pair(as_url(A[:-40])), "an image is broken"),
        (pair(as_url(b"<html>")), "broken, or in none of the formats"),
        (pair(as_url(A)[:-3]), "not valid base64"),
        (pair(as_url(huge_png())), "more than 64,000,000 pixels"),
        (pair(as_url(png(0, 1000, 2))), "refuses an image of 1,000 by 2 pixels"),
        (pair(7), "must be a path"),
        (pair(["0.png", None]), "must be a path"),
        (pair("../0.png"), "is outside"),
        (pair("https://example.com/0.png?key=secret"), r"example.com/0.png is on the web.*`fetch_images"),
        (pair("s3://bucket/0.png"), "cannot be fetched"),
        (pair("0.png", "<image> or <image>?"), r"2 <image> in its prompt, and 1 image\(s\)"),
        (pair(["0.png", "1.png"], "<image>?"), r"1 <image> in its prompt, and 2 image\(s\)"),
        (asking(SLOT, WHY), r"1 part\(s\) of type `image`.* and 0 image"),
        (asking({"type": "image", "image": "0.png"}, images=["1.png"]), r"and 1 image\(s\) for them"),
        (pair("0.png", "<|image_pad|>"), "stands for one more"),
        (pair("0.png") | {"chosen": [assistant([{"type": "image", "image": "1.png"}])]}, "cannot learn to write"),
        (pair("0.png") | {"rejected_images": ["1.png"]}, "`rejected_images`, which this layout"),
        (pair("0.png") | {"videos": ["0.mp4"]}, "`videos`.*remove video and audio"),
        (asking({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "`input_audio`.*remove video and audio"),
        (asking({"inlineData": {"mimeType": "video/mp4", "data": "AAAA"}}), "remove video and audio"),
    ],
)
def test_bad_input_is_named_with_its_row(tmp_path, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl line 2: .*{message}"):
        read_seeing(tmp_path, [pair("0.png"), row])


def test_images_are_refused_where_they_would_be_lost(tmp_path):
    with pytest.raises(InputError, match=r"line 1: there is an image, and .* cannot see"):
        read(tmp_path, [pair("0.png")])
    for row in ({"text": "A pear."}, {"input_ids": [1, 2, 3]}):
        with pytest.raises(InputError, match=r"line 1: it has images in `image`"):
            read_seeing(tmp_path, [row | {"image": "0.png"}], "sft")
    with pytest.raises(InputError, match="rows of token ids cannot hold"):
        write_dump(tmp_path / "dump.jsonl", read_seeing(tmp_path, [pair("0.png")]).source_splits, "paired")
    assert not has_images(read(tmp_path, [pair("gone.png")], ignore="image").train[0].prompt)


def test_a_data_url_may_be_larger_than_a_row_of_text(tmp_path):
    large = A + bytes(7_000_000)
    assert files_in(read_seeing(tmp_path, [pair(as_url(large))]).train[0].prompt) == [large]


def test_a_changed_image_is_a_changed_input(tmp_path):
    def loaded(folder=tmp_path, **source):
        data = read_seeing(folder, [pair("0.png")], source=source)
        return data.train.fingerprint, data.source_splits[0].stored.key, data.train[0].prompt

    *first, prompt = loaded()
    os.utime(tmp_path / "0.png")
    assert list(loaded()[:2]) == first

    (tmp_path / "0.png").write_bytes(B)
    *second, changed = loaded()
    assert files_in(changed) == [B]
    assert second[0] != first[0]
    assert list(loaded()[:2]) == second
    with pytest.raises(InputError, match="has changed since it was first read"):
        files_in(prompt)

    write_images(tmp_path / "moved", 1)
    for same in (loaded(tmp_path / "moved"), loaded(image_root=str(tmp_path / "moved"))):
        assert (same[0], files_in(same[2])) == (first[0], [A])
    (tmp_path / "0.png").unlink()
    with pytest.raises(InputError, match=r"line 1: the image 0\.png is missing"):
        loaded()


def test_an_address_is_fetched_once_if_the_source_asks(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *given):
            super().__init__(*given, directory=tmp_path)

        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site, fetch = f"http://127.0.0.1:{server.server_port}", {"fetch_images": True}
        try:
            rows = [pair(f"{site}/1.png", text) for text in "ab"]
            assert [files_in(one.prompt) for one in read_seeing(tmp_path, rows, source=fetch).train] == [[B], [B]]
            with pytest.raises(InputError, match="fetched only if you ask"):
                read_seeing(tmp_path, rows)
            assert asked == ["/1.png"]
            with pytest.raises(InputError, match=r"line 1: .*9\.png cannot be fetched.*404"):
                read_seeing(tmp_path, [pair(f"{site}/9.png")], source=fetch)
        finally:
            server.shutdown()


def test_a_hub_dataset_reaches_its_own_files_and_none_of_this_machine(tmp_path):
    import fsspec

    fsspec.filesystem("memory").pipe("org/set@commit/images/1.png", B)
    file = "memory://org/set@commit/data/rows.jsonl"
    [find] = Part("org/set", (file,), Source(path="org/set"), cache=tmp_path).image_finders
    assert find("../images/1.png").read() == B
    for path in (str(tmp_path / "0.png"), "../../other/0.png"):
        with pytest.raises(InputError, match="is outside"):
            find(path)


def test_many_rows_are_tokenized_by_several_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("detalign.data.store.building._CHUNK_ROWS", 2)
    files = [png(seed, 32 + seed) for seed in range(14)]
    data = read_seeing(tmp_path, [pair(as_url(file)) for file in files])
    assert [files_in(one.prompt)[0] for one in data.train] == files


def test_an_unknown_layout_with_images_gets_its_advice(tmp_path):
    rows = [
        {"image": {"bytes": png(n)}, "query": f"Why is {n} so?", "good": "It is.", "bad": f"No {n}."} for n in (0, 1)
    ]
    with pytest.raises(InputError, match="prompt: query") as refused:
        read_seeing(tmp_path, write_parquet(tmp_path / "rows.parquet", rows))
    assert "PNG" not in str(refused.value)


def test_detalign_data_names_each_image_of_an_example(tmp_path):
    data = read_seeing(tmp_path, [pair("0.png")])
    shown = "\n".join(line.plain for line in show_examples(list(data.train), seeing_tokenizer(), reward=False))
    assert "0.png, 32 by 24 pixels" in shown
    assert "[an image of 12 tokens]" in shown
    assert json.dumps(data.report.as_json()) and "1 different image in 1 example" in data.report.summary()


def test_split_leaves_text_alone_that_only_looks_like_an_image(tmp_path):
    call = {"type": "function", "function": {"name": "pull", "arguments": {"from": "hub", "image": "nginx"}}}
    results = ['{"type": "image", "url": "https://example.com/0.png"}', '{"image": "nginx"}', {"image": "nginx"}]
    rows = [
        {
            "messages": [user(f"Go {n}"), assistant("", tool_calls=[call]), {"role": "tool", "content": result}],
            "meta": {"from": "a crawl", "image": "gone.png"},
            "original_chosen": [user([{"type": "image", "image": "gone.png"}])],
        }
        for n, result in enumerate(results)
    ]
    rows.append({"prompt": "A page", "response": '{"content": [{"type": "image", "url": "logo.png"}]}'})
    files = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    set_aside(Source(path=write_rows(tmp_path / "rows.jsonl", rows)), *files, 0.5)
    written = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert sorted(map(json.dumps, written)) == sorted(map(json.dumps, rows))


def test_a_thumbnail_has_the_pixels_and_not_the_files_comment():
    random_image(0).save(file := io.BytesIO(), "JPEG", comment=b"Patient 7")
    assert b"Patient" not in unwrapped(Image.of_bytes(file.getvalue()).thumbnail())


def test_a_worker_keeps_what_another_fetched_while_it_waited(tmp_path, monkeypatch):
    monkeypatch.setattr("detalign.data.images.finding._fetch", lambda address: png(int(address[-1])))
    first, second = (ImageFinder(may_fetch=True, downloads=downloads_of("rows", tmp_path)) for _ in range(2))
    claim = second.downloads.claim
    monkeypatch.setattr(second.downloads, "claim", lambda: first("https://example.com/0") and claim())
    assert second("https://example.com/1").read() == B
    assert {A, B} <= {file.read_bytes() for file in first.downloads.path.iterdir()}
