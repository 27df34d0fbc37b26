"""An RLDS dataset's splits: the files that dataset_info.json promises, and the episodes in them."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.extras import require
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.sources.dataset_folder import dataset_folders, file_name, needed_file, only_folder
from playshards.shard_tools.sources.episode_list import Episode, split_of
from playshards.shard_tools.sources.rlds.episodes import EpisodeReader
from playshards.shard_tools.sources.rlds.features import features_of
from playshards.shard_tools.sources.rlds.records import records
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.tree import reading

T = TypeVar("T")

INFO, FEATURES = "dataset_info.json", "features.json"
_FILE_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


def recognises(source: Source) -> bool:
    return _is_lone_file(source) or bool(dataset_folders(source, _is_dataset))


def find_splits(source: Source) -> list[SourceSplit]:
    if _is_lone_file(source):
        raise ShardError(
            f"{source.location} is a TFRecord file. Give the folder with it, {FEATURES} and {INFO}. "
            "Records without those, such as TF-Agents writes, are not RLDS and cannot be converted."
        )
    browser, folders = source.browser, dataset_folders(source, _is_dataset)
    if any(name.endswith(".tfrecord.spec") for name in browser[folders[0]].files):
        where = browser.tree.where(folders[0])
        raise ShardError(f"{where} holds TF-Agents records, which are not RLDS and cannot be converted")
    root = only_folder(source, folders)
    where = browser.tree.where(root)
    features = _parsed(browser, root + FEATURES, features_of)
    promised = _parsed(browser, root + INFO, _files_by_split)
    require("google_crc32c", "rlds")  # once, and not as a fault of every file
    present = {name: files for name, files in promised.items() if files.keys() & browser[root].files.keys()}
    if not present:
        names = listed((name for files in promised.values() for name in files), 5)
        raise ShardError(f"{where} has none of the files that {INFO} lists: {names}")
    absent = [name for name in promised if name not in present]
    gaps = [f"the split {name} is not carried over: the source has none of its files" for name in absent]
    known = {INFO, FEATURES, *(name for files in present.values() for name in files)}
    reader = EpisodeReader(source, features, where)
    found = {name: _episodes(browser, root, files, reader) for name, files in present.items()}
    if reader.not_carried:
        gaps.append(f"not carried over: {listed(sorted(reader.not_carried))}")
    if reader.varying:
        gaps.append(
            f"not carried over, being absent at times or of varying shape: {listed(sorted(reader.varying))}"
        )
    splits = (
        split_of(
            reader.without_varying(episodes),
            name=name,
            subfolder=check_name(name, browser.tree.where(root + INFO)),
            where=where,
            wanted=None,
            resized=source.resized,
            in_order=True,
            bad_episodes=bad,
            not_carried=browser[root].files.keys() - known,
            notes=[f"{value} is optional, and some episodes lack it" for value in sorted(reader.absent)],
            cut="one for each record",
            last_action_is_valid=False,
        )
        for name, (episodes, bad) in found.items()
    )
    return [replace(split, other_fields=reader.other_fields, gaps=gaps) for split in splits]


def _is_lone_file(source: Source) -> bool:
    """A record starts with a length of 64 bits and a checksum, and then an Example's first tag."""
    return source.head[4:8] == bytes(4) and source.head[12:13] == b"\n" and any(source.head[8:12])


def _is_dataset(browser: Browser, folder: str) -> bool:
    names = browser[folder].files
    has_records = any(".tfrecord" in name for name in names) and not browser[folder].has_npz()
    return has_records or {INFO, FEATURES} <= names.keys()


def _parsed(browser: Browser, name: str, parse: Callable[[Any], T]) -> T:
    where = browser.tree.where(name)
    content = bytes(browser.tree.read(needed_file(browser, name), limits.MANIFEST_BYTES))
    with reading(where):
        try:
            return parse(json.loads(content))
        except (TypeError, AttributeError, IndexError):
            raise ValueError("an entry is not of the type that TensorFlow Datasets writes") from None


def _files_by_split(info: dict[str, Any]) -> dict[str, dict[str, int]]:
    """Each split's files, with the number of episodes in each, or -1 where that entry is no number."""
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise ValueError(f"its episodes are in {kind} files, and only TFRecord files are supported")
    splits: dict[str, dict[str, int]] = {}
    for split in info["splits"]:
        counts, files = split.get("shardLengths", []), splits.setdefault(split["name"], {})
        if len(counts) > limits.RECORD_FILES:
            raise ValueError(f"a split has {len(counts):,} files, above the limit of {limits.RECORD_FILES:,}")
        for number, count in enumerate(counts):
            name = file_name(
                split.get("filepathTemplate", _FILE_NAMES),
                DATASET=info["name"],
                SPLIT=split["name"],
                FILEFORMAT=kind,
                SHARD_INDEX=f"{number:05d}",
                NUM_SHARDS=f"{len(counts):05d}",
                SHARD_X_OF_Y=f"{number:05d}-of-{len(counts):05d}",
            )
            files[name] = int(count) if str(count).isdecimal() else -1
    return splits


def _episodes(
    browser: Browser, root: str, files: dict[str, int], reader: EpisodeReader
) -> tuple[list[Episode], list[str]]:
    """A split's episodes, and a message for those that are missing or cannot be read."""
    episodes, bad, first = [], [], 0
    for name, count in files.items():
        where, found = browser.tree.where(root + name), 0
        try:
            member = needed_file(browser, root + name)
            with browser.tree.open(member) as file:
                for record in records(file, where):
                    try:
                        episodes.append(
                            reader.episode(file, member, record, f"{where} (episode {first + found})")
                        )
                    except ShardError as error:
                        bad.append(str(error))
                    found += 1
            if count not in (found, -1):
                raise ShardError(f"{where} has {counted(found, 'episode')}, but {INFO} lists {count:,}")
        except ShardError as error:
            start, last = first + found, first + count - 1
            lost = f"episodes {start}-{last}" if start < last else f"episode {start}"
            bad.append(f"{lost}: {error}" if found < count else str(error))
        first += max(count, found)
    return episodes, bad
