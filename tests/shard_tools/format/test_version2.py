"""Shards of format version 2 must open in every later release. Never regenerate these files.

The split has every kind of codec, a field that was added later, and a journal. Its expected pictures come
from Pillow, OpenCV and a plain decode with PyAV; of the videos, every second pixel is kept.
"""

from pathlib import Path

import numpy as np
import pytest
import webdataset

from playshards import Split, WindowDataset, decode_member, verify

FOLDER = Path(__file__).parents[2] / "data/version2/training"
EXPECTED = dict(np.load(FOLDER.parent / "expected.npz"))
CODECS = {
    "actions": "lossless",
    "av1": "source (video)",
    "depth": "source (png)",
    "h264": "source (video)",
    "jpeg": "source (jpeg)",
    "opencv": "source (jpeg_bgr)",
    "shrunk": "jpeg:80 (lossy), resized from 16x16x3",
    "twice": "lossless",
}
LEVELS = 3  # by which libraries and processors may differ in turning YUV into RGB


def check(name, frames, rows=slice(None)):
    expected = EXPECTED[name][rows]
    frames = frames[:, ::2, ::2] if "video" in CODECS[name] else frames
    assert (frames.dtype, frames.shape) == (expected.dtype, expected.shape)
    assert np.abs(frames - expected.astype(float)).max() <= (LEVELS if frames.ndim == 4 else 0), name


def test_the_split_is_whole():
    split = Split(FOLDER)
    assert verify(FOLDER) == []
    assert (split.manifest.version, bool(split.manifest.journal)) == (2, True)
    assert {name: field.describe_codec() for name, field in split.fields.items()} == CODECS
    assert split.episodes.tolist() == [[0, 8], [9, 14], [15, 16], [17, 20], [21, 23]]
    assert split.episode_values["success"].tolist() == [True, False, True, None, None]
    assert split.metadata == {"fps": 30}
    assert split.annotations().texts == ["push the block"]
    assert split.statistics["twice"]["max"] == [92, 94]
    assert split.statistics["twice"]["q99"] == pytest.approx([91.08, 93.08])


@pytest.mark.parametrize("name", CODECS)
def test_every_frame_of_every_field(name):
    if "video" in CODECS[name]:
        pytest.importorskip("av", reason="needs the video extra")
    split = Split(FOLDER)
    check(name, split.read(name, range(24)))
    check(name, np.stack([split.read(name, frame) for frame in range(24)]))


def test_a_window():
    windows = WindowDataset(
        FOLDER, {"rgb_obs": ["jpeg"], "actions": ["twice"]}, min_window_size=4, max_window_size=4
    )
    window = windows[7]  # the first episode has six
    check("jpeg", np.moveaxis(window["rgb_obs"]["jpeg"].numpy(), 1, 3), slice(10, 14))
    check("twice", window["actions"].numpy(), slice(10, 14))


def test_stock_webdataset_reads_every_member():
    pytest.importorskip("av", reason="needs the video extra")
    members = {name: {} for name in CODECS}
    for clip in webdataset.WebDataset(list(map(str, FOLDER.glob("*.tar"))), shardshuffle=False).decode(
        decode_member
    ):
        for key in clip.keys() - {"__key__", "__url__", "__local_path__"}:
            members[key.split(".")[0]][clip["__key__"]] = clip[key]
    for name, clips in members.items():
        check(name, np.concatenate([clips[key] for key in sorted(clips)]))
