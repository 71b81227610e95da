import dataclasses
import json

import pytest
import wandb

from detalign.cli.report import report
from detalign.common.errors import DetalignError, InputError
from detalign.common.files import write_json
from detalign.common.terminal import visible
from detalign.data.images.image import Image
from detalign.methods import parse_hyperparameters
from detalign.reports.artifacts import read_artifacts
from detalign.reports.results import results_of_folder
from detalign.reports.wandb_run import WandbRun, experiment_key, update_verdicts
from detalign.runtime.protocol import Goal, TrialInfo
from tests.support.images import png
from tests.support.judging import comparison
from tests.support.models import save_tiny_model
from tests.support.plain import random_pairs, run_trial_here, settings, write_rows
from tests.support.reported_run import MARKUP, write_artifacts, write_judged_search, write_sampled_run, write_search
from tests.support.wandb_server import WandbServer, read_offline_run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    server = WandbServer()
    for name in ("DIR", "DATA_DIR", "CACHE_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    settings = {"BASE_URL": server.url, "API_KEY": "0123456789" * 4, "MODE": "offline", "FINISH_TIMEOUT": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield server
    wandb.teardown()
    server.shutdown()
    server.server_close()


def start(tmp_path, trial=7, **values):
    hp = parse_hyperparameters("dpo", {"model": "org/model", "datasets": ["a.jsonl"]} | values)
    info = TrialInfo(trial, "search-12", f"key-{trial}", {}, Goal("eval_loss", True), url="http://master/trials/7")
    return WandbRun.start(hp, info, hp.model_dump(), tmp_path / "scratch")


def test_it_is_off_unless_asked_for(tmp_path):
    assert start(tmp_path, training_args={"report_to": ["tensorboard"]}) is None


def test_an_offline_run_holds_config_metrics_tables_and_no_credential(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["detalign", "--config", "data.secrets.HF_TOKEN=made-up-credential"])
    run = start(tmp_path, wandb={"project": "ours", "tags": ["a"]}, training_args={"hub_token": "made-up-credential"})
    run.log("training", 5, {"loss": 0.5})
    run.log("validation", 5, {"eval_accuracy": 0.75})
    write_artifacts(tmp_path / "artifacts")
    run.log_artifacts(tmp_path / "artifacts")
    run.finish(failed=True)
    assert run.url is None

    (folder,) = tmp_path.glob("wandb/offline-run-*")
    records = read_offline_run(folder)
    about = records["run"][0]
    assert (about["project"], about["run_group"], about["display_name"]) == ("ours", "search-12", "search-12-trial-7")
    assert about["notes"] == about["config"]["update"]["determined_url"] == "http://master/trials/7"
    assert about["config"]["update"]["dpo_beta"] == 0.1
    assert about["config"]["update"]["experiment_key"] == experiment_key("search-12")
    first, second = (record["item"] for record in records["history"][:2])
    assert (first["batches"], first["loss"], second["batches"], second["eval_accuracy"]) == (5, 0.5, 5, 0.75)
    assert records["metric"][1]["step_metric"] == "batches"
    assert records["exit"][0]["exit_code"] == 1
    samples, worst = (json.loads(path.read_text()) for path in sorted(folder.glob("files/media/table/*")))
    assert (samples["columns"], samples["data"]) == (["prompt", "before", "after"], [[visible(MARKUP), "no", "yes"]])
    assert worst["data"] == [[visible(MARKUP), -1.5, "p", visible(MARKUP), "r"]]
    assert not any(b"made-up-credential" in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_runs_summary_has_its_verdict(tmp_path):
    write_json(tmp_path / "artifacts/answers.json", comparison([1, 1, 1, 0] * 20).as_json())
    run = start(tmp_path, wandb={})
    run.log_artifacts(tmp_path / "artifacts")
    summary = dict(run._run.summary)
    run.finish(failed=False)
    assert summary["ship"] is True and summary["verdict"].startswith("Ship it? Yes")


def test_a_runs_summary_has_the_metrics_of_the_step_that_is_kept(tmp_path):
    kept = {"step": 1, "metrics": {"eval_win_rate": 0.8}}
    write_json(tmp_path / "artifacts/trial.json", {"format": 1, "validation": kept})
    run = start(tmp_path, wandb={})
    run.log("validation", 1, kept["metrics"])
    run.log_artifacts(tmp_path / "artifacts")
    run.log("validation", 2, {"eval_win_rate": 0.3})
    run.finish(failed=False)
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    updates = [record["update"] for record in read_offline_run(folder)["summary"]]
    assert [update["eval_win_rate"] for update in updates if "eval_win_rate" in update] == [0.8, 0.3, 0.8]


@pytest.mark.parametrize(("keeps_best", "model_step"), [(True, 1), (False, 2)])
def test_the_verdict_in_wandb_is_that_of_the_step_that_is_kept(tmp_path, monkeypatch, keeps_best, model_step):
    logged, log_artifacts = [], WandbRun.log_artifacts

    def noting(run, folder):
        logged.append(read_artifacts(folder).trial["validation"]["step"])
        log_artifacts(run, folder)

    monkeypatch.setattr(WandbRun, "log_artifacts", noting)
    model = save_tiny_model(tmp_path / "model", tokenizer_name=None)
    data = write_rows(tmp_path / "pairs.jsonl", random_pairs(16, held_out=4))
    # Nothing is learnt, and the first of equally good steps is the best.
    arguments = {"max_steps": 2, "learning_rate": 1e-30, "load_best_model_at_end": keeps_best}
    arguments |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    run_trial_here(settings(model, data, arguments, wandb={}), tmp_path / "trial", "dpo")
    assert logged == [model_step]


def test_a_restarted_trial_is_the_same_run_and_an_outage_midway_stops_nothing(tmp_path, server, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    urls = []
    for trial in (7, 8, 7):
        run = start(tmp_path, trial, training_args={"report_to": "wandb"})
        urls.append(run.url)
        server.down = len(urls) == 3
        run.log("training", 1, {"loss": 1.0})
        run.finish(failed=False)
    assert urls[0] == urls[2] != urls[1] and "/team/detalign/runs/" in urls[0]
    assert len(server.variables_of("RunResumeStatus")) == 3


@pytest.mark.slow
def test_an_outage_at_the_start_keeps_the_run_offline(tmp_path, server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "1")
    server.down = True
    run = start(tmp_path, wandb={})
    run.log("training", 1, {"loss": 0.25})
    run.finish(failed=False)
    assert "training goes on" in capsys.readouterr().err
    (folder,) = tmp_path.glob("wandb/offline-run-*")
    assert read_offline_run(folder)["history"][0]["item"]["loss"] == 0.25


def test_the_report_is_published_with_the_verdict_as_plain_text(tmp_path, server, capsys):
    run = write_search(tmp_path / "run", wandb={"project": "ours"})
    report(run.path, wandb=True)
    assert "/team/ours/reports/" in capsys.readouterr().out
    (saved,) = server.variables_of("upsertView")
    blocks = json.loads(saved["spec"])["blocks"]
    texts = [child.get("text", "") for block in blocks for child in block.get("children", [])]
    assert f"Trial 2 is the best of 4: dpo_beta=0.05, tokenizer_name={visible(MARKUP)}." in texts
    assert not any("markdown" in block["type"] for block in blocks)
    (grid,) = (block["metadata"] for block in blocks if block["type"] == "panel-grid")
    assert experiment_key(run.label) in json.dumps(grid["runSets"][0]["filters"])
    panels = json.dumps(grid["panelBankSectionConfig"]["panels"])
    assert all(name in panels for name in ("eval_accuracy", "dpo_beta", "samples", "worst_pairs"))


def test_the_report_finds_the_runs_where_the_trials_put_them(tmp_path, server, monkeypatch):
    search = write_search(tmp_path / "run", wandb={})
    with monkeypatch.context() as trials_environment:
        for name, value in {"MODE": "online", "PROJECT": "theirs"}.items():
            trials_environment.setenv(f"WANDB_{name}", value)
        run = start(tmp_path, wandb={})  # under another name than the experiment has now
        facts = search.trial(2).artifacts() / "trial.json"
        write_json(facts, search.trial(2).read_facts() | {"format": 1, "wandb": run.place})
        run.finish(failed=False)
    wandb.teardown()
    report(search.path, wandb=True)
    (saved,) = server.variables_of("upsertView")
    (grid,) = (block["metadata"] for block in json.loads(saved["spec"])["blocks"] if block["type"] == "panel-grid")
    (runs,) = grid["runSets"]
    assert (runs["project"]["entityName"], runs["project"]["name"]) == ("team", "theirs")
    assert experiment_key("search-12") in json.dumps(runs["filters"])


@pytest.mark.parametrize("given", [{"project": "team/ours"}, {"tags": ["t" * 65]}, {"tags": [""]}])
def test_a_name_that_wandb_would_refuse_is_refused_first(tmp_path, given):
    with pytest.raises((ValueError, wandb.errors.UsageError)):
        wandb.Settings(project=given.get("project"), run_tags=given.get("tags"))
    with pytest.raises(InputError, match=f"wandb.{next(iter(given))}"):
        start(tmp_path, wandb=given)


def test_judged_answers_and_win_rate_against_kl_reach_wandb(tmp_path, server):
    search = write_judged_search(tmp_path / "run", wandb={"project": "ours"})
    run = start(tmp_path, wandb={})
    run.log_artifacts(search.trial(2).artifacts())
    run.finish(failed=False)
    (table,) = (json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-*/files/media/table/answers*"))
    assert [row[0] for row in table["data"][:5]] == ["win", "win", "win", "tie", "loss"]
    report(search.path, wandb=True)
    spec = server.variables_of("upsertView")[0]["spec"]
    assert all(text in spec for text in ("Ship it? Yes", "Win rate against KL", "summary:eval_kl", '"answers"'))


def test_the_verdicts_of_earlier_trials_allow_for_the_trials_that_were_added(tmp_path, server, monkeypatch, capsys):
    results = results_of_folder(write_judged_search(tmp_path / "run", wandb={}).path)
    for trial in results.trials:
        trial.artifacts.trial["wandb"] = {"entity": "team", "project": "ours"}
        trial.links["W&B"] = f"{server.url}/team/ours/runs/run{trial.id}"
    added = results.trials[3]
    judged_among_all = dataclasses.replace(added.artifacts, comparison=added.artifacts.comparison.among(4))
    results.trials[3] = dataclasses.replace(added, artifacts=judged_among_all)
    update_verdicts(results)
    assert "trust the report's" in capsys.readouterr().err and not server.received

    monkeypatch.setenv("WANDB_MODE", "online")
    update_verdicts(results)
    sent = {one["id"]: json.loads(one["summaryMetrics"]) for one in server.variables_of("upsertBucket")}
    assert list(sent) == ["stored-run1", "stored-run2", "stored-run3"]
    assert sent["stored-run2"]["loss"] == 1 and "the best of 4 checkpoints" in sent["stored-run2"]["verdict"]


def rollout_tables(folder):
    """Each that an offline run logged, in order, with its step."""
    logged = [record["item"] for record in read_offline_run(folder)["history"]]
    return [
        (item["batches"], json.loads((folder / "files" / item["rollouts.path"]).read_text()))
        for item in logged
        if "rollouts.path" in item
    ]


def test_rollouts_and_the_rewards_curves_reach_wandb(tmp_path, server):
    sampled = write_sampled_run(tmp_path / "run", wandb={"project": "ours"})
    run = start(tmp_path, wandb={})
    run.log_rollouts((sampled.trial(1).artifacts() / "rollouts.json").read_text(), 40)
    run.finish(failed=False)
    ((step, table),) = rollout_tables(*tmp_path.glob("wandb/offline-run-*"))
    text = visible(MARKUP)
    assert (step, table["columns"][-3:]) == (40, ["score", "score/is_right", f"note/{text}"])
    assert table["data"][:4] == [
        [1, text, text, text, True, 1, 1, text],
        *[[1, text, text, "b", False, 0, 0, "[1, 2]"]] * 2,
        [1, text, text, "a", True, None, None, None],
    ]
    report(sampled.path, wandb=True)
    spec = server.variables_of("upsertView")[0]["spec"]
    assert all(name in spec for name in ("score/is_right", "entropy", '"rollouts"', "the mean reward went from"))


def test_a_trial_sends_rollouts_as_it_runs_and_each_once_after_a_resume(tmp_path, capsys):
    (judge := tmp_path / "judge.py").write_text(
        "import os\n"
        "def judge(completion_ids, trainer_state):\n"
        "    if trainer_state.global_step == 3 and not os.path.exists(__file__ + '.failed'):\n"
        "        open(__file__ + '.failed', 'w').close()\n"
        "        raise KeyboardInterrupt\n"
        "    return [sum(ids) for ids in completion_ids]\n"
    )
    model = save_tiny_model(tmp_path / "model", tokenizer_name=None)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {number}."} for number in range(4)])
    arguments = {"per_device_train_batch_size": 1, "save_strategy": "steps", "save_steps": 2}
    on_policy = {"answers": 2, "max_new_tokens": 3, "judge": f"{judge}:judge"}
    hparams = settings(model, data, arguments, wandb={}, on_policy=on_policy, eval_fraction=0)
    with pytest.raises(KeyboardInterrupt):
        run_trial_here(hparams, tmp_path / "trial", "grpo")
    (killed,) = tmp_path.glob("wandb/offline-run-*")
    assert [step for step, _ in rollout_tables(killed)] == [1, 2, 3]

    killed.rename(tmp_path / "killed")
    run_trial_here(hparams, tmp_path / "trial", "grpo")
    assert "Resuming after step 2" in capsys.readouterr().err
    _, table = rollout_tables(*tmp_path.glob("wandb/offline-run-*"))[-1]
    assert [row[0] for row in table["data"]] == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_report_without_a_login_is_one_message_and_the_page_is_still_written(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    run = write_search(tmp_path / "run", wandb={})
    with pytest.raises(DetalignError, match="wandb login"):
        report(run.path, wandb=True)
    assert run.report.is_file()


def test_tables_show_the_images_of_prompts(tmp_path):
    samples = [{"prompt": "What?", "before": "no", "after": "yes"} for _ in range(2)]
    samples[1]["thumbnails"] = [Image.of_bytes(png(seed)).thumbnail() for seed in (0, 1)]
    write_json(tmp_path / "artifacts/samples.json", {"format": 1, "samples": samples})
    run = start(tmp_path, wandb={})
    run.log_artifacts(tmp_path / "artifacts")
    run.finish(failed=False)
    (table,) = (json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/media/table/*"))
    assert table["columns"] == ["prompt", "before", "after", "images"]
    assert [len(row[-1] or ()) for row in table["data"]] == [0, 2]
