import pytest

from detalign.common.errors import InputError
from detalign.methods import parse_hyperparameters
from tests.support.runs import write_experiment
from tests.support.trained import detalign

VALUES = {"model_name": "m", "datasets": "prompts.jsonl", "judge": "runs/rm", "on_policy": {}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"judge": None}, "needs a judge"),
        ({"dpo_loss": "kto"}, "`kto` is an unpaired loss"),
        ({"on_policy": {"answers": 1}}, "comparing two answers to one prompt"),
        ({"generation": {"temperature": 0}}, "Set `on_policy.temperature` above 0"),
        ({"datasets": [{"path": "prompts.jsonl", "streaming": True}]}, "cannot stream"),
        ({"on_policy": {"num_answers": 3}}, "Did you mean `answers`"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(InputError, match=message):
        parse_hyperparameters("dpo", VALUES | changes)


@pytest.mark.parametrize("method", ["sft", "rm"])
def test_it_belongs_to_the_methods_that_sample(method):
    with pytest.raises(InputError, match="belongs to distill, dpo and grpo"):
        parse_hyperparameters(method, VALUES)


def test_training_and_validation_take_what_they_lack_from_each_other():
    hp = parse_hyperparameters("dpo", VALUES | {"generation": {"temperature": 0.7, "max_new_tokens": 9}})
    assert (hp.on_policy.judge.name, hp.on_policy.temperature, hp.answer_limit) == ("runs/rm", 0.7, 9)
    hp = parse_hyperparameters("dpo", VALUES | {"judge": None, "on_policy": {"judge": "a.py:f", "max_new_tokens": 7}})
    assert (hp.judge.name, hp.max_new_tokens, hp.frozen_models["reference"].precomputed) == ("a.py:f", 7, False)
    hp = parse_hyperparameters("dpo", VALUES | {"on_policy": {"judge": "a.py:f"}})
    assert (hp.judge.name, hp.on_policy.judge.name) == ("runs/rm", "a.py:f")


def test_check_warns_of_a_search_on_pairs_and_of_a_setting_with_no_effect(tmp_path):
    values = VALUES | {"precompute_ref_log_probs": True, "dpo_beta": {"type": "categorical", "vals": [0.1, 1]}}
    file = write_experiment(tmp_path / "a.yaml", values, searcher={"name": "grid", "metric": "eval_loss"})
    said = detalign("check", file).err
    assert "does not compare between trials" in said and "`precompute_ref_log_probs` has no effect" in said


def test_detalign_data_reports_on_prompts(tiny_llama, tmp_path):
    (tmp_path / "prompts.csv").write_text(
        "question,level\n" + "".join(f"What is {n}?,{n}\n" for n in range(9)) + ",1\n"
    )
    (tmp_path / "a.py").write_text("f = len")
    values = VALUES | {"model_name": tiny_llama, "datasets": tmp_path / "prompts.csv", "judge": f"{tmp_path}/a.py:f"}
    shown = detalign("data", write_experiment(tmp_path / "a.yaml", values)).out
    assert "layout: prompts (question as prompt)" in shown and "7 examples to train on, 2 held out, 1 dropped" in shown
    assert "<|im_start|>assistant" in shown
