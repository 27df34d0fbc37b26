"""A local folder with a split's small files in CALVIN's layout, for code that opens them by path."""

import os
from pathlib import Path

from playshards.shard_tools.format.calvin_files import export
from playshards.shard_tools.format.manifest import check_name, checksum_of
from playshards.shard_tools.format.split import Split

_checked: set[tuple[Path, str]] = set()


def local_files(split: Split, lang_folder: str) -> Path:
    """The folder is named by content, so ranks and runs share it, and is checked once per process."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "playshards"
    manifest = split.manifest
    content = checksum_of(
        [[file.crc32 for file in manifest.small_files()], [*manifest.annotations], manifest.scenes]
    )
    folder = cache / f"{content:08x}" / check_name(manifest.split or "split", split.store.where(""))
    if (folder, lang_folder) not in _checked:
        export(split, folder, lang_folder, overwrite=True)
        _checked.add((folder, lang_folder))
    return folder
