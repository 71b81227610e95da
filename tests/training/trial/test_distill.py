"""Distillation against plain PyTorch on the data's answers, and against TRL on the student's own."""

import functools
import json
import shutil
from types import SimpleNamespace
from unittest import mock

import datasets
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer, BitsAndBytesConfig

from detalign.common.errors import InputError
from detalign.common.files import read_json
from detalign.config.settings import MODERN_GPU, resolve_settings
from detalign.evaluation.lineage import read_lineage
from detalign.export.card import model_card
from detalign.export.record import read_record
from detalign.methods import parse_hyperparameters
from detalign.methods.distill import Distill
from detalign.runtime import sources
from detalign.runtime.distributed.placement import Placement
from detalign.runtime.fetching import Stored
from detalign.runtime.storage.run_folder import TrialFolder
from detalign.training.trial.inputs import read_inputs
from tests.support.distillation import distill_plainly, plain_divergence
from tests.support.families import open_published
from tests.support.models import save_tiny_model, small_tokenizer
from tests.support.plain import (
    SGD,
    assert_same_run,
    assert_same_update,
    logged,
    open_plainly,
    rewind,
    run_trial_here,
    settings,
    train_here,
    write_rows,
)
from tests.support.trained import ZERO2, ZERO3

SLOW = pytest.mark.slow
SPLITS = {
    "ddp": {},
    "zero2": ZERO2,
    "zero3": ZERO3,
    "fsdp2": {"fsdp": True},
    **{kind: {"parallelism_config": {f"{kind}_size": 2}} for kind in ("tp", "sp", "pp")},
}
WIDER = {"hidden_size": 48, "num_hidden_layers": 3}
TEACHERS = {
    "wider": ("qwen3", WIDER),
    "soft caps": ("gemma2", {}),
    "scaled logits": ("granite", {}),
    "padded table": ("llama", {"vocab_size": 384}),
    "cannot be packed": ("bloom", {}),
    "quantizable": ("llama", {"hidden_size": 64}),
}


def save_model(folder, architecture, vocab_size=None, **changes):
    save_tiny_model(folder, architecture, tokenizer_name=None, **changes)
    if vocab_size:
        model = open_plainly(folder)
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    @functools.cache
    def make(kind="wider"):
        architecture, changes = TEACHERS[kind]
        return save_model(tmp_path_factory.mktemp("teacher"), architecture, seed=1, **changes)

    return make


def assert_as_plainly(trial, given, teacher, step_size=2, beta=1.0, temperature=1.0):
    expected, metrics = distill_plainly(open_plainly(given.model), teacher, given.rows, step_size, beta, temperature)
    assert_same_update(open_plainly(trial.model), expected, open_plainly(given.model))
    (validation,) = logged(trial, "validation")
    assert {name: validation[name] for name in metrics} == pytest.approx(metrics, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "beta", "temperature", "others"),
    [
        ("wider", 1.0, 1.0, {"max_tokens_per_batch": 30}),
        ("soft caps", 0.0, 2.0, {}),
        ("scaled logits", 0.5, 1.0, {"packing": False}),
        ("padded table", 1.0, 0.7, {}),
        ("cannot be packed", 0.2, 1.0, {}),
    ],
)
def test_any_teacher_gives_the_plain_update(material, teacher, tmp_path, kind, beta, temperature, others):
    given, own = material("sft"), {"distill_beta": beta, "distill_temperature": temperature}
    trial = train_here(tmp_path, "distill", given, teacher=teacher(kind), **own | others)
    assert_as_plainly(trial, given, open_plainly(teacher(kind)), 2, beta, temperature)


def test_a_padded_student_learns_from_a_packed_teacher(material, teacher, tmp_path):
    given = material("sft", "bloom")
    assert_as_plainly(train_here(tmp_path, "distill", given, teacher=teacher()), given, open_plainly(teacher()))


