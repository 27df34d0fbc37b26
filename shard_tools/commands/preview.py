"""`preview`: windows drawn as a picture or an animation."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from playshards.shard_tools import limits
from playshards.shard_tools.errors import ShardError
from playshards.shard_tools.format.field_roles import channels_last, default_obs_space, is_relative
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.format.window_table import WindowTable, hashed

_TILE, _GAP, _LABELS, _TITLE, _PLOT, _COLUMNS = 112, 4, 120, 30, 84, 9
_SIGNATURE = b"drawn by playshards preview"  # in the file's metadata: the record that it is ours
_PADDING = (255, 226, 194)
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


def may_write(out: Path) -> bool:
    """Whether the path is free, or holds an empty file or an earlier preview."""
    if not out.exists() or not out.stat().st_size:
        return True
    return out.stat().st_size <= limits.METADATA_BYTES and _SIGNATURE in out.read_bytes()


def preview(
    split: Split, out: Path, chosen: Sequence[int], lang_folder: str | None, min_size: int, max_size: int
) -> None:
    """Draw the chosen windows, or three spread over the split, with the sizes they have in validation."""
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

    out.parent.mkdir(parents=True, exist_ok=True)
    (text := PngImagePlugin.PngInfo()).add_text("Software", _SIGNATURE)
    signed: dict[str, Any] = {
        "pnginfo": text,
        "comment": _SIGNATURE,
        "xmp": _SIGNATURE,
    }  # each format takes its own
    if out.suffix.lower() in (".gif", ".webp"):
        first, *rest = (_stacked([_moment(window, step) for window in windows]) for step in range(max_size))
        first.save(out, save_all=True, append_images=rest, duration=100, loop=0, **signed)
    else:
        _stacked([_strip(window) for window in windows]).save(out, **signed)


def _read(split: Split, title: str, start: int, size: int, length: int) -> _Window:
    space, ids = default_obs_space(split.fields), start + np.minimum(np.arange(length), size - 1)
    cameras = {name: _colours(channels_last(split.read(name, ids))) for name in space["rgb_obs"]}
    cameras |= {name: _depth_colours(channels_last(split.read(name, ids))) for name in space["depth_obs"]}
    action_field = next(iter(space["actions"]), None)
    actions = (
        split.read(action_field, ids).reshape(length, -1).astype(float)
        if action_field
        else np.empty((length, 0))
    )
    if action_field and is_relative(action_field):
        actions[size:, :-1] = 0
    return _Window(title, size, length, cameras, action_field, actions)


def _colours(images: np.ndarray) -> np.ndarray:
    """The last three channels, which in a stack of frames are the newest."""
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


def _stacked(panels: list[Image.Image]) -> Image.Image:
    sheet = Image.new("RGB", (max(p.width for p in panels), sum(p.height for p in panels)), "white")
    for number, panel in enumerate(panels):
        sheet.paste(panel, (0, number * panel.height))
    return sheet
