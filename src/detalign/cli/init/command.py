"""`detalign init`."""

import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from detalign.cli.init.write import Written, write_folder
from detalign.common.errors import InputError
from detalign.common.terminal import results, visible
from detalign.runtime.storage.output import holding


class Trainer(StrEnum):
    sft = "sft"
    rm = "rm"
    dpo = "dpo"
    kto = "kto"
    orpo = "orpo"
    cpo = "cpo"
    online_dpo = "online_dpo"
    grpo = "grpo"
    rloo = "rloo"
    distill = "distill"
    gkd = "gkd"


def init(
    folder: Annotated[Path, typer.Argument(help="Where to write. It is made if need be.")] = Path(),
    source: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Write one experiment, from this TRL or LLaMA-Factory YAML."),
    ] = None,
    method: Annotated[Trainer | None, typer.Option(help="The trainer that FILE is for, where it does not say.")] = None,
) -> None:
    """Write experiment files, and all that a cluster needs to run them. Overwrites nothing."""
    if source:
        from detalign.cli.init.conversion.experiment import convert

        with holding(folder, "folder", make_folder=True):
            converted = convert(source, folder, method and method.value)
        name = shlex.quote(converted.file.name)
        lines = [
            *_what_is_there(folder, converted.written),
            f"The experiment is {converted.file}.",
            "",
            converted.notes,
        ]
        commands = {
            f"detalign data {name}": "what it will train on",
            f"detalign run {name}": "on this machine",
            f"det experiment create {name} .": "on the cluster that DET_MASTER names",
        }
    elif method:
        raise InputError("`--method` is for the file that `--from` names. Leave it out.")
    else:
        with holding(folder, "folder", make_folder=True):
            lines = _what_is_there(folder, write_folder(folder))
        commands = {
            "detalign run quickstart.yaml": "a few minutes, on this machine",
            "detalign run grpo.yaml": "from rewards; sft.yaml, rm.yaml and distill.yaml show the other methods",
            "det experiment create dpo.yaml .": "on the cluster that DET_MASTER names",
        }
    lines += ["", "Next:"]
    if folder.resolve() != Path.cwd():
        lines.append(f"  cd {shlex.quote(str(folder))}")
    lines += [f"  {command.ljust(max(map(len, commands)))}    # {remark}" for command, remark in commands.items()]
    results.print(visible("\n".join(lines)))


def _what_is_there(folder: Path, written: Written) -> list[str]:
    names = sorted({name.partition("/")[0] + "/" * ("/" in name) for name in written.new})
    lines = [f"Wrote in {folder.resolve()}: {', '.join(names)}" if names else "All files are there already."]
    return lines + [f"Kept your own: {', '.join(written.kept)}"] * bool(written.kept)
