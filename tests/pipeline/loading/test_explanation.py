"""`WindowLoader.explain`, against counts that are taken from the batches."""

import numpy as np
import pytest

from playshards import WindowDataset, WindowLoader, WindowStream, convert
from tests.datasets import EPISODES, OBS_SPACE

FRAME_BYTES = 8 * 10 * 3 + 5 * 5 * 3 + 8 * 10 * 4


def run(dataset, shuffle, budget=None, epochs=1):
    loader = WindowLoader(WindowStream(dataset, shuffle, decoded_bytes=budget), 16)
    for _ in range(epochs):
        batches = list(loader)
    return batches, loader.explain()


@pytest.fixture
def dataset(shards):
    return WindowDataset(shards / "training", OBS_SPACE)


def test_what_fits_is_decoded_once_and_then_never(dataset):
    batches, first = run(dataset, "auto")
    firsts = sorted(start for start, _ in EPISODES)
    counts = [
        len(set(np.searchsorted(firsts, dataset.episode_lookup[b["idx"]], "right"))) for b in batches[:-1]
    ]
    assert first.episodes_per_batch == pytest.approx(np.mean(counts), abs=0.05)
    assert first.global_episodes_per_batch == pytest.approx(np.mean(counts), abs=0.3)
    assert first.memory_bytes == (591 + 70 + 69) * FRAME_BYTES
    assert first.decodes_per_frame == pytest.approx(1, abs=0.02)
    assert run(dataset, "auto", epochs=2)[1].decodes_per_frame == 0
    assert [line.split(":")[0] for line in str(first).splitlines()] == [
        "Memory",
        "Decoding",
        "Mixing",
        "Waiting",
        "Advice",
    ]


def test_windows_that_decode_their_own_frames_are_told_of_auto(dataset):
    batches, explanation = run(dataset, "global", 2 * FRAME_BYTES + 1000)
    assert explanation.decodes_per_frame >= sum(batch["window_size"].sum() for batch in batches) / 730
    assert 'shuffle="auto"' in explanation.advice


def test_the_budget_that_is_advised_holds_all_frames(dataset):
    advice = run(dataset, "auto", 50 * FRAME_BYTES)[1].advice
    assert run(dataset, "auto", advice.split('"')[1], epochs=2)[1].decodes_per_frame == 0


def test_streaming_that_mixes_badly_is_told_of_auto(dataset):
    explanation = run(dataset, "streaming", 140 * (FRAME_BYTES + 368))[1]
    assert explanation.episodes_per_batch < 2
    assert "mixes well" in explanation.advice


@pytest.mark.slow
def test_few_key_frames_are_named(tmp_path, monkeypatch):
    pytest.importorskip("av", reason="needs the video extra")
    from benchmarks.generated_lerobot import write_lerobot

    convert(write_lerobot(tmp_path / "source", [100, 100], "v3.0", key_interval=50), tmp_path / "shards")
    monkeypatch.setattr("playshards.pipeline.loading.explanation.host_bytes", lambda: 1 << 18)
    dataset = WindowDataset(tmp_path / "shards/train", min_window_size=1, max_window_size=1)
    explanation = run(dataset, "auto", "100kB")[1]
    assert 15 < explanation.decodes_per_frame < 27  # on average 25.5 frames lead up to one
    assert "a key frame only every 50 frames" in explanation.advice


def test_there_is_nothing_to_explain_before_a_pass(dataset):
    with pytest.raises(RuntimeError, match="take some batches"):
        WindowLoader(WindowStream(dataset)).explain()
