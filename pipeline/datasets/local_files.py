"""A local folder with a split's small files in CALVIN's layout, for code that opens them by path."""

import re
from pathlib import Path

from playshards.shard_tools.format.annotations import GOALS_FILE, SENTENCES_FILE
from playshards.shard_tools.format.calvin_files import export
from playshards.shard_tools.format.conventions import RANGES_FILE, SCENES_FILE
from playshards.shard_tools.format.manifest import WORK_FOLDER, check_name, checksum_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.storage import kept

_USUAL_FILES = (RANGES_FILE, "ep_lens.npy", SCENES_FILE)

_checked: set[tuple[Path, str]] = set()


def local_files(split: Split, lang_folder: str) -> Path:
    """The folder is named by content, so ranks and runs share it, and is checked once per process."""
    manifest = split.manifest
    content = checksum_of(
        [[file.crc32 for file in manifest.small_files()], [*manifest.annotations], manifest.scenes]
    )
    where = split.store.where("")
    folder = kept.cache_home() / f"{content:08x}" / check_name(manifest.split or "split", where)
    if (folder, lang_folder) not in _checked:
        names = [*_USUAL_FILES, *(file.name.removeprefix(f"{WORK_FOLDER}/") for file in manifest.side_files)]
        patterns = [f"[^/]+/{re.escape(name)}" for name in names]
        patterns += [f".+/{re.escape(name)}" for name in (SENTENCES_FILE, GOALS_FILE)]
        kept.keep(folder.parent, "CALVIN's files", where, patterns)
        export(split, folder, lang_folder, overwrite=True)
        _checked.add((folder, lang_folder))
    return folder
