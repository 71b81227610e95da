"""`detalign cache`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from detalign.cli.options import ExperimentFile, Overrides
from detalign.common.terminal import notice, results, visible

if TYPE_CHECKING:
    from detalign.runtime.storage.cache import Listing

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Fill, list and prune the cache.")

CacheDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="The cache's folder. [default: $DETALIGN_CACHE, or the user's cache]")
]
_DAY = 86400


def _describe(listing: "Listing") -> str:
    about = ", ".join(f"{key} {value}" for key, value in (listing.description or {}).items())
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(listing.last_used))
    state = "unfinished" if listing.description is None else about
    return visible(
        f"{listing.entry.kind:<10} {listing.entry.key[:12]:<12} {decimal(listing.size):>10}  {used}  {state}"
    )


@app.command()
def fill(file: ExperimentFile, config: Overrides = None) -> None:
    """Tokenize the data and score the reference for every trial of an experiment, without training."""
    from detalign.api.local.prefill import fill_cache
    from detalign.experiment.check import check_experiment
    from detalign.experiment.file import load_experiment

    experiment = load_experiment(file, config or ())
    check_experiment(experiment, for_cluster=False)
    fill_cache(experiment)


@app.command("list")
def list_(cache_dir: CacheDir = None) -> None:
    """List the entries, the most recently used first."""
    from detalign.config.cache_folder import cache_folder
    from detalign.runtime.storage.cache import list_entries

    root = cache_folder(cache_dir)
    listings = list_entries(root)
    for listing in listings:
        results.print(_describe(listing))
    results.print(visible(f"In {root}: {_total(listings)}."))


@app.command()
def prune(
    cache_dir: CacheDir = None,
    older_than: Annotated[
        float, typer.Option(min=0, metavar="DAYS", help="Remove what was not used for so long.")
    ] = 30,
    max_size: Annotated[
        float | None, typer.Option(min=0, metavar="GB", help="Also remove the least recently used beyond this size.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove entries that were not used lately (for 30 days, by default). One that is being built stays."""
    from detalign.config.cache_folder import cache_folder
    from detalign.runtime.storage.cache import list_entries

    size, removed = 0, []
    for listing in list_entries(cache_folder(cache_dir)):
        size += listing.size
        too_much = max_size is not None and size > max_size * 1e9
        if not (everything or too_much or time.time() - listing.last_used > older_than * _DAY):
            continue
        if dry_run or listing.entry.remove():
            removed.append(listing)
            results.print(_describe(listing))
        else:
            notice(f"Kept {listing.entry.path}: it is being built.")
    results.print(f"{'Would remove' if dry_run else 'Removed'} {_total(removed)}.")


def _total(listings: list["Listing"]) -> str:
    return f"{len(listings)} {'entry' if len(listings) == 1 else 'entries'}, {decimal(sum(x.size for x in listings))}"
