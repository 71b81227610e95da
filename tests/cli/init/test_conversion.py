"""`detalign init --from`, on model-written files shaped like those of TRL and LLaMA-Factory."""

import dataclasses
import re
from pathlib import Path

import pytest
import yaml

from detalign.cli.init import write
from detalign.common.files import write_json
from detalign.config.settings import MODERN_GPU
from detalign.experiment.check import check_experiment, checked_settings
from detalign.experiment.file import load_experiment
from detalign.runtime.storage.run_folder import RunFolder
from tests.support.models import save_tiny_model
from tests.support.plain import write_rows
from tests.support.runs import write_pairs
from tests.support.trained import detalign

TRL = {"model_name_or_path": "org/model", "dataset_name": "org/data"}
FACTORY = {"model_name_or_path": "org/model", "stage": "sft", "dataset": "chats"}
INFO = {
    "chats": {"hf_hub_url": "org/chats", "subset": "en", "split": "train_sft", "num_samples": 50},
    "prefs": {
        "file_name": "prefs.jsonl",
        "ranking": True,
        "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"},
    },
    "photos": {"file_name": "prefs.jsonl", "columns": {"images": "pictures"}},
    "wiki": {"hf_hub_url": "org/wiki", "columns": {"prompt": "body"}},
    "odd": {"ms_hub_url": "org/odd", "columns": {"videos": "videos"}, "tags": {"role_tag": "speaker"}},
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(Path("data/dataset_info.json"), INFO)
    write_rows("data/prefs.jsonl", [{"q": f"Say {n}.", "good": f"It is {n}.", "bad": "No."} for n in range(4)])
    files = write.template_files
    # The copy of detalign takes most of a conversion's time.
    monkeypatch.setattr(write, "template_files", lambda *a: {k: v for k, v in files(*a).items() if "vendor/" not in k})


def convert(given, *options, name="theirs.yaml"):
    """The trial, its settings, and the notes without their line breaks."""
    Path(name).write_text(yaml.safe_dump(given))
    notes = " ".join(detalign("init", "--from", name, *options).out.split())
    experiment = load_experiment(ours := Path(name).with_suffix(".detalign.yaml"))
    assert check_experiment(experiment) == []
    ours.rename("last.yaml")
    return (hp := experiment.first_trial()), checked_settings(hp, experiment.slots, MODERN_GPU), notes


@pytest.mark.parametrize(
    ("method", "name"), [("sft", "SFTConfig"), ("rm", "RewardConfig"), ("dpo", "DPOConfig"), ("kto", "KTOConfig")]
)
def test_what_a_trl_file_leaves_unsaid_is_what_trl_would_do(method, name):
    import trl

    theirs = {
        field.name: field.default for kind in (name, "ModelConfig") for field in dataclasses.fields(getattr(trl, kind))
    }
    hp, settings, _ = convert(TRL | {"use_peft": True}, "--method", method)
    for key in (
        "learning_rate",
        "num_train_epochs",
        "per_device_train_batch_size",
        "lr_scheduler_type",
        "warmup_steps",
    ):
        assert settings.training_args[key] == theirs[key], key
    assert (hp.max_length, hp.lora.r, hp.lora.alpha) == (theirs["max_length"], theirs["lora_r"], theirs["lora_alpha"])
    assert hp.lora.dropout == (0 if theirs.get("disable_dropout") else theirs["lora_dropout"])
    assert hp.lora.target_modules == ["q_proj", "v_proj"] and not hp.holds_out


def test_peft_chooses_the_modules_of_a_model_that_is_here():
    write_json(Path("local/config.json"), {"model_type": "gpt2"})
    assert convert(TRL | {"model_name_or_path": "local", "use_peft": True})[0].lora.target_modules == ["c_attn"]


@pytest.mark.parametrize(
    ("name", "keys", "method", "loss"),
    [
        ("a.yaml", {"beta": 0.2, "loss_type": "ipo"}, "dpo", ["ipo"]),
        ("after_sft.yaml", {"beta": 0.2}, "dpo", ["sigmoid"]),
        ("llama-sft-orpo.yaml", {"beta": 0.2}, "dpo", ["orpo"]),
        ("a.yaml", {"desirable_weight": 2}, "dpo", ["kto"]),
        ("a.yaml", {"loss_type": "simpo", "cpo_alpha": 0}, "dpo", ["simpo"]),
        ("online_dpo.yaml", {"reward_model_path": "org/rm", "eval_strategy": "steps"}, "dpo", ["sigmoid"]),
        ("a.yaml", {"dataset_name": "pairs.jsonl"}, "dpo", ["sigmoid"]),
        ("reward_config.yaml", {}, "rm", None),
        ("a.yaml", {"loss_type": "nll"}, "sft", None),
    ],
)
def test_a_trl_files_trainer_is_inferred(name, keys, method, loss):
    write_pairs("pairs.jsonl")
    hp, _, _ = convert(TRL | keys, name=name)
    assert (hp.method, getattr(hp, "dpo_loss", None), bool(hp.sampled_answers)) == (method, loss, "online" in name)


