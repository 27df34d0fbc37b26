"""CALVIN's layout: an npz per frame, a list of the episodes, and annotations and scenes beside them."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.fields import Field, Frame, check_frame, fields_of
from playshards.shard_tools.format import annotations
from playshards.shard_tools.format.annotations import GOALS_FILE, SENTENCES_FILE, Annotations, AnnotationSet
from playshards.shard_tools.format.conventions import HYDRA_FOLDER, RANGES_FILE, SCENES_FILE, STATISTICS_FILE
from playshards.shard_tools.format.manifest import SPLITS, check_name, checksum_of
from playshards.shard_tools.format.split import ROOT_SET
from playshards.shard_tools.sources.archives import SourceFile
from playshards.shard_tools.sources.browser import Browser, Listing, NumberedFiles, read_json
from playshards.shard_tools.sources.npz.npy_format import array_members, load_npy, load_npz
from playshards.shard_tools.sources.source import Source, SourceSplit, check_wanted
from playshards.shard_tools.sources.tree import Tree

FILE_BYTES = 2 * limits.FRAME_BYTES
SPLIT_FILE = "split.json"
_KNOWN = {RANGES_FILE, SPLIT_FILE, SCENES_FILE, STATISTICS_FILE, SENTENCES_FILE, GOALS_FILE, "ep_lens.npy"}


def has_ranges(listing: Listing) -> bool:
    return RANGES_FILE in listing.files or SPLIT_FILE in listing.files


def frame_splits(source: Source, folder: str, name: str, subfolder: str) -> list[SourceSplit]:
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
        if not isinstance(lists := read_json(browser, folder + SPLIT_FILE), dict) or not any(lists.values()):
            raise ShardError(f"{where}: expected lists of [first, last] under 'training' and 'validation'")
        filled = [check_name(own, where) for own in lists if lists[own]]
        episodes = {own: ranges.parse_ranges(lists[own], where, faults[own]) for own in filled}
    is_whole = not subfolder and where.endswith(SPLIT_FILE)
    if not is_whole and not len(episodes.get(name, ())):
        raise ShardError(f"{where} lists no episodes for {name}")
    cut = f"as {where.rpartition('/')[2]} lists them"
    homes = {own: own for own in sorted(episodes)} if is_whole else {name: subfolder}
    splits = (_split(source, folder, own, home, episodes) for own, home in homes.items())
    return [replace(split, bad_files=faults[split.name], cut=cut) for split in splits]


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
    split = SourceSplit(name, subfolder, where, episodes, frames, missing, missing_names)
    split = replace(split, other_fields=unread, notes=notes)
    series = [g for g in listing.numbered() if (g.stem, g.suffix) != (files.stem, files.suffix)]
    unused = [*(m.name for g in series for m in g), *listing.files, *(f"{f}/" for f in listing.folders)]
    return with_side_files(split, browser, folder, unused, everything)


@dataclass(frozen=True)
class FrameFiles:
    tree: Tree
    files: NumberedFiles  # sorted by frame id
    fields: list[Field]
    wanted: Sequence[str] | None

    @classmethod
    def sampled(
        cls, tree: Tree, files: NumberedFiles, needed: np.ndarray, wanted: Sequence[str] | None
    ) -> tuple["FrameFiles", list[str]]:
        """The frames, and the fields that were not wanted.

        The fields are learnt from several frames, so that one odd frame takes the blame and not all others.
        """
        candidates = cls(tree, files, [], wanted).part(needed).files
        rows = np.unique(np.linspace(0, len(candidates.rows) - 1, 7).astype(np.int64))
        votes: Counter[tuple[Field, ...]] = Counter()
        faults, present = [], set[str]()
        for member in candidates.take(rows):
            where = tree.where(member.name)
            try:
                content = tree.read(member, FILE_BYTES)
                frame = load_npz(content, where, wanted)
                names = array_members(io.BytesIO(content)).keys()
                check_wanted(wanted, names, where)
                present |= names
                votes[tuple(fields_of(frame, where))] += 1
            except ShardError as error:
                faults.append(error)
        if not votes:
            raise faults[0]
        unread = sorted(present - set(wanted or present))
        return cls(tree, files, list(votes.most_common(1)[0][0]), wanted), unread

    def part(self, clips: np.ndarray) -> "FrameFiles":
        rows = np.searchsorted(self.files.numbers, clips + np.array([0, 1])) - [0, 1]
        return replace(self, files=self.files.take(ranges.frame_ids(rows)))

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        for frame_id, member in zip(self.files.numbers.tolist(), self.files):
            try:
                where = self.tree.where(member.name)
                frame = load_npz(self.tree.read(member, FILE_BYTES), where, self.wanted)
                check_frame(frame, self.fields, where)
                yield frame_id, frame
            except ShardError as error:
                yield frame_id, error

    def stamp(self) -> int:
        return checksum_of([self.tree.stamp(member) for member in self.files])


def find_frames(tree: Tree, listing: Listing, episodes: np.ndarray, where: str) -> NumberedFiles:
    """The series of numbered files that fills the episodes best, sorted and with each id once."""
    groups = listing.numbered()
    scores = [int(ranges.covered(np.repeat(g.numbers, 2).reshape(-1, 2), episodes).sum()) for g in groups]
    if not any(scores):
        spans = listed(ranges.described(episodes), 5)
        raise ShardError(f"{where} has no numbered npz files for frames {spans}")
    best = [group for group, score in zip(groups, scores) if score == max(scores)]
    if len(best) > 1:
        series = listed(f"{group.stem}*{group.suffix}" for group in best)
        raise ShardError(f"{where} has several series of files that could be the frames: {series}")
    files = best[0].take(np.argsort(best[0].numbers, kind="stable"))
    doubled = np.flatnonzero(np.diff(files.numbers) == 0)
    for row in doubled:
        one, other = files.take(np.array([row, row + 1]))
        if tree.read(one, FILE_BYTES) != tree.read(other, FILE_BYTES):
            both = f"{tree.where(one.name)} and {other.name}"
            raise ShardError(f"{both} are different files for the same frame")
    rows = np.delete(files.rows, doubled, axis=0) if len(doubled) else files.rows
    return replace(files, rows=np.asfortranarray(rows))  # so that searching the ids copies nothing


def read_annotation_set(tree: Tree, sentences: SourceFile | None, goals: SourceFile | None) -> AnnotationSet:
    return AnnotationSet(
        Annotations.from_calvin(*read_npy(tree, sentences)) if sentences else None,
        annotations.goals_from_calvin(*read_npy(tree, goals)) if goals else None,
    )


def read_npy(tree: Tree, member: SourceFile) -> tuple[object, str]:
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
