"""A split's small files as CALVIN lays them out, for code that opens them by path.

Shard folders hold no pickles. The ones made here come from checked tables of text and numbers.
"""

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.annotations import GOALS_FILE, SENTENCES_FILE, npy_bytes
from playshards.shard_tools.format.conventions import MARKER, RANGES_FILE, SCENES_FILE
from playshards.shard_tools.format.manifest import WORK_FOLDER
from playshards.shard_tools.format.split import ROOT_SET, Split
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.storage.store import StoredFile


def calvin_files(split: Split, lang_folder: str | None = None) -> Iterator[tuple[str, bytes]]:
    """Names and contents, with every annotation set or only the one asked for."""
    yield RANGES_FILE, _npy(split.episodes)
    yield "ep_lens.npy", _npy(ranges.lengths(split.episodes))
    if split.scenes:
        yield SCENES_FILE, _npy(split.scenes)
    for file in split.manifest.side_files:
        if file.name != MARKER:
            yield file.name.removeprefix(f"{WORK_FOLDER}/"), split.store.read_file(file)
    for name, entry in split.manifest.annotations.items():
        if lang_folder is None or name in (lang_folder, ROOT_SET):
            folder = "" if name == ROOT_SET else f"{name}/"
            if entry.sentences:
                yield folder + SENTENCES_FILE, _npy(split.annotations(name).to_calvin())
            if entry.goals:
                yield folder + GOALS_FILE, _npy(split.goals(name))


def export(
    split: Split, folder: Location, lang_folder: str | None = None, *, overwrite: bool = False
) -> None:
    destination = Destination(folder)
    files = {StoredFile.of(name, content): content for name, content in calvin_files(split, lang_folder)}
    taken = set() if overwrite else destination.taken(file.name for file in files)
    for file in files:
        if file.name in taken and destination.fault(file):
            raise ShardError(f"{destination.where(file.name)} exists with other content. Give a new folder.")
    for file, content in files.items():
        destination.ensure(file, content)


def _npy(value: Any) -> bytes:
    """As `np.save` writes it, but so that CALVIN's NumPy 1 loads it too."""
    packed = io.BytesIO()
    array = np.asarray(value)
    if array.dtype != object:
        return npy_bytes(array)
    np.lib.format.write_array_header_1_0(packed, np.lib.format.header_data_from_array_1_0(array))
    # Protocol 3 spells out a module once, before any of the user's text. NumPy 2 knows the old name too.
    pickled = pickle.dumps(array, protocol=3)
    return packed.getvalue() + re.sub(rb"\A\x80\x03cnumpy\._core\.", b"\x80\x03cnumpy.core.", pickled)
