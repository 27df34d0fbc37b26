"""The same training with Accelerate.

accelerate launch -m examples.train_accelerate out/demo/shards/training out/run
"""

import json
from pathlib import Path

import click
import torch
from accelerate import Accelerator

from examples.policy import SmallPolicy, windows
from playshards import WindowLoader


@click.command(help=__doc__)
@click.argument("shards")
@click.argument("run", type=Path)
@click.option("--epochs", default=2)
@click.option("--batch-size", default=32)
@click.option("--steps", type=int, help="Save and stop after this many, as a job with a time limit would.")
def main(shards: str, run: Path, epochs: int, batch_size: int, steps: int | None) -> None:
    accelerator = Accelerator()
    # The loader stays out of `prepare`: it is already split over the ranks, and moves its own batches.
    loader = WindowLoader(
        windows(shards),
        batch_size,
        device=accelerator.device,
        rank=accelerator.process_index,
        world_size=accelerator.num_processes,
    )
    accelerator.register_for_checkpointing(loader)
    policy = SmallPolicy()
    model, optimizer = accelerator.prepare(policy, torch.optim.Adam(policy.parameters(), 1e-3))
    if (run / "state").exists():
        accelerator.load_state(str(run / "state"))

    run.mkdir(parents=True, exist_ok=True)
    step = 0
    with (run / f"rank-{accelerator.process_index}.jsonl").open("a") as log:
        while loader.epoch < epochs and step != steps:
            for batch in loader:
                loss = model(batch)
                optimizer.zero_grad()
                accelerator.backward(loss)
                optimizer.step()
                seen = batch["idx"][~batch["is_repeat"]].tolist()
                print(json.dumps({"epoch": loader.epoch, "loss": loss.item(), "windows": seen}), file=log)
                step += 1
                if step == steps:
                    break
            accelerator.save_state(str(run / "state"))
    accelerator.end_training()


if __name__ == "__main__":
    main()
