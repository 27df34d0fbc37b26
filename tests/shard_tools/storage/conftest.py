import pytest

from tests.shard_tools.storage.helpers import batches


@pytest.fixture(scope="module")
def expected(shards):
    return batches(shards / "training")
