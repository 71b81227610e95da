"""What the entrypoints share."""

from detalign.common.terminal import exit_on_error, warn
from detalign.config.training_args import no_effect_warnings
from detalign.methods import parse_hyperparameters


def main(method: str) -> None:
    with exit_on_error():
        from detalign.runtime.determined.trial import open_runtime

        with open_runtime() as runtime:
            # Submitting checks nothing, so this may be the user's first sight of these. They need no slow import.
            for warning in no_effect_warnings(parse_hyperparameters(method, runtime.info.hparams).training_args):
                warn(warning)
            from detalign.training.trial import run_trial

            run_trial(method, runtime)
