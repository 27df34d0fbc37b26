"""The columns of an export's rows, in the forms that LeRobot reads."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image

from playshards.shard_tools import ranges
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.commands.episode_frames import sentence_sets
from playshards.shard_tools.commands.export_contents import ExportContents, Feature
from playshards.shard_tools.errors import counted, listed
from playshards.shard_tools.fields import Value
from playshards.shard_tools.format.field_roles import channels_last
from playshards.shard_tools.format.split import Split

PICTURE = pa.struct({"bytes": pa.binary(), "path": pa.string()})

_SPEECH = {"role": pa.string(), "content": pa.string(), "style": pa.string()}
_CONTEXT = {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}  # each call is JSON
_LANGUAGE_ROWS = {
    "language_persistent": pa.struct(_SPEECH | {"timestamp": pa.float32()} | _CONTEXT),
    "language_events": pa.struct(_SPEECH | _CONTEXT),
}


class Tasks:
    """Each exported frame's sentence, and its number in LeRobot's table of tasks."""

    def __init__(self, contents: ExportContents) -> None:
        split = contents.split
        sets = sentence_sets(split)
        self._spans = ranges.as_ranges([])
        self._texts: Sequence[str] = []
        if sets:
            found = split.annotations(sets[0])
            self._spans = found.ranges
            self._texts = found.texts
        self.numbers = self._numbered(contents)  # by sentence

        self.notes = []
        if others := [name for name in sets[1:] if name != "subtasks" or not contents.texts]:
            self.notes.append(f"the tasks are the sentences of {sets[0]}, and not of {listed(others)}")
        if bare := ranges.lengths(ranges.subtract(contents.spans, self._spans)).sum():
            self.notes.append(f"the task is empty for {counted(bare, 'frame')} without a sentence")
        if ranges.lengths(self._spans).sum() > ranges.lengths(ranges.union(self._spans)).sum():
            self.notes.append("where sentences overlap, a frame has the one that is listed last")

    def of_frames(self, first: int, last: int) -> list[str]:
        tasks = np.full(last - first + 1, "", object)
        for row in np.flatnonzero((self._spans[:, 0] <= last) & (self._spans[:, 1] >= first)).tolist():
            begin, end = self._spans[row] - first
            tasks[max(0, begin) : end + 1] = self._texts[row]
        return tasks.tolist()

    def _numbered(self, contents: ExportContents) -> dict[str, int]:
        """In the order of the source's own numbers, if it has some, and otherwise as they come."""
        split = contents.split
        has_numbers = "task_index" in split.fields and split.fields["task_index"].shape in ((), (1,))
        ranks: dict[str, float] = {}
        for first, last in contents.spans.tolist():
            tasks = self.of_frames(first, last)
            for task in dict.fromkeys(tasks):
                if task not in ranks and has_numbers:
                    ranks[task] = split.read("task_index", first + tasks.index(task)).item()
                ranks.setdefault(task, len(ranks))
        return {task: number for number, task in enumerate(sorted(ranks, key=ranks.__getitem__))}


def number_column(split: Split, feature: Feature, ids: np.ndarray) -> pa.Array:
    parts = [split.read(name, ids).reshape(len(ids), -1) for name in feature.names]
    column = pa.array(np.concatenate(parts, axis=1).ravel())
    shape = feature.entry["shape"]
    if shape == [1]:  # LeRobot keeps a lone number as a scalar
        return column
    if len(shape) == 1:
        return pa.FixedSizeListArray.from_arrays(column, shape[0])
    for side in reversed(shape):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, side, dtype=np.int32), column)
    return column


def table_of(columns: dict[str, pa.Array], features: dict[str, Feature]) -> pa.Table:
    """Arrays of several axes are marked as Hugging Face's `datasets` marks them, or they cannot be merged."""
    fields = []
    for key, column in columns.items():
        marks = None
        feature = features.get(key)
        if feature and not feature.is_camera and len(feature.entry["shape"]) > 1:
            shape = feature.entry["shape"]
            marks = {
                "ARROW:extension:name": f"datasets.features.features.Array{len(shape)}DExtensionType",
                "ARROW:extension:metadata": json.dumps([shape, feature.entry["dtype"]]),
            }
        fields.append(pa.field(key, column.type, metadata=marks))
    return pa.table(list(columns.values()), schema=pa.schema(fields))


def text_column(name: str, cells: list[Any], first_step: int, old_fps: float, new_fps: float) -> pa.Array:
    """A column of text or of language, for an episode that begins at this step of the source's."""
    if name not in _LANGUAGE_ROWS:
        return pa.array(cells, pa.string())
    for row in (row for rows in cells for row in rows):
        if row.get("tool_calls"):
            row["tool_calls"] = [json.dumps(call) for call in row["tool_calls"]]
        if "timestamp" in row and (first_step or old_fps != new_fps):
            # Rounded, so that a row which begins at a frame still begins exactly there.
            step = row["timestamp"] * old_fps - first_step
            row["timestamp"] = round(step, 2) / new_fps
    return pa.array(cells, pa.list_(_LANGUAGE_ROWS[name]))


def stored_picture(value: Value) -> bytes | None:
    """A picture's file, if it is stored as one from which LeRobot would read the same pixels."""
    if not isinstance(value, StoredImage) or value.bgr:
        return None
    with Image.open(io.BytesIO(value.data)) as image:
        is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return value.data if image.mode == "RGB" and is_upright else None


def lossless_picture(pixels: np.ndarray) -> bytes:
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG" if pixels.dtype.kind == "u" else "TIFF", compress_level=1)
    return file.getvalue()


def pixels_of(split: Split, camera: Feature, value: Value) -> np.ndarray:
    """A frame with its channels last, if it has any. Colours get LeRobot's 8 bits."""
    pixels = np.asarray(value)
    if pixels.ndim > 2:
        pixels = channels_last(pixels[None])[0]
    if camera.is_depth or pixels.dtype.kind != "f":
        return pixels
    black, white = split.meaning.pixel_range(camera.names[0])
    levels = np.nan_to_num((pixels.astype(np.float32) - black) * (255 / (white - black)))
    return levels.clip(0, 255).round().astype(np.uint8)
