"""CALVIN's own simulator, driven from a converted shard folder. Needs calvin_env and the samples."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pybullet
import pytest
import torch
from torch.utils.data import default_collate

from playshards.envs import (
    CalvinEnvWrapper,
    RolloutRunner,
    Start,
    ToGymnasium,
    annotated_starts,
    calvin_task_checker,
    egl,
)
from playshards.pipeline import WindowDataset
from playshards.shard_tools import convert

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(importlib.util.find_spec("calvin_env") is None, reason="calvin_env is not installed"),
    pytest.mark.skipif("PLAYSHARDS_SAMPLES" not in os.environ, reason="PLAYSHARDS_SAMPLES is not set"),
    pytest.mark.filterwarnings("ignore:No EGL device matches", "ignore:.*(infinity|not having a spec)"),
]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calvin")
    convert(Path(os.environ["PLAYSHARDS_SAMPLES"]) / "calvin_sim.zip", folder, jobs=2)
    return folder / "validation"


def dataset_of(shards, actions="rel_actions", rgb=(), **options):
    obs_space = {"rgb_obs": list(rgb), "depth_obs": [], "state_obs": ["robot_obs"], "actions": [actions]}
    return WindowDataset(shards, obs_space=obs_space, **options)


def image_error(env, dataset):
    batch = default_collate([dataset[5]])
    image = env.reset(batch["state_info"])["rgb_obs"]["rgb_static"]
    assert image.shape == (1, 1, 3, 200, 200)
    return (image[0, 0].float() - batch["rgb_obs"]["rgb_static"][0, 0]).abs().median()


@pytest.mark.parametrize("form", ["euler", "quaternion"])
def test_absolute_actions_follow_the_recording(shards, form):
    # This window moves through free space. After a collision, CALVIN's replays drift by centimetres.
    dataset = dataset_of(shards.with_name("training"), "actions")
    batch = default_collate([dataset[0, 32]])
    recorded = batch["state_info"]["robot_obs"][0]
    assert (recorded[-1, :3] - recorded[0, :3]).norm() > 0.05
    with CalvinEnvWrapper(dataset, "cpu", use_egl=False, scene="calvin_scene_D") as env:
        # The joints are what is restored: CALVIN records the tool's pose one physics step late.
        joints = env.reset(batch["state_info"])["robot_obs_raw"][7:14]
        torch.testing.assert_close(joints, recorded[0, 7:14], atol=1e-3, rtol=0)
        for action, expected in zip(batch["actions"][0], recorded[1:]):
            if form == "quaternion":
                action = torch.tensor([*action[:3], *pybullet.getQuaternionFromEuler(action[3:6]), action[6]])
            torch.testing.assert_close(
                env.step(action)[0]["robot_obs_raw"][:3], expected[:3], atol=0.002, rtol=0
            )


def test_relative_actions_move_the_tool_by_two_centimetres_a_unit(shards):
    with CalvinEnvWrapper(dataset_of(shards), "cpu", use_egl=False) as env:
        before = env.reset()["robot_obs_raw"]
        for rise in [0.5] * 5 + [0.0] * 15:
            after = env.step(torch.tensor([[[0, 0, rise, 0, 0, 0, -0.3]]]))[0]["robot_obs_raw"]
    np.testing.assert_allclose(after[:3] - before[:3], [0, 0, 0.05], atol=0.005)
    assert after[14] == -1 and after[6] < 0.01


def test_without_an_egl_driver_the_cpu_renders_only_when_asked_to(shards, no_egl_driver):
    dataset = dataset_of(shards, rgb=["rgb_static"])
    with pytest.raises(RuntimeError, match="use_egl=False"):
        CalvinEnvWrapper(dataset, "cpu", use_egl=True)
    with pytest.raises(RuntimeError, match="made through EGL"):
        CalvinEnvWrapper(dataset, "cpu")
    with CalvinEnvWrapper(dataset, "cpu", use_egl=False) as env:
        assert not env.use_egl and image_error(env, dataset) < 25


def test_with_egl_a_reset_shows_the_recorded_image(shards):
    if problem := egl.egl_problem():
        pytest.skip(f"EGL cannot render here: {problem}")
    dataset = dataset_of(shards, rgb=["rgb_static"])
    with CalvinEnvWrapper(dataset, "cpu") as env:
        assert env.use_egl and image_error(env, dataset) <= 1


def test_scene_is_passed_on_and_seeds_take_effect(shards):
    with CalvinEnvWrapper(dataset_of(shards), "cpu", use_egl=False, scene="calvin_scene_B") as env:
        assert "table_B" in str(env.scene.fixed_objects[0].file)
        adapter, scenes = ToGymnasium(env), []
        for seed in (1, 2, 1):
            assert adapter.reset(seed=seed)[0] in adapter.observation_space
            scenes.append(env.unwrapped.get_obs()["scene_obs"][6:9])
    assert np.allclose(scenes[0], scenes[2], atol=1e-3) and not np.allclose(scenes[0], scenes[1], atol=1e-3)


def test_data_from_our_table_is_not_run_in_calvins(played):
    with pytest.raises(ValueError, match="recorded on PlayTableEnv"):
        CalvinEnvWrapper(dataset_of(played / "shards" / "training"), "cpu", use_egl=False)


def test_the_simulator_shows_the_scene_of_the_datasets_windows(shards):
    dataset = dataset_of(shards.with_name("training"), scenes=["calvin_scene_B"])
    with CalvinEnvWrapper(dataset, "cpu", use_egl=False) as env:
        assert "table_B" in str(env.scene.fixed_objects[0].file)


def test_a_second_simulator_with_cameras_is_refused(shards):
    dataset = dataset_of(shards, rgb=["rgb_static"])
    with CalvinEnvWrapper(dataset, "cpu", use_egl=False) as first:
        with pytest.raises(RuntimeError, match="Another PyBullet simulator"):
            CalvinEnvWrapper(dataset, "cpu", use_egl=False)
        assert image_error(first, dataset) < 25


class PressButton:
    """Closes the gripper, moves over scene D's button and pushes down."""

    def __init__(self, relative):
        self.relative = relative

    def reset(self):
        self.target, self.steps = None, 0

    def step(self, obs, goal):
        pose = obs["robot_obs_raw"][:6].numpy()
        self.target = pose.copy() if self.target is None else self.target
        self.steps += 1
        waypoint = [-0.12, -0.12, 0.56 if self.steps < 30 else 0.46]
        move = np.clip(waypoint - self.target[:3], -0.015, 0.015)
        self.target[:3] += move
        return torch.tensor([*move / 0.02, 0, 0, 0, -1] if self.relative else [*self.target, -1])


