"""Exports to LeRobot, read back with Arrow, Pillow and a plain decode."""

import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from PIL import Image

from playshards import ShardError, ShardWriter, Split, WindowDataset, convert
from playshards.shard_tools.codecs.images import StoredImage
from playshards.shard_tools.codecs.video_file import VideoFile
from playshards.shard_tools.commands import lerobot_export
from playshards.shard_tools.commands.export import export_command
from tests.cameras import moving_scene, numbered, picture, plain_decode, spelt, write_split, write_video
from tests.lerobot_files import CAMERA, SPAN, VIDEO, converted, spelling, whole

B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"


def export(shards, out, *flags, fps=None):
    arguments = [shards, out, *flags, "--format", "lerobot"]
    if fps:
        arguments += ["--fps", fps]
    result = CliRunner().invoke(export_command, list(map(str, arguments)))
    if result.exception:
        raise result.exception
    return result.stdout


def read(folder):
    info = json.loads((folder / "meta/info.json").read_text())
    rows = [row for path in sorted(folder.glob("data/*/*")) for row in pq.read_table(path).to_pylist()]
    return info, rows, pq.read_table(folder / "meta/episodes/chunk-000/file-000.parquet").to_pylist()


def video_frames(folder, key=CAMERA):
    """As LeRobot's default reader finds them: by their number in the file."""
    (info, _, episodes), frames = read(folder), []
    for episode in episodes:
        place = {name: episode[f"videos/{key}/{name}"] for name in ("chunk_index", "file_index")}
        first = round(episode[f"videos/{key}/from_timestamp"] * info["fps"])
        video = plain_decode(folder / info["video_path"].format(video_key=key, **place))
        frames += list(video[first : first + episode["length"]])
    return np.array(frames)


def test_calvin_gets_lerobots_names_with_every_value_unchanged(shards, tmp_path):
    assert "encoded anew without loss" in export(shards, tmp_path / "out", fps=30)
    for name in ("training", "validation"):
        split, (info, rows, episodes) = Split(shards / name), read(tmp_path / "out" / name)
        ids = np.concatenate([np.arange(first, last + 1) for first, last in split.episodes])
        kept = {"action": "rel_actions", "observation.state": "robot_obs", "extra.actions": "actions"}
        for key, field in {**kept, "depth_static": "depth_static"}.items():
            assert [row[key] for row in rows] == split.read(field, ids).tolist()
        pictures = [Image.open(io.BytesIO(row["observation.images.rgb_static"]["bytes"])) for row in rows]
        assert np.array_equal(np.stack(pictures), frames := split.read("rgb_static", ids))
        assert [row["index"] for row in rows] == list(range(info["total_frames"]))
        assert [e["length"] for e in episodes] == (np.diff(split.episodes).ravel() + 1).tolist()

        tasks = pq.read_table(tmp_path / "out" / name / "meta/tasks.parquet")["task"].to_pylist()
        sentences = split.annotations()
        for frame_id, row in zip(ids, rows):
            own = [text for text, (a, b) in zip(sentences.texts, sentences.ranges) if a <= frame_id <= b]
            assert tasks[row["task_index"]] == ["", *own][-1]
        statistics = json.loads((tmp_path / "out" / name / "meta/stats.json").read_text())
        assert statistics["action"]["std"] == pytest.approx(split.read("rel_actions", ids).std(0))
        mean = np.ravel(statistics["observation.images.rgb_static"]["mean"])
        assert mean == pytest.approx(frames.mean((0, 1, 2)) / 255, abs=0.02)