@pytest.mark.parametrize(
    ("row", "keys", "train_on"),
    [
        ({"messages": []}, {}, "all"),
        ({"messages": []}, {"assistant_only_loss": True}, "assistant"),
        ({"prompt": "a", "completion": "b"}, {}, "assistant"),
        ({"prompt": "a", "completion": "b"}, {"completion_only_loss": False}, "all"),
    ],
)
def test_sft_trains_on_the_tokens_that_trl_would(row, keys, train_on):
    data = {"datasets": [{"path": "json", "data_files": write_rows("rows.jsonl", [row])}]}
    hp, _, notes = convert({"model_name_or_path": "org/model", "packing": True, "shuffle_dataset": False} | data | keys)
    assert (hp.train_on, hp.packing, hp.shuffle) == (train_on, "auto", True)
    assert "packing: Your batch size counted rows" in notes


def test_a_recipe_keeps_its_mixture_its_template_and_its_deepspeed_settings():
    mixture = [{"id": "org/a", "config": "en", "weight": 0.5}, {"id": "org/b", "split": "train_prefs[:100]"}]
    given = {"model_name_or_path": "org/model", "dataset_mixture": {"datasets": mixture, "test_split_size": 0.05}}
    given |= {"chat_template": "{{ messages }}", "deepspeed": {"optimizer": {"type": "AdamW"}}, "warmup_ratio": 0.2}
    hp, settings, _ = convert(given | {"beta": 0.3, "torch_dtype": "float32", "learning_rate": "1e-7"})
    assert [one.model_dump(exclude_defaults=True) for one in hp.datasets] == [
        {"path": "org/a", "subset": "en", "ratio": 0.5},
        {"path": "org/b", "split": "train_prefs", "number_of_samples": 100},
    ]
    assert (hp.eval_fraction, hp.dpo_beta, Path(hp.chat_template).read_text()) == (0.05, 0.3, "{{ messages }}")
    assert (settings.dtype, settings.learning_rate, settings.training_args["warmup_steps"]) == ("bfloat16", 1e-7, 0.2)
    assert settings.deepspeed["optimizer"]["type"] == "AdamW"


def test_llama_factorys_datasets_and_defaults_are_written_out():
    hp, settings, _ = convert(FACTORY | {"max_samples": 100, "deepspeed": "examples/ds_z3_offload_config.json"})
    assert hp.datasets[0].model_dump(exclude_defaults=True) == {
        "path": "org/chats", "subset": "en", "split": "train_sft", "number_of_samples": 50
    }  # fmt: skip
    assert (hp.lora.r, hp.lora.alpha, hp.lora.target_modules, hp.train_on) == (8, 16, "all-linear", "assistant")
    assert (settings.learning_rate, settings.num_train_epochs, settings.parallelism.sharding) == (5e-5, 3, "zero3")
    hp, settings, _ = convert(FACTORY | {"stage": "pt", "dataset": "wiki", "finetuning_type": "full", "val_size": 0.1})
    assert (hp.datasets[0].columns, hp.lora, hp.eval_fraction, settings.dtype) == (
        {"text": "body"},
        None,
        0.1,
        "float32",
    )
    hp, _, _ = convert(FACTORY | {"stage": "dpo", "dataset": "prefs, chats", "adapter_name_or_path": "org/adapter"})
    assert (len(hp.datasets), hp.lora.adapter, hp.ref_model_name) == (2, "org/adapter", "org/model")
    assert "r" not in hp.lora.model_fields_set


def test_llama_factorys_images_start_in_its_data_folder():
    hp, _, _ = convert(FACTORY | {"dataset": "photos", "freeze_multi_modal_projector": False})
    (source,) = hp.datasets
    assert (source.columns, source.image_root, hp.train_vision) == ({"images": "pictures"}, "data", "projector")


def test_llama_factorys_v1_form_is_read():
    Path("mix.yaml").write_text("one: {path: data/prefs.jsonl, size: 3, converter: pair}")
    given = {"model": "org/model", "train_dataset": "mix.yaml", "peft_config": {"name": "lora", "r": 4, "other": 1}}
    hp, settings, notes = convert(given | {"dist_config": {"name": "fsdp2"}}, name="train_dpo.yaml")
    assert (hp.method, hp.lora.r, hp.lora.alpha, hp.datasets[0].number_of_samples) == ("dpo", 4, 16, 3)
    assert (settings.parallelism.sharding, settings.lr_scheduler_type) == ("fsdp2", "constant")
    assert "peft_config.other" in notes


