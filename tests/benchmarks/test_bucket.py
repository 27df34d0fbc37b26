from pathlib import Path

import pytest

from tests.benchmarks.test_scripts import figures

pytest.importorskip("s3fs")
pytest.importorskip("google_crc32c")
from benchmarks import bucket


@pytest.mark.slow
def test_the_figures_of_a_tiny_dataset(s3, tmp_path, capsys):
    data = Path(__file__).parents[1] / "data/other_formats/rlds/toy/1.0.0"
    bucket.measure(data, times=1, larger=2, repeats=1, scratch=tmp_path, options=s3)
    found = figures(capsys.readouterr().out)
    assert found["MB in the bucket"] == pytest.approx(0.07, abs=0.01)
    assert found["2 times the size: MB in the bucket"] == pytest.approx(0.13, abs=0.01)
    assert found["bytes fetched / bytes in the bucket"] > 1
