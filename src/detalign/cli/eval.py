"""`detalign eval`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from detalign.cli import model_options
from detalign.cli.options import NOT_SHIPPED, Overwrite, RequireShip
from detalign.config.generation import JUDGED_TOKENS


def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Folders, runs' folders, Hub ids, UUIDs, experiment:ID or trial:ID."),
    ],
    data: model_options.Prompts = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="[default: the first model's starting model]")
    ] = None,
    judge: model_options.Judge = None,
    as_json: Annotated[bool, typer.Option("--json", help="Prints JSON in place of the table.")] = False,
    output: Annotated[Path | None, typer.Option(metavar="PAGE.html", help="Also writes the page.")] = None,
    overwrite: Overwrite = False,
    prompts: Annotated[int, typer.Option(min=1, help="The most prompts that are answered.")] = 1000,
    answers: model_options.Answers = 1,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"The longest answer. [default: {JUDGED_TOKENS}]")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token each time.")] = 1.0,
    top_p: model_options.TopP = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="The sampling seed, shared by all models.")] = 0,
    max_tokens_per_batch: model_options.MaxTokensPerBatch = None,
    column: model_options.Columns = None,
    image_root: model_options.ImageRoot = None,
    fetch_images: model_options.FetchImages = False,
    trust_remote_code: model_options.TrustRemoteCode = False,
    no_worse_than: Annotated[
        float | None,
        typer.Option(
            metavar="POINTS",
            help="A test for forgetting: says yes if the intervals rule out a loss of this many points.",
        ),
    ] = None,
    pairs: Annotated[
        bool, typer.Option(help="Where the file has pairs, also measure how the models rank them.")
    ] = True,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Says that the prompts are new to a model that has no record of its own.")
    ] = False,
    require_ship: RequireShip = False,
    tasks: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Tasks of lm-evaluation-harness. They need no --data.")
    ] = None,
    task_folder: Annotated[Path | None, typer.Option(metavar="DIR", help="Task files of your own.")] = None,
    task_limit: Annotated[int | None, typer.Option(min=1, help="Takes each task's first documents only.")] = None,
    task_fewshot: Annotated[
        int | None, typer.Option(min=0, help="Examples before each question. [default: the task's]")
    ] = None,
    task_max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer in a task. [default: the task's]")
    ] = None,
    task_chat_template: Annotated[bool, typer.Option(help="Puts the tasks' questions in the chat template.")] = True,
    tools: model_options.Tools = None,
    environment: model_options.Environment = None,
    max_turns: model_options.MaxTurns = None,
    tool_timeout: model_options.ToolTimeout = None,
    tool_concurrency: model_options.ToolConcurrency = None,
) -> None:
    """Compare models with a baseline, on your prompts or on benchmarks, and say whether each is better."""
    from detalign.api.evaluation import evaluate, held_page

    judged = model_options.parse_judge(judge)
    with held_page(output, overwrite, data, [*models, baseline, task_folder], judged) as page:
        with contextlib.redirect_stdout(sys.stderr):  # libraries and a judge's function may print
            evaluation = evaluate(
                models,
                data,
                baseline=baseline,
                judge=judged,
                prompts=prompts,
                answers=answers,
                max_new_tokens=max_new_tokens,
                temperature=temperature,
                top_p=top_p,
                seed=seed,
                max_tokens_per_batch=max_tokens_per_batch,
                columns=model_options.parse_columns(column),
                image_root=image_root,
                fetch_images=fetch_images,
                trust_remote_code=trust_remote_code,
                no_worse_than=no_worse_than,
                pairs=pairs,
                fresh=fresh,
                tasks=tasks,
                task_folder=task_folder,
                task_limit=task_limit,
                task_fewshot=task_fewshot,
                task_max_new_tokens=task_max_new_tokens,
                task_chat_template=task_chat_template,
                tools=tools,
                environment=environment,
                max_turns=max_turns,
                tool_timeout=tool_timeout,
                tool_concurrency=tool_concurrency,
            )
        if as_json:
            print(json.dumps(evaluation.as_json(), indent=2))
        else:
            evaluation.show()
        if page:  # last, so that a page that cannot be written loses no figure
            evaluation.write_page(page)
    if require_ship and not all(model.ship for model in evaluation.models):
        raise typer.Exit(NOT_SHIPPED)
