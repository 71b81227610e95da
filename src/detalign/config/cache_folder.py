"""Where the cache is."""

import os
from pathlib import Path

import platformdirs


def cache_folder(chosen: str | None = None) -> Path:
    return Path(chosen or os.environ.get("DETALIGN_CACHE") or platformdirs.user_cache_dir("detalign")).expanduser()
