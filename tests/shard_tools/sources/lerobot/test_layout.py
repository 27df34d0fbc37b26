import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from playshards import ShardError, Split, WindowDataset, convert, verify
from playshards.shard_tools.sources.lerobot import parquet_rows
from playshards.shard_tools.sources.table import find_splits
from tests import lerobot_files as files
from tests.cameras import numbered, spelt, write_video
from tests.lerobot_files import converted, set_columns, set_info, spelling, whole

av = pytest.importorskip("av")
from benchmarks.generated_lerobot import CAMERA, FPS, video_bytes, write_lerobot  # noqa: E402

WRITTEN = Path(__file__).parents[3] / "data/other_formats"
DATA = "data/chunk-000/episode_000001.parquet"
VIDEO = f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
LENGTHS = [7, 13, 9]


@pytest.fixture
def v2(tmp_path):
    return write_lerobot(tmp_path / "source", LENGTHS)


@pytest.fixture
def v3(tmp_path):
    return write_lerobot(tmp_path / "source", LENGTHS, "v3.0", episodes_per_file=2)


def decoded(path):
    with av.open(str(path)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def cut(path, share=0.6):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("zipped", [False, True])
def test_what_lerobot_wrote_reads_as_lerobot_reads_it(version, zipped, tmp_path):
    source = WRITTEN / f"lerobot-{version}"
    if zipped:
        source = shutil.make_archive(tmp_path / "source", "zip", WRITTEN, source.name)
    convert(source, tmp_path / "shards", jobs=1)
    split, expected = Split(tmp_path / "shards/train"), dict(np.load(WRITTEN / f"lerobot-{version}.npz"))

    sentences = split.annotations()
    assert (
        np.repeat(sentences.texts, np.diff(sentences.ranges).ravel() + 1).tolist()
        == expected.pop("task").tolist()
    )
    assert split.episodes.tolist() == [[0, 6], [7, 17], [18, 25]]
    assert split.fields.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(whole(split, name), values, name, strict=True)
    assert [split.fields[f"observation.images.{name}"].codec for name in ("top", "wrist")] == ["video", "png"]


def test_values_names_and_what_is_left_out_are_reported():
    (split,) = find_splits(WRITTEN / "lerobot-v3.0")
    assert split.metadata["fps"] == 10
    assert split.metadata["names"] == {"observation.state": ["hip", "knee", "toe"], "action": ["x", "y"]}
    assert split.episode_values["episode_index"] == [0, 1, 2]
    assert split.episode_values["seat"] == ["seat 0", "seat 1", "seat 2"]
    assert split.notes == []


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_shards_keep_the_declared_features_and_the_own_statistics(version, tmp_path):
    source = WRITTEN / f"lerobot-{version}"
    convert(source, tmp_path)
    declared = Split(tmp_path / "train").metadata["lerobot"]
    info = json.loads((source / "meta/info.json").read_text())
    assert declared["info"] == info
    assert list(declared["info"]["features"]) == list(info["features"])
    actions = np.load(WRITTEN / f"lerobot-{version}.npz")["action"]
    for kind in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(
            declared["statistics"]["action"][kind], getattr(actions, kind)(0), atol=1e-5
        )
    assert declared["statistics"]["action"]["count"] == [26]
    assert declared["videos"][CAMERA]["degrees"] == 0


@pytest.mark.parametrize(
    ("content", "expected"),
    [('{"action": {"std": [NaN]}}', {"action": {"std": [None]}}), ('{"action": {"st', {})],
)
def test_bad_statistics_keep_nothing_from_being_converted(v3, content, expected):
    (v3 / "meta/stats.json").write_text(content)
    for _ in range(2):
        assert converted(v3).metadata["lerobot"]["statistics"] == expected


def test_what_an_export_says_of_its_action_is_taken(v3):
    (v3 / "meta/playshards.json").write_text('{"relative_actions": {"action": true}}')
    (split,) = find_splits(v3)
    assert split.metadata["relative_actions"] == {"action": True}
    assert split.notes == []


def test_overlapping_splits_share_no_episode(v2):
    set_info(v2, splits={"train": "0:3", "val": "2:3"})
    found = {split.name: split.episode_values["episode_index"] for split in find_splits(v2)}
    assert found == {"train": [0, 1], "val": [2]}


@pytest.mark.parametrize("odd", [[0], [1, 2]])
@pytest.mark.parametrize("cells", [[0.1], 0.1, [3]], ids=["float64", "no list", "int64"])
def test_files_of_another_dtype_are_stored_as_declared(v2, odd, cells):
    expected = [-np.arange(length, dtype="f4") for length in LENGTHS]
    for number in odd:
        set_columns(sorted(v2.rglob("*.parquet"))[number], action=[cells] * LENGTHS[number])
        expected[number][:] = cells
    split = converted(v2)
    np.testing.assert_array_equal(whole(split, "action").ravel(), np.concatenate(expected), strict=True)
    assert "action comes as float32 and as" in " ".join(find_splits(v2)[0].notes)


@pytest.mark.slow
def test_the_real_sample_is_refused_as_partial_and_then_gives_its_own_windows(samples, tmp_path, command):
    source = samples / "real/lerobot"
    refusal = command("convert", source, tmp_path / "shards", fails=True)
    assert "episode_000000.parquet is missing; likewise episodes 1-9, 11-99" in refusal
    assert "--skip-bad-frames" in refusal
    command("convert", source, tmp_path / "shards", "--skip-bad-frames", "--jobs", 1)

    video = next(source.rglob("*.mp4"))
    table, frames = pq.read_table(next(source.rglob("*.parquet"))), decoded(video)
    windows = WindowDataset(tmp_path / "shards/train", key="lang", min_window_size=8, max_window_size=8)
    for start in (0, 101, len(windows) - 1):
        window = windows[start]
        pictures = window["rgb_obs"]["observation.images.cam_high"].numpy()
        assert np.array_equal(np.moveaxis(pictures, 1, 3), frames[start : start + 8])
        assert window["actions"].tolist() == table["action"][start : start + 8].to_pylist()
        assert window["robot_obs"].tolist() == table["observation.state"][start : start + 8].to_pylist()
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < 1.1 * (video.stat().st_size + 72_046)


@pytest.mark.parametrize("version", ["v2.0", "v3.0"])
def test_episodes_need_not_start_on_a_key_frame(version, tmp_path):
    source = write_lerobot(tmp_path / "source", LENGTHS, version, episodes_per_file=2)
    split = converted(source)
    assert np.array_equal(
        whole(split, CAMERA), np.concatenate([*map(decoded, sorted(source.rglob("*.mp4")))])
    )
    assert whole(split, "observation.state").tolist() == [
        [e, t] for e, n in enumerate(LENGTHS) for t in range(n)
    ]


def test_any_rows_can_be_read_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_rows, "_BATCH_BYTES", 100)
    pq.write_table(pa.table({"row": np.arange(100)}), tmp_path / "rows.parquet", row_group_size=17)
    rows = parquet_rows.ParquetRows(pq.ParquetFile(tmp_path / "rows.parquet"), ["row"], "rows")
    for start, stop in np.sort(np.random.default_rng(0).integers(0, 101, (200, 2))).tolist():
        assert [int(frame["row"]) for frame in rows.read(start, stop)] == list(range(start, stop))


