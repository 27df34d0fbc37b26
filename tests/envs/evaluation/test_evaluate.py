import json
import os
import random
import shutil
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import fsspec
import numpy as np
import psutil
import pytest
import torch

from playshards import WindowDataset
from playshards.envs import (
    CalvinEnvWrapper,
    Chain,
    PlayTableEnv,
    RolloutError,
    ScriptedPolicy,
    calvin_simulator,
    evaluate,
)
from playshards.envs.evaluation.benchmarks import CalvinBenchmark
from playshards.envs.evaluation.report import build_report
from playshards.envs.play_table import env as table_module
from playshards.envs.rollouts.report import write_report

pytestmark = pytest.mark.slow
STAY = np.array([0, 0, 0, 0, 0, 0, 1.0])
BRIEFLY = {"chains": 2, "max_steps": 2, "processes": 0}


class Shaky:
    """Has a memory and draws from all three global generators, so any leak between chains shows."""

    def reset(self):
        self.drift = 0.0

    def step(self, obs, goal):
        self.drift = 0.8 * self.drift + 0.1 * (torch.randn(7).numpy() + np.random.normal())
        return ScriptedPolicy().step(obs, goal) + self.drift * random.uniform(0.5, 1)


class Fixed:
    """Returns `action`, or what that function gives, and notes what it was shown."""

    def __init__(self, action=STAY):
        self.action, self.seen = action, []

    def reset(self):
        pass

    def step(self, obs, goal):
        self.seen.append((obs, goal))
        return self.action(self) if callable(self.action) else self.action


@pytest.fixture(scope="module")
def shards(table):
    return table / "shards"


def test_the_report_counts_as_calvin_does():
    def episode(index, solved):
        return {"index": index, "tasks": list("abcde"), "solved": solved, "renderer": "CPU"}

    report = build_report(
        [episode(*each) for each in enumerate([5, 0, 2, 1])], {"chains": 4, "simulator": "x"}
    )
    assert report["average_length"] == 2 and report["complete"]
    assert report["reached"] == {"1": 0.75, "2": 0.5, "3": 0.25, "4": 0.25, "5": 0.25}
    assert report["confidence_interval"] == [0, pytest.approx(2 + 1.96 * (14 / 3) ** 0.5 / 2)]
    counts = {task: (each["successes"], each["attempts"]) for task, each in report["tasks"].items()}
    assert counts == {"a": (3, 4), "b": (2, 3), "c": (1, 2), "d": (1, 1), "e": (1, 1)}


def test_results_depend_on_the_seed_but_not_on_processes_or_parts(table, shards, tmp_path):
    options = {"chains": 3, "max_steps": 45}
    torch.manual_seed(1)
    alone = evaluate(shards, Shaky, processes=0, **options)
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(1))
    assert 0 < alone["average_length"] < 5 and alone["renderer"] == "CPU"
    assert evaluate(table / "npz", Shaky(), processes=2, **options) == alone
    assert not evaluate(shards, Shaky, processes=0, part=(1, 2), out=tmp_path, **options)["complete"]
    assert not (tmp_path / "report.json").exists()
    assert evaluate(shards, Shaky, processes=0, part=(0, 2), out=tmp_path, **options) == alone
    assert json.loads((tmp_path / "report.json").read_text()) == alone
    other = evaluate(shards, Shaky, processes=0, seed=1, chains=1, max_steps=45)
    assert other["episodes"][0] != alone["episodes"][0]


def test_batches_stay_full_because_finished_rows_are_refilled(shards):
    class Watched(ScriptedPolicy):
        def __init__(self):
            self.sizes, self.tasks = [], {}

        def reset(self, rows):
            self.tasks |= dict.fromkeys(rows)

        def step(self, obs, goal):
            self.sizes.append(len(goal["row"]))
            assert obs["robot_obs"].shape == (self.sizes[-1], 15) and goal["lang"].shape == (
                self.sizes[-1],
                384,
            )
            for row, task in zip(goal["row"], goal["task"]):
                assert self.tasks[row] in (None, task), "a row changed its task without a reset"
                self.tasks[row] = task
            return torch.from_numpy(super().step(obs, goal))[:, None]

    report = evaluate(shards, policy := Watched(), chains=12, max_steps=30, processes=2, batch_size=2)
    assert len({sum(episode["steps"]) for episode in report["episodes"]}) > 2
    assert policy.sizes == sorted(policy.sizes, reverse=True) and np.mean(policy.sizes) >= 0.9 * 2
    assert evaluate(shards, Watched, chains=12, max_steps=30, processes=2) == report


