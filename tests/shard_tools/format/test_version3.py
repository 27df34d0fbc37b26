"""Shards of format version 3 must open in every later release. Never regenerate these files.

The split has a video of 12-bit depth, with the codes that were encoded, and one that asks for a quarter turn,
with a plain decode that NumPy turned.
"""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from playshards import Split, decode_member, verify

FOLDER = Path(__file__).parents[2] / "data/version3/training"


@pytest.mark.parametrize(("name", "levels"), [("depth", 0), ("turned", 3)])
def test_every_frame(name, levels):
    pytest.importorskip("av", reason="needs the video extra")
    split, expected = Split(FOLDER), np.load(FOLDER.parent / "expected.npz")[name]
    assert (split.manifest.version, verify(FOLDER)) == (3, [])
    with tarfile.open(FOLDER / "shard-000000.tar") as tar:
        members = [decode_member(m.name, tar.extractfile(m).read()) for m in tar if name in m.name]
    for frames in (split.read(name, range(8)), np.concatenate(members)):
        assert (frames.dtype, frames.shape) == (expected.dtype, expected.shape)
        assert np.abs(frames - expected.astype(float)).max() <= levels  # processors round YUV differently
