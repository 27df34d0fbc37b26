"""Ordinary trouble with servers does not end a run, and no message shows a credential."""

import gc
import shutil
import time
import traceback
import tracemalloc
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from playshards import ShardError, Split, WindowDataset, WindowLoader, WindowStream, verify
from playshards.shard_tools.storage.remote import retry_after
from tests import datasets, servers
from tests.datasets import STATE_ONLY, assert_same
from tests.servers import WebServer
from tests.shard_tools.storage.helpers import SPARSE, batches, reads_right

TOKEN = "s3cr3t%2Bt0ken%3D"


def collect_garbage(window):
    gc.collect()
    return window


@pytest.mark.slow
def test_forked_workers_leave_their_parents_connections_alone(shards):
    with WebServer(shards) as server:
        dataset = WindowDataset(f"{server.url}/training", STATE_ONLY, timeout=5, retries=0)
        for _ in range(2):
            assert reads_right(dataset.split)
            assert (
                len(list(DataLoader(dataset, sampler=[0, 1], num_workers=1, collate_fn=collect_garbage))) == 2
            )
        assert reads_right(dataset.split)


@pytest.mark.slow
def test_retry_after_is_waited_for(shards):
    asked = []

    def busy(request):
        asked.append(time.monotonic())
        return asked[-1] < asked[0] + 1 and request.reply(429, headers={"Retry-After": "1"})

    with WebServer(shards, busy) as server:
        assert reads_right(Split(f"{server.url}/training", retries=1))


@pytest.mark.slow
def test_a_server_that_asks_for_hours_is_reported_at_once(shards):
    with (
        WebServer(shards, lambda request: request.reply(503, headers={"Retry-After": "7200"})) as server,
        pytest.raises(ShardError, match=r"manifest\.json: the server answers 503.*7200"),
    ):
        Split(f"{server.url}/training")


@pytest.mark.slow
@pytest.mark.parametrize("sized", [True, False])
def test_a_short_manifest_is_asked_for_again(shards, sized):
    def cut(request):
        content = (shards / "training/manifest.json").read_bytes()
        return not request.server.sent and request.reply(200, content[:100], sized=sized)

    with WebServer(shards, cut) as server:
        assert reads_right(Split(f"{server.url}/training"))


@pytest.mark.slow
def test_verify_retries_a_busy_server(short_shards):
    asked = Counter()

    def busy(request):
        asked[request.name] += 1
        return request.name.endswith(".tar") and asked[request.name] <= 2 and request.reply(503)

    with WebServer(short_shards.parent, busy) as server:
        assert verify(f"{server.url}/training") == []


@pytest.mark.slow
def test_verify_needs_no_content_length(short_shards):
    with WebServer(
        short_shards.parent, lambda request: request.send_file(request.name, sized=False)
    ) as server:
        assert verify(f"{server.url}/training") == []


@pytest.mark.slow
def test_a_server_that_compresses_everything(nginx, expected):
    assert_same(batches(f"{nginx}-gzip/training"), expected)


@pytest.mark.slow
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


@pytest.mark.slow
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
            command("convert", root, tmp_path / "dest", "--fields", "absent", fails=True),
            command("convert", root, tmp_path / "dest"),
        ]
    assert "742 frames" in shown[3]
    assert "s3cr3t" not in "".join(shown)
    assert_same(batches(tmp_path / "dest/training"), expected)
    assert [
        file for file in (tmp_path / "dest").rglob("*") if file.is_file() and b"s3cr3t" in file.read_bytes()
    ] == []


@pytest.mark.slow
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


@pytest.mark.slow
def test_the_hub_sends_only_the_ranges(shards):
    pytest.importorskip("huggingface_hub")
    with servers.Hub({"main": shards}, "lab/shards") as server:
        options = {"endpoint": server.url, "token": False}
        assert reads_right(Split("hf://datasets/lab/shards/training", storage_options=options))
    assert 0 < sum(size for name, size in server.sent if name.endswith(".tar")) < 20_000


@pytest.mark.slow
def test_ftp_serves_many_threads_and_two_datasets(shards, expected, tmp_path):
    with servers.ftp(shards, tmp_path) as url:
        loaders = [
            WindowLoader(WindowStream(WindowDataset(f"{url}/{split}", **SPARSE, retries=0)))
            for split in ("training", "validation")
        ]
        assert_same([batch for batch, _ in zip(*loaders)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["blockcache", "simplecache", "filecache"])
def test_fsspecs_caches_are_refused_with_the_alternative(shards, cache):
    with WebServer(shards) as server, pytest.raises(ShardError, match="cache_dir"):
        Split(f"{cache}::{server.url}/training")


@pytest.mark.slow
def test_a_timeout_that_cannot_take_effect_warns(short_shards, tmp_path):
    archive = datasets.zipped(short_shards, tmp_path / "shards.zip")
    with pytest.warns(UserWarning, match="timeout=5 has no effect on zip://"):
        assert reads_right(Split(f"zip://top::file://{archive}", timeout=5), 100)


@pytest.mark.slow
def test_forked_workers_read_a_zip_on_a_server(short_shards, tmp_path):
    shutil.make_archive(tmp_path / "shards", "zip", short_shards.parent)
    with WebServer(tmp_path) as server:
        dataset = WindowDataset(f"zip://training::{server.url}/shards.zip", STATE_ONLY, retries=0)
        assert reads_right(dataset.split, 100)
        loader = DataLoader(dataset, sampler=[0, 1], num_workers=1, collate_fn=collect_garbage, timeout=60)
        assert len(list(loader)) == 2
        assert reads_right(dataset.split, 100)


def test_a_pause_is_found_in_the_reply_that_an_error_carries():
    def refusal(**headers):
        reply = SimpleNamespace(status_code=429, headers=headers)
        error = OSError()
        error.__cause__ = type("HubError", (OSError,), {"response": reply})()
        return error

    assert retry_after(refusal(**{"retry-after": "7"})) == 7
    assert retry_after(refusal(ratelimit='"api";r=0;t=55')) == 55
    assert retry_after(refusal(ratelimit='"api";r=12;t=55')) == 0
