"""A tiny file that claims to be huge is refused quickly, in little memory."""

import io
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests import datasets
from tests.shard_tools.sources.npz.test_calvin import small_split

RANGES, SENTENCES = "ep_start_end_ids.npy", "lang_annotations/auto_lang_ann.npy"


def header(shape, descr="<f8"):
    packed = io.BytesIO()
    np.lib.format.write_array_header_1_0(packed, {"descr": descr, "fortran_order": False, "shape": shape})
    return packed.getvalue()


def claiming_episode(shape, lie=0):
    def make(folder):
        with zipfile.ZipFile(folder / "episode_0.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("actions.npy", header(shape) + bytes(56))
            archive.infolist()[0].file_size += lie

    return make


def annotation(content):
    return lambda folder: (small_split(folder) / SENTENCES).write_bytes(header((), "|O") + content)


def shared_lists():
    nested = [0.0]
    for _ in range(30):
        nested = [nested, nested]
    return pickle.dumps({"language": {"ann": ["a"], "emb": nested}, "info": {"indx": [(0, 2)]}})


def deep_zip(folder):
    with zipfile.ZipFile(folder / "deep.zip", "w") as archive:
        archive.writestr("a/" * 30_000 + "episode_0.npz", b"")
    return folder / "deep.zip"


def link_loops(folder):
    (hydra := small_split(folder) / ".hydra").mkdir()
    for name in "ab":
        (hydra / name).symlink_to(".")


def replaced(name, make):
    def apply(folder):
        (small_split(folder) / name).unlink()
        make(folder / name)

    return apply


def overstated_member(folder):
    archive = datasets.zipped(small_split(folder / "training"), folder / "data.zip")
    with zipfile.ZipFile(archive, "a", zipfile.ZIP_BZIP2) as appended:
        appended.writestr("top/scene_info.npy", bytes(1 << 20))
        appended.infolist()[-1].file_size = 900 << 20
    return archive


CLAIMS = {
    "an episode of 10**12 steps": (claiming_episode((10**12, 7)), "claims the shape"),
    "a zip that agrees with it": (claiming_episode((10**8, 7), lie=56 * 10**8), "too small to hold"),
    "steps of no bytes": (claiming_episode((10**12, 0)), "impossible shape"),
    "ranges of no bytes": (
        replaced(RANGES, lambda path: path.write_bytes(header((10**12, 2), "<U0"))),
        "impossible shape",
    ),
    "a reset at every step": (
        lambda folder: np.savez_compressed(
            folder / "a.npz", actions=np.ones((3_000_000, 1), "u1"), is_first=np.ones(3_000_000, bool)
        ),
        "episodes, above the limit",
    ),
    "nested, shared lists": (annotation(shared_lists()), "above the limit"),
    "nested, shared tuples as a key": (annotation(b"\x80\2})" + b"2\x86" * 40 + b"Ns."), "unhashable"),
    "a long bytearray": (annotation(b"\x80\5\x96" + (1 << 30).to_bytes(8, "little")), "truncated"),
    "a deep zip": (deep_zip, "nested folders, above the limit"),
    "a large member of a small zip": (overstated_member, "above the limit"),
    "link loops": (link_loops, "deeper than the limit"),
    "an endless frame": (
        replaced("episode_0000001.npz", lambda path: path.symlink_to("/dev/zero")),
        "not a regular file",
    ),
    "a pipe": (replaced(RANGES, os.mkfifo), "not a regular file"),
    "deep JSON": (
        lambda folder: (small_split(folder) / "split.json").write_text("[" * 100_000),
        "nests too deeply",
    ),
}

# The kernel ends the command if it goes on or grows, so that a failure cannot take the machine down.
BOUNDED_CONVERT = """
import resource, runpy, signal
resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
signal.alarm(200)
try:
    runpy.run_module("playshards", run_name="__main__")
finally:
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak memory is read from /proc")
@pytest.mark.parametrize("claim", CLAIMS)
def test_a_huge_claim_is_refused_quickly_in_little_memory(tmp_path, claim):
    make, message = CLAIMS[claim]
    (folder := tmp_path / "npz").mkdir()
    made = make(folder)
    source = made if isinstance(made, os.PathLike) else folder
    result = subprocess.run(
        [sys.executable, "-c", BOUNDED_CONVERT, "convert", source, tmp_path / "out", "--jobs", "1"],
        capture_output=True,
        text=True,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
    )
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert int(result.stdout.split()[-1]) < 500_000  # kB
