"""Writes this folder's pages from the code: `python docs/reference/generate.py`.

A setting's entry is the docstring below its field, and an option's is its `help`.
"""

import ast
import functools
import inspect
import itertools
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from checkpoints_util.cli import app as detalign_ckpt
from detalign.cli.main import app as detalign
from detalign.config.answer_metrics import AGREEMENT, ANSWER_METRICS, JUDGE_METRICS, PART_SCORE, TOOL_METRICS
from detalign.config.base import Section, sections_in
from detalign.config.hyperparameters import Hyperparameters
from detalign.config.judge import JudgeSettings, WeightedJudgeSettings
from detalign.config.metrics import Metric
from detalign.config.roles import JUDGING, MAY_CHANGE
from detalign.config.searcher import Searcher
from detalign.config.training_args import ARGUMENTS, REFUSED
from detalign.methods import METHODS, parse_hyperparameters

FOLDER = Path(__file__).parent
COMMAND = "python docs/reference/generate.py"

TRAINING_METRICS = {
    "learning_rate": "The rate at that step.",
    "grad_norm": "The gradient's norm, before clipping.",
    "epoch": "Passes over the data so far.",
    "tokens_per_second": "Of all ranks, without padding or validation time. A shared token counts once.",
    "effective_token_ratio": "Useful tokens over computed ones: 1 when packed.",
}
ON_POLICY_METRICS = {
    "score": "The judge's mean score of the sampled answers. An endpoint gives none.",
    "score_std": "The standard deviation of those scores.",
    "score/NAME": "The mean score of one judge in a list, before its weight.",
    "equal_rewards_rate": "The share of prompts whose answers all got one score: TRL's `frac_reward_zero_std`.",
    "entropy": "For GRPO, in nats per token: minus the mean log-prob of the sampled tokens.",
    "answer_tokens": "The answers' mean length.",
    "stop_rate": "The share that end their turn.",
    "skipped_rate": "The share of prompts that gave nothing to train on.",
    "skipped_prompts": "Their count since the start.",
    "server_gap": "With a server, the mean difference between its log-probs and ours.",
    "tools/turns": "With tools, the assistant's turns in an answer.",
    "tools/call_frequency": "The tool calls in an answer, as in TRL.",
    "tools/EVENT_frequency": "The share of calls with a `failure`, `timeout`, `malformed`, `truncation` or `print`.",
}
# Each metric that a method or a judge declares needs an entry.
MEANINGS = {
    "loss": "Its scale depends on the loss and on beta.",
    "kl": "KL from the reference in nats per token, with `on_policy` only.",
    "clip_rate": "The share of trained tokens whose ratio GRPO clipped.",
    "rewards/chosen": "The chosen answers' mean reward, as in TRL.",
    "rewards/rejected": "The same for the rejected ones.",
    "rewards/margins": "The difference of the two.",
    "rewards/accuracies": "The share of pairs that the reward ranks right.",
    "logps/chosen": "The chosen answers' mean log-prob.",
    "logps/rejected": "The same for the rejected ones.",
    "eval_accuracy": "The share of pairs that the reward ranks right. A tie counts half. For SFT, "
    "next-token accuracy. For distillation, how often student and teacher like the same token best.",
    "eval_forward_kl": "For distillation: KL(teacher || student) in nats per token, at temperature 1.",
    "eval_reverse_kl": "The same for KL(student || teacher).",
    "eval_balanced_accuracy": "The mean of two accuracies: where the longer answer was chosen, and the shorter.",
    "eval_length_accuracy": "The accuracy of guessing by length. An accuracy near it may mean nothing.",
    "eval_logp_accuracy": "Ranks by mean log-prob per token, so it compares losses with and without a reference.",
    "eval_kl": "KL from the starting model, in nats per token.",
    "eval_answer_tokens": "The answers' mean length.",
    "eval_stop_rate": "The share that end their turn.",
    "eval_repeat_rate": "The share that loop: half their 4-grams are repeats, or a few tokens keep recurring.",
    "eval_tool_calls": "The tool calls in an answer.",
    "eval_tool_failures": "Those of them that failed.",
    "eval_unchanged": "1 if the model is flagged as unchanged.",
    "eval_degenerate": "1 if it is flagged as degenerate.",
    "eval_win_rate": "The share of prompts on which the answer beats the starting model's. A tie counts half.",
    "eval_lc_win_rate": "The length-controlled win rate. It is never above `eval_win_rate`.",
    "eval_score": "The judge's mean score. An endpoint gives none.",
    f"{PART_SCORE}NAME": "The mean score of one judge in a list, before its weight.",
    "eval_unjudged_rate": "The share of answers for which the judge gave no result.",
    AGREEMENT: "The share of held-out pairs that the judge ranks as their labels do.",
}


