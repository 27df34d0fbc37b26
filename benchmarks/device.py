"""Decoded waves on a device: their rate against the bus, and a fed training step against a resident one.

It uses at most four cores. With `--device cpu` the same code runs, and the bus is a copy within memory.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

from benchmarks import measuring
from benchmarks.measuring import medians, report
from playshards import WindowLoader

MOST_CORES = 4
WARM_UP_STEPS = 3
Batch = Mapping[str, Any]


class Policy(nn.Module):
    """Three convolutions over every frame of each camera, about as large as HULC's encoders."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self.eyes = nn.ModuleDict({name: self._encoder() for name in batch["rgb_obs"]})
        self.head = nn.Linear(64 * len(self.eyes), batch["actions"].shape[-1])

    @staticmethod
    def _encoder() -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(3, 32, 8, 4, 2),
            nn.ReLU(),
            nn.Conv2d(32, 64, 4, 2, 1),
            nn.ReLU(),
            nn.Conv2d(64, 64, 3, 1, 1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
        )

    def forward(self, batch: Batch) -> torch.Tensor:
        seen = [eye(batch["rgb_obs"][name].flatten(0, 1) / 255) for name, eye in self.eyes.items()]
        return nn.functional.mse_loss(self.head(torch.cat(seen, dim=1)), batch["actions"].flatten(0, 1))


def seconds_each(
    device: torch.device, items: Iterator[Any], count: int, use: Callable[[Any], object]
) -> float:
    """The mean time to take and use an item, after a warm-up, and until the device has finished."""

    def finished(count: int) -> float:
        for item in islice(items, count):
            use(item)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    began = finished(WARM_UP_STEPS)
    return (finished(count) - began) / count


@click.command(help=__doc__)
@measuring.data_option
@measuring.work_option
@measuring.frames_option
@measuring.repeats_option
@click.option("--device", "name", default="cuda", show_default=True, help="cuda, cuda:N or cpu.")
@click.option("--batch-size", type=click.IntRange(1), default=32, show_default=True)
@click.option("--steps", type=click.IntRange(1), help="Training steps per repeat.  [default: an epoch]")
def main(
    data: Path, work: Path, frames: int, repeats: int, name: str, batch_size: int, steps: int | None
) -> None:
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise click.ClickException("torch finds no GPU. `--device cpu` runs the same code without one.")
    windows = measuring.design_windows(measuring.design_shards(data, work, frames))
    cores = sorted(os.sched_getaffinity(0))[:MOST_CORES]
    for thread in Path("/proc/self/task").iterdir():  # libraries have started some already
        os.sched_setaffinity(int(thread.name), cores)
    torch.set_num_threads(len(cores))

    budget = measuring.decoded_budget(windows)
    loader = WindowLoader(windows, batch_size, device=device, drop_last=True, decoded_bytes=budget)
    resident = next(iter(loader))
    epoch = len(loader)
    padded_bytes = sum(images.numel() * images.element_size() for images in resident["rgb_obs"].values())
    on_host = torch.ones(padded_bytes, dtype=torch.uint8, pin_memory=device.type == "cuda")
    on_device = torch.empty_like(on_host, device=device)
    policy = Policy(resident).to(device)
    optimizer = torch.optim.Adam(policy.parameters())

    def endless() -> Iterator[Batch]:
        return chain.from_iterable(repeat(loader))

    def train(batch: Batch) -> None:
        optimizer.zero_grad()
        policy(batch).backward()
        optimizer.step()

    seconds = medians(
        {
            "bus": lambda: seconds_each(device, repeat(on_host), 20, lambda b: on_device.copy_(b, True)),
            "loader": lambda: seconds_each(device, endless(), epoch, len),
            "resident": lambda: seconds_each(device, repeat(resident), steps or epoch, train),
            "fed": lambda: seconds_each(device, endless(), steps or epoch, train),
        },
        repeats,
    )
    click.echo(
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'No GPU'}, {len(cores)} cores"
    )
    report("padded windows that the bus carries, per second", batch_size / seconds["bus"])
    report("windows from the loader, per second", batch_size / seconds["loader"])
    report("loader / bus", seconds["bus"] / seconds["loader"])
    report("training step on a resident batch, ms", 1e3 * seconds["resident"])
    report("fed step / resident step", seconds["fed"] / seconds["resident"])


if __name__ == "__main__":
    main()
