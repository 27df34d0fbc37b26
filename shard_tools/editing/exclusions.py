"""Excluding frames of a finished split from training, and undoing that. No shard is touched."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.exclusion_table import Exclusion, add_exclusions
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.writing.ownership import Ownership
from playshards.shard_tools.writing.publishing import editing, publish_edit


def exclude(
    location: Location,
    exclusions: Iterable[Exclusion],
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Exclusion]:
    """Keep frames out of every window, statistic and export. The frames stay stored.

    Args:
        location: The split's folder, or an fsspec URL.
        exclusions: An `Exclusion`, or a tuple of its values, for each run of frames.
        storage_options: Passed to fsspec.

    Returns:
        The exclusions that the split did not have yet.

    Raises:
        ShardError: There is no such field, or the frames lie outside the split's episodes.

    Example:
        first, last = Split("shards/training").episodes[0]
        exclude("shards/training", [Exclusion(None, first, last, "the cup fell over")])
    """
    with editing(location, storage_options) as (ownership, split):
        known = set(split.exclusions)
        new = [row for row in _checked(exclusions, split) if row not in known]
        if new:
            _publish(ownership, split, [*split.exclusions, *new])
    return new


def restore(
    location: Location,
    exclusions: Iterable[Exclusion] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Exclusion]:
    """Let excluded frames be trained on again.

    Args:
        location: The split's folder, or an fsspec URL.
        exclusions: The frames to restore, by default all. They may be any part of what was excluded, and
            their causes do not matter. One whose field is None restores its frames in every field. One that
            names a field undoes only exclusions that name it.
        storage_options: Passed to fsspec.

    Returns:
        The exclusions, or parts of them, that were undone.

    Raises:
        ShardError: There is no such field, or the frames lie outside the split's episodes.

    Example:
        restore("shards/training")
    """
    with editing(location, storage_options) as (ownership, split):
        table = split.manifest.exclusions
        if exclusions is None and table and split.store.fault(table):  # the way out of a damaged table
            _publish(ownership, split, [])
            return []
        kept: list[Exclusion] = []
        undone = list(split.exclusions)
        if exclusions is not None:
            kept, undone = _divided(split.exclusions, _checked(exclusions, split))
        if undone:
            _publish(ownership, split, kept)
    return undone


def _divided(rows: list[Exclusion], wanted: list[Exclusion]) -> tuple[list[Exclusion], list[Exclusion]]:
    """The parts of `rows` outside the `wanted` frames, and the parts inside them."""
    wanted_frames = {}
    for field in {row.field for row in rows}:
        spans = [(each.first, each.last) for each in wanted if each.field in (None, field)]
        wanted_frames[field] = ranges.union(ranges.as_ranges(spans))
    outside = []
    inside = []
    for row in rows:
        overlap = ranges.intersect(row.span, wanted_frames[row.field])
        inside += row.over(overlap)
        outside += row.over(ranges.subtract(row.span, overlap))
    return outside, inside


def _checked(exclusions: Iterable[Exclusion], split: Split) -> list[Exclusion]:
    """Each exclusion once, with Python's own numbers."""
    lowest = int(split.episodes.min())
    highest = int(split.episodes.max())
    rows: list[Exclusion] = []
    for given in exclusions:
        if not isinstance(given, tuple | list) or len(given) not in (3, 4):
            raise ValueError(f"{given!r} is not an Exclusion(field, first, last, cause). Give a list.")
        field, first, last, cause = Exclusion(*given)
        if not (isinstance(first, Integral) and isinstance(last, Integral) and first <= last):
            raise ValueError(f"{given!r} must have whole frame ids, of which the first is not above the last")
        if field is not None:
            split.field(field)
        if first < lowest or last > highest:
            raise ShardError(
                f"{split.store.where('')} has the frames {lowest} to {highest}, and not {first} to {last}"
            )
        rows.append(Exclusion(field, int(first), int(last), str(cause)))
    return list(dict.fromkeys(rows))


def _publish(ownership: Ownership, split: Split, exclusions: list[Exclusion]) -> None:
    files: Files = {}
    manifest = replace(split.manifest, exclusions=add_exclusions(files, exclusions))
    publish_edit(ownership, manifest, files)
