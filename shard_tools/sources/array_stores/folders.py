"""Walking a source's folders, and making splits of what is found in them."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any

from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.calvin_names import RANGES_FILE
from playshards.shard_tools.format.manifest import MANIFEST
from playshards.shard_tools.sources.browser import Browser, Listing
from playshards.shard_tools.sources.episode_list import Episode, lost_arrays_gap, split_of
from playshards.shard_tools.sources.source import Source, SourceSplit

_NO_SPLIT = "unsplit"
_DEEPEST = 8


def walk(browser: Browser, is_leaf: Callable[[str], bool] = lambda folder: False) -> Iterator[str]:
    """Each folder once, however links lead to it, the shallowest first. Shard folders are left out."""
    waiting, seen = deque([""]), set()
    while waiting:
        folder = waiting.popleft()
        real = folder if browser.tree.zipped else (browser.tree.path / folder).resolve()
        if real in seen or (folder and not _may_hold_sources(browser, folder)):
            continue
        seen.add(real)
        yield folder
        if folder.count("/") < _DEEPEST and not is_leaf(folder):
            waiting += (f"{folder}{name}/" for name in sorted(browser[folder].folders) if name[0] != ".")


def _may_hold_sources(browser: Browser, folder: str) -> bool:
    try:
        files = browser[folder].files
    except ShardError:  # such as lost+found. It is named among the leftovers
        return False
    return not (MANIFEST in files and any(name.endswith(".tar") for name in files))


def holds_npz_frames(listing: Listing) -> bool:
    """Then the source is an npz dataset, whatever else lies in it."""
    return RANGES_FILE in listing.files or bool(listing.numbered())


def leftovers(browser: Browser, used: Collection[str]) -> Iterator[str]:
    """The files and whole folders that hold none of the `used` files or folders."""
    homes = {"", *(f"{parent}/" for name in used for parent in PurePosixPath(name).parents[:-1])}
    for home in homes.difference(used):
        listing = browser[home]
        entries = [*listing.files, *(f"{name}/" for name in listing.folders)]
        names = (home + entry for entry in entries if not entry.startswith("."))
        yield from (name for name in names if name not in used and name not in homes)


@dataclass
class Findings:
    """Episodes and faults by the name of their split, which is empty if the source gives none."""

    episodes: dict[str, list[Episode]] = field(default_factory=lambda: defaultdict(list))
    faults: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    not_carried: set[str] = field(default_factory=set)  # attributes and other files
    lost_arrays: set[str] = field(default_factory=set)
    metadata: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    cuts: set[str] = field(default_factory=set)  # the ways in which episodes were told apart

    def splits(self, source: Source, where: str) -> list[SourceSplit]:
        names = sorted(name for name, episodes in self.episodes.items() if episodes) or [""]
        homeless = [fault for name, faults in self.faults.items() if name not in names for fault in faults]
        splits = []
        for name in names:
            subfolder = name or (_NO_SPLIT if len(names) > 1 else "")
            unsplit = ["these episodes belong to none of the source's splits"] * (subfolder == _NO_SPLIT)
            split = split_of(
                self.episodes[name],
                name=subfolder or PurePosixPath(where).name.partition(".")[0],
                subfolder=subfolder,
                where=where,
                wanted=source.wanted,
                resized=source.resized,
                cut="; or ".join(sorted(self.cuts)[:3]),
                bad_episodes=self.faults[name] + (homeless if name == names[0] else []),
                not_carried=self.not_carried,
                metadata=self.metadata,
                notes=[*unsplit, *dict.fromkeys(self.notes)],
            )
            splits.append(replace(split, gaps=lost_arrays_gap(self.lost_arrays)))
        return splits
