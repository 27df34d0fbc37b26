"""A source's video file, as frames that can be copied without decoding them.

*Packets* are numbered in stored order, and *frames* in the order in which they are shown.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.codecs.interface import UndecodableError
from playshards.shard_tools.codecs.video_decoding import PacketDecoder, pyav, settings_of
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import StoredFrame

_PACKET = np.dtype(
    [("pts", "i8"), ("position", "i8"), ("size", "u4"), ("crc32", "u4"), ("key", "?"), ("hidden", "?")]
)
_NEAR_PACKETS = 64  # reading on is cheaper than seeking
_REMEMBERED_FILES = 8

_scans: dict[tuple[object, ...], "Packets"] = {}  # the shards of one process often share a large file


@dataclass(frozen=True)
class Packets:
    table: np.ndarray  # rows of _PACKET
    ranks: np.ndarray  # each packet's place in the order of showing
    entries: np.ndarray  # for each packet, the key frame at which decoding must start
    shown: np.ndarray  # each frame's packet

    @classmethod
    def of(cls, table: np.ndarray) -> "Packets":
        order = np.argsort(table["pts"], kind="stable")
        ranks = np.argsort(order)
        keys = np.union1d([0], np.flatnonzero(table["key"]))
        latest = np.searchsorted(keys, np.arange(len(table)), side="right") - 1
        # In an open GOP, the frames stored after a key frame but shown before it need the GOP before.
        entries = keys[np.maximum(0, latest - (ranks < ranks[keys[latest]]))]
        return cls(table, ranks, entries, order[~table["hidden"][order]])

    @cached_property
    def reorder_depth(self) -> int:
        """How many frames a decoder may have to hold back."""
        return int(np.max(np.arange(len(self.ranks)) - self.ranks))


class VideoFile:
    """The first video stream of a file, given by path or as a seekable binary file. For one thread."""

    dtype = np.dtype(np.uint8)

    def __init__(self, file: str | os.PathLike[str] | BinaryIO, where: str) -> None:
        self.where = where
        self._identity: tuple[object, ...] | None = None
        with self._reading():
            if isinstance(file, str | os.PathLike):
                path = Path(file).absolute()  # FFmpeg would take the "a:" of a relative name for a protocol
                status = path.stat()
                self._identity, file = (
                    (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns),
                    str(path),
                )
            # These record when each frame is shown. A playlist would also make FFmpeg open other files.
            formats = {"format_whitelist": "mov,matroska"}
            self._container = pyav().open(file, "r", container_options=formats, metadata_errors="ignore")
        self.stream: Any = next(iter(self._container.streams.video), None)
        if self.stream is None or not self.stream.codec_context or not self.stream.codec_context.width:
            self._container.close()
            raise ShardError(f"{where} is truncated, or holds no video that PyAV can decode")
        self.settings = settings_of(self.stream)
        self.shape = (self.settings["height"], self.settings["width"], 3)
        self._demuxed: Iterator[Any] = iter(())
        self._next_packet: int | None = None
        self._decoded: dict[int, Any] = {}
        self._fed = range(0)  # the packets that the decoder has had
        self._last_rank = 0

    def __len__(self) -> int:
        return len(self.packets.shown)

    def __getitem__(self, number: int) -> "VideoFrame":
        return VideoFrame(self, int(self.packets.shown[number]))

    @property
    def times(self) -> np.ndarray:
        """When each frame is shown, in seconds."""
        return self.packets.table["pts"][self.packets.shown] * float(self.stream.time_base)

    @cached_property
    def packets(self) -> Packets:
        packets = _scans.get(self._identity or ()) or self._scan()
        if self._identity:
            if len(_scans) >= _REMEMBERED_FILES:
                _scans.clear()
            _scans[self._identity] = packets
        return packets

    def close(self) -> None:
        self._container.close()

    def read_packet(self, number: int) -> bytes:
        """A packet's bytes. Quickest in stored order."""
        wanted = self.packets.table[number]
        with self._reading():
            if self._next_packet is None or not 0 <= number - self._next_packet <= _NEAR_PACKETS:
                self._seek(int(self.packets.table["pts"][self.packets.entries[number]]))
            for _ in range(2):
                for packet in self._demuxed:
                    if (packet.pts, packet.pos) == (wanted["pts"], wanted["position"]):
                        self._next_packet = number + 1
                        return bytes(packet)
                self._seek(int(self.packets.table["pts"].min()) - 1)  # some containers seek too far
        raise ShardError(f"{self.where} changed while it was read")

    def pixels(self, packet: int) -> np.ndarray:
        """The frame of a packet. Quickest in the order of showing."""
        entry, ranks = int(self.packets.entries[packet]), self.packets.ranks
        with self._reading():
            # Restarting is needed for a frame that has gone by, and quicker for one in a later GOP.
            if ranks[packet] < self._last_rank or not self._fed.start <= entry <= self._fed.stop:
                self._decoder.restart()
                self._fed, self._decoded = range(entry, entry), {}
            self._last_rank = ranks[packet]
            while packet not in self._decoded:
                number = self._fed.stop
                if number > len(ranks):
                    raise ShardError(f"{self.where} is damaged: one of its frames does not decode")
                self._fed = range(self._fed.start, number + 1)
                data = self.read_packet(number) if number < len(ranks) else None
                frames = {**self._decoded, **{f.pts: f for f in self._decoder.decode(data, number)}}
                self._decoded = {n: frame for n, frame in frames.items() if ranks[n] >= ranks[packet]}
            return self._decoder.rgb(self._decoded[packet])

    @cached_property
    def _decoder(self) -> PacketDecoder:
        return PacketDecoder({**self.settings, "reorder_depth": self.packets.reorder_depth})

    def _scan(self) -> Packets:
        rows: list[tuple[int, ...]] = []
        second_key = None
        with self._reading():
            for packet in self._container.demux(self.stream):
                if packet.is_corrupt or (packet.size and packet.pts is None):
                    raise ShardError(f"{self.where} is truncated or damaged after {len(rows):,} frames")
                if rows and packet.has_sidedata("new_extradata"):
                    raise ShardError(
                        f"{self.where} changes its encoder's settings after {len(rows):,} frames"
                    )
                if packet.size:
                    flags = packet.is_keyframe, packet.is_discard
                    if rows and packet.is_keyframe and second_key is None:
                        second_key = bytes(packet)
                    rows.append((packet.pts, packet.pos, packet.size, crc32(packet), *flags))
            table = np.array(rows, _PACKET)
            if table["hidden"].all() or len(table) < len(self.stream.index_entries):
                raise ShardError(f"{self.where} is truncated: it ends after {len(table):,} frames")
            if second_key and self.settings["decoder"] == "h264" and not self._stands_alone(second_key):
                table["key"] = False
        return Packets.of(table)

    def _stands_alone(self, key: bytes) -> bool:
        """H.264 with intra refresh marks frames as key frames that hold only a part of the picture."""
        decoder = PacketDecoder({**self.settings, "reorder_depth": 0})
        return bool(decoder.decode(key) + decoder.decode(None))

    def _seek(self, pts: int) -> None:
        self._container.seek(pts, stream=self.stream)
        self._demuxed = self._container.demux(self.stream)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pyav().FFmpegError, OSError, UndecodableError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ShardError(
                f"{self.where} is truncated, damaged, or not an MP4 or Matroska video: {cause}"
            ) from None


class VideoFrame(StoredFrame):
    """Usable while its file is open."""

    codec = "video"

    def __init__(self, video: VideoFile, packet: int) -> None:
        self.video, self.packet = video, packet
        self.dtype, self.shape = video.dtype, video.shape

    def pixels(self) -> np.ndarray:
        return self.video.pixels(self.packet)

    def fingerprint(self) -> bytes:
        return int(self.video.packets.table["crc32"][self.packet]).to_bytes(4, "little")
