"""Who gets the room of a machine's cache, and what its folder may and may not touch."""

import os
import time

import numpy as np
import pytest

from playshards.shard_tools import ranges
from playshards.shard_tools.storage import job_folder, kept, machine
from playshards.shard_tools.storage.cache_folder import CacheFolder
from playshards.shard_tools.storage.slot_file import Rows
from playshards.shard_tools.storage.slot_map import NO_SLOT, SlotMap

ROW_BYTES = 984  # with its mark, a row takes 1,000


def wish(letter, first, last):
    return Rows(letter * 32, ROW_BYTES, np.array([[first, last]]), lambda spans: spans[:, 0])


def opened(parent, most_bytes, *wishes):
    folder = CacheFolder(parent, most_bytes)
    folder.prepare("test")
    return folder.open(wishes)


def granted(file):
    return file.usable.spans.tolist() if file else []


def test_slots_equal_a_dictionary():
    random = np.random.default_rng(0)
    for _ in range(100):
        spans = random.permutation(ranges.runs(np.flatnonzero(random.random(60) < 0.6)))
        rows = ranges.frame_ids(spans)
        whole = SlotMap(spans)
        some = np.flatnonzero(random.random(len(rows)) < random.random())
        for slots, expected in ((whole, np.arange(len(rows))), (whole.only(some), some)):
            model = dict(zip(rows[expected].tolist(), expected.tolist()))
            assert slots.slots_of(np.arange(70)).tolist() == [model.get(row, NO_SLOT) for row in range(70)]
            assert np.array_equal(slots.rows_of(expected), rows[expected])
            windows = random.integers(70, size=(20, 2))
            assert slots.holds(windows).tolist() == [set(own) <= model.keys() for own in windows.tolist()]


def test_fields_get_equal_shares_and_later_ranks_the_same_rows(tmp_path):
    for _ in range(2):
        files = opened(tmp_path, 150_000, wish("a", 0, 99), wish("b", 100, 299))
        assert list(map(granted, files)) == [[[0, 49]], [[100, 199]]]


def test_the_entry_that_was_used_longest_ago_makes_way_unless_it_is_in_use(tmp_path):
    (in_use,) = opened(tmp_path, 310_000, wish("a", 0, 99))
    for letter in "bc":
        opened(tmp_path, 310_000, wish(letter, 0, 99))
    time.sleep(0.01)
    (new,) = opened(tmp_path, 310_000, wish("d", 0, 99))
    assert granted(new) == granted(in_use) == [[0, 99]]
    assert sorted(file.name[0] for file in tmp_path.rglob("*.data")) == ["a", "c", "d"]


def test_validation_does_not_evict_training_while_its_workers_are_away(tmp_path):
    training = CacheFolder(tmp_path, 110_000)
    validation = CacheFolder(tmp_path, 110_000)
    training.prepare("test")
    training.open([wish("a", 0, 99)])
    assert granted(*validation.open([wish("b", 0, 99)])) == [[0, 8]]
    assert training.has("a" * 32)


def test_rows_of_an_earlier_subset_make_way_for_those_that_are_wanted_now(tmp_path):
    opened(tmp_path, 110_000, wish("a", 0, 99))
    time.sleep(0.01)
    assert granted(*opened(tmp_path, 110_000, wish("a", 200, 299))) == [[200, 299]]


def test_a_lowered_limit_shrinks_a_lasting_cache(tmp_path):
    opened(tmp_path, 110_000, wish("a", 0, 99))
    time.sleep(0.01)
    assert granted(*opened(tmp_path, 50_000, wish("a", 0, 99))) == [[0, 49]]


def test_clearing_removes_only_our_files(tmp_path):
    opened(tmp_path, 110_000, wish("a", 0, 99))
    (folder,) = tmp_path.iterdir()
    (folder / "notes.data").write_text("mine")
    kept.release(folder)
    assert kept.KeptFolder.at(folder).remove()
    assert [file.name for file in folder.iterdir()] == ["notes.data"]


def test_a_link_in_the_place_of_the_jobs_folder_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/lock").write_text("mine")
    job_folder.job_folder().symlink_to(tmp_path / "elsewhere")
    with pytest.raises(PermissionError):
        CacheFolder(None, None).prepare("test")
    assert os.listdir(tmp_path / "elsewhere") == ["lock"]  # noqa: PTH208


def test_a_temporary_folder_on_the_network_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert job_folder.job_folder().parent == tmp_path
    monkeypatch.setattr(job_folder, "medium_of", lambda folder: "network" if folder == tmp_path else "disk")
    assert str(job_folder.job_folder().parent) in ("/tmp", "/var/tmp")


def test_the_lowest_limit_of_the_control_groups_counts(tmp_path, monkeypatch):
    limits = {"job/step/task": "max", "job/step": "3000", "job": "3000", "": "9000"}
    for name, limit in limits.items():
        (tmp_path / name).mkdir(parents=True, exist_ok=True)
        (tmp_path / name / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "job/memory.stat").write_text("anon 1000\nfile 1500\nshmem 200\n")
    monkeypatch.setattr(machine, "_limit_files", lambda: [tmp_path / name / "memory.max" for name in limits])
    assert machine.memory_limit() == (3000, tmp_path / "job")
    assert machine.unused_memory() == 1800
