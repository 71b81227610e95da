"""GRPO on answers that call a tool about an image, beside plain PyTorch."""

from types import SimpleNamespace

import torch
from transformers import AutoProcessor

from detalign.data.images.ids import images_in, model_ids
from detalign.generation.generator import SampledTokens
from detalign.generation.sampler import Sampler
from tests.support.data import trl_template
from tests.support.families import open_published
from tests.support.plain import RATE, assert_same_update, train_here, write_rows
from tests.support.tools import write_code, written_call
from tests.support.vision import random_image, save_seeing_model, with_answer

JUDGE = """
def judge(completions, images, **others):
    assert [len(own) for own in images] == [1] * 4
    return [float(messages[1]["content"] == "8") for messages in completions]
"""


def test_each_turn_is_trained_after_its_own_image(tmp_path, monkeypatch):
    folder = save_seeing_model(tmp_path / "model", "Qwen3-VL")
    (folder / "chat_template.jinja").write_text(trl_template("qwen3_vl"))
    processor, turns = AutoProcessor.from_pretrained(folder), []
    for seed in range(2):
        random_image(seed).save(tmp_path / f"{seed}.png")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Look.", "image": f"{seed}.png"} for seed in range(2)])
    (tmp_path / "judge.py").write_text(JUDGE)

    def scripted(self, prompts, sampling, *others):
        texts = [written_call("double", number=n) for n in (4, 5)] if sampling.answers > 1 else ["Yes"]
        said = [processor.tokenizer.encode(text + "<|im_end|>") for text in texts]
        turns.extend((prompt, ids) for prompt in prompts for ids in said)
        return [list(map(SampledTokens, said)) for _ in prompts]

    monkeypatch.setattr(Sampler, "sample", scripted)
    on_policy = {"answers": 2, "max_new_tokens": 400, "judge": f"{tmp_path}/judge.py:judge"}
    on_policy["tools"] = [f"{write_code(tmp_path)}:double"]
    given = SimpleNamespace(model=folder, data=data)
    trial = train_here(tmp_path / "run", "grpo", given, on_policy=on_policy, eval_fraction=0)

    plain, terms = open_published(folder), []
    assert len(turns) == 8
    for number, (prompt, ids) in enumerate(turns):
        [(_, places)] = images_in(prompt)
        inputs = dict(processor(images=[random_image(number // 2 % 2)], text=["<|image_pad|>"], return_tensors="pt"))
        tokens = torch.tensor(model_ids(prompt))[None].long()
        inputs |= {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        inputs["mm_token_type_ids"] = torch.zeros_like(tokens).index_fill(1, torch.tensor(places), 1)
        logps = plain(**with_answer(inputs, ids)).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        terms.append((-1) ** number * 0.5 / (0.5**0.5 + 1e-4) * logps[range(len(ids)), ids])
    (-torch.cat(terms).mean()).backward()
    torch.optim.SGD([weight for name, weight in plain.named_parameters() if "visual" not in name], RATE).step()
    assert_same_update(open_published(trial.model), plain, open_published(folder))
