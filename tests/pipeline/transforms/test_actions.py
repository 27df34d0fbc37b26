"""Actions relative to the state."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from playshards import WindowDataset, WindowLoader, WindowStream, process_actions
from playshards import transforms as t

JOINTS = t.RelativeToState(["elbow", "shoulder"])
KINDS = ["quaternion_xyzw", "quaternion_wxyz", "rotation_vector"] + [
    f"euler_{axes}" for axes in ("xyz", "XYZ", "zyx", "ZYX", "yxz", "XZY")
]


def chunks(folder, transforms, steps=range(8), **keywords):
    offsets = {"state_obs": [-1, 0], "actions": steps}
    return WindowDataset(
        folder, min_window_size=1, max_window_size=1, offsets=offsets, transforms=transforms, **keywords
    )


@pytest.mark.parametrize(
    "transforms",
    [
        {"actions": JOINTS},
        {"action": t.RelativeToState([0, 1], state_columns=[0, 2]), "state_obs": t.NormalizeMinMax()},
        {"actions": t.Compose([lambda pair: pair[0], JOINTS, torch.clone])},
    ],
)
def test_chunks_are_relative_to_the_state_at_the_start(arm, arm_episodes, transforms, first_batch_on_meta):
    dataset, episode = chunks(arm, transforms, range(2, 8), episodes=[0]), arm_episodes[0]
    for batch in WindowLoader(WindowStream(dataset), 32):
        start = batch["idx"].numpy()
        expected = episode["action"][np.minimum(start[:, None] + np.arange(2, 8), 89)]
        expected[..., :2] -= episode["observation.state"][start][:, None, [0, 2]]
        assert np.array_equal(batch["actions"], expected)
    whole = process_actions(episode, dataset.observation_space, dataset.transforms)["actions"]
    assert torch.equal(whole[2:8], dataset[0]["actions"])
    assert first_batch_on_meta(dataset)["actions"].is_meta


def test_a_callable_gets_the_state_whatever_it_is_called(arm, arm_episodes):
    found = chunks(arm, {"actions": lambda pair: pair[1]})[5]["actions"]
    assert np.array_equal(found, arm_episodes[0]["observation.state"][5:13])


def test_the_inverse_gives_the_stored_actions(arm, arm_episodes):
    dataset = chunks(arm, {"actions": t.Compose([JOINTS, t.NormalizeVector(fit="windows", per_step=True)])})
    undo, (state, stored) = dataset.transforms["actions"].inverse, arm_episodes[0].values()
    predicted = torch.stack([dataset[start]["actions"] for start in (3, 20)])
    expected = np.stack([stored[3:11], stored[20:28]])
    for states in (state[[3, 20]], torch.from_numpy(state[[3, 20], None])):
        assert undo(predicted, states).numpy() == pytest.approx(expected, abs=1e-5)
    assert undo(predicted[0, :2].numpy(), state[3].tolist()) == pytest.approx(stored[3:5], abs=1e-5)
    with pytest.raises(ValueError, match="needs the state"):
        undo(predicted)
    with pytest.raises(ValueError, match="steps and columns"):
        undo(predicted[0, 0], state[3])


def written(kind, rotations):
    if kind.startswith("quaternion"):
        return rotations.as_quat(canonical=True, scalar_first=kind.endswith("wxyz"))
    return rotations.as_rotvec() if kind == "rotation_vector" else rotations.as_euler(kind[-3:])


@pytest.mark.parametrize(("kind", "state_kind"), [*zip(KINDS, KINDS), ("rotation_vector", "quaternion_wxyz")])
def test_poses_agree_with_scipy(kind, state_kind):
    random = np.random.default_rng(0)
    actions, state, expected = [], [], []
    for _ in ("left", "right"):
        frame = Rotation.from_quat(random.normal(size=4))
        turns = Rotation.concatenate([frame, Rotation.from_quat(random.normal(size=(200, 4)))])
        origin, places = random.normal(size=3), random.normal(size=(201, 3))
        actions += [places, written(kind, turns)]
        state += [origin, written(state_kind, frame)]
        expected += [frame.inv().apply(places - origin), written(kind, frame.inv() * turns)]
    gripper = random.normal(size=(201, 1))
    actions, state, expected = (
        np.hstack([gripper, *actions]),
        np.hstack(state),
        np.hstack([gripper, *expected]),
    )
    relative = t.RelativeToState(range(1, actions.shape[1]), kind, range(len(state)), state_kind)
    found = relative((actions, state)).numpy()
    assert found == pytest.approx(expected, abs=1e-5)
    back = relative.inverse(expected, state)
    if kind.startswith("quaternion"):  # either sign is the same rotation
        back, actions = np.abs(back), np.abs(actions)
    assert back == pytest.approx(actions, abs=1e-9)


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (
            {"actions": t.RelativeToState([0, 1])},
            "column 1 is 'elbow' in the action but 'gripper' in the state",
        ),
        ({"actions": t.RelativeToState(["wrist"])}, "'wrist' in the action, whose names are: shoulder"),
        ({"actions": t.RelativeToState(["elbow"], state_columns=["knee"])}, "'knee' in the state"),
        ({"actions": t.RelativeToState([3])}, "column 3, but the action has 3"),
        ({"actions": t.RelativeToState([0], state_columns=[4])}, "column 4, but the state has 4"),
        ({"state_obs": JOINTS}, 'belongs under "actions"'),
        ({"actions": t.NormalizeVector(), "action": JOINTS}, "before any normaliser"),
    ],
)
def test_a_state_that_does_not_match_is_refused_on_opening(arm, transforms, message):
    with pytest.raises(ValueError, match=message):
        chunks(arm, transforms)


@pytest.mark.parametrize(
    "arguments",
    [
        ([],),
        ([-1],),
        ([True, False],),
        ([1, 1],),
        (range(6), "euler"),
        (range(6), "quaternion_xyzw"),
        ([0, 1], None, [0]),
    ],
)
def test_bad_columns_are_refused(arguments):
    with pytest.raises(ValueError, match=r"column|rotation"):
        t.RelativeToState(*arguments)
