"""A GRPO step beside one of TRL's GRPOTrainer: the same model, adapter, prompts, reward and sampling.

    python benchmarks/grpo_speed.py gsm8k_chat_train.jsonl
    python benchmarks/grpo_speed.py gsm8k_chat_train.jsonl --system-tokens 500 --trl-batch 4

Both sample 8 answers a prompt, all of a step in one batch. TRL trains on 8 at a time, which is its default, and neither
side checkpoints gradients. No rewards tie, so detalign skips no group. A step is timed from one call of the reward
function to the next: training on one step's answers, and sampling the next. turns.py has the rest of the method.
"""

import argparse

import turns

ANSWERS = 8


def run_trl(options: argparse.Namespace) -> None:
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        num_generations=ANSWERS,
        max_completion_length=options.max_new_tokens,
        shuffle_dataset=False,
        per_device_train_batch_size=options.trl_batch,
        gradient_accumulation_steps=options.prompts * ANSWERS // options.trl_batch,
        **turns.trl_config(options),
    )
    GRPOTrainer(reward_funcs=turns.judge, args=config, **turns.trl_inputs(options)).train()


def run_ours(options: argparse.Namespace) -> None:
    on_policy = {"answers": ANSWERS, "max_new_tokens": options.max_new_tokens, "judge": f"{turns.__file__}:judge"}
    turns.train_ours("grpo", options, on_policy=on_policy)


if __name__ == "__main__":
    parser = turns.parser_for(__doc__, prompts=4)
    parser.add_argument("--trl-batch", type=int, default=8, choices=[1, 2, 4, 8], help="fewer answers need less memory")
    turns.race(parser.parse_args(), run_trl, run_ours)
