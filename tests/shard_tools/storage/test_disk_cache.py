"""The disk cache evicts in constant time, and no trouble with it ends a run."""

import os
import resource
import shutil
from collections import deque

import numpy as np
import pytest

from playshards import Split
from playshards.shard_tools.storage.disk_cache import BLOCK_BYTES, DiskCache, Entry, EvictionQueue
from tests.datasets import assert_same
from tests.shard_tools.storage.helpers import batches, limited, reads_right


@pytest.mark.slow
def test_a_full_cache_warns_once(shards, expected, tmp_path):
    with (
        pytest.warns(RuntimeWarning, match="cannot be written") as caught,
        limited(resource.RLIMIT_FSIZE, 20_000),
    ):
        found = batches(shards / "training", cache_dir=tmp_path)
    assert_same(found, expected)
    assert [each.category for each in caught].count(RuntimeWarning) == 1


@pytest.mark.slow
@pytest.mark.parametrize("replaced", [False, True])
def test_a_vanished_cache_warns_once(shards, tmp_path, replaced):
    split = Split(shards / "training", cache_dir=tmp_path / "cache")
    assert reads_right(split)
    shutil.rmtree(tmp_path / "cache")
    if replaced:
        (tmp_path / "cache").write_text("mine")
    with pytest.warns(RuntimeWarning, match="vanished") as caught:
        assert all(reads_right(split, frame_id) for frame_id in (1000, 5200, 5790))
    assert len(caught) == 1
    assert (tmp_path / "cache").read_text() == "mine" if replaced else any(tmp_path.rglob("*.block"))


@pytest.mark.slow
def test_eviction_looks_at_a_few_blocks_however_many_there_are(shards, tmp_path, monkeypatch):
    (folder := tmp_path / "playshards-blocks").mkdir()
    for number in range(2000):
        with (folder / f"0-0-{number}.block").open("wb") as block:
            block.truncate(256 << 10)
    looks, stat = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path, **options: looks.append(path) or stat(path, **options))
        assert reads_right(Split(shards / "training", cache_dir=tmp_path, cache_bytes=2000 * (256 << 10)))
    assert len(looks) < 200
    assert 1900 < len(list(folder.glob("0-0-*.block"))) < 2000


def test_the_eviction_queue_equals_a_deque(tmp_path):
    random, model = np.random.default_rng(0), deque()
    for step in range(300):
        queue = EvictionQueue(tmp_path)
        if random.random() < 0.45:
            model.append(Entry(f"key-{step}", step, int(random.integers(1, 1000))))
            queue.extend([model[-1]])
        else:
            assert queue.first() == (model[0] if model else None)
            if model:
                model.popleft()
                queue.remove_first()
        assert queue.bytes == sum(entry.size for entry in model)


def test_a_block_that_was_read_again_outlives_newer_ones(tmp_path):
    cache, block = DiskCache(tmp_path, 4 * BLOCK_BYTES), memoryview(bytes(BLOCK_BYTES))
    cache.put(dict.fromkeys("abc", block))
    cache.get("a")
    cache.put({"d": block})
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]
