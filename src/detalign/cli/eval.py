"""`detalign eval`."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml
from pydantic import ValidationError

from detalign.cli.model_options import Columns, TrustRemoteCode, parse_columns
from detalign.config.base import describe
from detalign.config.judge import JUDGED_TOKENS, MAX_TOKENS_PER_BATCH, JudgeSettings
from detalign.config.sections import Source
from detalign.errors import InputError


def parse_judge(given: str) -> JudgeSettings:
    try:
        return JudgeSettings.model_validate(yaml.safe_load(given) if given.lstrip().startswith("{") else given)
    except yaml.YAMLError:
        raise InputError("`--judge` is not a YAML map. Write it as '{endpoint: URL, model: NAME}'.") from None
    except ValidationError as error:
        raise InputError(describe(error, "--judge")) from None


def evaluate(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Folders, runs' folders, Hub ids, UUIDs, experiment:ID or trial:ID."),
    ],
    data: Annotated[str, typer.Option(metavar="FILE", help="Prompts, alone or in any layout that training reads.")],
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="[default: the first model's starting model]")
    ] = None,
    judge: Annotated[
        str | None,
        typer.Option(
            "--judge", metavar="JUDGE", help="A reward model, rewards.py:name, or '{endpoint: URL, model: NAME}'."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Prints JSON in place of the table.")] = False,
    output: Annotated[Path | None, typer.Option(metavar="PAGE.html", help="Also writes the page.")] = None,
    prompts: Annotated[int, typer.Option(min=1, help="The most prompts that are answered.")] = 1000,
    answers: Annotated[int, typer.Option(min=1, help="Answers to each prompt.")] = 1,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = JUDGED_TOKENS,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token each time.")] = 1.0,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Samples from this much of the probability.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Of the noise that all the models share.")] = 0,
    max_tokens_per_batch: Annotated[
        int, typer.Option(min=1, help="The size of a batch's key-value cache.")
    ] = MAX_TOKENS_PER_BATCH,
    column: Columns = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Compare models' answers with a baseline's, and say whether each is better."""
    from detalign.config.hyperparameters import cache_folder

    if not data:
        raise InputError("`--data` is empty. Name a file of prompts.")
    if output and (output.is_dir() or output.suffix.lower() not in (".html", ".htm")):
        raise InputError(f"`--output` is {output}, and it gets a web page. Name a file such as eval.html.")
    source = Source(path=data, columns=parse_columns(column))
    settings = None if judge is None else parse_judge(judge)

    with contextlib.redirect_stdout(sys.stderr):  # libraries and a judge's function may print
        from detalign.evaluation.models import evaluate
        from detalign.generation.sampler import Sampling
        from detalign.reports import evaluation as reporting

        sampling = Sampling(max_new_tokens, temperature, top_p, answers, seed, max_tokens_per_batch)
        evaluation = evaluate(models, source, baseline, settings, sampling, prompts, cache_folder(), trust_remote_code)
    if as_json:
        print(json.dumps(reporting.as_json(evaluation), indent=2))
    else:
        reporting.show(evaluation)
    if output:
        reporting.write_page(evaluation, output)
