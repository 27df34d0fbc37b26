"""HDF5 files laid out as their recorders lay them out, compared with what h5py reads."""

import io
import json
import sys
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from playshards import ShardError, Split, WindowDataset, convert, verify
from playshards.shard_tools.sources.table import find_splits
from tests import datasets

h5py = pytest.importorskip("h5py")
hdf5plugin = pytest.importorskip("hdf5plugin")
pytestmark = pytest.mark.slow
random = np.random.default_rng(0)


def camera(steps, side=16):
    return random.integers(256, size=(steps, side, side + 8, 3), dtype=np.uint8)


def write(path, arrays, attributes=(), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **(options if np.ndim(array) else {}))
        for name, value in dict(attributes).items():
            group, _, key = name.rpartition("/")
            (file[group] if group in file else file.require_group(group or "/")).attrs[key] = value
    return path


def demo(steps):
    arrays = {"obs/agentview_rgb": camera(steps), "obs/eef_pos": random.normal(size=(steps, 3))}
    return {**arrays, "actions": random.normal(size=(steps, 7)), "dones": np.arange(steps) >= steps - 3}


def write_demos(path, demos, attributes=(), **options):
    arrays = {f"data/demo_{n}/{name}": array for n, arrays in demos.items() for name, array in arrays.items()}
    return write(path, arrays, attributes, **options)


def assert_holds(folder, episodes):
    """The split has exactly these episodes, each given as its arrays by name."""
    split, first = Split(folder), 0
    assert len(split.episodes) == len(episodes)
    for span, arrays in zip(split.episodes.tolist(), episodes):
        assert split.fields.keys() == arrays.keys()
        assert span == [first, first + max(map(len, arrays.values())) - 1]
        for name, array in arrays.items():
            found = split.read(name, first + np.arange(len(array)))
            assert found.dtype == array.dtype.newbyteorder("="), name
            assert np.array_equal(found, array), name
        first = span[1] + 1
    return split


def notes(source):
    return "\n".join(note for split in find_splits(source) for note in split.notes + split.gaps)


def sentences(folder):
    return list(Split(folder).annotations("lang_annotations").texts)


def test_the_robosuite_sample(samples, tmp_path):
    convert(path := samples / "real/hdf5/demo.hdf5", tmp_path)
    with h5py.File(path) as file:
        arrays = {name: array[()] for name, array in file["data/demo_1"].items()}
    split = assert_holds(tmp_path, [arrays])
    assert split.episode_values["model_file"].tolist() == ["model_1.xml"]
    assert split.metadata["env"] == "Lift"
    assert np.array_equal(
        WindowDataset(tmp_path)[5, 20]["actions"][:20], arrays["actions"][5:25].astype("f4")
    )


def test_robomimics_masks_become_splits_and_values(tmp_path):
    demos = {n: demo(20 + n) for n in (10, 2, 1, 3)}
    attributes = {"data/env_args": json.dumps({"env_kwargs": {"control_freq": 20}})}
    path = write_demos(tmp_path / "image.data", demos, {**attributes, "data/demo_1/model_file": "x" * 50_000})
    masks = {"train": ["demo_10", "demo_2"], "valid": ["demo_1"], "20_percent": ["demo_10"]}
    write(path, {f"mask/{name}": np.array(listed, "S") for name, listed in masks.items()})
    convert(path, dest := tmp_path / "dest")
    train = assert_holds(dest / "train", [demos[2], demos[10]])
    assert_holds(dest / "valid", [demos[1]])
    assert_holds(dest / "unsplit", [demos[3]])
    assert train.episode_values["mask/20_percent"].tolist() == [False, True]
    assert train.metadata["fps"] == 20
    assert "not carried over: model_file" in notes(path)
    assert verify(dest, path) == []
    with h5py.File(path, "a") as file:
        del file["data/demo_2"]
    with pytest.raises(ShardError, match=r"image\.data lacks demo_2, which mask/train lists"):
        convert(path, tmp_path / "other")


def test_a_libero_suite_has_a_sentence_for_each_file(tmp_path):
    demos = [demo(20), demo(21)]
    for name, arrays in zip(("open", "shut"), demos):
        problem = json.dumps({"problem_name": "kitchen", "language_instruction": f'"{name} the drawer"'})
        attributes = {"data/problem_info": problem, "data/demo_0/init_state": np.arange(20.0)}
        write_demos(tmp_path / f"suite/{name}_demo.hdf5", {0: arrays}, attributes)
    convert(tmp_path / "suite", dest := tmp_path / "dest")
    assert np.array_equal(assert_holds(dest, demos).episode_values["init_state"][1], np.arange(20.0))
    assert sentences(dest) == ["open the drawer", "shut the drawer"]
    window = WindowDataset(dest, key="lang")[0, 16]
    assert list(window["rgb_obs"]) == ["obs/agentview_rgb"]