def test_a_chunk_is_checked_after_every_step_and_rendered_once(shards, monkeypatch):
    with PlayTableEnv([], seed=0) as env:
        start = env.reset()
    chains = [Chain(("lift_red_block",), start["robot_obs"], start["scene_obs"])]
    taken = []
    single = Fixed(lambda self: taken.append(ScriptedPolicy().step(*self.seen[-1])) or taken[-1])
    expected = evaluate(shards, single, chains=chains, processes=0)["episodes"]
    assert expected[0]["solved"] == 1 and len(taken) % 10

    renders, photograph = [], table_module.photograph
    monkeypatch.setattr(table_module, "photograph", lambda *given: renders.append(1) or photograph(*given))
    actions = np.array(taken + [STAY] * 20)
    chunked = Fixed(lambda self: actions[10 * len(self.seen) - 10 :][:15])
    report = evaluate(shards, chunked, chains=chains, processes=0, max_chunk=10, cameras=["gripper"])
    assert report["episodes"] == expected and len(renders) == len(chunked.seen) == len(taken) // 10 + 1
    assert evaluate(shards, Fixed([STAY] * 7), **BRIEFLY)["episodes"][0]["steps"] == [2]


def test_a_policy_with_a_window_dataset_sees_what_the_wrapper_gives(shards):
    space = {"rgb_obs": [], "depth_obs": [], "state_obs": ["robot_obs"], "actions": ["actions"]}
    policy = Fixed(np.array([0, 0.1, 0.2, 1, 0, 0, 0, 1]))
    policy.window_dataset = WindowDataset(
        shards / "validation", space, key="lang", transforms={"robot_obs": torch.neg, "language": torch.neg}
    )
    evaluate(shards, policy, **BRIEFLY)
    with CalvinEnvWrapper(policy.window_dataset, "cpu", env=PlayTableEnv([])) as env:
        expected = [env.reset(seed=0), env.step(policy.action)[0]]
    torch.testing.assert_close([obs for obs, _ in policy.seen[:2]], expected, rtol=0, atol=0)
    goal = policy.seen[0][1]
    stored = policy.window_dataset.split.goals()[goal["task"]]
    assert goal["lang_text"] == stored["ann"][0] and np.array_equal(goal["lang"], -stored["emb"][0])
    with pytest.raises(ValueError, match="window_dataset reads"):
        evaluate(shards, policy, cameras=["static"], **BRIEFLY)


def test_embeddings_are_those_that_the_policy_was_trained_on(table, tmp_path):
    shutil.copytree(table / "npz/validation", tmp_path / "validation")
    goals = np.load(tmp_path / "validation/lang_annotations/embeddings.npy", allow_pickle=True).item()
    (tmp_path / "validation/lang_short").mkdir()
    short = {task: {**goal, "emb": goal["emb"][..., :5]} for task, goal in goals.items()}
    np.save(tmp_path / "validation/lang_short/embeddings.npy", short)
    policy = Fixed()
    policy.window_dataset = WindowDataset(table / "shards/validation", lang_folder="lang_short")
    for lang_folder, width in ((None, 5), ("lang_annotations", 384)):
        evaluate(tmp_path, policy, lang_folder=lang_folder, **BRIEFLY)
        assert policy.seen[-1][1]["lang"].shape == (1, width)


