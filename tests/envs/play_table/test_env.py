import numpy as np
import pybullet
import pytest

from playshards.envs import PlayTableEnv, ScriptedPolicy, task_solved
from playshards.envs.play_table.tasks import TASKS

STAY = np.array([0, 0, 0, 0, 0, 0, 1.0])


@pytest.fixture
def env():
    with PlayTableEnv(cameras=[], seed=0) as table:
        yield table


def reset_for(env, task):
    while True:
        obs = env.reset()
        if TASKS[task].feasible(env.get_info()):
            return obs


def test_observations_have_calvins_shapes_and_types():
    with PlayTableEnv() as env:
        obs, reward, done, info = env.step(STAY)
        assert obs in env.observation_space
        assert (reward, done, info) == (0, False, env.get_info())
        np.testing.assert_array_equal(env.render(), obs["rgb_obs"]["rgb_static"])
    flat = {**obs.pop("rgb_obs"), **obs.pop("depth_obs"), **obs}
    assert {name: (value.shape, value.dtype) for name, value in flat.items()} == {
        "rgb_static": ((200, 200, 3), np.uint8),
        "rgb_gripper": ((84, 84, 3), np.uint8),
        "depth_static": ((200, 200), np.float32),
        "depth_gripper": ((84, 84), np.float32),
        "robot_obs": ((15,), np.float64),
        "scene_obs": ((24,), np.float64),
    }


def test_depth_is_in_metres():
    # The camera is at (0, -1, 1.05) and aims at (0, 0.1, 0.08); its axis meets the table top behind that.
    with PlayTableEnv(["static"], seed=0) as env:
        scene = env.get_obs()["scene_obs"]
        scene[[7, 13, 19]] = 0.02
        env.reset(scene_obs=scene)
        for _ in range(15):
            obs = env.step([1, 0, 0, 0, 0, 0, 1])[0]
    expected = np.hypot(1.1, 0.97) * 1.05 / 0.97
    assert obs["depth_obs"]["depth_static"][100, 100] == pytest.approx(expected, abs=0.02)


def test_only_the_cameras_asked_for_are_rendered(monkeypatch):
    sizes, render = [], pybullet.getCameraImage
    monkeypatch.setattr(pybullet, "getCameraImage", lambda *a, **k: sizes.append(a[0]) or render(*a, **k))
    with PlayTableEnv(["gripper"]) as env:
        assert list(env.step(STAY)[0]["rgb_obs"]) == ["rgb_gripper"]
    assert sizes == [84]


def test_lights_show_in_the_image():
    with PlayTableEnv(["static"], seed=0) as env:
        scene = env.get_obs()["scene_obs"]
        counts = []
        for lit in (0, 1):
            scene[4:6] = lit
            red, green, blue = (
                env.reset(scene_obs=scene)["rgb_obs"]["rgb_static"].astype(int).transpose(2, 0, 1)
            )
            counts.append([np.sum((green > blue + 100) & (red > green)), np.sum(green > red + 120)])
    assert counts[0] == [0, 0] and min(counts[1]) > 30


@pytest.mark.parametrize("axis", range(6))
def test_a_unit_relative_action_moves_the_tool_by_calvins_step(env, axis):
    before = env.reset()["robot_obs"]
    action = STAY.copy()
    action[axis] = 1
    moved = (env.step(action)[0]["robot_obs"][:6] - before[:6] + np.pi) % (2 * np.pi) - np.pi
    scale = np.array([0.02] * 3 + [0.05] * 3)
    np.testing.assert_allclose(moved / scale, action[:6], atol=0.25)


@pytest.mark.parametrize("as_quaternion", [False, True])
def test_absolute_actions_reach_their_pose_and_work_the_gripper(env, as_quaternion):
    position, euler = [0.1, 0.0, 0.15], [3.0, 0.1, -1.2]
    orientation = pybullet.getQuaternionFromEuler(euler) if as_quaternion else euler
    for gripper, width in ((-1, 0.0), (1, 0.08)):
        for _ in range(15):
            state = env.step((position, orientation, gripper))[0]["robot_obs"]
        np.testing.assert_allclose(
            state[[0, 1, 2, 3, 4, 5, 6, 14]], [*position, *euler, width, gripper], atol=2e-3
        )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.slow
def test_the_scripted_policy_solves_its_task_and_no_other(env, task):
    for _ in range(2):
        obs, start_info = reset_for(env, task), env.get_info()
        for _ in range(70):
            obs, _, _, info = env.step(ScriptedPolicy().step(obs, {"task": task}))
        assert [name for name in TASKS if task_solved(start_info, info, name)] == [task]


@pytest.mark.slow
def test_standing_still_solves_nothing_and_moves_nothing(env):
    before, start_info = env.reset(), env.get_info()
    for _ in range(60):
        after, _, _, info = env.step(STAY)
    assert not any(task_solved(start_info, info, name) for name in TASKS)
    np.testing.assert_allclose(after["scene_obs"], before["scene_obs"], atol=1e-3)
    np.testing.assert_allclose(after["robot_obs"][:3], before["robot_obs"][:3], atol=1e-3)


@pytest.mark.slow
def test_a_rollout_depends_on_neither_earlier_episodes_nor_other_tables(env):
    start = reset_for(env, "lift_red_block")

    def lift(table, neighbour=None):
        obs = table.reset(start["robot_obs"], start["scene_obs"])
        for _ in range(35):
            obs = table.step(ScriptedPolicy().step(obs, {"task": "lift_red_block"}))[0]
            if neighbour:
                neighbour.step(neighbour.action_space.sample())
        return np.concatenate([obs["robot_obs"], obs["scene_obs"]])

    first = lift(env)
    with PlayTableEnv([]) as other:
        np.testing.assert_array_equal(lift(env, neighbour=other), first)
        np.testing.assert_array_equal(lift(other), first)


def test_closing_twice_spares_the_table_that_took_over_the_connection():
    old = PlayTableEnv([])
    old.close()
    with PlayTableEnv([]) as new:
        old.close()
        with pytest.raises(RuntimeError, match="closed"):
            old.step(STAY)
        del old
        assert new.step(STAY)[0]["robot_obs"].shape == (15,)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda env: env.step(np.zeros(6)), r"7 numbers, got shape \(6,\)"),
        (lambda env: env.step([np.nan] * 7), "finite"),
        (lambda env: env.step(([0, 0, 0], [0, 0], 1)), "3 or 4 numbers"),
        (lambda env: env.step(([0, 0, 0], [0, 0, 0, 0], 1)), "all-zero"),
        (lambda env: env.reset(robot_obs=np.zeros(8)), "robot_obs must be 15"),
        (lambda env: env.reset(scene_obs=np.zeros((1, 24))), "scene_obs must be 24"),
        (lambda env: task_solved({}, {}, "juggle"), "'juggle'.*open_drawer"),
        (lambda env: PlayTableEnv(["tactile"]), "tactile"),
    ],
)
def test_bad_input_is_named(env, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(env)
