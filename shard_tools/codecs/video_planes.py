"""A decoded frame as its three planes, which take half the bytes of RGB and give the very same pixels.

A packed frame is the planes Y, U and V, laid out as PyAV allocates them, and then a note of its colours. So a
file can be read straight into a frame that is ready to be converted.
"""

import threading
from typing import Any

import numpy as np

from playshards.shard_tools.codecs.video_decoding import FULL_RANGE, Picture, RgbConverter, pyav, upright

_LAYOUT = "yuv420p"
_FULL_RANGE_LAYOUT = "yuvj420p"
_NOTE_BYTES = 16  # whether the planes are valid, the matrix, the range, and the quarter turns


class Planes(threading.local):
    """Packs and unpacks the frames of videos of one size, before any rotation. Each thread has its own.

    Attributes:
        size: The bytes of a packed frame.
        buffers: Read a packed frame into these, and then call `pixels`.
    """

    def __init__(self, height: int, width: int) -> None:
        self._frame = pyav().VideoFrame(width, height, _LAYOUT)
        self._note = bytearray(_NOTE_BYTES)
        self._rgb = RgbConverter()
        self.buffers = [memoryview(part) for part in (*self._frame.planes, self._note)]
        self.size = sum(map(len, self.buffers))

        self._packed = np.zeros(self.size, np.uint8)
        self._packed_parts = np.split(self._packed, np.cumsum([len(each) for each in self.buffers[:-1]]))
        self._packed_planes = [
            _visible(part, plane) for part, plane in zip(self._packed_parts, self._frame.planes)
        ]
        self._exact: dict[tuple[Any, ...], bool] = {}

    def pack(self, picture: Picture) -> memoryview:
        """Valid until this thread packs again. `pixels` gives None for a picture that does not fit planes."""
        note = self._packed_parts[-1]
        note[0] = self._copy(picture) and self._is_exact(picture)
        return self._packed.data

    def fits(self, picture: Picture) -> bool:
        return bool(self.pack(picture)[-_NOTE_BYTES])

    def pixels(self) -> np.ndarray | None:
        """The upright RGB of the frame in `buffers`."""
        valid, matrix, color_range, turns = self._note[:4]
        if not valid:
            return None
        self._frame.colorspace = matrix
        self._frame.color_range = color_range
        return upright(self._rgb(self._frame), turns)

    def _copy(self, picture: Picture) -> bool:
        frame = picture.frame
        same_size = (frame.height, frame.width) == (self._frame.height, self._frame.width)
        if not same_size or frame.format.name not in (_LAYOUT, _FULL_RANGE_LAYOUT) or frame.interlaced_frame:
            return False
        for target, plane in zip(self._packed_planes, frame.planes):
            target[:] = _visible(np.frombuffer(plane, np.uint8), plane)
        color_range = frame.color_range
        if frame.format.name == _FULL_RANGE_LAYOUT:
            color_range = FULL_RANGE
        turns = picture.decoder.settings.get("turns", 0) % 4
        self._packed_parts[-1][:4] = (True, frame.colorspace, color_range, turns)
        return True

    def _is_exact(self, picture: Picture) -> bool:
        """FFmpeg may heed more of a frame than we note, so the first picture of each kind is compared."""
        frame = picture.frame
        kind = (picture.decoder.settings["extradata"], frame.format.name, frame.colorspace, frame.color_range)
        if kind not in self._exact:
            for buffer, part in zip(self.buffers, self._packed_parts):
                buffer[:] = part.data
            pixels = self.pixels()
            self._exact[kind] = pixels is not None and np.array_equal(pixels, picture.pixels())
        return self._exact[kind]


def _visible(memory: np.ndarray, plane: Any) -> np.ndarray:
    """A plane's lines without their padding."""
    return memory.reshape(-1, plane.line_size)[: plane.height, : plane.width]
