"""From any source to its shards, which are converted into a cache on first use.

An *entry* of the cache holds a source as it was at one time, and never changes. When the source does, or
other episodes are wanted, a new entry takes over the tars that still hold, through hard links. The old one
is removed once no job uses it.
"""

import fcntl
import json
import math
import os
import re
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from playshards.shard_tools.conversion.backends import workers
from playshards.shard_tools.conversion.cache_source import is_lerobot_folder, is_source, prefix_of, stamp_of
from playshards.shard_tools.conversion.cache_update import (
    WORK_PATTERNS,
    SplitUpdate,
    plan_updates,
    records_name,
    stored_shards,
)
from playshards.shard_tools.conversion.plan import SKIP_HINT
from playshards.shard_tools.conversion.report import notes_on
from playshards.shard_tools.errors import MALFORMED, ShardError
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.sizes import describe_size
from playshards.shard_tools.sources import hub
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.sources.table import find_splits
from playshards.shard_tools.storage import kept
from playshards.shard_tools.storage.destination import Destination
from playshards.shard_tools.storage.locations import Location, absolute_path, local_path, shown
from playshards.shard_tools.writing.ownership import listed_names

_RECORD = "source.json"
_UNFINISHED = ".unfinished"
# Notes on what the loaders see to by themselves.
_OF_NO_CONCERN = re.compile(r"last step|step shorter|not chosen$|^not carried over: .*meta/\w*stats\.json")
_BAD_FRAMES_HINT = (
    "Fix the source, choose the episodes without it, or run `playshards convert --skip-bad-frames` "
    "and give those shards."
)


@dataclass(frozen=True)
class _Record:
    """What an entry holds."""

    stamp: str  # of the source's files
    episodes: list[int] | None  # the numbers that it answers for, or None for all
    splits: list[str]  # their folders within the entry
    notes: list[str]

    @property
    def breadth(self) -> float:
        return math.inf if self.episodes is None else len(self.episodes)

    def answers(self, stamp: str, episodes: set[int] | None) -> bool:
        if self.stamp != stamp:
            return False
        return self.episodes is None or (episodes is not None and episodes <= set(self.episodes))


def shards_of(
    source: Location,
    cache_dir: Location | None = None,
    jobs: int = 1,
    *,
    episodes: Iterable[int] | None = None,
) -> list[Location]:
    """The shard folder of each split of a source. Shards are returned as they are, and all else is converted.

    Of the processes that share a cache, one converts and the others wait. The folders stay as they are for
    as long as this process lives, whatever happens to the source.

    Args:
        source: Shards, or anything that `convert` reads.
        cache_dir: The cache's folder. By default it is ~/.cache/playshards/converted.
        jobs: The number of processes that convert.
        episodes: The episodes that are needed: LeRobot's own numbers, or else places in each split, from 0.
            The shards may hold others too, and lack those that the source does not have. They are in the
            source's order, and unless they are all there, `manifest.choices["episodes"]` has their numbers.
    """
    wanted = None if episodes is None else {int(number) for number in episodes}
    if hub.is_on_hub(source) and is_source(source):
        source = hub.find_source(source, None, episodes=wanted)
    path = local_path(source)
    if path and not path.exists():
        raise ShardError(f"{path} does not exist")
    if not is_source(source):
        return split_locations(source)

    cache = absolute_path(cache_dir or kept.cache_home() / "converted")
    if path:
        source = path.resolve()
        if cache.resolve().is_relative_to(source):
            raise ValueError(f"the cache {cache} lies in the source {source}: choose another cache folder")
    prefix = cache / prefix_of(source)
    with _one_at_a_time(prefix, source):
        entry, record = _current_entry(source, prefix, wanted, jobs)
        for other in _entries(prefix):
            if other != entry and (old := kept.KeptFolder.at(other)):
                old.remove()

    folders = [entry / name for name in record.splits]
    size = describe_size(sum(Split(folder).manifest.stored_bytes for folder in folders))
    _say("\n  ".join([f"the shards of {shown(source)} lie in {entry}, and take {size}", *record.notes]))
    return list(folders)


def is_cached(location: Location) -> bool:
    """Whether a shard folder lies in the cache, where whatever is added to it will be lost."""
    path = local_path(location)
    if path is None:
        return False
    return any((folder / kept.NOTE).is_file() for folder in path.resolve().parents)


def _current_entry(
    source: Location, prefix: Path, wanted: set[int] | None, jobs: int
) -> tuple[Path, _Record]:
    """An entry with the wanted episodes as the source has them now, which this process then holds."""
    stamp = stamp_of(source)
    records = {entry: record for entry in _entries(prefix) if (record := _read_record(entry))}
    fullest_first = sorted(records.items(), key=lambda item: item[1].breadth, reverse=True)
    for entry, record in fullest_first:
        if record.answers(stamp, wanted) and _is_intact(entry, record) and kept.hold(entry):
            return entry, record
    return _new_entry(source, prefix, stamp, wanted, records, jobs)


