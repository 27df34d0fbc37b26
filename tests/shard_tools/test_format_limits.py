"""Small manifests and tables that claim to be huge are refused before memory is spent."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from playshards.shard_tools.format.manifest import checksum_of
from playshards.shard_tools.format.tables import add_table
from playshards.shard_tools.storage.stored_file import StoredFile
from shard_tools import ShardError, Split
from tests.cameras import publish


@pytest.fixture
def folder(short_shards, tmp_path):
    return shutil.copytree(short_shards, tmp_path / "copy")


def test_a_manifest_of_2_gb_is_not_read(folder):
    with (folder / "manifest.json").open("r+b") as file:
        file.truncate(2 << 30)
    with pytest.raises(ShardError, match=r"manifest\.json takes .* above the limit"):
        Split(folder)


def test_a_manifest_of_millions_of_empty_lists_is_not_parsed(folder):
    (folder / "manifest.json").write_bytes(b"[" + b"[]," * 2_000_000 + b"[]]")
    with pytest.raises(ShardError, match="values, above the limit"):
        Split(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [10**12, 7]}, "above the limit"),
        ({"shape": ["a", 10**12]}, "is damaged"),
        ({"shape": [-1, 10**12]}, "is damaged"),
        ({"shards": [10**12]}, "is damaged"),
        ({"codec": "hologram"}, "the codec 'hologram'. Upgrade"),
    ],
)
def test_a_field_that_no_writer_would_write_is_refused(folder, change, message):
    body = json.loads((folder / "manifest.json").read_text())
    del body["crc32"]
    body["fields"][0].update(change)
    (folder / "manifest.json").write_text(json.dumps({**body, "crc32": checksum_of(body)}))
    with pytest.raises(ShardError, match=message):
        Split(folder)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pa.nulls(3_000_000, pa.int64()), {"use_dictionary": False}),
        (pa.array(["x" * 1000] * 1000), {"use_dictionary": True}),
        (pa.array(["x" * 1000] * 1000), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["nulls", "dictionary", "shared prefixes"],
)
def test_a_table_whose_encoding_hides_its_size_is_refused(folder, column, options):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"first": column}), sink, **options)
    content = sink.getvalue().to_pybytes()
    file = StoredFile.of("tables/episodes.parquet", content)
    split = publish(folder, replace(Split(folder).manifest, episodes=file), {file: content})
    with pytest.raises(ShardError, match="not plainly encoded"):
        len(split.episodes)


def test_clips_that_the_index_does_not_have_are_refused(folder):
    files = {}
    clips = add_table(files, "clips", {"first": [0], "last": [5000], "shard": np.zeros(1, np.int64)})
    split = publish(folder, replace(Split(folder).manifest, clips=clips), files)
    with pytest.raises(ShardError, match="does not fit the clips"):
        split.read("actions", [0])
