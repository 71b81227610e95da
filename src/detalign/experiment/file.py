"""An experiment file: its method, its searcher, and the trials that it describes."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError, suggest
from detalign.common.secrets import redact
from detalign.config.base import UNKNOWN
from detalign.config.migration import trainer_of
from detalign.config.search_space import Point, SearchSpace, parse_search_space, show_point
from detalign.config.searcher import Searcher, parse_searcher
from detalign.config.yaml_file import apply_overrides, read_yaml
from detalign.experiment.master_rules import check_like_master
from detalign.methods import METHODS, Method, parse_hyperparameters

LAUNCH = "python3 -m determined.launch.torch_distributed -- python3 -m detalign.entrypoints"
_ENTRYPOINT = f"{LAUNCH}.dpo"
_OTHER_ENDINGS = f"or end it in one of {', '.join(f'`.{name}`' for name in METHODS if name != 'dpo')}"


@dataclass(frozen=True)
class PlannedTrial:
    point: Point
    rungs: tuple[int, ...] = ()
    """Those of its ASHA bracket."""
    continued: bool = False
    """Whether the user asked for more steps of it, so that nothing stops it early."""


@dataclass(frozen=True)
class Experiment:
    path: Path
    raw: dict[str, Any]
    """The file's values, overrides applied."""
    name: str
    method: str
    slots: int
    """The number of ranks of a trial."""
    seed: int
    searcher: Searcher
    space: SearchSpace
    plan: tuple[PlannedTrial, ...] | None = None
    """The trials of a run that was extended, which the file alone no longer gives."""

    @cached_property
    def trials(self) -> tuple[PlannedTrial, ...]:
        """Those that run locally, in order. A master draws its own random points."""
        if self.plan is not None:
            return self.plan
        if self.searcher.name == "grid":
            with naming(self.path):
                return tuple(map(PlannedTrial, self.space.grid()))
        rungs = self.searcher.rungs_by_trial
        return tuple(map(PlannedTrial, self.space.samples(len(rungs), self.seed), rungs))

    @cached_property
    def points(self) -> list[Point]:
        return [trial.point for trial in self.trials]

    @property
    def secrets(self) -> dict[str, str]:
        """`data.secrets`, which trials get as environment variables, here as on a cluster."""
        given = (self.raw.get("data") or {}).get("secrets") or {}
        if not isinstance(given, dict):
            raise InputError(f"{self.path}: `data.secrets` must map names to values, such as `HF_TOKEN: ...`.")
        return {name: str(value) for name, value in given.items()}

    def hparams(self, point: Point) -> dict[str, Any]:
        """A warm start, which the searcher asks for, comes to the same as `model_ckpt`."""
        trial_id, uuid = self.searcher.source_trial_id, self.searcher.source_checkpoint_uuid
        start = f"trial:{trial_id}" if trial_id else uuid
        return self.space.hparams(point) | ({"model_ckpt": start} if start else {})

    def trial(self, point: Point) -> Method:
        with naming(self.path, point):
            return parse_hyperparameters(self.method, self.hparams(point))

    def first_trial(self) -> Method:
        return self.trial(self.points[0])


def axes_of(hyperparameters: Any) -> list[str]:
    """The names of those that are searched over."""
    return list(_search_space(hyperparameters).axes)


def count_trials(searcher: Searcher, hyperparameters: Any) -> int:
    return len(_search_space(hyperparameters).grid() if searcher.name == "grid" else searcher.rungs_by_trial)


@contextmanager
def naming(path: Path, point: Point | None = None) -> Iterator[None]:
    """Puts the file, and the point of the search, before the message of any bad input."""
    try:
        yield
    except InputError as error:
        where = f"{path}, at {show_point(redact(point))}" if point else path
        raise InputError(f"{where}: {error}") from None


@contextmanager
def with_all_unknown_keys(raw: dict[str, Any]) -> Iterator[None]:
    """Adds to an error about an unknown key those in the file's other sections, which are checked one by one."""

    def first_trial() -> None:
        space = _search_space(raw.get("hyperparameters"))
        parse_hyperparameters(method_of(raw.get("entrypoint")), space.hparams(space.samples(1, 0)[0]))

    try:
        yield
    except InputError as error:
        if UNKNOWN not in str(error):
            raise
        lines = str(error).splitlines()
        for check in (lambda: check_like_master(raw), first_trial):
            try:
                check()
            except InputError as other:
                told = {line.partition("`. ")[0] for line in lines}
                lines += [x for x in str(other).splitlines() if UNKNOWN in x and x.partition("`. ")[0] not in told]
        raise InputError("\n".join(lines)) from None


def load_experiment(path: Path | str, overrides: Sequence[str] = ()) -> Experiment:
    return experiment_from(apply_overrides(read_yaml(Path(path)), overrides), Path(path))


def experiment_from(raw: dict[str, Any], path: Path) -> Experiment:
    """`path` only names it in messages."""
    redact(raw)  # so that no later message can quote a credential in it
    with naming(path), with_all_unknown_keys(raw):
        if trainer := trainer_of(raw):
            raise InputError(
                f"this is a file for {trainer}. To write an experiment from it, run "
                f"`detalign init --from {shlex.quote(str(path))}`."
            )
        return Experiment(
            path=path,
            raw=raw,
            name=str(raw.get("name") or path.stem),
            method=method_of(_required(raw, "entrypoint", f"`entrypoint: {_ENTRYPOINT}`, {_OTHER_ENDINGS}")),
            slots=max(_whole_number(raw, "resources", "slots_per_trial"), 1),
            seed=_whole_number(raw, "reproducibility", "experiment_seed"),
            searcher=parse_searcher(_required(raw, "searcher", "`searcher: {name: single, metric: eval_loss}`")),
            space=_search_space(_required(raw, "hyperparameters", "it, with `model_name` and `datasets`")),
        )


def method_of(entrypoint: Any) -> str:
    command = " ".join(map(str, entrypoint)) if isinstance(entrypoint, list) else str(entrypoint)
    named = re.search(r"\bdetalign\.entrypoints\.(\w+)", command)
    if not named:
        raise InputError(f"`entrypoint` names no method. Write `{_ENTRYPOINT}`, {_OTHER_ENDINGS}.")
    if named[1] not in METHODS:
        raise InputError(f"`entrypoint` names the unknown method `{named[1]}`. {suggest(named[1], METHODS)}")
    return named[1]


def _required(raw: dict[str, Any], key: str, example: str) -> Any:
    if raw.get(key) is not None:
        return raw[key]
    for other in raw.keys() - {key}:
        if suggest(other, [key]).startswith("Did you mean"):
            raise InputError(f"unknown key `{other}`. {suggest(other, [key])}")
    raise InputError(f"`{key}` is missing. Add {example}.")


def _search_space(hyperparameters: Any) -> SearchSpace:
    if not isinstance(hyperparameters, dict):
        raise InputError("`hyperparameters` must be a map. Indent its keys under it.")
    return parse_search_space(hyperparameters)


def _whole_number(raw: dict[str, Any], section: str, key: str) -> int:
    values = raw.get(section) or {}
    if not isinstance(values, dict):
        raise InputError(f"`{section}` must be a map, such as `{section}: {{{key}: 1}}`.")
    value = values.get(key) or 0
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise InputError(f"`{section}.{key}` must be a whole number, not {value!r}.")
    return value