def with_adapter(model, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **options)
    peft.get_peft_model(open_plainly(model), config).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["q_proj", "lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}],
    ids=["an adapter on the head", "a copy of the head"],
)
def test_the_teacher_may_be_an_adapter_that_changes_its_head(material, teacher, tmp_path, options):
    given, adapter = material("sft"), with_adapter(teacher(), tmp_path / "adapter", **options)
    if "modules_to_save" in options:
        changed = open_plainly(adapter)
        changed.get_output_embeddings().modules_to_save["default"].weight.data *= 2
        changed.save_pretrained(adapter)
    assert_as_plainly(train_here(tmp_path / "trial", "distill", given, teacher=adapter), given, open_plainly(adapter))


def in_nf4(folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    return model.train().requires_grad_(False)  # in evaluation mode, a CPU may get a kernel that rounds


def test_a_teacher_that_was_published_quantized_runs_as_it_is(material, teacher, tmp_path):
    given, quantized = material("sft"), in_nf4(teacher("quantizable"))
    for part in (quantized, small_tokenizer()):
        part.save_pretrained(tmp_path / "teacher")
    trial = train_here(tmp_path / "trial", "distill", given, teacher=str(tmp_path / "teacher"))
    assert_as_plainly(trial, given, quantized)


def test_a_refusal_of_the_teachers_layout_names_the_teacher(material, teacher, tmp_path):
    with pytest.raises(InputError, match="`teacher`: The packed layout cannot be used"):
        train_here(tmp_path, "distill", material("sft"), teacher=teacher("cannot be packed"), packing=True)


@pytest.mark.parametrize(
    ("split", "kind", "others"),
    [
        pytest.param(*case, marks=SLOW)
        for case in [
            ("ddp", "wider", {}),
            ("zero3", "wider", {}),
            ("zero3", "cannot be packed", {}),
            ("zero3", "quantizable", {"teacher_quantization": "nf4"}),
            ("fsdp2", "soft caps", {}),
            ("fsdp2", "quantizable", {"teacher_quantization": "nf4"}),
            ("tp", "wider", {}),
            ("sp", "wider", {}),
            ("pp", "wider", {}),
            ("pp", "cannot be packed", {}),
            ("pp", "quantizable", {"teacher_quantization": "nf4"}),
        ]
    ],
    ids=str,
)
def test_two_ranks_give_the_plain_update(material, teacher, on_shared_ranks, tmp_path, split, kind, others):
    given, trial = material("sft"), TrialFolder(tmp_path / "trial")
    accumulation = 4 if "parallelism_config" in SPLITS[split] else 2  # the last step leaves a rank without an example
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": accumulation} | SPLITS[split]
    hparams = settings(given.model, given.data, arguments, teacher=teacher(kind), cache_dir=str(tmp_path), **others)
    on_shared_ranks(2, split, functools.partial(run_trial_here, hparams, trial.path, "distill"))
    assert_as_plainly(trial, given, (in_nf4 if others else open_plainly)(teacher(kind)), step_size=4)


@pytest.mark.parametrize(
    ("split", "lora"),
    [
        (None, False),
        *(pytest.param(*case, marks=SLOW) for case in [("zero2", True), ("zero3", False), ("fsdp2", False)]),
    ],
)
def test_in_bf16_the_gradient_is_the_plain_one(material, teacher, on_shared_ranks, tmp_path, split, lora):
    """One step of SGD, so long that rounding the weights afterwards hides nothing."""
    given, trial, rate = material("sft"), TrialFolder(tmp_path / "trial"), 50.0
    student, own = open_plainly(given.model), {"teacher": teacher(), "cache_dir": str(tmp_path), "eval_fraction": 0}
    if lora:
        student = peft.get_peft_model(student, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        student.save_pretrained(tmp_path / "adapter")
        own["lora"] = {"adapter": str(tmp_path / "adapter")}
    arguments = {"bf16": True, "learning_rate": rate, "max_steps": 1, "gradient_accumulation_steps": 1 if split else 2}
    hparams = settings(given.model, given.data, arguments | SPLITS.get(split, {}), **own)
    work = functools.partial(run_trial_here, hparams, trial.path, "distill")
    on_shared_ranks(2, f"{split} in bf16", work) if split else work()
    rows = [*given.rows[:4], given.rows[-1]]
    expected, _ = distill_plainly(student, open_plainly(teacher()), rows, 4, rate=rate)
    assert_same_update(open_plainly(trial.model), expected, open_plainly(given.model), within=0.03)


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    """Its table has rows beyond the tokens, and it has many ways to end, so that answers differ in length."""
    folder = tmp_path_factory.mktemp("prompted")
    model = save_model(folder / "model", "llama", eos_token_id=list(range(2, 40)))
    rows = [{"prompt": [{"role": "user", "content": f"what is {'one plus ' * (n % 3)}{n}?"}]} for n in range(8)]
    return SimpleNamespace(model=model, rows=rows, data=write_rows(folder / "prompts.jsonl", rows))


def _train_and_record(hparams, folder):
    examples_from, steps = Distill.examples_from, []

    def recording(self, groups):
        steps.append([rollout.answers[0].ids.tolist() for group in groups for rollout in group.rollouts])
        return examples_from(self, groups)

    with mock.patch.object(Distill, "examples_from", recording):
        run_trial_here(hparams, folder, "distill")
    folder.with_suffix(".json").write_text(json.dumps(steps))


@pytest.mark.parametrize(
    ("split", "beta", "temperature"),
    [(None, 1.0, 1.0), (None, 0.3, 0.7), pytest.param("zero3", 1.0, 0.7, marks=SLOW)],
)
def test_an_update_equals_trls_on_the_same_answers(
    prompted, teacher, on_shared_ranks, tmp_path, split, beta, temperature
):
    from trl import DistillationConfig, DistillationTrainer

    arguments = {"gradient_accumulation_steps": 1 if split else 2, "max_grad_norm": 1.0} | SPLITS.get(split, {})
    own = {"teacher": teacher("soft caps"), "distill_beta": beta, "eval_fraction": 0, "cache_dir": str(tmp_path)}
    own["on_policy"] = {"max_new_tokens": 9, "temperature": temperature}
    trial = TrialFolder(tmp_path / "trial")
    work = functools.partial(_train_and_record, settings(prompted.model, prompted.data, arguments, **own), trial.path)
    on_shared_ranks(2, split, work) if split else work()
    steps = read_json(tmp_path / "trial.json")
    assert [len(step) for step in steps] == [4, 4] and len({len(ids) for step in steps for ids in step}) > 2

    class OnOurAnswers(DistillationTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            return steps.pop(0)

    config = SGD | {"use_cpu": True, "bf16": False, "num_train_epochs": 1, "save_strategy": "no", "logging_steps": 1}
    config |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 1.0}
    config = DistillationConfig(str(tmp_path), beta=beta, temperature=temperature, shuffle_dataset=False, **config)
    models = open_plainly(prompted.model), open_plainly(own["teacher"])
    data = datasets.Dataset.from_list(prompted.rows)
    trl = OnOurAnswers(*models, config, train_dataset=data, processing_class=small_tokenizer())
    trl.train()
    losses = [row["loss"] for row in trl.state.log_history if "loss" in row]
    assert [row["loss"] for row in logged(trial, "training")] == pytest.approx(losses, rel=1e-3)
    assert_same_update(open_plainly(trial.model), trl.model, open_plainly(prompted.model))


def test_the_defaults_are_trls():
    from trl import DistillationConfig as Trl

    hp = parse_hyperparameters("distill", {"model_name": "a", "teacher": "b", "datasets": ["c"], "on_policy": {}})
    assert hp.frozen_models["teacher"].divergence == (Trl.beta, Trl.temperature)
    assert (hp.learning_rate, hp.keeps_dropout) == (Trl.learning_rate, not Trl.disable_dropout)
    assert (hp.on_policy.answers, hp.on_policy.max_new_tokens) == (1, Trl.max_completion_length)


@pytest.mark.parametrize("split", [None, pytest.param("zero3", marks=SLOW)])
def test_a_run_resumes_to_the_same_weights_and_only_with_its_teacher(teacher, on_shared_ranks, tmp_path, split):
    """The student's table is padded beyond the teacher's, and it samples from those rows too."""
    model = save_model(tmp_path / "model", "llama", vocab_size=512)
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"what is {n}?"} for n in range(20)])
    arguments = {"optim": "adamw_torch", "learning_rate": 1e-3, "max_steps": 3} | SPLITS.get(split, {})
    arguments |= {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 9}
    trial = TrialFolder(tmp_path / "trial")

    def run(teacher):
        own = {"teacher": teacher, "on_policy": {"answers": 2, "max_new_tokens": 4}, "cache_dir": str(tmp_path / "c")}
        work = functools.partial(run_trial_here, settings(model, data, arguments, **own), trial.path, "distill")
        on_shared_ranks(2, split, work) if split else work()

    run(teacher())
    unbroken = TrialFolder(shutil.copytree(trial.path, tmp_path / "unbroken"))
    assert logged(trial, "validation")[-1]["eval_reverse_kl"] > 0
    rewind(trial, 1)
    if not split:
        with pytest.raises(InputError, match="the teacher or the reference is another model now"):
            run(teacher("soft caps"))
    marker = trial.checkpoint(1).stat().st_mtime_ns
    run(teacher())
    assert trial.checkpoint(1).stat().st_mtime_ns == marker
    assert_same_run(trial, unbroken)


