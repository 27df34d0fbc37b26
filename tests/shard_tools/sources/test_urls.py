"""Sources in a bucket give the shards that their folders give, whatever befalls the conversion."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import fsspec
import pytest

from playshards import ShardError, Split, convert, verify
from playshards.shard_tools.storage import fetched_files, remote
from tests import datasets, servers
from tests.shard_tools.sources.test_conventions import STEPS, write

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("av")
pytest.importorskip("google_crc32c")
from benchmarks.bucket import disk_bytes, repeated_lerobot, repeated_rlds  # noqa: E402
from benchmarks.generated_lerobot import write_lerobot  # noqa: E402

pytestmark = pytest.mark.slow
WRITTEN = Path(__file__).parents[2] / "data/other_formats"


SMALL_SHARDS = "playshards.shard_tools.writing.shard_file.CLIPS_PER_SHARD"
CONVERT = f"""
import sys, playshards.shard_tools.writing.shard_file
{SMALL_SHARDS} = 1
playshards.convert(*sys.argv[1:])
"""


@pytest.fixture(scope="module", autouse=True)
def small_shards():
    """So that a few episodes of video make several."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SMALL_SHARDS, 1)
        yield


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder for copies, of this process and of those that it starts."""
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def relay(s3):
    with servers.Relay(s3["endpoint_url"]) as server:
        server.options = s3 | {"endpoint_url": server.url}
        yield server


def uploaded(folder, s3):
    url = f"s3://data/{uuid.uuid4().hex}/{folder.name}"
    s3fs.S3FileSystem(**s3).put(str(folder), url, recursive=True)
    return url


def written(files, folder):
    for name, content in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    return folder


@pytest.fixture(scope="module", params=["g1", "bridge"])
def real(request, samples, s3, tmp_path_factory):
    """A real sample, repeated to fill several shards: its URL, its size, and the shards of its folder."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "g1":
        source = written(repeated_lerobot(samples / "real/lerobot", 5), folder / "source")
    else:
        source = written(repeated_rlds(samples / "real/rlds/bridge_dataset/1.0.0", 4), folder / "source")
    (report,) = convert(source, folder / "shards")
    assert report.shards >= 4
    return uploaded(source, s3), disk_bytes(source), datasets.contents(folder / "shards")


@pytest.mark.parametrize("kept_bytes", [fetched_files.KEPT_BYTES, 4 << 20])
def test_each_byte_is_fetched_about_once(real, relay, tmp_path, temporary, monkeypatch, kept_bytes):
    url, size, expected = real
    monkeypatch.setattr(fetched_files, "KEPT_BYTES", kept_bytes)
    convert(url, tmp_path / "shards", source_options=relay.options)
    assert datasets.contents(tmp_path / "shards") == expected
    assert size <= sum(relay.reply_sizes) < 1.2 * size
    assert disk_bytes(temporary) == 0


def test_four_parts(real, s3, tmp_path):
    url, _, expected = real
    for part in (2, 0, 3, 1):
        convert(url, tmp_path / "shards", part=(part, 4), source_options=s3)
    assert datasets.contents(tmp_path / "shards") == expected


def test_dropped_connections(real, relay, tmp_path, monkeypatch):
    url, _, expected = real
    monkeypatch.setattr(remote, "_seconds_to_wait", lambda state: 0)
    relay.cuts = lambda number: number % 13 == 0
    convert(url, tmp_path / "shards", source_options=relay.options)
    assert datasets.contents(tmp_path / "shards") == expected


def test_kills(real, relay, s3, tmp_path, temporary):
    url, _, expected = real
    dest = tmp_path / "shards"
    command = [sys.executable, "-c", CONVERT, url, dest]
    # Not the whole temporary folder: Python tries that with a file of its own, which a kill would leave.
    copies = temporary / f"playshards-fetched-{os.getuid()}"
    moments = [lambda: disk_bytes(copies) > 0, lambda: any(dest.rglob("*.receipt"))]
    for has_come in moments:
        job = subprocess.Popen(command, env=servers.s3_environment(relay.options), stderr=subprocess.DEVNULL)
        while not has_come() and job.poll() is None:
            time.sleep(0.002)
        job.kill()
        assert job.wait() == -signal.SIGKILL
    (report,) = convert(url, dest, source_options=s3)
    assert report.shards_written < report.shards
    assert datasets.contents(dest) == expected
    assert disk_bytes(temporary) == 0


