import subprocess
import sys
from pathlib import Path

import pytest

from detalign import run
from detalign.common.errors import InputError
from detalign.config.installed import accepted
from detalign.experiment.check import check_experiment
from detalign.experiment.file import load_experiment
from tests.support.runs import write_experiment

ROOT = Path(__file__).parents[2]
GRID = {"name": "grid", "metric": "eval_accuracy", "smaller_is_better": False}
RANDOM = GRID | {"name": "random", "max_trials": 1}
ASHA = GRID | {"name": "adaptive_asha", "max_trials": 4, "max_time": 8, "time_metric": "batches"}
BETAS = {"dpo_beta": {"type": "categorical", "vals": [0.1, 0.2]}}
RATES = {"training_args": {"learning_rate": {"type": "categorical", "vals": [1e-6, 1e-5]}}}
WINS = GRID | {"metric": "eval_win_rate"}
ENDPOINT = {"endpoint": "http://127.0.0.1:1/v1", "model": "m"}
LOSSES = {"dpo_loss": {"type": "categorical", "vals": ["robust", "sigmoid"]}}


def check(tmp_path, hyperparameters, searcher, method="dpo", for_cluster=True, **sections):
    values = {"model_name": "org/model", "datasets": ["org/pairs"]} | hyperparameters
    file = write_experiment(tmp_path / "e.yaml", values, method, searcher=searcher, **sections)
    return check_experiment(load_experiment(file), for_cluster)


@pytest.mark.parametrize(
    ("hyperparameters", "searcher", "message"),
    [
        (LOSSES | {"label_smoothing": 0.1}, GRID, "e.yaml, at dpo_loss=sigmoid: .*`label_smoothing` has no effect"),
        ({"dpo_beta": {"type": "double", "minval": 0, "maxval": 1}}, RANDOM, "at dpo_beta=0: .*greater than 0"),
        (BETAS, GRID | {"metric": "accuracy"}, "never reported. Did you mean `eval_accuracy`"),
        (BETAS | {"eval_fraction": 0}, GRID, "never reported with `eval_fraction: 0`"),
        (BETAS, ASHA | {"time_metric": "steps"}, "Write `batches`"),
        (BETAS, WINS, "`eval_win_rate` is never reported. It needs a judge"),
        ({"eval_fraction": 0}, WINS | {"name": "single"}, "It needs a judge"),
        (BETAS | {"training_args": {"metric_for_best_model": "win_rate"}}, GRID, "It needs a judge"),
        (BETAS | {"judge": ENDPOINT}, GRID | {"metric": "eval_score"}, "gives no scores"),
        (BETAS | {"samples": 0}, GRID | {"metric": "eval_kl"}, "turns generation off"),
        (BETAS | {"judge": "org/rm", "eval_fraction": 0}, WINS, "the judge has no prompts"),
        (BETAS | {"judge": "nowhere.py:f"}, WINS, "no file nowhere.py"),
        (BETAS, {"name": "grid", "metric": "eval_accuracy"}, "smaller_is_better: false"),
        (BETAS, {"name": "grid", "metric": "eval_rewards/margins"}, "takes the lowest `eval_rewards/margins`"),
        (BETAS, GRID | {"metric": "eval_rewards/rejected"}, "smaller_is_better: true"),
        (RATES | {"judge": "org/rm"}, WINS | {"smaller_is_better": True}, "takes the lowest `eval_win_rate`"),
    ],
)
def test_refused(tmp_path, hyperparameters, searcher, message):
    with pytest.raises(InputError, match=message):
        check(tmp_path, hyperparameters, searcher)


def test_a_metric_of_another_method_is_refused(tmp_path):
    searcher = {"name": "single", "metric": "eval_balanced_accuracy", "smaller_is_better": False}
    assert check(tmp_path, {}, searcher) == []
    with pytest.raises(InputError, match="never reported"):
        check(tmp_path, {}, searcher, "sft")


