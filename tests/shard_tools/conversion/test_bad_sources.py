"""Each fault in a source gets a message with the file and the cause, and leaves no dataset."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import av
import numpy as np
import pytest

from playshards import ShardError, Split, convert, verify
from playshards.shard_tools import limits
from tests import datasets

FRAME = "episode_0000320.npz"


def change_frame(frame_id=320, drop=None, **fields):
    def apply(folder):
        arrays = {**datasets.frame(frame_id), **fields}
        np.savez(datasets.frame_path(folder, frame_id), **{k: v for k, v in arrays.items() if k != drop})

    return apply


def write(name, content):
    return lambda folder: (folder / name).write_bytes(
        content(folder / name) if callable(content) else content
    )


def save(name, value):
    return lambda folder: np.save(folder / name, value)


def halved(path):
    return path.read_bytes()[: path.stat().st_size // 2]


def with_fewer_tasks():
    content = datasets.annotation_dict([(305, 340), (100, 130)])
    content["language"]["task"].pop()
    return content


RANGES, SENTENCES = "ep_start_end_ids.npy", "lang_annotations/auto_lang_ann.npy"
FAULTS = {
    "missing frame": (lambda folder: (folder / FRAME).unlink(), FRAME, "missing 1 frame"),
    "empty frame": (write(FRAME, b""), FRAME, "it is empty"),
    "truncated frame": (write(FRAME, halved), FRAME, "truncated"),
    "flipped bit": (lambda folder: datasets.flip_byte(folder / FRAME, 120), FRAME, "'actions'"),
    "absent field": (change_frame(drop="robot_obs"), FRAME, "lacks the field 'robot_obs'"),
    "absent from the first frame": (change_frame(100, drop="actions"), "0000100.npz", "lacks the field"),
    "extra field": (change_frame(more=np.zeros(2)), FRAME, "other frames lack: more"),
    "other shape": (change_frame(actions=np.zeros(8)), FRAME, "float64 (8,), but float64 (7,)"),
    "other dtype": (change_frame(actions=np.zeros(7, np.float32)), FRAME, "float32 (7,), but float64"),
    "pickled field": (change_frame(actions=np.array({})), FRAME, "pickled objects"),
    "two files for a frame": (write("episode_320.npz", b"other"), FRAME, "same frame"),
    "no ranges": (lambda folder: (folder / RANGES).unlink(), RANGES, "is missing"),
    "empty ranges file": (write(RANGES, b""), RANGES, "it is empty"),
    "no episodes": (save(RANGES, np.empty((0, 2))), RANGES, "lists no episodes"),
    "reversed range": (save(RANGES, [[100, 139], [360, 300]]), RANGES, "range 1 is reversed"),
    "fractional range": (save(RANGES, [[100.5, 139]]), RANGES, "whole numbers"),
    "ranges of three": (save(RANGES, [[100, 139, 1]]), RANGES, "shape (1, 3)"),
    "endless range": (save(RANGES, [[100, 10**14]]), "episode_0000361.npz to", "missing 99,999,999,999,792"),
    "stray annotation": (save(SENTENCES, datasets.annotation_dict([(350, 400)])), SENTENCES, "350-400"),
    "reversed annotation": (save(SENTENCES, datasets.annotation_dict([(340, 305)])), SENTENCES, "reversed"),
    "truncated annotations": (write(SENTENCES, halved), SENTENCES, "cannot be read"),
    "uneven annotations": (save(SENTENCES, with_fewer_tasks()), SENTENCES, "1 tasks"),
    "annotations of another form": (save(SENTENCES, np.zeros(3)), SENTENCES, "expected a dict"),
    "scenes of another form": (save("scene_info.npy", np.zeros(3)), "scene_info.npy", "expected a dict"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_named(source, tmp_path, command, fault):
    spoil, file, cause = FAULTS[fault]
    spoil(source)
    output = command("convert", source, tmp_path / "out", "--jobs", 1, fails=True)
    assert file in output
    assert cause in output
    with pytest.raises(ShardError, match=r"manifest\.json is missing"):
        Split(tmp_path / "out")


def test_frames_without_ranges_are_not_taken_for_episodes(tmp_path, command):
    source = datasets.write_split(tmp_path / "npz", [(0, 20)])
    (source / RANGES).unlink()
    np.savez(source / "calibration.npz", matrix=np.eye(3))
    assert f"{RANGES} is missing" in command(
        "convert", source, tmp_path / "out", "--skip-bad-frames", fails=True
    )


@pytest.mark.slow
def test_a_workers_fault_reaches_the_command(tmp_path, command):
    source = datasets.write_split(tmp_path / "npz", [(0, 600)])
    (source / FRAME).write_bytes(b"")
    assert FRAME in command("convert", source, tmp_path / "out", "--jobs", 2, fails=True)


def test_missing_frames_of_all_splits_are_reported_before_any_work(source, tmp_path, command):
    other = datasets.write_split(source.with_name("validation"))
    for folder, frame_id in ((source, 101), (source, 330), (source, 331), (other, 355)):
        datasets.frame_path(folder, frame_id).unlink()
    output = command("convert", source.parent, tmp_path / "out", fails=True)
    assert "episode_0000101.npz, episode_0000330.npz to episode_0000331.npz" in output
    assert "episode_0000355.npz" in output
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_bad_frames_can_be_converted_around(source, tmp_path, command):
    datasets.frame_path(source, 350).unlink()
    (source / FRAME).write_bytes(b"")
    output = command("convert", source, tmp_path / "out", "--skip-bad-frames")
    for line in ("frames 350-350: no such file", f"frames 320-320: {FRAME}", "annotation 305-340"):
        assert f"left out: {line}" in output
    split = Split(tmp_path / "out")
    assert split.episodes.tolist() == [[300, 319], [321, 349], [351, 360], [100, 139], [140, 147]]
    assert split.annotations().texts == ["do thing 1"]
    ids = datasets.ids_of(split.episodes)
    assert np.array_equal(split.read("rgb_static", ids), datasets.read_npz(source, "rgb_static", ids))
    assert verify(tmp_path / "out", source) == []
    before = datasets.stamps(tmp_path / "out")
    assert command("convert", source, tmp_path / "out", "--skip-bad-frames").count("left out") == 3
    assert datasets.stamps(tmp_path / "out") == before


def test_a_damaged_zip_is_named(source, tmp_path, command):
    archive = datasets.zipped(source, tmp_path / "data.zip")
    with zipfile.ZipFile(archive) as opened:
        position = opened.getinfo(f"top/{FRAME}").header_offset + 400
    datasets.flip_byte(archive, position)
    assert f"data.zip/top/{FRAME} cannot be read" in command("convert", archive, tmp_path / "out", fails=True)
    archive.write_bytes(archive.read_bytes()[:-300])
    assert "data.zip cannot be read: it is truncated" in command(
        "convert", archive, tmp_path / "out", fails=True
    )


@pytest.mark.slow
def test_any_flipped_byte_in_a_frame_gives_the_right_data_or_its_name(tmp_path):
    source = datasets.write_split(tmp_path / "npz", [(319, 322)])
    original, refused = (source / FRAME).read_bytes(), 0
    for position in range(0, len(original), 13):
        datasets.flip_byte(source / FRAME, position)
        try:
            convert(source, tmp_path / str(position))
        except ShardError as error:
            assert FRAME in str(error)
            refused += 1
        else:
            for name, array in datasets.frame(320).items():
                assert np.array_equal(Split(tmp_path / str(position)).read(name, 320), array)
        (source / FRAME).write_bytes(original)
    assert refused > 50


def test_a_pickle_runs_no_code(source, tmp_path, command):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    np.save(source / SENTENCES, {"language": Trap()})
    assert "mkdir, but only arrays and plain containers" in command(
        "convert", source, tmp_path / "out", fails=True
    )
    assert not (tmp_path / "sprung").exists()


def test_names_from_a_source_stay_inside(source, tmp_path, command):
    archive = datasets.zipped(source, tmp_path / "data.zip")
    with zipfile.ZipFile(archive, "a") as appended:
        appended.writestr("top/.hydra/../../../escaped", b"x")
    (source / "split.json").write_text(json.dumps({"../escaped": [[100, 139]]}))
    for origin in (archive, source.rename(tmp_path / "taco")):
        assert "could lead outside" in command("convert", origin, tmp_path / "deep/out", fails=True)
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.slow
def test_input_beyond_the_limits_is_refused(source, tmp_path, command):
    np.savez_compressed(source / FRAME, actions=np.zeros(limits.FRAME_BYTES + (1 << 20), np.uint8))
    assert "above the limit of 64 MiB" in command("convert", source, tmp_path / "out", fails=True)
    os.truncate(source / SENTENCES, limits.METADATA_BYTES + (1 << 20))
    assert f"{SENTENCES} takes 1,025 MiB" in command("convert", source, tmp_path / "out", fails=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fields", "actions,rgb"], "no field 'rgb'. It has: actions, depth_static"),
        (["--fields", ","], "one or more names"),
        (["--part", "2/2"], "parts count from 0"),
        (["--part", "half"], "of the form I/N"),
        (["--part", "0/2", "--overwrite"], "cannot be shared between parts"),
    ],
)
def test_bad_flags(source, tmp_path, command, flags, message):
    assert message in command("convert", source, tmp_path / "out", *flags, fails=True)


def test_wrong_folders(source, short_shards, tmp_path, command):
    assert "does not exist" in command("convert", tmp_path / "nothing", tmp_path / "out", fails=True)
    assert "into itself" in command("convert", short_shards, short_shards, "--overwrite", fails=True)
    before = datasets.contents(source)
    assert "holds other files" in command("convert", source, source, "--overwrite", fails=True)
    assert datasets.contents(source) == before
    (tmp_path / "file").touch()
    assert "cannot write" in command("convert", source, tmp_path / "file", fails=True)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(os.unlink, "frames 1-2"), (lambda path: os.truncate(path, 9), "episode_0000001.npz")],
)
def test_the_cause_is_named_when_no_frame_is_left(tmp_path, command, spoil, cause):
    source = datasets.write_split(tmp_path / "npz", [(1, 2)])
    np.savez(datasets.frame_path(source, 0), **datasets.frame(0))
    for frame_id in (1, 2):
        spoil(datasets.frame_path(source, frame_id))
    assert cause in command("convert", source, tmp_path / "out", "--skip-bad-frames", "--jobs", 1, fails=True)


def test_video_that_does_not_decode_is_named_or_converted_around(tmp_path):
    source = shutil.copytree(
        Path(__file__).parents[2] / "data/other_formats/lerobot-v2.1", tmp_path / "source"
    )
    (video,) = source.glob("videos/*/*/episode_000001.mp4")
    with av.open(str(video)) as mp4, video.open("r+b") as file:
        packet = list(mp4.demux())[4]
        file.seek(packet.pos + packet.size // 4)
        file.write(b"\xff" * (packet.size - packet.size // 4))
    resize = {"observation.images.top": (8, 8)}
    with pytest.raises(ShardError, match=r"episode_000001\.mp4.*damaged"):
        convert(source, tmp_path / "out", resize=resize)
    (report,) = convert(source, tmp_path / "out", resize=resize, skip_bad_frames=True)
    assert "episode_000001.mp4" in report.left_out[0]["cause"]
    assert verify(tmp_path / "out", source) == []
