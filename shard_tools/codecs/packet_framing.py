"""Telling, without decoding, that a video packet is not one at all, as after a bad disk block."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

_AV1_PICTURE_UNITS = (3, 4, 6)  # a frame's header, its tiles, or both
_START_CODE = b"\0\0\1"


def framing_check(settings: Mapping[str, Any]) -> Callable[[memoryview], bool]:
    """A function that says whether a packet of this stream is framed as its codec demands."""
    decoder = settings["decoder"]
    extradata = bytes.fromhex(settings["extradata"])
    if "av1" in decoder or decoder == "libdav1d":
        return _is_av1_packet
    place = {"h264": 4, "hevc": 21}.get(decoder, len(extradata))
    if place < len(extradata) and extradata[0] == 1:
        return partial(_starts_with_a_unit, (extradata[place] & 3) + 1)
    return lambda packet: True


def _starts_with_a_unit(length_bytes: int, packet: memoryview) -> bool:
    length = int.from_bytes(packet[:length_bytes], "big")
    return 0 < length <= len(packet) - length_bytes or packet[:3] == _START_CODE


def _is_av1_packet(packet: memoryview) -> bool:
    """Its units must fill it exactly, and one of them must hold a picture."""
    position = 0
    has_picture = False
    while position < len(packet):
        header = packet[position]
        if header & 0x80:  # the forbidden bit
            return False
        has_picture |= header >> 3 in _AV1_PICTURE_UNITS
        position += 1 + bool(header & 0x04)  # an extension takes a second byte
        if not header & 0x02:  # a unit without a size runs to the end
            return has_picture
        size = 0
        for shift, byte in enumerate(packet[position : position + 8]):
            size |= (byte & 0x7F) << (7 * shift)
            position += 1
            if byte < 0x80:
                break
        position += size
    return has_picture and position == len(packet)
