"""One Zarr store, in a folder or a zip: its arrays, the chunks that are there, and reading its steps."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.extras import require
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.array_stores.arrays import RowReader, chunk_bytes, field_of
from playshards.shard_tools.sources.browser import Browser, read_json
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.tree import Tree, file_stamp, reading

_HEADERS = (".zarray", "zarr.json")  # of formats 2 and 3
_CHUNK_NAME = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")
_POINTER_SIZES = range(120, 140)  # of what Git LFS leaves in place of a file
_PICTURE_CODECS = ("imagecodecs_jpeg", "imagecodecs_png")


class ZarrStore(NamedTuple):
    tree: Tree
    folder: str

    @property
    def where(self) -> str:
        return self.tree.where(self.folder)

    def open(self, name: str, uses_imagecodecs: bool) -> Any:
        zarr = require("zarr", "zarr")
        if uses_imagecodecs:  # UMI's cameras are JPEG XL
            _register_imagecodecs()
        with reading(f"{self.where}/{name}"):
            store = str(self.tree.path)
            if self.tree.zipped:
                store = _zip_store(store, os.getpid(), *file_stamp(self.tree.path))
            return zarr.open_array(store=store, path=self.folder + name, mode="r")


@lru_cache(1)
def _register_imagecodecs() -> None:
    require("imagecodecs.numcodecs", "zarr").register_codecs(verbose=False)


@lru_cache(1)
def _zip_store(path: str, *process_and_stamp: int) -> Any:
    """Kept, since opening reads the zip's whole directory, and each shard would pay for that."""
    return require("zarr.storage", "zarr").ZipStore(path, mode="r")


