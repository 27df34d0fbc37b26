"""Drawing a window or an episode: its cameras, and under them its notes and curves along time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from playshards.shard_tools.commands.episode_frames import read_frames
from playshards.shard_tools.format.field_roles import channels_last, obs_space_of
from playshards.shard_tools.format.split import Split

COLUMNS = 9  # of pictures
MOST_NOTES = 24
PADDING_COLOUR = "#ffe2c2"

# In pixels:
_TILE = 112
_GAP = 4
_CELL = _TILE + _GAP
_TITLE = 30
_LINE = 16  # of text
_LANE = 30
_LONE_LANE = 84
_MARGIN = 220  # the room for names
_RIGHT = _MARGIN + COLUMNS * _CELL - _GAP
_DEPTH_RAMP = np.array([(253, 231, 37), (53, 183, 121), (49, 104, 142), (68, 1, 84)])  # near to far


class Curve(NamedTuple):
    field: str
    values: np.ndarray
    colour: str


class Note(NamedTuple):
    first: int  # a step
    last: int
    label: str
    text: str
    colour: str
    fields: Sequence[str | None] = ()  # whose pictures and curves it marks


class Panel(NamedTuple):
    """A window or an episode."""

    title: str
    ids: np.ndarray  # of each step's frame; padding repeats the last
    shown: np.ndarray  # the steps whose pictures are drawn
    notes: list[Note]
    lanes: dict[str, list[Curve]]

    def is_padding(self, step: int) -> bool:
        return bool(step > self.ids[-1] - self.ids[0])

    def caption(self, step: int) -> str:
        if self.is_padding(step):
            return f"t={step} (padding)"
        return f"frame {self.ids[step]}"


def sheet(split: Split, panels: list[Panel]) -> Image.Image:
    """The panels one below another, each with a row of pictures for every camera."""
    parts = []
    for panel in panels:
        captions = [panel.caption(step) for step in panel.shown]
        parts += [_grid(panel.title, captions, _tiles(split, panel)), _timeline(panel)]
    return _stacked(parts)


def animation(split: Split, panels: list[Panel]) -> list[Image.Image]:
    """A picture for each step that is shown, with the cameras side by side."""
    return [_stacked(moments) for moments in zip(*(_moments(split, panel) for panel in panels))]


def _moments(split: Split, panel: Panel) -> Iterator[Image.Image]:
    tiles = _tiles(split, panel)
    timeline = _timeline(panel)
    for place, step in enumerate(panel.shown):
        cameras = _grid(
            panel.title, list(tiles), {panel.caption(step): [row[place] for row in tiles.values()]}
        )
        marked = timeline.copy()
        x = _x(step, len(panel.ids))
        ImageDraw.Draw(marked).line((x, 0, x, marked.height), "grey", 2)
        yield _stacked([cameras, marked])


def _tiles(split: Split, panel: Panel) -> dict[str, list[Image.Image]]:
    """For each camera, the pictures of the steps that are shown."""
    space = obs_space_of(split.manifest)
    tiles: dict[str, list[Image.Image]] = {}
    for name in (*space["rgb_obs"], *space["depth_obs"]):
        frames = channels_last(read_frames(split, name, panel.ids[panel.shown]))
        if name in space["rgb_obs"]:
            pictures = _colours(frames, *split.meaning.pixel_range(name))
        else:
            pictures = _depth_colours(frames)
        faults = [note for note in panel.notes if name in note.fields]
        tiles[name] = []
        for step, picture in zip(panel.shown, pictures):
            is_faulty = any(note.first <= step <= note.last for note in faults)
            tiles[name].append(_tile(picture, panel.is_padding(step), is_faulty))
    return tiles


def _colours(images: np.ndarray, black: float, white: float) -> np.ndarray:
    if images.shape[-1] >= 3:
        images = images[..., -3:]  # in a stack of frames, the newest
    else:
        images = images[..., [0, 0, 0]]
    if images.dtype == np.uint8:
        return images
    levels = (np.nan_to_num(images.astype(np.float32)) - black) * (255 / (white - black))
    return levels.clip(0, 255).astype(np.uint8)


def _depth_colours(images: np.ndarray) -> np.ndarray:
    stride = max(1, max(images.shape[1:3]) // (2 * _TILE))  # colouring every pixel would take gigabytes
    depth = np.nan_to_num(images[:, ::stride, ::stride, 0].astype(float), posinf=0, neginf=0)
    near, far = np.percentile(depth, [1, 99])
    stops = np.linspace(near, max(far, near + 1e-9), len(_DEPTH_RAMP))
    channels = [np.interp(depth, stops, channel) for channel in _DEPTH_RAMP.T]
    return np.stack(channels, axis=-1).astype(np.uint8)


def _tile(picture: np.ndarray, is_padding: bool, is_faulty: bool) -> Image.Image:
    scale = _TILE / max(picture.shape[:2])
    height, width = (max(1, round(side * scale)) for side in picture.shape[:2])
    tile = Image.fromarray(picture).resize((width, height))
    if is_faulty:
        ImageDraw.Draw(tile).rectangle((0, 0, width - 1, height - 1), outline="red", width=3)
    if is_padding:
        return Image.blend(tile, Image.new("RGB", tile.size, PADDING_COLOUR), 0.55)
    return tile


def _grid(title: str, columns: list[str], rows: dict[str, list[Image.Image]]) -> Image.Image:
    font = ImageFont.load_default(15)
    top = _TITLE + _LINE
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


def _timeline(panel: Panel) -> Image.Image:
    notes = panel.notes[:MOST_NOTES]
    length = len(panel.ids)
    lanes_top = len(notes) * _LINE + _GAP
    height = _LANE if len(panel.lanes) > 1 else _LONE_LANE
    image, draw = _canvas(_RIGHT + _CELL + _GAP, lanes_top + len(panel.lanes) * height + _GAP)

    def shade(note: Note, top: int, bottom: int) -> None:
        draw.rectangle((_x(note.first, length) - 1, top, _x(note.last, length) + 1, bottom), note.colour)

    for y, note in zip(count(0, _LINE), notes):
        shade(note, y, y + _LINE - 2)
        draw.text((_GAP, y), note.label, "black")
        draw.text((_MARGIN + _GAP, y), _one_line(note.text), "black")
    for y, (name, curves) in zip(count(lanes_top, height), panel.lanes.items()):
        for note in panel.notes:
            if any(curve.field in note.fields for curve in curves):
                shade(note, y, y + height)
        low, high = _plot(draw, curves, length, y, height)
        draw.rectangle((_MARGIN, y, _RIGHT, y + height), outline="lightgrey")
        draw.text((_GAP, y + 8), _one_line(name)[-34:], "black")
        draw.text((_RIGHT + _GAP, y + 8), f"{low:.3g} to {high:.3g}", "black")
    return image


def _plot(
    draw: ImageDraw.ImageDraw, curves: list[Curve], length: int, top: int, height: int
) -> tuple[float, float]:
    """Draw a lane's curves on one scale, and return the ends of that scale."""
    known = [value for curve in curves for value in curve.values[np.isfinite(curve.values)].tolist()]
    low = min(known, default=0)
    high = max(known, default=0)
    for curve in curves:
        steps = np.flatnonzero(np.isfinite(curve.values))
        shares = np.full(len(steps), 0.5)
        if high > low:
            shares = (curve.values[steps] - low) / (high - low)
        heights = top + height - 3 - shares * (height - 6)
        draw.line(list(zip(_x(steps, length), heights)), curve.colour)
    return low, high


def _x(steps: Any, length: int) -> Any:
    return _MARGIN + steps / max(1, length - 1) * (_RIGHT - _MARGIN)


def _canvas(width: int, height: int) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(12)
    return image, draw


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]


def _stacked(parts: Sequence[Image.Image]) -> Image.Image:
    heights = [part.height for part in parts]
    image = Image.new("RGB", (max(part.width for part in parts), sum(heights)), "white")
    for top, part in zip(accumulate(heights, initial=0), parts):
        image.paste(part, (0, top))
    return image
