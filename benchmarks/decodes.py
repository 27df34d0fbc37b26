"""How often the frame cache lets a job decode each frame of real video. It counts, and times nothing.

SOURCE is any source with one camera. The count is of the packets that FFmpeg is given, in all processes.
"""

import multiprocessing
import tempfile
from pathlib import Path
from typing import Any

import click

from benchmarks import measuring
from benchmarks.measuring import report
from benchmarks.recipes import RECIPES, planes_bytes
from benchmarks.recipes_ours import BATCH_SIZE, open_windows
from playshards import Split, WindowLoader
from playshards.shard_tools.codecs.video_decoding import PacketDecoder

_FORK = multiprocessing.get_context("fork")


def _train(split: Path, epochs: range, counts: Any, keywords: dict[str, Any]) -> None:
    """One rank, which adds its decodes in each epoch to `counts`."""
    decode = PacketDecoder.decode

    def counting(decoder: PacketDecoder, data: Any, label: int = 0) -> list[Any]:
        with counts.get_lock():
            counts[epoch] += data is not None
        return decode(decoder, data, label)

    PacketDecoder.decode = counting  # type: ignore[method-assign, assignment]
    loader = WindowLoader(open_windows(str(split), vars(RECIPES["ACT"])), BATCH_SIZE, **keywords)
    for epoch in epochs:  # noqa: B007 (`counting` reads it)
        for _ in loader:
            pass


def decodes_per_frame(split: Path, ranks: int, epochs: int, **keywords: Any) -> list[float]:
    """For each epoch of a job of ACT's samples, all ranks together."""
    counts = _FORK.Array("q", epochs)
    processes = []
    for rank in range(ranks):
        own = {"rank": rank, "world_size": ranks, **keywords}
        processes.append(_FORK.Process(target=_train, args=(split, range(epochs), counts, own)))
        processes[-1].start()
    for process in processes:
        process.join()
        if process.exitcode:
            raise click.ClickException("a rank failed")
    frames = int(Split(split).clips.first_rows[-1])
    return [count / frames for count in counts[:]]


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@measuring.work_option
def main(source: Path, work: Path) -> None:
    split = measuring.shards_of(source, work)
    one_copy = planes_bytes(split)
    with tempfile.TemporaryDirectory() as folder:
        decodes = decodes_per_frame(split, 4, 3, frame_cache_dir=folder)
        held = sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())
        report("four ranks, three epochs together: decodes per frame", sum(decodes))
        report("  copies of the planes that they hold", held / one_copy)
        report(
            "  a second run with that frame_cache_dir",
            decodes_per_frame(split, 4, 1, frame_cache_dir=folder)[0],
        )
    for label, room in (("room for half", one_copy // 2), ("no room", 0)):
        for budget in ("2GiB", "256MiB"):
            later = decodes_per_frame(split, 1, 2, frame_cache_bytes=room, decoded_bytes=budget)[1]
            report(f"{label}, decoded_bytes={budget}, second epoch: decodes per frame", later)


if __name__ == "__main__":
    main()
