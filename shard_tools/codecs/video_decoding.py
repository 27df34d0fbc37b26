"""Video packets to RGB frames, through PyAV. Shards and sources are decoded by this one class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from playshards.shard_tools.codecs.interface import UndecodableError
from playshards.shard_tools.extras import require

_COPIED = ("width", "height", "color_range", "colorspace")


def pyav() -> Any:
    return require("av", "video")


def settings_of(stream: Any) -> dict[str, Any]:
    """What a decoder needs to know of a stream beside its packets, as JSON. Colours may be only in here."""
    context = stream.codec_context
    copied = {key: int(getattr(context, key)) for key in _COPIED}
    return {"decoder": context.name, "extradata": (context.extradata or b"").hex(), **copied}


class PacketDecoder:
    """Belongs to one thread, and starts none: callers decode in parallel, and may fork."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._av = av = pyav()
        try:
            self._context = context = av.CodecContext.create(settings["decoder"], "r")
        except ValueError:
            raise UndecodableError(f"this build of PyAV lacks the decoder {settings['decoder']}") from None
        context.extradata = bytes.fromhex(settings["extradata"]) or None
        context.thread_count = 1
        for key in (*_COPIED, "reorder_depth"):
            setattr(context, key, settings[key])
        self._shape = (settings["height"], settings["width"], 3)
        self._reformat = av.video.reformatter.VideoReformatter().reformat

    def restart(self) -> None:
        """Forget all packets. The next must be a key frame."""
        if self._context.is_open:
            self._context.flush_buffers()

    def decode(self, data: bytes | memoryview | None, label: int = 0) -> list[Any]:
        """The frames that a packet releases, each with its own packet's label as `pts`. None drains."""
        packet = None
        if data is not None:
            packet = self._av.Packet(len(data))  # FFmpeg reads past a packet's end, so it must own the memory
            packet.update(data)
            packet.pts = label
        try:
            return self._context.decode(packet)
        except self._av.FFmpegError as error:
            raise UndecodableError(error) from None

    def rgb(self, frame: Any) -> np.ndarray:
        """The same values as `frame.to_ndarray(format="rgb24")`."""
        pixels = self._reformat(frame, format="rgb24", threads=1).to_ndarray()
        if pixels.shape != self._shape:
            raise UndecodableError(f"a frame has the shape {pixels.shape}, and the video {self._shape}")
        return pixels
