"""Wrote this folder, under PyAV 18: two frames in each kind of colours, with a plain decode's pixels."""

from pathlib import Path

import numpy as np

from tests.cameras import moving_scene, plain_decode, write_video

KINDS = {
    "bt601": {"colorspace": 5},
    "bt709": {"colorspace": 1, "color_range": 1},
    "bt709_full_range": {"colorspace": 1, "color_range": 2},
    "full_range": {"color_range": 2, "encoder": "libvpx-vp9"},
    "bt2020_444": {"colorspace": 9, "pix_fmt": "yuv444p10le"},
}
here, scene = Path(__file__).parent, moving_scene(2, 16, 32)
videos = {name: write_video(here / f"{name}.mp4", scene, **kind) for name, kind in KINDS.items()}
np.savez_compressed(here / "expected.npz", **{name: plain_decode(path) for name, path in videos.items()})
