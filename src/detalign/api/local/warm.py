"""Imported once by the process from which ranks are forked, so that no trial pays for the imports again."""

import contextlib
import gc
import importlib
import os
import signal
import time
from pathlib import Path

from detalign.common.library_logs import import_quietly
from detalign.common.versions import versions

_MODULES = ("datasets", "deepspeed", "detalign.runtime.local", "detalign.training.trial", "scipy.optimize")


def _warm_up() -> None:
    importlib.import_module("torch")
    # Some of the other libraries start CUDA when imported, and CUDA does not survive a fork.
    if any(Path("/dev", driver).exists() for driver in ("nvidiactl", "kfd", "dxg")):
        return
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # else DeepSpeed says on standard output that it found no GPU
    import_quietly("transformers.trainer")
    for module in _MODULES:
        importlib.import_module(module)
    importlib.import_module("detalign.config.training_args").check_training_args({"lr_scheduler_type": "cosine"})
    versions()
    importlib.import_module("transformers.models.llama.modeling_llama")  # with the layers that most models share
    # The first `from_pretrained` of a process compiles a thousand regular expressions, whatever the model.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")


# Ctrl-C and `timeout` signal the whole process group. This process must live on to report how its children ended,
# and each of them takes the signals up once it can save.
signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
_began = time.monotonic()
gc.disable()
with contextlib.suppress(Exception):  # a rank meets the same error, and has a way to report it
    _warm_up()
gc.freeze()
gc.enable()
IMPORT_SECONDS = time.monotonic() - _began
