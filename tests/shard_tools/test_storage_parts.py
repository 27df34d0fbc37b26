"""The cache's bookkeeping, and the handling of URLs."""

from collections import deque

import numpy as np
import pytest

from playshards.shard_tools.storage.disk_cache import BLOCK_BYTES, DiskCache, Entry, EvictionQueue
from playshards.shard_tools.storage.locations import join, shown, without_credentials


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


@pytest.mark.parametrize(
    ("folder", "joined", "safe"),
    [
        ("https://host/a/?sig=x/y", "https://host/a/b?sig=x/y", "https://host/a/b"),
        ("ftp://me:p@ss@host:21/a", "ftp://me:p@ss@host:21/a/b", "ftp://host:21/a/b"),
        ("s3://key:se/cret@c/a", "s3://key:se/cret@c/a/b", "s3://c/a/b"),
        ("http://[::1]:80/a", "http://[::1]:80/a/b", "http://[::1]:80/a/b"),
        ("hf://datasets/lab/a@v2", "hf://datasets/lab/a@v2/b", "hf://datasets/lab/a@v2/b"),
        ("zip://a::s3://key:secret@c/d.zip", "zip://a/b::s3://key:secret@c/d.zip", "zip://a/b::s3://c/d.zip"),
        ("file:///x/a::b?c", "file:///x/a::b?c/b", "file:///x/a::b?c/b"),
    ],
)
def test_urls_are_extended_and_shown(folder, joined, safe):
    assert join(folder, "b") == joined
    assert shown(joined) == safe


def test_another_librarys_message_loses_its_secrets():
    text = "GET /a?sig=token1 went to 'https://cdn/a?key=token2' as hunter2"
    cleaned = without_credentials(text, "https://me:hunter2@host/a?sig=token1")
    assert cleaned == "GET /a?*** went to 'https://cdn/a' as ***"
