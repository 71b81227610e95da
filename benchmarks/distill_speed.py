"""A distillation step beside one of TRL's DistillationTrainer: the same student, adapter, teacher and prompts.

    python benchmarks/distill_speed.py gsm8k_chat_train.jsonl

Both sample one answer a prompt, train on a whole step at once with the reverse KL, and do not checkpoint gradients. A
step is timed from the end of one sampling to the end of the next. turns.py has the rest of the method.
"""

import argparse
from unittest import mock

import turns


def run_trl(options: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM
    from trl import DistillationConfig, DistillationTrainer

    class TakingTurns(DistillationTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            answers = super()._generate_single_turn(*args, **kwargs)
            turns.end_turn(sum(map(len, answers)))
            return answers

    config = DistillationConfig(
        max_completion_length=options.max_new_tokens,
        shuffle_dataset=False,
        per_device_train_batch_size=options.prompts,
        **turns.trl_config(options),
    )
    inputs = turns.trl_inputs(options)
    teacher = AutoModelForCausalLM.from_pretrained(options.teacher, dtype=inputs["model"].dtype)
    TakingTurns(teacher_model=teacher, args=config, **inputs).train()


def run_ours(options: argparse.Namespace) -> None:
    from detalign.methods.distill import Distill

    examples_from = Distill.examples_from

    def taking_turns(method, groups):
        turns.end_turn(sum(rollout.tokens for group in groups for rollout in group.rollouts))
        return examples_from(method, groups)

    on_policy = {"max_new_tokens": options.max_new_tokens}
    with mock.patch.object(Distill, "examples_from", taking_turns):
        turns.train_ours("distill", options, teacher=options.teacher, on_policy=on_policy)


if __name__ == "__main__":
    parser = turns.parser_for(__doc__, prompts=8)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    turns.race(parser.parse_args(), run_trl, run_ours)
