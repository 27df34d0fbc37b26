"""verify, info, preview, annotate, export and the writer."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from shard_tools import ShardError, ShardWriter, Split, annotate, convert, verify
from tests import datasets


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


@pytest.mark.slow
def test_preview_shows_the_frames_and_marks_padding(tmp_path, command):
    red = np.broadcast_to(np.array([255, 0, 0], np.uint8), (20, 20, 3))
    ShardWriter(tmp_path / "out").add_episode(
        {"rgb_static": red, "rel_actions": np.ones(7) * n} for n in range(17)
    )
    annotate(tmp_path / "out", [(0, 16)], ["{push} <it>\n%s ü"])
    command("preview", tmp_path / "out", "--out", tmp_path / "p.png")
    pixels = np.asarray(Image.open(tmp_path / "p.png"))
    assert (pixels == (255, 0, 0)).all(axis=-1).sum() == 4 * 112 * 112  # steps 0, 4, 8 and 12 are real
    command("preview", tmp_path / "out", "--out", tmp_path / "p.gif", "--key", "vis", "--windows", "0")
    assert Image.open(tmp_path / "p.gif").n_frames == 32
    assert "windows 0 to 0" in command("preview", tmp_path / "out", "--windows", "7", fails=True)
    assert "It has: lang_annotations" in command(
        "preview", tmp_path / "out", "--lang-folder", "x", fails=True
    )


def test_annotations_are_added_and_replaced_without_touching_a_shard(shards, tmp_path, command):
    out = shutil.copytree(shards / "validation", tmp_path / "out")
    before = {path: stamp for path, stamp in datasets.stamps(out).items() if path.suffix == ".tar"}
    folder = datasets.write_annotations(tmp_path / "lang_clip", [(1000, 1050)], prefix="new")
    command("annotate", out, folder)
    arguments = ["annotate", out, folder / "auto_lang_ann.npy", "--name", "lang_annotations"]
    assert "--replace" in command(*arguments, fails=True)
    command(*arguments, "--replace")
    command(*arguments)
    split = Split(out)
    assert split.annotations("lang_clip").texts == split.annotations().texts == ["new thing 0"]
    assert list(split.goals()) == ["task_0"]
    assert before.items() <= datasets.stamps(out).items()
    assert verify(out) == []
    with pytest.raises(ShardError, match="frames 1140-1160"):
        annotate(out, [(1140, 1160)], ["too far"], name="lang_bad")


@pytest.mark.slow
def test_converting_again_adds_a_set_that_the_source_has_gained(source, tmp_path):
    convert(source, tmp_path / "out")
    datasets.write_annotations(source / "lang_new", [(100, 120)])
    assert convert(source, tmp_path / "out")[0].shards_written == 0
    convert(source, tmp_path / "fresh")
    assert datasets.contents(tmp_path / "out") == datasets.contents(tmp_path / "fresh")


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


@pytest.mark.slow
def test_the_writer_appends_and_an_error_loses_only_its_episode(tmp_path):
    def recording(ids):
        reused = datasets.frame(0)  # recorders fill the same arrays again and again
        for frame_id in ids:
            for name, array in datasets.frame(frame_id).items():
                reused[name][:] = array
            yield reused

    out = tmp_path / "validation"
    with pytest.raises(ShardError, match="frame 1 of the episode lacks the field"):
        ShardWriter(out).add_episode([datasets.frame(0), {}])
    assert ShardWriter(out).add_episode(recording(range(4200))) == (0, 4199)
    annotate(out, [(5, 50)], ["push"], ["task"])
    with pytest.raises(ShardError, match="frame 0 of the episode: field 'depth_static'"):
        ShardWriter(out).add_episode([datasets.frame(0, side=4)])
    assert ShardWriter(out).add_episode(recording(range(4200, 4230))) == (4200, 4229)

    split, expected = Split(out), [datasets.frame(n) for n in range(4230)]
    assert (split.manifest.split, split.episodes.tolist()) == ("validation", [[0, 4199], [4200, 4229]])
    assert split.annotations().texts == ["push"]
    for name in split.fields:
        assert np.array_equal(split.read(name, range(4230)), [frame[name] for frame in expected])
    assert split.statistics["actions"]["std"] == pytest.approx(
        np.std([f["actions"] for f in expected], axis=0)
    )
    listed = {file.name for file in (*split.manifest.shards, *split.manifest.small_files())}
    assert set(datasets.contents(out)) == listed | {"manifest.json"}


def test_the_writer_leaves_other_folders_alone(source):
    with pytest.raises(ShardError, match="holds other files"):
        ShardWriter(source)
