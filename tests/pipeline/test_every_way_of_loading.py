"""Bad frames are planted and episodes chosen at random. Every way out of the shards must agree with NumPy."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader, default_collate

from playshards import Mixture, ShardWriter, WindowDataset, WindowLoader, WindowStream, exclude
from playshards.lerobot import make_loader
from playshards.transforms import NormalizeVector

pytestmark = pytest.mark.slow

FPS = 10
WILD = 1e5
DARKEST = 20  # a mixture would mask a black camera
CAMERA = "observation.images.top"
STATE = "observation.state"
ACTION = "action"


@dataclass
class Case:
    """The first column of the state is the frame's id, and every pixel is that much above `DARKEST`."""

    folder: Path
    episodes: np.ndarray  # the (first, last) frame of each
    chosen: list[int]
    values: dict[str, np.ndarray]
    bad: dict[str, np.ndarray]  # whether each frame is
    offsets: dict[str, list[int]]

    def held(self, field):
        """For a window at every frame: the frames that it holds, and which of them are no padding."""
        firsts, lasts = np.repeat(self.episodes, np.diff(self.episodes)[:, 0] + 1, axis=0).T
        if field == ACTION:
            lasts = lasts - np.isnan(self.values[ACTION][lasts, 0])
        wanted = np.arange(len(firsts))[:, None] + self.offsets[field]
        frames = wanted.clip(firsts[:, None], lasts[:, None])
        return frames, frames == wanted

    def in_episodes(self, numbers):
        return np.isin(self.episodes[:, 1].searchsorted(np.arange(self.episodes[-1, 1] + 1)), numbers)

    def starts(self, numbers):
        sound = self.in_episodes(numbers) & ~np.isnan(self.values[ACTION][:, 0])
        for field in self.offsets:
            sound &= ~self.bad[field][self.held(field)[0]].any(axis=1)
        return np.flatnonzero(sound)

    def statistics(self, field):
        frames, real = (array[self.starts(self.chosen)] for array in self.held(field))
        trained_on = self.values[field][frames[real]]
        return trained_on.mean(axis=0), trained_on.std(axis=0)

    def keywords(self):
        offsets = {
            "rgb_obs": self.offsets[CAMERA],
            "state_obs": self.offsets[STATE],
            "actions": self.offsets[ACTION],
        }
        return {"offsets": offsets, "episodes": self.chosen}

    def dataset(self):
        transforms = {"state_obs": NormalizeVector(), "actions": NormalizeVector()}
        return WindowDataset(self.folder, transforms=transforms, **self.keywords())


@pytest.fixture(scope="module", params=range(4))
def case(request, tmp_path_factory):
    random = np.random.default_rng(request.param)
    lengths = random.integers(6, 30, size=8)
    count = lengths.sum()
    episodes = np.stack([lengths.cumsum() - lengths, lengths.cumsum() - 1], axis=1)
    values = {
        CAMERA: np.broadcast_to(
            DARKEST + np.arange(count, dtype=np.uint8)[:, None, None, None], (count, 32, 32, 3)
        ),
        STATE: np.c_[np.arange(count), random.normal(100, 10, count)],
        ACTION: random.normal([0, 100, 200], 10, (count, 3)),
        "not_loaded": random.normal(size=(count, 2)),
    }
    bad = {field: random.random(count) < 0.03 for field in values}
    for field in (STATE, ACTION):
        values[field][bad[field], 1] = WILD
    values[ACTION][episodes[random.random(8) < 0.5, 1]] = np.nan

    folder = tmp_path_factory.mktemp("planted") / "training"
    writer = ShardWriter(folder, fps=FPS, relative_actions=False)
    for first, last in episodes:
        writer.add_episode({field: rows[first : last + 1] for field, rows in values.items()}, sentence="move")
    exclude(folder, [(field, n, n, "planted") for field in bad for n in np.flatnonzero(bad[field]).tolist()])

    history = list(range(-random.integers(3), 1))
    offsets = {CAMERA: [0], STATE: history, ACTION: list(range(-random.integers(2), random.integers(1, 9)))}
    chosen = np.flatnonzero(random.permutation(8) < 5).tolist()
    return Case(folder, episodes, chosen, values, bad, offsets)