def test_sentences_come_by_task_or_by_chain(shards, tmp_path):
    tasks = [each["tasks"] for each in evaluate(shards, Fixed(), **BRIEFLY)["episodes"]]
    (tmp_path / "tasks.yaml").write_text(
        "".join(f"{task}: [bitte {task}, x]\n" for task in {*tasks[0], *tasks[1]})
    )
    (tmp_path / "chains.json").write_text(json.dumps([["ü"] * 5, ["ö"] * 5], indent="\t"))
    for name, expected in (("tasks.yaml", [f"bitte {row[0]}" for row in tasks]), ("chains.json", ["ü", "ö"])):
        evaluate(shards, policy := Fixed(), sentences=tmp_path / name, **BRIEFLY)
        assert [goal["lang_text"] for _, goal in policy.seen[::2]] == expected
        assert policy.seen[0][1]["lang"].numel() == 0
    with pytest.raises(ValueError, match="does not cover chain 2"):
        evaluate(shards, Fixed(), sentences=tmp_path / "chains.json", chains=3)


def test_videos_show_the_failed_task_without_giving_the_policy_a_camera(shards, tmp_path):
    episode = evaluate(shards, policy := Fixed([STAY] * 2), out=tmp_path, videos=True, **BRIEFLY)["episodes"][
        1
    ]
    assert episode["video"] == f"00001_{episode['tasks'][0]}_failure.mp4" and not policy.seen[0][0]["rgb_obs"]
    assert cv2.VideoCapture(str(tmp_path / "videos" / episode["video"])).get(cv2.CAP_PROP_FRAME_COUNT) == 3


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError at .*test_evaluate.py:\d+"),
        (lambda: torch.zeros(10, 6), r"needs 7 values, got 60 in shape \(10, 6\)"),
        (lambda: np.zeros((0, 7)), r"shape \(0, 7\)"),
        (lambda: np.zeros((2, 3, 7)), r"shape \(2, 3, 7\)"),
        (lambda: [STAY, STAY * np.nan], "must be finite"),
        (lambda: None, "bad action"),
        (lambda: {"actions": STAY}, "bad action"),
    ],
)
def test_a_failing_policy_is_an_error_that_names_the_chain_and_keeps_the_others(
    shards, tmp_path, mishap, message
):
    failing = Fixed(lambda self: STAY if len(self.seen) < 4 else mishap())
    with pytest.raises(RolloutError, match=rf"^Chain 1, step 1 of \w+: .*{message}"):
        evaluate(shards, failing, out=tmp_path, **BRIEFLY)
    mended = Fixed()
    assert evaluate(shards, mended, out=tmp_path, resume=True, **BRIEFLY)["complete"]
    assert len(mended.seen) == 2


def test_a_batch_of_the_wrong_length_is_an_error(shards):
    class Unbatched(ScriptedPolicy):
        def step(self, obs, goal):
            return torch.zeros(7)

    with pytest.raises(RolloutError, match=r"Chain 0.*must return \(1, A\).*shape \(7,\)"):
        evaluate(shards, Unbatched, **BRIEFLY)


def test_a_simulator_that_dies_is_an_error_that_names_the_chain(shards, tmp_path):
    earlier = set(psutil.Process().children())

    def kill_the_simulator(self):
        if len(self.seen) == 3:
            (simulator,) = set(psutil.Process().children()) - earlier
            os.kill(simulator.pid, signal.SIGKILL)
        return STAY

    with pytest.raises(RolloutError, match=r"^Chain 1: Simulator process 0 .*killed by signal 9"):
        evaluate(shards, Fixed(kill_the_simulator), chains=2, max_steps=2, out=tmp_path)
    assert [path.name for path in (tmp_path / "chains").iterdir()] == ["00000.json"]


