"""What `ShardWriter` adds, what it leaves alone, and who notices."""

import io
import os
import resource
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from playshards import (
    ShardError,
    ShardWriter,
    Split,
    add_field,
    annotate,
    convert,
    verify,
)
from tests import datasets
from tests.shard_tools.helpers import assert_holds, assert_tidy, doubled, record, steps, tars


@pytest.mark.slow
def test_short_episodes_fill_their_shards_and_open_readers_keep_theirs(tmp_path):
    writer, readers = ShardWriter(tmp_path), {}
    for number in range(70):
        record(writer if number % 9 else ShardWriter(tmp_path), 1, 100 * number, 100)
        readers[100 * number + 100] = Split(tmp_path)
    for frames, reader in readers.items():
        assert_holds(reader, frames)
    assert [bool(readers[n].manifest.journal) for n in (1600, 1700, 7000)] == [False, True, True]
    assert_tidy(tmp_path)
    with tarfile.open(tmp_path / "shard-000000.tar") as tar:
        assert len(tar.getnames()) == 2 * 41
    assert len(tars(tmp_path)) == 2

    before = Split(tmp_path)
    writer.close()
    after = Split(tmp_path)
    assert (after.manifest.journal, after.manifest.episodes_content) == (
        None,
        before.manifest.episodes_content,
    )
    assert_holds(before, 7000)
    assert_holds(after, 7000)
    assert_tidy(tmp_path)


def test_an_episode_may_be_one_dict_of_arrays(tmp_path):
    episode = {name: np.stack([frame[name] for frame in steps(0)]) for name in ("x", "image")}
    with ShardWriter(tmp_path) as writer:
        assert writer.add_episode(episode) == (0, 4)
        with pytest.raises(ShardError, match="differ in their number of steps"):
            writer.add_episode({**episode, "x": episode["x"][1:]})
        with pytest.raises(ShardError, match="must be a dict from names to arrays"):
            writer.add_episode([np.zeros(2)])
    assert_holds(Split(tmp_path), 5)


def test_an_error_after_the_open_shard_has_grown_loses_only_its_episode(tmp_path):
    writer = ShardWriter(tmp_path)
    record(writer, 1, length=3900)
    with pytest.raises(ShardError, match="frame 300 of the episode lacks"):
        writer.add_episode([*steps(0, 300), {}])
    faults = verify(tmp_path)
    assert faults == []
    assert "not committed" in faults.notes[0]
    record(writer, 1, 3900, 400)
    assert_holds(Split(tmp_path), 4300)
    assert_tidy(tmp_path)


def test_damage_to_the_open_shard_is_found_even_if_it_has_grown(tmp_path):
    record(ShardWriter(tmp_path), 2)
    with (tmp_path / "shard-000000.tar").open("ab") as file:
        file.write(b"an episode, cut short")
    datasets.flip_byte(tmp_path / "shard-000000.tar", 600)
    assert "shard-000000.tar is damaged" in verify(tmp_path)[0]


@pytest.mark.slow
def test_the_writer_changes_no_converted_tar_and_no_linked_copy(out, tmp_path):
    before = tars(out)
    ShardWriter(out).add_episode([datasets.frame(1)])
    assert before.items() < tars(out).items()
    backup = shutil.copytree(out, tmp_path / "backup", copy_function=os.link)
    saved = datasets.contents(backup)
    assert ShardWriter(out).add_episode([datasets.frame(2)]) == (362, 362)
    assert datasets.contents(backup) == saved
    assert np.array_equal(Split(out).read("actions", 362), datasets.frame(2)["actions"])
    assert len(tars(out)) == 2
    assert_tidy(out)


@pytest.mark.slow
def test_a_second_editor_is_refused_while_an_episode_is_written(tmp_path):
    def recording():
        yield from steps(5, 2)
        with pytest.raises(ShardError, match="is being written to"):
            ShardWriter(tmp_path).add_episode(steps(0))

    record(ShardWriter(tmp_path), 1)
    ShardWriter(tmp_path).add_episode(recording())
    assert_holds(Split(tmp_path), 7)


@pytest.mark.slow
def test_the_writers_options_take_effect_or_are_answered(tmp_path):
    def jpeg(value):
        Image.new("RGB", (16, 8), (value, 0, 0)).save(packed := io.BytesIO(), "JPEG")
        return packed.getvalue()

    frames = [{"kept": jpeg(50 * n), "made": np.full((32, 48, 3), 40 * n, np.uint8)} for n in range(3)]
    ShardWriter(tmp_path, codec={"made": "jpeg:80"}, resize={"made": (16, 24)}).add_episode(frames)
    ShardWriter(tmp_path).add_episode(frames)
    split = Split(tmp_path)
    assert [field.describe_codec() for field in split.fields.values()] == [
        "source (jpeg)",
        "jpeg:80 (lossy), resized from 32x48x3",
    ]
    assert np.array_equal(split.read("kept", 4), Image.open(io.BytesIO(jpeg(50))))
    assert np.abs(split.read("made", 5) - np.full((16, 24, 3), 80)).max() <= 1
    with pytest.raises(ShardError, match=r"jpeg:50.*jpeg:80"):
        ShardWriter(tmp_path, codec={"made": "jpeg:50"}).add_episode(frames)
    ShardWriter(tmp_path).add_episode([frames[1], {**frames[0], "kept": np.full((8, 16, 3), 9, np.uint8)}])
    assert np.array_equal(
        Split(tmp_path).read("kept", [6, 7]), [split.read("kept", 1), np.full((8, 16, 3), 9)]
    )
    with pytest.warns(UserWarning, match="profile='small' applies to a new folder"):
        ShardWriter(tmp_path, profile="small")
    assert_tidy(tmp_path)


