"""Commands destroy nothing that is not theirs, and vouch only for what they checked."""

import os
import pickletools
import shutil
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest

from shard_tools import ShardError, ShardWriter, Split, annotate, convert, verify
from tests import datasets

ALL_CLEAR = "every frame equals the source"


def small_split(folder, seed=0):
    return datasets.write_split(folder, [(0, 39)], annotations=[(5, 20)], seed=seed)


@pytest.fixture
def small(tmp_path):
    return small_split(tmp_path / "npz/training")


@pytest.fixture
def out(small, tmp_path):
    convert(small, tmp_path / "out")
    return tmp_path / "out"


def test_a_source_named_unfinished_inside_the_destination_survives(tmp_path, command):
    small_split(tmp_path / "data/unfinished")
    before = datasets.contents(tmp_path)
    assert "(unfinished)" in command("convert", tmp_path / "data/unfinished", tmp_path / "data", fails=True)
    assert datasets.contents(tmp_path) == before


LOOKALIKES = [
    "unfinished/notes.txt", "unfinished/plan.json", "unfinished/shard-000000.tar.receipt", "tables/mine.csv",
    "tables/index-00000000.parquet", ".hydra/config.yaml", "statistics.yaml", "shard-000007.tar",
    "thesis.draft", ".thesis.tex.0123abcd.draft", "first-episode-unfinished",
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_file_is_not_ours_by_its_name(small, out, name):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("mine")
    commands = [
        lambda: convert(small, out),
        lambda: convert(small, out, profile="small", overwrite=True),
        lambda: ShardWriter(out).add_episode([datasets.frame(0)]),
    ]
    for number, run in enumerate(commands):
        if number == 1 and name.startswith("unfinished/"):
            with pytest.raises(ShardError, match="holds other files"):
                run()
        else:
            run()
        assert (out / name).read_text() == "mine"
        assert verify(out) == []


@pytest.mark.parametrize("name", ["playshards.npz", "unfinished/plan.json", ".hydra/merged_config.yaml"])
def test_a_lookalike_does_not_open_a_folder_to_overwriting(small, tmp_path, name):
    for folder, text in ((small, "the source's"), (tmp_path / "out", "mine")):
        path = folder / (name if text == "mine" else ".hydra/merged_config.yaml")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    with pytest.raises(ShardError, match="holds other files"):
        convert(small, tmp_path / "out", overwrite=True)
    assert datasets.contents(tmp_path / "out") == {name: b"mine"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["figure.png", "figure.jpg", "figure.gif", "figure.webp"])
def test_preview_replaces_only_its_own_pictures(out, tmp_path, command, name):
    arguments = ["preview", out, "--out", tmp_path / name, "--min-window-size", 2, "--max-window-size", 2]
    (tmp_path / name).write_text("mine")
    assert "is not a preview" in command(*arguments, fails=True)
    assert (tmp_path / name).read_text() == "mine"
    command(*arguments, "--overwrite")
    command(*arguments)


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


def test_a_split_that_cannot_be_converted_is_named(small, tmp_path, command):
    small.with_name("validation").symlink_to(tmp_path / "unmounted")
    assert "validation" in command("convert", small.parent, tmp_path / "out", "--jobs", 1)
    output = command("verify", tmp_path / "out", small.parent, "--jobs", 1)
    assert ALL_CLEAR not in output
    assert "validation" in output


def test_a_failed_overwrite_leaves_the_old_dataset_whole(small, out, tmp_path):
    other = small_split(tmp_path / "other/training", seed=1)
    os.truncate(datasets.frame_path(other, 30), 100)
    with pytest.raises(ShardError, match="episode_0000030"):
        convert(other, out, profile="small", overwrite=True)
    assert verify(out, small) == []


def test_overwrite_keeps_added_annotations_where_the_frames_are_the_same(small, out):
    annotate(out, [(0, 9)], ["early"], name="lang_early")
    annotate(out, [(30, 39)], ["late"], name="lang_late")
    convert(small, out, profile="small", overwrite=True)
    assert Split(out).annotations("lang_late").texts == ["late"]
    np.savez(datasets.frame_path(small, 35), **datasets.frame(35, seed=1))
    (report,) = convert(small, out, overwrite=True)
    assert Split(out).annotation_sets == ["lang_annotations", "lang_early"]
    assert any(note.startswith("dropped the annotation set lang_late") for note in report.notes)
    (saved,) = out.glob("tables/sentences-*.parquet.before")
    assert pq.read_table(saved, columns=["first", "text"]).to_pylist() == [{"first": 30, "text": "late"}]


def test_overwrite_names_a_split_that_the_source_lacks(small, tmp_path, command):
    small_split(small.with_name("validation"))
    convert(small.parent, tmp_path / "out")
    shutil.rmtree(small.with_name("validation"))
    output = command("convert", small.parent, tmp_path / "out", "--overwrite", "--jobs", 1)
    assert "out/validation is not in this source" in output


def test_annotate_can_append_and_names_its_keywords(out, tmp_path, command):
    with pytest.raises(ShardError, match=r"append=True.*replace=True") as refusal:
        annotate(out, [(25, 30)], ["second"])
    assert "--" not in str(refusal.value).replace(str(out), "")
    more = datasets.write_annotations(tmp_path / "lang_annotations", [(25, 30)], prefix="also")
    assert "--append" in command("annotate", out, more, fails=True)
    for _ in range(2):
        command("annotate", out, more, "--append")
        assert Split(out).annotations().texts == ["do thing 0", "also thing 0"]


def test_a_file_url_with_two_colons_is_the_path_given(small, tmp_path):
    convert(small, f"file://{tmp_path}/a::b")
    assert not (tmp_path / "a").exists()
    assert verify(tmp_path / "a::b", small) == []


def test_the_summary_of_episode_files_points_to_the_last_frame(tmp_path, command):
    (tmp_path / "episodes").mkdir()
    for number in range(2):
        np.savez(tmp_path / f"episodes/{number}.npz", action=np.zeros((9, 2)), reward=np.arange(9) == 8)
    assert "include_last_frame" in command("convert", tmp_path / "episodes", tmp_path / "out", "--jobs", 1)


def test_an_open_split_keeps_its_dataset_while_episodes_are_added(out):
    split = Split(out)
    ShardWriter(out).add_episode([datasets.frame(7, seed=1)])
    annotate(out, [(0, 1)], ["other"], replace=True)
    assert split.episodes.tolist() == [[0, 39]]
    assert np.array_equal(split.read("actions", 39), datasets.frame(39)["actions"])
    assert split.annotations().texts == ["do thing 0"]
    assert split.statistics["actions"]["max"] == split.read("actions", range(40)).max(0).tolist()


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


def test_exported_pickles_name_only_modules_that_numpy_1_has(shards, tmp_path, command):
    command("export", shards / "validation", tmp_path)
    for name in ("scene_info.npy", "lang_annotations/auto_lang_ann.npy", "lang_annotations/embeddings.npy"):
        pickled = (tmp_path / name).read_bytes().partition(b"\n")[2]
        texts = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)]
        assert not [text for text in texts if "numpy._core" in text]
        assert isinstance(np.load(tmp_path / name, allow_pickle=True).item(), dict)


def test_language_only_needs_only_the_annotated_frames(small, tmp_path):
    convert(small, tmp_path / "from all", language_only=True)
    for frame_id in {*range(40)} - {*range(5, 21)}:
        datasets.frame_path(small, frame_id).unlink()
    convert(small, tmp_path / "out", language_only=True)
    assert datasets.contents(tmp_path / "out") == datasets.contents(tmp_path / "from all")
    assert verify(tmp_path / "out", small) == []
