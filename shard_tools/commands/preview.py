"""`preview`: windows or a whole episode, drawn as a picture or an animation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from playshards.shard_tools import limits
from playshards.shard_tools.commands.check import find_faults
from playshards.shard_tools.commands.episode_checks import (
    EpisodeChecks,
    Finding,
    column_names,
    read_columns,
    stored_runs,
)
from playshards.shard_tools.errors import ShardError, counted
from playshards.shard_tools.format.annotations import DEFAULT_SET
from playshards.shard_tools.format.field_roles import channels_last, is_relative, obs_space_of
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.format.window_table import WindowTable, hashed

_TILE, _GAP, _LABELS, _TITLE, _PLOT, _COLUMNS = 112, 4, 120, 30, 84, 9
_SIGNATURE = b"drawn by playshards preview"  # in the file's metadata: the record that it is ours
_PADDING, _FAULT = (255, 226, 194), (255, 190, 190)
_MARGIN, _LINE, _LANE = 220, 16, 30  # of an episode: the room for names, a line of text, and a joint's curve
_MOST_LANES, _MOST_LINES, _MOMENTS = 96, 12, 60
_ANIMATED = (".gif", ".webp")
_LINES = ("#d62728", "#2ca02c", "#1f77b4", "#e377c2", "#bcbd22", "#17becf", "#000000")
_DEPTH_RAMP = np.array([(253, 231, 37), (53, 183, 121), (49, 104, 142), (68, 1, 84)])  # near to far


@dataclass(frozen=True)
class _Window:
    title: str
    size: int
    length: int
    cameras: dict[str, np.ndarray]  # (length, H, W, 3) uint8
    action_field: str | None
    actions: np.ndarray


def _may_write(out: Path) -> bool:
    """Whether the path is free, or holds an empty file or an earlier preview."""
    if not out.exists() or not out.stat().st_size:
        return True
    return out.stat().st_size <= limits.METADATA_BYTES and _SIGNATURE in out.read_bytes()


@click.command("preview")
@click.argument("dest")
@click.option(
    "--out", "-o", type=Path, default="preview.png", help="A picture, or a .gif or .webp animation."
)
@click.option("--episode", type=click.IntRange(0), help="Draw this whole episode, with what `check` finds.")
@click.option("--windows", metavar="I,J", help="Window indices. [default: three]")
@click.option("--key", type=click.Choice(["vis", "lang"]), help="[default: lang if there are annotations]")
@click.option("--lang-folder", help="The annotation set. [default: lang_annotations, or the first]")
@click.option("--min-window-size", type=click.IntRange(1, 1024), default=16)
@click.option("--max-window-size", type=click.IntRange(1, 1024), default=32)
@click.option("--overwrite", is_flag=True, help="Replace a file that is not an earlier preview.")
@click.pass_context
def preview_command(
    context: click.Context, dest: str, out: Path, episode: int | None, windows: str | None, key: str | None,
    lang_folder: str | None, min_window_size: int, max_window_size: int, overwrite: bool,
) -> None:  # fmt: skip
    """Draw windows with their cameras, depth, actions, padding and sentence, or one whole episode."""
    if not (overwrite or _may_write(out)):
        raise ShardError(f"{out} exists, and is not a preview. Give another --out, or pass --overwrite.")
    for flag in ("windows", "key", "min_window_size", "max_window_size"):
        if (
            episode is not None
            and context.get_parameter_source(flag) == click.core.ParameterSource.COMMANDLINE
        ):
            raise click.BadParameter(f"--{flag.replace('_', '-')} has no effect with --episode")
    chosen = (windows or "").replace(",", " ").split()
    if not all(number.isdecimal() for number in chosen):
        raise click.BadParameter(f"{windows!r} is not a list of numbers from 0, such as 0,150")
    if (least := min_window_size) > (most := max_window_size):
        raise click.BadParameter(f"--min-window-size {least} is above --max-window-size {most}")
    if key == "vis" and lang_folder:
        raise click.BadParameter("--lang-folder has no effect with --key vis")
    split, animated = Split(split_locations(dest)[0]), out.suffix.lower() in _ANIMATED
    sets = [name for name, entry in split.manifest.annotations.items() if entry.sentences]
    if lang_folder is None and key != "vis" and (sets or key == "lang"):
        lang_folder = sets[0] if sets and DEFAULT_SET not in sets else DEFAULT_SET
    if episode is not None:
        pictures = _episode_pictures(split, episode, lang_folder, animated)
    elif animated:
        drawn = _windows(split, list(map(int, chosen)), lang_folder, least, most)
        pictures = [_stacked([_moment(window, step) for window in drawn]) for step in range(most)]
    else:
        pictures = [
            _stacked([*map(_strip, _windows(split, list(map(int, chosen)), lang_folder, least, most))])
        ]

    out.parent.mkdir(parents=True, exist_ok=True)
    (text := PngImagePlugin.PngInfo()).add_text("Software", _SIGNATURE)
    # Each format takes its own kind of signature.
    options: dict[str, Any] = {"pnginfo": text, "comment": _SIGNATURE, "xmp": _SIGNATURE}
    if animated:
        options |= {"save_all": True, "append_images": pictures[1:], "duration": 100, "loop": 0}
    pictures[0].save(out, **options)
    click.echo(f"wrote {out}, from {split.store.where('')}")


def _windows(
    split: Split, chosen: Sequence[int], lang_folder: str | None, min_size: int, max_size: int
) -> list[_Window]:
    """The chosen windows, or three spread over the split, with the sizes they have in validation."""
    annotations = split.annotations(lang_folder) if lang_folder else None
    if not annotations and split.manifest.language_only:
        raise ShardError(f"{split.store.where('')} is language-only: use --key lang")
    table = WindowTable(annotations.ranges if annotations else split.episodes, min_size, max_size)
    if not len(table):
        raise ShardError(
            f"{split.store.where('')} has no range longer than {min_size} frames: lower --min-window-size"
        )
    idx = (
        np.array(chosen, dtype=object)
        if chosen
        else np.unique(np.linspace(0, len(table) - 1, 5).astype(int)[1:4])
    )
    if idx.min() < 0 or idx.max() >= len(table):
        raise ShardError(
            f"{split.store.where('')} has windows 0 to {len(table) - 1}, but {list(chosen)} were asked for"
        )
    idx = idx.astype(np.int64)

    windows = []
    for number, size in zip(idx, table.sizes(idx, hashed(idx, "mmh3")).tolist()):
        start, owner = int(table.starts[number]), table.owners[number]
        title = f"window {number}: frames {start}-{start + size - 1}, padded by {max_size - size}"
        if annotations:
            title += f'    "{annotations.texts[owner]}"  [{annotations.tasks[owner]}]'
        windows.append(_read(split, title, start, size, max_size))
    return windows


def _cameras(split: Split, ids: np.ndarray) -> dict[str, np.ndarray]:
    space = obs_space_of(split.manifest, warn=False)
    cameras = {name: _colours(channels_last(split.read(name, ids))) for name in space["rgb_obs"]}
    return cameras | {
        name: _depth_colours(channels_last(split.read(name, ids))) for name in space["depth_obs"]
    }


def _read(split: Split, title: str, start: int, size: int, length: int) -> _Window:
    space, ids = obs_space_of(split.manifest, warn=False), start + np.minimum(np.arange(length), size - 1)
    action_field = next(iter(space["actions"]), None)
    actions = (
        split.read(action_field, ids).reshape(length, -1).astype(float)
        if action_field
        else np.empty((length, 0))
    )
    if action_field and is_relative(action_field):
        actions[size:, :-1] = 0
    return _Window(title, size, length, _cameras(split, ids), action_field, actions)


def _colours(images: np.ndarray) -> np.ndarray:
    """The last three channels, which in a stack of frames are the newest."""
    if images.dtype.kind == "f":
        images = np.nan_to_num(images)
        images = (images * (255 if images.max() <= 1 else 1)).clip(0, 255)
    return (images[..., -3:] if images.shape[-1] >= 3 else images[..., [0, 0, 0]]).astype(np.uint8)


def _depth_colours(images: np.ndarray) -> np.ndarray:
    depth = np.nan_to_num(images[..., 0].astype(float), posinf=0, neginf=0)
    near, far = np.percentile(depth, [1, 99])
    stops = np.linspace(near, max(far, near + 1e-9), len(_DEPTH_RAMP))
    return np.stack([np.interp(depth, stops, channel) for channel in _DEPTH_RAMP.T], axis=-1).astype(np.uint8)


def _canvas(width: int, height: int, title: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    font = ImageFont.load_default(15)
    title = " ".join(title.split())[:200]
    image = Image.new("RGB", (max(width, int(font.getlength(title)) + 4 * _GAP), height), "white")
    draw = ImageDraw.Draw(image)
    draw.text((_GAP, 8), title, "black", font)
    draw.font = ImageFont.load_default(12)
    return image, draw


def _paste(image: Image.Image, frame: np.ndarray, x: int, y: int, padded: bool) -> None:
    tile = Image.fromarray(frame)
    scale = _TILE / max(tile.size)
    tile = tile.resize((max(1, round(tile.width * scale)), max(1, round(tile.height * scale))))
    image.paste(Image.blend(tile, Image.new("RGB", tile.size, _PADDING), 0.55) if padded else tile, (x, y))


def _plot(draw: ImageDraw.ImageDraw, window: _Window, left: int, right: int, top: int) -> np.ndarray:
    """Draw the actions over time, and return each step's x."""
    xs = np.linspace(left, right, window.length)
    if window.size < window.length:
        draw.rectangle((xs[window.size - 1], top, right, top + _PLOT), _PADDING)
    draw.rectangle((left, top, right, top + _PLOT), outline="grey")
    actions = np.nan_to_num(window.actions, posinf=0, neginf=0)
    reach = np.abs(actions).max(initial=1e-9)
    for column, values in enumerate(actions.T):
        ys = top + _PLOT / 2 - values / reach * (_PLOT / 2 - 4)
        draw.line(list(zip(xs, ys)), _LINES[column % len(_LINES)], 2)
    if window.action_field:
        draw.text((_GAP, top + _PLOT // 3), f"{window.action_field}\n-{reach:.2g} to {reach:.2g}", "black")
    return xs


def _strip(window: _Window) -> Image.Image:
    """A row per camera, with time running to the right."""
    steps = np.unique(np.linspace(0, window.length - 1, _COLUMNS).round().astype(int))
    cell, top = _TILE + _GAP, _TITLE + 16
    plot_top = top + len(window.cameras) * cell
    image, draw = _canvas(_LABELS + len(steps) * cell, plot_top + _PLOT + 2 * _GAP, window.title)
    for column, step in enumerate(steps):
        x, padded = _LABELS + column * cell, step >= window.size
        draw.text((x, _TITLE), f"t={step}" + " (padding)" * int(padded), "#b45309" if padded else "black")
        for row, frames in enumerate(window.cameras.values()):
            _paste(image, frames[step], x, top + row * cell, padded)
    for row, name in enumerate(window.cameras):
        draw.text((_GAP, top + row * cell + _TILE // 2 - 6), name, "black")
    _plot(draw, window, _LABELS, _LABELS + len(steps) * cell - _GAP, plot_top)
    return image


def _moment(window: _Window, step: int) -> Image.Image:
    """The cameras side by side at one step."""
    cell, top, padded = _TILE + _GAP, _TITLE + 16, step >= window.size
    width = _LABELS + max(4, len(window.cameras)) * cell
    image, draw = _canvas(width, top + cell + _PLOT + 2 * _GAP, window.title)
    draw.text((_GAP, top + _TILE // 2), f"t={step}" + " (padding)" * padded, "#b45309" if padded else "black")
    for column, (name, frames) in enumerate(window.cameras.items()):
        draw.text((_LABELS + column * cell, _TITLE), name, "black")
        _paste(image, frames[step], _LABELS + column * cell, top, padded)
    x = _plot(draw, window, _LABELS, width - _GAP, top + cell)[step]
    draw.line((x, top + cell, x, top + cell + _PLOT), "grey", 2)
    return image


def _episode_pictures(
    split: Split, episode: int, lang_folder: str | None, animated: bool
) -> list[Image.Image]:
    """Time runs to the right under all rows: the cameras, the sentences, the findings and the joints."""
    runs, where = stored_runs(split), split.store.where("")
    if episode >= len(split.episodes):
        raise ShardError(f"{where} has episodes 0 to {len(split.episodes) - 1}, but {episode} was asked for")
    if split.episodes[episode].tolist() not in runs[:, 1:].tolist():
        raise ShardError(f"{where} is language-only, and lacks frames of episode {episode}: use --windows")
    first, last = split.episodes[episode].tolist()
    findings = find_faults(split, EpisodeChecks(split, None), only=episode)
    notes = [(*f.frames, f.kind, f"{f.field}: {f.detail}" if f.field else f.detail, _FAULT) for f in findings]
    if lang_folder:
        sentences = split.annotations(lang_folder)
        own = [
            (a, b, text)
            for (a, b), text in zip(sentences.ranges.tolist(), sentences.texts)
            if first <= a <= last
        ]
        notes = [*((a, b, "sentence", text, (205, 228, 250)) for a, b, text in own[:_MOST_LINES]), *notes]
    title = f"episode {episode}: frames {first}-{last}, {counted(len(findings), 'finding')}"
    timeline = _timeline(split, first, last, notes[: 2 * _MOST_LINES], findings)

    def sheet(ids: np.ndarray) -> Image.Image:
        cameras, cell = _cameras(split, ids), _TILE + _GAP
        image, draw = _canvas(timeline.width, _TITLE + _LINE + len(cameras) * cell, title)
        for row, (name, frames) in enumerate(cameras.items()):
            draw.text((_GAP, (y := _TITLE + _LINE + row * cell) + _TILE // 3), name, "black")
            for column, frame_id in enumerate(ids.tolist()):
                draw.text((x := _MARGIN + column * cell, _TITLE), f"frame {frame_id}", "black")
                _paste(image, frames[column], x, y, False)
                if any(f.field == name and f.frames[0] <= frame_id <= f.frames[1] for f in findings):
                    draw.rectangle((x, y, x + _TILE, y + _TILE), outline="red", width=3)
        whole = _stacked([image, timeline])
        if animated:
            x = _x(ids[0], first, last)
            ImageDraw.Draw(whole).line((x, image.height, x, whole.height), "grey", 2)
        return whole

    ids = np.unique(np.linspace(first, last, _MOMENTS if animated else _COLUMNS).round().astype(int))
    for finding in findings:  # so that a short fault of a camera does not fall between two pictures
        if finding.field and len(split.fields[finding.field].shape) > 1:
            nearest = np.abs(ids - np.mean(finding.frames)).argmin()
            ids[nearest] = ids[nearest].clip(*finding.frames)
    return list(map(sheet, ids[:, None] if animated else [ids]))


def _x(frame_ids: Any, first: int, last: int) -> Any:
    return _MARGIN + (frame_ids - first) / max(1, last - first) * (_COLUMNS * (_TILE + _GAP) - _GAP)


def _timeline(split: Split, first: int, last: int, notes: list[Any], findings: list[Finding]) -> Image.Image:
    """A line for each note, and a lane for each joint. A state and an action of one name share theirs."""
    space = obs_space_of(split.manifest, warn=False)
    lanes: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for field in [*space["state_obs"], *space["actions"]]:
        for name, values in zip(column_names(split, field), read_columns(split, field, first, last).T):
            lanes[f"{name} ({len(lanes)})" if field in lanes.get(name, ()) else name][field] = values
    shown, right, top = list(lanes)[:_MOST_LANES], int(_x(1, 0, 1)), _TITLE + len(notes) * _LINE + _GAP
    legend = "states are blue, and actions orange" + f"; {len(shown)} of {len(lanes)} are shown" * (
        len(lanes) > len(shown)
    )
    image, draw = _canvas(right + _LABELS, top + len(shown) * _LANE + _GAP, legend)
    for row, (a, b, label, text, colour) in enumerate(notes):
        y = _TITLE + row * _LINE
        draw.rectangle((_x(a, first, last) - 1, y, _x(min(b, last), first, last) + 1, y + _LINE - 2), colour)
        draw.text((_GAP, y), f"{label}, {a}-{b}", "black")
        draw.text((_MARGIN + _GAP, y), " ".join(text.split())[:200], "black")
    for row, name in enumerate(shown):
        y, curves = top + row * _LANE, lanes[name]
        for finding in findings:
            if finding.field in curves or finding.kind in ("gap", "pause", "idle_start", "idle_end"):
                a, b = _x(np.array(finding.frames), first, last)
                draw.rectangle((a - 1, y, b + 1, y + _LANE), _FAULT)
        known = np.concatenate([values[~np.isnan(values)] for values in curves.values()])
        low, high = (known.min(), known.max()) if len(known) else (0, 0)
        for field, values in curves.items():
            steps = np.flatnonzero(~np.isnan(values))
            heights = (values[steps] - low) / (high - low) if high > low else np.full(len(steps), 0.5)
            points = zip(_x(first + steps, first, last), y + _LANE - 3 - heights * (_LANE - 6))
            draw.line(list(points), "#e07b00" if field in space["actions"] else _LINES[2])
        draw.rectangle((_MARGIN, y, right, y + _LANE), outline="lightgrey")
        draw.text((_GAP, y + 8), " ".join(name.split())[-34:], "black")
        draw.text((right + _GAP, y + 8), f"{low:.3g} to {high:.3g}", "black")
    return image


def _stacked(panels: list[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (max(p.width for p in panels), sum(p.height for p in panels)), "white")
    for top, panel in zip(accumulate((p.height for p in panels), initial=0), panels):
        sheet.paste(panel, (0, top))
    return sheet
