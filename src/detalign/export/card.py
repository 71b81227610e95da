"""The model card: README.md with the Hub's metadata. It is made from a `Record` alone, which holds nothing private."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from safetensors import safe_open

from detalign.common.files import read_json
from detalign.common.secrets import redact_text
from detalign.config.answer_metrics import flags_of
from detalign.config.roles import PUBLIC
from detalign.config.search_space import flatten
from detalign.config.training_args import ARGUMENTS
from detalign.export.public import MARK
from detalign.export.record import Record
from detalign.methods import METHODS, method_named
from detalign.runtime.storage.checkpoint.contents import ADAPTER_CONFIG, is_adapter
from detalign.runtime.storage.checkpoint.manifest import Manifest

_DATA = {"datasets": "training", "eval_datasets": "held out"}

_CHAT = """\
messages = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=64)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_ABOUT_AN_IMAGE = """\
processor = AutoProcessor.from_pretrained(name{remote})
content = [dict(type="image", path="picture.png"), dict(type="text", text="What do you see?")]
messages = [dict(role="user", content=content)]
"""
_CHAT_WITH_PROCESSOR = """\
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens=64)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
# AutoPeftModelForCausalLM would open the text-only class, whose layers have other names, and drop the adapter.
_ON_MULTIMODAL_BASE = """\
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText, {readers}

