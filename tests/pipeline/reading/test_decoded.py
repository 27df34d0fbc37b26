"""`decoded_bytes`: a rank's own memory gives the same windows as the shards, and decodes frames once."""

import json
import re
import shutil
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from playshards import Goal, ShardError, WindowDataset, WindowLoader, WindowStream
from playshards.pipeline.batching.collation import separated
from playshards.pipeline.devices import Device
from playshards.pipeline.reading.frame_table import FrameTable
from playshards.shard_tools import ranges
from playshards.transforms import RandomShiftsAug
from tests import datasets
from tests.datasets import OBS_SPACE, assert_same, seen

SHUFFLES = ["streaming", "global", None]
FRAME_BYTES = 8 * 10 * 3 + 5 * 5 * 3 + 8 * 10 * 4 + 8 * (15 + 24 + 7)
BUDGET = 250 * FRAME_BYTES  # a third of the frames
RECIPES = {
    "windows": {},
    "language": {"key": "lang", "transforms": {"rgb_static": RandomShiftsAug(2)}},
    "goals": {"offsets": {"rgb_obs": [-2, 0, Goal(5, 10**6)], "depth_obs": [0]}, "pad_with": "zeros"},
    "own transform": {"transforms": {"rgb_gripper": lambda frames: frames.flip(0)}, "fraction": 0.5},
}


