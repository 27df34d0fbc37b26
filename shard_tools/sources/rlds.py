"""RLDS, read without TensorFlow: the files that dataset_info.json promises, with a record per episode."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.extras import require
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.sources.browser import Browser, needed_file, read_json
from playshards.shard_tools.sources.episode_list import Fault, SourceEpisode, Survey
from playshards.shard_tools.sources.rlds_episodes import EpisodeReader, with_pieces
from playshards.shard_tools.sources.source import Source, SourceSplit, file_name
from playshards.shard_tools.sources.tfrecord import features_of, records
from playshards.shard_tools.sources.tree import Piece, reading
from playshards.shard_tools.storage import fetched_files

INFO = "dataset_info.json"
FEATURES = "features.json"
_FILE_NAMES = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"

Counts = dict[str, int | None]  # the episodes that each file should have; None where that entry is no number


class _RecordFile(NamedTuple):
    name: str
    first: int  # the number of its first episode in the split
    episodes: int | None
    is_read_whole: bool = False  # a remote file, of which planning otherwise fetches only small ranges


def find_splits(source: Source) -> list[SourceSplit]:
    browser = source.browser
    root = _dataset_folder(browser)
    if root is None:
        return []
    where = browser.tree.where(root)
    with reading(browser.tree.where(root + FEATURES)):
        features = features_of(read_json(browser, root + FEATURES))
    with reading(browser.tree.where(root + INFO)):
        promised = _files_by_split(read_json(browser, root + INFO))
    require("google_crc32c", "rlds")  # once, and not as a fault of every file
    present = {name: files for name, files in promised.items() if files.keys() & browser[root].files.keys()}
    if not present:
        names = listed((name for files in promised.values() for name in files), 5)
        raise ShardError(f"{where} has none of the files that {INFO} lists: {names}")

    survey = Survey(cuts={"one for each record"}, last_action_valid=False)
    survey.not_carried = set(browser[root].files).difference({INFO, FEATURES}, *present.values())
    for name in promised:
        if name not in present:
            survey.gaps.append(f"the split {name} is not carried over: the source has none of its files")
    reader = EpisodeReader(source, features, survey, where)
    whole = _kept_files(browser, root, present)
    for name, counts in present.items():
        for found in _split_episodes(source, _record_files(root, counts, whole), reader):
            if isinstance(found, Fault):
                survey.faults[name].append(found)
            else:
                survey.episodes[name].append(found)
    reader.finish()
    return [survey.split(source, name, name, check_name(name, f"{where}/{INFO}"), where) for name in present]


def _dataset_folder(browser: Browser) -> str | None:
    # A record starts with a length of 64 bits and a checksum, and then an Example's first tag.
    if browser.head[4:8] == bytes(4) and browser.head[12:13] == b"\n" and any(browser.head[8:12]):
        raise ShardError(
            f"{browser.where} is a TFRecord file. Give the folder with it, {FEATURES} and {INFO}. "
            "Records without those, such as TF-Agents writes, are not RLDS and cannot be converted."
        )
    folders = browser.dataset_folders(_is_dataset)
    if not folders:
        return None
    if any(name.endswith(".tfrecord.spec") for name in browser[folders[0]].files):
        where = browser.tree.where(folders[0])
        raise ShardError(f"{where} holds TF-Agents records, which are not RLDS and cannot be converted")
    return browser.only(folders)


def _is_dataset(browser: Browser, folder: str) -> bool:
    names = browser[folder].files
    has_records = any(".tfrecord" in name for name in names) and not browser[folder].has_npz()
    return has_records or {INFO, FEATURES} <= names.keys()


def _files_by_split(info: dict[str, Any]) -> dict[str, Counts]:
    kind = info.get("fileFormat", "tfrecord")
    if kind != "tfrecord":
        raise ValueError(f"its episodes are in {kind} files, and only TFRecord files are supported")
    splits: dict[str, Counts] = {}
    for split in info["splits"]:
        counts = split.get("shardLengths", [])
        if len(counts) > limits.RECORD_FILES:
            raise ValueError(f"a split has {len(counts):,} files, above the limit of {limits.RECORD_FILES:,}")
        files = splits.setdefault(split["name"], {})
        template = split.get("filepathTemplate", _FILE_NAMES)
        total = f"{len(counts):05d}"
        names = {"SPLIT": split["name"], "NUM_SHARDS": total}
        for number, count in enumerate(counts):
            place = {"SHARD_INDEX": f"{number:05d}", "SHARD_X_OF_Y": f"{number:05d}-of-{total}"}
            name = file_name(template, DATASET=info["name"], FILEFORMAT=kind, **names, **place)
            files[name] = int(count) if str(count).isdecimal() else None
    return splits


def _kept_files(browser: Browser, root: str, splits: Mapping[str, Counts]) -> set[str]:
    """The first files, for as long as their copies can wait on the local disk until they are converted.

    Ranges take several requests for each episode, and these files need none.
    """
    kept = set()
    room = fetched_files.KEPT_BYTES * 3 // 4
    for name in chain.from_iterable(splits.values()):
        if member := browser[root].files.get(name):
            room -= fetched_files.counted_bytes(member.size)
            if room < 0:
                break
            kept.add(name)
    return kept


def _record_files(root: str, counts: Counts, whole: Collection[str]) -> list[_RecordFile]:
    files = []
    first = 0
    for name, count in counts.items():
        files.append(_RecordFile(root + name, first, count, name in whole))
        first += count or 0
    return files


def _split_episodes(
    source: Source, files: list[_RecordFile], reader: EpisodeReader
) -> Iterator[SourceEpisode | Fault]:
    """A split's episodes in order, with a fault in the place of any that are missing or cannot be read."""
    browser = source.browser
    unread: list[_RecordFile] = []
    if source.episodes and all(file.episodes is not None for file in files):
        # Earlier episodes give the chosen ones their frame ids. Later ones do not matter.
        unread = [file for file in files if file.first > source.episodes[-1]]
        files = files[: len(files) - len(unread)]
    if browser.tree.is_remote and files:
        # The first episode settles each picture's codec, so it must not race the others.
        next(_file_episodes(browser, reader, files[0]._replace(is_read_whole=False)), None)
    for found in browser.tree.map(partial(_surveyed_file, browser, reader), files):
        yield from found
    for file in unread:
        yield Fault(f"{browser.tree.where(file.name)} was not read", _place(browser, file, 0), file.episodes)


