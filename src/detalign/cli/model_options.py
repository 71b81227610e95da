"""The arguments of the commands that open a model."""

from typing import Annotated, Any

import typer
import yaml

from detalign.api.arguments import checked
from detalign.common.errors import InputError
from detalign.config.judge import JudgeSettings

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A folder, a run's folder, a Hub id, a UUID, experiment:ID or trial:ID."),
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Lets the model run code of its own.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="OURS=THEIRS", help="Names a column, as `columns` does. Repeat it."),
]
ImageRoot = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="Where the relative paths of images start. [default: the data file's folder]"),
]
FetchImages = Annotated[bool, typer.Option("--fetch-images", help="Downloads the images that are named by a URL.")]
Judge = Annotated[
    str | None,
    typer.Option(
        "--judge",
        metavar="JUDGE",
        help="A reward model, rewards.py:name, '{endpoint: URL, model: NAME}', or a list: '[A, B]'.",
    ),
]
Prompts = Annotated[
    str | None, typer.Option(metavar="FILE", help="Prompts, alone or in any layout that training reads.")
]
Answers = Annotated[int, typer.Option(min=1, help="Answers to each prompt.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="Samples from this much of the probability.")]
MaxTokensPerBatch = Annotated[
    int | None, typer.Option(min=1, help="The tokens in one generated batch. On a GPU, by default what fits.")
]
Tools = Annotated[
    list[str] | None,
    typer.Option("--tool", metavar="tools.py:name", help="A function that the model may call. Repeat it."),
]
Environment = Annotated[
    str | None, typer.Option(metavar="env.py:Name", help="A class whose methods the model may call, as in TRL.")
]
MaxTurns = Annotated[int | None, typer.Option(min=1, help="The most assistant turns in an answer with tools.")]
ToolTimeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="For one call of a tool. [default: 60]")]
ToolConcurrency = Annotated[int | None, typer.Option(min=1, help="Calls of tools at once. [default: 32]")]


def parse_judge(given: str | None) -> Any:
    if given is None:
        return None
    try:
        written = yaml.safe_load(given) if given.lstrip().startswith(("{", "[")) else given
    except yaml.YAMLError:
        raise InputError("`--judge` is not YAML. Write it as '{endpoint: URL, model: NAME}', or as '[A, B]'.") from None
    return checked(JudgeSettings, written, "--judge").model_dump(exclude_unset=True)


def parse_columns(given: list[str] | None) -> dict[str, str]:
    if malformed := [one for one in given or [] if "=" not in one]:
        raise InputError(f"`--column {malformed[0]}` needs the form OURS=THEIRS, such as chosen=response_j.")
    return dict(one.split("=", 1) for one in given or [])
