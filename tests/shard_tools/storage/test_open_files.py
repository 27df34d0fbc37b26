"""One budget of open files serves the whole process."""

import gc
import os
import resource

import pytest

from playshards import Split
from tests.shard_tools.storage.helpers import limited, reads_right


@pytest.mark.slow
def test_all_datasets_share_one_budget_of_open_files(shards):
    splits = [Split(shards / "training") for _ in range(300)]
    gc.collect()
    with limited(resource.RLIMIT_NOFILE, len(os.listdir("/dev/fd")) + 200):  # noqa: PTH208
        assert all(reads_right(split) for split in 2 * splits)
        with open(os.devnull), open(os.devnull):  # noqa: PTH123 (the program can still open its own)
            pass
