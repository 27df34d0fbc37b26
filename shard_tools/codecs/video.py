"""The video codec: a source's packets, copied into one mp4 per clip.

A member holds every packet that its frames need, so it can have a few frames more than its clip. Its
comment lists the times of the clip's own frames. The field's index has a row per packet.
"""

import io
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

import numpy as np
from zlib_ng.zlib_ng import crc32

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs import interface, video_decoding
from playshards.shard_tools.codecs.interface import CHUNK, Codec, Decoder, Encoder, Member, Piece, Slots
from playshards.shard_tools.codecs.video_decoding import (
    PacketDecoder,
    Picture,
    check_whole,
    pyav,
    settings_of,
)
from playshards.shard_tools.codecs.video_file import Mp4Writer, TimedPacket, VideoFile, VideoFrame
from playshards.shard_tools.errors import ShardError, UndecodableError
from playshards.shard_tools.fields import Field, Value

# Beside CHUNK's columns: the packet's first frame within the clip, how many packets earlier decoding must
# start, and the key of its settings in the manifest.
PACKET = np.dtype([*CHUNK.descr, ("first", "u4"), ("lead", "u4"), ("stream", "u4")])

_LONGEST_SKIP = 32  # packets that are copied though no frame needs them, rather than starting a new clip
_DECODERS_PER_THREAD = 8


def stream_key(number: int) -> str:
    return f"{number:08x}"


class VideoEncoder(Encoder):
    """Reads packets as frames are added, so that their file may be closed before the member is finished."""

    def __init__(self, field: Field, profile: str) -> None:
        self._field = field
        self._frames: list[int] = []  # the source's packet for each
        self._copied: list[bytes] = []  # its packets from `_first` on
        self._first = 0

    @property
    def held_bytes(self) -> int:
        return int(self._video.packets.table["size"][self._first : self._end].sum())

    @property
    def _end(self) -> int:
        return self._first + len(self._copied)

    def can_follow(self, value: Value) -> bool:
        if not isinstance(value, VideoFrame) or value.video is not self._video:
            return False
        packets = self._video.packets
        if packets.table["broken"][self._end : value.packet].any():
            return False
        onward = packets.ranks[value.packet] >= packets.ranks[self._frames[-1]]
        return bool(onward and self._first <= packets.entries[value.packet] <= self._end + _LONGEST_SKIP)

    def cost_of_cut(self, value: Value) -> int:
        assert isinstance(value, VideoFrame)
        packets = self._video.packets
        return int(packets.table["size"][packets.entries[value.packet] : self._end].sum())

    def add(self, value: Value) -> None:
        if not isinstance(value, VideoFrame):
            raise ShardError(
                f"{self._field.name!r} is stored as video, so its frames must come from videos of one size. "
                "Choose the codec jpeg or lossless for it."
            )
        if not self._frames:
            self._start(value.video)
            self._first = int(value.video.packets.entries[value.packet])
        self._copied += [value.video.read_packet(number) for number in range(self._end, value.packet + 1)]
        self._frames.append(value.packet)

    def _start(self, video: VideoFile) -> None:
        self._video = video
        self._file = io.BytesIO()
        self._tick = 1 / Fraction(video.stream.average_rate or 30).limit_denominator(1001)
        try:
            self._mp4 = Mp4Writer(video, self._file, self._tick)
        except ValueError as error:
            raise ShardError(
                f"{video.where} cannot be kept as it is: {error}. "
                f"Choose the codec jpeg or lossless for {self._field.name!r}."
            ) from None

    def finish(self) -> Member:
        av = pyav()
        packets = self._video.packets
        content = self._muxed()
        # The muxer may rewrite packets and settings, so the index describes what it wrote.
        options = {"ignore_editlist": "1", "skip_frame": "all"}
        fault = f"{self._video.where} is damaged: its frames cannot be copied"
        try:
            with av.open(io.BytesIO(content), "r", "mp4", options=options) as mp4:
                extradata = settings_of(mp4.streams.video[0])["extradata"]
                written = [(packet.pos, bytes(packet)) for packet in mp4.demux(video=0) if packet.size]
        except av.FFmpegError:
            raise ShardError(fault) from None
        settings = {"reorder_depth": packets.reorder_depth, **self._video.settings, "extradata": extradata}
        numbers = np.arange(self._first, self._end)
        if len(written) != len(numbers):
            raise ShardError(fault)
        uses = Counter(self._frames)
        shown = [uses[number] for number in numbers.tolist()]
        rows = np.zeros(len(numbers), PACKET)
        chunks = interface.chunk_rows(zip(shown, (data for _, data in written)), written[0][0])
        rows[list(CHUNK.names or ())] = chunks
        used, firsts = np.unique(self._frames, return_index=True)
        rows["first"][used - self._first] = firsts
        rows["lead"] = numbers - np.maximum(packets.entries[numbers], self._first)
        key = crc32(json.dumps(settings, sort_keys=True).encode())
        rows["stream"] = key
        self._frames = []
        self._copied = []
        return Member([content], rows, {stream_key(key): settings})

    def _muxed(self) -> bytes:
        packets = self._video.packets
        # Frames before the clip's first get negative times, which players skip.
        origin = packets.ranks[self._frames[0]]
        times = packets.ranks[self._first : self._end] - origin
        own = packets.ranks[self._frames] - origin
        breaks = np.flatnonzero(np.diff(own) != 1)
        runs = np.stack([own[np.r_[0, breaks + 1]], own[np.r_[breaks, -1]]], axis=1)
        notes = {key: value for key, value in self._video.settings.items() if key in ("pixels", "turns")}
        keys = (packets.entries[self._first : self._end] == np.arange(self._first, self._end)).tolist()
        keys[0] = True  # with intra refresh, it is not its own entry
        comment = json.dumps({"tick": str(self._tick), "frames": runs.tolist(), **notes})
        self._mp4.write(list(map(TimedPacket, self._copied, times.tolist(), keys)), comment)
        return self._file.getvalue()


