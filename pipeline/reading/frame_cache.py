"""The frame cache: decoded frames in files, which all ranks, workers and epochs of a machine share.

It only buys speed. No batch and no order depends on what it holds, and whatever goes wrong with it, frames
are decoded from the shards as if it were not there. `shard_tools/storage/cache_folder.py` divides its room.
"""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from playshards.pipeline.reading import cache_keys
from playshards.pipeline.reading.fetching import wanted_blocks
from playshards.pipeline.reading.frames import ShardFrames
from playshards.pipeline.windows.spec import WindowSpec
from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.video_planes import Planes
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import LOSSLESS
from playshards.shard_tools.format.field_reader import FieldReader
from playshards.shard_tools.format.packet_index import PacketIndex
from playshards.shard_tools.sizes import parse_size
from playshards.shard_tools.storage.cache_folder import CacheFolder, Room
from playshards.shard_tools.storage.locations import Location, local_path
from playshards.shard_tools.storage.slot_file import Rows, SlotFile
from playshards.shard_tools.storage.slot_map import first_in_each_block

# A piece is decoded for any one of its frames. It is just large enough to be worth the Python around it.
_PIECE_BYTES = 2 << 20
_MOST_PIECE_ROWS = 1024
_MOST_PIECE_PICTURES = 16  # a video frame or a JPEG takes its time however small it is
_LONG_WINDOW = 8  # frames of one camera, from which turning planes into RGB for every window costs too much


@dataclass
class CachedFrames:
    """What the cache has for the windows of one dataset. The default is nothing.

    Attributes:
        files: The file of each field that has any slots.
        planes: The videos whose files hold planes. All others hold frames just as they are given out.
        blocks: The bytes of remote shards.
        wanted: The rows that the windows can reach, for each field that is not resident.
        room: The most that the whole cache may hold.
        failure: Why the cache could not be opened, if so.
    """

    folder: Path | None = None
    files: dict[str, SlotFile] = field(default_factory=dict)
    planes: dict[str, Planes] = field(default_factory=dict)
    blocks: SlotFile | None = None
    wanted: dict[str, Rows] = field(default_factory=dict)
    room: Room | None = None
    failure: str | None = None

    @property
    def trouble(self) -> str | None:
        """Why nothing more is cached, if so."""
        causes = [self.failure, *(file.trouble for file in self.files.values())]
        return next(filter(None, causes), None)

    def lacking(self, name: str, spans: np.ndarray) -> np.ndarray:
        """The parts of these spans that the cache will not serve."""
        if name not in self.files:
            return spans
        return ranges.subtract(spans, self.files[name].usable.spans)

    def holds_all(self, name: str) -> bool:
        return name in self.wanted and not len(self.lacking(name, self.wanted[name].spans))

    def wanted_bytes(self) -> int:
        """The room that all frames would take."""
        return sum(rows.bytes_of(rows.spans) for rows in self.wanted.values())

    def lacking_bytes(self) -> int:
        """The room that the frames without a slot would take."""
        return sum(rows.bytes_of(self.lacking(name, rows.spans)) for name, rows in self.wanted.items())

    def filled_bytes(self) -> int:
        """The size of the frames that any process has put in so far."""
        return sum(len(file.filled_rows()) * file.row_bytes for file in self.files.values())


