"""What one camera of a source costs under each codec, on one core. SOURCE is anything that converts."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np

from benchmarks import measuring
from playshards import ShardError, Split, convert

CHOICES = [
    ("source", "fast"),
    ("lossless", "fast"),
    ("lossless", "small"),
    ("jpeg:90", "fast"),
    ("jpeg:75", "fast"),
]


def decoding(split: Split, camera: str, out: np.ndarray) -> Callable[[], float]:
    def milliseconds_per_frame() -> float:
        began = time.perf_counter()
        split.reader(camera).read_into(np.arange(len(out)), out)
        return (time.perf_counter() - began) / len(out) * 1e3

    return milliseconds_per_frame


def fidelity(frames: np.ndarray, original: np.ndarray) -> str:
    """Peak signal-to-noise ratio."""
    error = np.mean([np.mean(np.square(a.astype(np.float32) - b)) for a, b in zip(frames, original)])
    if error:
        return f"{10 * np.log10(255**2 / error):.0f} dB"
    return "exact"


@click.command(help=__doc__)
@click.argument("source")
@click.argument("camera")
@click.option("--frames", type=click.IntRange(1), default=256, show_default=True, help="How many to decode.")
@measuring.repeats_option
def main(source: str, camera: str, frames: int, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as work:
        splits: dict[str, Split] = {}
        for codec, profile in CHOICES:
            name = f"{codec}, {profile}" if codec == "lossless" else codec
            try:
                report, *_ = convert(
                    source,
                    Path(work, str(len(splits))),
                    fields=[camera],
                    codec={camera: codec},
                    profile=profile,
                    skip_bad_frames=True,
                )
                splits[name] = Split(report.destination)
            except ShardError as error:
                click.echo(f"{name}: {error}", err=True)
        if not splits:
            raise click.ClickException("nothing could be converted")
        first = next(iter(splits.values()))
        field = first.fields[camera]
        stored = int(first.clips.first_rows[-1])
        original, out = np.ones((2, min(frames, stored), *field.shape), field.dtype)
        decoding(first, camera, original)()
        runs = {name: decoding(split, camera, out) for name, split in splits.items()}
        click.echo(f"{field}, {stored:,} frames of {field.frame_bytes / 1e3:.0f} kB raw\n")
        click.echo(
            "| Codec | kB per frame | Decoding, ms per frame | Against the source |\n|---|---|---|---|"
        )
        for name, milliseconds in measuring.medians(runs, repeats).items():
            runs[name]()
            size = splits[name].manifest.stored_bytes / stored / 1e3
            click.echo(f"| {name} | {size:.1f} | {milliseconds:.2f} | {fidelity(out, original)} |")


if __name__ == "__main__":
    main()
