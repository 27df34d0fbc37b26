"""add_field, convert --append and ShardWriter: what they add, what they leave alone, and who notices."""

import io
import json
import os
import resource
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from playshards import ShardError, ShardWriter, Split, add_field, annotate, convert, verify
from tests import datasets


def steps(first, count=5):
    return [{"x": np.array([n, -n], np.float32), "image": np.full((4, 6, 3), n % 251, np.uint8)}
            for n in range(first, first + count)]  # fmt: skip


def record(writer, episodes, first=0, length=5):
    for number in range(episodes):
        start = first + number * length
        assert writer.add_episode(steps(start, length)) == (start, start + length - 1)


def assert_holds(split, frames):
    ids = np.arange(frames)
    assert datasets.ids_of(split.episodes) == ids.tolist()
    assert np.array_equal(split.read("x", ids)[:, 1], -ids)
    assert np.array_equal(split.read("image", ids)[:, 0, 0, 0], ids % 251)
    assert split.statistics["x"]["mean"] == pytest.approx([ids.mean(), -ids.mean()])


def doubled(split, ids):
    return 2 * split.read("actions", ids)[:, :2]


def tars(folder):
    return {path: stamp for path, stamp in datasets.stamps(folder).items() if path.suffix == ".tar"}


def assert_tidy(folder):
    manifest = Split(folder).manifest
    listed = {file.name for file in (*manifest.shards, *manifest.small_files())}
    assert set(datasets.contents(folder)) == listed | {"manifest.json"}
    assert verify(folder) == []


@pytest.fixture
def out(short_shards, tmp_path):
    return shutil.copytree(short_shards, tmp_path / "out")


@pytest.mark.slow
def test_short_episodes_fill_their_shards_and_open_readers_keep_theirs(tmp_path):
    writer, readers = ShardWriter(tmp_path), {}
    for number in range(70):
        record(writer if number % 9 else ShardWriter(tmp_path), 1, 100 * number, 100)
        readers[100 * number + 100] = Split(tmp_path)
    for frames, reader in readers.items():
        assert_holds(reader, frames)
    assert [readers[n].manifest.version for n in (1600, 1700, 7000)] == [1, 2, 2]
    assert_tidy(tmp_path)
    with tarfile.open(tmp_path / "shard-000000.tar") as tar:
        assert len(tar.getnames()) == 2 * 41
    assert len(tars(tmp_path)) == 2

    before = Split(tmp_path)
    writer.close()
    after = Split(tmp_path)
    assert (after.manifest.version, after.manifest.episodes_content) == (1, before.manifest.episodes_content)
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
def test_append_adds_what_a_source_has_gained(source, tmp_path, command):
    convert(source, out := tmp_path / "out", profile="small")
    before, reader = tars(out), Split(out)
    episodes = [*datasets.SHORT_EPISODES, (500, 539)]
    datasets.write_split(source, episodes, annotations=[(305, 340), (100, 130), (502, 535)])
    assert "--append" in command("convert", source, out, "--profile", "small", fails=True)
    assert "lacks 40 frames" in command("verify", out, source, "--jobs", 1, fails=True)
    assert "appended 1 episode; 3 of the source's were there" in command("convert", source, out, "--append")
    assert before.items() < tars(out).items()
    assert (len(reader.episodes), len(reader.annotations().texts)) == (3, 2)

    convert(source, tmp_path / "fresh")
    split, fresh, ids = Split(out), Split(tmp_path / "fresh"), datasets.ids_of(episodes)
    assert split.episodes.tolist() == fresh.episodes.tolist()
    assert split.manifest.annotations == fresh.manifest.annotations
    assert all(np.array_equal(split.read(name, ids), fresh.read(name, ids)) for name in fresh.fields)
    assert "every frame equals the source" in command("verify", out, source, "--jobs", 1)
    stamps = datasets.stamps(out)
    assert convert(source, out, append=True)[0].shards_written == 0
    assert datasets.stamps(out) == stamps
    assert_tidy(out)


@pytest.mark.slow
def test_append_gives_another_sources_episodes_new_ids(out, source, tmp_path):
    other = datasets.write_split(tmp_path / "other", [(0, 9), (100, 139)], annotations=[(101, 130)])
    np.savez(datasets.frame_path(other, 139), **datasets.frame(139, seed=1))  # all but its end is stored
    np.save(other / "scene_info.npy", {"B": [0, 139]})
    convert(other, out, append=True)
    split = Split(out)
    assert split.episodes.tolist()[3:] == [[361, 370], [461, 500]]
    assert (split.annotations().ranges.tolist()[2:], split.scenes) == ([[462, 491]], {"B": [361, 500]})
    assert np.array_equal(split.read("actions", 500), datasets.frame(139, seed=1)["actions"])
    for origin, others in ((source, 2), (other, 3)):
        faults = verify(out, origin)
        assert faults == []
        assert f"{others} episodes of other origin" in faults.gaps[0]
    np.savez(datasets.frame_path(other, 5), **datasets.frame(5, seed=1))
    assert "lacks 1 episode" in verify(out, other)[0]


@pytest.mark.slow
def test_append_converts_around_bad_frames_once(out, tmp_path):
    other = datasets.write_split(tmp_path / "other", [(0, 9)])
    datasets.frame_path(other, 4).write_bytes(b"")
    with pytest.raises(ShardError, match="it is empty"):
        convert(other, out, append=True)
    for _ in range(2):
        (report,) = convert(other, out, append=True, skip_bad_frames=True)
        assert [(entry["first"], entry["last"]) for entry in report.left_out] == [(4, 4)]
        assert Split(out).episodes.tolist()[3:] == [[361, 364], [366, 370]]
    assert verify(out, other) == []
    assert_tidy(out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--fields", "actions"], "does not have the fields"),
        (["--profile", "small"], "has the profile fast"),
        (["--codec", "rgb_static=jpeg"], "jpeg:90"),
        (["--overwrite"], "cannot be combined"),
        (["--language-only"], "cannot be combined"),
        (["--part", "0/2"], "cannot be shared"),
        ([], "has embeddings of 6 values"),
    ],
)
def test_append_refuses_what_does_not_fit(out, tmp_path, command, flags, message):
    other = datasets.write_split(tmp_path / "other", [(0, 3)])
    datasets.write_annotations(other / "lang_annotations", [(0, 3)], size=2)
    before = datasets.stamps(out)
    assert message in command("convert", other, out, "--append", "--jobs", 1, *flags, fails=True)
    assert datasets.stamps(out) == before


@pytest.mark.slow
def test_old_annotation_tables_do_not_pile_up(out):
    for number in range(20):
        annotate(out, [(100, 101 + number)], ["more"], name="lang_more", append=True)
    assert len(Split(out).annotations("lang_more").texts) == 20
    assert len(json.loads((out / "manifest.json").read_text())["retired"]) == 16
    assert_tidy(out)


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