class FrameCache:
    """One dataset's way into the machine's frame cache. It can be forked and pickled.

    Make it before any workers start. A temporary cache then lasts as long as this process, and so outlives
    workers that end with each epoch.

    Args:
        most_bytes: A user's `frame_cache_bytes`.
        folder: A user's `frame_cache_dir`.
        least_bytes: Raises the default limit, which is half of the job's memory, to at least this.
    """

    def __init__(
        self, most_bytes: int | str | None = None, folder: Location | None = None, least_bytes: int = 0
    ) -> None:
        self._most_bytes = None if most_bytes is None else parse_size(most_bytes, "frame_cache_bytes")
        self._parent = None if folder is None else _local_folder(folder)
        self._least_bytes = least_bytes
        self._folder = CacheFolder(self._parent, self._most_bytes, least_bytes)
        self._latest: tuple[WindowSpec, object, CachedFrames] | None = None
        if self._most_bytes != 0 and not self._folder.lasting:
            with suppress(OSError):  # `open` tries again, and reports it
                self._folder.prepare("")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def with_at_least(self, least_bytes: int) -> "FrameCache":
        """The same settings, but with a default limit that is not below this."""
        return FrameCache(self._most_bytes, self._parent, least_bytes)

    def with_settings(self, most_bytes: int | str | None, folder: Location | None) -> "FrameCache":
        """This cache, or another in which the settings that are given replace its own."""
        if most_bytes is None and folder is None:
            return self
        if most_bytes is None:
            most_bytes = self._most_bytes
        if folder is None:
            folder = self._parent
        return FrameCache(most_bytes, folder, self._least_bytes)

    def open(self, stored: ShardFrames, spec: WindowSpec) -> CachedFrames:
        """Ask for room for the frames that these windows reach. Asking again costs nothing."""
        purpose = (stored.large_fields(), stored.steps)
        if self._latest is None or self._latest[0].table is not spec.table or self._latest[1] != purpose:
            self._latest = None  # so that what it held can make way
            self._latest = (spec, purpose, self._open_safely(stored, spec))
        return self._latest[2]

    def _open_safely(self, stored: ShardFrames, spec: WindowSpec) -> CachedFrames:
        has_work = stored.large_fields() or stored.split.store.fetches_every_read
        if self._most_bytes == 0 or not has_work or not len(spec):
            return CachedFrames()
        try:
            return self._open(stored, spec)
        except OSError as error:
            failure = f"it cannot be used ({error.strerror or error})"
        if self._parent:
            warnings.warn(
                f"frame_cache_dir={str(self._parent)!r} keeps no frames, because {failure}. Loading goes on.",
                stacklevel=2,
            )
        return CachedFrames(self._folder.path, failure=failure)

    def _open(self, stored: ShardFrames, spec: WindowSpec) -> CachedFrames:
        split = stored.split
        self._folder.prepare(split.store.where(""))
        room = self._folder.room()
        cached = CachedFrames(self._folder.path, room=room)
        reached = stored.rows_reached(spec)
        if split.store.fetches_every_read and reached:  # these come first: they are small, and dear to get
            key = cache_keys.blocks_key(split, self._folder.lasting)
            [cached.blocks] = self._folder.open([wanted_blocks(key, stored, reached, room.bytes)])

        cached.planes = self._choose_planes(stored, spec, reached, room.bytes)
        for name in stored.large_fields():
            if name in cached.planes:
                key = cache_keys.planes_key(split, name, self._folder.lasting)
                row_bytes = cached.planes[name].size
            else:
                key = cache_keys.frames_key(stored, name, self._folder.lasting)
                row_bytes = stored.fields[name].frame_bytes
            piece_starts = partial(_piece_starts, stored.readers[name])
            cached.wanted[name] = Rows(key, row_bytes, reached[name], piece_starts)
        files = self._folder.open(list(cached.wanted.values()))
        cached.files = {name: file for name, file in zip(cached.wanted, files) if file}
        return cached

    def _choose_planes(
        self, stored: ShardFrames, spec: WindowSpec, reached: Mapping[str, np.ndarray], room: int
    ) -> dict[str, Planes]:
        """The videos that are held as planes. A form that the folder has already is kept."""
        lasting = self._folder.lasting
        names = stored.large_fields()
        all_frames_fit = sum(stored.fields[name].frame_bytes * _count(reached[name]) for name in names) < room
        chosen = {}
        for name in names:
            reader = stored.readers[name]
            planes = _planes_for(reader)
            if planes is None or planes.size >= stored.fields[name].frame_bytes or not len(reached[name]):
                continue
            if self._folder.has(cache_keys.frames_key(stored, name, lasting)):
                continue
            if self._folder.has(cache_keys.planes_key(stored.split, name, lasting)):
                chosen[name] = planes
            elif all_frames_fit and _frames_per_window(spec, name) >= _LONG_WINDOW:
                continue
            elif _decodes_to(planes, reader, reached[name][0, 0]):
                chosen[name] = planes
        return chosen


def _local_folder(folder: Location) -> Path:
    path = local_path(folder) if isinstance(folder, str | os.PathLike) and folder != "" else None
    if path is None:
        raise ValueError("frame_cache_dir must be the path of a folder on this machine")
    return path


def _count(spans: np.ndarray) -> int:
    return int(ranges.lengths(spans).sum())


def _frames_per_window(spec: WindowSpec, name: str) -> int:
    layouts = spec.outputs.layouts
    return sum(len(layouts[read.layout].entries) for read in spec.outputs.reads if read.field == name)


def _piece_starts(reader: FieldReader, spans: np.ndarray) -> np.ndarray:
    """Pieces begin where decoding can, at a chunk or a key frame."""
    most = _MOST_PIECE_ROWS if reader.field.codec == LOSSLESS else _MOST_PIECE_PICTURES
    rows = np.clip(_PIECE_BYTES // reader.field.frame_bytes, 1, most)
    return first_in_each_block(reader.starts_within(spans), rows)


def _planes_for(reader: FieldReader) -> Planes | None:
    """None for anything but colour video."""
    if not isinstance(reader.index, PacketIndex) or reader.field.dtype != np.uint8:
        return None
    _, settings, _ = reader.index.clip_packets(0)
    return Planes(settings["height"], settings["width"])


def _decodes_to(planes: Planes, reader: FieldReader, row: int) -> bool:
    """Whether the video has such planes, which only a decoded frame tells."""
    try:
        return all(planes.fits(picture) for _, picture in reader.request(np.array([[row]])).pictures())
    except ShardError:  # the window that needs this frame will say so
        return False
