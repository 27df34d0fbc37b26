"""Seeded properties of the order. Plans are made from the index alone, so no frame is read."""

import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from playshards import Mixture, WindowDataset, WindowLoader
from playshards.pipeline.ordering import schedule
from playshards.shard_tools import ranges
from tests.pipeline.ordering.conftest import FRAME, KINDS, LENGTHS, SINGLE

SHUFFLES = ["auto", "global", "streaming", None]


def take(data, state=None, *, ranks=1, batches=None, **keywords):
    """Each rank's (part, window, is_repeat) over some batches of one window, and the state after them."""
    taken = []
    for rank in range(ranks):
        loader = WindowLoader(data, 1, seed=1, rank=rank, world_size=ranks, **keywords)
        if state:
            loader.load_state_dict(json.loads(json.dumps(state)))
        position = loader.cursor.begin_pass()
        steps = loader.cursor.steps_left(position)
        plan = loader.cursor.order().plan(position, steps[:batches], rank)
        own = [iter(zip(share.idx.tolist(), share.is_repeat.tolist())) for share in plan.shares]
        names = list(loader.planner.datasets)
        taken.append([(names[part], *next(own[part])) for part in plan.sources.tolist()])
        assert all(next(rest, None) is None for rest in own)
        position.step += len(plan)
        position.batches += len(plan)
        if batches is None:
            loader.cursor.finish_pass(position)
    assert len({len(own) for own in taken}) == 1
    return taken, loader.state_dict()


def in_time(taken):
    return [window for step in zip(*taken) for window in step]


def random_job(random):
    return {
        "ranks": int(random.choice([1, 2, 3, 7])),
        "shuffle": SHUFFLES[random.integers(4)],
        "decoded_bytes": int(random.choice([3, 260, 900, 2500, 10**5])) * FRAME,
    }


def random_parts(folder, random, count):
    kind = KINDS[random.integers(len(KINDS))]
    firsts = random.permutation(20)[:count]
    return {
        f"from {n}": WindowDataset(folder, **kind, episodes=range(n, n + random.choice([1, 3, 20])))
        for n in firsts
    }


