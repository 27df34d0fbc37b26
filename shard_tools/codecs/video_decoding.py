"""Video packets to frames, through PyAV. Shards and sources are decoded by this one class."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from playshards.shard_tools.errors import UndecodableError
from playshards.shard_tools.extras import require

RGB, FULL_RANGE, NO_MATRIX = "rgb24", 2, 2  # the last two are FFmpeg's AVCOL_RANGE_JPEG and _SPC_UNSPECIFIED
_COPIED = ("width", "height", "color_range", "colorspace")
_CONTEXTS = 2  # for each decoder

Buffer = bytes | memoryview


def pyav() -> Any:
    return require("av", "video")


def settings_of(stream: Any) -> dict[str, Any]:
    """What a decoder needs to know of a stream beside its packets, as JSON. Colours may be only in here."""
    context = stream.codec_context
    copied = {key: int(getattr(context, key)) for key in _COPIED}
    return {"decoder": context.name, "extradata": (context.extradata or b"").hex(), **copied}


def frame_kind(settings: Mapping[str, Any]) -> tuple[np.dtype, tuple[int, ...]]:
    size = (settings["height"], settings["width"])[:: -1 if settings.get("turns", 0) % 2 else 1]
    return (np.dtype(np.uint16), size) if "pixels" in settings else (np.dtype(np.uint8), (*size, 3))


def new_packet(av: Any, data: Buffer, time: int) -> Any:
    packet = av.Packet(len(data))  # FFmpeg reads past a packet's end, so it must own the memory
    packet.update(data)
    packet.pts = time
    return packet


class Bitstream:
    """The little that must be known of a packet before it is decoded, from its H.264, HEVC or AV1 headers."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._codec, self._extradata = settings["decoder"], bytes.fromhex(settings["extradata"])
        place = {"h264": 4, "hevc": 21}.get(self._codec, len(self._extradata))
        self._length_bytes = (self._extradata[place] & 3) + 1 if place < len(self._extradata) else 0

    def own_header(self, data: Buffer) -> bytes | None:
        """The sequence header that a packet carries, if any. It is empty if it only repeats the stream's."""
        if "av1" in self._codec or self._codec == "libdav1d":
            data = data[2:] if data[:2] == b"\x12\x00" else data  # a temporal delimiter
            sets = [bytes(data[: 2 + data[1]])] if len(data) > 1 and data[0] == 0x0A else []
        else:
            first, kinds = (7, (7, 8)) if self._codec == "h264" else (33, (33, 34))
            units = [(kind, bytes(unit)) for kind, unit in self._units(data) if kind in kinds]
            sets = [unit for _, unit in units] if units and units[0][0] == first else []
        if not sets:
            return None
        return b"" if all(each in self._extradata for each in sets) else sets[0]

    def is_closed(self, key: Buffer) -> bool:
        """Whether a key frame may follow any other video."""
        kinds = (5,) if self._codec == "h264" else range(16, 21)
        return not self._length_bytes or any(kind in kinds for kind, _ in self._units(key))

    def stands_alone(self, key: Buffer) -> bool:
        """With intra refresh, H.264 marks frames as key frames that hold only a strip of the picture."""
        if self._codec == "hevc":
            return self.is_closed(key) or any(kind == 21 for kind, _ in self._units(key))
        messages = (_recovery_message(bytes(unit)) for kind, unit in self._units(key) if kind == 6)
        return self.is_closed(key) or any(message >= b"\x80" for message in messages)  # whole after 0 frames

    def _units(self, data: Buffer) -> Iterator[tuple[int, memoryview]]:
        """The type and the bytes of each NAL unit."""
        view, step = memoryview(data), self._length_bytes
        while step and len(view) > step:
            end = step + int.from_bytes(view[:step], "big")
            yield (view[step] & 31 if self._codec == "h264" else view[step] >> 1 & 63), view[step:end]
            view = view[end:]


