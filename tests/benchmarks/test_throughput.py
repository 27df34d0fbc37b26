import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.datasets import repeated_dataset
from benchmarks.throughput import timing
from benchmarks.throughput.__main__ import main
from benchmarks.throughput.job import Job
from benchmarks.throughput.loaders import LOADERS, npz
from playshards import ShardError


def run(source, folder, options):
    paths = ["--data", str(source), "--work", str(folder / "work"), "--out", str(folder / "out")]
    return CliRunner().invoke(
        main, [*paths, *f"--frames 640 --batch-size 2 --seconds 0.02 {options}".split()]
    )


@pytest.mark.slow
def test_command_measures_redraws_and_catches_wrong_windows(source, tmp_path):
    result = run(source, tmp_path, "-w design -w one-frame -w depth -c cold-1 --repeats 1 --full")
    assert result.exit_code == 0, result.output
    saved = json.loads((tmp_path / "out/throughput.json").read_text())
    cells = {(cell["workload"], cell["loader"]): cell for cell in saved["cells"]}
    installed = {name for name, loader in LOADERS.items() if all(map(find_spec, loader.needs))}
    assert {loader for workload, loader in cells if workload == "design"} == installed
    assert {(check["workload"], check["loader"]) for check in saved["checks"] if check["windows"]} == set(
        cells
    )
    assert "depth: the data has no depth_static and no depth_gripper" in saved["skipped"]
    for (workload, _), cell in cells.items():
        median, baseline = cell["median"], cells[workload, "npz"]["median"]
        assert cell["ratios"]["npz"] == median["windows_per_second"] / baseline["windows_per_second"]
        assert min(median["windows"], median["peak_pss_bytes"], cell["bytes_on_disk"]) > 0
    for name in ("design", "one-frame"):
        rates = {k: cell["median"]["windows_per_second"] for (w, k), cell in cells.items() if w == name}
        fastest = max(rate for loader, rate in rates.items() if LOADERS[loader].role == "peer")
        assert cells[name, "auto"]["ratios"]["fastest_lossless_peer"] == rates["auto"] / fastest

    again = tmp_path / "again"
    assert run(source, again, f"--redraw {tmp_path / 'out/throughput.json'}").exit_code == 0
    for name in ("throughput.md", "throughput.png"):
        assert (again / "out" / name).read_bytes() == (tmp_path / "out" / name).read_bytes()

    (images,) = tmp_path.glob("work/stores/arrays-*/rgb_gripper.npy")
    np.load(images, "r+")[:, 0, 0, 0] ^= 1
    result = run(source, tmp_path, "-w design -l shm -c warm-1")
    assert result.exit_code == 1
    assert "shm returns wrong windows on design: rgb_obs/rgb_gripper differs" in result.output


@pytest.mark.parametrize("seconds", [0.1, 5, 9])
def test_bursts_of_batches_do_not_bend_the_rate(monkeypatch, seconds):
    clock, reports = [0.0], []

    def four_workers(job):
        while not reports:
            clock[0] += 2
            yield from [{"idx": range(32)}] * 4

    monkeypatch.setattr(npz, "batches", four_workers)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    job = Job("time", "npz", "design", "", "", batch_size=32, threads=4, seconds=seconds)
    with pytest.raises(StopIteration):
        timing.time_batches(job, lambda: True, reports.append)
    assert reports[0]["windows"] / reports[0]["seconds"] == 4 * 32 / 2
    assert reports[0]["first_batch_seconds"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [("-c tepid", "must look like warm-2"), ("-c warm-9999", "needs more than"), ("--data no", "make demo")],
)
def test_bad_options_get_a_message(source, tmp_path, options, message):
    result = run(source, tmp_path, options)
    assert result.exit_code != 0
    assert message in result.output


def test_repeated_dataset_repeats_frames_with_fresh_noise(source, tmp_path):
    def image(folder, frame):
        return np.load(folder / f"episode_{frame:07d}.npz")["rgb_static"].astype(int)

    plain = repeated_dataset(source, tmp_path / "plain", 90)
    assert np.load(plain / "ep_start_end_ids.npy").tolist() == [[0, 39], [40, 79], [80, 89]]
    annotations = np.load(plain / "lang_annotations/auto_lang_ann.npy", allow_pickle=True).item()
    assert annotations["info"]["indx"] == [(5, 30), (45, 70)]
    assert np.array_equal(image(plain, 83), image(source, 103))
    noisy = repeated_dataset(source, tmp_path / "noisy", 90, noise=True)
    assert 1 < (image(noisy, 3) - image(source, 103)).std() < 3
    assert not np.array_equal(image(noisy, 3), image(noisy, 43))


def test_repeated_dataset_reuses_its_own_files_and_spares_others(source, tmp_path):
    frame = repeated_dataset(source, tmp_path / "made", 10) / "episode_0000000.npz"
    written = frame.stat().st_mtime_ns
    repeated_dataset(source, tmp_path / "made", 10)
    assert frame.stat().st_mtime_ns == written
    assert len(list(repeated_dataset(source, tmp_path / "made", 5).glob("*.npz"))) == 5

    (tmp_path / "made/training/notes.txt").touch()
    shutil.copytree(source, tmp_path / "own/training")
    for folder in (tmp_path / "made", tmp_path / "own"):
        before = sorted(folder.rglob("*"))
        with pytest.raises(ShardError, match="no benchmark made"):
            repeated_dataset(source, folder, 10)
        assert sorted(folder.rglob("*")) == before
