"""`add_field` leaves the tars and open readers alone."""

import shutil

import numpy as np
import pytest

from playshards import ShardError, Split, add_field, convert, verify
from tests import datasets
from tests.shard_tools.helpers import assert_tidy, doubled, tars


@pytest.mark.slow
def test_an_added_field_leaves_the_tars_and_open_readers_alone(npz, shards, tmp_path):
    out = shutil.copytree(shards, tmp_path / "out")
    before, reader = tars(out), Split(out / "training")
    add_field(out, "value", doubled)
    assert before.items() < tars(out).items()
    assert "value" not in reader.statistics
    for split in (Split(out / "training"), Split(out / "validation")):
        ids = datasets.ids_of(split.episodes)
        assert np.array_equal(split.read("value", ids), doubled(reader, ids))
        assert split.statistics["value"]["max"] == doubled(reader, ids).max(0).tolist()
    faults = verify(out, npz)
    assert faults == []
    assert "training: value was added later" in faults.notes[0]

    min(out.glob("training/shard-*")).unlink()
    (out / "training" / reader.manifest.clips.name).unlink()
    convert(npz, out)
    assert "value" in Split(out / "training").fields
    assert_tidy(out / "training")


@pytest.mark.slow
def test_an_added_field_is_replaced_only_on_request(out, source):
    add_field(out, "first", lambda split, ids: ids)
    add_field(out, "second", lambda split, ids: ids)
    reader = Split(out)
    with pytest.raises(ShardError, match="replace=True"):
        add_field(out, "first", doubled)
    with pytest.raises(ShardError, match="from its source"):
        add_field(out, "actions", doubled, replace=True)
    add_field(out, "first", lambda split, ids: -split.read("first", ids), replace=True)
    assert [Split(out).read(name, 120) for name in ("first", "second")] == [-120, 120]
    assert reader.read("first", 120) == 120
    assert_tidy(out)
    (report,) = convert(source, out, profile="small", overwrite=True)
    assert "kept the field first, which `add_field` had added" in report.notes
    assert [Split(out).read(name, 120) for name in ("first", "second")] == [-120, 120]
    datasets.write_split(source, [*datasets.SHORT_EPISODES, (500, 503)])
    (report,) = convert(source, out, overwrite=True)
    assert "kept the field first, which `add_field` had added; new frames have 0 in it" in report.notes
    assert Split(out).read("first", [120, 500]).tolist() == [-120, 0]
    assert_tidy(out)
    np.savez(datasets.frame_path(source, 120), **datasets.frame(120, seed=1))
    (report,) = convert(source, out, overwrite=True)
    assert "dropped the field first, which `add_field` had added: its frames are not the same" in report.notes
    assert (len(tars(out)), len(list(out.glob("field-*.tar.before")))) == (1, 2)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda split, ids: 1.0, "a row for each of the 40"),
        (lambda split, ids: ids[1:], "a row for each of the 40"),
        (lambda split, ids: ids.astype(str), "only numbers"),
        (lambda split, ids: ids if ids[0] < 300 else ids / 2, "frame 300: field 'value' is float64"),
    ],
)
def test_a_bad_field_changes_nothing(out, compute, message):
    before = datasets.stamps(out)
    with pytest.raises(ShardError, match=message):
        add_field(out, "value", compute)
    assert datasets.stamps(out) == before