@pytest.mark.parametrize(("actions", "processes"), [("rel_actions", 2), ("actions", 0)])
def test_rollouts_are_judged_by_calvins_task_checker(shards, actions, processes):
    dataset = dataset_of(shards, actions, key="lang")
    first = annotated_starts(dataset)[0]
    scene_obs = first.scene_obs.copy()
    scene_obs[5] = 0
    starts = [
        Start(task, first.robot_obs, scene_obs) for task in ("turn_on_led", "open_drawer", "turn_on_led")
    ]

    def make_env():
        return CalvinEnvWrapper(dataset, "cpu", use_egl=False)

    with RolloutRunner(make_env, calvin_task_checker(dataset), processes=processes) as runner:
        episodes = runner.run(PressButton(dataset.relative_actions), starts, max_steps=60)["episodes"]
    assert [each["success"] for each in episodes] == [True, False, True]
    assert episodes[0]["steps"] == episodes[2]["steps"]
    with pytest.raises(ValueError, match="no task 'juggle'"):
        calvin_task_checker(dataset)({}, {}, "juggle")


def test_the_scene_is_the_one_asked_for_on_any_calvin_env(shards):
    with CalvinEnvWrapper(dataset_of(shards), "cpu", use_egl=False, scene="calvin_scene_B") as env:
        assert "table_B" in str(env.scene.fixed_objects[0].file)
    with pytest.raises(ValueError, match=r"no scene 'B'.*calvin_scene_B"):
        CalvinEnvWrapper(dataset_of(shards), "cpu", use_egl=False, scene="B")


def test_float32_actions_give_calvins_trajectory_bit_for_bit(shards):
    actions = torch.rand(30, 7, generator=torch.Generator().manual_seed(0)) - 0.6
    actions[:, 6] = -1
    ends = []
    for wrapped in (True, False):
        with CalvinEnvWrapper(dataset_of(shards), "cpu", use_egl=False) as env:
            env.reset()
            for action in actions:
                # CALVIN's wrapper hands its simulator the tensor's own array.
                env.step(action) if wrapped else env.unwrapped.step(action.clone().numpy())
            ends.append(env.unwrapped.get_obs()["robot_obs"])
    np.testing.assert_array_equal(*ends)


def test_the_first_egl_images_of_calvins_simulator_are_as_later_ones(shards, working_egl):
    with CalvinEnvWrapper(dataset_of(shards, rgb=["rgb_static", "rgb_gripper"]), "cpu", use_egl=True) as env:
        torch.testing.assert_close(env.reset()["rgb_obs"], env.get_obs()["rgb_obs"], rtol=0, atol=0)
