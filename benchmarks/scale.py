"""Opening, planning and streaming at ABCD's size and ten times that, on an index without shards."""

import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.measuring import (
    design_windows,
    in_fresh_process,
    itinerary,
    peak_megabytes,
    repeats_option,
    report,
)
from playshards import WindowLoader, WindowStream
from playshards.pipeline.ordering.itinerary import Itinerary
from playshards.pipeline.reading.compressed_waves import wave_reads
from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.interface import CHUNK
from playshards.shard_tools.codecs.lossless import IMAGE_CHUNK_FRAMES, LOW_DIMENSIONAL_CHUNK_FRAMES
from playshards.shard_tools.conversion.plan import deal_clips
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import Shard, shard_name
from playshards.shard_tools.format.statistics import Moments
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import publish
from playshards.shard_tools.writing.shard_file import CLIP_FRAMES, ShardRecord

ABCD_FRAMES, ABCD_EPISODES = 2_307_122, 178
STORED_BYTES = {  # per frame, as the fast profile stores CALVIN's
    Field("rgb_static", np.dtype("u1"), (200, 200, 3)): 25_400,
    Field("rgb_gripper", np.dtype("u1"), (84, 84, 3)): 17_200,
    Field("rel_actions", np.dtype("f8"), (7,)): 44,
    Field("robot_obs", np.dtype("f8"), (15,)): 113,
    Field("scene_obs", np.dtype("f8"), (24,)): 116,
}
ORDERS: dict[str, dict[str, Any]] = {
    "global": {"shuffle": "global"},
    "compressed waves": {"shuffle": "streaming", "pool_bytes": 4 << 30},
    "decoded waves": {"shuffle": "streaming", "decoded_bytes": 8 << 30},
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
        chunks, lengths = [], ranges.lengths(clips)
        for position, (field, size) in enumerate(STORED_BYTES.items()):
            step = LOW_DIMENSIONAL_CHUNK_FRAMES if field.low_dimensional else IMAGE_CHUNK_FRAMES
            counts = -(-lengths // step)
            rows = np.zeros(counts.sum(), CHUNK)
            rows["frames"] = np.minimum(step, np.repeat(lengths, counts) - ranges.counting(counts) * step)
            rows["size"] = rows["frames"] * random.uniform(0.7 * size, 1.3 * size, len(rows))
            headers = 1024 * np.repeat(np.arange(len(clips)), counts)
            rows["offset"] = (position << 32) + headers + np.cumsum(rows["size"]) - rows["size"]
            rows["crc32"] = random.integers(1 << 32, size=len(rows))
            chunks.append(rows)
        contents.add(ShardRecord(Shard(shard_name(number), 0, 0, number), clips, chunks, moments))
    files: Files = {}
    manifest = contents.manifest(
        files, random.permutation(episodes), split="training", profile="fast", language_only=False,
        scenes={}, annotations={}, side_files=[], left_out=[],
    )  # fmt: skip
    publish(Ownership(Destination(folder)), manifest, files)


def open_and_plan(folder: Path, order: str, resume: bool) -> tuple[float, float]:
    """Seconds until a rank of 8 knows its order, and the MB that this adds to the imports."""
    imports, began = peak_megabytes(), time.perf_counter()
    stream = WindowStream(design_windows(folder), rank=3, world_size=8, **ORDERS[order])
    legs = [stream.schedule.leg()]
    if resume:  # from halfway through an epoch on 64 ranks, which is the costly kind
        legs.insert(0, replace(legs[0], world_size=64, taken=len(stream.dataset) // 128))
    WindowLoader(stream)
    stream.schedule.feed.parts[0].order(stream.seed, 0).share(legs, rank=3)
    return time.perf_counter() - began, peak_megabytes() - imports


def planning(folders: list[Path], repeats: int) -> None:
    for order in ORDERS:
        for resume in (False, True):
            runs = [
                [in_fresh_process(open_and_plan, f, order, resume) for f in folders] for _ in range(repeats)
            ]
            once, tenfold = np.median(runs, axis=0)
            what = f"{order}, {'resuming on other ranks' if resume else 'opening and planning'}"
            report(f"{what}: seconds", once[0])
            report(f"{what}: MB", once[1])
            report(f"{what}: seconds at ten times the size / these", tenfold[0] / once[0])
            report(f"{what}: MB at ten times the size / these", tenfold[1] / once[1])


def passes_over_the_data(stream: WindowStream, plan: Itinerary) -> float:
    """What one rank's waves fetch or, with `decoded_bytes`, decode, as a share of all that is stored."""
    stored, waves = stream.schedule.feed.parts[0].stored, pairwise([*plan.share.waves, len(plan.share)])
    if not stream.schedule.decoded_bytes:
        fetched = sum(wave_reads(plan.spec, stored, plan.share.idx[a:b])[:, 1].sum() for a, b in waves)
        return fetched / sum(int(reader.index.sizes.sum()) for reader in stored.readers.values())
    starts, decoded = stored.readers["rgb_static"].starts, 0
    for begin, end in waves:
        rows = plan.rows_read(begin, end)["rgb_static"]
        rows[:, 0] = starts[starts.searchsorted(rows[:, 0], "right") - 1]  # a chunk decodes from its start
        decoded += ranges.lengths(rows).sum()
    return decoded / starts[-1]


def mixing(folder: Path) -> None:
    windows = design_windows(folder)
    clip_of = windows.split.clips.holding(windows.episode_lookup)
    for order, keywords in ORDERS.items():
        stream = WindowStream(windows, **keywords)
        for ranks in (1, 8, 64):
            plans = [itinerary(stream, rank, ranks) for rank in range(ranks)]
            batches = np.concatenate([plan.share.idx[: len(plan.share) // 32 * 32] for plan in plans])
            clips = 1 + (np.diff(np.sort(clip_of[batches.reshape(-1, 32)])) != 0).sum(axis=1)
            report(f"{order}, {ranks} ranks: different clips in a batch of 32", clips.mean())
            if stream.shuffle == "streaming":
                what = "decodes per frame" if stream.schedule.decoded_bytes else "bytes fetched / stored"
                passes = sum(passes_over_the_data(stream, plan) for plan in plans)
                report(f"{order}, {ranks} ranks: {what}", passes)


@click.command(help=__doc__)
@repeats_option
@click.option("--only", type=click.Choice(["mixing", "planning"]), help="Only `planning` measures time.")
def main(repeats: int, only: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        abcd, tenfold = Path(scratch, "abcd"), Path(scratch, "tenfold")
        write_index(abcd, 1)
        if only != "planning":
            mixing(abcd)
        if only != "mixing":
            write_index(tenfold, 10)
            planning([abcd, tenfold], repeats)


if __name__ == "__main__":
    main()
