"""The shuffles and weights, judged by the frames that batches hold."""

import json
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

from playshards import WindowDataset, WindowLoader, WindowStream
from playshards.transforms import ColorJitter, Compose, Letterbox, Resize
from tests.datasets import assert_same, seen
from tests.pipeline.ordering.conftest import FRAME, KINDS, LENGTHS, SHORT, SINGLE
from tests.pipeline.reading.test_decoded import by_window, on_device
from tests.servers import WebServer


@pytest.mark.slow
@pytest.mark.parametrize("room", [3, 700, 2500, 10**5])
@pytest.mark.parametrize("kind", KINDS[1:], ids=["short", "long", "offsets"])
def test_every_window_holds_its_own_frames(folder, kind, room):
    dataset = WindowDataset(folder, **kind, episodes=range(0, 40, 1 if room == 2500 else 2))
    stream = WindowStream(dataset, decoded_bytes=room * FRAME, frame_cache_bytes=0)
    loader = WindowLoader(stream, 64, threads=3)
    batches = list(loader)
    for batch in [*batches, *loader]:  # the second epoch also uses what the first has cached
        numbers = batch["robot_obs"][:, 0, 1].long()
        assert numbers.tolist() == dataset.episode_lookup[batch["idx"].numpy()].tolist()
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
    loader = DataLoader(WindowStream(dataset, decoded_bytes=room * FRAME, batch_size=32), 32, num_workers=2)
    batches = list(loader)
    assert len(batches) == len(loader)
    assert sorted(n for b in batches for n in b["robot_obs"][:, 0, 1].tolist()) == [*range(len(dataset))]
    assert all((b["rgb_obs"]["image"][:, 0, 0, 0, 0] == b["idx"] % 256).all() for b in batches)


@pytest.mark.parametrize("shuffle", ["auto", "global", "streaming", None])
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


def test_a_state_knows_the_weights(folder):
    dataset = WindowDataset(folder, weights="reward")
    state = WindowLoader(WindowStream(dataset, "auto")).state_dict()
    with pytest.raises(ValueError, match="the weights differ"):
        WindowLoader(WindowStream(WindowDataset(folder), "auto")).load_state_dict(state)


@pytest.mark.parametrize("fixed", [Resize((6, 8)), Letterbox((8, 8)), Resize((24, 24))], ids=str)
@pytest.mark.parametrize("shuffle", ["auto", "streaming", "global"])
def test_fixed_steps_run_where_frames_are_decoded_and_change_no_value(folder, shuffle, fixed):
    def dataset(*steps):
        return WindowDataset(folder, **SHORT, episodes=[0], transforms={"rgb_obs": Compose(steps)})

    loader = WindowLoader(
        WindowStream(dataset(fixed, ColorJitter(0.3)), shuffle, decoded_bytes="1MiB", frame_cache_bytes=0)
    )
    late = dataset(lambda frames: fixed(frames), ColorJitter(0.3))
    assert_same(by_window(loader), by_window(WindowLoader(WindowStream(late, shuffle, decoded_bytes="1MiB"))))
    assert loader.explain().memory_bytes == LENGTHS[0] * 3 * np.prod(fixed.size)


def test_a_budget_in_another_unit_is_refused(folder):
    with pytest.raises(ValueError, match="8GiB"):
        WindowStream(WindowDataset(folder), "auto", decoded_bytes=8)


def test_a_state_outlives_a_change_of_the_frames_size(folder):
    def loader(size):
        windows = WindowDataset(folder, **SHORT, transforms={"image": Resize(size)})
        return WindowLoader(windows, 64, decoded_bytes=300 * FRAME)

    first, second = loader((6, 8)), loader((3, 4))
    found = seen(islice(first, 9))
    second.load_state_dict(first.state_dict())
    assert sorted(idx for idx, _ in found + seen(second)) == [*range(len(first.dataset))]
