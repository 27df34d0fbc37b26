import json

import pytest
from click.testing import CliRunner

pytest.importorskip("av")

from benchmarks import decodes, measuring, recipes
from benchmarks.generated_lerobot import write_lerobot
from benchmarks.recipes_ours import open_windows

pytestmark = pytest.mark.slow


def test_recipes_are_timed_and_saved(tmp_path):
    source = write_lerobot(tmp_path / "source", [50] * 4, "v3.0")
    options = [source, "--work", tmp_path, "--out", tmp_path / "r.json", "--repeats", 1, "--seconds", 0]
    options += ["-c", "vla-http", "-c", "vla-small"]
    result = CliRunner().invoke(recipes.main, list(map(str, options)), catch_exceptions=False)
    rates = json.loads((tmp_path / "r.json").read_text())
    assert [name.rpartition(", ")[2] for name in rates] == ["first epoch", "later epochs"] * 2
    for name, rate in rates.items():
        (line,) = (line for line in result.output.splitlines() if line.startswith(name))
        assert float(line.split()[-1].replace(",", "")) == pytest.approx(rate, rel=0.01)

    windows = open_windows(measuring.shards_of(source, tmp_path), vars(recipes.RECIPES["VLA"]))
    assert len(windows) == 200
    assert [images.shape for images in windows[0]["rgb_obs"].values()] == [(1, 3, 224, 224)]
    assert windows[0]["actions"].shape == (50, 1)


def test_decodes_are_counted_over_all_ranks(tmp_path):
    split = measuring.shards_of(write_lerobot(tmp_path / "source", [50] * 4, "v3.0"), tmp_path)
    first, second = decodes.decodes_per_frame(split, 2, 2, frame_cache_dir=tmp_path / "frames")
    assert (first, second) == (pytest.approx(1, abs=0.02), 0)
    assert decodes.decodes_per_frame(split, 2, 1, frame_cache_bytes=0) == [pytest.approx(2, abs=0.1)]
