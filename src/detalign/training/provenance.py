"""What exactly a trial reads: the commit of each Hub name, and the content of each local file. It imports no torch.

An experiment's first trial to read an input pins it. Later trials and resumes use that version, or are refused.
"""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from detalign.common.errors import InputError
from detalign.common.files import hash_file, hash_value, read_json
from detalign.common.secrets import redact_text
from detalign.common.terminal import warn
from detalign.config.function_hash import hash_function
from detalign.config.judge import JudgeSettings
from detalign.config.pins import Pins
from detalign.config.sections import Source
from detalign.config.user_code import file_of
from detalign.data.read.locate import is_on_hub, locate
from detalign.generation.judges.rubric import read_rubric
from detalign.methods import Method
from detalign.runtime import hub, sources
from detalign.runtime.storage.checkpoint import contents
from detalign.runtime.storage.checkpoint.manifest import MANIFEST, list_files
from detalign.runtime.storage.hashes import remembered_hash

Versions = Iterator[tuple[str, str]]

_CORRECTABLE = "the file "
"""Users correct a loss that raised and then resume, so its change is told, and not refused."""
_JUDGE_CODE, _RUBRIC, _TOOL_CODE = "the code of the judge ", "the judge's rubric ", "the code of the tool "


def check_inputs(hp: Method, pinned: Mapping[str, str], local_only: bool = False) -> dict[str, str]:
    """The version of each input, by a name for people. One that cannot be opened is left to whatever reads it."""
    found: dict[str, str] = {}
    for versions in _Inputs(hp.pinned_to(Pins(pinned)), local_only).all():
        with contextlib.suppress(InputError, OSError, ValueError):
            found |= {redact_text(name): version for name, version in versions()}
    changed = [name for name, version in found.items() if pinned.get(name, version) != version]
    changed += _judges_edited_since_the_first_release(hp, pinned)
    if refused := [name for name in changed if not name.startswith(_CORRECTABLE)]:
        of_judges = all(name.startswith((_JUDGE_CODE, _RUBRIC, _TOOL_CODE)) for name in refused)
        raise InputError(
            f"Since this experiment began, {' and '.join(refused)} changed, so its results would not compare. "
            + "A judge's code includes the modules that it imports. " * any(_JUDGE_CODE in name for name in refused)
            + "Put back what it was, or start a new experiment (locally, with another `--output`)."
            + " That can go on from a checkpoint of this one, with `training_args.resume_from_checkpoint`." * of_judges
        )
    for name in changed:
        warn(f"Since this experiment began, {name} changed, so results from before and after may not compare.")
    return found


def _judges_edited_since_the_first_release(hp: Method, pinned: Mapping[str, str]) -> Iterator[str]:
    """It recorded the bytes of a judge's file or rubric, as of a loss's."""
    for judge in hp.judges:
        path = file_of(judge.function) if judge.function else judge.rubric
        name = redact_text(f"{_JUDGE_CODE}{judge.function}" if judge.function else f"{_RUBRIC}{path}")
        files = _file(_CORRECTABLE, path) if path and name not in pinned else ()
        if any(pinned.get(redact_text(file), version) != version for file, version in files):
            yield name


class _Inputs:
    def __init__(self, hp: Method, local_only: bool) -> None:
        self._hp, self._local_only = hp, local_only

    def all(self) -> Iterator[Callable[[], Versions]]:
        hp, bind = self._hp, functools.partial
        adapter, frozen = hp.lora.adapter if hp.lora else None, [one.name for one in hp.frozen_models.values()]
        yield bind(self._model, adapter or hp.model, hp.model_kwargs.revision, hp.model if adapter else None)
        for name in filter(None, (*frozen, *(judge.reward_model for judge in hp.judges))):
            yield bind(self._model, name)
        if hp.tokenizer_name:
            yield bind(self._tokenizer, hp.tokenizer_name)
        yield from (bind(self._data, source, False) for source in hp.datasets)
        yield from (bind(self._data, source, True) for source in (*hp.eval_datasets, *hp.generation.datasets))
        if hp.chat_template:
            yield bind(_file, "the chat template ", hp.chat_template)
        yield from (bind(_judge, judge) for judge in hp.judges)
        yield from (bind(_tool, name) for name in hp.user_functions.get("tools", ()))
        functions = hp.user_functions.items()
        losses = [file_of(name) for key, names in functions if key not in ("judge", "tools") for name in names]
        yield from (bind(_file, _CORRECTABLE, path) for path in losses if path)

    def _model(self, name: str, revision: str | None = None, base: str | None = None, nested: bool = False) -> Versions:
        if sources.is_on_cluster(name):
            if not self._local_only:
                yield Pins.key("model", name), sources.checkpoint_of(name, self._hp.pins)
            return
        if folder := sources.local_folder(name):
            yield f"the model in {name}", self._folder(folder, contents.model_files_of(folder))
        elif not self._local_only:
            commit, folder = hub.find_model(name, self._hp.pins.version("model", name, revision))
            yield Pins.key("model", name, revision), commit
        if folder and contents.is_adapter(folder) and not nested:
            config = {} if base else read_json(folder / contents.ADAPTER_CONFIG)
            if under := base or config.get("base_model_name_or_path"):
                yield from self._model(under, config.get("revision"), nested=True)

    def _folder(self, folder: Path, counts: Callable[[str], bool]) -> str:
        names = (name for name in list_files(folder) if counts(name) and name not in (MANIFEST, "README.md"))
        return hash_value({name: remembered_hash(self._hp.cache, folder / name) for name in names})

    def _tokenizer(self, name: str) -> Versions:
        if (folder := Path(name).expanduser()).is_dir():
            yield f"the tokenizer in {name}", self._folder(folder, contents.is_description_file)
        elif not self._local_only:
            file = hub.download(name, "tokenizer_config.json", self._hp.pins.version("tokenizer", name))
            yield Pins.key("tokenizer", name), file.parent.name

    def _data(self, source: Source, held_out: bool) -> Versions:
        if is_on_hub(source) and (commit := source.pins.version("dataset", source.path)):
            yield Pins.key("dataset", source.path), commit
            return
        if is_on_hub(source) and self._local_only:
            return
        whole = source.model_copy(update={"ratio": None})  # a share depends on every row
        for part in filter(None, locate(whole, self._hp.row_kind, self._hp.cache, held_out)):
            if is_on_hub(source) and (named := re.search("[@/]([0-9a-f]{40})/", part.files[0])):
                yield Pins.key("dataset", source.path), named[1]
            elif part.limit:  # the files may be far larger than the sample
                digest = hashlib.sha256()
                for row in part.rows():
                    digest.update(ascii(row.values).encode())
                where = f" where {source.where}" if source.where else ""
                yield f"the first {part.limit:,} rows of {part.name}{where}", digest.hexdigest()
            else:
                hashes = [remembered_hash(self._hp.cache, Path(file)) for file in part.files]
                yield f"the data in {part.name}", hash_value(hashes)


def _judge(judge: JudgeSettings) -> Versions:
    """What the settings do not say of it. A reward model is pinned as any model is."""
    if judge.function:
        yield f"{_JUDGE_CODE}{judge.function}", hash_function(judge.function)
    if judge.rubric:
        yield f"{_RUBRIC}{judge.rubric}", hash_value(read_rubric(judge.rubric))


def _tool(name: str) -> Versions:
    yield f"{_TOOL_CODE}{name}", hash_function(name)


def _file(role: str, name: str | Path) -> Versions:
    if (path := Path(name).expanduser()).is_file():
        yield f"{role}{name}", hash_file(path)
