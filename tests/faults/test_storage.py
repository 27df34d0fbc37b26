"""Ordinary trouble with files, caches and servers does not end a run, and no message shows a credential."""

import gc
import os
import resource
import shutil
import time
import traceback
import tracemalloc
from collections import Counter
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from torch.utils.data import DataLoader

from pipeline import WindowDataset, WindowLoader, WindowStream
from shard_tools import ShardError, Split, convert, verify
from tests import datasets, servers
from tests.datasets import STATE_ONLY, assert_same
from tests.servers import WebServer

pytestmark = pytest.mark.slow

SPARSE = {"offsets": {"rgb_obs": [0], "depth_obs": [0]}, "fraction": 0.1}
TOKEN = "s3cr3t%2Bt0ken%3D"


def batches(location, **keywords):
    return list(WindowLoader(WindowStream(WindowDataset(location, **SPARSE, **keywords)), threads=2))


@pytest.fixture(scope="module")
def expected(shards):
    return batches(shards / "training")


def reads_right(split, frame_id=1000):
    return np.array_equal(split.read("rgb_static", [frame_id])[0], datasets.frame(frame_id)["rgb_static"])


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_all_datasets_share_one_budget_of_open_files(shards):
    splits = [Split(shards / "training") for _ in range(300)]
    gc.collect()
    with limited(resource.RLIMIT_NOFILE, len(os.listdir("/dev/fd")) + 200):  # noqa: PTH208
        assert all(reads_right(split) for split in 2 * splits)
        with open(os.devnull), open(os.devnull):  # noqa: PTH123 (the program can still open its own)
            pass


def test_a_full_cache_warns_once(shards, expected, tmp_path):
    with (
        pytest.warns(RuntimeWarning, match="cannot be written") as caught,
        limited(resource.RLIMIT_FSIZE, 20_000),
    ):
        found = batches(shards / "training", cache_dir=tmp_path)
    assert_same(found, expected)
    assert len(caught) == 1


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


def collect_garbage(window):
    gc.collect()
    return window


def test_forked_workers_leave_their_parents_connections_alone(shards):
    with WebServer(shards) as server:
        dataset = WindowDataset(f"{server.url}/training", STATE_ONLY, timeout=5, retries=0)
        for _ in range(2):
            assert reads_right(dataset.split)
            assert (
                len(list(DataLoader(dataset, sampler=[0, 1], num_workers=1, collate_fn=collect_garbage))) == 2
            )
        assert reads_right(dataset.split)


def test_retry_after_is_waited_for(shards):
    asked = []

    def busy(request):
        asked.append(time.monotonic())
        return asked[-1] < asked[0] + 1 and request.reply(429, headers={"Retry-After": "1"})

    with WebServer(shards, busy) as server:
        assert reads_right(Split(f"{server.url}/training", retries=1))


def test_a_server_that_asks_for_hours_is_reported_at_once(shards):
    with (
        WebServer(shards, lambda request: request.reply(503, headers={"Retry-After": "7200"})) as server,
        pytest.raises(ShardError, match=r"manifest\.json: the server answers 503.*7200"),
    ):
        Split(f"{server.url}/training")


@pytest.mark.parametrize("sized", [True, False])
def test_a_short_manifest_is_asked_for_again(shards, sized):
    def cut(request):
        content = (shards / "training/manifest.json").read_bytes()
        return not request.server.sent and request.reply(200, content[:100], sized=sized)

    with WebServer(shards, cut) as server:
        assert reads_right(Split(f"{server.url}/training"))


def test_verify_retries_a_busy_server(short_shards):
    asked = Counter()

    def busy(request):
        asked[request.name] += 1
        return request.name.endswith(".tar") and asked[request.name] <= 2 and request.reply(503)

    with WebServer(short_shards.parent, busy) as server:
        assert verify(f"{server.url}/training") == []


def test_verify_needs_no_content_length(short_shards):
    with WebServer(
        short_shards.parent, lambda request: request.send_file(request.name, sized=False)
    ) as server:
        assert verify(f"{server.url}/training") == []


def test_a_server_that_compresses_everything(nginx, expected):
    assert_same(batches(f"{nginx}-gzip/training"), expected)


