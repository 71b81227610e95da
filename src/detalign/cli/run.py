"""`detalign run`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from detalign.cli.options import NOT_SHIPPED, ExperimentFile, Overrides, RequireShip
from detalign.common.errors import InputError, Interrupted
from detalign.common.terminal import notice


def run(
    file: ExperimentFile,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder. [default: runs/NAME]")] = None,
    config: Overrides = None,
    concurrent: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="How many trials run at once. [default: as many as the GPUs hold; 1 on the CPU; on Slurm, "
            "searcher.max_concurrent_trials]",
        ),
    ] = None,
    extend: Annotated[
        bool, typer.Option("--extend", help="Build on the run in DIR: more trials, more grid values, or more steps.")
    ] = False,
    trial: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, help="Train this trial of the run in DIR for longer.")
    ] = None,
    slurm: Annotated[
        bool, typer.Option("--slurm", help="Submit each trial to Slurm as a job, and follow them.")
    ] = False,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="With --slurm, show the jobs' state and return.")] = False,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Only time a few steps, and print what the whole run would take.")
    ] = False,
    require_ship: RequireShip = False,
) -> None:
    """Run an experiment on this machine or on Slurm, searches included. The same command again resumes it."""
    from detalign.api.nodes.torchrun import is_under_torchrun
    from detalign.api.runs import run

    if estimate:
        from detalign.api.estimate.run import estimate as estimated

        if extend or trial or require_ship:
            raise InputError("`--estimate` is for a whole new run. Remove `--extend`, `--trial` and `--require-ship`.")
        if slurm:  # on a login node it would train on the CPU, and print that speed
            raise InputError(
                "`--estimate` times the machine that it runs on, and submits no job. Remove `--slurm`, and run it on a "
                "node with the GPUs that you will train on, as in `srun --gpus 1 detalign run FILE --estimate`."
            )
        if is_under_torchrun():
            raise InputError("`--estimate` starts its own ranks. Run it without torchrun.")
        estimated(file, config, concurrent=concurrent, output=output).show()
        return
    if require_ship and no_wait:
        raise InputError("`--require-ship` needs the run's result. Remove `--no-wait`.")
    try:
        done = run(
            file,
            output,
            config,
            concurrent=concurrent,
            extend=extend,
            trials=trial or (),
            slurm=slurm,
            wait=not no_wait,
        )
    except Interrupted as stop:
        notice(str(stop))
        raise typer.Exit(128 + stop.signal) from None
    if no_wait or (os.environ.get("RANK", "0") != "0" and is_under_torchrun()):
        return
    done.show()
    if require_ship and not done.ship:
        raise typer.Exit(NOT_SHIPPED)
