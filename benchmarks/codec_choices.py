"""Size and speed of the zstd settings and chunk lengths that the profiles were chosen from, on one core."""

import time
from itertools import islice
from pathlib import Path

import click
import numpy as np
import zstandard

from benchmarks import measuring
from playshards.shard_tools.sources.table import find_splits

_level = zstandard.ZstdCompressionParameters.from_level
_LONG = {"window_log": 21, "enable_ldm": True, "ldm_min_match": 32, "ldm_hash_rate_log": 4}
_LONG |= {"ldm_hash_log": 15, "ldm_bucket_size_log": 3}  # as for CALVIN's static camera
SETTINGS = {
    "level -1000, long matches (fast)": _level(-1000, **_LONG),
    "level -100, long matches": _level(-100, **_LONG),
    "level -5, long matches": _level(-5, **_LONG),
    "level 3 (small)": _level(3, window_log=21),
    "level 9": _level(9, window_log=21),
}


def measure(frames: np.ndarray, setting: str, chunk: int) -> str:
    groups = [frames[begin : begin + chunk] for begin in range(0, len(frames), chunk)]
    compress = zstandard.ZstdCompressor(compression_params=SETTINGS[setting]).compress
    began = time.perf_counter()
    chunks = [compress(group.data) for group in groups]
    encoding = time.perf_counter() - began

    def decode() -> float:
        began = time.perf_counter()
        for data in chunks:
            decompressor.stream_reader(data).readinto(out.data)
        return time.perf_counter() - began

    decompressor = zstandard.ZstdDecompressor()
    out = np.empty_like(groups[0])
    decoding = measuring.medians({"": decode}, 5)[""]
    figures = np.array([sum(map(len, chunks)) / 1e3, encoding * 1e6, decoding * 1e6]) / len(frames)
    return f"| {setting} | {chunk} | " + " | ".join(f"{x:.1f}" for x in figures) + " |"


@click.command(help=__doc__)
@measuring.data_option
def main(data: Path) -> None:
    split = find_splits(data)[0]
    found = islice(split.frames.part(split.episodes[:1]).frames(), 384)
    frames = [frame for _, frame in found if not isinstance(frame, Exception)]
    for field in (name for name in frames[0] if len(frames[0][name].shape) > 1):
        stacked = np.stack([frame[field] for frame in frames])
        click.echo(f"\n{field}, {stacked[0].nbytes / 1e3:.0f} kB raw\n")
        click.echo("| Setting | Frames per chunk | kB | Encode, us | Decode, us |\n|---|---|---|---|---|")
        for setting in SETTINGS:
            click.echo(measure(stacked, setting, 8))
        for chunk in (1, 4, 16):
            click.echo(measure(stacked, next(iter(SETTINGS)), chunk))


if __name__ == "__main__":
    main()
