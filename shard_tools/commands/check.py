"""`check`: find the frames that should not be trained on, and exclude them."""

import json
from itertools import groupby

import click

from playshards.shard_tools import ranges
from playshards.shard_tools.commands.dataset_notes import dataset_notes
from playshards.shard_tools.commands.episode_checks import EpisodeChecks
from playshards.shard_tools.commands.episode_numbers import EpisodeNumbers
from playshards.shard_tools.commands.findings import KINDS, Finding, frame_count
from playshards.shard_tools.commands.opening import open_own_splits, open_splits
from playshards.shard_tools.commands.options import jobs_option, parse_names
from playshards.shard_tools.commands.printing import aligned
from playshards.shard_tools.conversion.cache import is_cached
from playshards.shard_tools.conversion.report import left_out_lines
from playshards.shard_tools.editing.exclusions import exclude
from playshards.shard_tools.errors import counted, listed
from playshards.shard_tools.format.exclusion_table import BLANK_CAMERA, Exclusion
from playshards.shard_tools.format.split import Split


@click.command("check")
@click.argument("dataset")
@click.option("--exclude", "excluding", is_flag=True, help="Keep what is found out of training and exports.")
@click.option("--json", "as_json", is_flag=True, help="Print a list of every finding.")
@click.option("--cameras", callback=parse_names, metavar="A,B|none", help="Look only at these cameras.")
@click.option("--ignore", type=click.Choice(KINDS), multiple=True, help="Leave out a kind. Repeat for more.")
@jobs_option
def check_command(
    dataset: str,
    excluding: bool,
    as_json: bool,
    cameras: list[str] | None,
    ignore: tuple[str, ...],
    jobs: int,
) -> None:
    """Find bad values, frozen or black cameras, idling, duplicates and other faults.

    DATASET is a folder of shards, or any source that `convert` reads.
    """
    if excluding:
        splits = open_own_splits(dataset)
    else:
        splits = open_splits(dataset, jobs)
    for split in splits:
        if others := [name for name in cameras or () if len(split.field(name).shape) not in (2, 3)]:
            raise click.BadParameter(f"{listed(others)} holds no pictures", param_hint="--cameras")

    everything = []
    for split in splits:
        checks = EpisodeChecks(split, cameras)
        outcome = checks.of_split(jobs)
        findings = [finding for finding in outcome.findings if finding.kind not in ignore]
        numbers = EpisodeNumbers(split)
        everything += [_as_json(split, finding, numbers) for finding in findings]
        notes = dataset_notes(split, outcome.summaries)

        lines = []
        if findings and not as_json:
            lines += _table(findings, numbers)
        lines += [f"note: {note}" for note in notes]
        for name in checks.pictures.still_cameras:
            lines.append(f"{name} rarely changes, so it is taken for a still scene")
        if is_cached(split.store.location):  # no report of a conversion has named these
            lines += left_out_lines(split.manifest.left_out)
        lines += _settle(split, findings, excluding)
        click.echo("\n  ".join([_verdict(split, findings, notes), *lines]), err=as_json)
    if as_json:
        click.echo(json.dumps(everything, indent=1))


def _verdict(split: Split, findings: list[Finding], notes: list[str]) -> str:
    episodes = counted(len(split.episodes), "episode")
    affected = len({finding.episode for finding in findings})
    if findings:
        verdict = f"{counted(len(findings), 'finding')} in {affected:,} of {episodes}"
    elif notes:
        verdict = f"no faulty frames in {episodes}, but {counted(len(notes), 'note')} on the dataset"
    else:
        verdict = f"no findings in {episodes}"
    return f"{split.store.where('')}: {verdict}"


def _as_json(split: Split, finding: Finding, numbers: EpisodeNumbers) -> dict[str, object]:
    return {
        "split": split.manifest.split,
        "kind": finding.kind,
        "episode": numbers[finding.episode],
        "frames": finding.frames,
        "field": finding.field,
        "detail": finding.detail,
    }


def _table(findings: list[Finding], numbers: EpisodeNumbers) -> list[str]:
    """A row for each kind and field."""
    rows = [["kind", "field", "frames", "episodes", "the longest"]]
    for (kind, field), group in groupby(findings, lambda finding: (finding.kind, finding.field)):
        own = list(group)
        frames = frame_count([finding.runs for finding in own])
        episodes = listed(dict.fromkeys(numbers[finding.episode] for finding in own), 5)
        longest = own[0]
        first, last = longest.frames
        example = f"{numbers.name(longest.episode)}, frames {first}-{last}: {longest.detail}"
        rows.append([kind, field or "", f"{frames:,}", episodes, example])
    return aligned(rows)


def _settle(split: Split, findings: list[Finding], excluding: bool) -> list[str]:
    """Exclude the findings if that is asked for. Returns lines on what is excluded, and what is not."""
    exclusions = [exclusion for finding in findings for exclusion in finding.exclusions()]
    lines = []
    for camera in _always_black(split, exclusions):
        exclusions = [each for each in exclusions if (each.field, each.cause) != (camera, BLANK_CAMERA)]
        lines.append(f"{camera} is always black, which excludes no frame: leave it out of your cameras")
    if not exclusions:
        return lines

    new = _not_yet_excluded(split, exclusions)
    frames = counted(frame_count([ranges.as_ranges([each.first, each.last]) for each in new]), "frame")
    if not new:
        lines.append("all of these frames are excluded already")
    elif excluding:
        exclude(split.store.location, new)
        lines.append(
            f"excluded {frames}, each in the field at fault. `playshards exclude` lists and undoes that"
        )
    elif not is_cached(split.store.location):
        lines.append(f"--exclude would keep {frames} out of training, each in the field at fault")
    else:
        lines.append(
            f"to keep {frames} out of training, convert the source and check the shards with --exclude"
        )
    return lines


def _always_black(split: Split, exclusions: list[Exclusion]) -> list[str]:
    """The cameras that are black in every episode. Excluding them would leave no window that has them."""
    blank = [each for each in exclusions if each.cause == BLANK_CAMERA]
    stored = ranges.intersect(split.episodes, ranges.union(split.clips.ranges))
    cameras = []
    for name in split.fields:
        starts = [each.first for each in blank if each.field == name]
        if set(starts) >= set(stored[:, 0].tolist()):
            cameras.append(name)
    return cameras


def _not_yet_excluded(split: Split, exclusions: list[Exclusion]) -> list[Exclusion]:
    new = []
    for field in dict.fromkeys(each.field for each in exclusions):
        own = [each for each in exclusions if each.field == field]
        spans = ranges.as_ranges([(each.first, each.last) for each in own])
        is_excluded = ranges.covered(spans, split.excluded(field))
        new += [each for each, known in zip(own, is_excluded) if not known]
    return new