def _new_entry(
    source: Location,
    prefix: Path,
    stamp: str,
    wanted: set[int] | None,
    earlier: dict[Path, _Record],
    jobs: int,
) -> tuple[Path, _Record]:
    stored = [
        shard
        for entry, record in earlier.items()
        for name in record.splits
        for shard in stored_shards(entry / name)
    ]
    if stored:
        _say(f"bringing the shards of {shown(source)} up to date")
    else:
        _say(f"converting {shown(source)}")
    try:
        with workers("local", jobs, progress=True) as pool:
            updates = plan_updates(_survey(source, wanted, earlier.values()), wanted, stored, pool)
            # The same work gets the same folder, so that it goes on after a kill.
            work = checksum_of([stamp, *(update.identity for update in updates)])
            draft = Path(f"{prefix}{work:08x}{_UNFINISHED}")
            side_files = [name for update in updates for name in update.plan.source.side_files]
            patterns = [*WORK_PATTERNS, _RECORD, *map(re.escape, side_files)]
            kept.keep(
                draft, "unfinished shards", shown(source), [f"(.*/)?({pattern})" for pattern in patterns]
            )
            try:
                for update in updates:
                    update.run(draft / _folder_of(update), pool)
            except BaseException:
                kept.release(draft)
                raise
    except ShardError as error:
        raise ShardError(str(error).replace(SKIP_HINT, _BAD_FRAMES_HINT)) from None

    record = _record_of(updates, stamp, wanted)
    Destination(draft).write(_RECORD, json.dumps(asdict(record), indent=1).encode())
    entry = draft.rename(f"{prefix}{secrets.token_hex(4)}")
    kept.keep(entry, "converted shards", shown(source), map(re.escape, _file_names(entry, record)))
    kept.release(draft)
    return entry, record


def _survey(source: Location, wanted: set[int] | None, earlier: Iterable[_Record]) -> list[SourceSplit]:
    """The source's splits. Of a LeRobot dataset, only the files of wanted and stored episodes are opened."""
    choices = [wanted, *(record.episodes for record in earlier)]
    if wanted and None not in choices and is_lerobot_folder(source):
        numbers = sorted({number for choice in choices for number in choice or ()})
        with suppress(ShardError):  # some are absent; the whole survey says why
            splits = find_splits(source, choices={"episodes": numbers})
            # The reader counts places, which are LeRobot's numbers unless those have gaps.
            if {number for split in splits for number in split.episode_values["episode_index"]} == set(
                numbers
            ):
                return splits
    return find_splits(source)


def _folder_of(update: SplitUpdate) -> str:
    return Path("shards", update.plan.source.subfolder).as_posix()


def _record_of(updates: list[SplitUpdate], stamp: str, wanted: set[int] | None) -> _Record:
    notes = [note for update in updates for note in notes_on(update.plan.source)]
    notes = [note for note in dict.fromkeys(notes) if not _OF_NO_CONCERN.search(note)]
    episodes = None
    if wanted is not None:
        lacking = {number for update in updates for number in update.lacking}
        held = {number for update in updates for number in update.held}
        episodes = sorted((wanted | held) - lacking)
    return _Record(stamp, episodes, [_folder_of(update) for update in updates if update.held], notes)


def _read_record(entry: Path) -> _Record | None:
    if entry.suffix == _UNFINISHED:
        return None
    try:
        return _Record(**json.loads((entry / _RECORD).read_bytes()))
    except (OSError, *MALFORMED):
        return None


def _file_names(entry: Path, record: _Record) -> Iterator[str]:
    yield _RECORD
    for name in record.splits:
        yield records_name(Path(name)).as_posix()
        for file in sorted(listed_names(Split(entry / name).manifest)):
            yield f"{name}/{file}"


def _is_intact(entry: Path, record: _Record) -> bool:
    """Tables are checked in full. Tars are too large for that, and are judged by their size and time."""
    for name in record.splits:
        try:
            manifest = Split(entry / name).manifest
        except ShardError:
            return False
        if len(stored_shards(entry / name)) != len(manifest.shards):
            return False
        if any(map(Destination(entry / name).fault, manifest.small_files())):
            return False
    return True


def _entries(prefix: Path) -> list[Path]:
    return sorted(path for path in prefix.parent.glob(f"{prefix.name}*") if path.is_dir())


@contextmanager
def _one_at_a_time(prefix: Path, source: Location) -> Iterator[None]:
    """Keep other processes from a source's entries. The lock's file is removed with it."""
    path = Path(f"{prefix}lock")
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = path.open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say(f"waiting for another process, which is looking at or converting {shown(source)}")
                fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            raise ShardError(
                f"cannot lock a file in {path.parent} ({error.strerror}): choose another cache folder"
            ) from None
        if kept.is_still_at(lock.fileno(), path):
            break
        lock.close()
    with lock:
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _say(message: str) -> None:
    """Print once per machine, beside the progress bar."""
    if not int(os.environ.get("LOCAL_RANK") or 0):
        print(f"playshards: {message}", file=sys.stderr, flush=True)