def test_the_local_disk_holds_a_bounded_share(s3, tmp_path, temporary, monkeypatch):
    source = write_lerobot(tmp_path / "source", [20] * 40, size=(96, 128), key_interval=1)
    episode_bytes = disk_bytes(source) // 40
    monkeypatch.setattr(fetched_files, "_LEAST_COUNTED", 0)
    monkeypatch.setattr(fetched_files, "KEPT_BYTES", 4 * episode_bytes)
    monkeypatch.setattr("playshards.shard_tools.sources.remote_tree._AHEAD_BYTES", 2 * episode_bytes)
    held = []
    ensure = fetched_files.ensure
    monkeypatch.setattr(
        fetched_files, "ensure", lambda *args: (ensure(*args), held.append(disk_bytes(temporary)))
    )
    convert(uploaded(source, s3), tmp_path / "shards", source_options=s3)
    assert episode_bytes < max(held) < 8 * episode_bytes


@pytest.mark.parametrize("name", ["lerobot-v2.1", "lerobot-v3.0", "rlds"])
def test_from_a_bucket_into_a_bucket(s3, tmp_path, name):
    url = uploaded(WRITTEN / name, s3)
    convert(url, f"{url}-shards", source_options=s3, storage_options=s3)
    assert verify(f"{url}-shards", url, source_options=s3, storage_options=s3) == []
    s3fs.S3FileSystem(**s3, use_listings_cache=False).get(
        f"{url}-shards", str(tmp_path / "found"), recursive=True
    )
    convert(WRITTEN / name, tmp_path / "expected")
    convert(f"{url}-shards", tmp_path / "copy", source_options=s3)
    assert verify(tmp_path / "copy", tmp_path / "expected") == []
    assert datasets.contents(tmp_path / "found") == datasets.contents(tmp_path / "expected")


def test_workers_share_the_copy_of_a_file_that_many_shards_need(relay, s3, tmp_path):
    source = write_lerobot(tmp_path / "source", [250] * 4, "v3.0", size=(96, 128), key_interval=1)
    (report,) = convert(uploaded(source, s3), tmp_path / "shards", jobs=2, source_options=relay.options)
    assert report.shards > 2
    assert sum(relay.reply_sizes) < 1.2 * disk_bytes(source)
    assert verify(tmp_path / "shards", source) == []


def test_only_the_files_of_chosen_episodes_are_asked_for(relay, s3, tmp_path):
    url = uploaded(write_lerobot(tmp_path / "source", [5] * 12), s3)
    convert(url, tmp_path / "shards", episodes=[3, 7], source_options=relay.options)
    asked = {Path(request.split()[1]).stem for request in relay.requests if "episode_" in request}
    assert asked == {"episode_000003", "episode_000007"}


