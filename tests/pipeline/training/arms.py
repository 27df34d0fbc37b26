"""Small LeRobot datasets of made-up arms, whose values the tests know, and ways to load them."""

import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tests.cameras import write_video

DATA = Path(__file__).parents[2] / "data/other_formats"
V2 = DATA / "lerobot-v2.1"
V3 = DATA / "lerobot-v3.0"
RLDS = DATA / "rlds"
TOP = "observation.images.top"
WRIST = "observation.images.wrist"
STATE = "observation.state"
JOINTS = ["shoulder", "elbow", "gripper"]
STEPS = 30


def poses(episode, width=3):
    """Joint n swings by 5 around 40 n."""
    phases = np.arange(STEPS)[:, None] / (5 + np.arange(width)) + episode
    return (40 * np.arange(width) + 5 * np.sin(phases)).astype(np.float32)


def following(episode, width=3, scale=1):
    """The action leads the state by half a unit."""
    return {STATE: poses(episode, width) * scale, "action": (poses(episode, width) + 0.5) * scale}


def summary(values):
    stats = {kind: np.atleast_1d(getattr(values, kind)(0)).tolist() for kind in ("min", "max", "mean", "std")}
    return stats | {"count": [len(values)]}


def write_arm(folder, columns=following, episodes=3, *, names=JOINTS, fps=10, robot="arm", camera=TOP):
    """A dataset of version 2.0, with true statistics. `columns` gives an episode's arrays."""
    (folder / "meta").mkdir(parents=True)
    all_arrays = []
    for episode in range(episodes):
        steps = np.arange(STEPS)
        arrays = columns(episode) | {
            "timestamp": (steps / fps).astype(np.float32),
            "frame_index": steps,
            "episode_index": np.full(STEPS, episode),
            "index": steps + STEPS * episode,
            "task_index": 0 * steps,
        }
        all_arrays.append(arrays)
        table = pa.table({key: pa.array(list(values)) for key, values in arrays.items()})
        pq.write_table(table, folder / f"episode_{episode}.parquet")
        if camera:
            frames = np.full((STEPS, 32, 48, 3), 60, np.uint8)
            frames[:, :8, :16] = 200
            write_video(folder / f"{camera}_{episode}.mp4", frames, rate=fps)

    whole = {key: np.concatenate([arrays[key] for arrays in all_arrays]) for key in all_arrays[0]}
    features = {}
    for key, values in whole.items():
        own_names = names if names and values.shape[1:] == (len(names),) else None
        features[key] = {"dtype": values.dtype.name, "shape": values.shape[1:] or [1], "names": own_names}
    if camera:
        features[camera] = {"dtype": "video", "shape": [32, 48, 3], "names": ["height", "width", "channels"]}
    info = {
        "codebase_version": "v2.0",
        "robot_type": robot,
        "fps": fps,
        "total_episodes": episodes,
        "total_frames": STEPS * episodes,
        "chunks_size": 1000,
        "splits": {"train": f"0:{episodes}"},
        "data_path": "episode_{episode_index}.parquet",
        "video_path": "{video_key}_{episode_index}.mp4",
        "features": features,
    }
    rows = [{"episode_index": n, "tasks": ["wave"], "length": STEPS} for n in range(episodes)]
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "wave"}))
    (folder / "meta/stats.json").write_text(json.dumps({key: summary(own) for key, own in whole.items()}))
    return folder


def tag_quarter_turn(video):
    """Sets the matrix in an mp4's track header, as a phone does that is held upright."""
    content = bytearray(video.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, 0, 1 << 16, 0, -(1 << 16), 0)
    video.write_bytes(content)


def change_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def mixture(folder, *entries, **top):
    """A mixture's file. JSON is YAML too."""
    (folder / "mix.yaml").write_text(json.dumps({**top, "datasets": entries}, default=str))
    return folder / "mix.yaml"


def joined(batches):
    batches = list(batches)
    whole = {}
    for key, first in batches[0].items():
        if torch.is_tensor(first):
            whole[key] = torch.cat([batch[key] for batch in batches])
        else:
            whole[key] = [item for batch in batches for item in batch[key]]
    return whole
