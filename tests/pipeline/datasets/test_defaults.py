"""What a dataset takes from its split's meaning when it is told nothing, and the settings that it refuses."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

from playshards import Goal, ShardWriter, WindowDataset, WindowLoader, convert, exclude
from playshards import transforms as t
from playshards.shard_tools.format.exclusion_table import BLANK_CAMERA
from tests import lerobot_files
from tests.datasets import STATE_ONLY

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CHUNKS = {"rgb_obs": [0], "state_obs": [0], "actions": range(8)}


def recorded(folder, lengths=(20, 20), split=None, **changes):
    """Episodes in which every value is its frame's id. `changes` replace fields, or drop them with None."""
    writer = ShardWriter(folder, split=split)
    for end, length in zip(np.cumsum(lengths), lengths):
        ids = np.arange(end - length, end)
        fields = {
            "camera": np.broadcast_to(ids[:, None, None, None], (length, 6, 6, 3)).astype(np.uint8),
            "robot_obs": ids[:, None] * np.ones(3),
            "scene_obs": ids[:, None] * np.ones(2),
            "actions": ids[:, None] * np.ones(3),
        }
        fields |= {name: change and change(ids) for name, change in changes.items()}
        writer.add_episode({name: values for name, values in fields.items() if values is not None})
    return folder


def test_every_frame_starts_a_sample_when_nothing_depends_on_the_size(tmp_path):
    dataset = WindowDataset(recorded(tmp_path), offsets=CHUNKS)
    assert dataset.episode_lookup.tolist() == list(range(40))
    assert (dataset.min_window_size, dataset.max_window_size) == (1, 1)
    for offsets in (
        {"actions": range(8)},
        {**CHUNKS, "rgb_obs": [Goal(1)]},
        {**CHUNKS, "state_info": "window"},
    ):
        dataset = WindowDataset(tmp_path, offsets=offsets)
        assert (len(dataset), dataset.min_window_size, dataset.max_window_size) == (10, 16, 32)


def test_the_source_decides_whether_windows_hold_the_last_frame(tmp_path, short_shards):
    assert WindowDataset(recorded(tmp_path))[4]["robot_obs"].max() == 19
    assert not WindowDataset(short_shards, episodes=[0]).include_last_frame


def test_episodes_without_a_window_are_named(tmp_path):
    with pytest.warns(UserWarning, match="episodes 1, 3 are too short .* min_window_size=16"):
        assert len(WindowDataset(recorded(tmp_path, (20, 15, 16, 3)))) == 6
    assert len(WindowDataset(tmp_path, episodes=[0, 2])) == 6


@pytest.mark.parametrize("invalid", [999.0, np.nan])
@pytest.mark.parametrize(
    ("keywords", "count"),
    [
        ({}, 10),
        ({"offsets": CHUNKS}, 38),
        ({"offsets": {**CHUNKS, "actions": [2, 3]}}, 34),
        ({"offsets": CHUNKS, "pad_with": "zeros", "relative_actions": True}, 38),
        ({"min_window_size": 1, "max_window_size": 1, "pad": False}, 38),
    ],
)
def test_an_invalid_last_action_is_in_no_window_and_no_statistic(tmp_path, invalid, keywords, count):
    changes = {"actions": lambda ids: np.where(ids % 20 == 19, invalid, ids)[:, None] * np.ones(3)}
    if invalid == 999:  # only RLDS's mark tells it from a real one
        changes["is_last"] = lambda ids: ids % 20 == 19
    dataset = WindowDataset(recorded(tmp_path, **changes), **keywords)
    assert len(dataset) == count
    assert np.max([window["actions"].max() for window in dataset]) == 38
    dataset.transforms = {"actions": t.NormalizeMinMax()}
    assert dataset.transforms["actions"].max == [38] * 3


