from benchmarks import video_index


def test_its_index_opens_and_plans(tmp_path):
    video_index.write_index(tmp_path, 40)
    assert 40 * 50 <= video_index.use_the_index(tmp_path)["millions of frames"] * 1e6 < 40 * 538
    assert all(value > 0 for value in video_index.open_and_plan(tmp_path, "streaming").values())
