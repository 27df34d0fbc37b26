"""`verify`: check every stored byte, and optionally every frame against the source."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
from tqdm import tqdm

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.backends import workers
from playshards.shard_tools.conversion.plan import make_plan
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.field_reader import FrameRequest
from playshards.shard_tools.format.manifest import Shard
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.sources.source import FrameSource, SourceSplit
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.storage.store import Location, Store

_STEP = 32  # frames decoded at once


def verify(
    dest: Location,
    source: Location | None = None,
    *,
    jobs: int = 1,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> list[str]:
    """Every fault of a split, or of a folder of splits, each naming its file. Empty if all is well."""
    faults: list[str] = []
    splits: list[Split] = []
    locations = split_locations(dest, storage_options)
    for location in locations:
        try:
            splits.append(Split(location, storage_options=storage_options))
        except ShardError as error:
            faults.append(str(error))
    origins = find_splits(source, list(splits[0].fields)) if source is not None and splits else []
    if locations != [dest] and len(splits) == len(locations):
        converted = {split.manifest.split for split in splits}
        faults += [
            f"{dest} lacks the split {o.name}" for o in origins if o.subfolder and o.name not in converted
        ]
    with workers("local", jobs) as pool:
        for split in splits:
            shards = split.manifest.shards
            damaged = list(filter(None, map(split.store.fault, split.manifest.small_files())))
            faults += damaged
            checks: Iterable[Callable[[], list[str]]] = (
                partial(_check, split.store, shard) for shard in shards
            )
            origin = _origin_of(split, origins, alone=locations == [dest])
            if origins and not origin:
                faults.append(f"{source} has no split named {split.manifest.split} to compare with")
            if origin and not damaged:
                faults += _metadata_faults(split, origin)
                checks = (_comparison(split, number, origin.frames) for number in range(len(shards)))
            label = f"verifying {split.manifest.split}"
            results = tqdm(pool.run(checks), label, len(shards), unit="shard", disable=not progress)
            faults += [fault for _, found in sorted(results) for fault in found]
    return faults


def _origin_of(split: Split, origins: list[SourceSplit], alone: bool) -> SourceSplit | None:
    """The source split of the same name. One split on either side match whatever they are called."""
    matching = (o for o in origins if o.name == split.manifest.split or (alone and not o.subfolder))
    return next(matching, None)


def _metadata_faults(split: Split, source: SourceSplit) -> Iterator[str]:
    manifest = split.manifest
    if source.frames.fields != manifest.fields:
        raise ShardError(
            f"{source.where} has the fields {listed(source.frames.fields)}, not {listed(manifest.fields)}"
        )
    plan = make_plan(source, manifest.profile, language_only=False)
    episodes, annotations, _ = plan.outcome(manifest.bad_frames)
    same = {
        "the episodes": np.array_equal(episodes, split.episodes),
        "the scene ranges": source.scenes == manifest.scenes,
        **{name: split.side_file(name) == content for name, content in source.side_files.items()},
    }
    for name, found in annotations.items():
        entry = manifest.annotations.get(name)
        same[name] = entry is not None and found.agrees_with(entry)
    return (f"{split.store.where('')} and {source.where} differ in {name}" for name in same if not same[name])


def _check(store: Store, shard: Shard) -> list[str]:
    return list(filter(None, [store.fault(shard)]))


def _comparison(split: Split, number: int, source: FrameSource) -> Callable[[], list[str]]:
    """One shard's task. Its reads are planned here, so that no worker loads the indexes."""
    clips = split.clips.ranges[split.clips.shards == number]
    ids = ranges.frame_ids(clips)
    steps = split.clips.rows(np.pad(ids, (0, -len(ids) % _STEP), "edge")).reshape(-1, _STEP)
    reads = {name: split.reader(name).request(steps) for name in split.fields} if len(ids) else {}
    return partial(_compare, split.store, split.manifest.shards[number], ids, reads, source.part(clips))


def _compare(
    store: Store, shard: Shard, ids: np.ndarray, reads: dict[str, FrameRequest], source: FrameSource
) -> list[str]:
    @lru_cache(1)
    def stored(step: int) -> dict[str, np.ndarray]:
        return {name: read.result(slice(step, step + 1))[0] for name, read in reads.items()}

    if faults := _check(store, shard):
        return faults
    for frame_id, frame in source.frames():
        if isinstance(frame, ShardError):
            faults.append(str(frame))
            continue
        step, row = divmod(int(np.searchsorted(ids, frame_id)), _STEP)
        if names := [name for name in frame if frame[name].tobytes() != stored(step)[name][row].tobytes()]:
            faults.append(
                f"{store.where(shard.name)}: frame {frame_id} differs from the source in {listed(names)}"
            )
    return list(dict.fromkeys(faults))
