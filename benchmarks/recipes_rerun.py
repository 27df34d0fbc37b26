"""Rerun's side of `benchmarks.recipes`. It needs rerun-sdk and datafusion in LeRobot's environment.

Each line of input holds the keywords of one run, which is answered with a line of samples per second.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import cv2
import rerun
import torch
from rerun.experimental import LeRobotReader, dataloader
from torch.utils.data import DataLoader

from benchmarks.peers import BATCH_SIZE, resize_and_jitter, steady_rate

KEY_FRAME_INTERVAL = 2  # LeRobot's
SHUFFLE_BUFFER = 256  # the samples that a worker mixes. A larger one would not be warm within a run


def write_recordings(source: Path, folder: Path) -> None:
    reader = LeRobotReader(source)
    folder.mkdir(exist_ok=True)
    for episode in reader.episodes():
        name = f"episode_{episode}"
        reader.stream(episode).write_rrd(
            folder / f"{name}.rrd", application_id="benchmark", recording_id=name
        )


def open_dataset(server: Any, run: dict[str, Any]) -> Any:
    recipe = run["recipe"]
    observed = tuple(recipe["observed"])
    numbers = dataloader.NumericDecoder()
    fields = {
        "action": dataloader.Field("/action:Scalars:scalars", numbers, window=tuple(recipe["actions"])),
        "state": dataloader.Field("/observation.state:Scalars:scalars", numbers, window=observed),
    }
    for name, feature in json.loads(Path(run["folder"], "meta/info.json").read_bytes())["features"].items():
        if feature["dtype"] == "video":
            decoder = dataloader.VideoFrameDecoder(
                codec=feature["info"]["video.codec"], window_storage="view"
            )
            fields[name] = dataloader.Field(f"/{name}:VideoStream:sample", decoder, window=observed)
    return dataloader.RerunIterableDataset(
        dataloader.DataSource(server.client().get_dataset("benchmark")),
        "frame_index",
        fields,
        timeline_sampling=dataloader.TimeAlignedSampling(KEY_FRAME_INTERVAL),
        shuffle_strategy=dataloader.BlockShuffle(SHUFFLE_BUFFER, min_fill=2 * BATCH_SIZE),
        max_consecutive_skipped_samples=0,
    )


def collate(pooled: Any, augment: dict[str, Any] | None, samples: list[dict[str, Any]]) -> Any:
    """Pictures go into Rerun's own reused buffers, in the memory order that they have."""
    if augment:
        for sample in samples:
            for name in sample.keys() - {"action", "state"}:
                sample[name] = resize_and_jitter(sample[name][0], **augment).movedim(0, -1)
    return pooled(samples)


def use_one_thread(_: int) -> None:
    torch.set_num_threads(1)
    cv2.setNumThreads(0)


def samples_per_second(server: Any, run: dict[str, Any]) -> float:
    loader = DataLoader(
        open_dataset(server, run),
        BATCH_SIZE,
        num_workers=run["workers"],
        collate_fn=partial(collate, dataloader.PooledBatchCollator(), run["recipe"]["augment"]),
        worker_init_fn=use_one_thread,
        persistent_workers=True,
    )
    return steady_rate((len(batch["action"]) for batch in chain.from_iterable(repeat(loader))), run)


def main() -> None:
    multiprocessing.set_start_method("spawn")  # its workers would hang after a fork
    server = None
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CONFIG_HOME"] = scratch
        subprocess.run(
            [Path(sys.executable).with_name("rerun"), "analytics", "disable"], check=True, stdout=sys.stderr
        )
        for run in map(json.loads, sys.stdin):
            if server is None:
                recordings = Path(scratch, "recordings")
                write_recordings(Path(run["folder"]), recordings)
                server = rerun.server.Server(
                    host="127.0.0.1", datasets={"benchmark": recordings}, temporary=True
                )
            print(samples_per_second(server, run), flush=True)


if __name__ == "__main__":
    main()
