"""Record or take a dataset, convert it, stream it beside npz files, draw windows, and score a policy."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.measuring import windows_per_second
from benchmarks.throughput.windows import frame_path, load_frames
from playshards import Split, WindowDataset, WindowLoader
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import split_locations

_BASELINE_WINDOWS = 128


class NpzWindows(Dataset[dict[str, torch.Tensor]]):
    """CALVIN's way with the first windows of a dataset: np.load per frame, stack, pad."""

    def __init__(self, windows: WindowDataset, fields: list[str], folder: Path) -> None:
        self._folder = folder
        self._fields = fields
        self._length = windows.max_window_size
        self._actions = windows.observation_space["actions"][0]
        starts = windows.episode_lookup[:_BASELINE_WINDOWS].tolist()
        self._spans = [(start, windows[idx]["window_size"]) for idx, start in enumerate(starts)]
        # Written anew, since the source may be a zip or hold whole episodes.
        for frame in {start + step for start, size in self._spans for step in range(size)}:
            arrays: Any = {name: windows.split.read(name, frame) for name in self._fields}
            np.savez_compressed(frame_path(folder, frame), **arrays)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, idx: int) -> dict[str, torch.Tensor]:
        start, size = self._spans[idx]
        padded = np.minimum(np.arange(self._length), size - 1)
        window = {
            name: torch.from_numpy(a[padded])
            for name, a in load_frames(self._folder, self._fields, start, size).items()
        }
        return {**window, "actions": window[self._actions]}


def run(*arguments: object) -> None:
    click.secho(f"\n$ python -m {' '.join(map(str, arguments))}", bold=True)
    if code := subprocess.call([sys.executable, "-m", *map(str, arguments)]):
        sys.exit(code)


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), envvar="PLAYSHARDS_DEMO_DATA")
@click.option("--out", type=Path, default="out/demo", show_default=True)
def main(data: Path | None, out: Path) -> None:
    on_play_table = data is None
    if data is None:
        data = out / "npz"
        shards = out / "shards"
        if not (data / "training").exists():
            run("playshards", "record", data, "--jobs", 2)
    else:
        shards = out / f"shards-{data.stem}-{checksum_of(str(data.resolve())):08x}"
    run("playshards", "convert", data, shards, "--overwrite")
    location = split_locations(shards)[0]
    split = Split(location)
    run("playshards", "info", location)

    shortest = min(16, max(1, int(np.diff(split.episodes).max())))
    space = {**obs_space_of(split.manifest), "depth_obs": []}
    space["actions"] = space["actions"] or [
        min(split.fields, key=lambda name: split.fields[name].frame_bytes)
    ]
    windows = WindowDataset(location, space, min_window_size=shortest)
    fields = list(dict.fromkeys(name for names in space.values() for name in names))
    click.secho(f"\nStreaming {', '.join(fields)} in shuffled batches of 32", bold=True)
    with tempfile.TemporaryDirectory() as folder:
        files = NpzWindows(windows, fields, Path(folder))
        sampler = RandomSampler(files, num_samples=2 * _BASELINE_WINDOWS)
        baseline = windows_per_second(DataLoader(files, 32, sampler=sampler, num_workers=2))
    ours = windows_per_second(WindowLoader(windows, 32, batches_per_epoch=200))
    click.echo(f"  npz files, DataLoader with 2 workers {baseline:10,.0f} windows/s")
    click.echo(f"  shards, WindowLoader                 {ours:10,.0f} windows/s  ({ours / baseline:.0f}x)")
    run("playshards", "preview", location, "--out", out / "windows.png", "--min-window-size", shortest)
    if on_play_table:  # other data comes without its simulator
        options = ["--policy", "playshards.envs:ScriptedPolicy", "--cameras", "none"]
        options += ["--chains", "10", "--processes", "2"]
        with tempfile.TemporaryDirectory(dir=out) as results:
            run("playshards", "evaluate", shards, *options, "--out", results)


if __name__ == "__main__":
    main()
