from collections import namedtuple

import cv2
import gym
import gymnasium
import numpy as np
import pytest

from playshards.envs import ActionRepeatWrapper, FrameStack, MultiEpisodeWrapper, TrialStateWrapper, WarpFrame


class Counter(gym.Env):
    """Draws its step count into one reused buffer, rewards that count, and ends at `length`."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=100):
        self.observation_space = gym.spaces.Box(0, 255, (6, 5, 3), np.uint8)
        self.length, self.resets, self.frame = length, [], np.zeros((6, 5, 3), np.uint8)

    def reset(self, *args, **kwargs):
        self.resets.append((args, kwargs))
        self.count = self.frame[:] = 0
        return self.frame

    def step(self, action):
        self.count += 1
        self.frame[:] = self.count
        return self.frame, self.count, self.count == self.length, {"count": self.count}


def test_warp_frame_is_grey_then_area_resize():
    frame = np.random.default_rng(0).integers(0, 256, (210, 160, 3), dtype=np.uint8)
    env = WarpFrame(Counter())
    expected = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(env.observation(frame), expected[..., None])
    assert env.observation(np.full((9, 9, 3), (255, 0, 0), np.uint8)).max() == 76
    assert env.reset() in env.observation_space
    assert env.step(0)[0].shape == (84, 84, 1)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), r"\(3, 8, 8\)"),
        (np.zeros((8, 8, 3)), "float64"),
        ({"rgb_obs": {"rgb_static": None}}, "rgb_static"),
    ],
)
def test_warp_frame_names_what_it_cannot_take(frame, message):
    with pytest.raises(ValueError, match=message):
        WarpFrame(Counter()).observation(frame)


def test_frame_stack_is_oldest_first_and_never_changes_what_it_returned():
    env = FrameStack(Counter(), 3)
    observations = [env.reset(), *(env.step(0)[0] for _ in range(4)), env.reset()]
    stacks = [obs[0, 0, ::3].tolist() for obs in observations]
    assert stacks == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 0]]
    assert env.observation_space == gym.spaces.Box(0, 255, (6, 5, 9), np.uint8)


def test_frame_stack_needs_a_reset_first():
    with pytest.raises(gym.error.ResetNeeded):
        FrameStack(Counter(), 2).step(0)


def test_action_repeat_sums_rewards_and_stops_at_done():
    env = ActionRepeatWrapper(Counter(length=5))
    env.reset()
    assert env.step(0)[1:] == (1 + 2 + 3, False, {"count": 3})
    obs, *rest = env.step(0)
    assert rest == [4 + 5, True, {"count": 5}]
    assert obs.max() == 5


def test_a_trial_spans_episodes_and_reset_restarts_the_count():
    env = MultiEpisodeWrapper(TrialStateWrapper(Counter(length=2)), episodes_per_trial=2)
    for _ in range(2):
        assert env.reset()[1:] == (0.0, False)
        seen = []
        for _ in range(4):
            state, reward, done, _ = env.step(0)
            seen.append((state.observation.max(), state.prev_reward, state.done, reward, done))
        assert seen == [
            (1, 1, False, 1, False),
            (0, 2, True, 2, False),
            (1, 1, False, 1, False),
            (0, 2, True, 2, True),
        ]


def test_a_trial_takes_any_named_tuple_and_keeps_its_other_fields():
    State = namedtuple("State", "env_id prev_reward done")

    class Dream(gym.Env):
        def reset(self):
            return State("fresh", 0, False)

        def step(self, action):
            return State("stale", 7, False), 7, True, {}

    env = MultiEpisodeWrapper(Dream(), 3)
    env.reset()
    assert env.step(0) == (State("fresh", 7, True), 7, False, {})
    with pytest.raises(TypeError, match="TrialStateWrapper"):
        MultiEpisodeWrapper(Counter()).reset()


def test_reset_arguments_reach_the_environment_and_a_trial_reuses_all_but_the_seed():
    inner = Counter(length=1)
    env = MultiEpisodeWrapper(TrialStateWrapper(ActionRepeatWrapper(FrameStack(WarpFrame(inner), 2))))
    env.reset("robot", scene_obs="scene", seed=3)
    env.step(0)
    assert inner.resets == [
        (("robot",), {"scene_obs": "scene", "seed": 3}),
        (("robot",), {"scene_obs": "scene"}),
    ]


@pytest.mark.parametrize("wrapper", [FrameStack, ActionRepeatWrapper, MultiEpisodeWrapper])
@pytest.mark.parametrize("count", [0, -1, 1.5, True])
def test_counts_must_be_positive_whole_numbers(wrapper, count):
    with pytest.raises(ValueError, match=f"got {count}"):
        wrapper(Counter(), count)


def test_five_value_environments_are_sent_to_the_adapter():
    with pytest.raises(TypeError, match="FromGymnasium"):
        ActionRepeatWrapper(gymnasium.make("CartPole-v1"))
    env = ActionRepeatWrapper(gym.make("CartPole-v1", disable_env_checker=True))
    env.reset()
    with pytest.raises(TypeError, match="FromGymnasium"):
        env.step(0)
