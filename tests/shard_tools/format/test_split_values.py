"""Quantiles, values per episode, and fields that have shards of their own."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from playshards import ShardError, Split, convert
from playshards.shard_tools import ranges
from playshards.shard_tools.fields import Field
from playshards.shard_tools.format.contents import Contents
from playshards.shard_tools.format.manifest import added_shard_name
from playshards.shard_tools.writing.shard_file import ShardFile
from tests.cameras import publish, write_split

VERSION1 = Path(__file__).parents[2] / "data/version1/training"
FRAMES = [{"state": np.array([n, -n * n], np.int16), "done": np.array(n == 5)} for n in range(100)]


def test_version_1_has_quantiles_though_it_stores_none():
    split = Split(VERSION1)
    actions = split.read("actions", ranges.frame_ids(split.clips.ranges))
    for key, share in (("q01", 0.01), ("q99", 0.99)):
        assert split.statistics["actions"][key] == np.quantile(actions, share, axis=0).tolist()
    assert pickle.loads(pickle.dumps(split.statistics)) == split.statistics
    with pytest.raises(ShardError, match="has no statistics"):
        split.quantiles("rgb_static")


def test_quantiles_leave_out_the_zeros_that_stand_for_a_short_fields_last_value(tmp_path):
    (tmp_path / "source").mkdir()
    actions = 5 + np.arange(18.0).reshape(2, 9, 1)
    for number, own in enumerate(actions):
        np.savez(tmp_path / f"source/episode_{number}.npz", state=np.zeros((10, 2)), action=own)
    convert(tmp_path / "source", tmp_path / "out", jobs=1)
    assert Split(tmp_path / "out").statistics["action"]["q01"] == [np.quantile(actions, 0.01)]


def test_past_the_limit_quantiles_come_from_evenly_spaced_clips(tmp_path, monkeypatch):
    monkeypatch.setattr("playshards.shard_tools.format.statistics.EXACT_BYTES", 200)
    split = write_split(tmp_path / "split", FRAMES, clips=[25, 50, 75])
    sampled = np.r_[0:25, 50:75]
    assert split.quantiles("state")["q99"] == [np.quantile(x, 0.99) for x in (sampled, -(sampled**2))]
    assert split.quantiles("done") == {"q01": [0.0], "q99": [pytest.approx(0.01)]}


def test_values_per_episode_keep_their_meaning(tmp_path):
    values = {
        "success": [True, np.False_],
        "seed": [2**62 + 1, 3],
        "goal": np.array([[0.1, np.nan], [3, 4]], np.float32),
        "path": ["ä/1", "2"],
        "ragged": [[1], [2, 3]],
        "partial": [1.5, None],
    }
    episodes = np.array([[60, 99], [0, 59]])
    split = write_split(
        tmp_path / "split", FRAMES, episodes=episodes, episode_values=values, metadata={"fps": 30}
    )
    found = split.episode_values
    assert np.array_equal(found["goal"], values.pop("goal"), equal_nan=True)
    assert {name: found[name].tolist() for name in values} == values
    assert split.episodes[found["success"]].tolist() == [[60, 99]]
    assert split.metadata == {"fps": 30}
    assert (Split(VERSION1).episode_values, Split(VERSION1).metadata) == ({}, {})


def test_a_field_in_shards_of_its_own_survives_an_append(tmp_path):
    def shard(name, fields, clips):
        with (folder / name).open("wb") as file:
            tar = ShardFile(file, name, fields, "fast")
            for first, last in clips:
                for n in range(first, last + 1):
                    tar.add(n, {**FRAMES[n], "twice": np.array(2 * n)})
                tar.end_clip()
            return tar.finish()

    folder, added, files = tmp_path / "split", Field("twice", np.dtype(int), ()), {}
    split = write_split(folder, FRAMES[:60], clips=[10], shards=[40])
    records = [
        shard(added_shard_name(2, n), [added], split.clips.ranges[split.clips.shards == n]) for n in (0, 1)
    ]
    split = publish(folder, Contents.of(split).with_field(split.manifest, files, added, records), files)
    contents, keys = (
        Contents.of(split),
        ("split", "profile", "language_only", "scenes", "annotations", "side_files", "left_out"),
    )
    contents.add(shard("shard-000002.tar", contents.fields, [(60, 99)]))
    entries = {key: getattr(split.manifest, key) for key in keys}
    split = publish(folder, contents.manifest(files, np.array([[0, 99]]), **entries), files)
    assert [split.manifest.shards_of(name) for name in ("state", "twice")] == [[0, 1, 4], [2, 3, 4]]
    assert np.array_equal(split.read("twice", range(100)), 2 * split.read("state", range(100))[:, 0])
    assert split.statistics["twice"]["max"] == [198]


def test_read_into_takes_long_runs_and_refuses_an_array_that_does_not_fit(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(90, 200, 200), dtype=np.uint8)
    frames[20:60] //= 128
    reader = write_split(tmp_path / "split", [{"a": frame} for frame in frames], clips=[50]).reader("a")
    out = np.zeros_like(frames)
    reader.read_into(np.arange(3, 88), out[3:88])
    assert np.array_equal(out[3:88], frames[3:88])
    assert not out[:3].any() | out[88:].any()
    with pytest.raises(ValueError, match="contiguous"):
        reader.read_into(np.arange(45), out[::2])
