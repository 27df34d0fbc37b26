"""Opening and planning at ABCD's size and ten times that, on an index without shards."""

import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.indexes import publish_index
from benchmarks.measuring import (
    design_windows,
    in_fresh_process,
    peak_megabytes,
    repeats_option,
    report,
)
from playshards import WindowLoader
from playshards.pipeline.ordering.plan import Plan
from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.interface import CHUNK
from playshards.shard_tools.codecs.lossless import IMAGE_CHUNK_FRAMES, LOW_DIMENSIONAL_CHUNK_FRAMES
from playshards.shard_tools.conversion.plan import deal_clips
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import Shard, shard_name
from playshards.shard_tools.format.statistics import Moments
from playshards.shard_tools.sizes import ceil_div
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.shard_file import CLIP_FRAMES, ShardRecord

ABCD_FRAMES = 2_307_122
ABCD_EPISODES = 178
STORED_BYTES = {  # per frame, as the fast profile stores CALVIN's
    Field("rgb_static", np.dtype("u1"), (200, 200, 3)): 25_400,
    Field("rgb_gripper", np.dtype("u1"), (84, 84, 3)): 17_200,
    Field("rel_actions", np.dtype("f8"), (7,)): 44,
    Field("robot_obs", np.dtype("f8"), (15,)): 113,
    Field("scene_obs", np.dtype("f8"), (24,)): 116,
}
ORDERS: dict[str, dict[str, Any]] = {
    "global": {"shuffle": "global"},
    "auto": {"shuffle": "auto", "decoded_bytes": "8GiB"},
}


def write_index(folder: Path, times: int) -> None:
    random = np.random.default_rng(0)
    weights = random.uniform(0.02, 1, ABCD_EPISODES * times)
    ends = np.round(np.cumsum(weights) / weights.sum() * ABCD_FRAMES * times).astype(np.int64)
    episodes = np.stack([np.r_[0, ends[:-1]], ends - 1], axis=1)
    contents = Contents(list(STORED_BYTES))
    moments = {
        field.name: Moments.of(np.zeros((1, *field.shape))) for field in STORED_BYTES if field.low_dimensional
    }
    for number, clips in enumerate(deal_clips(episodes, CLIP_FRAMES)):
        chunks = []
        lengths = ranges.lengths(clips)
        for position, (field, size) in enumerate(STORED_BYTES.items()):
            step = LOW_DIMENSIONAL_CHUNK_FRAMES if field.low_dimensional else IMAGE_CHUNK_FRAMES
            counts = ceil_div(lengths, step)
            rows = np.zeros(counts.sum(), CHUNK)
            rows["frames"] = np.minimum(step, np.repeat(lengths, counts) - ranges.counting(counts) * step)
            rows["size"] = rows["frames"] * random.uniform(0.7 * size, 1.3 * size, len(rows))
            headers = 1024 * np.repeat(np.arange(len(clips)), counts)
            rows["offset"] = (position << 32) + headers + np.cumsum(rows["size"]) - rows["size"]
            rows["crc32"] = random.integers(1 << 32, size=len(rows))
            chunks.append(rows)
        contents.add(ShardRecord(Shard(shard_name(number), 0, 0, number), clips, chunks, moments))
    publish_index(Ownership(Destination(folder)), contents, random.permutation(episodes), "training")


def plan_of(loader: WindowLoader) -> Plan:
    """The rest of this rank's epoch, which an index without shards is enough for."""
    position = loader.cursor.position()
    return loader.cursor.order().plan(position, loader.cursor.steps_left(position), loader.planner.rank()[0])


def open_and_plan(folder: Path, order: str, resume: bool) -> tuple[float, float]:
    """Seconds until a rank of 8 knows its order, and the MB that this adds to the imports."""
    imports = peak_megabytes()
    began = time.perf_counter()
    windows = design_windows(folder)
    loader = WindowLoader(windows, rank=3, world_size=8, **ORDERS[order])
    if resume:  # from halfway through an epoch on 64 ranks, which is the costly kind
        state = WindowLoader(windows, rank=0, world_size=64, **ORDERS[order]).state_dict()
        loader.load_state_dict(state | {"step": state["end"] // 2})
    plan_of(loader)
    return time.perf_counter() - began, peak_megabytes() - imports


def planning(folders: list[Path], repeats: int) -> None:
    for order in ORDERS:
        for resume, doing in ((False, "opening and planning"), (True, "resuming on other ranks")):
            runs = [
                [in_fresh_process(open_and_plan, f, order, resume) for f in folders] for _ in range(repeats)
            ]
            once, tenfold = np.median(runs, axis=0)
            report(f"{order}, {doing}: seconds", once[0])
            report(f"{order}, {doing}: MB", once[1])
            report(f"{order}, {doing}: seconds at ten times the size / these", tenfold[0] / once[0])
            report(f"{order}, {doing}: MB at ten times the size / these", tenfold[1] / once[1])


@click.command(help=__doc__)
@repeats_option
def main(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {times: Path(scratch, str(times)) for times in (1, 10)}
        for times, folder in folders.items():
            write_index(folder, times)
        planning(list(folders.values()), repeats)


if __name__ == "__main__":
    main()
