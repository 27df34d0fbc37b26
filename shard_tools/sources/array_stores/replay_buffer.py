"""Zarr as a source: the replay buffers of Diffusion Policy and UMI.

Episodes lie end to end in the arrays under `data/`, and `meta/episode_ends` says where each one stops.
"""

import zipfile
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.extras import require
from playshards.shard_tools.fields import LOSSLESS, Field
from playshards.shard_tools.format.conventions import is_action, sentence_names, split_in
from playshards.shard_tools.sources.array_stores import zarr_store
from playshards.shard_tools.sources.array_stores.arrays import is_small, rate_in, sentence_in, small_values
from playshards.shard_tools.sources.array_stores.zarr_store import StoredArray, StoreSteps, ZarrStore
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.sources.episode_list import Fault, SourceEpisode, Survey, as_sentences
from playshards.shard_tools.sources.frame_texts import runs_of
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.tree import reading

_ENDS = "meta/episode_ends"
_DATA = "data/"


def find_splits(source: Source) -> list[SourceSplit]:
    browser = source.browser
    names = _stores(browser)
    if not names:
        return []
    if browser.tree.is_remote:
        raise ShardError(
            f"{browser.where} holds a Zarr store, which is read only from a local disk. The zarr library "
            "fetches its chunks by itself, without our retries and checks. Download it first."
        )
    require("zarr", "zarr")
    if browser.tree.zipped and not zipfile.is_zipfile(browser.tree.path):
        raise ShardError(f"{browser.where} holds a Zarr store, which zarr cannot read there: unpack it first")
    # Beside replay buffers, a store without their groups holds something else, such as statistics.
    names = [
        name for name in names if not _is_folder(name) or browser[name].folders & {"data", "meta"}
    ] or names
    survey = Survey(cuts={f"as {_ENDS} lists them"})
    for name in names:
        split = split_in(name) if len(names) > 1 else ""
        try:
            if _is_folder(name):
                _add_episodes(browser, ZarrStore(browser.tree, name), source, survey, split)
            else:
                zipped = Browser(browser.tree.path / name)
                for folder in _stores(zipped) or [""]:
                    _add_episodes(zipped, ZarrStore(zipped.tree, folder), source, survey, split)
        except ShardError as error:
            survey.faults[split].append(Fault(str(error), browser.tree.where(name)))
    others = set(browser.leftovers(set(names)))
    survey.not_carried.update(others)
    if any(name.endswith("videos/") for name in others):
        survey.note("the videos beside the store have another rate than its steps, and are left out")
    return survey.splits(source)


def _stores(browser: Browser) -> list[str]:
    """The folders that are stores, and the zipped stores that lie in folders."""

    def find(folder: str) -> list[str]:
        listing = browser[folder]
        has_ends = {"data", "meta"} <= listing.folders and "episode_ends" in browser[f"{folder}meta/"].folders
        if has_ends or listing.files.keys() & {".zgroup", ".zarray", "zarr.json"}:
            return [folder]
        zips = [n for n in sorted(listing.files) if n.endswith(".zarr.zip") and not browser.tree.zipped]
        return [folder + name for name in zips if name[:-4] not in listing.folders]  # else it is unpacked

    return browser.search(find)


def _is_folder(name: str) -> bool:
    return not name or name.endswith("/")


