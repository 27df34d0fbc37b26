"""Which windows exist and what they hold, against a slow model that takes one step at a time."""

import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from playshards import Goal, ShardWriter, WindowDataset, exclude, restore
from playshards.shard_tools.format.window_table import WindowTable
from tests.datasets import ids_of

pytestmark = pytest.mark.filterwarnings("ignore:episodes .* are too short")

LENGTHS = [23, 1, 2, 31, 9, 17]
ENDS = np.cumsum(LENGTHS)
EPISODES = [(int(end - length), int(end - 1)) for end, length in zip(ENDS, LENGTHS)]
PLACEHOLDERS = {EPISODES[number][1] for number in (0, 1, 4)}  # these episodes end with an action of NaN
ACTIONS = np.random.default_rng(0).normal(size=(ENDS[-1], 3)).astype(np.float32)
ACTIONS[sorted(PLACEHOLDERS)] = np.nan
SPACE = {"rgb_obs": ["camera"], "state_obs": ["state"], "actions": ["action"]}
GROUP_OF = {"camera": "rgb_obs", "state": "state_obs", "action": "actions"}
RATES = [(30, 30), (30, 10), (30, 15), (5, 30), (30, 20), (20, 30), (50, 7), (10, 25), (29.97, 10)]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The camera and the state hold their frame's id."""
    folder = tmp_path_factory.mktemp("definition")
    writer = ShardWriter(folder)
    for first, last in EPISODES:
        ids = np.arange(first, last + 1)
        pictures = np.broadcast_to(ids[:, None, None, None], (len(ids), 6, 6, 3)).astype(np.uint8)
        steps = {"camera": pictures, "state": ids[:, None] * 1.0, "action": ACTIONS[ids], "unused": ids}
        assert writer.add_episode(steps, sentence="move") == (first, last)
    return folder


@pytest.fixture
def folder(stored):
    yield stored
    restore(stored)


class Model:
    """The windows of one range."""

    def __init__(self, first, last, pace, deltas, offsets):
        self.first = first
        self.last = last
        self.episode_last = next(end for begin, end in EPISODES if begin <= first <= end)
        self.pace = pace
        self.deltas = deltas
        self.offsets = offsets

    def steps_until(self, last):
        return math.ceil((last + 1 - self.first) / self.pace)

    def valid(self, field, last):
        return last - (field == "action" and last in PLACEHOLDERS)

    def shares(self, field, step, last):
        """How much of which frames a step takes."""
        time = step * self.pace
        if field != "action" or not self.deltas:
            return {min(last, self.first + math.floor(time + Fraction(1, 2))): 1}
        frames = range(math.floor(time), min(math.ceil(time + self.pace), last + 1 - self.first))
        return {self.first + n: min(n + 1, time + self.pace) - max(n, time) for n in frames}

    def held(self, field, start, size, max_size):
        """For each position, its frames and whether it is real. Goals are at their nearest."""
        for entry in self.offsets[GROUP_OF[field]]:
            last = self.valid(field, self.last)
            if isinstance(entry, Goal):
                last = self.episode_last if entry.within == "episode" else self.last
                step = start + (size - 1 if entry.origin == "end" else entry.origin) + entry.nearest
                yield self.shares(field, min(step, self.steps_until(last) - 1), last), True
                continue
            final = self.steps_until(last) - 1
            if entry == "window":
                final = min(final, start + size - 1)
            for offset in range(max_size) if entry == "window" else [entry]:
                step = min(max(start + offset, 0), final)
                yield self.shares(field, step, last), step == start + offset

    def is_clean(self, bad, start, size):
        return not any(
            bad[field] & shares.keys() for field in bad for shares, _ in self.held(field, start, size, size)
        )

    def windows(self, bad, min_size, max_size, with_last_frame):
        """Each start with its largest size."""
        steps = self.steps_until(self.last) - (not with_last_frame)
        if self.valid("action", self.last) < self.first:
            return
        for start in range(steps - min_size + 1):
            acts = any(real for _, real in self.held("action", start, min_size, min_size))
            if self.offsets["actions"] != [-2]:  # only past actions need none at the start
                acts &= start < self.steps_until(self.valid("action", self.last))
            cap = min_size - 1
            while cap < min(max_size, steps - start) and self.is_clean(bad, start, cap + 1):
                cap += 1
            if acts and cap >= min_size:
                yield self, start, cap

    def action(self, shares, real):
        value = sum(float(share) * ACTIONS[frame].astype(float) for frame, share in shares.items())
        if self.deltas:
            value[:2] *= real
            value[2] = ACTIONS[min(shares), 2]
        return value


