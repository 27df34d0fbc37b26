"""The two simulators that chains run on, behind one interface. Simulator processes get a copy of this."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from playshards import __version__
from playshards.envs import calvin_simulator
from playshards.envs.actions import simulator_action
from playshards.envs.evaluation.calvin_chains import Chain, calvin_chains
from playshards.envs.play_table.cameras import CAMERAS
from playshards.envs.play_table.env import PlayTableEnv
from playshards.envs.play_table.tasks import OPPOSITES, TASKS, standard_goals, task_solved
from playshards.envs.rollouts.playing import Ending, Simulation, SuccessCheck, Trial
from playshards.envs.rollouts.report import digest


class CalvinBenchmark:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.tasks = calvin_simulator.benchmark_tasks()
        self.own_goals: dict[str, Any] = {}
        self.folder = folder
        self.config = config
        self.cameras = list(config["cameras"])
        # Few policies use the tactile camera, which needs more packages and is slow.
        self.default_cameras = [name for name in self.cameras if name != "tactile"]
        self.version = f"calvin_env {calvin_simulator.calvin_version()}"

    def chains(self, count: int | None, file: str | os.PathLike[str] | None) -> list[Chain]:
        if "calvin_table_D" not in str(self.config.get("scene")):
            raise ValueError(
                f"CALVIN's chains are made for scene D, but {self.folder} shows another. Evaluate on a "
                "validation split. To play them in this scene anyway, pass chains=calvin_chains() in Python."
            )
        return calvin_chains(count, file=file)

    def build(self, cameras: Sequence[str], use_egl: bool) -> tuple[Any, SuccessCheck]:
        fields = {"rgb_obs": [f"rgb_{name}" for name in cameras]}
        simulator = calvin_simulator.make_calvin_simulator(self.folder, fields, False, use_egl)
        return simulator, calvin_simulator.task_checker(self.tasks)


class PlayTableBenchmark:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self.cameras = list(CAMERAS)
        self.default_cameras = config["env"]["cameras"]
        self.tasks = TASKS
        self.own_goals = standard_goals()
        self.version = f"play table of playshards {__version__}"

    def chains(self, count: int | None, file: str | os.PathLike[str] | None) -> list[Chain]:
        if file is not None:
            raise ValueError(f"{file} holds CALVIN's chains, but the dataset is from the play table")
        with PlayTableEnv([]) as table:
            return [_random_chain(table, seed) for seed in range(count or 100)]

    def build(self, cameras: Sequence[str], use_egl: bool) -> tuple[Any, SuccessCheck]:
        return PlayTableEnv(cameras, use_egl=use_egl), task_solved


def _random_chain(table: PlayTableEnv, seed: int) -> Chain:
    """Each of the four mechanisms in random order, and then a lift."""
    obs = table.reset(seed=seed)
    rng = np.random.default_rng([seed, 1])
    info = table.get_info()
    feasible = [name for name, task in TASKS.items() if task.feasible(info)]
    mechanisms = rng.permutation([name for name in feasible if name in OPPOSITES]).tolist()
    lift = str(rng.choice([name for name in feasible if name not in OPPOSITES]))
    return Chain((*mechanisms, lift), obs["robot_obs"], obs["scene_obs"])


Benchmark = CalvinBenchmark | PlayTableBenchmark


@dataclass(frozen=True)
class Rules:
    """How every chain of a run is played."""

    cameras: Sequence[str]
    use_egl: bool
    sequential: bool
    relative_actions: bool
    max_steps: int


class ChainSimulation(Simulation):
    """A benchmark's simulator, which renders only when the policy looks."""

    def __init__(self, benchmark: Benchmark, rules: Rules, videos: bool, own_process: bool) -> None:
        if own_process:
            # PyBullet and Hydra would repeat their chatter in every process. Errors still reach stderr.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            warnings.filterwarnings("ignore", module=r"calvin_env\.")
        cameras = list(rules.cameras)
        if videos and "static" not in cameras:
            cameras.append("static")
        super().__init__(*benchmark.build(cameras, rules.use_egl))
        self._rules = rules
        # Both simulators render their `cameras` in every step, so they hold them only during a look.
        self._cameras = self._env.cameras
        self._env.cameras = []

    def close(self) -> None:
        self._env.close()
        calvin_simulator.forget_connection(self._env)

    def _reset(self, trial: Trial) -> None:
        if not (self._rules.sequential or getattr(self._env, "reset_is_exact", False)):
            calvin_simulator.make_as_new(self._env)
        self._env.reset(robot_obs=np.array(trial.robot_obs), scene_obs=np.array(trial.scene_obs))

    def _look(self, trial: Trial, steps: int) -> dict[str, Any]:
        self._env.cameras = self._cameras
        obs = self._env.get_obs()
        self._env.cameras = []
        if trial.videos:
            if steps == 0:
                self._frames = []
            self._seen = obs["rgb_obs"]["rgb_static"].copy()  # the policy may write into its own
            if "static" not in self._rules.cameras:
                del obs["rgb_obs"]["rgb_static"], obs["depth_obs"]["depth_static"]
        return obs

    def _actions(self, output: np.ndarray) -> Iterable[Any]:
        return (simulator_action(action, self._rules.relative_actions) for action in output)

    def _step(self, trial: Trial, steps: int, action: Any) -> tuple[bool, Any]:
        if trial.videos:
            self._frames.append(self._seen)
        return False, self._env.step(action)[3]

    def _end(self, trial: Trial, episode: dict[str, Any]) -> Ending:
        if trial.videos and episode["solved"] < len(trial.tasks):
            self._look(trial, episode["steps"][-1])
            self._frames.append(self._seen)
            failed = trial.tasks[episode["solved"]]
            episode["video"] = self._write_video(trial.videos, trial.number, failed, False)
        return Ending({**episode, "end_state": state_digest(self._env.get_obs())}, None)


def state_digest(obs: dict[str, Any]) -> str:
    """Equal for two chains only if they ended in the same state, bit for bit."""
    return digest([obs["robot_obs"], obs["scene_obs"]])
