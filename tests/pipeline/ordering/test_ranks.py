"""Ranks, threads and epochs are right under Slurm, Lightning's launcher and unruly DataLoader workers."""

import os
import subprocess
import sys

import pytest
import torch

from playshards import WindowDataset, WindowLoader, WindowStream
from playshards.pipeline.ordering.ranks import resolve_rank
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
def test_a_program_typed_in_a_slurm_shell_sees_all_the_data(dataset, launch, monkeypatch, sign):
    launch(**STEP, **sign)
    terminal = os.openpty()
    monkeypatch.setattr(os, "ctermid", lambda: os.ttyname(terminal[1]))
    assert len(WindowStream(dataset)) == len(dataset)
    for descriptor in terminal:
        os.close(descriptor)


@pytest.mark.slow
def test_a_script_that_srun_starts_has_no_terminal_and_is_one_of_its_ranks(launch):
    launch(**STEP, SLURM_JOB_NAME="bash")
    program = "from playshards.pipeline.ordering.ranks import resolve_rank; print(resolve_rank())"
    task = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, start_new_session=True
    )
    assert task.stdout == "(0, 8)\n"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "3", "WORLD_SIZE": "8"}, (3, 8)),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}, (2, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, (0, 1)),
        ({"RANK": "5", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, (5, 8)),
    ],
)
def test_the_rank_comes_from_the_launcher(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert resolve_rank() == expected
    assert resolve_rank(world_size=1) == (0, 1)
    with pytest.raises(ValueError, match="rank=2 must be"):
        resolve_rank(2, 2)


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
    assert WindowLoader(WindowDataset(short_shards), 2, world_size=1).threads == 4
