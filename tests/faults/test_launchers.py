"""Ranks, threads and epochs are right under Slurm, Lightning's launcher and unruly DataLoader workers."""

import os
import shutil
import subprocess
import tempfile
import threading
import time
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from pipeline import WindowDataset, WindowLoader, WindowStream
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


def order(loader):
    return [idx for batch in loader for idx in batch["idx"].tolist()]


def epochs(dataset, count):
    loader = WindowLoader(WindowStream(dataset), 8)
    return [order(loader) for _ in range(count)]


@pytest.mark.slow
def test_epochs_go_on_when_the_temporary_folder_is_cleared(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loader, found = DataLoader(WindowStream(dataset), 8, num_workers=2), []
    for _ in range(3):
        found.append(order(loader))
        for folder in tmp_path.iterdir():
            shutil.rmtree(folder, ignore_errors=True)
    assert found == epochs(dataset, 3)


def start_late_once(flag, worker):
    if worker == 1 and flag.exists():
        time.sleep(60)


@pytest.mark.slow
def test_a_worker_that_missed_a_pass_does_not_join_it_later(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL", 0.5
    )  # how long torch waits for it
    (flag := tmp_path / "late").touch()
    loader = DataLoader(
        WindowStream(dataset), 8, num_workers=2, worker_init_fn=partial(start_late_once, flag)
    )
    torch.manual_seed(0)
    next(iter(loader))
    flag.unlink()
    for expected in epochs(dataset, 3)[1:]:
        torch.manual_seed(0)
        assert order(loader) == expected
