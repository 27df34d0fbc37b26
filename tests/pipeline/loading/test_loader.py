import ctypes
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import namedtuple
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count, islice, takewhile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from playshards import JointLoader, Mixture, ShardError, WindowDataset, WindowLoader, WindowStream, collate
from playshards.pipeline.devices import Device
from playshards.pipeline.reading.frame_table import FrameTable
from tests import datasets
from tests.datasets import STATE_ONLY, assert_same, seen
from tests.pipeline.reading.test_decoded import on_device

STORAGE = "untyped_storage" if hasattr(torch.Tensor, "untyped_storage") else "storage"  # before torch 2


@pytest.fixture
def dataset(shards):
    return WindowDataset(shards / "training")


def our_threads():
    return [
        thread.name
        for thread in threading.enumerate()
        if thread.name.startswith(("playshards-a", "playshards-d"))
    ]


@pytest.mark.parametrize("shuffle", ["auto", "global", "streaming", None])
@pytest.mark.parametrize("key", ["vis", "lang"])
def test_batches_equal_default_collation_with_any_threads(shards, key, shuffle):
    stream = WindowStream(
        WindowDataset(shards / "training", key=key), shuffle, rank=2, world_size=3, decoded_bytes=150_000
    )
    expected = list(DataLoader(stream, batch_size=32))
    for threads in (0, 1, 5):
        loader = WindowLoader(stream, threads=threads, device="cpu")
        assert len(loader) == len(expected)
        assert_same(list(loader), expected)


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
def test_one_shard_for_64_ranks(short_shards, shuffle):
    dataset = WindowDataset(short_shards)
    passes = [list(WindowLoader(WindowStream(dataset, shuffle, 0, rank, 64), 1)) for rank in range(64)]
    assert {len(batches) for batches in passes} == {2}
    assert sorted(pair for batches in passes for pair in seen(batches)) == sorted(
        seen(WindowLoader(WindowStream(dataset)))
    )


def test_epochs(dataset):
    stream = WindowStream(dataset)
    loader = WindowLoader(stream)
    whole = [seen(loader) for _ in range(3)]
    assert len({tuple(order) for order in whole}) == 3
    assert sorted(whole[0]) != sorted(whole[1])  # sizes are drawn anew
    loader.set_epoch(0)
    assert [seen(islice(loader, 1)) for _ in range(3)] == [order[:32] for order in whole]
    stream.set_epoch(1)
    assert (loader.epoch, seen(loader), loader.epoch) == (1, whole[1], 2)
    assert seen(WindowLoader(WindowStream(dataset, seed=1))) not in whole


def test_drop_last(dataset):
    loader = WindowLoader(WindowStream(dataset), 100, drop_last=True)
    assert [len(batch["idx"]) for batch in loader] == [100] * len(loader) == [100] * 6


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("batches", [3, 20])
def test_epochs_of_a_fixed_length(short_shards, shuffle, batches):
    dataset = WindowDataset(short_shards)
    loaders = [
        WindowLoader(WindowStream(dataset, shuffle, 0, rank, 2), 8, batches_per_epoch=batches)
        for rank in (0, 1)
    ]
    passes = [list(loader) for loader in loaders]
    assert (
        [[len(batch["idx"]) for batch in one] for one in passes]
        == [[8] * len(loaders[0])] * 2
        == [[8] * batches] * 2
    )
    fresh = [idx for idx, _ in seen(passes[0] + passes[1])]
    assert len(fresh) == len(set(fresh)) == min(len(dataset), 16 * batches)


@pytest.mark.slow
def test_a_vis_and_a_lang_batch_per_step(shards):
    def joint():
        streams = {key: WindowStream(WindowDataset(shards / "training", key=key)) for key in ("vis", "lang")}
        return JointLoader({key: WindowLoader(stream, 64) for key, stream in streams.items()})

    loader = joint()
    steps = list(loader)
    assert len(steps) == len(loader) == 11
    for key, part in loader.loaders.items():
        assert sorted(idx for idx, _ in seen(step[key] for step in steps)) == list(range(len(part.dataset)))
    assert loader.epoch == 1
    for stop in (2, 7, 11):
        loader, resumed = joint(), joint()
        list(islice(loader, stop))
        resumed.load_state_dict(loader.state_dict())
        assert_same(list(resumed), steps[stop:])
        assert_same(list(resumed), list(loader))


