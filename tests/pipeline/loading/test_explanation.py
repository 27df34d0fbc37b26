"""`WindowLoader.explain`, against counts that are taken from the batches."""

import logging
import threading
import time

import numpy as np
import pytest

from playshards import WindowDataset, WindowLoader, WindowStream, convert
from playshards.shard_tools.storage.machine import MemoryLimit
from tests.datasets import EPISODES, OBS_SPACE, assert_same

FRAME_BYTES = 8 * 10 * 3 + 5 * 5 * 3 + 8 * 10 * 4


def run(dataset, shuffle="auto", budget=None, epochs=1, **cache):
    loader = WindowLoader(dataset, 16, threads=0, shuffle=shuffle, decoded_bytes=budget, **cache)
    for _ in range(epochs):
        batches = list(loader)
    return batches, loader.explain()


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def small_machine(monkeypatch):
    """Advice is given as if no cache could hold the frames."""
    monkeypatch.setattr("playshards.pipeline.loading.advice.memory_limit", lambda: MemoryLimit(1000, None))


@pytest.fixture
def dataset(shards):
    return WindowDataset(shards / "training", OBS_SPACE)


def test_what_fits_is_decoded_once_and_then_never(dataset, tmp_path):
    batches, first = run(dataset, "auto")
    firsts = sorted(start for start, _ in EPISODES)
    counts = [
        len(set(np.searchsorted(firsts, dataset.episode_lookup[b["idx"]], "right"))) for b in batches[:-1]
    ]
    assert first.episodes_per_batch == pytest.approx(np.mean(counts), abs=0.05)
    assert first.global_episodes_per_batch == pytest.approx(np.mean(counts), abs=0.3)
    assert first.cached_bytes == (591 + 70 + 69) * FRAME_BYTES
    assert (first.cached_fraction, first.memory_bytes, first.cache_dir.parent) == (1, 0, tmp_path)
    assert first.decodes_per_frame == pytest.approx(1, abs=0.02)
    assert run(dataset, "auto", epochs=2)[1].decodes_per_frame == 0
    assert [line.split(":")[0] for line in str(first).splitlines()] == [
        "Cache",
        "Memory",
        "Decoding",
        "Mixing",
        "Waiting",
        "Advice",
    ]


def test_without_the_cache_a_rank_holds_what_fits_its_budget(dataset):
    explanation = run(dataset, epochs=2, frame_cache_bytes=0)[1]
    assert (explanation.cached_bytes, explanation.cache_dir) == (0, None)
    assert (explanation.memory_bytes, explanation.decodes_per_frame) == (730 * FRAME_BYTES, 0)


def test_windows_that_decode_their_own_frames_are_told_of_auto(dataset, small_machine):
    batches, explanation = run(dataset, "global", 2 * FRAME_BYTES + 1000, frame_cache_bytes=0)
    assert explanation.decodes_per_frame >= sum(batch["window_size"].sum() for batch in batches) / 730
    assert 'shuffle="auto"' in explanation.advice


def test_the_budget_that_is_advised_holds_all_frames(dataset, small_machine):
    advice = run(dataset, "auto", 50 * FRAME_BYTES, frame_cache_bytes=0)[1].advice
    budget = advice.split('decoded_bytes="')[1].split('"')[0]
    assert run(dataset, "auto", budget, epochs=2, frame_cache_bytes=0)[1].decodes_per_frame == 0


def test_the_size_of_cache_that_is_advised_holds_all_frames(dataset):
    explanation = run(dataset, "auto", 50 * FRAME_BYTES, frame_cache_bytes=100_000)[1]
    assert explanation.cached_fraction == pytest.approx(100_000 / (730 * (FRAME_BYTES + 48)), abs=0.01)
    size = explanation.advice.split('frame_cache_bytes="')[1].split('"')[0]
    assert run(dataset, "auto", 50 * FRAME_BYTES, 2, frame_cache_bytes=size)[1].decodes_per_frame == 0


def test_one_line_at_the_start_says_what_fits_and_where(dataset, tmp_path, capsys):
    run(dataset, budget=50 * FRAME_BYTES, epochs=2, frame_cache_bytes=100_000)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"playshards: 19% of the 486.9 KiB of frames fit the frame cache in {tmp_path}")
    assert line.endswith('Give frame_cache_bytes="1MiB", to hold all frames.')
    run(dataset)
    assert capsys.readouterr().err.startswith("playshards: All 486.9 KiB of frames fit")