def through_lightning(case):
    lightning = pytest.importorskip("playshards.lightning")
    section = {group: [{"_target_": "NormalizeVector"}] for group in ("state_obs", "actions")}
    data = lightning.WindowDataModule(
        case.folder, batch_size=7, transforms={"train": section}, **case.keywords()
    )
    return data.train_dataloader()


WAYS = {
    "dataset": lambda case: [default_collate(list(case.dataset()))],
    "DataLoader": lambda case: DataLoader(case.dataset(), 7, shuffle=True),
    "stream": lambda case: DataLoader(WindowStream(case.dataset()), 7),
    "WindowLoader": lambda case: WindowLoader(case.dataset(), 7),
    "in waves": lambda case: WindowLoader(case.dataset(), 7, decoded_bytes=100_000),
    "Mixture": lambda case: WindowLoader(Mixture({"only": case.dataset()}), 7),
    "Lightning": through_lightning,
}


def joined(batches, *path):
    found = list(batches)
    for key in path:
        found = [value[key] for value in found]
    return np.concatenate(found)


@pytest.mark.filterwarnings("ignore:.*a batch has only")
@pytest.mark.parametrize("way", WAYS)
def test_the_windows_touch_no_bad_frame_and_are_normalised_with_their_own_statistics(case, way):
    batches = list(WAYS[way](case))
    starts = joined(batches, "rgb_obs", CAMERA)[:, 0, 0, 0, 0] - DARKEST
    assert sorted(starts) == case.starts(case.chosen).tolist()
    for field, key in ((STATE, "robot_obs"), (ACTION, "actions")):
        frames, real = case.held(field)
        mean, std = case.statistics(field)
        assert np.array_equal(joined(batches, "mask", key), real[starts])
        assert np.allclose(joined(batches, key), (case.values[field][frames[starts]] - mean) / std, atol=1e-4)


def test_make_loader_gives_the_same_windows_and_their_statistics(case):
    seconds = {key: [offset / FPS for offset in offsets] for key, offsets in case.offsets.items()}
    loader = make_loader(case.folder, 7, seconds, episodes=case.chosen)
    batches = list(loader)
    starts = joined(batches, STATE)[:, -1, 0].astype(int)
    assert sorted(starts) == case.starts(case.chosen).tolist()
    for field in (STATE, ACTION):
        frames, real = case.held(field)
        assert np.array_equal(joined(batches, f"{field}_is_pad"), ~real[starts])
        assert np.allclose(joined(batches, field), case.values[field][frames[starts]], atol=1e-4)
        found = loader.meta.stats[field]
        assert np.allclose([found["mean"], found["std"]], case.statistics(field), atol=1e-3)


def test_an_export_holds_every_sound_frame_and_no_other(case, command, tmp_path):
    pytest.importorskip("av")
    command("export", case.folder, tmp_path / "export", "--format", "lerobot")
    rows = pq.read_table(tmp_path / "export/data").to_pydict()
    frames = np.array(rows[STATE])[:, 0].astype(int)
    exported = [field for field in case.bad if field in (*rows, CAMERA)]
    sound = ~np.any([case.bad[field] for field in exported], axis=0) & ~np.isnan(case.values[ACTION][:, 0])
    assert frames.tolist() == np.flatnonzero(sound).tolist()
    # No chunk may leap over a gap, so an episode ends at each.
    assert (np.diff(frames)[np.diff(rows["episode_index"]) == 0] == 1).all()
    stats = json.loads((tmp_path / "export/meta/stats.json").read_text())
    for field in (STATE, ACTION):
        kept = case.values[field][sound]
        assert np.allclose(
            [stats[field]["mean"], stats[field]["std"]], [kept.mean(0), kept.std(0)], atol=1e-3
        )
