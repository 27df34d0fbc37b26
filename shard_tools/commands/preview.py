"""`preview`: windows or a whole episode, drawn as a picture or an animation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image, PngImagePlugin

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.commands import drawing
from playshards.shard_tools.commands.drawing import Curve, Note, Panel
from playshards.shard_tools.commands.episode_checks import EpisodeChecks
from playshards.shard_tools.commands.episode_frames import Run, column_names, sentence_sets
from playshards.shard_tools.commands.episode_numbers import EpisodeNumbers
from playshards.shard_tools.commands.findings import IDLE_KINDS, Finding
from playshards.shard_tools.commands.opening import open_splits
from playshards.shard_tools.commands.options import jobs_option, refuse_given
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.format.annotations import Annotations
from playshards.shard_tools.format.field_roles import obs_space_of
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WindowTable, hashed

_MOMENTS = 60  # of an animated episode
_MOST_LANES = 96
_SIGNATURE = b"drawn by playshards preview"  # in the file's metadata: the record that it is ours
_FAULT_COLOUR = "#ffbebe"
_SENTENCE_COLOUR = "#cde4fa"
_STATE_COLOUR = "#1f77b4"
_ACTION_COLOUR = "#e07b00"
_CURVE_COLOURS = ("#d62728", "#2ca02c", "#1f77b4", "#e377c2", "#bcbd22", "#17becf", "#000000")


@click.command("preview")
@click.argument("dataset")
@click.option("--out", "-o", type=Path, default="preview.png", help="A .gif or .webp is animated.")
@click.option("--episode", type=click.IntRange(0), help="Draw this whole episode, with what `check` finds.")
@click.option("--windows", metavar="I,J", help="Window indices. [default: three]")
@click.option("--key", type=click.Choice(["vis", "lang"]), help="[default: lang if there are annotations]")
@click.option("--lang-folder", help="The annotation set. [default: lang_annotations, or the first]")
@click.option("--min-window-size", type=click.IntRange(1, 1024), default=16)
@click.option("--max-window-size", type=click.IntRange(1, 1024), default=32)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier preview.")
@jobs_option
def preview_command(
    dataset: str,
    out: Path,
    episode: int | None,
    windows: str | None,
    key: str | None,
    lang_folder: str | None,
    min_window_size: int,
    max_window_size: int,
    overwrite: bool,
    jobs: int,
) -> None:
    """Draw windows with their cameras, depth, actions, padding and sentence, or one whole episode.

    DATASET is a folder of shards, or any source that `convert` reads.
    """
    if not (overwrite or _may_write(out)):
        raise ShardError(f"{out} exists, and is not a preview. Give another --out, or pass --overwrite.")
    if episode is not None:
        refuse_given(["windows", "key", "min_window_size", "max_window_size"], "with --episode")
    chosen = (windows or "").replace(",", " ").split()
    if not all(number.isdecimal() for number in chosen):
        raise click.BadParameter(f"{windows!r} is not a list of numbers from 0, such as 0,150")
    if min_window_size > max_window_size:
        raise click.BadParameter(
            f"--min-window-size {min_window_size} is above --max-window-size {max_window_size}"
        )
    if key == "vis" and lang_folder:
        raise click.BadParameter("--lang-folder has no effect with --key vis")

    split = _training_split(open_splits(dataset, jobs))
    sentences = _sentences(split, key, lang_folder)
    animated = out.suffix.lower() in (".gif", ".webp")
    if episode is not None:
        panels = [_episode(split, episode, sentences, _MOMENTS if animated else drawing.COLUMNS)]
    else:
        shown = _spaced_steps(max_window_size, max_window_size if animated else drawing.COLUMNS)
        indices = list(map(int, chosen))
        panels = list(_windows(split, indices, sentences, min_window_size, max_window_size, shown))
    if animated:
        first, *later = drawing.animation(split, panels)
        _save(first, out, save_all=True, append_images=later, duration=100, loop=0)
    else:
        _save(drawing.sheet(split, panels), out)
    click.echo(f"wrote {out}, from {split.store.where('')}")


def _may_write(out: Path) -> bool:
    """Whether the path is free, or holds an empty file or an earlier preview."""
    if not out.exists() or not out.stat().st_size:
        return True
    return out.stat().st_size <= limits.METADATA_BYTES and _SIGNATURE in out.read_bytes()


def _save(image: Image.Image, out: Path, **options: Any) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", _SIGNATURE)
    # Each format takes its own kind of signature.
    image.save(out, pnginfo=text, comment=_SIGNATURE, xmp=_SIGNATURE, **options)


def _training_split(splits: list[Split]) -> Split:
    """The split for training, or else the first."""
    return next((split for split in splits if split.manifest.split in ("train", "training")), splits[0])


def _sentences(split: Split, key: str | None, lang_folder: str | None) -> Annotations | None:
    sets = sentence_sets(split)
    if lang_folder:
        return split.annotations(lang_folder)
    if sets and key != "vis":
        return split.annotations(sets[0])
    if key == "lang":
        raise ShardError(f"{split.store.where('')} has no sentences: use --key vis")
    return None


def _windows(
    split: Split, chosen: list[int], sentences: Annotations | None, least: int, most: int, shown: np.ndarray
) -> Iterator[Panel]:
    """The chosen windows, or three spread over the split, with the sizes they have in validation."""
    where = split.store.where("")
    if not sentences and split.manifest.language_only:
        raise ShardError(f"{where} is language-only: use --key lang")
    spans, rows = _window_ranges(split, sentences.ranges if sentences else split.episodes)
    table = WindowTable(spans, least, most)
    if not len(table):
        raise ShardError(f"{where} has no window of {least} frames: lower --min-window-size")
    if max(chosen, default=0) >= len(table):
        raise ShardError(f"{where} has windows 0 to {len(table) - 1}, but {chosen} were asked for")

    idx = np.array(chosen or np.unique(np.linspace(0, len(table) - 1, 5).astype(int)[1:4]))
    sizes = table.sizes(idx, hashed(idx, "mmh3")).tolist()
    actions = obs_space_of(split.manifest)["actions"]
    for number, owner, start, size in zip(idx, table.owners[idx], table.starts[idx], sizes):
        ids = start + np.arange(most).clip(max=size - 1)
        title = f"window {number}: frames {ids[0]}-{ids[-1]}, padded by {most - size}"
        if sentences:
            title += f'    "{sentences.texts[rows[owner]]}"  [{sentences.tasks[rows[owner]]}]'
        notes = []
        if size < most:
            notes.append(Note(size - 1, most - 1, "padding", "", drawing.PADDING_COLOUR, actions))
        yield Panel(title, ids, shown, notes, _action_lanes(split, actions, ids[:size]))


def _window_ranges(split: Split, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranges for a table of the split's default windows, and the row of `spans` that each is from."""
    fields = [name for names in obs_space_of(split.manifest).values() for name in names]
    excluded = np.concatenate([split.excluded(name) for name in (None, *fields)])
    readable = spans.copy()
    if not split.meaning.include_last_frame:
        readable[:, 1] -= 1
    pieces = [ranges.subtract(span[None], excluded) for span in readable]
    rows = np.repeat(np.arange(len(spans)), list(map(len, pieces)))
    return np.concatenate(pieces) + np.array([0, 1]), rows  # a table's windows end before its ranges do


