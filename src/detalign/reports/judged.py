"""Whether a model's answers are better than a baseline's, in plain sentences, and which answers to show."""

from dataclasses import dataclass

from detalign.config.search_space import show_value
from detalign.evaluation.comparison import AnswerPair, Comparison

_LONGER = 1.05
_SHOWN = 20


def is_share(metric: str) -> bool:
    return metric.endswith(("accuracy", "accuracies", "_rate")) and metric != "learning_rate"


def show_metric(metric: str, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.1%}" if is_share(metric) else show_value(float(f"{value:.3g}") if metric == "eval_kl" else value)


@dataclass(frozen=True)
class Decision:
    ship: bool | None
    """None where the evidence does not say."""
    sentence: str
    findings: list[str]


def decide(comparison: Comparison, baseline: str = "the starting model") -> Decision:
    ship, sentence = _answer(comparison, baseline)
    return Decision(ship, f"Ship it? {sentence}", [*_findings(comparison, baseline), *comparison.notes])


def _is_longer(comparison: Comparison) -> bool:
    pairs = comparison.judged
    return sum(len(pair.answer.text) for pair in pairs) > _LONGER * sum(len(pair.baseline.text) for pair in pairs)


def _answer(comparison: Comparison, baseline: str) -> tuple[bool | None, str]:
    flags, wins = comparison.flags, comparison.estimates.get("eval_win_rate")
    if "degenerate" in flags:
        return False, f"No: it is degenerate ({flags['degenerate']})."
    if "unchanged" in flags:
        return False, f"No: it is unchanged from {baseline} ({flags['unchanged']})."
    if not wins:
        return None, "Unknown: no judge has read its answers. Set `judge`, or run `detalign eval --judge`."
    if wins.high < 0.5:
        return False, f"No: it is worse than {baseline}."
    if wins.low <= 0.5:
        return None, f"Not yet: these prompts do not show that it is better than {baseline}."
    if _is_longer(comparison) and comparison.estimates["eval_lc_win_rate"].low <= 0.5:
        return None, f"Not yet: it beats {baseline}, but its longer answers could explain that alone."
    return True, f"Yes: it is better than {baseline}."


def _findings(comparison: Comparison, baseline: str) -> list[str]:
    found, before, judged = comparison.estimates, comparison.baseline_metrics, comparison.judged

    def with_interval(metric: str) -> str:
        estimate = found[metric]
        return f"{estimate.value:.1%} (95% interval {estimate.low:.1%} to {estimate.high:.1%})"

    def change(metric: str) -> str:
        return f"from {show_metric(metric, before[metric])} to {show_metric(metric, found[metric].value)}"

    findings = []
    if judged:
        won, tied, lost = (sum(pair.win == outcome for pair in judged) for outcome in (1, 0.5, 0))
        findings.append(
            f"Its win rate against {baseline} is {with_interval('eval_win_rate')} on {comparison.prompts:,} prompts: "
            f"{won:,} answers won, {tied:,} tied and {lost:,} lost. The judge is {comparison.judge}."
            + (f" The mean score went {change('eval_score')}." if "eval_score" in found else "")
        )
        findings.append(f"With length controlled, the win rate is {with_interval('eval_lc_win_rate')}.")
    findings.append(
        f"Its answers went from {before['eval_answer_tokens']:.1f} to {found['eval_answer_tokens'].value:.1f} tokens, "
        f"the share that end {change('eval_stop_rate')}, and the share that loop {change('eval_repeat_rate')}."
        + (f" KL is {found['eval_kl'].value:.2g} nats a token." if "eval_kl" in found else "")
    )
    if judged and (failed := len(comparison.pairs) - len(judged)):
        findings.append(f"The judge gave no result for {failed:,} answers. They are left out, not counted as ties.")
    if judged and min(before["eval_stop_rate"], found["eval_stop_rate"].value) < 0.5:
        findings.append(
            f"Most answers of one side were truncated at {comparison.max_new_tokens} tokens, so the judge saw only "
            "their beginnings. Raise `max_new_tokens`."
        )
    return findings


def lead_sentence(first: Comparison, second: Comparison, rival: str, by_score: bool = False) -> str | None:
    if not (found := first.lead_over(second, by_score)):
        return None
    lead, prompts = found
    scale, digits, unit = (1, 3, "") if by_score else (100, 1, " points")
    value, low, high = (f"{scale * number + 0:+.{digits}f}" for number in (lead.value, lead.low, lead.high))
    if lead.low > 0:
        meaning = "That is more than chance in these prompts explains."
    elif lead.high < 0:
        meaning = "By that measure the other is the better one."
    else:
        meaning = "That is within chance: these prompts cannot tell the two apart."
    return (
        f"Its lead over {rival} in {'score' if by_score else 'win rate'} is {value}{unit} (95% paired interval {low} "
        f"to {high}, on {prompts:,} prompts). {meaning}"
    )


def outcome(pair: AnswerPair) -> str:
    return {1: "win", 0.5: "tie", 0: "loss", None: "not judged"}[pair.win]


def answers_to_show(comparison: Comparison) -> list[tuple[str, int, list[AnswerPair]]]:
    """For each outcome its title, its count, and its first answers. Ties show only where the answers differ."""
    titles = {"win": "Wins", "loss": "Losses", "tie": "Ties", "not judged": "Not judged"}
    groups = []
    for name, title in titles.items():
        if pairs := [pair for pair in comparison.pairs if outcome(pair) == name]:
            different = [pair for pair in pairs if pair.answer.text != pair.baseline.text]
            groups.append((title, len(pairs), (different if name == "tie" else pairs)[:_SHOWN]))
    return groups
