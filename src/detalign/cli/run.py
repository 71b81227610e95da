"""`detalign run`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from detalign.cli.options import ExperimentFile, Overrides
from detalign.terminal import notice, warn


def run(
    file: ExperimentFile,
    output: Annotated[Path | None, typer.Option(metavar="DIR", help="The run's folder. [default: runs/NAME]")] = None,
    config: Overrides = None,
    concurrent: Annotated[
        int | None, typer.Option(min=1, help="Trials at once. [default: as many as the GPUs hold; 1 on the CPU]")
    ] = None,
) -> None:
    """Run an experiment on this machine, searches included. The same command again resumes it."""
    from detalign.experiment.check import check_experiment
    from detalign.experiment.file import load_experiment
    from detalign.local.paths import check_local_paths
    from detalign.local.runner import Runner
    from detalign.reports.closing import show_results
    from detalign.reports.page import write_page
    from detalign.reports.results import results_of_folder
    from detalign.storage.run_folder import RunFolder

    experiment = load_experiment(file, config or ())
    for warning in check_experiment(experiment, for_cluster=False):
        warn(warning)
    folder = RunFolder(output or Path("runs", re.sub(r"[^\w.-]+|^\.+", "-", experiment.name)[:100]))
    if not folder.experiment_file.exists():  # a run that has finished no longer needs its inputs
        check_local_paths(experiment)
    with folder.claim(experiment):
        runner = Runner(experiment, folder)
        runner.run(concurrent)
        if runner.signal:
            notice(f"Interrupted. The same command resumes from what {folder.path} holds.")
            raise typer.Exit(128 + runner.signal)
        runner.raise_if_nothing_trained()
        results = results_of_folder(folder.path)
        write_page(results, folder.report)
    show_results(results, folder.report)
