"""Reading a LeRobot episode: its Parquet rows, and the video frame that belongs to each."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.shard_tools.codecs.video_file import VideoFile
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.lerobot.parquet_rows import open_rows
from playshards.shard_tools.sources.lerobot.videos import VideoSpan, open_video
from playshards.shard_tools.sources.tree import Tree


@dataclass(frozen=True)
class LeRobotSteps:
    tree: Tree
    index: int
    table: SourceFile
    rows: range
    videos: dict[str, tuple[SourceFile, VideoSpan]]  # by camera
    fps: float
    timestamps: np.ndarray | None  # None for the usual ones, a frame apart from 0
    resized: Collection[str]  # the cameras that may have any size

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        columns = tuple(field.name for field in fields if field.name not in self.videos)
        cameras = {field.name: self._camera(field, files) for field in fields if field.name in self.videos}
        rows = files.get(open_rows, self.tree, self.table, columns)
        for step, frame in enumerate(rows.read(self.rows.start + start, self.rows.start + stop), start):
            yield frame | {name: video[int(numbers[step])] for name, (video, numbers) in cameras.items()}

    def stamp(self) -> Any:
        videos = [[self.tree.stamp(member), span.begin] for member, span in self.videos.values()]
        return [self.tree.stamp(self.table), self.rows.start, self.rows.stop, self.fps, videos]

    def _camera(self, field: Field, files: KeptOpen) -> tuple[VideoFile, np.ndarray]:
        member, span = self.videos[field.name]
        video = files.get(open_video, self.tree, member, field.dtype != np.uint8)
        if video.shape != field.shape and field.name not in self.resized:
            raise ShardError(
                f"{video.where} has frames of {video.shape}, but other videos {field.shape}. "
                "--resize gives them all one size."
            )
        seconds = self.timestamps
        if seconds is None:
            seconds = np.arange(len(self.rows)) / self.fps
        where = f"{video.where}: episode {self.index}"
        return video, frame_numbers(video.times, span, seconds, self.fps, where)


def frame_numbers(
    times: np.ndarray, span: VideoSpan, seconds: np.ndarray, fps: float, where: str
) -> np.ndarray:
    """For each step, stamped with `seconds`, its frame in a video whose frames show at `times`.

    As in LeRobot, it is the frame nearest to the timestamp. Timestamps that miss the frames or stand still
    say nothing; then the episode must have exactly one frame for each step.
    """
    steps = len(seconds)
    half = 0.5 / fps
    starts_late = times[0] - span.file_begin > half
    late = f"the video starts {times[0] - span.file_begin:.3f} s late, as after a stream copy"
    is_shared = span.begin > span.file_begin or span.next_begin < math.inf
    if starts_late and is_shared and times[-1] > span.file_end - half:
        raise ShardError(f"{where}: {late}, and ends late too, so the times in meta point at other frames")

    wanted = span.begin + seconds
    nearest = np.searchsorted((times[1:] + times[:-1]) / 2, wanted)
    inside = (times[nearest] >= span.begin - half) & (times[nearest] < span.next_begin - half / 2)
    found = inside & (np.abs(times[nearest] - wanted) <= half / 2)
    most_repeats = np.unique(nearest, return_counts=True)[1].max()
    if found.all() and most_repeats == 1:
        return nearest

    ends = np.minimum([span.end - half, span.end + half, math.inf], span.next_begin - half)
    first, *stops = np.searchsorted(times, [span.begin - half, *ends]).tolist()
    # Where further frames follow, a gap or another rate could make the count fit by chance.
    is_even = (np.abs(np.diff(times[first : first + steps]) - 1 / fps) < half / 2).all()
    if first + steps == stops[-1] or (is_even and first + steps in stops):
        return np.arange(first, first + steps)
    # A camera that is slower than the steps shows each of its frames to a few of them.
    if found.all() and most_repeats <= min(fps, steps - 1) and (np.diff(nearest) >= 0).all():
        return nearest

    step = int(np.argmin(found))
    cause = f"none at {wanted[step]:.3f} s for step {step}"
    if found.all():
        cause = "their timestamps stand still or run backwards"
    elif starts_late and wanted[step] < times[0]:
        cause = late
    raise ShardError(
        f"{where} has {max(0, stops[0] - first):,} video frames for {steps:,} steps, and {cause}"
    )
