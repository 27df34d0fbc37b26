"""Kills, full disks, damage, races and a container's limits give no wrong batch and no hang."""

import errno
import fcntl
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from playshards import WindowDataset, WindowLoader
from playshards.pipeline.reading import frame_cache
from playshards.shard_tools.codecs.video_file import VideoFile
from playshards.shard_tools.storage import slot_file
from tests.cameras import moving_scene, plain_decode, write_split, write_video

pytest.importorskip("av", reason="needs the video extra")
pytestmark = pytest.mark.slow

FRAMES = 36
FAULTS = ["none", "kill", "torn write", "full disk", "damage", "suspension"]
HANG_SECONDS = 60
FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Shards with a video and a lossless camera, and the frames that PyAV and NumPy say they hold."""
    folder = tmp_path_factory.mktemp("faults")
    file = write_video(folder / "top.mp4", moving_scene(FRAMES, 32, 64), options={"g": "3"})
    video = VideoFile(file, file.name)
    wrist = np.random.default_rng(0).integers(256, size=(FRAMES, 20, 30, 3), dtype=np.uint8)
    frames = [{"top": video[n], "wrist": wrist[n], "action": np.zeros(2)} for n in range(FRAMES)]
    write_split(folder / "shards", frames, shards=[20])
    return folder / "shards", {"top": plain_decode(file), "wrist": wrist}


def damage(folder, random):
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    with suppress(OSError, ValueError):  # another process has removed it, or there is none yet
        file = files[random.integers(len(files))]
        size = file.stat().st_size
        kind = random.choice(["garble", "zero", "cut", "delete", "shift"])
        with file.open("r+b") as opened:
            place = int(random.integers(size))
            count = int(random.integers(1, size - place + 1))
            if kind == "garble":
                os.pwrite(opened.fileno(), random.bytes(min(count, 5)), place)
            elif kind == "zero":  # as a reboot leaves pages that never reached the disk
                os.pwrite(opened.fileno(), bytes(count), place)
            elif kind == "shift":  # sound bytes in a wrong place
                os.pwrite(opened.fileno(), opened.read()[16 * int(random.integers(1, 4)) :], 0)
            elif kind == "cut":
                opened.truncate(place)
            else:
                file.unlink()


def arrange(fault, random):
    """Have the fault strike this process at a call to the system that the seed chooses."""
    calls = itertools.count()
    moment = int(random.integers(25))
    write = os.pwrite

    def faulty_write(descriptor, content, offset):
        if next(calls) < moment:
            return write(descriptor, content, offset)
        written = write(descriptor, content[: int(random.integers(len(content)))], offset)
        if fault == "torn write":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "suspension":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif moment % 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return written

    def deadly(function):
        def call(*arguments, **keywords):
            if next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return call

    if fault == "kill":  # these also strike while room is granted
        for module, name in [
            (os, "replace"),
            (os, "utime"),
            (os, "preadv"),
            (fcntl, "flock"),
            (fcntl, "lockf"),
        ]:
            setattr(module, name, deadly(getattr(module, name)))
    elif fault in ("torn write", "full disk", "suspension"):
        os.pwrite = faulty_write


def train(data, folder, settings, fault, seed):
    """Two epochs in a process of its own, which fails if a frame is wrong."""
    shards, truth = data
    random = np.random.default_rng(seed)
    os.environ["TMPDIR"] = str(folder)
    frame_cache._PIECE_BYTES = 8000
    slot_file._PATIENCE_SECONDS = 0.02
    arrange(fault, random)
    size = int(random.choice([1, 4]))
    first = int(random.choice([0, 10]))
    windows = WindowDataset(
        shards,
        min_window_size=size,
        max_window_size=size,
        include_last_frame=True,
        frames=[[first, FRAMES - 1]],
        **settings,
    )
    loader = WindowLoader(windows, 6, int(random.integers(3)), seed=seed[-1], decoded_bytes=20_000)
    for _ in range(2):
        served = []
        for batch in loader:
            rows = first + batch["idx"].numpy()[:, None] + np.arange(size)
            for camera, frames in truth.items():
                assert np.array_equal(batch["rgb_obs"][camera].numpy().transpose(0, 1, 3, 4, 2), frames[rows])
            served += batch["idx"].tolist()
            if fault == "damage" and random.random() < 0.4:
                damage(folder, random)
        assert sorted(served) == list(range(FRAMES - first - size + 1))


def run_together(data, folder, settings, faults, seed):
    processes = [
        FORK.Process(target=train, args=(data, folder, settings, fault, [*seed, number]))
        for number, fault in enumerate(faults)
    ]
    try:
        for process in processes:
            process.start()
        for process, fault in zip(processes, faults):
            if fault != "suspension":
                process.join(HANG_SECONDS)
                killed = fault in ("kill", "torn write") and process.exitcode == -signal.SIGKILL
                assert process.exitcode == 0 or killed, (seed, faults, settings)
        for process, fault in zip(processes, faults):
            if fault == "suspension":
                assert process.exitcode in (None, 0), (seed, faults, settings)
    finally:
        for process in processes:
            process.kill()
            process.join()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first_seed", range(0, 200, 25))
def test_seeded_trials(data, tmp_path, first_seed):
    for seed in range(first_seed, first_seed + 25):
        random = np.random.default_rng(seed)
        folder = tmp_path / str(seed)
        folder.mkdir()
        settings = {"frame_cache_bytes": [None, 90_000][seed // 2 % 2]}
        if seed % 2:
            settings["frame_cache_dir"] = folder
        faults = [FAULTS[1 + seed % 5], random.choice(FAULTS[:-1])]
        run_together(data, folder, settings, faults, [seed, 0])
        run_together(data, folder, settings, ["none"], [seed, 1])  # the next job meets what they left
        if "frame_cache_dir" not in settings:
            assert list(folder.iterdir()) == [], seed


CONTAINER = """
mount -t tmpfs -o size=$1 none "$TMPDIR" && mount -t tmpfs none /sys/fs/cgroup || exit 77
echo $2 > /sys/fs/cgroup/memory.max
shift 2
exec "$@"
"""
JOB = """
import json, os, shutil, sys
from playshards import WindowDataset, WindowLoader
from playshards.pipeline.reading import frame_cache
frame_cache._PIECE_BYTES = 8000
windows = WindowDataset(sys.argv[1], min_window_size=1, max_window_size=1, include_last_frame=True)
windows[0]  # the cache is opened, and has its room
if sys.argv[2] == "crowded":
    with open(os.environ["TMPDIR"] + "/checkpoint", "wb") as file:
        file.write(bytes(shutil.disk_usage(os.environ["TMPDIR"]).free))
