"""Ranks, threads and epochs are right under Slurm, Lightning's launcher and unruly DataLoader workers."""

import os
import subprocess
import threading

import pytest
import torch

from playshards import WindowDataset, WindowLoader, WindowStream
from tests.datasets import STATE_ONLY

STEP = {"SLURM_PROCID": 0, "SLURM_NTASKS": 8, "SLURM_STEP_NUM_TASKS": 8}


@pytest.fixture
def dataset(short_shards):
    return WindowDataset(short_shards, STATE_ONLY)


@pytest.fixture
def launch(monkeypatch):
    return lambda **variables: [monkeypatch.setenv(name, str(value)) for name, value in variables.items()]


@pytest.mark.parametrize(
    "sign", [{"SLURM_JOB_NAME": "bash"}, {"SLURM_JOB_NAME": "mine", "SLURM_PTY_PORT": 1}]
)
def test_a_program_typed_in_a_slurm_shell_sees_all_the_data(dataset, launch, sign):
    launch(**STEP, **sign)
    assert len(WindowStream(dataset)) == len(dataset)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "ranks"), [(["bash", "-l"], 1), (["bash", "/dev/stdin"], 8)])
def test_a_script_that_srun_starts_is_still_one_of_its_ranks(dataset, launch, task, ranks):
    with subprocess.Popen(task, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        shell.stdin.write(b"echo\n")
        shell.stdout.readline()
        launch(**STEP, SLURM_JOB_NAME="bash", SLURM_TASK_PID=shell.pid)
        assert len(WindowStream(dataset)) == -(-len(dataset) // ranks)


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({"LOCAL_RANK": 0, "NODE_RANK": 0, "WORLD_SIZE": 8}, 32),
        ({**STEP, "SLURM_STEP_NUM_NODES": 1, "SLURM_CPUS_ON_NODE": 32}, 32),
        ({**STEP, "SLURM_STEP_NUM_NODES": 1, "SLURM_CPUS_ON_NODE": 32}, 4),
        ({**STEP, "SLURM_STEP_NUM_NODES": 2, "SLURM_CPUS_ON_NODE": 16}, 16),
    ],
)
def test_ranks_divide_the_cores_that_they_share(short_shards, launch, monkeypatch, variables, cores):
    launch(**variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    before, started = set(threading.enumerate()), set()
    for _ in WindowLoader(WindowStream(WindowDataset(short_shards), world_size=1), 2):
        started |= set(threading.enumerate()) - before
    assert len(started) == 4
