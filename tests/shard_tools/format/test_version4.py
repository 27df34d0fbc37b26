"""Shards of format version 4 must open in every later release. Never regenerate these files.

Two episodes were converted with a stated rate and a stated range for `glow`. A third was recorded later, and
then frames were excluded. expected.npz has the arrays that were given.
"""

from pathlib import Path

import numpy as np
import pytest

from playshards import Exclusion, Split, WindowDataset, verify

FOLDER = Path(__file__).parents[2] / "data/version4/training"
EXPECTED = np.load(FOLDER.parent / "expected.npz")


def test_every_frame():
    split = Split(FOLDER)
    assert (split.manifest.version, verify(FOLDER)) == (4, [])
    assert split.episodes.tolist() == [[0, 19], [20, 35], [36, 41]]
    assert sorted(split.fields) == sorted(EXPECTED)
    for name in EXPECTED:
        assert np.array_equal(split.read(name, range(42)), EXPECTED[name]), name


def test_the_meaning_needs_no_frame(monkeypatch):
    monkeypatch.setattr(Split, "read", lambda *_: pytest.fail("the manifest must know"))
    meaning = Split(FOLDER).meaning
    assert (meaning.fps, meaning.original_episodes) == (12.5, 2)
    assert (meaning.include_last_frame, meaning.last_action_valid) == (True, False)
    assert [meaning.relative_actions([name]) for name in ("action", "action_target")] == [True, False]
    assert [meaning.pixel_range(name) for name in ("image", "glow")] == [(-1, 1), (0, 4)]


def test_the_exclusions_and_the_last_steps():
    split = Split(FOLDER)
    assert split.exclusions == [
        Exclusion("image", 3, 4, "a hand covers it"),
        Exclusion(None, 20, 27, "the cup fell"),
    ]
    assert split.last_valid("action").tolist() == [18, 34, 40]
    assert split.last_valid("state").tolist() == [19, 35, 41]


def test_windows_hold_only_what_may_be_trained_on():
    windows = WindowDataset(FOLDER, min_window_size=1, max_window_size=1)
    ids = [n for n in range(42) if n not in (3, 4, *range(20, 28), 19, 35, 41)]
    assert np.array_equal(
        [windows[n]["actions"][0].numpy() for n in range(len(windows))], EXPECTED["action"][ids]
    )
    pixels = np.moveaxis(windows[0]["rgb_obs"]["image"].numpy(), 1, 3)
    assert np.abs(pixels - (EXPECTED["image"][:1].astype(float) + 1) * 127.5).max() <= 0.51
