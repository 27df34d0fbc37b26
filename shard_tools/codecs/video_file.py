"""A source's video file, as frames that can be copied without decoding them.

*Packets* are numbered in stored order, and *frames* in the order in which they are shown.
"""

import io
import os
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools.codecs import video_decoding
from playshards.shard_tools.codecs.packet_framing import framing_check
from playshards.shard_tools.codecs.video_decoding import FULL_RANGE, NO_MATRIX, Bitstream, PacketDecoder, pyav
from playshards.shard_tools.errors import ShardError, UndecodableError
from playshards.shard_tools.fields import StoredFrame

# Where decoding can start, `wait` is the number of frames until they come out right. Elsewhere it is -1.
_PACKET = np.dtype(
    [
        ("pts", "i8"),
        ("position", "i8"),
        ("size", "u4"),
        ("crc32", "u4"),
        ("hidden", "?"),
        ("wait", "i4"),
        ("broken", "?"),
    ]
)
_MOST_REFERENCES = 16  # the frames that a decoder can remember
_TO_SAMPLE_DESCRIPTIONS = (b"moov", b"trak", b"mdia", b"minf", b"stbl")
_START = -1 << 40  # a time before any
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
        keys = np.union1d([0], np.flatnonzero(table["wait"] >= 0))
        # A key frame serves the frames that are shown from some point on. In an open GOP, that excludes some
        # that are stored after it. With intra refresh, it excludes all until the picture is whole.
        serves = ranks[keys] + table["wait"][keys].clip(0)
        serving = np.minimum.accumulate(serves[::-1])[::-1].searchsorted(ranks, "right")
        stored_before = keys.searchsorted(np.arange(len(table)), "right")
        entries = keys[np.maximum(0, np.minimum(serving, stored_before) - 1)]
        return cls(table, ranks, entries, order[~table["hidden"][order]])

    @cached_property
    def spoilt(self) -> frozenset[int]:
        """The packets that are broken, or that come after a broken one on the way from their key frame."""
        broken_before = np.r_[0, np.cumsum(self.table["broken"])]
        return frozenset(np.flatnonzero(broken_before[1:] > broken_before[self.entries]).tolist())

    @cached_property
    def reorder_depth(self) -> int:
        """How many frames a decoder may have to hold back."""
        return int(np.max(np.arange(len(self.ranks)) - self.ranks))


