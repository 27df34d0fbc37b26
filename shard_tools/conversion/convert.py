"""`convert`: a whole source to shard folders."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.codecs.lossless import check_profile
from playshards.shard_tools.codecs.table import Size, stored_fields
from playshards.shard_tools.conversion.appending import SplitAppend
from playshards.shard_tools.conversion.backends import BACKENDS, workers
from playshards.shard_tools.conversion.plan import (
    SKIP_HINT,
    Plan,
    annotated_frames,
    chosen_episodes,
    faults_of,
    make_plan,
)
from playshards.shard_tools.conversion.report import SplitReport, condensed, finish
from playshards.shard_tools.conversion.shard_builder import ShardBuilder
from playshards.shard_tools.conversion.split_conversion import SplitConversion
from playshards.shard_tools.editing.new_episodes import APPENDED, fields_to_append
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.manifest import MANIFEST, Manifest
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.format.statement import Statement
from playshards.shard_tools.sources.choices import ROLES, remembered
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location, join, local_path, shown
from playshards.shard_tools.writing.ownership import find_manifest
from playshards.shard_tools.writing.publishing import check_is_not_cached, editing, publish_edit


class _PlannedSplit(NamedTuple):
    plan: Plan
    destination: Destination
    extends: bool  # whether the destination has, or is to get, episodes of several origins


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
    fps: float | None = None,
    relative_actions: bool | None = None,
    pixel_range: Mapping[str, str | Sequence[float]] | None = None,
    jobs: int = 1,
    part: tuple[int, int] = (0, 1),
    backend: str = "local",
    language_only: bool = False,
    skip_bad_frames: bool = False,
    overwrite: bool = False,
    append: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> list[SplitReport]:
    """Convert a dataset to shards, or carry on with, repair, replace or extend an earlier conversion.

    The keywords are the flags of `playshards convert`. No file that playshards did not write is touched.

    Args:
        source: A folder, file or archive, or a folder at an fsspec URL. Its format is recognised from its
            content. To state `fps`, `relative_actions` or `pixel_range` of finished shards, give `dest` here.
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
        fps: The frames a second that were recorded. It describes the data, and resamples nothing.
        relative_actions: True if the action holds deltas, and False if it is absolute. By default its name
            and its values decide, where they can.
        pixel_range: For each camera named, its values for (black, white), or "BLACK:WHITE". By default the
            frames of a float camera decide between 0..1, -1..1 and 0..255.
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
        source_options: Passed to fsspec for `source`.
        progress: Show progress bars.

    Returns:
        A report for each split. Its `notes` and `left_out` name whatever was not carried over.

    Raises:
        ShardError: The source is at fault, or `dest` holds something else or cannot be written.
        ValueError: An argument is wrong, or two cannot be combined.

    Example:
        convert("recordings", "shards", codec={"rgb_static": "jpeg:90"})
    """
    _check_options(fields, profile, backend, jobs, part)
    _check_modes(part, overwrite, append, language_only)
    statement = Statement.checked(fps, relative_actions, pixel_range)
    if isinstance(episodes, str):
        episodes = chosen_episodes(episodes, limits.EPISODES, "a split").tolist()
    choices = _given(
        episodes=episodes, cameras=cameras, state=state, action=action, sentences=sentences, channels=channels
    )
    top = Destination(dest, storage_options)
    held = [Destination(location, storage_options) for location in split_locations(dest, storage_options)]
    check_is_not_cached(held[0])
    if _is_one_of(source, [top, *held]):
        others = choices | _given(fields=fields, codec=codec or None, resize=resize or None, profile=profile)
        modes = overwrite or append or language_only or skip_bad_frames or npz_layout != "auto"
        if others or modes or not statement or not _is_one_of(source, [top]):
            raise ShardError(
                f"{shown(source)} cannot be converted into itself. Give another destination. Only --fps, "
                "--relative-actions, --absolute-actions and --pixel-range work in place."
            )
        return _restate(held, statement)

    earlier = None if overwrite else find_manifest(held[0])
    known = remembered(earlier) | choices | {"resized": _resized_cameras(earlier, resize)}
    splits = find_splits(source, fields, npz_layout=npz_layout, choices=known, storage_options=source_options)
    language_only = language_only or any(split.language_only for split in splits)
    if language_only:
        if append:
            raise ShardError(f"{shown(source)} is language-only, so it has no whole episodes to append")
        splits = [split.needing(annotated_frames(split)) for split in splits]
    if not skip_bad_frames:
        _check_no_faults(splits)
    if splits[0].subfolder and top.exists(MANIFEST):
        raise ShardError(
            f"{shown(dest)} is one split's shard folder, but the source has splits. Give another destination."
        )

    planned = []
    for split in splits:
        destination = Destination(join(dest, split.subfolder), storage_options)
        extended = None if overwrite or language_only else _extended(destination, append)
        if extended:
            plan = _plan_like(extended, split, profile, codec, resize, destination.where(""))
        else:
            stored = stored_fields(split.frames.fields, codec, resize)
            plan = make_plan(split, stored, profile or "fast", language_only)
        planned.append(_PlannedSplit(plan, destination, extended is not None))

    shares = _shares([len(each.plan.shards) for each in planned], part)
    roles = [role for role in ROLES if role in choices]
    with workers(backend, min(jobs, sum(map(len, shares))), progress) as pool:
        inspected: list[SplitAppend | SplitConversion] = []  # all, before any is written to
        for (plan, destination, extends), own in zip(planned, shares):
            job = ShardBuilder(plan, destination, pool, own, part[1] == 1, skip_bad_frames)
            if extends:
                inspected.append(SplitAppend(job, roles, append, statement))
            else:
                inspected.append(SplitConversion(job, overwrite, roles, statement))
        reports = [job.run() for job in inspected]
    finished = {folder.where("")[:-1] for folder in held if folder.exists(MANIFEST)}
    for other in sorted(finished - {report.destination for report in reports}):
        reports[-1].notes.append(f"{other} is not in this source, and was left as it is")
    return reports


def _check_options(
    fields: Sequence[str] | None, profile: str | None, backend: str, jobs: int, part: tuple[int, int]
) -> None:
    check_profile(profile or "fast")
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} must be one of {BACKENDS}")
    index, parts = part
    if not 0 <= index < parts:
        raise ValueError(f"part {index}/{parts} does not exist: parts count from 0 to N-1")
    if jobs < 1:
        raise ValueError(f"jobs={jobs} must be at least 1")
    if backend == "ray" and jobs > 1:
        warnings.warn(f"jobs={jobs} has no effect on Ray, which uses the whole cluster", stacklevel=3)
    if isinstance(fields, str) or (fields is not None and not fields):
        raise ValueError(f"fields={fields!r} must be a list of one or more names")


def _check_modes(part: tuple[int, int], overwrite: bool, append: bool, language_only: bool) -> None:
    if part[1] > 1 and append:
        raise ValueError("append cannot be shared between parts: run one job")
    if part[1] > 1 and overwrite:
        raise ValueError("overwrite cannot be shared between parts: run one job")
    if append and overwrite:
        raise ValueError("append cannot be combined with overwrite")
    if append and language_only:
        raise ValueError("append cannot be combined with language_only")


def _check_no_faults(splits: list[SourceSplit]) -> None:
    faults = [fault for split in splits for fault in faults_of(split)]
    if faults:
        raise ShardError("\n".join([*condensed(faults), SKIP_HINT]))


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _is_one_of(source: Location, folders: list[Destination]) -> bool:
    """Whether the source is one of these folders, and they hold shards."""
    path = local_path(source)
    for each in folders:
        if path and each.folder:
            is_same = path.resolve() == each.folder.resolve()
        else:
            is_same = str(source).rstrip("/") == str(each.location).rstrip("/")
        if is_same:
            locations = split_locations(each.location, each.options)
            return any(Destination(location, each.options).exists(MANIFEST) for location in locations)
    return False


def _restate(folders: list[Destination], statement: Statement) -> list[SplitReport]:
    """Record a statement in finished splits, without their source."""
    for folder in folders:  # refuses before any is changed
        statement.applied(Split.of(folder).manifest, folder.where(""))
    reports = []
    for folder in folders:
        with editing(folder.location, folder.options) as (ownership, split):
            publish_edit(ownership, statement.applied(split.manifest, folder.where("")), {})
        reports.append(finish(SplitReport(folder.where("")[:-1], 0, 0), Split.of(folder)))
    return reports


def _resized_cameras(earlier: Manifest | None, resize: Mapping[str, Size] | None) -> list[str]:
    names = set(resize or ())
    if earlier:
        names |= {field.name for field in earlier.fields if field.resized_from}
    return sorted(names)


def _extended(destination: Destination, append: bool) -> Manifest | None:
    """The destination's manifest, if the split has or is to get episodes of several origins."""
    manifest = find_manifest(destination)
    if manifest and (append or manifest.extras.get(APPENDED)):
        return manifest
    return None


def _plan_like(
    earlier: Manifest,
    split: SourceSplit,
    profile: str | None,
    codec: Mapping[str, str] | None,
    resize: Mapping[str, Size] | None,
    where: str,
) -> Plan:
    """A plan that stores the source as an earlier dataset's own frames are stored."""
    if profile not in (None, earlier.profile):
        raise ShardError(f"{where} has the profile {earlier.profile}, not {profile}")
    stored = fields_to_append(earlier, split.frames.fields, codec, resize)
    return make_plan(split, stored, earlier.profile, language_only=False)


def _shares(shard_counts: list[int], part: tuple[int, int]) -> list[list[int]]:
    """For each split, the numbers of the shards that this part builds.

    They are consecutive, since neighbouring shards often come from one file, which each part has to fetch.
    """
    index, parts = part
    own = np.array_split(np.arange(sum(shard_counts)), parts)[index]
    shares = []
    for count in shard_counts:
        shares.append(own[(own >= 0) & (own < count)].tolist())
        own = own - count
    return shares
