"""The names of the metrics that come from a model's answers."""

from collections.abc import Iterable, Mapping
from typing import Any

from detalign.config.metrics import Direction, Metric

FLAG_METRICS = {"unchanged": "eval_unchanged", "degenerate": "eval_degenerate"}
"""A flag is reported as a metric of 0 or 1, so that it reaches all that metrics reach."""
AGREEMENT = "eval_judge_agreement"
PART_SCORE = "eval_score/"
"""Followed by the name of one judge of a list."""
ANSWER_METRICS: dict[str, Direction | None] = {
    **dict.fromkeys(("eval_kl", "eval_answer_tokens")),
    "eval_stop_rate": "higher",
    **dict.fromkeys(("eval_repeat_rate", *FLAG_METRICS.values()), "lower"),
}
JUDGE_METRICS: dict[str, Direction | None] = {
    **dict.fromkeys(("eval_win_rate", "eval_lc_win_rate", "eval_score"), "higher"),
    "eval_unjudged_rate": "lower",
}
TOOL_METRICS: dict[str, Direction | None] = {"eval_tool_calls": None, "eval_tool_failures": "lower"}
"""For each answer, where the model has tools."""

_OF_THE_LOOP = {
    "step", "group", "epoch", "batches", "learning_rate", "grad_norm", "tokens_per_second", "effective_token_ratio",
    "useful", "computed", "seconds", "skipped_rate", "skipped_prompts", "score_std", "equal_rewards_rate", "entropy",
    "server_gap",
}  # fmt: skip


def is_built_in(name: str, of_the_objective: Iterable[Metric]) -> bool:
    """Whether a trial logs this name itself, so that a metric from a user's function cannot have it."""
    of_answers = {known.removeprefix("eval_") for known in ANSWER_METRICS | JUDGE_METRICS | TOOL_METRICS}
    return name in _OF_THE_LOOP | of_answers | {metric.name for metric in of_the_objective}


def searched_value(metrics: Mapping[str, Any], metric: str) -> float | None:
    """What a searcher or the best step may go by. None, which ranks last, if the model is degenerate."""
    return None if "degenerate" in flags_of(metrics) else metrics.get(metric)


def flags_of(metrics: Mapping[str, Any]) -> list[str]:
    return [flag for flag, name in FLAG_METRICS.items() if metrics.get(name)]
