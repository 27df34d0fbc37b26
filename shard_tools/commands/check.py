"""`check`: find the episodes and frames that should not be trained on, and mark them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from itertools import groupby

import click
import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.commands.episode_checks import IDLE_KINDS, EpisodeChecks, Finding, stored_runs
from playshards.shard_tools.commands.options import jobs_option, parse_names, refuse_given
from playshards.shard_tools.conversion.backends import workers
from playshards.shard_tools.editing.added_fields import add_field
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.format.split import Split, split_locations

_FAULTS = ("nan", "outlier", "jump", "frozen", "black", "gap", "duplicate", "too_short", "missing_sentence")
KINDS = (*_FAULTS, *IDLE_KINDS)  # worst first
_TASK_FRAMES, _TASK_BYTES = 50_000, 256 * limits.MIB
_LOOKALIKES = 8  # a replay in many scenes has one fingerprint, and is compared with only this many

Fingerprints = dict[tuple[int, ...], bytes]  # by episode, first and last frame


def find_faults(checks: EpisodeChecks, jobs: int = 1, only: int | None = None) -> list[Finding]:
    """The findings of a split, under a progress bar, or of `only` one episode. The worst come first."""
    runs = stored_runs(split := checks.split)
    chosen = runs if only is None else runs[runs[:, 0] == only]
    lengths, size = ranges.lengths(chosen[:, 1:]), sum(split.fields[n].frame_bytes for n in checks.cameras)
    task_of = (lengths.cumsum() - lengths) // max(1, min(_TASK_FRAMES, _TASK_BYTES // max(1, size)))
    tasks = np.split(chosen, np.flatnonzero(np.diff(task_of)) + 1)
    calls = (partial(_check, checks, task.tolist()) for task in tasks)
    sizes = [ranges.lengths(task[:, 1:]).sum() for task in tasks]
    findings, fingerprints = list[Finding](), Fingerprints()
    with workers("local", min(jobs, len(tasks)), progress=only is None) as pool:
        for found, prints in pool.map(f"checking {split.manifest.split}", calls, sizes, "frame"):
            findings += found
            fingerprints |= prints
    if only is not None:  # only an earlier episode of the same length can be its original
        for episode, first, last in runs[np.isin(ranges.lengths(runs[:, 1:]), lengths)].tolist():
            if episode < only:
                fingerprints[episode, first, last] = checks.fingerprint(first, last)
    findings += [*_duplicates(checks, fingerprints), *_without_sentence(split)]
    return sorted(
        (finding for finding in findings if only in (None, finding.episode)),
        key=lambda f: (KINDS.index(f.kind), f.field or "", f.frames[0] - f.frames[1], f.episode, f.frames),
    )


def _check(checks: EpisodeChecks, runs: list[list[int]]) -> tuple[list[Finding], Fingerprints]:
    findings = [finding for run in runs for finding in checks.findings(*run)]
    return findings, {tuple(run): checks.fingerprint(*run[1:]) for run in runs}


def _duplicates(checks: EpisodeChecks, fingerprints: Fingerprints) -> Iterator[Finding]:
    originals: dict[bytes, list[tuple[int, ...]]] = defaultdict(list)
    for (episode, first, last), fingerprint in sorted(fingerprints.items()):
        earlier = originals[fingerprint]
        if same := next((run for run in earlier if checks.look_alike(run[1:], (first, last))), None):
            yield Finding("duplicate", episode, (first, last), None, f"the same as episode {same[0]}")
        elif len(earlier) < _LOOKALIKES:
            earlier.append((episode, first, last))


def _without_sentence(split: Split) -> Iterator[Finding]:
    """In a split where other episodes have one."""
    sets = map(split.annotations, split.manifest.sentence_sets)
    spans = ranges.as_ranges([span for s in sets for span, text in zip(s.ranges, s.texts) if text.strip()])
    if len(spans) and not split.manifest.language_only:
        for episode in np.flatnonzero(ranges.covered(split.episodes, ranges.subtract(split.episodes, spans))):
            first, last = split.episodes[episode].tolist()
            yield Finding("missing_sentence", int(episode), (first, last), None, "no sentence")


def _frames_of(findings: Sequence[Finding]) -> int:
    return int(ranges.lengths(ranges.union(ranges.as_ranges([f.frames for f in findings]))).sum())


def _table(findings: list[Finding]) -> list[str]:
    """A row for each kind and field."""
    rows = [["kind", "field", "frames", "episodes", "the longest"]]
    for (kind, field), group in groupby(findings, lambda finding: (finding.kind, finding.field)):
        worst, *_ = own = list(group)
        named = listed(dict.fromkeys(finding.episode for finding in own), 5)
        where = f"episode {worst.episode}, frames {worst.frames[0]}-{worst.frames[1]}: {worst.detail}"
        rows.append([kind, field or "", f"{_frames_of(own):,}", named, where])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [f"  {'  '.join(map(str.ljust, row, widths))}".rstrip() for row in rows]


def _mark(split: Split, findings: list[Finding], name: str, window: int, history: int) -> list[str]:
    stored, notes = int(split.clips.first_rows[-1]), []
    for camera in dict.fromkeys(finding.field for finding in findings if finding.kind == "black"):
        if _frames_of([f for f in findings if (f.kind, f.field) == ("black", camera)]) == stored:
            findings = [f for f in findings if (f.kind, f.field) != ("black", camera)]
            notes.append(f"{camera} is always black, which marks no frame: leave it out of your obs_space")
    spans = ranges.as_ranges([finding.frames for finding in findings])
    spans[[finding.kind not in IDLE_KINDS for finding in findings]] += [1 - window, history]
    episodes = split.episodes[[finding.episode for finding in findings]]
    spans = ranges.intersect(spans.clip(episodes[:, :1], episodes[:, 1:]), ranges.union(split.clips.ranges))
    edges = np.add(ranges.union(spans), [0, 1]).ravel()

    def keep(_: Split, ids: np.ndarray) -> np.ndarray:
        return (edges.searchsorted(ids, "right") % 2 == 0).astype(np.uint8)

    add_field(split.store.location, name, keep, replace=True, default=1)
    dropped = int((edges[1::2] - edges[::2]).sum())
    reach = f"windows of up to {window} frames with {history} before them"
    marked = f"{name} is 0 for {dropped:,} of {stored:,} frames"
    return [*notes, f"{marked}, for {reach}: train with weights={name!r}"]


@click.command("check")
@click.argument("dest")
@click.option("--json", "as_json", is_flag=True, help="Print a list of every finding.")
@click.option("--mark", metavar="FIELD", help="Add a field that is 0 where no window should start, else 1.")
@click.option("--window", type=click.IntRange(1), default=100, help="For --mark: frames that a window reads.")
@click.option("--history", type=click.IntRange(0), default=2, help="For --mark: frames read before it.")
@click.option("--replace", is_flag=True, help="For --mark: replace an added field of that name.")
@click.option("--cameras", callback=parse_names, metavar="A,B|none", help="Look only at these cameras.")
@click.option("--ignore", type=click.Choice(KINDS), multiple=True, help="Leave out a kind. Repeat for more.")
@jobs_option
def check_command(
    dest: str,
    as_json: bool,
    mark: str | None,
    window: int,
    history: int,
    replace: bool,
    cameras: list[str] | None,
    ignore: tuple[str, ...],
    jobs: int,
) -> None:
    """Find bad values, frozen or black cameras, idling, duplicates and other faults in the episodes."""
    if mark is None:
        refuse_given(["window", "history", "replace"], "without --mark")
    splits, everything = [Split(location) for location in split_locations(dest)], []
    for split in splits:
        if mark in split.fields and not (replace and mark in split.manifest.added_fields):
            advice = "Pass --replace" if mark in split.manifest.added_fields else "Choose another name"
            raise ShardError(f"{split.store.where('')} has a field {mark!r} already. {advice}.")
        if others := [name for name in cameras or () if len(split.field(name).shape) not in (2, 3)]:
            raise click.BadParameter(f"{listed(others)} holds no pictures", param_hint="--cameras")
    for split in splits:
        checks = EpisodeChecks(split, cameras)
        findings = [finding for finding in find_faults(checks, jobs) if finding.kind not in ignore]
        everything += [{"split": split.manifest.split, **asdict(finding)} for finding in findings]
        notes = [f"{name} rarely changes, so it is taken for a still scene" for name in checks.still_cameras]
        notes += _mark(split, findings, mark, window, history) if mark is not None else []
        episodes = counted(len(split.episodes), "episode")
        affected = len({finding.episode for finding in findings})
        verdict = f"{counted(len(findings), 'finding')} in {affected:,} of" if findings else "no findings in"
        lines = [f"{split.store.where('')}: {verdict} {episodes}"]
        lines += _table(findings) if findings and not as_json else []
        click.echo("\n".join([*lines, *(f"  {note}" for note in notes)]), err=as_json)
    if as_json:
        click.echo(json.dumps(everything, indent=1))
