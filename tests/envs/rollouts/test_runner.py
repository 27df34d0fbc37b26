import dataclasses
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import cv2
import gym
import numpy as np
import pytest
import torch

from playshards import WindowDataset, convert
from playshards.envs import (
    CalvinEnvWrapper,
    PlayTableEnv,
    RolloutError,
    RolloutRunner,
    ScriptedPolicy,
    Start,
    annotated_starts,
    calvin_wrapper,
    task_solved,
)
from playshards.envs.play_table.tasks import TASKS

pytestmark = pytest.mark.slow
STATE = {"rgb_obs": [], "depth_obs": [], "state_obs": ["robot_obs", "scene_obs"], "actions": ["rel_actions"]}


class Shaky(ScriptedPolicy):
    """Has memory and draws from all three global generators, so any leak between rollouts shows."""

    def reset(self):
        self.drift = 0.0

    def step(self, obs, goal):
        action = super().step(obs, goal)
        self.drift = 0.8 * self.drift + 0.15 * (torch.randn(action.shape).numpy() + np.random.normal())
        return action + self.drift * random.uniform(0.5, 1)


@pytest.fixture(scope="module")
def dataset(played):
    return WindowDataset(played / "shards" / "validation", obs_space=STATE, key="lang")


@pytest.fixture(scope="module")
def starts(dataset):
    return annotated_starts(dataset, per_task=1)


@pytest.fixture(scope="module")
def make_env(dataset):
    return lambda: CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv([]))


@pytest.fixture(scope="module")
def runners(make_env):
    runners = [RolloutRunner(make_env, task_solved, processes=count) for count in range(3)]
    yield runners
    for runner in runners:
        runner.close()


def test_starts_are_the_first_windows_of_the_annotations(dataset):
    starts = annotated_starts(dataset)
    firsts = np.unique(dataset.lang_lookup, return_index=True)[1]
    assert len(starts) == len(firsts) > len(annotated_starts(dataset, per_task=1)) == len(TASKS)
    for start, index in zip(starts, firsts):
        window = dataset[index]
        assert (start.task, start.lang_text) == (window["task"], window["lang_text"])
        assert torch.equal(start.lang, window["lang"])
        np.testing.assert_array_equal(start.scene_obs, window["state_info"]["scene_obs"][0])


def test_starts_follow_the_datasets_task_filter_and_language_transform(played):
    folder = played / "shards" / "validation"
    dataset = WindowDataset(
        folder, obs_space=STATE, key="lang", tasks=["open_drawer"], transforms={"language": torch.neg}
    )
    goal = dataset.split.goals("lang_annotations")["open_drawer"]
    starts = annotated_starts(dataset, standard_goals=True)
    assert {(start.task, start.lang_text) for start in starts} == {("open_drawer", "open the drawer")}
    np.testing.assert_array_equal(starts[0].lang, -np.ravel(goal["emb"]))
    with pytest.raises(ValueError, match="key='lang'"):
        annotated_starts(WindowDataset(folder, obs_space=STATE))


def test_success_per_task_is_written_as_json(runners, starts, tmp_path):
    # The opposite task cannot be done from this start: the drawer is open already.
    closing = next(start for start in starts if start.task == "close_drawer")
    hopeless = dataclasses.replace(closing, task="open_drawer")
    output = tmp_path / "new" / "report.json"
    report = runners[2].run(ScriptedPolicy(), [*starts, hopeless], max_steps=70, output=output)
    assert json.loads(output.read_text()) == report
    assert (report["rollouts"], report["successes"], report["complete"]) == (12, 11, True)
    assert report["tasks"]["open_drawer"] == {"rollouts": 2, "successes": 1, "success_rate": 0.5}
    assert report["episodes"][-1] == {
        "index": 11,
        "task": "open_drawer",
        "frame": closing.frame,
        "success": False,
        "steps": 70,
    }


@pytest.mark.parametrize("batch_size", [None, 3])
def test_results_depend_on_the_seed_but_not_on_the_number_of_processes(runners, starts, batch_size):
    options = {"max_steps": 50, "batch_size": batch_size}
    reports = [runner.run(Shaky(), starts[:7], **options) for runner in runners]
    assert reports[0] == reports[1] == reports[2]
    assert reports[0]["successes"] > 0
    assert runners[2].run(Shaky(), starts[:7], seed=1, **options)["episodes"] != reports[0]["episodes"]


