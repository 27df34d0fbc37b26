"""`check`: find the episodes and frames that should not be trained on, and mark them."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache, partial
from itertools import groupby
from uuid import uuid4

import click
import numpy as np
from tqdm import tqdm

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.commands.episode_checks import EpisodeChecks, Finding, stored_runs
from playshards.shard_tools.conversion.backends import workers
from playshards.shard_tools.editing.added_fields import add_field, added_fields
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.limits import available_cores

KINDS = (  # worst first
    "nan", "outlier", "jump", "frozen", "black", "gap", "duplicate", "too_short", "missing_sentence",
    "pause", "idle_start", "idle_end",
)  # fmt: skip
_HARMLESS_IN_A_WINDOW = ("pause", "idle_start", "idle_end")
_TASK_FRAMES, _TASK_BYTES = 50_000, 256 * limits.MIB
_LOOKALIKES = 8  # a replay in many scenes has one fingerprint, and is compared with only this many


def find_faults(
    split: Split, checks: EpisodeChecks, jobs: int = 1, only: int | None = None, progress: bool = False
) -> list[Finding]:
    """The findings of a split, or of `only` one episode, worst first."""
    runs = stored_runs(split)
    chosen = runs if only is None else runs[runs[:, 0] == only]
    lengths, frame_bytes = (
        ranges.lengths(chosen[:, 1:]),
        sum(split.fields[n].frame_bytes for n in checks.cameras),
    )
    task_of = (lengths.cumsum() - lengths) // max(1, min(_TASK_FRAMES, _TASK_BYTES // max(1, frame_bytes)))
    tasks = np.split(chosen, np.flatnonzero(np.diff(task_of)) + 1)
    jobs = min(jobs, len(tasks))
    source = split if jobs == 1 else (str(split.store.location), uuid4().hex)
    findings: list[Finding] = []
    fingerprints: dict[tuple[int, ...], bytes] = {}
    bar = tqdm(
        desc=f"checking {split.manifest.split}", total=lengths.sum(), unit="frame", disable=not progress
    )
    with bar, workers("local", jobs) as pool:
        for number, (found, prints) in pool.run(partial(_check, source, checks, task) for task in tasks):
            findings += found
            fingerprints |= prints
            bar.update(ranges.lengths(tasks[number][:, 1:]).sum())
    if only is not None:  # only an earlier episode of the same length can be its original
        for episode, first, last in runs[np.isin(ranges.lengths(runs[:, 1:]), lengths)].tolist():
            if episode < only:
                fingerprints[episode, first, last] = checks.fingerprint(split, first, last)
    findings += [*_duplicates(split, checks, fingerprints), *_without_sentence(split)]
    return sorted(
        (finding for finding in findings if only in (None, finding.episode)),
        key=lambda f: (KINDS.index(f.kind), f.field or "", f.frames[0] - f.frames[1], f.episode, f.frames),
    )


@lru_cache(1)
def _opened(location: str, run: str) -> Split:
    """Once for each process and run, since sending the index with every task would cost more."""
    return Split(location)


def _check(
    source: Split | tuple[str, str], checks: EpisodeChecks, runs: np.ndarray
) -> tuple[list[Finding], dict[tuple[int, ...], bytes]]:
    split = source if isinstance(source, Split) else _opened(*source)
    findings = [finding for run in runs.tolist() for finding in checks.findings(split, *run)]
    return findings, {tuple(run): checks.fingerprint(split, *run[1:]) for run in runs.tolist()}


def _duplicates(
    split: Split, checks: EpisodeChecks, fingerprints: dict[tuple[int, ...], bytes]
) -> Iterator[Finding]:
    originals: dict[bytes, list[tuple[int, ...]]] = defaultdict(list)
    for (episode, first, last), fingerprint in sorted(fingerprints.items()):
        earlier = originals[fingerprint]
        if same := next((run for run in earlier if checks.look_alike(split, run[1:], (first, last))), None):
            yield Finding("duplicate", episode, (first, last), None, f"the same as episode {same[0]}")
        elif len(earlier) < _LOOKALIKES:
            earlier.append((episode, first, last))


def _without_sentence(split: Split) -> Iterator[Finding]:
    """In a split where other episodes have one."""
    sets = [split.annotations(name) for name, entry in split.manifest.annotations.items() if entry.sentences]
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
        episodes = list(dict.fromkeys(finding.episode for finding in own))
        named = ", ".join(map(str, episodes[:5])) + f" and {len(episodes) - 5:,} more" * (len(episodes) > 5)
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
    spans[[finding.kind not in _HARMLESS_IN_A_WINDOW for finding in findings]] += [1 - window, history]
    episodes = split.episodes[[finding.episode for finding in findings]]
    spans = ranges.intersect(spans.clip(episodes[:, :1], episodes[:, 1:]), ranges.union(split.clips.ranges))
    edges = np.add(ranges.union(spans), [0, 1]).ravel()

    def keep(_: Split, ids: np.ndarray) -> np.ndarray:
        return (edges.searchsorted(ids, "right") % 2 == 0).astype(np.uint8)

    add_field(split.store.location, name, keep, replace=True, default=1)
    dropped = int((edges[1::2] - edges[::2]).sum())
    reach = f"windows of up to {window} frames with {history} before them"
    return [
        *notes,
        f"{name} is 0 for {dropped:,} of {stored:,} frames, for {reach}: train with weights={name!r}",
    ]


def _cameras(split: Split, text: str | None) -> list[str] | None:
    names = None if text is None else [] if text == "none" else [name.strip() for name in text.split(",")]
    if others := [name for name in names or [] if len(split.field(name).shape) not in (2, 3)]:
        raise click.BadParameter(f"{listed(others)} holds no pictures", param_hint="--cameras")
    return names


@click.command("check")
@click.argument("dest")
@click.option("--json", "as_json", is_flag=True, help="Print a list of every finding.")
@click.option("--mark", metavar="FIELD", help="Add a field that is 0 where no window should start, else 1.")
@click.option("--window", type=click.IntRange(1), default=100, help="For --mark: frames that a window reads.")
@click.option(
    "--history", type=click.IntRange(0), default=2, help="For --mark: frames read before its start."
)
@click.option("--replace", is_flag=True, help="For --mark: replace an added field of that name.")
@click.option("--cameras", metavar="A,B", help="Look only at these cameras, or at 'none'. [default: all]")
@click.option(
    "--ignore", type=click.Choice(KINDS), multiple=True, help="Leave out a kind. It can be repeated."
)
@click.option(
    "--jobs", type=click.IntRange(1), default=available_cores, help="Processes. [default: all cores]"
)
@click.pass_context
def check_command(
    context: click.Context, dest: str, as_json: bool, mark: str | None, window: int, history: int,
    replace: bool, cameras: str | None, ignore: tuple[str, ...], jobs: int,
) -> None:  # fmt: skip
    """Find bad values, frozen or black cameras, idling, duplicates and other faults in the episodes."""
    for flag in ("window", "history", "replace"):
        if mark is None and context.get_parameter_source(flag) == click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{flag} has no effect without --mark")
    splits, everything = [Split(location) for location in split_locations(dest)], []
    for split in splits:
        if mark in split.fields and not (replace and mark in added_fields(split.manifest)):
            advice = "Pass --replace" if mark in added_fields(split.manifest) else "Choose another name"
            raise ShardError(f"{split.store.where('')} has a field {mark!r} already. {advice}.")
    for split, chosen in [(split, _cameras(split, cameras)) for split in splits]:
        checks = EpisodeChecks(split, chosen)
        findings = [f for f in find_faults(split, checks, jobs, progress=True) if f.kind not in ignore]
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