def test_a_student_inherits_what_its_teacher_saw_and_is_judged_without_it(prompted, tmp_path):
    rows = [{"prompt": f"what is one plus {n}?", "completion": "It is two."} for n in range(3)]
    first = SimpleNamespace(model=prompted.model, data=write_rows(tmp_path / "first.jsonl", rows))
    taught = train_here(tmp_path / "teacher", "sft", first, lora={}, eval_fraction=0)
    seen = read_lineage(taught.model).trained_on.keys
    own = {"teacher": str(taught.model), "on_policy": {"max_new_tokens": 2}, "eval_fraction": 0}
    trial = train_here(tmp_path / "student", "distill", prompted, {"max_steps": 1}, **own)
    assert len(seen) and set(seen) < set(read_lineage(trial.model).trained_on.keys)

    shutil.rmtree(taught.path)
    assert sources.starting_model(sources.resolve(str(trial.model), tmp_path), tmp_path).weights == prompted.model
    card = model_card(trial.model, "student", read_record(Stored.in_folder("student", trial.model)), merged=False)
    assert "distillation (on its own answers, from the teacher `model`)" in card and str(tmp_path) not in card


def _renaming_a_token(folder):
    file = folder / "tokenizer.json"
    tokenizer = read_json(file)
    tokenizer["model"]["vocab"]["<renamed>"] = tokenizer["model"]["vocab"].pop("~")
    file.write_text(json.dumps(tokenizer))


