"""What the three entrypoints share."""

import os

from detalign.terminal import exit_on_error


def main(method: str) -> None:
    with exit_on_error():
        from detalign.runtime import local

        if local.TRIAL_ENV in os.environ:
            opened = local.open_runtime
        else:
            from detalign.runtime.determined import open_runtime as opened  # type: ignore[assignment]
        with opened() as runtime:
            from detalign.trial import run_trial

            run_trial(method, runtime)
