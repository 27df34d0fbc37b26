import json
import shutil
from itertools import islice

import pytest

from playshards import Mixture, Split, WindowDataset, WindowLoader, WindowStream, add_field, annotate, convert
from playshards.shard_tools.format.manifest import checksum_of
from playshards.transforms import AddGaussianNoise, RandomShiftsAug
from tests import datasets
from tests.datasets import STATE_ONLY, assert_same, seen

SHUFFLES = ["auto", "global", "streaming", None]


def loaders(dataset, shuffle, world, batch_size, state=None, **keywords):
    streams = [WindowStream(dataset, shuffle, 7, rank, world, decoded_bytes=150_000) for rank in range(world)]
    made = [WindowLoader(stream, batch_size, **keywords) for stream in streams]
    for loader in made if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return made


@pytest.mark.slow
@pytest.mark.parametrize("keywords", [{}, {"drop_last": True}, {"batches_per_epoch": 12}])
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_restoring_at_every_step_gives_the_whole_remainder(shards, shuffle, keywords):
    transforms = {"rgb_static": RandomShiftsAug(2), "robot_obs": AddGaussianNoise()}
    dataset = WindowDataset(shards / "training", transforms=transforms)
    loader = loaders(dataset, shuffle, 3, 32, **keywords)[2]
    loader.set_epoch(4)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    after, following = loader.state_dict(), seen(loader)
    for step, state in enumerate(states):
        resumed = loaders(dataset, shuffle, 3, 32, state, **keywords)[2]
        resumed.set_epoch(4)
        assert (len(resumed), resumed.state_dict()) == (len(batches), state)
        assert_same(list(resumed), batches[step:])
    assert seen(resumed) == seen(loaders(dataset, shuffle, 3, 32, after, **keywords)[2]) == following
    assert len(json.dumps(states[-1])) < 700


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize(
    "jobs", [[(2, 16, 5), (3, 16, None)], [(5, 8, 3), (1, 50, 2), (5, 8, 1), (64, 3, None)]]
)
def test_other_ranks_get_each_remaining_window_once(shards, shuffle, jobs):
    dataset, state, windows, done = WindowDataset(shards / "training", STATE_ONLY), None, [], 0
    for world, batch_size, steps in jobs:
        job = loaders(dataset, shuffle, world, batch_size, state)
        (length,) = {len(loader) for loader in job}
        for loader in job:
            batches = list(islice(loader, steps))
            assert len(batches) == (steps or length - done)
            windows += seen(batches)
        state, done = job[0].state_dict(), done + len(batches)
        assert all(loader.state_dict() == state for loader in job)
    assert sorted(windows) == sorted(seen(loaders(dataset, shuffle, 1, 32)[0]))


@pytest.mark.slow
def test_restoring_reads_nothing_of_what_came_before(shards):
    calls = []
    dataset = WindowDataset(shards / "training", transforms={"rgb_static": lambda x: calls.append(1) or x})
    (loader,) = loaders(dataset, "global", 1, 32)
    list(islice(loader, 20))
    calls.clear()
    list(loaders(dataset, "global", 1, 32, loader.state_dict())[0])
    assert len(calls) == len(dataset) - 20 * 32


@pytest.mark.parametrize(
    ("keywords", "difference"),
    [
        ({"max_window_size": 30}, "max_window_size was 32, is 30"),
        ({"min_window_size": 20}, "min_window_size was 16, is 20"),
        ({"key": "lang"}, "key was 'vis', is 'lang'"),
        ({"validation": True}, "validation was False"),
        ({"obs_space": STATE_ONLY}, "fields was"),
        ({"offsets": {"actions": [0, 1]}}, "offsets"),
        ({"scenes": ["scene_A"]}, "subset"),
    ],
)
def test_other_window_settings_are_refused(shards, keywords, difference):
    state = WindowLoader(WindowStream(WindowDataset(shards / "training"))).state_dict()
    with pytest.raises(ValueError, match=difference):
        WindowLoader(WindowStream(WindowDataset(shards / "training", **keywords))).load_state_dict(state)


