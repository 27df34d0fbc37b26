import sys

import gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from torch.utils.data import default_collate

from playshards.envs import CalvinEnvWrapper, PlayTableEnv, ToGymnasium
from playshards.pipeline import WindowDataset
from playshards.pipeline.transforms import Compose, Normalize, NormalizeVector, Resize, ScaleImageTensor

pytestmark = pytest.mark.slow
EVERYTHING = {
    "rgb_obs": ["rgb_static", "rgb_gripper"],
    "depth_obs": ["depth_static", "depth_gripper"],
    "state_obs": ["robot_obs", "scene_obs"],
    "actions": ["rel_actions"],
}


def blind(played, actions="rel_actions", **options):
    obs_space = {"rgb_obs": [], "depth_obs": [], "state_obs": ["robot_obs"], "actions": [actions]}
    return WindowDataset(played / "shards" / "training", obs_space=obs_space, **options)


@pytest.fixture
def transformed(filmed):
    return WindowDataset(
        filmed / "shards" / "training",
        obs_space=EVERYTHING,
        proprio_state={
            "keep_indices": [[0, 7], [14, 21]],
            "normalize": True,
            "normalize_robot_orientation": False,
            "robot_orientation_idx": [3, 6],
        },
        transforms={
            "rgb_static": Compose([Resize(64), ScaleImageTensor(), Normalize([0.5], [0.5])]),
            "depth_gripper": Normalize([0.2], [0.1]),
            "robot_obs": NormalizeVector([0.1] * 15, [0.3] * 15),
        },
    )


class Spy(gym.Wrapper):
    """Notes the actions that reach the table, and scribbles over them as a careless simulator might."""

    def reset(self, **states):
        return self.env.reset(**states)

    def step(self, action):
        result = self.env.step(action)
        self.received = [np.array(part) for part in action]
        if isinstance(action, np.ndarray):
            action[:] = 0
        return result


def assert_same_frame(obs, window, time):
    for group in ("rgb_obs", "depth_obs"):
        assert obs[group].keys() == window[group].keys()
        for name, frames in window[group].items():
            torch.testing.assert_close(obs[group][name], frames[time][None, None], rtol=0, atol=0)
    torch.testing.assert_close(obs["robot_obs"], window["robot_obs"][time][None, None], rtol=0, atol=0)
    torch.testing.assert_close(obs["robot_obs_raw"], window["state_info"]["robot_obs"][time], rtol=0, atol=0)


def test_a_recorded_frame_gives_identical_tensors_in_training_and_in_rollouts(filmed, transformed):
    window = transformed[20, 32]
    with CalvinEnvWrapper(transformed, "cpu", env=PlayTableEnv()) as env:
        for time in (0, 13, 31):
            frame = dict(np.load(filmed / "npz" / "training" / f"episode_{20 + time:07d}.npz"))
            raw = {
                **frame,
                **{
                    group: {name: frame[name] for name in EVERYTHING[group]}
                    for group in ("rgb_obs", "depth_obs")
                },
            }
            assert_same_frame(env.transform_observation(raw), window, time)


def test_a_live_rollout_of_an_episodes_actions_gives_its_windows_bit_for_bit(transformed):
    window = transformed[0, 16]
    actions = transformed.split.read("rel_actions", np.arange(15))
    state = window["state_info"]
    with CalvinEnvWrapper(transformed, "cpu", env=PlayTableEnv()) as env:
        assert_same_frame(env.reset(scene_obs=state["scene_obs"][0]), window, 0)
        for time, action in enumerate(actions, 1):
            assert_same_frame(env.step(torch.from_numpy(action))[0], window, time)
        assert_same_frame(env.get_obs(), window, 15)


def test_reset_to_a_batchs_state_info_restores_robot_scene_and_image(filmed):
    dataset = WindowDataset(filmed / "shards" / "training", obs_space=EVERYTHING)
    batch = default_collate([dataset[0, 32], dataset[20, 32]])
    with CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv()) as env:
        obs = env.reset(batch["state_info"], batch_idx=1, seq_idx=9)
        raw = env.unwrapped.get_obs()
    for name, recorded in batch["state_info"].items():
        np.testing.assert_allclose(raw[name], recorded[1, 9], atol=1e-5)
    changed = obs["rgb_obs"]["rgb_static"][0, 0] != batch["rgb_obs"]["rgb_static"][1, 9]
    assert changed.float().mean() < 0.002


def test_replaying_absolute_actions_follows_the_recording(played):
    """The tolerances stated in docs/play-table.md: 2 mm for the tool, 1 cm for mechanisms and blocks."""
    dataset = blind(played, "actions", min_window_size=32, max_window_size=32)
    positions = [0, 1, 2, 3, 6, 7, 8, 12, 13, 14, 18, 19, 20]
    with CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv([])) as env:
        for index in range(0, len(dataset), 30):
            batch = default_collate([dataset[index]])
            robot, scene = (batch["state_info"][name][0].numpy() for name in ("robot_obs", "scene_obs"))
            env.reset(batch["state_info"])
            for time in range(1, 32):
                env.step(batch["actions"][0, time - 1])
                raw = env.unwrapped.get_obs()
                np.testing.assert_allclose(raw["robot_obs"][:3], robot[time, :3], atol=0.002, rtol=0)
                np.testing.assert_allclose(
                    raw["scene_obs"][positions], scene[time, positions], atol=0.01, rtol=0
                )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("gripper", "expected"), [(0.25, 1), (0.0, -1), (-3.0, -1)])
