"""Datasets that the real LeRobot records, and tiny runs of its trainer. Tests that import it may skip."""

import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("lerobot", reason="needs LeRobot, on Python 3.12: see .ci/run")

import draccus
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets import LeRobotDataset
from lerobot.scripts import lerobot_train as script

import benchmarks.linear_policy  # noqa: F401 (it is quick, and unlike ACT it gives a loss per sample)
from playshards.pipeline.lerobot.trainer import TrainerHooks

ROOT = Path(__file__).parents[3]
DATA = ROOT / "tests/data/other_formats"
SAMPLES = Path(os.environ.get("PLAYSHARDS_SAMPLES", "/nonexistent")) / "real"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="PLAYSHARDS_SAMPLES names no real samples")
QUIET = ["--policy.device=cpu", "--policy.push_to_hub=false", "--trackio.enable=false"]
RANKS = SimpleNamespace(dp_rank=0, dp_world_size=1, device_type="cpu")
TINY = {
    "linear": "chunk_size=2 n_action_steps=2",
    "act": "chunk_size=4 n_action_steps=4 dim_model=16 n_heads=2 dim_feedforward=16 n_encoder_layers=1 "
    "n_vae_encoder_layers=1",
    "diffusion": "horizon=4 n_action_steps=2 drop_n_last_frames=1 down_dims=[16,32] "
    "diffusion_step_embed_dim=8 spatial_softmax_num_keypoints=4 use_separate_rgb_encoder_per_camera=false",
}


def tiny(policy):
    settings = [f"type={policy}", "pretrained_backbone_weights=null", *TINY[policy].split()]
    return [*(f"--policy.{setting}" for setting in settings), *QUIET, "--batch_size=4", "--log_freq=1"]


def write_dataset(root, features, lengths):
    """Random frames, recorded by LeRobot. Episodes alternate between two tasks, and end with a third."""
    random = np.random.default_rng(0)
    dataset = LeRobotDataset.create("me/toy", 10, features, root, robot_type="toy")
    for episode, length in enumerate(lengths):
        for step in range(length):
            frame = {"task": "rest" if step > 7 else f"task {episode % 2}"}
            for key, feature in features.items():
                shape, unit = feature["shape"], key.rpartition("_")[2]
                if feature["dtype"] == "string":
                    frame[key] = f"seat {episode + (step // 4 if unit == 'changing' else 0)}"
                elif unit in ("mm", "m"):
                    depth = random.integers(100, 5000, shape, np.uint16)
                    frame[key] = depth if unit == "mm" else depth.astype(np.float32) / 1000
                elif len(shape) == 3:
                    frame[key] = (
                        random.integers(0, 256, (shape[0] // 8, shape[1] // 8, 3), np.uint8)
                        .repeat(8, 0)
                        .repeat(8, 1)
                    )
                else:
                    frame[key] = (random.random(shape) * 3 - 1).astype(feature["dtype"])
            dataset.add_frame(frame)
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def camera(dtype, shape):
    depth = {"info": {"is_depth_map": True}} if shape[2] == 1 else {}
    return {"dtype": dtype, "shape": shape, "names": ["height", "width", "channels"], **depth}


def vector(dtype, *shape):
    return {"dtype": dtype, "shape": shape, "names": None}


def plain_features():
    return {
        "observation.images.top": camera("video", (64, 64, 3)),
        "observation.state": vector("float32", 5),
        "action": vector("float32", 4),
    }


def parsed(root, *flags):
    given = [*flags, *QUIET, "--dataset.repo_id=me/toy", "--num_workers=0", f"--dataset.root={root}"]
    return draccus.parse(TrainPipelineConfig, args=given)


def opened(cfg, **options):
    """Our hooks, once they have opened the data."""
    accelerator = SimpleNamespace(device=torch.device("cpu"))
    stock = SimpleNamespace(
        make_accelerator=lambda cfg: accelerator, make_pre_post_processors=script.make_pre_post_processors
    )
    hooks = TrainerHooks(stock, options)
    hooks.make_accelerator(cfg)
    return hooks
