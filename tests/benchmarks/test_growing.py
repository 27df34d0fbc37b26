import pytest
from click.testing import CliRunner


@pytest.mark.slow
def test_the_benchmark_adds_an_episode_and_rewrites_no_shard():
    pytest.importorskip("av")
    from benchmarks import growing

    result = CliRunner().invoke(growing.main, ["--episodes", "2"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "after one more episode" in result.output
