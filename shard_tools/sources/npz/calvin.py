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
from playshards.shard_tools.sources.browser import Browser, Listing, NumberedFiles, files_below, read_json
from playshards.shard_tools.sources.episode_list import TRAINING_NAMES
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
    browser = source.browser
    files = browser[folder].files
    if source.npz_layout != "auto":
        raise ValueError(f"npz_layout={source.npz_layout!r} is for files of episodes, but these are frames")
    faults: dict[str, list[str]] = defaultdict(list)
    if RANGES_FILE in files and (subfolder or name in SPLITS or SPLIT_FILE not in files):
        content, where = read_npy(browser.tree, files[RANGES_FILE])
        episodes = {name: ranges.parse_ranges(content, where, faults[name])}
    else:
        where = browser.tree.where(folder + SPLIT_FILE)
        lists = read_json(browser, folder + SPLIT_FILE)
        if not isinstance(lists, dict) or not any(lists.values()):
            raise ShardError(f"{where}: expected lists of [first, last] under 'training' and 'validation'")
        filled = [check_name(own, where) for own in lists if lists[own]]
        episodes = {own: ranges.parse_ranges(lists[own], where, faults[own]) for own in filled}
    everything = np.concatenate(list(episodes.values()))
    episodes, notes = _without_shared_frames(episodes)
    if not subfolder and where.endswith(SPLIT_FILE):
        homes = {own: own for own in sorted(episodes)}
    elif len(episodes.get(name, ())):
        homes = {name: subfolder}
    else:
        raise ShardError(f"{where} lists no episodes for {name}")
    cut = f"as {where.rpartition('/')[2]} lists them"
    splits = [_split(source, folder, own, home, episodes[own], everything) for own, home in homes.items()]
    return [
        replace(split, bad_files=faults[split.name], cut=cut, notes=split.notes + notes) for split in splits
    ]


def _without_shared_frames(episodes: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The splits with no frame that is both trained on and held out, by `kept_apart`'s rule, and a note."""
    training = [name for name in episodes if name in TRAINING_NAMES]
    others = [name for name in episodes if name not in TRAINING_NAMES]
    if not training or not others:
        return episodes, []
    trained = ranges.union(np.concatenate([episodes[name] for name in training]))
    shared = ranges.intersect(trained, ranges.union(np.concatenate([episodes[name] for name in others])))
    if not len(shared):
        return episodes, []
    losing = training if len(ranges.subtract(trained, shared)) else others
    apart = episodes | {name: ranges.subtract(episodes[name], shared) for name in losing}
    note = (
        f"the source lists frames {listed(ranges.described(shared), 10)} under both {listed(training)} and "
        f"{listed(others)}. So that nothing is both trained and validated on, they are left out of "
        f"{listed(losing)}"
    )
    return {name: own for name, own in apart.items() if len(own) or name not in losing}, [note]


def _split(
    source: Source, folder: str, name: str, subfolder: str, episodes: np.ndarray, everything: np.ndarray
) -> SourceSplit:
    """`everything` has the episodes of all the splits that share the folder."""
    browser = source.browser
    listing = browser[folder]
    where = browser.tree.where(folder)
    limits.check_count(len(episodes), limits.EPISODES, "episodes", where)
    files = find_frames(browser.tree, listing, episodes, where)
    present = ranges.runs(files.numbers)
    needed = ranges.union(episodes)
    missing = ranges.subtract(needed, present)
    digits = int(files.rows[0, 1])
    missing_names = [
        " to ".join(files.name(frame_id, digits).removeprefix(folder) for frame_id in sorted(set(run)))
        for run in missing.tolist()
    ]
    notes = []
    stray = ranges.subtract(present, everything)
    if len(stray):
        count = counted(ranges.lengths(stray).sum(), "frame")
        notes.append(f"{count} outside every episode, not converted: {listed(ranges.described(stray), 10)}")
    frames, unread = FrameFiles.sampled(browser.tree, files, needed, source.wanted)
    split = SourceSplit(
        name,
        subfolder,
        where,
        episodes,
        frames,
        missing,
        missing_names,
        meaning={"include_last_frame": False},
        other_fields=unread,
        notes=notes,
    )
    other_series = [
        group for group in listing.numbered() if (group.stem, group.suffix) != (files.stem, files.suffix)
    ]
    unused = [member.name for group in other_series for member in group]
    unused += [*listing.files, *(f"{inner}/" for inner in listing.folders)]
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
        faults = []
        present: set[str] = set()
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
        return zip(self.files.numbers.tolist(), self.tree.map(self._frame, self.files))

    def stamp(self) -> int:
        return checksum_of([self.tree.stamp(member) for member in self.files])

    def _frame(self, member: SourceFile) -> Frame | ShardError:
        where = self.tree.where(member.name)
        try:
            frame = load_npz(self.tree.read(member, FILE_BYTES), where, self.wanted)
            check_frame(frame, self.fields, where)
        except ShardError as error:
            self.tree.check_reachable()
            return error
        return frame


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
    if len(doubled):
        files = replace(files, rows=np.delete(files.rows, doubled, axis=0))
    return replace(files, rows=np.asfortranarray(files.rows))  # so that searching the ids copies nothing


def read_annotation_set(tree: Tree, sentences: SourceFile | None, goals: SourceFile | None) -> AnnotationSet:
    found = AnnotationSet(None, None)
    if sentences:
        found = replace(found, sentences=Annotations.from_calvin(*read_npy(tree, sentences)))
    if goals:
        found = replace(found, goals=annotations.goals_from_calvin(*read_npy(tree, goals)))
    return found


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
    notes = list(split.notes)
    if names:
        notes.append(f"not carried over: {listed(sorted(names), 10)}")
    homes = {name: f"{folder}{name}/" for name in sets} | {ROOT_SET: folder}
    return replace(
        split,
        scenes=_scenes(browser, folder),
        annotations=split.annotations | sets,
        annotation_files={name: browser.tree.where(homes[name] + SENTENCES_FILE) for name in sets},
        side_files=dict(_copied_files(browser, folder)),
        notes=notes,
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
    tree = browser.tree
    where = tree.where(folder)
    members = []
    if statistics := browser[folder].files.get(STATISTICS_FILE):
        members.append(statistics)
    for member in files_below(browser, folder, HYDRA_FOLDER):
        members.append(member)
        limits.check_count(len(members), limits.SIDE_FILES, f"files or more in {HYDRA_FOLDER}", where)
    what = f"{where}: {STATISTICS_FILE} with {HYDRA_FOLDER}"
    limits.check_size(sum(map(tree.size, members)), limits.SIDE_BYTES, what)
    for member in sorted(members):
        yield check_name(member.name.removeprefix(folder), where), tree.read_metadata(member)