@pytest.mark.parametrize("sized", [True, False])
def test_a_manifest_of_two_gigabytes_is_not_downloaded(shards, sized):
    def endless(request):
        request.reply(200, headers={"Content-Length": 2 << 30} if sized else {}, sized=sized)
        with suppress(OSError):
            for _ in range(256):  # enough to tell
                request.wfile.write(b" " * (1 << 20))
        request.close_connection = True
        return True

    tracemalloc.start()
    try:
        with WebServer(shards, endless) as server, pytest.raises(ShardError, match="limit of 64 MiB"):
            Split(f"{server.url}/training", retries=0)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()


def signed(request):
    return not request.path.endswith(f"?sv=1&sig={TOKEN}") and request.reply(403)


def test_a_signed_url_works_and_its_token_is_never_shown(shards, source, expected, command, tmp_path):
    with WebServer(shards, signed) as server:
        root, split = (f"{server.url}{path}?sv=1&sig={TOKEN}" for path in ("", "/training"))
        assert_same(batches(split), expected)
        dataset = WindowDataset(split)
        shown = [
            repr(dataset),
            repr(dataset.split),
            str(WindowLoader(WindowStream(dataset)).state_dict()),
            command("info", root),
            command("verify", split),
            command("preview", split, "--out", tmp_path / "preview.png"),
            command("convert", source, split, "--jobs", 1, fails=True),
            command("convert", root, tmp_path / "dest", fails=True),
        ]
    assert "742 frames" in shown[3]
    assert "s3cr3t" not in "".join(shown)


@pytest.mark.parametrize("trouble", [403, 404, 500, "redirect", "no server"])
def test_no_traceback_shows_a_credential(shards, trouble):
    def fail(request):
        if trouble == "redirect":
            return request.reply(302, headers={"Location": request.path})
        return request.reply(trouble)

    with WebServer(shards, fail) as server:
        port = servers.free_ports(1)[0] if trouble == "no server" else server.server_port
        url = f"http://lab:hunter2@{servers.HOST}:{port}/training?sig={TOKEN}"
        with pytest.raises(ShardError, match=rf"{port}/training/manifest\.json") as caught:
            Split(url, retries=0)
    shown = "".join(traceback.format_exception(caught.value))
    assert "s3cr3t" not in shown
    assert "hunter2" not in shown


def test_the_hub_sends_only_the_ranges(shards):
    pytest.importorskip("huggingface_hub")
    with servers.hub(shards) as server:
        options = {"endpoint": server.url, "token": False}
        assert reads_right(Split("hf://datasets/lab/shards/training", storage_options=options))
    assert 0 < sum(size for name, size in server.sent if name.endswith(".tar")) < 20_000


def test_ftp_serves_many_threads_and_two_datasets(shards, expected, tmp_path):
    with servers.ftp(shards, tmp_path) as url:
        loaders = [
            WindowLoader(WindowStream(WindowDataset(f"{url}/{split}", **SPARSE, retries=0)))
            for split in ("training", "validation")
        ]
        assert_same([batch for batch, _ in zip(*loaders)], expected)


@pytest.mark.parametrize("cache", ["blockcache", "simplecache", "filecache"])
def test_fsspecs_caches_are_refused_with_the_alternative(shards, cache):
    with WebServer(shards) as server, pytest.raises(ShardError, match="cache_dir"):
        Split(f"{cache}::{server.url}/training")


def test_two_colons_do_not_cut_a_path_short(source, tmp_path):
    convert(source, f"file://{tmp_path}/a::b")
    assert (tmp_path / "a::b/manifest.json").exists()
    assert not (tmp_path / "a").exists()
    with pytest.raises(ShardError, match="'::'"):
        convert(source, "memory://colons/a::b")


def test_a_timeout_that_cannot_take_effect_warns(short_shards, tmp_path):
    archive = datasets.zipped(short_shards, tmp_path / "shards.zip")
    with pytest.warns(UserWarning, match="timeout=5 has no effect on zip://"):
        assert reads_right(Split(f"zip://top::file://{archive}", timeout=5), 100)
