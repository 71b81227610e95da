import pytest

from detalign.common.errors import InputError
from detalign.methods import parse_hyperparameters
from tests.support.runs import write_experiment
from tests.support.trained import detalign

VALUES = {"model_name": "m", "datasets": "prompts.jsonl", "judge": "runs/rm"}


def test_the_defaults_are_trls():
    from trl import GRPOConfig as Theirs

    hp = parse_hyperparameters("grpo", VALUES)
    ours = hp.on_policy.answers, hp.answer_limit, hp.max_new_tokens, hp.learning_rate, hp.grpo_loss, hp.kl_beta
    tokens = Theirs.max_completion_length
    assert ours == (Theirs.num_generations, tokens, tokens, Theirs.learning_rate, Theirs.loss_type, Theirs.beta)
    for key in ("epsilon", "epsilon_high", "num_iterations", "mask_truncated_completions"):
        assert getattr(hp, key) == getattr(Theirs, key)
    assert not hp.frozen_models


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"judge": None}, "needs a judge"),
        ({"on_policy": False}, "always trains on the model's own answers"),
        ({"on_policy": {"answers": 1}}, "comparing two answers"),
        ({"on_policy": {"pairs": "all"}}, "`on_policy.pairs` has no effect"),
        ({"grpo_loss": "drgrpo"}, "Did you mean `dr_grpo`"),
        ({"loss_kwargs": {"a": 1}}, "is for a loss of your own"),
        ({"dpo_beta": 0.1}, "belongs to dpo"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(InputError, match=message):
        parse_hyperparameters("grpo", VALUES | changes)


def test_its_loss_ranks_no_trials(tmp_path):
    said = detalign("check", write_experiment(tmp_path / "a.yaml", VALUES, "grpo"), status=2).err
    assert "near 0 however good the model is" in " ".join(said.split())