def _recovery_message(unit: bytes) -> bytes:
    messages = unit[1:].replace(b"\0\0\3", b"\0\0")
    while len(messages) > 2 and 255 not in messages[:2]:  # longer messages come after it
        if messages[0] == 6:
            return messages[2 : 2 + messages[1]]
        messages = messages[2 + messages[1] :]
    return b""


class PacketDecoder:
    """Belongs to one thread, and starts none: callers decode in parallel, and may fork.

    FFmpeg remembers colours and parameter sets across a flush. So each header that a stream changes to has
    a context of its own, and a frame never depends on what was read before.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._av = av = pyav()
        self._settings, self._bitstream = settings, Bitstream(settings)
        self._context_for = lru_cache(_CONTEXTS)(partial(_new_context, av, settings))
        self._context: Any = None
        self._header = b""
        self._format = settings.get("pixels", RGB)
        self._reformat = av.video.reformatter.VideoReformatter().reformat
        self._follows_colours = int(av.__version__.split(".")[0]) >= 17

    def restart(self) -> None:
        """Forget all packets. The next must be a key frame."""
        if self._context and self._context.is_open:
            self._context.flush_buffers()
        self._context = None

    def decode(self, data: Buffer | None, label: int = 0) -> list[Any]:
        """The frames that a packet releases, each with its own packet's label as `pts`. None drains."""
        frames = []
        try:
            if data is None:
                return self._context.decode(None) if self._context else []
            header = self._bitstream.own_header(data)
            if self._context and header not in (None, self._header):
                frames = self._context.decode(None)
                self.restart()
            if not self._context:
                self._header = header or b""
                self._context = self._context_for(self._header)
            return frames + self._context.decode(new_packet(self._av, data, label))
        except self._av.FFmpegError as error:
            raise UndecodableError(f"a frame of the video is damaged: {error}") from None

    def pixels(self, frame: Any) -> np.ndarray:
        """What `frame.to_ndarray` gives under the newest PyAV, turned upright."""
        if (frame.height, frame.width) != (size := (self._settings["height"], self._settings["width"])):
            raise UndecodableError(f"a frame has the size {frame.height, frame.width}, and the video {size}")
        if self._format != RGB:
            array = _depth(frame)
        elif self._follows_colours:
            array = self._reformat(frame, format=RGB, threads=1).to_ndarray()
        else:
            # Older ones heed a matrix and a range only if the target's differ, and take 5 for "unchanged".
            layout, matrix = frame.format, 6 if frame.colorspace == 5 else frame.colorspace
            source_range = FULL_RANGE if layout.name.startswith("gray") else frame.color_range
            array = self._reformat(
                frame,
                format=RGB,
                src_colorspace=matrix,
                dst_colorspace=5,
                src_color_range=source_range,
                dst_color_range=FULL_RANGE,
            ).to_ndarray()
        return np.rot90(array, turns) if (turns := self._settings.get("turns")) else array


def _depth(frame: Any) -> np.ndarray:
    """The luma, in full range. FFmpeg's own conversion to grey differs from version to version."""
    plane, bits = frame.planes[0], frame.format.components[0].bits
    luma = np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2)[: frame.height, : frame.width]
    if frame.format.name.startswith("gray") or frame.color_range == FULL_RANGE:
        return luma
    black, white = 16 << (bits - 8), 235 << (bits - 8)
    return np.rint((luma.clip(black, white) - black) * ((2**bits - 1) / (white - black))).astype(np.uint16)


def _new_context(av: Any, settings: Mapping[str, Any], header: bytes) -> Any:
    try:
        context = av.CodecContext.create(settings["decoder"], "r")
    except ValueError:
        raise UndecodableError(f"this build of PyAV lacks the decoder {settings['decoder']}") from None
    context.extradata = bytes.fromhex(settings["extradata"]) or None
    context.thread_count = 1
    # An H.264 decoder that must guess how many frames to hold back drops some.
    context.options = {"has_b_frames": str(settings["reorder_depth"])}
    for key in _COPIED:
        setattr(context, key, settings[key])
    return context


def check_whole(frame: Any) -> None:
    if frame.is_corrupt:
        raise UndecodableError("a frame of the video is damaged, and FFmpeg could only guess parts of it")
