"""Splits from a folder with an npz per frame, and a file that lists the episodes as ranges of frames."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.format.calvin_names import RANGES_FILE
from playshards.shard_tools.format.manifest import SPLITS, check_name
from playshards.shard_tools.sources.browser import Browser, Listing
from playshards.shard_tools.sources.npz.frame_files import FrameFiles, find_frames
from playshards.shard_tools.sources.npz.side_files import SPLIT_FILE, read_npy, with_side_files
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.tree import reading


def has_ranges(listing: Listing) -> bool:
    return RANGES_FILE in listing.files or SPLIT_FILE in listing.files


def splits(source: Source, folder: str, name: str, subfolder: str) -> list[SourceSplit]:
    """The split of this name or, for the source's top folder, each that its split.json lists."""
    browser, files = source.browser, source.browser[folder].files
    if source.npz_layout != "auto":
        raise ValueError(f"npz_layout={source.npz_layout!r} is for files of episodes, but these are frames")
    faults: dict[str, list[str]] = defaultdict(list)
    if RANGES_FILE in files and (subfolder or name in SPLITS or SPLIT_FILE not in files):
        content, where = read_npy(browser.tree, files[RANGES_FILE])
        episodes = {name: ranges.parse_ranges(content, where, faults[name])}
    else:
        where = browser.tree.where(folder + SPLIT_FILE)
        episodes = {
            own: ranges.parse_ranges(rows, where, faults[own])
            for own, rows in _split_file(browser, folder, where)
        }
    is_whole = not subfolder and where.endswith(SPLIT_FILE)
    if not is_whole and not len(episodes.get(name, ())):
        raise ShardError(f"{where} lists no episodes for {name}")
    cut = f"as {where.rpartition('/')[2]} lists them"
    return [
        replace(_split(source, folder, own, home, episodes), bad_files=faults[own], cut=cut)
        for own, home in (zip(sorted(episodes), sorted(episodes)) if is_whole else [(name, subfolder)])
    ]


def _split_file(browser: Browser, folder: str, where: str) -> list[tuple[str, object]]:
    with reading(where):
        content = json.loads(
            bytes(browser.tree.read(browser[folder].files[SPLIT_FILE], limits.MANIFEST_BYTES))
        )
    if not isinstance(content, dict) or not any(content.values()):
        raise ShardError(f"{where}: expected lists of [first, last] under 'training' and 'validation'")
    return [(check_name(name, where), rows) for name, rows in content.items() if rows]


def _split(
    source: Source, folder: str, name: str, subfolder: str, by_split: dict[str, np.ndarray]
) -> SourceSplit:
    browser, listing, where = source.browser, source.browser[folder], source.browser.tree.where(folder)
    episodes, everything = by_split[name], np.concatenate(list(by_split.values()))
    limits.check_count(len(episodes), limits.EPISODES, "episodes", where)
    files = find_frames(browser.tree, listing, episodes, where)
    present, needed, digits = ranges.runs(files.numbers), ranges.union(episodes), int(files.rows[0, 1])
    missing = ranges.subtract(needed, present)
    missing_names = [
        " to ".join(files.name(frame_id, digits).removeprefix(folder) for frame_id in sorted(set(run)))
        for run in missing.tolist()
    ]
    notes = []
    if len(stray := ranges.subtract(present, everything)):
        count, shown = ranges.lengths(stray).sum(), listed(ranges.described(stray), 10)
        notes.append(f"{counted(count, 'frame')} outside every episode, not converted: {shown}")
    frames, unread = FrameFiles.sampled(browser.tree, files, needed, source.wanted)
    split = SourceSplit(
        name, subfolder, where, episodes, frames, missing, missing_names, other_fields=unread, notes=notes
    )
    series = [
        group for group in listing.numbered() if (group.stem, group.suffix) != (files.stem, files.suffix)
    ]
    unused = [
        *(m.name for group in series for m in group),
        *listing.files,
        *(f"{f}/" for f in listing.folders),
    ]
    return with_side_files(split, browser, folder, unused, everything)