@pytest.mark.parametrize(
    ("hyperparameters", "searcher", "warning"),
    [
        (BETAS, {"name": "grid", "metric": "eval_loss"}, "`eval_loss` across dpo_beta"),
        (LOSSES, {"name": "grid", "metric": "eval_loss"}, "`eval_loss` across dpo_loss"),
        ({}, {"name": "single", "metric": "eval_accuracy"}, "smaller_is_better: false"),
        (BETAS, GRID | {"metric": "eval_length_accuracy"}, "does not depend on the model"),
        (BETAS, GRID | {"name": "single"}, "one random value"),
        (BETAS | {"training_args": {"max_steps": 4}}, ASHA, "`searcher.max_time` is 8"),
        (RATES, GRID, "ranks learning rates on `eval_accuracy` alone"),
        (BETAS | {"training_args": {"warmup_steps": 2}}, ASHA, "first rung is at step 2, within the 2 steps"),
        (BETAS | {"samples": 0, "generation": {"prompts": 9}}, GRID, "`generation` has no effect"),
    ],
)
def test_warned(tmp_path, hyperparameters, searcher, warning):
    (only,) = check(tmp_path, hyperparameters, searcher)
    assert warning in only


def test_a_local_run_ignores_what_only_a_cluster_reads(tmp_path):
    assert check(tmp_path, BETAS, GRID, for_cluster=False, bind_mounts="nonsense") == []
    with pytest.raises(InputError, match="bind_mounts"):
        check(tmp_path, BETAS, GRID, bind_mounts="nonsense")


@pytest.mark.parametrize("file", sorted((ROOT / "experiments").rglob("*.yaml")), ids=lambda path: path.name)
def test_each_shipped_file_passes_without_a_warning(file, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert check_experiment(load_experiment(file)) == []


WATCHED = """
import atexit, sys
from detalign.cli.main import main
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and print("NETWORK"))
atexit.register(lambda: "torch" in sys.modules and print("TORCH"))
main()
"""


def test_the_command_lists_the_trials_without_torch_or_network():
    accepted()  # the first check after transformers is installed has to ask it
    command = [sys.executable, "-c", WATCHED, "check", "experiments/dpo_grid.yaml"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "Trial 6: dpo_beta=0.2, learning_rate=0.0003162" in done.stdout
    assert "TORCH" not in done.stdout and "NETWORK" not in done.stdout
    wrong = subprocess.run(
        [*command, "--config", "hyperparameters.dpo_bet=1"], cwd=ROOT, capture_output=True, text=True
    )
    assert (wrong.returncode, wrong.stdout, len(wrong.stderr.splitlines())) == (2, "", 1)
    assert "Did you mean `dpo_beta`" in wrong.stderr


def test_a_split_that_wastes_devices_gets_a_warning(tmp_path):
    def warnings(slots, **args):
        return " ".join(check(tmp_path, {"training_args": args}, GRID | {"name": "single"}, slots=slots))

    assert "no second rank" in warnings(1, fsdp=True)
    stages = {"parallelism_config": {"pp_size": 4}}
    assert "each of 4 pipeline stages waits for 75% of the time" in warnings(4, **stages)
    assert "waits" not in warnings(4, gradient_accumulation_steps=16, **stages)


def test_a_trial_that_trains_for_longer_is_not_held_to_ashas_rungs(tmp_path, capsys):
    longer = BETAS | {"training_args": {"max_steps": 80, "warmup_steps": 0.1}}
    warnings = " ".join(check(tmp_path, longer, ASHA))
    assert "Make them equal" in warnings and "first rung" in warnings
    with pytest.raises(InputError, match="no run to extend"):  # which comes after the warnings
        run(tmp_path / "e.yaml", output=tmp_path / "run", trials=[1])
    said = capsys.readouterr().err
    assert "max_time" not in said and "rung" not in said


@pytest.mark.parametrize("metric", ["eval_reverse_kl", "eval_loss"])
def test_a_search_over_teachers_is_not_ranked_by_closeness_to_each(tmp_path, metric):
    teachers = {"teacher": {"type": "categorical", "vals": ["org/small", "org/large"]}}
    (warning,) = check(tmp_path, teachers, {"name": "grid", "metric": metric}, "distill")
    assert f"`{metric}` across teacher" in warning
    assert check(tmp_path, teachers | {"judge": "org/rm"}, WINS, "distill") == []
    assert check(tmp_path, RATES | {"teacher": "org/large"}, {"name": "grid", "metric": metric}, "distill") == []