def test_a_jpeg_is_copied_unless_lerobot_would_read_it_otherwise(tmp_path):
    files = [picture(frame, "JPEG") for frame in moving_scene(3)]
    frames = [{"a": StoredImage(data, ""), "b": StoredImage(data, "", bgr=True)} for data in files]
    split = write_split(tmp_path / "shards", frames, episode_values={"success": [True], "about": [{"x": 1}]})
    assert "there is no action" in export(tmp_path / "shards", tmp_path / "out", fps=5)
    info, rows, [episode] = read(tmp_path / "out")
    assert [row["observation.images.a"]["bytes"] for row in rows] == files
    swapped = [Image.open(io.BytesIO(row["observation.images.b"]["bytes"])) for row in rows]
    assert np.array_equal(np.stack(swapped), split.read("b", range(3)))
    assert (info["fps"], rows[2]["timestamp"], episode["success"]) == (5, pytest.approx(0.4), True)
    assert json.loads(episode["about"]) == {"x": 1}


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [[0, 1, 2, 3], [1, 3], [0, 2, 3]], ids=str)
@pytest.mark.parametrize(
    "encoding",
    [
        {"encoder": "libsvtav1", "options": {"g": "2", "preset": "12"}},
        {"options": {"x264-params": f"keyint=16:{B_FRAMES}"}, "colorspace": 1, "color_range": 2},
        {"options": {"x264-params": f"keyint=250:{B_FRAMES}"}},
    ],
    ids=["av1", "b-frames", "one gop"],
)
def test_video_is_copied_wherever_episodes_and_clips_begin(tmp_path, encoding, chosen):
    pytest.importorskip("av")
    path = write_video(tmp_path / "a.mp4", moving_scene(70), **encoding)
    video, episodes = VideoFile(path, "a"), np.array([[0, 12], [13, 33], [34, 50], [51, 69]])
    frames = [{CAMERA: video[n]} for n in range(70)]
    write_split(tmp_path / "shards", frames, forced=[7, 34, 41], shards=[22, 23], episodes=episodes)
    output = export(
        tmp_path / "shards", tmp_path / "out", "--fps", 30, "--episodes", ",".join(map(str, chosen))
    )
    expected = np.concatenate([plain_decode(path)[first : last + 1] for first, last in episodes[chosen]])
    assert np.array_equal(video_frames(tmp_path / "out"), expected)
    assert f"{len(expected)} frames copied" in output and "anew" not in output
    if len(chosen) == 4:
        assert sum(file.stat().st_size for file in tmp_path.glob("out/**/*.mp4")) < 1.05 * path.stat().st_size


@pytest.mark.slow
def test_what_cannot_be_copied_is_encoded_anew_and_said(tmp_path):
    source = spelling(
        tmp_path / "source", [9, 12, 9], options={"x264-params": f"keyint=8:open-gop=1:{B_FRAMES}"}
    )
    converted(source)
    output = export(tmp_path / "shards", tmp_path / "some", "--episodes", "0,2")
    assert "9 frames copied, 9 frames encoded anew as H.264, with some loss" in output
    assert spelt(video_frames(tmp_path / "some")) == [*range(9), *range(21, 30)]
    assert [episode["source_episode_index"] for episode in read(tmp_path / "some")[2]] == [0, 2]
    assert "30 frames copied" in export(tmp_path / "shards", tmp_path / "all")

    write_video(source / VIDEO, numbered(60), rate=60)
    converted(source, overwrite=True)
    assert "30 frames encoded anew" in export(tmp_path / "shards", tmp_path / "faster")
    assert spelt(video_frames(tmp_path / "faster")) == list(range(0, 60, 2))


@pytest.mark.slow
def test_an_export_of_many_files_converts_back_to_the_same_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_export, "_FILE_BYTES", 1)
    monkeypatch.setattr(lerobot_export, "_GROUP_BYTES", 50)
    monkeypatch.setattr(lerobot_export, "_FILES_PER_CHUNK", 2)
    split = converted(spelling(tmp_path / "source", [9, 12, 9]))
    export(tmp_path / "shards", tmp_path / "out")
    assert [episode[SPAN + "chunk_index"] for episode in read(tmp_path / "out")[2]] == [0, 0, 1]
    convert(tmp_path / "out", tmp_path / "again")
    again = Split(tmp_path / "again/train")
    for name in split.fields:
        assert np.array_equal(whole(again, name).ravel(), whole(split, name).ravel()), name
    assert again.annotations().texts == split.annotations().texts


@pytest.fixture
def recorded(tmp_path):
    with ShardWriter(tmp_path / "shards") as writer:
        writer.add_episode({"image": frame, "action": np.ones(2)} for frame in numbered(5))
    return tmp_path / "shards"


