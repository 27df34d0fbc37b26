"""LeRobot datasets of any size, with an H.264 camera, for measuring and testing their conversion."""

import io
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FPS = 30
CAMERA = "observation.images.top"
TASK = "Wipe the table."
_ENCODED_FRAMES = 250  # longer videos repeat these


def write_lerobot(
    folder: Path,
    lengths: Sequence[int],
    version: str = "v2.1",
    size: tuple[int, int] = (32, 48),
    key_interval: int = 10,
    episodes_per_file: int = 1000,
) -> Path:
    """Before v3.0, each episode has its own files. `observation.state` is (episode, step)."""
    shared = version == "v3.0"
    if shared:
        step = episodes_per_file
        data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    else:
        step = 1
        data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    info: dict[str, Any] = {
        "codebase_version": version,
        "fps": FPS,
        "total_episodes": len(lengths),
        "chunks_size": 1000,
        "splits": {"train": f"0:{len(lengths)}"},
        "data_path": data_path,
        "video_path": video_path,
        "features": {
            CAMERA: {"dtype": "video", "shape": [*size, 3]},
            "observation.state": {"dtype": "float32", "shape": [2]},
            "action": {"dtype": "float32", "shape": [1]},
        },
    }
    listed = []
    for number, first in enumerate(range(0, len(lengths), step)):
        own = lengths[first : first + step]
        seconds = 0.0
        keys = {
            "episode_index": first,
            "episode_chunk": first // 1000,
            "chunk_index": 0,
            "file_index": number,
        }
        pq.write_table(_table(first, own), _made(folder / info["data_path"].format(**keys)))
        video = _made(folder / info["video_path"].format(video_key=CAMERA, **keys))
        video.write_bytes(video_bytes(sum(own), size, key_interval))
        for index, length in enumerate(own, first):
            row: dict[str, Any] = {"episode_index": index, "tasks": [TASK], "length": length}
            if shared:
                for prefix in ("data", f"videos/{CAMERA}"):
                    row |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": number}
                row[f"videos/{CAMERA}/from_timestamp"] = seconds
                seconds += length / FPS
                row[f"videos/{CAMERA}/to_timestamp"] = seconds
            listed.append(row)
    _made(folder / "meta/info.json").write_text(json.dumps(info))
    if shared:
        pq.write_table(
            pa.Table.from_pylist(listed), _made(folder / "meta/episodes/chunk-000/file-000.parquet")
        )
        pq.write_table(pa.table({"task_index": [0], "task": [TASK]}), folder / "meta/tasks.parquet")
    else:
        (folder / "meta/episodes.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in listed))
        (folder / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": TASK}))
    return folder


@cache
def video_bytes(count: int, size: tuple[int, int], key_interval: int) -> bytes:
    """An mp4 of a drifting pattern. Above 250 frames, the count must be a multiple of 250."""
    encoded = min(count, _ENCODED_FRAMES)
    file = io.BytesIO()
    pattern = np.random.default_rng(0).integers(0, 256, (size[0] // 8, size[1] // 8, 3), np.uint8)
    pattern = pattern.repeat(8, axis=0).repeat(8, axis=1)
    with av.open(file, "w", "mp4") as container:
        options = {"preset": "veryfast", "x264-params": f"keyint={key_interval}:scenecut=0"}
        stream = container.add_stream("libx264", FPS, options, height=size[0], width=size[1])
        frames = (av.VideoFrame.from_ndarray(np.roll(pattern, number, axis=1)) for number in range(encoded))
        packets = [packet for frame in frames for packet in stream.encode(frame)] + stream.encode(None)
        for first in range(0, count, encoded):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream = stream
                copy.time_base = packet.time_base
                copy.is_keyframe = packet.is_keyframe
                copy.pts = first + (packet.pts or 0)
                copy.dts = first + (packet.dts or 0)
                copy.duration = 1
                container.mux(copy)
    return file.getvalue()


def _table(first: int, lengths: Sequence[int]) -> pa.Table:
    episodes = np.repeat(np.arange(first, first + len(lengths)), lengths)
    steps = np.concatenate([np.arange(length) for length in lengths])
    state = np.stack([episodes, steps], axis=1).astype(np.float32)
    return pa.table(
        {
            "observation.state": pa.FixedSizeListArray.from_arrays(state.ravel(), 2),
            "action": pa.FixedSizeListArray.from_arrays(-state[:, 1], 1),
            "timestamp": (steps / FPS).astype(np.float32),
            "episode_index": episodes,
            "task_index": np.zeros_like(steps),
        }
    )


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
