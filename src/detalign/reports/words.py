"""How figures and names are written, the same in the terminal, on a page and in W&B."""

from collections.abc import Iterable

from detalign.config.search_space import show_value
from detalign.evaluation.intervals import Estimate
from detalign.reports.interval import LOSSES, Lead

METRIC_NAMES = {
    "eval_win_rate": "win rate",
    "eval_lc_win_rate": "length-controlled win rate",
    "eval_score": "mean score",
    "eval_accuracy": "held-out accuracy",
    "eval_balanced_accuracy": "balanced accuracy",
    "eval_length_accuracy": "length alone",
    "eval_loss": "held-out loss",
    "eval_forward_kl": "forward KL to the teacher",
    "eval_reverse_kl": "reverse KL to the teacher",
}
SAMPLING_CURVES = {
    "score": "The mean reward of the answers that were sampled in training.",
    "eval_score": "The judge's mean score on held-out prompts.",
    "entropy": "In nats a token. Near 0, the model no longer tries other answers.",
    "equal_rewards_rate": "Groups whose answers all got the same reward. They teach nothing.",
    "kl": "From the reference model, on the sampled answers.",
    "clip_rate": "Tokens whose update was clipped. It is 0 at the first step on a batch.",
    "answer_tokens": "The mean length of a sampled answer.",
    "stop_rate": "Sampled answers that ended by themselves. The others were cut off.",
    "tools/call_frequency": "The mean number of tool calls in an answer.",
    "tools/turns": "The mean number of turns in an answer.",
    "tools/failure_frequency": "Calls that were malformed, raised an error or ran out of time.",
    "server_gap": "Between the server's log-probs and ours, a token. Stale weights raise it.",
}
"""What a trial that samples its own answers logs, in the order of the plots, each with its caption."""


def is_share(metric: str) -> bool:
    if metric.startswith("tools/"):
        return metric.endswith("_frequency") and metric != "tools/call_frequency"
    return metric.endswith(("accuracy", "accuracies", "_rate", "_agreement")) and metric != "learning_rate"


def show_metric(metric: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if is_share(metric) else show_value(float(f"{value:.3g}") if metric == "eval_kl" else value)


def show_estimate(metric: str, found: Estimate | None) -> str:
    """For a table: the value, and its interval in brackets."""
    if not found:
        return ""
    return "{} ({} to {})".format(*(show_metric(metric, number) for number in (found.value, found.low, found.high)))


def lead_sentence(lead: Lead, rival: str) -> str:
    numbers = lead.difference, lead.low, lead.high
    if lead.metric in LOSSES:
        numbers = -lead.difference, -lead.high, -lead.low
    scale, digits, unit = (100, 1, " points") if is_share(lead.metric) else (1, 4, "")
    ahead, low, high = (f"{scale * number + 0:+.{digits}f}" for number in numbers)
    if numbers[1] > 0:
        meaning = "That is more than chance explains."
    elif numbers[2] < 0:
        meaning = "By that measure the other is the better one."
    else:
        meaning = f"That is within chance: these {lead.counted} cannot tell the two apart."
    return (
        f"Its lead over {rival} in {METRIC_NAMES[lead.metric]} is {ahead}{unit} (95% paired interval {low} to {high}, "
        f"on {lead.examples:,} {lead.counted}). {meaning}"
    )


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def trials_named(ids: list[int]) -> str:
    return f"Trial{'s' * (len(ids) > 1)} {', '.join(map(str, ids))}"
