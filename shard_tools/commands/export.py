"""`export`: a dataset as LeRobot v3.0, or its annotations in CALVIN's layout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click

from playshards.shard_tools import limits
from playshards.shard_tools.commands.episode_numbers import EpisodeNumbers
from playshards.shard_tools.commands.export_contents import ExportContents
from playshards.shard_tools.commands.lerobot_export import LeRobotExport
from playshards.shard_tools.commands.opening import open_splits
from playshards.shard_tools.conversion.cache import is_cached
from playshards.shard_tools.conversion.cache_source import is_source
from playshards.shard_tools.conversion.plan import chosen_episodes
from playshards.shard_tools.conversion.report import left_out_lines
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format import calvin_files
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import is_url

_RECORD = "unfinished-export.txt"  # lists the files that a running or killed export has begun


@click.command("export")
@click.argument("dataset")
@click.argument("out")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["calvin", "lerobot"]),
    default="calvin",
    help="A whole LeRobot v3.0 dataset, or CALVIN's annotations, goals and ranges without the frames.",
)
@click.option("--episodes", metavar="0,3,5-9", help="Only these episodes, counted from 0.")
@click.option("--fps", type=click.FloatRange(0.01, 1e4), help="Steps per second. [default: the dataset's]")
@click.option("--video", is_flag=True, help="Encode cameras of pictures as video, which is small but lossy.")
def export_command(
    dataset: str, out: str, kind: str, episodes: str | None, fps: float | None, video: bool
) -> None:
    """Write a dataset for other tools, into the local folder OUT.

    DATASET is a folder of shards, or any source that `convert` reads.
    """
    if is_url(out):
        raise click.BadParameter("OUT must be a local folder")
    if kind == "calvin" and (episodes is not None or fps or video):
        raise click.BadParameter("--episodes, --fps and --video need --format lerobot")
    numbers = None
    if episodes is not None:
        numbers = chosen_episodes(episodes, limits.EPISODES, "a split").tolist()
    opened = open_splits(dataset, limits.available_cores(), numbers)
    if numbers is None:
        _check_whole(opened)
    elif is_source(dataset):  # the cache may hold other splits from earlier runs
        opened = [split for split in opened if EpisodeNumbers(split).has_any(numbers)] or opened[:1]
    splits = {Path(split.store.where("")).name: split for split in opened}
    if kind == "calvin":
        _export_calvin(
            splits, Path(out), in_folders=not is_source(dataset) and split_locations(dataset) != [dataset]
        )
        return
    if episodes is not None and len(splits) > 1:
        raise ShardError(f"--episodes counts within one split: give the shards of one of {listed(splits)}")
    # LeRobot trains on all of a dataset, so each split must be one of its own.
    exports = {}
    for name, split in splits.items():
        folder = f"{name}/" if len(splits) > 1 else ""
        exports[folder] = LeRobotExport(ExportContents(split, numbers, fps, video))
    with _claimed(Path(out)) as new_file:
        infos = [export.write(partial(new_file, folder)) for folder, export in exports.items()]
        for folder, info in zip(exports, infos):  # without it, nothing takes the folder for a dataset
            info.rename(new_file(folder, "meta/info.json"))
    for folder, export in exports.items():
        click.echo(f"wrote {Path(out, folder)}: " + "\n  ".join(export.summary()))


def _check_whole(splits: list[Split]) -> None:
    """The cache gets by without the episodes that a source lacks, but an export must not do so unasked."""
    absent = [
        entry for split in splits if is_cached(split.store.location) for entry in split.manifest.left_out
    ]
    if absent:
        advice = "Fix the source, or choose the other episodes with --episodes."
        raise ShardError("\n".join([*left_out_lines(absent), advice]))


def _export_calvin(splits: dict[str, Split], out: Path, in_folders: bool) -> None:
    for name, split in splits.items():
        folder = out / name if in_folders or len(splits) > 1 else out
        calvin_files.export(split, folder)
        click.echo(f"wrote {folder}")
        if split.exclusions:
            click.echo("  these files have no place for exclusions, and still list the excluded frames")


@contextmanager
def _claimed(out: Path) -> Iterator[Callable[[str, str], Path]]:
    """Remove a killed export's files, refuse any others, and give a function that notes each new one."""
    out.mkdir(parents=True, exist_ok=True)
    with Destination(out).locked():
        record = out / _RECORD
        found = {path for path in out.rglob("*") if path.is_symlink() or not path.is_dir()} - {record}
        ours = set()
        if record.exists():
            ours = {out / name for name in record.read_text("utf-8").splitlines()}
        if others := found - ours:
            raise ShardError(f"{out} already holds {listed(sorted(map(str, others)), 3)}. Give a new folder.")
        for path in found:
            path.unlink()
        with record.open("w", encoding="utf-8") as names:

            def new_file(folder: str, name: str) -> Path:
                print(folder + name, file=names, flush=True)
                path = out / folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                return path

            yield new_file
        record.unlink()
