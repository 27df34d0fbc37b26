import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from benchmarks import device, measuring, mixtures, scale, shuffles, waves
from playshards import WindowDataset, WindowLoader, WindowStream

pytestmark = pytest.mark.slow
FRAMES = 2800


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture
def options(source, work):
    return ["--data", str(source), "--work", str(work), "--frames", str(FRAMES)]


def figures(output):
    """What `report` printed, by its label."""
    return {
        line[:76].strip(): float(line[76:].split()[0].replace(",", ""))
        for line in output.splitlines()
        if line[76:].strip()
    }


def test_device_command_runs_on_the_cpu(options):
    # In a process of its own, since it pins its threads to cores.
    command = [sys.executable, "-m", "benchmarks.device", *options, "--device", "cpu"]
    command += ["--steps", "2", "--repeats", "1", "--batch-size", "4"]
    shared_cores = os.environ | {"OMP_WAIT_POLICY": "PASSIVE"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=shared_cores, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"No GPU, {min(4, len(os.sched_getaffinity(0)))} cores")
    found = figures(done.stdout)
    rate, bus = (
        found[f"{what}, per second"]
        for what in ("windows from the loader", "padded windows that the bus carries")
    )
    assert found["loader / bus"] == pytest.approx(rate / bus, rel=0.02, abs=0.01)
    assert min(rate, found["training step on a resident batch, ms"], found["fed step / resident step"]) > 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_device_command_does_not_fall_back_to_the_cpu(options):
    result = CliRunner().invoke(device.main, options)
    assert result.exit_code == 1
    assert "--device cpu" in result.output


def test_waves_command_gives_a_quarter_of_the_frames_room(options, monkeypatch):
    monkeypatch.setattr(waves, "in_fresh_process", lambda function, *arguments: function(*arguments))
    result = CliRunner().invoke(waves.main, options, catch_exceptions=False)
    found = figures(result.output)
    assert found["decoded_bytes, MB"] == pytest.approx(FRAMES * (432 + 192 + 22 * 8) / 4e6, abs=0.01)
    assert found["slowest step / median"] >= found["99th percentile of the steps / median"] >= 1


def test_mixtures_command_compares_both_orders(options):
    result = CliRunner().invoke(
        mixtures.main, [*options, "--parts", "4", "--repeats", "1"], catch_exceptions=False
    )
    found = figures(result.output)
    for order in ("global", "auto"):
        assert found[f"{order}: a mixture of three / one dataset"] > 0
        assert f"{order}: seconds to open 4 parts and get a batch" in found


def test_the_index_alone_tells_the_order_and_the_decodes(source, work):
    windows = measuring.design_windows(measuring.design_shards(source, work, FRAMES))
    stream = WindowStream(windows, "streaming", decoded_bytes=1 << 24)
    order, decodes = shuffles.planned(stream)
    assert order.tolist() == [idx for batch in WindowLoader(stream) for idx in batch["idx"].tolist()]
    assert decodes == 39 / 40  # one wave holds all, and no window reads the last of an episode's frames


@pytest.mark.parametrize(("shuffle", "frames"), [("global", None), ("auto", 600)])
def test_the_plan_tells_the_decodes_that_a_loader_counts(tmp_path, shuffle, frames):
    pytest.importorskip("av")
    from benchmarks.generated_lerobot import write_lerobot

    split = measuring.shards_of(write_lerobot(tmp_path / "source", [200] * 5), tmp_path)
    windows = WindowDataset(split, min_window_size=1, max_window_size=1)
    stream = WindowStream(windows, shuffle, decoded_bytes=frames and frames * 32 * 48 * 3)
    order, decodes = shuffles.planned(stream)
    loader = WindowLoader(stream, drop_last=True)
    assert order[:992].tolist() == [idx for batch in loader for idx in batch["idx"].tolist()]
    assert decodes == pytest.approx(loader.explain().decodes_per_frame, rel=0.05)
    assert shuffles.episodes_per_batch(windows, order) == pytest.approx(
        loader.explain().episodes_per_batch, rel=0.02
    )


def test_waves_on_an_index_of_abcds_size_decode_little_twice(tmp_path):
    scale.write_index(tmp_path, 1)
    windows = measuring.design_windows(tmp_path)
    stream = WindowStream(windows, "auto", decoded_bytes="8GiB", rank=5, world_size=64)
    assert 1 <= shuffles.planned(stream)[1] <= 1.2
