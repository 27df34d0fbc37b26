"""`playshards openpi-train` beside openpi's own loader and compute_norm_stats.py.

Run it in openpi's environment. Both sides give pi0's batches of 32, through openpi's ALOHA transforms, as JAX
arrays that are ready for the training step. No model runs.
"""

import dataclasses
import importlib
import json
import logging
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
import jax
import pyarrow.parquet as pq
from openpi import transforms
from openpi.shared import normalize
from openpi.training import config as configs
from openpi.training import data_loader

from benchmarks.measuring import medians, repeats_option, report
from playshards.pipeline.openpi.checkpoints import Progress
from playshards.pipeline.openpi.internals import Loader
from playshards.pipeline.training.data import TrainingData
from playshards.shard_tools.limits import available_cores

BATCH_SIZE = 32
SLOTS = ("cam_high", "cam_left_wrist", "cam_right_wrist")
THEIR_BATCHES = 12
SETTLING_SECONDS = 2


def first_episodes(source: Path, folder: Path, count: int) -> dict[str, Any]:
    """Copies the first episodes that have their videos, numbered from 0, and gives their info.json."""
    shutil.copytree(source / "meta", folder / "meta")
    info = json.loads((source / "meta/info.json").read_text())
    videos = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]

    def files(root: Path, episode: int) -> list[Path]:
        place = {"episode_index": episode, "episode_chunk": episode // info["chunks_size"]}
        names = [info["video_path"].format(video_key=key, **place) for key in videos]
        return [root / name for name in (info["data_path"].format(**place), *names)]

    whole = [
        number for number in range(info["total_episodes"]) if all(map(Path.exists, files(source, number)))
    ]
    kept = whole[:count]
    frames = 0
    for number, old in enumerate(kept):
        for file, copy in zip(files(source, old), files(folder, number)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        steps = files(folder, number)[0]
        table = pq.read_table(steps)
        counters = {"episode_index": [number] * len(table), "index": range(frames, frames + len(table))}
        for name, values in counters.items():
            table = table.set_column(table.column_names.index(name), name, [list(values)])
        pq.write_table(table, steps)
        frames += len(table)

    for name in ("meta/episodes.jsonl", "meta/episodes_stats.jsonl"):
        rows = {
            row["episode_index"]: row for row in map(json.loads, (source / name).read_text().splitlines())
        }
        lines = [json.dumps(rows[old] | {"episode_index": number}) for number, old in enumerate(kept)]
        (folder / name).write_text("\n".join(lines))
    info |= {"total_episodes": len(kept), "total_frames": frames, "splits": {"train": f"0:{len(kept)}"}}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return info


def configuration(folder: Path, info: dict[str, Any], assets: Path) -> Any:
    cameras = [key for key, feature in info["features"].items() if feature["dtype"] in ("video", "image")]
    keys = {"images": dict(zip(SLOTS, cameras)), "state": "observation.state", "actions": "action"}
    data = configs.LeRobotAlohaDataConfig(
        repo_id=str(folder),
        assets=configs.AssetsConfig(asset_id="robot"),
        default_prompt="pick it up",
        adapt_to_pi=False,
        repack_transforms=transforms.Group([transforms.RepackTransform(keys)]),
    )
    return configs.TrainConfig(name="timed", data=data, batch_size=BATCH_SIZE, assets_base_dir=str(assets))


def samples_per_second(batches: Iterator[Any], count: int, untimed: int = 0) -> float:
    for batch in islice(batches, untimed):
        jax.block_until_ready(batch)
    began = time.perf_counter()
    for batch in islice(batches, count):
        jax.block_until_ready(batch)
    return count * BATCH_SIZE / (time.perf_counter() - began)


def rate_from_rest(batches: Iterator[Any], count: int, made_ahead: int) -> float:
    """The loader before has time to fill its queue and stop. What this one made ahead is not counted."""
    time.sleep(SETTLING_SECONDS)
    return samples_per_second(batches, count, untimed=made_ahead + 1)


def their_statistics_seconds(config: Any) -> float:
    sys.path.append(str(Path(transforms.__file__).parents[2] / "scripts"))  # its workers import it too
    script = importlib.import_module("compute_norm_stats")
    vars(configs)["_CONFIGS_DICT"][config.name] = config
    began = time.perf_counter()
    script.main(config.name)
    return time.perf_counter() - began


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.option("--episodes", type=click.IntRange(1), default=8, show_default=True, help="Of SOURCE, in v2.1.")
@click.option(
    "--workers", type=click.IntRange(0), multiple=True, help="[default: 0, the cores, and one more]"
)
@repeats_option
def main(source: Path, episodes: int, workers: tuple[int, ...], repeats: int) -> None:
    logging.disable(logging.INFO)
    work = Path(click.get_current_context().with_resource(tempfile.TemporaryDirectory()))
    folder = work / "robot"
    info = first_episodes(source, folder, episodes)
    config = configuration(folder, info, work / "assets")
    epoch = info["total_frames"] // BATCH_SIZE
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    report("Samples", info["total_frames"])

    began = time.perf_counter()
    TrainingData(folder, cache_dir=work / "converted", jobs=1)  # a worker would import JAX with this file
    report("playshards: seconds to convert, once and in one process", time.perf_counter() - began)
    data_config = config.data.create(config.assets_dirs, config.model)
    began = time.perf_counter()
    loader = Loader(config, data_config, Progress(options={"cache_dir": work / "converted"}))
    report("playshards: seconds to open the data and measure its statistics", time.perf_counter() - began)
    normalize.save(config.assets_dirs / "robot", loader.data_config().norm_stats)
    ours = iter(loader.create(config, sharding=sharding, shuffle=True))
    first_epoch = samples_per_second(ours, epoch)

    # openpi keeps no frames, so all its epochs are alike. Its workers' start is not counted.
    runs = {"ours": partial(rate_from_rest, ours, epoch, loader.feed.loader.prefetch)}
    counts = workers or (0, available_cores(), available_cores() + 1)
    for count in counts:
        own = dataclasses.replace(config, num_workers=count)
        theirs = iter(data_loader.create_data_loader(own, sharding=sharding, shuffle=True))
        runs[str(count)] = partial(rate_from_rest, theirs, THEIR_BATCHES, 2 * count)
    rates = medians(runs, repeats)
    best = max(counts, key=lambda count: rates[str(count)])
    for count in counts:
        report(f"openpi with {count} workers: samples a second", rates[str(count)])
    report("playshards, first epoch: samples a second", first_epoch)
    report("playshards, later epochs: samples a second", rates["ours"])
    report("First epoch, times openpi's best", first_epoch / rates[str(best)])
    report("Later epochs, times openpi's best", rates["ours"] / rates[str(best)])
    seconds = their_statistics_seconds(dataclasses.replace(config, num_workers=best))
    report(f"compute_norm_stats.py with {best} workers: seconds", seconds)


if __name__ == "__main__":
    main()