def _add_episodes(browser: Browser, store: ZarrStore, source: Source, survey: Survey, split: str) -> None:
    arrays = _readable_arrays(browser, store, survey)
    ends = _read_ends(arrays.pop(_ENDS))
    texts = _texts(arrays, ends[-1], source.sentences)
    origin = next(iter(sentence_names(texts, source.sentences)), "")
    fields, columns, constants = _sort_arrays(arrays, ends, survey)
    survey.lost_arrays -= {_DATA + name for name in texts}
    used = {name: arrays[_DATA + name] for name in fields if source.wants(name)}
    holes = {name: _holes(array, fields[name], survey) for name, array in used.items()}
    faults = survey.faults[split]
    for name, array in used.items():
        rows = array.array.shape[0]
        if rows > ends[-1]:
            faults.append(Fault(f"{array.where} has {rows:,} rows, but {_ENDS} accounts for {ends[-1]:,}"))
        if array.uses_imagecodecs and fields[name].codec == LOSSLESS:
            survey.note(
                f"{name} is in a picture format that shards cannot hold. Without --codec {name}=jpeg:95 it "
                "is stored decoded, with no further loss, and takes several times the space"
            )
    shared = small_values(constants | _attributes(browser, store), survey.not_carried)
    survey.metadata |= {name: value for name, value in shared.items() if name not in ("fps", "names")}
    if rate := rate_in(shared):
        survey.metadata["fps"] = rate
    shared_sentence = sentence_in(shared, source.sentences) or ("", "")

    uses_imagecodecs = any(array.uses_imagecodecs for array in used.values())
    all_fields = list(fields.values())
    falls = np.flatnonzero(np.diff([0, *ends]) < 0)
    reached = 0
    for number, (first, end) in enumerate(pairwise([0, *ends])):
        where = f"{store.where}, episode {number}"
        if first < reached or (abs(falls - number) <= 1).any():  # either end of a fall may be the wrong one
            rule = f"{_ENDS} must not fall, as at {listed(falls, 5)}"
            faults.append(Fault(f"{where} has no sure bounds: {rule}", where, 1))
            continue
        reached = end
        if causes := [cause for name in used if (cause := _fault(used[name], holes[name], first, end))]:
            faults.append(
                Fault(f"{where} (rows {first:,} to {end - 1:,}) is incomplete: {causes[0]}", where, 1)
            )
            continue
        pictures = {
            name: {row: array.chunks[row][0] for row in range(first, end)}
            for name, array in used.items()
            if fields[name].codec != LOSSLESS and array.holds_picture_files
        }
        stamp = sum(array.stamp(first, end - 1) for array in used.values())
        steps = StoreSteps(store, uses_imagecodecs, first, pictures, stamp)
        own = small_values({name: column[number] for name, column in columns.items()}, survey.not_carried)
        sentence: str | list[str]
        sentence, sentence_from = sentence_in(own, source.sentences) or shared_sentence
        if origin:
            sentence = texts[origin][first:end]
            sentence_from = origin
        runs = {
            name: runs_of(rows[first:end]) for name, rows in texts.items() if name not in (origin, *fields)
        }
        episode = SourceEpisode(where, end - first, all_fields, steps, sentence, own, sentence_from, runs)
        survey.episodes[split].append(episode)


def _readable_arrays(browser: Browser, store: ZarrStore, survey: Survey) -> dict[str, StoredArray]:
    """By their paths. A store that lacks what every replay buffer has is refused."""
    groups = sorted(browser[store.folder].folders)
    found = [array for group in groups for array in zarr_store.arrays_in(browser, store, group)]
    survey.lost_arrays.update(array.name for array in found if not array.is_readable)
    arrays = {array.name: array for array in found if array.is_readable}
    if _ENDS not in arrays:
        raise ShardError(f"{store.where} is a Zarr store, but has no {_ENDS} to say where its episodes end")
    if "data" not in groups:
        raise ShardError(f"{store.where} has no steps: {_DATA} is absent. Was the store copied whole?")
    if not any(array.name.startswith(_DATA) for array in found):
        raise ShardError(f"{store.where} has no steps: {_DATA} holds no arrays. Was the store copied whole?")
    return arrays


def _texts(arrays: Mapping[str, StoredArray], steps: int, chosen: str | None) -> dict[str, list[str]]:
    """The arrays with a text for each step. Numbers are taken for text only under a sentence's name."""
    timed = {
        path.removeprefix(_DATA): stored
        for path, stored in arrays.items()
        if path.startswith(_DATA) and stored.array.shape[:1] == (steps,) and stored.array.ndim < 3
    }
    candidates = sentence_names(timed, chosen)
    names = [name for name in timed if name in candidates or timed[name].is_text]
    texts = {name: as_sentences(timed[name].read()) for name in names}
    return {name: rows for name, rows in texts.items() if rows}


