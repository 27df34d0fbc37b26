"""Real servers, sound and unsound, and the disk cache."""

import multiprocessing
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from torch.utils.data import DataLoader

from playshards import ShardError, Split, WindowDataset, WindowLoader, WindowStream, convert, verify
from playshards.shard_tools.errors import UnreachableError
from playshards.shard_tools.storage.disk_cache import BLOCK_BYTES, DiskCache
from tests import datasets
from tests.datasets import assert_same
from tests.servers import FaultyProxy, WebServer

FAULTS = ["drop", "5xx", "short", "short, and says so", "stall"]
# Without a cache of frames, only the cache of blocks spares the server.
BLOCKS_ALONE = {"frame_cache_bytes": 0}
SPARSE = {"offsets": {"rgb_obs": [0], "depth_obs": [0]}, "fraction": 0.1}


@pytest.fixture(scope="module")
def bucket(s3, shards):
    import s3fs

    s3fs.S3FileSystem(**s3).pipe(
        {f"data/shards/{name}": data for name, data in datasets.contents(shards).items()}
    )
    return "s3://data/shards"


@pytest.fixture(params=["http", "s3"])
def remote(request):
    """A proxy before a real server, and the dataset keywords that lead through it."""
    if request.param == "http":
        with FaultyProxy(request.getfixturevalue("nginx")) as proxy:
            yield proxy, {"datasets_dir": f"{proxy.url}/training"}
        return
    bucket, options = request.getfixturevalue("bucket"), request.getfixturevalue("s3")
    with FaultyProxy(options["endpoint_url"]) as proxy:
        yield (
            proxy,
            {"datasets_dir": f"{bucket}/training", "storage_options": {**options, "endpoint_url": proxy.url}},
        )


def batches(shuffle="global", **keywords):
    return list(WindowLoader(WindowDataset(**keywords), shuffle=shuffle))


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
def test_a_url_gives_the_same_batches(remote, shards, shuffle):
    _, keywords = remote
    subset = {"key": "lang", "tasks": ["task_2"]}
    assert_same(
        batches(shuffle, **keywords, **subset), batches(shuffle, datasets_dir=shards / "training", **subset)
    )


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_random_access_and_workers(remote, shards, context):
    _, keywords = remote
    there, here = WindowDataset(**keywords, **SPARSE), WindowDataset(shards / "training", **SPARSE)
    assert_same(there[3, 20], here[3, 20])
    found = DataLoader(
        WindowStream(there, batch_size=16), 16, num_workers=2, multiprocessing_context=context, timeout=60
    )
    assert_same(list(found), list(WindowLoader(WindowStream(here), 16)))
    assert (there.abs_datasets_dir / ".hydra/merged_config.yaml").read_text() == "env: {}\n"


@pytest.mark.slow
def test_the_tools_take_urls(nginx, command):
    assert verify(nginx) == []
    assert "742 frames" in command("info", nginx)
    assert "manifest.json is missing" in command("info", f"{nginx}/nothing", fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*FAULTS, "garbled"])
def test_passing_faults_end_in_the_right_batches(remote, shards, fault):
    proxy, keywords = remote
    proxy.fault = lambda number: fault if number in (1, 2, 7) else None
    expected = batches("streaming", datasets_dir=shards / "training", **SPARSE)
    assert_same(batches("streaming", **keywords, **SPARSE, timeout=2), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("fault", [*FAULTS, "garbled"])
def test_lasting_faults_end_in_an_error_that_names_the_shard(remote, fault, shuffle):
    proxy, keywords = remote
    loader = WindowLoader(
        WindowStream(WindowDataset(**keywords, **SPARSE, timeout=1.5, retries=1), shuffle), 2
    )
    proxy.fault = lambda number: fault
    with pytest.raises(ShardError, match=r"training/shard-00000\d\.tar"):
        list(loader)


@pytest.mark.slow
def test_a_server_that_ignores_range_is_refused(nginx):
    with pytest.raises(UnreachableError, match=r"shard-00000\d\.tar: the server ignores Range"):
        batches(datasets_dir=f"{nginx}-no-ranges/training")


@pytest.mark.slow
def test_a_stalled_server_holds_up_neither_a_break_nor_the_exit(nginx):
    program = """
import sys, os, signal, threading; from playshards import WindowDataset, WindowLoader
signal.signal(signal.SIGINT, signal.default_int_handler)
loader = WindowLoader(WindowDataset(sys.argv[1], timeout=3600))
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try: list(loader)
except KeyboardInterrupt: print("stopped")"""
    with FaultyProxy(nginx) as proxy:
        proxy.fault = lambda number: "stall"
        output = subprocess.check_output([sys.executable, "-c", program, f"{proxy.url}/training"], timeout=90)
    assert output == b"stopped\n"


def fetched_bytes(proxy):
    spans = [span.removeprefix("bytes=").split("-") for _, span in proxy.shard_requests]
    return sum(int(last) + 1 - int(first) for first, last in spans)


def load_as_rank(url, space, rank):
    loader = WindowLoader(WindowDataset(url, space), rank=rank, world_size=4, decoded_bytes="200kB")
    for _ in range(2):
        list(loader)


@pytest.mark.slow
def test_four_ranks_fetch_the_wanted_fields_once_and_no_others(tmp_path):
    convert(datasets.write_split(tmp_path / "npz/training", [(0, 199)], side=64), tmp_path / "training")
    space = {**datasets.STATE_ONLY, "rgb_obs": ["rgb_static"]}
    with WebServer(tmp_path) as server, FaultyProxy(server.url) as proxy:
        url = f"{proxy.url}/training"
        readers = WindowDataset(url, space).stored_frames.readers
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=load_as_rank, args=(url, space, rank)) for rank in range(4)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    stored = sum(reader.index.total_bytes for reader in readers.values())
    assert stored <= fetched_bytes(proxy) <= 1.05 * stored


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 60_000, 400_000])
def test_remote_batches_are_the_same_whatever_the_cache_holds(nginx, shards, tmp_path, room):
    settings = {"frame_cache_bytes": room, "frame_cache_dir": tmp_path}
    assert_same(
        batches(datasets_dir=f"{nginx}/training", **settings), batches(datasets_dir=shards / "training")
    )


