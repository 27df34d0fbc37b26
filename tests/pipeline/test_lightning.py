"""What the data module hands on to datasets, streams and loaders."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import playshards
from playshards import Mixture, WindowDataset, WindowLoader, WindowStream
from tests.datasets import STATE_ONLY, assert_same

# Importing Lightning is slow.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::UserWarning", "ignore:episodes 2 are too short"),
]


def data_module(*arguments, **keywords):
    return playshards.lightning.WindowDataModule(*arguments, **keywords)


@pytest.mark.parametrize("shuffle", ["global", "streaming", "auto"])
def test_keys_share_the_decoded_bytes(shards, shuffle):
    data = data_module(shards, key=("vis", "lang"), shuffle=shuffle, decoded_bytes=1 << 20, seed=3)
    stream = WindowStream(WindowDataset(shards / "training"), shuffle, 3, decoded_bytes=1 << 19)
    assert_same([batch["vis"] for batch in data.train_dataloader()], list(WindowLoader(stream)))
    assert len(list(data.val_dataloader())) == 22
    with pytest.raises(ValueError, match="decoded_bytes"):
        data_module(shards, shuffle=shuffle, decoded_bytes=1 << 60).train_dataloader()


def test_a_mixture_and_a_batch_hook(shards, short_shards):
    parts = {
        "long": WindowDataset(shards / "training", STATE_ONLY),
        "short": WindowDataset(short_shards, STATE_ONLY),
    }
    mixture = Mixture(parts, weights={"long": 1, "short": 1})
    data = data_module(mixture, val_dataset=parts["short"], on_batch=lambda batch: batch | {"hooked": True})
    expected = [batch | {"hooked": True} for batch in WindowLoader(WindowStream(mixture))]
    assert_same(list(data.train_dataloader()), expected)
    assert [batch["hooked"] for batch in data.val_dataloader()] == [True] * 3
    with pytest.raises(ValueError, match="needs val_dataset"):
        data_module(mixture).val_dataloader()


def test_subsets_reach_the_split_that_they_describe(shards):
    def starts(**keywords):
        data = data_module(shards, obs_space=STATE_ONLY, **keywords)
        return [set(side["vis"].episode_lookup) for side in (data.train_datasets, data.val_datasets)]

    training, validation = starts(holdout=0.5)
    assert len(training) + len(validation) == len(training | validation) == 682
    assert list(map(len, starts(episodes=[1], starts=[1000]))) == [1, 682]
    assert list(map(len, starts(episodes=lambda episode: episode.first == 1000))) == [54, 54]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"min_windw_size": 3}, "min_windw_size"),
        ({"key": "language"}, "key="),
        ({"val_dataset": []}, "val_dataset"),
    ],
)
def test_bad_keywords_are_refused_at_construction(shards, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        data_module(shards, **keywords)


def test_a_ready_dataset_takes_no_dataset_keywords(shards):
    with pytest.raises(ValueError, match="a dataset already"):
        data_module(WindowDataset(shards / "training"), min_window_size=3)


def test_other_names_for_the_splits(shards, short_shards, tmp_path):
    (tmp_path / "train").symlink_to(shards / "training")
    (tmp_path / "val").symlink_to(short_shards)
    data = data_module(tmp_path)
    assert (len(data.train_datasets["vis"]), len(data.val_datasets["vis"])) == (682, 69)
    assert len(data_module(short_shards).train_datasets["vis"]) == 69
    with pytest.raises(playshards.ShardError, match="holdout"):
        data_module(short_shards).val_dataloader()


def test_lightning_is_given_no_float64_tensor_to_move_to_mps(shards):
    from playshards.lightning import WindowDataModule

    data = WindowDataModule(shards, obs_space=STATE_ONLY)
    exact = next(iter(data.val_dataloader()))["state_info"]["scene_obs"]
    data.trainer = SimpleNamespace(strategy=SimpleNamespace(root_device=torch.device("mps")))
    loader = data.val_dataloader()
    found = next(iter(loader))["state_info"]["scene_obs"]
    assert not torch.is_tensor(found)
    assert np.array_equal(found, exact)
    assert loader.dataset.validation


def test_the_data_module_trains_under_pytorch_lightning(shards):
    import pytorch_lightning as pl

    from playshards.lightning import WindowDataModule

    warnings.filterwarnings("ignore", "You have overridden|You passed in a `val_dataloader`")
    steps = []

    class Policy(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(15, 1)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch["lang"]

        def training_step(self, batch):
            steps.append(self.trainer.datamodule.modalities)
            return self.layer(batch["robot_obs"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0,
    )
    data = WindowDataModule(
        shards, key=["vis", "lang"], obs_space=STATE_ONLY, batches_per_epoch=2, skip_frames=2
    )
    trainer.fit(Policy(), datamodule=data)
    assert steps == [["vis", "lang"]] * 2
