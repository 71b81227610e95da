"""TRL's trainers, given exact token ids."""

from unittest import mock

import datasets
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer

from tests.support.models import small_tokenizer
from tests.support.plain import BETA, SGD, open_plainly

QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "gradient_checkpointing": False, "disable_tqdm": True}


class TrlOnIds(DPOTrainer):
    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset


def trl_trainer(model, reference, rows, folder, **changes):
    own = {"beta": BETA, "num_train_epochs": 1, "train_sampling_strategy": "sequential", "max_length": None}
    config = SGD | QUIET | own | {"output_dir": str(folder)}
    data = datasets.Dataset.from_list([row for row in rows if row["split"] == "train"]).remove_columns("split")
    return TrlOnIds(
        model, reference, DPOConfig(**config | changes), train_dataset=data, processing_class=small_tokenizer()
    )


def trl_on_rollouts(start, rows, turns, folder, config, rloo=False, server_logp=None, **arguments):
    """TRL's GRPOTrainer or RLOOTrainer after training on the rows in their order, with given tokens as its samples.

    `turns` has the ids of all answers for each time that it would generate. `arguments` go to the trainer.
    With `server_logp`, a function of a token, it corrects for a vLLM server that reported those log-probs.
    """
    kind, settings = (RLOOTrainer, RLOOConfig) if rloo else (GRPOTrainer, GRPOConfig)
    remaining = iter(turns)

    class Replaying(kind):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            sampled = [list(ids) for ids in next(remaining)]
            assert len(sampled) == len(prompt_ids)
            logps = server_logp and [list(map(server_logp, ids)) for ids in sampled]
            return sampled if rloo else (sampled, logps, None)

        def _compute_loss(self, *args):
            with mock.patch.object(self, "use_vllm", bool(server_logp)):
                return super()._compute_loss(*args)

    own = {"output_dir": str(folder), "shuffle_dataset": False, "logging_steps": 1, "num_train_epochs": 1}
    trainer = Replaying(
        open_plainly(start),
        args=settings(**SGD | QUIET | own | config),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(start),
        **arguments,
    )
    trainer.train()
    assert next(remaining, None) is None
    return trainer
