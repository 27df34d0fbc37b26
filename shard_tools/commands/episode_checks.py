"""Running every check over the episodes of a split."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any
from uuid import uuid4

import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.commands.camera_checks import CameraChecks
from playshards.shard_tools.commands.dataset_notes import Summaries, merge_into, summaries_of
from playshards.shard_tools.commands.episode_frames import Run, read_frames, sentence_sets, stored_runs
from playshards.shard_tools.commands.episode_numbers import EpisodeNumbers
from playshards.shard_tools.commands.findings import KINDS, Finding
from playshards.shard_tools.commands.value_checks import ValueChecks
from playshards.shard_tools.conversion.backends import workers
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split

_FRAMES_FOR_A_SECOND = 15  # where the rate is unknown
_TASK_FRAMES = 50_000
_TASK_BYTES = 256 * limits.MIB
_LOOKALIKES = 8  # a replay in many scenes has one fingerprint, and is compared with only this many


@dataclass
class Outcome:
    """What the checks made of some episodes."""

    findings: list[Finding] = field(default_factory=list)
    summaries: Summaries = field(default_factory=dict)
    fingerprints: dict[tuple[int, ...], bytes] = field(default_factory=dict)  # by episode, first and last

    def add(self, other: "Outcome") -> None:
        self.findings += other.findings
        merge_into(self.summaries, other.summaries)
        self.fingerprints |= other.fingerprints


class EpisodeChecks:
    """The checks of one split, for these cameras or else the usual ones. A worker opens the split anew."""

    def __init__(self, split: Split, cameras: Sequence[str] | None = None) -> None:
        space = obs_space_of(split.manifest)
        pictures = [*space["rgb_obs"], *space["depth_obs"]]
        if cameras is None:
            cameras = pictures
        second = max(5, round(split.meaning.fps or _FRAMES_FOR_A_SECOND))
        self.split = split
        self.values = ValueChecks(split, {*pictures, *cameras}, second)
        self.pictures = CameraChecks(split, cameras, second)
        self._state_fields = space["state_obs"]
        self._shortest = min(np.median(ranges.lengths(split.episodes)) / 3, 3 * second)
        self._visit = uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"split": str(self.split.store.location)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, split=_opened(state["split"], state["_visit"]))

    def of_split(self, jobs: int) -> Outcome:
        """Check every episode, under a progress bar. The worst findings come first."""
        tasks = self._tasks()
        calls = (partial(self._of_runs, task) for task in tasks)
        sizes = [int(ranges.lengths(task[:, 1:]).sum()) for task in tasks]
        outcome = Outcome()
        with workers("local", min(jobs, len(tasks)), progress=True) as pool:
            for part in pool.map(f"checking {self.split.manifest.split}", calls, sizes, "frame"):
                outcome.add(part)
        outcome.findings = self._completed(outcome)
        return outcome

    def of_episode(self, episode: int) -> list[Finding]:
        runs = stored_runs(self.split)
        own = runs[runs[:, 0] == episode]
        outcome = self._of_runs(own)
        # Only an earlier episode of the same length can be its original.
        is_as_long = np.isin(ranges.lengths(runs[:, 1:]), ranges.lengths(own[:, 1:]))
        for row in runs[is_as_long & (runs[:, 0] < episode)].tolist():
            outcome.fingerprints[tuple(row)] = self._fingerprint(Run(self.split, *row))
        return [finding for finding in self._completed(outcome) if finding.episode == episode]

    def _tasks(self) -> list[np.ndarray]:
        """The stored runs, in groups that are each a worker's task."""
        runs = stored_runs(self.split)
        frame_bytes = sum(self.split.fields[name].frame_bytes for name in self.pictures.cameras)
        task_frames = np.clip(_TASK_BYTES // max(1, frame_bytes), 1, _TASK_FRAMES)
        lengths = ranges.lengths(runs[:, 1:])
        task_numbers = (lengths.cumsum() - lengths) // task_frames
        return np.split(runs, np.flatnonzero(np.diff(task_numbers)) + 1)

    def _of_runs(self, rows: np.ndarray) -> Outcome:
        outcome = Outcome()
        for row in rows.tolist():
            run = Run(self.split, *row)
            joints = self.values.joints(run)
            outcome.findings += self.values.findings(run, joints)
            outcome.findings += self.pictures.findings(run, partial(self.values.robot_moves, joints))
            first, last = self.split.episodes[run.episode].tolist()
            if last + 1 - first <= self._shortest:
                outcome.findings.append(run.throughout("too_short", f"{last + 1 - first} frames"))
            merge_into(outcome.summaries, summaries_of(joints, self._state_fields))
            outcome.fingerprints[tuple(row)] = self._fingerprint(run)
        return outcome

    def _fingerprint(self, run: Run) -> bytes:
        """A digest of the states and actions or, if none move, of three frames of each camera."""
        digest = hashlib.blake2b(str(len(run)).encode(), digest_size=16)
        if self.values.moving:
            for name in self.values.moving:
                digest.update(read_frames(self.split, name, np.arange(run.first, run.last + 1)).tobytes())
        elif self.pictures.cameras:
            for name in self.pictures.cameras:
                digest.update(run.three_frames(name).tobytes())
        else:  # nothing shows that two episodes are the same
            digest.update(f" {run.first}".encode())
        return digest.digest()

    def _completed(self, outcome: Outcome) -> list[Finding]:
        """The findings, with those that take several episodes to tell. The worst come first."""
        return sorted([*outcome.findings, *self._duplicates(outcome), *self._without_sentence()], key=_rank)

    def _duplicates(self, outcome: Outcome) -> Iterator[Finding]:
        numbers = EpisodeNumbers(self.split)
        originals: dict[bytes, list[Run]] = defaultdict(list)
        for row, fingerprint in sorted(outcome.fingerprints.items()):
            run = Run(self.split, *row)
            earlier = originals[fingerprint]
            same = next((other for other in earlier if self.pictures.look_alike(other, run)), None)
            if same:
                yield run.throughout("duplicate", f"the same as episode {numbers[same.episode]}")
            elif len(earlier) < _LOOKALIKES:
                earlier.append(run)

    def _without_sentence(self) -> Iterator[Finding]:
        """The episodes without a sentence, in a split where others have one."""
        split = self.split
        spans = []
        for found in map(split.annotations, sentence_sets(split)):
            spans += [span for span, text in zip(found.ranges, found.texts) if text.strip()]
        if not spans or split.manifest.language_only:
            return
        bare_frames = ranges.subtract(split.episodes, ranges.as_ranges(spans))
        for episode in np.flatnonzero(ranges.covered(split.episodes, bare_frames)).tolist():
            run = Run(split, episode, *split.episodes[episode].tolist())
            yield run.throughout("missing_sentence", "no sentence")


def _rank(finding: Finding) -> tuple[int, str, int, int, int]:
    """By kind and field, and then the longest first."""
    first, last = finding.frames
    return KINDS.index(finding.kind), finding.field or "", first - last, finding.episode, first


@lru_cache(1)  # once for each process and check, since sending the index with every task would cost more
def _opened(location: str, visit: str) -> Split:
    return Split(location)