class Elsewhere(Device):
    """Takes the path of a GPU, in the host's memory."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.is_cpu = False
        self.bytes_copied = []

    def copy(self, staged, target):
        self.bytes_copied.append(staged.nbytes)
        super().copy(staged, target)


def by_window(batches):
    windows = [window for batch in batches for window in separated(batch) if not window["is_repeat"]]
    return sorted(windows, key=lambda window: window["idx"])


def on_device(loader):
    loader._device = Elsewhere()
    return loader


def uncached(shards, **keywords):
    return WindowDataset(shards / "training", OBS_SPACE, frame_cache_bytes=0, **keywords)


@pytest.fixture
def dataset(shards):
    return uncached(shards)


@pytest.fixture
def decoded_frames(monkeypatch):
    """The rows of rgb_static, each time that one is decoded into a table."""
    rows = []
    decode = FrameTable.decode

    def counting(table, piece, *arguments, **keywords):
        if table.field.name == "rgb_static":
            rows.extend(table.rows_of_piece(piece))
        decode(table, piece, *arguments, **keywords)

    monkeypatch.setattr(FrameTable, "decode", counting)
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_every_window_equals_the_one_read_directly(shards, tmp_path, shuffle, recipe):
    dataset = uncached(shards, **RECIPES[recipe])
    stream = WindowStream(dataset, shuffle, decoded_bytes=BUDGET)
    batches = list(WindowLoader(stream, 24, threads=4))
    direct = WindowLoader(dataset, 24, shuffle="global", decoded_bytes=FRAME_BYTES)
    assert_same(by_window(batches), by_window(direct))
    assert_same(list(on_device(WindowLoader(stream, 24, threads=2))), batches)

    # Now some rows are in the frame cache, some are kept, and the rest come in waves.
    cache = {"frame_cache_bytes": BUDGET, "frame_cache_dir": tmp_path}
    partly_cached = WindowStream(dataset, shuffle, decoded_bytes=BUDGET, **cache)
    assert_same(list(WindowLoader(partly_cached, 24, threads=4)), batches)
    assert_same(list(on_device(WindowLoader(partly_cached, 24, threads=2))), batches)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_threads_batch_sizes_and_the_dataloader_change_nothing(shards, shuffle):
    dataset = uncached(shards, fraction=0.3)
    stream = WindowStream(dataset, shuffle, decoded_bytes=140 * FRAME_BYTES)
    expected = list(stream)
    for size, threads, prefetch in ((7, 0, 1), (7, 3, 9), (150, 1, 3)):  # the last spans many waves
        loader = WindowLoader(stream, size, threads, prefetch=prefetch)
        assert_same([window for batch in loader for window in separated(batch)], expected)


def test_windows_of_different_sizes(shards):
    dataset = uncached(shards, pad=False, fraction=0.2)
    decoded = WindowLoader(WindowStream(dataset, "streaming", decoded_bytes=BUDGET), 1)
    assert_same(by_window(decoded), by_window(WindowLoader(WindowStream(dataset), 1)))


def test_a_frame_is_decoded_and_crosses_to_the_device_about_once(shards, decoded_frames):
    dataset = uncached(shards, min_window_size=4, max_window_size=4)
    loader = on_device(WindowLoader(WindowStream(dataset, "streaming", decoded_bytes=BUDGET), 8))
    assert len(seen(loader)) == len(dataset)
    frames = len(datasets.ids_of(datasets.EPISODES))
    assert 0.98 * frames < len(set(decoded_frames)) < len(decoded_frames) < 1.5 * frames
    assert sum(loader._device.bytes_copied) == len(decoded_frames) * (8 * 10 * 3 + 5 * 5 * 3 + 8 * 10 * 4)


@pytest.mark.parametrize(("shuffle", "budget"), [("global", BUDGET), ("streaming", 4 * BUDGET)])
def test_what_is_cached_is_decoded_once_for_all_epochs(dataset, decoded_frames, shuffle, budget):
    loader = WindowLoader(WindowStream(dataset, shuffle, decoded_bytes=budget))
    assert seen(loader) != seen(loader)
    assert 250 <= len(decoded_frames) == len(set(decoded_frames)) <= budget // (FRAME_BYTES - 8 * 46)


def test_waves_stay_within_the_budget(dataset, monkeypatch):
    sizes, empty = [], Device.empty
    monkeypatch.setattr(Device, "empty", lambda device, size: sizes.append(size) or empty(device, size))
    loader = WindowLoader(WindowStream(dataset, "streaming", decoded_bytes=BUDGET), 4)
    assert seen(loader) != seen(loader)
    kept, waves = sizes[:3], sizes[3:]
    assert 2 <= len(waves) <= 4  # the memory is reused
    assert sum(kept) + 2 * max(waves) <= BUDGET


@pytest.mark.parametrize("shuffle", ["streaming", "global"])
def test_two_passes_at_once_do_not_share_waves(dataset, shuffle):
    stream = WindowStream(dataset, shuffle, decoded_bytes=BUDGET)
    loader = WindowLoader(stream)
    expected = list(zip(list(loader), list(loader)))
    loader.set_epoch(0)
    assert_same([list(pair) for pair in zip(loader, loader)], [list(pair) for pair in expected])


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_resuming_gives_the_remainder_and_other_jobs_give_each_window_once(dataset, shuffle):
    def loaders(ranks, budget, state=None):
        streams = (
            WindowStream(dataset, shuffle, 5, rank, ranks, decoded_bytes=budget) for rank in range(ranks)
        )
        made = [WindowLoader(stream, 16) for stream in streams]
        for loader in made if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        return made

    job = loaders(2, BUDGET)
    taken = [batch for loader in job for batch in islice(loader, 5)]
    assert_same(list(loaders(2, BUDGET, job[1].state_dict())[0]), list(loaders(2, BUDGET)[0])[5:])
    for ranks, budget, steps in ((3, None, 3), (1, 2 * BUDGET, 4), (4, BUDGET, None)):
        job = loaders(ranks, budget, job[0].state_dict())
        assert len(set(map(len, job))) == 1
        taken += [batch for loader in job for batch in islice(loader, steps)]
    assert_same(by_window(taken), by_window(WindowLoader(WindowStream(dataset, seed=5))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shuffle", "context"), [("streaming", "fork"), ("global", "fork"), ("global", "spawn")]
)
def test_dataloader_workers(dataset, shuffle, context):
    stream = WindowStream(dataset, shuffle, decoded_bytes=2 * BUDGET, batch_size=32)
    loader = DataLoader(stream, 32, num_workers=2, multiprocessing_context=context)
    assert_same(by_window(loader), by_window(WindowLoader(WindowStream(dataset))))


def test_a_device_keeps_frames_that_the_frame_cache_has_too(shards, decoded_frames):
    loader = on_device(WindowLoader(WindowDataset(shards / "training", OBS_SPACE), decoded_bytes=4 * BUDGET))
    assert seen(loader) != seen(loader)
    assert sum(loader._device.bytes_copied) == 730 * (FRAME_BYTES - 8 * 46)


def test_a_small_machine_leaves_some_of_the_default_budget_unused(dataset, monkeypatch):
    expected = list(WindowLoader(dataset))
    monkeypatch.setattr("playshards.pipeline.loading.epoch_pass.host_bytes", lambda: 400_000)
    loader = WindowLoader(dataset)
    assert_same(list(loader), expected)
    assert 90_000 < loader.explain().memory_bytes <= 100_000


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_the_default_budget_takes_at_most_half_of_the_unused_memory(dataset, monkeypatch, shuffle):
    monkeypatch.setattr("playshards.pipeline.loading.planner.DECODED_BYTES", BUDGET)
    roomy = WindowLoader(dataset, shuffle=shuffle)
    expected = list(roomy)
    assert BUDGET // 4 < roomy.explain().memory_bytes <= BUDGET
    monkeypatch.setattr("playshards.pipeline.loading.epoch_pass.unused_memory", lambda: BUDGET // 4)
    loader = WindowLoader(dataset, shuffle=shuffle)
    assert_same(list(loader), expected)
    assert 0 < loader.explain().memory_bytes <= BUDGET // 8


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_remote_shards(nginx, dataset, shuffle):
    remote = WindowDataset(f"{nginx}/training", OBS_SPACE, frame_cache_bytes=0)
    streams = [WindowStream(source, shuffle, decoded_bytes=BUDGET) for source in (remote, dataset)]
    assert_same(*(list(WindowLoader(stream)) for stream in streams))


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("cache_bytes", [0, None])
def test_a_damaged_shard_is_named(shards, tmp_path, shuffle, cache_bytes):
    dataset = WindowDataset(shutil.copytree(shards / "training", tmp_path / "copy"), OBS_SPACE)
    address = int(dataset.split.reader("rgb_static").index.addresses[1])
    datasets.flip_byte(tmp_path / "copy/shard-000000.tar", address + 40)
    loader = WindowLoader(dataset, shuffle=shuffle, decoded_bytes=BUDGET, frame_cache_bytes=cache_bytes)
    for _ in range(2):  # a piece that failed does not count as cached
        with pytest.raises(ShardError, match=r"copy/shard-000000\.tar"):
            list(loader)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("budget", [0, 8, 1 << 60])
def test_a_refused_budget_comes_with_one_that_works(short_shards, shuffle, budget):
    dataset = WindowDataset(short_shards)
    with pytest.raises(ValueError, match="decoded_bytes") as refusal:
        WindowStream(dataset, shuffle, decoded_bytes=budget)
    figure = int(re.findall(r"\d+", str(refusal.value))[-1])
    assert len(seen(WindowLoader(WindowStream(dataset, shuffle, decoded_bytes=figure)))) == len(dataset)


def test_batches_reach_another_device(dataset):
    batch = next(iter(WindowLoader(WindowStream(dataset, "streaming", decoded_bytes=BUDGET), device="meta")))
    assert batch["rgb_obs"]["rgb_static"].shape == (32, 32, 3, 8, 10)
    assert {batch["rgb_obs"]["rgb_static"].device.type, batch["actions"].device.type} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_gpu_gives_the_same_frames(shards, shuffle, recipe):
    keywords = {**RECIPES[recipe], "transforms": {}} if recipe == "language" else RECIPES[recipe]
    stream = WindowStream(
        WindowDataset(shards / "training", OBS_SPACE, **keywords), shuffle, decoded_bytes=BUDGET
    )
    for there, here in zip(WindowLoader(stream, device="cuda"), WindowLoader(stream), strict=True):
        for group in ("rgb_obs", "depth_obs"):
            assert all(frames.is_cuda for frames in there[group].values())
            assert_same({name: frames.cpu() for name, frames in there[group].items()}, here[group])


def test_any_budget_gives_waves_that_fit_and_hold_every_row_they_serve(shards):
    random = np.random.default_rng(0)
    for recipe in list(RECIPES.values()) * 3:
        dataset = WindowDataset(shards / "training", OBS_SPACE, **recipe)
        budget = int(random.integers(140, 900)) * FRAME_BYTES
        ranks = int(random.integers(1, 4))
        order = WindowStream(
            dataset, "streaming", int(random.integers(99)), 0, ranks, decoded_bytes=budget
        ).planner.order()
        spec = dataset.batch_spec().spec
        (share,) = order.worker_plan(0, 0, 0, 1, 0).shares
        for begin, end in pairwise(share.wave_edges()):
            idx = share.idx[begin:end]
            keys = share.keys[begin:end]
            rows, fields = spec.rows_read(idx, keys), dataset.split.fields
            assert (
                sum(ranges.lengths(rows[name]).sum() * fields[name].frame_bytes for name in rows)
                <= budget / 2
            )
            positions = spec.positions(spec.windows(idx, keys))
            for read in spec.outputs.reads:
                assert np.isin(positions[read.layout].rows, ranges.frame_ids(rows[read.field])).all()
