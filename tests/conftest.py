import gc
import os
from multiprocessing import forkserver
from unittest import mock

import pytest

from detalign.config.installed import accepted

# Two test workers share two cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("WANDB_MODE", "offline")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes up to a minute, so it goes first, and does not hold up the end")
    gc.set_threshold(20_000)
    # Into the user's cache, where commands find it whichever cache a test gives them, and so need not import torch.
    with mock.patch.dict(os.environ, DETALIGN_CACHE=""):
        accepted()
    preload = forkserver.set_forkserver_preload
    forkserver.set_forkserver_preload = lambda modules: preload([*modules, "tests.support.warm"])


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """The source collects whenever it frees a model. Going through all that is imported would take 0.3 s each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DETALIGN_CACHE", str(tmp_path / "detalign-cache"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random chat model."""
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture
def master(tmp_path):
    """A stand-in Determined master on loopback."""
    from tests.support.standin_agent import logged_in_master

    with logged_in_master(tmp_path) as running:
        yield running
