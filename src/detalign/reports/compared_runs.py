"""Several runs side by side, each represented by its best trial: what differs between their settings and inputs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from detalign.common.secrets import redact
from detalign.config.search_space import flatten
from detalign.reports.results import Results, TrialResult

_VERSION_DIGITS = 12


@dataclass(frozen=True, eq=False)
class ComparedRun:
    name: str
    """As the user named it."""
    results: Results

    @property
    def trial(self) -> TrialResult | None:
        return self.results.leading

    @property
    def inputs(self) -> dict[str, str]:
        return self.trial.inputs if self.trial else {}

    def records(self, name: str) -> dict[str, str]:
        """The hash or commit of what the trial read under a name in its settings, by kind, such as "the model in"."""
        parts = ((f"{described} ".partition(f" {name} "), version) for described, version in self.inputs.items())
        return {kind + rest: version for (kind, found, rest), version in parts if found}

    def versions(self, name: str) -> list[str]:
        return list(self.records(name).values())

    @cached_property
    def hyperparameters(self) -> dict[str, Any]:
        """With the defaults of whatever the trial did not record, so that a newer setting is no difference."""
        recorded = self.trial.artifacts.trial.get("settings", {}) if self.trial else {}
        return redact(_merged(self._given(exclude_defaults=False), recorded))

    @cached_property
    def chosen(self) -> set[str]:
        """The dotted names of the settings that are not at their defaults."""
        return set(leaves(self._given(exclude_defaults=True)))

    def _given(self, exclude_defaults: bool) -> dict[str, Any]:
        if not self.trial:
            return {}
        parsed = self.results.settings_of(self.trial)
        return parsed.model_dump(mode="json", exclude_defaults=exclude_defaults) if parsed else self.trial.hparams


def _merged(defaults: Any, recorded: Any) -> Any:
    if isinstance(defaults, list) and isinstance(recorded, list) and len(defaults) == len(recorded):
        return list(map(_merged, defaults, recorded))
    if isinstance(defaults, dict) and isinstance(recorded, dict):
        return defaults | {key: _merged(defaults.get(key), value) for key, value in recorded.items()}
    return recorded


def leaves(settings: dict[str, Any]) -> dict[str, Any]:
    """By dotted name, with a number for each entry of a list of maps. What is not set is left out."""
    found: dict[str, Any] = {}
    for name, value in flatten(settings).items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            found |= leaves({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif value not in (None, [], {}):
            found[name] = value
    return found


def differing_settings(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """Each run's value, as text. It is blank where the run's method has no such setting, which is no difference."""
    trees = [run.hyperparameters | _experiment_settings(run) for run in runs]
    chosen, rows = set().union(*(run.chosen for run in runs)), {}
    for section in dict.fromkeys(key for tree in trees for key in tree):
        own = [leaves({section: tree[section]}) if section in tree else None for tree in trees]
        names = dict.fromkeys(name for found in own for name in found or ())
        differing = [name for name in names if _differ([found.get(name) for found in own if found is not None])]
        # Where one run has a section such as `lora` and another has none, the section's defaults are only noise.
        telling = [name for name in differing if name in chosen or _differ([one.get(name) for one in own if one])]
        for name in telling or differing:
            rows[name] = ["" if found is None else _as_text(found.get(name)) for found in own]
    return dict(sorted(rows.items(), key=lambda row: row[0] != "method"))


def _differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)


def _experiment_settings(run: ComparedRun) -> dict[str, Any]:
    experiment = run.results.experiment
    return {
        "method": experiment.method,
        "searcher": {"name": experiment.searcher.name, "metric": experiment.searcher.metric},
        "resources": {"slots_per_trial": experiment.slots},
    }


def _as_text(value: Any) -> str:
    """Never rounded, since two values that differ must not look alike."""
    if value is None:
        return "not set"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def differing_inputs(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    """The start of each run's hash or commit, for every file or model that they did not all read in one version."""
    rows = {}
    for name in dict.fromkeys(name for run in runs for name in run.inputs):
        if len({run.inputs.get(name) for run in runs if run.inputs}) > 1:
            rows[name] = [
                run.inputs.get(name, "")[:_VERSION_DIGITS] or ("not read" if run.inputs else "not recorded")
                for run in runs
            ]
    return rows


def held_out_differs(runs: Sequence[ComparedRun]) -> bool:
    """Whether the runs may have validated on different examples: other rows, or other versions of the data."""

    def held_out(run: ComparedRun, trial: TrialResult) -> Any:
        sources = run.hyperparameters.get("eval_datasets") or run.hyperparameters.get("datasets") or []
        versions = [run.versions(source["path"]) for source in sources if isinstance(source, dict)]
        return [row["origin"] for row in trial.artifacts.predictions], versions

    found = [held_out(run, run.trial) for run in runs if run.trial and run.trial.artifacts.predictions]
    return _differ(found)
