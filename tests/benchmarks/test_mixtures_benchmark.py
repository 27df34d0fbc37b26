import pytest
from click.testing import CliRunner

from benchmarks import mixtures

pytestmark = pytest.mark.slow


def run(source, work, frames):
    options = ["--data", source, "--work", work, "--frames", frames, "--parts", 3, "--repeats", 1]
    return CliRunner().invoke(mixtures.main, list(map(str, options)), catch_exceptions=False)


def test_the_ratio_is_that_of_the_two_rates(source, tmp_path, monkeypatch):
    monkeypatch.setattr(mixtures, "BUDGET_FRAMES", 3400)
    result = run(source, tmp_path, 9000)
    assert result.exit_code == 0, result.output
    figures = [float(line.split()[-1].replace(",", "")) for line in result.stdout.splitlines()[-4:]]
    predicted, measured, ratio, _ = figures
    assert ratio == pytest.approx(measured / predicted, abs=0.01)


def test_it_fails_where_there_are_no_waves_to_measure(source, tmp_path):
    result = run(source, tmp_path, 200)
    assert result.exit_code == 1
    assert "the plan has no waves" in result.output