class VideoFile:
    """The first video stream of a file, given by path or as a seekable binary file. For one thread.

    Frames are RGB bytes. If they have over 8 `bits` and are grey, or are said to be `depth`, they are one
    channel of uint16. For a member of a shard, `settings` are those of the manifest.
    """

    def __init__(
        self,
        file: str | os.PathLike[str] | BinaryIO,
        where: str,
        depth: bool = False,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.where = where
        self._identity: tuple[object, ...] | None = None
        with self._reading():
            if isinstance(file, str | os.PathLike):
                path = Path(file).absolute()  # FFmpeg would take the "a:" of a relative name for a protocol
                status = path.stat()
                file = str(path)
                self._identity = path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
            with Path(file).open("rb") if isinstance(file, str) else nullcontext(file) as content:
                _check_boxes(content, 0, content.seek(0, os.SEEK_END), where)
                content.seek(0)
            # These record when each frame is shown. A playlist would also make FFmpeg open other files.
            formats = {"format_whitelist": "mov,matroska", "ignore_editlist": "1" if settings else "0"}
            self._container = pyav().open(file, "r", container_options=formats, metadata_errors="ignore")
        self.stream: Any = next(iter(self._container.streams.video), None)
        if self.stream is None or not self.stream.codec_context or not self.stream.codec_context.width:
            self._container.close()
            raise ShardError(f"{where} is truncated, or holds no video that PyAV can decode")
        self.settings = dict(settings or video_decoding.settings_of(self.stream))
        layout = self.stream.codec_context.format
        self.bits = layout.components[0].bits if layout else 8
        if not settings and self.bits > 8 and (depth or layout.name.startswith("gray")):
            self.settings["pixels"] = f"gray{self.bits}le"
        if not settings and (turns := round(self._rotation() / 90) % 4):
            self.settings["turns"] = turns
        self.dtype, self.shape = video_decoding.frame_kind(self.settings)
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
        entry = int(self.packets.entries[packet])
        ranks = self.packets.ranks
        with self._reading():
            # Restarting is needed for a frame that has gone by, and quicker for one in a later GOP.
            if ranks[packet] < self._last_rank or not self._fed.start <= entry <= self._fed.stop:
                self._decoder.restart()
                self._fed = range(entry, entry)
                self._decoded = {}
            self._last_rank = ranks[packet]
            while packet not in self._decoded:
                number = self._fed.stop
                if number > len(ranks):
                    raise ShardError(f"{self.where} is damaged: one of its frames does not decode")
                self._fed = range(self._fed.start, number + 1)
                data = self.read_packet(number) if number < len(ranks) else None
                try:
                    for frame in self._decoder.decode(data, number):
                        if self.packets.entries[frame.pts] >= self._fed.start:
                            video_decoding.check_whole(frame)
                        self._decoded[frame.pts] = frame
                except UndecodableError:
                    self._last_rank = len(ranks)  # later frames may be built on this one
                    raise
                self._decoded = {n: frame for n, frame in self._decoded.items() if ranks[n] >= ranks[packet]}
            return self._decoder.pixels(self._decoded[packet])

    @cached_property
    def _decoder(self) -> PacketDecoder:
        return PacketDecoder({"reorder_depth": self.packets.reorder_depth, **self.settings})

    def _rotation(self) -> float:
        """In degrees, which PyAV tells only of a decoded frame."""
        self.stream.codec_context.thread_count = 1
        with self._reading():
            for packet in self._container.demux(self.stream):
                with suppress(pyav().FFmpegError):  # whoever reads that frame is told
                    for frame in packet.decode():
                        return frame.rotation
        return 0

    def _scan(self) -> Packets:
        rows: list[tuple[int, ...]] = []
        bitstream = Bitstream(self.settings)
        header = b""
        doubtful = set()
        is_framed = framing_check(self.settings)
        with self._reading():
            self._seek(_START)
            for packet in self._demuxed:
                if packet.is_corrupt or (packet.size and packet.pts is None):
                    raise ShardError(f"{self.where} is truncated or damaged after {len(rows):,} frames")
                if packet.size:
                    data = memoryview(packet)
                    broken = not is_framed(data)
                    own = bitstream.own_header(data)
                    if own is not None and not broken:
                        header = own
                    # A key frame that relies on the header of an earlier packet is none.
                    is_key = packet.is_keyframe and (own is not None or not header)
                    if is_key and rows and not (is_key := bitstream.stands_alone(data)):
                        doubtful.add(len(rows))
                    wait = 0 if is_key else -1
                    hidden = packet.is_discard
                    rows.append((packet.pts, packet.pos, packet.size, crc32(data), hidden, wait, broken))
            table = np.array(rows, _PACKET)
            if table["hidden"].all():
                raise ShardError(f"{self.where} is truncated: it ends after {len(table):,} frames")
            if doubtful:
                self._try_keys(Packets.of(table), doubtful)
        return Packets.of(table)

    def _try_keys(self, packets: Packets, keys: set[int]) -> None:
        """Note how long decoding from these takes to agree with a plain decode. They may claim less."""
        settings = {**self.settings, "reorder_depth": packets.reorder_depth}
        plain = PacketDecoder(settings)
        trial = PacketDecoder(settings)
        start = None
        agreed = 0
        expected = dict[int, int]()
        self._seek(_START)
        for number, data in enumerate(bytes(packet) for packet in self._demuxed if packet.size):
            if start is None and number in keys:
                start = number
                agreed = 0
                trial.restart()
            with suppress(UndecodableError):
                frames = plain.decode(data, number)
                if start is None:
                    continue
                expected |= {frame.pts: crc32(plain.pixels(frame).tobytes()) for frame in frames}
                for frame in trial.decode(data, number):
                    agrees = expected.get(frame.pts) == crc32(trial.pixels(frame).tobytes())
                    agreed = agreed + 1 if agrees else 0
                    if agreed == _MOST_REFERENCES:
                        packets.table["wait"][start] = packets.ranks[frame.pts] - packets.ranks[start]
                        start = None
                        expected = {}
                        break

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


def _check_boxes(file: BinaryIO, begin: int, end: int, where: str, level: int = 0) -> None:
    """Refuse an MP4 that FFmpeg would read without a word, although it is cut or has several headers."""
    while begin + 16 <= end:
        file.seek(begin)
        size, kind, rest = struct.unpack(">L4sQ", file.read(16))
        if size == 1:  # the real size follows, in 64 bits
            size = rest
        if size < 8 or not kind.isalnum():
            return
        if kind in (b"mdat", b"moov") and begin + size > end:
            raise ShardError(f"{where} is truncated: it lacks {begin + size - end:,} bytes")
        if kind == b"stsd" and rest & 0xFFFFFFFF > 1:
            raise ShardError(f"{where} changes its encoder's settings partway")
        if (kind,) == _TO_SAMPLE_DESCRIPTIONS[level : level + 1]:
            _check_boxes(file, begin + 8, min(end, begin + size), where, level + 1)
        begin += size


class VideoFrame(StoredFrame):
    """Usable while its file is open."""

    codec = "video"

    def __init__(self, video: VideoFile, packet: int) -> None:
        self.video = video
        self.packet = packet
        self.dtype = video.dtype
        self.shape = video.shape

    def pixels(self) -> np.ndarray:
        return self.video.pixels(self.packet)

    def check_packets(self) -> None:
        """Refuse a frame that is known, without decoding, to be lost."""
        if self.packet in self.video.packets.spoilt:
            raise ShardError(f"{self.video.where} is damaged: a packet that the frame needs holds no picture")

    def fingerprint(self) -> bytes:
        return int(self.video.packets.table["crc32"][self.packet]).to_bytes(4, "little")


class TimedPacket(NamedTuple):
    data: bytes
    time: int
    is_key: bool


class Mp4Writer:
    """Writes packets of a video's kind, whose times count `tick` seconds. That video may close meanwhile."""

    def __init__(self, like: VideoFile, file: BinaryIO, tick: Fraction) -> None:
        self._where = like.where
        self._tick = tick
        # Unless it is told to, the muxer drops colours that are described only in part.
        described = like.settings["color_range"] == FULL_RANGE or like.settings["colorspace"] != NO_MATRIX
        options = {"fflags": "+bitexact", "movflags": "+write_colr" if described else "0"}
        self._mp4 = pyav().open(file, "w", "mp4", container_options=options)
        self._stream = self._mp4.add_stream_from_template(like.stream, opaque=True)
        self._stream.time_base = tick

    def write(self, packets: Sequence[TimedPacket], comment: str = "") -> None:
        av = pyav()
        delay = max(number - packet.time for number, packet in enumerate(packets))
        self._mp4.metadata.update({"comment": comment} if comment else {})
        try:
            with self._mp4:
                for number, (data, time, is_key) in enumerate(packets):
                    packet = video_decoding.new_packet(av, data, time)
                    packet.stream = self._stream
                    packet.time_base = self._tick
                    packet.is_keyframe = is_key
                    packet.dts = number - delay
                    packet.duration = 1
                    self._mp4.mux_one(packet)
        except av.FFmpegError as error:
            raise ShardError(f"{self._where} is damaged: its frames cannot be copied: {error}") from None


def encode_video(frames: Iterable[np.ndarray], fps: float, lossless: bool) -> VideoFile:
    """One or more RGB frames as H.264 in memory, with a key frame every two. uint16 always loses nothing."""
    av = pyav()
    file = io.BytesIO()
    frames = iter(frames)
    first = next(frames)
    given = "rgb24"
    frames = chain([first], frames)
    if first.dtype == np.uint16:
        frames = list(frames)
        if max(frame.max() for frame in frames) < 1 << 12:  # as LeRobot stores depth
            encoder = "libx265"
            given = "gray12le"
            options = {"x265-params": "lossless=1:log-level=none"}
        else:
            encoder = "ffv1"
            given = "gray16le"
            options = {"level": "3"}
    elif lossless:
        encoder = "libx264rgb"
        options = {"qp": "0"}
    else:
        encoder = "libx264"
        options = {"crf": "15", "preset": "veryfast"}
    height, width = first.shape[:2]
    stored = given
    if encoder == "libx264":
        stored = "yuv444p" if height % 2 or width % 2 else "yuv420p"
    try:
        with av.open(file, "w", "mp4", container_options={"fflags": "+bitexact"}) as mp4:
            stream = mp4.add_stream(encoder, Fraction(fps).limit_denominator(1001), options)
            stream.height = height
            stream.width = width
            stream.pix_fmt = stored
            stream.gop_size = 2
            stream.codec_context.thread_count = 1
            for number, array in enumerate(frames):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array), given)
                frame.pts = number
                mp4.mux(stream.encode(frame))
            mp4.mux(stream.encode())
    except (av.FFmpegError, ValueError) as error:
        raise ShardError(f"PyAV cannot encode frames of {first.dtype} {first.shape}: {error}") from None
    return VideoFile(file, "the encoded frames")
