"""The entrypoint of a given method with two events at fixed steps, so that a test need not race the trial.

The first attempt waits at step 3 until it is paused. In the second, rank 1 is killed at step 10.
"""

import os
import signal
import sys
import time

from detalign.entrypoints.main import main
from detalign.runtime.determined.trial import DeterminedRuntime

real_should_stop = DeterminedRuntime.should_stop


def should_stop(runtime, step):
    attempt = os.environ["DET_TRIAL_RUN_ID"]
    while (attempt, step) == ("1", 3) and not real_should_stop(runtime, step):
        time.sleep(0.5)
    if (attempt, step, os.environ["RANK"]) == ("2", 10, "1"):
        os.kill(os.getpid(), signal.SIGKILL)
    return real_should_stop(runtime, step)


if __name__ == "__main__":
    DeterminedRuntime.should_stop = should_stop
    main(sys.argv[1])
