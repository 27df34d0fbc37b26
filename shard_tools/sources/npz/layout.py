"""Finding the splits of a source of npz files, and saying what a source is that has none."""

import os
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import PurePosixPath

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.conventions import SPLIT_NAMES
from playshards.shard_tools.format.manifest import MANIFEST, SPLITS
from playshards.shard_tools.sources.archives import SourceFile, unsupported_kind
from playshards.shard_tools.sources.browser import Browser, Listing
from playshards.shard_tools.sources.npz import calvin
from playshards.shard_tools.sources.npz.episode_folder import EpisodeFolder
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.tree import Tree

_MAIN_SPLITS = (*SPLITS, "train")  # a fault in another split does not keep these from being converted


def find_splits(source: Source) -> list[SourceSplit]:
    browser = source.browser
    if browser.lone and not browser.head.startswith(b"PK"):
        raise _refusal(browser, "")
    top = _descend(browser, "")
    if named := _split_folders(browser[top]):
        return _named_splits(source, top, named)
    splits = _splits_in(source, top, _split_name(browser, top), "")
    if not top:
        return splits
    parent = top[: top.rfind("/", 0, -1) + 1]
    return _with_surroundings(splits, browser, parent, [], [])


def _split_name(browser: Browser, folder: str) -> str:
    if folder:
        name = PurePosixPath(folder).name
    elif browser.is_folder:
        name = browser.path.name
    else:
        name = browser.path.stem
    if name.lower() in SPLITS:
        return name.lower()
    return name


def _holds_data(listing: Listing) -> bool:
    return listing.has_npz() or calvin.has_ranges(listing)


def _split_folders(listing: Listing) -> list[str]:
    """The folders that are splits by their names. A lone train/ or test/ is only a wrapper or a task."""
    named = sorted((name for name in listing.folders if name.lower() in SPLIT_NAMES), key=str.lower)
    usual = any(name.lower() in SPLITS for name in named)
    if usual or (len(named) > 1 and not listing.numbered()):
        return named
    return []


def _descend(browser: Browser, folder: str, *, in_split: bool = False) -> str:
    """Step through the wrapper folders that zipping and unzipping add."""
    for _ in range(limits.FOLDER_DEPTH // 2):
        listing = browser[folder]
        inner = [name for name in listing.folders if not name.startswith(".")]
        if _holds_data(listing) or (_split_folders(listing) and not in_split) or len(inner) != 1:
            break
        folder += f"{inner[0]}/"
    return folder


def _named_splits(source: Source, top: str, named: list[str]) -> list[SourceSplit]:
    """Every folder that is a split, by its name or because it holds the same fields."""
    browser = source.browser
    splits: dict[str, SourceSplit] = {}
    gaps = []
    unused = []
    first = sorted(named, key=lambda name: name.lower() not in _MAIN_SPLITS)
    for name in first + sorted(browser[top].folders - set(named)):
        label = name.lower()
        folder = _descend(browser, f"{top}{name}/", in_split=True)
        if name not in named and (name.startswith(".") or not _holds_data(browser[folder])):
            unused.append(f"{top}{name}/")
            continue
        if label in splits:
            raise ShardError(f"{browser.tree.where(top)} has two folders for the split {label}. Rename one.")
        try:
            (split,) = _splits_in(source, folder, label, label)
        except ShardError as error:
            if label in _MAIN_SPLITS or not splits:
                raise
            gaps.append(f"{name}/ was not converted: {error}")
            continue
        alike = any(split.frames.fields == other.frames.fields for other in splits.values())
        if name in named or alike or calvin.has_ranges(browser[folder]):
            splits[label] = split
        else:
            gaps.append(f"{name}/ was not converted: it has neither a split's name nor the splits' fields")
    return _with_surroundings(list(splits.values()), browser, top, unused, gaps)


def _splits_in(source: Source, folder: str, name: str, subfolder: str) -> list[SourceSplit]:
    browser = source.browser
    listing = browser[folder]
    if calvin.has_ranges(listing):
        return calvin.frame_splits(source, folder, name, subfolder)
    if MANIFEST in listing.files and "tables" in listing.folders:
        raise ShardError(f"{browser.tree.where(folder)} holds shards. To copy them, give it unpacked")
    episodes = EpisodeFolder(source, folder)
    if episodes.folders == [folder] and not (listing.has_npz() or browser.lone):
        raise _refusal(browser, folder)
    splits = episodes.splits(name, subfolder)
    unused = episodes.unused()
    return [calvin.with_side_files(split, browser, folder, unused, ranges.as_ranges([])) for split in splits]


def _with_surroundings(
    splits: list[SourceSplit], browser: Browser, parent: str, unused: list[str], gaps: list[str]
) -> list[SourceSplit]:
    """Name, with the first split, the files in the folder that holds the splits and in those above it."""
    for folder in accumulate((f"{part}/" for part in parent.split("/")[:-1]), initial=""):
        listing = browser[folder]
        for name in sorted({member.name for member in (*listing.files.values(), *listing.npz())}):
            path = browser.tree.path / name
            if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
                gaps.append(f"{name} was not converted: it is a link to {path.readlink()}, which is missing")
            else:
                unused.append(name)
    notes = []
    if unused:
        notes.append(f"not carried over from around the splits: {listed(sorted(unused), 10)}")
    first = splits[0]
    return [replace(first, notes=first.notes + notes, gaps=first.gaps + gaps), *splits[1:]]


def _refusal(browser: Browser, folder: str) -> ShardError:
    """The error for a lone file, or a folder, in which no format finds a dataset."""
    listing = browser[folder]
    tree = browser.tree
    inside = (file for at in islice(browser.walk(folder), 20) for file in sorted(browser[at].files.values()))
    for member in islice(inside, 100):
        if _is_worth_a_look(tree, member) and (kind := unsupported_kind(tree.head(member))):
            return ShardError(f"{tree.where(member.name)} is {kind}")
    if browser.lone:
        return ShardError(f"{browser.where} is no archive, and no dataset of a format that can be converted")
    found = listed(sorted([*listing.folders, *listing.files]), 10)
    return ShardError(f"{tree.where(folder)} holds neither npz files nor another known format: {found}")


def _is_worth_a_look(tree: Tree, member: SourceFile) -> bool:
    if tree.zipped:  # there a look means unpacking it
        return member.size < limits.FRAME_BYTES
    return tree.is_remote or (tree.path / member.name).is_file()