@pytest.mark.slow
def test_any_history_of_ranks_shuffles_and_budgets_gives_each_window_once(folder):
    random = np.random.default_rng(0)
    for _ in range(25):
        parts = random_parts(folder, random, random.integers(1, 4))
        mixture, state, found = Mixture(parts), None, []
        for _ in range(random.integers(4)):
            job = random_job(random)
            taken, state = take(
                mixture, state, batches=random.integers(len(mixture) // job["ranks"] // 2), **job
            )
            found += in_time(taken)
        job = random_job(random)
        found += in_time(take(mixture, state, **job)[0])
        fresh = [(name, idx) for name, idx, is_repeat in found if not is_repeat]
        assert sorted(fresh) == sorted(
            (name, idx) for name, part in parts.items() for idx in range(len(part))
        )
        assert len(found) - len(fresh) < 7


def assert_whole_laps(steps, size):
    """After any step, no window has come twice more often than another."""
    counts = np.zeros(size, int)
    for step in steps:
        np.add.at(counts, step, 1)
        assert counts.max() - counts.min() <= 1


@pytest.mark.slow
def test_no_part_repeats_a_window_before_all_have_come_whatever_changes(folder):
    random = np.random.default_rng(1)
    for _ in range(12):
        parts = random_parts(folder, random, 4)
        kept, *others = parts
        state, steps = None, {name: [] for name in parts}
        for _ in range(7):
            present = [kept, *(name for name in others if random.random() < 0.8)]
            for name in parts.keys() - present:
                steps[name] = []  # a part that comes back begins anew
            weights = {
                name: random.choice([0.2, 1.1, 9] if name == kept else [0, 0.3, 1, 8]) for name in present
            }
            mixture = Mixture({name: parts[name] for name in random.permutation(present).tolist()}, weights)
            job = random_job(random) | {"shuffle": SHUFFLES[random.integers(3)]}
            job["batches_per_epoch"] = 500 if len(present) == 1 else [None, 500][random.integers(2)]
            taken, state = take(mixture, state, batches=[None, 300][random.integers(2)], **job)
            for step in zip(*taken):
                steps[step[0][0]].append([idx for _, idx, _ in step])
        for name, part in parts.items():
            assert_whole_laps(steps[name], len(part))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("shuffle", ["auto", "streaming"])
def test_is_repeat_says_whether_the_epoch_has_had_the_window(folder, ranks, shuffle):
    parts = {
        "heavy": WindowDataset(folder, episodes=[0, 1]),
        "light": WindowDataset(folder, episodes=range(2, 9)),
    }
    mixture, state = Mixture(parts, {"heavy": 1, "light": 2}), None
    for _ in range(4):
        taken, state = take(mixture, state, ranks=ranks, shuffle=shuffle, decoded_bytes=400 * FRAME)
        found = in_time(taken)
        fresh = [(name, idx) for name, idx, is_repeat in found if not is_repeat]
        assert sorted(fresh) == sorted({(name, idx) for name, idx, _ in found})
        if ranks == 1:
            assert Counter(name for name, _, _ in found) == mixture.draws


@pytest.mark.parametrize("length", [None, 100])
def test_an_epoch_is_the_same_whether_it_is_reached_or_chosen(folder, length):
    parts = {"a": WindowDataset(folder, episodes=[0]), "b": WindowDataset(folder, episodes=[1, 2])}
    mixture, state = Mixture(parts, {"a": 5, "b": 1}), None
    for _ in range(4):
        reached, state = take(mixture, state, ranks=2, batches_per_epoch=length)
    chosen = WindowLoader(mixture, 1, seed=1, rank=0, world_size=2, batches_per_epoch=length)
    chosen.set_epoch(3)
    assert take(mixture, chosen.state_dict(), ranks=2, batches_per_epoch=length)[0] == reached


def test_validation_takes_the_same_evenly_spaced_windows_in_each_epoch(folder):
    parts = {"a": WindowDataset(folder, episodes=[0]), "b": WindowDataset(folder, episodes=range(1, 9))}
    mixture = Mixture(parts, {"a": 5, "b": 1})
    (first,), state = take(mixture, shuffle=None)
    assert take(mixture, state, shuffle=None)[0] == [first]
    spaced = [idx for name, idx, _ in first if name == "b"]
    assert spaced == [n * len(parts["b"]) // mixture.draws["b"] for n in range(mixture.draws["b"])]


def test_any_steps_of_a_schedule_agree_with_the_whole_and_follow_the_weights():
    random = np.random.default_rng(2)
    for _ in range(60):
        weights = random.integers(1, 900, random.integers(1, 50)).tolist()
        quotas = [[0] * len(weights), weights][random.integers(2)]
        ranks = int(random.choice([1, 3, 64]))
        whole = np.stack(
            [schedule.parts_at(range(3000), quotas, weights, ranks, rank) for rank in range(ranks)]
        )
        begin = int(random.integers(2000))
        assert np.array_equal(
            schedule.parts_at(range(begin, 3000), quotas, weights, ranks, 0), whole[0, begin:]
        )
        counted = np.bincount(whole[:, :begin].ravel() + 1, minlength=len(weights) + 1)
        assert counted[0] < ranks
        assert counted[1:].tolist() == schedule.counts_before(begin, quotas, weights, ranks)
        if not any(quotas):
            counts = np.bincount(whole[0, begin : begin + 1000], minlength=len(weights))
            assert np.abs(counts - 1000 * np.array(weights) / sum(weights)).max() < 3


@pytest.mark.slow
def test_workers_take_whole_batches_and_each_window_once(folder):
    random = np.random.default_rng(3)
    for _ in range(15):
        mixture = Mixture(random_parts(folder, random, random.integers(1, 3)))
        job, workers = random_job(random), int(random.integers(2, 4))
        ranks = job.pop("ranks")
        order = WindowLoader(mixture, rank=0, world_size=ranks, **job).planner.order(workers)
        plans = [[order.worker_plan(0, rank, n, 8, 0) for n in range(workers)] for rank in range(ranks)]
        batches = {sum(-(-len(plan) // 8) for plan in own) for own in plans}
        assert batches == {-(-len(mixture) // (8 * ranks))}
        for number, part in enumerate(mixture.parts.values()):
            shares = [plan.shares[number] for own in plans for plan in own]
            assert sorted(np.concatenate([s.idx[~s.is_repeat] for s in shares])) == [*range(len(part))]


@pytest.mark.parametrize("room", [3, 260, 700, 2500, 10**5])
@pytest.mark.parametrize("kind", KINDS, ids=["single", "short", "long", "offsets"])
@pytest.mark.parametrize("shuffle", ["auto", "streaming", None])
def test_waves_fit_any_budget_and_auto_mixes_like_a_global_shuffle(folder, shuffle, kind, room):
    dataset = WindowDataset(folder, **kind)
    of_window = np.repeat(np.arange(len(LENGTHS)), LENGTHS)[dataset.episode_lookup]

    def episodes(idx):
        return np.mean([len(set(batch)) for batch in of_window[idx[: len(idx) // 32 * 32]].reshape(-1, 32)])

    for ranks in (1, 4):
        loader = WindowLoader(dataset, shuffle=shuffle, rank=0, world_size=ranks, decoded_bytes=room * FRAME)
        order = loader.planner.order()
        (share,) = order.plan(order.fresh_start(0), range(order.epoch_steps), 0).shares
        if shuffle == "auto":
            assert episodes(share.idx) > 0.9 * episodes(np.random.default_rng(0).permutation(len(dataset)))
        elif 260 <= room <= 2500:
            assert len(share.waves)
        for begin, end in pairwise(share.wave_edges()):
            rows = dataset.batch_spec().spec.rows_read(share.idx[begin:end], share.keys[begin:end])
            assert ranges.lengths(rows["image"]).sum() <= room / 2


def test_stretches_begin_at_key_frames(folder):
    """So a wave decodes next to nothing that it does not use."""
    dataset = WindowDataset(folder, **SINGLE)
    order = WindowLoader(dataset, decoded_bytes=2500 * FRAME).planner.order()
    (part,) = order.parts
    (share,) = order.plan(order.fresh_start(0), range(order.epoch_steps), 0).shares
    assert part.key_step > 1
    assert len(share.waves) > 2
    clip_firsts = part.clip_rows[part.clip_rows.searchsorted(share.idx, "right") - 1]
    key_frames = share.idx - (share.idx - clip_firsts) % part.key_step
    per_wave = [len(set(key_frames[begin:end])) for begin, end in pairwise(share.wave_edges())]
    assert sum(per_wave) == len(set(key_frames))


def test_each_window_is_drawn_by_its_weight_over_the_epochs(folder):
    weights = np.array([0, 0.1, 0.25, 1, 3.65])
    dataset = WindowDataset(folder, **SINGLE, starts=range(5), weights=weights)
    (taken,), _ = take(dataset, batches_per_epoch=1600)
    counts = Counter(idx for _, idx, _ in taken)
    assert np.allclose([counts[idx] / 400 for idx in range(5)], weights * 4 / 5, atol=0.06)


def test_weighted_windows_resume_on_other_ranks(folder):
    dataset = WindowDataset(folder, **SINGLE, weights=np.random.default_rng(0).random(sum(LENGTHS)) ** 3)
    whole = in_time(take(dataset)[0])
    first, state = take(dataset, ranks=3, batches=500, decoded_bytes=2500 * FRAME)
    assert sorted(in_time(first) + in_time(take(dataset, state)[0])) == sorted(whole)


def test_a_mixture_keeps_its_shares_and_its_parts_weights(folder):
    keep = np.arange(sum(LENGTHS)) % 100 < 30
    parts = {"kept": WindowDataset(folder, **SINGLE, weights=keep), "all": WindowDataset(folder, **SINGLE)}
    (taken,), _ = take(Mixture(parts, {"kept": 3, "all": 1}), decoded_bytes=900 * FRAME)
    assert len(taken) == keep.sum() + len(keep)
    assert {idx for name, idx, _ in taken if name == "kept"} == set(np.flatnonzero(keep))
    from_kept = np.array([name == "kept" for name, _, _ in taken[: len(taken) // 100 * 100]])
    assert np.abs(from_kept.reshape(-1, 100).mean(1) - 0.75).max() < 0.02
