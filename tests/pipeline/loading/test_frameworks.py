"""Real torchrun, Lightning and Accelerate jobs on loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from examples.policy import windows
from tests.servers import HOST, free_ports

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def launch(nodes, per_node, *program, **environment):
    (port,) = free_ports(1)
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nnodes={nodes}",
        f"--nproc-per-node={per_node}",
    ]
    command += [f"--master-addr={HOST}", f"--master-port={port}", f"--local-addr={HOST}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **environment}
    return [
        subprocess.Popen(
            [*command, f"--node-rank={node}", "-m", *map(str, program)], cwd=ROOT, env=environment
        )
        for node in range(nodes)
    ]


def finish(job):
    assert [node.wait(timeout=300) for node in job] == [0] * len(job)


def logged(paths):
    return [json.loads(line) for path in paths for line in path.read_text().split("\n")[:-1]]


def assert_each_window_once(lines, count, epochs):
    for epoch in range(epochs):
        assert sorted(idx for line in lines if line["epoch"] == epoch for idx in line["windows"]) == list(
            range(count)
        )


def killed_and_resumed(program, tmp_path):
    """The steps of two nodes up to their last checkpoint, and those of three ranks from there."""
    job = launch(2, 1, *program, "--batch-size", 1)
    while not (tmp_path / "checkpoint.pt").exists():
        assert all(node.poll() is None for node in job)
        time.sleep(0.01)
    for process in [p for node in job for p in (*psutil.Process(node.pid).children(True), node)]:
        process.kill()
    for node in job:
        node.wait()
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert (saved["loader"]["epoch"], saved["loader"]["batches"]) == (0, saved["step"])

    finish(launch(1, 3, *program, "--batch-size", 8))
    before = [line for line in logged(tmp_path.glob("from-step-0-*")) if line["step"] <= saved["step"]]
    after = logged(tmp_path.glob(f"from-step-{saved['step']}-*"))
    return before + after


@pytest.mark.parametrize("shuffle", ["global", "streaming"])
def test_two_nodes_are_killed_and_three_ranks_carry_on(shards, tmp_path, shuffle):
    program = ["examples.train", shards / "training", tmp_path, "--save-every", 7, "--shuffle", shuffle]
    assert_each_window_once(
        killed_and_resumed(program, tmp_path), len(windows(shards / "training")), epochs=2
    )


def test_a_mixture_of_decoded_waves_is_killed_and_three_ranks_carry_on(shards, short_shards, tmp_path):
    sizes = {str(folder): len(windows(folder)) for folder in (shards / "training", short_shards)}
    (large, large_size), (small, small_size) = sizes.items()
    program = ["examples.train", large, tmp_path, "--mix", small, small_size / large_size, "--epochs", 1]
    program += ["--save-every", 7, "--shuffle", "streaming", "--decoded-bytes", 150_000]
    lines = killed_and_resumed(program, tmp_path)
    seen = [pair for line in lines for pair in zip(line["sources"], line["windows"], strict=True)]
    assert sorted(seen) == sorted((name, idx) for name, size in sizes.items() for idx in range(size))


def test_accelerate_resumes_on_other_ranks(shards, tmp_path):
    program = ["examples.train_accelerate", shards / "training", tmp_path]
    finish(launch(1, 2, *program, "--steps", 4, ACCELERATE_USE_CPU="true"))
    finish(launch(1, 1, *program, ACCELERATE_USE_CPU="true"))
    assert_each_window_once(logged(tmp_path.glob("*.jsonl")), len(windows(shards / "training")), epochs=2)


@pytest.mark.parametrize(("first", "second"), [(2, 1), (1, 2)])
def test_lightning_resumes_on_other_ranks(shards, tmp_path, first, second):
    finish(launch(1, first, "tests.pipeline.lightning_job", shards, tmp_path, 4))
    finish(launch(1, second, "tests.pipeline.lightning_job", shards, tmp_path, -1))
    assert_each_window_once(logged(tmp_path.glob("train-*")), 682, epochs=3)
    assert_each_window_once(
        [line for line in logged(tmp_path.glob("val-*")) if line["step"] > 4], 682, epochs=3
    )


@pytest.mark.parametrize("stop", [3, 11, 14])
@pytest.mark.parametrize("key", ["vis", ("vis", "lang")])
def test_lightning_reshuffles_and_resumes_exactly(shards, tmp_path, stop, key):
    from tests.pipeline.lightning_job import train

    train(shards, tmp_path / "whole", -1, key)
    train(shards, tmp_path / "resumed", stop, key)
    train(shards, tmp_path / "resumed", -1, key)
    whole, resumed = (logged([tmp_path / name / "train-0.jsonl"]) for name in ("whole", "resumed"))
    assert resumed == whole
    assert whole[0]["windows"] != whole[11]["windows"]
