"""How well the shuffles mix, and what they decode for it: on real video, and on an index of ABCD's size.

SOURCE is a LeRobot dataset. The figures follow from the epoch's plan, before any cache, so nothing is loaded.
"""

import shutil
import tempfile
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import av
import click
import numpy as np

from benchmarks import measuring, scale
from playshards import WindowDataset, WindowLoader
from playshards.shard_tools import ranges

SAMPLES: dict[str, dict[str, Any]] = {
    "single frames": {"min_window_size": 1, "max_window_size": 1},
    "windows of 16 to 32": {},
}


def planned(loader: WindowLoader) -> tuple[np.ndarray, float]:
    """A rank's windows in the first epoch, and the job's decodes per frame if all ranks do as it does."""
    (part,) = loader.planner.parts()
    (windows,) = loader.planner.datasets.values()
    (share,) = scale.plan_of(loader).shares
    camera = windows.observation_space["rgb_obs"][0]
    # Without waves each window decodes for itself, so a sample of them will do.
    edges = share.wave_edges() or list(range(min(len(share), 1000) + 1))
    key_frames = windows.split.reader(camera).starts_within(np.array([[0, part.clip_rows[-1] - 1]]))
    decoded = 0
    for begin, end in pairwise(edges):
        rows = part.spec.rows_read(share.idx[begin:end], share.keys[begin:end])[camera]
        rows[:, 0] = key_frames[key_frames.searchsorted(rows[:, 0], "right") - 1]
        decoded += ranges.lengths(ranges.union(rows)).sum()
    all_windows = len(share) * loader.planner.rank()[1]
    return share.idx, decoded / edges[-1] * all_windows / part.frame_counts[camera]


def episodes_per_batch(windows: WindowDataset, idx: np.ndarray) -> float:
    episodes = np.sort(windows.split.episodes[:, 0]).searchsorted(windows.episode_lookup[idx], "right")
    batches = np.sort(episodes[: len(idx) // 32 * 32].reshape(-1, 32))
    return 1 + np.count_nonzero(np.diff(batches)) / len(batches)


def compare(label: str, windows: WindowDataset, budget: int, **rank: Any) -> None:
    best = episodes_per_batch(windows, planned(WindowLoader(windows, shuffle="global", **rank))[0])
    cells = [label, f"{best:.1f}"]
    for shuffle in ("auto", "streaming"):
        idx, decodes = planned(WindowLoader(windows, shuffle=shuffle, decoded_bytes=budget, **rank))
        cells += [f"{episodes_per_batch(windows, idx) / best:.0%}", f"{decodes:.2f}"]
    click.echo(f"| {' | '.join(cells)} |")


def with_few_key_frames(source: Path, copy: Path) -> Path:
    """The same dataset in H.264 with a key frame every 250. It is made once."""
    if not copy.exists():
        draft = shutil.copytree(source, copy.with_suffix(".draft"), dirs_exist_ok=True)
        for path in source.rglob("*.mp4"):
            with av.open(str(path)) as old, av.open(str(draft / path.relative_to(source)), "w") as new:
                video = old.streams.video[0]
                options = {"preset": "ultrafast", "g": "250"}
                stream = new.add_stream(
                    "libx264", video.average_rate, options, width=video.width, height=video.height
                )
                for frame in old.decode(video):
                    frame.pict_type = 0  # or the old key frames would stay
                    new.mux(stream.encode(frame))
                new.mux(stream.encode(None))
        draft.rename(copy)
    return copy


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path), required=False)
@measuring.work_option
def main(source: Path | None, work: Path) -> None:
    click.echo('| Case | Episodes, global | "auto": episodes | decodes | "streaming": episodes | decodes |')
    if source:
        own = measuring.shards_of(source, work)
        sparse = measuring.shards_of(with_few_key_frames(source, work / f"sparse-{own.parent.name}"), work)
        for split, sample, room in product((own, sparse), SAMPLES, (260, 1040, 4160)):
            windows = WindowDataset(split, **SAMPLES[sample])
            cameras = [windows.split.reader(name) for name in windows.observation_space["rgb_obs"]]
            label = f"key frame every {cameras[0].step}, {sample}, room for {room:,}"
            compare(label, windows, room * sum(camera.field.frame_bytes for camera in cameras))
    with tempfile.TemporaryDirectory() as folder:
        scale.write_index(Path(folder), 1)
        for ranks in (1, 8, 64):
            windows = measuring.design_windows(folder)
            compare(f"ABCD with 8 GiB, one rank of {ranks}", windows, 8 << 30, rank=0, world_size=ranks)


if __name__ == "__main__":
    main()
