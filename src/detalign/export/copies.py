"""fetch, consolidate and export: the same model, in another place or form."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detalign.common.errors import InputError
from detalign.common.files import read_json
from detalign.common.terminal import notice, warn
from detalign.config.cache_folder import cache_folder
from detalign.export.public import is_public
from detalign.runtime import dtypes, sources
from detalign.runtime.fetching import Stored
from detalign.runtime.storage.checkpoint import contents
from detalign.runtime.storage.checkpoint.manifest import has_manifest, read_manifest, write_manifest


def fetch(stored: Stored, target: Path, everything: bool) -> None:
    """The model with its artifacts, or the whole checkpoint as it was stored."""
    select = (lambda path: True) if everything else contents.is_artifact
    stored.bring(select)
    stored.copy(target, select)
    if not everything:
        _model(stored, target, None)
        contents.carry_manifest(stored.folder, target)
    elif has_manifest(stored.folder):
        write_manifest(target, read_manifest(stored.folder))


def export(stored: Stored, target: Path, dtype: str | None) -> None:
    """The model alone, without the artifacts, which quote the training data, and as yet without a manifest."""
    _model(stored, target, dtype, to_serve=True)
    if not contents.is_adapter(target):
        return
    if base := private_base(target):
        warn(f"This adapter needs {base}, which is not on the Hub, and names it. `--merge` makes a whole model.")
    else:
        notice("This is an adapter, which needs its base to run. `--merge` makes a whole model.")
    notice("In 16 bits, PEFT and servers round away much of a small adapter's effect. A merged model keeps it.")


def private_base(folder: Path) -> str | None:
    """The base of an adapter, unless others can get it from the Hub."""
    if not contents.is_adapter(folder):
        return None
    base = str(read_json(folder / contents.ADAPTER_CONFIG).get("base_model_name_or_path"))
    return base if sources.is_on_cluster(base) or base.startswith(("/", ".", "~")) or base.count("/") > 1 else None


def consolidate(stored: Stored, target: Path, dtype: str | None) -> None:
    """Prefers the shards to the weights beside them, which mixed precision has rounded to 16 bits."""
    stored.bring(contents.is_description_file)
    has_full_weights = not contents.is_adapter(stored.folder)
    if has_full_weights:
        stored.bring(contents.is_shard_file)
    if has_full_weights and contents.shard_files(stored.folder):
        _from_shards(stored, target, dtype)
    else:
        notice(f"{stored.name} has no shards of full weights to join, so its model is copied.")
        _model(stored, target, dtype)
    contents.carry_manifest(stored.folder, target)


def served_dtype(checkpoint: Path) -> str | None:
    """Of the full weights that detalign trained: the 16-bit type that was validated, or else that of the base."""
    if not has_manifest(checkpoint) or contents.is_adapter(checkpoint) or is_public(read_manifest(checkpoint)):
        return None
    if known := dtypes.validated_dtype(checkpoint) or dtypes.recorded_dtype(checkpoint):
        return known
    manifest = read_manifest(checkpoint)
    if not manifest.base_model or (contents.weights_files(checkpoint) and dtypes.stored_dtype(checkpoint) != "float32"):
        return None
    try:
        base = sources.resolve(manifest.base_model, cache_folder(), manifest.base_revision, need_weights=False)
        return served_dtype(Path(base.weights)) or dtypes.stored_dtype(base.weights, base.revision)
    except (InputError, OSError):
        warn(f"{manifest.base_model} cannot be read. To serve this model in 16 bits, export with `--dtype bfloat16`.")
        return None


def _model(stored: Stored, target: Path, dtype: str | None, to_serve: bool = False) -> None:
    folder = stored.folder
    contents.bring_model(folder, stored.bring)
    served = served_dtype(folder) if to_serve and not dtype else None
    if not contents.weights_files(folder):
        stored.bring(contents.is_shard_file)
        _from_shards(stored, target, dtype or served or dtypes.validated_dtype(folder), to_serve)
        return
    sources.check_weights(folder, stored.name)
    if served != dtypes.stored_dtype(folder) and contents.safetensors_files(folder):
        dtype = dtype or served
    if dtype is None:
        stored.copy(target, contents.model_files_of(folder))
    elif contents.safetensors_files(folder):
        from detalign.runtime.storage.checkpoint.weights import read_weights

        stored.copy(target, lambda path: contents.is_description_file(path) or path.startswith("value_head."))
        _write(folder, target, read_weights(folder), dtype, to_serve)
    else:
        raise InputError(f"`--dtype` converts full weights in safetensors, and {stored.name} has none. Leave it out.")


def _from_shards(stored: Stored, target: Path, dtype: str | None, to_serve: bool = False) -> None:
    from detalign.export.model_weights import with_published_names
    from detalign.models.loading.rounded_copy import described_model
    from detalign.runtime.storage.checkpoint import zero

    folder, validated = stored.folder, dtypes.validated_dtype(stored.folder)
    tensors = zero.joined_weights(folder, as_validated=bool(validated) and (to_serve or dtype == validated))
    contents.copy_files(folder, target, contents.is_description_file)
    if model := described_model(target):  # a model's own code renames nothing
        tensors = with_published_names(model, tensors)
    _write(folder, target, itertools.chain(tensors, zero.unused_layers(folder)), dtype or "float32", to_serve)
    if not (target / "config.json").is_file():
        warn(f"{stored.name} has no config.json. Copy the model's config and tokenizer beside these weights.")


def _write(checkpoint: Path, target: Path, tensors: Iterable[Any], dtype: str, to_serve: bool) -> None:
    from detalign.models.loading.rounded_copy import write_rounded

    # Master weights, as `consolidate` leaves them, round to nearest to the model that was validated.
    keeps_update = dtypes.has_own_low_bits(checkpoint) or dtypes.validated_dtype(checkpoint) == dtype
    write_rounded(target, tensors, dtype, stochastically=to_serve and not keeps_update)