def codes(names: Iterable[Any], between: str = ", ") -> str:
    return between.join(f"`{name if isinstance(name, str) else json.dumps(name)}`" for name in names)


def entry(name: str, remark: str, text: str | None) -> str:
    if not text:
        raise ValueError(f"`{name}` has no description.")
    return f"- `{name}`{f' ({remark})' if remark else ''}: {text}"


@functools.cache
def docstrings(section: type) -> dict[str, str]:
    """Of its fields, and of those that it inherits."""
    found = {}
    for owner in reversed([one for one in section.__mro__ if issubclass(one, Section)]):
        for field, below in itertools.pairwise(ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = " ".join(below.value.value.split())
    return found


def choices_in(annotation: Any) -> list[Any]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [] if get_origin(annotation) is dict else [one for part in get_args(annotation) for one in choices_in(part)]


def default_and_choices(field: FieldInfo) -> str:
    default = field.default if isinstance(field.default, list) else [field.default]
    default = [] if field.is_required() else [one for one in default if isinstance(one, str | int | float)]
    others = [choice for choice in choices_in(field.annotation) if choice not in default]
    choices = f"{'or' if default else 'one of'} {codes(others)}" if others else ""
    return "; ".join(filter(None, ["required" * field.is_required(), codes(default), choices]))


def settings_of(section: type[Section], left_out: Iterable[str] = ()) -> str:
    fields = {name: field for name, field in section.model_fields.items() if not (name in left_out or field.exclude)}
    return "\n".join(entry(name, default_and_choices(fields[name]), docstrings(section).get(name)) for name in fields)


def sections_below(section: type[Section], above: str = "") -> Iterator[tuple[type[Section], str]]:
    for name, field in section.model_fields.items():
        if not field.exclude and (inner := next(sections_in(field.annotation), None)):
            yield inner, above + name
            yield from sections_below(inner, f"{name}.")


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "An experiment file is a Determined configuration, whose `entrypoint` ends in the method. Relative paths start "
        "at the working directory, and an unknown key is an error. The value in brackets is the default."
    )
    yield from ("## `hyperparameters`", settings_of(Hyperparameters))
    for name, method in METHODS.items():
        full, lora = (f"{rate:.0e}".replace("e-0", "e-") for rate in method.learning_rates)
        yield f"## For `detalign.entrypoints.{name}`"
        dropout = "kept" if method.keeps_dropout else "off"
        yield f"The default learning rate is {full}, or {lora} with LoRA. The model's dropout is {dropout}."
        yield settings_of(method, left_out=Hyperparameters.model_fields)

    first_names: dict[type[Section], str] = {}
    for method in METHODS.values():
        for section, name in sections_below(method):
            first_names.setdefault(section, name)
    told: set[type[Section]] = set()
    for section, name in first_names.items():
        # What it shares with an earlier section is left to its own docstring.
        shared = {key for base in told & set(section.__mro__[1:]) for key in base.model_fields}
        told |= {base for base in section.__mro__ if issubclass(base, Section)}
        yield f"## `{name}`"
        if section is JudgeSettings:
            yield settings_of(WeightedJudgeSettings)
        else:
            yield from (
                inspect.cleandoc(section.__doc__ or ""),
                settings_of(section, shared - {*section.__annotations__}),
            )

    yield "## `training_args`"
    yield "These differ from transformers' own:"
    yield "\n".join(entry(name, "", argument.differs) for name, argument in ARGUMENTS.items() if argument.differs)
    yield f"These cannot be changed: {codes(REFUSED)}. Schedule-free, layerwise and LOMO optimizers are refused."
    yield from ("## `searcher`", settings_of(Searcher))

    roles = {name: method.roles()[name].role for method in METHODS.values() for name in method.model_fields}
    free = [name for name, role in roles.items() if role & MAY_CHANGE and name != "training_args"]
    fixed = [name for name, argument in ARGUMENTS.items() if not argument.role & MAY_CHANGE]
    yield "## What a resume may change"
    yield (
        "On a cluster, `det experiment continue --config` may change these, as long as the starting weights and the "
        f"tokenized data stay the same: {codes(free)}. A change to "
        f"{codes((name for name, role in roles.items() if role & JUDGING), ' or ')} gives a warning, and is refused "
        "once it has chosen a best step."
    )
    yield (
        f"The number of examples in a step cannot change, and nor can `data_seed`, {codes(fixed)}. A new length "
        "gives a warning. A new precision gives a warning, or under DeepSpeed an error."
    )


