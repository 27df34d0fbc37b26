"""Whether the auto shuffle mixes well enough to learn from: a small policy's validation loss, by order.

SHARDS has the splits `training` and `validation`, which should not repeat their frames. A seed chooses the
first weights and the order. Training without a shuffle shows what a bad order costs.
"""

import statistics
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks.measuring import decoded_budget, report
from examples.policy import SmallPolicy, windows
from playshards import WindowLoader


def validation_loss(loader: WindowLoader, validation: WindowLoader, seed: int, epochs: int) -> float:
    torch.manual_seed(seed)
    policy = SmallPolicy()
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            policy(batch).backward()
            optimizer.step()
            schedule.step()
    total = 0.0
    count = 0
    with torch.no_grad():
        for batch in validation:
            total += policy(batch).item() * len(batch["idx"])
            count += len(batch["idx"])
    return total / count


@click.command(help=__doc__)
@click.argument("shards", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--epochs", type=click.IntRange(1), default=3, show_default=True)
def main(shards: Path, seeds: int, epochs: int) -> None:
    torch.set_num_threads(1)  # the other cores load
    training = windows(str(shards / "training"))
    validation = WindowLoader(windows(str(shards / "validation")), shuffle=None)
    orders: dict[str, dict[str, Any]] = {
        "global": {"shuffle": "global"},
        "auto": {"shuffle": "auto", "decoded_bytes": decoded_budget(training)},
        "no shuffle": {"shuffle": None},
    }
    losses = {}
    for name, order in orders.items():
        losses[name] = [
            validation_loss(WindowLoader(training, seed=seed, **order), validation, seed, epochs)
            for seed in range(seeds)
        ]
        each = " ".join(f"{loss:.4f}" for loss in losses[name])
        click.echo(f"{name:<14} mean {statistics.mean(losses[name]):.4f}   by seed {each}")
    worst = max(losses["global"])
    report("auto's mean loss / global's worst", statistics.mean(losses["auto"]) / worst)


if __name__ == "__main__":
    main()