def test_pictures_can_become_video(recorded, tmp_path):
    pytest.importorskip("av")
    assert "5 frames encoded anew as H.264" in export(recorded, tmp_path / "out", "--video", fps=10)
    assert spelt(video_frames(tmp_path / "out", "observation.images.image")) == list(range(5))


def test_the_step_that_an_input_lacks_is_left_out_and_a_nan_is_named(tmp_path):
    (tmp_path / "source").mkdir()
    for number in range(2):
        short = {"action": np.full((4, 2), 3.0 + 2 * number), "image": np.full((4, 8, 8, 3), 51, np.uint8)}
        np.savez(tmp_path / f"source/{number}.npz", state=np.full((5, 2), np.nan), **short)
    convert(tmp_path / "source", tmp_path / "shards")
    assert "spoils the statistics of observation.state:" in export(
        tmp_path / "shards", tmp_path / "out", "--fps", 5
    )
    assert [row["action"][0] for row in read(tmp_path / "out")[1]] == [3] * 4 + [5] * 4
    statistics = json.loads((tmp_path / "out/meta/stats.json").read_text())
    assert statistics["action"]["mean"] == pytest.approx([4, 4])
    assert np.ravel(statistics["observation.images.image"]["mean"]) == pytest.approx([0.2] * 3)
    assert [episode["stats/action/min"] for episode in read(tmp_path / "out")[2]] == [[3, 3], [5, 5]]


def numbered_steps(folder, change=lambda number, arrays: None):
    """Shards of three episodes of ten steps, in which the state is the frame's id."""
    (folder / "source").mkdir()
    for number in range(3):
        ids = np.arange(10.0 * number, 10 * number + 10)[:, None].repeat(2, axis=1)
        arrays = {"state": ids, "action": -ids, "reward": ids[:, 0], "image": np.zeros((10, 8, 8, 3), "u1")}
        change(number, arrays)
        np.savez(folder / f"source/{number}x.npz", **arrays)
    convert(folder / "source", folder / "shards")
    return folder / "shards"


def test_excluded_frames_are_in_no_row_and_no_statistic(tmp_path, command):
    shards = numbered_steps(tmp_path)
    command("exclude", shards, "--episodes", 0)
    command("exclude", shards, "--frames", "14-15", "--fields", "action")
    command("exclude", shards, "--frames", 29, "--fields", "image")
    command("exclude", shards, "--frames", "3,14", "--fields", "reward")
    assert "13 excluded frames" in export(shards, tmp_path / "out", fps=10)
    _, rows, episodes = read(tmp_path / "out")
    kept = [*range(10, 14), *range(16, 29)]
    assert [row["observation.state"][0] for row in rows] == [row["reward"] for row in rows] == kept
    assert [(each["source_episode_index"], each["length"]) for each in episodes] == [(1, 4), (1, 4), (2, 9)]
    statistics = json.loads((tmp_path / "out/meta/stats.json").read_text())["action"]
    assert (statistics["max"], statistics["count"]) == ([-10, -10], [17])
    assert statistics["std"] == pytest.approx([np.std(kept)] * 2)

    command("exclude", shards, "--frames", 20, "--fields", "reward")
    assert "no input and having excluded frames: reward" in export(shards, tmp_path / "fewer", fps=10)
    assert len(read(tmp_path / "fewer")[1]) == 17 and "reward" not in read(tmp_path / "fewer")[1][0]
    with pytest.raises(ShardError, match="every frame of these episodes is excluded"):
        export(shards, tmp_path / "none", "--episodes", 0, fps=10)


@pytest.mark.parametrize("placeholder", [np.nan, 999], ids=["nan", "rlds"])
def test_an_invalid_last_action_is_in_no_row_and_no_statistic(tmp_path, placeholder):
    def spoil(_, arrays):
        arrays["action"][-1] = placeholder
        if placeholder == 999:
            arrays["is_last"] = np.arange(10) == 9

    export(numbered_steps(tmp_path, spoil), tmp_path / "out", fps=10)
    _, rows, episodes = read(tmp_path / "out")
    assert [-row["action"][0] for row in rows] == [number for number in range(30) if number % 10 != 9]
    assert [episode["stats/action/max"][0] for episode in episodes] == [0, -10, -20]
    assert json.loads((tmp_path / "out/meta/stats.json").read_text())["action"]["max"] == [0, 0]


