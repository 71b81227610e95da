"""Turns whatever MODEL can be into weights, an adapter and a tokenizer that transformers can open."""

from __future__ import annotations

import contextlib
import functools
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from detalign.common.errors import InputError
from detalign.common.files import hash_file, hash_value, read_json
from detalign.config.pins import UNPINNED, Pins
from detalign.runtime import hub
from detalign.runtime.dtypes import validated_dtype
from detalign.runtime.fetching import Stored
from detalign.runtime.storage.cache import Entry
from detalign.runtime.storage.checkpoint import contents
from detalign.runtime.storage.checkpoint.manifest import MANIFEST, has_manifest, read_manifest
from detalign.runtime.storage.hashes import remembered_hash

_ON_CLUSTER = re.compile(r"(experiment|trial):.*|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_FORMS = "a folder, a run's folder, a Hub id, a checkpoint UUID, experiment:ID or trial:ID"


@dataclass(frozen=True)
class ModelSource:
    weights: str
    """For `from_pretrained`: a Hub id, or a folder of full weights."""
    revision: str | None
    """The Hub commit of `weights`."""
    adapter: Path | None
    tokenizer: str
    tokenizer_revision: str | None
    base_name: str
    """What a new adapter on `weights` must name as its base, to resolve later and elsewhere."""
    cache: Path | None = None
    name: str = field(default="", compare=False)
    """As the user gave it, for messages."""

    def fingerprint(self, whole: bool = True) -> str:
        """Changes when the weights, the config or the adapter do, and not when they are copied elsewhere."""
        weights = [self.weights, self.revision] if self.revision else self._hashes(Path(self.weights), whole)
        return hash_value([weights, self.adapter and self._hashes(self.adapter, whole)])

    def answering_fingerprint(self) -> str:
        """Changes with the generation config too, whose stop tokens end the model's answers."""
        configs = [Path(folder, "generation_config.json") for folder in (self.weights, self.adapter) if folder]
        return hash_value([self.fingerprint(), [hash_file(path) for path in configs if path.is_file()]])

    @property
    def is_reward_adapter(self) -> bool:
        return bool(self.adapter and _read_config(self.adapter / contents.ADAPTER_CONFIG).get("task_type") == "SEQ_CLS")

    def trained_with(self) -> dict[str, Any]:
        """The hyperparameters of the trial that made this model, if detalign did."""
        folder = self.adapter or Path(self.weights)
        return read_manifest(folder).settings if has_manifest(folder) else {}

    def _hashes(self, folder: Path, whole: bool) -> dict[str, str]:
        configs = [folder / "config.json", folder / contents.ADAPTER_CONFIG, *folder.glob("*.py")]
        files = contents.weights_files(folder) + configs
        counts = contents.model_files_of(folder) if whole else _counted_by_the_first_release
        names = (path.relative_to(folder).as_posix() for path in files if path.is_file())
        return {name: remembered_hash(self.cache, folder / name) for name in names if counts(name)}


def _counted_by_the_first_release(name: str) -> bool:
    return contents.is_model_file(name) and not name.startswith("value_head.")


def began_with(recorded: str | None, models: Sequence[ModelSource]) -> bool:
    """Whether these are the models of a manifest's `model_fingerprint`.

    Early fingerprints left some files out, and no manifest says whether its own is one of those.
    """
    return any(recorded == hash_value([model.fingerprint(whole) for model in models]) for whole in (True, False))


def resolve(
    name: str,
    cache: Path,
    revision: str | None = None,
    base: str | None = None,
    need_weights: bool = True,
    pins: Pins = UNPINNED,
) -> ModelSource:
    """`base` replaces the one that an adapter names. Without `need_weights` only config and tokenizer are sure."""

    def opened(folder: Path, lasting_name: str) -> ModelSource:
        if need_weights:
            check_weights(folder, lasting_name)
        if contents.is_adapter(folder):
            return replace(_on_its_base(folder, lasting_name, cache, base, need_weights, pins), name=name)
        _read_config(folder / "config.json")
        return ModelSource(str(folder), None, None, str(folder), None, lasting_name, cache, name)

    if is_on_cluster(name):
        uuid = checkpoint_of(name, pins)
        return opened(_from_cluster(uuid, cache, need_weights), uuid)
    if checkpoint := local_folder(name):
        return opened(_with_weights(checkpoint, cache) if need_weights else checkpoint, str(checkpoint))
    commit, adapter = hub.find_model(name, pins.version("model", name, revision))
    return opened(adapter, name) if adapter else ModelSource(name, commit, None, name, commit, name, cache, name)


@contextlib.contextmanager
def open_stored(name: str, scratch: Path) -> Iterator[Stored]:
    """The checkpoint as it was stored, past the cache. Downloads from a cluster go to a folder inside `scratch`."""
    if is_on_cluster(name):
        with tempfile.TemporaryDirectory(dir=scratch) as download:
            yield Stored.on_cluster(checkpoint_of(name), Path(download))
    else:
        yield Stored.in_folder(name, folder) if (folder := local_folder(name)) else Stored.on_hub(name)


def starting_model(source: ModelSource, cache: Path) -> ModelSource:
    """What a model was trained from, under the model's own tokenizer and template, as its trial saw it."""
    name, settings, folder = source.name, source.trained_with(), source.adapter or Path(source.weights)
    if not settings and source.adapter:
        return replace(source, adapter=None, name=source.base_name)
    if not settings:
        raise InputError(f"{name} does not say which model it was trained from. Name a baseline with `--baseline`.")
    manifest, adapter = read_manifest(folder), (settings.get("lora") or {}).get("adapter")
    named = settings.get("model_ckpt") or settings["model_name"]
    # The name may be a relative path, or a run whose best trial has changed since. The fingerprint tells.
    for candidate, base in [(manifest.base_model, None), (adapter or named, named if adapter else None)]:
        with contextlib.suppress(InputError):
            start = resolve(candidate, cache, manifest.base_revision, base)
            if _is_start_of(settings, start, cache):
                return replace(start, tokenizer=source.tokenizer, tokenizer_revision=source.tokenizer_revision)
    raise InputError(
        f"{name} was trained from {adapter or named}, which is not there or has changed since. "
        "Name a baseline with `--baseline`."
    )


def _is_start_of(settings: dict[str, Any], start: ModelSource, cache: Path) -> bool:
    if recorded := settings.get("start_fingerprint"):
        return recorded == start.fingerprint()
    reference = resolve(settings["ref_model_name"], cache) if settings.get("ref_model_name") else start
    return began_with(settings.get("model_fingerprint"), [start, reference])


def is_on_cluster(name: str) -> bool:
    return bool(_ON_CLUSTER.fullmatch(name)) and not Path(name).exists()


def could_be_on_hub(name: str) -> bool:
    """Only the folder in which a trial ran tells `org/name` from a relative path."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def local_folder(name: str) -> Path | None:
    """The folder of a model or checkpoint on this machine. None if the name can only mean something elsewhere."""
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"{name} is a file. A model is {_FORMS}.")
    if not folder.is_dir():
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise InputError(f"There is no folder {name}. A model is {_FORMS}.")
        return None
    folder = folder.resolve()
    if any((folder / marker).is_file() for marker in ("config.json", contents.ADAPTER_CONFIG, MANIFEST, "latest")):
        return folder
    if (folder / "model").is_dir():  # one trial of a run
        return folder / "model"
    if (folder / "experiment.yaml").is_file():
        from detalign.runtime.storage.run_folder import best_model

        return best_model(folder)
    raise InputError(f"{name} holds no model: it has neither config.json nor {contents.ADAPTER_CONFIG}. Give {_FORMS}.")


def checkpoint_of(name: str, pins: Pins = UNPINNED) -> str:
    """The UUID for a name on the cluster. The master is not asked about a UUID, so a cached copy outlasts its own."""
    from detalign.runtime.determined import cluster

    return pins.version("model", name) or (cluster.find_checkpoint(name) if ":" in name else name.lower())


def _from_cluster(uuid: str, cache: Path, need_weights: bool) -> Path:
    """A copy in the cache, without the optimizer's state."""

    def build(folder: Path) -> dict[str, Any]:
        stored = Stored.on_cluster(uuid, folder)
        if need_weights:
            _download_model(stored)
        else:
            stored.bring(contents.is_description_file)
        return {"checkpoint": uuid}

    whole = Entry(cache, "checkpoint", uuid)
    need_weights |= whole.path.is_dir()
    return (whole if need_weights else Entry(cache, "checkpoint", f"{uuid}-config")).get_or_build(build)


def _download_model(stored: Stored) -> None:
    folder = stored.folder
    contents.bring_model(folder, stored.bring)
    if contents.weights_files(folder):
        contents.keep_in_manifest(folder, folder, contents.model_files_of(folder))
        return
    _join_shards(stored, folder)  # ZeRO-3 keeps the weights in the same files as the optimizer's state
    (folder / contents.UNUSED_LAYERS).unlink(missing_ok=True)
    for shards in folder.glob("global_step*"):
        shutil.rmtree(shards)
    contents.carry_manifest(folder, folder)


def _with_weights(checkpoint: Path, cache: Path) -> Path:
    """The checkpoint itself, or a consolidated copy in the cache if it has only shards."""
    hash_of = functools.partial(remembered_hash, cache)
    stored = Stored.in_folder(str(checkpoint), checkpoint, hash_of)
    stored.bring(contents.model_files_of(checkpoint))
    shards = contents.shard_files(checkpoint)
    if contents.weights_files(checkpoint) or not shards:
        return checkpoint

    def build(folder: Path) -> dict[str, Any]:
        stored.copy(folder, contents.is_description_file)
        _join_shards(stored, folder)
        contents.carry_manifest(checkpoint, folder)
        return {"checkpoint": str(checkpoint)}

    files = shards + [path for path in checkpoint.iterdir() if contents.is_description_file(path.name)]
    return Entry(cache, "checkpoint", hash_value({path.name: hash_of(path) for path in files})).get_or_build(build)


def _join_shards(stored: Stored, target: Path) -> None:
    from detalign.runtime.storage.checkpoint.zero import consolidate

    stored.bring(contents.is_shard_file)
    consolidate(stored.folder, target, validated_dtype(stored.folder))


def _on_its_base(
    folder: Path, lasting_name: str, cache: Path, base: str | None, need_weights: bool, pins: Pins
) -> ModelSource:
    config = _read_config(folder / contents.ADAPTER_CONFIG)
    base_name = base or config.get("base_model_name_or_path")
    named_in = f"`base_model_name_or_path` in {folder / contents.ADAPTER_CONFIG}"
    if not base_name:
        raise InputError(f"{named_in} is empty. Set it to the model that the adapter was trained on.")
    try:
        if (base_folder := local_folder(base_name)) and contents.is_adapter(base_folder):
            under = None
        else:
            under = resolve(
                base_name, cache, None if base else config.get("revision"), need_weights=need_weights, pins=pins
            )
    except InputError as error:
        raise InputError(f"The adapter {lasting_name} needs its base. {error} If it moved, fix {named_in}.") from None
    if under is None or under.adapter:
        raise InputError(
            f"The adapter {lasting_name} sits on {base_name}, which is an adapter too. "
            f"Merge that one with `detalign-ckpt merge`, and name the result as {named_in}."
        )
    if any((folder / name).is_file() for name in ("tokenizer_config.json", "tokenizer.json")):
        under = replace(under, tokenizer=str(folder), tokenizer_revision=None)
    return replace(under, adapter=folder)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Copy the model again.") from None


def check_weights(folder: Path, name: str) -> None:
    """Finds a copy that was cut short now, and not minutes later on every rank."""
    files = contents.weights_files(folder)
    for path in [path for path in files if path.suffix == ".safetensors"]:
        try:
            with safe_open(path, "numpy"):
                pass
        except (OSError, SafetensorError):
            raise InputError(f"{path} is missing or cut short. Copy or fetch {name} again.") from None
    if not files:
        raise InputError(f"{name} has no weights, such as model.safetensors. Copy or fetch the whole model again.")
