"""`preview` draws the windows that a dataset gives, and replaces only its own pictures."""

import numpy as np
import pytest
from PIL import Image

from playshards import ShardWriter, Split, WindowDataset, annotate
from playshards.shard_tools.commands import preview
from playshards.shard_tools.editing.exclusions import exclude


@pytest.mark.slow
def test_it_shows_the_frames_and_marks_padding(tmp_path, command):
    red = np.broadcast_to(np.array([255, 0, 0], np.uint8), (20, 20, 3))
    out = tmp_path / "out"
    ShardWriter(out).add_episode({"rgb_static": red, "rel_actions": np.ones(7) * n} for n in range(16))
    annotate(out, [(0, 15)], ["{push} <it>\n%s ü"])
    command("preview", out, "--out", tmp_path / "p.png")
    pixels = np.asarray(Image.open(tmp_path / "p.png"))
    assert (pixels == (255, 0, 0)).all(axis=-1).sum() == 4 * 112 * 112  # steps 0, 4, 8 and 12 are real
    command("preview", out, "--out", tmp_path / "p.gif", "--key", "vis", "--windows", "0")
    assert Image.open(tmp_path / "p.gif").n_frames == 32
    assert "windows 0 to 0" in command("preview", out, "--windows", "7", fails=True)
    assert "It has: lang_annotations" in command("preview", out, "--lang-folder", "x", fails=True)


@pytest.mark.parametrize("key", ["vis", "lang"])
@pytest.mark.parametrize("is_calvin", [True, False])
def test_its_windows_are_the_datasets(out, tmp_path, key, is_calvin):
    folder = out
    if not is_calvin:
        folder = tmp_path / "recorded"
        with ShardWriter(folder) as writer:
            for _ in range(2):
                actions = np.r_[np.random.default_rng(0).random((59, 7)), np.full((1, 7), np.nan)]
                writer.add_episode({"rel_actions": actions, "robot_obs": np.ones((60, 15))})
        annotate(folder, [(5, 59), (60, 110)], ["push", "pull"])
    first = Split(folder).annotations().ranges[0, 0]
    exclude(folder, [("robot_obs", first + 10, first + 11)])
    split = Split(folder)
    windows = WindowDataset(folder, key=key, min_window_size=4, max_window_size=8, validation=True)
    sentences = split.annotations() if key == "lang" else None
    panels = list(preview._windows(split, list(range(len(windows))), sentences, 4, 8, np.arange(8)))
    for number, panel in enumerate(panels):
        drawn = np.array([curve.values for curve in panel.lanes["rel_actions"]]).T
        drawn = drawn[~np.isnan(drawn[:, 0])]
        actions = windows[number]["actions"]
        assert np.allclose(drawn, actions[: len(drawn)]), panel.title
        assert not actions[len(drawn) :, :-1].any(), panel.title


@pytest.mark.slow
@pytest.mark.parametrize("name", ["figure.png", "figure.jpg", "figure.gif", "figure.webp"])
def test_it_replaces_only_its_own_pictures(converted, tmp_path, command, name):
    sizes = ["--min-window-size", 2, "--max-window-size", 2]
    arguments = ["preview", converted, "--out", tmp_path / name, *sizes]
    (tmp_path / name).write_text("mine")
    assert "is not a preview" in command(*arguments, fails=True)
    assert (tmp_path / name).read_text() == "mine"
    command(*arguments, "--overwrite")
    command(*arguments)
