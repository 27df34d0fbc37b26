"""Converting from a bucket that answers 30 ms late, beside downloading it first. It needs `weed` on PATH."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import s3fs

from benchmarks import measuring
from benchmarks.measuring import medians, report
from playshards.shard_tools.storage.listed_store import CONNECTIONS
from tests import servers

DELAY = 0.03
JOBS = 2

# It gets as many connections as all of the conversion's processes may open together.
_DOWNLOAD = f"""
import sys, s3fs
bucket = s3fs.S3FileSystem(config_kwargs={{"max_pool_connections": {JOBS * CONNECTIONS}}})
bucket.get(sys.argv[1], sys.argv[2], recursive=True, batch_size={JOBS * CONNECTIONS})
"""

Files = Iterator[tuple[str, Path | bytes]]  # each name, with its content or a file that has it


def repeated_rlds(folder: Path, times: int) -> Files:
    info = json.loads((folder / "dataset_info.json").read_text())
    for split in info["splits"]:
        stem = f"{info['name']}-{split['name']}.tfrecord"
        paths = sorted(folder.glob(f"{stem}-*")) * times
        split["shardLengths"] *= times
        for number, path in enumerate(paths):
            yield f"{stem}-{number:05d}-of-{len(paths):05d}", path
    yield "features.json", folder / "features.json"
    yield "dataset_info.json", json.dumps(info).encode()


def repeated_lerobot(folder: Path, times: int) -> Files:
    """The episodes whose files are all there, again and again under new numbers."""
    info = json.loads((folder / "meta/info.json").read_text())
    if not info["codebase_version"].startswith("v2"):
        raise click.ClickException("only a LeRobot dataset of version 2 can be repeated")
    cameras = [name for name, feature in info["features"].items() if feature["dtype"] == "video"]

    def names(index: int) -> list[str]:
        place = {"episode_chunk": index // info["chunks_size"], "episode_index": index}
        videos = [info["video_path"].format(video_key=camera, **place) for camera in cameras]
        return [info["data_path"].format(**place), *videos]

    rows = map(json.loads, (folder / "meta/episodes.jsonl").read_text().splitlines())
    whole = [row for row in rows if all((folder / name).exists() for name in names(row["episode_index"]))]
    lines = []
    for index, row in enumerate(whole * times):
        for name, original in zip(names(index), names(row["episode_index"])):
            yield name, folder / original
        lines.append(json.dumps(row | {"episode_index": index}))
    yield "meta/episodes.jsonl", "\n".join(lines).encode()
    yield "meta/tasks.jsonl", folder / "meta/tasks.jsonl"
    yield "meta/info.json", json.dumps(info | {"total_episodes": len(lines)}).encode()


def upload(data: Path, times: int, options: Mapping[str, Any]) -> tuple[str, int]:
    """Put the data into the bucket so many times over. Returns its URL and its size."""
    bucket = s3fs.S3FileSystem(**options)
    url = f"s3://data/{times}"
    repeat = repeated_rlds if (data / "dataset_info.json").exists() else repeated_lerobot
    total = 0
    for name, content in repeat(data, times):
        if isinstance(content, Path):
            content = content.read_bytes()
        bucket.pipe_file(f"{url}/{name}", content)
        total += len(content)
    return url, total


def disk_bytes(folder: Path) -> int:
    total = 0
    for home, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += Path(home, name).stat().st_size
    return total


def run(arguments: Sequence[object], environment: Mapping[str, str], watched: Path | None = None) -> float:
    """The seconds that a Python command takes or, if a folder is `watched`, the most bytes that it held."""
    began = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    most = 0
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        while watched and process.poll() is None:
            most = max(most, disk_bytes(watched))
            time.sleep(0.05)
        if process.wait():
            output.seek(0)
            raise click.ClickException(output.read().decode())
    if watched:
        return most
    return time.perf_counter() - began


def measure(
    data: Path, times: int, larger: int, repeats: int, scratch: Path, options: dict[str, Any]
) -> None:
    temporary = scratch / "tmp"
    temporary.mkdir()
    with servers.Relay(options["endpoint_url"], DELAY) as relay:
        environment = servers.s3_environment(options | {"endpoint_url": relay.url}) | {
            "TMPDIR": str(temporary)
        }

        def convert(source: object, watched: Path | None = None) -> float:
            shutil.rmtree(scratch / "shards", ignore_errors=True)
            relay.forget()
            command = ["-m", "playshards", "convert", source, scratch / "shards", "--jobs", JOBS]
            return run(command, environment, watched)

        def download_and_convert() -> float:
            shutil.rmtree(scratch / "copy", ignore_errors=True)
            return run(["-c", _DOWNLOAD, url, scratch / "copy"], environment) + convert(scratch / "copy")

        url, size = upload(data, times, options)
        seconds = medians({"copy": download_and_convert, "direct": lambda: convert(url)}, repeats)
        report("MB in the bucket", size / 1e6)
        report("seconds to download, and then convert", seconds["copy"])
        report("seconds to convert from the bucket", seconds["direct"])
        report("from the bucket / download and convert", seconds["direct"] / seconds["copy"])
        report("bytes fetched / bytes in the bucket", sum(relay.reply_sizes) / size)
        report("requests", len(relay.requests))
        if larger:
            url, size = upload(data, larger * times, options)
            most = convert(url, watched=temporary)
            report(f"{larger} times the size: MB in the bucket", size / 1e6)
            report(f"{larger} times the size: most MB on the local disk, beside the shards", most / 1e6)
            report(
                f"{larger} times the size: bytes fetched / bytes in the bucket", sum(relay.reply_sizes) / size
            )


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--times", type=click.IntRange(1), default=1, show_default=True, help="How often DATA is repeated."
)
@click.option(
    "--larger", type=click.IntRange(0), default=10, show_default=True, help="The disk's test, or 0."
)
@measuring.work_option
@measuring.repeats_option
def main(data: Path, times: int, larger: int, work: Path, repeats: int) -> None:
    if not shutil.which("weed"):
        raise click.ClickException("SeaweedFS's `weed` is not on PATH")
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work) as name:
        scratch = Path(name).absolute()
        (scratch / "server").mkdir()
        with servers.seaweedfs(scratch / "server") as options:
            measure(data, times, larger, repeats, scratch, options)


if __name__ == "__main__":
    main()
