"""Choosing episodes and start frames."""

import warnings

import h5py
import numpy as np
import pytest
from omegaconf import OmegaConf

from playshards import ShardError, ShardWriter, Split, WindowDataset, WindowLoader, WindowStream, convert
from playshards.pipeline.windows.episodes import held_out_episodes
from tests import datasets
from tests.datasets import ANNOTATIONS, EPISODES, STATE_ONLY, assert_same, read_npz


@pytest.fixture
def subset(shards):
    return lambda **keywords: WindowDataset(shards / "training", STATE_ONLY, **keywords)


def episodes_of(dataset):
    starts = dataset.episode_lookup
    return [n for n, (a, b) in enumerate(dataset.split.episodes) if ((a <= starts) & (starts <= b)).any()]


@pytest.mark.parametrize(
    "listed", [[3, 1], np.array([1, 3, 3]), range(1, 4, 2), {1, 3}, OmegaConf.create([1, 3])]
)
def test_episodes_by_number(subset, listed):
    assert subset(episodes=listed).episode_lookup.tolist() == [*range(1000, 1054), *range(1082, 1135)]
    assert set(subset(episodes=listed, key="lang").lang_lookup) == {1, 3}


def test_adjacent_episodes_stay_apart(subset):
    chosen = subset(episodes=[1, 2], min_window_size=4)
    assert chosen.episode_lookup.tolist() == [*range(1000, 1066), *range(1070, 1078)]


def test_episodes_by_predicate(npz, subset):
    seen = []
    subset(episodes=seen.append)
    assert [(e.number, (e.first, e.last)) for e in seen] == list(enumerate(EPISODES))
    assert seen[0].sentences == [f"do thing {n}" for n in (0, 4, 2, 5)]
    assert (seen[1].tasks, seen[2].sentences, len(seen[2]), seen[2].values) == (["task_1"], [], 12, {})
    assert np.array_equal(seen[2].read("actions"), read_npz(npz / "training", "actions", range(1070, 1082)))
    assert episodes_of(subset(episodes=lambda e: "do thing 3" in e.sentences or len(e) > 500)) == [0, 3]


def test_episodes_by_the_values_that_their_source_recorded(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, success in enumerate([True, False, True]):
            demo = file.create_group(f"data/demo_{number}")
            demo["actions"], demo.attrs["success"] = np.zeros((20, 7)), success
    convert(tmp_path / "demos.hdf5", tmp_path / "out")
    assert episodes_of(WindowDataset(tmp_path / "out", episodes=lambda e: e.values["success"])) == [0, 2]


def sides(folder, **keywords):
    keywords |= {"min_window_size": 1, "max_window_size": 1}
    return [episodes_of(WindowDataset(folder, validation=side, **keywords)) for side in (False, True)]


@pytest.fixture
def twenty_episodes(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number in range(20):
            file[f"data/demo_{number}/actions"] = np.zeros((3, 2))
    convert(tmp_path / "demos.hdf5", tmp_path / "shards")
    return tmp_path / "shards"


def test_a_holdout_splits_the_episodes(twenty_episodes):
    training, validation = sides(twenty_episodes, holdout=0.25)
    assert sorted(training + validation) == list(range(20))
    assert validation == [2, 9, 12, 14, 18]  # saved states and published results rely on this draw
    assert sides(twenty_episodes, holdout=0.25, holdout_seed=1)[1] != validation
    assert set(sides(twenty_episodes, holdout=0.1)[1]) < set(validation)
    assert [len(sides(twenty_episodes, holdout=share)[1]) for share in (0.001, 0.999)] == [1, 19]
    assert sides(twenty_episodes, holdout=0.25, episodes=range(10)) == [
        [n for n in side if n < 10] for side in (training, validation)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("recorded_from_nothing", [False, True])
def test_added_episodes_move_no_other_to_the_other_side(twenty_episodes, tmp_path, recorded_from_nothing):
    folder = tmp_path / "new" if recorded_from_nothing else twenty_episodes
    writer = ShardWriter(folder)
    earlier = np.zeros((30, 0), bool)
    for added in (2, 1, 17):
        for _ in range(added):
            writer.add_episode({"actions": np.zeros((3, 2))})
        split = Split(folder)
        held_out = np.array([held_out_episodes(split, 0.25, seed) for seed in range(30)])
        assert np.array_equal(held_out[:, : earlier.shape[1]], earlier)
        assert held_out.any(axis=1).all() and not held_out.all(axis=1).any()
        assert np.abs(held_out.sum(axis=1) - 0.25 * len(split.episodes)).max() <= 2
        earlier = held_out
    assert sides(folder, holdout=0.25, holdout_seed=7)[1] == np.flatnonzero(held_out[7]).tolist()


def test_given_starts_keep_their_full_windows(subset):
    whole, chosen = subset(), subset(starts=[1003, 5300, 5200, 5300])
    assert chosen.episode_lookup.tolist() == [5200, 5300, 1003]
    assert_same(chosen[1, 32]["actions"], whole[100, 32]["actions"])
    np.random.seed(0)
    assert {chosen[1]["window_size"] for _ in range(150)} == set(range(16, 33))
    sentences = subset(key="lang", starts=[5220, 1010, 5300])
    assert [sentences[n]["lang_text"] for n in range(len(sentences))] == [f"do thing {n}" for n in (0, 1, 4)]
    assert ANNOTATIONS[0] == ANNOTATIONS[4]
    with pytest.warns(UserWarning, match="no window starts at 1060"):
        assert len(subset(starts=[1003, 1060])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"episodes": [1]}, {"episodes": [3]}),
        ({"episodes": lambda e: e.number == 0}, {}),
        ({"starts": range(5200, 5700, 10)}, {"starts": range(5201, 5701, 10)}),
        ({"holdout": 0.5, "holdout_seed": 0}, {"holdout": 0.5, "holdout_seed": 1}),
    ],
)
def test_a_subset_is_part_of_a_saved_state(subset, shuffle, one, other):
    first, same, different = (WindowLoader(WindowStream(subset(**k), shuffle), 16) for k in (one, one, other))
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    same.load_state_dict(state)
    assert_same(list(same), list(batches))
    with pytest.raises(ValueError, match="subset"):
        different.load_state_dict(state)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"episodes": [1, 4, -1]}, ShardError, "no episode 4, -1. It has 0 to 3"),
        ({"episodes": [True, False, True, True]}, TypeError, "list of episode numbers"),
        ({"episodes": 3}, TypeError, "list of episode numbers"),
        ({"episodes": lambda e: e.values["success"]}, ShardError, "'success'.* values are: none"),
        ({"episodes": lambda e: e.read("reward")}, ShardError, "no field 'reward'"),
        ({"holdout": 1}, ValueError, "below 1"),
        ({"holdout_seed": 3}, ValueError, "needs holdout"),
        ({"starts": [5200, 7]}, ShardError, "7, outside every episode"),
        ({"starts": [5200.5]}, TypeError, "list of frame ids"),
    ],
)
def test_bad_subsets(subset, keywords, error, message):
    with pytest.raises(error, match=message):
        subset(**keywords)


