"""Any file of any format that is a Git LFS pointer is called that."""

import re
import shutil
from pathlib import Path

import pytest

from playshards import ShardError, convert
from tests import datasets
from tests.shard_tools.sources.test_conventions import STEPS, write

WRITTEN = Path(__file__).parents[2] / "data/other_formats"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1000000\n"


def copy_of(name):
    return lambda folder: shutil.copytree(WRITTEN / name, folder)


def calvin(folder):
    return datasets.write_split(folder / "training", annotations=[(305, 340)])


def one_file(suffix):
    return lambda folder: write(folder / f"episode_0{suffix}", {"action": STEPS + 1}).parent


CASES = [
    *((copy_of("lerobot-v2.1"), name) for name in ("info.json", "tasks.jsonl", "episodes.jsonl")),
    *((copy_of("lerobot-v3.0"), name) for name in ("tasks.parquet", "episodes/*/*.parquet", "*.mp4")),
    *((copy_of("rlds"), name) for name in ("features.json", "dataset_info.json", "*.tfrecord*")),
    *((calvin, name) for name in ("*305.npz", "ep_start_end_ids.npy", "auto_lang_ann.npy")),
    *((one_file(".zarr"), name) for name in ("action/c/0/0", "episode_ends/c/0", "action/zarr.json")),
    (one_file(".npz"), "*.npz"),
    (one_file(".hdf5"), "*.hdf5"),
]


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(("make", "pattern"), CASES, ids=[pattern for _, pattern in CASES])
def test_a_pointer_is_named(tmp_path, make, pattern, zipped):
    for module in ("av", "google_crc32c"):
        pytest.importorskip(module)
    source = make(tmp_path / "source")
    path = min(source.rglob(pattern))
    path.write_text(POINTER)
    if zipped:
        source = shutil.make_archive(tmp_path / "source", "zip", source)
    with pytest.raises(ShardError, match=f"{re.escape(path.name)} is only a Git LFS pointer"):
        convert(source, tmp_path / "shards")


@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz", "data.hdf5", "data.zarr.zip"])
def test_a_source_that_is_itself_a_pointer_is_named(tmp_path, name):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / name).write_text(POINTER)
    for source in (tmp_path / "source", tmp_path / "source" / name):
        with pytest.raises(ShardError, match=f"{name} is only a Git LFS pointer"):
            convert(source, tmp_path / "shards")
