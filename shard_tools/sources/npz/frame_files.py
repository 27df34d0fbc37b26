"""Sources with one npz per frame, as CALVIN and TACO have."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.errors import ShardError, listed
from playshards.shard_tools.fields import Field, Frame, check_frame, fields_of
from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.sources.browser import Listing, NumberedFiles
from playshards.shard_tools.sources.npz.npy_format import array_members, load_npz
from playshards.shard_tools.sources.source import check_wanted
from playshards.shard_tools.sources.tree import Tree
from playshards.shard_tools.sources.zip_format import Member

FILE_BYTES = 2 * limits.FRAME_BYTES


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
        return cls(tree, files, list(votes.most_common(1)[0][0]), wanted), sorted(
            present - set(wanted or present)
        )

    def part(self, clips: np.ndarray) -> "FrameFiles":
        numbers = self.files.numbers
        rows = np.stack(
            [np.searchsorted(numbers, clips[:, 0]), np.searchsorted(numbers, clips[:, 1] + 1) - 1], 1
        )
        return replace(self, files=self.files.take(ranges.frame_ids(rows)))

    def frames(self) -> Iterator[tuple[int, Frame | ShardError]]:
        for frame_id, member in zip(self.files.numbers.tolist(), self.files):
            try:
                yield frame_id, self._read(member)
            except ShardError as error:
                yield frame_id, error

    def stamp(self) -> int:
        return checksum_of([self.tree.stamp(member) for member in self.files])

    def _read(self, member: Member) -> Frame:
        where = self.tree.where(member.name)
        frame = load_npz(self.tree.read(member, FILE_BYTES), where, self.wanted)
        check_frame(frame, self.fields, where)
        return frame


def find_frames(tree: Tree, listing: Listing, episodes: np.ndarray, where: str) -> NumberedFiles:
    """The series of numbered files that fills the episodes best, sorted and with each id once."""
    groups = listing.numbered()
    scores = [int(ranges.covered(np.repeat(g.numbers, 2).reshape(-1, 2), episodes).sum()) for g in groups]
    if not any(scores):
        raise ShardError(
            f"{where} has no numbered npz files for frames {listed(ranges.described(episodes), 5)}"
        )
    best = [group for group, score in zip(groups, scores) if score == max(scores)]
    if len(best) > 1:
        series = listed(f"{group.stem}*{group.suffix}" for group in best)
        raise ShardError(f"{where} has several series of files that could be the frames: {series}")
    files = best[0].take(np.argsort(best[0].numbers, kind="stable"))
    doubled = np.flatnonzero(np.diff(files.numbers) == 0)
    for row in doubled:
        one, other = files.take(np.array([row, row + 1]))
        if tree.read(one, FILE_BYTES) != tree.read(other, FILE_BYTES):
            raise ShardError(
                f"{tree.where(one.name)} and {other.name} are different files for the same frame"
            )
    # Column-major, so that searching the ids copies nothing.
    return replace(
        files, rows=np.asfortranarray(np.delete(files.rows, doubled, axis=0) if len(doubled) else files.rows)
    )
