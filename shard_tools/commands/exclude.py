"""`exclude`: keep episodes or frames out of training by hand, list what is excluded, and undo it."""

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.commands.episode_numbers import EpisodeNumbers
from playshards.shard_tools.commands.findings import frame_count
from playshards.shard_tools.commands.opening import open_own_splits
from playshards.shard_tools.commands.options import parse_names, refuse_given
from playshards.shard_tools.commands.printing import aligned
from playshards.shard_tools.conversion.plan import chosen_episodes
from playshards.shard_tools.editing.exclusions import exclude, restore
from playshards.shard_tools.errors import ShardError, counted, listed
from playshards.shard_tools.format.exclusion_table import Exclusion
from playshards.shard_tools.format.split import Split


def _parse_frames(_: click.Context, __: click.Parameter, text: str | None) -> np.ndarray | None:
    if text is None:
        return None
    spans = []
    for item in text.split(","):
        ends = [end.strip() for end in item.split("-", 1)]
        if not all(end.isdecimal() for end in ends) or not int(ends[0]) <= int(ends[-1]) <= limits.FRAME_ID:
            raise click.BadParameter(f"{item!r} is neither a frame id nor a range, such as 120-150")
        spans.append((int(ends[0]), int(ends[-1])))
    return ranges.union(ranges.as_ranges(spans))


@click.command("exclude")
@click.argument("dest")
@click.option("--episodes", metavar="0,3,5-9", help="These whole episodes, counted from 0.")
@click.option(
    "--frames", callback=_parse_frames, metavar="7,120-150", help="These ids, as `check` prints them."
)
@click.option("--fields", callback=parse_names, metavar="A,B", help="Only in these fields. [default: all]")
@click.option("--cause", default="by hand", help="A reason, for the list.")
@click.option("--list", "listing", is_flag=True, help="List what is excluded.")
@click.option("--undo", is_flag=True, help="Train on the chosen episodes, frames or fields again.")
@click.option("--all", "everything", is_flag=True, help="With --undo: undo every exclusion.")
def exclude_command(
    dest: str,
    episodes: str | None,
    frames: np.ndarray | None,
    fields: list[str] | None,
    cause: str,
    listing: bool,
    undo: bool,
    everything: bool,
) -> None:
    """Keep episodes or frames out of training and exports. Without a flag, list what is excluded.

    The frames stay stored, and no shard is rewritten.
    """
    has_frames = episodes is not None or frames is not None
    if episodes is not None and frames is not None:
        raise click.UsageError("give --episodes or --frames, not both: frame ids count through all episodes")
    if fields == []:
        raise click.UsageError("--fields must name a field. Leave it out for all fields")
    if listing:
        refuse_given(["episodes", "frames", "fields", "cause", "undo"], "with --list")
    if undo:
        refuse_given(["cause"], "with --undo")
        if everything == bool(has_frames or fields):
            raise click.UsageError("--undo needs either --all, or some of --episodes, --frames and --fields")
    elif everything:
        raise click.UsageError("--all has no effect without --undo")
    elif not has_frames:
        refuse_given(["fields", "cause"], "without --episodes or --frames")

    splits = open_own_splits(dest)
    if has_frames and len(splits) > 1:
        names = listed(Path(split.store.where("")).name for split in splits)
        raise ShardError(f"episodes and frames count within one split: give the folder of one of {names}")
    for split in splits:
        chosen = _exclusions(split, episodes, frames, fields, cause)
        if undo:
            _print(split, restore(split.store.location, chosen), "restored")
        elif has_frames:
            _print(split, exclude(split.store.location, chosen), "newly excluded")
        else:
            _print(split, split.exclusions, "excluded")


def _exclusions(
    split: Split, episodes: str | None, frames: np.ndarray | None, fields: list[str] | None, cause: str
) -> list[Exclusion]:
    """What the flags choose. Without episodes or frames, that is the whole split."""
    if episodes is not None:
        spans = split.episodes[chosen_episodes(episodes, len(split.episodes), split.store.where(""))]
    elif frames is not None:
        spans = _by_episode(split, frames)
    else:
        spans = ranges.as_ranges([split.episodes.min(), split.episodes.max()])
    names: Sequence[str | None] = fields or [None]
    return [Exclusion(name, first, last, cause) for name in names for first, last in spans.tolist()]


def _by_episode(split: Split, frames: np.ndarray) -> np.ndarray:
    """The frames, cut where an episode ends. A range may skip ids, but both its ends must exist."""
    ends = frames.reshape(-1, 1).repeat(2, axis=1)
    absent = ends[~ranges.covered(ends, split.episodes), 0]
    if len(absent):
        raise ShardError(f"{split.store.where('')} has no frame {listed(np.unique(absent))}")
    return ranges.intersect(split.episodes, frames)


def _print(split: Split, exclusions: list[Exclusion], state: str) -> None:
    numbers = EpisodeNumbers(split)
    order = np.argsort(split.episodes[:, 0])
    firsts = split.episodes[order, 0]
    rows = [["in", "frames", "field", "cause"]]
    for field, first, last, cause in exclusions:
        episode = int(order[firsts.searchsorted(first, "right") - 1])
        rows.append([numbers.name(episode), f"{first}-{last}", field or "(all)", " ".join(cause.split())])
    frames = frame_count([ranges.as_ranges([each.first, each.last]) for each in exclusions])
    lines = [f"{split.store.where('')}: {counted(frames, 'frame')} {state}"]
    if exclusions:
        lines += aligned(rows)
    click.echo("\n  ".join(lines))