@pytest.mark.parametrize(
    ("split", "validation"),
    [("val", True), ("test", True), ("valid_unseen", True), ("train", False), ("test_run", False)],
)
def test_the_usual_names_of_held_out_splits_fix_the_sizes(tmp_path, split, validation):
    assert WindowDataset(recorded(tmp_path, split=split)).validation == validation


def test_a_fault_in_state_info_costs_windows_only_if_that_was_asked_for(tmp_path):
    exclude(recorded(tmp_path), [("scene_obs", 0, 19, "NaN")])
    with pytest.warns(UserWarning, match="state_info lacks scene_obs"):
        unasked = WindowDataset(tmp_path, offsets=CHUNKS)
    assert (len(unasked), list(unasked[0]["state_info"])) == (40, ["robot_obs"])
    asked = WindowDataset(tmp_path, {"actions": ["actions"], "state_info": ["scene_obs"]}, offsets=CHUNKS)
    assert asked.episode_lookup.tolist() == list(range(20, 40))
    assert len(WindowDataset(tmp_path, offsets={**CHUNKS, "state_info": [0]})) == 20
    assert WindowDataset(tmp_path, {"actions": ["actions"], "state_info": []})[0]["state_info"] == {}


def test_the_pose_beside_each_action_counts_only_if_a_transform_gets_it(tmp_path):
    exclude(recorded(tmp_path), [("robot_obs", 10, 10, "NaN")])
    dataset = WindowDataset(tmp_path, offsets=CHUNKS, transforms={"actions": t.NormalizeVector()})
    assert len(dataset) == 39
    paired = {"actions": lambda pair: pair[0] - pair[1]}
    assert len(WindowDataset(tmp_path, offsets=CHUNKS, transforms=paired)) == 32
    with pytest.raises(ValueError, match="make a new dataset"):
        dataset.transforms = paired


def test_a_blank_camera_costs_no_windows_where_it_can_be_masked(tmp_path):
    exclude(recorded(tmp_path), [("camera", 0, 19, BLANK_CAMERA), ("camera", 5, 5, "undecodable")])
    dataset = WindowDataset(tmp_path, offsets=CHUNKS, transforms={"robot_obs": t.NormalizeMinMax()})
    assert dataset.episode_lookup.tolist() == list(range(20, 40))
    masking = dataset.with_blank_cameras()
    assert masking.episode_lookup.tolist() == [*range(5), *range(6, 40)]
    assert masking.batch_spec().spec.blank_episodes["camera"].tolist() == [True, False]
    assert (dataset.transforms["robot_obs"].min, masking.transforms["robot_obs"].min) == ([20] * 3, [0] * 3)


def test_weights_of_a_stored_field_go_on_working_but_not_under_a_sampler(tmp_path):
    dataset = WindowDataset(recorded(tmp_path, keep=lambda ids: ids % 2 == 0), offsets=CHUNKS, weights="keep")
    (batch,) = WindowLoader(dataset, 64)
    assert sorted(batch["idx"].tolist()) == list(range(0, 40, 2))
    with pytest.raises(ValueError, match=r"WindowLoader\(windows\)"):
        dataset.__getitems__([0, 1])
    assert len(list(DataLoader(WindowDataset(tmp_path, offsets=CHUNKS), 8))) == 5


def test_an_excluded_weight_draws_nothing(tmp_path):
    exclude(recorded(tmp_path, score=lambda ids: np.where(ids == 3, np.nan, 2.0)), [("score", 3, 3, "NaN")])
    weights = WindowDataset(tmp_path, offsets=CHUNKS, weights="score").window_weights
    assert weights.tolist() == [2, 2, 2, 0] + [2] * 36


def test_a_setting_changes_the_windows_or_cannot_be_assigned(tmp_path):
    dataset = WindowDataset(recorded(tmp_path), holdout=0.5)
    for name in (
        "min_window_size",
        "max_window_size",
        "key",
        "offsets",
        "fps",
        "observation_space",
        "validation",
    ):
        with pytest.raises(AttributeError, match="make a new"):
            setattr(dataset, name, 5)
    with pytest.raises(ValueError, match="pad_with"):
        dataset.pad_with = "zero"
    dataset.relative_actions = True
    assert not dataset[0, 16]["actions"][16:, :2].any()
    dataset.pad = False
    assert len(dataset[0, 17]["actions"]) == 17


