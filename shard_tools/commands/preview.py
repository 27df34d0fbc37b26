"""`preview`: windows or a whole episode, drawn as a picture or an animation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from playshards.shard_tools import limits, ranges
from playshards.shard_tools.commands.check import find_faults
from playshards.shard_tools.commands.episode_checks import (
    IDLE_KINDS,
    EpisodeChecks,
    column_names,
    read_columns,
)
from playshards.shard_tools.commands.options import refuse_given
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.format.annotations import DEFAULT_SET, Annotations
from playshards.shard_tools.format.field_roles import channels_last, is_relative, obs_space_of
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.format.window_table import WindowTable, hashed

_TILE, _GAP, _TITLE, _COLUMNS, _MOMENTS = 112, 4, 30, 9, 60
_MARGIN, _LINE, _LANE, _PLOT = 220, 16, 30, 84  # the room for names, a line of text, a curve, and a lone one
_CELL, _RIGHT = _TILE + _GAP, _MARGIN + _COLUMNS * (_TILE + _GAP) - _GAP
_MOST_LANES, _MOST_LINES = 96, 12
_SIGNATURE = b"drawn by playshards preview"  # in the file's metadata: the record that it is ours
_PADDING, _FAULT, _SENTENCE = "#ffe2c2", "#ffbebe", "#cde4fa"
_LINES = ("#d62728", "#2ca02c", "#1f77b4", "#e377c2", "#bcbd22", "#17becf", "#000000")
_DEPTH_RAMP = np.array([(253, 231, 37), (53, 183, 121), (49, 104, 142), (68, 1, 84)])  # near to far

_Lane = list[tuple[str, np.ndarray, str]]  # each curve's field, values and colour


class _Note(NamedTuple):
    first: int  # a step
    last: int
    label: str
    text: str
    colour: str
    fields: Sequence[str | None] = ()  # whose pictures and curves it marks


class _Panel(NamedTuple):
    """A window or an episode. Time runs to the right under all its rows: cameras, notes and curves."""

    title: str
    ids: np.ndarray  # of each step's frame; padding repeats the last
    shown: np.ndarray  # the steps whose pictures are drawn
    notes: list[_Note]
    lanes: dict[str, _Lane]


def _may_write(out: Path) -> bool:
    """Whether the path is free, or holds an empty file or an earlier preview."""
    if not out.exists() or not out.stat().st_size:
        return True
    return out.stat().st_size <= limits.METADATA_BYTES and _SIGNATURE in out.read_bytes()


@click.command("preview")
@click.argument("dest")
@click.option("--out", "-o", type=Path, default="preview.png", help="A .gif or .webp is animated.")
@click.option("--episode", type=click.IntRange(0), help="Draw this whole episode, with what `check` finds.")
@click.option("--windows", metavar="I,J", help="Window indices. [default: three]")
@click.option("--key", type=click.Choice(["vis", "lang"]), help="[default: lang if there are annotations]")
@click.option("--lang-folder", help="The annotation set. [default: lang_annotations, or the first]")
@click.option("--min-window-size", type=click.IntRange(1, 1024), default=16)
@click.option("--max-window-size", type=click.IntRange(1, 1024), default=32)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier preview.")
def preview_command(
    dest: str,
    out: Path,
    episode: int | None,
    windows: str | None,
    key: str | None,
    lang_folder: str | None,
    min_window_size: int,
    max_window_size: int,
    overwrite: bool,
) -> None:
    """Draw windows with their cameras, depth, actions, padding and sentence, or one whole episode."""
    if not (overwrite or _may_write(out)):
        raise ShardError(f"{out} exists, and is not a preview. Give another --out, or pass --overwrite.")
    if episode is not None:
        refuse_given(["windows", "key", "min_window_size", "max_window_size"], "with --episode")
    chosen = (windows or "").replace(",", " ").split()
    if not all(number.isdecimal() for number in chosen):
        raise click.BadParameter(f"{windows!r} is not a list of numbers from 0, such as 0,150")
    if (least := min_window_size) > (most := max_window_size):
        raise click.BadParameter(f"--min-window-size {least} is above --max-window-size {most}")
    if key == "vis" and lang_folder:
        raise click.BadParameter("--lang-folder has no effect with --key vis")
    split, animated = Split(split_locations(dest)[0]), out.suffix.lower() in (".gif", ".webp")
    sets = split.manifest.sentence_sets
    if lang_folder is None and key != "vis" and (sets or key == "lang"):
        lang_folder = sets[0] if sets and DEFAULT_SET not in sets else DEFAULT_SET
    sentences = split.annotations(lang_folder) if lang_folder else None
    if episode is not None:
        panels = [_episode(split, episode, sentences, _MOMENTS if animated else _COLUMNS)]
    else:
        shown = _spaced_steps(most, most if animated else _COLUMNS)
        panels = list(_windows(split, list(map(int, chosen)), sentences, least, most, shown))
    first, *later = map(_stacked, zip(*(_pictures(split, panel, animated) for panel in panels)))

    out.parent.mkdir(parents=True, exist_ok=True)
    (text := PngImagePlugin.PngInfo()).add_text("Software", _SIGNATURE)
    # Each format takes its own kind of signature.
    options: dict[str, Any] = {"pnginfo": text, "comment": _SIGNATURE, "xmp": _SIGNATURE}
    if animated:
        options |= {"save_all": True, "append_images": later, "duration": 100, "loop": 0}
    first.save(out, **options)
    click.echo(f"wrote {out}, from {split.store.where('')}")


def _windows(
    split: Split, chosen: list[int], sentences: Annotations | None, least: int, most: int, shown: np.ndarray
) -> Iterator[_Panel]:
    """The chosen windows, or three spread over the split, with the sizes they have in validation."""
    where, actions = split.store.where(""), obs_space_of(split.manifest, warn=False)["actions"][:1]
    if not sentences and split.manifest.language_only:
        raise ShardError(f"{where} is language-only: use --key lang")
    if not len(table := WindowTable(sentences.ranges if sentences else split.episodes, least, most)):
        raise ShardError(f"{where} has no range longer than {least} frames: lower --min-window-size")
    if max(chosen, default=0) >= len(table):
        raise ShardError(f"{where} has windows 0 to {len(table) - 1}, but {chosen} were asked for")
    idx = np.array(chosen or np.unique(np.linspace(0, len(table) - 1, 5).astype(int)[1:4]))
    for number, size in zip(idx, table.sizes(idx, hashed(idx, "mmh3")).tolist()):
        ids, owner = table.starts[number] + np.arange(most).clip(max=size - 1), table.owners[number]
        title = f"window {number}: frames {ids[0]}-{ids[-1]}, padded by {most - size}"
        if sentences:
            title += f'    "{sentences.texts[owner]}"  [{sentences.tasks[owner]}]'
        lanes = {}
        for name in actions:
            values = split.read(name, ids).reshape(most, -1).astype(float)
            if is_relative(name):
                values[size:, :-1] = 0
            lanes[name] = [(name, column, colour) for column, colour in zip(values.T, cycle(_LINES))]
        notes = [_Note(size - 1, most - 1, "padding", "", _PADDING, actions)] if size < most else []
        yield _Panel(title, ids, shown, notes, lanes)


def _episode(split: Split, episode: int, sentences: Annotations | None, pictures: int) -> _Panel:
    """With a lane for each joint. A state and an action of one name share theirs."""
    where, space = split.store.where(""), obs_space_of(split.manifest, warn=False)
    if episode >= len(split.episodes):
        raise ShardError(f"{where} has episodes 0 to {len(split.episodes) - 1}, but {episode} was asked for")
    if not ranges.covered(split.episodes[episode, None], split.clips.ranges).all():
        raise ShardError(f"{where} is language-only, and lacks frames of episode {episode}: use --windows")
    (first, last), joints = split.episodes[episode].tolist(), [*space["state_obs"], *space["actions"]]
    findings = find_faults(EpisodeChecks(split, None), only=episode)
    notes = [
        _Note(a - first, min(b, last) - first, f"sentence, {a}-{b}", text, _SENTENCE)
        for (a, b), text in (zip(sentences.ranges.tolist(), sentences.texts) if sentences else ())
        if first <= a <= last
    ][:_MOST_LINES]
    shown = _spaced_steps(last + 1 - first, pictures)
    for finding in findings:
        (a, b), field = finding.frames, finding.field
        text = f"{field}: {finding.detail}" if field else finding.detail
        marked: Sequence[str | None] = joints if finding.kind in ("gap", *IDLE_KINDS) else [field]
        notes.append(_Note(a - first, b - first, f"{finding.kind}, {a}-{b}", text, _FAULT, marked))
        if field and len(split.fields[field].shape) > 1:  # a short fault must not fall between two pictures
            nearest = np.abs(first + shown - (a + b) / 2).argmin()
            shown[nearest] = shown[nearest].clip(a - first, b - first)
    lanes: dict[str, _Lane] = defaultdict(list)
    for field in joints:
        for name, values in zip(column_names(split, field), read_columns(split, field, first, last).T):
            is_repeated = any(own == field for own, _, _ in lanes.get(name, ()))
            colour = "#e07b00" if field in space["actions"] else _LINES[2]
            lanes[f"{name} ({len(lanes)})" if is_repeated else name].append((field, values, colour))
    title = f"episode {episode}: frames {first}-{last}, {counted(len(findings), 'finding')}. "
    title += "States are blue, and actions orange"
    title += f"; {_MOST_LANES} of {len(lanes)} are shown" * (len(lanes) > _MOST_LANES)
    return _Panel(title, np.arange(first, last + 1), shown, notes, dict(islice(lanes.items(), _MOST_LANES)))


def _spaced_steps(length: int, count: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, count).round().astype(int))


def _pictures(split: Split, panel: _Panel, animated: bool) -> Iterator[Image.Image]:
    """One with a row for each camera or, if animated, one for each step with the cameras side by side."""
    space, timeline, ids = obs_space_of(split.manifest, warn=False), _timeline(panel), panel.ids
    size, rows = ids[-1] - ids[0] + 1, {}
    for name in (*space["rgb_obs"], *space["depth_obs"]):
        frames = channels_last(split.read(name, ids[panel.shown]))
        coloured = _colours(frames) if name in space["rgb_obs"] else _depth_colours(frames)
        faults = [note for note in panel.notes if name in note.fields]
        rows[name] = [
            _tile(frame, step >= size, any(note.first <= step <= note.last for note in faults))
            for step, frame in zip(panel.shown, coloured)
        ]
    times = [f"frame {ids[step]}" if step < size else f"t={step} (padding)" for step in panel.shown]
    if not animated:
        yield _stacked([_grid(panel.title, times, rows), timeline])
    for n, step in enumerate(panel.shown if animated else ()):
        moment, x = timeline.copy(), _x(step, len(ids))
        ImageDraw.Draw(moment).line((x, 0, x, moment.height), "grey", 2)
        cameras = _grid(panel.title, list(rows), {times[n]: [row[n] for row in rows.values()]})
        yield _stacked([cameras, moment])


def _colours(images: np.ndarray) -> np.ndarray:
    """The last three channels, which in a stack of frames are the newest."""
    if images.dtype.kind == "f":
        images = np.nan_to_num(images)
        images = (images * (255 if images.max() <= 1 else 1)).clip(0, 255)
    return (images[..., -3:] if images.shape[-1] >= 3 else images[..., [0, 0, 0]]).astype(np.uint8)


def _depth_colours(images: np.ndarray) -> np.ndarray:
    stride = max(1, max(images.shape[1:3]) // (2 * _TILE))  # colouring every pixel would take gigabytes
    depth = np.nan_to_num(images[:, ::stride, ::stride, 0].astype(float), posinf=0, neginf=0)
    near, far = np.percentile(depth, [1, 99])
    stops = np.linspace(near, max(far, near + 1e-9), len(_DEPTH_RAMP))
    return np.stack([np.interp(depth, stops, channel) for channel in _DEPTH_RAMP.T], axis=-1).astype(np.uint8)


def _tile(frame: np.ndarray, padded: bool, faulty: bool) -> Image.Image:
    scale = _TILE / max(frame.shape[:2])
    height, width = (max(1, round(side * scale)) for side in frame.shape[:2])
    tile = Image.fromarray(frame).resize((width, height))
    if faulty:
        ImageDraw.Draw(tile).rectangle((0, 0, width - 1, height - 1), outline="red", width=3)
    return Image.blend(tile, Image.new("RGB", tile.size, _PADDING), 0.55) if padded else tile


def _canvas(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    draw = ImageDraw.Draw(image := Image.new("RGB", (width, height), "white"))
    draw.font = ImageFont.load_default(12)
    return image, draw


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]


def _grid(title: str, columns: list[str], rows: dict[str, list[Image.Image]]) -> Image.Image:
    font, top = ImageFont.load_default(15), _TITLE + _LINE
    width = max(_MARGIN + len(columns) * _CELL, int(font.getlength(_one_line(title))) + 4 * _GAP)
    image, draw = _canvas(width, top + len(rows) * _CELL)
    draw.text((_GAP, 8), _one_line(title), "black", font)
    for x, label in zip(count(_MARGIN, _CELL), columns):
        draw.text((x, _TITLE), label[-20:], "black")
    for y, (label, tiles) in zip(count(top, _CELL), rows.items()):
        draw.text((_GAP, y + _TILE // 3), label, "black")
        for x, tile in zip(count(_MARGIN, _CELL), tiles):
            image.paste(tile, (x, y))
    return image


def _x(steps: Any, length: int) -> Any:
    return _MARGIN + steps / max(1, length - 1) * (_RIGHT - _MARGIN)


def _timeline(panel: _Panel) -> Image.Image:
    lines, length = panel.notes[: 2 * _MOST_LINES], len(panel.ids)
    top, height = len(lines) * _LINE + _GAP, _LANE if len(panel.lanes) > 1 else _PLOT
    image, draw = _canvas(_RIGHT + _CELL + _GAP, top + len(panel.lanes) * height + _GAP)

    def shade(note: _Note, top: int, bottom: int) -> None:
        draw.rectangle((_x(note.first, length) - 1, top, _x(note.last, length) + 1, bottom), note.colour)

    for y, note in zip(count(0, _LINE), lines):
        shade(note, y, y + _LINE - 2)
        draw.text((_GAP, y), note.label, "black")
        draw.text((_MARGIN + _GAP, y), _one_line(note.text), "black")
    for y, (name, curves) in zip(count(top, height), panel.lanes.items()):
        for note in panel.notes:
            if any(field in note.fields for field, _, _ in curves):
                shade(note, y, y + height)
        known = [value for _, values, _ in curves for value in values[np.isfinite(values)].tolist()]
        low, high = min(known, default=0), max(known, default=0)
        for _, values, colour in curves:
            steps = np.flatnonzero(np.isfinite(values))
            shares = (values[steps] - low) / (high - low) if high > low else np.full(len(steps), 0.5)
            draw.line(list(zip(_x(steps, length), y + height - 3 - shares * (height - 6))), colour)
        draw.rectangle((_MARGIN, y, _RIGHT, y + height), outline="lightgrey")
        draw.text((_GAP, y + 8), _one_line(name)[-34:], "black")
        draw.text((_RIGHT + _GAP, y + 8), f"{low:.3g} to {high:.3g}", "black")
    return image


def _stacked(panels: Sequence[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (max(p.width for p in panels), sum(p.height for p in panels)), "white")
    for top, panel in zip(accumulate((p.height for p in panels), initial=0), panels):
        sheet.paste(panel, (0, top))
    return sheet
