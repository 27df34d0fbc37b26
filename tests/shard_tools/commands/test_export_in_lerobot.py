"""The real LeRobot opens exports of real datasets, reads the same frames, and trains on them."""

import numpy as np
import pytest
import torch

from playshards import Split, convert
from tests.cameras import moving_scene, write_video
from tests.lerobot_files import CAMERA, VIDEO, converted, spelling, whole
from tests.shard_tools.commands.test_export import B_FRAMES, export

lerobot_dataset = pytest.importorskip("lerobot.datasets.lerobot_dataset", reason="needs LeRobot")
pytestmark = pytest.mark.slow

SAMPLES = {  # the source, its split, a camera and the action, and the camera's name in LeRobot
    "g1": ("real/lerobot", "train", "observation.images.cam_high", "action", "observation.images.cam_high"),
    "bridge": ("real/rlds", "train", "observation/image_1", "action", "observation.images.image_1"),
    "calvin": ("calvin_sim.zip", "validation", "rgb_static", "rel_actions", "observation.images.rgb_static"),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def pixels(item, key):
    return (item[key] * 255).round().byte().permute(1, 2, 0).numpy()


def train(dataset):
    from lerobot.policies.act.configuration_act import ACTConfig
    from lerobot.policies.factory import make_policy, make_pre_post_processors

    config = ACTConfig(
        chunk_size=4,
        n_action_steps=4,
        dim_model=32,
        dim_feedforward=32,
        n_encoder_layers=1,
        use_vae=False,
        pretrained_backbone_weights=None,
        device="cpu",
    )
    torch.manual_seed(0)
    policy = make_policy(config, ds_meta=dataset.meta)
    prepare, _ = make_pre_post_processors(config, dataset_stats=dataset.meta.stats)
    batch, optimizer = (
        prepare(torch.utils.data.default_collate([dataset[3]])),
        torch.optim.Adam(policy.parameters(), 3e-4),
    )
    for _ in range(3):
        loss, _ = policy(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_and_trains_on_a_real_sample(samples, tmp_path, name):
    source, folder, camera, action, key = SAMPLES[name]
    convert(samples / source, tmp_path / "shards", skip_bad_frames=True)
    export(tmp_path / "shards" / folder, tmp_path / "out")
    split, dataset = (
        Split(tmp_path / "shards" / folder),
        lerobot_dataset.LeRobotDataset("a/b", tmp_path / "out"),
    )
    sentences, first = split.annotations(), split.episodes[0, 0]
    assert (len(dataset), dataset.num_episodes) == (len(whole(split, action)), len(split.episodes))
    for row in (0, 9, 10, 77, len(dataset) - 1):
        assert np.array_equal(pixels(item := dataset[row], key), split.read(camera, first + row))
        assert np.array_equal(item["action"], split.read(action, first + row).astype(np.float32))
    assert dataset[int(sentences.ranges[0, 0] - first)]["task"] == sentences.texts[0]
    if name == "g1":
        ours, theirs = (
            sum(f.stat().st_size for f in d.rglob("*.*")) for d in (tmp_path / "out", samples / source)
        )
        assert ours < 1.1 * theirs

    deltas = {"action": [step / dataset.fps for step in range(4)]}
    losses = list(train(lerobot_dataset.LeRobotDataset("a/b", tmp_path / "out", delta_timestamps=deltas)))
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_it_finds_the_frames_of_episodes_that_begin_and_end_between_key_frames(tmp_path, backend):
    source = spelling(tmp_path / "source", [13, 21, 17, 19])
    write_video(source / VIDEO, moving_scene(70), options={"x264-params": f"keyint=16:{B_FRAMES}"})
    split = converted(source)
    export(tmp_path / "shards", tmp_path / "out", "--episodes", "1,3")
    dataset = lerobot_dataset.LeRobotDataset("a/b", tmp_path / "out", video_backend=backend)
    expected = split.read(CAMERA, [*range(13, 34), *range(51, 70)])
    assert np.array_equal([pixels(dataset[row], CAMERA) for row in range(40)], expected)
