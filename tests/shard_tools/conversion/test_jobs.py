"""Kills, full disks, parts and other back ends all end in the same bytes."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from playshards import ShardError, Split, convert, exclude, verify
from tests import datasets, servers

CONVERT = [sys.executable, "-m", "playshards", "convert"]


# Dies just before the n-th rename or removal, which are the only moments at which the destination changes.
KILLED_AT_STEP = """
import os, signal, sys
from playshards import convert
steps = int(sys.argv[3])
def hook(event, arguments):
    global steps
    if event in ("os.rename", "os.remove", "os.rmdir"):
        steps -= 1
        if steps < 0:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
convert(sys.argv[1], sys.argv[2], overwrite=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("step", sorted(np.random.default_rng(0).choice(48, 8, replace=False)))
@pytest.mark.parametrize("over_other_data", [False, True])
def test_a_kill_at_any_step_is_carried_on_from(npz, shards, short_shards, tmp_path, step, over_other_data):
    out = tmp_path / "out"
    if over_other_data:
        shutil.copytree(short_shards, out)
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_STEP, npz / "training", out, str(step)])
    assert killed.returncode == -signal.SIGKILL
    if (out / "manifest.json").exists():
        assert verify(out) == []
    convert(npz / "training", out, overwrite=over_other_data)
    assert datasets.contents(out) == datasets.contents(shards / "training")


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 0.15])
def test_ctrl_c_while_workers_start_prints_one_line(npz, tmp_path, delay):
    def has_a_worker():
        return any("spawn_main" in " ".join(child.cmdline()) for child in psutil.Process(job.pid).children())

    job = subprocess.Popen(
        [*CONVERT, npz, tmp_path, "--jobs", "2"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    while job.poll() is None and not has_a_worker():
        time.sleep(0.002)
    time.sleep(delay)
    os.killpg(job.pid, signal.SIGINT)  # as a terminal does
    lines = [
        line for line in job.communicate(timeout=60)[1].splitlines() if line and "converting" not in line
    ]
    assert (job.returncode, lines) == (1, ["Aborted!"])


@pytest.mark.slow
def test_a_killed_parallel_job_leaves_no_worker_and_keeps_its_shards(npz, shards, tmp_path):
    job = subprocess.Popen([*CONVERT, npz, tmp_path, "--jobs", "2"], stderr=subprocess.DEVNULL)
    while not list(tmp_path.glob("training/unfinished/*.receipt")) and job.poll() is None:
        time.sleep(0.002)
    children = psutil.Process(job.pid).children()
    job.kill()
    job.wait()

    @servers.patiently
    def all_have_ended():
        assert not [
            child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
        ]

    all_have_ended()
    reports = convert(npz, tmp_path)
    assert sum(report.shards_written for report in reports) < sum(report.shards for report in reports)
    assert datasets.contents(tmp_path) == datasets.contents(shards)


@pytest.mark.slow
def test_a_full_disk_is_named_and_carried_on_from(npz, shards, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    full = subprocess.run([*CONVERT, npz, tmp_path], preexec_fn=limit_files, capture_output=True, text=True)
    assert full.returncode == 1
    assert "cannot write" in full.stderr
    assert "Traceback" not in full.stderr
    convert(npz, tmp_path)
    assert datasets.contents(tmp_path) == datasets.contents(shards)


@pytest.mark.slow
def test_a_source_mended_halfway_is_converted_as_it_is_now(tmp_path):
    source = datasets.write_split(tmp_path / "npz", [(0, 600)])
    datasets.frame_path(source, 590).write_bytes(b"")
    with pytest.raises(ShardError):
        convert(source, tmp_path / "out")
    for frame_id in (5, 590):
        np.savez(datasets.frame_path(source, frame_id), **datasets.frame(frame_id, seed=1))
    assert convert(source, tmp_path / "out")[0].shards_written == 2
    assert verify(tmp_path / "out", source) == []


@pytest.mark.slow
@pytest.mark.parametrize("parts", [2, 3, 8])
def test_parts_at_the_same_time(npz, shards, tmp_path, parts):
    commands = [[*CONVERT, npz, tmp_path, "--jobs", "1", "--part", f"{n}/{parts}"] for n in range(parts)]
    jobs = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands]
    for job in jobs:
        _, messages = job.communicate()
        assert job.returncode == 0, messages
    assert datasets.contents(tmp_path) == datasets.contents(shards)


@pytest.mark.slow
def test_the_last_part_publishes_and_repeats_change_nothing(npz, shards, tmp_path):
    for part in (2, 0, 0):
        assert not convert(npz / "training", tmp_path, part=(part, 3))[0].finished
        with pytest.raises(ShardError, match="interrupted"):
            Split(tmp_path)
    with pytest.raises(ShardError, match="an unfinished conversion with profile fast, not small"):
        convert(npz / "training", tmp_path, part=(1, 3), profile="small")
    assert convert(npz / "training", tmp_path, part=(1, 3))[0].finished
    before = datasets.stamps(tmp_path)
    for part in ((0, 1), (1, 3), (7, 9)):
        assert convert(npz / "training", tmp_path, part=part)[0].finished
    assert datasets.stamps(tmp_path) == before
    assert datasets.contents(tmp_path) == datasets.contents(shards / "training")


@pytest.mark.slow
def test_conversion_to_s3_in_parts_and_repair(npz, shards, s3):
    import s3fs

    filesystem = s3fs.S3FileSystem(**s3, use_listings_cache=False)

    def stored():
        return {
            path.removeprefix("data/job/"): filesystem.cat_file(path) for path in filesystem.find("data/job")
        }

    convert(npz, "s3://data/job", part=(1, 2), storage_options=s3)
    convert(npz, "s3://data/job", part=(0, 2), jobs=2, storage_options=s3)
    assert stored() == datasets.contents(shards)
    filesystem.pipe_file("data/job/training/shard-000001.tar", b"damaged")
    (fault,) = verify("s3://data/job", storage_options=s3)
    assert "s3://data/job/training/shard-000001.tar" in fault
    assert [report.shards_written for report in convert(npz, "s3://data/job", storage_options=s3)] == [1, 0]
    assert stored() == datasets.contents(shards)


@pytest.mark.slow
def test_shards_in_a_bucket_are_restated_excluded_and_copied(small, s3, tmp_path):
    url = "s3://data/stated"
    convert(small, url, storage_options=s3)
    convert(f"{url}/", url, fps=30, storage_options=s3)
    exclude(url, [(None, 3, 4)], storage_options=s3)
    convert(url, tmp_path / "copy", source_options=s3)
    copy = Split(tmp_path / "copy")
    assert (copy.meaning.fps, copy.excluded(None).tolist()) == (30, [[3, 4]])
    assert verify(tmp_path / "copy", url, source_options=s3) == []


@pytest.mark.slow
def test_conversion_to_a_file_url(source, short_shards, tmp_path):
    convert(source, f"file://{tmp_path}/out")
    assert datasets.contents(tmp_path / "out") == datasets.contents(short_shards)


ON_RAY = """
import sys, ray
from playshards import ShardError, convert
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
convert(sys.argv[1], sys.argv[2], backend="ray")
convert(sys.argv[1], sys.argv[2] + "-jpeg", backend="ray", codec={"rgb_static": "jpeg"})
try:
    convert(sys.argv[3], sys.argv[4], backend="ray")
except ShardError as error:
    print("refused:", error)
"""


@pytest.mark.slow
def test_ray_gives_the_same_shards_and_plain_errors(npz, shards, source, tmp_path):
    pytest.importorskip("ray")
    datasets.frame_path(source, 333).write_bytes(b"")
    # Without this file, Ray asks the cloud's metadata addresses where it runs, even with telemetry off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    on_loopback = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    arguments = [sys.executable, "-c", ON_RAY, npz, tmp_path / "out", source, tmp_path / "bad"]
    output = subprocess.check_output(arguments, env=os.environ | on_loopback, text=True)
    assert datasets.contents(tmp_path / "out") == datasets.contents(shards)
    assert Split(tmp_path / "out-jpeg/training").fields["rgb_static"].lossy
    assert verify(tmp_path / "out-jpeg", npz) == []
    assert f"refused: {source}/episode_0000333.npz cannot be read: it is empty" in output


@pytest.mark.slow
@pytest.mark.parametrize("part", [(0, 1), (0, 2)])
def test_two_live_jobs_with_the_same_part_both_succeed(npz, shards, tmp_path, monkeypatch, part):
    def run_the_twin_before_the_first_shard_is_committed(descriptor):
        if not twin.ident and list(tmp_path.glob(".shard-*.tar.*.draft")):
            twin.start()
            twin.join()
        fsync(descriptor)

    fsync, reports = os.fsync, []
    twin = threading.Thread(target=lambda: reports.extend(convert(npz / "training", tmp_path, part=part)))
    monkeypatch.setattr(os, "fsync", run_the_twin_before_the_first_shard_is_committed)
    reports += convert(npz / "training", tmp_path, part=part)
    assert [report.finished for report in reports] == [part == (0, 1)] * 2
    if part != (0, 1):
        convert(npz / "training", tmp_path, part=(1, 2))
    assert datasets.contents(tmp_path) == datasets.contents(shards / "training")
