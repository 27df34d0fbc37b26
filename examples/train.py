"""Train under torchrun, and carry on from the checkpoint with any number of ranks.

torchrun --standalone --nproc-per-node 2 -m examples.train out/demo/shards/training out/run
"""

import json
import os
from pathlib import Path
from typing import Literal

import click
import torch
import torch.distributed as dist

from examples.policy import SmallPolicy, windows
from playshards import Mixture, WindowDataset, WindowLoader


def join_the_job() -> torch.device:
    """Join the ranks that torchrun has started, and return this one's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def training_data(shards: str, others: dict[str, float]) -> WindowDataset | Mixture:
    if not others:
        return windows(shards)
    weights = {shards: 1.0, **others}
    return Mixture({name: windows(name) for name in weights}, weights)


@click.command(help=__doc__)
@click.argument("shards")
@click.argument("run", type=Path)
@click.option("--epochs", default=2)
@click.option("--batch-size", default=32)
@click.option("--save-every", default=100, help="Steps between checkpoints.")
@click.option("--shuffle", type=click.Choice(["auto", "global", "streaming"]), default="auto")
@click.option("--decoded-bytes", type=int, help="Memory per rank for decoded frames.")
@click.option(
    "--mix", type=(str, float), multiple=True, metavar="SHARDS WEIGHT", help="Beside SHARDS, of weight 1."
)
def main(
    shards: str,
    run: Path,
    epochs: int,
    batch_size: int,
    save_every: int,
    shuffle: Literal["auto", "global", "streaming"],
    decoded_bytes: int | None,
    mix: tuple[tuple[str, float], ...],
) -> None:
    device = join_the_job()
    data = training_data(shards, dict(mix))
    loader = WindowLoader(data, batch_size, device=device, shuffle=shuffle, decoded_bytes=decoded_bytes)
    policy = SmallPolicy().to(device)
    model = torch.nn.parallel.DistributedDataParallel(policy)
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)

    checkpoint = run / "checkpoint.pt"
    step = 0
    run.mkdir(parents=True, exist_ok=True)
    if checkpoint.exists():
        saved = torch.load(checkpoint, device, weights_only=True)
        policy.load_state_dict(saved["policy"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]

    def save() -> None:
        dist.barrier()  # every rank has logged this step
        if dist.get_rank() == 0:  # the loader's state is the same on every rank
            parts = {"policy": policy.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**parts, "loader": loader.state_dict(), "step": step}, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)

    with (run / f"from-step-{step}-rank-{dist.get_rank()}.jsonl").open("w", buffering=1) as log:
        for epoch in range(loader.epoch, epochs):
            loader.set_epoch(epoch)
            for batch in loader:
                loss = model(batch)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                fresh = (~batch["is_repeat"]).nonzero()[:, 0].tolist()
                line = {
                    "epoch": epoch,
                    "step": step,
                    "loss": loss.item(),
                    "windows": batch["idx"][fresh].tolist(),
                }
                if mix:
                    line["sources"] = [batch["source"][sample] for sample in fresh]
                print(json.dumps(line), file=log)
                if step % save_every == 0:
                    save()
            save()
            if dist.get_rank() == 0:
                print(f"epoch {epoch}: step {step}, {loader.wait_fraction:.0%} of the time spent waiting")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
