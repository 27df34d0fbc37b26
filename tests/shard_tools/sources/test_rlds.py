import json
import shutil
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from playshards import ShardError, Split, WindowDataset, convert
from playshards.shard_tools.sources.table import find_splits

crc32c = pytest.importorskip("google_crc32c")

WRITTEN = Path(__file__).parents[2] / "data/other_formats"
SECOND = "toy-train.tfrecord-00001-of-00002"  # episodes 2 and 3, of 6 and 7 steps


@pytest.fixture
def toy(tmp_path):
    return shutil.copytree(WRITTEN / "rlds/toy/1.0.0", tmp_path / "source")


def converted(source, **options):
    convert(source, source.parent / "shards", jobs=1, **options)
    return Split(source.parent / "shards/train")


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def step_features(description):
    return description["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"]["features"]


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [False, True])
def test_what_tensorflow_datasets_wrote_reads_as_it_reads_it(zipped, tmp_path):
    source = shutil.make_archive(tmp_path / "source", "zip", WRITTEN, "rlds") if zipped else WRITTEN / "rlds"
    convert(source, tmp_path / "shards", jobs=1)
    splits = {name: Split(tmp_path / "shards" / name) for name in ("train", "test")}
    expected = dict(np.load(WRITTEN / "rlds.npz"))

    assert expected.keys() == {f"{name}/{field}" for name, split in splits.items() for field in split.fields}
    for key, values in expected.items():
        name, _, field = key.partition("/")
        found = splits[name].read(field, np.arange(len(values)))
        np.testing.assert_array_equal(found, values, key, strict=True)
    assert splits["train"].episodes.tolist() == [[0, 3], [4, 8], [9, 14], [15, 21]]
    assert [splits["test"].fields[f"observation/{name}"].codec for name in ("image", "png")] == [
        "jpeg",
        "png",
    ]
    sentences = splits["test"].annotations()
    assert sentences.texts == ["öffne", "close"] * 2
    assert sentences.ranges.tolist() == [[0, 1], [2, 3], [4, 5], [6, 8]]


def test_values_and_what_is_left_out_are_reported(toy):
    nested = {"sequence": {"feature": {"text": {}}, "length": "-1"}}
    edit(
        toy / "features.json",
        lambda content: step_features(content).update(words=nested, sound={"audio": {}}),
    )
    split = next(split for split in find_splits(toy) if split.name == "test")
    assert split.episode_values == {
        "episode_metadata/file_path": ["runs/0", "runs/1"],
        "episode_metadata/goal": [[0, 0.5], [1, 0.5]],
        "episode_metadata/success": [False, True],
        "episode_metadata/tags": [[], ["new"]],
        "operator": ["left seat"] * 2,
    }
    assert split.gaps == ["not carried over: episode_metadata/goal_image, sound, words"]


@pytest.mark.slow
def test_the_real_sample_converts_with_no_flags(samples, tmp_path, command):
    summary = command("convert", samples / "real/rlds", tmp_path, "--jobs", 1)
    assert "the split val is not carried over" in summary
    split = Split(tmp_path / "train")
    assert len(split.episodes) == 25
    assert np.array_equal(np.flatnonzero(split.read("is_first", np.arange(250))), split.episodes[:, 0])
    window = WindowDataset(tmp_path / "train", key="lang", min_window_size=8, max_window_size=8)[0]
    assert list(window["rgb_obs"]) == [f"observation/image_{number}" for number in range(4)]
    assert window["actions"].shape == window["robot_obs"].shape == (8, 7)


def test_fields_can_be_chosen(toy):
    split = find_splits(toy, ["action"])[0]
    assert "observation/image" in split.other_fields
    assert list(converted(toy, fields=["action"]).fields) == ["action"]
    with pytest.raises(ShardError, match=r"no field 'image'. It has: action"):
        find_splits(toy, ["image"])


def first_record_end(data):
    return int.from_bytes(data[:8], "little") + 16


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


