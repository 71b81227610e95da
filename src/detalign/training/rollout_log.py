"""What an on-policy step tells about its answers: metrics, and a few of them to read."""

import json
import math
from statistics import mean, stdev
from typing import Any

from detalign.config.answer_metrics import is_built_in
from detalign.generation.judges.base import ScoringJudge
from detalign.generation.tools.completion import tool_metrics
from detalign.runtime.storage import formats
from detalign.training.checkpoints.artifacts import Artifacts
from detalign.training.rollouts import JudgedBatch, RolloutMaker

ROLLOUTS = "rollouts.json"

_STEPS_KEPT, _GROUPS_KEPT, _ANSWERS_KEPT = 10, 2, 8
_CHARACTERS_KEPT = 4000


def rollout_metrics(batch: JudgedBatch, maker: RolloutMaker) -> dict[str, float]:
    """Over all sampled answers, whether or not they are trained on."""
    groups, answers = batch.groups, [answer for group in batch.groups for answer in group.answers]
    found = {
        "answer_tokens": mean(float(len(answer.ids)) for answer in answers),
        "stop_rate": mean(float(answer.stopped) for answer in answers),
        "skipped_rate": mean(float(not group.examples) for group in groups),
    }
    if logps := [logp for answer in answers for logp in answer.logps or ()]:
        found["entropy"] = -math.fsum(logps) / len(logps)
    if maker.server:
        found["server_gap"] = maker.server.gap
    if maker.judge:
        found["equal_rewards_rate"] = mean(float(group.rewards_tie) for group in groups)
    if isinstance(maker.judge, ScoringJudge):  # shares of wins always average a half
        columns = {"score": batch.scored.scores} | {f"score/{name}": own for name, own in batch.scored.parts.items()}
        given = {name: [score for score in scores if score is not None] for name, scores in columns.items()}
        found |= {name: mean(scores) for name, scores in given.items() if scores}
        found |= {"score_std": stdev(given["score"])} if len(given["score"]) > 1 else {}
    found |= batch.metrics | tool_metrics(answers)
    for name, values in batch.scored.metrics.items():
        is_taken = name in found or name.startswith("eval_") or is_built_in(name, maker.runner.objective.metrics)
        if finite := list(filter(math.isfinite, values)):
            found[f"judge/{name}" if is_taken else name] = mean(finite)
    return found


def keep_rollouts(artifacts: Artifacts, batch: JudgedBatch, step: int, steps: int, updates: int) -> None:
    """Adds some groups to the checkpoints' artifacts, from the first batch, the last, and a few between them."""
    number, last = (step - 1) // updates, (steps - 1) // updates
    if number % math.ceil(max(last, 1) / (_STEPS_KEPT - 1)) and number != last:
        return
    groups, start = [], 0
    for group in batch.groups:
        answers = [
            {
                "text": _shortened(answer.whole),
                "finished": answer.stopped,
                "score": batch.scored.scores[at],
                "parts": {name: scores[at] for name, scores in batch.scored.parts.items()},
                "notes": {name: _shortened(notes[at]) for name, notes in batch.scored.notes.items()},
            }
            for at, answer in enumerate(group.answers[:_ANSWERS_KEPT], start)
        ]
        start += len(group.answers)
        shown = {"step": step, "origin": group.asked.origin, "prompt": _shortened(group.asked.text), "answers": answers}
        groups.append((not group.is_useful, shown, group.asked))
    chosen = sorted(groups, key=lambda one: one[0])[:_GROUPS_KEPT]
    kept = [shown | ({"thumbnails": asked.thumbnails} if asked.images else {}) for _, shown, asked in chosen]
    earlier = json.loads(artifacts.files[ROLLOUTS])["groups"] if ROLLOUTS in artifacts.files else []
    artifacts.files[ROLLOUTS] = json.dumps(formats.ARTIFACT.stamped({"groups": earlier + kept}), indent=1) + "\n"


def _shortened(value: Any) -> Any:
    """A long text keeps both its ends, since that is where the question and the final answer are."""
    if not isinstance(value, str) or len(value) <= _CHARACTERS_KEPT:
        return value
    half = _CHARACTERS_KEPT // 2
    return f"{value[:half]}\n[{len(value) - 2 * half:,} characters left out]\n{value[-half:]}"
