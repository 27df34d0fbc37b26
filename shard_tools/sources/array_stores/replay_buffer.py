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
from playshards.shard_tools.sources.episode_list import SourceEpisode, Survey, as_sentences
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.tree import reading

_ENDS = "meta/episode_ends"


def find_splits(source: Source) -> list[SourceSplit]:
    browser, survey = source.browser, Survey(cuts={f"as {_ENDS} lists them"})
    if not (names := _stores(browser)):
        return []
    require("zarr", "zarr")
    if browser.tree.zipped and not zipfile.is_zipfile(browser.tree.path):
        raise ShardError(f"{browser.path} holds a Zarr store, which zarr cannot read there: unpack it first")
    # Beside replay buffers, a store without their groups holds something else, such as statistics.
    names = [n for n in names if not _is_folder(n) or browser[n].folders & {"data", "meta"}] or names
    for name in names:
        split = split_in(name) if len(names) > 1 else ""
        try:
            inner = browser if _is_folder(name) else Browser(browser.tree.path / name)
            for folder in [name] if _is_folder(name) else _stores(inner) or [""]:
                _add_episodes(inner, ZarrStore(inner.tree, folder), source, survey, split)
        except ShardError as error:
            survey.faults[split].append(str(error))
    survey.not_carried.update(others := set(browser.leftovers(set(names))))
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
    faults = survey.faults[split]
    folders, wanted = browser[store.folder].folders, source.wanted
    arrays = {a.name: a for group in sorted(folders) for a in zarr_store.arrays_in(browser, store, group)}
    survey.lost_arrays.update(name for name, array in arrays.items() if not array.is_readable)
    arrays = {name: array for name, array in arrays.items() if array.is_readable}
    if _ENDS not in arrays:
        raise ShardError(f"{store.where} is a Zarr store, but has no {_ENDS} to say where its episodes end")
    ends = _read_ends(arrays.pop(_ENDS))
    timed = {p[5:]: a for p, a in arrays.items() if p[:5] == "data/" and a.array.shape[:1] == (ends[-1],)}
    texts = (name for name in sentence_names(timed, source.sentences) if timed[name].array.ndim < 3)
    sentences, origin = next(((rows, n) for n in texts if (rows := as_sentences(timed[n].read()))), ([], ""))
    fields, columns, constants = _sort_arrays(arrays, ends, survey)
    survey.lost_arrays.discard(f"data/{origin}")
    used = {name: arrays[f"data/{name}"] for name in fields if not wanted or name in wanted}
    holes = {name: _holes(array, fields[name], survey) for name, array in used.items()}
    for array in (array for array in used.values() if array.array.shape[0] > ends[-1]):
        rows = array.array.shape[0]
        faults.append(f"{array.where} has {rows:,} rows, but {_ENDS} accounts for {ends[-1]:,}")
    header = zarr_store.read_header(browser, store.folder, (".zattrs", "zarr.json"))
    constants |= header.get("attributes", {}) if "node_type" in header else header
    shared = small_values(constants, survey.not_carried)
    survey.metadata |= {name: value for name, value in shared.items() if name not in ("fps", "names")}
    if rate := rate_in(shared):
        survey.metadata["fps"] = rate
    sentence = sentence_in(shared, source.sentences) or ("", "")
    for name in (name for name in used if used[name].uses_imagecodecs and fields[name].codec == LOSSLESS):
        survey.note(
            f"{name} is in a picture format that shards cannot hold. Without --codec {name}=jpeg:95 it is "
            "stored decoded, with no further loss, and takes several times the space"
        )
    uses_imagecodecs = any(array.uses_imagecodecs for array in used.values())
    all_fields, falls, reached = list(fields.values()), np.flatnonzero(np.diff([0, *ends]) < 0), 0
    for number, (first, end) in enumerate(pairwise([0, *ends])):
        where = f"{store.where}, episode {number}"
        if first < reached or (abs(falls - number) <= 1).any():  # either end of a fall may be the wrong one
            faults.append(f"{where} has no sure bounds: {_ENDS} must not fall, as at {listed(falls, 5)}")
            continue
        reached = end
        if fault := next(filter(None, (_fault(used[name], holes[name], first, end) for name in used)), None):
            faults.append(f"{where} (rows {first:,} to {end - 1:,}) is incomplete: {fault}")
            continue
        pictures = {
            name: {row: array.chunks[row][0] for row in range(first, end)}
            for name, array in used.items()
            if fields[name].codec != LOSSLESS and array.holds_picture_files
        }
        stamp = sum(array.stamp(first, end - 1) for array in used.values())
        own = small_values({name: column[number] for name, column in columns.items()}, survey.not_carried)
        steps = StoreSteps(store, uses_imagecodecs, first, pictures, stamp)
        text: str | list[str]
        text, name = sentence_in(own, source.sentences) or sentence
        text = sentences[first:end] or text
        episode = SourceEpisode(where, end - first, all_fields, steps, text, own, origin or name)
        survey.episodes[split].append(episode)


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
    fields, columns, constants = {}, {}, {}
    for path, stored in arrays.items():
        name, shape = path.partition("/")[2] or path, stored.array.shape
        is_per_episode = shape[:1] == (len(ends),) and (path[:5] != "data/" or len(ends) != ends[-1])
        if is_per_episode and is_small(shape[1:]):
            columns[name] = stored.read()
        elif not path.startswith("data/") and is_small(shape):
            constants[name] = stored.read()
        elif path.startswith("data/") and not is_per_episode and (field := stored.field(name)):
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
