"""Small LeRobot datasets to spoil, and their conversions."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from playshards import Split, convert
from tests.cameras import numbered, write_video

CAMERA = "observation.images.top"
SPAN = f"videos/{CAMERA}/"
VIDEO = f"{SPAN}chunk-000/file-000.mp4"
ROWS = "data/chunk-000/file-000.parquet"
EPISODES = "meta/episodes/chunk-000/file-000.parquet"


def spelling(folder, lengths, **encoding):
    """A dataset of version 3.0 in which frame n spells n."""
    pytest.importorskip("av")
    from benchmarks.generated_lerobot import write_lerobot

    write_video(write_lerobot(folder, lengths, "v3.0") / VIDEO, numbered(sum(lengths)), **encoding)
    return folder


def converted(source, **options):
    convert(source, source.parent / "shards", jobs=1, **options)
    return Split(source.parent / "shards/train")


def whole(split, name):
    return split.read(name, np.concatenate([np.arange(first, last + 1) for first, last in split.episodes]))


def set_columns(path, **columns):
    table = pq.read_table(path)
    pq.write_table(pa.table({name: table[name] for name in table.column_names} | columns), path)


def set_info(source, **entries):
    path = source / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))
