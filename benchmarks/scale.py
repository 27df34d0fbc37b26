"""Opening, planning and streaming at ABCD's size and ten times that, on an index without shards."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np

from benchmarks.measuring import design_windows, peak_megabytes, repeats_option, report
from playshards.pipeline import WindowLoader, WindowStream
from playshards.pipeline.ordering.epoch_order import Leg
from playshards.pipeline.reading.compressed_waves import wave_reads
from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.interface import CHUNK
from playshards.shard_tools.codecs.lossless import IMAGE_CHUNK_FRAMES, LOW_DIMENSIONAL_CHUNK_FRAMES
from playshards.shard_tools.conversion.plan import deal_clips
from playshards.shard_tools.conversion.publishing import Contents, publish
from playshards.shard_tools.conversion.shard_file import CLIP_FRAMES, ShardRecord
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.manifest import Shard, shard_name
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.destination import Destination

ABCD_FRAMES, ABCD_EPISODES = 2_307_122, 178
STORED_BYTES = {  # per frame, as the fast profile stores CALVIN's
    Field("rgb_static", np.dtype("u1"), (200, 200, 3)): 25_400,
    Field("rgb_gripper", np.dtype("u1"), (84, 84, 3)): 17_200,
    Field("rel_actions", np.dtype("f8"), (7,)): 44,
    Field("robot_obs", np.dtype("f8"), (15,)): 113,
    Field("scene_obs", np.dtype("f8"), (24,)): 116,
}


def write_index(folder: Path, times: int) -> None:
    random = np.random.default_rng(0)
    weights = random.uniform(0.02, 1, ABCD_EPISODES * times)
    ends = np.round(np.cumsum(weights) / weights.sum() * ABCD_FRAMES * times).astype(np.int64)
    episodes = np.stack([np.r_[0, ends[:-1]], ends - 1], axis=1)
    contents = Contents(list(STORED_BYTES))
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
        contents.add(ShardRecord(Shard(shard_name(number), 0, 0, number), clips, chunks, {}))
    files: Files = {}
    manifest = contents.manifest(
        files, random.permutation(episodes), split="training", profile="fast", language_only=False,
        scenes={}, annotations={}, side_files=[], left_out=[],
    )  # fmt: skip
    publish(Destination(folder), manifest, files)


def open_and_plan(folder: Path, shuffle: Any, resume: bool) -> tuple[float, float, float]:
    """Seconds until a rank of 8 knows its order, the memory that adds, and the memory of the imports."""
    imports, began = peak_megabytes(), time.perf_counter()
    stream = WindowStream(design_windows(folder), shuffle, rank=3, world_size=8)
    loader = WindowLoader(stream)
    if resume:  # from halfway through an epoch on 64 ranks, which is the costly kind
        halfway = [64, stream._leg().pool_bytes, len(stream.dataset) // 128]
        loader.load_state_dict({**loader.state_dict(), "legs": [halfway]})
    share = stream._order(0).share(loader._legs(loader._position()), rank=3)
    if len(share.waves):
        wave_reads(stream.dataset, np.split(share.idx, share.waves[1:])[0])
    return time.perf_counter() - began, peak_megabytes() - imports, imports


def planning(folders: dict[int, Path], repeats: int) -> None:
    context = multiprocessing.get_context("spawn")
    for shuffle in ("global", "streaming"):
        for resume in (False, True):
            results: dict[int, list[tuple[float, float, float]]] = {times: [] for times in folders}
            for times in [*folders] * repeats:
                with ProcessPoolExecutor(1, context) as fresh:
                    results[times].append(
                        fresh.submit(open_and_plan, folders[times], shuffle, resume).result()
                    )
            once, tenfold = (np.median(found, axis=0) for found in results.values())
            what = f"{shuffle}, {'resuming on other ranks' if resume else 'opening and planning'}"
            report(f"{what}: seconds", once[0], at_most=2)
            report(f"{what}: MB added to the imports' {once[2]:.0f}", once[1], at_most=300)
            report(f"{what}: seconds at ten times the size / at ABCD's", tenfold[0] / once[0], at_most=10)
            report(f"{what}: MB at ten times the size / at ABCD's", tenfold[1] / once[1], at_most=10)


def streaming(folder: Path) -> None:
    dataset = design_windows(folder)
    stored = sum(int(reader.index.sizes.sum()) for reader in dataset._readers.values())
    clip_of = dataset.split.clips.holding(dataset.episode_lookup)
    shuffles: Any = ("streaming", "global")
    for shuffle in shuffles:
        stream = WindowStream(dataset, shuffle, pool_bytes=4 << 30)
        order, streams = stream._order(0), shuffle == "streaming"
        for ranks in (8, 64):
            fetched, clips_per_batch = 0, []
            for rank in range(ranks):
                share = order.share([Leg(ranks, stream._leg().pool_bytes)], rank)
                batches = np.sort(clip_of[share.idx[: len(share) // 32 * 32]].reshape(-1, 32))
                clips_per_batch.append(1 + (np.diff(batches) != 0).sum(axis=1))
                if streams:
                    fetched += sum(
                        wave_reads(dataset, idx)[:, 1].sum() for idx in np.split(share.idx, share.waves[1:])
                    )
                    continue
                windows = dataset._windows(share.idx, order.keys(share.idx, share.laps))
                rows = dataset.split.clips.rows(
                    np.stack([windows.starts, windows.starts + windows.sizes - 1])
                )
                for reader in dataset._readers.values():
                    fetched += reader.index.stored_bytes(rows.T).sum()
            what, mean = f"{shuffle}, {ranks} ranks", np.concatenate(clips_per_batch).mean()
            report(
                f"{what}: bytes fetched per epoch / stored",
                fetched / stored,
                at_most=1.3 if streams else None,
            )
            report(f"{what}: different clips in a batch of 32", mean, at_least=30 if streams else None)


@click.command(help=__doc__)
@repeats_option
def main(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folders = {times: Path(scratch, str(times)) for times in (1, 10)}
        for times, folder in folders.items():
            write_index(folder, times)
        planning(folders, repeats)
        streaming(folders[1])


if __name__ == "__main__":
    main()
