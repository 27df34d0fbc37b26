"""The recipes on docs/recipes.md, as written there, against a plain reading of the npz files."""

import json
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from playshards import Goal, WindowDataset, WindowLoader, WindowStream
from tests import datasets
from tests.datasets import assert_same
from tests.doc_examples import python_blocks

PAGE = Path(__file__).parents[3] / "docs/recipes.md"
NAMES = ["hulc_vis", "hulc_lang", "flower", "mdt", "seer", "seer_play", "gr1", "gr_mg", "taco_rl"]


@pytest.fixture(scope="module")
def recipes(shards, tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("recipes"), {}
    (folder / "shards").symlink_to(shards)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for code in python_blocks(PAGE):
            exec(code, names)
    return names


@pytest.fixture(scope="module")
def files(npz):
    ids = datasets.ids_of(datasets.EPISODES)
    return {i: dict(np.load(datasets.frame_path(npz / "training", i))) for i in ids}


class Plain:
    """One window, read frame by frame."""

    def __init__(self, files, window, start, last):
        self.files, self.window, self.start, self.last = files, window, start, last
        self.episode_last = next(b for a, b in datasets.EPISODES if a <= start <= b)
        self.size = window["window_size"]

    def check(self, name, offsets, last=None, zeros=False):
        last = self.last if last is None else last
        field = {"actions": "rel_actions"}.get(name, name)
        ids, values = self.start + np.asarray(offsets), []
        for frame_id in ids.ravel():
            value = self.files[min(frame_id, last)][field].copy()
            if frame_id > last and zeros:
                value[:] = 0
            elif frame_id > last and name == "actions":
                value[:-1] = 0
            values.append(value.transpose(2, 0, 1) if name == "rgb_static" else value.astype(np.float32))
        found = self.window["rgb_obs"][name] if name == "rgb_static" else self.window[name]
        assert np.array_equal(found.flatten(0, ids.ndim - 1)[: ids.size], values)
        if "mask" in self.window:
            assert np.array_equal(self.window["mask"][name][: len(ids)], ids <= last)
        return found

    def goal(self, choices, last):
        """The offset of the last image, which must be one of these, or clamped because they pass the end."""
        image = self.window["rgb_obs"]["rgb_static"][-1].numpy().transpose(1, 2, 0)
        offset = next(
            o for o in choices if np.array_equal(self.files[min(self.start + o, last)]["rgb_static"], image)
        )
        assert self.window["mask"]["rgb_static"][-1]
        return offset


def classic(plain, length):
    for name in ("rgb_static", "robot_obs", "actions"):
        assert len(plain.check(name, range(length), last=plain.start + plain.size - 1)) == length


def chunks(frames, length):
    return [[t + step for step in range(length)] for t in range(frames)]


def hulc(plain):
    assert 20 <= plain.size <= min(32, plain.last - plain.start)
    classic(plain, 32)


def flower(plain):
    assert len(plain.check("rgb_static", [0])) == len(plain.check("robot_obs", [0])) == 1
    assert len(plain.check("actions", range(10))) == 10


def mdt(plain):
    assert len(plain.check("rgb_static", [0, 3])) == 3
    plain.check("actions", range(10))
    plain.goal(range(10 + 21, 10 + min(50, plain.last - plain.start) + 1), plain.episode_last)


def seer(plain):
    assert len(plain.check("rgb_static", range(12))) == 12
    assert plain.check("actions", chunks(12, 3)).shape == (12, 3, 7)


def gr1(plain, frames=10):
    assert len(plain.check("rgb_static", range(10), zeros=True)) == frames
    plain.check("robot_obs", range(10), zeros=True)
    assert plain.check("actions", chunks(10, 10), zeros=True).shape == (10, 10, 7)


def gr_mg(plain):
    gr1(plain, frames=11)
    plain.goal(range(10, 35), plain.last)


def taco_rl(plain):
    assert 8 <= plain.size <= 16
    assert len(plain.check("rgb_static", range(16), last=plain.start + plain.size - 1)) == 17
    plain.check("actions", range(16), last=plain.start + plain.size - 1)
    plain.goal(range(plain.size, plain.size + 200), plain.episode_last)


CHECKS = dict(zip(NAMES, [hulc, hulc, flower, mdt, seer, seer, gr1, gr_mg, taco_rl]))


def ranges_of(name, dataset):
    if dataset.with_lang:
        return datasets.ANNOTATIONS
    play = [(5200, 5209), (5275, 5429), (5491, 5725), (1000, 1001), (1041, 1069), (1070, 1081), (1082, 1089)]
    return play if name == "seer_play" else datasets.EPISODES


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_window_equals_a_plain_reading(recipes, files, name):
    dataset = recipes[name]
    expected = [
        (start, last, row)
        for row, (first, last) in enumerate(ranges_of(name, dataset))
        for start in range(first, last + 1 - dataset.min_window_size)
    ]
    assert len(dataset) == len(expected)
    for window in WindowStream(dataset):
        start, last, row = expected[window["idx"]]
        CHECKS[name](Plain(files, window, start, last))
        assert window.get("lang_text") == (f"do thing {row}" if dataset.with_lang else None)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("name", NAMES)
def test_the_loader_equals_the_stream_and_resumes(recipes, name, shuffle):
    def stream():
        return WindowStream(recipes[name], shuffle, decoded_bytes=800_000)

    expected, loader = list(DataLoader(stream(), batch_size=50)), WindowLoader(stream(), 50)
    assert_same(next(iter(loader)), expected[0])
    resumed = WindowLoader(stream(), 50)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert_same(list(resumed), expected[1:])


@pytest.mark.parametrize("decay", [1.0, 0.7])
def test_goals_have_their_distribution_and_agree_between_fields(shards, files, decay):
    goal = Goal(2, 9, decay, origin=1)
    offsets = {"state_obs": [goal], "actions": [0, goal]}
    dataset = WindowDataset(shards / "training", datasets.STATE_ONLY, offsets=offsets, frames=[(5200, 5700)])
    by_value = {np.float32(arrays["robot_obs"][0]): frame_id for frame_id, arrays in files.items()}
    drawn = []
    for batch in WindowLoader(WindowStream(dataset), 500, batches_per_epoch=30):
        ids = np.array([by_value[value] for value in batch["robot_obs"][:, 0, 0].numpy()])
        assert np.array_equal(batch["actions"][:, 1], np.float32([files[i]["rel_actions"] for i in ids]))
        drawn += list(ids - dataset.episode_lookup[batch["idx"]])
    weights = np.r_[0, 0, 0, decay ** np.arange(2, 10)]
    assert np.bincount(drawn) / len(drawn) == pytest.approx(weights / weights.sum(), abs=0.012)


def test_validation_goals_stay_fixed(shards):
    dataset = WindowDataset(shards / "validation", offsets={"rgb_obs": [Goal(1, 30)]})
    loader = WindowLoader(WindowStream(dataset, None))
    assert_same(list(loader), list(loader))


def test_history_and_strides_clamp_at_both_ends(shards, files):
    dataset = WindowDataset(shards / "training", key="lang", offsets={"rgb_static": [-4, -1, 0, 40, 80]})
    window = dataset[2]
    expected = [files[i]["rgb_static"] for i in (5210, 5211, 5212, 5252, 5274)]
    assert np.array_equal(window["rgb_obs"]["rgb_static"].movedim(1, 3), expected)
    assert window["mask"]["rgb_static"].tolist() == [False, True, True, True, False]
    assert len(window["rgb_obs"]["rgb_gripper"]) == 32


def test_only_the_chunks_that_are_needed_are_read(shards, monkeypatch):
    offsets = {"rgb_obs": [0, 30], "depth_obs": [0]}
    dataset = WindowDataset(shards / "training", offsets=offsets, frame_cache_bytes=0)
    dataset[3, 16]  # loads the low-dimensional fields
    store, sizes = dataset.split.store, []
    read_into = store.read_into

    def recording(file, offset, size, buffers, wait):
        sizes.append(size)
        return read_into(file, offset, size, buffers, wait=True)

    monkeypatch.setattr(store, "read_into", recording)
    dataset[3, 16]
    assert len(sizes) == 5
    assert sum(sizes) < 1.1 * 8 * (2 * 240 + 2 * 75 + 320)
