"""A dataset that was recorded into or appended to is repaired, and loses no episode and no meaning."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from playshards import ShardError, ShardWriter, Split, add_field, convert, verify
from tests import datasets

LEROBOT = Path(__file__).parents[2] / "data/other_formats/lerobot-v3.0"


def episodes_in(folder, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        np.savez(folder / f"{number}.npz", action=np.arange(20.0).reshape(10, 2) + 100 * number)
    return folder


def record(out):
    ShardWriter(out).add_episode({"action": np.full((4, 2), -1.0)})


@pytest.fixture
def mixed(tmp_path):
    """Shard 0 is of the source `a`, 1 is recorded, and 2 is of the source `b`."""
    convert(episodes_in(tmp_path / "a", [0, 1]), out := tmp_path / "out")
    record(out)
    convert(episodes_in(tmp_path / "b", [2, 3]), out, append=True)
    return out


@pytest.mark.parametrize("append", [False, True])
@pytest.mark.parametrize("damage", [datasets.flip_byte, Path.unlink])
@pytest.mark.parametrize(("origin", "shard"), [("a", 0), ("b", 2)])
def test_a_shard_is_repaired_from_its_source(mixed, origin, shard, damage, append):
    whole, victim = datasets.contents(mixed), mixed / f"shard-{shard:06d}.tar"
    damage(victim, victim.read_bytes().index(b"\x28\xb5\x2f\xfd") + 20) if damage != Path.unlink else damage(
        victim
    )
    (report,) = convert(mixed.with_name(origin), mixed, append=append)
    assert (report.shards_written, datasets.contents(mixed)) == (1, whole)


def test_a_source_that_has_grown_repairs_every_shard_that_it_gave(tmp_path):
    convert(source := episodes_in(tmp_path / "a", [0, 1]), out := tmp_path / "out")
    record(out)
    convert(episodes_in(source, [2, 3]), out, append=True)
    whole = datasets.contents(out)
    for number in (0, 2):
        (out / f"shard-{number:06d}.tar").unlink()
    (out / "playshards.npz").unlink()
    assert convert(source, out)[0].shards_written == 2
    assert datasets.contents(out) == whole
    with pytest.raises(ShardError, match=r"lacks 1 episode.*--append"):
        convert(episodes_in(source, [4]), out)


def test_damage_that_the_source_cannot_mend_is_named_after_the_rest_is_mended(mixed):
    for number in (0, 1):
        (mixed / f"shard-{number:06d}.tar").unlink()
    with pytest.raises(ShardError, match=r"shard-000001\.tar is missing\nAll else is whole"):
        convert(mixed.with_name("a"), mixed)
    assert len(verify(mixed)) == 1


@pytest.mark.parametrize("options", [{}, {"profile": "small"}, {"skip_bad_frames": True}])
@pytest.mark.parametrize("lost", [None, "shard-000000.tar", "manifest.json"])
def test_overwrite_deletes_no_recorded_or_appended_episode(mixed, options, lost):
    if lost:
        (mixed / lost).unlink()
    before = datasets.stamps(mixed)
    with pytest.raises(ShardError, match=r"recorded into or appended to.*another destination"):
        convert(mixed.with_name("a"), mixed, overwrite=True, **options)
    assert datasets.stamps(mixed) == before


def test_overwrite_replaces_an_appended_dataset_whose_episodes_the_source_has(tmp_path):
    convert(source := episodes_in(tmp_path / "a", [1]), out := tmp_path / "out")
    convert(episodes_in(source, [0]), out, append=True)
    convert(source, out, overwrite=True, profile="small")
    convert(source, tmp_path / "fresh", profile="small")
    assert datasets.contents(out) == datasets.contents(tmp_path / "fresh")


def test_a_rebuilt_index_keeps_an_added_field(tmp_path):
    convert(source := episodes_in(tmp_path / "a", [1]), out := tmp_path / "out")
    add_field(out, "value", lambda split, ids: -ids)
    (out / Split(out).manifest.statistics.name).unlink()
    convert(source, out)
    assert (Split(out).read("value", 7), verify(out, source)) == (-7, [])


def lerobot_with(folder, change):
    shutil.copytree(LEROBOT, folder)
    change(info := json.loads((folder / "meta/info.json").read_text()))
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder


def named(order):
    def change(info):
        action = info["features"]["action"]
        action["names"] = [f"joint {number}" for number in range(action["shape"][0])][::order]

    return change


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (named(1), named(-1), r"columns of action: \[.*'joint 0'\] in the source, but \['joint 0'"),
        (lambda i: i.update(robot_type="so100"), lambda i: i.update(robot_type="koch"), "koch.*so100"),
    ],
)
def test_append_refuses_another_robot_or_order_of_joints(tmp_path, first, second, message):
    convert(lerobot_with(tmp_path / "a", first), out := tmp_path / "out", fields=["action"])
    before = datasets.stamps(out)
    with pytest.raises(ShardError, match=message):
        convert(lerobot_with(tmp_path / "b", second), out, fields=["action"], append=True)
    assert datasets.stamps(out) == before


def test_appended_episodes_get_an_added_fields_default_and_are_still_repaired(tmp_path):
    convert(episodes_in(tmp_path / "a", [0]), out := tmp_path / "out")
    with pytest.raises(ShardError, match=r"default=0\.5 does not fit keep int64"):
        add_field(out, "keep", lambda split, ids: ids % 2, default=0.5)
    add_field(out, "keep", lambda split, ids: ids % 2, default=1)
    add_field(out, "vector", lambda split, ids: np.ones((len(ids), 3)))
    (report,) = convert(other := episodes_in(tmp_path / "b", [1]), out, append=True)
    assert "new episodes have 1 in the added field keep" in " ".join(report.notes)
    assert Split(out).read("keep", range(8, 12)).tolist() == [0, 1, 1, 1]
    assert Split(out).read("vector", [9, 10]).tolist() == [[1, 1, 1], [0, 0, 0]]
    add_field(out, "keep", lambda split, ids: ids / 2, replace=True)
    whole = datasets.contents(out)
    (out / "shard-000001.tar").unlink()
    convert(other, out)
    assert (datasets.contents(out), verify(out, other)) == (whole, [])


def test_appended_episodes_get_numbers_of_their_own(tmp_path):
    other = shutil.copytree(LEROBOT, tmp_path / "other")
    rows = pq.read_table(path := other / "data/chunk-000/file-000.parquet")
    action = rows["action"].combine_chunks()
    pq.write_table(rows.set_column(rows.column_names.index("action"), "action", action[::-1]), path)
    tasks = pq.read_table(path := other / "meta/tasks.parquet")
    turned = tasks["task_index"].combine_chunks()[::-1]
    pq.write_table(tasks.set_column(tasks.column_names.index("task_index"), "task_index", turned), path)

    convert(LEROBOT, out := tmp_path / "out")
    for _ in range(2):
        convert(other, out, append=True)
    (folder,) = out.iterdir()
    split = Split(folder)
    ids, lengths, found = (
        datasets.ids_of(split.episodes),
        np.diff(split.episodes)[:, 0] + 1,
        split.annotations(),
    )
    assert split.episode_values["episode_index"].tolist() == [0, 1, 2, 3, 4, 5]
    assert np.array_equal(split.read("episode_index", ids), np.repeat(range(6), lengths))
    assert split.read("index", ids).tolist() == ids
    numbered = set(zip(found.texts, split.read("task_index", found.ranges[:, 0]).tolist()))
    assert len(numbered) == len(set(found.texts)) == len({number for _, number in numbered}) > 1
    whole = datasets.contents(out)
    (folder / "shard-000001.tar").unlink()
    convert(other, out)
    assert (datasets.contents(out), verify(out, other), verify(out, LEROBOT)) == (whole, [], [])


def test_a_shard_that_was_appended_without_a_record_of_its_shift_is_repaired(mixed):
    manifest = replace(Split(mixed).manifest, extras={"appended": True})  # as the second release wrote it
    (mixed / "manifest.json").write_bytes(manifest.to_bytes())
    (mixed / "shard-000002.tar").unlink()
    convert(mixed.with_name("b"), mixed)
    assert verify(mixed) == []