name = {name}  # this folder, or its id on the Hub
tokenizer = AutoTokenizer.from_pretrained(name{remote})
config = PeftConfig.from_pretrained(name)
base = AutoModelForImageTextToText.from_pretrained(config.base_model_name_or_path, revision=config.revision{remote})
if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))
model = PeftModel.from_pretrained(base, name)
"""
_SCORE = """\
messages = [{"role": "user", "content": "Why is the sky blue?"}, {"role": "assistant", "content": "Air scatters it."}]
inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")
print(model(**inputs).logits[0, 0].item())"""
_SCORE_WITH_PROCESSOR = """\
messages.append(dict(role="assistant", content=[dict(type="text", text="A pear.")]))
inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
print(model(**inputs).logits[0, 0].item())"""


def model_card(folder: Path, title: str, record: Record, merged: bool) -> str:
    manifest, adapter = record.manifest, is_adapter(folder)
    first = [manifest, *record.earlier][-1]
    sources = _sources(manifest.settings)
    task = "image-text-to-text" if record.has_images else "text-generation"
    metadata = {
        "library_name": "peft" if adapter else "transformers",
        "pipeline_tag": "text-classification" if method_named(manifest.method).is_reward_model else task,
        "base_model": first.base_model if first.base_revision else None,
        "datasets": sorted({one["path"] for use, one in sources if use == "training" and "/" in one["path"]}),
        "tags": ["detalign", manifest.method],
    }
    sections = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---",
        f"# {_code(title)}",
        _summary(record, adapter, merged),
        "## Verdict\n\n" + " ".join(record.decision.lines[:2]) if record.decision and record.decision.evidence else "",
        f"## How to load it\n\n```python\n{_loading(folder, title, manifest, record.has_images)}\n```",
        _data(sources, record.examples),
        _results(record),
        _table("## Settings", ("setting", "value"), _settings(manifest)),
        "## Terms\n\nThe licences of the base model, any teacher and the data may restrict the use of this model.",
    ]
    return redact_text("\n\n".join(filter(None, sections)) + "\n")


def _code(value: Any) -> str:
    """Stays text in Markdown, inside a table too."""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    text = " ".join(text.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{text}{fence}" if fence == "`" else f"{fence} {text} {fence}"


def _table(above: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([above, "", f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def _how(manifest: Manifest) -> str:
    method = method_named(manifest.method)
    variant = method.variant(manifest.settings)
    return method.title + (f" ({variant[0]} {_code(variant[1])})" if variant else "")


def _summary(record: Record, adapter: bool, merged: bool) -> str:
    manifest, settings = record.manifest, record.manifest.settings
    first = [manifest, *record.earlier][-1]
    base = _code(first.base_model) if first.base_model else "A model"
    base += f" (revision {_code(first.base_revision[:12])})" if first.base_revision else ""
    stages = ", then ".join(_how(one) for one in [*reversed(record.earlier), manifest])
    sentences = [f"{base} after {stages}.", f"detalign trained it for {manifest.step:,} steps."]
    if not record.earlier and (settings.get("model_ckpt") or (settings.get("lora") or {}).get("adapter")):
        sentences.append("It started from a checkpoint, which may have had other training.")
    if record.earlier:
        sentences.append("What follows describes the last stage.")
    if adapter or merged:
        sentences.append(f"This is a LoRA adapter{', merged into its base' * merged}.")
    if flags := flags_of(record.metrics):
        sentences.append(f"**Its validation flagged it as {' and '.join(flags)}.**")
    return " ".join(sentences)


def _loading(folder: Path, title: str, manifest: Manifest, has_images: bool) -> str:
    reward, options = method_named(manifest.method).is_reward_model, ""
    remote = ", trust_remote_code=True" * bool((manifest.settings.get("model_kwargs") or {}).get("trust_remote_code"))
    use, readers = _SCORE if reward else _CHAT, "AutoTokenizer"
    if has_images:
        use = _ABOUT_AN_IMAGE.format(remote=remote) + (_SCORE_WITH_PROCESSOR if reward else _CHAT_WITH_PROCESSOR)
        readers = "AutoProcessor, AutoTokenizer"
    if is_adapter(folder) and not reward and _is_for_multimodal_class(folder):
        return _ON_MULTIMODAL_BASE.format(name=json.dumps(title), remote=remote, readers=readers) + use
    if is_adapter(folder):
        task = read_json(folder / ADAPTER_CONFIG).get("task_type")
        loader = "AutoPeftModelFor" + ("SequenceClassification" if task == "SEQ_CLS" else "CausalLM")
        imports = f"from peft import {loader}\nfrom transformers import {readers}"
        # The base may have a head for several classes, which the adapter's replaces.
        options = ", num_labels=1, ignore_mismatched_sizes=True" * reward
    else:
        config = read_json(folder / "config.json")
        task = "ImageTextToText" if "vision_config" in config else "CausalLM"
        loader = "AutoModelFor" + ("SequenceClassification" if reward else task)
        imports = f"from transformers import {loader}, {readers}"
    return (
        f"{imports}\n\nname = {json.dumps(title)}  # this folder, or its id on the Hub\n"
        f"tokenizer = AutoTokenizer.from_pretrained(name{remote})\n"
        f"model = {loader}.from_pretrained(name{options}{remote})\n{use}"
    )


def _is_for_multimodal_class(adapter: Path) -> bool:
    files = adapter.glob("adapter_model.safetensors")
    names = (name for file in files for name in safe_open(file, "numpy").keys())  # noqa: SIM118
    return any(re.search(r"\.(language|text)_model\.", name) for name in names)


def _sources(settings: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(use, source) for key, use in _DATA.items() for source in settings.get(key, [])]


def _data(sources: list[tuple[str, dict[str, Any]]], examples: dict[str, int | None]) -> str:
    rows = [
        (" ".join(_code(one[key]) for key in ("path", "subset", "split") if one.get(key)), use) for use, one in sources
    ]
    train, held_out = examples.get("train"), examples.get("eval")
    counts = f"\n\nExamples: {train:,} for training, {held_out or 0:,} held out." if train else ""
    return _table(f"## Data{counts}", ("dataset", "use"), rows)


def _results(record: Record) -> str:
    rows = []
    for name, value in record.metrics.items():
        if name.startswith("eval_"):
            found = record.estimates.get(name)
            rows.append((_code(name), f"{value:.4g}", f"{found.low:.4g} to {found.high:.4g}" if found else ""))
    above = (
        f"## Held-out results\n\nMeasured in training, at step {record.manifest.step:,}. "
        "If a search chose this model on the same examples, expect a little less on new ones."
    )
    if not rows:
        return "## Held-out results\n\nNone were recorded with this checkpoint."
    columns = 3 if record.estimates else 2
    return _table(above, ("metric", "value", "95% interval")[:columns], (row[:columns] for row in rows))


def _settings(manifest: Manifest) -> list[tuple[str, str]]:
    """Those that differ from the defaults, and those that a reader looks for."""
    settings = {key: value for key, value in manifest.settings.items() if key != MARK}
    arguments = settings.pop("training_args", {})
    if method := METHODS.get(manifest.method):
        defaults = flatten(method.model_construct().model_dump(mode="json"))
        told_above = {"model_name", "model_ckpt", *_DATA}
        own = flatten({key: settings[key] for key in settings if key in method.model_fields.keys() - told_above})
        settings = {key: value for key, value in own.items() if key in method.headline or value != defaults.get(key)}
    shown = settings | {key: arguments.get(key) for key, argument in ARGUMENTS.items() if argument.role & PUBLIC}
    shown |= {key: _sum_of(value) for key, value in shown.items() if key.endswith("judge") and isinstance(value, list)}
    shown["devices"] = manifest.ranks
    return [(_code(key), _code(value)) for key, value in shown.items() if value not in (None, [], {}, "")]


def _sum_of(judges: list[dict[str, Any]]) -> str:
    named = ((one.get("weight", 1), one.get("function") or one.get("reward_model")) for one in judges)
    return " + ".join(f"{name}" if weight == 1 else f"{weight:g} * {name}" for weight, name in named)
