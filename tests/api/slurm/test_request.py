"""What is asked of Slurm, and what is refused before it is asked."""

import shutil

import pytest

import detalign
from detalign.api.slurm.request import request_for
from detalign.common.errors import InputError
from detalign.experiment.file import load_experiment
from detalign.runtime import slurm
from detalign.runtime.storage.run_folder import RunFolder
from detalign.runtime.storage.submission import Submission
from tests.support.runs import write_experiment, write_pairs
from tests.support.scripted_trial import HYPERPARAMETERS, run_scripted

SINFO = ["cpu|128|(null)", "gpu*|24|gpu:a100:4(S:0-1),scratch:400", "gpu*|16|gpu:2", "big|192|gpu:h100:8(S:0,1)"]


@pytest.fixture
def ask(tmp_path, monkeypatch):
    def ask(slots=1, sinfo=SINFO, use_cpu=False, pool=None, **section):
        monkeypatch.setattr(slurm, "call", lambda *_: sinfo)
        values = HYPERPARAMETERS | {"training_args": {"use_cpu": use_cpu}}
        resources = {"slots_per_trial": slots, "resource_pool": pool}
        file = write_experiment(tmp_path / "run.yaml", values, resources=resources, slurm=section)
        return request_for(load_experiment(file), slurm.nodes())

    return ask


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (1, 1, "1", 6, None)),
        ({"slots": 8}, (2, 4, "4", 6, None)),
        ({"slots": 6}, (2, 3, "3", 6, None)),
        ({"slots": 8, "slots_per_node": 2, "gpu_type": "a100"}, (4, 2, "a100:2", 6, None)),
        ({"slots": 2, "slots_per_node": 8}, (1, 2, "2", 6, None)),
        ({"slots": 16, "pool": "big"}, (2, 8, "8", 8, "big")),
        ({"slots": 8, "pool": "not-here"}, (2, 4, "4", 6, None)),
        ({"slots": 8, "pool": "gpu", "sbatch_args": ["-p big", "-c4"]}, (1, 8, "8", None, None)),
        ({"slots": 8, "use_cpu": True, "sbatch_args": ["--partition", "cpu"]}, (1, 8, None, None, None)),
        ({"slots": 8, "sinfo": ["cpu*|128|(null)", "gpu|24|gpu:4"]}, (2, 4, "4", 6, None)),
        ({"slots": 8, "sbatch_args": ["--gres=gpu:a100:2"]}, (4, 2, None, 6, None)),
        ({"slots": 2, "sbatch_args": ["--gres=scratch:9,gpu"]}, (2, 1, None, 6, None)),
        ({"slots": 8, "sinfo": ["all*|4|(null)"]}, (2, 4, None, None, None)),
    ],
)
def test_a_job_gets_the_fewest_nodes_that_fit_and_its_share_of_their_cpus(ask, given, expected):
    one = ask(**given)
    assert (one.nodes, one.ranks_per_node, one.gpus_per_node, one.cpus_per_rank, one.partition) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"slots": 6, "slots_per_node": 4}, "multiple of `slurm.slots_per_node`"),
        ({"gpu_type": "a100\nreboot"}, "sinfo -o"),
        ({"sbatch_args": ["--mem=1G\nreboot"]}, "line break"),
        ({"sbatch_args": ["--comment=it's"]}, "No closing quotation"),
        ({"sbatch_args": ["--mem=1G -N2"]}, "cannot have `--nodes`. Set `resources.slots_per_trial`"),
        ({"sbatch_args": ["--gres", "scratch:1,gpu:2"]}, "asks for 2 GPU.* a node runs 1"),
        ({"sbatch_args": ["--export=NONE"]}, "variables of the shell"),
        ({"sbatch_args": ["--comment=HF_TOKEN=abcdefgh12345678"]}, "there is a credential"),
    ],
)
def test_arguments_that_would_break_the_job_or_its_script_are_refused(ask, given, message):
    with pytest.raises(InputError, match=message):
        ask(**given)


def test_the_file_wins_over_the_shell_s_variables_and_an_enclosing_job_is_left_behind(ask, monkeypatch):
    kept, dropped = ["SBATCH_ACCOUNT", "SLURM_CONF"], ["SBATCH_TIMELIMIT", "SBATCH_EXPORT", "SLURM_JOB_ID"]
    for name in kept + dropped:
        monkeypatch.setenv(name, "1")
    assert ask(sbatch_args=["-t", "30"]).environment().keys() & {*kept, *dropped} == set(kept)


@pytest.mark.parametrize(
    ("installed", "output", "message"), [(False, "run", "Run it on a login node"), (True, "50%j", "has a `%`")]
)
def test_nothing_is_written_where_nothing_can_be_submitted(tmp_path, monkeypatch, installed, output, message):
    monkeypatch.setattr(slurm, "is_installed", lambda: installed)
    values = {"model_name": "org/model", "datasets": [write_pairs(tmp_path / "pairs.jsonl")]}
    with pytest.raises(InputError, match=message):
        detalign.run(write_experiment(tmp_path / "run.yaml", values), tmp_path / output, slurm=True)
    assert not (tmp_path / output).exists()


def test_a_machine_that_cannot_ask_slurm_leaves_a_submitted_run_alone_and_takes_a_copy_of_it(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "is_installed", lambda: False)
    file = write_experiment(tmp_path / "run.yaml", HYPERPARAMETERS)
    run_scripted(file, tmp_path / "run")
    Submission("run-1234", str(tmp_path / "run"), "", [1], extends=False).write()
    run_scripted(file, tmp_path / "run")  # its trial has finished
    RunFolder(tmp_path / "run").trial(1).mark_waiting()
    with pytest.raises(InputError, match=r"If they have ended, remove .*submission\.json"):
        run_scripted(file, tmp_path / "run")
    run_scripted(file, shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    assert RunFolder(tmp_path / "copy").trial(1).is_finished()
