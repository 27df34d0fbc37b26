import shutil

import pytest

from playshards import convert
from tests.shard_tools.helpers import small_split


@pytest.fixture
def out(short_shards, tmp_path):
    return shutil.copytree(short_shards, tmp_path / "out")


@pytest.fixture
def small(tmp_path):
    return small_split(tmp_path / "npz/training")


@pytest.fixture
def converted(small, tmp_path):
    convert(small, tmp_path / "out")
    return tmp_path / "out"
