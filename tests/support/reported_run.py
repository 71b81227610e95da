"""The folder of a finished search, written directly, with markup wherever a user's text can stand."""

import json

from detalign.common.files import write_json
from detalign.data.report.summary import DataReport
from detalign.experiment.file import load_experiment
from detalign.runtime.storage.claim import claim
from detalign.runtime.storage.run_folder import RunFolder
from tests.support.judging import comparison
from tests.support.runs import write_experiment

MARKUP = "</script><img src=x onerror=console.error(1)><a href='//x'>[b]**y**</a>{{7*7}}\x1b[2J"
PAIRS = 200


def predictions(right):
    """The first `right` pairs are ranked right. The chosen answer is the shorter in 70% of them."""
    return [
        {
            "index": n,
            "origin": f"a.jsonl:{n}",
            "correct": int(n < right),
            "chosen_length": n % 10,
            "rejected_length": 6.5,
        }
        for n in range(PAIRS)
    ]


def write_artifacts(folder, right=150):
    write_json(folder / "trial.json", {"format": 1, "layout": "packed", "reference": "cached", "warnings": [MARKUP]})
    write_json(folder / "samples.json", {"format": 1, "samples": [{"prompt": MARKUP, "before": "no", "after": "yes"}]})
    data = DataReport(
        kind="paired", max_length=64, streaming=False, rows_read=1001, train=800, eval=PAIRS,
        sources=[{"name": MARKUP, "layout": "pairs", "rows_read": 1001, "train": 800, "eval": PAIRS, "weight": 1.0}],
        dropped={MARKUP: 1}, dropped_rows={MARKUP: [MARKUP]}, repeats=0, contradictions=0, shared_prompts=0,
        findings={}, finding_rows={}, lengths={"prompt": {"median": 9, "max": 12, "edges": [8, 16], "counts": [1, 3]}},
        cut={"prompts": 0, "answers": 0}, longer_wins=0.3, desirable=None, tokens={"packed": 9, "padded": 20},
        warnings=[MARKUP],
    )  # fmt: skip
    write_json(folder / "data.json", data.as_json())
    pair = {"origin": MARKUP, "prompt": "p", "chosen": MARKUP, "rejected": "r", "margin": -1.5}
    write_json(folder / "worst.json", {"format": 1, "pairs": [pair]})
    (folder / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in predictions(right)))


def write_search(path, rights=(120, 180, 150, None), comparisons=(), **hyperparameters):
    """Trial n ranks `rights[n - 1]` pairs right, or failed. The third one's chosen log-probs collapse.

    With `comparisons`, one a trial, the search is on win rate.
    """
    searched = {
        "model_name": "org/model",
        "datasets": ["a.jsonl"],
        "dpo_beta": {"type": "categorical", "vals": [0.05, 2]},
        "tokenizer_name": {"type": "categorical", "vals": ["org/other", MARKUP]},
    }
    searcher = {"name": "grid", "metric": "eval_win_rate" if comparisons else "eval_accuracy"}
    searcher["smaller_is_better"] = False
    file = write_experiment(path.with_suffix(".yaml"), searched | hyperparameters, searcher=searcher, name=MARKUP)
    experiment, run = load_experiment(file), RunFolder(path)
    with claim(run, experiment):
        for number, (point, right) in enumerate(zip(experiment.points, rights, strict=True), start=1):
            trial = run.trial(number)
            if right is None:
                trial.update_status(state="failed", error=MARKUP)
                continue
            fall = 80 if number == 3 else 1
            validation = {
                "eval_accuracy": right / PAIRS,
                "eval_length_accuracy": 0.7,
                "eval_loss": 0.6,
                "eval_logps/chosen": -100 - fall,
                "eval_rewards/chosen": -fall * point["dpo_beta"],
            }
            if comparisons:
                validation |= comparisons[number - 1].metrics
                write_json(trial.model / "artifacts" / "answers.json", comparisons[number - 1].as_json())
            rows = [{"step": step, "group": "training", "loss": 1 / step} for step in range(1, 1001)]
            trial.write_metrics([*rows, {"step": 1000, "group": "validation"} | validation])
            write_artifacts(trial.model / "artifacts", right)
            trial.update_status(state="completed", steps=1000, model_step=1000, links={"W&B": "javascript:alert(1)"})
        summaries = [run.trial(n).summary(experiment.hparams(p)) for n, p in enumerate(experiment.points, start=1)]
        run.write_summary(experiment, summaries)
    return run


