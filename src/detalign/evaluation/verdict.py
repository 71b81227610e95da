"""Whether to ship a model. Its sentences name no judge and no file, so that a model card can quote them."""

import math
from dataclasses import dataclass

from detalign.evaluation.comparison import Comparison, share_of
from detalign.evaluation.conditions import Accuracy, Conditions
from detalign.evaluation.intervals import Estimate, t_quantile

_LONGER = 1.05
_MOST_PROMPTS_ADVISED = 5000
_MOSTLY = 0.8
_ON_FRESH_PROMPTS = "with `detalign eval MODEL --data FILE --judge JUDGE`"


@dataclass(frozen=True)
class Decision:
    ship: bool | None
    """None where the evidence does not say."""
    answer: str
    advice: str = ""
    """What to do, unless the answer is yes."""
    evidence: str = ""
    """The figures that the answer rests on."""

    @property
    def sentence(self) -> str:
        return f"Ship it? {self.answer}"

    @property
    def lines(self) -> list[str]:
        return [line for line in (self.sentence, self.evidence, self.advice) if line]


def decide(comparison: Comparison, baseline: str = "the starting model", margin: float | None = None) -> Decision:
    """With `margin`, in points of win rate, the question is whether the model is no worse than the baseline."""
    ship, answer, advice = (
        _flagged(comparison, baseline, margin) or _untrusted(comparison) or _by_win_rate(comparison, baseline, margin)
    )
    return Decision(ship, answer, advice, _evidence(comparison))


_Answer = tuple[bool | None, str, str]


def _flagged(comparison: Comparison, baseline: str, margin: float | None) -> _Answer | None:
    flags = comparison.flags
    if "degenerate" in flags:
        return (
            False,
            f"No: it is degenerate ({flags['degenerate']}).",
            "Lower the learning rate, or train for fewer steps.",
        )
    if "unchanged" in flags and margin is None:
        answer = f"No: it is unchanged from {baseline} ({flags['unchanged']})."
        return False, answer, "Raise the learning rate, or train for more steps."
    return None


def _untrusted(comparison: Comparison) -> _Answer | None:
    """Why the win rate says nothing, in either direction."""
    conditions = comparison.conditions
    if not comparison.judged:
        return None, "Unknown: no judge has read its answers.", f"Set `judge`, or judge it {_ON_FRESH_PROMPTS}."
    scores = {one.score for pair in comparison.pairs for one in (pair.answer, pair.baseline)} - {None}
    different = [pair for pair in comparison.judged if pair.answer.text != pair.baseline.text]
    is_blind = len(scores) == 1 if scores else bool(different) and all(pair.win == 0.5 for pair in different)
    has_shown_skill = conditions and conditions.agreement and conditions.agreement.beats_chance
    if is_blind and not comparison.forfeits and not has_shown_skill:
        answer = f"Unknown: the judge {'gave every answer the same score' if scores else 'found every pair a tie'}."
        if 2 * sum(pair.baseline.stopped for pair in comparison.pairs) < len(comparison.pairs):
            return (
                None,
                answer,
                f"Most answers were cut off at {comparison.max_new_tokens} tokens. Raise `max_new_tokens`.",
            )
        return (
            None,
            answer,
            "Try the judge on a good and a bad answer. If it works, use prompts that tell models apart.",
        )
    if conditions is None:
        return None
    if conditions.agreement:
        if not conditions.agreement.beats_chance:
            return (
                None,
                "Unknown: the judge ranks the held-out pairs no better than chance could.",
                "Use a judge that agrees with your labels, or hold out more pairs. If it is meant to measure something "
                "else, judge prompts that have no pairs.",
            )
    elif not all(accuracy and accuracy.beats_chance for accuracy in conditions.reward_models):
        return (
            None,
            "Unknown: nothing shows that the reward model that judges ranks unseen pairs better than chance.",
            "Train it on more pairs and hold some out, or judge on a file of pairs, which measures it.",
        )
    return None


def _by_win_rate(comparison: Comparison, baseline: str, margin: float | None) -> _Answer:
    conditions, wins = comparison.conditions, comparison.quoted["eval_win_rate"]
    bar = 0.5 - (margin or 0) / 100
    claim = f"better than {baseline}" if margin is None else f"no more than {margin:g} points worse than {baseline}"
    if wins.high < bar:
        by = f"more than {margin:g} points " if margin else ""
        advice = "Read the answers that lost. Then lower the learning rate, or look at the data with `detalign data`."
        if comparison.forfeits:
            advice = "Read the answers that the judge could not score, which count as losses."
        return False, f"No: it is {by}worse than {baseline}.", advice
    if conditions and conditions.trained_against:
        return (
            None,
            "Unknown: it was trained against this judge, so any fault of the judge that it found counts as a win.",
            f"Confirm it with a second judge {_ON_FRESH_PROMPTS}.",
        )
    if wins.low <= bar:
        advice = (margin is None and _both_fail(comparison)) or _more_prompts(comparison, wins, bar)
        return None, f"Not yet: these prompts do not show that it is {claim}.", advice
    if _is_longer(comparison) and comparison.quoted["eval_lc_win_rate"].low <= bar:
        return (
            None,
            f"Not yet: it {'beats' if margin is None else 'keeps up with'} {baseline}, but its longer answers could "
            "explain that alone.",
            "Read some wins, and judge more prompts. To hold length down, penalize it in the reward, or in DPO raise "
            "`dpo_beta`.",
        )
    return _unmet(comparison, conditions, baseline, bar) or (True, f"Yes: it is {claim}.", "")


