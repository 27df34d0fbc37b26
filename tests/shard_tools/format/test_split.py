"""Small manifests and tables that claim to be huge are refused, and `Split` ignores no argument."""

import json
import shutil
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from playshards import ShardError, Split


@pytest.fixture
def folder(short_shards, tmp_path):
    return shutil.copytree(short_shards, tmp_path / "copy")


def change_manifest(folder, change):
    body = json.loads((folder / "manifest.json").read_text())
    del body["crc32"]
    change(body)
    checksum = zlib.crc32(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())
    (folder / "manifest.json").write_text(json.dumps({**body, "crc32": checksum}))


def replace_table(folder, kind, columns, **options):
    path = folder / "tables/other.parquet"
    pq.write_table(pa.table(columns), path, **{"use_dictionary": False, **options})
    file = {
        "name": "tables/other.parquet",
        "size": path.stat().st_size,
        "crc32": zlib.crc32(path.read_bytes()),
    }
    change_manifest(folder, lambda body: body.update({kind: file}))


def test_a_manifest_of_millions_of_empty_lists_is_not_parsed(folder):
    (folder / "manifest.json").write_bytes(b"[" + b"[]," * 2_000_000 + b"[]]")
    with pytest.raises(ShardError, match="values, above the limit"):
        Split(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": ["a", 10**15]}, "is damaged"),
        ({"shape": [-1, 10**12]}, "is damaged"),
        ({"shards": [10**12]}, "is damaged"),
        ({"codec": "hologram"}, "the codec 'hologram'. Upgrade"),
    ],
)
def test_a_field_that_no_writer_would_write_is_refused(folder, change, message):
    change_manifest(folder, lambda body: body["fields"][0].update(change))
    with pytest.raises(ShardError, match=message):
        Split(folder)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pa.nulls(3_000_000, pa.int64()), {}),
        (pa.array(["x" * 1000] * 1000), {"use_dictionary": True}),
        (pa.array(["x" * 1000] * 1000), {"column_encoding": "DELTA_BYTE_ARRAY"}),
    ],
    ids=["nulls", "dictionary", "shared prefixes"],
)
def test_a_table_whose_encoding_hides_its_size_is_refused(folder, column, options):
    replace_table(folder, "episodes", {"first": column}, **options)
    with pytest.raises(ShardError, match="not plainly encoded"):
        len(Split(folder).episodes)


@pytest.mark.parametrize(
    ("kind", "columns", "message"),
    [
        ("episodes", {"first": [0], "last": [10**12]}, "frames, above the limit"),
        ("episodes", {"first": [0], "last": [10**8]}, "frames that no clip holds"),
        ("episodes", {"first": [0]}, "is not a playshards table"),
        ("clips", {"first": [0], "last": [10**12], "shard": [0]}, "frames, above the limit"),
        ("clips", {"first": [0], "last": [5000], "shard": [0]}, "does not fit the clips"),
        ("clips", {"first": [0], "last": [5000], "shard": [7]}, "shards that are not listed"),
    ],
)
def test_frames_that_the_shards_do_not_hold_are_refused(folder, kind, columns, message):
    replace_table(folder, kind, columns)
    split = Split(folder)
    with pytest.raises(ShardError, match=message):
        split.read("actions", split.episodes[0])


def test_a_fractional_frame_id_is_not_rounded_silently(short_shards):
    split = Split(short_shards)
    assert split.read("actions", [100.0]).tolist() == split.read("actions", [100]).tolist()
    with pytest.raises(ValueError, match=r"whole numbers, unlike 100\.5"):
        split.read("actions", [100, 100.5])


def test_cache_bytes_without_a_cache_is_not_ignored_silently(short_shards):
    with pytest.warns(UserWarning, match="cache_bytes has no effect without cache_dir"):
        Split(short_shards, cache_bytes=1 << 30)