def _surveyed_file(browser: Browser, reader: EpisodeReader, file: _RecordFile) -> list[SourceEpisode | Fault]:
    found = list(_file_episodes(browser, reader, file))
    faults = [each for each in found if isinstance(each, Fault)]
    episodes = [each for each in found if isinstance(each, SourceEpisode)]
    if browser.tree.is_remote and not file.is_read_whole:
        episodes = with_pieces(episodes)
    return [*episodes, *faults]


def _file_episodes(
    browser: Browser, reader: EpisodeReader, file: _RecordFile
) -> Iterator[SourceEpisode | Fault]:
    where = browser.tree.where(file.name)
    found = 0
    try:
        member = needed_file(browser, file.name)
        opened = browser.tree.open_piece(Piece(member)) if file.is_read_whole else browser.tree.open(member)
        with opened as content:
            for record in records(content, where):
                place = _place(browser, file, found)
                try:
                    yield reader.episode(content, member, record, place)
                except ShardError as error:
                    yield Fault(str(error), place, 1)
                found += 1
        if file.episodes not in (found, None):
            raise ShardError(f"{where} has {counted(found, 'episode')}, but {INFO} lists {file.episodes:,}")
    except ShardError as error:
        place = _place(browser, file, found)
        lost = range(file.first + found, file.first + (file.episodes or 0))
        if not lost:
            yield Fault(str(error), place)
        elif len(lost) == 1:
            yield Fault(f"episode {lost[0]}: {error}", place, 1)
        else:
            yield Fault(f"episodes {lost[0]}-{lost[-1]}: {error}", place, len(lost))


def _place(browser: Browser, file: _RecordFile, record: int) -> str:
    return f"{browser.tree.where(file.name)} (episode {file.first + record})"