SPOILED_FILES = {
    "absent": (None, "episodes 2-3: .* is missing", [4, 5]),
    "cut inside a record": (lambda data: data[:-9], "episode 3: .* is truncated", [4, 5, 6]),
    "cut inside a header": (lambda data: data[: first_record_end(data) + 5], "is truncated", [4, 5, 6]),
    "cut between records": (
        lambda data: data[: first_record_end(data)],
        "has 1 episode, but .* 2",
        [4, 5, 6],
    ),
    "wrong length": (lambda data: flipped(data, 0), "no record starts at byte 0", [4, 5]),
    "wrong picture": (
        lambda data: flipped(data, data.index(b"JFIF") + 700),
        "episode 2.* checksum",
        [4, 5, 7],
    ),
    "wrong sentence": (lambda data: flipped(data, data.index(b"close")), "episode 2.* checksum", [4, 5, 7]),
    "wrong framing": (lambda data: flipped(data, 12), "episode 2.* damaged", [4, 5, 7]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SPOILED_FILES)
def test_a_spoiled_file_is_named_and_its_whole_episodes_can_be_kept(toy, case):
    spoil, cause, lengths = SPOILED_FILES[case]
    data = (toy / SECOND).read_bytes()
    (toy / SECOND).unlink()
    if spoil:
        (toy / SECOND).write_bytes(spoil(data))
    with pytest.raises(ShardError, match=f"(?s){cause}.*--skip-bad-frames") as caught:
        converted(toy, fields=["action"])
    assert SECOND in str(caught.value)
    split = converted(toy, fields=["action"], skip_bad_frames=True)
    assert (np.diff(split.episodes).ravel() + 1).tolist() == lengths


def test_features_that_the_records_do_not_bear_out_are_named(toy):
    edit(
        toy / "features.json",
        lambda d: step_features(d)["action"]["tensor"].update(shape={"dimensions": [1]}),
    )
    with pytest.raises(ShardError, match=r"episode 0\) has 4 steps, but 8 of action"):
        converted(toy)
    edit(toy / "features.json", lambda d: step_features(d).update(large=tensor("int64", 11)))
    with pytest.raises(ShardError, match=r"episode 0\).* large has 12 numbers, which do not fit"):
        find_splits(toy, ["large"])
    edit(toy / "features.json", lambda d: step_features(d).update(large=None))
    with pytest.raises(ShardError, match=r"features\.json .* steps/large is not declared"):
        converted(toy)


def test_other_records_are_called_by_their_name(toy):
    with pytest.raises(ShardError, match=r"is a TFRecord file\. Give the folder"):
        find_splits(toy / SECOND)
    edit(toy / "dataset_info.json", lambda info: info.update(fileFormat="array_record"))
    with pytest.raises(ShardError, match="array_record files"):
        find_splits(toy)
    (toy / "features.json").unlink()
    with pytest.raises(ShardError, match=r"features\.json is missing"):
        find_splits(toy)
    (toy / "door.tfrecord.spec").touch()
    with pytest.raises(ShardError, match="TF-Agents"):
        find_splits(toy)


def part(number, content):
    return bytes([number << 3 | 2]) + varint(len(content)) + content


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def checked(data):
    crc = crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def write_rlds(folder, episodes, steps, **per_episode):
    """Each episode maps a feature's path to a list of bytes, or to an array of float32 or of integers."""
    folder.mkdir()
    with (folder / "x-train.tfrecord-00000-of-00001").open("wb") as file:
        for episode in episodes:
            entries = b""
            for path, values in {"steps/action": np.ones((3, 2), "f4"), **episode}.items():
                if isinstance(values, list):
                    feature = part(1, b"".join(part(1, value) for value in values))
                elif values.dtype == "f4":
                    feature = part(2, part(1, values.tobytes()))
                else:
                    feature = part(3, part(1, b"".join(map(varint, values.ravel().tolist()))))
                entries += part(1, part(1, path.encode()) + part(2, feature))
            file.write(checked(struct.pack("<Q", len(record := part(1, entries)))) + checked(record))
    steps = {
        "sequence": {"feature": {"featuresDict": {"features": {"action": tensor("float32", 2), **steps}}}}
    }
    (folder / "features.json").write_text(
        json.dumps({"featuresDict": {"features": {"steps": steps, **per_episode}}})
    )
    info = {"name": "x", "splits": [{"name": "train", "shardLengths": [str(len(episodes))]}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return folder


def tensor(dtype, *shape, **more):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}


def test_language_tables_sentences_are_bytes_in_a_tensor_but_token_ids_are_no_text(tmp_path):
    texts = ["push the red block", "schiebe den grünen Stern"]
    episodes = [{"steps/instruction": np.tile(list(text.encode().ljust(512, b"\0")), 3)} for text in texts]
    split = converted(write_rlds(tmp_path / "text", episodes, {"instruction": tensor("int32", 512)}))
    assert (split.annotations().texts, split.annotations().ranges.tolist()) == (texts, [[0, 2], [3, 5]])
    tokens = [{"steps/instruction": np.tile([101, 7, 102, *[0] * 29], 3)}]
    assert not find_splits(write_rlds(tmp_path / "ids", tokens, {"instruction": tensor("int32", 32)}))[
        0
    ].annotations


def test_optional_values_and_tensors_of_varying_length_are_left_out_and_named(tmp_path):
    def packed(*lengths):
        return [zlib.compress(np.arange(length, dtype="i2").tobytes()) for length in lengths]

    always = {"steps/steady": packed(2, 2, 2), "steps/torque": np.ones(3, "f4")}
    first = {"steps/force": np.ones(3, "f4"), "steps/note": [b"a"] * 3, "score": np.ones(1, "f4")}
    episodes = [
        {**always, **first, "steps/contacts": packed(1, 1, 1)},
        {**always, "steps/contacts": packed(1, 0, 4)},
    ]
    number, ragged = tensor("float32", optional=True), tensor("int16", -1, encoding="zlib")
    steps = {"force": number, "torque": number, "note": tensor("string", optional=True), "contacts": ragged}
    source = write_rlds(tmp_path / "source", episodes, {**steps, "steady": ragged}, score=number)
    (report,) = convert(source, tmp_path / "shards")
    split, notes = Split(tmp_path / "shards/train"), "\n".join(report.notes)
    assert (list(split.fields), len(split.episodes)) == (["action", "steady", "torque"], 2)
    assert {key: values.tolist() for key, values in split.episode_values.items()} == {
        "note": ["a", None],
        "score": [1, None],
    }
    assert "varying shape: contacts, force" in notes
    assert "score is optional" in notes


def test_the_action_on_the_last_step_is_not_valid_even_without_the_flag(toy):
    assert [split.meaning for split in find_splits(toy, ["action"])] == [{"last_action_valid": False}] * 2


def test_a_bad_entry_of_the_description_is_named_or_done_without(toy):
    edit(
        toy / "dataset_info.json", lambda info: [s.update(shardLengths=["None"] * 2) for s in info["splits"]]
    )
    assert sorted((len(split.episodes), split.bad_files) for split in find_splits(toy)) == [(2, []), (4, [])]
    edit(toy / "dataset_info.json", lambda info: info.pop("name"))
    with pytest.raises(ShardError, match=r"dataset_info\.json cannot be read: it lacks the entry 'name'"):
        find_splits(toy)
    edit(toy / "features.json", lambda d: step_features(d).update(action=tensor("float32", None)))
    with pytest.raises(ShardError, match=r"features\.json cannot be read: steps/action has the size 'None'"):
        find_splits(toy)


def test_too_many_files_are_refused(toy):
    edit(toy / "dataset_info.json", lambda info: info["splits"][0].update(shardLengths=["1"] * 100_000))
    with pytest.raises(ShardError, match="100,000 files, above the limit"):
        find_splits(toy)


def test_a_missing_extra_is_named(toy, monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(ShardError, match=r"^this needs google_crc32c.*pip install '\.\[rlds\]'"):
        find_splits(toy)
