"""Training under a memory limit that the kernel enforces, as a container's is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from playshards.shard_tools.codecs.video_file import VideoFile
from tests.cameras import moving_scene, plain_decode, write_split, write_video

pytest.importorskip("av", reason="needs the video extra")
pytestmark = pytest.mark.slow

LIMIT = 1280 << 20
FRAMES = 320  # as RGB they take just under a quarter of the limit, and as planes an eighth

JOB = """
import json, sys
from pathlib import Path
import numpy as np
from playshards import WindowDataset, WindowLoader

def epoch():
    total = sum(int(batch["rgb_obs"]["top"].numpy().sum()) for batch in loader)
    loader.wait_fraction = 1.0  # such a loop would gain from a copy of the frames in its own memory
    return total

windows = WindowDataset(sys.argv[1], min_window_size=1, max_window_size=1, include_last_frame=True)
loader = WindowLoader(windows, 4, threads=2)
sums = [epoch()]
figures = dict(line.split() for line in Path(sys.argv[2], "memory.stat").read_text().splitlines())
model = np.ones(int(sys.argv[3]) - int(figures["total_rss"]) - (200 << 20), np.uint8)
sums += [epoch(), epoch()]
print(json.dumps(sums))
"""


@pytest.fixture
def group():
    """A new control group below this process's own. Version 2 allows none below a group with processes."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        (own,) = (line.partition(":memory:/")[2] for line in lines if ":memory:" in line)
        folder = Path("/sys/fs/cgroup/memory", own, f"playshards-test-{os.getpid()}")
        folder.mkdir()
    except (OSError, ValueError):
        pytest.skip("this user cannot make a control group of version 1")
    try:
        (folder / "memory.limit_in_bytes").write_text(str(LIMIT))
        (folder / "memory.swappiness").write_text("0")
        yield folder
    finally:
        folder.rmdir()


def test_a_job_whose_model_takes_nearly_all_its_memory_is_not_killed(group, tmp_path):
    """The model arrives after the cache is full, and leaves less room than all frames would take."""
    file = write_video(
        tmp_path / "top.mp4", moving_scene(FRAMES, 480, 640), options={"g": "2", "preset": "ultrafast"}
    )
    video = VideoFile(file, file.name)
    write_split(tmp_path / "shards", [{"top": video[n], "action": np.zeros(2)} for n in range(FRAMES)])

    enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]
    job = subprocess.run(
        [*enter, sys.executable, "-c", JOB, tmp_path / "shards", group, str(LIMIT)],
        capture_output=True,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout) == [int(plain_decode(file).sum())] * 3
    assert int((group / "memory.failcnt").read_text()) > 0  # the kernel did have to take pages back