@pytest.mark.parametrize("needle", [".parquet", ".mp4"])
def test_a_failure_of_the_network_is_never_skipped_as_a_bad_frame(relay, s3, tmp_path, monkeypatch, needle):
    url = uploaded(write_lerobot(tmp_path / "source", [5] * 6), s3)
    monkeypatch.setattr(remote, "_seconds_to_wait", lambda state: 0)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    options = relay.options | {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    relay.cuts = lambda number: f"episode_000004{needle}" in relay.requests[number - 1]
    with pytest.raises(ShardError, match=f"cannot access .*episode_000004{needle}"):
        convert(url, tmp_path / "shards", skip_bad_frames=True, source_options=options)
    relay.cuts = lambda number: False
    convert(url, tmp_path / "shards", skip_bad_frames=True, source_options=options)
    assert len(Split(tmp_path / "shards/train").episodes) == 6


def test_a_file_that_changed_after_a_stop_is_converted_anew(s3, tmp_path):
    source = write_lerobot(tmp_path / "source", [500, 500])
    url = uploaded(source, s3)
    assert not convert(url, tmp_path / "shards", part=(0, 2), source_options=s3)[0].finished
    first, second = sorted(source.rglob("*.parquet"))
    shutil.copy(second, first)
    s3fs.S3FileSystem(**s3).put_file(str(first), f"{url}/{first.relative_to(source)}")
    convert(url, tmp_path / "shards", source_options=s3)
    assert verify(tmp_path / "shards", source) == []


ON_RAY = """
import sys, ray
from playshards import convert
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
for url, dest in zip(sys.argv[1::2], sys.argv[2::2]):
    convert(url, dest, backend="ray")
"""


def test_ray(s3, tmp_path):
    pytest.importorskip("ray")
    arguments = []
    for name in ("lerobot-v3.0", "rlds"):
        convert(WRITTEN / name, tmp_path / "expected" / name)
        arguments += [uploaded(WRITTEN / name, s3), tmp_path / "found" / name]
    # Without this file, Ray asks the cloud's metadata addresses where it runs, even with telemetry off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = servers.s3_environment(s3) | {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    del environment["TMPDIR"]  # the paths of Ray's sockets must be short
    subprocess.run([sys.executable, "-c", ON_RAY, *arguments], env=environment, check=True)
    assert datasets.contents(tmp_path / "found") == datasets.contents(tmp_path / "expected")


def test_no_password_is_shown_or_stored(tmp_path):
    source = write_lerobot(tmp_path / "served/source", [5, 6, 7])
    next(source.rglob("episode_000001.mp4")).unlink()
    with servers.ftp(tmp_path / "served", tmp_path) as url:
        with pytest.raises(ShardError, match=r"ftp://127.*episode_000001\.mp4 is missing") as refusal:
            convert(f"{url}/source", tmp_path / "shards")
        with pytest.raises(ShardError, match=r"does not exist|cannot access") as absent:
            convert(f"{url}/other", tmp_path / "shards")
        reports = convert(f"{url}/source", tmp_path / "shards", skip_bad_frames=True)
    assert "hunter2" not in f"{refusal.value}{absent.value}{reports}"
    assert not any(b"hunter2" in content for content in datasets.contents(tmp_path / "shards").values())
    convert(source, tmp_path / "expected", skip_bad_frames=True)
    assert datasets.contents(tmp_path / "shards") == datasets.contents(tmp_path / "expected")


def test_a_web_server_that_lists_its_folders(tmp_path):
    shutil.copytree(WRITTEN / "lerobot-v2.1", tmp_path / "served/a source")
    (tmp_path / "nginx").mkdir()
    with servers.nginx(tmp_path / "served", tmp_path / "nginx") as url:
        convert(f"{url}-listed/a source", tmp_path / "shards")
        with pytest.raises(ShardError, match="needs index pages"):
            convert(f"{url}/a source", tmp_path / "other")
    assert verify(tmp_path / "shards", WRITTEN / "lerobot-v2.1") == []


def in_memory(folder):
    url = f"memory://{uuid.uuid4().hex}/{folder.name}"
    fsspec.filesystem("memory").put(str(folder), url, recursive=True)
    return url


@pytest.mark.parametrize("name", ["calvin", "episode_0.npz", "episode_0.hdf5"])
def test_other_formats_that_can_be_read_by_ranges(tmp_path, name):
    source = tmp_path / "training"
    inner = [""]
    if name == "calvin":
        datasets.write_split(source, [(0, 39)], annotations=[(5, 20)])
    else:
        inner.append(f"/{name}")
        for number in range(2):
            write(source / name.replace("0", str(number)), {"action": STEPS + number})
    url = in_memory(source)
    for number, below in enumerate(inner):
        convert(f"{url}{below}", tmp_path / f"found{number}")
        convert(f"{source}{below}", tmp_path / f"expected{number}")
        assert datasets.contents(tmp_path / f"found{number}") == datasets.contents(
            tmp_path / f"expected{number}"
        )


def test_what_cannot_be_read_at_a_url_is_refused_with_the_reason(tmp_path):
    write(tmp_path / "source/buffer.zarr", {"action": STEPS})
    shutil.make_archive(tmp_path / "source/rlds", "zip", WRITTEN / "rlds")
    url = in_memory(tmp_path / "source")
    causes = {
        "buffer.zarr": "Zarr store, which is read only",
        "rlds.zip": "is an archive",
        "absent": "not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(ShardError, match=cause):
            convert(f"{url}/{name}", tmp_path / "shards")
    assert not (tmp_path / "shards").exists()
