"""Write a rollout's frames as an MP4 file."""

import re
from pathlib import Path

import cv2
import numpy as np

FRAMES_PER_SECOND = 30  # both simulators take a step this often


def write_video(folder: Path, index: int, task: str, success: bool, frames: list[np.ndarray]) -> str:
    """Write RGB `frames` into `folder` and return the file's name."""
    # A task name is the dataset's text: it may hold slashes, or anything else.
    label = re.sub(r"[^A-Za-z0-9_-]+", "_", task)[:80]
    path = folder / f"{index:05d}_{label}_{'success' if success else 'failure'}.mp4"
    height, width = frames[0].shape[:2]
    codec = cv2.VideoWriter.fourcc(*"mp4v")
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, FRAMES_PER_SECOND, (width, height))
    if not writer.isOpened():
        raise OSError(f"OpenCV cannot write {path}. Check that the folder is writable.")
    for frame in frames:
        writer.write(cv2.cvtColor(np.ascontiguousarray(frame), cv2.COLOR_RGB2BGR))
    writer.release()
    return path.name
