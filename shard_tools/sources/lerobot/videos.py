"""A LeRobot dataset's video files: what their frames are like, and which seconds belong to each episode."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools.codecs.video_decoding import FULL_RANGE
from playshards.shard_tools.codecs.video_file import VideoFile
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import LOSSLESS, Field
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.lerobot.description import Description, VideoPlace
from playshards.shard_tools.sources.source import Source
from playshards.shard_tools.sources.tree import Piece, Tree

_PROBED_VIDEOS = 3  # of each camera, so that one odd file does not decide its size
_PROBED_FOR_SIZES = 64  # of a camera that is to be resized


@contextmanager
def open_video(tree: Tree, member: SourceFile, depth: bool) -> Iterator[VideoFile]:
    where = tree.where(member.name)
    # Given a path, FFmpeg reads by itself, and the file's index is remembered from shard to shard.
    with (
        tree.open_piece(Piece(member)) as file,
        tree.as_path(member) as path,
        closing(VideoFile(path or file, where, depth)) as video,
    ):
        yield video


class _Kind(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    bits: int
    degrees: int
    decoder: str
    full_range: bool


class Camera(NamedTuple):
    field: Field
    facts: dict[str, Any]  # in which decoders differ, for the trainer
    notes: list[str]


def probed_camera(source: Source, description: Description, name: str, files: Sequence[SourceFile]) -> Camera:
    """A camera as most of a few of its files have it."""
    declared = description.features[name].get("shape")
    has_one_channel = isinstance(declared, list) and 1 in declared
    depth = description.depth_settings(name) is not None or "depth" in name.lower() or has_one_channel
    count = _PROBED_VIDEOS
    if name in source.resized:
        count = _PROBED_FOR_SIZES
        files = files[:: max(1, len(files) // count)]
    kinds = _kinds(source.browser.tree, files, depth, count)
    frame_kinds = Counter(kind[:4] for kind in kinds)
    usual = max(kinds, key=lambda kind: frame_kinds[kind[:4]])

    notes = []
    if usual.dtype != np.uint8:
        notes.append(f"{name} is read as its {usual.bits}-bit codes, in one channel of uint16")
    elif usual.bits > 8:
        notes.append(f"{name} has {usual.bits} bits, but is read as RGB of 8 bits, as LeRobot reads it")
    if usual.degrees:
        notes.append(f"{name} is rotated by {usual.degrees} degrees, as its videos ask")
    codec = "video"
    if name in source.resized and any(kind.shape != usual.shape for kind in kinds):
        codec = LOSSLESS
    facts = {"decoder": usual.decoder, "degrees": usual.degrees, "full_range": usual.full_range}
    return Camera(Field(name, usual.dtype, usual.shape, codec=codec), facts, notes)


def _kinds(tree: Tree, files: Sequence[SourceFile], depth: bool, count: int) -> list[_Kind]:
    """Of the first `count` files that open."""
    kinds: list[_Kind] = []
    faults: list[ShardError] = []
    while len(kinds) < count and (due := files[len(kinds) + len(faults) : count + len(faults)]):
        for found in tree.map(partial(_kind, tree, depth), due):
            if isinstance(found, ShardError):
                faults.append(found)
            else:
                kinds.append(found)
    if not kinds:
        raise faults[0]
    return kinds


def _kind(tree: Tree, depth: bool, member: SourceFile) -> _Kind | ShardError:
    try:
        with tree.open(member) as file, closing(VideoFile(file, tree.where(member.name), depth)) as video:
            settings = video.settings
            degrees = 90 * settings.get("turns", 0)
            full_range = settings["color_range"] == FULL_RANGE
            return _Kind(video.dtype, video.shape, video.bits, degrees, settings["decoder"], full_range)
    except ShardError as error:
        return error


class VideoSpan(NamedTuple):
    """What meta says of an episode's place in a video file, in seconds."""

    begin: float = 0.0
    end: float = math.inf  # some recorders give the last frame's time, and LeRobot never reads it
    next_begin: float = math.inf  # of the next episode in the file
    file_begin: float = 0.0  # of the first episode in the file
    file_end: float = math.inf  # of the last


class _Claim(NamedTuple):
    begin: float
    end: float
    length: int
    episode: int


def video_spans(
    description: Description, camera: str, first_time: Callable[[int], float], where: Callable[[str], str]
) -> dict[int, tuple[str, VideoSpan] | ShardError]:
    """Each episode's file and its place in that, unless another episode claims the same seconds.

    `first_time` gives an episode's first timestamp, and `where` names a file in messages.
    """
    spans: dict[int, tuple[str, VideoSpan] | ShardError] = {}
    files = defaultdict(list)
    for entry in description.episodes:
        place = entry.videos[camera]
        if isinstance(place, VideoPlace):
            end = place.end if place.end >= place.begin else math.inf
            files[place.file].append(_Claim(place.begin, end, entry.length, entry.index))
        else:
            spans[entry.index] = place
    for name, claims in files.items():
        claims.sort()
        file_begin = claims[0].begin
        delay = first_time(claims[0].episode)
        if 0 < delay < 1:
            file_begin += delay
        next_begins = [*(claim.begin for claim in claims[1:]), math.inf]
        for claim, next_begin in zip(claims, next_begins):
            spans[claim.episode] = (
                name,
                VideoSpan(claim.begin, claim.end, next_begin, file_begin, claims[-1].end),
            )
        for index, others in _rivals(claims, description.fps).items():
            episodes = "episode" if len(others) == 1 else "episodes"
            spans[index] = ShardError(
                f"meta gives the same seconds of {where(name)} to it and to "
                f"{episodes} {listed(sorted(others))}"
            )
    return spans


def _rivals(claims: Sequence[_Claim], fps: float) -> dict[int, set[int]]:
    """For each episode whose seconds overlap another's, those others. The claims are sorted."""
    rivals = defaultdict(set)
    reach = -math.inf  # the latest second that is claimed so far
    holder = 0
    for claim in claims:
        if not claim.length:
            continue
        if claim.begin < reach and claim.episode != holder:
            rivals[claim.episode].add(holder)
            rivals[holder].add(claim.episode)
        end = min(claim.end, claim.begin + claim.length / fps)
        own_reach = max(end - 0.5 / fps, claim.begin + 1e-6)
        reach, holder = max((reach, holder), (own_reach, claim.episode))
    return rivals
