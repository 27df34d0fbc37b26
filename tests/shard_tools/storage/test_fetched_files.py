import os
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from playshards import ShardError
from playshards.shard_tools.storage import fetched_files

MEGABYTE = 1 << 20


@pytest.fixture
def top(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"playshards-fetched-{os.getuid()}"


def copy(number):
    return fetched_files.reserved(f"{number:032x}", MEGABYTE)


def test_a_copy_is_filled_once_and_again_after_a_failure(top):
    fills = []

    def fill(descriptor):
        fills.append(os.pwrite(descriptor, b"whole", 0))
        if len(fills) == 1:
            raise ShardError("dropped")

    def read(_):
        with copy(0) as path:
            fetched_files.ensure(path, fill)
            return path.read_bytes()

    with pytest.raises(ShardError):
        read(0)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read, range(32))) == {b"whole"}
    assert len(fills) == 2


def test_the_oldest_go_first_but_none_that_is_in_use_and_nothing_foreign(top):
    with copy(0) as held:
        for number in range(1, 5):
            with copy(number) as path:
                os.utime(path.parent, (number, number))
        os.utime(held.parent, (0, 0))
        (top / "notes").mkdir()
        fetched_files.trim(3 * MEGABYTE)
        assert sorted(entry.name[31:32] for entry in top.iterdir()) == ["", "0", "3", "4"]
    fetched_files.clear()
    assert [entry.name for entry in top.iterdir()] == ["notes"]


def test_a_folder_that_others_can_enter_is_refused(top):
    top.mkdir()
    top.chmod(0o777)
    with pytest.raises(ShardError, match="not a private folder"), copy(0):
        pass
