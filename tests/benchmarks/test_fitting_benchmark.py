import pytest

from benchmarks import fitting


@pytest.mark.slow
@pytest.mark.parametrize("per_step", [False, True])
def test_the_count_of_ranks_tells_right_quantiles_from_wrong_ones(tmp_path, per_step):
    folder = fitting.recorded(tmp_path, 4000)
    (tmp_path / "links").mkdir()
    quantiles = fitting.fit(fitting.repeated(folder, tmp_path / "links", 2), per_step)[2]
    assert fitting.rank_error(folder, quantiles) < 0.001 < fitting.rank_error(folder, quantiles / 2)
