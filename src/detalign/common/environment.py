"""Environment variables for a process that a library starts."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment_for_python(variables: Mapping[str, str]) -> Iterator[None]:
    """Meanwhile these are all the variables, and a new Python imports from where this one does.

    So a `datasets.py` in the working folder does not shadow the library.
    """
    before, wanted = dict(os.environ), {**variables, "PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    os.environ.clear()
    os.environ.update(wanted)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
