"""`verify`: check every stored byte, and optionally every frame against the source."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from tqdm import tqdm

from playshards.shard_tools.commands.source_check import SourceCheck
from playshards.shard_tools.conversion.backends import Workers, workers
from playshards.shard_tools.editing.new_episodes import APPENDED, added_fields
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.sources.choices import ROLES, remembered
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location, shown
from playshards.shard_tools.writing.publishing import current_files, growing_files, has_grown, published_fault

_WHY_THEY_DIFFER = (
    "If the source is unchanged, an earlier release may have paired steps with the wrong frames, swapped red "
    "and blue, or misread a field. Convert it again, into a new folder or with --overwrite."
)


class Faults(list[str]):
    """What `verify` found wrong, and the limits of what it checked.

    Attributes:
        gaps: Data that only one side holds, or that was changed on request. The shards are then no full copy.
        notes: Remarks on the rest, such as the source's files that are not frames.
    """

    def __init__(self) -> None:
        self.gaps: list[str] = []
        self.notes: list[str] = []


def verify(
    dest: Location,
    source: Location | None = None,
    *,
    npz_layout: str = "auto",
    jobs: int = 1,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Faults:
    """Check every file's checksum and, given the source, compare every stored frame with it.

    Args:
        dest: A split, or a folder of splits. It may be an fsspec URL.
        source: What was converted or appended.
        npz_layout: As it was given to `convert`.
        jobs: The number of processes.
        storage_options: Passed to fsspec for `dest`.
        progress: Show progress bars.

    Returns:
        A list of faults, each naming its file, which is empty if all is well. Read its `gaps` before you
        delete a source: they name what the conversion was asked to leave out or to change.

    Raises:
        ShardError: The source cannot be read, or has other fields.

    Example:
        faults = verify("shards", "recordings")
        assert not faults and not faults.gaps
    """
    if jobs < 1:
        raise ValueError(f"jobs={jobs} must be at least 1")
    if source is None and npz_layout != "auto":
        raise ValueError(f"npz_layout={npz_layout!r} describes a source, but none was given")
    faults = Faults()
    splits: list[Split] = []
    locations = split_locations(dest, storage_options)
    for location in locations:
        try:
            splits.append(Split(location, storage_options=storage_options))
        except ShardError as error:
            faults.append(str(error))
    origins, alone = [], locations == [dest]
    if source is not None and splits:
        origins = _splits_as_converted(source, splits[0], npz_layout)
    if len(splits) == len(locations):
        converted = {split.manifest.split for split in splits}
        lacking = [origin.name for origin in origins if origin.subfolder and origin.name not in converted]
        (faults.gaps if alone else faults).extend(f"{shown(dest)} lacks the split {name}" for name in lacking)
    with workers("local", jobs) as pool:
        for split in splits:
            folder = Destination(split.store.location, storage_options)
            damaged = _damaged_files(split, folder, pool, progress)
            faults += damaged
            faults.notes += [
                f"{folder.where(file.name)} ends with an episode that is not committed, which was not checked"
                for file in growing_files(split.manifest)
                if has_grown(folder, file)
            ]
            origin = _origin_of(split, origins, alone)
            if source is not None and not origin:
                faults.append(f"{shown(source)} has no split named {split.manifest.split} to compare with")
            elif origin and damaged:
                faults.gaps.append(f"{folder.where('')} is damaged, so it was not compared with the source")
            elif origin:
                check = SourceCheck(split, origin, pool, progress)
                faults += (differing := check.faults())
                faults.notes += [_WHY_THEY_DIFFER] * bool(differing)
                faults.gaps += check.gaps()
                faults.notes += check.notes()
    return faults


def _splits_as_converted(source: Location, split: Split, npz_layout: str) -> list[SourceSplit]:
    manifest = split.manifest
    fields = [field for field in manifest.fields if field.name not in added_fields(manifest)]
    choices = remembered(manifest, same_source=not manifest.extras.get(APPENDED))
    choices = {name: value for name, value in choices.items() if name not in ROLES}
    choices["resized"] = [field.name for field in fields if len(field.shape) > 1]
    return find_splits(source, [field.name for field in fields], npz_layout=npz_layout, choices=choices)


def _origin_of(split: Split, origins: list[SourceSplit], alone: bool) -> SourceSplit | None:
    """The source split of the same name. One split on either side match whatever they are called."""
    matching = (o for o in origins if o.name == split.manifest.split or (alone and not o.subfolder))
    return next(matching, None)


def _damaged_files(split: Split, folder: Destination, pool: Workers, progress: bool) -> list[str]:
    files, growing = [*current_files(split.manifest), *split.manifest.shards], growing_files(split.manifest)
    checks = (partial(published_fault, folder, file, growing.get(file)) for file in files)
    results = tqdm(
        pool.run(checks), f"verifying {split.manifest.split}", len(files), unit="file", disable=not progress
    )
    return [fault for _, fault in sorted(results) if fault]