def _unmet(comparison: Comparison, conditions: Conditions | None, baseline: str, bar: float) -> _Answer | None:
    """Why a win rate that is high enough may flatter the model."""
    if conditions is None:
        return (
            None,
            "Unknown: an earlier detalign judged it, and checked neither the judge nor that the prompts were unseen.",
            f"Judge it again {_ON_FRESH_PROMPTS}.",
        )
    if conditions.prompts_unknown:
        return (
            None,
            "Unknown: it has no record of its training prompts, and they cannot be told from the files that it names.",
            "If these prompts are new to it, add `--fresh`. Or run `eval` in the folder from which it was trained.",
        )
    if 2 * sum(pair.baseline.stopped and not pair.answer.stopped for pair in comparison.pairs) >= len(comparison.pairs):
        return (
            None,
            f"Not yet: most of its answers were cut off at {comparison.max_new_tokens} tokens, where those of "
            f"{baseline} ended.",
            "If they are meant to be that long, raise `max_new_tokens`. If not, make the judge penalize them.",
        )
    whole = [pair for pair in comparison.judged if pair.baseline.stopped]
    if not conditions.chose_length and not (whole and share_of(whole, conditions.looks).low > bar):
        return (
            None,
            f"Not yet: that rests on answers of {baseline} that were cut off at {comparison.max_new_tokens} tokens.",
            "Set `max_new_tokens` to the longest answer that you will serve, and judge it again.",
        )
    return None


def _is_longer(comparison: Comparison) -> bool:
    pairs = comparison.judged
    return sum(len(pair.answer.text) for pair in pairs) > _LONGER * sum(len(pair.baseline.text) for pair in pairs)


def _both_fail(comparison: Comparison) -> str | None:
    """More prompts would then at best show a gain for a model that is still nearly always wrong."""
    both = [(pair.answer.score, pair.baseline.score) for pair in comparison.judged]
    scores = {score for pair in both for score in pair if score is not None}
    if len(scores) < 2 or (share := both.count((min(scores),) * 2) / len(both)) < _MOSTLY:
        return None
    return (
        f"Both models got the lowest score on {share:.0%} of the answers, so read some of them. If it never writes "
        "what the judge wants, run SFT first, or in DPO add `sft_loss_ratio: 1`."
    )


def _more_prompts(comparison: Comparison, wins: Estimate, bar: float) -> str:
    """How many fresh prompts would show a gain of this size four times in five."""
    plain, count = comparison.estimates["eval_win_rate"], comparison.prompts
    deviation = (plain.high - plain.low) / 2 / t_quantile(count - 1) * math.sqrt(count)
    needed = (2.8 * deviation / (wins.value - bar)) ** 2 if wins.value > bar else math.inf
    if needed > _MOST_PROMPTS_ADVISED:
        return "If there is a gain, it is too small to measure. Train for longer, at another rate, or on better data."
    needed = math.ceil(max(needed, count * (1 if comparison.looks > 1 else 1.5)) / 50) * 50
    return f"Judge about {needed:,} fresh prompts {_ON_FRESH_PROMPTS}."


def with_interval(found: Estimate) -> str:
    return f"{found.value:.1%} (95% interval {found.low:.1%} to {found.high:.1%})"


def _evidence(comparison: Comparison) -> str:
    if not comparison.judged:
        return ""
    sentences = [
        f"Its win rate is {with_interval(comparison.quoted['eval_win_rate'])} on {comparison.prompts:,} prompts."
    ]
    if comparison.looks > 1:
        sentences.append(f"The interval allows for picking the best of {comparison.looks:,} checkpoints on them.")
    if comparison.forfeits:
        sentences.append(f"{comparison.forfeits:,} answers that the judge could not score count as losses.")
    if conditions := comparison.conditions:
        if conditions.agreement:
            sentences.append(f"The judge agrees with the labels on {_share(conditions.agreement)}.")
        else:
            tested = filter(None, conditions.reward_models)
            sentences += [f"The reward model was right on {_share(accuracy)} of its own." for accuracy in tested]
    return " ".join(sentences)


def _share(accuracy: Accuracy) -> str:
    return f"{accuracy.share.value:.1%} of {accuracy.prompts:,} held-out pairs"
