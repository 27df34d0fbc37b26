"""The epoch that DataLoader workers agree on."""

import shutil
import tempfile
import time
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from playshards import WindowDataset, WindowLoader, WindowStream
from tests.datasets import STATE_ONLY


@pytest.fixture
def dataset(short_shards):
    return WindowDataset(short_shards, STATE_ONLY)


def order(loader):
    return [idx for batch in loader for idx in batch["idx"].tolist()]


def epochs(dataset, count):
    loader = WindowLoader(WindowStream(dataset), 8)
    return [order(loader) for _ in range(count)]


@pytest.mark.slow
def test_epochs_go_on_when_the_temporary_folder_is_cleared(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loader, found = DataLoader(WindowStream(dataset, batch_size=8), 8, num_workers=2), []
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
        WindowStream(dataset, batch_size=8), 8, num_workers=2, worker_init_fn=partial(start_late_once, flag)
    )
    torch.manual_seed(0)
    next(iter(loader))
    flag.unlink()
    for expected in epochs(dataset, 3)[1:]:
        torch.manual_seed(0)
        assert order(loader) == expected
