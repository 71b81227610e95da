"""export and merge: a folder to serve or publish, with a model card and with nothing private."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from detalign.common.errors import InputError
from detalign.common.files import write_atomically
from detalign.common.terminal import notice, warn
from detalign.config.answer_metrics import flags_of
from detalign.config.cache_folder import cache_folder
from detalign.export import copies, record
from detalign.export.public import is_public
from detalign.runtime import sources
from detalign.runtime.dtypes import published_dtype
from detalign.runtime.fetching import Stored
from detalign.runtime.storage.checkpoint import contents
from detalign.runtime.storage.checkpoint.manifest import has_manifest, hash_files, read_manifest, write_manifest

CARD = "README.md"


@dataclass(frozen=True)
class Merging:
    base: str | None = None
    as_trained: bool | None = None
    trust_remote_code: bool = False


def holds_adapter(stored: Stored) -> bool:
    """Also brings what an export reads from a cluster, in one download."""
    if stored.temporary:
        stored.bring(lambda path: contents.is_model_file(path) or path in record.FILES)
    return contents.is_adapter(stored.folder)


def write(stored: Stored, target: Path, title: str, dtype: str | None, merging: Merging | None, force: bool) -> None:
    """With `merging`, the source must be an adapter. Only with `force` may it be flagged as degenerate."""
    trained = record.read_record(stored)
    if trained and not force and "degenerate" in flags_of(trained.metrics):
        why = f" {trained.decision.sentence}" if trained.decision else ""
        raise InputError(
            f"The validation of {stored.name} flagged it as degenerate, so it is not exported.{why} "
            "Name another trial or checkpoint, or add `--force`."
        )
    from detalign.evaluation.lineage import lineage_in
    from detalign.export.card import model_card
    from detalign.export.portable.tokenizer import pin_rules

    lineage = lineage_in(stored.folder, cache_folder())
    if merging:
        _merge(stored, target, dtype, merging)
    else:
        copies.export(stored, target, dtype)
        _make_portable(stored, target)
    pin_rules(target)
    if trained:
        if _needs_card(stored, target):
            write_atomically(target / CARD, model_card(target, title, trained, merged=bool(merging)))
        if lineage:
            lineage.write(target)
        # An upload takes the manifest and leaves the lineage behind, so the one must not list the other.
        files = {name: digest for name, digest in hash_files(target).items() if name != contents.LINEAGE}
        write_manifest(target, dataclasses.replace(trained.manifest, files=files))
    elif not (target / CARD).is_file():
        notice(f"{stored.name} has no record of its training, so it gets no model card.")


def _needs_card(stored: Stored, target: Path) -> bool:
    """One that a person wrote, or an earlier export, is kept. One that a library saved in training may hold paths."""
    manifest = read_manifest(stored.folder)
    if (target / CARD).is_file() and (CARD not in manifest.files or is_public(manifest)):
        return False
    return contents.is_adapter(target) or (target / "config.json").is_file()


def _merge(stored: Stored, target: Path, dtype: str | None, merging: Merging) -> None:
    adapted = sources.resolve(stored.uuid or stored.name, cache_folder(), base=merging.base)
    from detalign.export.merge import merge
    from detalign.models.loading.opening import open_model

    base = adapted.weights
    dtype = dtype or copies.served_dtype(Path(base)) or published_dtype(base, adapted.revision)
    merge(open_model(adapted, merging.trust_remote_code, to_score=True), target, dtype, merging.as_trained)


def _make_portable(stored: Stored, target: Path) -> None:
    """A checkpoint of the first release has the files that transformers 5 wrote, so the publisher's are sought."""
    from detalign.export.portable.published import PortableFiles, find_published, is_rewritten

    published = None
    if is_rewritten(target) and has_manifest(stored.folder) and (manifest := read_manifest(stored.folder)).base_model:
        try:
            base = sources.resolve(manifest.base_model, cache_folder(), manifest.base_revision, need_weights=False)
            published = find_published(base, manifest.settings.get("tokenizer_name"))
        except (InputError, OSError):
            warn(f"{manifest.base_model} cannot be read, so this export lacks the publisher's own tokenizer files.")
    PortableFiles.of_folder(target, published).write(target)
