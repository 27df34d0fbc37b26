"""With `episodes=`, only the chosen episodes matter, and they keep the numbers of the healthy dataset."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from playshards import ShardError, Split, convert, verify
from tests import lerobot_files as files
from tests.cameras import numbered, spelt, write_video

h5py = pytest.importorskip("h5py")
pytest.importorskip("av")
from benchmarks.generated_lerobot import CAMERA, write_lerobot  # noqa: E402

WRITTEN = Path(__file__).parents[2] / "data/other_formats"
LENGTHS = [7, 13, 9, 5]


def lengths_of(folder):
    return (np.diff(Split(folder).episodes).ravel() + 1).tolist()


def lerobot_without(name):
    def write(folder):
        next(write_lerobot(folder, LENGTHS).rglob(name)).unlink()
        return folder

    return write


def lerobot_with_a_bad_line(folder):
    path = write_lerobot(folder, LENGTHS) / "meta/episodes.jsonl"
    path.write_text(path.read_text().replace('{"episode_index": 1,', "{,"))
    return folder


def files_of(suffix):
    def write(folder):
        folder.mkdir()
        for number, length in enumerate(LENGTHS):
            path = folder / f"episode_{number}{suffix}"
            if suffix == ".npz":
                np.savez(path, actions=np.ones((length, 3)))
            else:
                with h5py.File(path, "w") as file:
                    file["actions"] = np.ones((length, 3))
        (folder / f"episode_1{suffix}").write_bytes(b"cut")
        return folder

    return write


def demos_of_which_one_is_odd(folder):
    folder.mkdir()
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number, length in enumerate(LENGTHS):
            file[f"data/demo_{number}/actions"] = np.ones((length, 4 if number == 1 else 3))
    return folder


SECOND_IS_SPOILT = {
    "video": lerobot_without("episode_000001.mp4"),
    "table": lerobot_without("episode_000001.parquet"),
    "entry": lerobot_with_a_bad_line,
    "npz": files_of(".npz"),
    "hdf5": files_of(".hdf5"),
    "group": demos_of_which_one_is_odd,
}


@pytest.mark.parametrize("case", SECOND_IS_SPOILT)
def test_a_spoilt_episode_matters_only_if_it_is_chosen(tmp_path, case):
    source = SECOND_IS_SPOILT[case](tmp_path / "source")
    (report,) = convert(source, tmp_path / "shards", episodes=[0, 3])
    assert lengths_of(report.destination) == [7, 5]
    assert not report.left_out
    verify(tmp_path / "shards", source)
    with pytest.raises(ShardError, match=r"episode_0*1\.|demo_1|line 2"):
        convert(source, tmp_path / "other", episodes=[1, 2])
    (report,) = convert(source, tmp_path / "other", episodes=[1, 2], skip_bad_frames=True)
    assert lengths_of(report.destination) == [9]
    with pytest.raises(ShardError, match="no episode 4"):
        convert(source, tmp_path / "third", episodes=[4])


def test_a_video_may_end_before_an_episode_that_was_not_chosen(tmp_path):
    source = files.spelling(tmp_path / "source", [10, 10, 10])
    write_video(source / files.VIDEO, numbered(25))
    split = files.converted(source, episodes=[1])
    assert split.episodes.tolist() == [[10, 19]]
    assert list(spelt(files.whole(split, CAMERA))) == list(range(10, 20))


def test_a_chosen_episode_without_its_video_is_refused_although_no_chosen_one_has_any(tmp_path):
    source = SECOND_IS_SPOILT["video"](tmp_path / "source")
    with pytest.raises(ShardError, match=r"episode_000001\.mp4 is missing"):
        convert(source, tmp_path / "shards", episodes=[1])


def test_lerobot_numbers_its_episodes_through_all_splits(tmp_path):
    source = write_lerobot(tmp_path / "source", LENGTHS)
    files.set_info(source, splits={"train": "0:2", "val": "2:3", "test": "3:4"})
    reports = convert(source, tmp_path / "shards", episodes=[1, 3])
    assert {Path(r.destination).name: lengths_of(r.destination) for r in reports} == {
        "train": [13],
        "test": [5],
    }


@pytest.mark.parametrize(("absent", "chosen", "lengths"), [(0, [3], [7]), (1, [0, 1], [4, 5])])
def test_rlds_counts_the_episodes_of_an_absent_file(tmp_path, absent, chosen, lengths):
    pytest.importorskip("google_crc32c")
    source = shutil.copytree(WRITTEN / "rlds/toy/1.0.0", tmp_path / "source")
    info = json.loads((source / "dataset_info.json").read_text())
    info["splits"] = [split for split in info["splits"] if split["name"] == "train"]
    (source / "dataset_info.json").write_text(json.dumps(info))
    (source / f"toy-train.tfrecord-0000{absent}-of-00002").unlink()
    convert(source, tmp_path / "shards", episodes=chosen)
    assert lengths_of(tmp_path / "shards/train") == lengths


def test_numbers_after_a_file_of_unknown_content_are_refused(tmp_path):
    for name in "ac":
        with h5py.File(tmp_path / f"{name}.hdf5", "w") as file:
            file.update({f"data/demo_{number}/actions": np.ones((5 + number, 3)) for number in range(2)})
    (tmp_path / "b.hdf5").write_bytes(b"cut")
    convert(tmp_path, tmp_path / "shards", episodes=[1])
    assert lengths_of(tmp_path / "shards") == [6]
    with pytest.raises(ShardError, match=r"(?s)b\.hdf5.*cannot tell which episode has the number 2"):
        convert(tmp_path, tmp_path / "other", episodes=[2])
