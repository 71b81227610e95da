"""The report's plots, as Plotly figures."""

import html
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from plotly.colors import qualitative

from detalign.common.terminal import printable
from detalign.config.answer_metrics import flags_of
from detalign.config.search_space import show_point, show_value
from detalign.evaluation.intervals import Estimate
from detalign.reports.learning import reward_parts
from detalign.reports.results import Results, TrialResult
from detalign.reports.words import SAMPLING_CURVES, is_share

_BEST = "#0b6bcb"
_STATE_COLOURS = {"completed": "#3d9970", "stopped": "#9aa5b1"}
_CURVES = (
    "eval_win_rate",
    "eval_kl",
    "eval_accuracy",
    "eval_balanced_accuracy",
    "eval_loss",
    "eval_reverse_kl",
    "eval_forward_kl",
    "loss",
    "eval_rewards/margins",
    "eval_logps/chosen",
    "grad_norm",
    "learning_rate",
    "tokens_per_second",
)
_NOT_DRAWN = {"epoch", "effective_token_ratio", "score_std", "skipped_rate", "skipped_prompts"}
_MOST_POINTS = 400
_LEAST_KL = 1e-6
"""A log axis has no place for 0."""


@dataclass(frozen=True)
class Figure:
    title: str
    data: list[dict[str, Any]]
    layout: dict[str, Any]
    note: str = ""


def _text(value: str) -> str:
    """Plotly obeys some tags in its labels, and decodes entities."""
    return html.escape(printable(value), quote=False)


def _label(trial: TrialResult) -> str:
    return f"trial {trial.id}: {show_point(trial.point)}".removesuffix(": ")


def _layout(metric: str, x: dict[str, Any]) -> dict[str, Any]:
    share = {"tickformat": ".0%", "hoverformat": ".1%"} if is_share(metric) else {"tickformat": ".5~g"}
    axis = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True}
    return {
        "xaxis": axis | x,
        "yaxis": axis | share,
        "height": 260,
        "margin": {"l": 45, "r": 10, "t": 10, "b": 40},
        "showlegend": False,
        "hovermode": "closest",
        "font": {"family": "system-ui, sans-serif", "size": 12},
    }


def trial_colours(results: Results) -> dict[int, str]:
    colours = dict(zip((trial.id for trial in results.trials), itertools.cycle(qualitative.Pastel), strict=False))
    return colours | ({results.best.id: _BEST} if results.best else {})