@pytest.mark.slow
def test_the_files_are_trusted_over_the_declared_types(v2):
    features = {CAMERA: {"dtype": "video", "shape": [3, 480, 640]}, "action": {"dtype": "int8", "shape": [9]}}
    set_info(
        v2, features=features | {"absent": {"dtype": "float32"}}, splits={"train": "0:1"}, chunks_size=1e3
    )
    for path, length in zip(sorted(v2.rglob("*.parquet")), LENGTHS):
        columns = {
            "action": [[0.1, 0.2]] * length,
            "task_index": [[0]] * length,
            "episode_index": [0] * length,
        }
        set_columns(path, **columns, remark=list(map(str, range(length))))
    assert find_splits(v2)[0].gaps[0].endswith(": absent")
    split = converted(v2)
    assert split.fields[CAMERA].shape == (32, 48, 3)
    assert whole(split, "action").tolist() == [[0.1, 0.2]] * sum(LENGTHS)


def test_timestamps_choose_the_frames(v2):
    (v2 / VIDEO).write_bytes(video_bytes(40, (32, 48), 10))
    chosen = np.array([1, 2, 2, 4, 9, 10, 11, 20, 21, 22, 30, 38, 39])
    set_columns(v2 / DATA, timestamp=(chosen / FPS).astype(np.float32))
    assert np.array_equal(converted(v2).read(CAMERA, np.arange(7, 20)), decoded(v2 / VIDEO)[chosen])


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({}, {"": [0, 1, 2]}),
        ({"train": "0:2", "val": "2:3"}, {"train": [0, 1], "val": [2]}),
        ({"train": "0:1", "test": "2:3"}, {"train": [0], "unassigned": [1], "test": [2]}),
    ],
)
def test_the_sources_splits_become_splits(v3, splits, expected):
    set_info(v3, splits=splits)
    found = find_splits(v3)
    assert {split.subfolder: split.episode_values["episode_index"] for split in found} == expected
    assert all(split.episodes[0, 0] == 0 for split in found)


