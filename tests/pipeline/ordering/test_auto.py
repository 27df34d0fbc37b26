"""The "auto" shuffle and weights. Plans are made from the index alone, so most cases read no frame."""

import json
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from torch.utils.data import DataLoader

from playshards import Goal, Mixture, ShardWriter, WindowDataset, WindowLoader, WindowStream
from playshards.pipeline.ordering.epoch_plan import FILLER, Leg, Worker, share_length
from playshards.shard_tools import ranges
from playshards.transforms import ColorJitter, Compose, Letterbox, Resize
from tests.datasets import assert_same
from tests.pipeline.reading.test_decoded import by_window, on_device
from tests.servers import WebServer

FRAME = 12 * 16 * 3
LENGTHS = np.random.default_rng(0).integers(40, 260, 40).tolist()
SINGLE = {"min_window_size": 1, "max_window_size": 1, "include_last_frame": True}
SHORT = {"min_window_size": 2, "max_window_size": 3}
KINDS = [SINGLE, SHORT, {}, {**SINGLE, "offsets": {"rgb_obs": [-3, 0, Goal(1, 5)], "actions": [*range(9)]}}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each frame's state is its episode and its number, which its picture repeats."""
    folder, number = tmp_path_factory.mktemp("auto") / "training", iter(range(10**6))
    with ShardWriter(folder) as writer:
        for episode, length in enumerate(LENGTHS):
            writer.add_episode(
                {
                    "image": (np.arange(FRAME).reshape(12, 16, 3) + n).astype("u1"),
                    "state": np.array([episode, n], "f4"),
                    "action": np.zeros(2, "f4"),
                    "reward": np.float32(episode % 4),
                }
                for n in islice(number, length)
            )
    return folder


def planned(data, budget, legs, rank=0, worker=Worker(), length=0, epoch=0):  # noqa: B008
    stream = WindowStream(data, "auto", 1, rank, legs[-1].world_size, decoded_bytes=budget)
    return stream.planner.plan(epoch, legs, length, worker)


def draws(plan, count=None):
    """(part, window, lap) of the first draws, without the fillers."""
    return [
        (part, idx, lap)
        for part, (share, end) in enumerate(
            zip(plan.parts, plan.counts(0, len(plan) if count is None else count))
        )
        for idx, lap in zip(share.idx[:end].tolist(), share.laps[:end].tolist())
        if lap != FILLER
    ]


def random_data(folder, random):
    def dataset():
        keywords = {**KINDS[random.integers(len(KINDS))], "episodes": range(random.choice([1, 9, 40]))}
        count = len(WindowDataset(folder, **keywords))
        weights = [None, None, random.random(count) ** 3, np.arange(count) % 50 < 40][random.integers(4)]
        return keywords, weights

    keywords, weights = dataset()
    first = WindowDataset(folder, **keywords, weights=weights)
    if random.random() < 0.5:
        return first
    second = WindowDataset(folder, **{**keywords, "episodes": range(20, 30)})
    return Mixture({"a": first, "b": second}, {"a": random.choice([0, 0.2, 1, 9]), "b": 1})


def random_budget(random):
    return int(random.choice([3, 260, 900, 2500, 10**5])) * FRAME


@pytest.mark.slow
def test_any_history_of_ranks_and_budgets_gives_each_draw_once(folder):
    random, with_waves = np.random.default_rng(0), 0
    for _ in range(40):
        data, legs, found = random_data(folder, random), [], []
        whole = draws(planned(data, FRAME * 3, [Leg(1, 0, 0, FRAME * 3)]))
        for remaining in reversed(range(random.integers(1, 4))):
            world, budget = int(random.choice([1, 2, 3, 7])), random_budget(random)
            length = share_length(len(whole), [*legs, Leg(world)])
            legs.append(Leg(world, 0, int(random.integers(length + 1)) if remaining else length, budget))
            for rank in range(world):
                plan = planned(data, budget, legs, rank)
                assert len(plan) == length
                found += draws(plan, legs[-1].taken)
                with_waves += len(plan.parts[0].waves) > 1
        assert sorted(found) == sorted(set(whole))
    assert with_waves > 20


@pytest.mark.slow
def test_workers_take_whole_batches_and_each_draw_once(folder):
    random = np.random.default_rng(1)
    for _ in range(15):
        data, budget, workers = random_data(folder, random), random_budget(random), int(random.integers(2, 4))
        legs = [Leg(2, 0, 0, budget)]
        plans = [
            [planned(data, budget, legs, r, Worker(n, workers, 8)) for n in range(workers)] for r in (0, 1)
        ]
        whole = draws(planned(data, budget, [Leg(1, 0, 0, budget)]))
        assert {sum(-(-len(plan) // 8) for plan in rank) for rank in plans} == {-(-len(whole) // 16)}
        assert sorted(draw for rank in plans for plan in rank for draw in draws(plan)) == sorted(whole)


@pytest.mark.parametrize("room", [3, 260, 700, 2500, 10**5])
@pytest.mark.parametrize("kind", KINDS, ids=["single", "short", "long", "offsets"])
def test_any_budget_mixes_like_a_global_shuffle_in_waves_that_fit(folder, kind, room):
    dataset = WindowDataset(folder, **kind)
    of_frame = np.repeat(np.arange(len(LENGTHS)), LENGTHS)

    def episodes(idx):
        return np.mean(
            [
                len(set(b))
                for b in of_frame[dataset.episode_lookup[idx[: len(idx) // 32 * 32]]].reshape(-1, 32)
            ]
        )

    for ranks in (1, 4):
        planner = WindowStream(dataset, "auto", 0, 0, ranks, decoded_bytes=room * FRAME).planner
        (share,), (order,) = planner.plan(0, [planner.leg()]).parts, planner.orders(0)
        assert episodes(share.idx) > 0.9 * episodes(np.random.default_rng(0).permutation(len(dataset)))
        for begin, end in pairwise(share.wave_edges(0, len(share))) if len(share.waves) else ():
            idx = share.idx[begin:end]
            rows = dataset.batch_spec().spec.rows_read(idx, order.keys(idx, share.laps[begin:end]))
            assert ranges.lengths(rows["image"]).sum() <= room / 2


@pytest.mark.slow
@pytest.mark.parametrize("room", [3, 700, 2500, 10**5])
@pytest.mark.parametrize("kind", KINDS[1:], ids=["short", "long", "offsets"])
def test_every_window_holds_its_own_frames(folder, kind, room):
    dataset = WindowDataset(folder, **kind, episodes=range(0, 40, 1 if room == 2500 else 2))
    stream = WindowStream(dataset, "auto", decoded_bytes=room * FRAME)
    loader = WindowLoader(stream, 64, threads=3)
    batches = list(loader)
    for batch in [*batches, *loader]:  # the second epoch also uses what the first has cached
        numbers = batch["robot_obs"][:, 0, 1].long()
        assert numbers.tolist() == dataset.episode_lookup[batch["idx"]].tolist()
        assert (
            batch["rgb_obs"]["image"][:, int("offsets" in kind), 0, 0, 0].tolist() == (numbers % 256).tolist()
        )
    assert sorted(idx for batch in batches for idx in batch["idx"].tolist()) == [*range(len(dataset))]
    assert loader.explain().memory_bytes <= room * FRAME
    assert_same(list(on_device(WindowLoader(stream, 64, threads=0))), batches)


@pytest.mark.slow
def test_the_order_is_the_same_for_remote_shards_and_resumes_exactly(folder):
    def loader(location, state=None):
        dataset = WindowDataset(location, **SHORT, weights="reward")
        made = WindowLoader(WindowStream(dataset, "auto", 3, 1, 2, decoded_bytes=1500 * FRAME), 100)
        if state:
            made.load_state_dict(json.loads(json.dumps(state)))
        return made

    expected, first = list(loader(folder)), loader(folder)
    list(islice(first, 7))
    with WebServer(folder.parent) as server:
        assert_same(list(loader(f"{server.url}/training", first.state_dict())), expected[7:])


@pytest.mark.slow
@pytest.mark.parametrize("room", [1500, 10**5])
def test_dataloader_workers_give_each_window_once(folder, room):
    dataset = WindowDataset(folder, **SINGLE, episodes=range(15))
    loader = DataLoader(WindowStream(dataset, "auto", decoded_bytes=room * FRAME), 32, num_workers=2)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert sorted(n for b in batches for n in b["robot_obs"][:, 0, 1].tolist()) == [*range(len(dataset))]
    assert all((b["rgb_obs"]["image"][:, 0, 0, 0, 0] == b["idx"] % 256).all() for b in batches)


@pytest.mark.parametrize("shuffle", ["auto", "global"])
def test_episodes_are_drawn_by_their_weight_and_zero_leaves_out(folder, shuffle):
    dataset = WindowDataset(
        folder, {"state_obs": ["state"], "actions": ["action"]}, **SINGLE, weights="reward"
    )
    stream, mass = WindowStream(dataset, shuffle), np.arange(40) % 4 * LENGTHS
    episodes = np.concatenate([batch["robot_obs"][:, 0, 0] for batch in WindowLoader(stream, 256)])
    assert len(episodes) == len(stream) == sum(LENGTHS) - sum(LENGTHS[::4])
    counts = np.bincount(episodes.astype(int), minlength=40)
    assert np.abs(counts - mass / mass.sum() * len(episodes)).max() <= 1
    assert not counts[::4].any()


def test_each_window_is_drawn_by_its_weight_over_the_epochs(folder):
    weights = np.array([0, 0.1, 0.25, 1, 3.65])
    dataset = WindowDataset(folder, **SINGLE, starts=range(5), weights=weights)
    planner = WindowStream(dataset, "auto").planner
    counts = Counter(idx for n in range(400) for _, idx, _ in draws(planner.plan(n, [planner.leg()])))
    assert np.allclose([counts[idx] / 400 for idx in range(5)], weights * 4 / 5, atol=0.06)


def test_a_mixture_keeps_its_shares_and_its_parts_weights(folder):
    keep = np.arange(sum(LENGTHS)) % 100 < 30
    parts = {"kept": WindowDataset(folder, **SINGLE, weights=keep), "all": WindowDataset(folder, **SINGLE)}
    plan = planned(Mixture(parts, {"kept": 3, "all": 1}), 900 * FRAME, [Leg(1, 0, 0, 900 * FRAME)])
    assert len(plan) == keep.sum() + len(keep)
    assert set(plan.parts[0].idx) == set(np.flatnonzero(keep))
    assert np.abs((plan.sources[: len(plan) // 100 * 100] == 0).reshape(-1, 100).mean(1) - 0.75).max() < 0.02


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (
            np.where(np.arange(sum(LENGTHS)) == LENGTHS[0] + 2, -1, 1),
            ValueError,
            "-1.0 at frame .* of episode 1",
        ),
        (np.full(sum(LENGTHS), np.nan), ValueError, "nan at frame 0 of episode 0"),
        (np.zeros(sum(LENGTHS)), ValueError, "0 for every window"),
        ([1, 2], ValueError, f"for each of {sum(LENGTHS)} windows"),
        ("state", ValueError, "one number per frame"),
        ("rewards", Exception, "It has: .*reward"),
    ],
)
def test_bad_weights_are_refused(folder, weights, error, message):
    with pytest.raises(error, match=message):
        WindowDataset(folder, **SINGLE, weights=weights)


def test_weights_are_never_passed_over_silently(folder):
    dataset = WindowDataset(folder, weights="reward")
    for shuffle in ("streaming", None):
        with pytest.raises(ValueError, match='needs shuffle="auto"'):
            WindowStream(dataset, shuffle)
    with pytest.warns(UserWarning, match="knows nothing of the weights"):
        next(iter(DataLoader(dataset, 2)))
    state = WindowLoader(WindowStream(dataset, "auto")).state_dict()
    with pytest.raises(ValueError, match="the weights differ"):
        WindowLoader(WindowStream(WindowDataset(folder), "auto")).load_state_dict(state)


@pytest.mark.parametrize("fixed", [Resize((6, 8)), Letterbox((8, 8)), Resize((24, 24))], ids=str)
@pytest.mark.parametrize("shuffle", ["auto", "streaming", "global"])
def test_fixed_steps_run_where_frames_are_decoded_and_change_no_value(folder, shuffle, fixed):
    def dataset(*steps):
        return WindowDataset(folder, **SHORT, episodes=[0], transforms={"rgb_obs": Compose(steps)})

    loader = WindowLoader(WindowStream(dataset(fixed, ColorJitter(0.3)), shuffle, decoded_bytes="1MiB"))
    late = dataset(lambda frames: fixed(frames), ColorJitter(0.3))
    assert_same(by_window(loader), by_window(WindowLoader(WindowStream(late, shuffle, decoded_bytes="1MiB"))))
    held = 3 * np.prod(fixed.size)
    assert loader.explain().memory_bytes == LENGTHS[0] * (held if shuffle == "auto" else min(held, FRAME))


def test_a_state_is_refused_if_resizing_has_changed_its_order(folder):
    def loader(size):
        return WindowLoader(WindowStream(WindowDataset(folder, transforms={"image": Resize(size)}), "auto"))

    with pytest.raises(ValueError, match="sizes of the frames after Resize"):
        loader((6, 8)).load_state_dict(loader((3, 4)).state_dict())


def test_a_budget_in_another_unit_is_refused(folder):
    with pytest.raises(ValueError, match="8GiB"):
        WindowStream(WindowDataset(folder), "auto", decoded_bytes=8)
