"""A method that the package does not have, written with its interfaces alone, against plain PyTorch."""

import dataclasses
import functools
import json
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from detalign.config.metrics import LOSS
from detalign.methods import METHODS
from detalign.methods.base import FrozenModel, Objective
from detalign.methods.on_policy import SamplingMethod
from detalign.runtime.storage.run_folder import TrialFolder
from tests.support.models import save_tiny_model
from tests.support.plain import (
    RATE,
    assert_same_update,
    open_plainly,
    run_trial_here,
    settings,
    token_logps,
    write_rows,
)
from tests.support.runs import on_ranks
from tests.support.trained import ZERO3

ANSWERS = 3

JUDGE = """
import json

def judge(prompts, completion_ids):
    scores = [float((sum(ids) + at) % 5) for at, ids in enumerate(completion_ids)]
    with open(__file__ + ".seen", "a") as file:
        file.write(json.dumps(list(zip(prompts, completion_ids, scores))) + "\\n")
    return scores
"""


class PolicyGradient(Objective):
    metrics = (LOSS,)

    def units(self, example):
        return float(len(example.answers[0].ids))

    def __call__(self, examples, outputs, frozen):
        ratio = (outputs.logps - outputs.arrays["sampling_logps"]).exp()
        advantage = outputs.arrays["advantages"] + frozen["teacher"] - frozen["reference"]
        return {"loss": -(ratio * advantage * outputs.weights).sum(1)}


with mock.patch.dict(METHODS):  # other tests must not meet it

    class Taught(SamplingMethod):
        method = "taught"
        learning_rates = (1e-6, 1e-5)
        needs_sampling_logps = True

        teacher: str

        @property
        def objective(self):
            return PolicyGradient()

        @property
        def frozen_models(self):
            return {"reference": FrozenModel("model_name"), "teacher": FrozenModel("teacher", self.teacher)}

        def examples_from(self, groups):
            return [[self._example(group, one) for one in group.rollouts] for group in groups]

        def _example(self, group, rollout):
            (answer,), baseline = rollout.answers, np.mean([one.score for one in group.rollouts])
            advantages = (rollout.score - baseline) / np.arange(1, len(answer.ids) + 1, dtype=np.float32)
            return dataclasses.replace(group.prompt, answers=(answer.with_arrays(advantages=advantages),))


def _train(hparams, folder, ask=None):
    with mock.patch.dict(METHODS, taught=Taught):
        run_trial_here(hparams, folder, "taught")


def _train_plainly(start, teacher, steps):
    policy, reference, teacher = open_plainly(start), open_plainly(start), open_plainly(teacher)
    tokenizer, optimizer = AutoTokenizer.from_pretrained(start), torch.optim.SGD(policy.parameters(), RATE)
    for step in steps:
        loss = 0
        for at, (question, ids, score) in enumerate(step):
            baseline = np.mean([other for _, _, other in step[at - at % ANSWERS :][:ANSWERS]])
            turns = [{"role": "user", "content": question}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
            with torch.no_grad():
                advantage = token_logps(teacher, prompt, ids) - token_logps(reference, prompt, ids)
            advantage += (score - baseline) / torch.arange(1, len(ids) + 1)
            loss -= (token_logps(policy, prompt, ids) * advantage).sum()
        (loss / sum(len(ids) for _, ids, _ in step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return policy


@pytest.mark.parametrize(("slots", "arguments"), [(1, {}), pytest.param(2, ZERO3, marks=pytest.mark.slow)])
def test_a_method_with_advantages_and_a_teacher_beside_its_reference(tmp_path, slots, arguments):
    start, teacher = tmp_path / "start", tmp_path / "teacher"
    save_tiny_model(start, tokenizer_name=None, eos_token_id=list(range(2, 40)))
    save_tiny_model(teacher, tokenizer_name=None, seed=1)
    (tmp_path / "judge.py").write_text(JUDGE)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"what is {n}?"} for n in range(8)])
    on_policy = {"answers": ANSWERS, "max_new_tokens": 5, "judge": f"{tmp_path}/judge.py:judge", "temperature": 1.0}
    arguments = arguments | {"gradient_accumulation_steps": 2 // slots}
    hparams = settings(start, data, arguments, teacher=str(teacher), on_policy=on_policy, eval_fraction=0)

    work = functools.partial(_train, hparams, tmp_path / "trial")
    on_ranks(work, slots) if slots > 1 else work()

    steps = [json.loads(line) for line in (tmp_path / "judge.py.seen").read_text().splitlines()]
    assert [len(step) for step in steps] == [4 * ANSWERS] * 2
    trained = open_plainly(TrialFolder(tmp_path / "trial").model)
    assert_same_update(trained, _train_plainly(start, teacher, steps), open_plainly(start))
