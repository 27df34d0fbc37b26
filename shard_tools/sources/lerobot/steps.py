"""Reading a LeRobot episode: its Parquet rows, and the video frame that belongs to each."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from playshards.shard_tools.codecs.video_file import VideoFile
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame
from playshards.shard_tools.sources.episode_list import OpenFiles
from playshards.shard_tools.sources.lerobot.parquet_rows import open_file, open_rows
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.sources.zip_format import Member


@contextmanager
def open_video(tree: Tree, member: Member) -> Iterator[VideoFile]:
    where = tree.where(member.name)
    # Given a path, FFmpeg reads by itself, and the file's index is remembered from shard to shard.
    with open_file(tree, member) as file, closing(VideoFile(file if tree.zipped else where, where)) as video:
        yield video


@dataclass(frozen=True)
class LeRobotSteps:
    tree: Tree
    index: int
    table: Member
    rows: range
    videos: dict[str, tuple[Member, float, float]]  # by camera: the file, and the episode's seconds in it
    fps: float
    timestamps: np.ndarray | None  # None for the usual ones, a frame apart from 0

    def read(self, fields: Sequence[Field], start: int, stop: int, files: OpenFiles) -> Iterator[Frame]:
        columns = tuple(field.name for field in fields if field.name not in self.videos)
        cameras = {field.name: self._camera(field, files) for field in fields if field.name in self.videos}
        rows = files.get(open_rows, self.tree, self.table, columns)
        for step, frame in enumerate(rows.read(self.rows.start + start, self.rows.start + stop), start):
            yield frame | {name: video[int(numbers[step])] for name, (video, numbers) in cameras.items()}

    def stamp(self) -> Any:
        videos = [[self.tree.stamp(member), begin] for member, begin, _ in self.videos.values()]
        return [self.tree.stamp(self.table), videos]

    def _camera(self, field: Field, files: OpenFiles) -> tuple[VideoFile, np.ndarray]:
        member, begin, end = self.videos[field.name]
        video = files.get(open_video, self.tree, member)
        if video.shape != field.shape:
            raise ShardError(f"{video.where} has frames of {video.shape}, but other videos {field.shape}")
        seconds = np.arange(len(self.rows)) / self.fps if self.timestamps is None else self.timestamps
        where = f"{video.where}: episode {self.index}"
        return video, frame_numbers(video.times, begin, end, seconds, self.fps, where)


def frame_numbers(
    times: np.ndarray, begin: float, end: float, seconds: np.ndarray, fps: float, where: str
) -> np.ndarray:
    """For each step, its frame in a video whose frames show at `times`, the episode's from `begin` to `end`.

    As in LeRobot, it is the frame at the step's timestamp. Recorders that stamp steps with their own
    clock miss those times; then there must be exactly one frame for each step.
    """
    first, stop = np.searchsorted(times, np.array([begin, end]) - 0.5 / fps)
    own, wanted, tolerance = times[first:stop], begin + seconds, 0.25 / fps
    numbers = np.searchsorted(own, wanted - tolerance)
    found = np.append(own, np.inf)[numbers] <= wanted + tolerance
    if found.all():
        return first + numbers
    if len(own) == len(seconds):
        return np.arange(first, stop)
    step = int(np.argmin(found))
    raise ShardError(
        f"{where} has {len(own):,} video frames for {len(seconds):,} steps, "
        f"and none at {wanted[step]:.3f} s for step {step}"
    )
