"""Comparing models' answers with a baseline's."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detalign.api.arguments import (
    Data,
    Environment,
    Judge,
    PathLike,
    Tools,
    as_source,
    at_least,
    checked,
    judge_settings,
    tool_settings,
)
from detalign.api.inputs import inputs_of
from detalign.common.errors import InputError
from detalign.config.cache_folder import cache_folder
from detalign.config.generation import JUDGED_TOKENS, Sampling
from detalign.config.sections import Source
from detalign.config.tasks import TaskOptions
from detalign.evaluation.results import EvalResults
from detalign.runtime.storage.output import OutputFile


@dataclass(frozen=True)
class EvaluatedModel:
    name: str
    metrics: dict[str, float]
    intervals: dict[str, list[float]] = field(default_factory=dict)
    """The ends of each metric's 95% interval."""
    flags: list[str] = field(default_factory=list)
    verdict: list[str] = field(default_factory=list)
    ship: bool | None = None
    """True for "Yes", False for "No", and None where the evidence does not say."""
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By task and metric: `value` and `interval`, and the same for the `baseline` and the paired `difference`."""


class Evaluation:
    models: list[EvaluatedModel]
    """In the order in which they were given."""
    baseline: EvaluatedModel | None
    """None for reward models, and for models that name no starting model."""

    def __init__(self, found: EvalResults, reads: Sequence[str | Path] = ()) -> None:
        self._found, self._reads = found, reads
        printed, fields = self.as_json(), EvaluatedModel.__dataclass_fields__
        self.models = [EvaluatedModel(**{k: v for k, v in one.items() if k in fields}) for one in printed["models"]]
        self.baseline = EvaluatedModel(**printed["baseline"]) if printed["baseline"] else None

    def as_json(self) -> dict[str, Any]:
        """What `detalign eval --json` prints."""
        from detalign.reports.evaluation import as_json

        return as_json(self._found)

    def show(self) -> None:
        """Prints the table and the verdicts."""
        from detalign.reports.evaluation import show

        show(self._found)

    def write_page(self, path: PathLike | OutputFile, overwrite: bool = False) -> None:
        """Without `overwrite` it replaces only an earlier page of `eval`."""
        from detalign.reports.evaluation import write_page
        from detalign.reports.page import page_output

        if isinstance(path, OutputFile):
            write_page(self._found, path)
            return
        with page_output(Path(path), "eval", self._reads, overwrite) as page:
            write_page(self._found, page)

    def __repr__(self) -> str:
        return f"Evaluation(models={self.models}, baseline={self.baseline})"


def _reads(data: Data | None, names: Sequence[PathLike | None], judge: Judge | None) -> list[str | Path]:
    source = Source(path=os.fspath(data)) if isinstance(data, str | os.PathLike) and data else None
    return list(inputs_of(source, *(os.fspath(name) for name in names if name), judge_settings(judge)))


@contextlib.contextmanager
def held_page(
    output: PathLike | None, overwrite: bool, data: Data | None, names: Sequence[PathLike | None], judge: Judge | None
) -> Iterator[OutputFile | None]:
    """Refuses a page that cannot be written before any model is loaded. `names` are of the models and other folders."""
    if not output:
        yield None
        return
    from detalign.reports.page import page_output

    if Path(output).is_dir() or Path(output).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"`--output` is {output}, and it gets a web page. Name a file such as eval.html.")
    with page_output(Path(output), "eval", _reads(data, names, judge), overwrite) as page:
        yield page


def _task_options(tasks: str | Sequence[str] | None, **options: Any) -> TaskOptions | None:
    if tasks is not None:
        return checked(TaskOptions, options | {"tasks": tasks})
    if given := [name for name, value in options.items() if value != TaskOptions.model_fields[name].default]:
        raise InputError(f"`--{given[0].replace('_', '-')}` has no effect without `--tasks`. Name the tasks to run.")
    return None


def evaluate(
    models: PathLike | Sequence[PathLike],
    data: Data | None = None,
    *,
    baseline: PathLike | None = None,
    judge: Judge | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    prompts: int = 1000,
    answers: int = 1,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_p: float = 1.0,
    seed: int = 0,
    max_tokens_per_batch: int | None = None,
    columns: Mapping[str, str] | None = None,
    image_root: PathLike | None = None,
    fetch_images: bool = False,
    trust_remote_code: bool = False,
    no_worse_than: float | None = None,
    pairs: bool = True,
    fresh: bool = False,
    tasks: str | Sequence[str] | None = None,
    task_folder: PathLike | None = None,
    task_limit: int | None = None,
    task_fewshot: int | None = None,
    task_max_new_tokens: int | None = None,
    task_chat_template: bool = True,
    tools: Tools | None = None,
    environment: Environment | None = None,
    max_turns: int | None = None,
    tool_timeout: float | None = None,
    tool_concurrency: int | None = None,
) -> Evaluation:
    """As `detalign eval`. The baseline is by default the first model's starting model, and `output` gets the page."""
    names = [os.fspath(one) for one in ([models] if isinstance(models, str | os.PathLike) else models)]
    if not names:
        raise InputError("There is no model to evaluate. Name at least one.")
    at_least(1, prompts=prompts)
    if no_worse_than is not None and not 0 <= no_worse_than < 50:
        raise InputError(
            f"`--no-worse-than` is {no_worse_than:g}. Give points of win rate, from 0 to under 50, such as 5."
        )
    longest = JUDGED_TOKENS if max_new_tokens is None else max_new_tokens
    lengths = {"max_new_tokens": longest, "max_tokens_per_batch": max_tokens_per_batch}
    sampling = checked(
        Sampling, lengths | {"temperature": temperature, "top_p": top_p, "answers": answers, "seed": seed}
    )
    judged, base = judge_settings(judge), os.fspath(baseline) if baseline else None
    on_tasks = _task_options(
        tasks,
        task_folder=task_folder,
        task_limit=task_limit,
        task_fewshot=task_fewshot,
        task_max_new_tokens=task_max_new_tokens,
        task_chat_template=task_chat_template,
    )
    of_tools: dict[str, Any] = {"tools": tools, "environment": environment, "max_turns": max_turns}
    of_tools |= {"tool_timeout": tool_timeout, "tool_concurrency": tool_concurrency}
    offered = tool_settings(of_tools)
    if data is None and not on_tasks:
        raise InputError("There is nothing to evaluate on. Give prompts with `--data`, or benchmarks with `--tasks`.")
    if data is None and (judged or columns):
        raise InputError("`--judge` and `--column` are for the prompts of `--data`. Give that, or leave them out.")
    if data is None and (image_root or fetch_images):
        raise InputError("`--image-root` and `--fetch-images` are for `--data`. Give that, or leave them out.")
    if data is None and offered.tool_code:
        raise InputError("`--tool` and `--environment` are for the prompts of `--data`. Give that, or leave them out.")
    if data is None and max_new_tokens is not None:
        raise InputError("`--max-new-tokens` is for the prompts of `--data`. For tasks, give `--task-max-new-tokens`.")
    folders = [*names, base, task_folder]
    with (
        held_page(output, overwrite, data, folders, judge) as page,
        contextlib.nullcontext() if data is None else as_source(data, columns, image_root, fetch_images) as source,
    ):
        from detalign.evaluation.models import EvalRequest, evaluate
        from detalign.evaluation.tasks import TaskSuite

        request = EvalRequest(
            names=names,
            data=source,
            baseline=base,
            judge=judged,
            sampling=sampling,
            most_prompts=prompts,
            cache=cache_folder(),
            trust_remote_code=trust_remote_code,
            chose_length=max_new_tokens is not None,
            scores_pairs=pairs,
            fresh=fresh,
            no_worse_than=no_worse_than,
            suite=TaskSuite(on_tasks) if on_tasks else None,
            tools=offered,
        )
        evaluation = Evaluation(evaluate(request), _reads(data, folders, judge))
        if page:
            evaluation.write_page(page)
    return evaluation