def test_a_merged_dataset_may_name_the_wrong_data_file(v3):
    set_columns(v3 / "meta/episodes/chunk-000/file-000.parquet", **{"data/file_index": [0, 0, 0]})
    pq.write_table(pa.table({"task_index": [0], "__index_level_0__": ["Fold."]}), v3 / "meta/tasks.parquet")
    split = converted(v3)
    assert split.read("observation.state", [20, 28]).tolist() == [[2, 0], [2, 8]]
    assert split.annotations().texts == ["Fold."] * 3


@pytest.mark.slow
def test_a_camera_that_was_not_downloaded_is_named(v3, command):
    shutil.rmtree(v3 / "videos")
    assert f"{CAMERA} is not carried over" in command("convert", v3, v3.parent / "shards", "--jobs", 1)
    with pytest.raises(ShardError, match="none of its videos"):
        find_splits(v3, [CAMERA])
    verdict = command("verify", v3.parent / "shards", v3, "--jobs", 1)
    assert "none of its videos" in verdict and "only the source holds" not in verdict


@pytest.mark.slow
def test_many_missing_episodes_are_named_in_one_line(tmp_path, command):
    source, shards = write_lerobot(tmp_path / "source", [3] * 30), tmp_path / "shards"
    for number in {*range(2, 30)} - {20}:
        (source / f"data/chunk-000/episode_{number:06d}.parquet").unlink()
    outputs = [
        command("convert", source, shards, fails=True),
        command("convert", source, shards, "--skip-bad-frames", "--jobs", 1),
        command("info", shards),
        command("verify", shards, source, "--jobs", 1),
    ]
    for output in outputs:
        assert output.count("is missing") == 1
        assert "episode_000002.parquet is missing; likewise episodes 3-19, 21-29" in output
    assert len(Split(shards / "train").manifest.left_out) == 27


def test_data_that_meta_does_not_list_is_named(v2):
    shutil.copy(v2 / DATA, v2 / "data/chunk-000/episode_000003.parquet")
    (v2 / "data/chunk-000/episode_000004.parquet").write_bytes(b"PAR1")
    np.savez(v2 / "norms.npz", mean=0)
    (split,) = find_splits(v2)
    assert split.gaps[0].endswith("episode_000003.parquet, data/chunk-000/episode_000004.parquet")
    assert split.notes == ["not carried over: norms.npz"]


@pytest.mark.slow
def test_depth_in_tiff_files_keeps_its_values(tmp_path):
    source, depth = (
        write_lerobot(tmp_path / "source", [2]),
        np.random.default_rng(0).random((4, 6), np.float32),
    )
    Image.fromarray(depth).save(file := io.BytesIO(), "TIFF")
    set_columns(next(source.rglob("*.parquet")), depth=[{"bytes": file.getvalue(), "path": "a.tiff"}] * 2)
    np.testing.assert_array_equal(converted(source).read("depth", 1), depth, strict=True)


def test_npz_files_beside_other_descriptions_stay_npz(source):
    (source / "meta").mkdir()
    (source / "meta/info.json").write_text('{"robot": "panda"}')
    (source / "log.tfrecord").touch()
    assert "rgb_static" in [field.name for field in find_splits(source)[0].frames.fields]