def test_batching_changes_the_calls_but_not_the_outcomes(runners, starts):
    calls = set()

    class Watched(ScriptedPolicy):
        def step(self, obs, goal):
            calls.add(
                (obs["robot_obs"].shape, obs["robot_obs_raw"].shape, goal["lang"].shape, len(goal["task"]))
            )
            return torch.from_numpy(super().step(obs, goal))[:, None]

    batched = runners[2].run(Watched(), starts[:5], batch_size=3)
    assert calls == {((size, 1, 39), (size, 15), (size, 384), size) for size in (3, 2)}
    assert batched["episodes"] == runners[2].run(ScriptedPolicy(), starts[:5])["episodes"]


def test_the_callers_generators_are_left_alone(runners, starts):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        between()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: runners[0].run(Shaky(), starts[:2], max_steps=3, batch_size=2)) == draws(
        lambda: None
    )


def test_a_simulator_that_remembers_is_rebuilt_for_each_rollout(starts):
    built = []

    class Forgetful(PlayTableEnv):
        reset_is_exact = False

    for kind, expected in ((PlayTableEnv, 1), (Forgetful, 3)):
        built.clear()
        with RolloutRunner(lambda kind=kind: built.append(1) or kind([]), task_solved, processes=0) as runner:
            assert runner.run(ScriptedPolicy(), starts[:3])["success_rate"] == 1
        assert len(built) == expected


@pytest.mark.parametrize(("world_size", "batch_size"), [(3, None), (4, 2)])
def test_the_reports_of_ranks_merge_into_that_of_one(runners, starts, tmp_path, world_size, batch_size):
    def run(**options):
        return runners[2].run(Shaky(), starts[:5], max_steps=40, batch_size=batch_size, **options)

    def merge(parts):
        command = [sys.executable, "-m", "playshards", "merge", *parts, "--output", tmp_path / "all.json"]
        return subprocess.run(command, capture_output=True, text=True)

    for rank in range(world_size):
        assert not run(rank=rank, world_size=world_size, output=tmp_path / "run.json")["complete"]
    parts = sorted(tmp_path.glob(f"run.rank-?-of-{world_size}.json"))
    run(seed=1, rank=0, world_size=world_size, output=tmp_path / "other.json")
    (tmp_path / "junk.json").write_text("[]")
    for wrong, message in (
        (parts[1:], "exactly once"),
        ([*parts, parts[0]], "exactly once"),
        ([*tmp_path.glob("other.*"), *parts[1:]], "different runs"),
        ([tmp_path / "junk.json"], "not a rollout report"),
    ):
        stderr = merge(wrong).stderr
        assert message in stderr and "Traceback" not in stderr
    assert merge(parts).returncode == 0
    assert json.loads((tmp_path / "all.json").read_text()) == run()
    assert "already exists" in merge(parts).stderr


def test_a_share_of_another_policy_or_of_an_earlier_run_is_never_merged(runners, starts, tmp_path, command):
    def run(policy, rank, chosen=starts[:2]):
        runners[0].run(policy, chosen, max_steps=1, rank=rank, world_size=2, output=tmp_path / "run.json")

    run(Shaky(), 0)
    run(ScriptedPolicy(), 1)
    parts = sorted(tmp_path.iterdir())
    assert "different runs" in command("merge", *parts, "--output", tmp_path / "all.json", fails=True)
    with pytest.raises(ValueError, match="no task 'juggle'"):
        run(Shaky(), 0, [dataclasses.replace(starts[0], task="juggle")])
    assert not parts[0].exists()
    parts[0].write_text("mine")
    with pytest.raises(ValueError, match="not a rollout report"):
        run(Shaky(), 0)
    assert parts[0].read_text() == "mine"


def test_a_split_of_several_scenes_is_rolled_out_one_scene_at_a_time(played, tmp_path, monkeypatch):
    source = shutil.copytree(played / "npz/training", tmp_path / "training")
    np.save(source / "ep_start_end_ids.npy", [[0, 449], [450, 899]])
    np.save(source / "ep_lens.npy", [450, 450])
    np.save(source / "scene_info.npy", {"calvin_scene_A": [0, 449], "calvin_scene_B": [450, 899]})
    annotations = np.load(source / "lang_annotations/auto_lang_ann.npy", allow_pickle=True).item()
    count = len(annotations["info"]["indx"])
    annotations["info"]["indx"] = [(450 * (n % 2) + n, 450 * (n % 2) + n + 40) for n in range(count)]
    np.save(source / "lang_annotations/auto_lang_ann.npy", annotations)
    convert(source, tmp_path / "shards")

    both = WindowDataset(tmp_path / "shards", STATE, key="lang")
    with pytest.raises(ValueError, match="calvin_scene_A, calvin_scene_B"):
        annotated_starts(both)
    with pytest.raises(ValueError, match="several scenes"):
        CalvinEnvWrapper(both, "cpu", use_egl=False)

    second = WindowDataset(tmp_path / "shards", STATE, key="lang", scenes=["calvin_scene_B"])
    assert [start.frame for start in annotated_starts(second)] == list(range(451, 450 + count, 2))
    shown = []
    monkeypatch.setattr(
        calvin_wrapper,
        "make_calvin_simulator",
        lambda *_, scene, use_egl: shown.append(scene) or PlayTableEnv([]),
    )
    CalvinEnvWrapper(second, "cpu", use_egl=False).close()
    assert shown == ["calvin_scene_B"]


