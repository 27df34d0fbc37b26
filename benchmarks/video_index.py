"""Opening an index of DROID's size, with three video cameras and no shards, and planning an epoch on it."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.indexes import publish_index
from benchmarks.measuring import in_fresh_process, peak_megabytes, report, work_option
from benchmarks.scale import plan_of
from playshards import Split, WindowDataset, WindowLoader
from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.interface import CHUNK
from playshards.shard_tools.codecs.video import PACKET, stream_key
from playshards.shard_tools.conversion.plan import deal_clips
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.contents import Contents, ShardRecord
from playshards.shard_tools.format.manifest import Shard, shard_name
from playshards.shard_tools.format.statistics import Moments
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.shard_file import CLIP_FRAMES

CAMERAS = [Field(name, np.dtype("u1"), (180, 320, 3), codec="video") for name in ("left", "right", "wrist")]
VECTORS = [Field(name, np.dtype("f4"), (8,)) for name in ("action", "state")]


def write_index(folder: Path, count: int) -> None:
    """As LeRobot encodes, every second packet is a key frame. The cameras have equal tables."""
    random = np.random.default_rng(0)
    contents = Contents(CAMERAS + VECTORS)
    episodes = ranges.end_to_end(random.integers(50, 538, count))
    moments = {field.name: Moments.of(np.zeros((1, 8))) for field in VECTORS}
    for number, clips in enumerate(deal_clips(episodes, CLIP_FRAMES)):
        lengths = ranges.lengths(clips)
        packets = np.zeros(lengths.sum(), PACKET)
        counts = ceil_div(lengths, 32)
        packets["frames"] = 1
        packets["first"] = ranges.counting(lengths)
        packets["lead"] = packets["first"] % 2
        packets["size"] = random.uniform(2000, 9000, len(packets)) / (1 + 9 * packets["lead"])
        chunks = np.zeros(counts.sum(), CHUNK)
        chunks["frames"] = np.minimum(32, np.repeat(lengths, counts) - ranges.counting(counts) * 32)
        chunks["size"] = 30 * chunks["frames"]
        for rows in (packets, chunks):
            rows["offset"] = rows["size"].cumsum()
            rows["crc32"] = random.integers(1 << 32, size=len(rows))
        tables = [packets] * len(CAMERAS) + [chunks] * len(VECTORS)
        streams = {stream_key(0): {"width": 320}}
        contents.add(ShardRecord(Shard(shard_name(number), 0, 0, number), clips, tables, moments, streams))
    publish_index(Ownership(Destination(folder)), contents, episodes, "train")


def use_the_index(folder: Path) -> dict[str, float]:
    split = Split(folder)
    before = peak_megabytes()
    began = time.perf_counter()
    readers = [split.reader(camera.name) for camera in CAMERAS]
    opened = time.perf_counter()
    frames = int(split.episodes.max()) + 1
    rows = np.random.default_rng(0).integers(frames, size=(100, 32, 1))
    for batch in rows:
        for reader in readers:
            reader.request(batch)
    return {
        "millions of frames": frames / 1e6,
        "the video index: seconds to open": opened - began,
        "the video index: ms to plan a frame at random": (time.perf_counter() - opened) / rows.size / 3 * 1e3,
        "the video index: MB at the peak": peak_megabytes() - before,
    }


def open_and_plan(folder: Path, shuffle: Any) -> dict[str, float]:
    began = time.perf_counter()
    windows = WindowDataset(folder, min_window_size=1, max_window_size=1, relative_actions=False)
    plan_of(WindowLoader(windows, shuffle=shuffle, rank=3, world_size=8, decoded_bytes="8GiB"))
    return {
        f"{shuffle}: seconds to open and to plan an epoch": time.perf_counter() - began,
        f"{shuffle}: MB of the whole rank at the peak": peak_megabytes(),
    }


@click.command(help=__doc__)
@work_option
@click.option("--episodes", type=click.IntRange(8), default=92_000, show_default=True)
def main(work: Path, episodes: int) -> None:
    folder = work / f"video-index-{episodes}"
    if not (folder / "manifest.json").exists():
        in_fresh_process(write_index, folder, episodes)
    figures = in_fresh_process(use_the_index, folder)
    for shuffle in ("global", "auto", "streaming"):
        figures |= in_fresh_process(open_and_plan, folder, shuffle)
    for what, value in figures.items():
        report(what, value)


if __name__ == "__main__":
    main()