def test_a_start_that_is_given_twice_warns(short_shards):
    with pytest.warns(UserWarning, match="starts has 305 more than once"):
        assert len(WindowDataset(short_shards, starts=[305, 305, 305, 306])) == 2


def test_episodes_without_a_sentence_are_named_where_the_others_have_one(short_shards, tmp_path):
    convert(datasets.write_split(tmp_path / "npz", annotations=[(300, 360), (140, 147)]), tmp_path / "shards")
    with pytest.warns(UserWarning, match="episodes 1 have no sentence"):
        WindowDataset(tmp_path / "shards", key="lang")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        WindowDataset(tmp_path / "shards", key="lang", episodes=[0, 2], min_window_size=4)
        WindowDataset(short_shards, key="lang")  # play data, annotated here and there


def test_tasks_also_match_sentences(short_shards):
    chosen = WindowDataset(short_shards, key="lang", tasks=["do thing 1"])
    assert chosen.episode_lookup.tolist() == list(range(100, 115))
    assert len(WindowDataset(short_shards, key="lang", tasks=["do thing 1", "task_0"])) == 15 + 20


def test_an_idle_start_and_a_pause_can_be_trimmed_from_under_a_sentence(tmp_path):
    convert(datasets.write_split(tmp_path / "npz", annotations=datasets.SHORT_EPISODES), tmp_path / "shards")
    keywords = {"key": "lang", "min_window_size": 2, "max_window_size": 2, "offsets": {"state_obs": [-1, 0]}}
    frames = [(310, 313), (350, 360), (130, 139)]
    assert not len(WindowDataset(tmp_path / "shards", frames=frames, trim=False, **keywords))
    trimmed = WindowDataset(tmp_path / "shards", frames=frames, **keywords)
    assert (
        trimmed.identity()
        == WindowDataset(tmp_path / "shards", frames=frames, trim=True, **keywords).identity()
    )
    assert trimmed.episode_lookup.tolist() == [310, 311, *range(350, 359), *range(130, 138)]
    assert [window["lang_text"] for window in trimmed] == ["do thing 0"] * 11 + ["do thing 1"] * 8
    assert trimmed[0]["mask"]["robot_obs"].tolist() == [False, True]


def test_an_annotation_of_play_data_is_cut_only_on_request(short_shards):
    keywords = {"key": "lang", "frames": [(100, 125)]}
    assert not len(WindowDataset(short_shards, **keywords))
    assert WindowDataset(short_shards, trim=True, **keywords).episode_lookup.tolist() == list(range(100, 110))
