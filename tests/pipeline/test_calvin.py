"""What CALVIN's data module, callbacks and models expect of a dataset and its folder."""

import hydra
import numpy as np
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from tests import datasets


def test_the_drop_in_class(shards):
    config = OmegaConf.create(
        {
            "_target_": "playshards.calvin.ShardDataset",
            "key": "lang",
            "save_format": "npz",
            "batch_size": 8,
            "num_workers": 2,
            "pad": True,
            "skip_frames": 1,
            "min_window_size": 20,
            "max_window_size": 32,
            "aux_lang_loss_window": 8,
            "pretrain": False,
            "lang_folder": "lang_annotations",
            "obs_space": datasets.OBS_SPACE,
            "proprio_state": {"n_state_obs": 8, "keep_indices": [[0, 7], [14, 15]], "normalize": True},
        }
    )
    before = datasets.stamps(shards)
    assert [dict(np.load(path)) for path in (shards / "training").glob("*.npz")] == [{}]
    dataset = hydra.utils.instantiate(config, datasets_dir=shards / "validation", transforms={})
    batch = next(iter(DataLoader(dataset, dataset.batch_size, num_workers=dataset.num_workers)))
    assert batch["robot_obs"].shape == (8, 32, 8)
    assert np.array_equal(batch["lang"], dataset.lang_ann[dataset.lang_lookup[:8], 0])
    assert dataset.episode_lookup[0] == 5210

    folder = dataset.abs_datasets_dir
    assert folder.name == "validation"
    assert (folder / ".hydra/merged_config.yaml").is_file()
    goals = np.load(folder / dataset.lang_folder / "embeddings.npy", allow_pickle=True).item()
    assert (goals["task_0"]["ann"], goals["task_0"]["emb"].shape) == (["do it"], (1, 1, 6))
    sentences = np.load(folder / dataset.lang_folder / "auto_lang_ann.npy", allow_pickle=True).item()
    np.testing.assert_equal(sentences, datasets.annotation_dict(datasets.ANNOTATIONS))
    assert datasets.stamps(shards) == before