@pytest.mark.parametrize(
    "hold",
    [
        lambda images: images,
        lambda images: images[3, 5:, 1],
        lambda images: images.numpy()[::2].T,
        lambda images: torch.from_dlpack(images.detach()),
        lambda images: torch.empty(0, dtype=torch.uint8).set_(getattr(images, STORAGE)()),
    ],
)
def test_what_the_user_holds_is_never_overwritten(dataset, hold):
    held, copies = [], []
    for number, batch in enumerate(WindowLoader(WindowStream(dataset), 16, drop_last=True)):
        if number % 5 == 0:
            held.append(hold(batch["rgb_obs"]["rgb_static"]))
            copies.append(np.asarray(held[-1]).copy())
    assert all(map(np.array_equal, held, copies))


def test_buffers_are_reused_without_the_garbage_collector(dataset, monkeypatch):
    loader, allocated = WindowLoader(WindowStream(dataset), 8), []
    allocate = loader._buffers._allocate
    monkeypatch.setattr(loader._buffers, "_allocate", lambda size: allocated.append(size) or allocate(size))
    gc.disable()
    try:
        assert sum(1 for _ in range(2) for _ in loader) == 172
    finally:
        gc.enable()
    assert len(allocated) <= 3 * (3 + 2)  # three image fields


class SlowDevice(Device):
    """Copies only when the batch is finished, from a bare address, as a GPU reading pinned memory may."""

    def __init__(self):
        super().__init__(torch.device("cpu"))
        self.is_cpu, self._copies = False, threading.local()

    def move(self, tensor):
        if tensor.ndim < 4:
            return tensor
        moved = torch.empty_like(tensor)
        self._copies.pending.append((moved.data_ptr(), tensor.data_ptr(), tensor.numpy().nbytes))
        return moved

    @contextmanager
    def preparing(self):
        self._copies.pending = []
        yield
        time.sleep(0.01)
        for copy in self._copies.pending:
            ctypes.memmove(*copy)


@pytest.mark.slow
def test_a_host_buffer_is_not_reused_while_a_copy_from_it_is_in_flight(shards):
    stream = WindowStream(WindowDataset(shards / "training", transforms={"rgb_static": lambda x: x.flip(0)}))
    loader = WindowLoader(stream, 16, prefetch=4)
    loader._device = SlowDevice()
    assert_same(list(loader), list(WindowLoader(stream, 16)))


def test_a_missing_gpu_is_named(dataset):
    if torch.cuda.is_available():
        pytest.skip("this machine has a GPU")
    with pytest.raises(ValueError, match="no CUDA device"):
        WindowLoader(WindowStream(dataset), device="cuda")


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
@pytest.mark.parametrize("damage", ["rgb_static", "robot_obs", "truncated", "deleted"])
def test_a_damaged_shard_is_named(shards, tmp_path, damage, shuffle):
    dataset = WindowDataset(shutil.copytree(shards / "training", tmp_path / "copy"))
    shard = tmp_path / "copy/shard-000000.tar"
    if damage == "deleted":
        shard.unlink()
    elif damage == "truncated":
        os.truncate(shard, 20_000)
    else:
        datasets.flip_byte(shard, int(dataset.split.reader(damage).index.addresses[1]) + 40)
    with pytest.raises(ShardError, match=r"copy/shard-000000\.tar"):
        list(WindowLoader(WindowStream(dataset, shuffle)))
    assert not our_threads()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="pages cannot be evicted here")
