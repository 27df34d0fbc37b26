import json

import pytest
from click.testing import CliRunner

pytest.importorskip("av")

from benchmarks import recipes
from benchmarks.generated_lerobot import write_lerobot

pytestmark = pytest.mark.slow


def test_recipes_are_timed_and_saved(tmp_path):
    source = write_lerobot(tmp_path / "source", [50] * 4, "v3.0")
    options = [source, "--work", tmp_path, "--out", tmp_path / "r.json", "--repeats", 1, "-c", "vla-http"]
    result = CliRunner().invoke(recipes.main, list(map(str, options)), catch_exceptions=False)
    ((name, rate),) = json.loads((tmp_path / "r.json").read_text()).items()
    (line,) = (line for line in result.output.splitlines() if line.startswith(name))
    assert float(line.split()[-1].replace(",", "")) == pytest.approx(rate, rel=0.01)

    windows = recipes.RECIPES["VLA"].windows(recipes.measuring.shards_of(source, tmp_path))
    assert len(windows) == 200
    assert [images.shape for images in windows[0]["rgb_obs"].values()] == [(1, 3, 224, 224)]
    assert windows[0]["actions"].shape == (50, 1)