def test_the_episodes_of_a_source_keep_their_numbers_although_some_are_absent(tmp_path, command):
    pytest.importorskip("av")
    from benchmarks.generated_lerobot import write_lerobot

    source = write_lerobot(tmp_path / "source", [30, 30, 30, 3])
    next(source.rglob("episode_000000.parquet")).unlink()
    with pytest.raises(ShardError, match=r"episode 0: .* is missing\nFix the source"):
        export(source, tmp_path / "out")
    with pytest.raises(ShardError, match="has no episode 0"):
        export(source, tmp_path / "out", "--episodes", "0-1")
    export(source, tmp_path / "out", "--episodes", 2)
    assert {row["observation.state"][0] for row in read(tmp_path / "out")[1]} == {2}
    found = json.loads(command("check", source, "--json", "--jobs", 1))
    assert [finding["episode"] for finding in found if finding["kind"] == "too_short"] == [3]

    export(numbered_steps(tmp_path / "out").parent / "source", tmp_path / "npz", "--episodes", 2, fps=5)
    _, rows, [episode] = read(tmp_path / "npz")
    assert (rows[0]["observation.state"], episode["source_episode_index"]) == ([20, 20], 2)


def test_no_frame_rate_is_guessed(tmp_path):
    with ShardWriter(tmp_path / "shards") as writer:
        writer.add_episode({"action": np.ones((5, 2))})
    with pytest.raises(ShardError, match="Give it with --fps"):
        export(tmp_path / "shards", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_float_camera_is_a_camera(tmp_path):
    def ramp(_, arrays):
        arrays["image"] = np.broadcast_to(np.linspace(-1, 1, 6, dtype="f4")[:, None], (10, 8, 6, 3))

    assert "rounded from -1..1" in export(numbered_steps(tmp_path, ramp), tmp_path / "out", fps=10)
    picture = Image.open(io.BytesIO(read(tmp_path / "out")[1][0]["observation.images.image"]["bytes"]))
    assert np.asarray(picture)[0, :, 0].tolist() == [0, 51, 102, 153, 204, 255]


def test_calvin_through_an_export_and_back_is_still_padded_with_rest(short_shards, tmp_path):
    export(short_shards, tmp_path / "out", fps=30)
    files = list((tmp_path / "out").rglob("*.parquet"))
    assert {pq.read_metadata(file).row_group(0).column(0).compression for file in files} == {"SNAPPY"}
    convert(tmp_path / "out", tmp_path / "back")
    actions = WindowDataset(tmp_path / "back/train", episodes=[0])[0, 16]["actions"]
    assert actions[15, :-1].any() and not actions[16:, :-1].any()
    assert (actions[16:, -1] == actions[15, -1]).all()


def test_a_killed_export_is_no_dataset_and_only_its_own_files_are_replaced(recorded, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(lerobot_export.LeRobotExport, "_write_meta", lambda *_: 1 / 0)
        export(recorded, out, fps=10)
    assert list(out.glob("data/*/*")) and not (out / "meta/info.json").exists()
    (out / "data/notes.txt").write_text("mine")
    with pytest.raises(Exception, match=r"already holds .*notes\.txt"):
        export(recorded, out, fps=10)
    (out / "data/notes.txt").rename(tmp_path / "notes.txt")
    export(recorded, out, fps=10)
    assert sorted(path.name for path in out.iterdir()) == ["data", "meta"]
    with pytest.raises(Exception, match="already holds"):
        export(recorded, out, fps=10)
    assert len(read(out)[1]) == 5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--episodes", "0"], "need --format lerobot"),
        (["--format", "lerobot", "--episodes", "0"], "counts within one split"),
    ],
)
def test_a_flag_that_cannot_hold_is_refused(shards, tmp_path, flags, cause):
    result = CliRunner().invoke(export_command, [str(shards), str(tmp_path / "out"), *flags])
    assert cause in result.output + str(result.exception)
    assert not (tmp_path / "out").exists()
