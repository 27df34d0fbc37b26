import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import yaml

from playshards.envs import PlayTableEnv, record, task_solved
from playshards.envs.play_table.tasks import TASKS
from playshards.shard_tools import Split

pytestmark = pytest.mark.slow
COMMAND = [sys.executable, "-m", "playshards"]


def run(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_layout_is_calvins(filmed):
    assert sorted(path.name for path in (filmed / "npz").iterdir()) == ["training", "validation"]
    folder = filmed / "npz" / "validation"
    assert np.load(folder / "ep_start_end_ids.npy").tolist() == [[70, 139]]
    assert len(list(folder.glob("episode_*.npz"))) == 70
    with np.load(folder / "episode_0000139.npz") as frame:
        assert {name: (value.shape, value.dtype.name) for name, value in frame.items()} == {
            "actions": ((7,), "float64"),
            "rel_actions": ((7,), "float64"),
            "robot_obs": ((15,), "float64"),
            "scene_obs": ((24,), "float64"),
            "rgb_static": ((200, 200, 3), "uint8"),
            "rgb_gripper": ((84, 84, 3), "uint8"),
            "depth_static": ((200, 200), "float32"),
            "depth_gripper": ((84, 84), "float32"),
        }
    goals = Split(filmed / "shards" / "validation").goals("lang_annotations")
    assert set(goals) == set(TASKS)
    assert len({np.asarray(goal["emb"]).tobytes() for goal in goals.values()}) == len(TASKS)


def test_both_splits_carry_the_training_statistics(played):
    states = Split(played / "shards" / "training").read("robot_obs", np.arange(900))
    for split in ("training", "validation"):
        statistics = yaml.safe_load((played / "npz" / split / "statistics.yaml").read_text())
        np.testing.assert_allclose(statistics["robot_obs"][0]["mean"], states.mean(axis=0), atol=1e-6)


def test_relative_actions_are_the_absolute_ones_in_calvins_units(played):
    split = Split(played / "shards" / "training")
    absolute, relative, robot = (
        split.read(name, np.arange(900)) for name in ("actions", "rel_actions", "robot_obs")
    )
    offset = (absolute[:, :6] - robot[:, :6] + np.pi) % (2 * np.pi) - np.pi
    np.testing.assert_allclose(offset / ([0.02] * 3 + [0.05] * 3), relative[:, :6], atol=1e-9)
    assert np.abs(relative).max() == 1
    assert set(relative[:, 6]) == set(absolute[:, 6]) == {-1, 1}


def test_every_task_is_played_and_each_annotation_shows_its_task(played):
    split = Split(played / "shards" / "training")
    annotations = split.annotations("lang_annotations")
    assert set(annotations.tasks) == set(TASKS)
    with PlayTableEnv([]) as env:
        for ends, task, text in zip(annotations.ranges, annotations.tasks, annotations.texts):
            infos = []
            for robot_obs, scene_obs in zip(split.read("robot_obs", ends), split.read("scene_obs", ends)):
                env.reset(robot_obs, scene_obs)
                infos.append(env.get_info())
            assert task_solved(*infos, task)
            assert text in TASKS[task].sentences and ends[1] - ends[0] >= 33


def test_the_bytes_depend_on_the_seed_and_not_on_jobs(tmp_path):
    for name, seed, jobs in (("one", 1, 1), ("two", 1, 2), ("other", 2, 2)):
        record(tmp_path / name, frames=60, cameras=[], seed=seed, jobs=jobs)
    assert contents(tmp_path / "one") == contents(tmp_path / "two") != contents(tmp_path / "other")


def test_the_command_records_one_task_again_and_again_and_never_overwrites(tmp_path):
    dest = tmp_path / "a b; $c %d"
    flags = ["--cameras", "none", "--tasks", "turn_on_led", "--episodes", 1, "--validation-episodes", 0]
    assert run("record", dest, *flags).returncode == 0
    path = dest / "training" / "lang_annotations" / "auto_lang_ann.npy"
    tasks = np.load(path, allow_pickle=True).item()["language"]["task"]
    assert set(tasks) == {"turn_on_led"} and len(tasks) >= 2
    before = contents(dest)
    again = run("record", dest, *flags, "--seed", 1)
    assert again.returncode == 1 and "already exists" in again.stderr
    assert contents(dest) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "juggle"], "no task 'juggle'"),
        (["--cameras", "tactile"], "tactile"),
        (["--frames", 0], "--frames"),
        (["--noise", "nan"], "noise"),
        (["--egl"], "leave out --egl"),
    ],
)
def test_bad_options_get_a_message_and_write_nothing(tmp_path, no_egl_driver, flags, message):
    result = run("record", tmp_path / "out", *flags)
    assert result.returncode != 0 and message in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()


def test_an_interrupted_recording_leaves_nothing_behind(tmp_path):
    process = subprocess.Popen([*COMMAND, "record", tmp_path], stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not any(tmp_path.glob(".recording-*/training/*.npz")):
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 1 and list(tmp_path.iterdir()) == []
