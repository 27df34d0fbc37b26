"""What lies beside a split's frames in CALVIN's layout: annotations, scenes, statistics and configuration."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.annotations import (
    GOALS_FILE,
    SENTENCES_FILE,
    Annotations,
    AnnotationSet,
    goals_from_calvin,
)
from playshards.shard_tools.format.calvin_names import HYDRA_FOLDER, RANGES_FILE, SCENES_FILE, STATISTICS_FILE
from playshards.shard_tools.format.manifest import check_name
from playshards.shard_tools.format.split import ROOT_SET
from playshards.shard_tools.sources.browser import Browser
from playshards.shard_tools.sources.npz.npy_format import load_npy
from playshards.shard_tools.sources.source import SourceSplit
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.sources.zip_format import Member

SPLIT_FILE = "split.json"
_KNOWN = {RANGES_FILE, SPLIT_FILE, SCENES_FILE, STATISTICS_FILE, SENTENCES_FILE, GOALS_FILE, "ep_lens.npy"}


def read_annotation_set(tree: Tree, sentences: Member | None, goals: Member | None) -> AnnotationSet:
    return AnnotationSet(
        Annotations.from_calvin(*read_npy(tree, sentences)) if sentences else None,
        goals_from_calvin(*read_npy(tree, goals)) if goals else None,
    )


def read_npy(tree: Tree, member: Member) -> tuple[object, str]:
    """A file's content, and where it is."""
    where = tree.where(member.name)
    return load_npy(tree.read_metadata(member), where), where


def with_side_files(
    split: SourceSplit, browser: Browser, folder: str, unused: Iterable[str], others: np.ndarray
) -> SourceSplit:
    """`unused` are the files and folders that hold no frames, and `others` the episodes of other splits."""
    sets = _annotations(browser, folder, split.episodes, others)
    names = {name.removeprefix(folder) for name in unused} - _KNOWN - {f"{HYDRA_FOLDER}/"}
    for name in sets.keys() & browser[folder].folders:
        names.discard(f"{name}/")
        names |= {f"{name}/{file}" for file in browser[f"{folder}{name}/"].files.keys() - _KNOWN}
    return replace(
        split,
        scenes=_scenes(browser, folder),
        annotations=split.annotations | sets,
        annotation_files={
            name: browser.tree.where(folder + ("" if name == ROOT_SET else f"{name}/") + SENTENCES_FILE)
            for name in sets
        },
        side_files=dict(_copied_files(browser, folder)),
        notes=[*split.notes, *([f"not carried over: {listed(sorted(names), 10)}"] if names else [])],
    )


def _annotations(
    browser: Browser, folder: str, own: np.ndarray, others: np.ndarray
) -> dict[str, AnnotationSet]:
    folders = {name: browser[f"{folder}{name}/"] for name in sorted(browser[folder].folders)}
    sets = {}
    for name, listing in [(ROOT_SET, browser[folder]), *folders.items()]:
        members = listing.files.get(SENTENCES_FILE), listing.files.get(GOALS_FILE)
        if any(members):
            found = read_annotation_set(browser.tree, *members)
            if sentences := found.sentences:
                elsewhere = ranges.covered(sentences.ranges, others) & ~ranges.covered(sentences.ranges, own)
                found = AnnotationSet(sentences.select(~elsewhere), found.goals)
            sets[check_name(name, browser.tree.where(folder))] = found
    return sets


def _scenes(browser: Browser, folder: str) -> dict[str, list[int]]:
    if not (member := browser[folder].files.get(SCENES_FILE)):
        return {}
    content, where = read_npy(browser.tree, member)
    if isinstance(content, dict):
        scenes = {str(name): ranges.parse_ranges(span, where) for name, span in content.items()}
        if all(len(span) == 1 for span in scenes.values()):
            return {name: span[0].tolist() for name, span in sorted(scenes.items())}
    raise ShardError(f"{where}: expected a dict from scene name to [first, last]")


def _copied_files(browser: Browser, folder: str) -> Iterator[tuple[str, bytes]]:
    tree, listing, where = browser.tree, browser[folder], browser.tree.where(folder)
    members = [listing.files[STATISTICS_FILE]] if STATISTICS_FILE in listing.files else []
    for inner in browser.walk(f"{folder}{HYDRA_FOLDER}/") if HYDRA_FOLDER in listing.folders else ():
        members += browser[inner].files.values()
        limits.check_count(len(members), limits.SIDE_FILES, f"files or more in {HYDRA_FOLDER}", where)
    what = f"{where}: {STATISTICS_FILE} with {HYDRA_FOLDER}"
    limits.check_size(sum(map(tree.size, members)), limits.SIDE_BYTES, what)
    for member in sorted(members):
        yield check_name(member.name.removeprefix(folder), where), tree.read_metadata(member)