def test_isaac_labs_arrays_of_length_one_are_values(tmp_path):
    demos = {n: demo(steps) for n, steps in enumerate((4, 2, 3))}
    constants = {"initial_state/robot/root_pose": np.ones((1, 7), "f4"), "intrinsics": np.eye(3)}
    attributes = {f"data/demo_{n}/success": n > 0 for n in demos}
    attributes["data/env_args"] = json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}})
    everything = {n: {**arrays, **constants} for n, arrays in demos.items()}
    convert(write_demos(tmp_path / "lab.hdf5", everything, attributes, compression="gzip"), tmp_path / "dest")
    split = assert_holds(tmp_path / "dest", list(demos.values()))
    assert split.episode_values["success"].tolist() == [False, True, True]
    assert np.array_equal(split.episode_values["intrinsics"][2], np.eye(3))
    assert split.metadata["fps"] == 20


def test_alohas_padded_jpegs_stay_as_stored_and_read_as_opencv_reads_them(tmp_path):
    cv2 = pytest.importorskip("cv2")
    episodes, stored = [], []
    for number in (2, 10):
        files = [cv2.imencode(".jpg", picture)[1] for picture in camera(6)]
        padded = np.stack([np.pad(file, (0, 2000 + number - len(file))) for file in files])
        arrays = {"action": random.random((6, 14), "f4"), "observations/qpos": random.random((6, 14), "f4")}
        more = {"observations/images/top": padded, "compress_len": np.ones((6, 6))}
        path = write(tmp_path / f"task/episode_{number}.hdf5", {**arrays, **more}, {"compress": True})
        with h5py.File(path, "a") as file:
            file.create_group("observations/depth")
        episodes.append({**arrays, "observations/images/top": np.stack([cv2.imdecode(f, 1) for f in padded])})
        stored += [file.tobytes() for file in files]
    (tmp_path / "task/episode_2_video.mp4").touch()
    convert(tmp_path / "task", dest := tmp_path / "dest")
    assert_holds(dest, episodes)
    assert all(file in (dest / "shard-000000.tar").read_bytes() for file in stored)
    assert "not carried over: compress_len, episode_2_video.mp4" in notes(tmp_path / "task")


@pytest.mark.parametrize("kind", ["variable", "fixed"])
def test_pictures_as_byte_strings(tmp_path, kind):
    pictures, files = camera(3), [io.BytesIO() for _ in range(3)]
    for picture, file in zip(pictures, files):
        Image.fromarray(picture).save(file, "PNG")
    with h5py.File(tmp_path / "take.h5", "w") as root:
        if kind == "fixed":
            root["rgb"] = np.array([file.getvalue() for file in files])
        else:
            array = root.create_dataset("rgb", (3,), h5py.vlen_dtype(np.uint8))
            for row, file in enumerate(files):
                array[row] = np.frombuffer(file.getvalue(), np.uint8)
    convert(tmp_path / "take.h5", tmp_path / "dest")
    assert assert_holds(tmp_path / "dest", [{"rgb": pictures}]).fields["rgb"].codec == "png"


@pytest.mark.parametrize("zipped", [False, True])
def test_home_made_files(tmp_path, zipped):
    episodes = {}
    for name, steps in {"train/a/take.h5": 40, "train/b/take.h5": 50, "val/take.h5": 45}.items():
        arrays = {"action": random.normal(size=(steps, 2)).astype(">f4"), "obs": camera(steps + 1)}
        others = {"force": np.ones((10 * steps, 3)), "goal": camera(1, 32)[0], "robot": "ur5"}
        others["instruction"] = np.array(["reach"] * 10 + ["größer"] * (steps - 10), h5py.string_dtype())
        attributes = {"fps": 15, "action/names": ["x", "y"]}
        path = write(tmp_path / "source" / name, {**arrays, **others}, attributes, compression="lzf")
        write(path, {"stamp": (stamps := 2**60 + np.arange(steps + 1))}, **hdf5plugin.Zstd())
        with h5py.File(path, "a") as file:
            file["alias"] = h5py.SoftLink("/stamp")
        episodes[name] = {**arrays, "stamp": stamps, "alias": stamps}
    source = datasets.zipped(tmp_path / "source", tmp_path / "all.zip") if zipped else tmp_path / "source"
    convert(source, dest := tmp_path / "dest")
    train = assert_holds(dest / "train", list(episodes.values())[:2])
    assert_holds(dest / "val", list(episodes.values())[2:])
    assert train.fields["action"].short
    assert train.metadata == {"fps": 15, "names": {"action": ["x", "y"]}}
    assert train.episode_values["robot"].tolist() == ["ur5", "ur5"]
    assert sentences(dest / "val") == ["reach", "größer"]
    assert "nor small values: force, goal" in notes(source)


def test_no_episode_crosses_a_reset_in_a_flat_file(tmp_path):
    arrays = {"actions": random.normal(size=(30, 2)), "timeouts": np.arange(30) % 10 == 9}
    convert(path := write(tmp_path / "flat.hdf5", {**arrays, "seed": [7, 8, 9]}), tmp_path / "cut")
    pieces = [{name: array[n : n + 10] for name, array in arrays.items()} for n in (0, 10, 20)]
    assert assert_holds(tmp_path / "cut", pieces).episode_values["seed"].tolist() == [7, 8, 9]
    convert(path, tmp_path / "whole", npz_layout="whole")
    assert_holds(tmp_path / "whole", [arrays])


