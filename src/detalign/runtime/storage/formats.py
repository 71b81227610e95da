"""The formats of the JSON files that detalign stores: each one's version, and how older files of it are read.

A file is upgraded in memory as it is read, so other code sees only today's shape and the file stays as it is. Raise a
version when an earlier release would misread the new files, and add a stored run to tests/formats. A new key needs no
new version: give it the value that older files imply in the format's `upgrade`.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.files import read_json, write_json
from detalign.config.spellings import translate

Content = dict[str, Any]


@dataclass(frozen=True)
class Format:
    version: int
    upgrade: Callable[[Content], Content] = dict
    """Takes any earlier release's content to today's shape, and leaves today's as it is."""
    if_damaged: str = "Restore it, or start afresh."

    def read(self, path: Path) -> Content:
        """The content, without its `format` key."""
        try:
            return self.parse(read_json(path), str(path))
        except (ValueError, TypeError, KeyError, AttributeError):
            raise self.damaged(path) from None

    def read_if_any(self, path: Path) -> Content:
        return self.read(path) if path.is_file() else {}

    def parse(self, stored: Content, name: str) -> Content:
        if stored["format"] > self.version:
            raise InputError(
                f"{name} has format {stored['format']}, and this detalign reads {self.version}. Upgrade detalign."
            )
        return self.upgrade({key: value for key, value in stored.items() if key != "format"})

    def damaged(self, path: Path) -> InputError:
        return InputError(f"{path} is damaged, or detalign did not write it. {self.if_damaged}")

    def stamped(self, content: Content) -> Content:
        return {"format": self.version} | content

    def write(self, path: Path, content: Content) -> None:
        write_json(path, self.stamped(content))


# 0.1.0 also took these names, and a run's records hold the hyperparameters as the user wrote them.
_OLD_NAMES = {"lora": {"lora_alpha": "alpha", "lora_dropout": "dropout"}, "model_kwargs": {"torch_dtype": "dtype"}}


def upgrade_hyperparameters(stored: Content) -> Content:
    """Those of an experiment or of a trial, or the searched values, whose names are dotted."""
    upgraded = {}
    for name, value in stored.items():
        section, dot, key = name.partition(".")
        names = _OLD_NAMES.get(section, {})
        upgraded[section + dot + names.get(key, key)] = _renamed(value, names)
    return upgraded


def _renamed(value: Any, names: dict[str, str]) -> Any:
    """At any depth, since a search may list whole sections."""
    if isinstance(value, dict):
        return {names.get(key, key): _renamed(item, names) for key, item in value.items()}
    return [_renamed(item, names) for item in value] if isinstance(value, list) else value


def _run(stored: Content) -> Content:
    for trial in stored.get("trials", []):
        trial |= {key: upgrade_hyperparameters(trial[key]) for key in trial.keys() & {"hparams", "point"}}
    return stored


def _manifest(stored: Content) -> Content:
    settings = stored.get("settings", {})
    if stored["method"] == "custom":
        return stored  # a user's own trainer, whose keys may mean anything
    settings = stored["settings"] = translate(settings)  # 0.1.0 recorded the spellings of Determined's examples
    # Each of these changed together with a new record in the settings.
    stored.setdefault("rounds_to_nearest", "published_dtype" not in settings)
    stored.setdefault("truncated_through_template", "truncated" not in settings)
    if settings.get("public") or "training_args" not in settings:
        return stored  # what an upload shows is never resumed
    arguments = settings["training_args"]
    if isinstance(arguments.get("lr_scheduler_kwargs"), str):  # 0.1.0 recorded JSON text as it was given
        arguments["lr_scheduler_kwargs"] = json.loads(arguments["lr_scheduler_kwargs"])
    if "step_size" not in settings and "gradient_accumulation_steps" in arguments:
        ranks_per_row = math.prod(map(int, re.findall(r"[ts]p(\d+)", stored["sharding"])))
        per_rank = arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"]
        settings["step_size"] = per_rank * stored["ranks"] // ranks_per_row
    return stored


def _trial_facts(stored: Content) -> Content:
    settings = translate(stored.get("settings", {}))
    return {"versions": {}, "hub_datasets": [], "validation": None, "wandb": None} | stored | {"settings": settings}


def _judged_answers(stored: Content) -> Content:
    """Format 1 did not record the conditions of the comparison, so its verdict cannot be a yes."""
    return {"conditions": None} | stored


def _answer_progress(stored: Content) -> Content:
    """0.1.0 knew a judge only by its name and its function's file, and hashed long prompts after it had cut them."""
    settings = stored["settings"]
    if "judge_identity" not in settings:
        settings |= {"judge_file": stored.get("code"), "hashed_cut_prompts": True}
    return {"replaces": None} | stored


RUN = Format(1, _run)
"""A run's run.json, plan.json and summary.json, and each trial's status.json."""
SUBMISSION = Format(1, if_damaged="Remove it once the run has no jobs on Slurm.")
"""A run's slurm/submission.json."""
SNAPSHOT = Format(1)
"""Beside the job script of an extension: the run's records before it."""
OUTCOME = Format(1)
"""How a trial on a cluster ended, in its metadata."""

MANIFEST = Format(1, _manifest, "Fetch the checkpoint again, or use another one.")
STREAM_POSITION = Format(1)
LINEAGE = Format(1, if_damaged="Copy the model again.")
TRIAL_FACTS = Format(1, _trial_facts)
"""A checkpoint's artifacts/trial.json."""
JUDGED_ANSWERS = Format(2, _judged_answers)
"""Its artifacts/answers.json."""
ARTIFACT = Format(1)
"""Its other artifacts: data.json, samples.json and worst.json."""

ANSWER_PROGRESS = Format(1, _answer_progress)
"""Beside the output of `detalign generate`: how many rows are safe, and which settings made them."""
JUDGES = Format(1)
"""Beside a scored file: which judges scored it."""
RECEIPT = Format(1)
"""Beside any other output: which command wrote it."""


def parse_predictions(text: str) -> list[Content]:
    """A checkpoint's artifacts/predictions.jsonl. 0.1.0 named a row of a .json list by its line too."""
    rows = [json.loads(line) for line in text.split("\n") if line]
    return [row | {"origin": re.sub(r" line \d+ \((row \d+)\)$", r" \1", row["origin"])} for row in rows]


def command_of_page(head: str) -> str | None:
    """Which command wrote the HTML page that starts like this, if one of ours did."""
    if named := re.search(r'<meta name="generator" content="detalign (\w+)">', head):
        return named[1]
    if """'unsafe-inline'; img-src data: blob:">\n<link rel="icon" href="data:,">\n<title>""" in head:  # 0.1.0's
        return "eval" if "<title>Evaluation on " in head else "report"
    return None
