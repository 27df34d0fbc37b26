import pytest
from click.testing import CliRunner


def test_the_benchmark_appends_in_both_ways(tmp_path):
    pytest.importorskip("av")
    from benchmarks.appending import main

    result = CliRunner().invoke(main, ["--episodes", "3", "--steps", "10", "--work", str(tmp_path)])
    assert (result.exit_code, result.output.count("one episode after 3")) == (0, 2), result.output
