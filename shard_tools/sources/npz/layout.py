"""Finding the splits of a source, and everything in them that a conversion carries over."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

import numpy as np

from playshards.shard_tools import ranges
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.annotations import (
    GOALS_FILE,
    SENTENCES_FILE,
    Annotations,
    AnnotationSet,
    goals_from_calvin,
)
from playshards.shard_tools.format.calvin_names import HYDRA_FOLDER, RANGES_FILE, SCENES_FILE, STATISTICS_FILE
from playshards.shard_tools.format.manifest import MANIFEST, SPLITS, check_name
from playshards.shard_tools.format.split import ROOT_SET
from playshards.shard_tools.sources.npz import episode_files
from playshards.shard_tools.sources.npz.frame_files import FrameFiles, find_frames
from playshards.shard_tools.sources.npz.npy_format import load_npy
from playshards.shard_tools.sources.source import FrameSource, Source, SourceSplit
from playshards.shard_tools.sources.tree import Browser, Listing, Tree, reading
from playshards.shard_tools.sources.zip_format import Member

SPLIT_FILE = "split.json"
_KNOWN_FILES = {
    RANGES_FILE,
    SPLIT_FILE,
    SCENES_FILE,
    STATISTICS_FILE,
    SENTENCES_FILE,
    GOALS_FILE,
    "ep_lens.npy",
}
_DEEPEST = 32


def recognises(source: Source) -> bool:
    return True


def find_splits(source: Source) -> list[SourceSplit]:
    browser, wanted = source.browser, source.wanted
    top = _descend(browser, "")
    if named := _split_folders(browser[top]):
        finders = [
            _Finder(browser, _descend(browser, f"{top}{name}/", in_split=True), wanted) for name in named
        ]
        return [finder.split(name.lower(), name.lower()) for finder, name in zip(finders, named)]
    finder = _Finder(browser, top, wanted)
    name = PurePosixPath(top).name or (
        browser.tree.path.stem if browser.tree.zipped else browser.tree.path.name
    )
    name = name.lower() if name.lower() in SPLITS else name
    if SPLIT_FILE in browser[top].files and not (name in SPLITS and RANGES_FILE in browser[top].files):
        return [finder.split(name, name, shared=True) for name in finder.split_file()]
    return [finder.split(name, "")]


def read_annotation_set(tree: Tree, sentences: Member | None, goals: Member | None) -> AnnotationSet:
    def load(member: Member) -> tuple[object, str]:
        where = tree.where(member.name)
        return load_npy(tree.read_metadata(member), where), where

    return AnnotationSet(
        Annotations.from_calvin(*load(sentences)) if sentences else None,
        goals_from_calvin(*load(goals)) if goals else None,
    )


def _split_folders(listing: Listing) -> list[str]:
    return sorted((name for name in listing.folders if name.lower() in SPLITS), key=str.lower)


def _descend(browser: Browser, folder: str, *, in_split: bool = False) -> str:
    """Step through the wrapper folders that zipping and unzipping add."""
    for _ in range(_DEEPEST):
        listing = browser[folder]
        inner = [name for name in listing.folders if not name.startswith(".")]
        holds_data = (
            listing.numbered() or listing.other_npz() or {RANGES_FILE, SPLIT_FILE} & listing.files.keys()
        )
        if holds_data or (_split_folders(listing) and not in_split) or len(inner) != 1:
            break
        folder += f"{inner[0]}/"
    return folder


class _Finder:
    """Reads the metadata of one folder of frames or episodes."""

    def __init__(self, browser: Browser, folder: str, wanted: Sequence[str] | None) -> None:
        self._browser, self._tree, self._folder, self._wanted = browser, browser.tree, folder, wanted
        self._listing = browser[folder]
        self._where = self._tree.where(folder)

    def split_file(self) -> dict[str, np.ndarray]:
        where = self._tree.where(self._folder + SPLIT_FILE)
        with reading(where):
            content = json.loads(self._tree.read_metadata(self._listing.files[SPLIT_FILE]))
        if not isinstance(content, dict) or not any(content.values()):
            raise ShardError(f"{where}: expected lists of [first, last] under 'training' and 'validation'")
        return {
            check_name(name, where): ranges.parse_ranges(rows, where)
            for name, rows in content.items()
            if rows
        }

    def split(self, name: str, subfolder: str, *, shared: bool = False) -> SourceSplit:
        """`shared` says that the folder holds other splits' frames and annotations too."""
        notes: list[str] = []
        bad_files: list[str] = []
        missing, missing_names, others = ranges.as_ranges([]), [], ranges.as_ranges([])
        frames: FrameSource
        if self._listing.files.keys() & {RANGES_FILE, SPLIT_FILE}:
            episodes, others = self._ranges(name, shared)
            files = find_frames(self._tree, self._listing, episodes, self._where)
            present = ranges.runs(files.numbers)
            missing = ranges.subtract(ranges.union(episodes), present)
            digits = int(files.rows[0, 1])
            missing_names = [
                " to ".join(files.name(i, digits).removeprefix(self._folder) for i in sorted(set(run)))
                for run in missing.tolist()
            ]
            frames = FrameFiles.sampled(self._tree, files, ranges.union(episodes), self._wanted)
            if len(stray := ranges.subtract(present, np.concatenate([episodes, others]))):
                count, shown = ranges.lengths(stray).sum(), listed(ranges.described(stray), 10)
                notes.append(f"{counted(count, 'frame')} outside every episode, not converted: {shown}")
            series = [g for g in self._listing.numbered() if (g.stem, g.suffix) != (files.stem, files.suffix)]
            unused = [*(member for group in series for member in group), *self._listing.other_npz()]
        else:
            frames, unused = self._episode_files(bad_files)
            episodes = frames.episodes
            for field in frames.fields:
                if field.short:
                    notes.append(f"{field.name} is a step shorter than its episodes; windows pad that step")
        annotations = self._annotations(episodes, others)
        if names := self._not_carried(unused, annotations):
            notes.append(f"not carried over: {listed(names, 10)}")
        files_of = {
            s: f"{self._where}/{'' if s == ROOT_SET else s + '/'}{SENTENCES_FILE}" for s in annotations
        }
        return SourceSplit(
            name, subfolder, self._where, episodes, frames, missing, missing_names, bad_files,
            self._scenes(), annotations, files_of, dict(self._side_files()), notes=notes,
        )  # fmt: skip

    def _ranges(self, name: str, shared: bool) -> tuple[np.ndarray, np.ndarray]:
        """The split's episodes, and those of other splits in the same folder."""
        others = [ranges.as_ranges([])]
        if shared or RANGES_FILE not in self._listing.files:
            where, splits = self._tree.where(self._folder + SPLIT_FILE), self.split_file()
            episodes = splits.pop(name, ranges.as_ranges([]))
            others += splits.values()
        else:
            where = self._tree.where(self._folder + RANGES_FILE)
            content = self._tree.read_metadata(self._listing.files[RANGES_FILE])
            episodes = ranges.parse_ranges(load_npy(content, where), where)
        if not len(episodes):
            raise ShardError(f"{where} lists no episodes for {name}")
        return episodes, np.concatenate(others)

    def _episode_files(self, bad_files: list[str]) -> tuple[episode_files.EpisodeFiles, list[Member]]:
        """The episode files, and the npz files that are something else."""
        if MANIFEST in self._listing.files and "tables" in self._listing.folders:
            raise ShardError(f"{self._where} already holds shards; give the npz dataset as the source")
        groups = self._listing.numbered()
        if not groups and not self._listing.other_npz():
            found = listed(sorted([*self._listing.folders, *self._listing.files]), 10)
            raise ShardError(
                f"{self._where} holds neither npz files nor training and validation folders: {found}"
            )
        no_ranges = (
            f"{self._tree.where(self._folder + RANGES_FILE)} is missing, and the npz files are not episodes"
        )
        if groups:  # fail at once, rather than after opening millions of frames
            try:
                largest = max(groups, key=lambda group: len(group.rows))
                episode_files.inspect(self._tree, next(iter(largest.take(np.array([0])))), self._wanted)
            except episode_files.NotAnEpisodeError as error:
                if len(largest.rows) > 100:
                    raise ShardError(f"{no_ranges}: {error}") from None
            except ShardError:
                pass  # reported below with the others

        numbered = [member for group in groups for member in group]
        found_in: dict[Member, tuple[int, list[Field]]] = {}
        faults: dict[Member, ShardError] = {}
        for member in episode_files.in_natural_order([*numbered, *self._listing.other_npz()]):
            try:
                found_in[member] = episode_files.inspect(self._tree, member, self._wanted)
            except ShardError as error:
                faults[member] = error
        others = [fault for fault in faults.values() if isinstance(fault, episode_files.NotAnEpisodeError)]
        if len(others) > len(found_in):  # a lone calibration matrix can look like an episode
            raise ShardError(f"{no_ranges}: {others[0]}")
        if not found_in:
            raise next(iter(faults.values()))
        usual = list(Counter(tuple(fields) for _, fields in found_in.values()).most_common(1)[0][0])
        for member, (_, fields) in list(found_in.items()):
            if fields != usual:
                del found_in[member]
                odd = listed(f"{f}{' a step short' * f.short}" for f in fields if f not in usual)
                absent = listed(f"{f}{' a step short' * f.short}" for f in usual if f not in fields)
                faults[member] = ShardError(
                    f"{self._tree.where(member.name)} has {odd} where others have {absent}"
                )
        # Beside numbered episodes, a file without a number, such as calibration.npz, is no episode gone bad.
        series = set(numbered)
        unused = [member for member in faults if member not in series and series & found_in.keys()]
        bad_files += [str(fault) for member, fault in faults.items() if member not in unused]
        lengths = np.array([length for length, _ in found_in.values()])
        episodes = np.stack([np.cumsum(lengths) - lengths, np.cumsum(lengths) - 1], axis=1)
        return episode_files.EpisodeFiles(self._tree, list(found_in), episodes, usual, episodes), unused

    def _annotations(self, episodes: np.ndarray, others: np.ndarray) -> dict[str, AnnotationSet]:
        folders = {name: self._browser[f"{self._folder}{name}/"] for name in sorted(self._listing.folders)}
        sets = {}
        for name, listing in [(ROOT_SET, self._listing), *folders.items()]:
            members = listing.files.get(SENTENCES_FILE), listing.files.get(GOALS_FILE)
            if any(members):
                found = read_annotation_set(self._tree, *members)
                if sentences := found.sentences:
                    spans = sentences.ranges
                    elsewhere = ranges.covered(spans, others) & ~ranges.covered(spans, episodes)
                    found = AnnotationSet(sentences.select(~elsewhere), found.goals)
                sets[check_name(name, self._where)] = found
        return sets

    def _scenes(self) -> dict[str, list[int]]:
        if SCENES_FILE not in self._listing.files:
            return {}
        where = self._tree.where(self._folder + SCENES_FILE)
        content = load_npy(self._tree.read_metadata(self._listing.files[SCENES_FILE]), where)
        scenes = (
            {str(k): ranges.parse_ranges(v, where) for k, v in content.items()}
            if type(content) is dict
            else None
        )
        if scenes is None or any(len(span) != 1 for span in scenes.values()):
            raise ShardError(f"{where}: expected a dict from scene name to [first, last]")
        return {name: span[0].tolist() for name, span in sorted(scenes.items())}

    def _side_files(self) -> Iterator[tuple[str, bytes]]:
        members = [self._listing.files[STATISTICS_FILE]] if STATISTICS_FILE in self._listing.files else []
        folders = [f"{self._folder}{HYDRA_FOLDER}/"] if HYDRA_FOLDER in self._listing.folders else []
        for folder in folders:
            listing = self._browser[folder]
            members += listing.files.values()
            if folder.count("/") < _DEEPEST:
                folders += [f"{folder}{name}/" for name in listing.folders]
        for member in sorted(members):
            yield (
                check_name(member.name.removeprefix(self._folder), self._where),
                self._tree.read_metadata(member),
            )

    def _not_carried(self, npz: list[Member], annotations: dict[str, AnnotationSet]) -> list[str]:
        files = [
            name for name in self._listing.files.keys() - _KNOWN_FILES if not name.lower().endswith(".npz")
        ]
        files += [f"{name}/" for name in self._listing.folders - annotations.keys() - {HYDRA_FOLDER}]
        for name in annotations.keys() & self._listing.folders:
            files += [
                f"{name}/{file}"
                for file in self._browser[f"{self._folder}{name}/"].files.keys() - _KNOWN_FILES
            ]
        return sorted(files + [member.name.removeprefix(self._folder) for member in npz])