RANK_SCRIPT = """
import datetime, json, pathlib, sys, time
import torch.distributed as dist
from playshards.envs import *

folder, rank = pathlib.Path(sys.argv[1]), int(sys.argv[2])
while len(list(folder.glob("*.ready"))) < 2:
    (folder / f"{rank}.ready").touch()
    time.sleep(0.01)
store, patience = (folder / "store").as_uri(), datetime.timedelta(seconds=3)
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=patience)
obs = PlayTableEnv([], seed=0).get_obs()
state = obs["robot_obs"], obs["scene_obs"]
starts = [Start(f"lift_{colour}_block", *state) for colour in ("red", "blue", "pink")]
# Rank 1 finishes later than the job's own group would wait.
with RolloutRunner(lambda: time.sleep(6 * rank) or PlayTableEnv([]), task_solved) as runner:
    report = runner.run(ScriptedPolicy(), starts, output=folder / "report.json")
    try:
        runner.run(ScriptedPolicy(), [starts[0], Start("juggle", *state)])
    except RolloutError as error:
        (folder / f"{rank}.json").write_text(json.dumps([report, str(error)]))
dist.destroy_process_group()
"""


def test_under_torch_distributed_every_rank_gets_the_report_however_late_and_every_failure(tmp_path):
    # The script has no main guard, which the runner must not need.
    script = tmp_path / "evaluate.py"
    script.write_text(RANK_SCRIPT)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [
        subprocess.Popen([sys.executable, script, tmp_path, str(rank)], env=environment) for rank in (0, 1)
    ]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    written = json.loads((tmp_path / "report.json").read_text())
    assert written["successes"] == 3
    for rank in (0, 1):
        report, error = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report == written and "no task 'juggle'" in error


def test_videos_hold_every_step_and_task_names_stay_in_the_folder(make_env, starts, tmp_path):
    class Rise:
        def reset(self):
            pass

        def step(self, obs, goal):
            return torch.tensor([0, 0, 1, 0, 0, 0, 1.0])

    start = dataclasses.replace(starts[0], task="../../up & away/%d")
    with RolloutRunner(make_env, lambda *_: False, processes=0) as runner:
        episode = runner.run(Rise(), [start], max_steps=5, videos=tmp_path / "50%d off")["episodes"][0]
    (path,) = tmp_path.rglob("*.mp4")
    assert path == tmp_path / "50%d off" / episode["video"] and episode["task"] == start.task
    video = cv2.VideoCapture(str(path))
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == 6
    with make_env() as env:
        env.reset(robot_obs=start.robot_obs, scene_obs=start.scene_obs)
        assert np.abs(video.read()[1][..., ::-1] - env.render().astype(int)).mean() < 6


def segfault():
    os.kill(os.getpid(), signal.SIGSEGV)


@pytest.mark.parametrize(
    ("mishap", "batch_size", "message"),
    [
        (segfault, None, "killed by signal 11"),
        (lambda: os._exit(3), 2, "exited with code 3"),
        (lambda: 1 / 0, None, "raised ZeroDivisionError"),
    ],
    ids=["segfault", "exit", "exception"],
)
def test_a_crashed_simulator_is_an_error_and_the_runner_recovers(
    make_env, starts, tmp_path, mishap, batch_size, message
):
    trigger = tmp_path / "trigger"

    def success(*arguments):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return mishap() if trigger.exists() else task_solved(*arguments)

    trigger.touch()
    with RolloutRunner(make_env, success, processes=2 if batch_size else 1) as runner:
        with pytest.raises(RolloutError, match=message):
            runner.run(ScriptedPolicy(), starts[:2], batch_size=batch_size, output=tmp_path / "report.json")
        assert not (tmp_path / "report.json").exists()
        for path in tmp_path.glob("*.pid"):
            with pytest.raises(ProcessLookupError):
                os.kill(int(path.stem), 0)
        if mishap is segfault:
            trigger.unlink()
            assert runner.run(ScriptedPolicy(), starts[:2])["success_rate"] == 1


