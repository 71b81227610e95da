"""An on-policy step beside one of TRL's OnlineDPOTrainer: the same model, adapter, prompts, judge and sampling.

    python benchmarks/on_policy_speed.py gsm8k_chat_train.jsonl

Both sample two answers a prompt, which is all that TRL can. A step is timed from one call of the judge to the next:
training on one step's pairs, and sampling the next step's answers. turns.py has the rest of the method.
"""

import argparse

import turns

BETA = 0.1


def run_trl(options: argparse.Namespace) -> None:
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    config = OnlineDPOConfig(
        beta=[BETA],
        temperature=1.0,
        top_k=0,
        max_new_tokens=options.max_new_tokens,
        max_length=2048,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=options.prompts,
        **turns.trl_config(options),
    )
    OnlineDPOTrainer(reward_funcs=turns.judge, args=config, **turns.trl_inputs(options)).train()


def run_ours(options: argparse.Namespace) -> None:
    on_policy = {"answers": 2, "max_new_tokens": options.max_new_tokens, "judge": f"{turns.__file__}:judge"}
    turns.train_ours("dpo", options, dpo_beta=BETA, on_policy=on_policy)


if __name__ == "__main__":
    turns.race(turns.parser_for(__doc__, prompts=8).parse_args(), run_trl, run_ours)
