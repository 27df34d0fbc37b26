"""What the tests of storage share."""

import resource
from contextlib import contextmanager

import numpy as np

from playshards import WindowDataset, WindowLoader, WindowStream
from tests import datasets

SPARSE = {"offsets": {"rgb_obs": [0], "depth_obs": [0]}, "fraction": 0.1}


def batches(location, **keywords):
    return list(WindowLoader(WindowStream(WindowDataset(location, **SPARSE, **keywords)), threads=2))


def reads_right(split, frame_id=1000):
    return np.array_equal(split.read("rgb_static", [frame_id])[0], datasets.frame(frame_id)["rgb_static"])


@contextmanager
def limited(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)
