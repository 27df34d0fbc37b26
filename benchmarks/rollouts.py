"""What CalvinEnvWrapper adds to a simulator step, and what a second process gives to rollouts.

    python -m benchmarks.rollouts

Both are ratios of medians from interleaved repeats. Run it on an idle machine with two free cores.
"""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.measuring import report
from playshards import Split, WindowDataset, convert
from playshards.envs import (
    CalvinEnvWrapper,
    PlayTableEnv,
    RolloutRunner,
    ScriptedPolicy,
    annotated_starts,
    record,
    task_solved,
)
from playshards.transforms import Compose, Normalize, NormalizeVector, ScaleImageTensor

OBS_SPACE = {
    "rgb_obs": ["rgb_static", "rgb_gripper"],
    "depth_obs": [],
    "state_obs": ["robot_obs", "scene_obs"],
    "actions": ["rel_actions"],
}


def validation_transforms(shards: Path) -> dict[str, Any]:
    """What CALVIN's baselines do at evaluation: images scaled to -1..1, and a normalised state."""
    images = Compose([ScaleImageTensor(), Normalize([0.5], [0.5])])
    state = Split(shards).statistics["robot_obs"]
    return {
        "rgb_static": images,
        "rgb_gripper": images,
        "robot_obs": NormalizeVector(state["mean"], state["std"]),
    }


def wrapper_overhead(shards: Path, steps: int, transforms: dict[str, Any]) -> dict[str, float]:
    """Step a bare and a wrapped table in turn through the same actions, so both do the same physics."""
    dataset = WindowDataset(shards, obs_space=OBS_SPACE, transforms=transforms)
    split = dataset.split
    start = {name: split.read(name, [0])[0] for name in ("robot_obs", "scene_obs")}
    seconds: dict[str, list[float]] = {"bare": [], "wrapped": []}
    with PlayTableEnv() as bare, CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv()) as wrapped:
        bare.reset(**start)
        wrapped.reset(**start)
        for number, action in enumerate(split.read("rel_actions", list(range(steps)))):
            turns = [("bare", bare, action), ("wrapped", wrapped, torch.tensor(action)[None, None])]
            if number % 2 == 0:
                turns.reverse()
            for name, env, given in turns:
                began = time.perf_counter()
                env.step(given)
                seconds[name].append(time.perf_counter() - began)
    bare_ms, wrapped_ms = (1000 * statistics.median(seconds[name]) for name in ("bare", "wrapped"))
    return {"bare step, ms": bare_ms, "the wrapper adds, %": 100 * (wrapped_ms / bare_ms - 1)}


def process_speedup(shards: Path, rollouts: int, repeats: int) -> dict[str, float]:
    """Time the same rollouts in one process and in two. Starting the processes is timed apart."""
    dataset = WindowDataset(shards, obs_space=OBS_SPACE, key="lang")
    starts = (annotated_starts(dataset) * rollouts)[:rollouts]

    def make_env() -> CalvinEnvWrapper:
        return CalvinEnvWrapper(dataset, "cpu", env=PlayTableEnv())

    figures: dict[str, float] = {}
    seconds: dict[int, list[float]] = {1: [], 2: []}
    reports = []
    with contextlib.ExitStack() as stack:
        runners = {
            count: stack.enter_context(RolloutRunner(make_env, task_solved, processes=count))
            for count in seconds
        }
        for count, runner in runners.items():
            began = time.perf_counter()
            runner.run(ScriptedPolicy(), starts[:count], max_steps=1)
            figures[f"seconds to start {count} processes"] = time.perf_counter() - began
        for _ in range(repeats):
            for count, runner in runners.items():
                began = time.perf_counter()
                reports.append(runner.run(ScriptedPolicy(), starts, max_steps=120))
                seconds[count].append(time.perf_counter() - began)
    if any(other != reports[0] for other in reports):
        raise click.ClickException("The runs gave different results, so their times cannot be compared.")
    steps = sum(episode["steps"] for episode in reports[0]["episodes"])
    for count, times in seconds.items():
        figures[f"steps/s on {count}"] = steps / statistics.median(times)
    return {**figures, "two processes / one": figures["steps/s on 2"] / figures["steps/s on 1"]}


@click.command(help=__doc__.partition("\n")[0], context_settings={"show_default": True})
@click.option(
    "--steps", type=click.IntRange(100), default=400, help="Steps timed with and without the wrapper."
)
@click.option("--rollouts", type=click.IntRange(2), default=20, help="Rollouts per timed run.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Timed runs per process count.")
def main(steps: int, rollouts: int, repeats: int) -> None:
    # As in the runner's processes.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder, "npz"), episodes=1, validation_episodes=0, frames=steps)
        convert(Path(folder, "npz"), Path(folder, "shards"))
        shards = Path(folder, "shards", "training")
        figures = wrapper_overhead(shards, steps, validation_transforms(shards))
        figures["the same without transforms, %"] = wrapper_overhead(shards, steps, {})["the wrapper adds, %"]
        figures |= process_speedup(shards, rollouts, repeats)
    for name, value in figures.items():
        report(name, value)


if __name__ == "__main__":
    main()