@pytest.mark.slow
def test_fields_and_episodes_are_added_in_turn(tmp_path):
    writer = ShardWriter(tmp_path)
    record(writer, 18)
    for name in ("a", "b"):  # their index tables are the same file
        add_field(tmp_path, name, lambda split, ids: ids)
    with pytest.warns(UserWarning, match="new episodes have 0 in the added field a"):
        writer.add_episode({**frame, "b": -90} for frame in steps(90, 1))
    for n in (91, 92):
        writer.add_episode({**frame, "a": n, "b": -n} for frame in steps(n, 1))
    split = Split(tmp_path)
    assert_holds(split, 93)
    assert [split.read(name, [89, 90, 92]).tolist() for name in "ab"] == [[89, 0, 92], [89, -90, -92]]
    assert_tidy(tmp_path)


@pytest.mark.slow
def test_editing_on_s3(source, s3):
    url = "s3://data/edited"
    convert(source, url, storage_options=s3)
    (source / "statistics.yaml").write_text("{}")
    convert(source, url, profile="small", overwrite=True, storage_options=s3)
    assert Split(url, storage_options=s3).manifest.shards[0].name == "shard-000000.tar"
    writer = ShardWriter(url, storage_options=s3)
    for number in range(16):
        writer.add_episode([datasets.frame(number)])
    reader = Split(url, storage_options=s3)
    writer.add_episode([datasets.frame(16)])
    add_field(url, "value", doubled, storage_options=s3)
    assert (len(reader.episodes), len(reader.manifest.shards)) == (19, 2)
    assert np.array_equal(reader.read("actions", 376), datasets.frame(15)["actions"])
    value = Split(url, storage_options=s3).read("value", 377)
    assert np.array_equal(value, 2 * datasets.frame(16)["actions"][:2])
    assert verify(url, source, storage_options=s3) == []


@pytest.mark.parametrize("recorded", [0, 1, 17])
@pytest.mark.parametrize("room", [0, 100, 2000, 6000, 37_000])
def test_a_full_disk_is_a_shard_error_under_every_edit(tmp_path, recorded, room):
    writer, noise = (
        ShardWriter(out := tmp_path / "out"),
        np.random.default_rng(0).random((3000, 2), np.float32),
    )
    record(writer, recorded)
    episode = {"x": noise, "image": np.zeros((3000, 4, 6, 3), np.uint8)}
    edits = [lambda: writer.add_episode(episode)]
    if recorded:
        edits += [
            lambda: add_field(
                out, "value", lambda split, ids: np.resize(noise, (len(ids), 6000)) + ids[:, None]
            ),
            lambda: annotate(out, [(0, 1)], ["long"], embeddings=np.random.default_rng(0).random((1, 9000))),
        ]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for edit in edits:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(ShardError, match=r"cannot write .*: File too large"):
                edit()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    record(writer, 1, 5 * recorded)
    assert_holds(Split(out), 5 * recorded + 5)
    assert_tidy(out)


@pytest.mark.parametrize("recorded", [0, 1])
def test_a_recorders_own_error_is_not_taken_for_a_full_disk(tmp_path, recorded):
    def unplugged():
        yield from steps(0)
        raise ConnectionError("the camera")

    record(writer := ShardWriter(tmp_path), recorded)
    with pytest.raises(ConnectionError, match="the camera"):
        writer.add_episode(unplugged())


@pytest.mark.slow
def test_the_writer_appends_and_an_error_loses_only_its_episode(tmp_path):
    def recording(ids):
        reused = datasets.frame(0)  # recorders fill the same arrays again and again
        for frame_id in ids:
            for name, array in datasets.frame(frame_id).items():
                reused[name][:] = array
            yield reused

    out = tmp_path / "validation"
    with pytest.raises(ShardError, match="frame 1 of the episode lacks the field"):
        ShardWriter(out).add_episode([datasets.frame(0), {}])
    assert ShardWriter(out).add_episode(recording(range(4200))) == (0, 4199)
    annotate(out, [(5, 50)], ["push"], ["task"])
    with pytest.raises(ShardError, match="frame 0 of the episode: field 'depth_static'"):
        ShardWriter(out).add_episode([datasets.frame(0, side=4)])
    assert ShardWriter(out).add_episode(recording(range(4200, 4230))) == (4200, 4229)

    split, expected = Split(out), [datasets.frame(n) for n in range(4230)]
    assert (split.manifest.split, split.episodes.tolist()) == ("validation", [[0, 4199], [4200, 4229]])
    assert split.annotations().texts == ["push"]
    for name in split.fields:
        assert np.array_equal(split.read(name, range(4230)), [frame[name] for frame in expected])
    assert split.statistics["actions"]["std"] == pytest.approx(
        np.std([f["actions"] for f in expected], axis=0)
    )
    listed = {file.name for file in (*split.manifest.shards, *split.manifest.small_files())}
    assert set(datasets.contents(out)) == listed | {"manifest.json"}


def test_the_writer_leaves_other_folders_alone(source):
    with pytest.raises(ShardError, match="holds other files"):
        ShardWriter(source)


def test_an_open_split_keeps_its_dataset_while_episodes_are_added(converted):
    split = Split(converted)
    ShardWriter(converted).add_episode([datasets.frame(7, seed=1)])
    annotate(converted, [(0, 1)], ["other"], replace=True)
    assert split.episodes.tolist() == [[0, 39]]
    assert np.array_equal(split.read("actions", 39), datasets.frame(39)["actions"])
    assert split.annotations().texts == ["do thing 0"]
    assert split.statistics["actions"]["max"] == split.read("actions", range(40)).max(0).tolist()
