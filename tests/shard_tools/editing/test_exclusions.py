"""Exclusions can be made and undone, and are never lost without a word."""

import numpy as np
import pytest

from playshards import Exclusion, ShardError, ShardWriter, Split, add_field, convert, exclude, restore, verify
from playshards.shard_tools.conversion.cache import shards_of
from tests import datasets
from tests.shard_tools.helpers import assert_tidy, tars

EXCLUSIONS = [Exclusion("action", 3, 4, "a jump"), Exclusion(None, 10, 19, "the cup fell")]


def episode(number):
    """Each value tells its episode and its step."""
    steps = np.arange(10.0)[:, None] + 100 * number
    return {"action": steps * [1, 1], "state": -steps}


def write(folder, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        np.savez(folder / f"{number}.npz", **episode(number))
    return folder


def excluded_actions(folder):
    split = Split(folder)
    return sorted(split.read("action", datasets.ids_of(split.excluded("action")))[:, 0].tolist())


BAD_ACTIONS = [103, 104, *range(200, 210)]


@pytest.fixture
def npz(tmp_path):
    return write(tmp_path / "npz", [1, 2, 3])


@pytest.fixture
def out(npz, tmp_path):
    convert(npz, tmp_path / "out")
    assert exclude(tmp_path / "out", EXCLUSIONS) == EXCLUSIONS
    return tmp_path / "out"


def test_random_exclusions_and_restorations_agree_with_a_mask(out):
    random = np.random.default_rng(0)
    restore(out)
    masks = {field: np.zeros(30, bool) for field in (None, "action", "state")}
    before = tars(out)
    for _ in range(40):
        field = list(masks)[random.integers(3)]
        first, last = np.sort(random.integers(30, size=2))
        if random.random() < 0.5:
            exclude(out, [(field, first, last)])
            masks[field][first : last + 1] = True
        else:
            restore(out, [(field, first, last)])
            for name in [field] if field else masks:
                masks[name][first : last + 1] = False
        for name, mask in masks.items():
            assert datasets.ids_of(Split(out).excluded(name)) == np.flatnonzero(mask | masks[None]).tolist()
    assert tars(out) == before
    assert_tidy(out)


def test_a_repeat_changes_nothing_and_an_open_split_keeps_its_view(out, command):
    stamps = datasets.stamps(out)
    assert (exclude(out, EXCLUSIONS), datasets.stamps(out)) == ([], stamps)
    assert "excluded: 12 frames, in action, all fields" in command("info", out)
    reader = Split(out)
    assert restore(out) == EXCLUSIONS
    assert (reader.exclusions, Split(out).exclusions) == (EXCLUSIONS, [])


@pytest.mark.parametrize(
    ("exclusions", "message"),
    [
        ([("acton", 0, 1)], "has no field 'acton'"),
        ([(None, 25, 30)], "has the frames 0 to 29"),
        ([(None, 5, 4)], "the first is not above the last"),
        ([(None, 0.5, 4)], "whole frame ids"),
        (Exclusion(None, 0, 1), "Give a list"),
    ],
)
def test_a_bad_exclusion_is_refused(out, exclusions, message):
    with pytest.raises((ShardError, ValueError), match=message):
        exclude(out, exclusions)
    assert Split(out).exclusions == EXCLUSIONS


def record(out, npz):
    writer = ShardWriter(out)
    for number in range(10, 30):
        writer.add_episode(episode(number))


def repair(out, npz, victim):
    next(out.glob(victim)).unlink()
    convert(npz, out)


EDITS = {
    "append": lambda out, npz: convert(write(npz, [0]), out, append=True),
    "record": record,
    "add a field": lambda out, npz: add_field(out, "value", lambda split, ids: ids),
    "repair a shard": lambda out, npz: repair(out, npz, "shard-*"),
    "repair a table": lambda out, npz: repair(out, npz, "tables/statistics-*"),
    "lose the manifest": lambda out, npz: repair(out, npz, "manifest.json"),
    "overwrite": lambda out, npz: convert(npz, out, overwrite=True, profile="small"),
    "overwrite with other ids": lambda out, npz: convert(write(npz, [0]), out, overwrite=True),
    "overwrite with fewer fields": lambda out, npz: convert(npz, out, overwrite=True, fields=["action"]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_exclusions_stay_with_their_frames(out, npz, tmp_path, edit):
    EDITS[edit](out, npz)
    convert(out, tmp_path / "copy")
    for folder in (out, tmp_path / "copy"):
        assert excluded_actions(folder) == BAD_ACTIONS
        assert [row.cause for row in Split(folder).exclusions] == ["a jump", "the cup fell"]
        assert verify(folder) == []


def test_shards_bring_their_exclusions_along(out, tmp_path):
    convert(out, tmp_path / "some", episodes=[1, 2])
    assert excluded_actions(tmp_path / "some") == BAD_ACTIONS[2:]
    convert(write(tmp_path / "other", [7, 2]), merged := tmp_path / "merged")
    convert(out, merged, append=True)
    assert (len(Split(merged).episodes), excluded_actions(merged)) == (4, BAD_ACTIONS)
    exclude(out, [(None, 29, 29)])
    convert(out, tmp_path / "some", episodes=[1, 2])
    assert excluded_actions(tmp_path / "some") == [*BAD_ACTIONS[2:], 309]


def test_overwrite_names_and_saves_an_exclusion_whose_frames_have_changed(out, npz):
    mended = episode(1)
    mended["action"][3] = 0
    np.savez(npz / "1.npz", **mended)
    (report,) = convert(npz, out, overwrite=True)
    assert excluded_actions(out) == BAD_ACTIONS[1:]
    assert "dropped 1 exclusion, since that data has changed or is gone: frames 3-3" in " ".join(report.notes)
    assert len(list(out.glob("tables/exclusions-*.parquet.before"))) == 1


def test_a_damaged_table_of_exclusions_is_not_repaired_away(out, npz):
    datasets.flip_byte(out / Split(out).manifest.exclusions.name)
    with pytest.raises(ShardError, match="no source has its exclusions"):
        convert(npz, out)
    restore(out)
    assert (Split(out).exclusions, verify(out, npz)) == ([], [])


def test_the_cache_takes_no_edit(npz, tmp_path):
    (cached,) = shards_of(npz, tmp_path / "cache")
    edits = [lambda: exclude(cached, EXCLUSIONS), lambda: ShardWriter(cached)]
    for edit in [*edits, lambda: convert(cached, cached, fps=5)]:
        with pytest.raises(ShardError, match="lies in the cache"):
            edit()
