"""Requests that were ignored, values that were altered, and neighbours' conventions that were missed."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, default_collate

from playshards import ShardError, ShardWriter, WindowDataset, WindowLoader, WindowStream, pipeline
from playshards import transforms as t
from playshards.calvin import ShardDataset
from tests.datasets import OBS_SPACE, STATE_ONLY, assert_same

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning:playshards", "error::UserWarning:tests", "ignore:episodes .* are too short"
)

SHORT = {"min_window_size": 4, "max_window_size": 6}


def written(folder, **fields):
    """One episode of twelve frames."""
    fields = {"robot_obs": np.zeros((12, 3)), "actions": np.zeros((12, 2)), **fields}
    ShardWriter(folder).add_episode(
        {name: np.asarray(rows[n]) for name, rows in fields.items()} for n in range(12)
    )
    return folder


def space(**groups):
    return {"actions": ["actions"], **groups}


def test_a_transform_under_the_action_fields_name_gets_the_tensor(shards):
    plain = WindowDataset(shards / "training", STATE_ONLY)[3, 20]["actions"]
    both = {"actions": lambda pair: pair[0] * 2, "rel_actions": lambda actions: actions.neg()}
    for transforms, factor in (({"rel_actions": both["rel_actions"]}, -1), (both, -2)):
        dataset = WindowDataset(shards / "training", STATE_ONLY, transforms=transforms)
        assert torch.equal(dataset[3, 20]["actions"], plain * factor)
        episode = {name: dataset.split.read(name, range(5203, 5223)) for name in ("rel_actions", "robot_obs")}
        processed = pipeline.process_actions(episode, STATE_ONLY, transforms)["actions"]
        assert torch.equal(processed, plain[:20] * factor)


@pytest.mark.parametrize("field", ["rel_actions", "actions"])
def test_actions_are_normalised_with_their_own_statistics(shards, field):
    folder = shards / "training"
    obs_space = {**STATE_ONLY, "actions": [field]}
    keywords = {
        "min_window_size": 20,
        "max_window_size": 20,
        "offsets": {"actions": range(32)},
        "episodes": [1],
    }
    windows = default_collate(list(WindowDataset(folder, obs_space, **keywords)))
    real = windows["actions"][windows["mask"]["actions"]]
    mean = real.mean(0)
    std = real.std(0, unbiased=False)
    for transforms in (
        {"actions": t.NormalizeVector(mean.tolist(), std.tolist())},
        {"actions": t.NormalizeVector()},
        {"actions": t.Compose([t.NormalizeVector(), torch.clone])},
        t.build_transforms({"actions": [{"_target_": "NormalizeVector"}]}),
    ):
        # The padding too: undoing the normalisation must give "hold still".
        found = WindowDataset(folder, obs_space, transforms=transforms, **keywords)[-1]["actions"]
        torch.testing.assert_close(found, (windows["actions"][-1] - mean) / std)


def test_state_and_actions_of_one_width(tmp_path):
    folder = written(tmp_path, robot_obs=np.zeros((12, 14)), actions=np.full((12, 14), 5.0))
    dataset = WindowDataset(folder, transforms={"actions": t.NormalizeVector(1.0, 2.0)}, **SHORT)
    assert torch.equal(dataset[0]["actions"], torch.full((6, 14), 2.0))


def test_a_groups_fields_get_its_transform_unless_they_have_their_own(shards):
    transforms = dict.fromkeys(("rgb_obs", "depth_obs", "state_obs"), lambda x: x.float() + 1)
    transforms["rgb_gripper"] = lambda x: x.float() + 2
    plain, found = (
        WindowDataset(shards / "validation", OBS_SPACE, transforms=x)[0] for x in ({}, transforms)
    )
    expected = {
        "rgb_static": plain["rgb_obs"]["rgb_static"] + 1.0,
        "rgb_gripper": plain["rgb_obs"]["rgb_gripper"] + 2.0,
    }
    assert_same(found["rgb_obs"], expected)
    assert_same(found["depth_obs"]["depth_static"], plain["depth_obs"]["depth_static"] + 1)
    assert_same(found["robot_obs"], plain["robot_obs"] + 1)
    assert_same(pipeline.process_rgb(plain["rgb_obs"], OBS_SPACE, transforms)["rgb_obs"], expected)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"transforms": {"rgb_statc": abs}}, "'rgb_statc'.* rgb_static"),
        ({"transforms": {"train": {}, "val": {}}}, "'train'"),
        ({"proprio_state": {"keep_indexes": [[0, 7]]}}, "'keep_indexes'.* keep_indices"),
        ({"proprio_state": {"normalize_robot_orientation": False}}, "robot_orientation_idx"),
        ({"skip_frames": 2}, 'skip_frames.*key="lang"'),
        ({"pretrain": True}, 'pretrain.*key="lang"'),
        ({"aux_lang_loss_window": 8}, 'aux_lang_loss_window.*key="lang"'),
        ({"pad": False, "pad_with": "zeros"}, "pad_with"),
        ({"pad": False, "offsets": {"rgb_obs": ["window", 40]}}, "pad=False"),
        ({"offsets": {"robot_obs": [0], "state_obs": [1]}}, "state_obs"),
        ({"obs_space": {**STATE_ONLY, "language": ["lang_other"]}}, "lang_folder"),
    ],
)
def test_what_can_have_no_effect_is_refused(shards, keywords, message):
    with pytest.raises(ValueError, match=message):
        WindowDataset(shards / "training", **keywords)


def test_calvins_stock_configurations_work_only_on_its_own_data(shards, tmp_path):
    cameras = [f"{kind}_{place}" for kind in ("rgb", "depth") for place in ("static", "gripper", "tactile")]
    transforms = dict.fromkeys([*cameras, "robot_obs", "scene_obs", "language"], abs)
    none = {"n_state_obs": 0, "keep_indices": [[0, 0]], "robot_orientation_idx": [3, 6]}
    none |= {"normalize": False, "normalize_robot_orientation": False}
    more = {"skip_frames": 2, "aux_lang_loss_window": 8}
    for key, count in (("vis", 682), ("lang", 37)):
        dataset = ShardDataset(shards / "training", OBS_SPACE, none, key, "lang_other", 2, transforms, **more)
        assert (len(dataset), dataset[0]["robot_obs"].shape) == (count, (32, 0))
    ShardWriter(tmp_path).add_episode([{"state": np.zeros(2), "action": np.zeros(2)}] * 3)
    with pytest.raises(ValueError, match=r"'robot_obs'.* state"):
        WindowDataset(tmp_path, transforms={"robot_obs": abs})


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda folder: WindowDataset(folder, transforms={"rgb_static": [t.Resize(4)]}), TypeError),
        (lambda folder: WindowDataset(folder, resident_bytes=-1), ValueError),
        (lambda folder: ShardDataset(folder, save_format="hdf5"), ValueError),
        (lambda folder: t.RandomShiftsAug(-1), ValueError),
        (lambda folder: t.Resize([4, 4, 4]), ValueError),
        (lambda folder: t.RelativeActions(0, 1), ValueError),
        (lambda folder: t.NormalizeVector([0, 0], [1, 1])(torch.ones(5, 1)), ValueError),
    ],
)
def test_what_cannot_work_is_refused(shards, make, error):
    with pytest.raises(error):
        make(shards / "training")


@pytest.mark.parametrize(("black", "white"), [(0, 1), (-1, 1)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_float_camera_is_never_black(tmp_path, dtype, black, white):
    pixels = np.random.default_rng(0).integers(256, size=(12, 5, 7, 3), dtype=np.uint8)
    pixels[:6] //= 200  # dark frames say nothing about the scale
    scaled = (black + pixels / 255 * (white - black)).astype(dtype)
    obs_space = space(rgb_obs=["scaled", "bytes"])
    dataset = WindowDataset(
        written(tmp_path, scaled=scaled, bytes=pixels + (pixels > 1) * dtype(0.5)), obs_space, **SHORT
    )
    expected = torch.from_numpy(pixels).movedim(3, 1)
    for start in (0, 5):
        assert_same(
            dataset[start, 6]["rgb_obs"], dict.fromkeys(obs_space["rgb_obs"], expected[start : start + 6])
        )
    processed = pipeline.process_rgb({"scaled": scaled[8]}, space(rgb_obs=["scaled"]), {})
    assert_same(processed["rgb_obs"]["scaled"], expected[8:9])


@pytest.mark.parametrize(
    ("group", "values"),
    [
        ("state_obs", 1_700_000_000_000 + np.arange(12)),
        ("state_obs", 1.7e9 + np.arange(12) / 30),
        ("actions", np.full((12, 2), -(2**24) - 1, np.int32)),
        ("depth_obs", np.full((12, 4, 4), 2**24 + 1, np.int32)),
    ],
)
def test_a_cast_that_loses_whole_numbers_warns(tmp_path, group, values):
    folder = written(tmp_path, large=values, small=np.clip(values, 0, 255))
    with pytest.warns(UserWarning, match="'large'.*extra"):
        WindowDataset(folder, space(**{group: ["large"]}))
    WindowDataset(folder, space(**{group: ["small"]}))
    if group == "state_obs":
        with pytest.warns(UserWarning, match="'large'"):
            pipeline.process_state({"large": values[:1]}, space(state_obs=["large"]), {}, {})


def test_a_camera_whose_whole_numbers_are_no_bytes_is_refused(tmp_path):
    folder = written(
        tmp_path, deep=np.full((12, 4, 4, 3), 4095, np.int16), fits=np.full((12, 4, 4, 3), 255, np.int16)
    )
    with pytest.raises(ShardError, match=r"'deep'.*extra"):
        WindowDataset(folder, space(rgb_obs=["deep"]), **SHORT)
    assert WindowDataset(folder, space(rgb_obs=["fits"]), **SHORT)[0]["rgb_obs"]["fits"].min() == 255


def test_a_bright_frame_of_a_signed_camera_is_the_same_picture_outside_the_dataset(tmp_path):
    pixels = np.random.default_rng(0).integers(77, 256, size=(12, 5, 7, 3), dtype=np.uint8)
    pixels[8] = np.maximum(pixels[8], 130)
    scaled = (pixels / 127.5 - 1).astype(np.float32)  # the least is -0.4, and frame 8 could be of 0..1
    dataset = WindowDataset(written(tmp_path, camera=scaled), space(rgb_obs=["camera"]), **SHORT)
    expected = torch.from_numpy(pixels[8:9]).movedim(3, 1)
    assert_same(dataset[8]["rgb_obs"]["camera"][:1], expected)
    for frame in (scaled[8], pixels[8]):
        processed = pipeline.process_rgb({"camera": frame}, dataset.observation_space, dataset.transforms)
        assert_same(processed["rgb_obs"]["camera"], expected)
    assert_same(WindowDataset(tmp_path, dataset.observation_space, **SHORT)[8, 4], dataset[8, 4])
    with pytest.raises(ValueError, match="pixel_ranges"):
        pipeline.process_rgb({"camera": scaled[0] * 5}, space(rgb_obs=["camera"]), {})


@pytest.mark.parametrize("alone", [False, True])
def test_the_process_functions_give_the_datasets_shapes(tmp_path, alone):
    shapes = {
        "rgb_obs": {
            "grey": (8, 9),
            "first": (3, 8, 9),
            "last": (8, 9, 3),
            "one": (8, 9, 1),
            "stack": (9, 12, 12),
        },
        "depth_obs": {"channel": (1, 8, 9), "depth_static": (8, 9), "trailing": (8, 9, 1)},
    }
    random = np.random.default_rng(0)
    fields = {
        n: random.integers(256, size=(12, *s), dtype=np.uint8) for g in shapes.values() for n, s in g.items()
    }
    obs_space = space(**{group: list(names) for group, names in shapes.items()})
    dataset = WindowDataset(written(tmp_path, **fields), obs_space, min_window_size=1, pad=False)
    # Without a vector beside them, one frame or three could be channels.
    for frames in (0, slice(5), slice(2)) if alone else (0, slice(5), slice(3), slice(1)):
        episode = {name: values[frames] for name, values in fields.items()}
        episode |= {} if alone else {"robot_obs": np.zeros((12, 3))[frames]}
        window = dataset[0, frames.stop if frames else 1]
        assert_same(pipeline.process_rgb(episode, obs_space, {})["rgb_obs"], window["rgb_obs"])
        assert_same(pipeline.process_depth(episode, obs_space, {})["depth_obs"], window["depth_obs"])


def test_process_state_gives_a_scalar_field_one_column():
    episode = {"robot_obs": np.zeros((5, 3)), "grip": np.arange(5.0)}
    state = pipeline.process_state(episode, space(state_obs=["robot_obs", "grip"]), {}, {})["robot_obs"]
    assert state[:, 3].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("collate", [default_collate, pipeline.collate])
def test_splits_with_and_without_scenes_share_a_batch(shards, short_shards, collate):
    both = ConcatDataset(
        [WindowDataset(folder, STATE_ONLY) for folder in (shards / "training", short_shards)]
    )
    batches = DataLoader(both, batch_sampler=[[0, -1], [-1, 0]], collate_fn=collate)
    assert [batch["scene"] for batch in batches] == [["scene_B", ""], ["", "scene_B"]]


def test_windows_with_other_keys_are_refused_in_either_order(shards):
    windows = [WindowDataset(shards / "training", obs_space)[0] for obs_space in (STATE_ONLY, OBS_SPACE)]
    for ordered in (windows, windows[::-1]):
        with pytest.raises(ValueError, match="rgb_static"):
            pipeline.collate(ordered)


def test_no_float64_goes_to_mps(shards, monkeypatch):
    to, moved = torch.Tensor.to, []

    def as_on_a_mac(tensor, *target, **keywords):
        if not any(isinstance(place, torch.device) and place.type == "mps" for place in target):
            return to(tensor, *target, **keywords)
        assert tensor.dtype != torch.float64, "MPS has no float64"
        moved.append(tensor.dtype)
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", as_on_a_mac)
    stream = WindowStream(WindowDataset(shards / "validation", OBS_SPACE), None)
    assert_same(*(next(iter(WindowLoader(stream, device=device))) for device in ("mps", "cpu")))
    assert torch.uint8 in moved
