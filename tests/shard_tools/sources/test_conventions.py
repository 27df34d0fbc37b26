"""Names mean the same in every format; what was chosen is printed, can be overridden, and is remembered."""

import io
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from playshards import ShardError, Split, WindowDataset, convert, verify
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.field_roles import default_obs_space
from playshards.shard_tools.sources.table import find_splits
from tests import datasets

h5py = pytest.importorskip("h5py")

CAMERA, VECTOR = ("u1", (48, 64, 3)), ("f4", (7,))
RED = np.zeros((16, 16, 3), "u1") + np.array([220, 0, 0], "u1")
STEPS = np.arange(40.0)[:, None].repeat(3, 1)


def write(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".zarr":
        root = pytest.importorskip("zarr").open_group(str(path), mode="w")
        for name, array in {"meta/episode_ends": [40], **{f"data/{n}": a for n, a in arrays.items()}}.items():
            root[name] = np.asarray(array)
    else:
        with h5py.File(path, "w") as file:
            file.update({n: a.astype("S") if a.dtype.kind == "U" else a for n, a in arrays.items()})
    return path


def jpegs(picture):
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG")
    return np.tile(np.frombuffer(file.getvalue(), "u1"), (40, 1))


def colour(folder, camera):
    return "RGB"[Split(folder).read(camera, 0)[8, 8].argmax()]


@pytest.mark.parametrize(
    ("cameras", "state", "action", "others"),
    [
        (["observation.images.top"], ["observation.state"], "action", ["timestamp"]),
        (["observation/image_0"], ["observation/state"], "action", ["language_embedding"]),
        (["observations/images/top"], ["observations/qpos"], "action", ["observations/qvel"]),
        ([], ["obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"], "actions", ["states"]),
        ([], ["states"], "actions", ["joint_torques"]),
        ({"img": ("f4", (96, 96, 3))}, ["state"], "action", ["n_contacts"]),
        ({"pixels": ("u1", (84, 84))}, ["obs/joint_pos"], "acts", ["next_obs/joint_pos"]),
        ([], ["observations"], "actions", ["next_observations"]),
        ([], ["puppet/joint_position"], "master/joint_position", ["puppet/end_effector"]),
        ([], ["arm/follower/qpos"], "action", ["leader/qpos", "target/qpos", "obs/next/qpos"]),
        (["segway_camera", "nextage_rgb"], [], "joint_action/vector", ["joint_action/left_arm"]),
    ],
)
def test_the_default_obs_space_knows_the_usual_names(cameras, state, action, others):
    kinds = cameras if isinstance(cameras, dict) else dict.fromkeys(cameras, CAMERA)
    kinds = kinds | dict.fromkeys([*others, *state, action], VECTOR)
    kinds |= {"camera_matrices": ("f4", (2, 3, 3)), "camera_points": ("f4", (48, 64, 3))}
    unfit = [
        "next_obs/top_image",
        "next_obs/top_depth",
        "next.image",
        "obs/top_segmentation_class",
        "rgb_mask",
        "obs/handMask",
        "nextImage",
    ]
    kinds |= dict.fromkeys([*unfit, "obs/Segmentation", "observation.images.top_seg"], CAMERA)
    fields = {name: Field(name, np.dtype(dtype), shape) for name, (dtype, shape) in kinds.items()}
    expected = {"rgb_obs": list(cameras), "depth_obs": [], "state_obs": state, "actions": [action]}
    assert default_obs_space(fields) == expected


def test_depth_is_known_in_capitals_too():
    fields = {"Depth_front": Field("Depth_front", np.dtype("u1"), (48, 64, 1))}
    assert [default_obs_space(fields)[group] for group in ("rgb_obs", "depth_obs")] == [[], ["Depth_front"]]


@pytest.mark.parametrize("suffix", [".npz", ".h5", ".zarr"])
def test_splits_and_sentences_have_the_same_names_in_every_format(tmp_path, suffix):
    spelt = np.tile(np.frombuffer(b"as bytes".ljust(32, b"\0"), "u1"), (40, 1))
    texts = {"natural_language_instruction": np.array(["lift"] * 40), "text": spelt}
    for name in ("train", "evaluation"):
        write(tmp_path / name / f"a{suffix}", {"actions": STEPS, "note": np.repeat(["x", "y"], 20), **texts})
    assert sorted(split.subfolder for split in find_splits(tmp_path)) == ["evaluation", "train"]
    for name, expected in {None: ["lift"], "note": ["x", "y"], "text": ["as bytes"]}.items():
        split = find_splits(tmp_path, choices={"sentences": name})[0]
        assert split.annotations["lang_annotations"].sentences.texts == expected
    assert not find_splits(tmp_path, choices={"sentences": ""})[0].annotations
    with pytest.raises(ShardError, match="--sentences names 'words'"):
        find_splits(tmp_path, choices={"sentences": "words"})


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize(
    "pattern", ["{name}_{n}", "{name}{n}", "{name}/{n}", "{name}/demo_{n}", "ep{n}_{name}"]
)
def test_numbered_arrays_are_episodes(tmp_path, suffix, pattern):
    arrays = {
        pattern.format(name=a, n=n): STEPS[: 20 + n] + n for a in ("actions", "states") for n in (0, 10, 2)
    }
    source = write(tmp_path / f"demos{suffix}", {**arrays, "gravity": np.array([0, 0, -9.8])})
    convert(source, tmp_path / "out")
    split = Split(tmp_path / "out")
    assert (list(split.fields), split.episodes.tolist()) == (
        ["actions", "states"],
        [[0, 19], [20, 41], [42, 71]],
    )
    assert split.read("actions", split.episodes[:, 0])[:, 0].tolist() == [0, 2, 10]
    assert verify(tmp_path / "out", source) == []


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize("names", ["image_0 image_1 actions", "action_0 action_1 obs_0 obs_1 reward"])
def test_numbered_cameras_and_robots_are_no_episodes(tmp_path, suffix, names):
    (split,) = find_splits(write(tmp_path / f"a{suffix}", dict.fromkeys(names.split(), STEPS)))
    assert (len(split.episodes), len(split.frames.fields)) == (1, len(names.split()))


@pytest.mark.parametrize(
    ("camera", "beside", "from_opencv"),
    [
        ("observation/head_camera/rgb", "joint_action/vector", True),  # RoboTwin
        ("observations/images/top", "action", True),  # ALOHA
        ("episode_0/observations", "episode_0/actions", False),  # Minari
        ("episode_0/observations/images/top", "episode_0/actions", False),
    ],
)
def test_the_layout_decides_the_channel_order_and_a_flag_overrides_it(tmp_path, camera, beside, from_opencv):
    files = jpegs(RED[..., ::-1] if from_opencv else RED)
    flags = [] if from_opencv else ["episode_0/terminations", "episode_0/truncations"]
    source = write(
        tmp_path / "a.h5", {camera: files, beside: STEPS, **dict.fromkeys(flags, np.zeros(40, bool))}
    )
    name = camera.removeprefix("episode_0/")
    (report,) = convert(source, tmp_path / "usual")
    assert colour(tmp_path / "usual", name) == "R"
    assert f"{name} ({'BGR' if from_opencv else 'RGB'}" in report.chosen[0]
    convert(source, tmp_path / "other", channels={name: "rgb" if from_opencv else "bgr"})
    assert colour(tmp_path / "other", name) == "B"
    assert files[0].tobytes() in (tmp_path / "other/shard-000000.tar").read_bytes()
    assert verify(tmp_path / "other", source) == []


def robomimic(path):
    cameras = dict.fromkeys(["obs/top_image", "obs/side_image", "next_obs/top_image"], np.stack([RED] * 40))
    return write(path, {"torque": STEPS, "obs/hand": STEPS + 1, "obs/arm": STEPS + 2, **cameras})


def test_choices_are_printed_overridden_and_remembered(tmp_path, command):
    source, dest = robomimic(tmp_path / "a.h5"), tmp_path / "out"
    for output in (command("convert", source, dest, "--jobs", 1), command("info", dest)):
        assert "cameras: obs/side_image (RGB), obs/top_image (RGB); not chosen: next_obs/top_image" in output
        assert all(f"{role}: none" in output for role in ("state", "action", "sentences"))
        assert "episodes: one for each file" in output
    shard = datasets.stamps(dest)[dest / "shard-000000.tar"]
    flags = ["--cameras", "obs/top_image", "--state", "obs/hand,obs/arm", "--action", "torque"]
    command("convert", source, dest, "--jobs", 1, *flags)
    assert "state: obs/hand + obs/arm" in command("convert", source, dest, "--jobs", 1)
    assert datasets.stamps(dest)[dest / "shard-000000.tar"] == shard
    window = WindowDataset(dest)[3, 16]
    assert list(window["rgb_obs"]) == ["obs/top_image"]
    assert (window["robot_obs"][0].tolist(), window["actions"][0].tolist()) == ([4] * 3 + [5] * 3, [3] * 3)
    assert json.loads(command("info", dest, "--json"))["obs_space"]["actions"] == ["torque"]


def test_appended_arrays_get_the_datasets_channel_order(tmp_path):
    for number in (0, 1):
        source = write(tmp_path / f"{number}.npz", {"actions": STEPS + number, "image": np.stack([RED] * 40)})
        convert(source, tmp_path / "out", **({"append": True} if number else {"channels": {"image": "bgr"}}))
    assert Split(tmp_path / "out").read("image", [0, 79])[:, 0, 0].tolist() == [[0, 0, 220]] * 2


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"state": ["qpos"]}, "--state names 'qpos', but the fields"),
        ({"cameras": ["torque"]}, "not a picture"),
        ({"channels": {"torque": "bgr"}}, "not a picture in colour"),
        ({"channels": {"obs/top_image": "yuv"}}, "'rgb' or 'bgr'"),
        ({"episodes": [1]}, "episode"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(tmp_path, choice, message):
    with pytest.raises((ShardError, ValueError), match=message):
        convert(robomimic(tmp_path / "a.h5"), tmp_path / "out", **choice)
    assert not (tmp_path / "out").exists()


def test_a_dataset_without_recorded_choices_gets_todays_inputs(tmp_path):
    convert(source := robomimic(tmp_path / "a.h5"), dest := tmp_path / "out")
    (dest / "manifest.json").write_bytes(replace(Split(dest).manifest, choices={}).to_bytes())
    assert WindowDataset(dest).observation_space["rgb_obs"] == ["obs/side_image", "obs/top_image"]
    convert(source, dest, cameras=["obs/top_image"])
    assert WindowDataset(dest).observation_space["rgb_obs"] == ["obs/top_image"]


@pytest.mark.parametrize("suffix", [".h5", ".zarr"])
def test_a_store_of_statistics_is_left_out_and_named(tmp_path, suffix):
    write(tmp_path / f"demo{suffix}", {"actions": STEPS})
    if suffix == ".h5":
        write(tmp_path / "stats.h5", {"actions": np.zeros(3), "bounds": np.ones((2, 3))})
    else:
        pytest.importorskip("zarr").open_group(str(tmp_path / "stats.zarr"), mode="w")["mean"] = np.ones(3)
    (split,) = find_splits(tmp_path)
    assert (len(split.episodes), split.bad_files) == (1, [])
    assert f"not carried over: stats{suffix}" in split.notes[-1]


@pytest.mark.parametrize("stored", ["arrays", "files"])
def test_cameras_of_two_sizes_convert_once_they_are_resized(tmp_path, stored):
    for number, picture in enumerate([RED, RED.repeat(2, 1)]):
        camera = jpegs(picture) if stored == "files" else np.stack([picture] * 40)
        write(tmp_path / f"in/ep_{number}.h5", {"actions": STEPS, "image": camera})
    with pytest.raises(ShardError, match="--resize image=HxW"):
        convert(tmp_path / "in", tmp_path / "out")
    for size in [(12, 12), (16, 32)]:
        convert(tmp_path / "in", dest := tmp_path / str(size), resize={"image": size})
        assert np.abs(Split(dest).read("image", range(80)) - RED[0, 0].astype(int)).max() < 4
        assert verify(dest, tmp_path / "in") == []


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
def test_floats_of_several_widths_are_stored_in_the_widest(tmp_path, suffix):
    episodes = [STEPS.astype("f4") / 3, STEPS / 3, STEPS.astype("f4") / 7]
    for number, actions in enumerate(episodes):
        write(tmp_path / f"source/episode_{number}{suffix}", {"action": actions})
    convert(tmp_path / "source", tmp_path / "dest")
    found = Split(tmp_path / "dest").read("action", range(120))
    np.testing.assert_array_equal(found, np.concatenate(episodes), strict=True)
