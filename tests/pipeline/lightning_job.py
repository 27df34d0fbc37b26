"""A Lightning job that logs the windows it sees, and carries on from its checkpoint."""

import json
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch

from playshards.lightning import WindowDataModule
from tests.datasets import STATE_ONLY, seen


class Logging(pl.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, torch.nn.Linear(15, 1)

    def record(self, kind, batch):
        parts = [batch["vis"], batch["lang"]] if "vis" in batch else [batch]
        line = {
            "epoch": self.current_epoch,
            "step": self.global_step,
            "windows": [idx for idx, _ in seen(parts)],
        }
        with (self.run / f"{kind}-{self.global_rank}.jsonl").open("a") as log:
            print(json.dumps(line), file=log)
        return self.layer(parts[0]["robot_obs"]).square().mean()

    def training_step(self, batch):
        return self.record("train", batch)

    def validation_step(self, batch):
        self.record("val", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train(shards, run, max_steps, key="vis"):
    run.mkdir(exist_ok=True)
    checkpoint = pl.callbacks.ModelCheckpoint(
        run, "last", every_n_train_steps=1, enable_version_counter=False
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        max_epochs=3,
        max_steps=max_steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        callbacks=[checkpoint],
    )
    transforms = {"train": {"robot_obs": [{"_target_": "NormalizeVector"}]}}
    data = WindowDataModule(shards, key=key, batch_size=64, obs_space=STATE_ONLY, transforms=transforms)
    trainer.fit(Logging(run), datamodule=data, ckpt_path=next(run.glob("last.ckpt"), None))


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