def test_a_folder_with_another_run_or_with_foreign_files_is_left_alone(shards, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    evaluate(shards, Fixed, out=tmp_path / "run", **BRIEFLY)
    (tmp_path / "report.json").write_text("mine")
    before = contents()
    for resume in (False, True):
        with pytest.raises(ValueError, match="holds a finished run"):
            evaluate(shards, Fixed, out=tmp_path / "run", resume=resume, **BRIEFLY)
    for options, message in (
        ({"seed": 1}, "seed was 0, not 1"),
        ({"policy_options": {"action": 1}}, "options"),
    ):
        with pytest.raises(ValueError, match=f"holds another run .*{message}"):
            evaluate(shards, Fixed, out=tmp_path / "run", **options, **BRIEFLY)
    with pytest.raises(FileExistsError, match="not from an evaluation"):
        evaluate(shards, Fixed, out=tmp_path, **BRIEFLY)
    assert contents() == before


def test_a_sequential_run_seeds_once_and_cannot_resume(shards, tmp_path):
    draws = []
    policy = Fixed(lambda _: draws.append(np.random.rand()) or STAY)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        evaluate(shards, policy, sequential=True, out=tmp_path, **BRIEFLY)
    assert draws == np.random.RandomState(0).rand(4).tolist()
    (tmp_path / "chains" / "00001.json").unlink()
    (tmp_path / "report.json").unlink()
    with pytest.raises(ValueError, match=r"sequential run\. It cannot resume"):
        evaluate(shards, policy, sequential=True, out=tmp_path, resume=True, **BRIEFLY)


def test_an_unfinished_run_goes_on_only_when_asked_to(shards, tmp_path):
    evaluate(shards, Fixed(), out=tmp_path, part=(0, 2), resume=True, **BRIEFLY)
    new_weights = Fixed(-STAY)
    for part in (None, (0, 2), (0, 3)):
        with pytest.raises(ValueError, match=r"unfinished run.*--resume"):
            evaluate(shards, new_weights, out=tmp_path, part=part, **BRIEFLY)
    assert not new_weights.seen
    assert evaluate(shards, Fixed(), out=tmp_path, resume=True, **BRIEFLY) == evaluate(
        shards, Fixed(), **BRIEFLY
    )
    with pytest.raises(ValueError, match="holds a finished run"):
        evaluate(shards, new_weights, out=tmp_path, part=(1, 2), **BRIEFLY)
    assert evaluate(shards, new_weights, out=tmp_path, part=(2, 3), **BRIEFLY)["chains"] == 0


def test_the_chains_of_parts_without_a_shared_disk_are_joined_by_resuming(shards, tmp_path):
    for part in (0, 1):
        evaluate(shards, Fixed(), out=tmp_path / str(part), part=(part, 2), **BRIEFLY)
    shutil.copytree(tmp_path / "1/chains", tmp_path / "0/chains", dirs_exist_ok=True)
    idle = Fixed()
    report = evaluate(shards, idle, out=tmp_path / "0", resume=True, **BRIEFLY)
    assert report["complete"] and not idle.seen
    assert json.loads((tmp_path / "0/report.json").read_text()) == report


def test_a_model_is_evaluated_without_dropout_and_handed_back_as_it_was(shards):
    modes = []
    policy = Fixed(lambda self: modes.append(self.model[0].training) or STAY)
    policy.model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.BatchNorm1d(1).eval())
    evaluate(shards, policy, **BRIEFLY)
    assert modes == [False] * 4
    assert [module.training for module in policy.model.modules()] == [True, True, False]


def test_a_policy_trained_on_another_set_does_not_get_the_tables_own_embeddings(shards):
    policy = Fixed()
    policy.window_dataset = WindowDataset(shards / "validation", lang_folder="lang_clip")
    with pytest.raises(ValueError, match="has no sentence for"):
        evaluate(shards, policy, **BRIEFLY)


def test_a_dataset_of_another_rate_than_the_simulators_is_refused(shards):
    policy = Fixed()
    policy.window_dataset = WindowDataset(shards / "validation", fps=15, stored_fps=30)
    with pytest.raises(ValueError, match="15 steps a second"):
        evaluate(shards, policy, **BRIEFLY)
    with PlayTableEnv([]) as table, pytest.raises(ValueError, match="15 steps a second"):
        CalvinEnvWrapper(policy.window_dataset, "cpu", env=table)


def test_the_cpu_stands_in_for_egl_only_when_asked_to(table, tmp_path, no_egl_driver):
    shutil.copytree(table / "npz/validation", tmp_path / "validation")
    config = tmp_path / "validation/.hydra/merged_config.yaml"
    config.write_text(config.read_text().replace("use_egl: false", "use_egl: true"))
    with pytest.raises(RuntimeError, match=r"made through EGL.*--no-egl"):
        evaluate(tmp_path, Fixed, cameras=["gripper"], **BRIEFLY)
    assert evaluate(tmp_path, Fixed, cameras=["gripper"], use_egl=False, **BRIEFLY)["renderer"] == "CPU"
    assert evaluate(tmp_path, Fixed, videos=True, out=tmp_path / "out", **BRIEFLY)["renderer"] == "CPU"


