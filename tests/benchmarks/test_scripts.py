import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from benchmarks import device, latency, measuring, scale, shuffles, waves
from playshards import WindowDataset, WindowLoader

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


@pytest.fixture
def enough_for_waves(tmp_path, monkeypatch):
    """Tiny frames in place of the benchmarks' own, as many as they take by default."""
    frames = measuring.FRAMES_FOR_WAVES
    shapes = {"robot_obs": 15, "scene_obs": 24, "rel_actions": 7}
    np.savez(
        tmp_path / "all.npz",
        rgb_static=np.zeros((frames, 32, 32, 3), np.uint8),
        rgb_gripper=np.zeros((frames, 16, 16, 3), np.uint8),
        terminals=np.arange(frames) % 300 == 299,
        **{name: np.zeros((frames, width)) for name, width in shapes.items()},
    )
    split = measuring.shards_of(tmp_path / "all.npz", tmp_path)
    monkeypatch.setattr(measuring, "design_shards", lambda *_: split)


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(waves, "in_fresh_process", lambda function, *arguments: function(*arguments))


def test_waves_command_runs_in_waves_with_room_for_a_quarter(options, enough_for_waves, in_this_process):
    found = figures(
        CliRunner().invoke(waves.main, [*options, "--step-ms", "1"], catch_exceptions=False).stdout
    )
    quarter = measuring.FRAMES_FOR_WAVES * (3072 + 768 + 22 * 8) / 4e6
    assert found["decoded_bytes, MB"] == pytest.approx(quarter, abs=0.01)
    assert 1 <= found["decodes per frame"] < 2
    assert found["median step, ms"] >= 1


def test_one_stall_shows_in_the_slowest_step_alone(capsys):
    waves.report_steps(np.array([0.03] * 490 + [0.06] * 9 + [0.9]))
    assert figures(capsys.readouterr().out) == {
        "median step, ms": 30,
        "99th percentile of the steps / median": 2,
        "slowest step / median": 30,
    }


def test_an_epoch_without_waves_is_not_reported_as_one(options, in_this_process):
    for command in (waves.main, latency.main):
        result = CliRunner().invoke(command, options, catch_exceptions=False)
        assert result.exit_code == 1 and "no waves" in result.output


def test_the_index_alone_tells_the_order_and_the_decodes(source, work):
    windows = measuring.design_windows(measuring.design_shards(source, work, FRAMES))
    # The waves take the whole budget, so that no frame is kept beside them.
    budget = WindowLoader(windows, shuffle="streaming", decoded_bytes=1 << 20).planner.order().wave_bytes(0)
    loader = WindowLoader(windows, shuffle="streaming", decoded_bytes=budget, frame_cache_bytes=0)
    order, decodes = shuffles.planned(loader)
    assert order.tolist() == [idx for batch in loader for idx in batch["idx"].tolist()]
    assert decodes == pytest.approx(loader.explain().decodes_per_frame, rel=0.01)


@pytest.mark.parametrize(("shuffle", "frames"), [("global", 2), ("auto", 600)])
def test_the_plan_tells_the_decodes_that_a_loader_counts(tmp_path, shuffle, frames):
    pytest.importorskip("av")
    from benchmarks.generated_lerobot import write_lerobot

    split = measuring.shards_of(write_lerobot(tmp_path / "source", [200] * 5), tmp_path)
    windows = WindowDataset(split, min_window_size=1, max_window_size=1)
    loader = WindowLoader(
        windows, drop_last=True, shuffle=shuffle, decoded_bytes=frames * 32 * 48 * 3, frame_cache_bytes=0
    )
    order, decodes = shuffles.planned(loader)
    assert order[:992].tolist() == [idx for batch in loader for idx in batch["idx"].tolist()]
    assert decodes == pytest.approx(loader.explain().decodes_per_frame, rel=0.05)
    assert shuffles.episodes_per_batch(windows, order) == pytest.approx(
        loader.explain().episodes_per_batch, rel=0.02
    )


def test_waves_on_an_index_of_abcds_size_decode_little_twice(tmp_path):
    scale.write_index(tmp_path, 1)
    windows = measuring.design_windows(tmp_path)
    loader = WindowLoader(windows, decoded_bytes="8GiB", rank=5, world_size=64)
    assert 1 <= shuffles.planned(loader)[1] <= 1.2