def write_judged_search(path, **hyperparameters):
    """Trial 1 is unchanged, 2 is the best, 3 is a little worse, and 4 wins most but loops."""
    comparisons = [
        comparison([0.5] * 200, kl=1e-8, text=MARKUP),
        comparison([1, 1, 1, 0.5, 0] * 40, text=MARKUP),
        comparison([1, 1, 0.5, 0.5, 0] * 40, kl=0.01, text=MARKUP),
        comparison([1] * 200, kl=4.0, text=MARKUP, loops=True),
    ]
    return write_search(path, (190, 150, 150, 199), comparisons, **hyperparameters)


SAMPLED_STEPS = 40


def write_sampled_run(path, changed=None, judged=None, model_step=SAMPLED_STEPS, **hyperparameters):
    """A sound GRPO trial. `changed` replaces curves by functions of the step, or removes them."""
    given = {"model_name": "org/model", "datasets": ["a.jsonl"], "judge": ["r.py:is_right", "r.py:format"]}
    searcher = {"name": "single", "metric": "eval_win_rate", "smaller_is_better": False}
    file = write_experiment(path.with_suffix(".yaml"), given | hyperparameters, "grpo", searcher=searcher)
    steady = {"score/format": 1, "entropy": 0.8, "equal_rewards_rate": 0.4, "answer_tokens": 30, "stop_rate": 0.9}
    steady |= {"loss": 0, "clip_rate": 0, "skipped_rate": 0.4, MARKUP: 7}
    curves = dict.fromkeys(("score", "score/is_right"), lambda step: min(0.3 + step * 0.055 / 4.5, 0.7))
    curves |= {name: lambda _, value=value: value for name, value in steady.items()} | (changed or {})
    rows = [
        {"step": step, "group": "training"} | {name: curve(step) for name, curve in curves.items() if curve}
        for step in range(1, SAMPLED_STEPS + 1)
    ]
    answers = [
        {"text": "a", "finished": True, "score": None, "parts": {"is_right": None}, "notes": {MARKUP: None}},
        {"text": "b", "finished": False, "score": 0.0, "parts": {"is_right": 0.0}, "notes": {MARKUP: [1, 2]}},
        {"text": MARKUP, "finished": True, "score": 1.0, "parts": {"is_right": 1.0}, "notes": {MARKUP: MARKUP}},
    ]
    answers.append(answers[1])
    groups = [{"step": step, "origin": MARKUP, "prompt": MARKUP, "answers": answers} for step in (1, SAMPLED_STEPS)]
    experiment, run, judged = load_experiment(file), RunFolder(path), judged or comparison([1, 1, 1, 0] * 20)
    with claim(run, experiment):
        trial = run.trial(1)
        trial.write_metrics([*rows, {"step": model_step, "group": "validation"} | judged.metrics])
        facts = {"format": 1, "validation": {"step": model_step, "metrics": judged.metrics}}
        files = {"trial": facts, "answers": judged.as_json(), "rollouts": {"format": 1, "groups": groups}}
        for name, content in files.items():
            write_json(trial.model / "artifacts" / f"{name}.json", content)
        trial.update_status(state="completed", steps=SAMPLED_STEPS, model_step=model_step)
        run.write_summary(experiment, [trial.summary(experiment.hparams(experiment.points[0]))])
    return run
