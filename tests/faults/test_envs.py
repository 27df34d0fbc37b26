"""Requests to the wrappers that were ignored, and values that they altered."""

import importlib.util
import os
from pathlib import Path

import gym
import numpy as np
import pytest
import torch

from envs import CalvinEnvWrapper, PlayTableEnv, PreprocessAgent, RolloutRunner, Start, egl, task_solved
from pipeline import WindowDataset
from shard_tools import convert

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:No EGL device matches")]


def dataset_of(split, *rgb):
    space = {"rgb_obs": list(rgb), "depth_obs": [], "state_obs": ["robot_obs"], "actions": ["rel_actions"]}
    return WindowDataset(split, obs_space=space)


@pytest.fixture(scope="module")
def calvin(tmp_path_factory):
    if importlib.util.find_spec("calvin_env") is None or "PLAYSHARDS_SAMPLES" not in os.environ:
        pytest.skip("needs calvin_env and PLAYSHARDS_SAMPLES")
    folder = tmp_path_factory.mktemp("calvin")
    convert(Path(os.environ["PLAYSHARDS_SAMPLES"]) / "calvin_sim.zip", folder, jobs=1)
    return folder / "validation"


@pytest.fixture
def working_egl(monkeypatch):
    for name in (egl.VISIBLE_DEVICES, egl.CHOSEN_BY_US):
        monkeypatch.setenv(name, "0")
    if problem := egl.egl_problem():
        pytest.skip(f"EGL cannot render here: {problem}")


def test_a_misspelt_keyword_is_refused(short_shards):
    with pytest.raises(TypeError, match="no keyword scnee"):
        CalvinEnvWrapper(dataset_of(short_shards), "cpu", use_egl=False, scnee="B")


def test_the_scene_is_the_one_asked_for_on_any_calvin_env(calvin):
    with CalvinEnvWrapper(dataset_of(calvin), "cpu", use_egl=False, scene="calvin_scene_B") as env:
        assert "table_B" in str(env.scene.fixed_objects[0].file)
    with pytest.raises(ValueError, match=r"no scene 'B'.*calvin_scene_B"):
        CalvinEnvWrapper(dataset_of(calvin), "cpu", use_egl=False, scene="B")


def test_float32_actions_reach_the_simulator_as_float32(short_shards):
    received = []

    class Spy(gym.Wrapper):
        def reset(self, **states):
            return self.env.reset(**states)

        def step(self, action):
            received.append(action.dtype)
            return self.env.step(action)

    class Still:
        def reset(self):
            pass

        def step(self, obs, goal):
            return torch.zeros(1, 7)

    def make_env():
        return CalvinEnvWrapper(dataset_of(short_shards), "cpu", env=Spy(PlayTableEnv([])))

    with PlayTableEnv([]) as table:
        starts = [Start("open_drawer", *map(table.get_obs().get, ("robot_obs", "scene_obs")))]
    with RolloutRunner(make_env, task_solved, processes=0) as runner:
        for batch_size in (None, 1):
            runner.run(Still(), starts, max_steps=1, batch_size=batch_size)
    assert received == [np.float32] * 2


def test_float32_actions_give_calvins_trajectory_bit_for_bit(calvin):
    actions = torch.rand(30, 7, generator=torch.Generator().manual_seed(0)) - 0.6
    actions[:, 6] = -1
    ends = []
    for wrapped in (True, False):
        with CalvinEnvWrapper(dataset_of(calvin), "cpu", use_egl=False) as env:
            env.reset()
            for action in actions:
                # CALVIN's wrapper hands its simulator the tensor's own array.
                env.step(action) if wrapped else env.unwrapped.step(action.clone().numpy())
            ends.append(env.unwrapped.get_obs()["robot_obs"])
    np.testing.assert_array_equal(*ends)


def test_the_first_egl_images_of_calvins_simulator_are_as_later_ones(calvin, working_egl):
    with CalvinEnvWrapper(dataset_of(calvin, "rgb_static", "rgb_gripper"), "cpu", use_egl=True) as env:
        torch.testing.assert_close(env.reset()["rgb_obs"], env.get_obs()["rgb_obs"], rtol=0, atol=0)


def test_the_first_egl_images_of_the_play_table_are_as_later_ones(working_egl):
    with PlayTableEnv(use_egl=True) as env:
        np.testing.assert_equal(env.reset()["rgb_obs"], env.get_obs()["rgb_obs"])


def test_arguments_without_an_effect_warn(short_shards):
    with CalvinEnvWrapper(dataset_of(short_shards), "cpu", env=PlayTableEnv([])) as env:
        state = {name: env.unwrapped.get_obs()[name][None, None] for name in ("robot_obs", "scene_obs")}
        with pytest.warns(UserWarning, match="reset_info overrides"):
            env.reset(state, robot_obs=state["robot_obs"][0, 0])
        with pytest.warns(UserWarning, match="no effect without reset_info"):
            env.reset(seq_idx=3)
    with pytest.warns(UserWarning, match="timeout has no effect"):
        RolloutRunner(PlayTableEnv, task_solved, processes=0, timeout=5)
    with pytest.warns(UserWarning, match="no effect unless norm_rgb"):
        PreprocessAgent(None, norm_rgb=False, norm_type="imagenet")
