"""A LeRobot dataset with real video: the size of its shards, and the speed of converting and reading them.

python -m benchmarks.real_cameras DATASET [--lerobot-python PYTHON]
"""

import json
import shutil
import statistics
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import click
import numpy as np

from benchmarks.measuring import repeats_option, report, windows_per_second, work_option
from benchmarks.throughput.loaders import folder_bytes
from playshards import Split, WindowDataset, WindowLoader, WindowStream, convert
from playshards.shard_tools.machine import available_cores

# Frames in a sample: its name and the batch size.
SAMPLES = {1: ("one frame and ten actions", 32), 16: ("16-frame windows", 8)}
EPOCHS = ("first", "second")


def conversion_seconds(source: Path, shards: Path) -> float:
    shutil.rmtree(shards, ignore_errors=True)
    began = time.perf_counter()
    convert(source, shards, jobs=1)
    return time.perf_counter() - began


def decoding_seconds(source: Path, cores: int) -> float:
    """Every frame to RGB once, in order and with nothing kept: each core takes a stretch of each video."""

    def decode(path: Path, part: int) -> None:
        with av.open(str(path)) as container:
            stream, reformatter = container.streams.video[0], av.video.reformatter.VideoReformatter()
            stream.thread_count = 1
            begin, end = ((stream.duration or 0) * edge // cores for edge in (part, part + 1))
            container.seek(begin, stream=stream)
            for frame in container.decode(stream):
                if (frame.pts or 0) >= end:
                    break
                reformatter.reformat(frame, format="rgb24", threads=1)

    began = time.perf_counter()
    with ThreadPoolExecutor(cores) as pool:
        list(
            pool.map(lambda job: decode(*job), [(p, n) for p in source.rglob("*.mp4") for n in range(cores)])
        )
    return time.perf_counter() - began


def our_rates(split: Path, frames: int, decoded_bytes: int) -> list[float]:
    """Over a new loader's first and second epochs. Each decodes every frame; the first also maps memory."""
    if frames == 1:
        offsets = {"rgb_obs": [0], "state_obs": [0], "actions": range(10)}
        dataset = WindowDataset(split, min_window_size=1, max_window_size=1, offsets=offsets)
    else:
        dataset = WindowDataset(split, min_window_size=frames, max_window_size=frames)
    stream = WindowStream(dataset, "streaming", decoded_bytes=decoded_bytes)
    loader = WindowLoader(stream, batch_size=SAMPLES[frames][1])
    return [windows_per_second(loader) for _ in range(2)]


def lerobot_rates(python: Path, source: Path, runs: list[dict], windows_file: Path) -> list[float]:
    script = Path(__file__).with_name("lerobot_loader.py")
    arguments = [str(python), "-I", "-Wignore", str(script), str(source), json.dumps(runs), str(windows_file)]
    return json.loads(subprocess.run(arguments, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def largest_difference(split: Split, windows_file: Path) -> float:
    """Between the windows that LeRobot read and ours."""
    theirs, differences = dict(np.load(windows_file)), []
    frame_ids = theirs.pop("index")[:, None] + np.arange(16)
    for name, values in theirs.items():
        ours = split.read(name, frame_ids)
        ours = np.moveaxis(ours, -1, 2) if ours.ndim == 5 else ours
        differences.append(np.abs(ours.astype(np.float32) - values).max())
    return float(max(differences))


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--lerobot-python", type=Path, help="A Python with LeRobot 0.7 and torchcodec. It needs v3.0.")
@click.option(
    "--lerobot-backend", "backends", multiple=True, default=["torchcodec", "pyav"], show_default=True
)
@click.option("--lerobot-workers", "workers", multiple=True, type=int, help="By default 1, 1.5 and 2 a core.")
@click.option("--decoded-mib", default=1024, show_default=True, help="Keep it under a quarter of the frames.")
@work_option
@repeats_option
def main(
    source: Path,
    lerobot_python: Path | None,
    backends: list[str],
    workers: list[int],
    decoded_mib: int,
    work: Path,
    repeats: int,
) -> None:
    shards, windows_file, cores = work / "real-cameras", work / "lerobot-windows.npz", available_cores()
    runs = [
        {"frames": frames, "batch_size": batch_size, "workers": count, "backend": backend}
        for frames, (_, batch_size) in SAMPLES.items()
        for backend in backends
        for count in workers or (cores, cores * 3 // 2, cores * 2)
    ]
    found: dict[object, list[float]] = defaultdict(list)
    for _ in range(repeats):
        found["converting"].append(conversion_seconds(source, shards))
        found["decoding"].append(decoding_seconds(source, cores))
        for frames in SAMPLES:
            for epoch, rate in zip(EPOCHS, our_rates(shards / "train", frames, decoded_mib << 20)):
                found[frames, epoch].append(rate)
        if lerobot_python:
            for run, rate in zip(runs, lerobot_rates(lerobot_python, source, runs, windows_file)):
                found[str(run)].append(rate)
    median = {key: statistics.median(values) for key, values in found.items()}

    split = Split(shards / "train")
    count = int(split.episodes.max()) + 1
    limit = count / median["decoding"]
    decoded = count * sum(field.frame_bytes for field in split.fields.values())
    report("frames", count)
    report("decoded frames / decoded_bytes", decoded / (decoded_mib << 20))
    report("size of the shards / size of the source", folder_bytes(shards) / folder_bytes(source))
    report("converting on one core, frames/s", count / median["converting"])
    report(f"decoding each frame once on {cores} cores, frames/s", limit)
    report(
        "speed of converting / speed of decoding, per core", median["decoding"] * cores / median["converting"]
    )
    for frames, (name, _) in SAMPLES.items():
        click.echo(name)
        theirs = [run for run in runs if lerobot_python and run["frames"] == frames]
        for run in theirs:
            report(
                f"  LeRobot with {run['backend']} and {run['workers']} workers, samples/s", median[str(run)]
            )
        for epoch in EPOCHS:
            rate = median[frames, epoch]
            report(f"  WindowLoader's {epoch} epoch, samples/s", rate)
            report("    / decoding each frame once", rate / limit)
            if theirs:
                report("    / LeRobot at its best", rate / max(median[str(run)] for run in theirs))
    if lerobot_python:
        report("largest difference from LeRobot's windows", largest_difference(split, windows_file))


if __name__ == "__main__":
    main()