def test_a_bare_table_can_be_batched_but_not_sent_to_a_process(starts):
    with RolloutRunner(lambda: PlayTableEnv([]), task_solved, processes=0) as runner:
        assert runner.run(ScriptedPolicy(), starts[:2], batch_size=2)["success_rate"] == 1
    with PlayTableEnv([]) as table, pytest.raises(TypeError, match="inside make_env"):
        RolloutRunner(lambda: table, task_solved).run(ScriptedPolicy(), starts)


def test_the_scripted_policy_refuses_a_state_it_cannot_read(played):
    dataset = WindowDataset(played / "shards" / "validation", obs_space={**STATE, "state_obs": ["robot_obs"]})
    with (
        CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv([])) as env,
        pytest.raises(ValueError, match="scene_obs"),
    ):
        ScriptedPolicy().step(env.reset(), {"task": "open_drawer"})


def test_a_stuck_simulator_times_out(make_env, starts):
    runner = RolloutRunner(make_env, lambda *_: time.sleep(600), timeout=2)
    with runner, pytest.raises(RolloutError, match=r"Simulator process 0 .* no answer in 2 s"):
        runner.run(ScriptedPolicy(), starts[:1])


def test_bad_arguments_are_named(runners, make_env, starts, tmp_path):
    class Unbatched(ScriptedPolicy):
        def step(self, obs, goal):
            return torch.zeros(7)

    for policy, options, error, message in (
        (object(), {}, TypeError, r"reset\(\) and step"),
        (ScriptedPolicy(), {"max_steps": 0}, ValueError, "max_steps"),
        (ScriptedPolicy(), {"output": tmp_path}, IsADirectoryError, "is a folder"),
        (Unbatched(), {"batch_size": 2}, ValueError, r"one action per environment, as \(2, ...\)"),
    ):
        with pytest.raises(error, match=message):
            runners[0].run(policy, starts, **options)
    with pytest.raises(ValueError, match="starts is empty"):
        runners[0].run(ScriptedPolicy(), [])
    with make_env() as env, pytest.raises(TypeError, match="make_env must be a function"):
        RolloutRunner(env, task_solved)


def test_float32_actions_reach_the_simulator_as_float32(dataset):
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
        return CalvinEnvWrapper(dataset, "cpu", env=Spy(PlayTableEnv([])))

    with PlayTableEnv([]) as table:
        starts = [Start("open_drawer", *map(table.get_obs().get, ("robot_obs", "scene_obs")))]
    with RolloutRunner(make_env, task_solved, processes=0) as runner:
        for batch_size in (None, 1):
            runner.run(Still(), starts, max_steps=1, batch_size=batch_size)
    assert received == [np.float32] * 2


def test_a_timeout_without_processes_warns():
    with pytest.warns(UserWarning, match="timeout has no effect on the simulator"):
        RolloutRunner(PlayTableEnv, task_solved, processes=0, timeout=5)


@pytest.mark.filterwarnings("ignore:With processes=0")
@pytest.mark.parametrize(("processes", "batch_size"), [(0, None), (1, None), (0, 2)])
def test_a_policy_that_hangs_is_named(make_env, starts, processes, batch_size):
    class Stuck(ScriptedPolicy):
        def step(self, obs, goal):
            time.sleep(600)

    message = r"Rollout 0, step 0 of .*: the policy gave no answer in 1 s. It was at .+:\d+"
    runner = RolloutRunner(make_env, task_solved, processes=processes, timeout=1)
    with runner, pytest.raises(RolloutError, match=message):
        runner.run(Stuck(), starts[:2], batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_the_policys_draws_are_those_of_the_released_runner(runners, starts, batch_size):
    draws = []

    class Drawing(ScriptedPolicy):
        def reset(self):
            draws.append(np.random.rand())

        def step(self, obs, goal):
            self.reset()
            return super().step(obs, goal)

    def generator(*key):
        return np.random.RandomState(np.random.SeedSequence((5, 1, *key)).generate_state(1)[0])

    runners[0].run(Drawing(), starts[:2], max_steps=2, seed=5, batch_size=batch_size)
    if batch_size:
        assert draws == [generator(number, call).rand() for number in (0, 1) for call in range(3)]
    else:
        assert draws == [draw for number in (0, 1) for draw in generator(number).rand(3)]
