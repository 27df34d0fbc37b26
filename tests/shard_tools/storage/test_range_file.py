import numpy as np
import pytest

from playshards.shard_tools.storage.range_file import open_by_ranges

CONTENT = np.random.default_rng(0).bytes(20 << 20)


@pytest.fixture
def requests():
    return []


@pytest.fixture
def file(requests):
    def read_range(start, count):
        requests.append(count)
        assert count > 0 and start + count <= len(CONTENT)
        return CONTENT[start : start + count]

    return open_by_ranges(read_range, len(CONTENT))


def test_any_read_gives_the_files_bytes(file):
    random = np.random.default_rng(0)
    position = 0
    for _ in range(500):
        position = int(np.clip(position + random.normal() * 10 ** random.uniform(0, 7), 0, len(CONTENT) + 9))
        count = int(10 ** random.uniform(0, 6))
        file.seek(position)
        assert file.read(count) == CONTENT[position : position + count]


def test_reading_on_takes_few_requests_and_each_byte_once(file, requests):
    assert b"".join(iter(lambda: file.read(1000), b"")) == CONTENT
    assert sum(requests) == len(CONTENT)
    assert len(requests) < 16


def test_jumping_fetches_little(file, requests):
    for position in range(0, len(CONTENT), 50_000):
        file.seek(position)
        file.read(100)
    assert sum(requests) < len(CONTENT) / 12
