"""Everything that can be found wrong with an experiment before any of it runs."""

import math
import os
from pathlib import Path

import pathspec

from detalign.common.errors import InputError, suggest
from detalign.config.answer_metrics import ANSWER_METRICS, JUDGE_METRICS
from detalign.config.combinations import check_trial
from detalign.config.generation import Generation
from detalign.config.libraries import integration_warnings
from detalign.config.searcher import Searcher
from detalign.config.settings import MODERN_GPU, Hardware, Settings, resolve_settings
from detalign.config.training_args import no_effect_warnings
from detalign.config.user_code import check_function, file_of
from detalign.experiment.file import Experiment, naming, with_all_unknown_keys
from detalign.experiment.master_rules import check_like_master, check_no_logged_credential, cluster_warnings
from detalign.methods import METHODS, Method

_CLUSTER_ONLY = {
    "bind_mounts",
    "checkpoint_storage",
    "environment",
    "integrations",
    "log_policies",
    "pbs",
    "profiling",
    "retention_policy",
    "slurm",
}


def check_experiment(experiment: Experiment, for_cluster: bool = True, trains_longer: bool = False) -> list[str]:
    """Raises InputError for the first fault, and returns warnings.

    With `trains_longer`, the length is that of the trials which `run --trial` names, and ASHA does not stop those.
    """
    with naming(experiment.path), with_all_unknown_keys(experiment.raw):
        check_like_master({k: v for k, v in experiment.raw.items() if for_cluster or k not in _CLUSTER_ONLY})
        if for_cluster:
            check_no_logged_credential(experiment.raw)
    searcher = experiment.searcher
    # A master draws other random points than we do, so the ends of each range must be valid too.
    corners = [] if searcher.name == "grid" else experiment.space.corners()
    warnings = search_warnings(experiment) + (cluster_warnings(experiment.raw) if for_cluster else [])
    for point in experiment.points + [corner for corner in corners if corner]:
        hp = experiment.trial(point)
        with naming(experiment.path, point):
            settings = checked_settings(hp, experiment.slots, MODERN_GPU)
            _check_searcher_metrics(experiment, hp)
            _check_user_files(hp)
        with naming(experiment.path):
            check_direction(searcher.metric, searcher.smaller_is_better, len(experiment.points), hp, settings)
        warnings += [] if trains_longer else _asha_warnings(searcher, settings)
        warnings += no_effect_warnings(hp.training_args) + integration_warnings(settings, for_cluster)
        warnings += _judging_warnings(searcher, hp)
        warnings += _split_warnings(hp, settings)
        warnings += _upload_warnings(hp) if for_cluster else []
    return list(dict.fromkeys(warnings))


def checked_settings(hp: Method, slots: int, hardware: Hardware) -> Settings:
    """One trial's settings. Raises InputError if they cannot work."""
    settings = resolve_settings(hp, slots, hardware)
    check_trial(hp, settings)
    metric, known = settings.metric_for_best_model, [name for name in hp.validation_metrics if name.startswith("eval_")]
    if metric and metric not in known:
        raise InputError(f"`training_args.metric_for_best_model`: {_never_reported(metric, hp, set(known))}")
    return settings


def check_searcher_metric(metric: str, hp: Method) -> None:
    """A trial checks this too, since a file may be submitted unchecked, and the metric is first missed at its end."""
    if metric in ANSWER_METRICS | JUDGE_METRICS and metric not in hp.validation_metrics:
        raise InputError(f"`searcher.metric`: {_never_reported(metric, hp, set(hp.validation_metrics))}")


def check_direction(metric: str, smaller_is_better: bool, trials: int, hp: Method, settings: Settings) -> None:
    """A trial checks this too, since a file may be submitted unchecked. One trial and its last step choose nothing."""
    if (trials > 1 or settings.load_best_model_at_end) and (wrong := _wrong_direction(metric, smaller_is_better, hp)):
        raise InputError(wrong)


