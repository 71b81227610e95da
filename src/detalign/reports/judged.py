"""What a comparison of answers shows beyond its verdict, in plain sentences, and which answers to show."""

from detalign.evaluation.comparison import AnswerPair, Comparison
from detalign.evaluation.conditions import left_out_sentence
from detalign.evaluation.verdict import with_interval
from detalign.reports.words import show_metric

_SHOWN = 20


def findings_of(comparison: Comparison, baseline: str = "the starting model") -> list[str]:
    found, before, judged = comparison.quoted, comparison.baseline_metrics, comparison.judged

    def change(metric: str) -> str:
        return f"from {show_metric(metric, before[metric])} to {show_metric(metric, found[metric].value)}"

    findings = []
    if judged:
        won, tied, lost = (sum(pair.win == outcome for pair in judged) for outcome in (1, 0.5, 0))
        findings.append(
            f"Against {baseline}, {won:,} answers won, {tied:,} tied and {lost:,} lost. "
            f"The judge is {comparison.judge}."
            + (f" The mean score went {change('eval_score')}." if "eval_score" in found.keys() & before else "")
        )
        findings.append(f"The length-controlled win rate is {with_interval(found['eval_lc_win_rate'])}.")
    findings.append(
        f"The mean length of its answers went from {before['eval_answer_tokens']:.1f} to "
        f"{found['eval_answer_tokens'].value:.1f} tokens. The share that end by themselves went "
        f"{change('eval_stop_rate')}, and the share that repeat themselves {change('eval_repeat_rate')}."
        + (f" The KL divergence is {found['eval_kl'].value:.2g} nats per token." if "eval_kl" in found else "")
    )
    if "eval_tool_calls" in found.keys() & before:
        findings.append(
            f"The tool calls in an answer went {change('eval_tool_calls')}, and those that failed "
            f"{change('eval_tool_failures')}."
        )
    if failed := comparison.unjudged - comparison.forfeits:
        findings.append(f"The judge gave no result for {failed:,} answers. They are left out, not counted as ties.")
    if judged and (conditions := comparison.conditions):
        findings += [left_out_sentence(conditions.left_out)] * bool(conditions.left_out)
        if not (conditions.agreement or conditions.reward_models):
            findings.append("These prompts have too few labelled pairs to test the judge on, so read some answers.")
    if judged and min(before["eval_stop_rate"], found["eval_stop_rate"].value) < 0.5:
        findings.append(
            f"Most answers of one of the two models were truncated at {comparison.max_new_tokens} tokens, so the "
            "judge saw only their beginnings. Raise `max_new_tokens`."
        )
    return findings + comparison.notes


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
