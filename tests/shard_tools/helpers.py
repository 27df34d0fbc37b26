"""What the tests of converting and editing share."""

import numpy as np
import pytest

from playshards import Split, verify
from tests import datasets


def steps(first, count=5):
    return [
        {"x": np.array([n, -n], np.float32), "image": np.full((4, 6, 3), n % 251, np.uint8)}
        for n in range(first, first + count)
    ]


def record(writer, episodes, first=0, length=5):
    for number in range(episodes):
        start = first + number * length
        assert writer.add_episode(steps(start, length)) == (start, start + length - 1)


def assert_holds(split, frames):
    ids = np.arange(frames)
    assert datasets.ids_of(split.episodes) == ids.tolist()
    assert np.array_equal(split.read("x", ids)[:, 1], -ids)
    assert np.array_equal(split.read("image", ids)[:, 0, 0, 0], ids % 251)
    assert split.statistics["x"]["mean"] == pytest.approx([ids.mean(), -ids.mean()])


def doubled(split, ids):
    return 2 * split.read("actions", ids)[:, :2]


def tars(folder):
    return {path: stamp for path, stamp in datasets.stamps(folder).items() if path.suffix == ".tar"}


def assert_tidy(folder):
    manifest = Split(folder).manifest
    listed = {file.name for file in (*manifest.shards, *manifest.small_files())}
    assert set(datasets.contents(folder)) == listed | {"manifest.json"}
    assert verify(folder) == []


def small_split(folder, seed=0):
    return datasets.write_split(folder, [(0, 39)], annotations=[(5, 20)], seed=seed)