def test_relative_actions_get_a_binary_gripper_and_the_tensor_is_left_alone(played, dtype, gripper, expected):
    action = torch.tensor([[[0.5, 0, 0, 0, 0, 0, gripper]]], dtype=dtype, requires_grad=True)
    before = action.detach().clone()
    with CalvinEnvWrapper(blind(played), "cpu", env=Spy(PlayTableEnv([]))) as env:
        env.step(action)
        assert env.received == [0.5, 0, 0, 0, 0, 0, expected]
    assert torch.equal(action, before)


@pytest.mark.parametrize("orientation", [[3, 0, -1.5], [1, 0, 0, 0]])
def test_absolute_actions_are_split_into_three(played, orientation):
    with CalvinEnvWrapper(blind(played, "actions"), "cpu", env=Spy(PlayTableEnv([]))) as env:
        env.step(torch.tensor([[0, 0.125, 0.25, *orientation, 0.5]]))
        assert [part.tolist() for part in env.received] == [[0, 0.125, 0.25], orientation, 1]


@pytest.mark.parametrize(
    ("actions", "action", "message"),
    [
        ("rel_actions", torch.zeros(8), "7 values, got 8"),
        ("rel_actions", torch.zeros(7, 7), "got 49"),
        ("actions", torch.zeros(1, 1, 9), "7 values.* or 8.* got 9"),
        ("actions", torch.full((7,), torch.nan), "finite"),
    ],
)
def test_other_actions_are_errors(played, actions, action, message):
    env = CalvinEnvWrapper(blind(played, actions), "cpu", env=PlayTableEnv([]))
    with env, pytest.raises(ValueError, match=message):
        env.step(action)


def test_reset_prefers_reset_info_then_vectors_then_the_default(played):
    dataset = blind(played)
    window = dataset[40]
    robot = window["state_info"]["robot_obs"]
    with CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv([])) as env:
        home = env.reset()["robot_obs_raw"]
        with pytest.warns(UserWarning, match="reset_info overrides"):
            from_info = env.reset(default_collate([window])["state_info"], robot_obs=robot[9])[
                "robot_obs_raw"
            ]
        torch.testing.assert_close(from_info[7:], robot[0, 7:])
        torch.testing.assert_close(env.reset(robot_obs=robot[9])["robot_obs_raw"][7:], robot[9, 7:])
        assert torch.equal(env.reset()["robot_obs_raw"], home)
        assert env.get_info() == env.unwrapped.get_info()
        with pytest.raises(ValueError, match=r"batch's state_info.*\(32, 15\)"):
            env.reset(window["state_info"])


def test_everything_lands_on_the_device(transformed):
    with CalvinEnvWrapper(transformed, torch.device("meta"), env=PlayTableEnv()) as env:
        obs = env.reset()
    tensors = [*obs["rgb_obs"].values(), *obs["depth_obs"].values(), obs["robot_obs"], obs["robot_obs_raw"]]
    assert {tensor.device.type for tensor in tensors} == {"meta"}


@pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec)")
def test_the_spaces_are_true_and_pass_check_env(transformed, played):
    for dataset, cameras in ((blind(played), []), (transformed, ["static", "gripper"])):
        with CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv(cameras)) as env:
            check_env(ToGymnasium(env))
            assert env.observation_space_keys is dataset.observation_space
    assert env.observation_space["rgb_obs"]["rgb_static"].shape == (1, 1, 3, 64, 64)
    assert env.observation_space["rgb_obs"]["rgb_gripper"].dtype == np.uint8


def test_a_missing_camera_is_named(transformed):
    env = CalvinEnvWrapper(transformed, "cpu", env=PlayTableEnv(["static"]))
    with env, pytest.raises(ValueError, match="reads rgb_gripper"):
        env.reset()


def test_options_for_a_built_env_are_refused(played):
    with PlayTableEnv([]) as table, pytest.raises(TypeError, match="use_egl"):
        CalvinEnvWrapper(blind(played), "cpu", env=table, use_egl=True)


def test_without_calvin_env_it_says_so_instead_of_swapping_in_ours(played, monkeypatch):
    for module in ("calvin_env", "calvin_env.envs", "calvin_env.envs.play_table_env"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"calvin_env\) is not installed"):
        CalvinEnvWrapper(blind(played), "cpu", use_egl=False)


def test_a_misspelt_keyword_is_refused(played):
    with pytest.raises(TypeError, match="no keyword scnee"):
        CalvinEnvWrapper(blind(played), "cpu", use_egl=False, scnee="B")


def test_arguments_without_an_effect_warn(played):
    with CalvinEnvWrapper(blind(played), "cpu", env=PlayTableEnv([])) as env:
        state = {name: env.unwrapped.get_obs()[name][None, None] for name in ("robot_obs", "scene_obs")}
        with pytest.warns(UserWarning, match="reset_info overrides"):
            env.reset(state, robot_obs=state["robot_obs"][0, 0])
        with pytest.warns(UserWarning, match="no effect without reset_info"):
            env.reset(seq_idx=3)
