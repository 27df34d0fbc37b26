"""`playshards cache` lists what is kept, and clears only what is ours and unused."""

import subprocess
import sys

import pytest

from playshards.shard_tools.conversion.cache import shards_of
from playshards.shard_tools.storage import kept
from tests import datasets
from tests.shard_tools.helpers import small_split

JOB = """
import sys
from playshards.shard_tools.conversion.cache import shards_of
from playshards.shard_tools.storage import job_folder
job_folder.join(job_folder.job_folder())
(job_folder.job_folder() / f"{0:032x}.data").write_bytes(bytes(5000))
print(*shards_of(sys.argv[1]), flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv(
        "TMPDIR", str(tmp_path)
    )  # other jobs on this machine have their frames in the usual one


def cached(source, cache_dir=None):
    """The entry that an ended job has left."""
    (folder,) = shards_of(small_split(source), cache_dir)
    entry = next(parent for parent in folder.parents if (parent / kept.NOTE).exists())
    kept.release(entry)
    return entry


def test_entries_are_listed_and_cleared_wherever_they_lie(tmp_path, command):
    assert "keeps nothing" in command("cache")
    entries = [cached(tmp_path / "a"), cached(tmp_path / "b", tmp_path / "scratch")]
    lines = command("cache").splitlines()
    for entry, name in zip(entries, "ab"):
        (line,) = [line for line in lines if line.endswith(str(entry))]
        assert f" {tmp_path / name} " in line and " kB " in line and "in use" not in line
    assert "nothing is kept of" in command("cache", "--clear", tmp_path / "c", fails=True)
    command("cache", "--clear", tmp_path / "a")
    assert [entry.exists() for entry in entries] == [False, True]
    command("cache", "--clear")
    assert list((tmp_path / "scratch").iterdir()) == []
    assert "keeps nothing" in command("cache")


def test_what_we_did_not_write_is_left(tmp_path, command):
    entry = cached(tmp_path / "a")
    (entry.parent / "mine").mkdir()
    ours = ["mine/source.json", f"{entry.name}/notes.txt", f"{entry.name}/shards/shard-000009.tar"]
    for name in ours:
        (entry.parent / name).write_text("mine")
    (entry / "shards/link").symlink_to(tmp_path / "a")
    source = datasets.contents(tmp_path / "a")
    assert "left what playshards did not write" in command("cache", "--clear")
    left = [path for path in entry.parent.rglob("*.*") if "link" not in path.parts]
    assert sorted(left) == sorted(entry.parent / name for name in ours)
    assert datasets.contents(tmp_path / "a") == source


def test_a_failed_conversion_is_cleared_too(tmp_path, command):
    source = small_split(tmp_path / "a")
    datasets.frame_path(source, 30).write_bytes(b"damaged")
    assert "convert --skip-bad-frames" in command("check", source, fails=True)
    command("cache", "--clear")
    assert list((tmp_path / "home/playshards/converted").iterdir()) == []


@pytest.mark.slow
def test_a_running_job_keeps_its_entry_until_it_is_killed(tmp_path, command):
    arguments = [sys.executable, "-c", JOB, small_split(tmp_path / "a")]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        folder = tmp_path / job.stdout.readline().strip()
        frames, shards = command("cache").splitlines()[1:3]
        assert frames.split()[:6] == ["decoded", "frames", "5.0", "kB", "in", "use"]
        assert shards.startswith("converted shards") and " in use " in shards
        assert command("cache", "--clear").count("a running job uses them") == 2
        assert (folder / "manifest.json").exists()
        job.kill()
    assert command("cache", "--clear").count("removed") == 2
    assert not folder.exists() and not list(tmp_path.glob("playshards-job-*"))
