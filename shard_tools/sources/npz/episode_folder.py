"""Splits from a folder of episode files, which may lie in a folder per episode or per task."""

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, Frame, check_frame, fields_of
from playshards.shard_tools.format import conventions
from playshards.shard_tools.format.conventions import MARKER, RANGES_FILE, SPLIT_NAMES, is_action
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.browser import NumberedFiles
from playshards.shard_tools.sources.episode_frames import KeptOpen
from playshards.shard_tools.sources.episode_list import Fault, SourceEpisode, Survey, natural_key
from playshards.shard_tools.sources.npz import episode_file
from playshards.shard_tools.sources.npz.calvin import FILE_BYTES
from playshards.shard_tools.sources.npz.npy_format import array_members, load_npz
from playshards.shard_tools.sources.npz.npz_file import open_arrays
from playshards.shard_tools.sources.npz.timeline import NotAnEpisodeError
from playshards.shard_tools.sources.source import Source, SourceSplit
from playshards.shard_tools.sources.tree import Tree, reading


class EpisodeFolder:
    """The npz files in and below a folder."""

    def __init__(self, source: Source, top: str) -> None:
        self._source = source
        self._browser = source.browser
        self._tree = source.browser.tree
        self._top = top
        self._where = self._tree.where(top)
        if self._browser.lone:
            self._where = self._browser.where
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
        if not subfolder and self._source.npz_layout != "whole":
            groups = self._by_split()
            if len(groups) > 1:
                return [self._split(label, label, groups[label]) for label in sorted(groups)]
        return [self._split(name, subfolder, list(self._units_by_name))]

    def unused(self) -> Iterator[str]:
        """After `splits`: the files and folders that hold no episode."""
        return self._browser.leftovers(self._used, self._top)

    def _folders(self) -> list[str]:
        listing = self._browser[self._top]
        whole = listing.has_npz() and self._source.npz_layout == "whole"
        if listing.numbered() or self._browser.lone or whole:
            return [self._top]
        # A folder with the marker holds shards, perhaps of this very source.
        inner = [f for f in self._browser.walk(self._top) if "/." not in f"/{f.removeprefix(self._top)}"][1:]
        below = [f for f in inner if self._browser[f].has_npz() and MARKER not in self._browser[f].files]
        if sum(self._browser[folder].npz_count() for folder in below) <= listing.npz_count():
            return [self._top]
        if datasets := [self._tree.where(f) for f in below if RANGES_FILE in self._browser[f].files]:
            raise ShardError(f"{self._where} holds whole datasets. Convert each: {listed(datasets, 5)}")
        return below

    def _units(self, folder: str) -> Iterator[tuple[str, Callable[[], Survey]]]:
        """What to inspect in a folder, by name: each file, or the folder if it is one episode."""
        listing = self._browser[folder]
        nested = folder != self._top
        values = {}
        if nested:
            values["folder"] = folder.removeprefix(self._top)[:-1]
        inspect = partial(episode_file.inspect, self._source, values=values)
        if groups := listing.numbered():
            series = max(groups, key=lambda group: len(group.rows))
            if (nested or len(series.rows) > 100) and (cause := self._why_not_episodes(series)):
                if not nested:  # fail at once, rather than after opening millions of frames
                    raise ShardError(f"{self._no_ranges}: {cause}")
                self._used.update(member.name for member in series)
                yield folder, partial(_inspect_steps, self._source, folder, series, values)
                return
            self._series.update((member.name, group.stem) for group in groups for member in group)
        members = listing.npz()
        if self._browser.lone:
            members = list(listing.files.values())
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

    def _complete_each_other(self, members: Sequence[SourceFile]) -> bool:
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
            named = next((part for part in parts if part in SPLIT_NAMES), "")
            groups["val" if paired else named].append(name)
        if "" in groups and not groups.keys() & {"training", "train"}:
            if groups.keys() != {"", "val"}:
                return {}
            groups["train"] = groups[""]
        groups.pop("", None)  # beside a split for training, it is named as not carried over
        return groups

    def _inspected(self, unit: str) -> Survey | ShardError:
        try:
            return self._units_by_name[unit]()
        except ShardError as error:
            return error

    def _split(self, name: str, subfolder: str, units: list[str]) -> SourceSplit:
        found: dict[str, Survey] = {}
        faults: dict[str, ShardError] = {}
        count = 0
        for unit, findings in zip(units, self._tree.map(self._inspected, units)):
            if isinstance(findings, ShardError):
                faults[unit] = findings
            else:
                found[unit] = findings
                count += len(findings.episodes[""])
                limits.check_count(count, limits.EPISODES, "episodes", self._where)
        kinds = {unit: frozenset(findings.episodes[""][0].fields) for unit, findings in found.items()}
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

        survey = Survey()
        lost_count = 1 if count == len(found) else None  # the episodes that a bad file stands for
        for unit in filter(is_episode, units):
            if not unit.endswith("/"):
                self._used.add(unit)
            if unit in found:
                survey.add(found[unit])
            else:
                survey.faults[""].append(Fault(str(faults[unit]), self._tree.where(unit), lost_count))
        return survey.split(self._source, "", name, subfolder, self._where)


@dataclass(frozen=True)
class FileSteps:
    tree: Tree
    files: NumberedFiles  # in order
    known: frozenset[str]  # the first step's arrays

    def read(self, fields: Sequence[Field], start: int, stop: int, files: KeptOpen) -> Iterator[Frame]:
        unread = self.known - {field.name for field in fields}
        for member in self.files.take(np.arange(start, stop)):
            where = self.tree.where(member.name)
            content = self.tree.read(member, FILE_BYTES)
            with reading(where):
                frame = load_npz(content, where, array_members(io.BytesIO(content)).keys() - unread)
            check_frame(frame, fields, where)
            yield frame

    def stamp(self) -> Any:
        return checksum_of([self.tree.stamp(member) for member in self.files])


def _inspect_steps(source: Source, folder: str, files: NumberedFiles, values: Mapping[str, Any]) -> Survey:
    """A folder with an npz for each step of one episode. The first gives the fields and the sentence."""
    tree = source.browser.tree
    where = tree.where(folder)
    files = files.take(np.argsort(files.numbers))
    gaps = np.diff(files.numbers)
    for row in np.flatnonzero((gaps != gaps.min(initial=1 << 62)) | (gaps == 0)):
        before, after = files.take(np.array([row, row + 1]))
        raise ShardError(f"{where} lacks or repeats steps between {before.name} and {after.name}")
    with open_arrays(tree, list(files.take(np.array([0])))) as arrays:
        texts = [name for name, h in arrays.headers.items() if h.dtype.kind == "U" and not h.shape]
        texts = conventions.sentence_names(texts, source.sentences)[:1]
        sentence = "".join(arrays.whole(name).item() for name in texts)
        fields = fields_of({name: arrays.whole(name) for name in arrays.shapes}, arrays.where)
    steps = FileSteps(tree, files, frozenset(arrays.headers))
    found = Survey(arrays=set(arrays.shapes), lost_arrays=arrays.headers.keys() - {*arrays.shapes, *texts})
    found.episodes[""] = [
        SourceEpisode(where, len(files.rows), fields, steps, sentence, values, "".join(texts))
    ]
    found.cuts.add("one for each folder, with a file per step, of which the first gives any sentence")
    return found
