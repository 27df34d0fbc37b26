"""What CalvinEnvWrapper adds to a simulator step, and what a second process gives to rollouts.

    python -m benchmarks.rollouts

Both are ratios of medians from interleaved repeats. Run it on an idle machine with two free cores.
"""

import contextlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import torch

from playshards.envs import (
    CalvinEnvWrapper,
    PlayTableEnv,
    RolloutRunner,
    ScriptedPolicy,
    annotated_starts,
    record,
    task_solved,
)
from playshards.pipeline import WindowDataset
from playshards.pipeline.transforms import Compose, Normalize, NormalizeVector, ScaleImageTensor
from playshards.shard_tools import Split, convert

MAX_OVERHEAD, MIN_SPEEDUP = 0.05, 1.7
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
            for name, env, given in turns[:: 1 if number % 2 else -1]:
                began = time.perf_counter()
                env.step(given)
                seconds[name].append(time.perf_counter() - began)
    bare_ms, wrapped_ms = (1000 * statistics.median(seconds[name]) for name in ("bare", "wrapped"))
    return {"bare_step_ms": bare_ms, "wrapped_step_ms": wrapped_ms, "overhead": wrapped_ms / bare_ms - 1}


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
            figures[f"startup_s_{count}"] = time.perf_counter() - began
        for _ in range(repeats):
            for count, runner in runners.items():
                began = time.perf_counter()
                reports.append(runner.run(ScriptedPolicy(), starts, max_steps=120))
                seconds[count].append(time.perf_counter() - began)
    if any(report != reports[0] for report in reports):
        raise click.ClickException("The runs gave different results, so their times cannot be compared.")
    steps = sum(episode["steps"] for episode in reports[0]["episodes"])
    for count, times in seconds.items():
        figures[f"steps_per_s_{count}"] = steps / statistics.median(times)
    return {**figures, "speedup": figures["steps_per_s_2"] / figures["steps_per_s_1"]}


@click.command(help=__doc__.partition("\n")[0], context_settings={"show_default": True})
@click.option(
    "--steps", type=click.IntRange(100), default=400, help="Steps timed with and without the wrapper."
)
@click.option("--rollouts", type=click.IntRange(2), default=20, help="Rollouts per timed run.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Timed runs per process count.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def main(steps: int, rollouts: int, repeats: int, as_json: bool) -> None:
    # As in the runner's processes.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder, "npz"), episodes=1, validation_episodes=0, frames=steps)
        convert(Path(folder, "npz"), Path(folder, "shards"))
        shards = Path(folder, "shards", "training")
        figures = wrapper_overhead(shards, steps, validation_transforms(shards))
        figures["overhead_without_transforms"] = wrapper_overhead(shards, steps, {})["overhead"]
        figures |= process_speedup(shards, rollouts, repeats)
    light, parallel = figures["overhead"] < MAX_OVERHEAD, figures["speedup"] >= MIN_SPEEDUP
    if as_json:
        click.echo(json.dumps(figures, indent=2))
    else:
        verdict = {True: "met", False: "MISSED"}
        click.echo(
            f"Step with both cameras: {figures['bare_step_ms']:.2f} ms bare, "
            f"{figures['wrapped_step_ms']:.2f} ms wrapped: {figures['overhead']:+.1%} "
            f"(target under {MAX_OVERHEAD:.0%}: {verdict[light]})\n"
            f"The same without the dataset's transforms: {figures['overhead_without_transforms']:+.1%}\n"
            f"Rollouts: {figures['steps_per_s_1']:.1f} steps/s in one process, "
            f"{figures['steps_per_s_2']:.1f} in two: {figures['speedup']:.2f}x "
            f"(target {MIN_SPEEDUP}x: {verdict[parallel]})\n"
            f"Starting the processes, once per runner and not counted above: "
            f"{figures['startup_s_1']:.1f} s for one, {figures['startup_s_2']:.1f} s for two"
        )
    raise SystemExit(0 if light and parallel else 1)


if __name__ == "__main__":
    main()
