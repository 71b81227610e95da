"""The arguments of the commands that open a model."""

from typing import Annotated

import typer

from detalign.errors import InputError

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A folder, a run's folder, a Hub id, a UUID, experiment:ID or trial:ID."),
]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Lets the model run code of its own.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="OURS=THEIRS", help="Names a column, as `columns` does. Repeat it."),
]


def parse_columns(given: list[str] | None) -> dict[str, str]:
    if malformed := [one for one in given or [] if "=" not in one]:
        raise InputError(f"`--column {malformed[0]}` needs the form OURS=THEIRS, such as chosen=response_j.")
    return dict(one.split("=", 1) for one in given or [])