def _adding(token, pad=False):
    def add(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_special_tokens({"pad_token": token}) if pad else tokenizer.add_tokens([token])
        tokenizer.save_pretrained(folder)

    return add


def _configuring(**changes):
    return lambda folder: (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | changes))


def _read_inputs(given, teacher, folder, change, **arguments):
    """With no weights of the teacher's, and as `detalign data` does."""
    change(shutil.copytree(teacher, folder / "teacher", ignore=shutil.ignore_patterns("*.safetensors")))
    hp = parse_hyperparameters("distill", settings(given.model, given.data, arguments, teacher=str(folder / "teacher")))
    return read_inputs(hp, resolve_settings(hp, 2, MODERN_GPU), Placement(torch.device("cpu")), need_weights=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            _renaming_a_token,
            r"vocabulary .* 1 of their ids: \d+ is '<renamed>' for the teacher, and '~' .*r\.$",
        ),
        (_adding("<think>"), "'<think>' for the teacher, and no token for the student.*set `tokenizer_name: "),
        (_configuring(architectures=["Qwen3ForSequenceClassification"]), "`teacher`: .* is a reward model"),
        (_configuring(max_position_embeddings=16), "`teacher`: .* reads at most 16 tokens.*`max_length: 16`"),
        (_configuring(num_hidden_layers=1, layer_types=None), "`teacher`: `pp_size` is 2"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_before_any_weights_are_read(
    material, teacher, tmp_path, change, message
):
    with pytest.raises(InputError, match=message):
        _read_inputs(material("sft"), teacher(), tmp_path, change, **SPLITS["pp"])


def test_an_added_pad_token_is_no_other_vocabulary_and_another_template_is_told(material, teacher, tmp_path, capfd):
    def change(folder):
        _adding("<pad>", pad=True)(folder)
        (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}")

    _read_inputs(material("sft"), teacher(), tmp_path, change)
    assert "in the student's chat template" in " ".join(capfd.readouterr().err.split())


@pytest.mark.parametrize(
    ("given", "message"),
    [({}, "no teacher"), ({"teacher": "b", "on_policy": {}, "train_on": "all"}, "`train_on` has no effect")],
)
def test_settings_that_cannot_work_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        parse_hyperparameters("distill", {"model_name": "a", "datasets": ["c"]} | given)


def test_a_teacher_sees_the_students_images_unless_it_prepares_them_in_another_way(tmp_path):
    from tests.support.images import write_images
    from tests.support.vision import random_image, save_seeing_model, with_answer

    model, teacher = save_seeing_model(tmp_path / "model"), save_seeing_model(tmp_path / "teacher", hidden_size=48)
    write_images(tmp_path, 1)
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "what is it?"}]}]
    given = SimpleNamespace(model=model, data=write_rows(tmp_path / "d.jsonl", [{"prompt": turns, "image": "0.png"}]))
    hparams = settings(model, given.data, teacher=str(teacher), on_policy={"max_new_tokens": 4}, eval_fraction=0)
    _train_and_record(hparams, tmp_path / "trial")

    ((answer,),), processor = read_json(tmp_path / "trial.json"), AutoProcessor.from_pretrained(model)
    text = processor.apply_chat_template(turns, add_generation_prompt=True)
    inputs = processor(images=[[random_image(0)]], text=[text], add_special_tokens=False, return_tensors="pt")
    logits = (
        open_published(one)(**with_answer(inputs, answer)).logits[0, -len(answer) - 1 : -1] for one in (model, teacher)
    )
    (step,) = logged(TrialFolder(tmp_path / "trial"), "training")
    assert step["loss"] == pytest.approx(plain_divergence(*logits, 1).mean().item(), rel=1e-4)

    other = AutoProcessor.from_pretrained(teacher)
    other.image_processor.image_mean = [0.1, 0.2, 0.3]
    other.save_pretrained(teacher)
    with pytest.raises(InputError, match="Their processors differ in: image_mean"):
        run_trial_here(hparams, tmp_path / "refused", "distill")