def random_offsets(random, with_goals):
    choices = [["window"], [0], [-3, -1, 0], [*range(6)], [2, 7], [-2], ["window", -2, 9]]
    if with_goals:
        choices += [
            [0, Goal(2, 9)],
            ["window", Goal(1, 4, origin="end", within="range")],
            [Goal(1, origin=2)],
        ]
    return choices[random.integers(len(choices))]


def plant(folder, random):
    """Exclude some frames, and give those of each field."""
    bad = {field: set() for field in GROUP_OF}
    planted = []
    for _ in range(random.integers(5)):
        field = [*GROUP_OF, None, "unused"][random.integers(5)]
        begin, end = EPISODES[random.integers(len(EPISODES))]
        first = int(random.choice([begin, end, *random.integers(begin, end + 1, 3)]))
        last = min(end, first + int(random.integers(3)))
        planted.append((field, first, last, "planted"))
        for name in bad:
            if field in (name, None):
                bad[name] |= set(range(first, last + 1))
    exclude(folder, planted)
    return bad


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("stored_fps", "fps"), RATES)
def test_windows_are_those_that_hold_no_excluded_frame_at_any_rate(folder, stored_fps, fps, seed):
    random = np.random.default_rng([seed, int(stored_fps), fps])
    bad = plant(folder, random)
    pace = Fraction(str(stored_fps)) / fps
    for _ in range(5):
        offsets = {group: random_offsets(random, group != "actions") for group in SPACE}
        min_size = int(random.integers(1, 4))
        max_size = min_size + int(random.choice([0, 4]))
        deltas, with_last_frame = random.integers(2, size=2).astype(bool).tolist()
        low = int(random.integers(8))
        high = ENDS[-1] - 1 - int(random.integers(8))
        dataset = WindowDataset(
            folder,
            SPACE,
            key=random.choice(["vis", "lang"]),
            frames=[(low, high)],
            offsets=offsets,
            min_window_size=min_size,
            max_window_size=max_size,
            include_last_frame=with_last_frame,
            relative_actions=deltas,
            stored_fps=stored_fps,
            fps=fps,
        )
        models = [Model(max(low, a), min(high, b), pace, deltas, offsets) for a, b in EPISODES]
        expected = [w for model in models for w in model.windows(bad, min_size, max_size, with_last_frame)]
        starts = [min(model.shares("state", start, model.last)) for model, start, _ in expected]
        assert dataset.episode_lookup.tolist() == starts

        spec = dataset.batch_spec().spec
        idx = np.arange(len(dataset))
        assert spec.windows(idx, idx.astype(np.uint64)).caps.tolist() == [cap for *_, cap in expected]
        reached = {name: set(ids_of(spans)) for name, spans in spec.reached_rows().items()}
        np.random.seed(seed)
        for (model, start, cap), window in zip(expected, dataset.__getitems__(idx), strict=True):
            size = window["window_size"]
            assert min_size <= size <= cap
            actions = list(model.held("action", start, size, max_size))
            assert window["mask"]["actions"].tolist() == [real for _, real in actions]
            assert np.allclose(window["actions"], [model.action(*held) for held in actions], atol=1e-5)
            assert all(shares.keys() <= reached["action"] for shares, _ in actions)
            shown = {"state": window["robot_obs"][:, 0], "camera": window["rgb_obs"]["camera"][:, 0, 0, 0]}
            for field, frames in shown.items():
                held = list(model.held(field, start, size, max_size))
                frames = frames.tolist()
                assert window["mask"][field.replace("state", "robot_obs")].tolist() == [r for _, r in held]
                assert set(frames) <= reached[field] - bad[field]
                if isinstance(offsets[GROUP_OF[field]][-1], Goal):
                    assert min(held.pop()[0]) <= frames.pop() <= model.episode_last
                assert frames == [min(shares) for shares, _ in held]