def _action_lanes(split: Split, actions: list[str], ids: np.ndarray) -> dict[str, list[Curve]]:
    """A lane for each part of the action, at these frames. An invalid last step has no value."""
    lanes = {}
    for name in actions:
        values = split.read(name, ids).reshape(len(ids), -1).astype(float)
        values[np.isin(ids, split.episodes[:, 1]) & ~np.isin(ids, split.last_valid(name))] = np.nan
        lanes[name] = [Curve(name, *pair) for pair in zip(values.T, cycle(_CURVE_COLOURS))]
    return lanes


def _episode(split: Split, number: int, sentences: Annotations | None, pictures: int) -> Panel:
    numbers = EpisodeNumbers(split)
    (episode,) = numbers.rows([number])
    if not ranges.covered(split.episodes[episode, None], split.clips.ranges).all():
        where = split.store.where("")
        raise ShardError(f"{where} is language-only, and lacks frames of episode {number}: use --windows")
    run = Run(split, episode, *split.episodes[episode].tolist())
    findings = EpisodeChecks(split).of_episode(episode)
    notes = _sentence_notes(run, sentences)[: drawing.MOST_NOTES // 2]
    notes += [_finding_note(run, finding) for finding in findings]
    lanes = _joint_lanes(run)

    title = f"{numbers.name(episode)}: frames {run.first}-{run.last}, "
    title += f"{counted(len(findings), 'finding')}. States are blue, and actions orange"
    if len(lanes) > _MOST_LANES:
        title += f"; {_MOST_LANES} of {len(lanes)} are shown"
    ids = np.arange(run.first, run.last + 1)
    shown = _telling_steps(run, findings, pictures)
    return Panel(title, ids, shown, notes, dict(islice(lanes.items(), _MOST_LANES)))


def _sentence_notes(run: Run, sentences: Annotations | None) -> list[Note]:
    if not sentences:
        return []
    notes = []
    for (first, last), text in zip(sentences.ranges.tolist(), sentences.texts):
        if run.first <= first <= run.last:
            label = f"sentence, {first}-{last}"
            notes.append(
                Note(first - run.first, min(last, run.last) - run.first, label, text, _SENTENCE_COLOUR)
            )
    return notes


def _finding_note(run: Run, finding: Finding) -> Note:
    first, last = finding.frames
    text = finding.detail
    if finding.field:
        text = f"{finding.field}: {text}"
    marked: Sequence[str | None] = [finding.field]
    if finding.kind in ("gap", *IDLE_KINDS):
        marked = _joint_fields(run.split)
    label = f"{finding.kind}, {first}-{last}"
    return Note(first - run.first, last - run.first, label, text, _FAULT_COLOUR, marked)


def _joint_fields(split: Split) -> list[str]:
    space = obs_space_of(split.manifest)
    return [*space["state_obs"], *space["actions"]]


def _joint_lanes(run: Run) -> dict[str, list[Curve]]:
    """A lane for each joint. A state and an action of one name share theirs."""
    actions = obs_space_of(run.split.manifest)["actions"]
    lanes: dict[str, list[Curve]] = defaultdict(list)
    for field in _joint_fields(run.split):
        colour = _ACTION_COLOUR if field in actions else _STATE_COLOUR
        for name, values in zip(column_names(run.split, field), run.columns(field).T):
            lane = name
            if any(curve.field == field for curve in lanes.get(name, ())):  # a name that is given twice
                lane = f"{name} ({len(lanes)})"
            lanes[lane].append(Curve(field, values, colour))
    return lanes


def _telling_steps(run: Run, findings: list[Finding], count: int) -> np.ndarray:
    """Evenly spaced steps, moved so that no short fault of a camera falls between two of them."""
    steps = _spaced_steps(len(run), count)
    for finding in findings:
        if finding.field and len(run.split.fields[finding.field].shape) > 1:
            first, last = finding.runs[0] - run.first
            nearest = np.abs(steps - (first + last) / 2).argmin()
            steps[nearest] = steps[nearest].clip(first, last)
    return steps


def _spaced_steps(length: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, count).round().astype(int))