def test_a_cold_page_cache_gives_the_same_batches(shards):
    expected = list(WindowLoader(WindowStream(WindowDataset(shards / "training"))))
    for path in shards.glob("training/*.tar"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_same(list(WindowLoader(WindowStream(WindowDataset(shards / "training")))), expected)


def test_a_transforms_error_reaches_the_caller(shards):
    dataset = WindowDataset(shards / "training", transforms={"rgb_static": lambda x: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        next(iter(WindowLoader(WindowStream(dataset))))
    assert not our_threads()


def test_leaving_a_loop_early_stops_the_threads(dataset):
    for _ in WindowLoader(WindowStream(dataset), 4, threads=3):
        assert our_threads()
        break
    assert not our_threads()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "code"),
    [("for _ in batches: pass", -signal.SIGINT), ("", 0)],
    ids=["Ctrl-C", "exit mid-epoch"],
)
def test_the_process_ends_cleanly(shards, ending, code):
    program = f"""
import signal, sys; from playshards import *
signal.signal(signal.SIGINT, signal.default_int_handler)
batches = iter(WindowLoader(WindowStream(WindowDataset(sys.argv[1]), "streaming"), batches_per_epoch=20000))
next(batches); print(flush=True)
{ending}"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", program, shards / "training"], **pipes)
    process.stdout.readline()
    if ending:
        process.send_signal(signal.SIGINT)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == code
    assert errors.count("Traceback") == bool(ending)


def python_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loader", "stream", "collate"])
def test_dropping_a_batch_runs_no_finalizer_that_could_swallow_ctrl_c(dataset, kind, monkeypatch):
    monkeypatch.setattr("playshards.pipeline.batching.collation._SMALLEST_SHARED_BYTES", 0)
    stream = WindowStream(dataset)
    source = {
        "loader": WindowLoader(stream),
        "stream": stream,
        "collate": DataLoader(stream, 32, num_workers=1, collate_fn=collate),
    }
    held = list(source[kind])
    gc.collect()
    assert python_calls(held.clear) == []


def test_closing_a_shard_runs_no_finalizer_that_could_swallow_ctrl_c(dataset):
    dataset[0]
    descriptor = dataset.split.store._files["shard-000000.tar"].fileno()
    gc.collect()
    assert python_calls(dataset.split.store._files.clear) == []
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptor)


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", ["global", "streaming"])
def test_ctrl_c_in_any_call_of_a_step_reaches_the_caller(short_shards, shuffle):
    stream = WindowStream(WindowDataset(short_shards), shuffle, decoded_bytes=150_000)

    def interrupted(call_number):
        calls = count()

        def interrupt(frame, event, _):
            # Closing a generator counts as a call, but is no point at which Python handles a signal.
            if frame.f_code.co_name != "<genexpr>" and next(calls) == call_number:
                raise KeyboardInterrupt

        with closing(iter(WindowLoader(stream, 2, threads=2))) as batches:
            held = [next(batches) for _ in range(8)]
            gc.disable()  # other tests' garbage has finalizers of its own
            sys.settrace(interrupt)
            try:
                held.clear()
                next(batches)
            except KeyboardInterrupt:
                return True
            finally:
                sys.settrace(None)
                gc.enable()
        assert next(calls) <= call_number, "the interrupt was lost"
        return False

    assert len(list(takewhile(interrupted, count()))) > 5
    assert not our_threads()


@pytest.mark.slow
def test_ctrl_c_while_a_loop_is_being_left_is_not_lost(shards):
    program = """
import os, signal, sys, threading, time; from playshards import *
signal.signal(signal.SIGINT, signal.default_int_handler)
calls, busy, leaving = [], threading.Event(), threading.Event()
def transform(frames):
    calls.append(None)
    if len(calls) == 2:
        busy.set(); leaving.wait(); time.sleep(0.3); os.kill(os.getpid(), signal.SIGINT); time.sleep(0.3)
    return frames
for _ in WindowLoader(WindowStream(WindowDataset(sys.argv[1], transforms={"rgb_static": transform})), 1, 1):
    busy.wait(); leaving.set(); break
time.sleep(30)"""
    ended = subprocess.run(
        [sys.executable, "-c", program, shards / "training"], capture_output=True, text=True
    )
    assert (ended.returncode, ended.stderr.count("Traceback")) == (-signal.SIGINT, 1)


def test_waiting_is_counted_and_training_is_not(dataset, monkeypatch):
    now = [0.0]

    def slow(frames):
        now[0] += 1
        return frames

    monkeypatch.setattr("playshards.pipeline.loading.loader.time.perf_counter", lambda: now[0])
    dataset.transforms["rgb_static"] = slow
    loader = WindowLoader(WindowStream(dataset), 2, threads=0, batches_per_epoch=3)
    for _ in loader:
        now[0] += 7
    assert (loader.wait_seconds, loader.wait_fraction) == (6, 6 / 20)


def test_bad_arguments(shards, dataset):
    with pytest.raises(ValueError, match="pad=True"):
        WindowLoader(WindowStream(WindowDataset(shards / "training", pad=False)))
    with pytest.raises(TypeError, match="a WindowDataset or a Mixture, not a list"):
        WindowLoader([])
    with pytest.raises(ValueError, match="shuffle=True must be one of"):
        WindowStream(dataset, shuffle=True)
    with pytest.raises(ValueError, match="give at least"):
        WindowStream(dataset, decoded_bytes=100)


def test_a_subclass_whose_getitem_is_bypassed_is_refused_and_told_the_hook(short_shards):
    class Doubled(WindowDataset):
        def __getitem__(self, index):
            window = super().__getitem__(index)
            return {**window, "actions": 2 * window["actions"]}

    with pytest.raises(TypeError, match=r"Doubled\.__getitem__.*on_batch"):
        WindowStream(Doubled(short_shards))


def test_a_loader_has_its_dataset(short_shards):
    dataset = WindowDataset(short_shards)
    loader = WindowLoader(WindowStream(dataset))
    assert loader.dataset is dataset
    assert JointLoader({"vis": loader}).dataset == {"vis": dataset}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loader", "stream"])
def test_an_iterator_that_is_continued_after_a_fork_raises_and_a_new_one_works(shards, tmp_path, kind):
    fetched_on_threads = WindowDataset(shards / "training", cache_dir=tmp_path)
    stream = WindowStream(fetched_on_threads, "streaming", decoded_bytes=150_000)
    source = WindowLoader(stream, 8, threads=2) if kind == "loader" else stream
    begun = iter(source)
    next(begun)

    def carry_on():
        with pytest.raises(RuntimeError, match="before a fork"):
            list(begun)
        assert len(list(source)) == len(source)

    child = multiprocessing.get_context("fork").Process(target=carry_on)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert len(list(begun)) == len(source) - 1


@pytest.mark.parametrize("ending", ["break", "error"])
@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("shuffle", ["streaming", "global", None])
def test_a_dropped_loader_frees_its_frames_at_once(dataset, monkeypatch, shuffle, threads, ending):
    tables = []
    make = FrameTable.__init__
    monkeypatch.setattr(FrameTable, "__init__", lambda t, *a: tables.append(weakref.ref(t)) or make(t, *a))
    calls = iter(range(3))

    def consume():
        stream = WindowStream(dataset, shuffle, decoded_bytes=150_000, frame_cache_bytes=0)
        hook = (lambda batch: (batch, 1 / (2 - next(calls, 2)))) if ending == "error" else None
        for number, _ in enumerate(WindowLoader(stream, 8, threads, on_batch=hook)):
            if number == 5:
                break

    gc.disable()
    try:
        with suppress(ZeroDivisionError):
            consume()
        assert tables
        assert [table for table in tables if table()] == []
    finally:
        gc.enable()


@pytest.mark.parametrize("shuffle", ["streaming", "global", None])
def test_decoded_frames_reach_a_device_in_inference_mode_and_after_it(dataset, shuffle):
    loader = on_device(WindowLoader(WindowStream(dataset, shuffle, decoded_bytes=150_000), 64, 2))
    with torch.inference_mode():
        assert sum(len(batch["idx"]) for batch in loader) == len(dataset)
    assert sum(len(batch["idx"]) for batch in loader) == len(dataset)


@dataclass(frozen=True)
class Record:
    tokens: object


@pytest.mark.parametrize("kind", [namedtuple("Pair", "tokens"), Record, SimpleNamespace])
def test_the_tensors_in_a_hooks_records_are_moved(dataset, kind):
    def hook(batch):
        return kind(tokens=[kind(tokens=torch.ones(2))])

    result = next(iter(WindowLoader(WindowStream(dataset), device="meta", on_batch=hook)))
    assert type(result) is type(result.tokens[0]) is kind
    assert result.tokens[0].tokens.is_meta


def test_frames_stay_on_the_host_if_asked_or_if_the_device_is_full(dataset, monkeypatch):
    stream = WindowStream(dataset, "streaming", decoded_bytes=150_000)
    loaders = [WindowLoader(stream), WindowLoader(stream, frames_on_host=True)]
    monkeypatch.setattr(Device, "free_bytes", lambda _: 1000)
    with pytest.warns(UserWarning, match="only 1000 B of cpu are free"):
        loaders.append(WindowLoader(stream))
    for loader in loaders:
        next(iter(on_device(loader)))
    assert [bool(loader._device.bytes_copied) for loader in loaders] == [True, False, False]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_pickled_loader_carries_no_buffers(dataset, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    loader = WindowLoader(WindowStream(dataset), 128, device=device)
    fresh = len(pickle.dumps(loader))
    list(loader)
    assert len(pickle.dumps(loader)) < fresh + 1000
    assert seen(pickle.loads(pickle.dumps(loader))) == seen(loader)


def test_each_object_says_what_it_is(short_shards):
    dataset = WindowDataset(short_shards, STATE_ONLY)
    text = repr(WindowLoader(WindowStream(dataset, "streaming", 4, 1, 3, decoded_bytes="1MiB"), 8))
    for part in (
        "3 batches of 8",
        "for rank 1 of 3",
        "'streaming'",
        "seed=4",
        "1.0 MiB",
        "69 windows of 16 to 32",
        str(short_shards),
        "rel_actions",
    ):
        assert part in text
    assert "a 75%, b 25%" in repr(Mixture({"a": dataset, "b": dataset}, {"a": 3, "b": 1}))


def test_a_dataset_gives_the_batches_of_its_stream(dataset):
    keywords = {"seed": 3, "rank": 1, "world_size": 2, "decoded_bytes": 150_000}
    assert_same(
        list(WindowLoader(dataset, 8, **keywords)), list(WindowLoader(WindowStream(dataset, **keywords), 8))
    )


def test_what_a_stream_has_settled_cannot_be_given_again(dataset):
    with pytest.raises(TypeError, match="give the dataset itself"):
        WindowLoader(WindowStream(dataset), seed=1)
    with pytest.raises(ValueError, match="batch_size=8, and the loader 32"):
        WindowLoader(WindowStream(dataset, batch_size=8))


def test_assigning_to_a_setting_is_refused(dataset):
    shared = ["dataset", "shuffle", "seed", "decoded_bytes"]
    for owner, names in {
        WindowStream(dataset): shared,
        WindowLoader(dataset): [*shared, "prefetch", "batch_size"],
    }.items():
        for name in names:
            with pytest.raises(AttributeError):
                setattr(owner, name, 5)


def test_a_long_epoch_is_planned_piece_by_piece_without_a_seam(short_shards, monkeypatch):
    def loader():
        return WindowLoader(WindowDataset(short_shards), 8, batches_per_epoch=40, decoded_bytes=100_000)

    whole = list(loader())
    monkeypatch.setattr("playshards.pipeline.loading.loader._FIRST_PLANNED_STEPS", 20)
    monkeypatch.setattr("playshards.pipeline.loading.loader._MOST_PLANNED_STEPS", 100)
    assert_same(list(loader()), whole)
    endless = WindowLoader(WindowDataset(short_shards), 8, batches_per_epoch=10**12, decoded_bytes=100_000)
    assert_same(list(islice(endless, 40)), whole)