@pytest.mark.parametrize(("stored_fps", "fps"), RATES)
def test_deltas_sum_to_the_same_path_at_any_rate(folder, stored_fps, fps):
    for number in (0, 3):
        first, last = EPISODES[number]
        dataset = WindowDataset(
            folder,
            SPACE,
            episodes=[number],
            offsets={group: [0] for group in SPACE},
            relative_actions=True,
            stored_fps=stored_fps,
            fps=fps,
        )
        found = np.concatenate([window["actions"] for window in dataset])
        valid = ACTIONS[first : last + 1 - (last in PLACEHOLDERS)]
        path = np.cumsum(np.r_[np.zeros((1, 3)), valid], axis=0)
        times = np.arange(1, len(found) + 1) / fps
        assert times[-1] - 1 / fps < len(valid) / stored_fps <= times[-1] + 1e-9
        for column in (0, 1):
            expected = np.interp(times, np.arange(len(path)) / stored_fps, path[:, column])
            assert np.allclose(found[:, column].cumsum(), expected, atol=1e-4)
        assert set(found[:, 2]) <= set(valid[:, 2])


@pytest.mark.parametrize(("stored_fps", "fps"), RATES)
def test_starts_are_stored_frames_and_strides_are_steps_at_any_rate(folder, stored_fps, fps):
    random = np.random.default_rng([int(stored_fps), fps])
    bad = plant(folder, random)
    offsets = {"rgb_obs": [-1, 0], "state_obs": [0], "actions": [0, 1, 2]}
    keywords = {"offsets": offsets, "relative_actions": True, "stored_fps": stored_fps, "fps": fps}
    models = [Model(*episode, Fraction(str(stored_fps)) / fps, True, offsets) for episode in EPISODES]
    steps = [(model, start) for each in models for model, start, _ in each.windows(bad, 1, 1, True)]
    frames = [min(model.shares("state", start, model.last)) for model, start in steps]

    starts = np.flatnonzero(random.random(ENDS[-1]) < 0.6)
    chosen = WindowDataset(folder, SPACE, starts=starts, **keywords)
    assert chosen.episode_lookup.tolist() == [frame for frame in frames if frame in starts]
    strided = WindowDataset(folder, SPACE, key="lang", skip_frames=3, **keywords)
    assert strided.episode_lookup.tolist() == [f for f, (_, step) in zip(frames, steps) if step % 3 == 0]


def test_a_goal_is_drawn_evenly_from_the_frames_before_an_excluded_one(folder):
    exclude(folder, [("camera", 6, 6, "")])
    dataset = WindowDataset(
        folder, SPACE, offsets={"rgb_obs": [Goal(2, 20)], "state_obs": [0], "actions": [0]}
    )
    np.random.seed(0)
    goals = [window["rgb_obs"]["camera"].max().item() for window in dataset.__getitems__([0] * 400)]
    assert np.bincount(goals)[2:].tolist() == pytest.approx([100] * 4, abs=30)


def test_a_given_size_cannot_reach_an_excluded_frame(folder):
    exclude(folder, [("state", 6, 6, "")])
    dataset = WindowDataset(folder, SPACE, min_window_size=2, max_window_size=8)
    assert dataset[0, 6]["robot_obs"].max() == 5
    with pytest.raises(ValueError, match="frame 6 of 'state', which is excluded"):
        dataset[0, 7]


def test_states_that_counted_every_window_can_be_renumbered(folder):
    keywords = {"min_window_size": 2, "max_window_size": 2, "starts": range(3, 20), "episodes": [0]}
    before = WindowDataset(folder, SPACE, **keywords)
    exclude(folder, [("camera", 5, 5, "")])
    after = WindowDataset(folder, SPACE, **keywords)
    assert after.identity().items() > before.identity().items()
    spec = after.batch_spec().spec
    assert spec.before_leaving_out().start_frames(np.arange(17)).tolist() == list(range(3, 20))
    assert spec.renumbered(np.arange(17)).tolist() == [0, -1, -1, *range(1, 15)]


def test_a_table_takes_memory_for_its_ranges_and_none_for_its_windows():
    firsts = np.arange(1000) * 10**6
    tracemalloc.start()
    table = WindowTable(np.stack([firsts, firsts + 240_015], axis=1), 16, 32).without(np.array([[5, 9]]))
    found = table.look_up(np.array([0, 5, len(table) - 1]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(table) == 240_000_000 - 5
    assert np.array_equal(found, [[0, 0, 999], [0, 10, 999_239_999], [32, 32, 16]])
    assert peak < 1 << 20