class _ThreadDecoders(threading.local):
    """Setting a decoder up costs as much as several frames, so each thread keeps its last few."""

    def __init__(self) -> None:
        self.decoder = lru_cache(_DECODERS_PER_THREAD)(lambda items: PacketDecoder(dict(items)))


_per_thread = _ThreadDecoders()


class VideoDecoder(Decoder):
    """A piece is (settings, sizes, wanted): the read's packets, and the slots for some of them by number."""

    def decode(self, data: memoryview | None, pieces: list[Piece], slots: Slots) -> None:
        assert data is not None
        for targets, picture in pictures_in(data, pieces):
            first = targets[0] - slots.first
            # Freed at once: with two RGB frames alive, malloc keeps refaulting pages.
            slots.put(first, picture.pixels())
            for slot in targets[1:]:
                slots.frames[slot - slots.first] = slots.frames[first]


def pictures_in(data: memoryview, pieces: list[Piece]) -> Iterator[tuple[list[int], Picture]]:
    """Decode the packets of one read, and give each wanted picture with the slots that it is for."""
    [(settings, sizes, wanted)] = pieces
    decoder = _per_thread.decoder(tuple(settings.items()))
    decoder.restart()
    ends = accumulate(sizes)
    packets = [data[end - size : end] for end, size in zip(ends, sizes)]
    waiting = dict(wanted)
    whole = False  # frames that are shown before the key frame lack what they refer to
    suspect = 0  # the packet that is being decoded, or whose frame is being checked
    try:
        for number, packet in enumerate([*packets, None]):
            suspect = number
            for frame in decoder.decode(packet or None, number):
                suspect = frame.pts or 0
                targets = waiting.pop(frame.pts, None)
                if targets or not frame.pts:
                    whole = True
                if whole:
                    check_whole(frame)
                if targets:
                    decoder.check_size(frame)
                    yield targets, Picture(frame, decoder)
        if waiting:
            suspect = min(waiting)
            raise UndecodableError("a frame of the video is damaged: its packet gives no picture")
    except UndecodableError as error:
        spoilt = min((number for number in wanted if number >= suspect), default=max(wanted))
        error.slot = wanted[spoilt][0]
        raise


def _decode_member(content: bytes) -> np.ndarray:
    with pyav().open(io.BytesIO(content), "r", "mp4") as mp4:
        notes = json.loads(mp4.metadata["comment"])
        stream = mp4.streams.video[0]
        scale = stream.time_base / Fraction(notes["tick"])
        settings = settings_of(stream)
        packets = [(round(packet.pts * scale), bytes(packet)) for packet in mp4.demux(stream) if packet.size]
    times = [time for time, _ in packets]
    depth = int(np.max(np.arange(len(times)) - np.argsort(np.argsort(times))))
    numbers = {time: number for number, time in enumerate(times)}
    shown = ranges.frame_ids(np.array(notes.pop("frames"))).tolist()
    wanted = defaultdict(list)
    for slot, time in enumerate(shown):
        wanted[numbers[time]].append(slot)
    settings |= {**notes, "reorder_depth": depth}
    dtype, shape = video_decoding.frame_kind(settings)
    frames = np.empty((len(shown), *shape), dtype)
    packed = memoryview(b"".join(data for _, data in packets))
    piece = [settings, [len(data) for _, data in packets], wanted]
    try:
        VideoDecoder(Field("", dtype, shape)).decode(packed, [piece], Slots(frames, frames.data, 0, 0))
    except UndecodableError as error:
        raise ShardError(f"the member cannot be decoded: {error}") from None
    return frames


CODEC = Codec(".mp4", VideoEncoder, VideoDecoder, _decode_member)