def _wrong_direction(metric: str, smaller_is_better: bool, hp: Method) -> str | None:
    better = hp.validation_metrics.get(metric)
    if better is None or smaller_is_better == (better == "lower"):
        return None
    default = " Determined's default is `true`." * smaller_is_better
    return (
        f"The searcher takes the {'lowest' if smaller_is_better else 'highest'} `{metric}` for the best. "
        f"Set `searcher.smaller_is_better: {str(better == 'lower').lower()}`.{default}"
    )


def _check_searcher_metrics(experiment: Experiment, hp: Method) -> None:
    searcher, reported = experiment.searcher, set(hp.validation_metrics)
    check_searcher_metric(searcher.metric, hp)
    has_own_prompts = hp.generation.datasets and searcher.metric in ANSWER_METRICS | JUDGE_METRICS
    if searcher.name != "single" and not (hp.holds_out or has_own_prompts):
        raise InputError(
            f"a search compares trials by `{searcher.metric}`, which is never reported with `eval_fraction: 0`. "
            "Hold data out: raise `eval_fraction`, or set `eval_datasets`."
        )
    if searcher.metric not in reported and hp.holds_out:
        raise InputError(f"`searcher.metric`: {_never_reported(searcher.metric, hp, reported)}")
    if searcher.rungs and searcher.time_metric not in reported:
        raise InputError(
            f"`searcher.time_metric`: `{searcher.time_metric}` is never reported. Write `batches`, which counts steps."
        )


def _never_reported(metric: str, hp: Method, reported: set[str]) -> str:
    advice = hp.why_never_reported(metric)
    if metric not in ANSWER_METRICS | JUDGE_METRICS:
        fix = f"Did you mean `eval_{metric}`?" if f"eval_{metric}" in reported else suggest(metric, reported)
        fix += f" {advice}" if advice else ""
    elif advice:
        fix = advice
    elif hp.is_reward_model:
        fix = "A reward model writes no answers. Use `eval_accuracy`."
    elif metric in ANSWER_METRICS:
        fix = "`samples: 0` without a judge turns generation off. Remove it."
    elif hp.judge:
        fix = "An endpoint compares answers, and gives no scores. Use `eval_win_rate`."
    else:
        fix = "It needs a judge. Set `judge` to a reward model, a function or an endpoint."
    return f"`{metric}` is never reported. {fix}"


def _check_user_files(hp: Method) -> None:
    """An absolute path may exist on the cluster alone."""
    for key, names in hp.user_functions.items():
        for name in names:
            try:
                check_function(name)
            except InputError as error:
                raise InputError(f"`{key}`: {error}") from None
    for judge in hp.judges:
        if judge.rubric and not (path := Path(judge.rubric).expanduser()).is_absolute() and not path.is_file():
            raise InputError(f"`judge`: there is no file {judge.rubric}. A relative path starts at {Path.cwd()}.")


def _upload_warnings(hp: Method) -> list[str]:
    """`det experiment create FILE .` uploads the working folder, less what .detignore names."""
    ignore = Path(".detignore")
    ignored = pathspec.GitIgnoreSpec.from_lines(ignore.read_text().splitlines() if ignore.is_file() else [])
    files = filter(None, (file_of(name) for names in hp.user_functions.values() for name in names))
    return [
        f"{file} does not go up to the cluster with this folder. Move it here, outside what .detignore names."
        for file in files
        if not file.is_absolute() and ((path := os.path.normpath(file)).startswith("..") or ignored.match_file(path))
    ]


def _judging_warnings(searcher: Searcher, hp: Method) -> list[str]:
    warnings = hp.warnings(searcher)
    if not (hp.answers_prompts or hp.sampled_answers) and hp.generation != Generation():
        warnings.append("`generation` has no effect, since `samples: 0` without a judge turns generation off.")
    return warnings