def test_another_rate_needs_the_stored_rate_and_the_kind_of_action(tmp_path):
    recorded(tmp_path, robot_obs=None)
    with pytest.raises(ValueError, match="--fps RATE"):
        WindowDataset(tmp_path, fps=10)
    with pytest.raises(ValueError, match="--relative-actions or --absolute-actions"):
        WindowDataset(tmp_path, fps=10, stored_fps=30)
    with pytest.raises(ValueError, match="fps=0 must be"):
        WindowDataset(tmp_path, fps=0, stored_fps=30)
    same = WindowDataset(tmp_path, fps=30, stored_fps=30)
    assert (same.fps, same.identity()) == (30, WindowDataset(tmp_path).identity())
    slower = WindowDataset(tmp_path, fps=10, stored_fps=30, relative_actions=False, offsets=CHUNKS)
    assert slower[0]["actions"][:, 0].tolist() == [0, 3, 6, 9, 12, 15, 18, 18]
    assert slower.identity()["fps"] == 10


def test_statistics_are_those_of_the_resampled_deltas(shards):
    keywords = {"stored_fps": 30, "fps": 7, "offsets": {"state_obs": [0], "actions": range(4)}}
    for normalizer in (t.NormalizeVector(), t.NormalizeMinMax()):
        dataset = WindowDataset(
            shards / "training", STATE_ONLY, transforms={"actions": normalizer}, **keywords
        )
        (batch,) = WindowLoader(dataset, len(dataset))
        actions = batch["actions"][batch["mask"]["actions"]].numpy()
        if isinstance(normalizer, t.NormalizeVector):
            assert np.allclose([actions.mean(0), actions.std(0)], [[0], [1]], atol=1e-4)
        else:
            assert np.allclose([actions.min(0), actions.max(0)], [[-1], [1]], atol=1e-4)


@pytest.mark.parametrize(
    ("names", "grippers"),
    [(["left_gripper", "x", "right_gripper"], [0, 2]), (["dx", "dy", "dz"], []), (["a", "b", "c"], [2])],
)
def test_the_columns_that_hold_are_known_by_their_names(tmp_path, names, grippers):
    source = lerobot_files.spelling(tmp_path / "source", [6])
    lerobot_files.set_columns(source / lerobot_files.ROWS, action=[[1.0, 1.0, 1.0]] * 6)
    features = {"action": {"dtype": "float64", "shape": [3], "names": names}}
    lerobot_files.set_info(source, features=features, robot_type="arm", fps=30)
    convert(source, tmp_path / "shards", jobs=1)
    dataset = WindowDataset(tmp_path / "shards/train", offsets=CHUNKS, fps=10, relative_actions=True)
    assert (dataset.robot_type, dataset.action_names, dataset.fps) == ("arm", names, 10)
    holds = np.isin(range(3), grippers)
    assert dataset[1]["actions"][:2].tolist() == [np.where(holds, 1, 3).tolist(), holds.tolist()]


def test_a_planar_delta_has_no_gripper_unless_a_part_is_named_so(tmp_path):
    recorded(tmp_path, push=lambda ids: np.ones((len(ids), 2)), gripper=lambda ids: np.ones(len(ids)))
    keywords = {"fps": 10, "stored_fps": 20, "relative_actions": True, "offsets": {"actions": [0, 1]}}
    assert WindowDataset(tmp_path, {"actions": ["push"]}, **keywords)[9]["actions"].tolist() == [
        [2, 2],
        [0, 0],
    ]
    in_parts = WindowDataset(tmp_path, {"actions": ["gripper", "push"]}, **keywords)
    assert in_parts[9]["actions"].tolist() == [[1, 2, 2], [1, 0, 0]]