def test_other_ranks_and_a_silenced_logger_say_nothing(dataset, capsys, caplog):
    run(dataset, rank=1, world_size=2)
    with caplog.at_level(logging.WARNING, "playshards"):
        run(dataset)
    assert capsys.readouterr().err == ""


def test_a_long_wait_for_the_first_batch_is_explained_while_it_lasts(dataset, monkeypatch, capsys):
    monkeypatch.setattr("playshards.pipeline.loading.progress._FIRST_NOTE_SECONDS", 0.5)
    said = []

    def wait_for_the_note(batch):
        while "no batch yet" not in "".join(said):
            said.append(capsys.readouterr().err)
            time.sleep(0.01)
        return batch

    settings = {"shuffle": "streaming", "decoded_bytes": "200kB", "frame_cache_bytes": 0}
    next(iter(WindowLoader(dataset, on_batch=wait_for_the_note, **settings)))
    assert "a first wave of up to" in "".join(said)


def test_the_thread_that_explains_the_wait_ends_with_a_first_batch_that_fails(dataset, monkeypatch):
    speaking = threading.Event()

    def say_slowly(text):
        if text.startswith("no batch yet"):
            speaking.set()
            time.sleep(0.3)

    def fail(batch):
        speaking.wait()
        raise ZeroDivisionError

    monkeypatch.setattr("playshards.pipeline.loading.progress._FIRST_NOTE_SECONDS", 0.01)
    monkeypatch.setattr("playshards.pipeline.loading.progress.say", say_slowly)
    with pytest.raises(ZeroDivisionError):
        next(iter(WindowLoader(dataset, on_batch=fail, threads=0)))
    assert "playshards-wait" not in [thread.name for thread in threading.enumerate()]


def test_streaming_that_mixes_badly_is_told_of_auto(dataset):
    explanation = run(dataset, "streaming", 140 * (FRAME_BYTES + 368))[1]
    assert explanation.episodes_per_batch < 2
    assert "mixes well" in explanation.advice


@pytest.mark.slow
def test_few_key_frames_are_named(tmp_path, monkeypatch, small_machine):
    pytest.importorskip("av", reason="needs the video extra")
    from benchmarks.generated_lerobot import write_lerobot

    convert(write_lerobot(tmp_path / "source", [100, 100], "v3.0", key_interval=50), tmp_path / "shards")
    monkeypatch.setattr("playshards.pipeline.loading.advice.host_bytes", lambda: 1 << 18)
    dataset = WindowDataset(tmp_path / "shards/train", min_window_size=1, max_window_size=1)
    explanation = run(dataset, "auto", "100kB", frame_cache_bytes=0)[1]
    assert 15 < explanation.decodes_per_frame < 27  # on average 25.5 frames lead up to one
    assert "a key frame only every 50 frames" in explanation.advice


def test_there_is_nothing_to_explain_before_a_pass(dataset):
    with pytest.raises(RuntimeError, match="take some batches"):
        WindowLoader(WindowStream(dataset)).explain()


@pytest.mark.parametrize(("world_size", "wait_fraction", "copies"), [(1, 0.9, 1), (2, 0.9, 0), (1, 0.1, 0)])
def test_only_a_lone_loop_that_waits_for_the_cache_gets_its_own_copy_of_the_frames(
    dataset, tmp_path, world_size, wait_fraction, copies
):
    keywords = {"rank": 0, "world_size": world_size}
    loader = WindowLoader(dataset, 16, frame_cache_dir=tmp_path, **keywords)
    uncached = WindowLoader(dataset, 16, frame_cache_bytes=0, **keywords)
    held = []
    for _ in range(4):
        assert_same(list(loader), list(uncached))
        held.append(loader.explain().memory_bytes)
        loader.wait_fraction = wait_fraction  # so that the test does not depend on the clock
    assert held == [0, 0, copies * 730 * FRAME_BYTES, copies * 730 * FRAME_BYTES]
    assert loader.explain().decodes_per_frame == 0
