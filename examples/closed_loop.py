"""Close the loop: record scripted play, convert it, train a small policy, and roll it out.

    python examples/closed_loop.py out/closed_loop            # about four minutes of CPU time
    python examples/closed_loop.py out/closed_loop_small --small

The policy sees the robot's and the scene's state and the sentence's embedding, not images, so that
it trains on a CPU. The scores are for PlayTableEnv and say nothing about CALVIN's benchmark.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from torch import nn

from playshards import NormalizeVector, ShardError, WindowDataset, WindowLoader, convert
from playshards.envs import (
    CalvinEnvWrapper,
    PlayTableEnv,
    RolloutError,
    RolloutRunner,
    annotated_starts,
    record,
    task_solved,
)

OBS_SPACE = {
    "rgb_obs": [],
    "depth_obs": [],
    "state_obs": ["robot_obs", "scene_obs"],
    "actions": ["rel_actions"],
}
# The tool's position, pitch and yaw, the gripper, the mechanisms and lights, and each block's position
# and yaw. The tool's roll is left out because it flips between -pi and pi.
KEEP = [[0, 3], [4, 7], [14, 24], [26, 30], [32, 36], [38, 39]]
WINDOW = 8


class Scale(NamedTuple):
    episodes: int
    validation_episodes: int
    frames: int
    training_steps: int
    starts_per_task: int
    max_steps: int
    tasks: tuple[str, ...] | None = None


FULL = Scale(
    episodes=120, validation_episodes=12, frames=700, training_steps=8000, starts_per_task=10, max_steps=120
)
SMALL = Scale(
    episodes=10,
    validation_episodes=2,
    frames=300,
    training_steps=500,
    starts_per_task=3,
    max_steps=60,
    tasks=("turn_on_led", "turn_off_led"),
)


class SmallPolicy(nn.Module):
    """A perceptron from state and sentence to a relative action; the last output is the gripper's logit."""

    def __init__(self, state_size: int, lang_size: int, width: int = 256) -> None:
        super().__init__()
        self.read_lang = nn.Linear(lang_size, width)
        self.read_state = nn.Linear(state_size, width)
        self.layers = nn.Sequential(
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, 7),
        )

    def forward(self, state: torch.Tensor, lang: torch.Tensor) -> torch.Tensor:
        # The embeddings have unit length; this gives their entries the same size as the state's.
        sentence = self.read_lang(lang * lang.shape[-1] ** 0.5)
        return self.layers(self.read_state(state) + sentence[:, None])

    def reset(self) -> None:
        """There is no memory to clear."""

    def step(self, obs: dict[str, Any], goal: dict[str, Any]) -> torch.Tensor:
        return self(obs["robot_obs"], goal["lang"]).clamp(-1, 1)


class RandomPolicy:
    def reset(self) -> None:
        """There is no memory to clear."""

    def step(self, obs: dict[str, Any], goal: dict[str, Any]) -> torch.Tensor:
        return torch.rand(7) * 2 - 1


def annotated_windows(split: Path, transforms: Any) -> WindowDataset:
    return WindowDataset(
        split,
        obs_space=OBS_SPACE,
        proprio_state={"keep_indices": KEEP, "normalize": True, "normalize_robot_orientation": True},
        transforms=transforms,
        key="lang",
        min_window_size=WINDOW,
        max_window_size=WINDOW,
    )


def endless(loader: WindowLoader) -> Iterator[dict[str, Any]]:
    while True:
        yield from loader  # each pass is the next epoch


def train(windows: WindowDataset, steps: int) -> SmallPolicy:
    # The model is too small to gain from threads, and they stall each other on a busy machine.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy = SmallPolicy(windows[0]["robot_obs"].shape[-1], len(windows[0]["lang"]))
    optimiser = torch.optim.AdamW(policy.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=3e-3, total_steps=steps)
    loader = WindowLoader(windows, 64)
    for step, batch in zip(range(1, steps + 1), endless(loader)):
        predicted = policy(batch["robot_obs"], batch["lang"])
        actions = batch["actions"]
        motion_loss = nn.functional.smooth_l1_loss(predicted[..., :6], actions[..., :6], beta=0.2)
        grip_loss = nn.functional.binary_cross_entropy_with_logits(
            predicted[..., 6], (actions[..., 6] > 0).float()
        )
        loss = motion_loss + 0.2 * grip_loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % (steps // 5) == 0:
            click.echo(f"step {step}: loss {loss.item():.3f}")
    return policy.eval()


def close_the_loop(folder: Path, scale: Scale, jobs: int) -> None:
    annotations = record(
        folder / "npz",
        episodes=scale.episodes,
        validation_episodes=scale.validation_episodes,
        frames=scale.frames,
        cameras=[],
        tasks=scale.tasks,
        jobs=jobs,
        progress=True,
    )
    click.echo(
        f"Recorded {scale.episodes * scale.frames} training frames, {annotations['training']} annotations"
    )
    convert(folder / "npz", folder / "shards", jobs=jobs)
    normalisers = {field: NormalizeVector() for field in OBS_SPACE["state_obs"]}
    training = annotated_windows(folder / "shards/training", normalisers)
    trained = train(training, scale.training_steps)

    validation = annotated_windows(folder / "shards/validation", training.transforms)
    starts = annotated_starts(validation, per_task=scale.starts_per_task, standard_goals=True)

    def make_env() -> CalvinEnvWrapper:
        return CalvinEnvWrapper(validation, "cpu", env=PlayTableEnv(cameras=[]))

    with RolloutRunner(make_env, task_solved, processes=jobs) as runner:
        for name, policy in (("trained", trained), ("random", RandomPolicy())):
            report = runner.run(policy, starts, max_steps=scale.max_steps, output=folder / f"{name}.json")
            click.echo(
                f"{name}: {report['successes']} of {report['rollouts']} ({report['success_rate']:.0%})"
            )


@click.command(help=__doc__.partition("\n")[0])
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--small", is_flag=True, help="A quick run on the two LED tasks.")
@click.option("--jobs", type=click.IntRange(1), default=2, show_default=True, help="Processes.")
def main(folder: Path, small: bool, jobs: int) -> None:
    try:
        close_the_loop(folder, SMALL if small else FULL, jobs)
    except (OSError, RolloutError, ShardError) as error:
        raise click.ClickException(str(error)) from error


if __name__ == "__main__":
    main()
