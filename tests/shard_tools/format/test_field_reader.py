"""The hot loop, on frames large enough for every kind of chunk."""

import shutil

import numpy as np
import pytest
import zstandard

from playshards import ShardError, ShardWriter, Split
from playshards.shard_tools.codecs.lossless import raw_chunk
from tests import datasets

FRAMES = 300
SIDES = {"still": 150, "noisy": 150, "mixed": 150, "noisy_of_two_blocks": 400}


@pytest.fixture(scope="module")
def fields():
    random = np.random.default_rng(0)
    made = {name: random.integers(256, size=(FRAMES, n, n), dtype=np.uint8) for name, n in SIDES.items()}
    made["still"][:, 5:] = made["still"][0, 5:]
    made["mixed"][40:130] = made["still"][40:130]
    return made


@pytest.fixture(scope="module")
def folder(fields, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    ShardWriter(folder).add_episode({name: fields[name][n] for name in fields} for n in range(FRAMES))
    return folder


@pytest.mark.parametrize("size", [1, (128 << 10) - 1, 128 << 10, (128 << 10) + 1, 900_000])
def test_a_raw_chunk_is_a_zstd_frame(size):
    content = np.random.default_rng(size).bytes(size)
    assert zstandard.decompress(raw_chunk(memoryview(content))) == content


@pytest.mark.slow
@pytest.mark.parametrize("name", SIDES)
def test_any_rows_fill_their_slots_and_nothing_else(fields, folder, name):
    reader, random = Split(folder).reader(name), np.random.default_rng(1)
    for _ in range(60):
        width = random.integers(1, 20)
        steps = random.choice([1] * random.integers(1, 40) + [0, 3, -2], size=(4, width))
        steps[np.arange(width) >= random.integers(1, width + 3, size=(4, 1))] = 0
        rows = np.clip(np.cumsum(steps, axis=1) + random.integers(FRAMES, size=(4, 1)), 0, FRAMES - 1)
        begin, end = sorted(random.choice(5, 2, replace=False))
        out = np.zeros((*rows.shape, *reader.field.shape), np.uint8)
        reader.request(rows).fill(out[begin:end], begin)
        assert np.array_equal(out[begin:end], fields[name][rows[begin:end]])
        assert not out[:begin].any()
        assert not out[end:].any()


@pytest.mark.parametrize("name", ["noisy", "noisy_of_two_blocks"])
def test_raw_chunks_are_read_without_zstd(fields, folder, name, monkeypatch):
    monkeypatch.setattr("playshards.shard_tools.codecs.lossless._per_thread.open_stream", None)
    monkeypatch.setattr("playshards.shard_tools.storage.store._NO_WAIT", 0)  # whatever the page cache holds
    assert np.array_equal(Split(folder).read(name, range(8, 24)), fields[name][8:24])


@pytest.mark.slow
@pytest.mark.parametrize("name", SIDES)
def test_damage_in_any_kind_of_chunk_is_named(folder, tmp_path, name):
    split = Split(shutil.copytree(folder, tmp_path / "copy"))
    index = split.reader(name).index
    datasets.flip_byte(tmp_path / "copy/shard-000000.tar", int(index.addresses[index.holding(16)]) + 5000)
    with pytest.raises(ShardError, match=r"shard-000000\.tar is damaged"):
        split.read(name, range(8, 24))


def test_a_chunk_that_the_index_calls_empty_is_an_error(folder):
    split = Split(folder)
    split.reader("still").index.sizes[0] = 0
    with pytest.raises(ShardError, match=r"shard-000000\.tar is damaged"):
        split.read("still", [0])