@pytest.mark.slow
def test_other_data_seeds_and_states_are_refused(short_shards, tmp_path):
    def loader(folder, key="vis", **keywords):
        return WindowLoader(WindowStream(WindowDataset(folder, key=key), **keywords))

    state, lang_state = loader(short_shards).state_dict(), loader(short_shards, "lang").state_dict()
    convert(datasets.write_split(tmp_path / "npz", seed=1), tmp_path / "other")
    moved = shutil.copytree(short_shards, tmp_path / "moved")
    annotate(moved, [(305, 340), (100, 130)], ["a", "b"], replace=True)
    loader(moved).load_state_dict(state)
    for refusing, given, message in [
        (loader(tmp_path / "other"), state, "the frames or episodes differ"),
        (loader(moved, "lang"), lang_state, "annotation set"),
        (loader(moved, seed=1), state, "seed was 0, is 1"),
        (loader(moved), {**state, "version": 3}, "newer playshards"),
        (loader(moved), {**state, "batches": -1}, "batches=-1"),
        (loader(moved), {}, "not a state"),
        (loader(moved), {"version": 2}, "damaged"),
        (loader(moved), {"version": 1}, "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            refusing.load_state_dict(given)


def test_a_state_outlives_the_adding_of_fields_that_it_does_not_read(short_shards, tmp_path):
    folder = shutil.copytree(short_shards, tmp_path / "copy")

    def loader(*extra):
        space = {"state_obs": ["robot_obs"], "actions": ["actions"], "extra": list(extra)}
        return WindowLoader(WindowStream(WindowDataset(folder, space)), 8)

    def add(name, scale, **options):
        add_field(folder, name, lambda split, ids: split.read("actions", ids)[:, 0] * scale, **options)

    first = loader()
    expected, before = seen(loader())[8:], next(iter(first)) and first.state_dict()
    add("reward", 1)
    manifest = Split(folder).manifest
    all_tars = checksum_of([manifest.episodes_content, [shard.content for shard in manifest.shards]])
    as_released = json.loads(json.dumps(before))
    as_released["parts"][""]["settings"]["data"] = all_tars
    reading = loader("reward").state_dict()
    add("value", 2)
    for state in (before, as_released):
        resumed = loader()
        resumed.load_state_dict(state)
        assert seen(resumed) == expected
    loader("reward").load_state_dict(reading)
    add("reward", 3, replace=True)
    with pytest.raises(ValueError, match="the frames or episodes differ"):
        loader("reward").load_state_dict(reading)


def test_a_dataset_that_has_changed_may_begin_anew_while_the_others_go_on(shards):
    def loader(**keywords):
        parts = {"a": WindowDataset(shards / "training", STATE_ONLY)}
        parts["b"] = WindowDataset(shards / "validation", STATE_ONLY, **keywords)
        return WindowLoader(Mixture(parts), 16)

    def windows(batches, name):
        pairs = (pair for batch in batches for pair in zip(batch["source"], batch["idx"].tolist()))
        return [idx for source, idx in pairs if source == name]

    first, second = loader(), loader(min_window_size=20)
    before = list(islice(first, 9))
    with pytest.raises(ValueError, match="b/min_window_size was 16, is 20"):
        second.load_state_dict(first.state_dict())
    changes = second.load_state_dict(first.state_dict(), restart_changed=True)
    assert changes == ["b/min_window_size was 16, is 20"]
    after = list(second)
    assert sorted(windows(before + after, "a")) == [*range(len(first.dataset.parts["a"]))]
    assert sorted(windows(after, "b")) == [*range(len(second.dataset.parts["b"]))]


def test_a_lone_dataset_that_has_changed_may_begin_the_next_epoch(short_shards):
    first = WindowLoader(WindowDataset(short_shards), 8)
    next(iter(first))
    second = WindowLoader(WindowDataset(short_shards, min_window_size=20), 8)
    assert second.load_state_dict(first.state_dict(), restart_changed=True) == [
        "min_window_size was 16, is 20"
    ]
    assert (second.epoch, len(seen(second))) == (1, len(second.dataset))


def test_a_lone_dataset_goes_on_where_it_was_in_a_mixture(shards):
    alone = WindowLoader(WindowDataset(shards / "training", STATE_ONLY), 16)
    found = [idx for idx, _ in seen(islice(alone, 9))]
    mixed = WindowLoader(
        Mixture({"new": WindowDataset(shards / "validation", STATE_ONLY), "old": alone.dataset})
    )
    mixed.load_state_dict(json.loads(json.dumps(alone.state_dict(), sort_keys=True)))
    found += [idx for b in mixed for source, idx in zip(b["source"], b["idx"].tolist()) if source == "old"]
    assert sorted(found) == [*range(len(alone.dataset))]
