"""A Parquet file's columns of text and LeRobot's two of language, as runs of equal rows."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from playshards.shard_tools.sources.frame_texts import LANGUAGE_COLUMNS, Runs, runs_of

PERSISTENT = "language_persistent"
_ROW_KEYS = ("role", "content", "style", "timestamp", "camera", "tool_calls")  # an event has no timestamp
_BATCH_ROWS = 1024  # each repeats all of its episode's persistent language


class TextColumn:
    """A column as runs of equal rows. The text of a language column's row is JSON."""

    def __init__(self, file: pq.ParquetFile, name: str) -> None:
        self._starts: list[int] = []  # the first row of each run
        self._texts: list[str] = []
        as_text = _plain_text
        if name in LANGUAGE_COLUMNS:
            as_text = partial(_language_text, name)
        offset = 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=[name], use_threads=False):
            for row in _possible_changes(batch[0], 0):
                text = as_text(batch[0][row].as_py())
                if self._texts[-1:] != [text]:
                    self._starts.append(offset + row)
                    self._texts.append(text)
            offset += batch.num_rows

    def runs(self, rows: range) -> Runs:
        first = bisect_right(self._starts, rows.start) - 1
        stop = bisect_left(self._starts, rows.stop)
        bounds = [rows.start, *self._starts[first + 1 : stop], rows.stop]
        return [(text, end - begin) for text, (begin, end) in zip(self._texts[first:stop], pairwise(bounds))]


def _possible_changes(cells: pa.Array, first: int) -> Iterator[int]:
    """Rows among which are the first, and all that differ from the row before. No cell is unpacked."""
    if len(cells) == 1 or cells[1:].equals(cells[:-1]):
        yield first
    elif len(cells):
        half = len(cells) // 2
        yield from _possible_changes(cells[:half], first)
        yield from _possible_changes(cells[half:], first + half)


def _plain_text(cell: Any) -> str:
    return cell or ""


def _language_text(column: str, cell: Any) -> str:
    """A cell's rows as LeRobot gives them, whichever of its writers chose the column's type."""
    rows = []
    for stored in cell or ():
        row = {key: stored.get(key) for key in _ROW_KEYS}
        if column != PERSISTENT:
            del row["timestamp"]
        elif row["timestamp"] is not None:
            row["timestamp"] = float(np.float32(row["timestamp"]))
        if row["tool_calls"]:
            row["tool_calls"] = [
                json.loads(call) if isinstance(call, str) else call for call in row["tool_calls"]
            ]
        rows.append(row)
    if not rows:
        return ""
    return json.dumps(rows, ensure_ascii=False, separators=(",", ":"))


def subtasks_of(persistent: Runs, seconds: Sequence[float] | np.ndarray) -> Runs:
    """Each step's subtask, which as in LeRobot is the latest that has begun by the step's timestamp."""
    seconds = np.asarray(seconds, np.float32)
    steps: list[str] = []
    for text, count in persistent:
        rows = [row for row in json.loads(text or "[]") if row["style"] == "subtask"]
        rows = sorted((row for row in rows if row["timestamp"] is not None), key=lambda row: row["timestamp"])
        contents = ["", *(row["content"] or "" for row in rows)]
        own = seconds[len(steps) : len(steps) + count]
        begun = np.searchsorted([row["timestamp"] for row in rows], own, side="right")
        steps += [contents[number] for number in begun]
    return runs_of(steps)