def test_fields_can_be_chosen(v2):
    (v2 / VIDEO).unlink()
    (split,) = find_splits(v2, ["action"])
    assert (split.bad_files, [field.name for field in split.frames.fields]) == ([], ["action"])
    assert CAMERA in split.other_fields
    with pytest.raises(ShardError, match=f"no field 'actions'. It has: action, .*{CAMERA}"):
        find_splits(v2, ["actions"])


def test_a_camera_can_be_the_only_field(v2):
    assert np.array_equal(converted(v2, fields=[CAMERA]).read(CAMERA, np.arange(7, 20)), decoded(v2 / VIDEO))


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
SPOILED_EPISODES = {
    "no table": (DATA, Path.unlink, "is missing"),
    "no video": (VIDEO, Path.unlink, "is missing"),
    "cut table": (DATA, cut, "truncated"),
    "cut video": (VIDEO, cut, "truncated"),
    "pointer for a table": (DATA, lambda path: path.write_text(LFS), "git lfs pull"),
    "pointer for a video": (VIDEO, lambda path: path.write_text(LFS), "git lfs pull"),
    "short video": (
        VIDEO,
        lambda path: path.write_bytes(video_bytes(9, (32, 48), 10)),
        "9 video frames for 13",
    ),
    "other size": (VIDEO, lambda path: path.write_bytes(video_bytes(13, (16, 16), 10)), r"\(16, 16, 3\)"),
    "few rows": (DATA, lambda path: pq.write_table(pq.read_table(path)[:5], path), "5 rows .* lists 13"),
    "unknown task": (DATA, lambda path: set_columns(path, task_index=[4] * 13), "task_index 4"),
    "other shape": (DATA, lambda path: set_columns(path, action=[[1.0, 2.0]] * 13), r"\(2,\) where others"),
    "beyond its type": (DATA, lambda path: set_columns(path, action=[[1e300]] * 13), "float32, cannot hold"),
    "empty cell": (DATA, lambda path: set_columns(path, task_index=[0] * 12 + [None]), "empty cells"),
    "ragged": (
        DATA,
        lambda path: set_columns(path, action=pa.array([[1]] * 12 + [[1, 2]], pa.list_(pa.float32()))),
        "rows of 1 and of 2",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SPOILED_EPISODES)
def test_a_spoiled_episode_is_named_and_can_be_skipped(v2, case):
    name, spoil, cause = SPOILED_EPISODES[case]
    spoil(v2 / name)
    with pytest.raises(ShardError, match=f"(?s){Path(name).name}.*{cause}.*--skip-bad-frames"):
        converted(v2)
    split = converted(v2, skip_bad_frames=True)
    assert split.read("observation.state", split.episodes).tolist() == [[[0, 0], [0, 6]], [[2, 0], [2, 8]]]


SPOILED_DESCRIPTIONS = {
    "no info": (lambda source: (source / "meta/info.json").unlink(), "info.json is missing"),
    "cut info": (lambda source: cut(source / "meta/info.json"), "info.json cannot be read"),
    "cut list": (lambda source: cut(source / "meta/episodes.jsonl"), "line 2 of .*episodes.jsonl"),
    "no tasks": (lambda source: (source / "meta/tasks.jsonl").unlink(), "tasks.jsonl is missing"),
    "no text": (lambda source: (source / "meta/tasks.jsonl").write_text('{"task_index": 0}'), "has no text"),
    "old version": (lambda source: set_info(source, codebase_version="v1.6"), "version v1.6"),
    "no rate": (lambda source: set_info(source, fps=None), "info.json is not as LeRobot writes it"),
    "unlisted": (lambda source: set_info(source, total_episodes=10**12), "does not list 3-999999999999"),
    "wide path": (lambda source: set_info(source, data_path="{episode_index:0900000000d}"), "not a template"),
    "path outside": (lambda source: set_info(source, data_path="../a.parquet"), "a.parquet is missing"),
    "split outside": (lambda source: set_info(source, splits={"..": "0:3"}), "outside its folder"),
}


@pytest.mark.parametrize("case", SPOILED_DESCRIPTIONS)
def test_a_spoiled_description_is_named(v2, case):
    spoil, cause = SPOILED_DESCRIPTIONS[case]
    spoil(v2)
    with pytest.raises(ShardError, match=cause):
        converted(v2)


def test_a_dataset_that_has_grown_can_be_appended(tmp_path):
    source = write_lerobot(tmp_path / "source", LENGTHS[:2])
    converted(source)
    split = converted(write_lerobot(source, LENGTHS), append=True)
    assert split.episode_values["episode_index"].tolist() == [0, 1, 2]
    assert np.array_equal(
        whole(split, CAMERA), np.concatenate([*map(decoded, sorted(source.rglob("*.mp4")))])
    )


def test_a_folder_of_datasets_is_not_taken_for_one(tmp_path):
    for name in ("lab/pour", "lab/wipe"):
        write_lerobot(tmp_path / name, [7])
    with pytest.raises(ShardError, match=r"several datasets.*lab/pour/, lab/wipe/"):
        find_splits(tmp_path)


def declare(source, **camera):
    features = json.loads((source / "meta/info.json").read_text())["features"]
    set_info(source, features=features | {CAMERA: camera})


@pytest.mark.parametrize(
    ("declared", "pix_fmt"),
    [
        ({"info": {"is_depth_map": True, "video.depth_max": 5.0}}, "gray12le"),
        ({"video_info": {"video.is_depth_map": True}}, "gray12le"),
        ({}, "gray10le"),
        ({"shape": [48, 64, 1]}, "yuv420p12le"),
        ({"info": {"video.is_depth_map": True}}, "yuv420p16le"),
    ],
)
def test_a_video_of_depth_keeps_its_codes(tmp_path, declared, pix_fmt):
    if "16" in pix_fmt and av.library_versions["libavformat"] < (62,):
        pytest.skip("this FFmpeg puts no codec of 16 bits into MP4")
    source = spelling(tmp_path / "source", [6])
    codes = 1000 + np.arange(6, dtype=np.uint16)[:, None, None] + np.zeros((48, 64), np.uint16)
    x265 = {"encoder": "libx265", "options": {"x265-params": "lossless=1:log-level=none"}}
    encoding = x265 if "16" not in pix_fmt else {"encoder": "ffv1", "options": {"level": "3"}}
    write_video(source / files.VIDEO, codes, pix_fmt=pix_fmt, **encoding)
    declare(source, dtype="video", **declared)
    split = converted(source)
    assert (split.fields[CAMERA].dtype, split.fields[CAMERA].codec) == (np.uint16, "video")
    # FFmpeg squeezes grey into YUV's limited range, which rounds.
    codes = codes / 16 if pix_fmt == "yuv420p12le" else codes
    assert np.abs(whole(split, CAMERA).astype(int) - codes).max() <= ("yuv" in pix_fmt)
    assert split.metadata.get("depth", {}).get(CAMERA) == declared.get("info", declared.get("video_info"))
    assert not verify(tmp_path / "shards", source)


def test_colour_of_over_eight_bits_is_named(tmp_path):
    (split,) = find_splits(spelling(tmp_path / "source", [4], pix_fmt="yuv420p10le"))
    assert f"{CAMERA} has 10 bits, but is read as RGB of 8 bits" in split.notes[0]


@pytest.mark.parametrize("declared", [{"dtype": "VideoFrame"}, {"dtype": "image"}, {}])
def test_the_files_decide_what_is_a_camera(tmp_path, declared):
    declare(source := spelling(tmp_path / "source", [4, 3]), **declared)
    assert spelt(whole(converted(source), CAMERA)) == list(range(7))


def test_videos_that_no_feature_describes_are_named(v3):
    set_info(v3, features={})
    assert find_splits(v3)[0].gaps == [
        f"not carried over, since meta/info.json does not list them: the videos of {CAMERA}"
    ]


def test_a_template_may_use_the_other_versions_name_for_a_chunk(v2):
    set_info(v2, data_path="data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet")
    assert len(converted(v2).episodes) == 3


@pytest.mark.parametrize(
    ("chosen", "sentence"), [(None, "put the pear in the bowl"), ("task_index", "valid"), ("note", "slowly")]
)
def test_groots_sentence_is_not_its_validity(v2, chosen, sentence):
    tasks = [{"task_index": 0, "task": "valid"}, {"task_index": 1, "task": "put the pear in the bowl"}]
    (v2 / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    for path, n in zip(sorted(v2.rglob("*.parquet")), LENGTHS):
        columns = {"annotation.human.validity": [0] * n, "annotation.human.action.task_description": [1] * n}
        set_columns(path, **columns, note=["slowly"] * n)
    assert converted(v2, sentences=chosen).annotations().texts == [sentence] * 3


@pytest.mark.parametrize("splits", [{"train": "None"}, {"train": None}, {"train": [0, 3]}, {"train": "0:"}])
def test_a_lone_split_needs_no_range(v3, splits):
    set_info(v3, splits=splits, total_episodes=None)
    assert [(split.name, len(split.episodes)) for split in find_splits(v3)] == [("train", 3)]


def test_one_of_several_splits_without_a_range_is_named(v3):
    set_info(v3, splits={"train": "0:2", "test": "None"})
    found = find_splits(v3)
    assert [(split.name, len(split.episodes)) for split in found] == [("train", 2), ("unassigned", 1)]
    assert "gives 'None' for the split test" in found[0].notes[0]


@pytest.mark.parametrize(
    ("file", "columns", "cause"),
    [
        (
            files.EPISODES,
            {"length": [3, None, 3]},
            r"episode 1: row 1 of .*file-000\.parquet.*'length' is None",
        ),
        (files.EPISODES, {"episode_index": [0, None, 2]}, r"row 1 of .*'episode_index' is None"),
        (files.EPISODES, {"data/file_index": ["0", "x", "0"]}, r"episode 1: .*'data/file_index' is 'x'"),
        (
            files.EPISODES,
            {files.SPAN + "from_timestamp": [0, np.nan, 0.2]},
            r"episode 1: .*from_timestamp' is nan",
        ),
        (files.ROWS, {"task_index": [0] * 4 + [None] + [0] * 4}, "episode 1: .*'task_index' has empty cells"),
        (files.ROWS, {"episode_index": [0, 0, 0, 1, None, 1, 2, 2, 2]}, "episode 1: .*scattered rows"),
    ],
)
def test_one_bad_entry_costs_only_its_episode(tmp_path, file, columns, cause):
    set_columns((source := spelling(tmp_path / "source", [3] * 3)) / file, **columns)
    with pytest.raises(ShardError, match=f"(?s){cause}.*--skip-bad-frames"):
        converted(source)
    assert spelt(whole(converted(source, skip_bad_frames=True), CAMERA)) == [0, 1, 2, 6, 7, 8]


def test_a_torn_list_of_episodes_costs_only_those_that_it_lists(v3):
    cut(Path(shutil.copy(v3 / files.EPISODES, v3 / files.EPISODES.replace("file-000", "file-001"))))
    set_info(v3, total_episodes=6)
    split = converted(v3, skip_bad_frames=True)
    torn, unlisted = (entry["cause"] for entry in split.manifest.left_out)
    assert (len(split.episodes), "file-001.parquet is truncated" in torn, unlisted[-3:]) == (3, True, "3-5")


@pytest.mark.parametrize("size", ["16x16", "32x48"])
def test_videos_of_two_sizes_can_be_resized_to_one(v2, size):
    write_video(v2 / VIDEO, numbered(13, size=(64, 96)))
    split = converted(v2, resize={CAMERA: size})
    assert spelt(split.read(CAMERA, range(7, 20))) == list(range(13))
    assert not verify(v2.parent / "shards", v2)


def test_lance_storage_is_called_by_name(v3):
    set_info(v3, storage_format="lance")
    with pytest.raises(ShardError, match="LeRobot's Lance storage, which is not supported"):
        find_splits(v3)


@pytest.mark.parametrize("full_range", [False, True])
def test_the_range_of_av1_is_recorded_for_the_trainer(tmp_path, full_range):
    source = spelling(tmp_path / "source", [4], encoder="libsvtav1", color_range=1 + full_range)
    facts = find_splits(source)[0].metadata["lerobot"]["videos"][CAMERA]
    assert facts == {"decoder": "libdav1d", "degrees": 0, "full_range": full_range}