def _attributes(browser: Browser, store: ZarrStore) -> dict[str, Any]:
    header = zarr_store.read_header(browser, store.folder, (".zattrs", "zarr.json"))
    if "node_type" in header:  # format 3 keeps them in the group's own header
        return header.get("attributes", {})
    return header


def _read_ends(stored: StoredArray) -> list[int]:
    shape = stored.array.shape
    if len(shape) != 1 or np.dtype(stored.array.dtype).kind not in "iu" or not shape[0]:
        raise ShardError(f"{stored.where} should list whole numbers, but is {stored.array.dtype} {shape}")
    limits.check_count(shape[0], limits.EPISODES, "episodes", stored.where)
    if stored.absent_chunks:
        raise ShardError(f"{stored.where} is incomplete: it lacks {counted(stored.absent_chunks, 'chunk')}")
    ends = stored.read().tolist()
    limits.check_count(ends[-1], limits.FRAMES, "frames", stored.where)
    return ends


def _sort_arrays(
    arrays: Mapping[str, StoredArray], ends: list[int], survey: Survey
) -> tuple[dict[str, Field], dict[str, Any], dict[str, Any]]:
    """The fields, the arrays with a value for each episode, and other small ones."""
    fields = {}
    columns = {}
    constants = {}
    for path, stored in arrays.items():
        name = path.partition("/")[2] or path
        shape = stored.array.shape
        is_data = path.startswith(_DATA)
        is_per_episode = shape[:1] == (len(ends),) and (not is_data or len(ends) != ends[-1])
        if is_per_episode and is_small(shape[1:]):
            columns[name] = stored.read()
        elif not is_data and is_small(shape):
            constants[name] = stored.read()
        elif is_data and not is_per_episode and (field := stored.field(name)):
            fields[name] = field
        else:
            survey.lost_arrays.add(path)
    return fields, columns, constants


def _holes(stored: StoredArray, field: Field, survey: Survey) -> np.ndarray:
    """The ranges of rows that are lost.

    zarr leaves out a chunk that holds only the fill value, and a partial download looks the same. The first
    is believed of a vector, such as a reward, that has the fill value elsewhere too, or everywhere.
    """
    if not len(stored.absent) or not field.low_dimensional or (is_action(field.name) and not stored.chunks):
        return stored.absent
    if stored.chunks and not any(_has_a_filled_row(stored, place) for place in stored.chunks):
        return stored.absent
    survey.note(
        f"{stored.name} lacks {counted(stored.absent_chunks, 'chunk')}: its "
        f"{counted(ranges.lengths(stored.absent).sum(), 'row')} there hold the fill value, "
        f"{stored.array.fill_value or 0}"
    )
    return stored.absent[:0]


def _has_a_filled_row(stored: StoredArray, place: int) -> bool:
    with reading(stored.where):
        rows = stored.array[place * stored.rows : (place + 1) * stored.rows]
    fill = stored.array.fill_value or 0
    return bool(((rows == fill) | ((rows != rows) & (fill != fill))).reshape(len(rows), -1).all(1).any())


def _fault(stored: StoredArray, holes: np.ndarray, first: int, end: int) -> str | None:
    if stored.array.shape[0] < end:
        return f"{stored.name} has only {stored.array.shape[0]:,} rows"
    hole = np.searchsorted(holes[:, 1], first)
    if hole < len(holes) and holes[hole, 0] < end:
        return (
            f"{stored.name} lacks {counted(stored.absent_chunks, 'chunk')}, among them that of row "
            f"{max(first, holes[hole, 0]):,}, which zarr would read as the fill value"
        )
    return None