@SLOW
def test_with_tools_only_the_sampled_tokens_of_each_branch_are_taught(tmp_path):
    """Qwen3's template leaves a turn's empty reasoning out of the history, so each turn is a branch."""
    from tests.support.data import trl_template, user
    from tests.support.tools import save_calling_model, write_code

    model = save_calling_model(tmp_path / "model", trl_template("qwen3"))
    teacher, changed = shutil.copytree(model, tmp_path / "teacher"), open_plainly(model)
    changed.get_output_embeddings().weight.data *= 0.5
    changed.save_pretrained(teacher)
    rows = [{"prompt": [user(f"Go {n}.")], "chat_template_kwargs": {"enable_thinking": False}} for n in range(2)]
    given = SimpleNamespace(model=model, data=write_rows(tmp_path / "prompts.jsonl", rows))
    on_policy = {"answers": 2, "max_new_tokens": 1200, "max_turns": 3, "tools": [f"{write_code(tmp_path)}:double"]}
    own = {"teacher": str(teacher), "on_policy": on_policy, "eval_fraction": 0}
    with mock.patch.object(Distill, "examples_from", autospec=True, side_effect=Distill.examples_from) as spy:
        trial = train_here(tmp_path / "trial", "distill", given, **own)

    rollouts = [rollout for group in spy.call_args.args[1] for rollout in group.rollouts]
    branches = [
        {
            "split": split,
            "input_ids": [*rollout.prompt.tolist(), *answer.ids.tolist()],
            "labels": [-100] * len(rollout.prompt) + [0 if weight else -100 for weight in answer.weights],
        }
        for rollout in rollouts
        for answer in rollout.answers
        for split in ("train", "eval")
    ]
    assert len(branches) > 2 * len(rollouts)
    expected, _ = distill_plainly(open_plainly(model), open_plainly(teacher), branches, len(branches))
    assert_same_update(open_plainly(trial.model), expected, open_plainly(model))