class StoredArray:
    """An array of a store, and the files that hold it."""

    def __init__(self, browser: Browser, store: ZarrStore, name: str, header: Mapping[str, Any]) -> None:
        self.name = name
        self.where = f"{store.where}/{name}"
        self._browser = browser
        self._store = store
        self._header = header
        self.uses_imagecodecs = '"imagecodecs_' in json.dumps(header)
        # Reading an array of pickles would run whatever code they hold.
        self.is_pickled = re.search(r'"(id|name)": "(numcodecs\.)?pickle"', json.dumps(header)) is not None

    @cached_property
    def array(self) -> Any:
        array = self._store.open(self.name, self.uses_imagecodecs)
        limits.check_size(chunk_bytes(array), limits.CHUNK_BYTES, f"a chunk of {self.where}")
        return array

    @property
    def is_readable(self) -> bool:
        """False for Python objects other than text and bytes."""
        is_text = "vlen-" in json.dumps(self._header.get("filters"))
        return not self.is_pickled and (is_text or self._header.get("dtype") != "|O")

    @property
    def is_text(self) -> bool:
        return np.dtype(self.array.dtype).kind in "UT" or "vlen-utf8" in json.dumps(self._header)

    def read(self) -> np.ndarray:
        size = math.prod(self.array.shape) * np.dtype(self.array.dtype).itemsize
        limits.check_size(size, limits.METADATA_BYTES, self.where)
        self._check_files()
        with reading(self.where):
            return np.asarray(self.array[...])

    def field(self, name: str) -> Field | None:
        self._check_files()
        if self.holds_picture_files and self.chunks:
            first = _picture(self._store.tree, self.chunks[min(self.chunks)][0], self.array.shape[1:])
            if (first.dtype, first.shape) == (self.array.dtype, self.array.shape[1:]):
                return Field(name, first.dtype, first.shape, codec=first.codec)
        with reading(self.where):
            return field_of(name, self.array, self._store.where)

    @property
    def holds_picture_files(self) -> bool:
        """Whether each chunk is one step's JPEG or PNG file."""
        compressor = self._header.get("compressor") or {}
        array = self.array
        is_plain = not self._header.get("filters") and self._header.get("order") == "C"
        is_colour = array.dtype == np.uint8 and array.shape[3:] == (3,)
        is_whole = self._grid[1:] == [1] * 3 and self.rows == 1
        return compressor.get("id") in _PICTURE_CODECS and is_plain and is_colour and is_whole

    @property
    def rows(self) -> int:
        """How many rows a file of the array spans."""
        return (getattr(self.array, "shards", None) or self.array.chunks)[0]

    @cached_property
    def chunks(self) -> dict[int, list[SourceFile]]:
        """The files that are there, by their place along the first axis."""
        found = defaultdict(list)
        home = f"{self._store.folder}{self.name}/"
        for folder in self._browser.walk(home, lambda at: at.count("/", len(home)) <= len(self._grid)):
            for member in sorted(self._browser[folder].files.values()):
                if named := _CHUNK_NAME.fullmatch(member.name.removeprefix(home)):
                    place = [int(number) for number in re.split("[./]", named[1])]
                    if len(place) == len(self._grid) and all(n < size for n, size in zip(place, self._grid)):
                        found[place[0]].append(member)
        return dict(found)

    @cached_property
    def absent(self) -> np.ndarray:
        """The ranges of rows of which a chunk is absent. zarr reads those as the fill value."""
        whole = sorted(at for at, files in self.chunks.items() if len(files) == math.prod(self._grid[1:]))
        there = ranges.runs(np.array(whole, np.int64)) * self.rows + [0, self.rows - 1]
        return ranges.subtract(ranges.as_ranges([(0, self.array.shape[0] - 1)]), there)

    @property
    def absent_chunks(self) -> int:
        return math.prod(self._grid) - sum(map(len, self.chunks.values()))

    def stamp(self, first: int, last: int) -> int:
        places = range(first // self.rows, last // self.rows + 1)
        return sum(self._stamps.get(place, 0) for place in places)

    def _check_files(self) -> None:
        """zarr would take a Git LFS pointer for a chunk. A look at it refuses it by its name."""
        tree = self._store.tree
        for files in self.chunks.values():
            for member in files:
                if tree.size(member) in _POINTER_SIZES:
                    tree.head(member)

    @cached_property
    def _stamps(self) -> dict[int, int]:
        stamp = self._store.tree.stamp
        return {place: checksum_of([place, *map(stamp, files)]) for place, files in self.chunks.items()}

    @cached_property
    def _grid(self) -> list[int]:
        spans = getattr(self.array, "shards", None) or self.array.chunks
        return list(map(ceil_div, self.array.shape, spans))


def read_header(browser: Browser, folder: str, names: Sequence[str] = _HEADERS) -> dict[str, Any]:
    present = [folder + name for name in names if name in browser[folder].files]
    if not present:
        return {}
    with reading(browser.tree.where(folder)):
        return dict(read_json(browser, present[0], limits.YAML_BYTES))


def arrays_in(browser: Browser, store: ZarrStore, group: str) -> Iterator[StoredArray]:
    """The arrays at any depth below a group."""
    waiting = [group]
    count = 0
    while waiting:
        name = waiting.pop()
        count += 1
        limits.check_count(count, 4 * limits.FIELDS, f"groups and arrays under {group}", store.where)
        listing = browser[f"{store.folder}{name}/"]
        if "shape" in (header := read_header(browser, f"{store.folder}{name}/")):
            yield StoredArray(browser, store, name, header)
        elif any(map(_CHUNK_NAME.fullmatch, listing.files)):
            raise ShardError(f"{store.where}/{name} has chunks but no .zarray; were hidden files copied?")
        else:
            waiting += (f"{name}/{inner}" for inner in sorted(listing.folders, reverse=True))


class StoreSteps(NamedTuple):
    """The `Steps` of a stretch of rows of the arrays under `data/`."""

    store: ZarrStore
    uses_imagecodecs: bool
    first: int
    pictures: Mapping[str, Mapping[int, SourceFile]]  # by field and row, where each is a file
    checksum: int

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        arrays = [field for field in fields if field.name not in self.pictures]
        kept = [field for field in fields if field.name in self.pictures]
        rows = {field.name: files.get(_rows, self.store, field, self.uses_imagecodecs) for field in arrays}
        for row in range(self.first + start, self.first + stop):
            pictures = {f.name: _picture(self.store.tree, self.pictures[f.name][row], f.shape) for f in kept}
            yield {name: column[row] for name, column in rows.items()} | pictures

    def stamp(self) -> Any:
        return [self.first, self.checksum]


@contextmanager
def _rows(store: ZarrStore, field: Field, uses_imagecodecs: bool) -> Iterator[RowReader]:
    yield RowReader(store.open(f"data/{field.name}", uses_imagecodecs), field, store.where)


def _picture(tree: Tree, member: SourceFile, shape: tuple[int, ...]) -> StoredImage:
    content = bytes(tree.read(member, limits.FRAME_BYTES))
    return StoredImage(content, tree.where(member.name), shape[-1], upright=False)
