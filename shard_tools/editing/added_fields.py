"""`add_field`: a computed field, in tars of its own beside the existing ones."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from playshards.shard_tools import ranges
from playshards.shard_tools.editing.new_episodes import default_of, extended_manifest, with_default
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.fields import Field, Frame, check_fields, check_frame, fields_of
from playshards.shard_tools.format.contents import Contents, ShardRecord
from playshards.shard_tools.format.manifest import Manifest, added_shard_name
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.format.tables import Files
from playshards.shard_tools.sources.npz.npy_format import native
from playshards.shard_tools.storage.locations import Location
from playshards.shard_tools.writing.ownership import Ownership, listed_names
from playshards.shard_tools.writing.publishing import editing, publish_edit
from playshards.shard_tools.writing.shard_file import CLIP_FRAMES, ShardFile

Compute = Callable[[Split, np.ndarray], ArrayLike]
RowsOf = Callable[[np.ndarray], ArrayLike]  # from frame ids to a row for each


def add_field(
    folder: Location,
    name: str,
    compute: Compute,
    *,
    replace: bool = False,
    default: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> None:
    """Add a computed field, such as a value or an embedding, and leave the existing tars untouched.

    A split gains the field in one step at the end, so an error or a kill leaves it as it was. A `Split`
    that is open keeps the dataset as it opened it.

    Args:
        folder: A split, or a folder of splits, each of which gets the field. It may be an fsspec URL.
        name: The new field's name.
        compute: Called in this process with the open `Split` and up to 256 consecutive int64 frame ids,
            in rising order. It returns an array with a row for each id, always of one shape and dtype.
        replace: Compute a field anew that `add_field` had added.
        default: The number that the field has in episodes that are recorded or appended later without it.
            If it was never given, that is 0.
        storage_options: Passed to fsspec.
        progress: Show a progress bar.

    Raises:
        ShardError: The name is taken, or `compute` returns rows that do not fit.

    Example:
        add_field("shards", "speed", lambda split, ids: np.linalg.norm(split.read("actions", ids), axis=1))
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"name={name!r} must be a field's name")
    if default is not None and not (np.ndim(default) == 0 and np.asarray(default).dtype.kind in "biuf"):
        raise ValueError(f"default={default!r} must be one number")
    wanting = []
    having = []
    for location in split_locations(folder, storage_options):
        split = Split(location, storage_options=storage_options)
        has = f"{split.store.where('')} has the field {name!r}"
        if name in split.fields and name not in split.manifest.added_fields:
            raise ShardError(f"{has} from its source. Choose another name.")
        if name in split.fields and not replace:
            having.append(f"{has}. Pass replace=True to compute it anew.")
        else:
            wanting.append(location)
    if not wanting:
        raise ShardError(having[0])
    for message in having:  # an earlier call was killed between two splits
        warnings.warn(message, stacklevel=2)
    for location in wanting:
        with editing(location, storage_options) as (ownership, split):
            try:
                _add(ownership, split, name, compute, default, progress)
            except BaseException:
                with suppress(ShardError):
                    ownership.release()
                raise


def _add(
    ownership: Ownership, split: Split, name: str, compute: Compute, default: Any, progress: bool
) -> None:
    contents = Contents.of(split)
    files = Files()
    if name in split.fields:
        contents.remove_field(name)
    manifest = extended_manifest(split, contents, files, ranges.as_ranges([]), {}, {})
    clips = [split.clips.ranges[split.clips.shards == n] for n in range(len(manifest.frame_shards))]
    field, records = write_field(ownership, manifest, clips, name, partial(compute, split), progress)
    if default is None:
        default = default_of(manifest, name)
    default = np.asarray(default).item()
    with np.errstate(invalid="ignore"):
        if field.dtype.kind in "biu" and np.array(default).astype(field.dtype) != default:
            raise ShardError(f"default={default!r} does not fit {field}")
    manifest = contents.with_field(manifest, files, field, records)
    publish_edit(ownership, with_default(manifest, name, default), files)


def write_field(
    ownership: Ownership, manifest: Manifest, clips: list[np.ndarray], name: str, rows: RowsOf, progress: bool
) -> tuple[Field, list[ShardRecord]]:
    """Write a tar with the field for the clips of each shard."""
    spans = np.concatenate(clips)
    records = []
    with tqdm(desc=f"computing {name}", total=int(ranges.lengths(spans).sum()), disable=not progress) as bar:
        frames = _computed(spans, name, rows, bar)
        (field,) = fields_of(first := next(frames), "the result of compute")
        check_fields([*manifest.fields, field], f"with {name!r}, {ownership.destination.where('')}")
        names = _free_names(ownership, manifest, len(clips))
        frames = chain([first], frames)
        ownership.claim(names)
        for tar, own in zip(names, clips):
            with ownership.destination.draft(tar) as (file, commit):
                shard = ShardFile(file, tar, [field], manifest.profile)
                for begin, end in own.tolist():
                    for frame_id, frame in zip(range(begin, end + 1), frames):
                        check_frame(frame, [field], f"the result of compute for frame {frame_id}")
                        shard.add(frame_id, frame)
                    shard.end_clip()
                records.append(shard.finish())
                commit()
    return field, records


def _computed(clips: np.ndarray, name: str, compute: RowsOf, bar: tqdm) -> Iterator[Frame]:
    for first, last in clips.tolist():
        for begin in range(first, last + 1, CLIP_FRAMES):
            end = min(last + 1, begin + CLIP_FRAMES)
            rows = native(np.asarray(compute(np.arange(begin, end))))
            if rows.shape[:1] != (end - begin,):
                raise ShardError(
                    f"compute returned the shape {rows.shape} for frames {begin}-{end - 1}, "
                    f"but must return a row for each of the {end - begin}"
                )
            yield from ({name: rows[row, ...]} for row in range(len(rows)))
            bar.update(len(rows))


def _free_names(ownership: Ownership, manifest: Manifest, shards: int) -> list[str]:
    foreign = set(ownership.destination.names()) - ownership.names
    used = listed_names(ownership.manifest) | listed_names(manifest) | foreign
    choices = ([added_shard_name(c, n) for n in range(shards)] for c in count(len(manifest.fields)))
    return next(filter(used.isdisjoint, choices))
