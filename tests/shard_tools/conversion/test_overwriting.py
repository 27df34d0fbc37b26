"""Other data replaces a dataset only on request, and what people added outlives it."""

import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from playshards import ShardError, Split, annotate, convert, verify
from tests import datasets
from tests.shard_tools.helpers import small_split

OTHER_DATA = {
    "profile fast, not small": lambda source: {"profile": "small"},
    "fields actions": lambda source: {"fields": ["actions"]},
    "language_only False": lambda source: {"language_only": True},
    "other data in frames": lambda source: np.savez(datasets.frame_path(source, 320), **datasets.frame(1)),
    "other episodes": lambda source: np.save(source / "ep_start_end_ids.npy", [[100, 147], [300, 360]]),
    "other scene ranges": lambda source: np.save(source / "scene_info.npy", {"A": [0, 9]}),
    r"another statistics\.yaml": lambda source: (source / "statistics.yaml").touch(),
    "other annotations": lambda source: np.save(
        source / "lang_annotations/auto_lang_ann.npy", datasets.annotation_dict([(100, 120)])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("difference", OTHER_DATA)
def test_a_finished_destination_is_replaced_only_on_request(source, tmp_path, difference):
    convert(source, tmp_path / "out")
    before = datasets.stamps(tmp_path / "out")
    options = OTHER_DATA[difference](source) or {}
    with pytest.raises(ShardError, match=f"{difference}.*--overwrite"):
        convert(source, tmp_path / "out", **options)
    assert datasets.stamps(tmp_path / "out") == before
    convert(source, tmp_path / "out", overwrite=True, **options)
    convert(source, tmp_path / "fresh", **options)
    assert datasets.contents(tmp_path / "out") == datasets.contents(tmp_path / "fresh")


def reversed_episodes(source):
    np.save(source / "ep_start_end_ids.npy", np.load(source / "ep_start_end_ids.npy")[::-1])


OTHER_THAN_UNLISTED = {
    "profile": lambda source: {"profile": "small"},
    "fields": lambda source: {"fields": ["actions"]},
    "a frame": OTHER_DATA["other data in frames"],
    "fewer episodes": lambda source: np.save(source / "ep_start_end_ids.npy", [[100, 147]]),
    "the order of the episodes": reversed_episodes,
    "a side file": lambda source: os.truncate(source / "statistics.yaml", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("difference", OTHER_THAN_UNLISTED)
@pytest.mark.parametrize("loss", [os.unlink, datasets.flip_byte])
def test_losing_the_manifest_does_not_open_a_destination_to_other_data(source, tmp_path, difference, loss):
    (source / "statistics.yaml").write_text("{}")
    convert(source, tmp_path / "out")
    loss(tmp_path / "out/manifest.json")
    before = datasets.stamps(tmp_path / "out")
    options = OTHER_THAN_UNLISTED[difference](source) or {}
    for part in ((0, 1), (1, 2)):
        with pytest.raises(ShardError, match=r"manifest\.json is missing or damaged.*--overwrite"):
            convert(source, tmp_path / "out", part=part, skip_bad_frames=True, **options)
    assert datasets.stamps(tmp_path / "out") == before
    convert(source, tmp_path / "out", overwrite=True, skip_bad_frames=True, **options)
    assert verify(tmp_path / "out", source) == []


def test_a_failed_overwrite_leaves_the_old_dataset_whole(small, converted, tmp_path):
    other = small_split(tmp_path / "other/training", seed=1)
    os.truncate(datasets.frame_path(other, 30), 100)
    with pytest.raises(ShardError, match="episode_0000030"):
        convert(other, converted, profile="small", overwrite=True)
    assert verify(converted, small) == []


def test_overwrite_keeps_added_annotations_where_the_frames_are_the_same(small, converted):
    annotate(converted, [(0, 9)], ["early"], name="lang_early")
    annotate(converted, [(30, 39)], ["late"], name="lang_late")
    convert(small, converted, profile="small", overwrite=True)
    assert Split(converted).annotations("lang_late").texts == ["late"]
    np.savez(datasets.frame_path(small, 35), **datasets.frame(35, seed=1))
    (report,) = convert(small, converted, overwrite=True)
    assert Split(converted).annotation_sets == ["lang_annotations", "lang_early"]
    assert any(note.startswith("dropped the annotation set lang_late") for note in report.notes)
    (saved,) = converted.glob("tables/sentences-*.parquet.before")
    assert pq.read_table(saved, columns=["first", "text"]).to_pylist() == [{"first": 30, "text": "late"}]


def test_overwrite_names_a_split_that_the_source_lacks(small, tmp_path, command):
    small_split(small.with_name("validation"))
    convert(small.parent, tmp_path / "out")
    shutil.rmtree(small.with_name("validation"))
    output = command("convert", small.parent, tmp_path / "out", "--overwrite", "--jobs", 1)
    assert "out/validation is not in this source" in output