def leaf_commands(command: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from leaf_commands(inner, f"{name} {word}")


def parameter_entry(parameter: Any, context: typer.Context) -> tuple[str, str]:
    """Its name as `--help` has it, less the type, and its line."""
    name, shown = parameter.get_help_record(context)
    text = re.sub(r"\s*\[default: .*?\]", "", parameter.help or "")
    remark = found[1] if (found := re.search(r"\[default: (.*?)(; [^];]*[<>]=[^]]*)?\]", shown)) else ""
    if remark and not text:
        remark, text = "", f"Default: {remark}."
    if text and (choices := re.search(r"\w+(\|\w+)+", name)):
        text += f" One of {codes(choices[0].split('|'))}."
    name = re.sub(r" <.*>", "", name)
    if parameter.param_type_name != "option":
        name = name.upper()
    elif parameter.required:
        remark = "required"
    elif parameter.secondary_opts and parameter.default:
        remark = "on"
    return name, entry(name, remark, text)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield (
        "The value in brackets is the default. `detalign --version` prints the version. See also the "
        "[exit statuses](../files.md#exit-statuses)."
    )
    told: set[str] = set()
    for program, app in (("detalign", detalign), ("detalign-ckpt", detalign_ckpt)):
        for name, command in leaf_commands(typer.main.get_command(app), program):
            shown = [parameter for parameter in command.params if not parameter.hidden]
            lines = dict(parameter_entry(parameter, typer.Context(command)) for parameter in shown)
            again = [key.split()[0] for key, line in lines.items() if line in told and key.startswith("-")]
            yield f"## `{' '.join([name, *(key for key in lines if not key.startswith('-'))])}`"
            yield " ".join(command.help.split()) + f" Also takes {codes(again)}." * bool(again)
            yield "\n".join(line for line in lines.values() if line not in told)
            told.update(lines.values())


def metric_entries(directions: dict[str, str | None]) -> str:
    return "\n".join(entry(name, better or "", MEANINGS.get(name)) for name, better in directions.items())


def _has_direction(metric: Metric) -> bool:
    return bool(metric.better)


def metrics() -> Iterator[str]:
    least = {"model_name": "model", "datasets": "data"}
    needed = {"grpo": {"judge": "a"}, "distill": {"teacher": "a"}}
    trials = [parse_hyperparameters(method, least | needed.get(method, {})) for method in METHODS]
    trials += [
        parse_hyperparameters("dpo", least | more) for more in ({"dpo_loss": "kto"}, {"on_policy": {}, "judge": "a"})
    ]
    declared = [metric for trial in trials for metric in trial.objective.metrics]
    yield "# Metrics"
    yield "The word in brackets says which way is better. `detalign check` refuses a search in the wrong direction."
    yield "## Training"
    yield "The loss, rewards and log-probs are means over the steps since the last log."
    own = metric_entries({one.name: one.better for one in sorted(declared, key=_has_direction) if one.in_training})
    yield "\n".join([own, *(entry(name, "", text) for name, text in TRAINING_METRICS.items())])
    yield from ("With `on_policy`:", "\n".join(entry(name, "", text) for name, text in ON_POLICY_METRICS.items()))
    yield "## Validation"
    yield "It reports the loss, rewards and log-probs with the prefix `eval_`, the step as `batches`, and these:"
    yield metric_entries({f"eval_{metric.name}": metric.better for metric in declared if not metric.in_training})
    yield from ("From the model's own answers:", metric_entries(ANSWER_METRICS))
    yield from ("With tools:", metric_entries(TOOL_METRICS))
    yield from ("With a judge:", metric_entries(JUDGE_METRICS | {f"{PART_SCORE}NAME": None, AGREEMENT: None}))


def pages() -> dict[Path, str]:
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([f"<!-- Written by `{COMMAND}`. -->", *filter(None, page())]) + "\n"
        for page in (settings, commands, metrics)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