loader = WindowLoader(windows, 4)
sums = [
    sum(int(frames.sum()) for batch in loader for frames in batch["rgb_obs"].values()) for epoch in range(2)
]
told = loader.explain()
used = shutil.disk_usage(os.environ["TMPDIR"]).used
print(json.dumps({"sums": sums, "used": used, "own": told.memory_bytes, "cache": told.cache}))
"""


@pytest.mark.parametrize(
    ("folder_bytes", "memory_bytes", "crowded", "most_used", "cause"),
    [
        (200_000, 1 << 32, False, 120_000, "its share of the free space"),
        (1 << 26, 200_000, False, 70_000, "not on a disk"),
        (1 << 20, 1 << 32, True, 1 << 20, "No space left on device"),
    ],
)
def test_training_runs_within_a_containers_limits(
    data, tmp_path, folder_bytes, memory_bytes, crowded, most_used, cause
):
    """The job has its own mounts: a real, small temporary folder, and a control group that states a limit."""
    shards, truth = data
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        CONTAINER,
        "sh",
        folder_bytes,
        memory_bytes,
    ]
    command += [sys.executable, "-c", JOB, shards, "crowded" if crowded else "alone"]
    if sys.platform != "linux" or subprocess.run([*command[:3], "true"], capture_output=True).returncode:
        pytest.skip("this user may not have mounts of their own")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    job = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    if job.returncode == 77:
        pytest.skip("this user may not mount a tmpfs")
    assert job.returncode == 0, job.stderr
    found = json.loads(job.stdout)
    assert found["sums"] == [sum(int(frames.sum()) for frames in truth.values())] * 2
    assert 0 < found["used"] <= most_used
    assert found["own"] <= memory_bytes // 4
    assert cause in found["cache"]