def _thinned(curve: dict[int, float]) -> tuple[list[int], list[float]]:
    """A long curve as the means of runs of steps, so that the page stays small."""
    steps, size = list(curve), -(-len(curve) // _MOST_POINTS)
    runs = [steps[start : start + size] for start in range(0, len(steps), size)]
    return [run[-1] for run in runs], [sum(curve[step] for step in run) / len(run) for run in runs]


@dataclass(frozen=True)
class Line:
    label: str
    trial: TrialResult
    colour: str
    width: float = 2


def curve(metric: str, lines: Iterable[Line], extra: dict[str, Any] | None = None) -> Iterator[Figure]:
    """One metric by step, if any of the trials logged it. `extra` is added to the layout."""
    traces = []
    for line in lines:
        if values := line.trial.curve(metric):
            x, y = _thinned(values)
            traces.append(
                {
                    "x": x,
                    "y": y,
                    "text": _text(line.label),
                    "hoverinfo": "x+y+text",
                    "mode": "lines+markers" if len(x) <= 20 else "lines",
                    "marker": {"size": 5},
                    "line": {"color": line.colour, "width": line.width},
                }
            )
    if traces:
        layout = _layout(metric, {"title": {"text": "step"}, "rangemode": "tozero"})
        yield Figure(metric, traces, layout | (extra or {}), SAMPLING_CURVES.get(metric, ""))


def curve_names(results: Results) -> list[str]:
    """The searcher's metric first. The user's own are among them, and events that never happened are not."""
    hp = results.settings_of(results.leading) if results.leading else None
    passed_over = _NOT_DRAWN | {metric.name for metric in (hp.objective.metrics if hp else ())}
    logged = [name for trial in results.trials for name in trial.training_metrics]
    sampled = []
    if "answer_tokens" in logged:
        parts = [name for trial in results.trials for name in reward_parts(trial)]
        goal = "score" if any(trial.trains_on_a_judge for trial in results.trials) else "loss"
        sampled = [goal, "eval_score", "eval_win_rate", *parts, *SAMPLING_CURVES]
    others = [name for name in logged if name not in passed_over and name not in _CURVES]

    def is_telling(name: str) -> bool:
        is_rare = name == "clip_rate" or (name.startswith("tools/") and name not in SAMPLING_CURVES)
        return not is_rare or any(any(trial.curve(name).values()) for trial in results.trials)

    ordered = (*sampled, *others, *_CURVES) if sampled else (*_CURVES, *others)
    return list(filter(is_telling, dict.fromkeys((results.experiment.searcher.metric, *ordered))))


def curves(results: Results) -> Iterator[Figure]:
    colours = trial_colours(results)
    lines = [
        Line(_label(trial), trial, colours[trial.id], 3 if trial is results.best else 1.5)
        for trial in sorted(results.trials, key=lambda trial: trial is results.best)  # the best is drawn on top
    ]
    for metric in curve_names(results):
        yield from curve(metric, lines, _line_to_beat(results, metric))


def _line_to_beat(results: Results, metric: str) -> dict[str, Any]:
    if metric == "eval_win_rate":
        return _level(0.5, "no better")
    if results.comparison and metric == "eval_score":
        level = results.comparison.baseline_metrics.get(metric)
        return {} if level is None else _level(level, "starting model")
    level = results.best.value("eval_length_accuracy") if results.best and metric == "eval_accuracy" else None
    return {} if level is None else _level(level, "length alone")


def _level(level: float, text: str) -> dict[str, Any]:
    line = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": level, "y1": level}
    label = {"text": text, "textposition": "end", "yanchor": "bottom", "font": {"color": "#6b7683"}}
    return {"shapes": [line | {"line": {"dash": "dot", "color": "#6b7683", "width": 1}, "label": label}]}


@dataclass(frozen=True)
class ModelPoint:
    label: str
    metrics: dict[str, Any]
    win_rate: Estimate | None
    best: bool
    stopped: bool = False


def trial_points(results: Results) -> list[ModelPoint]:
    points = []
    for trial in results.ranked:
        comparison = trial.artifacts.comparison
        interval = comparison.estimates.get("eval_win_rate") if comparison else None
        points.append(
            ModelPoint(_label(trial), trial.metrics, interval, trial is results.best, trial.state == "stopped")
        )
    return points


def win_rate_against_kl(points: list[ModelPoint]) -> list[Figure]:
    traces = []
    for point in reversed(points):  # the best is drawn on top
        kl, rate, flags = point.metrics.get("eval_kl"), point.metrics.get("eval_win_rate"), flags_of(point.metrics)
        if kl is None or rate is None:
            continue
        colour = (
            _BEST if point.best else "#c0392b" if flags else _STATE_COLOURS["stopped" if point.stopped else "completed"]
        )
        symbol = ("x" if flags else "circle") + "-open" * point.stopped
        trace: dict[str, Any] = {"x": [max(kl, _LEAST_KL)], "y": [rate], "mode": "markers", "hoverinfo": "x+y+text"}
        trace["text"] = _text(point.label + "".join(f" ({flag})" for flag in flags))
        trace["marker"] = {"color": colour, "size": 14 if point.best else 9, "symbol": symbol}
        if found := point.win_rate:
            bars = {"array": [found.high - rate], "arrayminus": [rate - found.low]}
            trace["error_y"] = bars | {"color": colour, "thickness": 1, "width": 0}
        traces.append(trace)
    axis = {"type": "log", "exponentformat": "e", "title": {"text": "KL divergence, in nats per token"}}
    layout = _layout("eval_win_rate", axis) | _level(0.5, "no better") | {"height": 340}
    return [Figure("eval_win_rate by eval_kl", traces, layout)] if traces else []


def against_hyperparameters(results: Results) -> Iterator[Figure]:
    metric = results.experiment.searcher.metric
    trials = [trial for trial in reversed(results.ranked) if trial.value(metric) is not None]
    for name in results.experiment.space.axes if trials else ():
        x = [trial.point[name] for trial in trials]
        if all(type(value) in (int, float) for value in x):
            axis: dict[str, Any] = {"type": "log" if min(x) > 0 and max(x) >= 10 * min(x) else "linear"}
            if len(set(x)) <= 6:
                axis |= {"tickvals": sorted(set(x)), "ticktext": [show_value(value) for value in sorted(set(x))]}
        else:
            x, axis = [_text(show_value(value)) for value in x], {"type": "category"}
        trace = {
            "x": x,
            "y": [trial.value(metric) for trial in trials],
            "text": [_text(f"{_label(trial)} ({trial.state})") for trial in trials],
            "hoverinfo": "y+text",
            "mode": "markers",
            "marker": {
                "color": [_BEST if trial is results.best else _STATE_COLOURS[trial.state] for trial in trials],
                "size": [14 if trial is results.best else 9 for trial in trials],
                "symbol": ["circle-open" if trial.state == "stopped" else "circle" for trial in trials],
            },
        }
        layout = _layout(metric, axis | {"exponentformat": "e", "title": {"text": _text(name)}})
        yield Figure(
            f"{metric} by {name.removeprefix('training_args.')}", [trace], layout | _line_to_beat(results, metric)
        )


def lengths(data: dict[str, Any]) -> Iterator[Figure]:
    """The data report's histograms."""
    for side, found in data.get("lengths", {}).items():
        bars = {"type": "bar", "x": [f"≤{edge}" for edge in found["edges"]], "y": found["counts"]}
        layout = _layout("examples", {"type": "category", "title": {"text": "tokens, before truncation"}})
        title = f"{side}: median {found['median']:,} tokens, longest {found['max']:,}"
        yield Figure(title, [bars | {"marker": {"color": "#7fa9d6"}}], layout | {"height": 200})
