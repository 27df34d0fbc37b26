"""Writes lerobot-VERSION/ with LeRobot, and lerobot-VERSION.npz with what that library reads back.

Run it in this folder with HF_HUB_OFFLINE=1: with LeRobot 0.3.3 for v2.1, and with 0.4.4 for v3.0.
"""

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

FOLDER = f"lerobot-{CODEBASE_VERSION}"
AXES = ["height", "width", "channels"]
FEATURES = {
    "observation.images.top": {"dtype": "video", "shape": (64, 64, 3), "names": AXES},
    "observation.images.wrist": {"dtype": "image", "shape": (6, 8, 3), "names": AXES},
    "observation.state": {"dtype": "float32", "shape": (3,), "names": {"motors": ["hip", "knee", "toe"]}},
    "action": {"dtype": "float32", "shape": (2,), "names": ["x", "y"]},
    "grid": {"dtype": "float32", "shape": (2, 3), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    "seat": {"dtype": "string", "shape": (1,), "names": None},
}

random = np.random.default_rng(0)
dataset = LeRobotDataset.create("local/toy", 10, FEATURES, FOLDER)
for episode, length in enumerate([7, 11, 8]):
    for step in range(length):
        top = np.full((64, 64, 3), (60 * episode, 20 * step, 200), np.uint8)
        top[4 * step : 4 * step + 8, 16:32] = 255
        frame = {
            "observation.images.top": top,
            "observation.images.wrist": random.integers(0, 256, (6, 8, 3), np.uint8),
            "observation.state": random.random(3, np.float32),
            "action": random.random(2, np.float32),
            "grid": random.random((2, 3), np.float32),
            "next.done": np.array([step == length - 1]),
            "seat": f"seat {episode}",
        }
        task = "pick" if step < 4 else f"place {episode}"
        if CODEBASE_VERSION == "v3.0":
            dataset.add_frame(frame | {"task": task})
        else:
            dataset.add_frame(frame, task)
    dataset.save_episode()
if CODEBASE_VERSION == "v3.0":
    dataset.finalize()

dataset = LeRobotDataset("local/toy", FOLDER, video_backend="torchcodec")
items = [dataset[row] for row in range(len(dataset))]
read = {name: np.stack([item[name] for item in items]) for name in items[0] if name != "seat"}
for camera in dataset.meta.camera_keys:
    read[camera] = np.moveaxis(np.round(read[camera] * 255).astype(np.uint8), 1, -1)
np.savez_compressed(f"{FOLDER}.npz", **read)