def test_calvins_chains_are_refused_in_another_scene(monkeypatch, tmp_path):
    monkeypatch.setattr(calvin_simulator, "benchmark_tasks", dict)
    monkeypatch.setattr(calvin_simulator, "calvin_version", str)
    config = {"cameras": {}, "scene": {"file": "calvin_table_B/urdf/calvin_table_B.urdf"}}
    with pytest.raises(ValueError, match="made for scene D"):
        CalvinBenchmark(tmp_path, config).chains(1, None)


def test_remote_shards_serve_too(shards):
    fsspec.filesystem("memory").put(str(shards), "/evaluated", recursive=True)
    assert evaluate("memory://evaluated", Fixed, **BRIEFLY) == evaluate(shards, Fixed, **BRIEFLY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "no_such_module:policy"}, "Cannot load the policy"),
        ({"policy": object}, r"needs reset\(\) and step"),
        ({"policy_options": {"chekpoint": "x"}}, "chekpoint"),
        ({"policy": Fixed(), "policy_options": {"action": 1}}, "built already"),
        ({"policy": lambda same=Fixed(): same, "processes": 2}, "a new policy on each call"),  # noqa: B008
        ({"batch_size": 2, "processes": 2}, "takes no `rows`"),
        ({"policy": ScriptedPolicy, "batch_size": 2}, "needs as many processes"),
        ({"sequential": True, "processes": 2}, "one simulator"),
        ({"part": (0, 2)}, "need a folder"),
        ({"part": (2, 2)}, "rank=2"),
        ({"videos": True}, "need a folder"),
        ({"resume": True}, "need a folder"),
        ({"cameras": ["statc"]}, "names out of"),
        ({"actions": "rel"}, "'relative' or 'absolute'"),
        ({"lang_folder": "lang_clip"}, "no lang_clip/embeddings.npy"),
        ({"chains_file": "eval_sequences.json"}, "from the play table"),
        ({"chains": [Chain(("juggle",), np.zeros(15), np.zeros(24))]}, "no task 'juggle'"),
    ],
)
def test_what_cannot_take_effect_is_refused(shards, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(shards, **{"policy": Fixed, **BRIEFLY, **options})


def test_a_folder_without_a_simulator_is_named(shards, tmp_path):
    with pytest.raises(FileNotFoundError, match="not a dataset with a simulator"):
        evaluate(tmp_path, Fixed)
    shutil.copytree(shards / "training", tmp_path / "split")
    Path(tmp_path, "split/.hydra/merged_config.yaml").unlink()
    with pytest.raises(FileNotFoundError, match=r"merged_config\.yaml is missing"):
        evaluate(tmp_path / "split", Fixed)


@pytest.mark.filterwarnings("ignore:With processes=0")
@pytest.mark.parametrize(("method", "step"), [("step", 1), ("reset", 0)])
def test_a_policy_that_hangs_is_named_and_finished_chains_are_kept(shards, tmp_path, method, step):
    class Stuck(Fixed):
        def reset(self):
            if method == "reset" and self.seen:
                threading.Event().wait()

    policy = Stuck(lambda self: STAY if len(self.seen) < 4 else threading.Event().wait())
    with pytest.raises(
        RolloutError, match=rf"^Chain 1, step {step} of \w+: the policy gave no answer in 1 s"
    ):
        evaluate(shards, policy, out=tmp_path, timeout=1, **BRIEFLY)
    assert [path.name for path in (tmp_path / "chains").iterdir()] == ["00000.json"]


def test_parts_with_one_process_id_can_write_the_same_report(tmp_path):
    """Containers on several machines often give their jobs the same id."""
    with ThreadPoolExecutor(4) as parts:
        list(parts.map(write_report, [{"chains": 1}] * 200, [tmp_path / "report.json"] * 200))
    assert [json.loads(file.read_text()) for file in tmp_path.iterdir()] == [{"chains": 1}]
