"""The two simulators that chains run on, behind one interface. Simulator processes get a copy."""

import os
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playshards import __version__
from playshards.envs import calvin_simulator
from playshards.envs.evaluation.calvin_chains import calvin_chains
from playshards.envs.evaluation.chain import Chain
from playshards.envs.play_table.cameras import CAMERAS
from playshards.envs.play_table.chains import random_chain
from playshards.envs.play_table.env import PlayTableEnv
from playshards.envs.play_table.goals import standard_goals
from playshards.envs.play_table.tasks import TASKS, task_solved

SuccessCheck = Callable[[Any, Any, str], bool]


@dataclass(frozen=True)
class CalvinBenchmark:
    folder: Path
    config: dict[str, Any]

    def cameras(self) -> Collection[str]:
        return self.config["cameras"]

    def default_cameras(self) -> list[str]:
        # Few policies use the tactile camera, which needs more packages and is slow.
        return [name for name in self.cameras() if name != "tactile"]

    def tasks(self) -> Collection[str]:
        return calvin_simulator.benchmark_tasks()

    def chains(self, count: int | None, file: str | os.PathLike[str] | None) -> list[Chain]:
        if "calvin_table_D" not in str(self.config.get("scene")):
            warnings.warn(
                f"CALVIN's chains are made for scene D, but {self.folder} shows another. "
                "For the official score, evaluate on a validation split.",
                stacklevel=4,
            )
        return calvin_chains(count, file=file)

    def own_goals(self) -> dict[str, Any]:
        return {}

    def version(self) -> str:
        return f"calvin_env {calvin_simulator.calvin_version()}"

    def build(self, cameras: Sequence[str], use_egl: bool) -> tuple[Any, SuccessCheck]:
        fields = {"rgb_obs": [f"rgb_{name}" for name in cameras]}
        simulator = calvin_simulator.make_calvin_simulator(self.folder, fields, False, use_egl)
        return simulator, calvin_simulator.benchmark_checker()

    def isolate(self, simulator: Any) -> None:
        calvin_simulator.make_as_new(simulator)


@dataclass(frozen=True)
class PlayTableBenchmark:
    config: dict[str, Any]

    def cameras(self) -> Collection[str]:
        return CAMERAS

    def default_cameras(self) -> list[str]:
        return self.config["env"]["cameras"]

    def tasks(self) -> Collection[str]:
        return TASKS

    def chains(self, count: int | None, file: str | os.PathLike[str] | None) -> list[Chain]:
        if file is not None:
            raise ValueError(f"{file} holds CALVIN's chains, but the dataset is from the play table")
        with PlayTableEnv([]) as table:
            return [Chain(*random_chain(table, seed)) for seed in range(count or 100)]

    def own_goals(self) -> dict[str, Any]:
        return standard_goals()

    def version(self) -> str:
        return f"play table of playshards {__version__}"

    def build(self, cameras: Sequence[str], use_egl: bool) -> tuple[Any, SuccessCheck]:
        return PlayTableEnv(cameras, use_egl=use_egl), task_solved

    def isolate(self, simulator: Any) -> None:
        """Its reset leaves nothing behind."""


Benchmark = CalvinBenchmark | PlayTableBenchmark


def benchmark_of(folder: Path) -> Benchmark:
    """The benchmark of the simulator that recorded a split."""
    config = calvin_simulator.read_config(folder)
    if calvin_simulator.is_play_table(config):
        return PlayTableBenchmark(config)
    return CalvinBenchmark(folder.absolute(), config)