@pytest.mark.parametrize("start", [TRL | {"beta": 0.1}, FACTORY | {"stage": "dpo"}], ids=["trl", "llama-factory"])
def test_each_setting_that_is_left_out_is_named_and_no_secret_is_copied(start):
    secret = "not-to-be-copied"
    others = {"made_up": 1, "push_to_hub": True, "neftune_noise_alpha": 5, "dataloader_num_workers": 4, "optim": "lomo"}
    others |= {
        "simpo_gamma": 1.0,
        "output_dir": "out",
        "env": {"A": secret},
        "hub_token": secret,
        "ms_hub_token": secret,
    }
    hp, _, notes = convert(start | others)
    assert others.keys() <= set(re.findall(r"\w+", notes.partition("Not carried over")[2]))
    assert secret not in notes + Path("last.yaml").read_text()
    assert "made_up" in Path("last.yaml").read_text() and not others.keys() & hp.training_args.keys()


def test_what_needs_the_user_comes_first():
    given = FACTORY | {"dataset": "odd,unlisted", "finetuning_type": "freeze", "streaming": True}
    Path("theirs.yaml").write_text(yaml.safe_dump(given))
    first = " ".join(detalign("init", "new", "--from", "theirs.yaml").out.split("\n\n")[1].split())
    for words in (
        "`odd` is neither",
        "`unlisted` is in no",
        "has videos",
        "`speaker`",
        "freeze",
        "`training_args.max_steps`",
    ):
        assert words in first


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (FACTORY | {"stage": "ppo"}, "GRPO"),
        (TRL | {"num_ppo_epochs": 4}, "grpo.yaml"),
        (TRL | {"reward_funcs": ["a.b"], "reward_weights": [1, 2]}, "2 `reward_weights` for 1 rewards"),
        (TRL | {"reward_funcs": ["a.b"], "num_generations": 0}, "`num_generations`"),
        (TRL | {"teacher_model_name_or_path": {"a": "org/a"}}, "several teachers"),
        (TRL | {"teacher_model_name_or_path": "org/a", "use_uld_loss": True}, "two vocabularies"),
        ({"model_name_or_path": "org/model", "template": "qwen", "export_dir": "out"}, "no data to train on"),
        (FACTORY | {"lora_rank": "many"}, "`lora_rank`"),
        (TRL | {"datasets": "org/data"}, "`datasets`"),
        ({"compute_environment": "LOCAL_MACHINE"}, "not a TRL or LLaMA-Factory file"),
    ],
)
def test_a_file_that_cannot_be_converted_is_refused_and_nothing_is_written(given, words):
    Path("theirs.yaml").write_text(yaml.safe_dump(given))
    assert words in detalign("init", "new", "--from", "theirs.yaml", status=2).err
    assert not Path("new").exists()


@pytest.mark.slow
def test_run_and_check_point_to_it_and_what_it_writes_trains(tmp_path, monkeypatch):
    given = FACTORY | {"stage": "dpo", "dataset": "prefs", "max_steps": 1, "val_size": 0.3, "cutoff_len": 256}
    save_tiny_model(tmp_path / "tiny", tokenizer_name=None)
    Path("my dpo.yaml").write_text(yaml.safe_dump(given | {"model_name_or_path": "tiny"}))
    for command in ("check", "run"):
        assert "`detalign init --from 'my dpo.yaml'`" in detalign(command, "my dpo.yaml", status=2).err
    assert "outside this folder" in detalign("init", "new", "--from", "my dpo.yaml").out
    monkeypatch.chdir("new")
    detalign("run", "my dpo.yaml", "--output", "run", "--config", "hyperparameters.samples=0")
    assert RunFolder(Path("run")).read_summary()["trials"][0]["state"] == "completed"


def test_nothing_is_overwritten():
    Path("dpo.yaml").write_text(theirs := yaml.safe_dump(TRL))
    for _ in range(2):
        assert "dpo.detalign.yaml" in detalign("init", "--from", "dpo.yaml").out
    Path("dpo.detalign.yaml").write_text("edited")
    assert "not overwritten" in detalign("init", "--from", "dpo.yaml", status=2).err
    assert (Path("dpo.yaml").read_text(), Path("dpo.detalign.yaml").read_text()) == (theirs, "edited")


@pytest.mark.parametrize(
    ("name", "expected"), [("zero3", {"deepspeed": "deepspeed_configs/zero3.json"}), ("fsdp2", {"fsdp": True})]
)
def test_what_trls_command_tells_accelerate_carries_over(name, expected):
    hp, _, notes = convert(TRL | {"num_processes": 4, "accelerate_config": name})
    assert expected.items() <= hp.training_args.items() and load_experiment(Path("last.yaml")).slots == 4
    assert "slots_per_trial" not in notes and "takes its place" not in notes
    assert "mine.yaml is not read" in convert(TRL | {"accelerate_config": "mine.yaml"})[2]
