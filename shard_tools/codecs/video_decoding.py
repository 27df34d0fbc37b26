"""Video packets to frames, through PyAV. Shards and sources are decoded by this one class."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools.errors import UndecodableError
from playshards.shard_tools.extras import require

RGB = "rgb24"
FULL_RANGE = 2  # FFmpeg's AVCOL_RANGE_JPEG
NO_MATRIX = 2  # FFmpeg's AVCOL_SPC_UNSPECIFIED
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
    """The dtype and the shape of a stream's frames, once they are upright."""
    size = (settings["height"], settings["width"])
    if settings.get("turns", 0) % 2:
        size = size[::-1]
    if "pixels" in settings:
        return np.dtype(np.uint16), size
    return np.dtype(np.uint8), (*size, 3)


def new_packet(av: Any, data: Buffer, time: int) -> Any:
    packet = av.Packet(len(data))  # FFmpeg reads past a packet's end, so it must own the memory
    packet.update(data)
    packet.pts = time
    return packet


class Bitstream:
    """The little that must be known of a packet before it is decoded, from its H.264, HEVC or AV1 headers."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._codec = settings["decoder"]
        self._extradata = bytes.fromhex(settings["extradata"])
        self._length_bytes = 0  # of the length before each NAL unit, where packets have such units
        place = {"h264": 4, "hevc": 21}.get(self._codec, len(self._extradata))
        if place < len(self._extradata):
            self._length_bytes = (self._extradata[place] & 3) + 1

    def own_header(self, data: Buffer) -> bytes | None:
        """The sequence header that a packet carries, if any. It is empty if it only repeats the stream's."""
        sets = self._parameter_sets(data)
        if not sets:
            return None
        if all(each in self._extradata for each in sets):
            return b""
        return sets[0]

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

    def _parameter_sets(self, data: Buffer) -> list[bytes]:
        """A packet's sequence header, followed by the picture headers that it has."""
        if "av1" in self._codec or self._codec == "libdav1d":
            if data[:2] == b"\x12\x00":  # a temporal delimiter
                data = data[2:]
            if len(data) > 1 and data[0] == 0x0A:
                return [bytes(data[: 2 + data[1]])]
            return []
        kinds = (7, 8) if self._codec == "h264" else (33, 34)
        units = [(kind, bytes(unit)) for kind, unit in self._units(data) if kind in kinds]
        if units and units[0][0] == kinds[0]:
            return [unit for _, unit in units]
        return []

    def _units(self, data: Buffer) -> Iterator[tuple[int, memoryview]]:
        """The type and the bytes of each NAL unit."""
        view = memoryview(data)
        step = self._length_bytes
        while step and len(view) > step:
            end = step + int.from_bytes(view[:step], "big")
            if self._codec == "h264":
                kind = view[step] & 31
            else:
                kind = view[step] >> 1 & 63
            yield kind, view[step:end]
            view = view[end:]


def _recovery_message(unit: bytes) -> bytes:
    messages = unit[1:].replace(b"\0\0\3", b"\0\0")
    while len(messages) > 2 and 255 not in messages[:2]:  # longer messages come after it
        if messages[0] == 6:
            return messages[2 : 2 + messages[1]]
        messages = messages[2 + messages[1] :]
    return b""


class RgbConverter:
    """Gives what `frame.to_ndarray` gives under the newest PyAV. It belongs to one thread."""

    def __init__(self) -> None:
        av = pyav()
        self._reformat = av.video.reformatter.VideoReformatter().reformat
        self._follows_colours = int(av.__version__.split(".")[0]) >= 17

    def __call__(self, frame: Any) -> np.ndarray:
        if self._follows_colours:
            return self._reformat(frame, format=RGB, threads=1).to_ndarray()
        # Older ones heed a matrix and a range only if the target's differ, and take 5 for "unchanged".
        matrix = 6 if frame.colorspace == 5 else frame.colorspace
        source_range = frame.color_range
        if frame.format.name.startswith("gray"):
            source_range = FULL_RANGE
        return self._reformat(
            frame,
            format=RGB,
            src_colorspace=matrix,
            dst_colorspace=5,
            src_color_range=source_range,
            dst_color_range=FULL_RANGE,
        ).to_ndarray()


def upright(array: np.ndarray, turns: int) -> np.ndarray:
    if turns:
        return np.rot90(array, turns)
    return array


class PacketDecoder:
    """Belongs to one thread, and starts none: callers decode in parallel, and may fork.

    FFmpeg remembers colours and parameter sets across a flush. So each header that a stream changes to has
    a context of its own, and a frame never depends on what was read before.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings
        self._av = pyav()
        self._bitstream = Bitstream(settings)
        self._context_for = lru_cache(_CONTEXTS)(partial(_new_context, self._av, settings))
        self._context: Any = None
        self._header = b""
        self._rgb = RgbConverter()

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
                if self._context:
                    frames = self._context.decode(None)
                return frames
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

    def check_size(self, frame: Any) -> None:
        found = (frame.height, frame.width)
        expected = (self.settings["height"], self.settings["width"])
        if found != expected:
            raise UndecodableError(f"a frame has the size {found}, and the video {expected}")

    def pixels(self, frame: Any) -> np.ndarray:
        """A decoded frame as RGB or as depth, turned upright."""
        self.check_size(frame)
        if self.settings.get("pixels", RGB) == RGB:
            array = self._rgb(frame)
        else:
            array = _depth(frame)
        return upright(array, self.settings.get("turns", 0))


class Picture(NamedTuple):
    """A frame as FFmpeg has decoded it, which has not been turned into an array yet."""

    frame: Any
    decoder: PacketDecoder

    def pixels(self) -> np.ndarray:
        return self.decoder.pixels(self.frame)


def _depth(frame: Any) -> np.ndarray:
    """The luma, in full range. FFmpeg's own conversion to grey differs from version to version."""
    plane = frame.planes[0]
    bits = frame.format.components[0].bits
    luma = np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2)[: frame.height, : frame.width]
    if frame.format.name.startswith("gray") or frame.color_range == FULL_RANGE:
        return luma
    black = 16 << (bits - 8)
    white = 235 << (bits - 8)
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
