"""`evaluate` beside CALVIN's own loop, on CALVIN's simulator: the same results, and how much faster.

    python -m benchmarks.evaluation DATASET CALVIN_CHECKOUT same
    python -m benchmarks.evaluation DATASET CALVIN_CHECKOUT speed

Both sides get the same policy, cameras and renderer. CALVIN's is spared its tactile camera.
"""

import importlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
import numpy as np
import torch
import yaml

from benchmarks.calvin_script import BatchedCalvinScript, CalvinScript
from benchmarks.measuring import report
from playshards.envs import Chain, calvin_chains, evaluate
from playshards.envs.calvin_simulator import CONFIG, forget_connection, read_config
from playshards.envs.evaluation.benchmarks import state_digest

SENTENCES = "calvin_models/conf/annotations/new_playtable_validation.yaml"
TASKS = "calvin_models/conf/callbacks/rollout/tasks/new_playtable_tasks.yaml"


class OneActionAtATime:
    """How a policy with chunks is run in CALVIN's loop: it hands them out from a queue."""

    def __init__(self, sentences: dict[str, list[str]]) -> None:
        self._script = CalvinScript()
        self._tasks = {texts[0]: task for task, texts in sentences.items()}
        self.steps: list[int] = []

    def reset(self) -> None:
        self._script.reset()
        self._queue: list[np.ndarray] = []
        self.steps.append(0)

    def step(self, obs: dict[str, Any], sentence: str) -> np.ndarray:
        self._queue = self._queue or list(self._script.step(obs, {"task": self._tasks[sentence]}))
        self.steps[-1] += 1
        return self._queue.pop(0)


class Watched(BatchedCalvinScript):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[float, int]] = []

    def step(self, obs: dict[str, Any], goal: dict[str, Any]) -> np.ndarray:
        self.calls.append((time.perf_counter(), len(goal["row"])))
        return super().step(obs, goal)


@dataclass
class Comparison:
    split: Path
    checkout: Path
    cameras: list[str]
    use_egl: bool

    def ours(self, policy: Any, chains: list[Chain], **options: Any) -> list[dict[str, Any]]:
        options |= {"sentences": self.checkout / SENTENCES, "cameras": self.cameras, "use_egl": self.use_egl}
        return evaluate(self.split, policy, chains=chains, **options)["episodes"]

    def ours_timed(self, chains: list[Chain], **options: Any) -> tuple[list[dict[str, Any]], float, float]:
        """The episodes, steps per second and rows per call. Neither side's start is timed."""
        episodes = self.ours(policy := Watched(), chains, **options)
        seconds = time.perf_counter() - policy.calls[0][0]
        return (
            episodes,
            steps_per_second(episodes, seconds),
            statistics.fmean(rows for _, rows in policy.calls),
        )

    def calvins(self, chains: list[Chain]) -> tuple[list[dict[str, Any]], float]:
        script = self._calvins_script()
        # It gets our start states, which tests compare with CALVIN's, since pyhash no longer installs.
        script.get_env_state_for_initial_condition = lambda chain: (chain.robot_obs, chain.scene_obs)
        sentences = yaml.safe_load((self.checkout / SENTENCES).read_bytes())
        checker = script.hydra.utils.instantiate(script.OmegaConf.load(self.checkout / TASKS))
        config = read_config(self.split)
        config["env"]["use_egl"] = self.use_egl
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / CONFIG).parent.mkdir()
            (Path(folder) / CONFIG).write_text(yaml.safe_dump(config, sort_keys=False))
            fields = {"rgb_obs": [f"rgb_{name}" for name in self.cameras], "depth_obs": []}
            env = script.get_env(folder, fields, show_gui=False)
        script.seed_everything(0, workers=True)
        policy = OneActionAtATime(sentences)
        episodes = []
        began = time.perf_counter()
        for chain in chains:
            policy.steps = []
            solved = script.evaluate_sequence(
                env, policy, checker, chain, chain.tasks, sentences, defaultdict(list), False
            )
            end_state = state_digest(env.get_state_obs())
            episodes.append({"solved": solved, "steps": policy.steps, "end_state": end_state})
        seconds = time.perf_counter() - began
        env.close()
        forget_connection(env)
        return episodes, seconds

    def _calvins_script(self) -> Any:
        sys.path.append(str(self.checkout / "calvin_models"))
        sys.modules.setdefault("pyhash", SimpleNamespace(fnv1_32=lambda: None))  # type: ignore[arg-type]
        return importlib.import_module("calvin_agent.evaluation.evaluate_policy")


def steps_per_second(episodes: list[dict[str, Any]], seconds: float) -> float:
    return sum(sum(episode["steps"]) for episode in episodes) / seconds


@click.group(help=__doc__.partition("\n")[0], context_settings={"show_default": True})
@click.argument("dataset", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("calvin_checkout", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--cameras", default="static,gripper", help="Or 'none'.")
@click.option("--egl", is_flag=True, help="Render through EGL instead of on the CPU.")
@click.pass_context
def main(context: click.Context, dataset: Path, calvin_checkout: Path, cameras: str, egl: bool) -> None:
    torch.set_num_threads(1)
    names = [] if cameras == "none" else cameras.split(",")
    context.obj = Comparison(dataset / "validation", calvin_checkout, names, egl)


@main.command()
@click.option("--chains", "count", type=click.IntRange(1, 1000), default=30)
@click.pass_obj
def same(comparison: Comparison, count: int) -> None:
    """Compare each chain's score, steps and last state in sequential mode with CALVIN's loop."""
    chains = calvin_chains()[:count]
    expected, _ = comparison.calvins(chains)
    episodes = comparison.ours(CalvinScript(), chains, sequential=True)
    equal = sum(theirs.items() <= ours.items() for theirs, ours in zip(expected, episodes))
    click.echo(f"Tasks solved in CALVIN's loop: {[episode['solved'] for episode in expected]}")
    click.echo(f"Equal in sequential mode, bit for bit: {equal} of {count} chains")
    raise SystemExit(equal != count)


@main.command()
@click.option("--chains", "count", type=click.IntRange(2, 1000), default=12, help="Chains that we play.")
@click.option("--calvin-chains", "theirs", type=click.IntRange(1), default=1, help="Those that CALVIN plays.")
@click.option(
    "--batch-size", type=click.IntRange(1, 2), help="Rows that each call waits for, with two processes."
)
@click.pass_obj
def speed(comparison: Comparison, count: int, theirs: int, batch_size: int | None) -> None:
    """Measure steps per second with chunks of ten, and how full the batches are."""
    chains = calvin_chains()[:count]
    baseline = steps_per_second(*comparison.calvins(chains[:theirs]))
    one, rate, _ = comparison.ours_timed(chains)
    two, rate_of_two, rows = comparison.ours_timed(chains, processes=2, batch_size=batch_size)
    if one != two:
        raise click.ClickException("One process and two gave different results.")
    report("CALVIN's loop, steps/s", baseline)
    report("One process, steps/s", rate)
    report("One process, over CALVIN's loop", rate / baseline)
    report("Two processes, over one", rate_of_two / rate)
    if batch_size:
        report("Live rows of a batch, %", 100 * rows / batch_size)
    else:
        report("Rows per call, all of them live", rows)


if __name__ == "__main__":
    main()