def truncate(path):
    path.write_bytes(path.read_bytes()[:-2000])


def replace_camera(make):
    def spoil(path):
        with h5py.File(path, "a") as file:
            del file["obs/agentview_rgb"]
            make(file, "obs/agentview_rgb")

    return spoil


def half_written(file, name):
    file.create_dataset(name, (20, 16, 24, 3), "u1", chunks=(1, 16, 24, 3))[:10] = 1


SPOILED = {
    "truncated file": truncate,
    "signature not found": lambda path: path.write_text("<html>Not found</html>"),
    "only a Git LFS pointer": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "has 12 rows, but actions has 20": replace_camera(lambda file, name: file.update({name: camera(12)})),
    r"\(8, 16, 3\) where others have": replace_camera(lambda file, name: file.update({name: camera(20, 8)})),
    "was not written to its end": replace_camera(half_written),
    "is a link to something": replace_camera(
        lambda f, name: f.update({name: h5py.ExternalLink("gone", "/")})
    ),
    "a loop of links": replace_camera(lambda file, name: file.update({name: file["obs"]})),
    "above the limit": replace_camera(lambda f, name: f.create_dataset(name, (20, 10**5, 10**5), "u1")),
}


@pytest.mark.parametrize("cause", SPOILED)
def test_a_spoiled_file_is_named_and_can_be_skipped(tmp_path, cause):
    episodes = [demo(20) for _ in range(3)]
    paths = [write(tmp_path / f"task/episode_{n}.hdf5", arrays) for n, arrays in enumerate(episodes)]
    SPOILED[cause](paths[1])
    with pytest.raises(ShardError, match=rf"episode_1\.hdf5.*{cause}"):
        convert(tmp_path / "task", tmp_path / "dest")
    convert(tmp_path / "task", tmp_path / "dest", skip_bad_frames=True)
    assert_holds(tmp_path / "dest", episodes[::2])


def test_a_damaged_chunk_is_named(tmp_path):
    path = write(tmp_path / "take.h5", demo(20), compression="gzip")
    with h5py.File(path) as file:
        offset = file["actions"].id.get_chunk_info(0).byte_offset
    datasets.flip_byte(path, offset + 50)
    with pytest.raises(ShardError, match=r"take\.h5: actions, from row 0, cannot be read"):
        convert(path, tmp_path / "dest")


def test_a_lone_file_of_unequal_arrays_converts_once_fields_choose(tmp_path):
    arrays = {"action": random.normal(size=(50, 2)), "qpos": np.ones((45, 2))}
    with pytest.raises(ShardError, match=r"qpos has 45 rows, but action has 50.*--fields"):
        convert(path := write(tmp_path / "take.h5", arrays), tmp_path / "dest")
    convert(path, tmp_path / "dest", fields=["action"])
    assert_holds(tmp_path / "dest", [{"action": arrays["action"]}])


@pytest.mark.parametrize("steps", [10**8, 10**12])
def test_a_tiny_file_that_claims_to_be_huge(tmp_path, steps):
    with h5py.File(tmp_path / "take.h5", "w") as file:
        for name in ("qpos", "done"):
            file.create_dataset(name, (steps, 1), "f4", chunks=(1000, 1))[0] = 1
    with pytest.raises(ShardError, match=r"take\.h5: \w+ was not written"):
        convert(tmp_path / "take.h5", tmp_path / "dest")


def test_a_long_episode_is_read_in_blocks(tmp_path):
    path = write(tmp_path / "take.h5", {"rgb": np.ones((200, 240, 320, 3), "u1")})
    (split,) = find_splits(path)
    tracemalloc.start()
    count = sum(frame["rgb"].all() for _, frame in split.frames.part(split.episodes).frames())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 200
    assert peak < path.stat().st_size / 5


def test_an_npz_dataset_with_a_stray_hdf5_file_stays_one(source):
    write(source / "embeddings.h5", demo(5))
    assert "rgb_static" in [field.name for field in find_splits(source)[0].frames.fields]


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "take.h5", demo(5))
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ShardError, match=r"pip install .*\[hdf5\]"):
        convert(path, tmp_path / "dest")


@pytest.mark.parametrize(
    ("valid", "expected"),
    [([2, 3], {"train": [0, 1], "valid": [2, 3]}), ([0, 1, 2, 3], {"train": [0, 1, 2, 3]})],
)
def test_no_demonstration_is_both_trained_and_validated_on(tmp_path, valid, expected):
    demos = {number: demo(5 + number) for number in range(4)}
    names = np.array([f"demo_{number}" for number in demos], "S")
    path = write(
        write_demos(tmp_path / "demos.hdf5", demos), {"mask/train": names, "mask/valid": names[valid]}
    )
    reports = convert(path, tmp_path / "dest")
    assert len(reports) == len(expected)
    for name, numbers in expected.items():
        assert_holds(tmp_path / "dest" / name, [demos[number] for number in numbers])
    assert f"{len(valid)} episodes under both train and valid: demo_{valid[0]}" in " ".join(reports[0].notes)
