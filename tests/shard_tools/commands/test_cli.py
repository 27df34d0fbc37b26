"""verify, info, preview and export vouch only for what they checked."""

import json
import pickletools

import numpy as np
import pytest

from playshards import ShardWriter, convert, verify
from tests import datasets
from tests.shard_tools.helpers import small_split


@pytest.mark.slow
def test_verify_compares_every_frame_with_the_source(source, tmp_path, command):
    convert(source, tmp_path / "out")
    assert "every frame equals the source" in command("verify", tmp_path / "out", source, "--jobs", 2)
    changed = datasets.frame(333)
    changed["rgb_gripper"][0, 0, 0] ^= 1
    np.savez(datasets.frame_path(source, 333), **changed)
    datasets.write_annotations(source / "lang_new", [(100, 120)])
    output = command("verify", tmp_path / "out", "--source", source, "--jobs", 1, fails=True)
    assert "shard-000000.tar: frame 333 differs from the source in rgb_gripper" in output
    assert "differ in lang_new" in output


@pytest.mark.slow
def test_verify_does_not_pass_a_source_that_lacks_frames_or_has_more_splits(source, tmp_path):
    convert(source.parent, tmp_path / "out")
    datasets.write_split(source.with_name("validation"))
    assert verify(tmp_path / "out/training", source.parent) == []
    assert "validation" in verify(tmp_path / "out", source.parent)[0]
    datasets.frame_path(source, 333).unlink()
    assert "differ in the episodes" in verify(tmp_path / "out", source)[0]


@pytest.mark.slow
def test_verify_notices_an_unfinished_split(npz, tmp_path, command):
    convert(npz / "training", tmp_path / "training")
    convert(npz / "validation", tmp_path / "validation", part=(1, 2))
    assert "validation/manifest.json is missing" in command("verify", tmp_path, fails=True)


def test_info(shards, command):
    info = json.loads(command("info", shards, "--json"))["validation"]
    assert info == json.loads(command("info", shards / "validation", "--json"))
    assert (info["frames"], info["episodes"], info["scenes"]) == (742, 4, datasets.SCENES)
    assert info["fields"]["rgb_static"]["shape"] == [8, 10, 3]
    assert info["fields"]["rgb_static"]["bytes"] == pytest.approx(742 * 240, rel=0.02)
    assert info["annotations"]["lang_annotations"]["tasks"] == {"task_0": 2, "task_1": 2, "task_2": 2}
    assert "742 frames, 4 episodes, 3 shards" in command("info", shards)


def test_info_is_valid_json_when_the_data_has_nan(tmp_path, command):
    ShardWriter(tmp_path).add_episode([{"x": [np.nan, 1.0]}])
    info = json.loads(command("info", tmp_path, "--json"), parse_constant=pytest.fail)
    assert info["statistics"]["x"]["mean"] == [None, 1.0]


def test_export_gives_calvins_files_back(npz, shards, tmp_path, command):
    command("export", shards, tmp_path)
    for name in (
        "lang_other/auto_lang_ann.npy",
        "lang_annotations/embeddings.npy",
        "scene_info.npy",
        "ep_start_end_ids.npy",
    ):
        found, original = (
            np.load(root / "validation" / name, allow_pickle=True).tolist() for root in (tmp_path, npz)
        )
        np.testing.assert_equal(found, original)
    (tmp_path / "training/statistics.yaml").write_text("mine")
    assert "exists with other content" in command("export", shards, tmp_path, fails=True)


ALL_CLEAR = "every frame equals the source"


def test_verify_lists_frames_that_arrived_after_they_were_skipped(small, tmp_path, command):
    for frame_id in range(10, 40):
        datasets.frame_path(small, frame_id).unlink()
    convert(small, tmp_path / "out", skip_bad_frames=True)
    output = command("verify", tmp_path / "out", small, "--jobs", 1)
    assert ALL_CLEAR not in output
    assert "left out: frames 10-39" in output
    small_split(small)
    output = command("verify", tmp_path / "out", small, "--jobs", 1, fails=True)
    assert "lacks 30 frames" in output
    assert "10-39" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fields", "actions,robot_obs"], "only the source holds the fields depth_static, rel_actions"),
        (["--language-only"], "only the source holds the 24 frames that have no annotation"),
    ],
)
def test_verify_says_what_only_the_source_holds(small, tmp_path, command, flags, message):
    command("convert", small, tmp_path / "out", "--jobs", 1, *flags)
    output = command("verify", tmp_path / "out", small, "--jobs", 1)
    assert ALL_CLEAR not in output
    assert message in output


def test_exported_pickles_name_only_modules_that_numpy_1_has(shards, tmp_path, command):
    command("export", shards / "validation", tmp_path)
    for name in ("scene_info.npy", "lang_annotations/auto_lang_ann.npy", "lang_annotations/embeddings.npy"):
        pickled = (tmp_path / name).read_bytes().partition(b"\n")[2]
        texts = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)]
        assert not [text for text in texts if "numpy._core" in text]
        assert isinstance(np.load(tmp_path / name, allow_pickle=True).item(), dict)
