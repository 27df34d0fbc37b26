import gym
import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from playshards.envs import (
    ActionRepeatWrapper,
    FrameStack,
    FromGymnasium,
    MultiEpisodeWrapper,
    PlayTableEnv,
    ToGymnasium,
    TrialStateWrapper,
    WarpFrame,
)
from playshards.envs.gymnasium_adapters import translate_space

pytestmark = pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec)")


def trial(env):
    return MultiEpisodeWrapper(TrialStateWrapper(ActionRepeatWrapper(FrameStack(env, 4), 2)))


@pytest.mark.parametrize(
    "make_stack",
    [
        lambda: PlayTableEnv(),
        lambda: PlayTableEnv(cameras=[]),
        lambda: trial(WarpFrame(PlayTableEnv(["gripper"]), camera="rgb_gripper")),
        lambda: trial(FromGymnasium(gymnasium.make("CartPole-v1"))),
        lambda: trial(FromGymnasium(gym.make("Pendulum-v1", disable_env_checker=True))),
    ],
    ids=["table", "blind table", "table stack", "gymnasium", "gym 0.26"],
)
@pytest.mark.slow
def test_stacks_pass_check_env(make_stack):
    with ToGymnasium(make_stack()) as env:
        check_env(env)
        assert env.reset(seed=0)[0] in env.observation_space


def test_wrappers_over_cartpole_agree_with_stepping_it_by_hand():
    plain = gymnasium.make("CartPole-v1")
    env = ActionRepeatWrapper(FrameStack(FromGymnasium(gymnasium.make("CartPole-v1")), 2), 3)
    first, _ = plain.reset(seed=4)
    np.testing.assert_array_equal(env.reset(seed=4), np.tile(first, 2))
    frames = [plain.step(1)[0] for _ in range(3)]
    obs, reward, done, _ = env.step(1)
    np.testing.assert_array_equal(obs, np.concatenate(frames[1:]))
    assert (reward, done) == (3, False)


def test_warp_frame_runs_over_a_gymnasium_environment_with_pixels():
    def paint(state):
        return np.full((30, 40, 3), np.clip(128 + 500 * state[2], 0, 255), np.uint8)

    space = gymnasium.spaces.Box(0, 255, (30, 40, 3), np.uint8)
    pixels = gymnasium.wrappers.TransformObservation(gymnasium.make("CartPole-v1"), paint, space)
    env = ToGymnasium(FrameStack(WarpFrame(FromGymnasium(pixels)), 4))
    check_env(env)
    assert env.observation_space.shape == (84, 84, 4)


@pytest.mark.parametrize(("limit", "ending"), [(3, (False, True)), (500, (True, False))])
def test_truncation_and_termination_survive_the_round_trip(limit, ending):
    env = ToGymnasium(FromGymnasium(gymnasium.make("CartPole-v1", max_episode_steps=limit)))
    env.reset(seed=0)
    while not any(flags := env.step(1)[2:4]):
        pass
    assert flags == ending


def test_reset_options_and_info_survive_the_round_trip():
    env = ToGymnasium(FrameStack(FromGymnasium(gymnasium.make("CartPole-v1")), 1))
    assert env.reset(options={"low": 0.1, "high": 0.11})[0].min() >= 0.1
    assert ToGymnasium(FromGymnasium(gymnasium.make("FrozenLake-v1"))).reset()[1] == {"prob": 1}


def test_spaces_translate_both_ways():
    spaces = gymnasium.spaces
    space = spaces.Dict(
        a=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(4)]),
        b=spaces.MultiDiscrete([2, 5]),
        c=spaces.Box(-1, 2, (2, 3), np.float64),
        d=spaces.Text(5),
    )
    assert translate_space(translate_space(space, gym.spaces), spaces) == space
    with pytest.raises(TypeError, match="Sequence"):
        translate_space(spaces.Sequence(spaces.Discrete(2)), gym.spaces)
