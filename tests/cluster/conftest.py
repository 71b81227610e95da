"""Runs against the cluster that DET_MASTER names, which needs two slots. See docs/cluster.md.

DETALIGN_TEST_CONFIG holds `--config` overrides for every experiment. Two tests are skipped without a variable:

    DETALIGN_TEST_TWO_AGENTS      overrides that put two slots on two agents: a pool, and a storage that both reach
    DETALIGN_TEST_RESTART_MASTER  a shell command that stops the master, waits, and returns once it is up again
"""

import json
import os
import re
import shlex
import shutil
import time
from pathlib import Path

import pytest

from detalign.cli.init.write import write_folder
from detalign.config.yaml_file import read_yaml
from detalign.runtime.determined.cluster import read_experiment
from tests.support.models import save_tiny_model
from tests.support.runs import write_experiment, write_pairs
from tests.support.standin_agent import det_cli

_PATIENCE = 3600


@pytest.fixture(scope="session", autouse=True)
def real_master():
    if not os.environ.get("DET_MASTER"):
        pytest.skip("DET_MASTER names no Determined cluster")


class Cluster:
    """Submits from a folder that `detalign init` wrote. The model and data are in it, so nodes need no Hub."""

    def __init__(self, folder):
        self.folder = folder
        self.submitted = []

    def submit(self, name, hyperparameters, method="dpo", slots=1, overrides=(), **sections):
        base = {"model_name": "tiny", "datasets": ["pairs.jsonl"], "samples": 1, "sample_max_new_tokens": 4}
        policies = read_yaml(self.folder / "dpo.yaml")["log_policies"]
        sections = {"max_restarts": 0, "log_policies": policies} | sections
        file = write_experiment(self.folder / f"test-{name}.yaml", base | hyperparameters, method, slots, **sections)
        overrides = [*shlex.split(os.environ.get("DETALIGN_TEST_CONFIG", "")), *overrides]
        options = [part for override in overrides for part in ("--config", override)]
        said = det_cli("experiment", "create", file.name, ".", *options, cwd=self.folder)
        self.submitted.append(int(re.search(r"Created experiment (\d+)", said)[1]))
        return self.submitted[-1]

    def wait(self, id, until=lambda experiment: experiment.state == "completed"):
        deadline = time.monotonic() + _PATIENCE
        while not until(experiment := read_experiment(id)):
            if experiment.state in ("completed", "error", "canceled") or time.monotonic() > deadline:
                pytest.fail(f"experiment {id} is {experiment.state}:\n{self.logs(experiment)[-6000:]}")
            time.sleep(2)
        return experiment

    def logs(self, experiment):
        return "".join(det_cli("trial", "logs", trial.id) for trial in experiment.trials)


@pytest.fixture(scope="session")
def cluster(real_master, tmp_path_factory):
    folder = tmp_path_factory.mktemp("context")
    write_folder(folder)
    save_tiny_model(folder / "tiny", tokenizer_name=None)
    for name in ("eventful_trial.py", "outlasting_dpo.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    pairs = map(json.loads, Path(write_pairs(folder / "pairs.jsonl", 60)).read_text().splitlines())
    chats = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    yield (running := Cluster(folder))
    for id in running.submitted:
        if read_experiment(id).state not in ("completed", "error", "canceled"):
            det_cli("experiment", "kill", id)