@pytest.mark.slow
def test_a_warm_cache_needs_no_shard_requests_and_heals(nginx, shards, tmp_path):
    expected = batches(datasets_dir=shards / "training", **SPARSE)
    with FaultyProxy(nginx) as proxy:
        keywords = {"datasets_dir": f"{proxy.url}/training", "cache_dir": tmp_path, **SPARSE, **BLOCKS_ALONE}
        assert_same(batches(**keywords), expected)
        proxy.shard_requests.clear()
        assert_same(batches(**keywords), expected)
        assert not proxy.shard_requests
        for block in tmp_path.rglob("*.block"):
            datasets.flip_byte(block)
        assert_same(batches(**keywords), expected)


def test_a_garbled_answer_does_not_stay_in_the_cache(nginx, shards, tmp_path):
    with FaultyProxy(nginx) as proxy:
        proxy.fault = lambda number: "garbled" if number == 1 else None
        found = Split(f"{proxy.url}/training", cache_dir=tmp_path).read("actions", [1000])
    assert np.array_equal(found[0], datasets.frame(1000)["actions"])


FILL_CACHE = """
import itertools, sys
from playshards.shard_tools.storage.disk_cache import BLOCK_BYTES, DiskCache
cache = DiskCache(sys.argv[1], 8 * BLOCK_BYTES)
for n in itertools.count():
    cache.put({str(n % 50): memoryview(bytes([n % 50]) * BLOCK_BYTES)})
    if n == 20: print(flush=True)
"""


@pytest.mark.slow
def test_the_cache_stays_bounded_and_sound_when_its_writers_are_killed(tmp_path):
    for delay in np.random.default_rng(0).random(3) * 0.05:
        writers = [
            subprocess.Popen([sys.executable, "-c", FILL_CACHE, tmp_path], stdout=subprocess.PIPE)
            for _ in "ab"
        ]
        for writer in writers:
            writer.stdout.readline()
        time.sleep(delay)
        for writer in writers:
            writer.kill()
            writer.communicate()
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= 8 * BLOCK_BYTES
        blocks = {n: DiskCache(tmp_path, 8 * BLOCK_BYTES).get(str(n)) for n in range(50)}
        assert any(blocks.values())
        assert all(block is None or block == bytes([n]) * BLOCK_BYTES for n, block in blocks.items())


@pytest.mark.parametrize("pattern", ["shard-000000.tar", "tables/*"])
def test_a_git_lfs_pointer_in_place_of_a_file_is_called_that(short_shards, tmp_path, pattern):
    copy = shutil.copytree(short_shards, tmp_path / "copy")
    for file in copy.glob(pattern):
        file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(ShardError, match="only a Git LFS pointer"):
        batches(datasets_dir=copy)
    assert all("Git LFS pointer" in str(fault) for fault in verify(copy))


def test_passwords_stay_out_of_messages(nginx):
    with pytest.raises(ShardError) as caught:
        WindowDataset(nginx.replace("://", "://user:secret@") + "/nothing")
    assert "secret" not in str(caught.value)
