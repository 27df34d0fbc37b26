"""Episodes' packets end to end in one MP4, as LeRobot keeps them: a frame for each step, without holes."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import groupby
from typing import BinaryIO

import numpy as np

from playshards.shard_tools.codecs.video_decoding import Bitstream
from playshards.shard_tools.codecs.video_file import Mp4Writer, TimedPacket, VideoFile, VideoFrame


class JoinedVideo:
    """Holds its packets until it is written. Times count frames."""

    def __init__(self) -> None:
        self._packets: list[TimedPacket] = []
        self._places: dict[int, int] = {}  # by time
        self._shown = self.size = 0  # the time after the last episode, and the bytes so far

    def add(self, frames: Sequence[VideoFrame]) -> int | None:
        """Copy an episode, and give its first frame's time. None, and no change, if it cannot follow."""
        count = len(self._packets)
        shown = self._shown
        size = self.size
        runs = [(video, [f.packet for f in run]) for video, run in groupby(frames, lambda f: f.video)]
        if all(self._add_run(*run, opens=not number) for number, run in enumerate(runs)):
            return self._shown - len(frames)
        for packet in self._packets[count:]:
            del self._places[packet.time]
        del self._packets[count:]
        self._shown = shown
        self.size = size
        return None

    def write(self, file: BinaryIO, fps: float) -> None:
        Mp4Writer(self.template, file, 1 / Fraction(fps).limit_denominator(1001)).write(self._packets)

    def _add_run(self, video: VideoFile, numbers: list[int], opens: bool) -> bool:
        pts = video.packets.table["pts"]
        entries = video.packets.entries
        times = (pts - pts[numbers[0]]) // max(1, np.gcd.reduce(np.diff(pts)))
        if (np.diff(times[numbers]) != 1).any():
            return False
        run = [
            TimedPacket(video.read_packet(n), int(times[n]) + self._shown, bool(entries[n] == n))
            for n in range(entries[numbers].min(), max(numbers) + 1)
        ]
        bitstream = Bitstream(video.settings)
        key = run[0]
        kind = {**video.settings, "reorder_depth": 0, "header": bitstream.own_header(key.data)}
        if not self._packets:
            self.template = video
            self._kind = kind
        # Neighbouring clips and episodes each hold the GOP in which they meet.
        known = self._packets[self._places.get(key.time, len(self._packets)) :]
        if known and all(ours[:2] == theirs[:2] for ours, theirs in zip(known, run)):
            run = run[len(known) :]
            shift = 0
        else:
            shift = len(self._packets) - key.time
            has_holes = any(packet.time >= len(self._packets) for packet in self._packets[-32:])
            if has_holes or kind != self._kind or (shift and not opens) or not bitstream.is_closed(key.data):
                return False
        for data, time, is_key in run:
            self._places[time + shift] = len(self._packets)
            self._packets.append(TimedPacket(data, time + shift, is_key))
            self.size += len(data)
        self._shown += shift + len(numbers)
        return True