def _asha_warnings(searcher: Searcher, settings: Settings) -> list[str]:
    if not searcher.rungs or searcher.time_metric != "batches":
        return []
    warnings, steps = [], settings.max_steps if settings.max_steps > 0 else searcher.rungs[-1]
    if steps != searcher.max_time:
        warnings.append(
            f"`training_args.max_steps` is {steps}, but `searcher.max_time` is {searcher.max_time}. Make them equal."
        )
    if len(searcher.rungs) > 1 and not settings.has_default_warm_up:
        given = settings.training_args["warmup_steps"]
        warmup = given if given >= 1 else math.ceil(given * steps)
        if searcher.rungs[0] <= warmup and settings.lr_scheduler_type != "constant":
            warnings.append(
                f"ASHA's first rung is at step {searcher.rungs[0]}, within the {warmup:g} steps of warm-up, so it "
                "will stop trials before they differ. Lower `warmup_steps` or `searcher.max_rungs`."
            )
    return warnings


def _split_warnings(hp: Method, settings: Settings) -> list[str]:
    split, micro_batches = settings.parallelism, settings.gradient_accumulation_steps
    if split.sharding == "fsdp2" and settings.slots == split.tp:
        return ["`training_args.fsdp` has no second rank to shard over, so it saves no memory."]
    if split.pp > 1 and not hp.max_tokens_per_batch and micro_batches < 2 * split.pp:
        return [
            f"With {micro_batches} micro-batch(es) a step, each of {split.pp} pipeline stages waits for "
            f"{(split.pp - 1) / (micro_batches + split.pp - 1):.0%} of the time. Raise `gradient_accumulation_steps` "
            f"to {4 * split.pp} or more, and lower `per_device_train_batch_size`."
        ]
    return []


def search_warnings(experiment: Experiment) -> list[str]:
    """About a search that would run, and name the wrong winner."""
    searcher, axes = experiment.searcher, experiment.space.axes
    warnings = []
    if searcher.name == "single" and axes:
        warnings.append(f"The searcher is `single`, so one random value is drawn for: {', '.join(axes)}.")
    if searcher.name != "single" and not axes:
        warnings.append("No hyperparameter has a search space, so all trials are the same.")
    scaling = [name for name in axes if name.partition(".")[0] in METHODS[experiment.method].loss_scale_keys]
    if searcher.metric == "eval_loss" and scaling:
        warnings.append(
            f"The search compares `eval_loss` across {', '.join(scaling)}, and the loss has another scale at each "
            "value. Search on `eval_win_rate` with a judge, or a reward model on `eval_accuracy`, and set "
            "`smaller_is_better: false`."
        )
    targets = [name for name in axes if name.partition(".")[0] in METHODS[experiment.method].target_keys]
    if targets and searcher.metric not in ANSWER_METRICS | JUDGE_METRICS:
        warnings.append(
            f"The search compares `{searcher.metric}` across {', '.join(targets)}, which changes what a trial is "
            "measured against, so the easiest target wins. Set `judge`, and search on `eval_win_rate` with "
            "`smaller_is_better: false`."
        )
    on_pairs = METHODS[experiment.method].ranks_pairs and searcher.metric.endswith(("accuracy", "accuracies"))
    if on_pairs and searcher.name != "single" and "training_args.learning_rate" in axes:
        warnings.append(
            f"The search ranks learning rates on `{searcher.metric}` alone, which cannot see how far a model moved or "
            "what it writes, so the winner may be no better than the start. Set `judge`, and search on `eval_win_rate`."
        )
    return warnings + _direction_warnings(experiment)


def _direction_warnings(experiment: Experiment) -> list[str]:
    searcher = experiment.searcher
    try:
        hp = experiment.first_trial()
    except InputError:  # `check` names the fault, and a report on an old run must still open
        return []
    if wrong := _wrong_direction(searcher.metric, searcher.smaller_is_better, hp):
        return [wrong]
    baselines = {name for name, better in hp.validation_metrics.items() if not better} - ANSWER_METRICS.keys()
    if searcher.name != "single" and searcher.metric in baselines:
        return [f"`{searcher.metric}` does not depend on the model, so it cannot rank trials."]
    return []
