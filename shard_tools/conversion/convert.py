"""`convert`: a whole source to shard folders."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.lossless import check_profile
from playshards.shard_tools.codecs.table import stored_fields
from playshards.shard_tools.conversion.appending import SplitAppend
from playshards.shard_tools.conversion.backends import BACKENDS, workers
from playshards.shard_tools.conversion.plan import (
    SKIP_HINT,
    annotated_frames,
    chosen_episodes,
    faults_of,
    make_plan,
)
from playshards.shard_tools.conversion.report import SplitReport, condensed
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.conversion.split_conversion import SplitConversion
from playshards.shard_tools.editing.new_episodes import APPENDED, fields_to_append
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.format.split import split_locations
from playshards.shard_tools.sources.choices import ROLES, remembered
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location, join, local_path, shown
from playshards.shard_tools.writing.ownership import find_manifest


def convert(
    source: Location,
    dest: Location,
    *,
    fields: Sequence[str] | None = None,
    episodes: str | Iterable[int] | None = None,
    codec: Mapping[str, str] | None = None,
    resize: Mapping[str, str | tuple[int, int]] | None = None,
    profile: str | None = None,
    npz_layout: str = "auto",
    cameras: Sequence[str] | None = None,
    state: Sequence[str] | None = None,
    action: Sequence[str] | None = None,
    sentences: str | None = None,
    channels: Mapping[str, str] | None = None,
    jobs: int = 1,
    part: tuple[int, int] = (0, 1),
    backend: str = "local",
    language_only: bool = False,
    skip_bad_frames: bool = False,
    overwrite: bool = False,
    append: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> list[SplitReport]:
    """Convert a dataset to shards, or carry on with, repair, replace or extend an earlier conversion.

    The keywords are the flags of `playshards convert`. No file that playshards did not write is touched.

    Args:
        source: A folder, file or archive. Its format is recognised from its content.
        dest: A folder or an fsspec URL. It gets a folder for each split, or is the split itself.
        fields: The fields to keep. By default all.
        episodes: The episodes to keep, counted from 0 in the source's one split: a list, or "0,3,5-9".
        codec: For each field named, "lossless", "jpeg", "jpeg:QUALITY" or "source". Cameras that are
            compressed already default to "source", and all else to "lossless".
        resize: For each camera named, its new (height, width), or "HxW".
        profile: "fast", the default, or "small". Both are lossless.
        npz_layout: "auto" cuts npz files at the resets that they mark, "whole" takes each file as one
            episode, and "stacked" reads arrays as (episodes, time, ...).
        cameras, state, action: The fields that windows hold in each role by default; an empty list for none.
            The dataset remembers them, and converting again with others rewrites no shard.
        sentences: The name of the text that holds the sentences, or "" for none.
        channels: For each camera named, the source's order, "rgb" or "bgr". Windows get RGB.
        jobs: The number of processes. Above 1 they are spawned, so a script must call this under
            `if __name__ == "__main__"`.
        part: (I, N) does share I of N, counted from 0. The last part to finish publishes the dataset.
        backend: "local", or "ray" for the cluster at RAY_ADDRESS.
        language_only: Keep only the annotated frames.
        skip_bad_frames: Convert around missing or unreadable frames, and list them.
        overwrite: Replace a conversion of other data or options. It stays whole until the new one is. One
            that was recorded into or appended to is replaced only if the source has all its episodes.
        append: Add the source's episodes that `dest` does not hold yet, stored as its own are.
        storage_options: Passed to fsspec for `dest`.
        progress: Show progress bars.

    Returns:
        A report for each split. Its `notes` and `left_out` name whatever was not carried over.

    Raises:
        ShardError: The source is at fault, or `dest` holds something else or cannot be written.
        ValueError: An argument is wrong, or two cannot be combined.

    Example:
        convert("recordings", "shards", codec={"rgb_static": "jpeg:90"})
    """
    index, parts = part
    check_profile(profile or "fast")
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} must be one of {BACKENDS}")
    if not 0 <= index < parts:
        raise ValueError(f"part {index}/{parts} does not exist: parts count from 0 to N-1")
    if jobs < 1:
        raise ValueError(f"jobs={jobs} must be at least 1")
    if backend == "ray" and jobs > 1:
        warnings.warn(f"jobs={jobs} has no effect on Ray, which uses the whole cluster", stacklevel=2)
    if isinstance(fields, str) or (fields is not None and not fields):
        raise ValueError(f"fields={fields!r} must be a list of one or more names")
    if (overwrite or append) and parts > 1:
        raise ValueError(f"{'append' if append else 'overwrite'} cannot be shared between parts: run one job")
    if append and (overwrite or language_only):
        raise ValueError(f"append cannot be combined with {'overwrite' if overwrite else 'language_only'}")

    if isinstance(episodes, str):
        episodes = chosen_episodes(episodes, limits.EPISODES, "a split").tolist()
    choices = {
        "episodes": episodes,
        "cameras": cameras,
        "state": state,
        "action": action,
        "sentences": sentences,
        "channels": channels,
    }
    choices = {name: value for name, value in choices.items() if value is not None}
    top = Destination(dest, storage_options)
    held = [Destination(location, storage_options) for location in split_locations(dest, storage_options)]
    _check_is_another_folder(source, [top, *held])
    earlier = None if overwrite else find_manifest(held[0])
    resized = {*(resize or ()), *(f.name for f in (earlier.fields if earlier else ()) if f.resized_from)}
    known = remembered(earlier) | choices | {"resized": sorted(resized)}
    splits = find_splits(source, fields, npz_layout=npz_layout, choices=known)
    if language_only := language_only or any(split.language_only for split in splits):
        if append:
            raise ShardError(f"{shown(source)} is language-only, so it has no whole episodes to append")
        splits = [split.needing(annotated_frames(split)) for split in splits]
    if not skip_bad_frames and (faults := [fault for split in splits for fault in faults_of(split)]):
        raise ShardError("\n".join([*condensed(faults), SKIP_HINT]))
    if splits[0].subfolder and top.exists(MANIFEST):
        raise ShardError(
            f"{shown(dest)} is one split's shard folder, but the source has splits. Give another destination."
        )

    plans = []
    for split in splits:
        destination = Destination(join(dest, split.subfolder), storage_options)
        earlier = None if overwrite or language_only else find_manifest(destination)
        if earlier := earlier if earlier and (append or earlier.extras.get(APPENDED)) else None:
            if profile not in (None, earlier.profile):
                raise ShardError(f"{destination.where('')} has the profile {earlier.profile}, not {profile}")
            stored = fields_to_append(earlier, split.frames.fields, codec, resize)
        else:
            stored = stored_fields(split.frames.fields, codec, resize)
        plan = make_plan(split, stored, earlier.profile if earlier else profile or "fast", language_only)
        plans.append((plan, destination, earlier))
    shards = sum(len(plan.shards) for plan, _, _ in plans)
    roles = [r for r in ROLES if r in choices]
    with workers(backend, min(jobs, -(-shards // parts)), progress) as pool:
        inspected: list[SplitAppend | SplitConversion] = []  # all, before any is written to
        for plan, destination, earlier in plans:
            own = list(range(index % parts, len(plan.shards), parts))
            index -= len(plan.shards)
            job = ShardBuilder(plan, destination, pool, own, parts == 1, skip_bad_frames)
            inspected.append(
                SplitAppend(job, roles, append) if earlier else SplitConversion(job, overwrite, roles)
            )
        reports = [job.run() for job in inspected]
    others = {folder.where("")[:-1] for folder in held if folder.exists(MANIFEST)}
    for other in sorted(others - {report.destination for report in reports}):
        reports[-1].notes.append(f"{other} is not in this source, and was left as it is")
    return reports


def _check_is_another_folder(source: Location, folders: list[Destination]) -> None:
    given = path.resolve() if (path := local_path(source)) else source
    places = [each.folder.resolve() if each.folder else each.location for each in folders]
    if given in places and any(folder.exists(MANIFEST) for folder in folders):
        raise ShardError(f"{shown(source)} cannot be converted into itself. Give another destination.")
