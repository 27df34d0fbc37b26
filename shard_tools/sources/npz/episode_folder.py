"""Splits from a folder of episode files, which may lie in a folder per episode or per task."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.format.calvin_names import MARKER, RANGES_FILE
from playshards.shard_tools.format.conventions import SPLIT_NAMES, is_action
from playshards.shard_tools.sources.browser import NumberedFiles
from playshards.shard_tools.sources.episode_list import lost_arrays_gap, natural_key, split_of
from playshards.shard_tools.sources.npz import episode_file, step_folders
from playshards.shard_tools.sources.npz.arrays import open_arrays
from playshards.shard_tools.sources.npz.episode_file import Findings
from playshards.shard_tools.sources.npz.timeline import NotAnEpisodeError
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.zip_format import Member


class EpisodeFolder:
    """The npz files in and below a folder."""

    def __init__(self, source: Source, top: str) -> None:
        self._source, self._browser, self._tree, self._top = source, source.browser, source.browser.tree, top
        self._where = str(self._browser.path) if self._browser.lone else self._tree.where(top)
        self._no_ranges = (
            f"{self._tree.where(top + RANGES_FILE)} is missing, and the npz files are not episodes"
        )
        self._series: dict[str, str] = {}  # the stem of each numbered file
        self._used: set[str] = set()
        self.folders = self._folders()
        units = {name: unit for folder in self.folders for name, unit in self._units(folder)}
        self._units_by_name = dict(sorted(units.items(), key=lambda item: natural_key(item[0])))

    def splits(self, name: str, subfolder: str) -> list[SourceSplit]:
        """One split, unless the names of files or folders divide them."""
        groups = self._by_split() if not subfolder and self._source.npz_layout != "whole" else {}
        if len(groups) > 1:
            return [self._split(label, label, groups[label]) for label in sorted(groups)]
        return [self._split(name, subfolder, list(self._units_by_name))]

    def unused(self) -> Iterator[str]:
        """After `splits`: the files and folders that hold no episode."""
        ways = {parent for folder in self.folders for parent in PurePosixPath(f"{folder}file").parents}
        for way in ways:
            folder = f"{way}/".removeprefix("./")
            if folder.startswith(self._top):
                listing = self._browser[folder]
                yield from (
                    m.name for m in (*listing.files.values(), *listing.npz()) if m.name not in self._used
                )
                yield from (f"{folder}{name}/" for name in listing.folders if way / name not in ways)

    def _folders(self) -> list[str]:
        listing = self._browser[self._top]
        if (
            listing.numbered()
            or self._browser.lone
            or (listing.has_npz() and self._source.npz_layout == "whole")
        ):
            return [self._top]
        below = [
            folder
            for folder in list(self._browser.walk(self._top))[1:]
            if self._browser[folder].has_npz()
            and MARKER not in self._browser[folder].files  # shards, perhaps of this very source
            and "/." not in f"/{folder.removeprefix(self._top)}"
        ]
        if sum(self._browser[folder].npz_count() for folder in below) <= listing.npz_count():
            return [self._top]
        if datasets := [self._tree.where(f) for f in below if RANGES_FILE in self._browser[f].files]:
            raise ShardError(
                f"{self._where} holds whole datasets. Convert each by itself: {listed(datasets, 5)}"
            )
        return below

    def _units(self, folder: str) -> Iterator[tuple[str, Callable[[], Findings]]]:
        """What to inspect in a folder, by name: each file, or the folder if it is one episode."""
        listing, nested = self._browser[folder], folder != self._top
        values = {"folder": folder.removeprefix(self._top)[:-1]} if nested else {}
        inspect = partial(episode_file.inspect, self._source, values=values)
        if groups := listing.numbered():
            series = max(groups, key=lambda group: len(group.rows))
            if (nested or len(series.rows) > 100) and (cause := self._why_not_episodes(series)):
                if not nested:  # fail at once, rather than after opening millions of frames
                    raise ShardError(f"{self._no_ranges}: {cause}")
                self._used.update(member.name for member in series)
                yield folder, partial(step_folders.inspect, self._source, folder, series, values)
                return
            self._series.update((member.name, group.stem) for group in groups for member in group)
        members = list(listing.files.values()) if self._browser.lone else listing.npz()
        if nested and not groups and self._complete_each_other(members):
            self._used.update(member.name for member in members)
            yield folder, partial(inspect, members)
        else:
            yield from ((member.name, partial(inspect, [member])) for member in members)

    def _why_not_episodes(self, series: NumberedFiles) -> str:
        """Empty unless the first, middle and last file agree that they hold no time axis."""
        cause = ""
        for member in series.take(np.unique(np.linspace(0, len(series.rows) - 1, 3).astype(np.int64))):
            try:
                episode_file.inspect(self._source, [member], {})
            except NotAnEpisodeError as error:
                cause = cause or str(error)
            except ShardError:
                continue  # reported with the others
            else:
                return ""
        return cause

    def _complete_each_other(self, members: Sequence[Member]) -> bool:
        """Whether files such as obs.npz and actions.npz hold different arrays of the same steps."""
        if not 1 < len(members) <= limits.FIELDS:
            return False
        kinds = set()
        for member in members:
            try:
                with open_arrays(self._tree, [member]) as arrays:
                    kinds.add(frozenset((name, shape[1:]) for name, shape in arrays.shapes.items()))
            except ShardError:
                return False
        return len(kinds) == len(members)

    def _by_split(self) -> dict[str, list[str]]:
        """Files under train/ and val/, train.npz beside val.npz, and OGBench's X.npz beside X-val.npz."""
        groups = defaultdict(list)
        for name in self._units_by_name:
            parts = PurePosixPath(name.removeprefix(self._top).lower().removesuffix(".npz")).parts
            paired = name.endswith("-val.npz") and f"{name[:-8]}.npz" in self._units_by_name
            groups["val" if paired else next((part for part in parts if part in SPLIT_NAMES), "")].append(
                name
            )
        if "" in groups and not groups.keys() & {"training", "train"}:
            if groups.keys() != {"", "val"}:
                return {}
            groups["train"] = groups[""]
        groups.pop("", None)  # beside a split for training, it is named as not carried over
        return groups

    def _split(self, name: str, subfolder: str, units: list[str]) -> SourceSplit:
        found: dict[str, Findings] = {}
        faults: dict[str, ShardError] = {}
        count = 0
        for unit in units:
            try:
                found[unit] = self._units_by_name[unit]()
            except ShardError as error:
                faults[unit] = error
            else:
                count += len(found[unit].episodes)
                limits.check_count(count, limits.EPISODES, "episodes", self._where)
        kinds = {unit: frozenset(findings.episodes[0].fields) for unit, findings in found.items()}
        acting = [kind for kind in kinds.values() if any(is_action(field.name) for field in kind)]
        others = [fault for fault in faults.values() if isinstance(fault, NotAnEpisodeError)]
        if len(others) > len(found) and len(units) > 1 and not acting:  # a matrix can look like an episode
            raise ShardError(f"{self._no_ranges}: {others[0]}")
        if not found:
            raise next(iter(faults.values()))
        usual = Counter(acting or kinds.values()).most_common(1)[0][0]
        stems = {self._series[unit] for unit in kinds if kinds[unit] == usual and unit in self._series}

        def is_episode(unit: str) -> bool:
            """Whether it is one, if perhaps a spoilt one, and no file of statistics or calibration."""
            if kinds.get(unit) == usual or self._series.get(unit) in stems:
                return True
            if stems and unit not in self._series:
                return False
            if (fault := faults.get(unit)) and not isinstance(fault, NotAnEpisodeError):
                return True
            tables = getattr(fault, "tables", None) or [field.name for field in kinds.get(unit, ())]
            return any(field.name in tables for field in usual)

        units = list(filter(is_episode, units))
        self._used.update(units)
        kept = [found[unit] for unit in units if unit in found]
        split = split_of(
            (episode for findings in kept for episode in findings.episodes),
            name=name,
            subfolder=subfolder,
            where=self._where,
            wanted=self._source.wanted,
            resized=self._source.resized,
            in_order=True,
            cut="; or ".join(list(dict.fromkeys(findings.cut for findings in kept))[:3]),
            bad_episodes=[
                fault for u in units for fault in (found[u].faults if u in found else [str(faults[u])])
            ],
            notes=list(dict.fromkeys(note for findings in kept for note in findings.notes))[:10],
        )
        arrays = {array for findings in kept for array in findings.arrays}
        unread = sorted(arrays - {field.name for field in split.frames.fields})
        gaps = lost_arrays_gap({array for findings in kept for array in findings.not_carried})
        return replace(split, other_fields=unread if self._source.wanted else [], gaps=gaps)
